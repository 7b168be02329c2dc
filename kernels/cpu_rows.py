"""Norms, attention residuals, and the ops that take one value at a time.

Each worker reads a row, or a span of a flat tensor, into its scratch memory as float32. It computes there in plain
loops, which LLVM vectorizes, and rounds once as it writes the result.
"""

from array import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .cpu_launch import Worker, empty, encode_argument, expect_shape, parts_for
from .cpu_math import NEGATIVE_INFINITY, ONE, ZERO, add_scaled, dot, exp_neg_abs, sigmoid, tanh
from .cpu_runtime import as_f32, as_i64, clear_floats, float_from_bits, helper, part_range, read_floats, write_floats

SPAN = 1024  # An elementwise worker holds this many values at a time.

# These are the elementwise operations. Those from SIGMOID_GATE on multiply by a sigmoid.
CLEAR, COPY, ADD, SIGMOID_GATE, GATED_ACTIVATION = range(5)
NO_LIMIT = 0  # As the bits of a float, this is 0.0 too.


def as_rows(x: Tensor) -> Tensor:
    """Return `x` as a matrix whose rows are contiguous, though they may lie apart."""
    rows = x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


# Norms


def rms_norm(x: Tensor, weight: Tensor | float, eps: float) -> Tensor:
    return normalize(x, weight, None, eps)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    expect_shape(bias, x.shape[-1])
    return normalize(x, weight, bias.contiguous(), eps)


def normalize(x: Tensor, weight: Tensor | float, bias: Tensor | None, eps: float) -> Tensor:
    """Do `layer_norm` if there is a bias, and otherwise `rms_norm`."""
    columns = x.shape[-1]
    out = empty(x.shape, x.dtype)
    row_stride = columns
    if not x.is_contiguous():
        x = as_rows(x)
        row_stride = x.stride(0)
    if isinstance(weight, Tensor):
        vector_weight = weight.contiguous()
        scalar_weight = 1.0
        expect_shape(vector_weight, columns)
    else:
        vector_weight = None
        scalar_weight = float(weight)
    sizes = (x.numel() // columns, columns, float(eps))
    norm_worker(parts_for(x.numel()), 3 * columns, x, row_stride, vector_weight, scalar_weight, bias, out, *sizes)
    return out


@helper
def subtract_mean(values: int, count: int) -> None:
    row = as_f32(values)
    total = ZERO
    for i in range(count):
        total += row[i]
    mean = total / np.float32(count)
    for i in range(count):
        row[i] -= mean


@helper
def inverse_rms(values: int, count: int, eps_bits: int) -> np.float32:
    return ONE / np.sqrt(dot(values, values, count) / np.float32(count) + float_from_bits(eps_bits))


@Worker
def norm_worker(
    part: int,
    num_parts: int,
    scratch: int,
    x: int,
    row_stride: int,
    vector_weight: int,
    scalar_weight_bits: int,
    bias: int,
    out: int,
    rows: int,
    columns: int,
    eps_bits: int,
) -> None:
    """`scratch` holds a row, the weights, and any bias."""
    values = as_f32(scratch)
    weights = as_f32(scratch + 4 * columns)
    if vector_weight:
        read_floats(vector_weight, 0, columns, scratch + 4 * columns)
    else:
        for i in range(columns):
            weights[i] = float_from_bits(scalar_weight_bits)
    if bias:
        read_floats(bias, 0, columns, scratch + 8 * columns)
    for row in part_range(part, num_parts, rows):
        read_floats(x, row * row_stride, columns, scratch)
        if bias:
            subtract_mean(scratch, columns)
        scale = inverse_rms(scratch, columns, eps_bits)
        for i in range(columns):
            values[i] *= scale * weights[i]
        if bias:
            add_scaled(scratch, ONE, scratch + 8 * columns, columns)
        write_floats(scratch, columns, out, row * columns)


# Attention residuals


def mix_residuals(candidates: Sequence[Tensor], norm_weight: Tensor, query: Tensor, eps: float) -> Tensor:
    """Average the candidates, by the softmax of each one's normalized product with `query [1, columns]`."""
    candidates = [x.contiguous() for x in candidates]
    out = empty(candidates[-1].shape, candidates[-1].dtype)
    for candidate in candidates:
        expect_shape(candidate, *out.shape)
    columns = out.shape[-1]
    expect_shape(norm_weight, columns)
    expect_shape(query, 1, columns)
    rows = out.numel() // columns
    num_parts = min(rows, parts_for(out.numel() * len(candidates))) or 1
    buffers = (array("q", map(encode_argument, candidates)), norm_weight.contiguous(), query.contiguous(), out)
    mix_residuals_worker(num_parts, 3 * columns, *buffers, len(candidates), rows, columns, float(eps))
    return out


@Worker
def mix_residuals_worker(
    part: int,
    num_parts: int,
    scratch: int,
    candidate_table: int,
    norm_weight: int,
    query: int,
    out: int,
    num_candidates: int,
    rows: int,
    columns: int,
    eps_bits: int,
) -> None:
    """This keeps a running softmax, so that each candidate is read once.

    `scratch` holds a candidate's row, the average so far, and the query times the norm's weight.
    """
    mixed = scratch + 4 * columns
    weighted_query = scratch + 8 * columns
    candidates = as_i64(candidate_table)
    values = as_f32(scratch)
    averages = as_f32(mixed)
    read_floats(norm_weight, 0, columns, scratch)
    read_floats(query, 0, columns, weighted_query)
    for i in range(columns):
        as_f32(weighted_query)[i] *= values[i]

    for row in part_range(part, num_parts, rows):
        max_score = NEGATIVE_INFINITY
        weight_sum = ZERO
        clear_floats(mixed, columns)
        for candidate in range(num_candidates):
            read_floats(candidates[candidate], row * columns, columns, scratch)
            score = dot(scratch, weighted_query, columns) * inverse_rms(scratch, columns, eps_bits)
            new_max_score = max(max_score, score)
            old_weight = weight_sum * exp_neg_abs(max_score - new_max_score)
            new_weight = exp_neg_abs(score - new_max_score)
            max_score = new_max_score
            weight_sum = old_weight + new_weight
            old_share = old_weight / weight_sum
            new_share = new_weight / weight_sum
            for i in range(columns):
                averages[i] = old_share * averages[i] + new_share * values[i]
        write_floats(mixed, columns, out, row * columns)


# Elementwise ops


def float_zeros(like: Tensor) -> Tensor:
    return elementwise(CLEAR, torch.float32, like)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return elementwise(COPY, dtype, x)


def add(a: Tensor, b: Tensor) -> Tensor:
    return elementwise(ADD, a.dtype if a.dtype == b.dtype else torch.float32, a, b)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return elementwise(SIGMOID_GATE, gate.dtype, gate, x)


def gated_activation(gate: Tensor, up: Tensor, gate_limit: float | None, up_limit: float | None) -> Tensor:
    return elementwise(
        GATED_ACTIVATION, gate.dtype, gate, up, float(gate_limit or NO_LIMIT), float(up_limit or NO_LIMIT)
    )


def elementwise(
    operation: int,
    dtype: torch.dtype,
    a: Tensor,
    b: Tensor | None = None,
    a_limit: float = NO_LIMIT,
    b_limit: float = NO_LIMIT,
) -> Tensor:
    """Run one of the operations on tensors of the same shape. For those with a gate, `a` is the gate."""
    if b is not None:
        b = b.contiguous()
        expect_shape(b, *a.shape)
    out = empty(a.shape, dtype)
    length = a.numel()
    cost = 4 * length if operation >= SIGMOID_GATE else length
    elementwise_worker(parts_for(cost), 2 * SPAN, operation, a.contiguous(), b, out, length, a_limit, b_limit)
    return out


@helper
def soft_cap(address: int, count: int, limit: np.float32) -> None:
    """Replace each value with `limit * tanh(value / limit)`. A limit of 0 stands for none."""
    values = as_f32(address)
    inverse_limit = ONE / limit
    if limit != ZERO:
        for i in range(count):
            values[i] = limit * tanh(values[i] * inverse_limit)


@Worker
def elementwise_worker(
    part: int,
    num_parts: int,
    scratch: int,
    operation: int,
    a: int,
    b: int,
    out: int,
    length: int,
    a_limit_bits: int,
    b_limit_bits: int,
) -> None:
    """`scratch` holds a span of results, which start as the last operand. With two operands, a span of `a` follows."""
    a_buffer = scratch + 4 * SPAN
    a_values = as_f32(a_buffer)
    results = as_f32(scratch)
    for span in part_range(part, num_parts, (length + SPAN - 1) // SPAN):
        start = span * SPAN
        count = min(SPAN, length - start)
        if operation == CLEAR:
            clear_floats(scratch, count)
        else:
            read_floats(b if b else a, start, count, scratch)
        if b:
            read_floats(a, start, count, a_buffer)

        if operation == ADD:
            add_scaled(scratch, ONE, a_buffer, count)
        if operation >= SIGMOID_GATE:
            soft_cap(scratch, count, float_from_bits(b_limit_bits))
            for i in range(count):
                results[i] *= sigmoid(a_values[i])
        if operation == GATED_ACTIVATION:
            soft_cap(a_buffer, count, float_from_bits(a_limit_bits))
            for i in range(count):
                results[i] *= a_values[i]
        write_floats(scratch, count, out, start)
