"""A block of a matrix's rows times one job's activations: how they are laid out, and passed through the caches."""

from typing import NamedTuple

from . import cpu_formats as formats
from . import cpu_math as math
from . import cpu_runtime as runtime
from . import cpu_tiles as tiles

LANES, STEP, PANEL, DEPTH, PITCH = tiles.LANES, tiles.STEP, tiles.PANEL, tiles.DEPTH, tiles.PITCH
BLOCK_ROWS, TILE_ROWS, DOT_TOKENS = tiles.BLOCK_ROWS, tiles.TILE_ROWS, tiles.DOT_TOKENS
helper, octets, round_up = runtime.helper, runtime.octets, runtime.round_up

FEW_TOKENS = 8  # up to here, decoding the weights again costs less than tiles that are partly empty


class Rows(NamedTuple):
    """Adjacent rows of a matrix. Pitches are in bytes."""

    kind: int
    codes: int
    code_pitch: int
    scales: int
    scale_pitch: int
    height: int
    steps: int


@runtime.numba.extending.register_jitable
def pitches(kind: int, columns: int) -> tuple[int, int]:
    group = formats.GROUPS[kind]
    return columns * formats.CODE_BITS[kind] // 8, formats.SCALE_SIZES[kind] * (columns // group if group else 1)


def padding_room(height: int, columns: int) -> int:
    """The floats that `filled_up` needs."""
    return 0 if columns % STEP == 0 else height * (round_up(columns, STEP) + 1)


@helper
def block_height(tokens: int, columns: int) -> int:
    """Rows that are read once, where they lie, make long streams. The others must stay in the caches."""
    return tiles.FEW_ROWS if tokens <= DOT_TOKENS and columns % STEP == 0 else BLOCK_ROWS


@helper
def rows_of(kind: int, codes: int, scales: int, columns: int, top: int, height: int) -> Rows:
    """With their whole steps, where they lie."""
    code_pitch, scale_pitch = pitches(kind, columns)
    return Rows(
        kind, codes + top * code_pitch, code_pitch, scales + top * scale_pitch, scale_pitch, height, columns // STEP
    )


@helper
def filled_up(rows: Rows, columns: int, first_step: int, spare: int) -> Rows:
    """The inner loops read whole steps, so rows that end within one are copied to `spare`, from this step on."""
    kind, height, rest = rows.kind, rows.height, columns - first_step * STEP
    (code_length, scale_length), padded = pitches(kind, rest), round_up(rest, STEP)
    long_codes, long_scales = pitches(kind, padded)
    codes, scales = rows.codes + rows.code_pitch - code_length, rows.scales + rows.scale_pitch - scale_length
    for row in range(height):
        pad_row(codes + row * rows.code_pitch, code_length, long_codes, spare + row * long_codes)
        pad_row(
            scales + row * rows.scale_pitch, scale_length, long_scales, spare + height * long_codes + row * long_scales
        )
    return Rows(kind, spare, long_codes, spare + height * long_codes, long_scales, height, padded // STEP)


@helper
def pad_row(source: int, length: int, padded: int, target: int) -> None:
    old, new = octets(source), octets(target)
    for i in range(length):
        new[i] = old[i]
    for i in range(padded - length):
        octets(target + length)[i] = 0


@helper
def decode(rows: Rows, row: int, first_step: int, steps: int, out: int) -> None:
    codes, scales = rows.codes + row * rows.code_pitch, rows.scales + row * rows.scale_pitch
    tiles.decode_row(rows.kind, codes, scales, first_step, steps, out)


@helper
def few_tokens(rows: Rows, x: int, tokens: int, sums: int) -> None:
    """`sums[token, FEW_ROWS]`, from `x[steps, tokens, words]`."""
    passes, words = (tokens + DOT_TOKENS - 1) // DOT_TOKENS, formats.STEP_WORDS[rows.kind]
    for part in range(passes):
        first = tokens * part // passes
        tiles.dot_rows(
            rows.kind, tokens * (part + 1) // passes - first, rows.codes, rows.code_pitch, rows.scales,
            rows.scale_pitch, rows.height, rows.steps, x + 4 * first * words, tokens, sums + 4 * first * tiles.FEW_ROWS,
        )  # fmt: skip


@helper
def few_tokens_of_any_width(rows: Rows, columns: int, x: int, tokens: int, sums: int, more: int, spare: int) -> None:
    """Only a last, partial step is copied. Its sums go to `more` first."""
    if rows.steps:
        few_tokens(rows, x, tokens, sums)
    if columns % STEP:
        last = x + 4 * rows.steps * tokens * formats.STEP_WORDS[rows.kind]
        few_tokens(filled_up(rows, columns, rows.steps, spare), last, tokens, more if rows.steps else sums)
        for token in range(tokens if rows.steps else 0):
            offset = 4 * token * tiles.FEW_ROWS
            math.add_scaled(sums + offset, math.ONE, more + offset, rows.height)


@helper
def many_tokens(rows: Rows, x: int, tokens: int, sums: int, block: int) -> None:
    """`sums[panel, BLOCK_ROWS, PANEL]`, from `x[panel, words, PANEL]`, a band of rows at a time.

    With few panels, reading the weights is the cost, and a narrow band can be fetched while the one before it is
    multiplied. With many, reading the panels is, and a wide band reads them less often.
    """
    panels = (tokens + PANEL - 1) // PANEL
    for panel in range(panels):
        runtime.clear(sums + 4 * panel * BLOCK_ROWS * PANEL, round_up(rows.height, TILE_ROWS) * PANEL)
    band = TILE_ROWS * panels
    for top in range(0, rows.height, band):
        multiply_band(rows, top, min(band, rows.height - top), x, tokens, sums + 4 * top * PANEL, block)


@helper
def multiply_band(rows: Rows, first: int, height: int, x: int, tokens: int, sums: int, block: int) -> None:
    """A panel stays in the first cache while the decoded block passes over it."""
    panels, words = (tokens + PANEL - 1) // PANEL, formats.STEP_WORDS[rows.kind]
    length, share = rows.steps * words, 4 * DEPTH * PANEL * TILE_ROWS // BLOCK_ROWS  # of the next panel, for each tile
    next_band, next_scales = (
        rows.codes + (first + height) * rows.code_pitch,
        rows.scales + (first + height) * rows.scale_pitch,
    )
    pace = TILE_ROWS * rows.code_pitch // (panels * length // tiles.UNROLL * tiles.FETCHES) + 1
    runtime.clear(block + 4 * height * PITCH, -height % TILE_ROWS * PITCH)
    for left in range(0, length, DEPTH):
        depth, start = min(DEPTH, length - left), x + 4 * left * PANEL
        for row in range(height):
            decode(rows, first + row, left // words, depth // words, block + 4 * row * PITCH)
        for offset in range(0, height * rows.scale_pitch * depth // length, 64):
            runtime.prefetch(next_scales + height * rows.scale_pitch * left // length + offset)
        for panel in range(panels):
            values = start + 4 * panel * length * PANEL
            ahead = values + 4 * length * PANEL if panel + 1 < panels else start + 4 * DEPTH * PANEL
            for top in range(0, height, TILE_ROWS):
                for offset in range(0, share, 64):
                    runtime.prefetch(ahead + top // TILE_ROWS * share + offset)
                weights, tile = block + 4 * top * PITCH, sums + 4 * (panel * BLOCK_ROWS + top) * PANEL
                multiply_tile(rows.kind, tokens - panel * PANEL, weights, values, depth, tile, next_band, pace)
                next_band += pace * (depth // tiles.UNROLL * tiles.FETCHES)


@helper
def multiply_tile(kind: int, tokens: int, block: int, panel: int, depth: int, sums: int, ahead: int, pace: int) -> None:
    if not tiles.vectors.HAS_PAIRS or formats.STEP_WORDS[kind] == STEP:
        tiles.multiply_tile(tokens, block, panel, depth, sums, ahead, pace, 0)
        return
    span = formats.GROUPS[kind] // 2 if formats.SCALE_SIZES[kind] == 4 and formats.GROUPS[kind] else depth
    for group in range(depth // span):
        left, factors = group * span, block + 4 * (DEPTH + group)
        fetched = ahead + pace * (left // tiles.UNROLL * tiles.FETCHES)
        tiles.multiply_paired_tile(
            tokens, block + 4 * left, panel + 4 * left * PANEL, span, sums, fetched, pace, factors
        )
