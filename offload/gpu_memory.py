"""A model's budget on its GPUs at work: the experts' slots take what the passes leave, and give way when one grows."""

import bisect
import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence

import torch

from ..configuration_kimi_k3 import MLA, KimiK3TextConfig
from ..kernels.triton_scratch import index_score_bytes
from ..ops.dispatch import Ops
from .budget import AMPLE_CHUNK_TOKENS, MIN_CHUNK_TOKENS, ActivationMemory, PassSize, format_bytes, share_slots
from .gpu_choices import GPU_WAVE_VALUES
from .gpu_experts import ExpertLayer, GpuExperts, admit, gpu_source
from .gpu_host_reads import host_scope
from .gpu_link import GpuLink
from .gpu_policy import is_prompt
from .gpu_slots import SlotLayout, Slots

USABLE_SHARE = 0.92  # The allocator's fragments, graphs and libraries take the rest.
# A pass takes this many times the memory that it takes on the CPU kernels. Most of the extra is for chunked KDA.
GPU_ACTIVATION_FACTOR = 1.75
PASSES_BEFORE_GROWING = 16  # Growing the slots empties them, so it waits for this many small passes in a row.
UNLIMITED = 1 << 62


def free_gpu_memory(device: torch.device) -> int:
    """Return the bytes that we may still take on a GPU."""
    free, _ = torch.cuda.mem_get_info(device)
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int((free + idle) * USABLE_SHARE)


def wave_bytes(config: KimiK3TextConfig, dtype: torch.dtype) -> int:
    """Return the bytes of a wave of the experts' rows."""
    latent_size = config.routed_expert_hidden_size or config.hidden_size
    return 4 * dtype.itemsize * min(GPU_WAVE_VALUES, AMPLE_CHUNK_TOKENS * config.num_experts_per_token * latent_size)


def min_activation_bytes(config: KimiK3TextConfig, dtype: torch.dtype) -> int:
    """Return the bytes that every GPU leaves for a chunk of a prompt, and for a wave of its experts' rows."""
    chunk = ActivationMemory(config, dtype.itemsize).for_pass(1, AMPLE_CHUNK_TOKENS, AMPLE_CHUNK_TOKENS)
    return int(GPU_ACTIVATION_FACTOR * chunk) + wave_bytes(config, dtype)


class SlotPool:
    """One GPU's `budget` of bytes for activations and slots. The slots are shared out among the layers on it.

    They are a single allocation. torch's allocator never joins two, so what many small ones gave back could not hold
    the large tensors of a long context.
    """

    def __init__(
        self, link: GpuLink, all_links: Sequence[GpuLink], budget: int, min_reserved: int, layers: Sequence[ExpertLayer]
    ) -> None:
        self.link = link
        self.all_links = all_links
        self.budget = budget
        self.min_reserved = min_reserved
        # Without a cycle of references, dropping the model frees the GPU at once.
        self.layers: list[ExpertLayer] = [weakref.proxy(layer) for layer in layers]
        self.reserved: int | None = None  # These bytes are left free for activations.
        self.small_passes = 0
        self.is_filled = False  # Each layer that has a slot for every expert has them all.

    def __str__(self) -> str:
        link = self.link
        num_slots = sum(len(layer.on_gpu.slots) for layer in self.layers if layer.on_gpu)
        num_experts = sum(layer.num_experts for layer in self.layers)
        text = f"{num_slots:,} of {num_experts:,} experts, {format_bytes(num_slots * link.layout.size)}"
        if link.needed:
            text += f"; of {link.needed:,} needed, {link.found:,} were there and {link.copied:,} copied"
        return text

    @property
    def expert_bytes(self) -> int:
        return sum(layer.num_experts for layer in self.layers) * self.link.layout.size

    @property
    def max_reserved(self) -> int:
        """The bytes that activations can have if the layers give up all their slots."""
        return self.budget - 2 * self.link.group_size * self.link.layout.size

    def holds_all(self, reserved: int) -> bool:
        """Tell whether every expert has a slot, if this much is left for activations."""
        has_room = self.expert_bytes + reserved <= self.max_reserved
        return has_room and not any(layer.stays_on_host for layer in self.layers)

    def reserve(self, num_bytes: int, drop_references: Callable[[], None]) -> None:
        """Leave this much for activations. If the slots must change, `drop_references` lets go of the old ones."""
        reserved = num_bytes
        if self.reserved is not None:
            self.small_passes = self.small_passes + 1 if num_bytes * 3 // 2 < self.reserved else 0
            is_fitting = num_bytes <= self.reserved and self.small_passes < PASSES_BEFORE_GROWING
            if is_fitting and all(layer.on_gpu for layer in self.layers):
                return
            reserved = num_bytes * 5 // 4  # The margin keeps a growing cache from resizing them at every step.
            if self.holds_all(num_bytes):
                reserved = min(reserved, self.max_reserved - self.expert_bytes)
        self.resize(reserved, drop_references)
        self.reserved = reserved

    def resize(self, reserved: int, drop_references: Callable[[], None]) -> None:
        """Share what `reserved` leaves among the layers. If any share changes, all start again with empty slots."""
        link = self.link
        counts = [0 if layer.stays_on_host else layer.num_experts for layer in self.layers]
        shares = share_slots(counts, (self.max_reserved - reserved) // link.layout.size)
        if shares == [len(layer.on_gpu.slots) if layer.on_gpu else None for layer in self.layers]:
            return

        rates = [layer.on_gpu.planner.rates if layer.on_gpu else None for layer in self.layers]
        with link.lock:
            drop_references()
            self.is_filled = False
            for layer in self.layers:
                layer.on_gpu = None
            link.passing = []
            # The old slots go back to the device. If the new ones were cut from them, the rest could never go back.
            torch.cuda.empty_cache()
            # The user may have put more on the GPU since the budget was set, and a traceback may hold the old slots.
            free_slots = (free_gpu_memory(link.device) - self.min_reserved) // link.layout.size - 2 * link.group_size
            shares = share_slots(counts, min(sum(shares), free_slots))
            sizes = [*shares, link.group_size, link.group_size]
            parts = Slots(link.layout, sum(sizes), link.device).split(sizes)
            link.passing = parts[len(shares) :]
            for layer, slots, old_rates in zip(self.layers, parts, rates, strict=False):
                layer.on_gpu = GpuExperts(link, self.all_links, layer, slots)
                if old_rates is not None:
                    layer.on_gpu.planner.rates = old_rates


def fill_slots(pools: Sequence[SlotPool], prefetches: bool) -> None:
    """Fill the layers that have a slot for every expert, or with `prefetches` all slots, on all links at once."""
    layers_by_gpu = [
        [layer for layer in pool.layers if prefetches or len(gpu_source(layer).slots) == layer.num_experts]
        for pool in pools
    ]
    for layers in itertools.zip_longest(*layers_by_gpu):
        sources = [gpu_source(layer) for layer in layers if layer is not None and not gpu_source(layer).is_resident]
        with contextlib.ExitStack() as stack:
            for source in sources:
                stack.enter_context(host_scope(source.layer.host_source))
            with pools[0].link.lock:
                admit([(source, source.first_experts()) for source in sources])
        for source in sources:
            source.is_resident = len(source.slots) == source.layer.num_experts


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
        self.layer_devices: set[str] = set()  # These are the types of device that the layers run on.
        self.min_reserved = 0
        self.wave_bytes = 0
        self.has_indexer = False
        self.num_mla_layers = 0
        self.top_k = 0
        self.most_experts = 0  # No layer on a GPU has more.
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
        self.wave_bytes = wave_bytes(config, dtype)
        self.has_indexer = config.dsa_config is not None
        self.num_mla_layers = config.layer_types.count(MLA)
        self.top_k = config.num_experts_per_token
        self.most_experts = max((layer.num_experts for own in layers.values() for layer in own), default=0)
        lock = threading.RLock()
        links: list[GpuLink] = []
        pools = []
        for device, own in layers.items():
            for layer in own:
                layer.on_gpu = None  # The slots of earlier pools would count against the budget.
            fewest_experts = min(layer.num_experts for layer in own)
            links.append(GpuLink(device, SlotLayout(own[0].shapes), fewest_experts, cpu_ops, lock))
            pools.append(SlotPool(links[-1], links, self.budget_on(device), self.min_reserved, own))
        self.pools = pools
        self.is_open = True

    def budget_on(self, device: torch.device) -> int:
        allocated = torch.cuda.memory_allocated(device)
        return min(free_gpu_memory(device), self.limits.get(device.index, UNLIMITED) - allocated)

    def reserve(self, size: PassSize, drop_references: Callable[[], None]) -> None:
        """Make each pool leave room for a pass, and fill the slots that are worth filling before it."""
        num_bytes = self.bytes_to_reserve(size)
        for pool in self.pools:
            pool.reserve(num_bytes, drop_references)
        # A prompt needs nearly every expert. Left to its pass, only one link at a time would be filling slots.
        num_choices = size.rows * size.tokens * self.top_k
        prefetches = len(self.pools) > 1 and is_prompt(num_choices, self.most_experts)
        if prefetches or not all(pool.is_filled for pool in self.pools):
            fill_slots(self.pools, prefetches)
            for pool in self.pools:
                pool.is_filled = True

    def bytes_to_reserve(self, size: PassSize) -> int:
        needed = self.bytes_for(size) + self.scratch_bytes(size)
        if torch.is_grad_enabled():
            saved = self.activations.for_training(size.rows, size.tokens, size.is_recomputed)
            needed += int(GPU_ACTIVATION_FACTOR * saved)
        return max(self.min_reserved, needed) + self.optimizer_bytes

    def scratch_bytes(self, size: PassSize) -> int:
        """Return the bytes of a wave of the experts or of the indexer's scores, which never exist together."""
        if not self.has_indexer:
            return self.wave_bytes
        num_queries = size.rows * size.tokens + len(size.other_lengths)
        return max(self.wave_bytes, index_score_bytes(num_queries, size.num_cached + size.tokens))

    def copies_experts(self, size: PassSize) -> bool:
        """Tell whether some GPU lacks the room for all its experts beside such a pass."""
        return not all(pool.holds_all(self.bytes_to_reserve(size)) for pool in self.pools)

    def max_chunk_size(self, size: PassSize) -> int:
        """Return the most tokens of each row that should go through the layers together, for a prompt of this size.

        Each chunk copies the missing experts again, so then the slots give way to as long a chunk as fits.
        """

        def last_chunk(tokens: int) -> PassSize:
            return size._replace(tokens=tokens, num_cached=size.num_cached + size.tokens - tokens)

        ample = min(size.tokens, max(1, AMPLE_CHUNK_TOKENS // size.rows))
        if not self.copies_experts(last_chunk(ample)):
            return ample
        room = min(pool.max_reserved for pool in self.pools)
        lengths = range(1, size.tokens + 1)
        return max(ample, bisect.bisect(lengths, room, key=lambda tokens: self.bytes_to_reserve(last_chunk(tokens))))

    def fits(self, lengths: Sequence[int]) -> bool:
        """Tell whether caches of these lengths fit together, if the slots give way."""
        if not self.pools:
            return True
        size = PassSize(rows=1, tokens=MIN_CHUNK_TOKENS, num_cached=lengths[0], other_lengths=lengths[1:])
        return self.bytes_for(size) <= sum(pool.budget for pool in self.pools)

    def bytes_for(self, size: PassSize) -> int:
        """The latents are no larger on a GPU, but a layer that grows has its old buffer beside the new one."""
        context = size.num_cached + size.tokens
        latents = size.rows * context * self.activations.per_cached_token
        rest = self.activations.for_pass(size.rows, size.tokens, context, size.num_logits) - latents
        own = int(GPU_ACTIVATION_FACTOR * rest) + latents + latents // max(1, self.num_mla_layers)
        return own + self.activations.for_caches(size.other_lengths)
