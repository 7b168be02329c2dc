"""Reading shards on threads, past the page cache, into buffers that are used again."""

import contextlib
import mmap
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from .mappings import Mappings, ask_for_large_pages, cut_short

ALIGNMENT = 4096  # of a direct read's offset, length and address
PIECE, READS_PER_DRIVE = 4 << 20, 4  # a drive then works on about one expert at a time, so they arrive in order


def open_uncached(path: str) -> int:
    if hasattr(os, "O_DIRECT"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as undo:  # some file systems refuse only the reads
            undo.callback(os.close, handle := os.open(path, os.O_RDONLY | os.O_DIRECT))
            os.preadv(handle, [mmap.mmap(-1, ALIGNMENT)], 0)
            undo.pop_all()
            return handle
    handle = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    if sys.platform == "darwin":
        import fcntl

        fcntl.fcntl(handle, fcntl.F_NOCACHE, 1)
    return handle


class Shard:
    """An open file. It stays the one that was loaded, even if another takes its name."""

    def __init__(self, path: str, mappings: Mappings) -> None:
        self.path, self.mappings, self.handle, self.lock = path, mappings, open_uncached(path), threading.Lock()
        weakref.finalize(self, os.close, self.handle)
        self.drive = os.fstat(self.handle).st_dev

    def read_some(self, target: memoryview, start: int) -> int:
        if sys.platform == "win32":
            with self.lock, open(self.handle, "rb", buffering=0, closefd=False) as file:
                file.seek(start)
                return file.readinto(target)
        return os.preadv(self.handle, [target], start)

    def read(self, target: memoryview, start: int, needed: int) -> None:
        """The file may end after the first `needed` bytes of the target."""
        done = 0
        while done < needed:
            try:
                count = self.read_some(target[done:], start + done)
            except OSError as error:
                raise OSError(error.errno, f"Cannot read {self.path}: {error.strerror}") from error
            if not count:
                raise cut_short(self.path, start + needed)
            done += count


class Extent(NamedTuple):
    shard: Shard
    start: int
    size: int


def room_for(size: int, runs: int) -> int:
    """The bytes of a slot for this much data, which lies in this many separate places."""
    return size + 2 * ALIGNMENT * runs


class Reader:
    """Has a queue for each drive. Callers take turns, and no thread outlives a turn."""

    def __init__(self) -> None:
        self.lock, self.is_busy, self.bytes_read = threading.RLock(), False, 0
        self.queues: dict[int, ThreadPoolExecutor] = {}

    @contextlib.contextmanager
    def turn(self) -> Iterator[bool]:
        """Gives whether it lies inside another turn, so that reads may go on after it."""
        with self.lock:
            is_inner = self.is_busy
            try:
                self.is_busy = True
                yield is_inner
            finally:
                self.is_busy = is_inner
                while self.queues and not is_inner:
                    self.queues.popitem()[1].shutdown(cancel_futures=True)

    def submit(self, shard: Shard, target: memoryview, start: int, needed: int) -> Future[None]:
        assert self.is_busy
        if shard.drive not in self.queues:
            self.queues[shard.drive] = ThreadPoolExecutor(READS_PER_DRIVE, "kimi-k3-reader")
        self.bytes_read += len(target)
        return self.queues[shard.drive].submit(shard.read, target, start, needed)


class Slot:
    """A buffer that knows what it holds. It alone decides that, so an error or Ctrl-C cannot make a cache wrong."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.memory: Tensor | None = None
        self.extents: Sequence[Extent] = ()
        self.offsets: list[int] = []
        self.reads: list[Future[None]] = []
        self.is_settled = True  # every read has ended well

    def has_failed(self) -> bool:
        return any(read.done() and (read.cancelled() or read.exception()) for read in self.reads)

    def is_ready(self) -> bool:
        return all(read.done() for read in self.reads)

    def load(self, extents: Sequence[Extent], reader: Reader) -> bool:
        """Start to read these, unless they are here or on their way. Returns whether they were."""
        if extents == self.extents and not self.has_failed():
            return True
        self.extents = ()
        for read in self.reads:
            read.cancel()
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
            if read.exception():
                self.extents, self.reads = (), []
                read.result()
        self.is_settled, self.reads = True, []

    def part(self, index: int) -> Tensor:
        assert self.memory is not None and self.is_settled
        return self.memory[self.offsets[index] :][: self.extents[index].size]


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def lay_out(extents: Sequence[Extent]) -> tuple[list[int], list[tuple[Shard, int, int, int]]]:
    """Each extent's offset in a slot, and the reads that join neighbours: a shard, a start, an end and an offset."""
    offsets = [0] * len(extents)
    runs: list[tuple[Shard, int, int, int]] = []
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


class Ring:
    """The few slots that blocks pass through."""

    def __init__(self, reader: Reader, count: int, size: int) -> None:
        self.reader, self.slots = reader, [Slot(size) for _ in range(count)]


class Stream:
    """Hands out blocks in order, and reads as far ahead as there are slots. It works inside one of a reader's turns."""

    def __init__(self, ring: Ring, blocks: Iterable[Block]) -> None:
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
