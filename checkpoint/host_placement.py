"""Which weights of a model stay on disk, given its checkpoint, what the user asked for, and the free memory."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from ..network.experts import PackedExperts
from ..network.linear import PackedLinear
from ..offload.budget import (
    AMPLE_CHUNK_TOKENS,
    RING_SLOTS,
    ActivationMemory,
    MemoryPlan,
    MovableWeights,
    WeightKind,
    format_bytes,
    least_budget,
    plan_memory,
)
from ..offload.disk_matrix import slot_size
from ..offload.disk_slots import room_for
from ..offload.free_memory import free_memory
from ..training.parallel import local_ranks
from ..weights.headers import DTYPES, StoredTensor
from .matching import VISION_PREFIXES, TensorAssignment
from .memory_request import MemoryRequest

USABLE_SHARE = 0.95  # of the free memory: a system that has to page is many times slower
MOVABLE = (nn.Linear, PackedLinear, nn.Embedding)
# These are small, and their weights are also read without calling them.
ALWAYS_IN_MEMORY = ("kv_b_proj", "_res_proj")


def entries_of(name: str, module: nn.Module, claims: TensorAssignment) -> list[StoredTensor]:
    if isinstance(module, PackedLinear):
        return list(claims.projections[module].values())
    return [claims.tensors[f"{name}.weight"]]


def experts_part(name: str, banks: Mapping[str, Mapping[str, StoredTensor]], count: int) -> MovableWeights:
    entries = [entry for bank in banks.values() for entry in bank.values()]
    files = {path: index << 48 for index, path in enumerate({entry.path for entry in entries})}
    spans = np.array([(files[x.path] + x.start, files[x.path] + x.end) for x in entries]).reshape(
        len(banks), count, -1, 2
    )
    starts, ends = np.sort(np.concatenate(spans, axis=1), axis=1).transpose(2, 0, 1)
    sizes, gaps = (ends - starts).sum(1), (starts[:, 1:] != ends[:, :-1]).sum(1)
    return MovableWeights(
        name, WeightKind.EXPERTS, int(sizes.sum()), room_for(int(sizes.max()), int(gaps.max()) + 1), experts=count
    )


def movable_parts(model: Any, claims: TensorAssignment, with_trunk: bool) -> Iterator[MovableWeights]:
    """In the order in which a pass uses them."""
    tied = {name.removesuffix(".weight") for pair in model.all_tied_weights_keys.items() for name in pair}
    for name, module in model.named_modules():
        if isinstance(module, PackedExperts):
            yield experts_part(name, claims.experts[module], module.count)
        elif with_trunk and type(module) in MOVABLE and name not in tied and not name.endswith(ALWAYS_IN_MEMORY):
            if name.startswith(VISION_PREFIXES):
                continue
            entries = entries_of(name, module, claims)
            nbytes = sum(x.nbytes for x in entries) if isinstance(module, PackedLinear) else module.weight.nbytes
            if isinstance(module, nn.Embedding):
                yield MovableWeights(name, WeightKind.EMBEDDINGS, nbytes, 0)
            else:
                yield MovableWeights(
                    name, WeightKind.EXPERTS if ".experts." in name else WeightKind.TRUNK, nbytes, slot_size(entries)
                )


def fixed_bytes(model: Any, claims: TensorAssignment, movable: set[str], request: MemoryRequest) -> int:
    """Of the host's weights that cannot stay on disk. One that a quantizer will round counts as a byte a value."""
    total = sum(
        entry.nbytes
        for name, module in model.named_modules()
        if isinstance(module, PackedLinear) and name not in movable and request.is_on_host(name)
        for entry in claims.projections[module].values()
    )
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name in claims.tensors and name.rpartition(".")[0] not in movable and request.is_on_host(name):
            if name.startswith(VISION_PREFIXES) and DTYPES[claims.tensors[name].dtype] == tensor.dtype:
                continue  # mapped, and not touched until an image needs it
            is_plain = type(tensor) in (torch.Tensor, nn.Parameter)
            total += math.prod(claims.tensors[name].shape) * (tensor.element_size() if is_plain else 1)
    return total


def plan_model(
    model: Any, claims: TensorAssignment, stored: Mapping[str, StoredTensor], dtype: torch.dtype, request: MemoryRequest
) -> tuple[MemoryPlan, ActivationMemory | None]:
    """For a model on the meta device. With a mesh, transformers places the trunk."""
    (local, world), mesh = local_ranks(), request.distribution
    # The ranks on one machine share its free memory and their mappings. `max_memory` is for each.
    sharers = local if request.limit is None else 1
    own = min(1, sharers / getattr(mesh.config, "ep_size", 1)) if mesh else 1
    parts = [
        part._replace(place=request.place_of(part.name), nbytes=math.ceil(part.nbytes * own))
        for part in movable_parts(model, claims, with_trunk=not mesh)
        if part.experts or request.is_on_host(part.name)
    ]
    work = ActivationMemory(model.config.get_text_config(), dtype.itemsize)
    reserve = work.least(sum(entry.nbytes for entry in stored.values()), len(stored))
    unmoved = (
        0
        if mesh and torch.accelerator.is_available()
        else fixed_bytes(model, claims, {part.name for part in parts}, request)
    )
    fixed = sharers * reserve + (unmoved * sharers // world if mesh else unmoved)
    budget = choose_budget(parts, fixed, request.limit, AMPLE_CHUNK_TOKENS * work.per_token)
    plan = plan_memory(parts, fixed, budget, work.room(budget) if reserve else 0)
    plan.spare //= sharers
    return plan, work if reserve else None


def choose_budget(parts: list[MovableWeights], fixed: int, limit: int | None, work_room: int) -> int:
    free, least = int(free_memory() * USABLE_SHARE), least_budget(parts, fixed)
    has_choices = any(part.place == "cpu" for part in parts)
    if limit is not None and limit < least:
        remark = ', with all that device_map puts on "cpu"' if has_choices else ""
        raise ValueError(
            f"max_memory is {format_bytes(limit)}, and this model needs at least {least:,} bytes{remark}. "
            f"Give it {rounded_up(least)} or more"
        )
    if has_choices:  # what the user put on "cpu" is mapped, and the system pages it if need be
        free = max(free, least_budget(parts, fixed, RING_SLOTS) + work_room)
    if free < least:
        raise ValueError(
            f"This machine or container has {format_bytes(free)} of memory to spare, "
            f"and this model needs at least {rounded_up(least)}"
        )
    return free if limit is None else min(free, limit)


def rounded_up(count: int) -> str:
    """As `max_memory` reads it."""
    return f"{-(-count // 10**6)}MB" if count > 10**7 else f"{-(-count // 1000)}KB"
