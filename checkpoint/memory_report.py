"""The report of where a loaded model's weights are, and of what that means for its speed."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel

from ..internals.torch import own_parameters
from ..network.experts import PackedExperts
from ..network.linear import PackedLinear, matrix_of
from ..network.moe import LatentMoE
from ..offload.budget import format_bytes
from ..offload.direct_reads import Reader
from ..offload.disk_matrix import DiskMatrix
from ..offload.disk_slots import Block, ReadAhead, SlotRing, slot_size_for
from ..offload.disk_tensor import DiskTensor
from ..offload.gpu_memory import GpuMemory
from ..offload.host_memory import HostMemory
from .matching import VISION_PREFIXES

LABEL_WIDTH = 16

# The probe of the disk's speed stops at about this many bytes or seconds, whichever comes first.
PROBE_BYTES = 1 << 30
PROBE_SECONDS = 1.0
PROBE_EXPERTS_PER_LAYER = 16
PROBE_SLABS_PER_MATRIX = 4
PROBE_SLOTS = 3
TENSORS_PER_EXPERT = 6  # Each of its three matrices has codes and scales.


@dataclass(frozen=True)
class WeightSizes:
    """The bytes of one kind of weight, such as the experts: by their format, and by where they are."""

    forms: dict[str, int]  # The keys are "floats" and the names of packed formats, with the largest first.
    in_memory: int
    on_disk: int

    @property
    def total(self) -> int:
        return self.in_memory + self.on_disk

    def __str__(self) -> str:
        if not self.forms:
            return "none"
        sizes = " and ".join(f"{format_bytes(num_bytes)} of {form}" for form, num_bytes in self.forms.items())
        if self.in_memory and self.on_disk:
            return f"{sizes}: {format_bytes(self.in_memory)} in memory, {format_bytes(self.on_disk)} on disk"
        return f"{sizes}, on disk" if self.on_disk else f"{sizes}, in memory"


@dataclass(frozen=True)
class MemoryReport:
    """What `model.memory_report()` returns. Printing it gives a table.

    Sizes are in bytes. The figures for a token take every expert to be equally likely, which is the worst case.
    """

    budget: int | None  # It is None for a model that was not loaded from files.
    trunk: WeightSizes  # This is all but the routed experts, the embeddings and vision.
    experts: WeightSizes
    embeddings: WeightSizes
    cache_slots: int  # The host's cache holds this many of the experts that are on disk.
    cache_bytes: int
    bytes_per_token: float
    disk_bytes_per_token: float
    disk_bytes_per_second: float | None  # It is None if it was not measured, or if nothing is on disk.
    bytes_read: int  # This and the next two count from the time of loading.
    experts_needed: int
    experts_found: int
    cards: dict[str, str]  # Each GPU has a line about its slots for experts and their hits.

    @property
    def hit_rate(self) -> float | None:
        """The share of the needed experts that did not have to be read from the disk."""
        return self.experts_found / self.experts_needed if self.experts_needed else None

    @property
    def tokens_per_second(self) -> float | None:
        """The highest speed of decoding that the disk allows."""
        if not self.disk_bytes_per_second or not self.disk_bytes_per_token:
            return None
        return self.disk_bytes_per_second / self.disk_bytes_per_token

    def rows(self) -> dict[str, str]:
        """Return the table's text by its labels, without the rows that do not apply."""
        rows = {}
        if self.budget is not None:
            rows["Budget"] = format_bytes(self.budget)
        rows["Trunk"] = str(self.trunk)
        rows["Experts"] = str(self.experts)
        rows["Embeddings"] = str(self.embeddings)
        if self.cache_slots:
            rows["Expert cache"] = f"{self.cache_slots:,} experts, {format_bytes(self.cache_bytes)}"

        from_disk = f"about {format_bytes(self.disk_bytes_per_token)}" if self.disk_bytes_per_token else "none"
        rows["Read per token"] = f"{format_bytes(self.bytes_per_token)}, {from_disk} of it from the disk"
        if self.disk_bytes_per_second and self.tokens_per_second:
            speed = format_speed(self.tokens_per_second)
            rows["Disk"] = f"{format_bytes(self.disk_bytes_per_second)}/s, which allows {speed}"
        if self.bytes_read:
            rows["So far"] = f"{format_bytes(self.bytes_read)} read"
        if self.hit_rate is not None:
            rows["Hit rate"] = f"{self.hit_rate:.0%} of {self.experts_needed:,} experts"
        return rows | self.cards

    def __str__(self) -> str:
        return format_table(self.rows())


def format_speed(tokens_per_second: float) -> str:
    if tokens_per_second >= 1:
        return f"{tokens_per_second:,.1f} tokens a second"
    return f"a token in {1 / tokens_per_second:,.1f} s"


def format_table(rows: Mapping[str, str]) -> str:
    return "\n".join(label.ljust(LABEL_WIDTH) + text for label, text in rows.items())


def report_memory(
    model: PreTrainedModel, host_memory: HostMemory, gpu_memory: GpuMemory, measure_disk: bool
) -> MemoryReport:
    """Count a model's weights where they are now. With `measure_disk`, also read from the disk for up to a second."""
    host_memory.update_budget()
    embedding = model.get_input_embeddings()
    modules = {name: module for name, module in model.named_modules() if not name.startswith(VISION_PREFIXES)}
    trunk = count_weights(
        module for name, module in modules.items() if ".experts" not in name and module is not embedding
    )
    experts = count_weights(module for name, module in modules.items() if ".experts" in name)
    # Embeddings that are tied to the head are read whole for each token, and the trunk has counted them as the head.
    embeddings = count_weights([] if model.all_tied_weights_keys else [embedding])

    expert_bytes, disk_expert_bytes = expert_bytes_per_token(modules.values())
    cache = host_memory.expert_cache
    cache_slots = 0 if cache is None else cache.quotas.capacity
    return MemoryReport(
        budget=None if host_memory.plan is None else host_memory.plan.budget,
        trunk=trunk,
        experts=experts,
        embeddings=embeddings,
        cache_slots=cache_slots,
        cache_bytes=0 if cache is None else cache_slots * cache.slot_size,
        bytes_per_token=trunk.total + expert_bytes,
        disk_bytes_per_token=trunk.on_disk + disk_expert_bytes,
        disk_bytes_per_second=measure_disk_speed(model) if measure_disk else None,
        bytes_read=0 if host_memory.reader is None else host_memory.reader.bytes_read,
        experts_needed=0 if cache is None else cache.needed,
        experts_found=0 if cache is None else cache.found,
        cards={str(pool.link.device): str(pool) for pool in gpu_memory.pools},
    )


# Counting the weights


class WeightSize(NamedTuple):
    """The bytes of one weight, or of one layer's packed experts."""

    form: str
    in_memory: int = 0
    on_disk: int = 0


def count_weights(modules: Iterable[nn.Module]) -> WeightSizes:
    """Add up the weights that these modules hold themselves, leaving out those of their children."""
    sizes = [size for module in modules for size in own_weight_sizes(module)]
    forms: Counter[str] = Counter()
    for size in sizes:
        forms[size.form] += size.in_memory + size.on_disk
    return WeightSizes(
        forms=dict(forms.most_common()),
        in_memory=sum(size.in_memory for size in sizes),
        on_disk=sum(size.on_disk for size in sizes),
    )


def expert_bytes_per_token(modules: Iterable[nn.Module]) -> tuple[float, float]:
    """Return the routed experts' bytes that a token reads in all, and from the disk. Layers may differ in size."""
    total = 0.0
    from_disk = 0.0
    for moe in modules:
        if isinstance(moe, LatentMoE):
            sizes = count_weights(moe.experts.modules())
            on_disk = moe.experts.on_disk if isinstance(moe.experts, PackedExperts) else None
            num_cached = 0 if on_disk is None else on_disk.cache.quotas.quota(on_disk.layer)
            total += moe.gate.top_k * sizes.total / moe.num_experts
            from_disk += moe.gate.top_k * sizes.on_disk / moe.num_experts * (1 - num_cached / moe.num_experts)
    return total, from_disk


def own_weight_sizes(module: nn.Module) -> list[WeightSize]:
    if isinstance(module, PackedExperts):
        num_bytes = sum(bank.nbytes for bank in module.banks.values())
        if module.on_disk is None:
            return [WeightSize("MXFP4", in_memory=num_bytes)]
        return [WeightSize("MXFP4", on_disk=num_bytes)]

    matrix = matrix_on_disk(module)
    if matrix is not None:
        form = module.format.name if isinstance(module, PackedLinear) else "floats"
        stored_bytes = sum(entry.nbytes for entry in matrix.entries)
        # The budget may have room for the first slabs of a matrix, which then have slots of their own.
        kept_bytes = sum(block_bytes(block) for block in matrix.blocks if block.own_slot is not None)
        return [WeightSize(form, in_memory=kept_bytes, on_disk=stored_bytes - kept_bytes)]

    if isinstance(module, PackedLinear):
        return [WeightSize(module.format.name, in_memory=matrix_of(module).nbytes)]
    tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    return [WeightSize("floats", in_memory=tensor.nbytes) for tensor in tensors if tensor.numel()]


def matrix_on_disk(module: nn.Module) -> DiskMatrix | None:
    """Return a module's matrix if it is read from the disk. One that has been written to is in memory from then on."""
    if isinstance(module, PackedLinear):
        return module.on_disk
    weight = own_parameters(module).get("weight")
    if isinstance(weight, DiskTensor) and weight.matrix.materialized is None:
        return weight.matrix
    return None


def block_bytes(block: Block) -> int:
    return sum(extent.size for extent in block.extents)


# Measuring the disk


def measure_disk_speed(model: PreTrainedModel) -> float | None:
    """Return the bytes a second of reads like those of a pass, from all over the model. None means none is on disk."""
    blocks = list(sample_disk_blocks(model))
    if not blocks:
        return None
    sizes = [block_bytes(block) for block in blocks]
    stride = math.ceil(sum(sizes) / PROBE_BYTES)

    reader = Reader()  # The model's own reader would count these bytes as the work of its passes.
    ring = SlotRing(reader, PROBE_SLOTS, slot_size_for(max(sizes), TENSORS_PER_EXPERT))
    bytes_read = 0
    with reader.read_scope():
        stream = ReadAhead(ring, blocks[::stride])
        start = time.perf_counter()
        for size in sizes[::stride]:
            if time.perf_counter() >= start + PROBE_SECONDS:
                break
            stream.take()
            bytes_read += size
        return bytes_read / (time.perf_counter() - start)


def sample_disk_blocks(model: PreTrainedModel) -> Iterator[Block]:
    """Yield the first few experts or slabs of each module on disk, as new blocks that no slot of the model keeps."""
    for module in model.modules():
        if isinstance(module, PackedExperts) and module.on_disk is not None:
            for expert in range(min(module.num_experts, PROBE_EXPERTS_PER_LAYER)):
                yield Block(module.on_disk.extents(expert))
            continue
        matrix = matrix_on_disk(module)
        if matrix is not None:
            for block in matrix.blocks[:PROBE_SLABS_PER_MATRIX]:
                yield Block(block.extents)
