"""The buffers that weights on disk are read into, and keeping reads ahead of their use."""

import mmap
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..weights.mappings import ask_for_large_pages
from .direct_reads import ALIGNMENT, Read, Reader, ShardFile

PIECE = 4 << 20  # of one read. A drive then works on about one expert at a time, so they arrive in order


class Extent(NamedTuple):
    shard: ShardFile
    start: int
    size: int


def room_for(size: int, runs: int) -> int:
    """The bytes of a slot for this much data, which lies in this many separate places."""
    return size + 2 * ALIGNMENT * runs


class Slot:
    """A buffer that knows what it holds. It alone decides that, so an error or Ctrl-C cannot make a cache wrong."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.memory: Tensor | None = None
        self.extents: Sequence[Extent] = ()
        self.offsets: list[int] = []
        self.reads: list[Read] = []
        self.is_settled = True  # every read has ended well

    def is_ready(self) -> bool:
        return all(read.is_done for read in self.reads)

    def load(self, extents: Sequence[Extent], reader: Reader) -> bool:
        """Start to read these, unless they are here or on their way. Returns whether they were."""
        if extents == self.extents and not any(map(Read.is_lost, self.reads)):
            return True
        self.extents = ()
        for read in self.reads:
            read.work = None
        if self.memory is None or not self.is_settled:  # an abandoned read may still write to the old memory
            pages = mmap.mmap(-1, self.size, access=mmap.ACCESS_COPY)  # private, or a forked child would share it
            ask_for_large_pages(pages)
            self.memory = torch.frombuffer(pages, dtype=torch.uint8)
        self.is_settled, self.reads = False, []
        self.offsets, runs = lay_out(extents)
        view = memoryview(self.memory.numpy())  # type: ignore[arg-type]
        for shard, start, end, offset in runs:
            for at in range(start, end, PIECE):
                needed = min(PIECE, end - at)
                self.reads.append(reader.submit(shard, view[offset + at - start :][: aligned(needed)], at, needed))
        self.extents = extents
        return False

    def wait(self) -> None:
        for read in self.reads:
            read.wait()
        self.is_settled, self.reads = True, []

    def part(self, index: int) -> Tensor:
        assert self.memory is not None and self.is_settled
        return self.memory[self.offsets[index] :][: self.extents[index].size]


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def lay_out(extents: Sequence[Extent]) -> tuple[list[int], list[tuple[ShardFile, int, int, int]]]:
    """Each extent's offset in a slot, and the reads that join neighbours: a shard, a start, an end and an offset."""
    offsets = [0] * len(extents)
    runs: list[tuple[ShardFile, int, int, int]] = []
    for index, (shard, start, size) in sorted(enumerate(extents), key=lambda item: (item[1].shard.path, item[1].start)):
        last, first, end, offset = runs[-1] if runs else (None, 0, 0, 0)
        if shard is last and start <= aligned(end):
            runs.pop()
        else:
            first, offset = start - start % ALIGNMENT, offset + aligned(end - first)
        runs.append((shard, first, start + size, offset))
        offsets[index] = offset + start - first
    return offsets, runs


class Block(NamedTuple):
    extents: Sequence[Extent]
    home: Slot | None = None  # where it stays, if it does not just pass through a ring


class SlotRing:
    """The few slots that blocks pass through."""

    def __init__(self, reader: Reader, count: int, size: int) -> None:
        self.reader, self.slots = reader, [Slot(size) for _ in range(count)]


class ReadAhead:
    """Hands out blocks in order, and reads as far ahead as there are slots. It works inside one of a reader's turns."""

    def __init__(self, ring: SlotRing, blocks: Iterable[Block]) -> None:
        self.ring, self.waiting, self.spare = ring, deque(blocks), list(ring.slots)
        self.started: deque[Slot] = deque()
        self.lent: list[Slot] = []
        self.found = 0  # blocks that needed no new read
        self.read_ahead()

    def read_ahead(self) -> None:
        while self.waiting and (self.spare or self.waiting[0].home):
            extents, slot = self.waiting.popleft()
            if slot is None:
                self.spare.remove(slot := next((x for x in self.spare if x.extents == extents), self.spare[0]))
            self.found += slot.load(extents, self.ring.reader)
            self.started.append(slot)

    def give_back(self) -> None:
        self.spare += [slot for slot in self.lent if slot in self.ring.slots]
        self.lent = []
        self.read_ahead()

    def take(self, most: int = 1) -> list[Slot]:
        """Wait for the next block. Others that have arrived come with it. They are good until the next call."""
        self.give_back()
        while True:
            self.lent.append(slot := self.started.popleft())
            slot.wait()
            # The drive needs a ring's slot back soon.
            if len(self.lent) == most or slot in self.ring.slots or not (self.started and self.started[0].is_ready()):
                return self.lent
