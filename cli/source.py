"""Finding and opening the checkpoint that the user named. It runs on the installed code, and never on its own."""

import argparse
import contextlib
import difflib
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME, logging

from ..chat.settings_files import read_settings
from ..chat.vocabulary import VOCAB_FILE
from ..checkpoint.memory_request import AUTOMATIC_MAPS, HOST_PLACES, parse_place
from ..configuration_kimi_k3 import MERGE_SIZE, WHOLE_TYPES, is_flat
from ..demo import MODEL
from ..modeling_kimi_k3 import KimiK3ForCausalLM, KimiK3ForConditionalGeneration
from ..ops.dispatch import choose_ops
from ..pretrained import check_generation_config
from ..processing_kimi_k3 import KimiK3Processor, read_image_settings
from ..server.defaults import GenerationSettings
from ..tokenization_kimi import TikTokenTokenizer
from .download import Download, nearest_existing, shard_paths
from .hub import Snapshot, fetch_small_files
from .settings import copy_tokenizer_and_settings, read_optional_json

HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


def find_checkpoint(source: str, revision: str | None = None) -> Path:
    """Return the folder for a path, a Hub id or "demo".

    For a Hub id, this is one commit's folder in the Hub's cache. No shard is fetched until `find_shards` is asked to.
    """
    folder = Path(source).expanduser()
    if is_hub_id(source):
        try:
            folder = fetch_small_files(source, revision)
        except OSError as error:
            raise OSError(f"{error}{spelling_advice(folder)}") from error
        if not (folder / "config.json").is_file():
            raise FileNotFoundError(f"{source} on the Hub has no config.json")
        return folder

    if source == "demo" and not (folder / "config.json").is_file():
        folder = MODEL
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"{source} is not a folder with a config.json{spelling_advice(folder)}")
    if revision is not None:
        raise ValueError(f"--revision is for a Hub id, and {source} is a folder")
    return folder


def is_hub_id(source: str) -> bool:
    """Tell whether a source has the form of a Hub id, and is not also the path of something."""
    return HUB_ID.fullmatch(source) is not None and not os.path.lexists(source)


def spelling_advice(folder: Path) -> str:
    """Return a sentence to end an error with if a checkpoint beside this path has a similar name, or else no text."""
    names = [config.parent.name for config in folder.parent.glob("*/config.json")]
    similar = difflib.get_close_matches(folder.name, names, n=1)
    return f". Did you mean the folder {folder.parent / similar[0]}?" if similar else ""


def find_shards(source: str, folder: Path) -> Download:
    """List the shards of the folder that `find_checkpoint` gave for this source, and find those that it lacks."""
    if is_hub_id(source):
        return Download.from_hub(Snapshot(source, folder))
    return Download(folder, shard_paths(folder))


def check_small_files(folder: Path) -> None:
    """Raise if the config, a file of settings or the tokenizer cannot be used."""
    read_config(folder)
    check_generation_config(read_optional_json(folder / GENERATION_CONFIG_NAME), folder / GENERATION_CONFIG_NAME)
    read_image_settings(folder, hub_options={})
    with tempfile.TemporaryDirectory() as scratch:  # Copying the files reads and checks each of them.
        copy_tokenizer_and_settings(folder, Path(scratch), copy_vocabulary=shutil.copyfile)
    if (folder / VOCAB_FILE).exists():
        TikTokenTokenizer.from_pretrained(folder)


def output_folder(name: str, source: Path) -> Path:
    """Return the folder that the user gave as OUT, or raise if it lies within the source or cannot be written."""
    out = Path(name).expanduser()
    if out.resolve().is_relative_to(source.resolve()):
        raise ValueError(f"OUT must lie outside {source}, which is never changed")
    existing = nearest_existing(out)
    if not existing.is_dir() or (out.is_symlink() and not out.exists()):
        raise NotADirectoryError(f"{out} cannot be a folder, because a file or a broken link is in the way")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise PermissionError(f"{out} cannot be written, because {existing} is read-only for this user")
    return out


def model_class_for(folder: Path) -> type[PreTrainedModel]:
    """Choose the class with vision for a whole checkpoint, and the one without for a text-only checkpoint."""
    config = read_settings(folder / "config.json")
    is_whole = config.get("model_type") in WHOLE_TYPES and not is_flat(config)
    return KimiK3ForConditionalGeneration if is_whole else KimiK3ForCausalLM


def read_config(folder: Path) -> PreTrainedConfig:
    return model_class_for(folder).config_class.from_pretrained(folder)


def empty_model(folder: Path) -> PreTrainedModel:
    """Build the checkpoint's modules on the meta device, with no weights."""
    config = read_config(folder)
    with torch.device("meta"):
        return model_class_for(folder)(config, backend="torch")


def load_model(folder: Path, **kwargs: Any) -> PreTrainedModel:
    logging.disable_progress_bar()  # Mapping the weights is too quick to need a bar.
    return model_class_for(folder).from_pretrained(folder, **kwargs)


def load_model_from_args(folder: Path, args: argparse.Namespace) -> PreTrainedModel:
    """Load a model as the options of `generate`, `chat` and `serve` ask, and first fetch any shards that it lacks."""
    check_device(args.device)
    check_backend(args.backend)
    # As a device map, "cpu" would put every weight in memory. With no map, what does not fit stays on disk.
    device_map = None if args.device == "cpu" else args.device
    options = {"backend": args.backend, "dtype": args.dtype, "max_memory": args.max_memory, "device_map": device_map}
    if is_hub_id(args.model):
        check_small_files(folder)
        download = find_shards(args.model, folder)
        if download.missing:
            download.check_free_space({})
            # A trial with the same options finds whatever is wrong with them, or with the checkpoint.
            with download.with_stand_ins() as stand_ins, contextlib.closing(load_model(stand_ins, **options)) as trial:
                check_trial(trial, args)
            del trial
            torch.cuda.empty_cache()  # The real model is to find the GPUs' memory free.
            download.fetch()
    return load_model(folder, **options)


def check_trial(model: PreTrainedModel, args: argparse.Namespace) -> None:
    """Raise now what the command would raise once it had the real model."""
    GenerationSettings.from_checkpoint(
        model.generation_config, tokenizer_end_ids=[], for_server=args.command == "serve"
    )
    model.prefix_store(args.prefix_memory)
    if args.command == "generate" and args.image and getattr(model, "vision_tower", None) is None:
        raise ValueError(f"--image needs a vision tower, and {args.model} has none")


def check_backend(name: str) -> None:
    """Raise a ValueError, which the command reports in one line, if this back end cannot run."""
    try:
        choose_ops(name)
    except RuntimeError as error:
        raise ValueError(f"--backend is {name}. {error}") from error


def check_device(name: str) -> None:
    """Raise if this is a GPU that the machine lacks, which torch would report only with a traceback."""
    if name in AUTOMATIC_MAPS or parse_place(name) in HOST_PLACES:
        return
    device = torch.device(name)
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    num_devices = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    if (device.index or 0) >= num_devices:
        raise ValueError(f"--device is {name}, and torch finds {num_devices} devices of that type")


def load_processor(folder: Path, args: argparse.Namespace) -> KimiK3Processor:
    if args.image_tokens is None:
        return KimiK3Processor.from_pretrained(folder)
    patches_per_token = MERGE_SIZE**2
    return KimiK3Processor.from_pretrained(folder, in_patch_limit=args.image_tokens * patches_per_token)
