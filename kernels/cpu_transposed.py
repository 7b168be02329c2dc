"""Products with a matrix's transpose, which carry gradients back through float or packed matrices where they lie.

A strip of the matrix's columns is decoded into the panels of a tile product, whose blocks are the gradients.
With bf16 pairs, a word holds two rows, and int8 and int4 weights are rounded to bf16 as the gradients are.
"""

from array import array
from typing import Any

import torch
from torch import Tensor

from . import cpu_blocks as blocks
from . import cpu_formats as formats
from . import cpu_launch as launch
from . import cpu_matmul as matmul
from . import cpu_runtime as runtime
from . import cpu_tiles as tiles
from . import cpu_vectors as vectors

STEP, PANEL, DEPTH, PITCH, TILE_ROWS, WIDTH = (
    tiles.STEP,
    tiles.PANEL,
    tiles.DEPTH,
    tiles.PITCH,
    tiles.TILE_ROWS,
    tiles.WIDTH,
)
floats, integers, helper = runtime.floats, runtime.integers, runtime.helper

STRIP, JOB_TOKENS, ROWS_AHEAD = 256, 516, 16
PANELS = STRIP // PANEL
# A thread's room: the sums `[PANELS, JOB_TOKENS, PANEL]`, the panels `[PANELS, DEPTH, PANEL]`, ones, and three lines.
DECODED, ONES = STRIP * JOB_TOKENS, STRIP * (JOB_TOKENS + DEPTH)
LINES = ONES + TILE_ROWS * PITCH
ROOM = LINES + 3 * STRIP


def transposed_linear(grad: Tensor, weight: Any) -> Tensor:
    if matmul.suits_amx(grad, weight):
        return grad @ weight
    weight, rows = matmul.dense(weight), grad.reshape(-1, grad.shape[-1])
    return multiply(rows, matmul.describe(weight), [0], [len(rows)]).view(*grad.shape[:-1], -1)


def transposed_grouped_linear(grad: Tensor, bank: Any, ids: Tensor) -> Tensor:
    launch.expect(ids, len(grad))
    distinct, counts = launch.indices(ids, len(bank)).unique_consecutive(return_counts=True)
    return multiply(grad, matmul.describe_bank(bank), distinct.tolist(), counts.tolist())


def multiply(grad: Tensor, matrices: matmul.Matrices, indices: list[int], counts: list[int]) -> Tensor:
    """Each of these matrices takes the next so many rows of `grad`."""
    (kind, rows, columns, addresses), tokens = matrices, len(grad)
    launch.expect(grad, tokens, rows)
    jobs, first = array("q"), 0
    for index, count in zip(indices, counts, strict=True):
        for start in range(0, count, JOB_TOKENS):
            jobs.extend((index, first + start, min(JOB_TOKENS, count - start)))
        first += count
    paired = vectors.HAS_PAIRS and grad.dtype is torch.bfloat16 and kind != formats.KINDS[torch.float32]
    out, chunks = launch.empty((tokens, columns), grad.dtype), -(-rows // (DEPTH << paired))
    laid = launch.common(chunks * (tokens + TILE_ROWS) * PITCH)
    stages = (launch.parts_for(grad.numel()), len(jobs) // 3 * -(-columns // STRIP))
    product(stages, ROOM, grad.contiguous(), laid, jobs, addresses, out, kind, rows, columns, tokens, int(paired))
    return out


@launch.Worker
def product(
    part: int, parts: int, room: int, grad: int, laid: int, jobs: int, addresses: int, out: int, kind: int, rows: int,
    columns: int, tokens: int, paired: int, stage: int,
) -> None:  # fmt: skip
    span, chunk_size = DEPTH << paired, 4 * (tokens + TILE_ROWS) * PITCH
    if stage == 0:  # `laid[chunk, token, PITCH]`, filled up with zeros
        for token in runtime.share(part, parts, tokens + TILE_ROWS):
            for top in range(0, rows, span):
                line, count = laid + top // span * chunk_size + 4 * token * PITCH, min(span, rows - top)
                if count < span or token >= tokens:
                    runtime.clear(line, DEPTH)
                if token < tokens and paired:
                    source, target = (
                        runtime.halves(grad - runtime.NARROW + 2 * (token * rows + top)),
                        runtime.halves(line),
                    )
                    for i in range(count):
                        target[i] = source[i]
                elif token < tokens:
                    runtime.read(grad, token * rows + top, count, line)
        return
    strips = (columns + STRIP - 1) // STRIP
    job, left = integers(jobs + 24 * (part // strips)), part % strips * STRIP
    matrix, width = integers(addresses + 16 * job[0]), min(STRIP, columns - left)
    panels = runtime.round_up(width, STEP) // PANEL
    for panel in range(panels):
        runtime.clear(room + 4 * panel * JOB_TOKENS * PANEL, runtime.round_up(job[2], TILE_ROWS) * PANEL)
    for row in range(TILE_ROWS):
        floats(room)[ONES + row * PITCH] = 1
    for top in range(0, rows, span):
        depth = runtime.round_up((min(span, rows - top) + paired) >> paired, tiles.UNROLL)
        decode_panels(kind, matrix[0], matrix[1], rows, columns, top, depth, left, paired, room)
        for panel in range(panels):
            weights = room + 4 * (DECODED + panel * DEPTH * PANEL)
            for token in range(0, job[2], TILE_ROWS):
                block = laid + top // span * chunk_size + 4 * (job[1] + token) * PITCH
                sums, ahead = room + 4 * (panel * JOB_TOKENS + token) * PANEL, block + 4 * TILE_ROWS * PITCH
                if paired:
                    tiles.multiply_paired_tile(PANEL, block, weights, depth, sums, ahead, 64, room + 4 * ONES)
                else:
                    tiles.multiply_tile(PANEL, block, weights, depth, sums, ahead, 64, 0)
    line = floats(room + 4 * LINES)
    for token in range(job[2]):
        for i in range(panels * PANEL):
            total = floats(room)[(i // PANEL * JOB_TOKENS + token) * PANEL + i % PANEL]
            line[i - i % STEP + formats.ORDERS[kind, i % STEP]] = total
        runtime.write(room + 4 * LINES, width, out, (job[1] + token) * columns + left)


@helper
def decode_panels(
    kind: int, codes: int, scales: int, rows: int, columns: int, top: int, depth: int, left: int, paired: int, room: int
) -> None:
    """The strip from column `left`, for `depth` words from row `top`, in the format's order of columns."""
    width, lines, spare = min(STRIP, columns - left), room + 4 * LINES, room + 4 * (LINES + 2 * STRIP)
    (code_pitch, scale_pitch), (code_length, scale_length) = blocks.pitches(kind, columns), blocks.pitches(kind, width)
    (code_start, scale_start), padded = blocks.pitches(kind, left), runtime.round_up(width, STEP)
    codes, scales = codes + code_start, scales + (scale_start if formats.GROUPS[kind] else 0)
    for word in range(depth):
        for half in range(1 + paired):
            row, line = top + (word << paired) + half, lines + 4 * half * STRIP
            row_codes, row_scales = codes + row * code_pitch, scales + row * scale_pitch
            for offset in range(0, code_length + 63, 64):
                runtime.prefetch(row_codes + ROWS_AHEAD * code_pitch + offset)
            if scale_pitch:
                runtime.prefetch(row_scales + ROWS_AHEAD * scale_pitch)
            if row >= rows:
                runtime.clear(line, padded)
            elif padded == width:
                tiles.decode_row(kind, row_codes, row_scales, 0, width // STEP, line)
            else:  # the decoders read whole steps. The scales of the padding lie in the unused part of the ones
                long_codes, long_scales = blocks.pitches(kind, padded)
                blocks.pad_row(row_codes, code_length, long_codes, spare)
                blocks.pad_row(row_scales, scale_length, long_scales, room + 4 * (ONES + 1))
                tiles.decode_row(kind, spare, room + 4 * (ONES + 1), 0, padded // STEP, line)
        for panel in range(padded // PANEL):
            store_word(lines + 4 * panel * PANEL, paired, room + 4 * (DECODED + (panel * DEPTH + word) * PANEL))


@runtime.primitive(runtime.VOID)
def store_word(code: vectors.Code, source: Any, paired: Any, target: Any) -> None:
    """A panel's width of one line, or of two lines as bf16 pairs."""
    builder = code.builder

    def rounded(offset: int) -> vectors.Value:
        bits = builder.add(code.load(vectors.WORDS, code.pointer(source), offset), vectors.every(vectors.WORDS, 0x8000))
        return builder.and_(bits, vectors.every(vectors.WORDS, -65536))

    def copy() -> None:
        for offset in 0, WIDTH:
            code.store(code.load(vectors.FLOATS, code.pointer(source), offset), code.pointer(target), offset)

    def pair() -> None:
        for offset in 0, WIDTH:
            code.store(code.narrow(rounded(offset), rounded(offset + 4 * STRIP)), code.pointer(target), offset)

    code.switch(paired, {0: copy, 1: pair})
