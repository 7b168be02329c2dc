"""One token's attention over MLA's cached latents, in two kernels, as in flash decoding.

The cache is `[batch, capacity, width]`. A whole row is a key, and its first `rank` channels are also the value. The
rest are the "rope" channels. All heads share the rows, so a program loads each block of them once, for 16 heads and
for both uses.

The first kernel divides the keys into *splits*, and attends to each with a running softmax. The second merges the
splits. Their number depends only on shapes, and the length is read on the GPU, so a CUDA graph can capture the step.
"""

from types import NotImplementedType

import torch
from torch import Tensor

from .triton_launch import block_size, check_tensor, launch, tl, triton
from .triton_math import MIN_SCORE, as_operand, dot

MAX_RANK = 512
MAX_ROPE_DIM = 128
HEADS_PER_PROGRAM = 16
TARGET_PROGRAMS = 256  # The keys are split until about so many programs have work, within the next two limits.
MAX_SPLITS = 32
MIN_SPLIT_KEYS = 128


def attend_to_latents(
    query: Tensor, latents: Tensor, rank: int, key_mask: Tensor | None, position: Tensor, scale: float
) -> Tensor | NotImplementedType:
    batch_size, _, num_heads, width = query.shape
    capacity = latents.shape[1]
    rope_dim = width - rank
    if rank > MAX_RANK or rope_dim > MAX_ROPE_DIM or query.dtype != latents.dtype:
        return NotImplemented

    check_tensor(query, (batch_size, 1, num_heads, width), query.device)
    check_tensor(latents, (batch_size, capacity, width), query.device)
    check_tensor(position, (1,), query.device)
    if key_mask is not None:
        check_tensor(key_mask, (batch_size, capacity), query.device)
        key_mask = key_mask.bool().contiguous()
    if not latents[0].is_contiguous():  # There may be gaps between the sequences, but not inside one.
        latents = latents.contiguous()

    programs_per_split = batch_size * triton.cdiv(num_heads, HEADS_PER_PROGRAM)
    num_splits = min(
        MAX_SPLITS, triton.cdiv(TARGET_PROGRAMS, programs_per_split), triton.cdiv(capacity, MIN_SPLIT_KEYS)
    )
    split_outputs = query.new_empty(batch_size, num_heads, num_splits, rank, dtype=torch.float32)
    log_sums = split_outputs.new_empty(batch_size, num_heads, num_splits)
    out = query.new_empty(batch_size, 1, num_heads, rank)
    block_keys = 64 // query.dtype.itemsize  # A block takes as much shared memory in either dtype.
    block_rank = block_size(rank)
    launch(
        attend_split_kernel,
        (programs_per_split, num_splits),
        query.contiguous(),
        latents,
        key_mask,
        position,
        split_outputs,
        log_sums,
        latents.stride(0),
        capacity,
        num_splits,
        scale,
        NUM_HEADS=num_heads,
        RANK=rank,
        WIDTH=width,
        BLOCK_HEADS=HEADS_PER_PROGRAM,
        BLOCK_KEYS=block_keys,
        BLOCK_RANK=block_rank,
        BLOCK_ROPE=block_size(rope_dim),
        num_warps=8,
        num_stages=2 if block_keys > 16 else 1,
    )
    launch(
        merge_splits_kernel,
        (batch_size * num_heads,),
        split_outputs,
        log_sums,
        out,
        num_splits,
        RANK=rank,
        BLOCK_SPLITS=MAX_SPLITS,
        BLOCK_RANK=block_rank,
        num_warps=8,
    )
    return out


@triton.jit(do_not_specialize=["capacity", "num_splits"])
def attend_split_kernel(
    query_ptr: tl.tensor,  # [batch, NUM_HEADS, WIDTH]
    latents_ptr: tl.tensor,  # [batch, capacity, WIDTH]
    key_mask_ptr: tl.tensor,  # [batch, capacity], or None
    position_ptr: tl.tensor,  # [1]
    split_outputs_ptr: tl.tensor,  # [batch, NUM_HEADS, num_splits, RANK]
    log_sums_ptr: tl.tensor,  # [batch, NUM_HEADS, num_splits]
    latents_stride: tl.tensor,  # From one sequence to the next
    capacity: int,
    num_splits: int,
    scale: float,
    NUM_HEADS: tl.constexpr,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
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

    num_keys = tl.minimum(tl.load(position_ptr).to(tl.int32) + 1, capacity)
    keys_per_split = tl.cdiv(num_keys, num_splits * BLOCK_KEYS) * BLOCK_KEYS
    split = tl.program_id(1)
    split_start = split * keys_per_split
    split_end = tl.minimum(num_keys, (split + 1) * keys_per_split)

    total = tl.zeros((BLOCK_HEADS, BLOCK_RANK), tl.float32)
    weight_sum = tl.zeros((BLOCK_HEADS,), tl.float32)
    max_score = tl.full((BLOCK_HEADS,), MIN_SCORE, tl.float32)
    for first_key in range(split_start, split_end, BLOCK_KEYS):
        keys = first_key + tl.arange(0, BLOCK_KEYS)
        is_visible = keys < split_end
        if key_mask_ptr is not None:  # A token sees itself even if it is padding.
            key_mask = tl.load(key_mask_ptr + sequence * capacity + keys, mask=is_visible, other=0) != 0
            is_visible &= key_mask | (keys == num_keys - 1)
        key_ptrs = latents_ptr + sequence * latents_stride + keys[:, None].to(tl.int64) * WIDTH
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


@triton.jit(do_not_specialize=["num_splits"])
def merge_splits_kernel(
    split_outputs_ptr: tl.tensor,
    log_sums_ptr: tl.tensor,
    out_ptr: tl.tensor,  # [batch, heads, RANK]
    num_splits: int,
    RANK: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
) -> None:
    """Average the splits' outputs for one head of one sequence, each weighted by its share of the whole softmax."""
    query_row = tl.program_id(0).to(tl.int64)
    splits = tl.arange(0, BLOCK_SPLITS)
    dims = tl.arange(0, BLOCK_RANK)
    log_sum_ptrs = log_sums_ptr + query_row * num_splits + splits
    log_sums = tl.load(log_sum_ptrs, mask=splits < num_splits, other=MIN_SCORE)
    weights = tl.exp(log_sums - tl.max(log_sums))
    output_ptrs = split_outputs_ptr + (query_row * num_splits + splits[:, None]) * RANK + dims
    outputs = tl.load(output_ptrs, mask=(splits < num_splits)[:, None] & (dims < RANK), other=0)
    out_ptrs = out_ptr + query_row * RANK + dims
    tl.store(out_ptrs, tl.sum(outputs * weights[:, None], axis=0) / tl.sum(weights), mask=dims < RANK)
