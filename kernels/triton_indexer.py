"""K3.1's indexer: scoring each key that a query sees, and picking the best.

A program multiplies blocks of index keys by all the heads of a few queries, so only one number for each query and key
reaches memory. `triton_top_k.py` selects among those. The queries go in slabs, which bounds that memory.
"""

from collections.abc import Sequence
from types import NotImplementedType

import torch
from torch import Tensor

from .triton_caches import (
    CachedRows,
    are_tokens,
    can_read,
    checked_first_keys,
    last_position,
    load_pointer,
    mask_address_of,
    split_range,
    visible_keys,
)
from .triton_launch import block_size, check_tensor, launch, tl, triton
from .triton_math import dot
from .triton_scratch import MAX_INDEX_SCORES
from .triton_top_k import clear_counts, new_counts, rank_of, select_top_k

MAX_HEAD_DIM = 128
MAX_COLUMNS = 128  # A program takes up to so many heads, of all its queries together.
TARGET_PROGRAMS = 1024  # The keys are split until about so many programs have work.
ROW_ALIGNMENT = 16  # Triton loads several values at once only if it sees that this divides a row's length.


def pick_keys(
    index_query: Tensor,
    head_weights: Tensor,
    index_keys: Tensor,
    key_mask: Tensor | None,
    first_keys: Tensor | None,
    top_k: int,
) -> Tensor | NotImplementedType:
    if not can_score(index_query, [index_keys]):
        return NotImplemented
    rows = CachedRows.of([index_keys], index_query.shape[-1], key_mask, None, index_query)
    return pick_from_rows(index_query, head_weights, rows, 0, first_keys, top_k, index_keys.shape[1])


def can_score(index_query: Tensor, caches: Sequence[Tensor]) -> bool:
    num_heads, head_dim = index_query.shape[2:]
    return num_heads <= MAX_COLUMNS and head_dim <= MAX_HEAD_DIM and can_read(caches, index_query.dtype)


def pick_from_rows(
    index_query: Tensor,
    head_weights: Tensor,
    rows: CachedRows,
    first_channel: int,
    first_keys: Tensor | None,
    top_k: int,
    max_keys: int,
) -> Tensor:
    """Do `pick_keys` for keys that start at `first_channel` of their rows. No sequence has more than `max_keys`."""
    batch_size, num_tokens, num_heads, _ = index_query.shape
    check_tensor(head_weights, (batch_size, num_tokens, num_heads), index_query.device)
    index_query = index_query.contiguous()
    head_weights = head_weights.contiguous()
    first_keys = checked_first_keys(first_keys, index_query)
    picks = index_query.new_empty(batch_size, num_tokens, top_k, dtype=torch.int64)
    max_keys = triton.cdiv(max_keys, ROW_ALIGNMENT) * ROW_ALIGNMENT

    def pick_slab(sequences: slice, tokens: slice) -> None:
        own_picks = picks[sequences, tokens]
        own_rows = rows.within(sequences)
        first_token = tokens.start - (num_tokens - 1)
        ranks = picks.new_empty(*own_picks.shape[:2], max_keys, dtype=torch.int32)
        counts = new_counts(ranks)
        queries = index_query[sequences, tokens], head_weights[sequences, tokens]
        own_first_keys = None if first_keys is None else first_keys[sequences, tokens]
        score_keys(ranks, counts, *queries, own_first_keys, own_rows, first_channel, first_token)
        select_top_k(own_picks, ranks, counts, own_rows, first_token)

    # A slab is some whole sequences or a part of one, so its slices are contiguous.
    slab_tokens = max(1, MAX_INDEX_SCORES // max_keys)
    slab_sequences = max(1, slab_tokens // num_tokens)
    for sequence in range(0, batch_size, slab_sequences):
        for token in range(0, num_tokens, slab_tokens):
            pick_slab(slice(sequence, sequence + slab_sequences), slice(token, token + slab_tokens))
    return picks


def score_keys(
    ranks: Tensor,
    counts: Tensor,
    index_query: Tensor,
    head_weights: Tensor,
    first_keys: Tensor | None,
    rows: CachedRows,
    first_channel: int,
    first_token: int,
) -> None:
    """Fill each query's `ranks` up to its own position, and clear its `counts`."""
    batch_size, num_tokens, num_heads, head_dim = index_query.shape
    max_keys = ranks.shape[-1]
    block_heads = block_size(num_heads)
    is_float32 = index_query.dtype == torch.float32  # It is for checking results, and does not use the tensor cores.
    # Several small programs fit on a multiprocessor, so one can multiply while another sums its heads.
    block_keys, num_stages = (32, 1) if is_float32 else (64, 3)
    block_tokens = 1 if num_tokens == 1 else MAX_COLUMNS // block_heads
    num_tiles = batch_size * triton.cdiv(num_tokens, block_tokens)
    launch(
        score_keys_kernel,
        (num_tiles, min(triton.cdiv(TARGET_PROGRAMS, num_tiles), triton.cdiv(max_keys, block_keys))),
        index_query,
        head_weights,
        first_keys,
        ranks,
        counts,
        num_tokens,
        first_token,
        max_keys,
        FIRST_CHANNEL=first_channel,
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        BLOCK_TOKENS=block_tokens,
        BLOCK_HEADS=block_heads,
        BLOCK_KEYS=block_keys,
        BLOCK_DIM=block_size(head_dim),
        num_warps=8 if is_float32 else 4,
        num_stages=num_stages,
        **rows.arguments(),
    )


@triton.jit(
    do_not_specialize=["num_tokens", "first_token", "table_stride"],
    do_not_specialize_on_alignment=["addresses_ptr", "first_keys_ptr"],
)
def score_keys_kernel(
    index_query_ptr: tl.tensor,  # [batch, num_tokens, NUM_HEADS, HEAD_DIM]
    head_weights_ptr: tl.tensor,  # [batch, num_tokens, NUM_HEADS]
    first_keys_ptr: tl.tensor,  # [batch, num_tokens], or None
    ranks_ptr: tl.tensor,  # [batch, num_tokens, max_keys]
    counts_ptr: tl.tensor,
    num_tokens: int,
    first_token: int,  # The first query's position, counted from its sequence's last
    max_keys: int,
    addresses_ptr: tl.tensor,
    table_stride: int,
    ROW_STRIDE: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    FIRST_CHANNEL: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Score one split of a sequence's keys for a tile of its queries.

    The keys are the rows of the product. A thread then holds many heads of one key, and sums them by itself.
    """
    num_tiles = tl.cdiv(num_tokens, BLOCK_TOKENS)
    sequence = (tl.program_id(0) // num_tiles).to(tl.int64)
    tile_start = tl.program_id(0) % num_tiles * BLOCK_TOKENS
    tokens = tile_start + tl.arange(0, BLOCK_TOKENS)
    token_mask = tokens < num_tokens
    rows = sequence * num_tokens + tokens
    if tl.program_id(1) == 0:
        clear_counts(counts_ptr, rows, token_mask)

    column_ptr = addresses_ptr + sequence
    first_position = last_position(column_ptr, table_stride) + first_token
    num_keys = first_position + tl.minimum(num_tokens, tile_start + BLOCK_TOKENS)
    start, end = split_range(num_keys, tl.program_id(1), tl.num_programs(1), BLOCK_KEYS)
    if end <= start:
        return
    keys_ptr = load_pointer(column_ptr, index_query_ptr.dtype.element_ty, ALIGNMENT) + FIRST_CHANNEL
    mask_address = mask_address_of(column_ptr, table_stride)
    first_keys = tl.zeros((BLOCK_TOKENS,), tl.int32)
    if first_keys_ptr is not None:
        first_keys = tl.load(first_keys_ptr + rows, mask=token_mask, other=0).to(tl.int32)

    columns = tl.arange(0, BLOCK_TOKENS * BLOCK_HEADS)
    column_tokens = tile_start + columns // BLOCK_HEADS
    column_mask = (column_tokens < num_tokens) & (columns % BLOCK_HEADS < NUM_HEADS)
    head_rows = (sequence * num_tokens + column_tokens) * NUM_HEADS + columns % BLOCK_HEADS
    dims = tl.arange(0, BLOCK_DIM)
    query_ptrs = index_query_ptr + head_rows * HEAD_DIM + dims[:, None]
    query = tl.load(query_ptrs, mask=column_mask & (dims[:, None] < HEAD_DIM), other=0)
    head_weights = tl.load(head_weights_ptr + head_rows, mask=column_mask, other=0).to(tl.float32)

    for first_key in range(start, end, BLOCK_KEYS):
        keys = first_key + tl.arange(0, BLOCK_KEYS)[:, None]
        key_ptrs = keys_ptr + keys.to(tl.int64) * ROW_STRIDE + dims
        index_keys = tl.load(key_ptrs, mask=(keys < end) & (dims < HEAD_DIM), other=0)
        products = dot(index_keys, query, tl.zeros((BLOCK_KEYS, BLOCK_TOKENS * BLOCK_HEADS), tl.float32))
        weighted = tl.maximum(products, 0) * head_weights
        scores = tl.sum(tl.reshape(weighted, (BLOCK_KEYS, BLOCK_TOKENS, BLOCK_HEADS)), axis=2)
        is_visible = visible_keys(first_position + tokens, keys, are_tokens(mask_address, keys, end), first_keys)
        tl.store(ranks_ptr + rows * max_keys + keys, rank_of(scores, is_visible), mask=(keys < end) & token_mask)
