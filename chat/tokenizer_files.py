"""The files that a tokenizer is loaded from, besides its vocabulary."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..files.staging import is_present
from .format_detection import is_k3_format
from .settings_files import find_settings, read_as_transformers, read_settings
from .templates import JSON_TEMPLATE_FILE, NAMED_TEMPLATES, TEMPLATE_FILE, check_template, read_template

TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
TOKEN_LIST_FILES = ("added_tokens.json", "special_tokens_map.json")


def read_tokenizer_files(name_or_path: str | os.PathLike[str], options: Mapping[str, Any]) -> dict[str, Any]:
    """Check the files that transformers is about to read, and return the tokenizer's keywords from those it skips."""
    for name in TOKEN_LIST_FILES:
        path = find_settings(name_or_path, name, options)
        if path is not None:
            read_as_transformers(path)
    path = find_settings(name_or_path, TOKENIZER_CONFIG_FILE, options)
    if path is not None:
        check_tokenizer_config(read_as_transformers(path), path)
    for path in filter(is_present, Path(name_or_path).glob(NAMED_TEMPLATES)):
        read_template(path)

    templates = {}
    for name in (TEMPLATE_FILE, JSON_TEMPLATE_FILE):
        path = find_settings(name_or_path, name, options)
        if path is not None:
            templates[name] = read_template(path)
    keywords: dict[str, Any] = {}
    if list(templates) == [JSON_TEMPLATE_FILE]:
        keywords["chat_template"] = templates[JSON_TEMPLATE_FILE]

    path = find_settings(name_or_path, "config.json", options)
    if path is not None:
        config = read_settings(path)
        keywords["num_embeddings"] = (config.get("text_config") or config).get("vocab_size")
    return keywords


def check_tokenizer_config(config: Mapping[str, Any], path: Path) -> None:
    tokens = config.get("added_tokens_decoder", {})
    is_table = isinstance(tokens, dict) and all(
        token_id.isdecimal() and isinstance(token, dict) and isinstance(token.get("content"), str)
        for token_id, token in tokens.items()
    )
    if not is_table:
        raise ValueError(f'{path}: added_tokens_decoder must map each id to an object with a "content"')

    templates = config.get("chat_template") or []
    if not isinstance(templates, list):
        templates = list(templates.values()) if isinstance(templates, dict) else [templates]
    for template in templates:
        check_template(template.get("template") if isinstance(template, dict) else template, path)


def find_stale_templates(folder: Path, keeps_k3_format: bool) -> list[str]:
    """Name the templates of a tokenizer that was saved here earlier, which loading would mix with the new one's."""
    candidates = (folder / TEMPLATE_FILE, folder / JSON_TEMPLATE_FILE, *folder.glob(NAMED_TEMPLATES))
    paths = [path for path in candidates if path.is_file()]
    if keeps_k3_format:
        paths = [path for path in paths if not is_k3_format(read_template(path))]
    return [path.relative_to(folder).as_posix() for path in paths]
