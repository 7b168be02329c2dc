"""What lives where, and what that means for speed."""

import itertools
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..network.experts import PackedExperts
from ..network.linear import PackedLinear, matrix_of
from ..offload.budget import format_bytes
from ..offload.direct_reads import Reader
from ..offload.disk_matrix import DiskMatrix
from ..offload.disk_slots import Block, ReadAhead, SlotRing, room_for
from ..offload.disk_tensor import DiskTensor
from ..offload.gpu_memory import GpuMemory
from ..offload.host_memory import HostMemory
from .matching import VISION_PREFIXES

PROBE_BYTES, PROBE_SECONDS = 1 << 30, 1.0


@dataclass(frozen=True)
class Share:
    """Bytes of one kind of weight."""

    forms: dict[str, int]
    in_memory: int
    on_disk: int

    def __str__(self) -> str:
        forms = " and ".join(f"{format_bytes(count)} of {form}" for form, count in self.forms.items()) or "none"
        if self.in_memory and self.on_disk:
            return f"{forms}: {format_bytes(self.in_memory)} in memory, {format_bytes(self.on_disk)} on disk"
        return f"{forms}, {'on disk' if self.on_disk else 'in memory'}" if self.forms else forms


@dataclass(frozen=True)
class MemoryReport:
    """Sizes are bytes. The figures for a token take every expert to be equally likely, which is the worst case."""

    budget: int | None
    trunk: Share
    experts: Share
    embeddings: Share
    cache_slots: int
    cache_bytes: int
    bytes_per_token: float
    disk_bytes_per_token: float
    disk_bytes_per_second: float | None  # None if it was not measured, or nothing is on disk
    bytes_read: int  # from the disk, since loading
    experts_needed: int
    experts_found: int
    cards: dict[str, str]

    @property
    def hit_rate(self) -> float | None:
        return self.experts_found / self.experts_needed if self.experts_needed else None

    @property
    def tokens_per_second(self) -> float | None:
        """The most that the disk allows."""
        if not (self.disk_bytes_per_second and self.disk_bytes_per_token):
            return None
        return self.disk_bytes_per_second / self.disk_bytes_per_token

    def rows(self) -> dict[str, str]:
        rows = {} if self.budget is None else {"Budget": format_bytes(self.budget)}
        rows |= {"Trunk": str(self.trunk), "Experts": str(self.experts), "Embeddings": str(self.embeddings)}
        if self.cache_slots:
            rows["Expert cache"] = f"{self.cache_slots:,} experts, {format_bytes(self.cache_bytes)}"
        from_disk = f"about {format_bytes(self.disk_bytes_per_token)}" if self.disk_bytes_per_token else "none"
        rows["Read per token"] = f"{format_bytes(self.bytes_per_token)}, {from_disk} of it from the disk"
        if self.disk_bytes_per_second and (limit := self.tokens_per_second):
            speed = f"{limit:,.1f} tokens a second" if limit >= 1 else f"a token in {1 / limit:,.1f} s"
            rows["Disk"] = f"{format_bytes(self.disk_bytes_per_second)}/s, which allows {speed}"
        if self.bytes_read:
            rows["So far"] = f"{format_bytes(self.bytes_read)} read"
        if self.hit_rate is not None:
            rows["Hit rate"] = f"{self.hit_rate:.0%} of {self.experts_needed:,} experts"
        return rows | self.cards

    def __str__(self) -> str:
        return table(self.rows())


def table(rows: dict[str, str]) -> str:
    return "\n".join(f"{label:<16}{text}" for label, text in rows.items())


def disk_matrix(module: nn.Module) -> DiskMatrix | None:
    if isinstance(module, PackedLinear):
        return module.on_disk
    weight = module._parameters.get("weight")
    return weight.matrix if isinstance(weight, DiskTensor) and weight.matrix.changed is None else None


def weights_of(module: nn.Module) -> Iterator[tuple[str, int, int]]:
    """The form, the bytes in memory and the bytes on disk of each of a module's own weights."""
    if isinstance(module, PackedExperts):
        count = sum(bank.nbytes for bank in module.banks.values())
        yield ("MXFP4", count, 0) if module.on_disk is None else ("MXFP4", 0, count)
    elif (matrix := disk_matrix(module)) is not None:
        kept = sum(extent.size for block in matrix.blocks if block.home for extent in block.extents)
        form = module.format.name if isinstance(module, PackedLinear) else "floats"
        yield form, kept, sum(entry.nbytes for entry in matrix.entries) - kept
    elif isinstance(module, PackedLinear):
        yield module.format.name, matrix_of(module).nbytes, 0
    else:
        yield from (("floats", x.nbytes, 0) for x in (*module.parameters(False), *module.buffers(False)) if x.numel())


def share_of(modules: list[nn.Module]) -> Share:
    weights = [weight for module in modules for weight in weights_of(module)]
    forms: Counter[str] = Counter()
    for form, in_memory, on_disk in weights:
        forms[form] += in_memory + on_disk
    return Share(dict(forms.most_common()), sum(x[1] for x in weights), sum(x[2] for x in weights))


def blocks_on_disk(model: Any) -> Iterator[Block]:
    """A few of each module's."""
    for module in model.modules():
        if isinstance(module, PackedExperts) and module.on_disk is not None:
            yield from (Block(module.on_disk.extents(expert)) for expert in range(min(module.count, 16)))
        elif (matrix := disk_matrix(module)) is not None:
            yield from (Block(block.extents) for block in matrix.blocks[:4])


def disk_speed(model: Any) -> float | None:
    """Of reads like those of a pass, from all over the model."""
    blocks = list(blocks_on_disk(model))
    if not blocks:
        return None
    sizes = [sum(extent.size for extent in block.extents) for block in blocks]
    stride, reader, done = -(-sum(sizes) // PROBE_BYTES), Reader(), 0
    with reader.read_scope():
        stream = ReadAhead(SlotRing(reader, 3, room_for(max(sizes), 6)), blocks[::stride])
        start = time.perf_counter()
        for count in itertools.takewhile(lambda _: time.perf_counter() < start + PROBE_SECONDS, sizes[::stride]):
            stream.take()
            done += count
        return done / (time.perf_counter() - start)


def report_memory(model: Any, host_memory: HostMemory, gpu_memory: GpuMemory, measure_disk: bool) -> MemoryReport:
    config = model.config.get_text_config()
    # Embeddings that are tied to the head are read whole, as the head.
    tied, lookup, modules = bool(model.all_tied_weights_keys), model.get_input_embeddings(), dict(model.named_modules())
    modules = {name: module for name, module in modules.items() if not name.startswith(VISION_PREFIXES)}
    trunk = share_of([x for name, x in modules.items() if ".experts" not in name and x is not lookup])
    experts = share_of([x for name, x in modules.items() if ".experts" in name])
    cache, chosen = host_memory.expert_cache, config.num_experts_per_token / (config.num_experts or 1)
    slots, cached = (cache.quotas.capacity, cache.quotas.capacity / cache.num_experts) if cache else (0, 0)
    return MemoryReport(
        budget=host_memory.plan and host_memory.plan.budget,
        trunk=trunk,
        experts=experts,
        embeddings=share_of([] if tied else [lookup]),
        cache_slots=slots,
        cache_bytes=slots * cache.slot_size if cache else 0,
        bytes_per_token=sum(trunk.forms.values()) + chosen * sum(experts.forms.values()),
        disk_bytes_per_token=trunk.on_disk + chosen * experts.on_disk * (1 - cached),
        disk_bytes_per_second=disk_speed(model) if measure_disk else None,
        bytes_read=host_memory.reader.bytes_read if host_memory.reader else 0,
        experts_needed=cache.needed if cache else 0,
        experts_found=cache.found if cache else 0,
        cards={str(pool.link.device): str(pool) for pool in gpu_memory.pools},
    )
