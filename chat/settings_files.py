"""Reading a checkpoint's small files, with errors that name them.

transformers takes a broken generation config or a dangling link for an absent file, and does not say which of a
tokenizer's files it failed on. So each file is read here first. Every failure is a ValueError.
"""

import codecs
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..files.staging import is_present
from ..internals.transformers import find_optional_file

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "token", "revision", "subfolder")


def find_settings(name_or_path: str | os.PathLike[str], filename: str, options: Mapping[str, Any]) -> Path | None:
    """Return the path of a file of a folder or a Hub repository, or None if it has nothing of that name.

    `options` are the keywords of a `from_pretrained`. A dangling link is returned, so that reading it fails.
    """
    if os.path.exists(name_or_path):
        path = Path(name_or_path, options.get("subfolder") or "", filename)
        return path if is_present(path) else None
    hub_options = {key: options[key] for key in (*HUB_OPTIONS, "proxies") if key in options}
    downloaded = find_optional_file(name_or_path, filename, **hub_options)
    return None if downloaded is None else Path(downloaded)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8. Save it as UTF-8") from error
    except OSError as error:
        link = f", a link to {path.readlink()}" if path.is_symlink() else ""
        raise ValueError(f"Cannot read {path}{link}: {error.strerror}") from error


def read_settings(path: Path) -> dict[str, Any]:
    """Read a JSON object."""
    try:
        settings = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not a JSON object: {error}") from error
    if not isinstance(settings, dict):
        raise ValueError(f"{path} is not a JSON object")
    return settings


def read_as_transformers(path: Path) -> dict[str, Any]:
    """Read a JSON object that transformers is about to read too, and refuse what it would stumble on."""
    settings = read_settings(path)
    if path.read_bytes().startswith(codecs.BOM_UTF8):
        raise ValueError(f"{path} starts with a byte order mark, which transformers cannot read. Save it without one")
    return settings
