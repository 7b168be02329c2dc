"""The gradients of norms, activations and the sum of the experts' outputs.

Each function takes the gradients of an op's outputs and then the op's own arguments, and returns the gradients of its
first arguments. As in `cpu_rows`, a worker computes in float32, on a row or a span in its scratch memory.
"""

from collections.abc import Sequence

import torch
from numpy import float32 as f32
from torch import Tensor

from .cpu_launch import Worker, checked_indices, empty, parts_for
from .cpu_math import ONE, ZERO, add_products, add_scaled, dot, sigmoid
from .cpu_rows import NO_LIMIT, SPAN, inverse_rms, soft_cap
from .cpu_runtime import as_f32, as_i64, clear_floats, float_from_bits, part_range, read_floats, write_floats

NORM_PARTS = 16  # This number is fixed, so that a weight's gradient does not depend on the number of threads.


def rms_norm_backward(grads: Sequence[Tensor], x: Tensor, weight: Tensor | float, eps: float) -> Sequence[Tensor]:
    columns = x.shape[-1]
    if isinstance(weight, Tensor):
        weight = weight.float().contiguous()
    else:
        weight = x.new_full((columns,), weight, dtype=torch.float32)
    grad_x = empty(x.shape, x.dtype)
    grad_weight_parts = empty((NORM_PARTS, columns), torch.float32)
    tensors = (grads[0].contiguous(), x.contiguous(), weight, grad_x, grad_weight_parts)
    rms_norm_backward_worker(NORM_PARTS, 2 * columns, *tensors, x.numel() // columns, columns, float(eps))
    return grad_x, grad_weight_parts.sum(0)


@Worker
def rms_norm_backward_worker(
    part: int,
    num_parts: int,
    scratch: int,
    grad_out: int,
    x: int,
    weight: int,
    grad_x: int,
    grad_weight_parts: int,
    rows: int,
    columns: int,
    eps_bits: int,
) -> None:
    """`scratch` holds a normalized row, and then its gradient."""
    grad_buffer = scratch + 4 * columns
    grad_weight = grad_weight_parts + 4 * part * columns
    values = as_f32(scratch)
    grads = as_f32(grad_buffer)
    clear_floats(grad_weight, columns)
    for row in part_range(part, num_parts, rows):
        read_floats(x, row * columns, columns, scratch)
        read_floats(grad_out, row * columns, columns, grad_buffer)
        scale = inverse_rms(scratch, columns, eps_bits)
        for i in range(columns):
            values[i] *= scale
        add_products(grad_weight, scratch, grad_buffer, columns)
        for i in range(columns):
            grads[i] *= as_f32(weight)[i] * scale
        # The norm ignores a row's length, so the gradient loses its component along the row.
        add_scaled(grad_buffer, -dot(scratch, grad_buffer, columns) / f32(columns), scratch, columns)
        write_floats(grad_buffer, columns, grad_x, row * columns)


def gated_activation_backward(
    grads: Sequence[Tensor], gate: Tensor, up: Tensor, gate_limit: float | None, up_limit: float | None
) -> Sequence[Tensor]:
    return gate_backward(grads[0], gate, up, True, float(gate_limit or NO_LIMIT), float(up_limit or NO_LIMIT))


def sigmoid_gate_backward(grads: Sequence[Tensor], x: Tensor, gate: Tensor) -> Sequence[Tensor]:
    grad_gate, grad_x = gate_backward(grads[0], gate, x, False, NO_LIMIT, NO_LIMIT)
    return grad_x, grad_gate


def gate_backward(
    grad_out: Tensor, gate: Tensor, up: Tensor, is_silu: bool, gate_limit: float, up_limit: float
) -> tuple[Tensor, Tensor]:
    """Differentiate `factor * sigmoid(gate) * soft_cap(up)`. The factor is `soft_cap(gate)` for SiLU, or else 1."""
    grad_gate = empty(gate.shape, gate.dtype)
    grad_up = empty(up.shape, up.dtype)
    tensors = (grad_out.contiguous(), gate.contiguous(), up.contiguous(), grad_gate, grad_up)
    gate_backward_worker(parts_for(4 * gate.numel()), 4 * SPAN, *tensors, gate.numel(), is_silu, gate_limit, up_limit)
    return grad_gate, grad_up


@Worker
def gate_backward_worker(
    part: int,
    num_parts: int,
    scratch: int,
    grad_out: int,
    gate: int,
    up: int,
    grad_gate: int,
    grad_up: int,
    length: int,
    is_silu: int,
    gate_limit_bits: int,
    up_limit_bits: int,
) -> None:
    """`scratch` holds four spans. The gradients are written over the first two."""
    gates = scratch
    ups = scratch + 4 * SPAN
    factors = scratch + 8 * SPAN
    grads = scratch + 12 * SPAN
    # The derivative of a soft cap is `1 - capped² * curvature`.
    gate_curvature = ONE / float_from_bits(gate_limit_bits) ** 2 if gate_limit_bits else ZERO
    up_curvature = ONE / float_from_bits(up_limit_bits) ** 2 if up_limit_bits else ZERO
    uncapped_slope = f32(is_silu)  # This is the factor's derivative before its cap, which is 1 or 0.

    for span in part_range(part, num_parts, (length + SPAN - 1) // SPAN):
        start = span * SPAN
        count = min(SPAN, length - start)
        read_floats(gate, start, count, gates)
        read_floats(gate, start, count, factors)
        read_floats(up, start, count, ups)
        read_floats(grad_out, start, count, grads)
        soft_cap(factors, count, float_from_bits(gate_limit_bits))
        soft_cap(ups, count, float_from_bits(up_limit_bits))
        for i in range(count):
            gate_sigmoid = sigmoid(as_f32(gates)[i])
            capped_up = as_f32(ups)[i]
            factor = as_f32(factors)[i] if is_silu else ONE
            gated_grad = as_f32(grads)[i] * gate_sigmoid
            grad_factor = gated_grad * capped_up
            factor_slope = uncapped_slope * (ONE - factor * factor * gate_curvature)
            as_f32(gates)[i] = grad_factor * (factor_slope + factor * (ONE - gate_sigmoid))
            as_f32(ups)[i] = gated_grad * factor * (ONE - capped_up * capped_up * up_curvature)
        write_floats(gates, count, grad_gate, start)
        write_floats(ups, count, grad_up, start)


def add_choices_backward(
    grads: Sequence[Tensor], total: Tensor, outputs: Tensor, weights: Tensor, order: Tensor
) -> Sequence[Tensor]:
    (grad_total,) = grads
    rows, columns = outputs.shape
    top_k = weights.shape[1]
    grad_outputs = empty(outputs.shape, outputs.dtype)
    grad_weights = weights.new_zeros(weights.shape, dtype=torch.float32)  # `order` may leave out some choices.
    order = checked_indices(order, weights.numel())
    inputs = (grad_total.float().contiguous(), outputs.contiguous(), weights.float().contiguous(), order)
    num_parts = parts_for(outputs.numel())
    add_choices_backward_worker(num_parts, columns, *inputs, grad_outputs, grad_weights, rows, columns, top_k)
    return grad_total, grad_outputs, grad_weights


@Worker
def add_choices_backward_worker(
    part: int,
    num_parts: int,
    scratch: int,
    grad_total: int,
    outputs: int,
    weights: int,
    order: int,
    grad_outputs: int,
    grad_weights: int,
    rows: int,
    columns: int,
    top_k: int,
) -> None:
    for row in part_range(part, num_parts, rows):
        choice = as_i64(order)[row]
        token_grad = grad_total + 4 * (choice // top_k) * columns
        read_floats(outputs, row * columns, columns, scratch)
        as_f32(grad_weights)[choice] = dot(scratch, token_grad, columns)
        clear_floats(scratch, columns)
        add_scaled(scratch, as_f32(weights)[choice], token_grad, columns)
        write_floats(scratch, columns, grad_outputs, row * columns)
