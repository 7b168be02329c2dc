"""Products of activations with float or packed matrices, which are read where they lie and summed in float32.

A job is one matrix with up to MAX_JOB_TOKENS tokens. The worker has three stages: it lists the jobs, packs their
activations for the inner loops, and multiplies. The stages share scratch memory, which holds the table of jobs and then
each job's packed activations:

    few tokens    `[steps, tokens, step_words]`
    many tokens   `[panels, words, PANEL_TOKENS]`

Each thread's own scratch memory holds the sums of a block of rows, a block of decoded weights, and any padded rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .cpu_blocks import (
    MAX_FEW_TOKENS,
    Rows,
    block_height,
    multiply_few_tokens,
    multiply_many_tokens,
    pad_rows,
    padding_floats,
    select_rows,
)
from .cpu_dots import MAX_DOT_ROWS
from .cpu_formats import BF16_FORMAT_IDS, FORMATS, STEP, STEP_WORDS
from .cpu_launch import Worker, checked_indices, empty, expect_shape, parts_for, shared_scratch, thread_count
from .cpu_layout import arrange_steps, transpose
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
from .cpu_runtime import as_i64, clear_floats, helper, read_floats, round_up, write_floats
from .cpu_tiles import BLOCK_DEPTH, BLOCK_PITCH, BLOCK_ROWS, PANEL_TOKENS
from .cpu_vectors import LANES

MAX_JOB_TOKENS = 256
UNIT_ROWS = 12  # Threads share a matrix in multiples of this many rows.
READ_COST = 3  # Reading a weight costs as much as this many multiplications.
PARTS_PER_THREAD = 4
SUMS_FLOATS = BLOCK_ROWS * MAX_JOB_TOKENS
BLOCK_FLOATS = BLOCK_ROWS * BLOCK_PITCH

LIST_STAGE, PACK_STAGE = range(2)

# These are the 64-bit fields of a job. The table ends with a job of no tokens.
MATRIX = 0
FIRST_TOKEN = 1  # This is its first row of the output.
TOKENS = 2
PACKED_TOKEN = 3  # The packed activations of the earlier jobs take as much space as this many tokens.
EARLIER_COST = 4  # This is the cost of one weight, summed over the earlier jobs.
JOB_BYTES = 8 * 5


def linear(x: Tensor, weight: Weight) -> Tensor:
    if suits_amx(x, weight):
        return torch.nn.functional.linear(x, weight)  # type: ignore[arg-type]
    weight = contiguous_weight(weight)
    return multiply(x, describe_weight(weight), x.shape[:-1], x.dtype)


def float_linear(x: Tensor, weight: Tensor) -> Tensor:
    weight = weight.contiguous()
    return multiply(x, describe_weight(weight), x.shape[:-1], torch.float32)


def grouped_linear(x: Tensor, bank: WeightBank, expert_ids: Tensor, token_ids: Tensor | None) -> Tensor:
    matrices = describe_bank(bank)
    expert_ids = checked_indices(expert_ids, len(bank))
    if token_ids is not None:
        token_ids = checked_indices(token_ids, len(x))
    expect_shape(x, len(x), matrices.columns)
    expect_shape(expert_ids, len(x if token_ids is None else token_ids))
    return multiply(x, matrices, expert_ids.shape, x.dtype, expert_ids, token_ids)


def multiply(
    x: Tensor,
    matrices: Matrices,
    leading_shape: Sequence[int],
    dtype: torch.dtype,
    expert_ids: Tensor | None = None,
    token_ids: Tensor | None = None,
) -> Tensor:
    """Return `[*leading_shape, rows]`, whose row `r` is the matrix `expert_ids[r]` times `x[token_ids[r]]`.

    Without `token_ids`, it is `x[r]`. Without `expert_ids`, the matrices take turns, as the heads of a token do.
    """
    format_id, rows, columns, addresses = matrices
    if x.shape[-1] != columns:
        raise ValueError(f"An input of the shape {list(x.shape)} does not fit a matrix of {columns} columns")
    x = x.contiguous()
    out = empty((*leading_shape, rows), dtype)
    if x.dtype is torch.bfloat16:
        format_id = BF16_FORMAT_IDS[format_id]
    tokens = out.numel() // rows
    num_matrices = len(addresses) // 2

    # Only the worker sees the ids, so these sizes are upper bounds. A job of many tokens fills up its last panel.
    max_jobs = tokens if expert_ids is not None else num_matrices + tokens // MAX_JOB_TOKENS
    table_floats = round_up(JOB_BYTES // 4 * (max_jobs + 1), 16)
    max_packed_tokens = tokens + min(max_jobs, tokens // (MAX_FEW_TOKENS + 1)) * PANEL_TOKENS
    token_words = round_up(columns, STEP) // STEP * FORMATS[format_id].step_words
    shared = shared_scratch(table_floats + max_packed_tokens * token_words)

    cost = rows * columns * (tokens + READ_COST * min(num_matrices, tokens))
    num_parts = parts_for(cost // 8, PARTS_PER_THREAD)
    tapers = num_parts > 2 * thread_count()
    if not tapers:  # Each thread then takes one equal part.
        num_parts = min(num_parts, thread_count())

    product_worker(
        (1, parts_for(tokens * columns), num_parts),
        SUMS_FLOATS + BLOCK_FLOATS + padding_floats(BLOCK_ROWS, columns),
        x,
        out,
        addresses,
        expert_ids,
        token_ids,
        shared,
        format_id,
        rows,
        columns,
        tokens,
        num_matrices,
        4 * table_floats,
        int(tapers),
    )
    return out


class Product(NamedTuple):
    """What the three stages know of one launch."""

    format_id: int
    rows: int
    columns: int
    jobs: int  # This is the address of the table.
    packed_x: int
    token_stride: int  # A job's tokens lie this many rows apart, in the input and the output.


@Worker
def product_worker(
    part: int,
    num_parts: int,
    scratch: int,
    x: int,
    out: int,
    addresses: int,
    expert_ids: int,
    token_ids: int,
    shared: int,
    format_id: int,
    rows: int,
    columns: int,
    tokens: int,
    num_matrices: int,
    table_bytes: int,
    tapers: int,
    stage: int,
) -> None:
    product = Product(format_id, rows, columns, shared, shared + table_bytes, 1 if expert_ids else num_matrices)
    if stage == LIST_STAGE:
        list_jobs(product, expert_ids, tokens)
    elif stage == PACK_STAGE:
        pack_activations(product, part, num_parts, scratch, x, token_ids)
    else:
        multiply_part(product, part, num_parts, tapers, scratch, addresses, out)


@helper
def list_jobs(product: Product, expert_ids: int, tokens: int) -> None:
    """Fill the table. A job takes a run of equal ids, or without ids some of the tokens whose turn one matrix has."""
    record = product.jobs
    listed = 0
    packed_token = 0
    cost = 0
    tokens_per_matrix = tokens // product.token_stride
    while True:
        job = as_i64(record)
        count = 0
        if listed < tokens and expert_ids:
            ids = as_i64(expert_ids)
            while count < min(MAX_JOB_TOKENS, tokens - listed) and ids[listed + count] == ids[listed]:
                count += 1
            job[MATRIX] = ids[listed]
            job[FIRST_TOKEN] = listed
        elif listed < tokens:
            turn = listed % tokens_per_matrix
            count = min(MAX_JOB_TOKENS, tokens_per_matrix - turn)
            matrix = listed // tokens_per_matrix
            job[MATRIX] = matrix
            job[FIRST_TOKEN] = matrix + turn * product.token_stride
        job[TOKENS] = count
        job[PACKED_TOKEN] = packed_token
        job[EARLIER_COST] = cost
        if count == 0:
            return
        packed_token += count if count <= MAX_FEW_TOKENS else round_up(count, PANEL_TOKENS)
        record += JOB_BYTES
        listed += count
        cost = cost + count + READ_COST


@helper
def pack_activations(product: Product, part: int, num_parts: int, scratch: int, x: int, token_ids: int) -> None:
    """Write each job's activations in the layout of its inner loop. The parts take turns, a panel's tokens each.

    BLOCK_DEPTH columns of those tokens pass through `scratch [PANEL_TOKENS, BLOCK_PITCH]` at a time.
    """
    record = product.jobs
    padded_columns = round_up(product.columns, STEP)
    turn = 0
    column_bytes = 4 * STEP_WORDS[product.format_id] // STEP
    while as_i64(record)[TOKENS]:
        job = as_i64(record)
        record += JOB_BYTES
        tokens = job[TOKENS]
        is_few = tokens <= MAX_FEW_TOKENS
        for start in range(0, tokens, PANEL_TOKENS):
            turn += 1
            if turn % num_parts != part:
                continue
            count = min(PANEL_TOKENS, tokens - start)
            packed = product.packed_x + column_bytes * (job[PACKED_TOKEN] + start) * padded_columns
            for left in range(0, padded_columns, BLOCK_DEPTH):
                padded_width = min(BLOCK_DEPTH, padded_columns - left)
                width = min(BLOCK_DEPTH, product.columns - left)
                for token in range(count):
                    out_row = job[FIRST_TOKEN] + (start + token) * product.token_stride
                    values = scratch + 4 * token * BLOCK_PITCH
                    x_row = as_i64(token_ids)[out_row] if token_ids else out_row
                    read_floats(x, x_row * product.columns + left, width, values)
                    clear_floats(values + 4 * width, padded_width - width)
                    # Few tokens go straight to their place. Many are arranged where they are, and transposed below.
                    target = packed + column_bytes * (left * tokens + token * STEP) if is_few else values
                    steps = padded_width // STEP
                    arrange_steps(product.format_id, is_few, values, steps, target, tokens if is_few else 1)
                if not is_few:
                    clear_floats(scratch + 4 * count * BLOCK_PITCH, -count % LANES * BLOCK_PITCH)
                    words = padded_width * column_bytes // 4
                    panel = packed + column_bytes * left * PANEL_TOKENS
                    transpose(scratch, BLOCK_PITCH, count, words, panel, PANEL_TOKENS)


@helper
def multiply_part(
    product: Product, part: int, num_parts: int, tapers: int, scratch: int, addresses: int, out: int
) -> None:
    """Multiply one part's rows. They are a single run through the jobs' matrices, so that its reads are long.

    The run is found by cost: the units of all the jobs are laid end to end, each as long as it costs.
    """
    record = product.jobs
    units_per_job = (product.rows + UNIT_ROWS - 1) // UNIT_ROWS
    while as_i64(record)[TOKENS]:
        record += JOB_BYTES
    total_cost = as_i64(record)[EARLIER_COST] * units_per_job
    begin = part_start(total_cost, part, num_parts, tapers)
    end = part_start(total_cost, part + 1, num_parts, tapers)

    record = product.jobs
    while as_i64(record)[EARLIER_COST] * units_per_job < end:
        job = as_i64(record)
        job_start = job[EARLIER_COST] * units_per_job
        unit_cost = job[TOKENS] + READ_COST
        matrix = as_i64(addresses + ENTRY_BYTES * job[MATRIX])
        end_row = min(product.rows, (end - job_start) // unit_cost * UNIT_ROWS)
        max_height = block_height(job[TOKENS], product.columns)
        first_row = max(0, begin - job_start) // unit_cost * UNIT_ROWS
        for top in range(first_row, end_row, max_height):
            height = min(max_height, end_row - top)
            rows = select_rows(product.format_id, matrix[CODES], matrix[SCALES], product.columns, top, height)
            steps = round_up(product.columns, STEP) // STEP
            x = product.packed_x + 4 * job[PACKED_TOKEN] * steps * STEP_WORDS[product.format_id]
            multiply_block(product, rows, x, job[TOKENS], scratch, out, job[FIRST_TOKEN] * product.rows + top)
        record += JOB_BYTES


@helper
def part_start(total_cost: int, part: int, num_parts: int, tapers: int) -> int:
    """Return the cost before a part. Parts that taper get ever smaller, so that the threads finish together."""
    if tapers:
        return total_cost - total_cost * (num_parts - part) ** 2 // num_parts**2
    return total_cost * part // num_parts


@helper
def multiply_block(product: Product, rows: Rows, x: int, tokens: int, scratch: int, out: int, out_start: int) -> None:
    """Multiply some rows by a job's tokens, and write the sums to `out`, from the index `out_start` on."""
    sums = scratch
    block = scratch + 4 * SUMS_FLOATS
    padding = scratch + 4 * (SUMS_FLOATS + BLOCK_FLOATS)
    is_few = tokens <= MAX_FEW_TOKENS
    out_stride = product.token_stride * product.rows
    if is_few:
        multiply_few_tokens(rows, product.columns, x, tokens, sums, block, padding)
    else:
        padded_rows = pad_rows(rows, product.columns, 0, padding) if product.columns % STEP else rows
        multiply_many_tokens(padded_rows, x, tokens, sums, block)

    for start in range(0, tokens, PANEL_TOKENS):
        count = min(PANEL_TOKENS, tokens - start)
        if not is_few:  # The block is free by now, and takes the panel's sums as `[tokens, BLOCK_ROWS]`.
            transpose(sums + 4 * start * BLOCK_ROWS, PANEL_TOKENS, rows.height, count, block, BLOCK_ROWS)
        for token in range(count):
            token_sums = sums + 4 * token * MAX_DOT_ROWS if is_few else block + 4 * token * BLOCK_ROWS
            write_floats(token_sums, rows.height, out, out_start + (start + token) * out_stride)
