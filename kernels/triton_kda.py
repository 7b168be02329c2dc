"""KDA on a GPU: one kernel for a whole decoding step, and flash-linear-attention for prompts.

In a step, each program takes one head of one sequence through the convolutions, the norms, the gates and the delta
rule. It keeps that head's matrix `[key, value]` in registers, so the state is read once and written once, in place.
All tensors are contiguous. The state is float32, and a token's channels lie head after head.
"""

import math
from collections.abc import Sequence
from types import NotImplementedType

import torch
from torch import Tensor

from .triton_addresses import alignment_of, state_table, upload
from .triton_caches import load_pointer
from .triton_launch import block_size, check_tensor, launch, tl, triton
from .triton_math import softplus

STATE_PARTS = 4
MAX_HEAD_DIM = 128  # A head's matrix must fit in one program's registers.
MIN_DECAY = math.exp(-20)  # It stands for a decay of 0, whose logarithm would spoil a chunk's sums.


def kda_step(
    inputs: Sequence[Tensor],
    states: Sequence[Sequence[Tensor]],
    weights: Sequence[Tensor],
    lower_bound: float | None,
    eps: float,
    token_mask: Tensor | None,
    addresses: Tensor | None,
) -> tuple[Tensor, ...] | NotImplementedType:
    q, k, v, z, b = inputs
    q_weight, k_weight, v_weight, dt_bias, A_log = weights
    batch_size, _, num_heads = b.shape
    num_channels, _, num_taps = q_weight.shape
    head_dim = num_channels // num_heads
    parts = [part for state in states for part in state]
    is_writable = all(part.dtype == torch.float32 and part.is_contiguous() for part in parts)
    if head_dim > MAX_HEAD_DIM or num_taps < 2 or not is_writable:
        return NotImplemented

    device = b.device
    for projected in q, k, v, z:
        check_tensor(projected, (batch_size, 1, num_channels), device)
    for weight in q_weight, k_weight, v_weight:
        check_tensor(weight, (num_channels, 1, num_taps), device)
    check_tensor(dt_bias, (num_channels,), device)
    check_tensor(A_log, (num_heads,), device)
    for *histories, recurrent in states:
        check_tensor(recurrent, (len(recurrent), num_heads, head_dim, head_dim), device)
        for history in histories:
            check_tensor(history, (len(recurrent), num_taps - 1, num_channels), device)
    if addresses is None:
        addresses = upload(state_table(states), device)
    check_tensor(addresses, (STATE_PARTS, batch_size), device)

    out = q.new_empty(batch_size, 1, num_heads, head_dim, dtype=torch.float32)
    block_dim = block_size(head_dim)
    launch(
        kda_step_kernel,
        (batch_size * num_heads,),
        *(projected.contiguous() for projected in inputs),
        addresses.contiguous(),
        *(weight.contiguous() for weight in weights),
        None if token_mask is None else token_mask.reshape(batch_size).contiguous(),
        out,
        batch_size,
        eps,
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        NUM_TAPS=num_taps,
        LOWER_BOUND=lower_bound,
        ALIGNMENT=alignment_of(parts, num_channels * torch.float32.itemsize),
        BLOCK_DIM=block_dim,
        BLOCK_TAPS=triton.next_power_of_2(num_taps),
        num_warps=max(1, block_dim // 16),
    )
    return out, *parts


@triton.jit
def convolve(
    x_ptr: tl.tensor,  # [batch, NUM_CHANNELS]
    history_ptr: tl.tensor,  # The sequence's own [NUM_TAPS - 1, NUM_CHANNELS], with the oldest token first
    weight_ptr: tl.tensor,  # [NUM_CHANNELS, NUM_TAPS]
    sequence: int,
    channels: tl.tensor,
    dim_mask: tl.tensor,
    write_mask: tl.tensor,
    NUM_CHANNELS: tl.constexpr,
    NUM_TAPS: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
) -> tl.tensor:
    """Return SiLU of the convolution for some channels of the new token, and shift that token into the history."""
    taps = tl.arange(0, BLOCK_TAPS)[:, None]
    history_ptrs = history_ptr + taps * NUM_CHANNELS + channels
    x = tl.load(x_ptr + sequence * NUM_CHANNELS + channels, mask=dim_mask, other=0).to(tl.float32)
    is_last_tap = taps == NUM_TAPS - 1
    x = x[None, :]
    history = tl.load(history_ptrs, mask=(taps < NUM_TAPS - 1) & dim_mask, other=0)
    window = tl.where(is_last_tap, x, history)
    weight = tl.load(weight_ptr + channels * NUM_TAPS + taps, mask=(taps < NUM_TAPS) & dim_mask, other=0)
    total = tl.sum(window * weight.to(tl.float32), axis=0)

    tl.debug_barrier()  # The shift writes over values that other threads must have read first.
    tl.store(history_ptrs - NUM_CHANNELS, window, mask=(taps > 0) & (taps < NUM_TAPS) & write_mask)
    return total * tl.sigmoid(total)


@triton.jit(do_not_specialize=["batch_size"], do_not_specialize_on_alignment=["addresses_ptr"])
def kda_step_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    z_ptr: tl.tensor,
    b_ptr: tl.tensor,
    addresses_ptr: tl.tensor,  # [4, batch], for the three histories and the recurrent state
    q_weight_ptr: tl.tensor,
    k_weight_ptr: tl.tensor,
    v_weight_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    A_log_ptr: tl.tensor,
    token_mask_ptr: tl.tensor,  # [batch], or None
    out_ptr: tl.tensor,
    batch_size: int,
    eps: float,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    NUM_TAPS: tl.constexpr,
    LOWER_BOUND: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
) -> None:
    """Take one head of one sequence past one token. Padding leaves the state as it is, and gets a token's output."""
    NUM_CHANNELS: tl.constexpr = NUM_HEADS * HEAD_DIM

    program = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, BLOCK_DIM)
    sequence = program // NUM_HEADS
    head = program % NUM_HEADS
    dim_mask = dims < HEAD_DIM
    if token_mask_ptr is None:
        write_mask = dim_mask
    else:  # Every channel loads the same flag, so that the result includes `dim_mask`.
        write_mask = tl.load(token_mask_ptr + sequence + 0 * dims, mask=dim_mask, other=0) != 0
    channels = head * HEAD_DIM + dims
    q_history_ptr = load_pointer(addresses_ptr + sequence, tl.float32, ALIGNMENT)
    k_history_ptr = load_pointer(addresses_ptr + batch_size + sequence, tl.float32, ALIGNMENT)
    v_history_ptr = load_pointer(addresses_ptr + 2 * batch_size + sequence, tl.float32, ALIGNMENT)
    recurrent_ptr = load_pointer(addresses_ptr + 3 * batch_size + sequence, tl.float32, ALIGNMENT)

    q = convolve(
        q_ptr, q_history_ptr, q_weight_ptr, sequence, channels, dim_mask, write_mask, NUM_CHANNELS, NUM_TAPS, BLOCK_TAPS
    )
    k = convolve(
        k_ptr, k_history_ptr, k_weight_ptr, sequence, channels, dim_mask, write_mask, NUM_CHANNELS, NUM_TAPS, BLOCK_TAPS
    )
    v = convolve(
        v_ptr, v_history_ptr, v_weight_ptr, sequence, channels, dim_mask, write_mask, NUM_CHANNELS, NUM_TAPS, BLOCK_TAPS
    )
    q *= tl.rsqrt((tl.sum(q * q) + eps) * HEAD_DIM)
    k *= tl.rsqrt(tl.sum(k * k) + eps)

    z = tl.load(z_ptr + program * HEAD_DIM + dims, mask=dim_mask, other=0).to(tl.float32)
    z += tl.load(dt_bias_ptr + channels, mask=dim_mask, other=0).to(tl.float32)
    rate = tl.exp(tl.load(A_log_ptr + head).to(tl.float32))
    beta = tl.sigmoid(tl.load(b_ptr + program).to(tl.float32))
    if LOWER_BOUND is None:
        log_decay = -rate * softplus(z)
    else:
        log_decay = LOWER_BOUND * tl.sigmoid(rate * z)
    decay = tl.exp(log_decay)

    state_ptrs = recurrent_ptr + (head * HEAD_DIM + dims[:, None]) * HEAD_DIM + dims
    state_mask = dim_mask[:, None] & dim_mask
    state = tl.load(state_ptrs, mask=state_mask, other=0) * decay[:, None]
    error = v - tl.sum(state * k[:, None], axis=0)
    state += k[:, None] * (beta * error)
    tl.debug_barrier()  # Several threads may hold the same value, and each must read it before any writes it.
    tl.store(state_ptrs, state, mask=state_mask & write_mask)
    tl.store(out_ptr + program * HEAD_DIM + dims, tl.sum(state * q[:, None], axis=0), mask=dim_mask)


def rounded_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Run flash-linear-attention's chunked kernel in bf16, as the released code does. It has its own backward pass."""
    try:
        from fla.ops.kda import chunk_kda
    except ImportError as error:
        raise ImportError(f"flash-linear-attention cannot be imported: {error}") from error
    output, state = chunk_kda(
        q=q.bfloat16(),
        k=k.bfloat16(),
        v=v.bfloat16(),
        g=decay.clamp(min=MIN_DECAY).log(),
        beta=beta,
        scale=1.0,
        initial_state=state,
        output_final_state=True,
    )
    return output.float(), state
