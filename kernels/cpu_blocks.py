"""Some adjacent rows of a matrix times one job's activations: how both pass through the caches.

Up to MAX_FEW_TOKENS tokens go to the dot products of `cpu_dots`, which read the weights where they lie. More go to the
tile products of `cpu_tiles`, for which a band of the rows is decoded into a block, BLOCK_DEPTH words at a time.

Both inner loops read whole steps. Rows that end within a step are first copied to a buffer, and padded with zeros.
"""

from typing import NamedTuple

from .cpu_dots import MAX_DOT_ROWS, MAX_DOT_TOKENS, dot_rows
from .cpu_formats import GROUP_SIZES, SCALE_BYTES, STEP, STEP_WORDS, row_bytes
from .cpu_math import ONE, add_scaled
from .cpu_runtime import as_u8, clear_floats, helper, prefetch, round_up
from .cpu_tiles import (
    BLOCK_DEPTH,
    BLOCK_PITCH,
    BLOCK_ROWS,
    PANEL_TOKENS,
    PREFETCHES_PER_ROUND,
    TILE_ROWS,
    UNROLL,
    decode_row,
    multiply_paired_tile,
    multiply_tile,
)
from .cpu_vectors import CACHE_LINE, HAS_BF16_PAIRS

MAX_FEW_TOKENS = 8  # Up to here, decoding the weights again costs less than tiles that are partly empty.
# Each tile of a block prefetches this much of the next panel, so that a whole block prefetches all of it.
PANEL_PREFETCH_BYTES = 4 * BLOCK_DEPTH * PANEL_TOKENS * TILE_ROWS // BLOCK_ROWS


class Rows(NamedTuple):
    """Adjacent rows of a matrix. A pitch is the distance between two rows, in bytes."""

    format_id: int
    codes: int
    code_pitch: int
    scales: int
    scale_pitch: int
    height: int
    steps: int  # This counts the whole steps in a row.


@helper
def block_height(tokens: int, columns: int) -> int:
    """Choose how many rows to multiply at a time.

    Rows that are read once, where they lie, should make long streams. The others must stay in the caches.
    """
    return MAX_DOT_ROWS if tokens <= MAX_DOT_TOKENS and columns % STEP == 0 else BLOCK_ROWS


@helper
def select_rows(format_id: int, codes: int, scales: int, columns: int, top: int, height: int) -> Rows:
    """Describe `height` rows of a matrix from the row `top` on, where they lie."""
    code_pitch, scale_pitch = row_bytes(format_id, columns)
    first_codes = codes + top * code_pitch
    first_scales = scales + top * scale_pitch
    return Rows(format_id, first_codes, code_pitch, first_scales, scale_pitch, height, columns // STEP)


@helper
def decode_steps(rows: Rows, row: int, first_step: int, steps: int, out: int) -> None:
    codes = rows.codes + row * rows.code_pitch
    scales = rows.scales + row * rows.scale_pitch
    decode_row(rows.format_id, codes, scales, first_step, steps, out)


# Padding


def padding_floats(height: int, columns: int) -> int:
    """Return the size of the buffer that `pad_rows` needs."""
    return 0 if columns % STEP == 0 else height * (round_up(columns, STEP) + 1)


@helper
def pad_rows(rows: Rows, columns: int, first_step: int, buffer: int) -> Rows:
    """Copy the rows from `first_step` on to `buffer`, padded to whole steps: all the codes, and then all the scales."""
    format_id = rows.format_id
    height = rows.height
    width = columns - first_step * STEP
    code_bytes, scale_bytes = row_bytes(format_id, width)
    padded_width = round_up(width, STEP)
    code_pitch, scale_pitch = row_bytes(format_id, padded_width)
    # Counting back from a row's end also finds a scale that the whole row shares.
    codes = rows.codes + rows.code_pitch - code_bytes
    scales = rows.scales + rows.scale_pitch - scale_bytes
    padded_scales = buffer + height * code_pitch
    for row in range(height):
        copy_padded(codes + row * rows.code_pitch, code_bytes, code_pitch, buffer + row * code_pitch)
        copy_padded(scales + row * rows.scale_pitch, scale_bytes, scale_pitch, padded_scales + row * scale_pitch)
    return Rows(format_id, buffer, code_pitch, padded_scales, scale_pitch, height, padded_width // STEP)


@helper
def copy_padded(source: int, num_bytes: int, padded_bytes: int, target: int) -> None:
    """Copy bytes, and follow them with zeros up to `padded_bytes`."""
    source_bytes = as_u8(source)
    target_bytes = as_u8(target)
    for i in range(num_bytes):
        target_bytes[i] = source_bytes[i]
    for i in range(padded_bytes - num_bytes):
        as_u8(target + num_bytes)[i] = 0


# Few tokens


@helper
def multiply_few_tokens(rows: Rows, columns: int, x: int, tokens: int, sums: int, tail_sums: int, padding: int) -> None:
    """Compute `sums [tokens, MAX_DOT_ROWS]` from `x [steps, tokens, step_words]`.

    Only a last, partial step is copied to `padding`. If there are whole steps too, its sums go to `tail_sums` first.
    """
    if rows.steps:
        dot_whole_steps(rows, x, tokens, sums)
    if columns % STEP:
        tail_x = x + 4 * rows.steps * tokens * STEP_WORDS[rows.format_id]
        tail = pad_rows(rows, columns, rows.steps, padding)
        dot_whole_steps(tail, tail_x, tokens, tail_sums if rows.steps else sums)
        for token in range(tokens if rows.steps else 0):
            offset = 4 * token * MAX_DOT_ROWS
            add_scaled(sums + offset, ONE, tail_sums + offset, rows.height)


@helper
def dot_whole_steps(rows: Rows, x: int, tokens: int, sums: int) -> None:
    """Split the tokens evenly into as few passes over the rows as the registers allow."""
    num_passes = (tokens + MAX_DOT_TOKENS - 1) // MAX_DOT_TOKENS
    step_words = STEP_WORDS[rows.format_id]
    for index in range(num_passes):
        first_token = tokens * index // num_passes
        end_token = tokens * (index + 1) // num_passes
        dot_rows(
            rows.format_id,
            end_token - first_token,
            rows.codes,
            rows.code_pitch,
            rows.scales,
            rows.scale_pitch,
            rows.height,
            rows.steps,
            x + 4 * first_token * step_words,
            tokens,
            sums + 4 * first_token * MAX_DOT_ROWS,
        )


# Many tokens


@helper
def multiply_many_tokens(rows: Rows, x: int, tokens: int, sums: int, block: int) -> None:
    """Compute `sums [panels, BLOCK_ROWS, PANEL_TOKENS]` from `x [panels, words, PANEL_TOKENS]`, a band at a time.

    With few panels, reading the weights is the cost, and a narrow band can be prefetched while the one before it is
    multiplied. With many, reading the panels is the cost, and a wide band reads them less often.
    """
    num_panels = (tokens + PANEL_TOKENS - 1) // PANEL_TOKENS
    for panel in range(num_panels):
        clear_floats(sums + 4 * panel * BLOCK_ROWS * PANEL_TOKENS, round_up(rows.height, TILE_ROWS) * PANEL_TOKENS)
    band_height = TILE_ROWS * num_panels
    for top in range(0, rows.height, band_height):
        multiply_band(rows, top, min(band_height, rows.height - top), x, tokens, sums + 4 * top * PANEL_TOKENS, block)


@helper
def multiply_band(rows: Rows, first_row: int, height: int, x: int, tokens: int, sums: int, block: int) -> None:
    """Multiply `height` of the rows. Each panel stays in the L1 cache while the decoded block passes over it."""
    num_panels = (tokens + PANEL_TOKENS - 1) // PANEL_TOKENS
    step_words = STEP_WORDS[rows.format_id]
    row_words = rows.steps * step_words

    # The tile products prefetch the next band's codes, at a pace that gets through them as this band ends.
    next_codes = rows.codes + (first_row + height) * rows.code_pitch
    next_scales = rows.scales + (first_row + height) * rows.scale_pitch
    prefetch_stride = TILE_ROWS * rows.code_pitch // (num_panels * row_words // UNROLL * PREFETCHES_PER_ROUND) + 1

    clear_floats(block + 4 * height * BLOCK_PITCH, -height % TILE_ROWS * BLOCK_PITCH)  # This fills up the last tile.
    for left in range(0, row_words, BLOCK_DEPTH):
        depth = min(BLOCK_DEPTH, row_words - left)
        first_panel = x + 4 * left * PANEL_TOKENS
        for row in range(height):
            decode_steps(rows, first_row + row, left // step_words, depth // step_words, block + 4 * row * BLOCK_PITCH)
        for offset in range(0, height * rows.scale_pitch * depth // row_words, CACHE_LINE):
            prefetch(next_scales + height * rows.scale_pitch * left // row_words + offset)

        for index in range(num_panels):
            panel = first_panel + 4 * index * row_words * PANEL_TOKENS
            if index + 1 < num_panels:
                next_panel = panel + 4 * row_words * PANEL_TOKENS
            else:
                next_panel = first_panel + 4 * BLOCK_DEPTH * PANEL_TOKENS
            for top in range(0, height, TILE_ROWS):
                for offset in range(0, PANEL_PREFETCH_BYTES, CACHE_LINE):
                    prefetch(next_panel + top // TILE_ROWS * PANEL_PREFETCH_BYTES + offset)
                weights = block + 4 * top * BLOCK_PITCH
                tile = sums + 4 * (index * BLOCK_ROWS + top) * PANEL_TOKENS
                tokens_left = tokens - index * PANEL_TOKENS
                add_tile(rows.format_id, tokens_left, weights, panel, depth, tile, next_codes, prefetch_stride)
                next_codes += prefetch_stride * (depth // UNROLL * PREFETCHES_PER_ROUND)


@helper
def add_tile(
    format_id: int,
    tokens: int,
    block: int,
    panel: int,
    depth: int,
    sums: int,
    prefetch_start: int,
    prefetch_stride: int,
) -> None:
    """Run the format's tile product. For bf16 pairs with float32 group scales, that is one product for each group."""
    if not HAS_BF16_PAIRS or STEP_WORDS[format_id] == STEP:
        multiply_tile(tokens, block, panel, depth, sums, prefetch_start, prefetch_stride, 0)
        return
    group_words = GROUP_SIZES[format_id] // 2 if SCALE_BYTES[format_id] == 4 and GROUP_SIZES[format_id] else depth
    for group in range(depth // group_words):
        left = group * group_words
        row_scales = block + 4 * (BLOCK_DEPTH + group)
        ahead = prefetch_start + prefetch_stride * (left // UNROLL * PREFETCHES_PER_ROUND)
        group_block = block + 4 * left
        group_panel = panel + 4 * left * PANEL_TOKENS
        multiply_paired_tile(tokens, group_block, group_panel, group_words, sums, ahead, prefetch_stride, row_scales)
