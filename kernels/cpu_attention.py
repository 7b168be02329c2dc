"""Causal softmax attention that holds the scores of a few keys at a time, and needs no mask of queries by keys.

A row is one head of one query token, and a task is up to TASK_ROWS rows that share their keys. Those rows lie along the
lanes of panels, as tokens do in a product, so both `keys @ queries` and `valuesᵀ @ weights` are tile products. When
there are too few tasks for the threads, as in decoding, the keys are split among several, and a second stage merges the
splits.

Each thread's scratch memory holds, in this order:

    state     `[panels, state_height, PANEL_TOKENS]`, which `cpu_softmax` describes. That of a split is shared instead.
    bounds    `[panels, 2, PANEL_TOKENS]`, each row's first and last key as int32
    queries   `[panels, key_dim, PANEL_TOKENS]`, scaled, and with `key_dim` rounded up to UNROLL
    block     `[BLOCK_KEYS, BLOCK_PITCH]`, some channels of some keys or values
    scores    `[panels, BLOCK_KEYS, PANEL_TOKENS]`
"""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .cpu_launch import Extent, Worker, checked_indices, empty, expect_shape, shared_scratch, thread_count
from .cpu_math import ONE
from .cpu_runtime import (
    BF16_FLAG,
    as_f32,
    as_i32,
    as_i64,
    clear_floats,
    float_from_bits,
    helper,
    read_floats,
    round_up,
    write_floats,
)
from .cpu_softmax import WEIGHT_SUM_LINE, merge_states, reset_state, scores_to_weights, state_height
from .cpu_tiles import (
    BLOCK_PITCH,
    PANEL_TOKENS,
    PREFETCHES_PER_ROUND,
    TILE_ROWS,
    UNROLL,
    multiply_tile,
    multiply_transposed_tile,
)

TASK_ROWS = 96
BLOCK_KEYS = 48
BLOCK_CHANNELS = 240  # These are whole tiles, and fit within a block's pitch.
BLOCK_MULTIPLE = math.lcm(TILE_ROWS, UNROLL)  # A block is read by rows and by columns, so both are padded to this.
MIN_TASKS = 32  # With fewer, the keys are split.
MIN_SPLIT_KEYS = 4 * BLOCK_KEYS
PREFILL_PARTS_PER_THREAD = 8

SCAN_STAGE = 0


def attention(
    query: Tensor, key: Tensor, value: Tensor | int, key_mask: Tensor | None, first_keys: Tensor | None, scale: float
) -> Tensor:
    """Attend from `query [batch, tokens, heads, key_dim]` to keys and values `[batch, keys, kv_heads, ...]`."""
    if isinstance(value, int):
        value = key[..., :value]
    batch, tokens, heads, key_dim = query.shape
    _, num_keys, kv_heads, value_dim = value.shape
    expect_shape(key, batch, num_keys, kv_heads, key_dim)
    if len(value) != batch or heads % kv_heads or num_keys < tokens:
        raise ValueError(f"Queries of the shape {list(query.shape)} cannot attend to {list(value.shape)}")
    if key_mask is not None:
        key_mask = key_mask.bool().contiguous()
        expect_shape(key_mask, batch, num_keys)
    if first_keys is not None:
        first_keys = checked_indices(first_keys, num_keys)
        expect_shape(first_keys, batch, tokens)
    if key.stride(3) != 1:
        key = key.contiguous()
    if value.stride(3) != 1:
        value = value.contiguous()
    out = empty((batch, tokens, heads, value_dim), query.dtype)

    state_floats = TASK_ROWS * state_height(value_dim)
    num_tasks = batch * kv_heads * -(-tokens * heads // kv_heads // TASK_ROWS)
    num_splits = -(-MIN_TASKS // max(1, num_tasks))
    max_parts = thread_count() * (PREFILL_PARTS_PER_THREAD if tokens > 1 else 1)
    num_parts = min(num_tasks * num_splits, max_parts) or 1
    stage_parts: tuple[int, ...] = (num_parts,)
    split_states = None
    if num_splits > 1:
        stage_parts = (num_parts, min(num_parts, num_tasks) or 1)
        split_states = shared_scratch(num_tasks * num_splits * state_floats)

    scratch_floats = state_floats + TASK_ROWS * (2 + round_up(key_dim, UNROLL)) + BLOCK_KEYS * (BLOCK_PITCH + TASK_ROWS)
    attention_worker(
        stage_parts,
        scratch_floats + max(key_dim, value_dim),  # One whole query or output must fit where the block is.
        query.contiguous(),
        out,
        key_mask,
        first_keys,
        split_states,
        key,
        Extent(key, is_stride=True),
        key.stride(1),
        key.stride(2),
        value,
        Extent(value, is_stride=True),
        value.stride(1),
        value.stride(2),
        num_tasks,
        num_splits,
        tokens,
        Extent(key),
        heads,
        kv_heads,
        key_dim,
        value_dim,
        float(scale),
    )
    return out


class HeadView(NamedTuple):
    """One head's keys or values in one sequence of the batch. `start` and `token_stride` count elements."""

    tensor: int
    start: int
    token_stride: int
    dim: int


class Task(NamedTuple):
    """Some of the rows `[tokens, heads_per_kv_head]` that attend to one head of keys."""

    batch_index: int
    kv_head: int
    first_row: int
    rows: int
    tokens: int
    heads: int
    heads_per_kv_head: int


@Worker
def attention_worker(
    part: int,
    num_parts: int,
    scratch: int,
    query: int,
    out: int,
    key_mask: int,
    first_keys: int,
    split_states: int,
    key: int,
    key_batch_stride: int,
    key_token_stride: int,
    key_head_stride: int,
    value: int,
    value_batch_stride: int,
    value_token_stride: int,
    value_head_stride: int,
    num_tasks: int,
    num_splits: int,
    tokens: int,
    num_keys: int,
    heads: int,
    kv_heads: int,
    key_dim: int,
    value_dim: int,
    scale_bits: int,
    stage: int,
) -> None:
    """`split_states` is `[num_tasks, num_splits]` states, or 0 if the keys are not split. A short cache uses fewer."""
    rows = tokens * heads // kv_heads
    state_bytes = 4 * TASK_ROWS * state_height(value_dim)
    tasks_per_kv_head = (rows + TASK_ROWS - 1) // TASK_ROWS
    split_keys = round_up((num_keys + num_splits - 1) // num_splits, MIN_SPLIT_KEYS)
    items_per_task = 1 if stage != SCAN_STAGE else (num_keys + split_keys - 1) // split_keys

    for item in range(part, num_tasks * items_per_task, num_parts):
        task_index, split = divmod(item, items_per_task)
        batch_index, kv_head = divmod(task_index // tasks_per_kv_head, kv_heads)
        first_row = task_index % tasks_per_kv_head * TASK_ROWS
        task_rows = min(TASK_ROWS, rows - first_row)
        task = Task(batch_index, kv_head, first_row, task_rows, tokens, heads, heads // kv_heads)
        state = split_states + state_bytes * (task_index * num_splits + split) if split_states else scratch

        if stage == SCAN_STAGE:
            key_start = batch_index * key_batch_stride + kv_head * key_head_stride
            keys = HeadView(key, key_start, key_token_stride, key_dim)
            value_start = batch_index * value_batch_stride + kv_head * value_head_stride
            values = HeadView(value, value_start, value_token_stride, value_dim)
            bounds = scratch + state_bytes
            queries = bounds + 8 * TASK_ROWS
            block = queries + 4 * TASK_ROWS * round_up(key_dim, UNROLL)
            pack_queries(task, query, key_dim, float_from_bits(scale_bits), queries, block)
            begin, end = write_bounds(task, first_keys, num_keys, bounds)
            begin = max(begin, split * split_keys)
            end = min(end, (split + 1) * split_keys)
            sequence_mask = key_mask + batch_index * num_keys if key_mask else 0
            scan_keys(task.rows, queries, keys, values, begin, end, bounds, sequence_mask, state, block)
        else:
            for other_split in range(1, (num_keys + split_keys - 1) // split_keys):
                for row in range(0, task.rows, PANEL_TOKENS):
                    panel_state = state + 4 * row * state_height(value_dim)
                    merge_states(panel_state, panel_state + other_split * state_bytes, state_height(value_dim), scratch)

        if stage != SCAN_STAGE or not split_states:
            write_output(task, state, value_dim, out, scratch + state_bytes)


@helper
def flat_index(task: Task, row: int) -> int:
    """Return the index of a task's row in the flattened `[batch, tokens, heads]`."""
    token, head = divmod(task.first_row + row, task.heads_per_kv_head)
    return (task.batch_index * task.tokens + token) * task.heads + task.kv_head * task.heads_per_kv_head + head


@helper
def pack_queries(task: Task, query: int, key_dim: int, scale: np.float32, queries: int, scratch: int) -> None:
    """Scale the task's queries, and transpose them into the panels at `queries`."""
    padded_dim = round_up(key_dim, UNROLL)
    clear_floats(queries, round_up(task.rows, PANEL_TOKENS) * padded_dim)
    for row in range(task.rows):
        read_floats(query, flat_index(task, row) * key_dim, key_dim, scratch)
        lane = as_f32(queries + 4 * (row // PANEL_TOKENS * PANEL_TOKENS * padded_dim + row % PANEL_TOKENS))
        for i in range(key_dim):
            lane[i * PANEL_TOKENS] = scale * as_f32(scratch)[i]


@helper
def write_bounds(task: Task, first_keys: int, num_keys: int, bounds: int) -> tuple[int, int]:
    """Write each row's first and last key to `bounds`, and return the range of keys that covers them all."""
    begin = num_keys
    end = 0
    lines = as_i32(bounds)
    for row in range(round_up(task.rows, PANEL_TOKENS)):  # The lanes after the last row repeat it.
        token = (task.first_row + min(row, task.rows - 1)) // task.heads_per_kv_head
        first_key = as_i64(first_keys)[task.batch_index * task.tokens + token] if first_keys else 0
        last_key = num_keys - task.tokens + token
        panel = row // PANEL_TOKENS
        lines[row + panel * PANEL_TOKENS] = first_key
        lines[row + (panel + 1) * PANEL_TOKENS] = last_key
        begin = min(begin, first_key)
        end = max(end, last_key + 1)
    return begin, end


@helper
def load_block(view: HeadView, first_key: int, count: int, left: int, block: int) -> int:
    """Load the channels from `left` on of `count` keys or values, padded with zeros. Return the number of channels."""
    width = min(BLOCK_CHANNELS, view.dim - left)
    for key in range(round_up(count, BLOCK_MULTIPLE)):
        loaded = width if key < count else 0
        start = view.start + (first_key + key) * view.token_stride + left
        read_floats(view.tensor, start, loaded, block + 4 * key * BLOCK_PITCH)
        for i in range(loaded, round_up(width, BLOCK_MULTIPLE)):
            as_f32(block)[key * BLOCK_PITCH + i] = 0
    return width


@helper
def scan_keys(
    rows: int,
    queries: int,
    keys: HeadView,
    values: HeadView,
    begin: int,
    end: int,
    bounds: int,
    key_mask: int,
    state: int,
    block: int,
) -> None:
    """Compute the rows' softmax state over the keys from `begin` to `end`, BLOCK_KEYS at a time."""
    scores = block + 4 * BLOCK_KEYS * BLOCK_PITCH
    height = state_height(values.dim)
    padded_dim = round_up(keys.dim, UNROLL)
    element_bytes = 2 if keys.tensor & BF16_FLAG else 4
    for row in range(0, rows, PANEL_TOKENS):
        reset_state(state + 4 * row * height, height)

    for first_key in range(begin, end, BLOCK_KEYS):
        count = min(BLOCK_KEYS, end - first_key)
        # MLA's latents lie one after another, so the first panel's tiles can prefetch those that come next.
        ahead = keys.tensor % BF16_FLAG + element_bytes * (keys.start + (first_key + BLOCK_KEYS) * keys.token_stride)
        are_adjacent = keys.token_stride == keys.dim
        prefetch_stride = element_bytes * UNROLL * TILE_ROWS // PREFETCHES_PER_ROUND if are_adjacent else 0

        # The scores are `keys @ queries`.
        clear_floats(scores, round_up(rows, PANEL_TOKENS) * BLOCK_KEYS)
        for left in range(0, keys.dim, BLOCK_CHANNELS):
            depth = round_up(load_block(keys, first_key, count, left, block), UNROLL)
            for row in range(0, rows, PANEL_TOKENS):
                for key in range(0, count, TILE_ROWS):
                    panel = queries + 4 * (row * padded_dim + left * PANEL_TOKENS)
                    tile = scores + 4 * (row * BLOCK_KEYS + key * PANEL_TOKENS)
                    stride = prefetch_stride if row == 0 else 0
                    multiply_tile(rows - row, block + 4 * key * BLOCK_PITCH, panel, depth, tile, ahead, stride, 0)
                    ahead += stride * PREFETCHES_PER_ROUND * depth // UNROLL

        for row in range(0, rows, PANEL_TOKENS):
            panel = scores + 4 * row * BLOCK_KEYS
            panel_state = state + 4 * row * height
            scores_to_weights(panel, first_key, count, bounds + 8 * row, key_mask, panel_state, height, block)

        # The state gains `valuesᵀ @ weights`.
        for left in range(0, values.dim, BLOCK_CHANNELS):
            width = load_block(values, first_key, count, left, block)
            depth = round_up(count, UNROLL)
            for row in range(0, rows, PANEL_TOKENS):
                for channel in range(0, width, TILE_ROWS):
                    panel = scores + 4 * row * BLOCK_KEYS
                    tile = state + 4 * (row * height + (left + channel) * PANEL_TOKENS)
                    multiply_transposed_tile(rows - row, block + 4 * channel, panel, depth, tile, block, 0, 0)


@helper
def write_output(task: Task, state: int, value_dim: int, out: int, scratch: int) -> None:
    """Divide each row's weighted values by the sum of its weights."""
    height = state_height(value_dim)
    for row in range(task.rows):
        lane = as_f32(state + 4 * (row // PANEL_TOKENS * PANEL_TOKENS * height + row % PANEL_TOKENS))
        inverse_sum = ONE / lane[(height - WEIGHT_SUM_LINE) * PANEL_TOKENS]
        for i in range(value_dim):
            as_f32(scratch)[i] = inverse_sum * lane[i * PANEL_TOKENS]
        write_floats(scratch, value_dim, out, flat_index(task, row) * value_dim)
