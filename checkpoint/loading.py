"""Opening a checkpoint: mapping the weights that go in memory, and readers for those that stay on disk."""

import contextlib
import gc
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..network.experts import PackedExperts
from ..network.linear import PackedLinear
from ..offload.budget import MemoryPlan, MovableWeights, WeightKind
from ..offload.direct_reads import Reader, ShardFile
from ..offload.disk_experts import DiskExperts, ExpertCache
from ..offload.disk_matrix import DiskMatrix, chain
from ..offload.disk_slots import SlotRing
from ..offload.disk_tensor import DiskTensor
from ..offload.host_memory import HostMemory
from ..weights.banks import MatrixBank
from ..weights.headers import DTYPES, StoredTensor, read_headers
from ..weights.mappings import SMALLEST_PRIVATE_MAP, Mappings, ReadOnlyFiles
from .gpu_placement import choose_devices
from .host_placement import entries_of, plan_model
from .matching import StoredTensors, TensorAssignment, match
from .memory_request import MemoryRequest
from .quirks import sanitize


@dataclass
class Weights:
    host_memory: HostMemory
    devices: Mapping[str, torch.device]
    tensors: dict[str, Tensor] = field(default_factory=dict)  # for transformers to place, under the model's names
    carried: dict[str, Tensor] = field(default_factory=dict)
    experts: dict[PackedExperts, dict[str, MatrixBank]] = field(default_factory=dict)
    projections: dict[PackedLinear, list[Tensor]] = field(default_factory=dict)  # codes and scales, as bytes
    on_disk: dict[Any, DiskMatrix | DiskExperts] = field(default_factory=dict)  # by module

    def bind(self, model: Any) -> None:
        """Give the model all but `tensors`."""
        for experts, banks in self.experts.items():
            experts.banks = banks
        for linear, parts in self.projections.items():
            linear.set_matrix(*parts)
        for module, source in self.on_disk.items():
            if isinstance(source, DiskMatrix) and isinstance(source.form, torch.dtype):
                module.weight = nn.Parameter(DiskTensor(source))
                module.weight._is_hf_initialized = True
            else:
                module.on_disk = source
        model.carried_tensors = self.carried


class Shards(dict[str, ShardFile]):
    """Opens each file on first use."""

    def __init__(self, mappings: Mappings) -> None:
        self.mappings = mappings

    def __missing__(self, path: str) -> ShardFile:
        return self.setdefault(path, ShardFile(path, self.mappings))


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Python's garbage collector would otherwise take half of the time that the full model needs to load."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@collector_paused()
def open_checkpoint(
    model: Any, paths: Iterable[str], dtype: torch.dtype, request: MemoryRequest, device_map: Any
) -> Weights:
    """Shape a model on the meta device after these shards, check them, and open them within the budget."""
    stored, mappings = read_headers(paths), Mappings()
    claims = match(model, stored, dtype)
    request.check([name for name, _ in model.named_modules()] + list(claims.tensors))
    request = replace(request, devices=choose_devices(model, claims, request, device_map))
    plan, work = plan_model(model, claims, stored, dtype, request)
    weights = Weights(HostMemory(mappings, plan, work), request.devices)
    files = ReadOnlyFiles(mappings)
    shards = Shards(mappings)
    for experts, banks in claims.experts.items():
        weights.experts[experts] = {name: map_bank(experts.shapes[name], x, files) for name, x in banks.items()}
    for linear, parts in claims.projections.items():
        weights.projections[linear] = [files.rows(*part) for part in parts.items()]
    if plan.on_disk:
        open_on_disk(model, claims, plan, weights, files, shards)
    left_out = {f"{part.name}.weight" for part in plan.on_disk} & claims.tensors.keys()
    for name in left_out:
        model.get_submodule(name.removesuffix(".weight")).weight = None
    weights.tensors = open_floats(model, {x: entry for x, entry in claims.tensors.items() if x not in left_out}, shards)
    weights.carried = mappings.writable(claims.carried)
    return weights


def map_bank(shape: tuple[int, int], entries: StoredTensors, files: ReadOnlyFiles) -> MatrixBank:
    holders = {entry.path: name for name, entry in reversed(entries.items())}
    paths = {path: index for index, path in enumerate(holders)}
    places = np.array([(paths[entry.path], entry.start) for entry in entries.values()], dtype=np.int64)
    return MatrixBank(shape, [files.whole(name, entries[name]) for name in holders.values()], places.reshape(-1, 2, 2))


def open_floats(model: Any, entries: StoredTensors, shards: Shards) -> dict[str, Tensor]:
    """Large matrices that need a copy get it a slab at a time, as their mapped pages would count twice."""
    wanted, reader, tensors = model.state_dict(), Reader(), {}
    for name, entry in entries.items():
        stored, dtype = DTYPES[entry.dtype], wanted[name].dtype
        needs_copy = dtype.is_floating_point and (dtype != stored or entry.start % stored.itemsize)
        if needs_copy and entry.nbytes >= SMALLEST_PRIVATE_MAP:
            tensors[name] = DiskMatrix([entry], [shards[entry.path]], dtype, SlotRing(reader, 0, 0)).load()
    tensors |= shards.mappings.writable({name: entry for name, entry in entries.items() if name not in tensors})
    config = model.config.get_text_config()
    model.base_model.stored_shapes = sanitize(tensors, config, lambda name: f"{name} in {entries[name].path}")
    return tensors


def open_on_disk(
    model: Any, claims: TensorAssignment, plan: MemoryPlan, weights: Weights, files: ReadOnlyFiles, shards: Shards
) -> None:
    host_memory, reader = weights.host_memory, Reader()
    rings = {kind: SlotRing(reader, *plan.rings.get(kind, (0, 0))) for kind in WeightKind}
    host_memory.reader, host_memory.streams_layers = reader, any("layers." in part.name for part in plan.on_disk)
    if cached := [part for part in plan.on_disk if part.experts]:
        count, slot = sum(part.experts for part in cached), max(part.slot for part in cached)
        host_memory.expert_cache = ExpertCache(rings[WeightKind.EXPERTS], len(cached), count, slot)
        host_memory.expert_cache.resize(plan.spare)
        mapped = {id(buffer): path for path, buffer in files.mapped.items()}
        for layer, part in enumerate(cached):
            banks = weights.experts[module := model.get_submodule(part.name)]
            sources = {name: [shards[mapped[id(x)]] for x in bank.buffers] for name, bank in banks.items()}
            weights.on_disk[module] = DiskExperts(host_memory.expert_cache, layer, banks, sources)

    def open_matrix(part: MovableWeights) -> DiskMatrix:
        module = model.get_submodule(part.name)
        entries: list[StoredTensor] = entries_of(part.name, module, claims)
        form = module.format if isinstance(module, PackedLinear) else module.weight.dtype
        sources, kept = [shards[entry.path] for entry in entries], plan.kept_slabs.get(part.name, 0)
        weights.on_disk[module] = matrix = DiskMatrix(entries, sources, form, rings[part.kind], kept)
        return matrix

    matrices = {part: open_matrix(part) for part in plan.on_disk if not part.experts}
    chain([matrix for part, matrix in matrices.items() if part.kind == WeightKind.TRUNK])
