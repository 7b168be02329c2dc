"""Finding and opening the checkpoint that the user named. It runs on the installed code, and never on its own."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, logging

from ..configuration_kimi_k3 import MERGE_SIZE, KimiK3Config
from ..demo import MODEL
from ..modeling_kimi_k3 import KimiK3ForCausalLM, KimiK3ForConditionalGeneration
from ..processing_kimi_k3 import KimiK3Processor
from ..weights.headers import read_index

HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
DATA_FILES = ["*.json", "*.safetensors", "tiktoken.model"]  # A download from the Hub leaves out the code.


def find_checkpoint(source: str) -> Path:
    """Return the folder for a path, a Hub id or "demo". A checkpoint on the Hub is downloaded to the Hub's cache."""
    folder = Path(source).expanduser()
    if source == "demo" and not (folder / "config.json").is_file():
        return MODEL
    # If the parent folder exists, then "models/k3" is a mistyped path and not a Hub id.
    if not folder.exists() and HUB_ID.fullmatch(source) and not folder.parent.exists():
        try:
            folder = Path(snapshot_download(source, allow_patterns=DATA_FILES))
        except OSError as error:
            raise OSError(f"{source} is not a folder, and fetching it from the Hub failed: {error}") from error
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"{source} is not a folder with a config.json")
    return folder


def output_folder(name: str, source: Path) -> Path:
    """Return the folder that the user gave as OUT, or raise if it lies within the source."""
    out = Path(name).expanduser()
    if out.resolve().is_relative_to(source.resolve()):
        raise ValueError(f"OUT must lie outside {source}, which is never changed")
    return out


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object, with an error that names the file."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is not a JSON object: {error}") from error


def shard_paths(folder: Path) -> list[Path]:
    """List the shards that `from_pretrained` reads: the single file if there is one, or else those of the index."""
    single_file = folder / SAFE_WEIGHTS_NAME
    if single_file.exists():
        return [single_file]
    index = folder / SAFE_WEIGHTS_INDEX_NAME
    if not index.exists():
        raise FileNotFoundError(f"{folder} has neither {single_file.name} nor {index.name}")
    names = sorted(read_index(index))
    for name in names:
        if Path(name).name != name:
            raise ValueError(f"{index} lists {name}, and every shard must lie beside the index")
    return [folder / name for name in names]


def model_class_for(folder: Path) -> type[PreTrainedModel]:
    """Choose the class with vision for a whole checkpoint, and the one without for a text-only checkpoint."""
    model_type = read_json(folder / "config.json").get("model_type")
    return KimiK3ForConditionalGeneration if model_type == KimiK3Config.model_type else KimiK3ForCausalLM


def empty_model(folder: Path) -> PreTrainedModel:
    """Build the checkpoint's modules on the meta device, with no weights."""
    model_class = model_class_for(folder)
    with torch.device("meta"):
        return model_class(model_class.config_class.from_pretrained(folder), backend="torch")


def load_model(folder: Path, **kwargs: Any) -> PreTrainedModel:
    logging.disable_progress_bar()  # Mapping the weights is too quick to need a bar.
    return model_class_for(folder).from_pretrained(folder, **kwargs)


def load_model_from_args(folder: Path, args: argparse.Namespace) -> PreTrainedModel:
    """Load a model as the options of `generate`, `chat` and `serve` ask."""
    # As a device map, "cpu" would put every weight in memory. With no map, what does not fit stays on disk.
    device_map = None if args.device == "cpu" else args.device
    return load_model(folder, backend=args.backend, dtype=args.dtype, max_memory=args.max_memory, device_map=device_map)


def load_processor(folder: Path, args: argparse.Namespace) -> KimiK3Processor:
    if args.image_tokens is None:
        return KimiK3Processor.from_pretrained(folder)
    patches_per_token = MERGE_SIZE**2
    return KimiK3Processor.from_pretrained(folder, in_patch_limit=args.image_tokens * patches_per_token)
