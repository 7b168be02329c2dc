"""Norms, attention residuals, and the ops that take one value at a time."""

from array import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from . import cpu_launch as launch
from . import cpu_math as math
from . import cpu_runtime as runtime

floats, helper, read, write, from_bits = runtime.floats, runtime.helper, runtime.read, runtime.write, runtime.from_bits
ZERO, ONE, expect = math.ZERO, math.ONE, launch.expect
SPAN = 1024  # values that an elementwise kernel holds at a time
CLEAR, COPY, ADD, GATE, ACTIVATE = range(5)


def as_rows(x: Tensor) -> Tensor:
    """A matrix whose rows are contiguous, though they may lie apart."""
    rows = x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def rms_norm(x: Tensor, weight: Tensor | float, eps: float) -> Tensor:
    columns, out = x.shape[-1], launch.empty(x.shape, x.dtype)
    rows, pitch = (x, columns) if x.is_contiguous() else ((rows := as_rows(x)), rows.stride(0))
    weights, factor = (weight.contiguous(), 1.0) if isinstance(weight, Tensor) else (None, float(weight))
    if weights is not None:
        expect(weights, columns)
    sizes = (x.numel() // columns, columns, float(eps))
    normalise(launch.parts_for(x.numel()), 2 * columns, rows, pitch, weights, factor, out, *sizes)
    return out


@helper
def inverse_rms(line: int, count: int, eps: int) -> np.float32:
    return ONE / np.sqrt(math.dot(line, line, count) / np.float32(count) + from_bits(eps))


@launch.Worker
def normalise(
    part: int, parts: int, line: int, x: int, pitch: int, weight: int, factor: int, out: int, rows: int, columns: int,
    eps: int,
) -> None:  # fmt: skip
    values, weights = floats(line), floats(line + 4 * columns)
    if weight:
        read(weight, 0, columns, line + 4 * columns)
    else:
        for i in range(columns):
            weights[i] = from_bits(factor)
    for row in runtime.share(part, parts, rows):
        read(x, row * pitch, columns, line)
        scale = inverse_rms(line, columns, eps)
        for i in range(columns):
            values[i] *= scale * weights[i]
        write(line, columns, out, row * columns)


def mix_residuals(candidates: Sequence[Tensor], norm_weight: Tensor, query: Tensor, eps: float) -> Tensor:
    candidates, out = [x.contiguous() for x in candidates], launch.empty(candidates[-1].shape, candidates[-1].dtype)
    for candidate in candidates:
        expect(candidate, *out.shape)
    expect(norm_weight, columns := out.shape[-1])
    expect(query, 1, columns)
    tensors = (array("q", map(launch.word, candidates)), norm_weight.contiguous(), query.contiguous(), out)
    sizes = (len(candidates), out.numel() // columns, columns, float(eps))
    mix(min(sizes[1], launch.parts_for(out.numel() * len(candidates))) or 1, 3 * columns, *tensors, *sizes)
    return out


@launch.Worker
def mix(
    part: int, parts: int, line: int, table: int, norm_weight: int, query: int, out: int, count: int, rows: int,
    columns: int, eps: int,
) -> None:  # fmt: skip
    """A running softmax, so that each candidate is read once."""
    mixed, probe = line + 4 * columns, line + 8 * columns
    candidates, values, totals = runtime.integers(table), floats(line), floats(mixed)
    read(norm_weight, 0, columns, line)
    read(query, 0, columns, probe)
    for i in range(columns):
        floats(probe)[i] *= values[i]
    for row in runtime.share(part, parts, rows):
        best, mass = math.LOWEST, ZERO
        runtime.clear(mixed, columns)
        for candidate in range(count):
            read(candidates[candidate], row * columns, columns, line)
            score = math.dot(line, probe, columns) * inverse_rms(line, columns, eps)
            top = max(best, score)
            old, new = mass * math.falling(best - top), math.falling(score - top)
            best, mass = top, old + new
            old, new = old / mass, new / mass
            for i in range(columns):
                totals[i] = old * totals[i] + new * values[i]
        write(mixed, columns, out, row * columns)


def elementwise(operation: int, dtype: torch.dtype, a: Tensor, b: Tensor | None = None, *limits: float) -> Tensor:
    if b is not None:
        expect(b := b.contiguous(), *a.shape)
    out, work = launch.empty(a.shape, dtype), a.numel() * (4 if operation >= GATE else 1)
    combine(launch.parts_for(work), 2 * SPAN, operation, a.contiguous(), b, out, a.numel(), *(limits or (0, 0)))
    return out


def float_zeros(like: Tensor) -> Tensor:
    return elementwise(CLEAR, torch.float32, like)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return elementwise(COPY, dtype, x)


def add(a: Tensor, b: Tensor) -> Tensor:
    return elementwise(ADD, a.dtype if a.dtype == b.dtype else torch.float32, a, b)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return elementwise(GATE, gate.dtype, gate, x)


def gated_activation(gate: Tensor, up: Tensor, gate_limit: float | None, up_limit: float | None) -> Tensor:
    return elementwise(ACTIVATE, gate.dtype, gate, up, float(gate_limit or 0), float(up_limit or 0))


@helper
def cap(line: int, count: int, limit: np.float32) -> None:
    """A limit of 0 stands for none."""
    values, inverse = floats(line), ONE / limit
    if limit != ZERO:
        for i in range(count):
            values[i] = limit * math.tanh(values[i] * inverse)


@launch.Worker
def combine(
    part: int, parts: int, line: int, operation: int, a: int, b: int, out: int, length: int, a_limit: int, b_limit: int
) -> None:
    other = line + 4 * SPAN
    firsts, results = floats(other), floats(line)
    for span in runtime.share(part, parts, (length + SPAN - 1) // SPAN):
        start, count = span * SPAN, min(SPAN, length - span * SPAN)
        if operation == CLEAR:
            runtime.clear(line, count)
        else:
            read(b if b else a, start, count, line)
        if b:
            read(a, start, count, other)
        if operation == ADD:
            math.add_scaled(line, ONE, other, count)
        if operation >= GATE:
            cap(line, count, from_bits(b_limit))
            for i in range(count):
                results[i] *= math.sigmoid(firsts[i])
        if operation == ACTIVATE:
            cap(other, count, from_bits(a_limit))
            for i in range(count):
                results[i] *= firsts[i]
        write(line, count, out, start)
