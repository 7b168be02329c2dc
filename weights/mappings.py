"""Mapping shards into memory.

safetensors' own reader maps a whole shard privately, which the system refuses for one larger than its memory. Here,
packed weights are mapped read-only, which costs nothing, and trainable ones copy-on-write, a few neighbours at a time.
"""

import contextlib
import mmap
import os
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping

import psutil
import torch
from torch import Tensor

from .headers import DTYPES, StoredTensor
from .shards import OpenShard

# A private mapping counts against the system's memory, so neighbours share one only up to this size.
MAX_PRIVATE_MAP_BYTES = 2 << 30
# Each mapping holds a file descriptor, so anything smaller than this is copied.
MIN_PRIVATE_MAP_BYTES = 1 << 20

# This keeps a shard open, and so under watch, for as long as any part of it is mapped.
mapped_shards: weakref.WeakKeyDictionary[mmap.mmap, OpenShard] = weakref.WeakKeyDictionary()
# These are the shards that are mapped whole and read-only, by the address of that mapping.
shards_by_address: weakref.WeakValueDictionary[int, OpenShard] = weakref.WeakValueDictionary()


def ask_for_large_pages(mapping: mmap.mmap) -> None:
    """Ask for Linux's huge pages, with which first reads are much faster. Without them, nothing happens."""
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)


def map_bytes(shard: OpenShard, entry: StoredTensor, access: int) -> memoryview:
    """Map the bytes from `entry.start` to `entry.end`. `access` is one of `mmap.ACCESS_*`."""
    shard.check()
    aligned_start = entry.start - entry.start % mmap.ALLOCATIONGRANULARITY
    mapping = mmap.mmap(shard.descriptor, entry.end - aligned_start, access=access, offset=aligned_start)
    mapped_shards[mapping] = shard
    ask_for_large_pages(mapping)
    return memoryview(mapping)[entry.start - aligned_start :]


def check_shard_of(packed_bytes: Tensor) -> None:
    """Raise if these lie in a shard that has been written to."""
    shard = shards_by_address.get(packed_bytes.untyped_storage().data_ptr())
    if shard is not None:
        shard.check()


def has_spare_descriptors() -> bool:
    """Tell whether the process uses less than half of its file descriptors. On Windows, mappings take none."""
    return os.name == "nt" or 2 * psutil.Process().num_fds() < os.sysconf("SC_OPEN_MAX")


class Mappings:
    """Maps parts of shards, and watches each shard for as long as a tensor or a reader uses it."""

    def __init__(self) -> None:
        self.in_use: weakref.WeakValueDictionary[str, OpenShard] = weakref.WeakValueDictionary()  # By their paths.

    def shard(self, path: str) -> OpenShard:
        shard = self.in_use.get(path)
        if shard is None:
            shard = self.in_use[path] = OpenShard(path)
        return shard

    def check(self) -> None:
        """Raise if a shard that is in use has been written to."""
        for shard in list(self.in_use.values()):
            shard.check()

    @contextlib.contextmanager
    def loading(self, paths: Iterable[str]) -> Iterator[None]:
        """Raise at the end if any of these shards was changed or replaced meanwhile, since its header may not fit."""
        shards = [self.shard(path) for path in paths if os.path.isfile(path)]
        yield
        for shard in shards:
            shard.check_name()
            shard.check()

    def open(self, name: str, entry: StoredTensor, access: int) -> memoryview:
        """Map an entry's bytes. An error names the tensor `name`, which should be one that lies there."""
        try:
            return map_bytes(self.shard(entry.path), entry, access)
        except OSError as error:
            raise OSError(error.errno, f"Cannot map {name} in {entry.path}: {error.strerror or error}") from error

    def writable(self, entries: Mapping[str, StoredTensor]) -> dict[str, Tensor]:
        """Return tensors that are read on first use and copied on first write, so training never changes a file."""
        tensors = {}
        for names in group_neighbours(entries):
            first = entries[names[0]]
            last = entries[names[-1]]
            view = self.open(names[0], first._replace(end=last.end), mmap.ACCESS_COPY)
            is_small = len(view) < MIN_PRIVATE_MAP_BYTES
            for name in names:
                entry = entries[name]
                dtype = DTYPES[entry.dtype]
                data = view[entry.start - first.start : entry.end - first.start]
                is_aligned = entry.start % dtype.itemsize == 0  # torch needs aligned elements.
                if is_small or not is_aligned:
                    data = memoryview(bytearray(data))
                tensors[name] = torch.frombuffer(data, dtype=dtype).view(entry.shape)
        return tensors


class ReadOnlyFiles:
    """Whole shards as bytes, each mapped once. They take none of the process's own memory, and a write would end it."""

    def __init__(self, mappings: Mappings) -> None:
        self.mappings = mappings
        self.mapped: dict[str, Tensor] = {}  # The keys are paths.

    def whole(self, name: str, entry: StoredTensor) -> Tensor:
        """Return the shard that holds this tensor, as uint8 `[bytes]`."""
        path = entry.path
        if path not in self.mapped:
            whole_file = entry._replace(start=0, end=self.mappings.shard(path).status.st_size)
            view = self.mappings.open(name, whole_file, mmap.ACCESS_READ)
            # torch warns that it has no read-only tensors.
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                self.mapped[path] = torch.frombuffer(view, dtype=torch.uint8)
            shards_by_address[self.mapped[path].data_ptr()] = self.mappings.shard(path)
        return self.mapped[path]

    def rows(self, name: str, entry: StoredTensor) -> Tensor:
        """Return one tensor as uint8 `[rows, bytes]`."""
        return self.whole(name, entry)[entry.start : entry.end].view(entry.shape[0], -1)


def group_neighbours(entries: Mapping[str, StoredTensor]) -> Iterator[list[str]]:
    """Give the names of tensors that lie close enough to share a private mapping, in the order of their files."""

    def position(name: str) -> tuple[str, int]:
        entry = entries[name]
        return entry.path, entry.start

    names: list[str] = []
    for name in sorted(entries, key=position):
        if names:
            entry = entries[name]
            first = entries[names[0]]
            last = entries[names[-1]]
            is_apart = entry.path != last.path or entry.start - last.end > MIN_PRIVATE_MAP_BYTES
            if is_apart or entry.end - first.start > MAX_PRIVATE_MAP_BYTES:
                yield names
                names = []
        names.append(name)
    if names:
        yield names
