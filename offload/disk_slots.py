"""The buffers that weights on disk are read into, and keeping reads ahead of their use.

An *extent* is a range of bytes in a shard. A *block* is the extents that are used together: one expert, or one slab of
a matrix. A *slot* is a buffer for one block. A block either has a slot of its own, where it stays, or passes through a
*ring* of a few shared ones.
"""

import mmap
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..weights.mappings import ask_for_large_pages
from .direct_reads import ALIGNMENT, Read, Reader, ShardFile

# With reads of this size, a drive's threads work on about one expert at a time, so the experts arrive in order.
MAX_READ_BYTES = 4 << 20


class Extent(NamedTuple):
    """A range of bytes in a shard."""

    shard: ShardFile
    start: int
    size: int


class Run(NamedTuple):
    """Neighbouring extents that are read as one range, from an aligned `start` in their shard."""

    shard: ShardFile
    start: int
    end: int
    slot_offset: int


def align_up(size: int) -> int:
    return size + -size % ALIGNMENT


def slot_size_for(size: int, num_runs: int) -> int:
    """Return the size of a slot for `size` bytes that lie in `num_runs` places. Alignment widens each at both ends."""
    return size + 2 * ALIGNMENT * num_runs


def lay_out(extents: Sequence[Extent]) -> tuple[list[int], list[Run]]:
    """Join neighbouring extents into runs, and place those in a slot. Return each extent's offset, and the runs."""

    def position(index: int) -> tuple[str, int]:
        extent = extents[index]
        return extent.shard.path, extent.start

    offsets = [0] * len(extents)
    runs: list[Run] = []
    slot_end = 0
    for index in sorted(range(len(extents)), key=position):
        shard, start, size = extents[index]
        if runs and shard is runs[-1].shard and start <= align_up(runs[-1].end):
            previous = runs.pop()
            run = Run(shard, previous.start, start + size, previous.slot_offset)
        else:
            run = Run(shard, start - start % ALIGNMENT, start + size, slot_end)
        runs.append(run)
        offsets[index] = run.slot_offset + start - run.start
        slot_end = run.slot_offset + align_up(run.end - run.start)
    return offsets, runs


class Slot:
    """A buffer that knows which extents it holds.

    Only the slot decides that, so neither an error nor Ctrl-C can make a cache hand out the wrong bytes.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.memory: Tensor | None = None  # It is allocated by the first `load`.
        self.extents: Sequence[Extent] = ()
        self.offsets: list[int] = []  # Each extent begins at one of these in `memory`.
        self.reads: list[Read] = []
        self.is_settled = True  # Every read into `memory` has been waited for, and has succeeded.

    def load(self, extents: Sequence[Extent], reader: Reader) -> bool:
        """Start to read these extents, unless they are here or on their way. Return whether they were."""
        if extents == self.extents and not any(map(Read.has_failed, self.reads)):
            return True

        # The slot claims nothing until all its reads are queued, so it may be interrupted anywhere in between.
        self.extents = ()
        for read in self.reads:
            read.cancel()
        if self.memory is None or not self.is_settled:  # An abandoned read may still write to the old memory.
            self.memory = allocate_pages(self.size)
        self.is_settled = False
        self.reads = []
        self.offsets, runs = lay_out(extents)
        buffer = memoryview(self.memory.numpy())  # type: ignore[arg-type]
        for run in runs:
            for start in range(run.start, run.end, MAX_READ_BYTES):
                size = min(MAX_READ_BYTES, run.end - start)
                offset = run.slot_offset + start - run.start
                target = buffer[offset : offset + align_up(size)]
                self.reads.append(reader.submit(run.shard, target, start, size))
        self.extents = extents
        return False

    def is_ready(self) -> bool:
        """Tell whether `wait` would end at once."""
        return all(read.is_done for read in self.reads)

    def wait(self) -> None:
        for read in self.reads:
            read.wait()
        self.is_settled = True
        self.reads = []

    def part(self, index: int) -> Tensor:
        """Return the bytes of one extent, after `wait`."""
        assert self.memory is not None and self.is_settled
        offset = self.offsets[index]
        return self.memory[offset : offset + self.extents[index].size]


def allocate_pages(size: int) -> Tensor:
    """Allocate uint8 `[size]` at the start of a page, as direct reads need."""
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)  # Unless they are private, a forked child shares them.
    ask_for_large_pages(pages)
    return torch.frombuffer(pages, dtype=torch.uint8)


class Block(NamedTuple):
    """Extents that are used together."""

    extents: Sequence[Extent]
    own_slot: Slot | None = None  # The block stays in this slot. Without one, it passes through a ring.


class SlotRing:
    """The few slots that blocks pass through, and the reader that fills them."""

    def __init__(self, reader: Reader, num_slots: int, slot_size: int) -> None:
        self.reader = reader
        self.slots = [Slot(slot_size) for _ in range(num_slots)]


class ReadAhead:
    """Hands out blocks in order, and reads as far ahead as there are slots. It works inside one `read_scope`."""

    def __init__(self, ring: SlotRing, blocks: Iterable[Block]) -> None:
        self.ring = ring
        self.waiting = deque(blocks)  # These blocks have no slot yet.
        self.free_slots = list(ring.slots)
        self.started: deque[Slot] = deque()  # These slots are being filled, or are full, and have not been taken.
        self.taken: list[Slot] = []  # The caller is using these.
        self.found = 0  # This counts the blocks that needed no new read.
        self.start_reads()

    def take(self, max_blocks: int = 1) -> list[Slot]:
        """Wait for the next block, and return its slot with those of any later blocks that have arrived.

        Their bytes are good until the next call.
        """
        self.release()
        while True:
            slot = self.started.popleft()
            self.taken.append(slot)
            slot.wait()
            # A slot of the ring ends the batch, since the drive needs it back soon.
            if len(self.taken) == max_blocks or slot in self.ring.slots or not self.is_next_ready():
                return self.taken

    def is_next_ready(self) -> bool:
        return bool(self.started) and self.started[0].is_ready()

    def release(self) -> None:
        """Take back the slots that the caller had, and read on into those that belong to the ring."""
        self.free_slots += [slot for slot in self.taken if slot in self.ring.slots]
        self.taken = []
        self.start_reads()

    def start_reads(self) -> None:
        """Start on the waiting blocks in order, up to the first for which there is no slot."""
        while self.waiting and (self.free_slots or self.waiting[0].own_slot is not None):
            extents, slot = self.waiting.popleft()
            if slot is None:
                slot = self.best_free_slot(extents)
                self.free_slots.remove(slot)
            was_there = slot.load(extents, self.ring.reader)
            if was_there:
                self.found += 1
            self.started.append(slot)

    def best_free_slot(self, extents: Sequence[Extent]) -> Slot:
        """Prefer a slot that has these extents already, as it does if the matrix before has read ahead."""
        for slot in self.free_slots:
            if slot.extents == extents:
                return slot
        return self.free_slots[0]
