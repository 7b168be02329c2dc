"""A model's budget on its GPUs at work: the experts' slots take what the passes leave, and give way when one grows."""

import weakref
from collections.abc import Callable, Mapping, Sequence

import torch

from ..configuration_kimi_k3 import KimiK3TextConfig
from ..ops.dispatch import Ops
from .budget import AMPLE_CHUNK_TOKENS, MIN_CHUNK_TOKENS, ActivationMemory, PassSize, format_bytes
from .gpu_experts import GPU_WAVE_VALUES, ExpertLayer, GpuExperts
from .gpu_link import PASSING_SLOTS, GpuLink
from .gpu_policy import share_slots
from .gpu_slots import SlotLayout

USABLE_SHARE = 0.92  # The allocator's fragments, graphs and libraries take the rest.
# A pass takes this many times the memory that it takes on the CPU kernels. Most of the extra is for chunked KDA.
GPU_ACTIVATION_FACTOR = 1.75
PASSES_BEFORE_GROWING = 512  # Growing the slots empties them, so it waits for this many small passes in a row.
UNLIMITED = 1 << 62


def free_gpu_memory(device: torch.device) -> int:
    """Return the bytes that we may still take on a GPU."""
    free, _ = torch.cuda.mem_get_info(device)
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int((free + idle) * USABLE_SHARE)


def min_activation_bytes(config: KimiK3TextConfig, dtype: torch.dtype) -> int:
    """Return the bytes that every GPU leaves for a chunk of a prompt, and for a wave of its experts' rows."""
    latent_size = config.routed_expert_hidden_size or config.hidden_size
    wave_values = min(GPU_WAVE_VALUES, AMPLE_CHUNK_TOKENS * config.num_experts_per_token * latent_size)
    chunk = ActivationMemory(config, dtype.itemsize).for_pass(1, AMPLE_CHUNK_TOKENS, AMPLE_CHUNK_TOKENS)
    return int(GPU_ACTIVATION_FACTOR * chunk) + 4 * dtype.itemsize * wave_values


class SlotPool:
    """One GPU's `budget` of bytes for activations and slots. The slots are shared out among the layers on it."""

    def __init__(self, device: torch.device, budget: int, layers: Sequence[ExpertLayer], cpu_ops: Ops) -> None:
        self.budget = budget
        self.link = GpuLink(device, SlotLayout(layers[0].shapes), cpu_ops)
        # Without a cycle of references, dropping the model frees the GPU at once.
        self.layers: list[ExpertLayer] = [weakref.proxy(layer) for layer in layers]
        self.reserved: int | None = None  # These bytes are left free for activations.
        self.small_passes = 0

    def __str__(self) -> str:
        link = self.link
        num_slots = sum(len(layer.on_gpu.slots) for layer in self.layers if layer.on_gpu)
        num_experts = sum(layer.num_experts for layer in self.layers)
        text = f"{num_slots:,} of {num_experts:,} experts, {format_bytes(num_slots * link.layout.size)}"
        if link.needed:
            text += f"; of {link.needed:,} needed, {link.found:,} were there and {link.copied:,} copied"
        return text

    def reserve(self, num_bytes: int, drop_references: Callable[[], None]) -> None:
        """Leave this much for activations. If the slots must change, `drop_references` lets go of the old ones."""
        if self.reserved is None:
            self.reserved = num_bytes
        else:
            self.small_passes = self.small_passes + 1 if 2 * num_bytes < self.reserved else 0
            is_fitting = num_bytes <= self.reserved and self.small_passes < PASSES_BEFORE_GROWING
            if is_fitting and all(layer.on_gpu for layer in self.layers):
                return
            self.reserved = num_bytes * 5 // 4  # The margin keeps a growing cache from resizing them at every step.
        self.resize((self.budget - self.reserved) // self.link.layout.size, drop_references)

    def resize(self, capacity: int, drop_references: Callable[[], None]) -> None:
        """Share `capacity` slots among the layers. A layer whose share changes starts again with empty slots."""
        counts = [0 if layer.stays_on_host else layer.num_experts for layer in self.layers]
        holds_all = capacity >= sum(counts) and all(counts)
        if not holds_all:
            capacity -= 2 * PASSING_SLOTS
        changed = [
            (layer, share, layer.on_gpu.planner if layer.on_gpu else None)
            for layer, share in zip(self.layers, share_slots(counts, capacity), strict=True)
            if not layer.on_gpu or layer.on_gpu.link is not self.link or len(layer.on_gpu.slots) != share
        ]
        with self.link.lock:
            # All the old slots go before any new ones are made, since both might not fit.
            for layer, _, _ in changed:
                drop_references()
                layer.on_gpu = None
            if not holds_all:
                self.link.open_passing_slots()
            for layer, share, old_planner in changed:
                layer.on_gpu = GpuExperts(self.link, layer, share)
                if old_planner is not None:
                    layer.on_gpu.planner.rates = old_planner.rates


class GpuMemory:
    """A model's slot pools. The first pass after a move opens them, so `model.to("cuda")` works as a device map does.

    `limits` are those of `max_memory`, by the number of the GPU.
    """

    def __init__(self, limits: Mapping[int, int] | None = None) -> None:
        self.limits = limits or {}
        self.activations: ActivationMemory
        self.invalidate()

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.limits,)

    def invalidate(self) -> None:
        """Close the pools, because the layers may have moved."""
        self.is_open = False
        self.pools: list[SlotPool] = []
        self.min_reserved = 0
        self.optimizer_bytes = 0  # Gradients and the optimizer's state stay on the GPU between passes.

    def open(
        self,
        layers: Mapping[torch.device, Sequence[ExpertLayer]],
        config: KimiK3TextConfig,
        dtype: torch.dtype,
        cpu_ops: Ops,
    ) -> None:
        """Make a pool for each GPU that runs some layers with packed experts."""
        self.activations = ActivationMemory(config, dtype.itemsize)
        self.min_reserved = min_activation_bytes(config, dtype)
        self.pools = [SlotPool(device, self.budget_on(device), own, cpu_ops) for device, own in layers.items()]
        self.is_open = True

    def budget_on(self, device: torch.device) -> int:
        allocated = torch.cuda.memory_allocated(device)
        return min(free_gpu_memory(device), self.limits.get(device.index, UNLIMITED) - allocated)

    def reserve(self, size: PassSize, drop_references: Callable[[], None]) -> None:
        """Make each pool leave room for a pass."""
        needed = self.bytes_for(size)
        if torch.is_grad_enabled():
            saved = self.activations.for_training(size.rows, size.tokens, size.is_recomputed)
            needed += int(GPU_ACTIVATION_FACTOR * saved)
        for pool in self.pools:
            pool.reserve(max(self.min_reserved, needed) + self.optimizer_bytes, drop_references)

    def fits(self, lengths: Sequence[int]) -> bool:
        """Tell whether caches of these lengths fit together, if the slots give way."""
        if not self.pools:
            return True
        size = PassSize(rows=1, tokens=MIN_CHUNK_TOKENS, num_cached=lengths[0], other_lengths=lengths[1:])
        return self.bytes_for(size) <= sum(pool.budget for pool in self.pools)

    def bytes_for(self, size: PassSize) -> int:
        own = self.activations.for_pass(size.rows, size.tokens, size.num_cached + size.tokens, size.num_logits)
        return int(GPU_ACTIVATION_FACTOR * own) + self.activations.for_caches(size.other_lengths)
