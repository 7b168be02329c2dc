"""Copying one shard with some tensors rounded, renamed, cut to a few rows or left out: where each goes, and writing it.

This does without the safetensors library, which needs all of a shard's tensors in memory at once.
"""

import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

import torch

from ..checkpoint.quirks import strip_model_prefix
from ..weights.formats import SLAB_VALUES, Format, PackedMatrix
from ..weights.headers import DTYPE_NAMES, DTYPES, LENGTH_BYTES, CheckpointError, StoredTensor

ALIGNMENT = 64  # This is a cache line.
COPY_BYTES = 1 << 24  # A tensor that is not rounded is copied in pieces of this size.


class TensorSpec(NamedTuple):
    """The dtype and the shape of a tensor that is to be written."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)


class ShardCopy:
    """What one shard of the source becomes. Its whole layout is known before any tensor is read."""

    def __init__(
        self,
        sources: Mapping[str, StoredTensor],
        formats: Mapping[str, Format] | None = None,
        kept_rows: Mapping[str, Sequence[int]] | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        """Lay out a copy of `sources`, which are tensors of the source's shard under the names that they are to have.

        `formats` comes from `choose_formats`. A tensor that is named in `kept_rows` is cut to those, and not rounded.
        """
        self.sources = sources
        self.kept_rows = kept_rows or {}
        self.formats: dict[str, Format] = {}  # These are the formats of this shard's weights, by their stored names.
        specs = {name: TensorSpec(DTYPES[entry.dtype], entry.shape) for name, entry in sources.items()}
        for name, entry in sources.items():
            format = formats.get(strip_model_prefix(name)) if formats else None
            if name in self.kept_rows:
                specs[name] = TensorSpec(DTYPES[entry.dtype], (len(self.kept_rows[name]), *entry.shape[1:]))
            elif format is not None:
                self.formats[name] = format
                # The codes take the weight's own name, so they replace it.
                for suffix, (dtype, shape) in format.tensor_specs(*entry.shape).items():
                    specs[packed_name(name, suffix)] = TensorSpec(dtype, shape)

        self.offsets: dict[str, int] = {}  # They count from the end of the header, and are in the file's order.
        self.data_size = 0
        for name in sorted(specs, key=lambda name: layout_order(name, specs[name])):
            self.offsets[name] = self.data_size
            self.data_size += specs[name].nbytes
        self.header = encode_header(specs, self.offsets, metadata or {})
        self.file_size = len(self.header) + self.data_size

    def is_written_at(self, path: Path) -> bool:
        """Tell whether a file has this shard's size and header."""
        if not path.exists() or path.stat().st_size != self.file_size:
            return False
        with path.open("rb") as file:
            return file.read(len(self.header)) == self.header

    def write(self, source: Path, target: Path, on_progress: Callable[[int], object]) -> None:
        """Write the shard, and tell `on_progress` the bytes of each piece.

        The source is read and not mapped, so that the process stays small.
        """
        # Codes and scales are made together but lie apart, so each tensor has its own position to go on from.
        positions = {name: len(self.header) + offset for name, offset in self.offsets.items()}
        source_names = [name for name in self.offsets if name in self.sources]
        with source.open("rb") as reader, target.open("wb") as writer:
            writer.write(self.header)
            on_progress(len(self.header))
            for source_name in source_names:
                for name, piece in self.convert(reader, source_name):
                    writer.seek(positions[name])
                    writer.write(piece)
                    positions[name] += piece.nbytes
                    on_progress(piece.nbytes)
            writer.flush()
            os.fsync(writer.fileno())  # A power cut could otherwise leave a file with holes under its final name.

    def convert(self, reader: BufferedReader, name: str) -> Iterator[tuple[str, memoryview]]:
        """Read one tensor of the source piece by piece, and yield the name and next bytes of each that it becomes."""
        entry = self.sources[name]
        format = self.formats.get(name)
        if format is None:
            parts = [stored_row(entry, row) for row in self.kept_rows[name]] if name in self.kept_rows else [entry]
            for part in parts:
                for piece in read_pieces(reader, name, part, COPY_BYTES):
                    yield name, piece
            return

        dtype = DTYPES[entry.dtype]
        _, num_columns = entry.shape
        rows_per_piece = max(1, SLAB_VALUES // num_columns)
        for piece in read_pieces(reader, name, entry, rows_per_piece * num_columns * dtype.itemsize):
            try:
                rows = torch.frombuffer(piece, dtype=dtype).view(-1, num_columns)
                packed_rows = PackedMatrix.quantize(rows, format)
            except ValueError as error:
                raise CheckpointError(f"{name} in {reader.name}: {error}") from None
            for suffix, tensor in packed_rows.stored().items():
                yield packed_name(name, suffix), tensor.numpy().data


def stored_row(entry: StoredTensor, row: int) -> StoredTensor:
    row_bytes = entry.nbytes // entry.shape[0]
    start = entry.start + row * row_bytes
    return entry._replace(shape=entry.shape[1:], start=start, end=start + row_bytes)


def packed_name(weight_name: str, suffix: str) -> str:
    """Return the name of a rounded weight's codes or scales, for one of its format's suffixes."""
    return weight_name.removesuffix("weight") + suffix


def layout_order(name: str, spec: TensorSpec) -> tuple[int, bool, list[int | str]]:
    """Return the key by which a shard's tensors are sorted.

    safetensors allows no gaps. So the sizes that are multiples of the largest powers of two go first, which keeps every
    tensor aligned. Among those, tensors of bytes follow the others, and expert 2 comes before expert 10.
    """
    size_alignment = math.gcd(spec.nbytes, ALIGNMENT)
    is_bytes = spec.dtype == torch.uint8
    return -size_alignment, is_bytes, natural_order(name)


def natural_order(name: str) -> list[int | str]:
    """Split a name into text and numbers in turn, so that the numbers are compared by their values."""
    parts = re.split(r"(\d+)", name)
    return [int(part) if part.isdecimal() else part for part in parts]


def encode_header(specs: Mapping[str, TensorSpec], offsets: Mapping[str, int], metadata: Mapping[str, str]) -> bytes:
    """Return a safetensors header, which is padded with spaces so that the data after it is aligned."""
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    for name, offset in offsets.items():
        spec = specs[name]
        data_offsets = [offset, offset + spec.nbytes]
        header[name] = {"dtype": DTYPE_NAMES[spec.dtype], "shape": spec.shape, "data_offsets": data_offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    padding = -(LENGTH_BYTES + len(text)) % ALIGNMENT
    text += b" " * padding
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def read_pieces(reader: BufferedReader, name: str, entry: StoredTensor, piece_bytes: int) -> Iterator[memoryview]:
    """Read a stored tensor in pieces of this size. The last may be smaller."""
    reader.seek(entry.start)
    for start in range(entry.start, entry.end, piece_bytes):
        piece = memoryview(bytearray(min(piece_bytes, entry.end - start)))
        if reader.readinto(piece) < len(piece):
            raise CheckpointError(f"{reader.name} was cut short while {name} was being read")
        yield piece
