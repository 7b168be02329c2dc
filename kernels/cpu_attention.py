"""Softmax attention that holds the scores of a few keys at a time, and needs no mask of queries by keys.

A row is one head of one query token, and a task is some rows that share their keys, which `cpu_key_scan` takes them
through. When there are too few tasks for the threads, as in decoding, the keys are split among several, and a second
stage merges the splits.

Each thread's scratch memory holds a line of scales, a `Workspace`, and then the state `[panels, state_height,
PANEL_TOKENS]` that `cpu_softmax` describes. The state of a split is shared instead.
"""

from array import array
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .cpu_key_scan import BLOCK_KEYS, Keys, Workspace, lay_out, position_of, scan_keys
from .cpu_launch import Extent, Worker, empty, expect_shape, shared_scratch, thread_count
from .cpu_layout import transpose
from .cpu_math import ONE, exp_neg_abs
from .cpu_operands import (
    Vectors,
    buffer_pitch,
    checked_masks,
    clear_between,
    count_words,
    fill_panel,
    pair_shift_for,
    read_words,
    with_adjacent_channels,
)
from .cpu_runtime import as_f32, as_i32, as_i64, float_from_bits, helper, round_up, write_floats
from .cpu_softmax import LINE_BYTES, MAX_SCORE_LINE, WEIGHT_SUM_LINE, merge_states, reset_state, state_height
from .cpu_tiles import PANEL_TOKENS
from .cpu_vectors import LANES

MIN_TASK_ROWS = 96
MAX_TASK_WORDS = 120_000  # A task's queries and state fit half of a large L2 cache.
MIN_TASKS = 32  # With fewer, the keys are split.
MIN_SPLIT_KEYS = 4 * BLOCK_KEYS
PREFILL_PARTS_PER_THREAD = 16

SCAN_STAGE = 0


def attention(
    query: Tensor, key: Tensor, value: Tensor | int, key_mask: Tensor | None, first_keys: Tensor | None, scale: float
) -> Tensor:
    """Attend from `query [batch, tokens, heads, key_dim]` to keys and values `[batch, keys, kv_heads, ...]`."""
    if isinstance(value, int):
        value = key[..., :value]
    if key.shape[1] < query.shape[1]:
        raise ValueError(f"Queries of the shape {list(query.shape)} cannot attend to {list(key.shape)}")
    out = empty((*query.shape[:3], value.shape[-1]), query.dtype)
    launch(query, key, value, scale, out, key_mask=key_mask, first_keys=first_keys)
    return out


def attend_to_block(
    query: Tensor,
    own_key: Tensor,
    shared_key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sums: Tensor,
    key_mask: Tensor | None,
    first_keys: Tensor | None,
    first_query: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    expect_shape(output, *query.shape[:3], value.shape[-1])
    expect_shape(log_sums, *query.shape[:3])
    if not all(x.dtype is torch.float32 and x.is_contiguous() for x in (output, log_sums)):
        raise ValueError("The running output and its sums must be contiguous and float32")
    launch(
        query,
        own_key,
        value,
        scale,
        output,
        key_mask=key_mask,
        first_keys=first_keys,
        shared_key=shared_key,
        log_sums=log_sums,
        num_later_keys=first_query + query.shape[1] - value.shape[1],
        rounds_weights=True,
    )
    return output, log_sums


def attend_to_picks(query: Tensor, latents: Tensor, picks: Tensor, rank: int, scale: float) -> Tensor:
    expect_shape(picks, *query.shape[:2], picks.shape[-1])
    key = latents.unsqueeze(2)
    value = key[..., :rank]
    out = empty((*query.shape[:3], value.shape[-1]), query.dtype)
    launch(query, key, value, scale, out, picks=picks.long().contiguous(), rounds_weights=True)
    return out


class Sizes(NamedTuple):
    """The numbers that stay the same when a launch is replayed. Strides count elements."""

    num_tasks: int
    num_splits: int
    task_rows: int
    tokens: int
    group_tokens: int  # So many consecutive tokens have the same keys: all of them, or with picks just one.
    heads: int
    kv_heads: int
    own_dim: int
    shared_dim: int
    value_dim: int
    num_picks: int
    num_later_keys: int  # The last query lies so many positions after the last key.
    key_shift: int
    value_shift: int


def launch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    out: Tensor,
    key_mask: Tensor | None = None,
    first_keys: Tensor | None = None,
    shared_key: Tensor | None = None,
    picks: Tensor | None = None,
    log_sums: Tensor | None = None,
    num_later_keys: int = 0,
    rounds_weights: bool = False,
) -> None:
    """Run any of the three ops. With `log_sums`, the result is merged into what `out` holds."""
    batch, tokens, heads, key_dim = query.shape
    _, num_keys, kv_heads, value_dim = value.shape
    shared_dim = 0 if shared_key is None else shared_key.shape[-1]
    expect_shape(key, batch, num_keys, kv_heads, key_dim - shared_dim)
    if len(value) != batch or heads % kv_heads:
        raise ValueError(f"Queries of the shape {list(query.shape)} cannot attend to {list(value.shape)}")
    key_mask, first_keys = checked_masks(key_mask, first_keys, batch, tokens, num_keys)
    key = with_adjacent_channels(key)
    value = with_adjacent_channels(value)
    shared_key = key[:, :, 0, :0] if shared_key is None else with_adjacent_channels(shared_key)
    expect_shape(shared_key, batch, num_keys, shared_dim)

    key_shift = pair_shift_for(query, key, shared_key)
    key_words = count_words(key_dim, key_shift)
    group_tokens = tokens if picks is None else 1
    num_groups = batch * tokens // group_tokens * kv_heads
    group_rows = group_tokens * heads // kv_heads
    task_rows = choose_task_rows(num_groups, group_rows, key_words + state_height(value_dim))
    num_tasks = num_groups * -(-group_rows // task_rows)
    num_splits = -(-MIN_TASKS // num_tasks)
    sizes = Sizes(
        num_tasks,
        num_splits,
        task_rows,
        tokens,
        group_tokens,
        heads,
        kv_heads,
        key_dim - shared_dim,
        shared_dim,
        value_dim,
        num_picks=0 if picks is None else picks.shape[-1],
        num_later_keys=num_later_keys,
        key_shift=key_shift,
        value_shift=pair_shift_for(value) if rounds_weights else 0,
    )

    state_floats = task_rows * state_height(value_dim)
    spare_floats = LANES * PANEL_TOKENS  # Transposing the last state reads whole squares.
    max_parts = thread_count() * (PREFILL_PARTS_PER_THREAD if tokens > 1 else 1)
    num_parts = min(num_tasks * num_splits, max_parts)
    stage_parts: tuple[int, ...] = (num_parts,)
    split_states = None
    if num_splits > 1:
        stage_parts = (num_parts, min(num_parts, num_tasks))
        split_states = shared_scratch(num_tasks * num_splits * state_floats + spare_floats)

    attention_worker(
        stage_parts,
        lay_out(LINE_BYTES, task_rows, key_words, value_dim).end // 4 + state_floats + spare_floats,
        array("q", sizes),
        query.contiguous(),
        out,
        log_sums,
        key_mask,
        first_keys,
        picks,
        split_states,
        key,
        Extent(key, is_stride=True),
        key.stride(1),
        key.stride(2),
        shared_key if shared_dim else None,
        shared_key.stride(0),
        shared_key.stride(1),
        value,
        Extent(value, is_stride=True),
        value.stride(1),
        value.stride(2),
        Extent(key),
        float(scale),
    )


def choose_task_rows(num_groups: int, group_rows: int, words_per_row: int) -> int:
    """Cut each group of rows evenly. A longer task packs its keys less often, but there must be enough tasks."""
    max_rows = max(MIN_TASK_ROWS, min(MAX_TASK_WORDS // words_per_row, num_groups * group_rows // MIN_TASKS))
    tasks_per_group = -(-group_rows // max_rows)
    return round_up(-(-group_rows // tasks_per_group), PANEL_TOKENS)


class Task(NamedTuple):
    """Some of the rows `[group_tokens, heads / kv_heads]` that attend to the same keys."""

    first_token: int  # The group starts at this index of the flattened `[batch, tokens]`.
    kv_head: int
    first_row: int
    rows: int


@Worker
def attention_worker(
    part: int,
    num_parts: int,
    scratch: int,
    sizes_address: int,
    query: int,
    out: int,
    log_sums: int,
    key_mask: int,
    first_keys: int,
    picks: int,
    split_states: int,
    key: int,
    key_batch_stride: int,
    key_token_stride: int,
    key_head_stride: int,
    shared_key: int,
    shared_batch_stride: int,
    shared_token_stride: int,
    value: int,
    value_batch_stride: int,
    value_token_stride: int,
    value_head_stride: int,
    num_keys: int,
    scale_bits: int,
    stage: int,
) -> None:
    """`split_states` is `[num_tasks, num_splits]` states, or 0 if the keys are not split. A short cache uses fewer."""
    sizes = read_sizes(sizes_address)
    key_words = count_words(sizes.own_dim + sizes.shared_dim, sizes.key_shift)
    space = lay_out(scratch + LINE_BYTES, sizes.task_rows, key_words, sizes.value_dim)
    for lane in range(PANEL_TOKENS):
        as_f32(scratch)[lane] = float_from_bits(scale_bits)
    height = state_height(sizes.value_dim)
    state_bytes = 4 * sizes.task_rows * height
    num_indices = sizes.num_picks if picks else num_keys
    split_keys = round_up((num_indices + sizes.num_splits - 1) // sizes.num_splits, MIN_SPLIT_KEYS)
    num_used_splits = (num_indices + split_keys - 1) // split_keys
    items_per_task = num_used_splits if stage == SCAN_STAGE else 1

    for item in range(part, sizes.num_tasks * items_per_task, num_parts):
        task_index, split = divmod(item, items_per_task)
        task = find_task(sizes, task_index)
        state = split_states + state_bytes * (task_index * sizes.num_splits + split) if split_states else space.end

        if stage == SCAN_STAGE:
            sequence = task.first_token // sizes.tokens
            key_start = sequence * key_batch_stride + task.kv_head * key_head_stride
            value_start = sequence * value_batch_stride + task.kv_head * value_head_stride
            keys = Keys(
                Vectors(key, key_start, key_token_stride, sizes.own_dim),
                Vectors(shared_key, sequence * shared_batch_stride, shared_token_stride, sizes.shared_dim),
                Vectors(value, value_start, value_token_stride, sizes.value_dim),
                num_keys,
                key_mask + sequence * num_keys if key_mask else 0,
                picks + 8 * task.first_token * sizes.num_picks if picks else 0,
                sizes.key_shift,
                sizes.value_shift,
            )
            begin, end = write_bounds(sizes, task, first_keys, num_keys, space.bounds)
            begin = max(begin, split * split_keys)
            end = min(end, (split + 1) * split_keys, num_indices)
            while end > begin and position_of(keys, end - 1) < 0:  # A short context leaves the last picks empty.
                end -= 1
            for row in range(0, task.rows, PANEL_TOKENS):
                reset_state(state + 4 * row * height, height)
            if end > begin:
                pack_queries(sizes, task, query, space)
                scan_keys(keys, begin, end, task.rows, scratch, state, space)
        else:
            for other_split in range(1, num_used_splits):
                for row in range(0, task.rows, PANEL_TOKENS):
                    panel_state = state + 4 * row * height
                    merge_states(panel_state, panel_state + other_split * state_bytes, height, space.factors)

        if stage != SCAN_STAGE or not split_states:
            write_output(sizes, task, state, out, log_sums, space.buffer)


@helper
def read_sizes(address: int) -> Sizes:
    x = as_i64(address)
    return Sizes(x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7], x[8], x[9], x[10], x[11], x[12], x[13])


@helper
def find_task(sizes: Sizes, index: int) -> Task:
    group_rows = sizes.group_tokens * sizes.heads // sizes.kv_heads
    group, place = divmod(index, (group_rows + sizes.task_rows - 1) // sizes.task_rows)
    first_row = place * sizes.task_rows
    first_token = group // sizes.kv_heads * sizes.group_tokens
    return Task(first_token, group % sizes.kv_heads, first_row, min(sizes.task_rows, group_rows - first_row))


@helper
def flat_index(sizes: Sizes, task: Task, row: int) -> int:
    """Return the index of a task's row in the flattened `[batch, tokens, heads]`."""
    heads_per_kv_head = sizes.heads // sizes.kv_heads
    token, head = divmod(task.first_row + row, heads_per_kv_head)
    return (task.first_token + token) * sizes.heads + task.kv_head * heads_per_kv_head + head


@helper
def pack_queries(sizes: Sizes, task: Task, query: int, space: Workspace) -> None:
    key_dim = sizes.own_dim + sizes.shared_dim
    queries = Vectors(query, 0, key_dim, key_dim)
    words = count_words(key_dim, sizes.key_shift)
    pitch = buffer_pitch(words)
    for first_row in range(0, task.rows, PANEL_TOKENS):
        count = min(PANEL_TOKENS, task.rows - first_row)
        for lane in range(count):
            start = space.buffer + 4 * lane * pitch
            end = read_words(queries, flat_index(sizes, task, first_row + lane), sizes.key_shift, start)
            clear_between(end, start + 4 * words)
        fill_panel(space.buffer, count, words, space.queries + 4 * first_row * pitch)


@helper
def write_bounds(sizes: Sizes, task: Task, first_keys: int, num_keys: int, bounds: int) -> tuple[int, int]:
    """Write each row's first and last key to `bounds`, and return the range of keys that covers them all."""
    begin = num_keys
    last_key = 0
    lines = as_i32(bounds)
    for row in range(round_up(task.rows, PANEL_TOKENS)):  # The lanes after the last row repeat it.
        token = flat_index(sizes, task, min(row, task.rows - 1)) // sizes.heads
        first_key = as_i64(first_keys)[token] if first_keys else 0
        last_key = num_keys + sizes.num_later_keys - sizes.tokens + token % sizes.tokens
        if sizes.num_picks:  # A row sees all its picks, and none of their indices stands for its own position.
            last_key = sizes.num_picks
        panel = row // PANEL_TOKENS
        lines[row + panel * PANEL_TOKENS] = first_key
        lines[row + (panel + 1) * PANEL_TOKENS] = last_key
        begin = min(begin, first_key)
    return begin, last_key + 1


@helper
def write_output(sizes: Sizes, task: Task, state: int, out: int, log_sums: int, buffer: int) -> None:
    """Divide each row's weighted values by the sum of its weights, or with `log_sums` merge them into `out`."""
    value_dim = sizes.value_dim
    height = state_height(value_dim)
    pitch = buffer_pitch(value_dim)
    for first_row in range(0, task.rows, PANEL_TOKENS):
        count = min(PANEL_TOKENS, task.rows - first_row)
        panel_state = state + 4 * first_row * height
        transpose(panel_state, PANEL_TOKENS, value_dim, count, buffer, pitch)
        for lane in range(count):
            index = flat_index(sizes, task, first_row + lane)
            sums = buffer + 4 * lane * pitch
            weight_sum = as_f32(panel_state)[(height - WEIGHT_SUM_LINE) * PANEL_TOKENS + lane]
            if log_sums:
                max_score = as_f32(panel_state)[(height - MAX_SCORE_LINE) * PANEL_TOKENS + lane]
                merge_row(sums, weight_sum, max_score, value_dim, out + 4 * index * value_dim, log_sums + 4 * index)
            else:
                inverse_sum = ONE / weight_sum
                for i in range(value_dim):
                    as_f32(sums)[i] *= inverse_sum
                write_floats(sums, value_dim, out, index * value_dim)


@helper
def merge_row(sums: int, weight_sum: np.float32, max_score: np.float32, count: int, output: int, log_sum: int) -> None:
    """Average a row's running output and its result for the new keys, each by its share of the whole softmax."""
    old_log_sum = as_f32(log_sum)[0]
    base = max(old_log_sum, max_score)
    old_weight = exp_neg_abs(old_log_sum - base)
    new_factor = exp_neg_abs(max_score - base)
    total = old_weight + new_factor * weight_sum
    old_weight /= total
    new_factor /= total
    for i in range(count):
        as_f32(output)[i] = old_weight * as_f32(output)[i] + new_factor * as_f32(sums)[i]
    as_f32(log_sum)[0] = base + np.log(total)
