"""Packing queries, keys and values for the tile products of attention and of the indexer.

They are made of words. A word is a float32, or with a `pair_shift` of 1 a pair of bf16 values, so `words << pair_shift`
is a number of values. One operand of a product is a panel. The other is a *stream*, in which each tile's words lie in
the order in which the product reads them:

    stream of rows      `[tiles, words / UNROLL, tile_rows, UNROLL]`, where a tile holds a few keys or heads
    stream of columns   `[tiles, words, TILE_ROWS]`, where a tile holds a few channels of all the values
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .cpu_launch import expect_shape
from .cpu_layout import transpose
from .cpu_runtime import (
    BF16_FLAG,
    VOID,
    Primitive,
    as_i32,
    as_u16,
    clear_floats,
    helper,
    jitable,
    prefetch_to_l2,
    primitive,
    read_floats,
    round_up,
)
from .cpu_tiles import PANEL_TOKENS, TILE_ROWS, UNROLL, TileLayout
from .cpu_vectors import CACHE_LINE, HAS_BF16_PAIRS, I32, LANES, Emitter, Value, VectorType

PAIR_SHIFTS = (0, 1) if HAS_BF16_PAIRS else (0,)
COLUMN_STREAM = TileLayout(TILE_ROWS, row_pitch=1, column_pitch=TILE_ROWS, round_pitch=UNROLL * TILE_ROWS)


def row_stream(tile_rows: int) -> TileLayout:
    return TileLayout(tile_rows, row_pitch=UNROLL, column_pitch=1, round_pitch=UNROLL * tile_rows)


def pair_shift_for(*operands: Tensor | None) -> int:
    return int(HAS_BF16_PAIRS and all(x is None or x.dtype is torch.bfloat16 for x in operands))


def with_adjacent_channels(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def checked_masks(
    key_mask: Tensor | None, first_keys: Tensor | None, batch: int, tokens: int, num_keys: int
) -> tuple[Tensor | None, Tensor | None]:
    """Return the two as a worker reads them: a byte for each key, and an int64 for each query."""
    if key_mask is not None:
        key_mask = key_mask.bool().contiguous()
        expect_shape(key_mask, batch, num_keys)
    if first_keys is not None:
        first_keys = first_keys.long().contiguous()
        expect_shape(first_keys, batch, tokens)
    return key_mask, first_keys


@jitable
def count_words(count: int, pair_shift: int) -> int:
    """Return the words that hold so many values, in whole rounds of a product."""
    return round_up(count, UNROLL << pair_shift) >> pair_shift


@jitable
def buffer_pitch(words: int) -> int:
    """Return the words between the rows of a buffer that will be transposed, which is also the panel's height."""
    return round_up(words, LANES)


class Vectors(NamedTuple):
    """Equally spaced vectors in a tensor, such as one head's keys. `start` and `stride` count elements."""

    tensor: int
    start: int
    stride: int
    dim: int


@helper
def read_words(vectors: Vectors, index: int, pair_shift: int, target: int) -> int:
    """Copy one vector to `target`, as floats or as it is. Return the address at which the copy ends."""
    start = vectors.start + index * vectors.stride
    if not pair_shift:
        read_floats(vectors.tensor, start, vectors.dim, target)
        return target + 4 * vectors.dim
    source = as_u16(vectors.tensor - BF16_FLAG + 2 * start)
    out = as_u16(target)
    for i in range(vectors.dim):
        out[i] = source[i]
    return target + 2 * vectors.dim


@helper
def clear_between(start: int, end: int) -> None:
    out = as_u16(start)
    for i in range((end - start) // 2):
        out[i] = 0


@helper
def prefetch_vector(vectors: Vectors, index: int) -> None:
    element_bytes = 2 if vectors.tensor & BF16_FLAG else 4
    start = vectors.tensor % BF16_FLAG + element_bytes * (vectors.start + index * vectors.stride)
    for address in range(start - start % CACHE_LINE, start + element_bytes * vectors.dim, CACHE_LINE):
        prefetch_to_l2(address)


def make_scatter(piece_words: int) -> Primitive:
    """Make the primitive that copies `count` consecutive pieces of this size, and puts them `pitch` words apart."""

    @primitive(VOID)
    def scatter(emit: Emitter, source: Value, count: Value, target: Value, pitch: Value) -> None:
        def copy_piece(index: Value, _: list[Value]) -> list[Value]:
            piece = emit.load(VectorType(I32, piece_words), emit.at(emit.pointer(source), index, 4 * piece_words))
            emit.store(piece, emit.at(emit.pointer(target), emit.builder.mul(index, pitch), 4))
            return []

        emit.loop(count, [], copy_piece)

    return scatter


scatter_rounds = make_scatter(UNROLL)
scatter_tiles = make_scatter(TILE_ROWS)


@helper
def put_row(source: int, words: int, row: int, tile_rows: int, stream: int) -> None:
    """Put `words` words into a stream of rows."""
    tile, place = divmod(row, tile_rows)
    scatter_rounds(
        source, words // UNROLL, stream + 4 * (tile * tile_rows * words + place * UNROLL), UNROLL * tile_rows
    )


@helper
def join_pairs(even: int, odd: int, count: int, target: int) -> None:
    """Make a word of each two bf16 values at the same place in `even` and `odd`."""
    low_halves = as_u16(even)
    high_halves = as_u16(odd)
    out = as_i32(target)
    for i in range(count):
        out[i] = np.int32(low_halves[i]) | np.int32(high_halves[i]) << 16


@helper
def fill_panel(buffer: int, count: int, words: int, panel: int) -> None:
    """Transpose `count` rows of a buffer into a panel. Its other lanes get zeros, since stale bits may be slow."""
    pitch = buffer_pitch(words)
    clear_floats(buffer + 4 * count * pitch, (round_up(count, LANES) - count) * pitch)
    transpose(buffer, pitch, count, words, panel, PANEL_TOKENS)
