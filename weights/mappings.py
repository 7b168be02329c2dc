"""Mapping shards into memory.

safetensors' own reader maps a whole shard privately, which the system refuses for one larger than its memory.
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

# A private mapping counts against the system's memory, and each mapping holds a file descriptor.
LARGEST_PRIVATE_MAP, SMALLEST_PRIVATE_MAP = 2 << 30, 1 << 20


def cut_short(path: str, end: int) -> OSError:
    return OSError(f"{path} has been cut short since it was loaded: it ends before byte {end:,}")


def ask_for_large_pages(mapping: mmap.mmap) -> None:
    with contextlib.suppress(AttributeError, OSError):  # where Linux has them, first reads are much faster
        mapping.madvise(mmap.MADV_HUGEPAGE)


class Mappings:
    """Maps shards, and keeps an eye on the mappings for as long as a tensor uses them."""

    def __init__(self) -> None:
        self.live: weakref.WeakKeyDictionary[mmap.mmap, tuple[str, int]] = weakref.WeakKeyDictionary()

    def check(self) -> None:
        """Touching a mapping past the end of its file would end the process."""
        for mapping, (path, end) in list(self.live.items()):
            if mapping.size() < end:
                raise cut_short(path, end)

    def map(self, handle: int, entry: StoredTensor, access: int) -> memoryview:
        offset = entry.start - entry.start % mmap.ALLOCATIONGRANULARITY
        if os.fstat(handle).st_size < entry.end:
            raise cut_short(entry.path, entry.end)
        mapping = mmap.mmap(handle, entry.end - offset, access=access, offset=offset)
        ask_for_large_pages(mapping)
        self.live[mapping] = entry.path, entry.end
        return memoryview(mapping)[entry.start - offset :]

    def open(self, name: str, entry: StoredTensor, access: int) -> memoryview:
        """`name` is a tensor that lies there, for the error."""
        try:
            with open(entry.path, "rb") as file:
                return self.map(file.fileno(), entry, access)
        except OSError as error:
            raise OSError(error.errno, f"Cannot map {name} in {entry.path}: {error.strerror or error}") from error

    def writable(self, entries: Mapping[str, StoredTensor]) -> dict[str, Tensor]:
        """Tensors that are read on first use and copied on first write, so that training never changes a file."""
        tensors = {}
        for run in adjacent_runs(entries):
            first, last = entries[run[0]], entries[run[-1]]
            view = self.open(run[0], first._replace(end=last.end), mmap.ACCESS_COPY)
            for name in run:
                entry = entries[name]
                dtype, data = DTYPES[entry.dtype], view[entry.start - first.start : entry.end - first.start]
                if len(view) < SMALLEST_PRIVATE_MAP or entry.start % dtype.itemsize:  # torch needs aligned elements
                    data = memoryview(bytearray(data))
                tensors[name] = torch.frombuffer(data, dtype=dtype).view(entry.shape)
        return tensors


class ReadOnlyFiles:
    """Shards as bytes, each mapped once. They take no memory of the process's own, and a write would end it."""

    def __init__(self, mappings: Mappings) -> None:
        self.mappings = mappings
        self.mapped: dict[str, Tensor] = {}

    def whole(self, name: str, entry: StoredTensor) -> Tensor:
        if (path := entry.path) not in self.mapped:
            view = self.mappings.open(name, entry._replace(start=0, end=os.path.getsize(path)), mmap.ACCESS_READ)
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch has no read-only tensors
                self.mapped[path] = torch.frombuffer(view, dtype=torch.uint8)
        return self.mapped[path]

    def rows(self, name: str, entry: StoredTensor) -> Tensor:
        """One tensor as `[rows, bytes]`."""
        return self.whole(name, entry)[entry.start : entry.end].view(entry.shape[0], -1)


def adjacent_runs(entries: Mapping[str, StoredTensor]) -> Iterator[list[str]]:
    run: list[str] = []
    for name, entry in sorted(entries.items(), key=lambda item: (item[1].path, item[1].start)):
        if run:
            first, last = entries[run[0]], entries[run[-1]]
            apart = entry.path != last.path or entry.start - last.end > SMALLEST_PRIVATE_MAP
            if apart or entry.end - first.start > LARGEST_PRIVATE_MAP:
                yield run
                run = []
        run.append(name)
    if run:
        yield run
