"""Kernels that work along rows: norms, SiTU, attention residuals, and KDA's convolution and recurrence.

Tensors are addresses, with their element's size where it may be bf16. `rooms` has `room` bytes for each worker.
"""

import numpy as np

from . import cpu_runtime as runtime

floats, integers, octets, helper = runtime.floats, runtime.integers, runtime.octets, runtime.helper
read, write, from_bits = runtime.read, runtime.write, runtime.from_bits
f32 = np.float32
ZERO, ONE = f32(0), f32(1)
SPAN = 1024  # values that an elementwise kernel holds at a time


@runtime.primitive(runtime.types.float32, runtime.types.float32)
def rint(code: runtime.vectors.Code, value: runtime.vectors.Value) -> runtime.vectors.Value:
    return code.call("llvm.rint.f32", value.type, value)


@runtime.exact_helper
def exp_parts(x: np.float32) -> tuple[np.float32, np.float32]:
    """`power` and `rest` with `exp(-|x|) = power * (1 + rest)`. The library's exp would keep loops from vectorising."""
    x = f32(-87) if abs(x) > f32(87) else -abs(x)
    n = rint((x if x == x else ZERO) * f32(1.442695041))
    r = x - n * f32(0.693359375) + n * f32(2.12194440e-4)  # ln 2 in two parts, the first exact in this product
    series = f32(1 / 24) + r * (f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040)))
    return from_bits((np.int32(n) + 127) << 23), r + r * r * (f32(1 / 2) + r * (f32(1 / 6) + r * series))


@runtime.exact_helper
def sigmoid(x: np.float32) -> np.float32:
    power, rest = exp_parts(x)
    small = power + power * rest
    return (ONE if x > ZERO else small) / (ONE + small)


@runtime.exact_helper
def tanh(x: np.float32) -> np.float32:
    power, rest = exp_parts(x + x)
    less_one = power * rest + (power - ONE)  # keeps its precision near 0
    return (less_one if x < ZERO else -less_one) / (f32(2) + less_one)


@helper
def dot(first: int, second: int, count: int) -> np.float32:
    a, b, total = floats(first), floats(second), ZERO
    for i in range(count):
        total += a[i] * b[i]
    return total


@helper
def add_scaled(target: int, factor: np.float32, source: int, count: int) -> None:
    out, values = floats(target), floats(source)
    for i in range(count):
        out[i] += factor * values[i]


@helper
def inverse_rms(line: int, count: int, eps: int) -> np.float32:
    return ONE / np.sqrt(dot(line, line, count) / f32(count) + from_bits(eps))


@helper
def share(index: int, workers: int, count: int) -> range:
    return range(count * index // workers, count * (index + 1) // workers)


@runtime.Worker
def rms_norm(
    index: int, workers: int, rooms: int, room: int, x: int, size: int, weight: int, weight_size: int, out: int,
    rows: int, columns: int, eps: int,
) -> None:  # fmt: skip
    line = rooms + index * room
    values, weights = floats(line), floats(line + 4 * columns)
    read(weight, weight_size, 0, columns, line + 4 * columns)
    for row in share(index, workers, rows):
        read(x, size, row * columns, columns, line)
        scale = inverse_rms(line, columns, eps)
        for i in range(columns):
            values[i] *= scale * weights[i]
        write(line, columns, out, size, row * columns)


@helper
def cap(line: int, count: int, limit: np.float32) -> None:
    values, inverse = floats(line), ONE / limit
    if limit != ZERO:
        for i in range(count):
            values[i] = limit * tanh(values[i] * inverse)


@runtime.Worker
def gated_activation(
    index: int, workers: int, rooms: int, room: int, gate: int, up: int, size: int, out: int, length: int,
    gate_limit: int, up_limit: int,
) -> None:  # fmt: skip
    """A limit of 0 stands for none."""
    gate_line = rooms + index * room
    up_line = gate_line + 4 * SPAN
    gates, ups = floats(gate_line), floats(up_line)
    for span in share(index, workers, (length + SPAN - 1) // SPAN):
        count = min(SPAN, length - span * SPAN)
        read(gate, size, span * SPAN, count, gate_line)
        read(up, size, span * SPAN, count, up_line)
        cap(up_line, count, from_bits(up_limit))
        for i in range(count):
            ups[i] *= sigmoid(gates[i])
        cap(gate_line, count, from_bits(gate_limit))
        for i in range(count):
            ups[i] *= gates[i]
        write(up_line, count, out, size, span * SPAN)


@runtime.Worker
def mix_residuals(
    index: int, workers: int, rooms: int, room: int, table: int, count: int, size: int, probe: int, out: int,
    rows: int, columns: int, eps: int,
) -> None:  # fmt: skip
    """A running softmax, so that each candidate is read once."""
    line = rooms + index * room
    mixed = line + 4 * columns
    candidates, values, totals = integers(table), floats(line), floats(mixed)
    for row in share(index, workers, rows):
        best, mass = f32(-np.inf), ZERO
        runtime.clear(mixed, columns)
        for candidate in range(count):
            read(candidates[candidate], size, row * columns, columns, line)
            score = dot(line, probe, columns) * inverse_rms(line, columns, eps)
            top = max(best, score)
            old, new = mass * np.exp(best - top), np.exp(score - top)
            best, mass = top, old + new
            old, new = old / mass, new / mass
            for i in range(columns):
                totals[i] = old * totals[i] + new * values[i]
        write(mixed, columns, out, size, row * columns)


@runtime.Worker
def short_conv(
    index: int, workers: int, rooms: int, room: int, x: int, size: int, weight: int, marks: int, history: int,
    out: int, batch: int, tokens: int, channels: int, taps: int,
) -> None:  # fmt: skip
    """Updates `history` in place. `marks` is 0, or has a byte for each token: 1 if real, and 2 more at a start."""
    ring = rooms + index * room  # the last `taps` inputs of SPAN channels, and then their weights
    weights, stored = floats(ring + 4 * taps * SPAN), floats(weight)
    spans = (channels + SPAN - 1) // SPAN
    for task in share(index, workers, batch * spans):
        row, left = task // spans, task % spans * SPAN
        count, seen = min(SPAN, channels - left), taps - 1
        for tap in range(taps):
            for i in range(count):
                weights[tap * SPAN + i] = stored[(left + i) * taps + tap]
        for tap in range(taps - 1):
            read(history, 4, (row * (taps - 1) + tap) * channels + left, count, ring + 4 * SPAN * tap)
        for token in range(row * tokens, (row + 1) * tokens):
            mark, totals = octets(marks)[token] if marks else 1, floats(out + 4 * (token * channels + left))
            runtime.clear(out + 4 * (token * channels + left), count)
            if mark & 2:
                runtime.clear(ring, taps * SPAN)
            if mark & 1:
                read(x, size, token * channels + left, count, ring + 4 * SPAN * (seen % taps))
                seen += 1
                for tap in range(taps):
                    inputs = floats(ring + 4 * SPAN * ((seen + tap) % taps))
                    for i in range(count):
                        totals[i] += weights[tap * SPAN + i] * inputs[i]
                for i in range(count):
                    totals[i] *= sigmoid(totals[i])
        for tap in range(taps - 1):
            slot = (seen + 1 + tap) % taps
            write(ring + 4 * SPAN * slot, count, history, 4, (row * (taps - 1) + tap) * channels + left)


@runtime.Worker
def delta_rule(
    index: int, workers: int, rooms: int, room: int, table: int, before: int, after: int, out: int, batch: int,
    tokens: int, heads: int, dim: int,
) -> None:  # fmt: skip
    """Token by token, with a head's state in cache. `table` holds the addresses of q, k, v, decay and beta."""
    inputs, line = integers(table), rooms + index * room
    errors = floats(line)
    for task in share(index, workers, batch * heads):
        source, state = before + 4 * task * dim * dim, after + 4 * task * dim * dim
        for token in range(tokens):
            head = (task // heads * tokens + token) * heads + task % heads
            at, beta = 4 * head * dim, floats(inputs[4])[head]
            q, k, decay, output = (
                floats(inputs[0] + at),
                floats(inputs[1] + at),
                floats(inputs[3] + at),
                floats(out + at),
            )
            read(inputs[2] + at, 4, 0, dim, line)
            for key in range(dim):
                add_scaled(line, -k[key] * decay[key], source + 4 * key * dim, dim)
            runtime.clear(out + at, dim)
            if source != state:
                read(source, 4, 0, dim * dim, state)
                source = state
            for key in range(dim):
                values, kept, step, query = floats(state + 4 * key * dim), decay[key], beta * k[key], q[key]
                for i in range(dim):
                    value = kept * values[i] + step * errors[i]
                    values[i] = value
                    output[i] += query * value


@runtime.Worker
def transposed_heads(
    index: int, workers: int, rooms: int, room: int, x: int, weight: int, size: int, stride: int, out: int,
    heads: int, rows: int, depth: int, columns: int,
) -> None:  # fmt: skip
    """`out[head] = x[head] @ weight[head]` for a few float32 rows, with `stride` values between the matrices."""
    line, factors = rooms + index * room, floats(x)
    for head in share(index, workers, heads):
        runtime.clear(out + 4 * head * rows * columns, rows * columns)
        for inner in range(depth):
            read(weight, size, head * stride + inner * columns, columns, line)
            for row in range(head * rows, (head + 1) * rows):
                add_scaled(out + 4 * row * columns, factors[row * depth + inner], line, columns)
