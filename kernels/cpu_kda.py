"""KDA's convolution, gates and recurrence. They write the next history and state over the ones that they are given.

All three go token by token, which on a CPU is faster than the recurrence in chunks. Threads share the channels or the
heads. Inputs are contiguous `[batch, tokens, channels]` or `[batch, tokens, heads, head_dim]`. `token_mask` and
`starts` are `[batch, tokens]` bytes, or the address 0 if they are absent.

A head's state is `[keys, values]`. Its columns are independent, so it is updated in strips that fit the L1 cache.
"""

import numpy as np
import torch
from torch import Tensor

from .cpu_launch import Worker, empty, expect_shape, parts_for
from .cpu_math import ONE, ZERO, exp_neg_abs, sigmoid, softplus
from .cpu_runtime import (
    VOID,
    as_f32,
    as_u8,
    clear_floats,
    float_from_bits,
    helper,
    part_range,
    prefetch,
    primitive,
    read_floats,
    write_floats,
)
from .cpu_vectors import CACHE_LINE, F32_VECTOR, LANES, REGISTER_BYTES, ZEROS, Emitter, Value

MAX_SPAN = 256  # At most this many channels are convolved at a time.
STRIP_REGISTERS = 4
STRIP_COLUMNS = STRIP_REGISTERS * LANES
PREFETCH_TOKENS = 2


def overwritable(state: Tensor) -> Tensor:
    """Return a state as contiguous float32. One that autograd made is copied, since autograd may still need it."""
    if state.requires_grad:
        state = state.clone()
    return state.float().contiguous()


def mask_bytes(mask: Tensor | None, batch: int, tokens: int) -> Tensor | None:
    return None if mask is None else mask.bool().expand(batch, tokens).contiguous()


# The convolution


def short_conv(
    x: Tensor, weight: Tensor, history: Tensor, token_mask: Tensor | None, starts: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the output `[batch, tokens, channels]` and the next history `[batch, taps - 1, channels]`."""
    batch, tokens, channels = x.shape
    taps = weight.shape[-1]
    expect_shape(weight, channels, 1, taps)
    expect_shape(history, batch, taps - 1, channels)
    history = overwritable(history)
    out = empty(x.shape, torch.float32)
    token_mask = mask_bytes(token_mask, batch, tokens)
    starts = mask_bytes(starts, batch, tokens)
    # With few channels, shorter spans give every thread some.
    span = MAX_SPAN if batch * channels > 4 * MAX_SPAN or tokens == 1 else MAX_SPAN // 4
    tensors = (x.contiguous(), weight.float().contiguous(), token_mask, starts, history, out)
    short_conv_worker(parts_for(taps * x.numel()), 2 * taps * MAX_SPAN, *tensors, batch, tokens, channels, taps, span)
    return out, history


@helper
def next_slot(slot: int, num_slots: int) -> int:
    return 0 if slot + 1 == num_slots else slot + 1


@Worker
def short_conv_worker(
    part: int,
    num_parts: int,
    scratch: int,
    x: int,
    weight: int,
    token_mask: int,
    starts: int,
    history: int,
    out: int,
    batch: int,
    tokens: int,
    channels: int,
    taps: int,
    span: int,
) -> None:
    """A task is `span` channels of one sequence.

    `scratch` holds a ring `[taps, MAX_SPAN]` of their last inputs, and then their weights in the same shape.
    """
    ring = scratch
    span_weights = as_f32(scratch + 4 * taps * MAX_SPAN)
    all_weights = as_f32(weight)
    num_spans = (channels + span - 1) // span
    for task in part_range(part, num_parts, batch * num_spans):
        batch_index = task // num_spans
        left = task % num_spans * span
        count = min(span, channels - left)
        newest = taps - 1
        for tap in range(taps):
            for i in range(count):
                span_weights[tap * MAX_SPAN + i] = all_weights[(left + i) * taps + tap]
        for tap in range(taps - 1):
            history_start = (batch_index * (taps - 1) + tap) * channels + left
            read_floats(history, history_start, count, ring + 4 * MAX_SPAN * (tap + 1))

        for token in range(batch_index * tokens, (batch_index + 1) * tokens):
            start = token * channels + left
            totals = as_f32(out + 4 * start)
            clear_floats(out + 4 * start, count)
            if starts and as_u8(starts)[token]:
                clear_floats(ring, taps * MAX_SPAN)
            if not token_mask or as_u8(token_mask)[token]:
                newest = next_slot(newest, taps)
                read_floats(x, start, count, ring + 4 * MAX_SPAN * newest)
                slot = newest
                for tap in range(taps):  # The slot after the newest is the oldest.
                    slot = next_slot(slot, taps)
                    inputs = as_f32(ring + 4 * MAX_SPAN * slot)
                    for i in range(count):
                        totals[i] += span_weights[tap * MAX_SPAN + i] * inputs[i]
                for i in range(count):
                    totals[i] *= sigmoid(totals[i])

        for tap in range(taps - 1):  # The history is all but the oldest slot.
            slot = (newest + 2 + tap) % taps
            write_floats(ring + 4 * MAX_SPAN * slot, count, history, (batch_index * (taps - 1) + tap) * channels + left)


# The gates


def delta_gates(
    z: Tensor,
    b: Tensor,
    dt_bias: Tensor,
    A_log: Tensor,
    lower_bound: float | None,
    token_mask: Tensor | None,
    starts: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return the decay `[batch, tokens, heads, head_dim]` and the step size beta `[batch, tokens, heads]`."""
    batch, tokens, heads = b.shape
    head_dim = z.shape[-1] // heads
    expect_shape(z, batch, tokens, heads * head_dim)
    expect_shape(dt_bias, heads * head_dim)
    expect_shape(A_log, heads)
    decay = empty((batch, tokens, heads, head_dim), torch.float32)
    beta = empty(b.shape, torch.float32)
    delta_gates_worker(
        parts_for(4 * z.numel()),
        heads,
        z.contiguous(),
        b.contiguous(),
        dt_bias.float().contiguous(),
        A_log.float().contiguous(),
        mask_bytes(token_mask, batch, tokens),
        mask_bytes(starts, batch, tokens),
        lower_bound is not None,
        float(lower_bound or 0),
        decay,
        beta,
        batch * tokens,
        heads,
        head_dim,
    )
    return decay, beta


@Worker
def delta_gates_worker(
    part: int,
    num_parts: int,
    scratch: int,
    z: int,
    b: int,
    dt_bias: int,
    A_log: int,
    token_mask: int,
    starts: int,
    has_lower_bound: int,
    lower_bound_bits: int,
    decay: int,
    beta: int,
    tokens: int,
    heads: int,
    head_dim: int,
) -> None:
    """A task is one head of one token. `scratch` holds each head's rate of decay."""
    rates = as_f32(scratch)
    for head in range(heads):
        rates[head] = np.exp(as_f32(A_log)[head])
    for task in part_range(part, num_parts, tokens * heads):
        token, head = divmod(task, heads)
        values = as_f32(decay + 4 * task * head_dim)
        bias = as_f32(dt_bias + 4 * head * head_dim)
        rate = rates[head]
        is_padding = token_mask != 0 and as_u8(token_mask)[token] == 0
        is_start = starts != 0 and as_u8(starts)[token] != 0

        read_floats(b, task, 1, beta + 4 * task)
        as_f32(beta)[task] = ZERO if is_padding else sigmoid(as_f32(beta)[task])

        read_floats(z, task * head_dim, head_dim, decay + 4 * task * head_dim)
        if is_padding or is_start:  # A start forgets the whole state, and padding keeps all of it.
            for i in range(head_dim):
                values[i] = ZERO if is_start else ONE
        elif has_lower_bound:
            for i in range(head_dim):
                values[i] = exp_neg_abs(float_from_bits(lower_bound_bits) * sigmoid(rate * (values[i] + bias[i])))
        else:
            for i in range(head_dim):
                values[i] = exp_neg_abs(rate * softplus(values[i] + bias[i]))


# The recurrence


def delta_rule(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output, in the shape of `q`, and the next state `[batch, heads, head_dim, head_dim]`."""
    batch, tokens, heads, head_dim = q.shape
    for tensor in k, v, decay:
        expect_shape(tensor, *q.shape)
    expect_shape(beta, batch, tokens, heads)
    expect_shape(state, batch, heads, head_dim, head_dim)
    inputs = [x.float().contiguous() for x in (q, k, v, decay, beta)]
    out = empty(q.shape, torch.float32)
    state = overwritable(state)
    num_parts = min(batch * heads, parts_for(q.numel() * head_dim, per_thread=4))
    scratch_floats = (head_dim + 2) * STRIP_COLUMNS + head_dim
    delta_rule_worker(num_parts, scratch_floats, *inputs, state, out, batch, tokens, heads, head_dim)
    return out, state


@primitive(VOID)
def advance_strip(
    emit: Emitter,
    strip: Value,
    pitch: Value,
    head_dim: Value,
    q: Value,
    k: Value,
    decay: Value,
    decayed_k: Value,
    beta: Value,
    v: Value,
    out: Value,
) -> None:
    """Take `strip [head_dim, STRIP_COLUMNS]`, whose rows lie `pitch` floats apart, past one token.

    The first pass reads what the state predicts for the key. It uses `decayed_k`, which is `k * decay`, to read the
    state as if it had decayed. The second pass decays the state, corrects it, and reads the output.
    """
    builder = emit.builder
    offsets = range(0, STRIP_REGISTERS * REGISTER_BYTES, REGISTER_BYTES)
    zeros = [ZEROS] * STRIP_REGISTERS

    def row_pointer(key: Value) -> Value:
        return emit.at(emit.pointer(strip), builder.mul(key, pitch), 4)

    def element(vector: Value, key: Value) -> Value:
        return emit.broadcast(emit.at(emit.pointer(vector), key, 4))

    def predict(key: Value, sums: list[Value]) -> list[Value]:
        row = row_pointer(key)
        factor = element(decayed_k, key)
        return [
            emit.fma(emit.load(F32_VECTOR, row, offset), factor, total)
            for offset, total in zip(offsets, sums, strict=True)
        ]

    predictions = emit.loop(head_dim, zeros, predict)
    step_size = emit.broadcast(emit.pointer(beta))
    corrections = []
    for offset, prediction in zip(offsets, predictions, strict=True):
        error = builder.fsub(emit.load(F32_VECTOR, emit.pointer(v), offset), prediction)
        corrections.append(builder.fmul(error, step_size))

    def update(key: Value, sums: list[Value]) -> list[Value]:
        row = row_pointer(key)
        row_decay = element(decay, key)
        row_k = element(k, key)
        row_q = element(q, key)
        results = []
        for offset, correction, total in zip(offsets, corrections, sums, strict=True):
            decayed = builder.fmul(emit.load(F32_VECTOR, row, offset), row_decay)
            updated = emit.fma(correction, row_k, decayed)
            emit.store(updated, row, offset)
            results.append(emit.fma(updated, row_q, total))
        return results

    for offset, output in zip(offsets, emit.loop(head_dim, zeros, update), strict=True):
        emit.store(output, emit.pointer(out), offset)


@Worker
def delta_rule_worker(
    part: int,
    num_parts: int,
    scratch: int,
    q: int,
    k: int,
    v: int,
    decay: int,
    beta: int,
    states: int,
    out: int,
    batch: int,
    tokens: int,
    heads: int,
    head_dim: int,
) -> None:
    """A task is one head of one sequence.

    `scratch` holds a copy of the strip, then the strip's columns of a token's `v` and output, and then `k * decay`.
    """
    strip_v = scratch + 4 * head_dim * STRIP_COLUMNS
    strip_out = scratch + 4 * (head_dim + 1) * STRIP_COLUMNS
    decayed_k = strip_out + 4 * STRIP_COLUMNS
    for task in part_range(part, num_parts, batch * heads):
        for left in range(0, head_dim, STRIP_COLUMNS):
            state = states + 4 * (task * head_dim * head_dim + left)
            width = min(STRIP_COLUMNS, head_dim - left)
            # Several tokens work on a copy, since the distance between the state's rows would crowd a few cache sets.
            in_place = tokens == 1 and width == STRIP_COLUMNS
            if width < STRIP_COLUMNS:
                clear_floats(scratch, (head_dim + 1) * STRIP_COLUMNS)
            for key in range(0 if in_place else head_dim):
                read_floats(state, key * head_dim, width, scratch + 4 * key * STRIP_COLUMNS)

            for token in range(tokens):
                index = (task // heads * tokens + token) * heads + task % heads  # It is into `[batch, tokens, heads]`.
                offset = 4 * index * head_dim
                later_offset = 4 * (index + PREFETCH_TOKENS * heads) * head_dim
                for line in range(0, 4 * head_dim, CACHE_LINE):
                    prefetch(q + later_offset + line)
                    prefetch(k + later_offset + line)
                    prefetch(decay + later_offset + line)
                for i in range(head_dim):
                    as_f32(decayed_k)[i] = as_f32(k + offset)[i] * as_f32(decay + offset)[i]
                read_floats(v + offset, left, width, strip_v)
                advance_strip(
                    state if in_place else scratch,
                    head_dim if in_place else STRIP_COLUMNS,
                    head_dim,
                    q + offset,
                    k + offset,
                    decay + offset,
                    decayed_k,
                    beta + 4 * index,
                    strip_v,
                    strip_out,
                )
                write_floats(strip_out, width, out + offset, left)

            for key in range(0 if in_place else head_dim):
                write_floats(scratch + 4 * key * STRIP_COLUMNS, width, state, key * head_dim)
