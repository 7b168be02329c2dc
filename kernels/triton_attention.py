"""Attention over MLA's cached latents themselves: all those that a query sees, or only its picks.

A sequence's cache is `[tokens, channels]`. The first `width` channels of a row are a key, and its first `rank` are also
the value. Those between are the "rope" channels. All heads share the rows, so a program takes many heads of one query,
and loads each block of rows once for all of them and for both uses.

With few queries, the keys are divided into *splits*, which a second kernel merges, as in flash decoding. The caches'
addresses and lengths are read on the GPU, and the number of splits does not depend on them, so one CUDA graph serves
any caches.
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
    store_token,
    visible_keys,
)
from .triton_indexer import can_score, pick_from_rows
from .triton_launch import block_size, check_tensor, launch, tl, triton
from .triton_math import dot
from .triton_softmax import HIDDEN_SCORE, MAX_SPLITS, MIN_SCORE, add_keys, finish_softmax, merge_splits
from .triton_tilings import has_large_shared_memory

MAX_RANK = 512
MAX_ROPE_DIM = 128
TARGET_PROGRAMS = 256  # The keys are split until about so many programs have work.
MANY_QUERIES = 8  # From here on, a program takes more heads, so that the latents are read fewer times.


def attention(
    query: Tensor, key: Tensor, value: Tensor | int, key_mask: Tensor | None, first_keys: Tensor | None, scale: float
) -> Tensor | NotImplementedType:
    """Take only the absorbed form. torch has good kernels for expanded keys."""
    if not isinstance(value, int) or key.shape[2] != 1:
        return NotImplemented
    caches = [key.squeeze(2)]
    if not can_attend(query, caches, value):
        return NotImplemented
    rows = CachedRows.of(caches, query.shape[-1], key_mask, None, query)
    return attend_to_rows(query, rows, value, scale, first_keys=checked_first_keys(first_keys, query))


def attend_to_picks(
    query: Tensor, latents: Tensor, picks: Tensor, rank: int, scale: float
) -> Tensor | NotImplementedType:
    if not can_attend(query, [latents], rank):
        return NotImplemented
    check_tensor(picks, (*query.shape[:2], picks.shape[-1]), query.device)
    rows = CachedRows.of([latents], query.shape[-1], None, None, query)
    return attend_to_rows(query, rows, rank, scale, picks=picks.contiguous())


def attend_to_latents(
    query: Tensor,
    latent: Tensor,
    shared_key: Tensor,
    caches: Sequence[Tensor],
    key_mask: Tensor | None,
    scale: float,
    addresses: Tensor | None,
) -> tuple[Tensor, ...] | NotImplementedType:
    rank = latent.shape[-1]
    if not can_attend(query, caches, rank):
        return NotImplemented
    rows = CachedRows.of(caches, query.shape[-1], key_mask, addresses, query)
    store_token(rows, [latent, shared_key], query)
    return attend_to_rows(query, rows, rank, scale), *caches


def attend_to_picked_latents(
    query: Tensor,
    index_query: Tensor,
    head_weights: Tensor,
    new_parts: Sequence[Tensor],
    caches: Sequence[Tensor],
    key_mask: Tensor | None,
    top_k: int,
    scale: float,
    max_keys: int,
    addresses: Tensor | None,
) -> tuple[Tensor, ...] | NotImplementedType:
    rank = new_parts[0].shape[-1]
    width = query.shape[-1]
    if not can_attend(query, caches, rank) or not can_score(index_query, caches):
        return NotImplemented
    if any(cache.shape[1] > max_keys for cache in caches):
        raise ValueError(f"A cache has more than the {max_keys} keys that there is room to score")
    check_tensor(index_query, (len(query), 1, *index_query.shape[2:]), query.device)
    rows = CachedRows.of(caches, width + index_query.shape[-1], key_mask, addresses, query)
    store_token(rows, new_parts, query)
    picks = pick_from_rows(index_query, head_weights, rows, width, None, top_k, max_keys)
    return attend_to_rows(query, rows, rank, scale, picks=picks), *caches


def can_attend(query: Tensor, caches: Sequence[Tensor], rank: int) -> bool:
    return rank <= MAX_RANK and query.shape[-1] - rank <= MAX_ROPE_DIM and can_read(caches, query.dtype)


def tiling_for(query: Tensor, has_picks: bool) -> dict[str, int]:
    """A program with more than 32 heads would spill its sums from the registers."""
    if query.dtype == torch.float32:  # It is for checking results, and does not use the tensor cores.
        return {"BLOCK_HEADS": 16, "BLOCK_KEYS": 16, "num_stages": 1}
    if query.shape[0] * query.shape[1] < MANY_QUERIES:
        return {"BLOCK_HEADS": 16, "BLOCK_KEYS": 32, "num_stages": 2}
    if has_large_shared_memory(query.device):
        # Either way there are two buffers of latents, since Triton gives half of the stages to reading the picks.
        return {"BLOCK_HEADS": 32, "BLOCK_KEYS": 64, "num_stages": 5 if has_picks else 3}
    return {"BLOCK_HEADS": 32, "BLOCK_KEYS": 32, "num_stages": 2}


def attend_to_rows(
    query: Tensor,
    rows: CachedRows,
    rank: int,
    scale: float,
    picks: Tensor | None = None,
    first_keys: Tensor | None = None,
) -> Tensor:
    """Attend from `query [batch, tokens, heads, width]`, which belongs to the last of each sequence's rows."""
    batch_size, num_tokens, num_heads, width = query.shape
    tiling = tiling_for(query, has_picks=picks is not None)
    programs_per_split = batch_size * num_tokens * triton.cdiv(num_heads, tiling["BLOCK_HEADS"])
    num_splits = min(MAX_SPLITS, triton.cdiv(TARGET_PROGRAMS, programs_per_split))
    if picks is not None:
        num_splits = min(num_splits, triton.cdiv(picks.shape[-1], tiling["BLOCK_KEYS"]))
    out = query.new_empty(batch_size, num_tokens, num_heads, rank)
    split_outputs = out
    log_sums = None
    if num_splits > 1:
        split_outputs = query.new_empty(*query.shape[:3], num_splits, rank, dtype=torch.float32)
        log_sums = split_outputs.new_empty(*query.shape[:3], num_splits)
    launch(
        attend_split_kernel,
        (programs_per_split, num_splits),
        query.contiguous(),
        picks,
        first_keys,
        split_outputs,
        log_sums,
        num_tokens,
        0 if picks is None else picks.shape[-1],
        scale,
        NUM_HEADS=num_heads,
        RANK=rank,
        WIDTH=width,
        BLOCK_RANK=block_size(rank),
        BLOCK_ROPE=block_size(width - rank),
        num_warps=8,
        **tiling,
        **rows.arguments(),
    )
    if log_sums is not None:
        merge_splits(out, split_outputs, log_sums)
    return out


@triton.jit(do_not_specialize=["num_tokens", "top_k", "table_stride"], do_not_specialize_on_alignment=["addresses_ptr"])
def attend_split_kernel(
    query_ptr: tl.tensor,  # [batch, num_tokens, NUM_HEADS, WIDTH]
    picks_ptr: tl.tensor,  # [batch, num_tokens, top_k], or None
    first_keys_ptr: tl.tensor,  # [batch, num_tokens], or None
    split_outputs_ptr: tl.tensor,  # [batch, num_tokens, NUM_HEADS, splits, RANK]
    log_sums_ptr: tl.tensor,  # [batch, num_tokens, NUM_HEADS, splits], or None with one split
    num_tokens: int,
    top_k: int,
    scale: float,
    addresses_ptr: tl.tensor,
    table_stride: int,
    ROW_STRIDE: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
) -> None:
    """Attend to one split of the keys, or of the picks, with some heads of one query."""
    head_blocks = tl.cdiv(NUM_HEADS, BLOCK_HEADS)
    query_index = tl.program_id(0) // head_blocks
    heads = tl.program_id(0) % head_blocks * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    latent_dims = tl.arange(0, BLOCK_RANK)
    rope_dims = RANK + tl.arange(0, BLOCK_ROPE)
    query_rows = query_index.to(tl.int64) * NUM_HEADS + heads
    head_mask = heads < NUM_HEADS
    query_ptrs = query_ptr + query_rows[:, None] * WIDTH
    query_latent = tl.load(query_ptrs + latent_dims, mask=head_mask[:, None] & (latent_dims < RANK), other=0)
    query_rope = tl.load(query_ptrs + rope_dims, mask=head_mask[:, None] & (rope_dims < WIDTH), other=0)

    column_ptr = addresses_ptr + query_index // num_tokens
    latents_ptr = load_pointer(column_ptr, query_ptr.dtype.element_ty, ALIGNMENT)
    num_keys = last_position(column_ptr, table_stride) + 1
    if picks_ptr is not None:
        picks_ptr += query_index.to(tl.int64) * top_k
        num_entries = tl.minimum(num_keys, top_k)
    else:
        mask_address = mask_address_of(column_ptr, table_stride)
        position = num_keys - num_tokens + query_index % num_tokens
        first_key = 0 if first_keys_ptr is None else tl.load(first_keys_ptr + query_index).to(tl.int32)
        num_entries = position + 1
    start, end = split_range(num_entries, tl.program_id(1), tl.num_programs(1), BLOCK_KEYS)

    total = tl.zeros((BLOCK_HEADS, BLOCK_RANK), tl.float32)
    weight_sum = tl.zeros((BLOCK_HEADS,), tl.float32)
    max_score = tl.full((BLOCK_HEADS,), MIN_SCORE, tl.float32)
    for first_entry in range(start, end, BLOCK_KEYS):
        entries = first_entry + tl.arange(0, BLOCK_KEYS)
        if picks_ptr is not None:
            keys = tl.load(picks_ptr + entries, mask=entries < end, other=-1)
            is_loaded = (keys >= 0) & (keys < num_keys)
            is_visible = is_loaded
        else:
            keys = entries
            is_loaded = keys < end  # If this waited for the mask, the next block could not be loaded ahead.
            is_visible = visible_keys(position, keys, are_tokens(mask_address, keys, end), first_key)
        key_ptrs = latents_ptr + keys[:, None].to(tl.int64) * ROW_STRIDE
        latents = tl.load(key_ptrs + latent_dims, mask=is_loaded[:, None] & (latent_dims < RANK), other=0)
        key_rope = tl.load(key_ptrs + rope_dims, mask=is_loaded[:, None] & (rope_dims < WIDTH), other=0)
        scores = dot(query_latent, tl.trans(latents), tl.zeros((BLOCK_HEADS, BLOCK_KEYS), tl.float32))
        scores = dot(query_rope, tl.trans(key_rope), scores)
        scores = tl.where(is_visible, scores * scale, HIDDEN_SCORE)
        total, weight_sum, max_score = add_keys(total, weight_sum, max_score, scores, latents)

    output, log_sums = finish_softmax(total, weight_sum, max_score)
    split_rows = query_rows * tl.num_programs(1) + tl.program_id(1)
    output_ptrs = split_outputs_ptr + split_rows[:, None] * RANK + latent_dims
    tl.store(output_ptrs, output, mask=head_mask[:, None] & (latent_dims < RANK))
    if log_sums_ptr is not None:
        tl.store(log_sums_ptr + split_rows, log_sums, mask=head_mask)
