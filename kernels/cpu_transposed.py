"""Products with a matrix's transpose, which carry gradients back through float or packed matrices where they lie.

This is the tile product of `cpu_tiles` with the roles swapped: the gradients are the blocks, and a strip of the
matrix's columns is decoded into the panels. A job is one matrix with up to MAX_JOB_TOKENS tokens, and a part is one
strip of one job. It goes down the matrix's rows in chunks of BLOCK_DEPTH words.

With bf16 pairs a word holds two rows, and int8 and int4 weights are rounded to bf16 as the gradients are.
`pair_shift` is then 1, and otherwise 0, so `words << pair_shift` is a number of rows.

The first stage packs the gradients into shared memory, as `[chunks, tokens + TILE_ROWS, BLOCK_PITCH]`. Each thread's
own scratch memory holds:

    sums      `[STRIP_PANELS, MAX_JOB_TOKENS, PANEL_COLUMNS]`
    panels    `[STRIP_PANELS, BLOCK_DEPTH, PANEL_COLUMNS]`
    ones      `[TILE_ROWS, BLOCK_PITCH]`, whose first column is the scales that the product of pairs asks for
    buffers   `[3, STRIP_COLUMNS]`, for two decoded rows and one row's padded codes
"""

from array import array

import torch
from torch import Tensor

from .cpu_blocks import copy_padded
from .cpu_formats import FORMAT_IDS, GROUP_SIZES, ORDERS, STEP, row_bytes
from .cpu_launch import Worker, checked_indices, empty, expect_shape, parts_for, shared_scratch
from .cpu_matrices import (
    CODES,
    ENTRY_BYTES,
    SCALES,
    Matrices,
    Weight,
    WeightBank,
    contiguous_weight,
    describe_bank,
    describe_weight,
    suits_amx,
)
from .cpu_runtime import (
    BF16_FLAG,
    VOID,
    as_f32,
    as_i64,
    as_u16,
    clear_floats,
    helper,
    part_range,
    prefetch,
    primitive,
    read_floats,
    round_up,
    write_floats,
)
from .cpu_tiles import (
    BLOCK_DEPTH,
    BLOCK_PITCH,
    PANEL_TOKENS,
    TILE_ROWS,
    UNROLL,
    decode_row,
    multiply_paired_tile,
    multiply_tile,
)
from .cpu_vectors import (
    CACHE_LINE,
    F32_VECTOR,
    HAS_BF16_PAIRS,
    HIGH_HALF,
    I32_VECTOR,
    REGISTER_BYTES,
    Emitter,
    Value,
    constant,
)

PANEL_COLUMNS = PANEL_TOKENS
STRIP_COLUMNS = 256
STRIP_PANELS = STRIP_COLUMNS // PANEL_COLUMNS
MAX_JOB_TOKENS = 516  # This is a multiple of TILE_ROWS.
PREFETCH_ROWS = 16

# These are places in a thread's scratch memory, in floats.
PANELS_START = STRIP_COLUMNS * MAX_JOB_TOKENS
ONES_START = PANELS_START + STRIP_COLUMNS * BLOCK_DEPTH
BUFFERS_START = ONES_START + TILE_ROWS * BLOCK_PITCH
SCRATCH_FLOATS = BUFFERS_START + 3 * STRIP_COLUMNS

PACK_STAGE = 0
# These are the 64-bit fields of a job.
MATRIX, FIRST_TOKEN, TOKENS = range(3)
JOB_FIELDS = 3


def transposed_linear(grad: Tensor, weight: Weight) -> Tensor:
    if suits_amx(grad, weight):
        return grad @ weight  # type: ignore[operator]
    weight = contiguous_weight(weight)
    flat_grad = grad.reshape(-1, grad.shape[-1])
    return multiply(flat_grad, describe_weight(weight), [0], [len(flat_grad)]).view(*grad.shape[:-1], -1)


def transposed_grouped_linear(grad: Tensor, bank: WeightBank, expert_ids: Tensor) -> Tensor:
    expect_shape(expert_ids, len(grad))
    distinct_ids, counts = checked_indices(expert_ids, len(bank)).unique_consecutive(return_counts=True)
    return multiply(grad, describe_bank(bank), distinct_ids.tolist(), counts.tolist())


def multiply(grad: Tensor, matrices: Matrices, matrix_ids: list[int], counts: list[int]) -> Tensor:
    """Map `grad [tokens, rows]` to `[tokens, columns]`. Each of `matrix_ids` takes the next so many tokens."""
    format_id, rows, columns, addresses = matrices
    tokens = len(grad)
    expect_shape(grad, tokens, rows)
    jobs = array("q")
    first_token = 0
    for matrix_id, count in zip(matrix_ids, counts, strict=True):
        for start in range(0, count, MAX_JOB_TOKENS):
            jobs.extend((matrix_id, first_token + start, min(MAX_JOB_TOKENS, count - start)))
        first_token += count

    is_paired = HAS_BF16_PAIRS and grad.dtype is torch.bfloat16 and format_id != FORMAT_IDS[torch.float32]
    pair_shift = 1 if is_paired else 0
    num_chunks = -(-rows // (BLOCK_DEPTH << pair_shift))
    num_strips = -(-columns // STRIP_COLUMNS)
    out = empty((tokens, columns), grad.dtype)
    packed_grad = shared_scratch(num_chunks * (tokens + TILE_ROWS) * BLOCK_PITCH)

    stage_parts = (parts_for(grad.numel()), len(jobs) // JOB_FIELDS * num_strips)
    buffers = (grad.contiguous(), packed_grad, jobs, addresses, out)
    transposed_product_worker(stage_parts, SCRATCH_FLOATS, *buffers, format_id, rows, columns, tokens, pair_shift)
    return out


@Worker
def transposed_product_worker(
    part: int,
    num_parts: int,
    scratch: int,
    grad: int,
    packed_grad: int,
    jobs: int,
    addresses: int,
    out: int,
    format_id: int,
    rows: int,
    columns: int,
    tokens: int,
    pair_shift: int,
    stage: int,
) -> None:
    chunk_rows = BLOCK_DEPTH << pair_shift
    chunk_bytes = 4 * (tokens + TILE_ROWS) * BLOCK_PITCH
    if stage == PACK_STAGE:
        # A tile may reach past the last token, and past the last row. It finds zeros there.
        for token in part_range(part, num_parts, tokens + TILE_ROWS):
            for top in range(0, rows, chunk_rows):
                packed = packed_grad + top // chunk_rows * chunk_bytes + 4 * token * BLOCK_PITCH
                count = min(chunk_rows, rows - top)
                if count < chunk_rows or token >= tokens:
                    clear_floats(packed, BLOCK_DEPTH)
                if token < tokens and pair_shift:
                    source = as_u16(grad - BF16_FLAG + 2 * (token * rows + top))
                    target = as_u16(packed)
                    for i in range(count):
                        target[i] = source[i]
                elif token < tokens:
                    read_floats(grad, token * rows + top, count, packed)
        return

    num_strips = (columns + STRIP_COLUMNS - 1) // STRIP_COLUMNS
    job = as_i64(jobs + 8 * JOB_FIELDS * (part // num_strips))
    left = part % num_strips * STRIP_COLUMNS
    matrix = as_i64(addresses + ENTRY_BYTES * job[MATRIX])
    width = min(STRIP_COLUMNS, columns - left)
    num_panels = round_up(width, STEP) // PANEL_COLUMNS
    for panel in range(num_panels):
        panel_sums = scratch + 4 * panel * MAX_JOB_TOKENS * PANEL_COLUMNS
        clear_floats(panel_sums, round_up(job[TOKENS], TILE_ROWS) * PANEL_COLUMNS)
    for row in range(TILE_ROWS):
        as_f32(scratch)[ONES_START + row * BLOCK_PITCH] = 1

    for top in range(0, rows, chunk_rows):
        depth = round_up((min(chunk_rows, rows - top) + pair_shift) >> pair_shift, UNROLL)
        decode_panels(format_id, matrix[CODES], matrix[SCALES], rows, columns, top, depth, left, pair_shift, scratch)
        for panel in range(num_panels):
            weights = scratch + 4 * (PANELS_START + panel * BLOCK_DEPTH * PANEL_COLUMNS)
            for token in range(0, job[TOKENS], TILE_ROWS):
                block = packed_grad + top // chunk_rows * chunk_bytes + 4 * (job[FIRST_TOKEN] + token) * BLOCK_PITCH
                sums = scratch + 4 * (panel * MAX_JOB_TOKENS + token) * PANEL_COLUMNS
                next_block = block + 4 * TILE_ROWS * BLOCK_PITCH
                if pair_shift:
                    ones = scratch + 4 * ONES_START
                    multiply_paired_tile(PANEL_COLUMNS, block, weights, depth, sums, next_block, CACHE_LINE, ones)
                else:
                    multiply_tile(PANEL_COLUMNS, block, weights, depth, sums, next_block, CACHE_LINE, 0)

    # The sums are in the format's order of columns, which is undone here.
    ordered = as_f32(scratch + 4 * BUFFERS_START)
    for token in range(job[TOKENS]):
        for i in range(num_panels * PANEL_COLUMNS):
            total = as_f32(scratch)[(i // PANEL_COLUMNS * MAX_JOB_TOKENS + token) * PANEL_COLUMNS + i % PANEL_COLUMNS]
            ordered[i - i % STEP + ORDERS[format_id, i % STEP]] = total
        write_floats(scratch + 4 * BUFFERS_START, width, out, (job[FIRST_TOKEN] + token) * columns + left)


@helper
def decode_panels(
    format_id: int,
    codes: int,
    scales: int,
    rows: int,
    columns: int,
    top: int,
    depth: int,
    left: int,
    pair_shift: int,
    scratch: int,
) -> None:
    """Decode `depth` words from the row `top` on, of the strip at the column `left`, into the scratch's panels."""
    width = min(STRIP_COLUMNS, columns - left)
    decoded_rows = scratch + 4 * BUFFERS_START
    padded_codes = scratch + 4 * (BUFFERS_START + 2 * STRIP_COLUMNS)
    code_pitch, scale_pitch = row_bytes(format_id, columns)
    code_bytes, scale_bytes = row_bytes(format_id, width)
    code_offset, scale_offset = row_bytes(format_id, left)
    padded_width = round_up(width, STEP)
    strip_codes = codes + code_offset
    strip_scales = scales + (scale_offset if GROUP_SIZES[format_id] else 0)

    for word in range(depth):
        for half in range(1 + pair_shift):
            row = top + (word << pair_shift) + half
            decoded = decoded_rows + 4 * half * STRIP_COLUMNS
            row_codes = strip_codes + row * code_pitch
            row_scales = strip_scales + row * scale_pitch
            for offset in range(0, code_bytes + (CACHE_LINE - 1), CACHE_LINE):
                prefetch(row_codes + PREFETCH_ROWS * code_pitch + offset)
            if scale_pitch:
                prefetch(row_scales + PREFETCH_ROWS * scale_pitch)

            if row >= rows:
                clear_floats(decoded, padded_width)
            elif padded_width == width:
                decode_row(format_id, row_codes, row_scales, 0, width // STEP, decoded)
            else:  # The decoders read whole steps.
                padded_code_bytes, padded_scale_bytes = row_bytes(format_id, padded_width)
                copy_padded(row_codes, code_bytes, padded_code_bytes, padded_codes)
                padded_scales = scratch + 4 * (ONES_START + 1)  # The ones leave this space unused.
                copy_padded(row_scales, scale_bytes, padded_scale_bytes, padded_scales)
                decode_row(format_id, padded_codes, padded_scales, 0, padded_width // STEP, decoded)
        for panel in range(padded_width // PANEL_COLUMNS):
            source = decoded_rows + 4 * panel * PANEL_COLUMNS
            target = scratch + 4 * (PANELS_START + (panel * BLOCK_DEPTH + word) * PANEL_COLUMNS)
            store_panel_row(source, pair_shift, target)


@primitive(VOID)
def store_panel_row(emit: Emitter, source: Value, pair_shift: Value, target: Value) -> None:
    """Store PANEL_COLUMNS words: the floats of one decoded row, or those of both decoded rows as bf16 pairs."""
    builder = emit.builder

    def load_rounded(offset: int) -> Value:
        bits = emit.load(I32_VECTOR, emit.pointer(source), offset)
        return builder.and_(builder.add(bits, constant(I32_VECTOR, 0x8000)), constant(I32_VECTOR, HIGH_HALF))

    def store_floats() -> None:
        for offset in 0, REGISTER_BYTES:
            emit.store(emit.load(F32_VECTOR, emit.pointer(source), offset), emit.pointer(target), offset)

    def store_pairs() -> None:
        for offset in 0, REGISTER_BYTES:
            pairs = emit.pack_bf16(load_rounded(offset), load_rounded(offset + 4 * STRIP_COLUMNS))
            emit.store(pairs, emit.pointer(target), offset)

    emit.switch(pair_shift, {0: store_floats, 1: store_pairs})
