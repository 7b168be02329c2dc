"""KDA's convolution, gates and recurrence. They write the next history and state over the ones that they are given."""

from typing import Any

import torch
from torch import Tensor

from . import cpu_launch as launch
from . import cpu_math as math
from . import cpu_runtime as runtime
from . import cpu_vectors as vectors

floats, octets, read, write, expect = runtime.floats, runtime.octets, runtime.read, runtime.write, launch.expect
Code = vectors.Code
Value = vectors.Value
FLOATS, WIDTH = vectors.FLOATS, vectors.WIDTH
SPAN = 256  # channels that are convolved at a time
STRIP_REGISTERS = 4
STRIP = STRIP_REGISTERS * vectors.LANES  # a state's columns are independent, and this many fit the first cache


def overwritable(state: Tensor) -> Tensor:
    """Autograd may still need one that it made."""
    return (state.clone() if state.requires_grad else state).float().contiguous()


def marks(mask: Tensor | None, batch: int, tokens: int) -> Tensor | None:
    return None if mask is None else mask.bool().expand(batch, tokens).contiguous()


def short_conv(
    x: Tensor, weight: Tensor, history: Tensor, real: Tensor | None, starts: Tensor | None
) -> tuple[Tensor, Tensor]:
    (batch, tokens, channels), taps = x.shape, weight.shape[-1]
    expect(weight, channels, 1, taps)
    expect(history, batch, taps - 1, channels)
    history, out = overwritable(history), launch.empty(x.shape, torch.float32)
    inputs = (x.contiguous(), weight.float().contiguous(), marks(real, batch, tokens), marks(starts, batch, tokens))
    span = SPAN if batch * channels > 4 * SPAN or tokens == 1 else SPAN // 4  # so that every thread has some
    sizes = (batch, tokens, channels, taps, span)
    convolve(launch.parts_for(taps * x.numel()), 2 * taps * SPAN, *inputs, history, out, *sizes)
    return out, history


@launch.Worker
def convolve(
    part: int, parts: int, ring: int, x: int, weight: int, real: int, starts: int, history: int, out: int, batch: int,
    tokens: int, channels: int, taps: int, span: int,
) -> None:  # fmt: skip
    """`ring` holds the last `taps` inputs of a span of channels, and then their weights."""
    weights, stored, spans = floats(ring + 4 * taps * SPAN), floats(weight), (channels + span - 1) // span
    for task in runtime.share(part, parts, batch * spans):
        row, left = task // spans, task % spans * span
        count, newest = min(span, channels - left), taps - 1
        for tap in range(taps):
            for i in range(count):
                weights[tap * SPAN + i] = stored[(left + i) * taps + tap]
        for tap in range(taps - 1):
            read(history, (row * (taps - 1) + tap) * channels + left, count, ring + 4 * SPAN * (tap + 1))
        for token in range(row * tokens, (row + 1) * tokens):
            totals = floats(out + 4 * (token * channels + left))
            runtime.clear(out + 4 * (token * channels + left), count)
            if starts and octets(starts)[token]:
                runtime.clear(ring, taps * SPAN)
            if not real or octets(real)[token]:
                slot = newest = following(newest, taps)
                read(x, token * channels + left, count, ring + 4 * SPAN * newest)
                for tap in range(taps):
                    slot = following(slot, taps)
                    inputs = floats(ring + 4 * SPAN * slot)
                    for i in range(count):
                        totals[i] += weights[tap * SPAN + i] * inputs[i]
                for i in range(count):
                    totals[i] *= math.sigmoid(totals[i])
        for tap in range(taps - 1):
            slot = (newest + 2 + tap) % taps
            write(ring + 4 * SPAN * slot, count, history, (row * (taps - 1) + tap) * channels + left)


@runtime.helper
def following(slot: int, slots: int) -> int:
    return 0 if slot + 1 == slots else slot + 1


def delta_gates(
    z: Tensor,
    b: Tensor,
    dt_bias: Tensor,
    A_log: Tensor,
    bound: float | None,
    real: Tensor | None,
    starts: Tensor | None,
) -> tuple[Tensor, Tensor]:
    batch, tokens, heads = b.shape
    dim = z.shape[-1] // heads
    expect(z, batch, tokens, heads * dim)
    expect(dt_bias, heads * dim)
    expect(A_log, heads)
    decay, beta = launch.empty((*b.shape, dim), torch.float32), launch.empty(b.shape, torch.float32)
    inputs = (z.contiguous(), b.contiguous(), dt_bias.float().contiguous(), A_log.float().contiguous())
    options = (marks(real, batch, tokens), marks(starts, batch, tokens), bound is not None, float(bound or 0))
    open_gates(launch.parts_for(4 * z.numel()), heads, *inputs, *options, decay, beta, batch * tokens, heads, dim)
    return decay, beta


@launch.Worker
def open_gates(
    part: int, parts: int, rates: int, z: int, b: int, dt_bias: int, A_log: int, real: int, starts: int, bounded: int,
    bound: int, decay: int, beta: int, tokens: int, heads: int, dim: int,
) -> None:  # fmt: skip
    for head in range(heads):
        floats(rates)[head] = math.np.exp(floats(A_log)[head])
    for task in runtime.share(part, parts, tokens * heads):
        token, head = divmod(task, heads)
        values, bias, rate = floats(decay + 4 * task * dim), floats(dt_bias + 4 * head * dim), floats(rates)[head]
        is_padding, is_start = real != 0 and octets(real)[token] == 0, starts != 0 and octets(starts)[token] != 0
        read(b, task, 1, beta + 4 * task)
        floats(beta)[task] = math.ZERO if is_padding else math.sigmoid(floats(beta)[task])
        read(z, task * dim, dim, decay + 4 * task * dim)
        if is_padding or is_start:
            for i in range(dim):
                values[i] = math.ZERO if is_start else math.ONE
        elif bounded:
            for i in range(dim):
                values[i] = math.falling(runtime.from_bits(bound) * math.sigmoid(rate * (values[i] + bias[i])))
        else:
            for i in range(dim):
                values[i] = math.falling(rate * math.softplus(values[i] + bias[i]))


def delta_rule(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    batch, tokens, heads, dim = q.shape
    for tensor in k, v, decay:
        expect(tensor, *q.shape)
    expect(beta, batch, tokens, heads)
    expect(state, batch, heads, dim, dim)
    inputs = [x.float().contiguous() for x in (q, k, v, decay, beta)]
    out, state = launch.empty(q.shape, torch.float32), overwritable(state)
    parts = min(batch * heads, launch.parts_for(q.numel() * dim, per_thread=4))
    recur(parts, (dim + 2) * STRIP + dim, *inputs, state, out, batch, tokens, heads, dim)
    return out, state


@runtime.primitive(runtime.VOID)
def advance_strip(
    code: Code, strip: Any, pitch: Any, dim: Any, q: Any, k: Any, decay: Any, faded_k: Any, beta: Any, v: Any, out: Any
) -> None:
    """One token on `strip[dim, STRIP]`. `faded_k` is `k * decay`, which reads the state as if it had decayed."""
    builder, registers, zeros = code.builder, range(STRIP_REGISTERS), [FLOATS(None)] * STRIP_REGISTERS

    def of_key(vector: Value, key: Value) -> Value:
        return code.splat(code.at(code.pointer(vector), key, 4))

    def recall(key: Value, sums: list[Value]) -> list[Value]:
        row, factor = code.at(code.pointer(strip), builder.mul(key, pitch), 4), of_key(faded_k, key)
        return [code.fma(code.load(FLOATS, row, WIDTH * i), factor, sums[i]) for i in registers]

    recalled, step = code.fold(dim, zeros, recall), code.splat(code.pointer(beta))
    values = (code.load(FLOATS, code.pointer(v), WIDTH * i) for i in registers)
    errors = [builder.fmul(builder.fsub(value, old), step) for value, old in zip(values, recalled, strict=True)]

    def update(key: Value, sums: list[Value]) -> list[Value]:
        row, results = code.at(code.pointer(strip), builder.mul(key, pitch), 4), []
        kept, written, query = of_key(decay, key), of_key(k, key), of_key(q, key)
        for i in registers:
            new = code.fma(errors[i], written, builder.fmul(code.load(FLOATS, row, WIDTH * i), kept))
            code.store(new, row, WIDTH * i)
            results.append(code.fma(new, query, sums[i]))
        return results

    for i, output in enumerate(code.fold(dim, zeros, update)):
        code.store(output, code.pointer(out), WIDTH * i)


@launch.Worker
def recur(
    part: int, parts: int, room: int, q: int, k: int, v: int, decay: int, beta: int, states: int, out: int, batch: int,
    tokens: int, heads: int, dim: int,
) -> None:  # fmt: skip
    """Token by token, which on a CPU is faster than chunks."""
    values, output = room + 4 * dim * STRIP, room + 4 * (dim + 1) * STRIP
    faded_k = output + 4 * STRIP
    for task in runtime.share(part, parts, batch * heads):
        for left in range(0, dim, STRIP):
            state, width = states + 4 * (task * dim * dim + left), min(STRIP, dim - left)
            in_place = tokens == 1 and width == STRIP  # else the rows' distance would crowd a few cache sets
            if width < STRIP:
                runtime.clear(room, (dim + 1) * STRIP)
            for key in range(0 if in_place else dim):
                read(state, key * dim, width, room + 4 * key * STRIP)
            for token in range(tokens):
                head = (task // heads * tokens + token) * heads + task % heads
                at, soon = 4 * head * dim, 4 * (head + 2 * heads) * dim
                for offset in range(0, 4 * dim, 64):
                    runtime.prefetch(q + soon + offset)
                    runtime.prefetch(k + soon + offset)
                    runtime.prefetch(decay + soon + offset)
                for i in range(dim):
                    floats(faded_k)[i] = floats(k + at)[i] * floats(decay + at)[i]
                read(v + at, left, width, values)
                strip, pitch = (state, dim) if in_place else (room, STRIP)
                advance_strip(strip, pitch, dim, q + at, k + at, decay + at, faded_k, beta + 4 * head, values, output)
                write(output, width, out + at, left)
            for key in range(0 if in_place else dim):
                write(room + 4 * key * STRIP, width, state, key * dim)
