"""The inner loop for a matrix times many tokens, whose cost is that of the multiplications. It has three operands:

    block   `[rows, BLOCK_PITCH]`       up to BLOCK_DEPTH words of each row's weights, decoded by `decode_row`
    panel   `[words, PANEL_TOKENS]`     activations, transposed so that the tokens lie along the lanes
    tile    `[TILE_ROWS, PANEL_TOKENS]` sums, which stay in registers

Each weight is broadcast from the block, and multiplied by a row of the panel. Attention and the backward pass use the
same loop, with other data in these roles.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from .cpu_formats import FORMATS, STEP, Format
from .cpu_runtime import VOID, Primitive, primitive
from .cpu_vectors import (
    CACHE_LINE,
    F32_VECTOR,
    HAS_BF16_PAIRS,
    I8,
    I64,
    L2,
    LANES,
    NUM_REGISTERS,
    REGISTER_BYTES,
    ZEROS,
    Emitter,
    Value,
    VectorType,
    constant,
)

TILE_ROWS = 6 if NUM_REGISTERS == 16 else 12
PANEL_TOKENS = 2 * LANES
BLOCK_ROWS = 16 * TILE_ROWS
BLOCK_DEPTH = 256
BLOCK_PITCH = BLOCK_DEPTH + 16  # The extra floats make the rows fall in different cache sets.
UNROLL = 4  # A round of the loop takes this many words of each row.
# A round prefetches this many cache lines, which is enough to keep up with float32 weights.
PREFETCHES_PER_ROUND = -(-4 * UNROLL * TILE_ROWS // CACHE_LINE)


@primitive(VOID)
def decode_row(
    emit: Emitter, format_id: Value, codes: Value, scales: Value, first_step: Value, steps: Value, out: Value
) -> None:
    """Decode some steps of one row to `out`, in the format's order.

    Floats come fully scaled. bf16 pairs cannot hold a float32 scale, so theirs are stored BLOCK_DEPTH words further on,
    in the padding of a block's row: one for each group, or else one for the whole row.
    """
    builder = emit.builder

    def emit_case(fmt: Format) -> None:
        row_scale = emit.broadcast(emit.pointer(scales)) if fmt.has_row_scale else None
        out_scales = emit.at(emit.pointer(out), BLOCK_DEPTH, 4)
        if fmt.is_paired:
            emit.store(constant(F32_VECTOR, 1) if row_scale is None else row_scale, out_scales)

        def decode_step(index: Value, _: list[Value]) -> list[Value]:
            step_codes, step_scales = fmt.locate_step(
                emit, emit.pointer(codes), emit.pointer(scales), builder.add(first_step, index)
            )
            for register, weights in enumerate(fmt.load_weights(emit, step_codes, step_scales)):
                if row_scale is not None and not fmt.is_paired:
                    weights = builder.fmul(weights, row_scale)
                emit.store(weights, emit.at(emit.pointer(out), index, 4 * fmt.step_words), REGISTER_BYTES * register)
            if fmt.is_paired and fmt.has_float_group_scales:
                num_bytes = 4 * STEP // fmt.group_size
                group_scales = emit.load(VectorType(I8, num_bytes), step_scales)
                emit.store(group_scales, emit.at(out_scales, index, num_bytes))
            return []

        emit.loop(steps, [], decode_step)

    emit.switch(format_id, {case_id: functools.partial(emit_case, fmt) for case_id, fmt in enumerate(FORMATS)})


class TileLayout(NamedTuple):
    """A tile's number of rows, and how many words apart its rows, its columns and its rounds lie in a block."""

    rows: int
    row_pitch: int
    column_pitch: int
    round_pitch: int


def tile_sums(
    emit: Emitter,
    layout: TileLayout,
    is_paired: bool,
    num_halves: int,
    block: Value,
    panel: Value,
    depth: Value,
    start_round: Callable[[Value], None] | None = None,
) -> list[list[Value]]:
    """Emit `block [rows, depth] @ panel [depth, PANEL_TOKENS]`, and return its registers `[rows, num_halves]`.

    `depth` is a multiple of UNROLL. `start_round` gets each round's index, and may emit prefetches.
    """
    builder = emit.builder
    # Without the instruction for pairs, such a product is never run, but its callers must still compile.
    fma = emit.pair_fma if is_paired and HAS_BF16_PAIRS else emit.fma
    num_sums = layout.rows * num_halves
    num_chains = 2 if num_sums < 8 else 1  # Fewer than eight sums would wait for their own additions.

    def add_round(index: Value, totals: list[Value]) -> list[Value]:
        """The running sums are registers `[rows, num_halves, num_chains]`."""
        weights = emit.at(emit.pointer(block), index, 4 * layout.round_pitch)
        x = emit.at(emit.pointer(panel), index, 4 * UNROLL * PANEL_TOKENS)
        if start_round is not None:
            start_round(index)
        for column in range(UNROLL):
            emit.fence()
            halves = [emit.load(F32_VECTOR, x, REGISTER_BYTES * (2 * column + half)) for half in range(num_halves)]
            for row in range(layout.rows):
                weight = emit.broadcast(weights, 4 * (row * layout.row_pitch + column * layout.column_pitch))
                for half in range(num_halves):
                    slot = (row * num_halves + half) * num_chains + column % num_chains
                    totals[slot] = fma(weight, halves[half], totals[slot])
        return totals

    totals = emit.loop(builder.udiv(depth, I64(UNROLL)), [ZEROS] * (num_sums * num_chains), add_round)
    sums = [functools.reduce(builder.fadd, totals[i : i + num_chains]) for i in range(0, len(totals), num_chains)]
    return [sums[i : i + num_halves] for i in range(0, num_sums, num_halves)]


def count_halves(emit: Emitter, tokens: Value) -> Value:
    """Return 1 if `tokens` fit the first half of a panel, which is then the only one to compute, and otherwise 2."""
    return emit.builder.select(emit.builder.icmp_signed(">", tokens, I64(LANES)), I64(2), I64(1))


def make_tile_product(is_paired: bool) -> Primitive:
    """Make the tile product for a block of decoded weights."""
    layout = TileLayout(TILE_ROWS, row_pitch=BLOCK_PITCH, column_pitch=1, round_pitch=UNROLL)

    @primitive(VOID)
    def multiply(
        emit: Emitter,
        tokens: Value,
        block: Value,
        panel: Value,
        depth: Value,
        sums: Value,
        prefetch_start: Value,
        prefetch_stride: Value,
        row_scales: Value,
    ) -> None:
        """Do `sums [TILE_ROWS, PANEL_TOKENS] += block [TILE_ROWS, depth] @ panel [depth, PANEL_TOKENS]`.

        The sums of bf16 pairs are scaled by `row_scales`, which lie as far apart as the block's rows.

        Meanwhile it prefetches memory from `prefetch_start` on, `prefetch_stride` bytes apart. In one burst, those
        prefetches would stall the multiplications.
        """
        builder = emit.builder
        out = emit.pointer(sums)

        def prefetch_ahead(index: Value) -> None:
            ahead = emit.at(emit.pointer(prefetch_start), builder.mul(index, prefetch_stride), PREFETCHES_PER_ROUND)
            for line in range(PREFETCHES_PER_ROUND):
                emit.prefetch(emit.at(ahead, prefetch_stride, line), level=L2)

        def emit_case(num_halves: int) -> None:
            for row in range(TILE_ROWS):
                emit.prefetch(out, REGISTER_BYTES * 2 * row)
            totals = tile_sums(emit, layout, is_paired, num_halves, block, panel, depth, prefetch_ahead)
            for row, halves in enumerate(totals):
                for half, total in enumerate(halves):
                    offset = REGISTER_BYTES * (2 * row + half)
                    if is_paired:
                        total = builder.fmul(total, emit.broadcast(emit.pointer(row_scales), 4 * row * BLOCK_PITCH))
                    emit.store(builder.fadd(total, emit.load(F32_VECTOR, out, offset)), out, offset)

        emit.switch(count_halves(emit, tokens), {1: lambda: emit_case(1), 2: lambda: emit_case(2)})

    return multiply


multiply_tile = make_tile_product(is_paired=False)
multiply_paired_tile = make_tile_product(is_paired=HAS_BF16_PAIRS)
