"""Reading safetensors shards: their headers, and mappings of their bytes.

safetensors' own reader maps a whole shard privately, which the system refuses for one larger than its memory.
"""

import contextlib
import json
import math
import mmap
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

DTYPES = {
    "U8": torch.uint8,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
HEADER_LIMIT = 100_000_000  # the format's own
# A private mapping counts against the system's memory, and each mapping holds a file descriptor.
LARGEST_PRIVATE_MAP, SMALLEST_PRIVATE_MAP = 2 << 30, 1 << 20


class CheckpointError(ValueError):
    """The files do not hold the model that the config describes."""


class Entry(NamedTuple):
    """Where one tensor lies."""

    path: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


def read_index(path: Path) -> set[str]:
    """The names of the shards that an index lists."""
    try:
        index = json.loads(path.read_bytes().decode())
        shards, _ = set(index["weight_map"].values()), dict(index["metadata"])
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        raise CheckpointError(f"{path} is not an index with a weight_map and metadata ({error!r})") from error
    return shards


def read_headers(paths: Iterable[str]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for path in paths:
        shard = read_header(path)
        for name in shard.keys() & entries.keys():
            raise CheckpointError(f"{name} is in both {entries[name].path} and {path}")
        entries |= shard
    return entries


def read_header(path: str) -> dict[str, Entry]:
    if not os.path.isfile(path):
        raise FileNotFoundError(f"The shard {path} is missing")
    size = os.path.getsize(path)
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if not 0 < length <= min(HEADER_LIMIT, size - 8):
            raise CheckpointError(f"{path} ({size:,} bytes) is cut short, or is not a safetensors file")
        text = file.read(length)
    try:
        entries = {
            name: Entry(path, about["dtype"], tuple(about["shape"]), *(8 + length + at for at in about["data_offsets"]))
            for name, about in json.loads(text).items()
            if name != "__metadata__"
        }
        check_layout(path, entries, 8 + length, size)
    except (json.JSONDecodeError, UnicodeDecodeError, AttributeError, KeyError, TypeError) as error:
        raise CheckpointError(f"{path} has a damaged header ({error!r})") from error
    return entries


def check_layout(path: str, entries: Mapping[str, Entry], start: int, size: int) -> None:
    """Kernels trust these offsets, so each tensor must have its own bytes inside the file."""
    end = start
    for name, entry in sorted(entries.items(), key=lambda item: item[1][3:]):
        if entry.dtype not in DTYPES:
            raise CheckpointError(f"{name} in {path} is {entry.dtype}. FP8 and NVFP4 checkpoints are not implemented")
        if entry.start < end or entry.end - entry.start != math.prod(entry.shape) * DTYPES[entry.dtype].itemsize:
            raise CheckpointError(f"{path} has a damaged header: the offsets of {name} do not fit")
        end = entry.end
    if size < end:
        raise CheckpointError(f"{path} is cut short: it has {size:,} bytes, and its header needs {end:,}")


def map_bytes(name: str, path: str, start: int, end: int, access: int) -> memoryview:
    """`name` is a tensor that lies there, for the error."""
    offset = start - start % mmap.ALLOCATIONGRANULARITY
    try:
        with open(path, "rb") as file:
            mapping = mmap.mmap(file.fileno(), end - offset, access=access, offset=offset)
    except OSError as error:
        raise OSError(error.errno, f"Cannot map {name} in {path}: {error.strerror}") from error
    with contextlib.suppress(AttributeError, OSError):  # where Linux has large pages, first reads are much faster
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(mapping)[start - offset :]


class ReadOnlyFiles:
    """Shards as bytes, each mapped once. They take no memory of the process's own, and a write would end it."""

    def __init__(self) -> None:
        self.mapped: dict[str, Tensor] = {}

    def whole(self, name: str, path: str) -> Tensor:
        if path not in self.mapped:
            view = map_bytes(name, path, 0, os.path.getsize(path), mmap.ACCESS_READ)
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch has no read-only tensors
                self.mapped[path] = torch.frombuffer(view, dtype=torch.uint8)
        return self.mapped[path]

    def rows(self, name: str, entry: Entry) -> Tensor:
        """One tensor as `[rows, bytes]`."""
        return self.whole(name, entry.path)[entry.start : entry.end].view(entry.shape[0], -1)


def map_writable(entries: Mapping[str, Entry]) -> dict[str, Tensor]:
    """Tensors that are read on first use and copied on first write, so that training never changes a file."""
    tensors = {}
    for run in adjacent_runs(entries):
        first, last = entries[run[0]], entries[run[-1]]
        view = map_bytes(run[0], first.path, first.start, last.end, mmap.ACCESS_COPY)
        for name in run:
            entry = entries[name]
            dtype, data = DTYPES[entry.dtype], view[entry.start - first.start : entry.end - first.start]
            if len(view) < SMALLEST_PRIVATE_MAP or entry.start % dtype.itemsize:  # torch needs aligned elements
                data = memoryview(bytearray(data))
            tensors[name] = torch.frombuffer(data, dtype=dtype).view(entry.shape)
    return tensors


def adjacent_runs(entries: Mapping[str, Entry]) -> Iterator[list[str]]:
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
