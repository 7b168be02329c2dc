"""Flash attention over one block of expanded keys, which goes on from the state that the earlier blocks left.

A program takes a tile of one head's queries. It goes through only those tiles of keys that some of its queries may
see, and computes no mask for the ones that all of them see.
"""

from types import NotImplementedType

import torch
from torch import Tensor

from .triton_caches import checked_first_keys, visible_keys
from .triton_launch import block_size, check_tensor, launch, tl, triton
from .triton_math import dot
from .triton_softmax import HIDDEN_SCORE, add_keys, finish_softmax
from .triton_tilings import has_large_shared_memory

MAX_HEAD_DIM = 128  # This holds for a head's own key and for its value.
MAX_ROPE_DIM = 64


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
) -> tuple[Tensor, Tensor] | NotImplementedType:
    batch_size, num_tokens, num_heads, width = query.shape
    _, num_keys, _, nope_dim = own_key.shape
    value_dim = value.shape[-1]
    rope_dim = width - nope_dim
    is_readable = all(x.dtype == query.dtype and x.stride(-1) == 1 for x in (own_key, shared_key, value))
    is_writable = all(x.dtype == torch.float32 and x.is_contiguous() for x in (output, log_sums))
    if max(nope_dim, value_dim) > MAX_HEAD_DIM or rope_dim > MAX_ROPE_DIM or not (is_readable and is_writable):
        return NotImplemented

    device = query.device
    check_tensor(own_key, (batch_size, num_keys, num_heads, nope_dim), device)
    check_tensor(shared_key, (batch_size, num_keys, rope_dim), device)
    check_tensor(value, (batch_size, num_keys, num_heads, value_dim), device)
    check_tensor(output, (batch_size, num_tokens, num_heads, value_dim), device)
    check_tensor(log_sums, (batch_size, num_tokens, num_heads), device)
    if key_mask is not None:
        check_tensor(key_mask, (batch_size, num_keys), device)
        key_mask = key_mask.bool().contiguous()
    tiling = tiling_for(query)
    launch(
        attend_block_kernel,
        (batch_size * num_heads * triton.cdiv(num_tokens, tiling["BLOCK_TOKENS"]),),
        query.contiguous(),
        own_key,
        shared_key,
        value,
        output,
        log_sums,
        key_mask,
        checked_first_keys(first_keys, query),
        own_key.stride()[:3],
        shared_key.stride()[:2],
        value.stride()[:3],
        num_tokens,
        num_keys,
        first_query,
        scale,
        NUM_HEADS=num_heads,
        NOPE_DIM=nope_dim,
        ROPE_DIM=rope_dim,
        VALUE_DIM=value_dim,
        BLOCK_NOPE=block_size(nope_dim),
        BLOCK_ROPE=block_size(rope_dim),
        BLOCK_VALUE=block_size(value_dim),
        num_warps=8,
        **tiling,
    )
    return output, log_sums


def tiling_for(query: Tensor) -> dict[str, int]:
    if query.dtype == torch.float32:  # It is for checking results, and does not use the tensor cores.
        return {"BLOCK_TOKENS": 16, "BLOCK_KEYS": 16, "num_stages": 1}
    block_keys = 64 if has_large_shared_memory(query.device) else 32
    return {"BLOCK_TOKENS": 128, "BLOCK_KEYS": block_keys, "num_stages": 3}


@triton.jit
def load_rows(row_ptrs: tl.tensor, row_mask: tl.tensor, WIDTH: tl.constexpr, BLOCK_WIDTH: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, BLOCK_WIDTH)
    return tl.load(row_ptrs[:, None] + columns, mask=row_mask[:, None] & (columns < WIDTH), other=0)


@triton.jit(do_not_specialize=["num_tokens", "num_keys", "first_query"])
def attend_block_kernel(
    query_ptr: tl.tensor,  # [batch, num_tokens, NUM_HEADS, NOPE_DIM + ROPE_DIM]
    own_key_ptr: tl.tensor,  # [batch, num_keys, NUM_HEADS, NOPE_DIM]
    shared_key_ptr: tl.tensor,  # [batch, num_keys, ROPE_DIM]
    value_ptr: tl.tensor,  # [batch, num_keys, NUM_HEADS, VALUE_DIM]
    output_ptr: tl.tensor,  # [batch, num_tokens, NUM_HEADS, VALUE_DIM]
    log_sums_ptr: tl.tensor,  # [batch, num_tokens, NUM_HEADS]
    key_mask_ptr: tl.tensor,  # [batch, num_keys], or None
    first_keys_ptr: tl.tensor,  # [batch, num_tokens], or None
    own_key_strides: tl.tuple,
    shared_key_strides: tl.tuple,
    value_strides: tl.tuple,
    num_tokens: int,
    num_keys: int,
    first_query: int,
    scale: float,
    NUM_HEADS: tl.constexpr,
    NOPE_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_NOPE: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    # Neighbouring programs take the same head, so that they find its keys in the GPU's cache.
    num_tiles = tl.cdiv(num_tokens, BLOCK_TOKENS)
    first_token = tl.program_id(0) % num_tiles * BLOCK_TOKENS
    head = (tl.program_id(0) // num_tiles % NUM_HEADS).to(tl.int64)
    sequence = (tl.program_id(0) // num_tiles // NUM_HEADS).to(tl.int64)
    tokens = first_token + tl.arange(0, BLOCK_TOKENS)
    token_mask = tokens < num_tokens
    positions = first_query + tokens

    start = 0
    end = tl.minimum(num_keys, first_query + tl.minimum(num_tokens, first_token + BLOCK_TOKENS))
    first_keys = tl.zeros((BLOCK_TOKENS,), tl.int32)
    if first_keys_ptr is not None:
        first_keys = tl.load(first_keys_ptr + sequence * num_tokens + tokens, mask=token_mask, other=num_keys)
        first_keys = first_keys.to(tl.int32)
        start = tl.maximum(0, tl.min(tl.minimum(first_keys, positions)))
    if end <= start:
        return
    unmasked_end = start
    if first_keys_ptr is None and key_mask_ptr is None:
        unmasked_end = tl.maximum(0, tl.minimum(end, first_query + first_token + 1)) // BLOCK_KEYS * BLOCK_KEYS

    rows = (sequence * num_tokens + tokens) * NUM_HEADS + head
    query_ptrs = query_ptr + rows * (NOPE_DIM + ROPE_DIM)
    query_nope = load_rows(query_ptrs, token_mask, NOPE_DIM, BLOCK_NOPE)
    query_rope = load_rows(query_ptrs + NOPE_DIM, token_mask, ROPE_DIM, BLOCK_ROPE)
    own_key_ptr += sequence * own_key_strides[0] + head * own_key_strides[2]
    shared_key_ptr += sequence * shared_key_strides[0]
    value_ptr += sequence * value_strides[0] + head * value_strides[2]

    # The earlier blocks count as one key, whose score is their log of the sum and whose value is their output.
    total = load_rows(output_ptr + rows * VALUE_DIM, token_mask, VALUE_DIM, BLOCK_VALUE)
    weight_sum = tl.full((BLOCK_TOKENS,), 1, tl.float32)
    max_score = tl.load(log_sums_ptr + rows, mask=token_mask, other=0)
    bounds = start, unmasked_end, end
    for IS_MASKED in tl.static_range(2):
        for first_key in range(bounds[IS_MASKED], bounds[IS_MASKED + 1], BLOCK_KEYS):
            keys = first_key + tl.arange(0, BLOCK_KEYS)
            is_inside = keys < end
            key_rows = keys.to(tl.int64)
            own_key = load_rows(own_key_ptr + key_rows * own_key_strides[1], is_inside, NOPE_DIM, BLOCK_NOPE)
            shared_key = load_rows(shared_key_ptr + key_rows * shared_key_strides[1], is_inside, ROPE_DIM, BLOCK_ROPE)
            values = load_rows(value_ptr + key_rows * value_strides[1], is_inside, VALUE_DIM, BLOCK_VALUE)
            scores = dot(query_nope, tl.trans(own_key), tl.zeros((BLOCK_TOKENS, BLOCK_KEYS), tl.float32))
            scores = dot(query_rope, tl.trans(shared_key), scores) * scale
            if IS_MASKED:
                is_token = is_inside
                if key_mask_ptr is not None:
                    is_token = tl.load(key_mask_ptr + sequence * num_keys + keys, mask=is_inside, other=0) != 0
                is_visible = visible_keys(positions[:, None], keys, is_token, first_keys[:, None])
                scores = tl.where(is_visible & is_inside, scores, HIDDEN_SCORE)
            total, weight_sum, max_score = add_keys(total, weight_sum, max_score, scores, values)

    output, log_sums = finish_softmax(total, weight_sum, max_score)
    dims = tl.arange(0, BLOCK_VALUE)
    tl.store(output_ptr + rows[:, None] * VALUE_DIM + dims, output, mask=token_mask[:, None] & (dims < VALUE_DIM))
    tl.store(log_sums_ptr + rows, log_sums, mask=token_mask)
