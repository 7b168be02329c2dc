"""KDA on a GPU: a decoding step in one kernel, and flash-linear-attention for prompts."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import triton_launch as launch

triton, tl, expect = launch.triton, launch.tl, launch.expect
WIDEST_HEAD = 128  # a head's state stays in registers
LEAST_DECAY = math.exp(-20)  # stands for 0, whose logarithm would spoil a chunk's sums


def kda_step(
    inputs: Sequence[Tensor],
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    bound: float | None,
    eps: float,
    real: Tensor | None,
) -> Any:
    (batch, heads, dim, _), taps, first = state[3].shape, weights[0].shape[-1], inputs[0]
    if dim > WIDEST_HEAD or taps < 2:
        return NotImplemented
    shapes: list[Any] = [(batch, 1, heads * dim)] * 4 + [(batch, 1, heads)] + [(batch, taps - 1, heads * dim)] * 3
    shapes += [(batch, heads, dim, dim)] + [(heads * dim, 1, taps)] * 3 + [(heads * dim,), (heads,)]
    for tensor, shape in zip((*inputs, *state, *weights), shapes, strict=True):
        expect(tensor, first, *shape)
    state = [(part.clone() if part.requires_grad else part).float().contiguous() for part in state]
    real = None if real is None else real.view(batch).bool().contiguous()
    out, block = first.new_empty(batch, 1, heads, dim, dtype=torch.float32), launch.block_for(dim)
    tensors = *(x.contiguous() for x in inputs), *state, *(x.contiguous() for x in weights), real, out
    sizes = heads, dim, taps, bound, block, triton.next_power_of_2(taps)
    launch.run(step, (batch * heads,), *tensors, eps, *sizes, num_warps=max(1, block // 16))
    return out, *state


@triton.jit
def convolve(
    x: tl.tensor, history: tl.tensor, weight: tl.tensor, row: int, channels: tl.tensor, inside: tl.tensor,
    is_real: tl.tensor, WIDTH: tl.constexpr, TAPS: tl.constexpr, WINDOW: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    taps = tl.arange(0, WINDOW)[:, None]
    places = history + (row * (TAPS - 1) + taps) * WIDTH + channels
    newest = tl.load(x + row * WIDTH + channels, inside, 0).to(tl.float32)
    window = tl.where(taps == TAPS - 1, newest[None, :], tl.load(places, (taps < TAPS - 1) & inside, 0))
    total = tl.sum(window * tl.load(weight + channels * TAPS + taps, (taps < TAPS) & inside, 0).to(tl.float32), 0)
    tl.debug_barrier()  # the window moves over what other threads read
    tl.store(places - WIDTH, window, (taps > 0) & (taps < TAPS) & is_real)
    return total * tl.sigmoid(total)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit
def step(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, z: tl.tensor, b: tl.tensor, q_history: tl.tensor, k_history: tl.tensor,
    v_history: tl.tensor, states: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor, v_weight: tl.tensor,
    dt_bias: tl.tensor, A_log: tl.tensor, real: tl.tensor, out: tl.tensor, eps: float, HEADS: tl.constexpr,
    DIM: tl.constexpr, TAPS: tl.constexpr, BOUND: tl.constexpr, BLOCK: tl.constexpr, WINDOW: tl.constexpr,
) -> None:  # fmt: skip
    """One head of one row."""
    task, own = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row, head, inside = task // HEADS, task % HEADS, own < DIM
    is_real = inside if real is None else tl.load(real + row + 0 * own, inside, 0) != 0
    channels = head * DIM + own
    query = convolve(q, q_history, q_weight, row, channels, inside, is_real, HEADS * DIM, TAPS, WINDOW)
    key = convolve(k, k_history, k_weight, row, channels, inside, is_real, HEADS * DIM, TAPS, WINDOW)
    value = convolve(v, v_history, v_weight, row, channels, inside, is_real, HEADS * DIM, TAPS, WINDOW)
    query *= tl.rsqrt((tl.sum(query * query) + eps) * DIM)
    key *= tl.rsqrt(tl.sum(key * key) + eps)
    gate = tl.load(z + task * DIM + own, inside, 0).to(tl.float32) + tl.load(dt_bias + channels, inside, 0).to(
        tl.float32
    )
    rate, beta = tl.exp(tl.load(A_log + head).to(tl.float32)), tl.sigmoid(tl.load(b + task).to(tl.float32))
    decay = tl.exp(-rate * softplus(gate) if BOUND is None else BOUND * tl.sigmoid(rate * gate))
    places, within = states + (task * DIM + own[:, None]) * DIM + own, inside[:, None] & inside
    state = tl.load(places, within, 0) * decay[:, None]
    state += key[:, None] * (beta * (value - tl.sum(state * key[:, None], 0)))
    tl.debug_barrier()
    tl.store(places, state, within & is_real)
    tl.store(out + task * DIM + own, tl.sum(state * query[:, None], 0), inside)


def rounded_delta_rule(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor) -> Any:
    """In bf16, as the released code runs it, and with the library's own backward pass."""
    try:
        from fla.ops.kda import chunk_kda
    except ImportError as error:
        raise ImportError(f"flash-linear-attention cannot be imported: {error}") from error
    inputs = {"q": q.bfloat16(), "k": k.bfloat16(), "v": v.bfloat16(), "g": decay.clamp(min=LEAST_DECAY).log()}
    output, state = chunk_kda(**inputs, beta=beta, scale=1.0, initial_state=state, output_final_state=True)
    return output.float(), state
