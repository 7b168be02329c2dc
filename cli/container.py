"""The shards of a prepared container: which matrices are rounded, where each tensor goes, and how it is written.

A *prepared container* is a checkpoint in which most float projections are rounded to int8 or int4. Its shards are
written without the safetensors library, which needs all of a shard's tensors in memory at once.
"""

import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from ..checkpoint.quirks import strip_model_prefix
from ..network.kda import KimiDeltaAttention
from ..network.layers import MLP
from ..network.linear import PackedLinear
from ..network.mla import LatentAttention
from ..network.moe import LatentMoE
from ..weights.formats import INT4, INT8, SLAB_VALUES, Format, PackedMatrix
from ..weights.headers import DTYPE_NAMES, DTYPES, LENGTH_BYTES, CheckpointError, StoredTensor

ALIGNMENT = 64  # This is a cache line.
COPY_BYTES = 1 << 24  # A tensor that is not rounded is copied in pieces of this size.


class RoundingRule(NamedTuple):
    """The projections of a module that are rounded, and the setting that gives their bits."""

    setting: str
    projections: tuple[str, ...]


RULES_BY_PARENT: dict[type[nn.Module], RoundingRule] = {
    KimiDeltaAttention: RoundingRule("bits", ("q_proj", "k_proj", "v_proj", "g_proj", "o_proj")),
    LatentMoE: RoundingRule("bits", ("routed_expert_down_proj", "routed_expert_up_proj")),
    MLP: RoundingRule("bits", ("gate_proj", "up_proj", "down_proj")),
    LatentAttention: RoundingRule(
        "mla_bits", ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "g_proj", "o_proj")
    ),
}
HEAD_RULE = RoundingRule("head_bits", ("lm_head",))  # The class of the head's parent depends on the model's.


def choose_formats(model: nn.Module, bits: Mapping[str, int]) -> dict[str, Format]:
    """Return the format of each weight to round, by its name without the model's prefix. MXFP4 stays as it is."""
    formats = {}
    for name, module in model.named_modules():
        if not isinstance(module, nn.Linear) or isinstance(module, PackedLinear):
            continue
        parent_name, _, projection = name.rpartition(".")
        rule = RULES_BY_PARENT.get(type(model.get_submodule(parent_name)), HEAD_RULE)
        if projection in rule.projections:
            is_int4 = bits[rule.setting] == 4 and INT4.fits(module.in_features)
            formats[f"{strip_model_prefix(name)}.weight"] = INT4 if is_int4 else INT8
    return formats


class TensorSpec(NamedTuple):
    """The dtype and the shape of a tensor that is to be written."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)


class PreparedShard:
    """What one shard of the source becomes. Its whole layout is known before any tensor is read."""

    def __init__(self, sources: Mapping[str, StoredTensor], formats: Mapping[str, Format]) -> None:
        """`sources` are the tensors of the source's shard, and `formats` comes from `choose_formats`."""
        self.sources = sources
        self.formats: dict[str, Format] = {}  # These are the formats of this shard's weights, by their stored names.
        specs = {name: TensorSpec(DTYPES[entry.dtype], entry.shape) for name, entry in sources.items()}
        for name, entry in sources.items():
            format = formats.get(strip_model_prefix(name))
            if format is not None:
                self.formats[name] = format
                # The codes take the weight's own name, so they replace it.
                for suffix, (dtype, shape) in format.tensor_specs(*entry.shape).items():
                    specs[packed_name(name, suffix)] = TensorSpec(dtype, shape)

        self.offsets: dict[str, int] = {}  # They count from the end of the header, and are in the file's order.
        self.data_size = 0
        for name in sorted(specs, key=lambda name: layout_order(name, specs[name])):
            self.offsets[name] = self.data_size
            self.data_size += specs[name].nbytes
        self.header = encode_header(specs, self.offsets)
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
            for piece in read_pieces(reader, name, entry, COPY_BYTES):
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


def encode_header(specs: Mapping[str, TensorSpec], offsets: Mapping[str, int]) -> bytes:
    """Return a safetensors header, which is padded with spaces so that the data after it is aligned."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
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
