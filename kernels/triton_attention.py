"""One token's attention over MLA's cached latents, in two kernels, as in flash decoding.

A sequence's cache is `[tokens, width]`. A whole row is a key, and its first `rank` channels are also the value. The
rest are the "rope" channels. All heads share the rows, so a program loads each block of them once, for 16 heads and
for both uses.

The first kernel divides the earlier keys into *splits*, and attends to each with a running softmax. The second merges
the splits with the new token, and stores that token. The caches' addresses and lengths are read on the GPU, and the
number of splits does not depend on them, so one CUDA graph serves any caches.
"""

from collections.abc import Sequence
from types import NotImplementedType

import torch
from torch import Tensor

from .triton_addresses import alignment_of, latent_table, upload
from .triton_launch import block_size, check_tensor, launch, tl, triton
from .triton_math import MIN_SCORE, as_operand, dot

TABLE_ROWS = 3
MAX_RANK = 512
MAX_ROPE_DIM = 128
HEADS_PER_PROGRAM = 16
TARGET_PROGRAMS = 256  # The keys are split until about so many programs have work, within the next limit.
MAX_SPLITS = 32


def attend_to_latents(
    query: Tensor,
    latent: Tensor,
    shared_key: Tensor,
    caches: Sequence[Tensor],
    key_mask: Tensor | None,
    scale: float,
    addresses: Tensor | None,
) -> tuple[Tensor, ...] | NotImplementedType:
    batch_size, _, num_heads, width = query.shape
    rank = latent.shape[-1]
    rope_dim = width - rank
    # There may be gaps between the sequences, but not inside one.
    is_readable = all(cache.dtype == query.dtype and cache[0].is_contiguous() for cache in caches)
    if rank > MAX_RANK or rope_dim > MAX_ROPE_DIM or not is_readable:
        return NotImplemented

    device = query.device
    check_tensor(query, (batch_size, 1, num_heads, width), device)
    check_tensor(latent, (batch_size, 1, rank), device)
    check_tensor(shared_key, (batch_size, 1, rope_dim), device)
    for cache in caches:
        check_tensor(cache, (*cache.shape[:2], width), device)
        if key_mask is not None:
            check_tensor(key_mask, (batch_size, cache.shape[1]), device)
    if addresses is None:
        key_mask = None if key_mask is None else key_mask.bool().contiguous()
        addresses = upload(latent_table(caches, key_mask), device)
    check_tensor(addresses, (TABLE_ROWS, batch_size), device)

    query = query.contiguous()
    addresses = addresses.contiguous()
    if shared_key.stride(-1) != 1:  # As a rule it is the end of each row of a wider tensor, and is read in place.
        shared_key = shared_key.contiguous()
    programs_per_split = batch_size * triton.cdiv(num_heads, HEADS_PER_PROGRAM)
    num_splits = min(MAX_SPLITS, triton.cdiv(TARGET_PROGRAMS, programs_per_split))
    split_outputs = query.new_empty(batch_size, num_heads, num_splits, rank, dtype=torch.float32)
    log_sums = split_outputs.new_empty(batch_size, num_heads, num_splits)
    out = query.new_empty(batch_size, 1, num_heads, rank)
    block_keys = 64 // query.dtype.itemsize  # A block takes as much shared memory in either dtype.
    shared = {
        "batch_size": batch_size,
        "num_splits": num_splits,
        "scale": scale,
        "NUM_HEADS": num_heads,
        "RANK": rank,
        "WIDTH": width,
        "ALIGNMENT": alignment_of(caches, width * query.itemsize),
        "BLOCK_RANK": block_size(rank),
        "BLOCK_ROPE": block_size(rope_dim),
        "num_warps": 8,
    }
    launch(
        attend_split_kernel,
        (programs_per_split, num_splits),
        query,
        addresses,
        split_outputs,
        log_sums,
        BLOCK_HEADS=HEADS_PER_PROGRAM,
        BLOCK_KEYS=block_keys,
        num_stages=2 if block_keys > 16 else 1,
        **shared,
    )
    launch(
        merge_splits_kernel,
        (batch_size * num_heads,),
        query,
        addresses,
        split_outputs,
        log_sums,
        latent.contiguous(),
        shared_key,
        out,
        shared_key.stride(0),
        BLOCK_SPLITS=MAX_SPLITS,
        **shared,
    )
    return out, *caches


@triton.jit
def load_pointer(address_ptr: tl.tensor, dtype: tl.constexpr, ALIGNMENT: tl.constexpr) -> tl.tensor:
    """Read an address from a table. Without its alignment, the compiler would load one value at a time."""
    return tl.multiple_of(tl.load(address_ptr).to(tl.pointer_type(dtype)), ALIGNMENT)


@triton.jit(do_not_specialize=["batch_size", "num_splits"], do_not_specialize_on_alignment=["addresses_ptr"])
def attend_split_kernel(
    query_ptr: tl.tensor,  # [batch, NUM_HEADS, WIDTH]
    addresses_ptr: tl.tensor,  # [3, batch], as `latent_table` lays it out
    split_outputs_ptr: tl.tensor,  # [batch, NUM_HEADS, num_splits, RANK]
    log_sums_ptr: tl.tensor,  # [batch, NUM_HEADS, num_splits]
    batch_size: int,
    num_splits: int,
    scale: float,
    NUM_HEADS: tl.constexpr,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
) -> None:
    """Attend to one split with some heads of one sequence. Store the output and `log(sum(exp(scores)))`."""
    head_blocks = tl.cdiv(NUM_HEADS, BLOCK_HEADS)
    sequence = (tl.program_id(0) // head_blocks).to(tl.int64)
    heads = tl.program_id(0) % head_blocks * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    latent_dims = tl.arange(0, BLOCK_RANK)
    rope_dims = RANK + tl.arange(0, BLOCK_ROPE)
    query_rows = sequence * NUM_HEADS + heads
    head_mask = heads < NUM_HEADS
    query_ptrs = query_ptr + query_rows[:, None] * WIDTH
    query_latent = tl.load(query_ptrs + latent_dims, mask=head_mask[:, None] & (latent_dims < RANK), other=0)
    query_rope = tl.load(query_ptrs + rope_dims, mask=head_mask[:, None] & (rope_dims < WIDTH), other=0)

    latents_ptr = load_pointer(addresses_ptr + sequence, query_ptr.dtype.element_ty, ALIGNMENT)
    key_mask_address = tl.load(addresses_ptr + batch_size + sequence)
    key_mask_ptr = key_mask_address.to(tl.pointer_type(tl.int8))
    num_keys = tl.load(addresses_ptr + 2 * batch_size + sequence).to(tl.int32)
    keys_per_split = tl.cdiv(num_keys, num_splits * BLOCK_KEYS) * BLOCK_KEYS
    split = tl.program_id(1)
    split_start = split * keys_per_split
    split_end = tl.minimum(num_keys, (split + 1) * keys_per_split)
    masked_end = tl.where(key_mask_address != 0, split_end, 0)

    total = tl.zeros((BLOCK_HEADS, BLOCK_RANK), tl.float32)
    weight_sum = tl.zeros((BLOCK_HEADS,), tl.float32)
    max_score = tl.full((BLOCK_HEADS,), MIN_SCORE, tl.float32)
    for first_key in range(split_start, split_end, BLOCK_KEYS):
        keys = first_key + tl.arange(0, BLOCK_KEYS)
        is_visible = keys < split_end
        is_visible &= tl.load(key_mask_ptr + keys, mask=keys < masked_end, other=1) != 0
        key_ptrs = latents_ptr + keys[:, None].to(tl.int64) * WIDTH
        latents = tl.load(key_ptrs + latent_dims, mask=is_visible[:, None] & (latent_dims < RANK), other=0)
        key_rope = tl.load(key_ptrs + rope_dims, mask=is_visible[:, None] & (rope_dims < WIDTH), other=0)
        scores = dot(query_latent, tl.trans(latents), tl.zeros((BLOCK_HEADS, BLOCK_KEYS), tl.float32))
        scores = dot(query_rope, tl.trans(key_rope), scores)
        scores = tl.where(is_visible, scores * scale, MIN_SCORE)

        new_max = tl.maximum(max_score, tl.max(scores, axis=1))
        rescale = tl.exp(max_score - new_max)
        weights = tl.where(is_visible, tl.exp(scores - new_max[:, None]), 0)
        total = dot(as_operand(weights, latents), latents, total * rescale[:, None])
        weight_sum = weight_sum * rescale + tl.sum(weights, axis=1)
        max_score = new_max

    weight_sum = tl.maximum(weight_sum, 1e-30)  # A split with no visible key gives zeros, which get no weight.
    split_rows = query_rows * num_splits + split
    output_ptrs = split_outputs_ptr + split_rows[:, None] * RANK + latent_dims
    tl.store(output_ptrs, total / weight_sum[:, None], mask=head_mask[:, None] & (latent_dims < RANK))
    tl.store(log_sums_ptr + split_rows, max_score + tl.log(weight_sum), mask=head_mask)


@triton.jit(do_not_specialize=["batch_size", "num_splits"], do_not_specialize_on_alignment=["addresses_ptr"])
def merge_splits_kernel(
    query_ptr: tl.tensor,
    addresses_ptr: tl.tensor,
    split_outputs_ptr: tl.tensor,
    log_sums_ptr: tl.tensor,
    latent_ptr: tl.tensor,  # [batch, RANK]
    shared_key_ptr: tl.tensor,  # [batch, WIDTH - RANK]
    out_ptr: tl.tensor,  # [batch, NUM_HEADS, RANK]
    shared_key_stride: int,
    batch_size: int,
    num_splits: int,
    scale: float,
    NUM_HEADS: tl.constexpr,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
) -> None:
    """Average the splits' outputs and the new token's latent for one head, each by its share of the whole softmax.

    A token sees itself even if it is padding. The first head also stores the token in its sequence's cache.
    """
    query_row = tl.program_id(0).to(tl.int64)
    sequence = query_row // NUM_HEADS
    dims = tl.arange(0, BLOCK_RANK)
    rope_dims = tl.arange(0, BLOCK_ROPE)
    dim_mask = dims < RANK
    rope_mask = rope_dims < WIDTH - RANK
    dtype = query_ptr.dtype.element_ty
    latent = tl.load(latent_ptr + sequence * RANK + dims, mask=dim_mask, other=0).to(dtype)
    shared_key = tl.load(shared_key_ptr + sequence * shared_key_stride + rope_dims, mask=rope_mask, other=0).to(dtype)
    if query_row % NUM_HEADS == 0:
        position = tl.load(addresses_ptr + 2 * batch_size + sequence)
        key_ptr = load_pointer(addresses_ptr + sequence, dtype, ALIGNMENT) + position * WIDTH
        tl.store(key_ptr + dims, latent, mask=dim_mask)
        tl.store(key_ptr + RANK + rope_dims, shared_key, mask=rope_mask)

    query_latent = tl.load(query_ptr + query_row * WIDTH + dims, mask=dim_mask, other=0).to(tl.float32)
    query_rope = tl.load(query_ptr + query_row * WIDTH + RANK + rope_dims, mask=rope_mask, other=0).to(tl.float32)
    own_value = latent.to(tl.float32)
    own_score = (tl.sum(query_latent * own_value) + tl.sum(query_rope * shared_key.to(tl.float32))) * scale

    splits = tl.arange(0, BLOCK_SPLITS)
    log_sums = tl.load(log_sums_ptr + query_row * num_splits + splits, mask=splits < num_splits, other=MIN_SCORE)
    max_score = tl.maximum(tl.max(log_sums), own_score)
    weights = tl.exp(log_sums - max_score)
    own_weight = tl.exp(own_score - max_score)
    output_ptrs = split_outputs_ptr + (query_row * num_splits + splits[:, None]) * RANK + dims
    outputs = tl.load(output_ptrs, mask=(splits < num_splits)[:, None] & dim_mask, other=0)
    total = tl.sum(outputs * weights[:, None], axis=0) + own_weight * own_value
    tl.store(out_ptr + query_row * RANK + dims, total / (tl.sum(weights) + own_weight), mask=dim_mask)
