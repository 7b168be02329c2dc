"""Causal softmax attention that holds the scores of a few keys at a time, and needs no mask of queries by keys.

A row is one head of one query. The rows that share their keys lie along the lanes of panels, as tokens do in a
product. When there are too few such tasks for the threads, as in decoding, the keys are split among several.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from . import cpu_launch as launch
from . import cpu_math as math
from . import cpu_runtime as runtime
from . import cpu_softmax as softmax
from . import cpu_tiles as tiles

PANEL, PITCH, TILE_ROWS = tiles.PANEL, tiles.PITCH, tiles.TILE_ROWS
floats, integers, helper, round_up = runtime.floats, runtime.integers, runtime.helper, runtime.round_up
Extent, expect = launch.Extent, launch.expect

TASK_ROWS = 96
KEYS = 48  # at a time
CHANNELS = 240  # of them at a time: whole tiles, within a block's pitch
LEAST_TASKS, LEAST_SPLIT = 32, 4 * KEYS


def attention(
    query: Tensor, key: Tensor, value: Tensor | int, real: Tensor | None, first: Tensor | None, scale: float
) -> Tensor:
    value = key[..., :value] if isinstance(value, int) else value
    (batch, tokens, heads, key_dim), (_, keys, groups, value_dim) = query.shape, value.shape
    expect(key, batch, keys, groups, key_dim)
    if len(value) != batch or heads % groups or keys < tokens:
        raise ValueError(f"Queries of the shape {list(query.shape)} cannot attend to {list(value.shape)}")
    if real is not None:
        expect(real := real.bool().contiguous(), batch, keys)
    if first is not None:
        expect(first := launch.indices(first, keys), batch, tokens)
    key, value = (x if x.stride(3) == 1 else x.contiguous() for x in (key, value))
    out, sums = launch.empty((batch, tokens, heads, value_dim), query.dtype), TASK_ROWS * sums_height(value_dim)
    tasks = batch * groups * -(-tokens * heads // groups // TASK_ROWS)
    splits = -(-LEAST_TASKS // max(1, tasks))
    parts = min(tasks * splits, launch.thread_count() * (8 if tokens > 1 else 1)) or 1
    room = sums + TASK_ROWS * round_up(key_dim, tiles.UNROLL) + KEYS * (TASK_ROWS + PITCH) + 2 * TASK_ROWS
    attend(
        (parts, min(parts, tasks) or 1) if splits > 1 else parts,
        room + max(key_dim, value_dim),
        *(query.contiguous(), out, real, first, launch.common(tasks * splits * sums) if splits > 1 else None),
        *(part for x in (key, value) for part in (x, Extent(x, is_stride=True), x.stride(1), x.stride(2))),
        *(tasks, splits, tokens, Extent(key), heads, groups, key_dim, value_dim, float(scale)),
    )
    return out


@runtime.numba.extending.register_jitable
def sums_height(value_dim: int) -> int:
    return round_up(value_dim, TILE_ROWS) + 2


class Table(NamedTuple):
    """One head's keys or values in one row of the batch."""

    tensor: int
    start: int
    pitch: int
    dim: int


class Task(NamedTuple):
    batch_row: int
    group: int
    top: int  # its first row
    rows: int
    tokens: int
    heads: int
    sharing: int  # heads in a group


@launch.Worker
def attend(
    part: int, parts: int, room: int, query: int, out: int, real: int, first: int, partial: int, key: int,
    key_stride: int, key_pitch: int, key_gap: int, value: int, value_stride: int, value_pitch: int, value_gap: int,
    tasks: int, splits: int, tokens: int, length: int, heads: int, groups: int, key_dim: int, value_dim: int,
    scale: int, stage: int,
) -> None:  # fmt: skip
    rows, size = tokens * heads // groups, 4 * TASK_ROWS * sums_height(value_dim)
    each, span = (rows + TASK_ROWS - 1) // TASK_ROWS, round_up((length + splits - 1) // splits, LEAST_SPLIT)
    used = 1 if stage else (length + span - 1) // span
    for index in range(part, tasks * used, parts):
        number, split = divmod(index, used)
        (batch_row, group), top = divmod(number // each, groups), number % each * TASK_ROWS
        task = Task(batch_row, group, top, min(TASK_ROWS, rows - top), tokens, heads, heads // groups)
        sums = partial + size * (number * splits + split) if partial else room
        if stage == 0:
            keys = Table(key, batch_row * key_stride + group * key_gap, key_pitch, key_dim)
            values = Table(value, batch_row * value_stride + group * value_gap, value_pitch, value_dim)
            bounds, queries = room + size, room + size + 8 * TASK_ROWS
            spare = queries + 4 * TASK_ROWS * round_up(key_dim, tiles.UNROLL)
            lay_out_queries(task, query, key_dim, runtime.from_bits(scale), queries, spare)
            begin, end = bound_rows(task, first, length, bounds)
            begin, end = max(begin, split * span), min(end, (split + 1) * span)
            visible = real + batch_row * length if real else 0
            scan(task.rows, queries, keys, values, begin, end, bounds, visible, sums, spare)
        else:
            for other in range(1, (length + span - 1) // span):
                for row in range(0, task.rows, PANEL):
                    panel = sums + 4 * row * sums_height(value_dim)
                    softmax.merge(panel, panel + other * size, sums_height(value_dim), room)
        if stage or not partial:
            finish(task, sums, value_dim, out, room + size)


@helper
def head_of(task: Task, row: int) -> int:
    """Its place among all of `[batch, tokens, heads]`."""
    token, member = divmod(task.top + row, task.sharing)
    return (task.batch_row * task.tokens + token) * task.heads + task.group * task.sharing + member


@helper
def lay_out_queries(task: Task, query: int, dim: int, scale: np.float32, queries: int, line: int) -> None:
    padded = round_up(dim, tiles.UNROLL)
    runtime.clear(queries, round_up(task.rows, PANEL) * padded)
    for row in range(task.rows):
        runtime.read(query, head_of(task, row) * dim, dim, line)
        column = floats(queries + 4 * (row // PANEL * PANEL * padded + row % PANEL))
        for i in range(dim):
            column[i * PANEL] = scale * floats(line)[i]


@helper
def bound_rows(task: Task, first: int, length: int, bounds: int) -> tuple[int, int]:
    """Note `[panel, 2, PANEL]`, each row's first and last key, and return the range that covers them all."""
    begin, end, limits = length, 0, runtime.words(bounds)
    for row in range(round_up(task.rows, PANEL)):
        token = (task.top + min(row, task.rows - 1)) // task.sharing
        low, high = integers(first)[task.batch_row * task.tokens + token] if first else 0, length - task.tokens + token
        limits[row + row // PANEL * PANEL], limits[row + (row // PANEL + 1) * PANEL] = low, high
        begin, end = min(begin, low), max(end, high + 1)
    return begin, end


@helper
def load(table: Table, first: int, count: int, left: int, block: int) -> int:
    """Some keys' channels from `left` on, as floats filled up to whole tiles. Returns how many channels."""
    width = min(CHANNELS, table.dim - left)
    for key in range(round_up(count, 12)):
        taken, at = width if key < count else 0, table.start + (first + key) * table.pitch + left
        runtime.read(table.tensor, at, taken, block + 4 * key * PITCH)
        for i in range(taken, round_up(width, 12)):
            floats(block)[key * PITCH + i] = 0
    return width


@helper
def scan(
    rows: int, queries: int, keys: Table, values: Table, begin: int, end: int, bounds: int, real: int, sums: int,
    block: int,
) -> None:  # fmt: skip
    scores, height, padded = block + 4 * KEYS * PITCH, sums_height(values.dim), round_up(keys.dim, tiles.UNROLL)
    size = 2 if keys.tensor & runtime.NARROW else 4
    for row in range(0, rows, PANEL):
        softmax.start(sums + 4 * row * height, height)
    for first in range(begin, end, KEYS):
        count = min(KEYS, end - first)
        # Latents lie one after another, so the tiles can fetch those that come next.
        ahead = keys.tensor % runtime.NARROW + size * (keys.start + (first + KEYS) * keys.pitch)
        pace = size * tiles.UNROLL * TILE_ROWS // tiles.FETCHES if keys.pitch == keys.dim else 0
        runtime.clear(scores, round_up(rows, PANEL) * KEYS)
        for left in range(0, keys.dim, CHANNELS):
            depth = round_up(load(keys, first, count, left, block), tiles.UNROLL)
            for row in range(0, rows, PANEL):
                for key in range(0, count, TILE_ROWS):
                    panel, tile = queries + 4 * (row * padded + left * PANEL), scores + 4 * (row * KEYS + key * PANEL)
                    step = pace if row == 0 else 0
                    tiles.multiply_tile(rows - row, block + 4 * key * PITCH, panel, depth, tile, ahead, step, 0)
                    ahead += step * tiles.FETCHES * depth // tiles.UNROLL
        for row in range(0, rows, PANEL):
            panel, totals = scores + 4 * row * KEYS, sums + 4 * row * height
            softmax.weigh(panel, first, count, bounds + 8 * row, real, totals, height, block)
        for left in range(0, values.dim, CHANNELS):
            width, depth = load(values, first, count, left, block), round_up(count, tiles.UNROLL)
            for row in range(0, rows, PANEL):
                for channel in range(0, width, TILE_ROWS):
                    panel, tile = scores + 4 * row * KEYS, sums + 4 * (row * height + (left + channel) * PANEL)
                    tiles.multiply_transposed_tile(rows - row, block + 4 * channel, panel, depth, tile, block, 0, 0)


@helper
def finish(task: Task, sums: int, dim: int, out: int, line: int) -> None:
    height = sums_height(dim)
    for row in range(task.rows):
        column = floats(sums + 4 * (row // PANEL * PANEL * height + row % PANEL))
        factor = math.ONE / column[(height - softmax.MASS) * PANEL]
        for i in range(dim):
            floats(line)[i] = factor * column[i * PANEL]
        runtime.write(line, dim, out, head_of(task, row) * dim)
