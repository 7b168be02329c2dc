"""The shards of a prepared container: which matrices are rounded, where each tensor goes, and writing them."""

import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import torch
from torch import nn

from ..checkpoint.matching import HEAD_PREFIX
from ..checkpoint.quirks import strip_model_prefix
from ..network.kda import KimiDeltaAttention
from ..network.layers import MLP
from ..network.linear import PackedLinear
from ..network.mla import LatentAttention
from ..network.moe import LatentMoE
from ..weights.formats import INT4, INT8, SLAB_VALUES, Format, PackedMatrix
from ..weights.headers import DTYPE_NAMES, DTYPES, CheckpointError, StoredTensor

# The projections that are rounded, by their parent, with the setting that decides their width.
ROUNDED = {
    KimiDeltaAttention: ("bits", "q_proj k_proj v_proj g_proj o_proj"),
    LatentMoE: ("bits", "routed_expert_down_proj routed_expert_up_proj"),
    MLP: ("bits", "gate_proj up_proj down_proj"),
    LatentAttention: ("mla_bits", "q_a_proj q_b_proj kv_a_proj_with_mqa kv_b_proj g_proj o_proj"),
}
ALIGNMENT = 64  # a cache line
COPY_BYTES = 1 << 24


def choose_formats(model: nn.Module, settings: Mapping[str, int]) -> dict[str, Format]:
    """By each weight's bare name. What is MXFP4 already stays so."""
    formats = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and not isinstance(module, PackedLinear):
            parent, _, child = name.rpartition(".")
            setting, children = ROUNDED.get(type(model.get_submodule(parent)), ("head_bits", HEAD_PREFIX.rstrip(".")))
            if child in children.split():
                narrow = settings[setting] == 4 and INT4.fits(module.in_features)
                formats[f"{strip_model_prefix(name)}.weight"] = INT4 if narrow else INT8
    return formats


def numeric_order(name: str) -> list[int | str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


class Shard:
    """What one shard of the source becomes."""

    def __init__(self, sources: Mapping[str, StoredTensor], formats: Mapping[str, Format]) -> None:
        self.sources = sources
        self.formats = {
            name: formats[strip_model_prefix(name)] for name in sources if strip_model_prefix(name) in formats
        }
        specs = {name: (DTYPES[entry.dtype], entry.shape) for name, entry in sources.items()}
        for name, format in self.formats.items():
            parts = format.tensors(*sources[name].shape).items()
            specs |= {name.removesuffix("weight") + suffix: spec for suffix, spec in parts}
        sizes = {name: dtype.itemsize * math.prod(shape) for name, (dtype, shape) in specs.items()}

        def place(name: str) -> tuple[int, bool, list[int | str]]:
            """The format allows no gaps, so the roundest sizes go first, and every tensor is aligned."""
            return -math.gcd(sizes[name], ALIGNMENT), specs[name][0] == torch.uint8, numeric_order(name)

        self.starts: dict[str, int] = {}
        self.data_size = 0
        about: dict[str, object] = {"__metadata__": {"format": "pt"}}
        for name in sorted(specs, key=place):
            self.starts[name], (dtype, shape) = self.data_size, specs[name]
            self.data_size += sizes[name]
            offsets = [self.starts[name], self.data_size]
            about[name] = {"dtype": DTYPE_NAMES[dtype], "shape": shape, "data_offsets": offsets}
        text = json.dumps(about, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % ALIGNMENT)
        self.header = len(text).to_bytes(8, "little") + text
        self.size = len(self.header) + self.data_size

    def write(self, source: Path, target: Path, advance: Callable[[int], object]) -> None:
        """Reads and does not map, so that the process stays small. `advance` is told of the bytes written."""
        with source.open("rb") as reader, target.open("wb") as writer:
            advance(writer.write(self.header))
            ends = {name: len(self.header) + start for name, start in self.starts.items()}
            for name in filter(self.sources.__contains__, self.starts):
                for part, data in self.pieces(reader, name):
                    writer.seek(ends[part])
                    advance(writer.write(data))
                    ends[part] += data.nbytes
            writer.flush()
            os.fsync(writer.fileno())  # or a power cut could leave holes under the final name

    def pieces(self, reader: BinaryIO, name: str) -> Iterator[tuple[str, memoryview]]:
        """The next bytes of each tensor that this one becomes."""
        entry, format = self.sources[name], self.formats.get(name)
        if format is None:
            yield from ((name, data) for data in read_pieces(reader, name, entry, COPY_BYTES))
            return
        dtype, columns = DTYPES[entry.dtype], entry.shape[1]
        for data in read_pieces(reader, name, entry, max(1, SLAB_VALUES // columns) * columns * dtype.itemsize):
            try:
                matrix = PackedMatrix.quantize(torch.frombuffer(data, dtype=dtype).view(-1, columns), format)
            except ValueError as error:
                raise CheckpointError(f"{name} in {entry.path}: {error}") from None
            for suffix, tensor in matrix.stored().items():
                yield name.removesuffix("weight") + suffix, tensor.numpy().data


def read_pieces(reader: BinaryIO, name: str, entry: StoredTensor, size: int) -> Iterator[memoryview]:
    reader.seek(entry.start)
    for start in range(entry.start, entry.end, size):
        data = memoryview(bytearray(min(size, entry.end - start)))
        if reader.readinto(data) < len(data):  # type: ignore[attr-defined]
            raise CheckpointError(f"{entry.path} was cut short while {name} was being read")
        yield data
