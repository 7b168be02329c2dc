"""Copying a checkpoint's config, tokenizer and other small files to a folder where they must name our classes."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..chat.settings_files import read_settings, read_text
from ..chat.templates import JSON_TEMPLATE_FILE, NAMED_TEMPLATES, TEMPLATE_FILE, read_template
from ..chat.tokenizer_files import TOKEN_LIST_FILES, TOKENIZER_CONFIG_FILE, check_tokenizer_config
from ..chat.vocabulary import VOCAB_FILE, read_ranks
from ..files.staging import is_present
from ..publisher import PROCESSOR_FILE, TOKENIZER_MAP, auto_map, write_processor
from ..tokenization_kimi import TikTokenTokenizer

# These are always copied and never linked, because users edit them.
VERBATIM_FILES = ("generation_config.json", *TOKEN_LIST_FILES)


def copy_config(source: Path, out: Path, model_type: str) -> None:
    copy_json(source, out, "config.json", model_type=model_type, auto_map=auto_map(model_type))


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
        tokenizer_class = TikTokenTokenizer.__name__
        copy_json(source, out, TOKENIZER_CONFIG_FILE, tokenizer_class=tokenizer_class, auto_map=TOKENIZER_MAP)
        write_processor(out, read_optional_json(source / PROCESSOR_FILE), is_copy=True)


def copy_text(original: Path, target: Path) -> None:
    """Copy a file without its byte order mark, which transformers could not read."""
    target.parent.mkdir(exist_ok=True)
    target.write_text(read_text(original), encoding="utf-8")


def copy_json(source: Path, out: Path, name: str, **changes: object) -> None:
    """Copy a JSON file with some of its keys replaced. If the source has no such file, the copy has only those keys."""
    settings = read_optional_json(source / name) | changes
    (out / name).write_text(json.dumps(settings, indent=2) + "\n")


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_settings(path) if is_present(path) else {}
