"""Finding and opening the checkpoint that the user named."""

import json
import re
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers.utils import logging

from ..configuration_kimi_k3 import KimiK3Config
from ..demo import MODEL
from ..modeling_kimi_k3 import KimiK3ForCausalLM, KimiK3ForConditionalGeneration

HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


def find(source: str) -> Path:
    """The folder of a checkpoint. One on the Hub is downloaded to the Hub cache, without its code."""
    folder = Path(source).expanduser()
    if source == "demo" and not (folder / "config.json").is_file():
        return MODEL
    if not folder.exists() and HUB_ID.fullmatch(source) and not folder.parent.exists():
        try:
            folder = Path(snapshot_download(source, allow_patterns=["*.json", "*.safetensors", "tiktoken.model"]))
        except OSError as error:
            raise OSError(f"{source} is not a folder, and fetching it from the Hub failed: {error}") from error
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"{source} is not a folder with a config.json")
    return folder


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is not a JSON object: {error}") from error


def load_model(folder: Path, **options: Any) -> Any:
    """With the installed code: nothing in the folder is run."""
    whole = read_json(folder / "config.json").get("model_type") == KimiK3Config.model_type
    logging.disable_progress_bar()  # mapping the weights takes no time worth a bar
    return (KimiK3ForConditionalGeneration if whole else KimiK3ForCausalLM).from_pretrained(folder, **options)
