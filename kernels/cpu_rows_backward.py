"""The gradients of norms, activations and the sum of the experts' outputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import cpu_launch as launch
from . import cpu_math as math
from . import cpu_rows as rows
from . import cpu_runtime as runtime

floats, read, write, from_bits, ZERO, ONE = (
    runtime.floats,
    runtime.read,
    runtime.write,
    runtime.from_bits,
    math.ZERO,
    math.ONE,
)
SPAN, PARTIAL_SUMS = rows.SPAN, 16  # a fixed number, so that a weight's gradient does not depend on the threads


def rms_norm_backward(grads: Sequence[Tensor], x: Tensor, weight: Tensor | float, eps: float) -> Sequence[Tensor]:
    columns = x.shape[-1]
    weights = (
        weight.float().contiguous()
        if isinstance(weight, Tensor)
        else x.new_full((columns,), weight, dtype=torch.float32)
    )
    d_x, d_weight = launch.empty(x.shape, x.dtype), launch.empty((PARTIAL_SUMS, columns), torch.float32)
    inputs = (grads[0].contiguous(), x.contiguous(), weights)
    unnormalise(PARTIAL_SUMS, 2 * columns, *inputs, d_x, d_weight, x.numel() // columns, columns, float(eps))
    return d_x, d_weight.sum(0)


@launch.Worker
def unnormalise(
    part: int, parts: int, line: int, grad: int, x: int, weight: int, d_x: int, d_weight: int, height: int,
    columns: int, eps: int,
) -> None:  # fmt: skip
    other, own = line + 4 * columns, d_weight + 4 * part * columns
    values, slopes = floats(line), floats(other)
    runtime.clear(own, columns)
    for row in runtime.share(part, parts, height):
        read(x, row * columns, columns, line)
        read(grad, row * columns, columns, other)
        scale = rows.inverse_rms(line, columns, eps)
        for i in range(columns):
            values[i] *= scale
        math.add_products(own, line, other, columns)
        for i in range(columns):
            slopes[i] *= floats(weight)[i] * scale
        math.add_scaled(other, -math.dot(line, other, columns) / math.f32(columns), line, columns)
        write(other, columns, d_x, row * columns)


def gated_activation_backward(
    grads: Sequence[Tensor], gate: Tensor, up: Tensor, *limits: float | None
) -> Sequence[Tensor]:
    return gate_slopes(grads[0], gate, up, 1, *(float(limit or 0) for limit in limits))


def sigmoid_gate_backward(grads: Sequence[Tensor], x: Tensor, gate: Tensor) -> Sequence[Tensor]:
    return gate_slopes(grads[0], gate, x, 0, 0, 0)[::-1]


def gate_slopes(grad: Tensor, gate: Tensor, up: Tensor, *options: float) -> Sequence[Tensor]:
    results, inputs = [launch.empty(x.shape, x.dtype) for x in (gate, up)], (x.contiguous() for x in (grad, gate, up))
    ungate(launch.parts_for(4 * gate.numel()), 4 * SPAN, *inputs, *results, gate.numel(), *options)
    return results


@launch.Worker
def ungate(
    part: int, parts: int, line: int, grad: int, gate: int, up: int, d_gate: int, d_up: int, length: int,
    has_factor: int, gate_limit: int, up_limit: int,
) -> None:  # fmt: skip
    """Of `factor * sigmoid(gate) * capped(up)`, where the factor is the capped gate, or 1."""
    gates, ups, factors, grads = line, line + 4 * SPAN, line + 8 * SPAN, line + 12 * SPAN
    gate_curve = ONE / from_bits(gate_limit) ** 2 if gate_limit else ZERO
    up_curve, is_linear = ONE / from_bits(up_limit) ** 2 if up_limit else ZERO, math.f32(has_factor)
    for span in runtime.share(part, parts, (length + SPAN - 1) // SPAN):
        start, count = span * SPAN, min(SPAN, length - span * SPAN)
        read(gate, start, count, gates)
        read(gate, start, count, factors)
        read(up, start, count, ups)
        read(grad, start, count, grads)
        rows.cap(factors, count, from_bits(gate_limit))
        rows.cap(ups, count, from_bits(up_limit))
        for i in range(count):
            opening, value = math.sigmoid(floats(gates)[i]), floats(ups)[i]
            factor, slope = floats(factors)[i] if has_factor else ONE, floats(grads)[i] * opening
            floats(gates)[i] = (
                slope * value * (is_linear * (ONE - factor * factor * gate_curve) + factor * (ONE - opening))
            )
            floats(ups)[i] = slope * factor * (ONE - value * value * up_curve)
        write(gates, count, d_gate, start)
        write(ups, count, d_up, start)


def add_choices_backward(
    grads: Sequence[Tensor], total: Tensor, outputs: Tensor, weights: Tensor, order: Tensor
) -> Sequence[Tensor]:
    d_outputs, d_weights = (
        launch.empty(outputs.shape, outputs.dtype),
        weights.new_zeros(weights.shape, dtype=torch.float32),
    )
    inputs = (grads[0].float().contiguous(), outputs.contiguous(), weights.float().contiguous())
    sizes, choices = (*outputs.shape, weights.shape[1]), launch.indices(order, weights.numel())
    spread(launch.parts_for(outputs.numel()), outputs.shape[1], *inputs, choices, d_outputs, d_weights, *sizes)
    return grads[0], d_outputs, d_weights


@launch.Worker
def spread(
    part: int, parts: int, line: int, grad: int, outputs: int, weights: int, order: int, d_outputs: int, d_weights: int,
    height: int, columns: int, top_k: int,
) -> None:  # fmt: skip
    for row in runtime.share(part, parts, height):
        choice = runtime.integers(order)[row]
        given = grad + 4 * (choice // top_k) * columns
        read(outputs, row * columns, columns, line)
        floats(d_weights)[choice] = math.dot(line, given, columns)
        runtime.clear(line, columns)
        math.add_scaled(line, floats(weights)[choice], given, columns)
        write(line, columns, d_outputs, row * columns)
