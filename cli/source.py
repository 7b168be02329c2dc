"""Finding and opening the checkpoint that the user named."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, logging

from ..configuration_kimi_k3 import MERGE_SIZE, KimiK3Config
from ..demo import MODEL
from ..modeling_kimi_k3 import KimiK3ForCausalLM, KimiK3ForConditionalGeneration
from ..processing_kimi_k3 import KimiK3Processor
from ..weights.headers import read_index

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


def output_folder(name: str, source: Path) -> Path:
    out = Path(name).expanduser()
    if out.resolve().is_relative_to(source.resolve()):
        raise ValueError(f"OUT must lie outside {source}, which is never changed")
    return out


def shard_files(folder: Path) -> list[Path]:
    """Those that from_pretrained reads: the single file if there is one, or else those of the index."""
    index = folder / SAFE_WEIGHTS_INDEX_NAME
    if (folder / SAFE_WEIGHTS_NAME).exists():
        return [folder / SAFE_WEIGHTS_NAME]
    if not index.exists():
        raise FileNotFoundError(f"{folder} has neither {SAFE_WEIGHTS_NAME} nor {index.name}")
    names = sorted(read_index(index))
    for name in (name for name in names if Path(name).name != name):
        raise ValueError(f"{index} lists {name}, and every shard must lie beside the index")
    return [folder / name for name in names]


def model_class(folder: Path) -> Any:
    """The installed code: nothing in the folder is run."""
    whole = read_json(folder / "config.json").get("model_type") == KimiK3Config.model_type
    return KimiK3ForConditionalGeneration if whole else KimiK3ForCausalLM


def load_model(folder: Path, **options: Any) -> Any:
    logging.disable_progress_bar()  # mapping the weights takes no time worth a bar
    return model_class(folder).from_pretrained(folder, **options)


def load_to_run(folder: Path, args: argparse.Namespace) -> Any:
    places = None if args.device == "cpu" else args.device  # in a map, "cpu" would rule out the disk
    return load_model(folder, backend=args.backend, dtype=args.dtype, max_memory=args.max_memory, device_map=places)


def load_processor(folder: Path, args: argparse.Namespace) -> KimiK3Processor:
    limit = {} if args.image_tokens is None else {"in_patch_limit": args.image_tokens * MERGE_SIZE**2}
    return KimiK3Processor.from_pretrained(folder, **limit)


def blank_model(folder: Path) -> Any:
    """The modules, with no weights."""
    kind = model_class(folder)
    with torch.device("meta"):
        return kind(kind.config_class.from_pretrained(folder), backend="torch")
