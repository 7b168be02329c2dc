"""Attention's inner loop: some rows of queries go over their keys, BLOCK_KEYS at a time.

The rows lie along the lanes of panels, as tokens do in a product, so both `keys @ queries` and `valuesᵀ @ weights` are
tile products. Each block of keys and values is packed once, and then serves all the panels.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from .cpu_operands import (
    COLUMN_STREAM,
    PAIR_SHIFTS,
    Vectors,
    buffer_pitch,
    clear_between,
    count_words,
    join_pairs,
    prefetch_vector,
    put_row,
    read_words,
    row_stream,
    scatter_tiles,
)
from .cpu_runtime import VOID, Primitive, as_i32, as_i64, as_u8, clear_floats, helper, jitable, primitive, round_up
from .cpu_softmax import LINE_BYTES, load_line, mask_scores, pair_lines, scores_to_weights, state_height
from .cpu_tiles import PANEL_TOKENS, TILE_ROWS, TileLayout, count_halves, tile_sums
from .cpu_vectors import F32_VECTOR, I64, REGISTER_BYTES, ZEROS, Emitter, Value

BLOCK_KEYS = 96  # These are whole tiles, and whole rounds of pairs.


class Keys(NamedTuple):
    """What one task attends to. A key has two parts, and an index stands for a position unless there are picks."""

    own: Vectors
    shared: Vectors
    values: Vectors
    num_positions: int
    key_mask: int  # This is the address of a byte for each position, or 0.
    picks: int  # This is the address of a position for each index, or 0.
    key_shift: int  # These are the `pair_shift` of the scores' product, and that of the values'.
    value_shift: int


class Workspace(NamedTuple):
    """The addresses of the parts of a thread's scratch memory."""

    buffer: int  # It holds PANEL_TOKENS rows on their way into or out of a panel, or a few keys or values.
    keys: int  # This is a stream of rows.
    values: int  # This is a stream of columns.
    scores: int  # It has a line for each key of the block.
    factors: int  # This one line rescales a state.
    bounds: int  # It is `[panels, 2, PANEL_TOKENS]`, each row's first and last index as int32.
    queries: int  # These are panels.
    end: int


@jitable
def lay_out(start: int, rows: int, key_words: int, value_dim: int) -> Workspace:
    padded_values = round_up(value_dim, TILE_ROWS)
    keys = start + 4 * PANEL_TOKENS * buffer_pitch(max(key_words, padded_values))
    values = keys + 4 * BLOCK_KEYS * key_words
    scores = values + 4 * BLOCK_KEYS * padded_values
    factors = scores + BLOCK_KEYS * LINE_BYTES
    bounds = factors + LINE_BYTES
    queries = bounds + 8 * rows
    return Workspace(
        start, keys, values, scores, factors, bounds, queries, queries + 4 * rows * buffer_pitch(key_words)
    )


# Tiles


def make_product(layout: TileLayout, finish: Callable[[Emitter, Value, Value, Value, int], Value]) -> Primitive:
    """Make a tile product that writes `finish(emit, sum, factor, tile, offset)` to each register of the tile."""

    @primitive(VOID)
    def multiply(
        emit: Emitter,
        pair_shift: Value,
        rows: Value,
        stream: Value,
        panel: Value,
        depth: Value,
        line: Value,
        out: Value,
    ) -> None:
        def emit_case(shift: int, num_halves: int) -> None:
            totals = tile_sums(emit, layout, bool(shift), num_halves, stream, panel, depth)
            factors = load_line(emit, line)
            for row, halves in enumerate(totals):
                for half, factor in enumerate(factors):
                    offset = row * LINE_BYTES + half * REGISTER_BYTES
                    result = finish(emit, halves[half], factor, out, offset) if half < num_halves else ZEROS
                    emit.store(result, emit.pointer(out), offset)

        case = emit.builder.add(emit.builder.mul(pair_shift, I64(2)), count_halves(emit, rows))
        cases = {
            2 * shift + count: functools.partial(emit_case, shift, count) for shift in PAIR_SHIFTS for count in (1, 2)
        }
        emit.switch(case, cases)

    return multiply


def scaled(emit: Emitter, total: Value, factor: Value, tile: Value, offset: int) -> Value:
    return emit.builder.fmul(total, factor)


def added_to_rescaled(emit: Emitter, total: Value, factor: Value, tile: Value, offset: int) -> Value:
    return emit.fma(emit.load(F32_VECTOR, emit.pointer(tile), offset), factor, total)


score_tile = make_product(row_stream(TILE_ROWS), scaled)
value_tile = make_product(COLUMN_STREAM, added_to_rescaled)


# Loading a block


@helper
def position_of(keys: Keys, index: int) -> int:
    """Return the position of the key with this index, or -1 for a pick that names none."""
    if not keys.picks:
        return index
    position = as_i64(keys.picks)[index]
    return position if 0 <= position < keys.num_positions else -1


@helper
def is_token(keys: Keys, index: int) -> bool:
    if keys.picks:
        return position_of(keys, index) >= 0
    return keys.key_mask == 0 or as_u8(keys.key_mask)[index] != 0


@helper
def load_keys(keys: Keys, first: int, count: int, space: Workspace) -> None:
    words = count_words(keys.own.dim + keys.shared.dim, keys.key_shift)
    for row in range(round_up(count, TILE_ROWS)):
        position = position_of(keys, first + row) if row < count else -1
        end = space.buffer
        if position >= 0:
            end = read_words(keys.own, position, keys.key_shift, end)
            end = read_words(keys.shared, position, keys.key_shift, end)
        clear_between(end, space.buffer + 4 * words)
        put_row(space.buffer, words, row, TILE_ROWS, space.keys)


@helper
def load_values(keys: Keys, first: int, count: int, space: Workspace) -> None:
    """A word holds the same channel of one value, or of two."""
    shift = keys.value_shift
    padded_dim = round_up(keys.values.dim, TILE_ROWS)
    row_bytes = 4 * padded_dim >> shift
    words = space.buffer + 4 * padded_dim * shift
    for word in range(count_words(count, shift)):
        for member in range(1 << shift):
            row = (word << shift) + member
            position = position_of(keys, first + row) if row < count else -1
            start = space.buffer + member * row_bytes
            end = read_words(keys.values, position, shift, start) if position >= 0 else start
            clear_between(end, start + row_bytes)
        if shift:
            join_pairs(space.buffer, space.buffer + row_bytes, padded_dim, words)
        tile_words = TILE_ROWS * BLOCK_KEYS >> shift
        scatter_tiles(words, padded_dim // TILE_ROWS, space.values + 4 * word * TILE_ROWS, tile_words)


@helper
def prefetch_keys(keys: Keys, first: int, end: int) -> None:
    has_own_values = keys.values.tensor != keys.own.tensor
    for index in range(first, end):
        position = position_of(keys, index)
        if position >= 0:
            prefetch_vector(keys.own, position)
            if has_own_values:
                prefetch_vector(keys.values, position)
                prefetch_vector(keys.shared, position)


# The scan


@helper
def scan_keys(keys: Keys, begin: int, end: int, rows: int, scales: int, state: int, space: Workspace) -> None:
    """Add the keys from `begin` to `end` to the rows' softmax state. `scales` is a line of factors for the scores."""
    height = state_height(keys.values.dim)
    key_words = count_words(keys.own.dim + keys.shared.dim, keys.key_shift)
    num_value_tiles = (rows + PANEL_TOKENS - 1) // PANEL_TOKENS * ((height - 2) // TILE_ROWS)
    # Each tile of values prefetches its share of the next block. In one burst, that would stall the multiplications.
    keys_per_prefetch = (BLOCK_KEYS + num_value_tiles - 1) // num_value_tiles

    for first in range(begin, end, BLOCK_KEYS):
        block_end = min(first + BLOCK_KEYS, end)
        load_keys(keys, first, block_end - first, space)
        load_values(keys, first, block_end - first, space)
        has_gaps = False
        for index in range(first, block_end):
            has_gaps |= not is_token(keys, index)
        ahead = block_end
        ahead_end = min(block_end + BLOCK_KEYS, end)

        for row in range(0, rows, PANEL_TOKENS):
            bounds = space.bounds + 8 * row
            # From row to row, the last keys never fall.
            count = min(block_end, as_i32(bounds)[2 * PANEL_TOKENS - 1] + 1) - first
            if count <= 0:
                continue
            queries = space.queries + 4 * row * buffer_pitch(key_words)
            for key in range(0, count, TILE_ROWS):
                stream = space.keys + 4 * key * key_words
                tile = space.scores + key * LINE_BYTES
                score_tile(keys.key_shift, rows - row, stream, queries, key_words, scales, tile)
            if has_gaps or not all_rows_see(bounds, first, count):
                for key in range(count):
                    mask_scores(space.scores + key * LINE_BYTES, first + key, is_token(keys, first + key), bounds)

            panel_state = state + 4 * row * height
            scores_to_weights(space.scores, count, panel_state, height, space.factors)
            depth = count_words(count, keys.value_shift)
            clear_floats(space.scores + count * LINE_BYTES, ((depth << keys.value_shift) - count) * PANEL_TOKENS)
            if keys.value_shift:
                pair_lines(space.scores, depth)
            for channel in range(0, keys.values.dim, TILE_ROWS):
                prefetch_keys(keys, ahead, min(ahead + keys_per_prefetch, ahead_end))
                ahead += keys_per_prefetch
                stream = space.values + (4 * channel * BLOCK_KEYS >> keys.value_shift)
                tile = panel_state + channel * LINE_BYTES
                value_tile(keys.value_shift, rows - row, stream, space.scores, depth, space.factors, tile)


@helper
def all_rows_see(bounds: int, first: int, count: int) -> bool:
    """Tell whether these keys lie within the bounds of all a panel's rows."""
    lines = as_i32(bounds)
    are_inside = True
    for lane in range(PANEL_TOKENS):
        are_inside &= lines[lane] <= first and first + count - 1 <= lines[PANEL_TOKENS + lane]
    return are_inside
