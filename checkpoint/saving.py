"""Writing the released layout: a shard for each layer, one for the embeddings, and one for vision."""

import contextlib
import copy
import json
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import logging

from ..network.moe import LatentMoE
from ..offload.disk_tensor import DiskTensor
from ..remote_code import auto_map
from ..training.parallel import gathered, is_sharded
from ..weights.headers import DTYPE_NAMES, CheckpointError, StoredTensor, read_index
from ..weights.virtual_tensor import in_memory
from .matching import VISION_PREFIXES, describe_packing, list_names, match
from .quirks import restore_stored_shapes, strip_model_prefix
from .staging import staged_with_code

LAYER = re.compile(r"layers\.(\d+)\.")


def weight_files(folder: Path, variant: str | None = None) -> set[str]:
    """The names of the index that a folder holds, of the shards that it lists, and of others named like shards."""
    tag = f".{variant}" if variant else ""
    index = folder / f"model.safetensors.index{tag}.json"
    pattern = re.compile(rf"model{re.escape(tag)}(-\d+-of-\d+)?\.safetensors")
    indexed = {index.name, *read_index(index)} if index.exists() else set()
    return {path.name for path in folder.iterdir() if path.name in indexed or pattern.fullmatch(path.name)}


def save_in_any_form(
    model: Any, folder: Path, state_dict: Any, is_main_process: bool, pack_experts: bool, *naming: Any
) -> None:
    """All ranks of a sharded model call it. `naming` is the rest of `save_model`'s arguments."""
    tensors = model.state_dict() if state_dict is None else state_dict
    if pack_experts:
        if state_dict is not None or is_sharded(tensors):
            raise ValueError("pack_experts needs a whole model and no state_dict. Save first, and pack what you load")
        with experts_packed(model):
            save_in_any_form(model, folder, None, is_main_process, False, *naming)
    elif is_sharded(tensors):
        try:
            if tensors := gathered(tensors):
                save_model(model, folder, tensors, *naming)
        finally:
            torch.distributed.barrier()
    elif is_main_process:
        save_model(model, folder, tensors, *naming)


@contextlib.contextmanager
def experts_packed(model: Any) -> Iterator[None]:
    before = {module: module.experts for module in model.modules() if isinstance(module, LatentMoE)}
    try:
        model.pack_experts()
        yield
    finally:
        for module, experts in before.items():
            module.experts = experts
        describe_packing(model)


def save_model(
    model: Any, folder: Path, state_dict: Mapping[str, Tensor], max_shard_size: int | str, variant: str | None
) -> None:
    tensors = stored_tensors(model, state_dict)
    check_loadable(model, tensors)
    with staged_with_code(folder) as scratch:
        old = weight_files(folder, variant)
        write_settings(model, scratch)
        write_shards(scratch, tensors, max_shard_size, f".{variant}" if variant else "")
        stale = old - {path.name for path in scratch.iterdir()}
    for name in stale:
        (folder / name).unlink()


def stored_tensors(model: Any, state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    tensors = dict(state_dict)
    for name, source in model.all_tied_weights_keys.items():
        if model.get_parameter(name) is model.get_parameter(source):
            tensors.pop(name, None)
    if absent := [name for name, tensor in tensors.items() if tensor.is_meta]:
        raise ValueError(f"Cannot save {list_names(absent)}: they are offloaded or were never loaded")
    restore_stored_shapes(tensors, model.base_model.stored_shapes)
    return tensors


def check_loadable(model: Any, tensors: Mapping[str, Tensor]) -> None:
    """Run the loader's checks first, so that a whole checkpoint is never replaced by one that is not."""
    if any(".base_layer." in name for name in tensors):
        raise ValueError("This model holds PEFT adapters. Save the PeftModel around it, or merge them first")
    optional = [
        *model.carried_tensors,
        *(name for name, _ in model.named_parameters() if name.startswith(VISION_PREFIXES)),
    ]
    if missing := [name for name in optional if name not in tensors]:
        raise ValueError(f"Nothing was saved, because the state dict lacks {list_names(missing)}")
    entries = {
        name: StoredTensor("the state dict", DTYPE_NAMES[x.dtype], tuple(x.shape), 0, 0) for name, x in tensors.items()
    }
    with torch.device("meta"):
        blank = type(model)(copy.deepcopy(model.config), backend="torch")
    try:
        match(blank, entries, model.dtype)
    except CheckpointError as error:
        raise CheckpointError(f"Nothing was saved, because it would not load again. {error}") from None


def shard_order(name: str) -> tuple[int, int]:
    if name.startswith(VISION_PREFIXES):
        return 2, 0
    layer = LAYER.match(strip_model_prefix(name))
    return (0, int(layer[1])) if layer else (1, 0)


def write_shards(folder: Path, tensors: Mapping[str, Tensor], max_shard_size: int | str, tag: str) -> None:
    groups: dict[tuple[int, int], dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        groups.setdefault(shard_order(name), {})[name] = tensor.to("meta") if isinstance(tensor, DiskTensor) else tensor
    shards = [
        names
        for _, group in sorted(groups.items())
        for names in split_torch_state_dict_into_shards(
            group, max_shard_size=max_shard_size
        ).filename_to_tensors.values()
    ]
    weight_map: dict[str, str] = {}
    for number, names in enumerate(logging.tqdm(shards, desc="Writing shards"), 1):
        shard = f"model{tag}-{number:05d}-of-{len(shards):06d}.safetensors"
        save_file(
            {name: in_memory(tensors[name]).contiguous() for name in names}, folder / shard, metadata={"format": "pt"}
        )
        shutil.copymode(folder / "config.json", folder / shard)  # safetensors makes it private to its owner
        weight_map |= dict.fromkeys(names, shard)
    size = sum(tensor.nbytes for tensor in tensors.values())
    write_index(folder / f"model.safetensors.index{tag}.json", weight_map, size)


def write_index(path: Path, weight_map: Mapping[str, str], size: int) -> None:
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    path.write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def write_settings(model: Any, folder: Path) -> None:
    config = model.config
    describe_packing(model)
    config.dtype = config.get_text_config().dtype = model.dtype
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.auto_map = auto_map(config.model_type)
    config.to_json_file(folder / "config.json")
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
