"""The ops that work on each token's row by itself: norms, attention residuals and activations.

All tensors are contiguous, and count as `[rows, width]`. Each input is read once, and the arithmetic is in float32.
For the ops that sum along a row, a program keeps whole rows in registers. The others divide the values freely.
"""

from collections.abc import Sequence
from types import NotImplementedType
from typing import Any

import torch
from torch import Tensor

from .triton_launch import block_size, check_tensor, launch, tl, triton
from .triton_math import situ

MIN_PROGRAM_VALUES = 1024  # A program takes at least so many values, so narrow rows share one.
MAX_ROW_WIDTH = 16384  # A row must fit in one program's registers.
VALUES_PER_WARP = 256
MAX_WARPS = 16


# Ops that sum along a row


def launch_by_rows(kernel: triton.JITFunction, out: Tensor, *args: Any) -> Tensor:
    """Fill `out` with a kernel whose programs take whole rows, and return it."""
    width = out.shape[-1]
    num_rows = out.numel() // width
    block_width = block_size(width)
    block_rows = max(1, MIN_PROGRAM_VALUES // block_width)
    launch(
        kernel,
        (triton.cdiv(num_rows, block_rows),),
        out,
        *args,
        num_rows,
        WIDTH=width,
        BLOCK_ROWS=block_rows,
        BLOCK_WIDTH=block_width,
        num_warps=min(MAX_WARPS, block_rows * block_width // VALUES_PER_WARP),
    )
    return out


@triton.jit
def find_rows(num_rows: int, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_WIDTH: tl.constexpr) -> tuple:
    """Return this program's offsets and their mask, both `[BLOCK_ROWS, BLOCK_WIDTH]`, and its columns."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.arange(0, BLOCK_WIDTH)[None, :]
    offsets = rows * WIDTH + columns
    mask = (rows < num_rows) & (columns < WIDTH)
    return offsets, mask, columns


@triton.jit
def inverse_rms(x: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    """Return `1 / sqrt(mean(x²) + eps)` for each row, as `[rows, 1]`."""
    return tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / WIDTH + eps)


def rms_norm(x: Tensor, weight: Tensor | float, eps: float) -> Tensor | NotImplementedType:
    return rms_norm_as(x, weight, eps, x.dtype)


def rms_norm_as(x: Tensor, weight: Tensor | float, eps: float, dtype: torch.dtype) -> Tensor | NotImplementedType:
    width = x.shape[-1]
    if width > MAX_ROW_WIDTH:
        return NotImplemented
    out = x.new_empty(x.shape, dtype=dtype)
    if not isinstance(weight, Tensor):
        return launch_by_rows(rms_norm_kernel, out, x.contiguous(), None, weight, eps)
    check_tensor(weight, (width,), x.device)
    return launch_by_rows(rms_norm_kernel, out, x.contiguous(), weight.contiguous(), 1.0, eps)


@triton.jit(do_not_specialize=["num_rows"])
def rms_norm_kernel(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,  # [WIDTH], or None if `scale` is the whole weight
    scale: float,
    eps: float,
    num_rows: int,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    offsets, mask, columns = find_rows(num_rows, WIDTH, BLOCK_ROWS, BLOCK_WIDTH)
    x = tl.load(x_ptr + offsets, mask=mask, other=0).to(tl.float32)
    x *= inverse_rms(x, eps, WIDTH) * scale
    if weight_ptr is not None:
        x *= tl.load(weight_ptr + columns, mask=columns < WIDTH, other=0).to(tl.float32)
    tl.store(out_ptr + offsets, x, mask=mask)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor | NotImplementedType:
    width = x.shape[-1]
    if width > MAX_ROW_WIDTH:
        return NotImplemented
    check_tensor(weight, (width,), x.device)
    check_tensor(bias, (width,), x.device)
    out = x.new_empty(x.shape)
    return launch_by_rows(layer_norm_kernel, out, x.contiguous(), weight.contiguous(), bias.contiguous(), eps)


@triton.jit(do_not_specialize=["num_rows"])
def layer_norm_kernel(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    eps: float,
    num_rows: int,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    offsets, mask, columns = find_rows(num_rows, WIDTH, BLOCK_ROWS, BLOCK_WIDTH)
    x = tl.load(x_ptr + offsets, mask=mask, other=0).to(tl.float32)
    x = tl.where(mask, x - tl.sum(x, axis=1, keep_dims=True) / WIDTH, 0)
    weight = tl.load(weight_ptr + columns, mask=columns < WIDTH, other=0).to(tl.float32)
    bias = tl.load(bias_ptr + columns, mask=columns < WIDTH, other=0).to(tl.float32)
    tl.store(out_ptr + offsets, x * inverse_rms(x, eps, WIDTH) * weight + bias, mask=mask)


def mix_residuals(
    candidates: Sequence[Tensor], norm_weight: Tensor, query: Tensor, eps: float
) -> Tensor | NotImplementedType:
    result = read_residuals(candidates, None, norm_weight, query, eps, None, 0.0)
    return result if result is NotImplemented else result[0]


def read_residuals(
    candidates: Sequence[Tensor],
    update: Tensor | None,
    norm_weight: Tensor,
    query: Tensor,
    eps: float,
    output_weight: Tensor | None,
    output_eps: float,
) -> tuple[Tensor, Tensor] | NotImplementedType:
    """Without `output_weight`, the mix is not normalized."""
    last = candidates[-1]
    width = last.shape[-1]
    if width > MAX_ROW_WIDTH:
        return NotImplemented
    check_tensor(norm_weight, (width,), last.device)
    check_tensor(query, (1, width), last.device)
    for candidate in candidates:
        check_tensor(candidate, last.shape, last.device)
    if output_weight is not None:
        check_tensor(output_weight, (width,), last.device)
        output_weight = output_weight.contiguous()
    running_sum = last
    if update is not None:
        check_tensor(update, last.shape, last.device)
        update = update.contiguous()
        running_sum = last.new_empty(last.shape, dtype=torch.promote_types(last.dtype, update.dtype))
    out = launch_by_rows(
        mix_residuals_kernel,
        running_sum.new_empty(last.shape),
        tuple(candidate.to(running_sum.dtype).contiguous() for candidate in candidates),
        update,
        None if update is None else running_sum,
        norm_weight.contiguous(),
        query.contiguous(),
        eps,
        output_weight,
        output_eps,
        len(candidates) - 1,
    )
    return out, running_sum


@triton.jit(do_not_specialize=["num_rows"])
def mix_residuals_kernel(
    out_ptr: tl.tensor,
    candidate_ptrs: tl.tuple,  # The finished blocks, and then the running sum
    update_ptr: tl.tensor,  # What is first added to the running sum, or None
    new_sum_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    query_ptr: tl.tensor,
    eps: float,
    output_weight_ptr: tl.tensor,  # The weight of a norm of the mix, or None
    output_eps: float,
    NUM_BLOCKS: tl.constexpr,
    num_rows: int,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """Weight the candidates by a running softmax, so that each is read only once."""
    offsets, mask, columns = find_rows(num_rows, WIDTH, BLOCK_ROWS, BLOCK_WIDTH)
    query = tl.load(norm_weight_ptr + columns, mask=columns < WIDTH, other=0).to(tl.float32)
    query *= tl.load(query_ptr + columns, mask=columns < WIDTH, other=0).to(tl.float32)
    total = tl.load(candidate_ptrs[NUM_BLOCKS] + offsets, mask=mask, other=0).to(tl.float32)
    if update_ptr is not None:
        total += tl.load(update_ptr + offsets, mask=mask, other=0).to(tl.float32)
        tl.store(new_sum_ptr + offsets, total, mask=mask)
    weight_sum = tl.full((BLOCK_ROWS, 1), 1, tl.float32)
    max_score = tl.sum(total * query, axis=1, keep_dims=True) * inverse_rms(total, eps, WIDTH)

    # If this loop were unrolled, it would load all the candidates at once and spill registers.
    for index in range(NUM_BLOCKS):
        # A tuple takes only constant indices, so the pointer is found by comparing with each of them.
        candidate_ptr = candidate_ptrs[0]
        for constant_index in tl.static_range(1, NUM_BLOCKS):
            if index == constant_index:
                candidate_ptr = candidate_ptrs[constant_index]
        candidate = tl.load(candidate_ptr + offsets, mask=mask, other=0).to(tl.float32)
        score = tl.sum(candidate * query, axis=1, keep_dims=True) * inverse_rms(candidate, eps, WIDTH)

        new_max = tl.maximum(max_score, score)
        rescale = tl.exp(max_score - new_max)
        weight = tl.exp(score - new_max)
        total = total * rescale + candidate * weight
        weight_sum = weight_sum * rescale + weight
        max_score = new_max

    total /= weight_sum
    if output_weight_ptr is not None:
        total *= inverse_rms(total, output_eps, WIDTH)
        total *= tl.load(output_weight_ptr + columns, mask=columns < WIDTH, other=0).to(tl.float32)
    tl.store(out_ptr + offsets, total, mask=mask)


# Gates, which work value by value


def gated_activation(gate: Tensor, up: Tensor, gate_limit: float | None, up_limit: float | None) -> Tensor:
    return apply_gate(gate, up, is_situ=True, gate_limit=gate_limit, up_limit=up_limit)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return apply_gate(gate, x, is_situ=False)


def apply_gate(
    gate: Tensor, x: Tensor, is_situ: bool, gate_limit: float | None = None, up_limit: float | None = None
) -> Tensor:
    """Return `situ(gate, x)` or else `x * sigmoid(gate)`, in the gate's dtype."""
    check_tensor(x, gate.shape, gate.device)
    out = gate.new_empty(gate.shape)
    launch(
        gate_kernel,
        (triton.cdiv(out.numel(), MIN_PROGRAM_VALUES),),
        gate.contiguous(),
        x.contiguous(),
        out,
        out.numel(),
        IS_SITU=is_situ,
        GATE_LIMIT=gate_limit,
        UP_LIMIT=up_limit,
        BLOCK_VALUES=MIN_PROGRAM_VALUES,
    )
    return out


@triton.jit
def gate_kernel(
    gate_ptr: tl.tensor,
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_values: tl.tensor,
    IS_SITU: tl.constexpr,
    GATE_LIMIT: tl.constexpr,
    UP_LIMIT: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES)
    gate_ptrs = gate_ptr + offsets
    mask = offsets < num_values
    gate = tl.load(gate_ptrs, mask=mask, other=0).to(tl.float32)
    x = tl.load(x_ptr + offsets, mask=mask, other=0).to(tl.float32)
    out_ptrs = out_ptr + offsets
    if IS_SITU:
        out = situ(gate, x, GATE_LIMIT, UP_LIMIT)
    else:
        out = x * tl.sigmoid(gate)
    tl.store(out_ptrs, out, mask=mask)
