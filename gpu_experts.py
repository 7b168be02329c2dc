"""The GPU tier of the expert store: a card's slots, shared out among the layers that run on it."""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .budget import size
from .formats import PackedMatrix, StackedBank
from .gpu_policy import Errands, SlotPlanner, Speeds, share_slots
from .gpu_slots import SlotLayout, Slots, Uploader
from .waves import Wave

PASSING_SLOTS = 4  # in each of two groups: one is filled while the other is read
WAVE_VALUES = 1 << 26  # of the input
PATIENCE = 512  # small passes in a row before the slots grow again, which empties them
PROBED_EXPERTS, PROBED_ROWS = 6, 64


class Card:
    """`room` is the bytes that it has for slots and for work. `layers` are `PackedExperts`."""

    def __init__(self, device: torch.device, room: int, layers: Sequence[Any]) -> None:
        self.device, self.room, self.layout = device, room, SlotLayout(layers[0].shapes)
        self.layers: list[Any] = list(map(weakref.proxy, layers))  # so that dropping the model frees the card at once
        self.uploader, self.lock = Uploader(self.layout, device), threading.RLock()
        self.passing: list[tuple[Slots, Any]] = []
        self.speeds: Speeds | None = None
        self.work: int | None = None
        self.needed = self.found = self.copied = self.small_passes = 0

    def __str__(self) -> str:
        slots = sum(len(layer.on_gpu.slots) for layer in self.layers if layer.on_gpu)
        text = f"{slots:,} of {sum(layer.count for layer in self.layers):,} experts, {size(slots * self.layout.size)}"
        return text + f"; of {self.needed:,} needed, {self.found:,} were there and {self.copied:,} copied" * bool(
            self.needed
        )

    def leave_room(self, work: int, let_go: Callable[[], None]) -> None:
        """Give the slots all but `work` bytes. `let_go` drops whatever else holds the old ones."""
        self.small_passes = (self.small_passes + 1) * (2 * work < (self.work or 0))
        is_kept = self.work is not None and work <= self.work and self.small_passes < PATIENCE
        if is_kept and all(layer.on_gpu for layer in self.layers):
            return
        self.work = work if self.work is None else work * 5 // 4
        counts = [0 if layer.stays_on_host else layer.count for layer in self.layers]
        capacity = (self.room - self.work) // self.layout.size
        is_whole = capacity >= sum(counts) and all(counts)
        shares = share_slots(counts, capacity - 2 * PASSING_SLOTS * (not is_whole))
        stale = [
            (layer, share, layer.on_gpu and layer.on_gpu.planner)
            for layer, share in zip(self.layers, shares, strict=True)
            if not layer.on_gpu or layer.on_gpu.card is not self or len(layer.on_gpu.slots) != share
        ]
        with self.lock:
            for layer, _, _ in stale:
                let_go()
                layer.on_gpu = None
            if not (is_whole or self.passing):
                groups = (Slots(self.layout, PASSING_SLOTS, self.device) for _ in range(2))
                self.passing = [(group, self.uploader.runtime.Event()) for group in groups]
            for layer, share, planner in stale:
                layer.on_gpu = GpuExperts(self, layer, share)
                layer.on_gpu.planner.rates = (planner or layer.on_gpu.planner).rates


class GpuExperts:
    """One layer's. With a slot for every expert, the two have the same number and the host is not needed again."""

    def __init__(self, card: Card, host: Any, count: int) -> None:
        self.card, self.host, self.slots = card, host, Slots(card.layout, count, card.device)
        self.is_resident, self.planner = count == host.count, SlotPlanner(host.count, count)
        self.admit({expert: expert for expert in range(count * self.is_resident)})

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()

    def from_host(
        self, experts: Iterable[int], matrices: Sequence[str] = ()
    ) -> Iterator[tuple[int, dict[str, PackedMatrix]]]:
        """In ascending order. Each one's bytes are good until the next."""
        matrices, ids = (
            matrices or list(self.host.shapes),
            torch.tensor(sorted(experts), dtype=torch.long, device="cpu"),
        )
        if len(ids):
            with self.host.reading(ids, matrices) as waves:
                for wave in waves:
                    for expert, own in zip(ids[wave.span].tolist(), wave.ids.tolist(), strict=True):
                        yield expert, {name: wave.banks[name].matrix(own) for name in matrices}

    def admit(self, slots: Mapping[int, int]) -> None:
        uploader = self.card.uploader
        uploader.follow()
        try:
            for expert, matrices in self.from_host(slots):
                self.planner.vacate(slots[expert])
                uploader.send(matrices, self.slots, slots[expert])
                self.planner.occupy(slots[expert], expert)
        finally:
            uploader.join()

    def resident_waves(self, ids: Tensor, width: int) -> Iterator[Wave]:
        """Cut anywhere, since finding where an expert ends would wait for the card."""
        rows = max(1, len(ids) if torch.is_grad_enabled() else WAVE_VALUES // width)
        for start in range(0, max(1, len(ids)), rows):
            yield Wave(slice(start, start + rows), ids[start : start + rows], self.slots.banks)

    def plan(self, ids: Tensor, tokens: int, may_compute: bool) -> Errands:
        """For the sorted choices, on the host."""
        rows = dict(zip(*(x.tolist() for x in ids.unique_consecutive(return_counts=True)), strict=True))
        card = self.card
        self.planner.observe(rows, tokens)
        errands = self.planner.plan(rows, card.speeds if may_compute else None)
        card.needed, card.found = card.needed + len(rows), card.found + len(errands.present)
        card.copied += len(errands.admitted) + len(errands.passing)
        return errands

    def wave(self, ids: Tensor, slots: Mapping[int, int], banks: Mapping[str, StackedBank]) -> Wave:
        table = torch.full((self.host.count,), -1, device="cpu")
        table[list(slots)] = torch.tensor(list(slots.values()), device="cpu")
        places = (table[ids] >= 0).nonzero().flatten()
        both = torch.stack([places, table[ids[places]]])
        # From pageable memory, a copy could wait for all that the card has queued.
        span, own = (both.pin_memory() if self.card.device.type == "cuda" else both).to(
            self.card.device, non_blocking=True
        )
        return Wave(span, own, banks)

    def waves(self, ids: Tensor, errands: Errands, matrices: Sequence[str] = ()) -> Iterator[Wave]:
        """Of all that is not computed on the CPU. The card works on each while the next is copied."""
        self.admit(errands.admitted)
        if kept := errands.present | errands.admitted:
            yield self.wave(ids, kept, self.slots.banks)
        uploader, arrived = self.card.uploader, dict[int, int]()
        with contextlib.closing(self.from_host(errands.passing, matrices)) as arrivals:  # type: ignore[type-var]
            for done, (expert, own) in enumerate(arrivals):
                (group, released), slot = self.card.passing[done // PASSING_SLOTS % 2], done % PASSING_SLOTS
                released.wait(uploader.stream)
                uploader.send(own, group, slot)
                arrived[expert] = slot
                if len(arrived) == PASSING_SLOTS or done + 1 == len(errands.passing):
                    uploader.join()
                    try:
                        yield self.wave(ids, arrived, group.banks)
                    finally:
                        released.record(uploader.computing)
                    arrived = {}

    def measure(self, like: Tensor, ops: Any) -> Speeds:
        """On experts that are not in the CPU's caches. The first round compiles the kernel."""
        uploader, group, times = self.card.uploader, self.card.passing[0][0], list[list[float]]()
        uploader.follow()
        for _, matrices in self.from_host(range(min(PROBED_EXPERTS, self.host.count))):
            for matrix in matrices.values():
                for part in matrix[1:]:
                    part.view(-1)[::4096].sum()  # a mapped page's first use is slow
            marks = [time.perf_counter()]
            for rows in 1, PROBED_ROWS:
                for matrix in matrices.values():
                    ops.linear(torch.ones(rows, matrix.shape[1], dtype=like.dtype, device="cpu"), matrix)
                marks.append(time.perf_counter())
            uploader.send(matrices, group, 0)
            marks.append(time.perf_counter())
            uploader.join()
            uploader.runtime.synchronize(self.card.device)
            marks.append(time.perf_counter())
            times.append(marks)
        read, many, staging, link = (
            torch.tensor(times, dtype=torch.float64, device="cpu").diff().median(0).values.tolist()
        )
        return Speeds(max(staging, link), read, many / PROBED_ROWS)


class FetchedBank:
    """One matrix of a layer's experts, for a pass with gradients. Each product, forwards or backwards, fetches it."""

    def __init__(self, host: Any, matrix: str) -> None:
        self.host, self.matrix = host, matrix

    def apply(self, product: Callable[[StackedBank, Any, Tensor], Tensor], ids: Tensor) -> Tensor:
        own, on_host = self.host.on_gpu, ids.cpu()
        with own.card.lock:
            errands = own.planner.plan(dict.fromkeys(on_host.unique().tolist(), 1), None)
            with contextlib.closing(own.waves(on_host, errands, [self.matrix])) as waves:
                spans, parts = zip(
                    *((x.span, product(x.banks[self.matrix], x.span, x.ids)) for x in waves), strict=True
                )
        return torch.cat(parts)[torch.cat(spans).argsort()]
