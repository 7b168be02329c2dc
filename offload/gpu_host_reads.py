"""Letting several threads read one layer's experts on the host at once.

Experts in memory need nothing for that. Those on disk have a cache, a ring and a reader that serve one thread at a
time. So the calling thread holds the reader's scope, decides alone what the cache keeps, and lends each thread the
slots of that thread's experts.
"""

import contextlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager

from .direct_reads import Reader
from .disk_experts import DiskExperts, ExpertCache
from .disk_slots import SlotRing
from .expert_source import HostSource

THREAD_RING_SLOTS = 2


def host_scope(source: HostSource) -> AbstractContextManager[object]:
    """Keep other passes out of the host's cache. A pass has this already, so it is taken before any other lock."""
    return source.cache.ring.reader.read_scope() if isinstance(source, DiskExperts) else contextlib.nullcontext()


def cache_on_host(source: HostSource, experts: Iterable[int]) -> None:
    """Give these experts slots in the host's cache, as far as they fit. The first have the first claim."""
    if isinstance(source, DiskExperts):
        source.cache.quotas.visit(source.layer, experts)


class ThreadRing:
    """A background thread's own ring and reader, which are made when it first reads from disk."""

    def __init__(self) -> None:
        self.ring: SlotRing | None = None

    def for_cache(self, cache: ExpertCache) -> SlotRing:
        if self.ring is None:
            self.ring = SlotRing(Reader(), THREAD_RING_SLOTS, cache.ring.slots[0].size)
        return self.ring


@contextlib.contextmanager
def borrow(source: HostSource, experts: Iterable[int], thread_ring: ThreadRing | None = None) -> Iterator[HostSource]:
    """Give a source that touches no other experts' slots. With `thread_ring`, it is for a background thread."""
    if not isinstance(source, DiskExperts):
        yield source
        return

    cache = source.cache
    ring = cache.ring if thread_ring is None else thread_ring.for_cache(cache)
    part = ExpertCache(ring, num_layers=1, num_experts=0, slot_size=cache.slot_size)
    kept = cache.quotas.kept[source.layer]
    part.quotas.kept[0].update({expert: kept[expert] for expert in experts if expert in kept})
    bytes_before = ring.reader.bytes_read
    yield DiskExperts(part, 0, source.banks, source.files)

    cache.needed += part.needed
    cache.found += part.found
    if ring is not cache.ring:
        cache.ring.reader.bytes_read += ring.reader.bytes_read - bytes_before
