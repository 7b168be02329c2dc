"""Reading and checking the headers of safetensors shards.

A shard is the length of its header, the header as JSON, and then the tensors' bytes. The full model has half a million
tensors, so whatever is done for each of them here shows in the time that it takes to load.
"""

import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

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
LENGTH_BYTES = 8  # A shard begins with its header's length, as a little-endian integer of this size.
MAX_HEADER_BYTES = 100_000_000  # This is safetensors' own limit.


class CheckpointError(ValueError):
    """The files do not hold the model that the config describes."""


class StoredTensor(NamedTuple):
    """Where one tensor lies. `start` and `end` count bytes from the beginning of the file."""

    path: str
    dtype: str  # This is a key of `DTYPES`.
    shape: tuple[int, ...]
    start: int
    end: int

    @property
    def nbytes(self) -> int:
        return self.end - self.start


def read_index(path: Path) -> set[str]:
    """Return the file names of the shards that an index lists."""
    try:
        index = json.loads(path.read_bytes().decode())
        shard_names = set(index["weight_map"].values())
        dict(index["metadata"])  # transformers needs this too, and would not name the file if it were missing.
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        raise CheckpointError(f"{path} is not an index with a weight_map and metadata ({error!r})") from error
    return shard_names


def read_headers(paths: Iterable[str]) -> dict[str, StoredTensor]:
    """Locate the tensors of all these shards, by name."""
    entries: dict[str, StoredTensor] = {}
    for path in paths:
        shard_entries = read_header(path)
        duplicates = shard_entries.keys() & entries.keys()
        if duplicates:
            name = min(duplicates)
            raise CheckpointError(f"{name} is in both {entries[name].path} and {path}")
        entries |= shard_entries
    return entries


def read_header(path: str) -> dict[str, StoredTensor]:
    """Locate the tensors of one shard, and check that the file holds them."""
    if not os.path.isfile(path):
        raise FileNotFoundError(f"The shard {path} is missing")
    file_size = os.path.getsize(path)
    with open(path, "rb") as file:
        header_size = int.from_bytes(file.read(LENGTH_BYTES), "little")
        if not 0 < header_size <= min(MAX_HEADER_BYTES, file_size - LENGTH_BYTES):
            raise CheckpointError(f"{path} ({file_size:,} bytes) is cut short, or is not a safetensors file")
        header = file.read(header_size)

    data_start = LENGTH_BYTES + header_size
    try:
        entries = parse_header(path, header, data_start)
        check_layout(path, entries, data_start, file_size)
    except CheckpointError:  # It is a ValueError too, and already says what is wrong.
        raise
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        raise CheckpointError(f"{path} has a damaged header ({error!r})") from error
    return entries


def parse_header(path: str, header: bytes, data_start: int) -> dict[str, StoredTensor]:
    """Turn a header's JSON, whose offsets count from `data_start`, into entries."""
    entries = {}
    for name, fields in json.loads(header).items():
        if name == "__metadata__":
            continue
        start, end = fields["data_offsets"]
        shape = tuple(fields["shape"])
        entries[name] = StoredTensor(path, fields["dtype"], shape, data_start + start, data_start + end)
    return entries


def check_layout(path: str, entries: Mapping[str, StoredTensor], data_start: int, file_size: int) -> None:
    """Raise unless each tensor has its own bytes inside the file, because the kernels trust these offsets."""

    def position(name: str) -> tuple[int, int]:
        entry = entries[name]
        return entry.start, entry.end

    end = data_start
    for name in sorted(entries, key=position):
        entry = entries[name]
        if entry.dtype not in DTYPES:
            raise CheckpointError(f"{name} in {path} is {entry.dtype}. FP8 and NVFP4 checkpoints are not implemented")
        expected_bytes = math.prod(entry.shape) * DTYPES[entry.dtype].itemsize
        if entry.start < end or entry.end - entry.start != expected_bytes:
            raise CheckpointError(f"{path} has a damaged header: the offsets of {name} do not fit")
        end = entry.end
    if file_size < end:
        raise CheckpointError(f"{path} is cut short: it has {file_size:,} bytes, and its header needs {end:,}")
