"""Products of activations with float or packed matrices, which are read where they lie and summed in float32.

A job is one matrix and up to JOB_TOKENS rows of activations. The worker has three stages: it lists the jobs, lays out
their activations for the inner loops, and multiplies.
"""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import cpu_blocks as blocks
from . import cpu_formats as formats
from . import cpu_launch as launch
from . import cpu_runtime as runtime
from . import cpu_tiles as tiles

LANES, STEP, PANEL, BLOCK_ROWS, FEW_TOKENS = tiles.LANES, tiles.STEP, tiles.PANEL, tiles.BLOCK_ROWS, blocks.FEW_TOKENS
integers, helper, round_up = runtime.integers, runtime.helper, runtime.round_up

JOB_TOKENS = 256
UNIT_ROWS = 12  # threads share a matrix in multiples of this
READ_COST = 3  # of a weight, in multiplications
PARTS_PER_THREAD = 4
# A job: its matrix, its first row of the output, their number, its first laid-out row, and the cost of those before.
MATRIX, FIRST, TOKENS, SLOT, COST, JOB_FIELDS = range(6)
SUMS_ROOM, BLOCK_ROOM = BLOCK_ROWS * JOB_TOKENS, BLOCK_ROWS * tiles.PITCH
# torch's own bf16 product of many rows uses the matrix unit, which vector code cannot match.
HAS_AMX, AMX_ROWS = "amx-bf16" in runtime.vectors.FEATURES, 32


class Matrices(NamedTuple):
    """Matrices of one format and shape. `addresses` has that of the codes and that of the scales for each."""

    kind: int
    rows: int
    columns: int
    addresses: array


def describe(weight: Any) -> Matrices:
    """A contiguous float tensor, or a `PackedMatrix`."""
    rows, columns = weight.shape
    if isinstance(weight, Tensor):
        return Matrices(formats.KINDS[weight.dtype], rows, columns, array("q", (weight.data_ptr(), 0)))
    return Matrices(formats.KINDS[weight.format.name], rows, columns, array("q", weight.addresses()))


def dense(weight: Any) -> Any:
    return weight.contiguous() if isinstance(weight, Tensor) else weight


def describe_bank(bank: Any) -> Matrices:
    return Matrices(formats.KINDS[bank.form], bank.shape[0], bank.shape[1], bank.addresses())


def suits_amx(x: Tensor, weight: Any) -> bool:
    many = HAS_AMX and x.numel() >= AMX_ROWS * x.shape[-1]
    return many and isinstance(weight, Tensor) and x.dtype == weight.dtype == torch.bfloat16


def linear(x: Tensor, weight: Any) -> Tensor:
    if suits_amx(x, weight):
        return torch.nn.functional.linear(x, weight)
    weight = dense(weight)
    return multiply(x, describe(weight), x.shape[:-1], x.dtype)


def float_linear(x: Tensor, weight: Tensor) -> Tensor:
    weight = weight.contiguous()
    return multiply(x, describe(weight), x.shape[:-1], torch.float32)


def grouped_linear(x: Tensor, bank: Any, ids: Tensor, sources: Tensor | None) -> Tensor:
    matrices = describe_bank(bank)
    ids, sources = launch.indices(ids, len(bank)), None if sources is None else launch.indices(sources, len(x))
    launch.expect(x, len(x), matrices.columns)
    launch.expect(ids, len(x if sources is None else sources))
    return multiply(x, matrices, ids.shape, x.dtype, ids, sources)


def multiply(
    x: Tensor,
    matrices: Matrices,
    shape: Sequence[int],
    dtype: torch.dtype,
    ids: Tensor | None = None,
    sources: Tensor | None = None,
) -> Tensor:
    """Output row `r` is `x[sources[r]]` times the matrix `ids[r]`. Without ids, the matrices take turns."""
    kind, rows, columns, addresses = matrices
    if x.shape[-1] != columns:
        raise ValueError(f"An input of the shape {list(x.shape)} does not fit a matrix of {columns} columns")
    x, out = x.contiguous(), launch.empty((*shape, rows), dtype)
    kind = formats.PAIRED_KINDS[kind] if x.dtype is torch.bfloat16 else kind
    tokens, count, padded = out.numel() // rows, len(addresses) // 2, round_up(columns, STEP)
    jobs = tokens if ids is not None else count + tokens // JOB_TOKENS
    table = round_up(2 * JOB_FIELDS * (jobs + 1), 16)
    common = launch.common(
        table + padded // STEP * formats.FORMATS[kind].words * (tokens + min(jobs, tokens // (FEW_TOKENS + 1)) * PANEL)
    )
    parts = launch.parts_for(rows * columns * (tokens + READ_COST * min(count, tokens)) // 8, PARTS_PER_THREAD)
    tapers = parts > 2 * launch.thread_count()  # else each thread takes one equal part
    stages = (1, launch.parts_for(tokens * columns), parts if tapers else min(parts, launch.thread_count()))
    room = SUMS_ROOM + BLOCK_ROOM + blocks.padding_room(BLOCK_ROWS, columns)
    sizes = (kind, rows, columns, tokens, count, 4 * table, int(tapers))
    product(stages, room, x, out, addresses, ids, sources, common, *sizes)
    return out


class Product(NamedTuple):
    kind: int
    rows: int
    columns: int
    jobs: int  # they end with one of no tokens
    laid: int
    spacing: int  # between a job's rows of the input and the output


@launch.Worker
def product(
    part: int, parts: int, room: int, x: int, out: int, addresses: int, ids: int, sources: int, common: int, kind: int,
    rows: int, columns: int, tokens: int, count: int, table_size: int, tapers: int, stage: int,
) -> None:  # fmt: skip
    work = Product(kind, rows, columns, common, common + table_size, 1 if ids else count)
    if stage == 0:
        list_jobs(work, ids, tokens)
    elif stage == 1:
        lay_out(work, part, parts, room, x, sources)
    else:
        multiply_share(work, part, parts, tapers, room, addresses, out)


@helper
def list_jobs(work: Product, ids: int, tokens: int) -> None:
    record, first, slot, cost, each = work.jobs, 0, 0, 0, tokens // work.spacing
    while True:
        job, count = integers(record), 0
        if first < tokens and ids:
            while count < min(JOB_TOKENS, tokens - first) and integers(ids)[first + count] == integers(ids)[first]:
                count += 1
            job[MATRIX], job[FIRST] = integers(ids)[first], first
        elif first < tokens:
            count = min(JOB_TOKENS, each - first % each)
            job[MATRIX], job[FIRST] = first // each, first // each + first % each * work.spacing
        job[TOKENS], job[SLOT], job[COST] = count, slot, cost
        if count == 0:
            return
        slot += count if count <= FEW_TOKENS else round_up(count, PANEL)
        record, first, cost = record + 8 * JOB_FIELDS, first + count, cost + count + READ_COST


@helper
def lay_out(work: Product, part: int, parts: int, line: int, x: int, sources: int) -> None:
    """As the format's loops read them: `[steps, tokens, words]` for few tokens, else panels `[words, PANEL]`."""
    record, padded, turn = work.jobs, round_up(work.columns, STEP), 0
    size = 4 * formats.STEP_WORDS[work.kind] // STEP  # bytes of a column
    while integers(record)[TOKENS]:
        job = integers(record)
        record, tokens, few = record + 8 * JOB_FIELDS, job[TOKENS], job[TOKENS] <= FEW_TOKENS
        for start in range(0, tokens, PANEL):
            turn += 1
            if turn % parts != part:
                continue
            present, target = min(PANEL, tokens - start), work.laid + size * (job[SLOT] + start) * padded
            for column in range(0, padded, tiles.DEPTH):
                width, taken = min(tiles.DEPTH, padded - column), min(tiles.DEPTH, work.columns - column)
                for token in range(present):
                    row, values = job[FIRST] + (start + token) * work.spacing, line + 4 * token * tiles.PITCH
                    runtime.read(x, (integers(sources)[row] if sources else row) * work.columns + column, taken, values)
                    runtime.clear(values + 4 * taken, width - taken)
                    place = target + size * (column * tokens + token * STEP) if few else values
                    tiles.arrange(work.kind, few, values, width // STEP, place, tokens if few else 1)
                if not few:
                    runtime.clear(line + 4 * present * tiles.PITCH, -present % LANES * tiles.PITCH)
                    transpose(line, tiles.PITCH, present, width * size // 4, target + size * column * PANEL, PANEL)


@helper
def transpose(source: int, source_pitch: int, height: int, width: int, target: int, target_pitch: int) -> None:
    """In whole squares."""
    for top in range(0, height, LANES):
        for left in range(0, width, LANES):
            square, place = source + 4 * (top * source_pitch + left), target + 4 * (left * target_pitch + top)
            tiles.transpose(square, source_pitch, place, target_pitch)


@helper
def multiply_share(work: Product, part: int, parts: int, tapers: int, room: int, addresses: int, out: int) -> None:
    """A part is one run of rows, so that its reads are long. If parts taper, the threads still finish together."""
    record, units = work.jobs, (work.rows + UNIT_ROWS - 1) // UNIT_ROWS
    while integers(record)[TOKENS]:
        record += 8 * JOB_FIELDS
    whole, record = integers(record)[COST] * units, work.jobs
    begin, end = boundary(whole, part, parts, tapers), boundary(whole, part + 1, parts, tapers)
    while integers(record)[COST] * units < end:
        job = integers(record)
        before, cost = job[COST] * units, job[TOKENS] + READ_COST
        matrix, bottom = integers(addresses + 16 * job[MATRIX]), min(work.rows, (end - before) // cost * UNIT_ROWS)
        tallest = blocks.block_height(job[TOKENS], work.columns)
        for top in range(max(0, begin - before) // cost * UNIT_ROWS, bottom, tallest):
            rows = blocks.rows_of(work.kind, matrix[0], matrix[1], work.columns, top, min(tallest, bottom - top))
            x = work.laid + 4 * job[SLOT] * (round_up(work.columns, STEP) // STEP) * formats.STEP_WORDS[work.kind]
            multiply_block(work, rows, x, job[TOKENS], room, out, job[FIRST] * work.rows + top)
        record += 8 * JOB_FIELDS


@helper
def boundary(whole: int, part: int, parts: int, tapers: int) -> int:
    return whole - whole * (parts - part) ** 2 // parts**2 if tapers else whole * part // parts


@helper
def multiply_block(work: Product, rows: blocks.Rows, x: int, tokens: int, sums: int, out: int, first: int) -> None:
    block, spare = sums + 4 * SUMS_ROOM, sums + 4 * (SUMS_ROOM + BLOCK_ROOM)
    few, pitch = tokens <= FEW_TOKENS, work.spacing * work.rows
    if few:
        blocks.few_tokens_of_any_width(rows, work.columns, x, tokens, sums, block, spare)
    else:
        whole = blocks.filled_up(rows, work.columns, 0, spare) if work.columns % STEP else rows
        blocks.many_tokens(whole, x, tokens, sums, block)
    for start in range(0, tokens, PANEL):
        present = min(PANEL, tokens - start)
        if not few:
            transpose(sums + 4 * start * BLOCK_ROWS, PANEL, rows.height, present, block, BLOCK_ROWS)
        for token in range(present):
            line = sums + 4 * token * tiles.FEW_ROWS if few else block + 4 * token * BLOCK_ROWS
            runtime.write(line, rows.height, out, first + (start + token) * pitch)
