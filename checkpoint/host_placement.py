"""Choosing which of a model's weights stay on disk, given its checkpoint, the user's request and the free memory.

This file measures the model and settles on a budget, which offload/budget.py then shares out. The *trunk* is every
projection outside the routed experts, so each token reads all of it.
"""

import functools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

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
    min_budget,
    plan_memory,
    total_bytes,
)
from ..offload.claims import LEDGER, Claim, MappedWeights
from ..offload.disk_matrix import slot_size
from ..offload.disk_slots import slot_size_for
from ..training.parallel import world_sizes
from ..weights.headers import DTYPES, StoredTensor
from .matching import VISION_PREFIXES, StoredTensors, TensorAssignment
from .memory_request import MemoryRequest

MOVABLE_CLASSES = (nn.Linear, PackedLinear, nn.Embedding)  # A quantizer's subclasses of these cannot stay on disk.
# These projections are small. Other modules read the first two without calling them, and the last may not be stored.
ALWAYS_IN_MEMORY = ("kv_b_proj", "_res_proj", "score")
FILE_SPACING = 1 << 48  # This is more bytes than any file has.


class HostWeight(NamedTuple):
    """The bytes that a weight takes if it is in memory."""

    nbytes: int
    mapped_entry: StoredTensor | None  # It is None for a weight that is copied.


def plan_host_memory(
    model: PreTrainedModel,
    assignment: TensorAssignment,
    stored: StoredTensors,
    dtype: torch.dtype,
    request: MemoryRequest,
) -> tuple[MemoryPlan, ActivationMemory | None]:
    """Plan the host's memory for a model on the meta device, and return the plan and the estimates for its passes.

    The estimates are None for a toy model, whose passes are not counted.
    """
    num_local_ranks, world_size = world_sizes()
    # The ranks on one machine share its free memory and their mappings, but `max_memory` is a limit for each.
    ranks_in_budget = num_local_ranks if request.host_limit is None else 1
    movable = movable_on_host(model, assignment, request, ranks_in_budget)

    activations = ActivationMemory(model.config.get_text_config(), dtype.itemsize)
    stored_bytes = sum(entry.nbytes for entry in stored.values())
    working_bytes = activations.min_overhead(stored_bytes, len(stored))
    is_toy = working_bytes == 0

    is_distributed = request.distribution is not None
    unmovable = []
    if not (is_distributed and torch.accelerator.is_available()):  # Otherwise transformers puts these on the GPUs.
        unmovable = list(unmovable_weights(model, assignment, {part.name for part in movable}, request))
    weight_bytes = sum(weight.nbytes for weight in unmovable)
    if request.distribution is not None:
        num_replicas = getattr(request.distribution.config, "dp_replicate_size", 1)  # Each has all the weights.
        weight_bytes = weight_bytes * ranks_in_budget * num_replicas // world_size
        unmovable = [HostWeight(weight_bytes, None)]  # Each rank copies its own part.
    fixed_bytes = ranks_in_budget * working_bytes + weight_bytes

    weights = {part.name: HostWeight(part.nbytes, mapped_entry(model, assignment, part)) for part in movable}
    prompt_bytes = AMPLE_CHUNK_TOKENS * activations.per_token
    with LEDGER.lock:
        room = LEDGER.room_for(fixed_bytes + total_bytes(movable))
        shared_bytes = LEDGER.shared_bytes(mapped_weights(weights.values()))
        shared_fixed = LEDGER.shared_bytes(mapped_weights(unmovable))
        # Another model's weights are no reason to refuse this one: at worst, the system reads some of them again.
        least = min_budget(movable, fixed_bytes, RING_SLOTS) + shared_bytes
        available = max(room.unclaimed + shared_bytes + shared_fixed, min(least, room.usable))
        budget = choose_budget(movable, fixed_bytes, available, request.host_limit, prompt_bytes)
        plan = plan_memory(movable, fixed_bytes, budget, 0 if is_toy else activations.prompt_room(budget))

        for part in plan.on_disk:
            del weights[part.name]
        claim = claim_for(plan, [*unmovable, *weights.values()], ranks_in_budget * prompt_bytes)
        claim.limit = request.host_limit
        claim.num_ranks = ranks_in_budget
        if budget > available:  # The user's map has made the budget grow.
            claim.min_spare = plan.spare_bytes
        plan.spare_bytes //= ranks_in_budget
        plan.is_distributed = is_distributed
        LEDGER.add(plan, claim)
    LEDGER.update(should_wait=True)
    return plan, None if is_toy else activations


# Measuring the weights


def movable_on_host(
    model: PreTrainedModel, assignment: TensorAssignment, request: MemoryRequest, ranks_in_budget: int
) -> list[MovableWeights]:
    """List the host's weights that can stay on disk, each with the place that the user chose for it, if any."""
    share: float = 1
    if request.distribution is not None:
        # With expert parallelism, each rank reads only its own part of the experts.
        share = min(1, ranks_in_budget / getattr(request.distribution.config, "ep_size", 1))
    # In a distributed model, transformers places everything but the packed experts.
    parts = movable_weights(model, assignment, only_packed_experts=request.distribution is not None)
    return [
        part._replace(place=request.host_place_of(part.name), nbytes=math.ceil(part.nbytes * share))
        for part in parts
        if part.num_experts or request.is_on_host(part.name)  # The host holds packed experts even if they run on a GPU.
    ]


def movable_weights(
    model: PreTrainedModel, assignment: TensorAssignment, only_packed_experts: bool
) -> Iterator[MovableWeights]:
    """Yield the weights that can stay on disk, in the order in which a pass uses them."""
    tied_modules = {name.removesuffix(".weight") for pair in model.all_tied_weights_keys.items() for name in pair}
    for name, module in model.named_modules():
        if isinstance(module, PackedExperts):
            yield measure_experts(name, assignment.experts[module], module.num_experts)
        elif not only_packed_experts and type(module) in MOVABLE_CLASSES:
            is_excluded = name in tied_modules or name.endswith(ALWAYS_IN_MEMORY) or name.startswith(VISION_PREFIXES)
            if not is_excluded:
                yield measure_matrix(name, module, assignment)


def measure_matrix(
    name: str, module: nn.Linear | PackedLinear | nn.Embedding, assignment: TensorAssignment
) -> MovableWeights:
    """Find the bytes of one matrix in memory, and those of a slot to read it through."""
    if isinstance(module, nn.Embedding):
        return MovableWeights(name, WeightKind.EMBEDDINGS, module.weight.nbytes, 0)  # They are read by the row.
    entries = stored_matrix(name, module, assignment)
    # A packed matrix is used as it is stored, but floats are cast to the model's dtype.
    nbytes = sum(entry.nbytes for entry in entries) if isinstance(module, PackedLinear) else module.weight.nbytes
    kind = WeightKind.EXPERTS if ".experts." in name else WeightKind.TRUNK
    return MovableWeights(name, kind, nbytes, slot_size(entries))


def stored_matrix(name: str, module: nn.Module, assignment: TensorAssignment) -> list[StoredTensor]:
    """Return where a module's matrix is stored: in one float tensor, or in its codes and its scales."""
    if isinstance(module, PackedLinear):
        return list(assignment.projections[module].values())
    return [assignment.state_dict[f"{name}.weight"]]


def measure_experts(name: str, banks: Mapping[str, StoredTensors], num_experts: int) -> MovableWeights:
    """Find the bytes of a layer's packed experts, and those of a slot that any one of them can be read into.

    A slot needs padding for each run of adjacent bytes, so its size depends on how scattered an expert's tensors are.
    """
    entries = [entry for bank in banks.values() for entry in bank.values()]
    # The files get addresses far apart, so that tensors in different files never seem to be adjacent.
    paths = {entry.path for entry in entries}
    bases = {path: index * FILE_SPACING for index, path in enumerate(paths)}
    spans = np.array([(bases[entry.path] + entry.start, bases[entry.path] + entry.end) for entry in entries])

    spans_by_bank = spans.reshape(len(banks), num_experts, -1, 2)
    spans_by_expert = np.sort(np.concatenate(spans_by_bank, axis=1), axis=1)  # [experts, tensors, start and end]
    starts = spans_by_expert[..., 0]
    ends = spans_by_expert[..., 1]
    expert_bytes = (ends - starts).sum(axis=1)
    num_runs = 1 + (starts[:, 1:] != ends[:, :-1]).sum(axis=1)

    slot_bytes = slot_size_for(int(expert_bytes.max()), int(num_runs.max()))
    return MovableWeights(name, WeightKind.EXPERTS, int(expert_bytes.sum()), slot_bytes, num_experts=num_experts)


def unmovable_weights(
    model: PreTrainedModel, assignment: TensorAssignment, movable_names: set[str], request: MemoryRequest
) -> Iterator[HostWeight]:
    """Yield the host's weights that cannot stay on disk."""
    for name, module in model.named_modules():
        if isinstance(module, PackedLinear) and name not in movable_names and request.is_on_host(name):
            for stored in assignment.projections[module].values():
                yield HostWeight(stored.nbytes, stored)

    for name, tensor in model.state_dict(keep_vars=True).items():
        entry = assignment.state_dict.get(name)
        module_name, _, _ = name.rpartition(".")
        if entry is None or module_name in movable_names or not request.is_on_host(name):
            continue
        is_mapped = DTYPES[entry.dtype] == tensor.dtype
        if name.startswith(VISION_PREFIXES) and is_mapped:
            continue  # It is not touched until an image needs it.
        if type(tensor) in (torch.Tensor, nn.Parameter):
            yield HostWeight(math.prod(entry.shape) * tensor.element_size(), entry if is_mapped else None)
        else:  # A weight that a quantizer will round has a class of its own, and counts as one byte a value.
            yield HostWeight(math.prod(entry.shape), None)


def mapped_entry(model: PreTrainedModel, assignment: TensorAssignment, part: MovableWeights) -> StoredTensor | None:
    """Return the first stored tensor of weights that would be mapped, or None if they would be cast."""
    module = model.get_submodule(part.name)
    if isinstance(module, PackedExperts):
        first_bank, *_ = assignment.experts[module].values()
        return next(iter(first_bank.values()))
    entry, *_ = stored_matrix(part.name, module, assignment)
    return entry if isinstance(module, PackedLinear) or DTYPES[entry.dtype] == module.weight.dtype else None


def mapped_weights(weights: Iterable[HostWeight]) -> MappedWeights:
    """Pick out the weights that are mapped, and name them so that other paths to their files give the same names."""
    stat = functools.cache(os.stat)
    mapped = {}
    for num_bytes, entry in weights:
        if entry is not None and num_bytes:
            file = stat(entry.path)
            mapped[file.st_dev, file.st_ino, entry.start] = num_bytes
    return mapped


# The budget


def claim_for(plan: MemoryPlan, in_memory: Sequence[HostWeight], prompt_bytes: int) -> Claim:
    """Describe a plan to the other models of the process."""
    mapped = mapped_weights(in_memory)
    copied_bytes = sum(weight.nbytes for weight in in_memory if weight.mapped_entry is None)
    working_bytes = plan.budget - plan.spare_bytes - sum(mapped.values()) - copied_bytes
    cache_bytes = sum(part.slot_size * part.num_experts for part in plan.on_disk) + total_bytes(plan.crowded_out)
    return Claim(mapped, copied_bytes, working_bytes, wanted_spare=cache_bytes + prompt_bytes)


def choose_budget(
    movable: Sequence[MovableWeights], fixed_bytes: int, available: int, limit: int | None, prompt_bytes: int
) -> int:
    """Return the smaller of the available memory and the user's limit, or raise if the model cannot run in that.

    `prompt_bytes` is the room for the activations of a long prompt.
    """
    needed = min_budget(movable, fixed_bytes)
    has_cpu_entries = any(part.place == "cpu" for part in movable)
    if limit is not None and limit < needed:
        remark = ', with all that device_map puts on "cpu"' if has_cpu_entries else ""
        raise ValueError(
            f"max_memory is {format_bytes(limit)}, and this model needs at least {needed:,} bytes{remark}. "
            f"Give it {format_size_rounded_up(needed)} or more"
        )
    if has_cpu_entries:
        # What the user put on "cpu" is mapped even if it does not fit, and the system pages it as needed.
        available = max(available, min_budget(movable, fixed_bytes, RING_SLOTS) + prompt_bytes)
    if available < needed:
        raise ValueError(
            f"This machine or container has {format_bytes(available)} of memory to spare, "
            f"and this model needs at least {format_size_rounded_up(needed)}"
        )
    return available if limit is None else min(available, limit)


def format_size_rounded_up(num_bytes: int) -> str:
    """Spell a size so that it is enough if the user copies it into `max_memory`."""
    if num_bytes > 10**7:
        return f"{math.ceil(num_bytes / 10**6)}MB"
    return f"{math.ceil(num_bytes / 1000)}KB"
