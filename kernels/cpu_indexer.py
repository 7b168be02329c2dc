"""K3.1's choice of keys. It scores a block of keys at a time, and keeps only each query's shortlist.

A task is a few tokens of one sequence, which share each reading of the keys. The keys lie along the lanes of panels,
and a token's heads are the rows of tiles, so that summing over the heads needs no step across lanes. When there are
too few tasks for the threads, as in decoding, the keys are split among several, and a second stage merges the splits.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from .cpu_launch import Extent, Worker, empty, expect_shape, shared_scratch, thread_count
from .cpu_operands import (
    PAIR_SHIFTS,
    Vectors,
    buffer_pitch,
    checked_masks,
    clear_between,
    count_words,
    fill_panel,
    pair_shift_for,
    prefetch_vector,
    put_row,
    read_words,
    row_stream,
    with_adjacent_channels,
)
from .cpu_runtime import VOID, as_i32, as_i64, as_u8, clear_floats, helper, jitable, primitive, read_floats, round_up
from .cpu_selection import (
    COUNT,
    MAX_OFFERED,
    NO_THRESHOLD,
    cut_back,
    entries_of,
    merge_shortlists,
    offer,
    reset_shortlist,
    scores_to_ranks,
    shortlist_bytes,
)
from .cpu_softmax import larger_of, load_line, store_line
from .cpu_tiles import PANEL_TOKENS, TILE_ROWS, tile_sums
from .cpu_vectors import ZEROS, Emitter, Value

TILE_HEADS = TILE_ROWS * 2 // 3  # This divides the released model's 32 heads.
BLOCK_KEYS = MAX_OFFERED
MAX_TASK_TOKENS = 32
MAX_TASK_PICKS = 1 << 17  # This bounds a task's shortlists, whatever `top_k` is.
MIN_SPLIT_KEYS = 8 * BLOCK_KEYS
PARTS_PER_THREAD = 4
NO_PICK = -1

SCAN_STAGE = 0


def pick_keys(
    index_query: Tensor,
    head_weights: Tensor,
    index_keys: Tensor,
    key_mask: Tensor | None,
    first_keys: Tensor | None,
    top_k: int,
) -> Tensor:
    batch, tokens, heads, dim = index_query.shape
    num_keys = index_keys.shape[1]
    expect_shape(head_weights, batch, tokens, heads)
    expect_shape(index_keys, batch, num_keys, dim)
    if num_keys < tokens or top_k < 1:
        raise ValueError(f"{tokens} queries cannot each pick {top_k} of {num_keys} keys")
    key_mask, first_keys = checked_masks(key_mask, first_keys, batch, tokens, num_keys)
    index_keys = with_adjacent_channels(index_keys)
    picks = empty((batch, tokens, top_k), torch.int64)

    pair_shift = pair_shift_for(index_query, index_keys)
    task_tokens = max(1, min(tokens, MAX_TASK_TOKENS, MAX_TASK_PICKS // top_k))
    num_tasks = batch * -(-tokens // task_tokens)
    num_splits = -(-PARTS_PER_THREAD * thread_count() // num_tasks)
    shortlist_floats = task_tokens * shortlist_bytes(top_k) // 4
    stage_parts: tuple[int, ...] = (num_tasks * num_splits,)
    split_shortlists = None
    if num_splits > 1:
        stage_parts = (num_tasks * num_splits, num_tasks)
        split_shortlists = shared_scratch(num_tasks * num_splits * shortlist_floats)

    indexer_worker(
        stage_parts,
        lay_out(0, task_tokens, heads, count_words(dim, pair_shift)).end // 4 + shortlist_floats,
        index_query.contiguous(),
        head_weights.contiguous(),
        key_mask,
        first_keys,
        picks,
        split_shortlists,
        index_keys,
        Extent(index_keys, is_stride=True),
        index_keys.stride(1),
        Extent(index_keys),
        tokens,
        task_tokens,
        num_splits,
        heads,
        dim,
        top_k,
        pair_shift,
    )
    return picks


class Workspace(NamedTuple):
    """The addresses of the parts of a thread's scratch memory. The shortlists follow it, unless the keys are split."""

    buffer: int  # It holds PANEL_TOKENS keys on their way into a panel.
    keys: int  # These are a block's panels.
    scores: int  # One token has a score and a position for each key of the block.
    positions: int
    queries: int  # Each token's heads are a stream of rows.
    head_weights: int
    end: int


@jitable
def lay_out(start: int, task_tokens: int, heads: int, words: int) -> Workspace:
    padded_heads = round_up(heads, TILE_HEADS)
    keys = start + 4 * PANEL_TOKENS * buffer_pitch(words)
    scores = keys + 4 * BLOCK_KEYS * buffer_pitch(words)
    positions = scores + 4 * BLOCK_KEYS
    queries = positions + 4 * BLOCK_KEYS
    head_weights = queries + 4 * task_tokens * padded_heads * words
    return Workspace(
        start, keys, scores, positions, queries, head_weights, head_weights + 4 * task_tokens * padded_heads
    )


class Task(NamedTuple):
    """Some consecutive tokens of one sequence, and the keys that they choose from."""

    first_token: int  # This is an index of the flattened `[batch, tokens]`.
    tokens: int
    first_position: int
    keys: Vectors
    key_mask: int  # This is the address of a byte for each of the sequence's positions, or 0.
    first_keys: int  # This is the address of the first token's entry, or 0.
    heads: int
    top_k: int
    pair_shift: int


@Worker
def indexer_worker(
    part: int,
    num_parts: int,
    scratch: int,
    query: int,
    head_weights: int,
    key_mask: int,
    first_keys: int,
    picks: int,
    split_shortlists: int,
    keys: int,
    key_batch_stride: int,
    key_token_stride: int,
    num_keys: int,
    tokens: int,
    task_tokens: int,
    num_splits: int,
    heads: int,
    dim: int,
    top_k: int,
    pair_shift: int,
    stage: int,
) -> None:
    """A part is one split of one task. `split_shortlists` is `[tasks, num_splits, task_tokens]` shortlists, or 0."""
    # The later tokens have more keys, so they go first.
    task_index, split = divmod(num_parts - 1 - part, num_splits if stage == SCAN_STAGE else 1)
    sequence, place = divmod(task_index, (tokens + task_tokens - 1) // task_tokens)
    start = place * task_tokens
    first_token = sequence * tokens + start
    task = Task(
        first_token,
        min(task_tokens, tokens - start),
        num_keys - tokens + start,
        Vectors(keys, sequence * key_batch_stride, key_token_stride, dim),
        key_mask + sequence * num_keys if key_mask else 0,
        first_keys + 8 * first_token if first_keys else 0,
        heads,
        top_k,
        pair_shift,
    )
    space = lay_out(scratch, task_tokens, heads, count_words(dim, pair_shift))
    split_bytes = task_tokens * shortlist_bytes(top_k)
    shortlists = split_shortlists + (task_index * num_splits + split) * split_bytes if split_shortlists else space.end

    if stage == SCAN_STAGE:
        scan_split(task, split, num_splits, query, head_weights, shortlists, space)
        if split_shortlists:
            return
    for token in range(task.tokens):
        shortlist = shortlists + token * shortlist_bytes(top_k)
        for other_split in range(1, num_splits):
            merge_shortlists(shortlist, shortlist + other_split * split_bytes, top_k)
        cut_back(shortlist, top_k)
        _, positions = entries_of(shortlist, top_k)
        count = as_i32(shortlist)[COUNT]
        own_picks = as_i64(picks + 8 * (first_token + token) * top_k)
        for i in range(top_k):
            own_picks[i] = as_i32(positions)[i] if i < count else NO_PICK


@helper
def first_key_of(task: Task, token: int) -> int:
    return max(0, min(as_i64(task.first_keys)[token], task.first_position + token)) if task.first_keys else 0


@helper
def scan_split(
    task: Task, split: int, num_splits: int, query: int, head_weights: int, shortlists: int, space: Workspace
) -> None:
    """Fill each token's shortlist from one share of the keys that the task sees."""
    list_bytes = shortlist_bytes(task.top_k)
    begin = task.first_position
    for token in range(task.tokens):
        begin = min(begin, first_key_of(task, token))
        reset_shortlist(shortlists + token * list_bytes)
    end = task.first_position + task.tokens
    needs_scores = end - begin > task.top_k  # Otherwise every key that is seen is kept.
    split_keys = round_up((end - begin + num_splits - 1) // num_splits, MIN_SPLIT_KEYS)
    begin += split * split_keys
    end = min(end, begin + split_keys)
    if needs_scores and end > begin:
        pack_queries(task, query, head_weights, space)

    for first in range(begin, end, BLOCK_KEYS):
        count = min(BLOCK_KEYS, end - first)
        if needs_scores:
            load_keys(task, first, count, space)
        for i in range(count):
            as_i32(space.positions)[i] = first + i
        for token in range(task.tokens):
            position = task.first_position + token
            num_skipped = max(0, first_key_of(task, token) - first)
            num_seen = min(count, position + 1 - first)
            if num_seen <= num_skipped:
                continue
            clear_floats(space.scores, BLOCK_KEYS)
            if needs_scores:
                score_block(task, token, first, num_seen, space)
            scores_to_ranks(space.scores, num_seen)
            for i in range(num_seen if task.key_mask else 0):
                if not as_u8(task.key_mask)[first + i] and first + i != position:
                    as_i32(space.scores)[i] = NO_THRESHOLD
            ranks = space.scores + 4 * num_skipped
            positions = space.positions + 4 * num_skipped
            offer(shortlists + token * list_bytes, task.top_k, ranks, positions, num_seen - num_skipped)

    for token in range(task.tokens):
        cut_back(shortlists + token * list_bytes, task.top_k)


@helper
def pack_queries(task: Task, query: int, head_weights: int, space: Workspace) -> None:
    """The heads that fill up a token's last tile are all zeros."""
    dim = task.keys.dim
    words = count_words(dim, task.pair_shift)
    padded_heads = round_up(task.heads, TILE_HEADS)
    clear_floats(space.head_weights, task.tokens * padded_heads)
    for token in range(task.tokens):
        first_head = (task.first_token + token) * task.heads
        read_floats(head_weights, first_head, task.heads, space.head_weights + 4 * token * padded_heads)
        for head in range(padded_heads):
            end = space.buffer
            if head < task.heads:
                end = read_words(Vectors(query, 0, dim, dim), first_head + head, task.pair_shift, end)
            clear_between(end, space.buffer + 4 * words)
            put_row(space.buffer, words, token * padded_heads + head, TILE_HEADS, space.queries)


@helper
def load_keys(task: Task, first: int, count: int, space: Workspace) -> None:
    words = count_words(task.keys.dim, task.pair_shift)
    pitch = buffer_pitch(words)
    for key in range(0, count, PANEL_TOKENS):
        num_lanes = min(PANEL_TOKENS, count - key)
        for lane in range(num_lanes):
            start = space.buffer + 4 * lane * pitch
            clear_between(read_words(task.keys, first + key + lane, task.pair_shift, start), start + 4 * words)
        clear_floats(space.buffer + 4 * num_lanes * pitch, (PANEL_TOKENS - num_lanes) * pitch)
        fill_panel(space.buffer, PANEL_TOKENS, words, space.keys + 4 * key * pitch)


@helper
def score_block(task: Task, token: int, first: int, count: int, space: Workspace) -> None:
    """Add one token's scores for the block's first `count` keys to `space.scores`."""
    words = count_words(task.keys.dim, task.pair_shift)
    padded_heads = round_up(task.heads, TILE_HEADS)
    # Each tile prefetches its share of the next block. The keys lie too far apart for the CPU to do that itself.
    num_tiles = task.tokens * (padded_heads // TILE_HEADS) * (BLOCK_KEYS // PANEL_TOKENS)
    keys_per_tile = (BLOCK_KEYS + num_tiles - 1) // num_tiles
    ahead = token * BLOCK_KEYS // task.tokens
    ahead_end = (token + 1) * BLOCK_KEYS // task.tokens
    for head in range(token * padded_heads, (token + 1) * padded_heads, TILE_HEADS):
        stream = space.queries + 4 * head * words
        for key in range(0, count, PANEL_TOKENS):
            for index in range(ahead, min(ahead + keys_per_tile, ahead_end)):
                prefetch_vector(task.keys, first + BLOCK_KEYS + index)
            ahead += keys_per_tile
            panel = space.keys + 4 * key * buffer_pitch(words)
            add_head_scores(
                task.pair_shift, stream, panel, words, space.head_weights + 4 * head, space.scores + 4 * key
            )


@primitive(VOID)
def add_head_scores(
    emit: Emitter, pair_shift: Value, stream: Value, panel: Value, depth: Value, head_weights: Value, scores: Value
) -> None:
    """Add `Σ weight * relu(query · key)` over one tile of heads to a line of scores."""

    def emit_case(shift: int) -> None:
        products = tile_sums(emit, row_stream(TILE_HEADS), bool(shift), 2, stream, panel, depth)
        totals = load_line(emit, scores)
        for head, halves in enumerate(products):
            weight = emit.broadcast(emit.pointer(head_weights), 4 * head)
            for half, product in enumerate(halves):
                totals[half] = emit.fma(weight, larger_of(emit.builder, product, ZEROS), totals[half])
        store_line(emit, totals, scores)

    emit.switch(pair_shift, {shift: functools.partial(emit_case, shift) for shift in PAIR_SHIFTS})
