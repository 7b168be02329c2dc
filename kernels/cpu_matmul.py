"""Products of activations with float32, bf16 or MXFP4 matrices, read where they lie and summed in float32.

A job is one matrix and up to JOB_TOKENS rows of activations. Workers first lay out the activations for the inner
loops, and then take tasks: BLOCK_ROWS rows of one job's matrix.
"""

from array import array
from collections.abc import Iterable

from torch import Tensor

from . import cpu_formats as formats
from . import cpu_runtime as runtime
from . import cpu_tiles as tiles

LANES, STEP, PANEL, DEPTH, PITCH = tiles.LANES, tiles.STEP, tiles.PANEL, tiles.DEPTH, tiles.PITCH
TILE_ROWS, DOT_TOKENS = tiles.TILE_ROWS, tiles.DOT_TOKENS
floats, integers, octets, helper = runtime.floats, runtime.integers, runtime.octets, runtime.helper

BLOCK_ROWS = 96
JOB_TOKENS = 512
FEW_TOKENS = 8  # up to here, decoding the weights again costs less than tiles that are partly empty
# A job's record: its matrix, its first row in the input and the output, their number, and its first laid-out row.
CODES, SCALES, FIRST, TOKENS, SLOT, JOB_FIELDS = range(6)
SUMS_ROOM, BLOCK_ROOM = BLOCK_ROWS * JOB_TOKENS, BLOCK_ROWS * PITCH


def multiply(x: Tensor, kind: int, rows: int, groups: Iterable[tuple[int, int, int]]) -> Tensor:
    """Each group is the address of a dense matrix's codes, that of its scales, and how many rows of `x` it takes."""
    x, columns = x.contiguous(), x.shape[-1]
    out = x.new_empty((*x.shape[:-1], rows))
    jobs, first, slots = array("q", [0]), 0, 0  # the first word counts the tasks that are taken
    for codes, scales, count in groups:
        while count > 0:
            tokens = min(count, JOB_TOKENS)
            jobs.extend((codes, scales, first, tokens, slots))
            slots += tokens if tokens <= FEW_TOKENS else -(-tokens // PANEL) * PANEL
            first, count = first + tokens, count - tokens
    if first * columns != x.numel():
        raise ValueError(f"The groups take {first} rows of an input of the shape {list(x.shape)}")
    padded, count, size = -(-columns // STEP) * STEP, len(jobs) // JOB_FIELDS, x.element_size()
    workers = runtime.workers_for(first * rows * columns // 8)
    room = SUMS_ROOM + BLOCK_ROOM + padded * (1 if padded == columns else BLOCK_ROWS + 1)
    memory = runtime.scratch(slots * padded + workers * room)
    laid, table = memory.data_ptr(), jobs.buffer_info()[0]
    shared = (table, count, kind, columns, laid, laid + 4 * slots * padded, 4 * room, size)
    lay_out(min(workers, runtime.workers_for(first * columns)), *shared, x.data_ptr())
    run_tasks(workers, *shared, out.data_ptr(), rows)
    return out


@runtime.Worker
def lay_out(
    index: int, workers: int, table: int, count: int, kind: int, columns: int, laid: int, rooms: int, room: int,
    size: int, x: int,
) -> None:  # fmt: skip
    """As floats in the format's order: `[steps, tokens, STEP]` for few tokens, else panels `[columns, PANEL]`."""
    padded, line, turn = (columns + STEP - 1) // STEP * STEP, rooms + index * room, 0
    values, order = floats(line), formats.ORDERS[kind]
    for number in range(count):
        job = integers(table + 8 + 8 * JOB_FIELDS * number)
        few = job[TOKENS] <= FEW_TOKENS
        width = job[TOKENS] if few else PANEL
        for start in range(0, job[TOKENS], width):
            turn += 1
            if turn % workers != index:
                continue
            present = min(width, job[TOKENS] - start)
            for column in range(0, padded, STEP):
                taken = min(STEP, columns - column)
                if taken < STEP or present < width:
                    runtime.clear(line, width * STEP)
                for token in range(present):
                    runtime.read(
                        x, size, (job[FIRST] + start + token) * columns + column, taken, line + 4 * STEP * token
                    )
                target = floats(laid + 4 * ((job[SLOT] + start) * padded + column * width))
                if few:
                    for token in range(width):
                        for place in range(STEP):
                            target[token * STEP + place] = values[token * STEP + order[place]]
                else:
                    for place in range(STEP):
                        source = order[place]
                        for token in range(PANEL):
                            target[place * PANEL + token] = values[token * STEP + source]


@runtime.Worker
def run_tasks(
    index: int, workers: int, table: int, count: int, kind: int, columns: int, laid: int, rooms: int, room: int,
    size: int, out: int, rows: int,
) -> None:  # fmt: skip
    steps, blocks = (columns + STEP - 1) // STEP, (rows + BLOCK_ROWS - 1) // BLOCK_ROWS
    code_step, scale_step = formats.CODE_BYTES[kind], formats.SCALE_BYTES[kind]
    code_row, scale_row = columns * code_step // STEP, columns * scale_step // STEP
    sums = rooms + index * room
    block = sums + 4 * SUMS_ROOM
    while True:
        task = runtime.take_ticket(table)
        if task >= count * blocks:
            return
        job, top = integers(table + 8 + 8 * JOB_FIELDS * (task // blocks)), task % blocks * BLOCK_ROWS
        height, x = min(BLOCK_ROWS, rows - top), laid + 4 * job[SLOT] * steps * STEP
        codes, scales = job[CODES] + top * code_row, job[SCALES] + top * scale_row
        if columns % STEP:  # the inner loops read whole steps
            codes = pad_rows(codes, code_row, height, steps * code_step, block + 4 * BLOCK_ROOM)
            scales = pad_rows(scales, scale_row, height, steps * scale_step, codes + height * steps * code_step)
        target = out + size * (job[FIRST] * rows + top)
        if job[TOKENS] <= FEW_TOKENS:
            few_tokens(kind, codes, scales, height, steps, x, job[TOKENS], sums, block)
            for token in range(job[TOKENS]):
                runtime.write(sums + 4 * BLOCK_ROWS * token, height, target, size, token * rows)
        else:
            many_tokens(kind, codes, scales, height, steps, x, job[TOKENS], sums, block)
            for token in range(job[TOKENS]):
                column, line = floats(sums + 4 * (token // PANEL * PANEL * BLOCK_ROWS + token % PANEL)), floats(block)
                for row in range(height):
                    line[row] = column[row * PANEL]
                runtime.write(block, height, target, size, token * rows)


@helper
def pad_rows(source: int, length: int, rows: int, padded: int, target: int) -> int:
    for row in range(rows):
        old, new = octets(source + row * length), octets(target + row * padded)
        for i in range(length):
            new[i] = old[i]
        for i in range(length, padded):
            new[i] = 0
    return target


@helper
def few_tokens(
    kind: int, codes: int, scales: int, height: int, steps: int, x: int, tokens: int, sums: int, spare: int
) -> None:
    """`sums[token, BLOCK_ROWS]`. The rows read together lie far apart, so that each is one long stream."""
    code_row, scale_row = steps * formats.CODE_BYTES[kind], steps * formats.SCALE_BYTES[kind]
    passes = (tokens + DOT_TOKENS - 1) // DOT_TOKENS
    results, totals = floats(spare), floats(sums)
    for part in range(passes):
        first = tokens * part // passes
        count = tokens * (part + 1) // passes - first
        gap = (height + tiles.DOT_ROWS[count] - 1) // tiles.DOT_ROWS[count]
        for top in range(gap):
            inputs, last = x + 4 * first * STEP, height - 1 - top
            tiles.dot_rows(
                kind, count, codes + top * code_row, scales + top * scale_row, steps, gap, last, inputs, tokens, spare
            )
            for stream in range(last // gap + 1):
                for token in range(count):
                    totals[(first + token) * BLOCK_ROWS + top + stream * gap] = results[stream * count + token]


@helper
def many_tokens(
    kind: int, codes: int, scales: int, height: int, steps: int, x: int, tokens: int, sums: int, block: int
) -> None:
    """`sums[panel, BLOCK_ROWS, PANEL]`, a band of rows at a time.

    With few panels, reading the weights is the cost, and a narrow band reads them as a few long streams. With many,
    reading the panels is, and a wide band reads them less often.
    """
    panels = (tokens + PANEL - 1) // PANEL
    runtime.clear(sums, panels * BLOCK_ROWS * PANEL)
    for top in range(0, height, TILE_ROWS * panels):
        first_codes = codes + top * steps * formats.CODE_BYTES[kind]
        first_scales = scales + top * steps * formats.SCALE_BYTES[kind]
        band = min(TILE_ROWS * panels, height - top)
        multiply_band(kind, first_codes, first_scales, band, steps, x, tokens, sums + 4 * top * PANEL, block)


@helper
def multiply_band(
    kind: int, codes: int, scales: int, height: int, steps: int, x: int, tokens: int, sums: int, block: int
) -> None:
    """A panel stays in the first cache while the decoded block passes over it."""
    code_step, scale_step = formats.CODE_BYTES[kind], formats.SCALE_BYTES[kind]
    panels, panel_bytes = (tokens + PANEL - 1) // PANEL, 4 * steps * STEP * PANEL
    share = 4 * DEPTH * PANEL * TILE_ROWS // BLOCK_ROWS  # of the next panel, for each tile to fetch
    runtime.clear(block + 4 * height * PITCH, -height % TILE_ROWS * PITCH)
    for step in range(0, steps, DEPTH // STEP):
        taken = min(DEPTH // STEP, steps - step)
        for row in range(height):
            at = row * steps + step
            tiles.decode_row(kind, codes + at * code_step, scales + at * scale_step, taken, block + 4 * row * PITCH)
        start = x + 4 * step * STEP * PANEL
        for panel in range(panels):
            values, registers = start + panel * panel_bytes, 2 if tokens - panel * PANEL > LANES else 1
            ahead = values + panel_bytes if panel + 1 < panels else start + 4 * DEPTH * PANEL
            for top in range(0, height, TILE_ROWS):
                for offset in range(0, share, 64):
                    runtime.prefetch(ahead + top // TILE_ROWS * share + offset)
                for row in range(top + panel, top + TILE_ROWS, panels):  # the next block's weights
                    at = row * steps + step + taken
                    runtime.prefetch(scales + at * scale_step)
                    for offset in range(0, taken * code_step + 1, 64):
                        runtime.prefetch(codes + at * code_step + offset)
                tile = sums + 4 * (panel * BLOCK_ROWS + top) * PANEL
                tiles.multiply_tile(registers, block + 4 * top * PITCH, values, taken * STEP, tile)
