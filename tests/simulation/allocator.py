"""The bookkeeping of torch's caching allocator, with its default settings, so that memory fragments as on a GPU.

The allocator takes *segments* from the device, and cuts them into *blocks*. A segment serves one stream, either small
or large requests, and either ordinary work or one pool of graphs. It goes back to the device only when it is wholly
free, and only if `empty_cache` is called or the device runs out. Neither happens during a capture.
"""

import bisect
from collections import Counter, defaultdict
from typing import NamedTuple

import torch

from .state import thread

MIB = 1 << 20
BLOCK_MULTIPLE = 512
MAX_SMALL_BYTES = MIB
MIN_OWN_SEGMENT_BYTES = 10 * MIB

graphs_in_pool = Counter()  # The graphs that are alive, by the handle of their pool.


def round_up(size, multiple):
    return -(-size // multiple) * multiple


def segment_size(size):
    if size <= MAX_SMALL_BYTES:
        return 2 * MIB
    return 20 * MIB if size < MIN_OWN_SEGMENT_BYTES else round_up(size, 2 * MIB)


class Segment:
    def __init__(self, size, pool):
        self.size = size
        self.pool = pool
        self.gaps = [(0, size)]  # The start and the end of each free range, in order.
        self.late_uses = []  # Work of other streams on blocks that have been freed.

    @property
    def is_free(self):
        return self.gaps == [(0, self.size)]


class Block(NamedTuple):
    segment: Segment
    start: int
    end: int

    def overlaps(self, other):
        return self.segment is other.segment and self.start < other.end and other.start < self.end


class Allocator:
    def __init__(self, device, capacity):
        self.device = device
        self.capacity = capacity
        self.segments = defaultdict(list)  # The key is a stream, a pool and whether the requests are small.
        self.reserved = 0
        self.allocated = 0
        self.peak = 0
        # The garbage collector may free a tensor at any moment, so its block waits here until `collect`.
        self.freed = []

    def allocate(self, size, stream, pool):
        self.collect()
        size = round_up(size, BLOCK_MULTIPLE)
        is_small = size <= MAX_SMALL_BYTES
        segments = self.segments[stream, pool, is_small]
        gaps = [Block(segment, *gap) for segment in segments for gap in segment.gaps if gap[1] - gap[0] >= size]
        if gaps:
            block = min(gaps, key=lambda gap: gap.end - gap.start)
        else:
            segment = self.new_segment(segment_size(size), pool)
            segments.append(segment)
            block = Block(segment, 0, segment.size)

        block.segment.gaps.remove((block.start, block.end))
        rest = block.end - block.start - size
        if rest > (0 if is_small else MAX_SMALL_BYTES):
            bisect.insort(block.segment.gaps, (block.start + size, block.end))
            block = block._replace(end=block.start + size)
        self.allocated += block.end - block.start
        self.peak = max(self.peak, self.allocated)
        return block

    def new_segment(self, size, pool):
        if self.reserved + size > self.capacity:
            self.empty_cache()
        if self.reserved + size > self.capacity:
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {size:,} bytes on {self.device}, which has {self.capacity:,}. "
                f"{self.allocated:,} are allocated, and {self.reserved - self.allocated:,} are reserved but unused"
            )
        self.reserved += size
        return Segment(size, pool)

    def collect(self):
        while self.freed:
            segment, start, end = self.freed.pop()
            self.allocated -= end - start
            for gap in [gap for gap in segment.gaps if gap[1] == start or gap[0] == end]:
                segment.gaps.remove(gap)
                start, end = min(start, gap[0]), max(end, gap[1])
            bisect.insort(segment.gaps, (start, end))

    def empty_cache(self):
        self.collect()
        if thread.capture is not None:
            return
        for segments in self.segments.values():
            for segment in [segment for segment in segments if segment.is_free and not graphs_in_pool[segment.pool]]:
                segments.remove(segment)
                self.reserved -= segment.size


allocators = {}  # By the device.
