"""Opening a checkpoint: its weights are mapped into memory, or get readers if they are to stay on disk.

transformers' own loader would take minutes over the full model's half a million tensors. So it gets only the float
weights that go in memory, and the rest are bound to their modules here.
"""

import contextlib
import gc
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..internals.transformers import skip_initialization
from ..network.experts import PackedExperts
from ..network.linear import PackedLinear
from ..offload.budget import MemoryPlan, WeightKind
from ..offload.direct_reads import Reader, ShardFile
from ..offload.disk_experts import DiskExperts, ExpertCache
from ..offload.disk_matrix import DiskMatrix, link_read_ahead
from ..offload.disk_slots import SlotRing
from ..offload.disk_tensor import DiskTensor
from ..offload.host_memory import HostMemory
from ..weights.banks import MatrixBank
from ..weights.headers import DTYPES, read_headers
from ..weights.mappings import MIN_PRIVATE_MAP_BYTES, Mappings, ReadOnlyFiles
from .gpu_placement import choose_devices, keep_named_experts_on_host
from .host_placement import plan_host_memory, stored_matrix
from .matching import HEAD_PREFIX, StoredTensors, TensorAssignment, match_tensors
from .memory_request import DeviceMap, MemoryRequest
from .quirks import sanitize


@dataclass
class OpenedWeights:
    """A checkpoint's weights, ready for a model. transformers loads `tensors`, and `bind` hands over the rest."""

    host_memory: HostMemory
    devices: Mapping[str, torch.device]
    tensors: dict[str, Tensor] = field(default_factory=dict)  # These are the floats in memory, by the model's names.
    carried: dict[str, Tensor] = field(default_factory=dict)  # The model does not run these, and saves them again.
    experts: dict[PackedExperts, dict[str, MatrixBank]] = field(default_factory=dict)
    projections: dict[PackedLinear, list[Tensor]] = field(default_factory=dict)  # Each has codes and scales, as bytes.
    disk_experts: dict[PackedExperts, DiskExperts] = field(default_factory=dict)
    disk_matrices: dict[nn.Module, DiskMatrix] = field(default_factory=dict)

    def bind(self, model: PreTrainedModel) -> None:
        """Give the model its packed weights, those on disk, and those that it only carries."""
        for experts, banks in self.experts.items():
            experts.banks = banks
        for experts, disk_experts in self.disk_experts.items():
            experts.on_disk = disk_experts
        for linear, (codes, scales) in self.projections.items():
            linear.set_matrix(codes, scales)
        for module, matrix in self.disk_matrices.items():
            if isinstance(module, PackedLinear):
                module.on_disk = matrix
            else:
                weight = nn.Parameter(DiskTensor(matrix))
                skip_initialization(weight)
                module.weight = weight
        language_model = getattr(model, "language_model", model)
        for name, tensor in self.carried.items():
            owner = language_model if name.startswith(HEAD_PREFIX) else model  # This gives it its released name.
            owner.carried_tensors[name] = tensor


class ShardFiles:
    """The checkpoint's files, each mapped once for the weights in memory, and opened once for those on disk."""

    def __init__(self, mappings: Mappings) -> None:
        self.mappings = mappings
        self.read_only = ReadOnlyFiles(mappings)
        self.opened: dict[str, ShardFile] = {}

    def open(self, path: str) -> ShardFile:
        if path not in self.opened:
            self.opened[path] = ShardFile(self.mappings.shard(path))
        return self.opened[path]

    def open_behind(self, bank: MatrixBank) -> list[ShardFile]:
        """Open the file that each of a bank's buffers maps."""
        paths = {id(buffer): path for path, buffer in self.read_only.mapped.items()}
        return [self.open(paths[id(buffer)]) for buffer in bank.buffers]


@contextlib.contextmanager
def garbage_collection_paused() -> Iterator[None]:
    """Pause Python's garbage collector, which would otherwise take half of the full model's loading time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@garbage_collection_paused()
def open_checkpoint(
    model: PreTrainedModel,
    paths: Sequence[str],
    dtype: torch.dtype,
    request: MemoryRequest,
    device_map: DeviceMap | None,
) -> OpenedWeights:
    """Fit a model on the meta device to these shards, choose where its weights go, and open them."""
    mappings = Mappings()
    with mappings.loading(paths):
        return open_tensors(model, read_headers(paths), mappings, dtype, request, device_map)


def open_tensors(
    model: PreTrainedModel,
    stored: StoredTensors,
    mappings: Mappings,
    dtype: torch.dtype,
    request: MemoryRequest,
    device_map: DeviceMap | None,
) -> OpenedWeights:
    assignment = match_tensors(model, stored, dtype)
    module_names = [name for name, _ in model.named_modules()]
    request.check_names([*module_names, *assignment.state_dict])

    keep_named_experts_on_host(model, request)
    request = replace(request, devices=choose_devices(model, assignment, request, device_map))
    plan, activations = plan_host_memory(model, assignment, stored, dtype, request)

    files = ShardFiles(mappings)
    weights = OpenedWeights(HostMemory(mappings, plan, activations), request.devices)
    map_packed_weights(assignment, files.read_only, weights)
    if plan.on_disk:
        open_on_disk(model, assignment, plan, files, weights)

    floats_in_memory = dict(assignment.state_dict)
    for part in plan.on_disk:
        name = f"{part.name}.weight"
        if name in floats_in_memory:
            del floats_in_memory[name]
            # transformers would allocate and initialize a parameter that it is given no tensor for.
            model.get_submodule(part.name).weight = None
    weights.tensors = open_floats(model, floats_in_memory, files)
    weights.carried = mappings.writable(assignment.carried)
    return weights


# Weights in memory


def map_packed_weights(assignment: TensorAssignment, files: ReadOnlyFiles, weights: OpenedWeights) -> None:
    """Map every packed matrix. Those that stay on disk are mapped too, since an untouched mapping costs nothing."""
    for experts, banks in assignment.experts.items():
        weights.experts[experts] = {
            matrix: map_bank(experts.shapes[matrix], entries, files) for matrix, entries in banks.items()
        }
    for linear, entries in assignment.projections.items():
        weights.projections[linear] = [files.rows(name, entry) for name, entry in entries.items()]


def map_bank(shape: tuple[int, int], entries: StoredTensors, files: ReadOnlyFiles) -> MatrixBank:
    """Map one matrix of all a layer's experts. `entries` has each expert's codes and then its scales."""
    # If a file cannot be mapped, the error names the first of these tensors that lies in it.
    first_names = {entry.path: name for name, entry in reversed(entries.items())}
    buffers = [files.whole(name, entries[name]) for name in first_names.values()]
    buffer_indices = {path: index for index, path in enumerate(first_names)}
    locations = np.array([(buffer_indices[entry.path], entry.start) for entry in entries.values()], dtype=np.int64)
    origin = "\n".join(files.mappings.shard(path).stamp for path in first_names)
    return MatrixBank(shape, buffers, locations.reshape(-1, 2, 2), origin)


def open_floats(model: PreTrainedModel, entries: StoredTensors, files: ShardFiles) -> dict[str, Tensor]:
    """Return float tensors in the shapes of the model's parameters, mapped copy-on-write where they can be."""
    model_tensors = model.state_dict()
    reader = Reader()
    tensors = {}
    for name, entry in entries.items():
        dtype = model_tensors[name].dtype
        stored_dtype = DTYPES[entry.dtype]
        is_misaligned = entry.start % stored_dtype.itemsize != 0
        needs_copy = dtype.is_floating_point and (dtype != stored_dtype or is_misaligned)
        if needs_copy and entry.nbytes >= MIN_PRIVATE_MAP_BYTES:
            # A large tensor is read a slab at a time. If it were mapped, its pages would take memory beside the copy.
            tensors[name] = DiskMatrix([entry], [files.open(entry.path)], dtype, SlotRing(reader, 0, 0)).load()
    tensors |= files.mappings.writable({name: entry for name, entry in entries.items() if name not in tensors})

    config = model.config.get_text_config()
    model.base_model.stored_shapes = sanitize(tensors, config, lambda name: f"{name} in {entries[name].path}")
    return tensors


# Weights on disk


def open_on_disk(
    model: PreTrainedModel, assignment: TensorAssignment, plan: MemoryPlan, files: ShardFiles, weights: OpenedWeights
) -> None:
    """Add to `weights` a reader for all that the plan leaves on disk. Each kind passes through its own ring."""
    reader = Reader()
    weights.host_memory.reader = reader
    weights.host_memory.streams_layers = any("layers." in part.name for part in plan.on_disk)
    rings = {}
    for kind in WeightKind:
        num_slots, slot_bytes = plan.rings.get(kind, (0, 0))
        rings[kind] = SlotRing(reader, num_slots, slot_bytes)
    open_disk_experts(model, plan, rings[WeightKind.EXPERTS], files, weights)
    weights.disk_matrices = open_disk_matrices(model, assignment, plan, rings, files)
    weights.host_memory.open_slab_cache(
        [weights.disk_matrices[model.get_submodule(part.name)] for part in plan.crowded_out]
    )


def open_disk_experts(
    model: PreTrainedModel, plan: MemoryPlan, ring: SlotRing, files: ShardFiles, weights: OpenedWeights
) -> None:
    """Add to `weights` the layers whose packed experts stay on disk, and the cache that they share."""
    layers = [part for part in plan.on_disk if part.num_experts]
    if not layers:
        return
    num_experts = sum(layer.num_experts for layer in layers)
    slot_bytes = max(layer.slot_size for layer in layers)
    cache = ExpertCache(ring, len(layers), num_experts, slot_bytes)
    cache.resize(plan.spare_bytes)
    weights.host_memory.expert_cache = cache

    for index, layer in enumerate(layers):
        experts = model.get_submodule(layer.name)
        banks = weights.experts[experts]
        bank_files = {matrix: files.open_behind(bank) for matrix, bank in banks.items()}
        weights.disk_experts[experts] = DiskExperts(cache, index, banks, bank_files)


def open_disk_matrices(
    model: PreTrainedModel,
    assignment: TensorAssignment,
    plan: MemoryPlan,
    rings: Mapping[WeightKind, SlotRing],
    files: ShardFiles,
) -> dict[nn.Module, DiskMatrix]:
    """Open the projections and embeddings that stay on disk, and return them by their modules."""
    matrices = {}
    trunk_matrices = []
    for part in plan.on_disk:
        if part.num_experts:
            continue
        module = model.get_submodule(part.name)
        entries = stored_matrix(part.name, module, assignment)
        entry_files = [files.open(entry.path) for entry in entries]
        form = module.format if isinstance(module, PackedLinear) else module.weight.dtype
        matrix = DiskMatrix(entries, entry_files, form, rings[part.kind], plan.kept_slabs.get(part.name, 0))
        matrices[module] = matrix
        if part.kind == WeightKind.TRUNK:
            trunk_matrices.append(matrix)
    link_read_ahead(trunk_matrices)  # Every pass uses these in the same order, so each can start the reads of the next.
    return matrices
