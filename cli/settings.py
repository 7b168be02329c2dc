"""Copying a checkpoint's config, tokenizer and other small files to a folder where they must name our classes."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..chat.vocabulary import VOCAB_FILE
from ..publisher import PROCESSOR_FILE, TOKENIZER_MAP, auto_map, write_processor
from ..tokenization_kimi import TikTokenTokenizer
from .source import read_json

# These are always copied and never linked, because users edit them.
VERBATIM_FILES = ("generation_config.json", "added_tokens.json", "special_tokens_map.json")


def copy_config(source: Path, out: Path, model_type: str) -> None:
    copy_json(source, out, "config.json", model_type=model_type, auto_map=auto_map(model_type))


def copy_tokenizer_and_settings(source: Path, out: Path, copy_vocabulary: Callable[[Path, Path], object]) -> None:
    """Copy all but the config and the weights. `copy_vocabulary(original, target)` may make a link or a copy."""
    for name in VERBATIM_FILES:
        if (source / name).exists():
            shutil.copyfile(source / name, out / name)
    if (source / VOCAB_FILE).exists():
        copy_vocabulary(source / VOCAB_FILE, out / VOCAB_FILE)
        tokenizer_class = TikTokenTokenizer.__name__
        copy_json(source, out, "tokenizer_config.json", tokenizer_class=tokenizer_class, auto_map=TOKENIZER_MAP)
        write_processor(out, read_optional_json(source / PROCESSOR_FILE))


def copy_json(source: Path, out: Path, name: str, **changes: object) -> None:
    """Copy a JSON file with some of its keys replaced. If the source has no such file, the copy has only those keys."""
    settings = read_optional_json(source / name) | changes
    (out / name).write_text(json.dumps(settings, indent=2) + "\n")


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
