"""Mapping shards into memory.

safetensors' own reader maps a whole shard privately, which the system refuses for one larger than its memory. Here,
packed weights are mapped read-only, which costs nothing, and trainable ones copy-on-write, a few neighbours at a time.
"""

import contextlib
import mmap
import os
import warnings
import weakref
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from .headers import DTYPES, StoredTensor

# A private mapping counts against the system's memory, so neighbours share one only up to this size.
MAX_PRIVATE_MAP_BYTES = 2 << 30
# Each mapping holds a file descriptor, so anything smaller than this is copied.
MIN_PRIVATE_MAP_BYTES = 1 << 20


def truncation_error(path: str, end: int) -> OSError:
    return OSError(f"{path} has been cut short since it was loaded: it ends before byte {end:,}")


def ask_for_large_pages(mapping: mmap.mmap) -> None:
    """Ask for Linux's huge pages, with which first reads are much faster. Without them, nothing happens."""
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)


class Mappings:
    """Maps parts of shards, and keeps track of each mapping for as long as a tensor uses it."""

    def __init__(self) -> None:
        self.in_use: weakref.WeakKeyDictionary[mmap.mmap, StoredTensor] = weakref.WeakKeyDictionary()

    def check(self) -> None:
        """Raise if a mapped file has shrunk, since touching a mapping past its file's end would end the process."""
        for mapping, entry in list(self.in_use.items()):
            if mapping.size() < entry.end:  # `size` is that of the file, as it is now.
                raise truncation_error(entry.path, entry.end)

    def map(self, descriptor: int, entry: StoredTensor, access: int) -> memoryview:
        """Map the bytes from `entry.start` to `entry.end` of an open file. `access` is one of `mmap.ACCESS_*`."""
        if os.fstat(descriptor).st_size < entry.end:
            raise truncation_error(entry.path, entry.end)
        aligned_start = entry.start - entry.start % mmap.ALLOCATIONGRANULARITY
        mapping = mmap.mmap(descriptor, entry.end - aligned_start, access=access, offset=aligned_start)
        ask_for_large_pages(mapping)
        self.in_use[mapping] = entry
        return memoryview(mapping)[entry.start - aligned_start :]

    def open(self, name: str, entry: StoredTensor, access: int) -> memoryview:
        """Open the entry's file and `map` it. An error names the tensor `name`, which should be one that lies there."""
        try:
            with open(entry.path, "rb") as file:
                return self.map(file.fileno(), entry, access)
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
            whole_file = entry._replace(start=0, end=os.path.getsize(path))
            view = self.mappings.open(name, whole_file, mmap.ACCESS_READ)
            # torch warns that it has no read-only tensors.
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                self.mapped[path] = torch.frombuffer(view, dtype=torch.uint8)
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
