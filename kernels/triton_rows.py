"""The ops that work on each token's row by itself: norms, attention residuals, activations and the sum over experts.

All tensors are contiguous, and count as `[rows, width]`. Each input is read once, and the arithmetic is in float32.
For the two ops that sum along a row, a program keeps whole rows in registers. The others divide the values freely.
"""

from collections.abc import Sequence
from types import NotImplementedType
from typing import Any

import torch
from torch import Tensor

from .triton_launch import block_size, check_tensor, launch, tl, triton
from .triton_math import MIN_SCORE, situ

MIN_PROGRAM_VALUES = 1024  # A program takes at least so many values, so narrow rows share one.
MAX_ROW_WIDTH = 16384  # A row must fit in one program's registers.
VALUES_PER_WARP = 256
MAX_WARPS = 16
CHOICE_BLOCK_WIDTH = 256  # The columns that one program of `add_choices` takes.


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


def rms_norm(x: Tensor, weight: Tensor | float, eps: float) -> Tensor | NotImplementedType:
    width = x.shape[-1]
    if width > MAX_ROW_WIDTH:
        return NotImplemented
    out = x.new_empty(x.shape)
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
    mean_square = tl.sum(x * x, axis=1, keep_dims=True) / WIDTH
    x *= tl.rsqrt(mean_square + eps) * scale
    if weight_ptr is not None:
        x *= tl.load(weight_ptr + columns, mask=columns < WIDTH, other=0).to(tl.float32)
    tl.store(out_ptr + offsets, x, mask=mask)


def mix_residuals(
    candidates: Sequence[Tensor], norm_weight: Tensor, query: Tensor, eps: float
) -> Tensor | NotImplementedType:
    last = candidates[-1]
    width = last.shape[-1]
    if width > MAX_ROW_WIDTH:
        return NotImplemented
    check_tensor(norm_weight, (width,), last.device)
    check_tensor(query, (1, width), last.device)
    for candidate in candidates:
        check_tensor(candidate, last.shape, last.device)
    return launch_by_rows(
        mix_residuals_kernel,
        last.new_empty(last.shape),
        tuple(candidate.to(last.dtype).contiguous() for candidate in candidates),
        norm_weight.contiguous(),
        query.contiguous(),
        eps,
        len(candidates),
    )


@triton.jit(do_not_specialize=["num_rows"])
def mix_residuals_kernel(
    out_ptr: tl.tensor,
    candidate_ptrs: tl.tuple,
    norm_weight_ptr: tl.tensor,
    query_ptr: tl.tensor,
    eps: float,
    NUM_CANDIDATES: tl.constexpr,
    num_rows: int,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """Weight the candidates by a running softmax, so that each is read only once."""
    offsets, mask, columns = find_rows(num_rows, WIDTH, BLOCK_ROWS, BLOCK_WIDTH)
    query = tl.load(norm_weight_ptr + columns, mask=columns < WIDTH, other=0).to(tl.float32)
    query *= tl.load(query_ptr + columns, mask=columns < WIDTH, other=0).to(tl.float32)
    total = tl.zeros((BLOCK_ROWS, BLOCK_WIDTH), tl.float32)
    weight_sum = tl.zeros((BLOCK_ROWS, 1), tl.float32)
    max_score = tl.full((BLOCK_ROWS, 1), MIN_SCORE, tl.float32)

    # If this loop were unrolled, it would load all the candidates at once and spill registers.
    for index in range(NUM_CANDIDATES):
        # A tuple takes only constant indices, so the pointer is found by comparing with each of them.
        candidate_ptr = candidate_ptrs[0]
        for constant_index in tl.static_range(1, NUM_CANDIDATES):
            if index == constant_index:
                candidate_ptr = candidate_ptrs[constant_index]
        candidate = tl.load(candidate_ptr + offsets, mask=mask, other=0).to(tl.float32)
        product = tl.sum(candidate * query, axis=1)
        mean_square = tl.sum(candidate * candidate, axis=1) / WIDTH
        score = (product * tl.rsqrt(mean_square + eps))[:, None]

        new_max = tl.maximum(max_score, score)
        rescale = tl.exp(max_score - new_max)
        weight = tl.exp(score - new_max)
        total = total * rescale + candidate * weight
        weight_sum = weight_sum * rescale + weight
        max_score = new_max
    tl.store(out_ptr + offsets, total / weight_sum, mask=mask)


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


# The sum over a token's experts


def add_choices(total: Tensor, outputs: Tensor, weights: Tensor, order: Tensor) -> Tensor | NotImplementedType:
    """Let each token gather its own outputs. That needs no atomic sums, so the bits are the same on every run."""
    num_tokens, width = total.shape
    top_k = weights.shape[-1]
    # Only if `top_k` is 1 may `order` name a choice twice, and then it cannot be inverted.
    if top_k == 1 or not total.is_contiguous():
        return NotImplemented
    check_tensor(outputs, (len(order), width), total.device)
    check_tensor(weights, (num_tokens, top_k), total.device)
    output_rows = order.new_full((num_tokens * top_k,), -1)
    output_rows.scatter_(0, order, torch.arange(len(order), device=order.device))
    launch(
        add_choices_kernel,
        (num_tokens, triton.cdiv(width, CHOICE_BLOCK_WIDTH)),
        total,
        outputs.contiguous(),
        weights.contiguous(),
        output_rows,
        width,
        top_k,
        BLOCK_CHOICES=triton.next_power_of_2(top_k),
        BLOCK_WIDTH=CHOICE_BLOCK_WIDTH,
    )
    return total


@triton.jit
def add_choices_kernel(
    total_ptr: tl.tensor,  # [tokens, width]
    outputs_ptr: tl.tensor,  # [rows, width]
    weights_ptr: tl.tensor,  # [tokens, top_k]
    output_rows_ptr: tl.tensor,  # [tokens, top_k]: each choice's row of the outputs, or -1 if it has none
    width: int,
    top_k: int,
    BLOCK_CHOICES: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """Add the weighted outputs to one block of one token's columns."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    choices = tl.arange(0, BLOCK_CHOICES)
    rows = tl.load(output_rows_ptr + token * top_k + choices, mask=choices < top_k, other=-1)
    has_output = rows >= 0
    weights = tl.load(weights_ptr + token * top_k + choices, mask=has_output, other=0).to(tl.float32)
    output_ptrs = outputs_ptr + rows[:, None] * width + columns
    outputs = tl.load(output_ptrs, mask=has_output[:, None] & (columns < width), other=0)

    total_ptrs = total_ptr + token * width + columns
    total = tl.load(total_ptrs, mask=columns < width)
    tl.debug_barrier()  # Several threads may hold the same sum, and each must read it before any writes it.
    total += tl.sum(outputs.to(tl.float32) * weights[:, None], axis=0)
    tl.store(total_ptrs, total, mask=columns < width)
