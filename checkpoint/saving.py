"""Saving a model in the released layout: a shard for each layer, one for the embeddings and head, one for vision."""

import contextlib
import copy
import functools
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
from transformers import PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME, GENERATION_CONFIG_NAME, logging

from ..configuration_kimi_k3 import K31_ARCHITECTURE, K31_TYPE, WHOLE_TYPES
from ..files.staging import staged
from ..internals.transformers import clear_derived_flag
from ..network.moe import LatentMoE
from ..offload.disk_tensor import DiskTensor
from ..publisher import (
    PROCESSOR_FILE,
    auto_map,
    has_chosen_image_settings,
    upload_folder_for,
    without_transformers_copy,
    write_processor,
)
from ..training.parallel import gather_on_first_rank, is_sharded
from ..training.trainer_fsdp import with_left_out
from ..weights.headers import DTYPE_NAMES, CheckpointError, StoredTensor, read_index
from ..weights.packed_tensor import PackedTensor
from ..weights.virtual_tensor import in_memory
from .matching import SCORE_PREFIX, VISION_PREFIXES, is_classifier, list_names, match_tensors, update_packed_format
from .quirks import restore_stored_shapes, strip_model_prefix
from .staging import staged_with_code

LAYER_PREFIX = re.compile(r"layers\.(\d+)\.")
LAYER_SECTION, EMBEDDING_SECTION, VISION_SECTION = range(3)  # The shards are numbered in this order.


def save_checkpoint(
    model: PreTrainedModel,
    folder: Path,
    state_dict: Mapping[str, Tensor] | None,
    is_main_process: bool,
    pack_experts: bool,
    max_shard_size: int | str,
    variant: str | None,
) -> None:
    """Save a model, with the arguments of `save_pretrained`. If the model is sharded, every rank must call this."""
    tensors = with_left_out(model, model.state_dict() if state_dict is None else state_dict)
    if pack_experts:
        if state_dict is not None or is_sharded(tensors):
            raise ValueError("pack_experts needs a whole model and no state_dict. Save first, and pack what you load")
        with experts_packed(model):
            if is_main_process:
                write_checkpoint(model, folder, model.state_dict(), max_shard_size, variant)
    elif is_sharded(tensors):
        try:
            whole_tensors = gather_on_first_rank(tensors)
            if whole_tensors:  # Only the first rank gets them.
                write_checkpoint(model, folder, whole_tensors, max_shard_size, variant)
        finally:
            torch.distributed.barrier()
    elif is_main_process:
        write_checkpoint(model, folder, tensors, max_shard_size, variant)


def save_adapter(
    model: PreTrainedModel,
    folder: Path,
    state_dict: Mapping[str, Tensor] | None,
    is_main_process: bool,
    push_to_hub: bool,
    **kwargs: Any,
) -> None:
    """Let transformers save a model's own adapter, whose config and weights then replace older ones in one step."""
    save = functools.partial(
        PreTrainedModel.save_pretrained, model, is_main_process=is_main_process, state_dict=state_dict, **kwargs
    )
    with without_transformers_copy(model):  # An adapter runs on the code of its base model.
        if kwargs.get("distributed_checkpoint"):  # The ranks write into one folder together, so none can stage it.
            save(folder, push_to_hub=push_to_hub)
            return
        if model.should_save_on_this_rank(is_main_process):
            with staged(folder) as scratch:
                save(scratch)
        else:
            save(folder)  # This rank only helps to gather the tensors.
        # The ranks have met inside `save`, but that was before the files were in place.
        model.barrier_after_gathered_checkpoint_save(getattr(model.config, "distributed_config", None))
        if push_to_hub:
            with upload_folder_for(folder) as upload_folder:
                save(upload_folder, push_to_hub=True)


@contextlib.contextmanager
def experts_packed(model: PreTrainedModel) -> Iterator[None]:
    """Give the model MXFP4 experts for a while, and then its own again."""
    original_experts = {module: module.experts for module in model.modules() if isinstance(module, LatentMoE)}
    try:
        model.pack_experts()
        yield
    finally:
        for module, experts in original_experts.items():
            module.experts = experts
        update_packed_format(model)


def write_checkpoint(
    model: PreTrainedModel,
    folder: Path,
    state_dict: Mapping[str, Tensor],
    max_shard_size: int | str,
    variant: str | None,
) -> None:
    """Write the weights, the configs and the code. They replace an older checkpoint, and all its shards, at once."""
    tensors = tensors_to_store(model, state_dict)
    check_loadable(model, tensors)

    def old_files() -> set[str]:
        names = weight_files(folder, variant)
        return names if has_chosen_image_settings(folder) else {*names, PROCESSOR_FILE}

    def check_folder() -> None:
        old_files()  # With this, a damaged index is reported before the work and not after it.
        if (folder / ADAPTER_CONFIG_NAME).exists():
            raise FileExistsError(f"{folder} holds an adapter, which transformers would load on top of this model")

    with staged_with_code(folder, obsolete=old_files, check=check_folder) as scratch:
        write_configs(model, scratch)
        if model.processor_settings is not None and not has_chosen_image_settings(folder):
            write_processor(scratch, model.processor_settings, is_copy=True)
        write_shards(scratch, tensors, max_shard_size, variant)


def tensors_to_store(model: PreTrainedModel, state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a state dict as checkpoints have it: with tied weights only once, and with the shapes that were loaded."""
    tensors = {name: x.read() if isinstance(x, PackedTensor) else x for name, x in state_dict.items()}
    for name, source_name in model.all_tied_weights_keys.items():
        if model.get_parameter(name) is model.get_parameter(source_name):
            tensors.pop(name, None)
    without_values = [name for name, tensor in tensors.items() if tensor.is_meta]
    if without_values:
        raise ValueError(f"Cannot save {list_names(without_values)}: they are offloaded or were never loaded")
    restore_stored_shapes(tensors, model.base_model.stored_shapes)
    return tensors


def check_loadable(model: PreTrainedModel, tensors: Mapping[str, Tensor]) -> None:
    """Run the loader's checks before writing, so that a whole checkpoint is never replaced by one that is not."""
    if any(".base_layer." in name for name in tensors):
        raise ValueError("This model holds PEFT adapters. Save the PeftModel around it, or merge them first")

    # The loader accepts a checkpoint without these, so it would not notice that they have been lost.
    optional = [name for name, _ in model.named_parameters() if name.startswith((*VISION_PREFIXES, SCORE_PREFIX))]
    for path, module in model.named_modules():
        optional += [f"{path}.{name}".lstrip(".") for name in vars(module).get("carried_tensors", ())]
    missing = [name for name in optional if name not in tensors]
    if missing:
        raise ValueError(f"Nothing was saved, because the state dict lacks {list_names(missing)}")

    entries = {
        name: StoredTensor("the state dict", DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), 0, 0)
        for name, tensor in tensors.items()
    }
    with torch.device("meta"):
        empty_model = type(model)(copy.deepcopy(model.config), backend="torch")
    try:
        match_tensors(empty_model, entries, model.dtype)
    except CheckpointError as error:
        raise CheckpointError(f"Nothing was saved, because it would not load again. {error}") from None


def write_configs(model: PreTrainedModel, folder: Path) -> None:
    """Bring the config up to date with the model, and write it and the generation config."""
    update_packed_format(model)
    config = model.config
    config.dtype = model.dtype
    config.get_text_config().dtype = model.dtype
    class_name = type(model).__name__.removeprefix("FSDP")  # FSDP gives the model a subclass of its own.
    config.architectures = [
        K31_ARCHITECTURE if config.model_type == K31_TYPE and not is_classifier(model) else class_name
    ]
    config.auto_map = auto_map(is_whole=config.model_type in WHOLE_TYPES)
    config.to_json_file(folder / "config.json")
    if model.can_generate():
        clear_derived_flag(model.generation_config)  # Whatever the config holds by now is meant.
        model.generation_config.save_pretrained(folder)
    elif model.carried_generation_config is not None:
        (folder / GENERATION_CONFIG_NAME).write_bytes(model.carried_generation_config)


# Shards and their index


def write_shards(folder: Path, tensors: Mapping[str, Tensor], max_shard_size: int | str, variant: str | None) -> None:
    """Write the shards and their index into a folder that has its config.json already."""
    shards = split_into_shards(tensors, max_shard_size)
    weight_map: dict[str, str] = {}
    for number, names in enumerate(logging.tqdm(shards, desc="Writing shards"), start=1):
        # The released checkpoint also writes the number with five digits, and the total with six.
        path = folder / f"model{variant_suffix(variant)}-{number:05d}-of-{len(shards):06d}.safetensors"
        save_file({name: in_memory(tensors[name]).contiguous() for name in names}, path, metadata={"format": "pt"})
        shutil.copymode(folder / "config.json", path)  # safetensors makes the file private to its owner.
        weight_map |= dict.fromkeys(names, path.name)
    total_size = sum(tensor.nbytes for tensor in tensors.values())
    write_index(index_path(folder, variant), weight_map, total_size)


def split_into_shards(tensors: Mapping[str, Tensor], max_shard_size: int | str) -> list[list[str]]:
    """Return the names in each shard. A group, such as a layer, that exceeds `max_shard_size` gets several."""
    groups: dict[tuple[int, int], dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        # The splitter looks at each tensor's storage, which would pull a matrix on disk into memory for good.
        stand_in = tensor.to("meta") if isinstance(tensor, DiskTensor) else tensor
        groups.setdefault(shard_group(name), {})[name] = stand_in

    shards: list[list[str]] = []
    for key in sorted(groups):
        split = split_torch_state_dict_into_shards(groups[key], max_shard_size=max_shard_size)
        shards += split.filename_to_tensors.values()
    return shards


def shard_group(name: str) -> tuple[int, int]:
    """Return the section of the checkpoint that a tensor belongs in, and the number of its layer if it has one."""
    if name.startswith(VISION_PREFIXES):
        return VISION_SECTION, 0
    layer_match = LAYER_PREFIX.match(strip_model_prefix(name))
    if layer_match is None:
        return EMBEDDING_SECTION, 0
    return LAYER_SECTION, int(layer_match[1])


def write_index(path: Path, weight_map: Mapping[str, str], total_size: int) -> None:
    """Write the index that tells which shard holds each tensor."""
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    path.write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def weight_files(folder: Path, variant: str | None = None) -> set[str]:
    """Name the files in a folder that are its index, are listed in that index, or are named like shards."""
    index = index_path(folder, variant)
    indexed = {index.name, *read_index(index)} if index.exists() else set()
    shard_name = re.compile(rf"model{re.escape(variant_suffix(variant))}(-\d+-of-\d+)?\.safetensors")
    return {path.name for path in folder.iterdir() if path.name in indexed or shard_name.fullmatch(path.name)}


def index_path(folder: Path, variant: str | None) -> Path:
    return folder / f"model.safetensors.index{variant_suffix(variant)}.json"


def variant_suffix(variant: str | None) -> str:
    return f".{variant}" if variant else ""
