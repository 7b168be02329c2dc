"""Reading and checking the headers of safetensors shards."""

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
HEADER_LIMIT = 100_000_000  # the format's own


class CheckpointError(ValueError):
    """The files do not hold the model that the config describes."""


class StoredTensor(NamedTuple):
    """Where one tensor lies."""

    path: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int

    @property
    def nbytes(self) -> int:
        return self.end - self.start


def read_index(path: Path) -> set[str]:
    """The names of the shards that an index lists."""
    try:
        index = json.loads(path.read_bytes().decode())
        shards, _ = set(index["weight_map"].values()), dict(index["metadata"])
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        raise CheckpointError(f"{path} is not an index with a weight_map and metadata ({error!r})") from error
    return shards


def read_headers(paths: Iterable[str]) -> dict[str, StoredTensor]:
    entries: dict[str, StoredTensor] = {}
    for path in paths:
        shard = read_header(path)
        for name in shard.keys() & entries.keys():
            raise CheckpointError(f"{name} is in both {entries[name].path} and {path}")
        entries |= shard
    return entries


def read_header(path: str) -> dict[str, StoredTensor]:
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
            name: StoredTensor(
                path, about["dtype"], tuple(about["shape"]), *(8 + length + at for at in about["data_offsets"])
            )
            for name, about in json.loads(text).items()
            if name != "__metadata__"
        }
        check_layout(path, entries, 8 + length, size)
    except (json.JSONDecodeError, UnicodeDecodeError, AttributeError, KeyError, TypeError) as error:
        raise CheckpointError(f"{path} has a damaged header ({error!r})") from error
    return entries


def check_layout(path: str, entries: Mapping[str, StoredTensor], start: int, size: int) -> None:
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
