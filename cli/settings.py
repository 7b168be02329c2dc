"""Copying a checkpoint's config, tokenizer and other small files to a folder where they must name our classes."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..chat.settings_files import read_settings, read_text
from ..chat.templates import JSON_TEMPLATE_FILE, NAMED_TEMPLATES, TEMPLATE_FILE, read_template
from ..chat.tokenizer_files import TOKEN_LIST_FILES, TOKENIZER_CONFIG_FILE, check_tokenizer_config
from ..chat.vocabulary import VOCAB_FILE, read_ranks
from ..configuration_kimi_k3 import K31_ARCHITECTURE, K31_TYPE, WHOLE_TYPES, nest_dsa_config
from ..files.staging import is_present
from ..publisher import PROCESSOR_FILE, TOKENIZER_MAP, auto_map, write_processor
from ..tokenization_kimi import TikTokenTokenizer

# These are always copied and never linked, because users edit them.
VERBATIM_FILES = ("generation_config.json", *TOKEN_LIST_FILES)


def copy_config(source: Path, out: Path, model_type: str) -> None:
    """Copy config.json with the loaded model's type. A relabelled K3.1 gets the release's names and layout back."""
    config = read_settings(source / "config.json")
    config["model_type"] = model_type
    config["auto_map"] = auto_map(is_whole=model_type in WHOLE_TYPES)
    if model_type == K31_TYPE:
        if not any(name.endswith("Classification") for name in config.get("architectures") or ()):
            config["architectures"] = [K31_ARCHITECTURE]
        nest_dsa_config(config)
    write_json(out / "config.json", config)


def copy_tokenizer_and_settings(source: Path, out: Path, copy_vocabulary: Callable[[Path, Path], object]) -> None:
    """Copy all but the config and the weights. `copy_vocabulary(original, target)` may make a link or a copy."""
    for name in VERBATIM_FILES:
        if is_present(source / name):
            read_settings(source / name)
            copy_text(source / name, out / name)
    for path in (source / TEMPLATE_FILE, source / JSON_TEMPLATE_FILE, *source.glob(NAMED_TEMPLATES)):
        if is_present(path):
            read_template(path)
            copy_text(path, out / path.relative_to(source))
    check_tokenizer_config(read_optional_json(source / TOKENIZER_CONFIG_FILE), source / TOKENIZER_CONFIG_FILE)
    if is_present(source / VOCAB_FILE):
        read_ranks(source / VOCAB_FILE)
        copy_vocabulary(source / VOCAB_FILE, out / VOCAB_FILE)
        classes = {"tokenizer_class": TikTokenTokenizer.__name__, "auto_map": TOKENIZER_MAP}
        write_json(out / TOKENIZER_CONFIG_FILE, read_optional_json(source / TOKENIZER_CONFIG_FILE) | classes)
        write_processor(out, read_optional_json(source / PROCESSOR_FILE), is_copy=True)


def copy_text(original: Path, target: Path) -> None:
    """Copy a file without its byte order mark, which transformers could not read."""
    target.parent.mkdir(exist_ok=True)
    target.write_text(read_text(original), encoding="utf-8")


def write_json(path: Path, settings: dict[str, Any]) -> None:
    path.write_text(json.dumps(settings, indent=2) + "\n")


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_settings(path) if is_present(path) else {}
