"""The gradients of KDA's recurrence and convolution."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from . import cpu_kda as kda
from . import cpu_launch as launch
from . import cpu_math as math
from . import cpu_runtime as runtime

floats, octets, helper, ZERO, ONE = runtime.floats, runtime.octets, runtime.helper, math.ZERO, math.ONE
CHUNK = 16  # tokens whose states are held at a time. One state is kept for each chunk
SPAN = 128  # channels


def delta_rule_backward(grads: Sequence[Tensor], *operands: Tensor) -> Sequence[Tensor]:
    batch, tokens, heads, dim = operands[0].shape
    inputs = [x.float().contiguous() for x in (*operands, *grads)]
    results = [launch.empty(x.shape, torch.float32) for x in operands]
    room = (-(-tokens // CHUNK) + CHUNK + 1) * dim * dim + (CHUNK + 2) * dim
    unwind(batch * heads, room, *inputs, *results, tokens, heads, dim)
    return results


@helper
def advance(old: int, new: int, k: int, v: int, decay: int, beta: np.float32, surprise: int, dim: int) -> None:
    """Also leaves `surprise`, the value less what the decayed state recalls for the key."""
    runtime.read(v, 0, dim, surprise)
    for key in range(dim):
        math.add_scaled(surprise, -floats(k)[key] * floats(decay)[key], old + 4 * key * dim, dim)
    for key in range(dim):
        before, after = floats(old + 4 * key * dim), floats(new + 4 * key * dim)
        kept, written = floats(decay)[key], beta * floats(k)[key]
        for i in range(dim):
            after[i] = kept * before[i] + written * floats(surprise)[i]


@launch.Worker
def unwind(
    task: int, parts: int, room: int, q: int, k: int, v: int, decay: int, beta: int, states: int, d_out: int,
    d_last: int, d_q: int, d_k: int, d_v: int, d_decay: int, d_beta: int, d_states: int, tokens: int, heads: int,
    dim: int,
) -> None:  # fmt: skip
    """One head. A first pass keeps the state before each chunk, and the chunks are then run again from the last."""
    size, chunks, first = 4 * dim * dim, (tokens + CHUNK - 1) // CHUNK, task // heads * tokens * heads + task % heads
    within, slope = room + chunks * size, d_states + task * size
    surprises = within + (CHUNK + 1) * size
    runtime.read(states + task * size, 0, dim * dim, room)
    runtime.read(d_last + task * size, 0, dim * dim, slope)
    for token in range((chunks - 1) * CHUNK):
        head = first + token * heads
        old = within + token % 2 * size if token % CHUNK else room + token // CHUNK * size
        new = within + (token + 1) % 2 * size if (token + 1) % CHUNK else room + (token + 1) // CHUNK * size
        at = 4 * head * dim
        advance(old, new, k + at, v + at, decay + at, floats(beta)[head], surprises, dim)
    for chunk in range(chunks - 1, -1, -1):
        count = min(CHUNK, tokens - chunk * CHUNK)
        runtime.read(room + chunk * size, 0, dim * dim, within)
        for step in range(count):
            head = first + (chunk * CHUNK + step) * heads
            at, old = 4 * head * dim, within + step * size
            advance(old, old + size, k + at, v + at, decay + at, floats(beta)[head], surprises + 4 * step * dim, dim)
        for step in range(count - 1, -1, -1):
            head = first + (chunk * CHUNK + step) * heads
            at, old, surprise, rate = (
                4 * head * dim,
                within + step * size,
                surprises + 4 * step * dim,
                floats(beta)[head],
            )
            runtime.clear(d_v + at, dim)
            for key in range(dim):
                floats(d_q + at)[key] = math.dot(old + size + 4 * key * dim, d_out + at, dim)
                math.add_scaled(slope + 4 * key * dim, floats(q + at)[key], d_out + at, dim)
                math.add_scaled(d_v + at, floats(k + at)[key], slope + 4 * key * dim, dim)
            floats(d_beta)[head] = math.dot(d_v + at, surprise, dim)
            for i in range(dim):
                floats(d_v + at)[i] *= rate
            for key in range(dim):
                row, before = floats(slope + 4 * key * dim), floats(old + 4 * key * dim)
                kept, own, written, recalled, faded = floats(decay + at)[key], floats(k + at)[key], ZERO, ZERO, ZERO
                for i in range(dim):
                    through = row[i] - own * floats(d_v + at)[i]
                    written += row[i] * floats(surprise)[i]
                    recalled += before[i] * floats(d_v + at)[i]
                    faded += through * before[i]
                    row[i] = math.flushed(kept * through)
                floats(d_k + at)[key], floats(d_decay + at)[key] = rate * written - kept * recalled, faded


def short_conv_backward(
    grads: Sequence[Tensor], x: Tensor, weight: Tensor, history: Tensor, real: Tensor | None, starts: Tensor | None
) -> Sequence[Tensor]:
    (batch, tokens, channels), taps = x.shape, weight.shape[-1]
    d_x, d_weight = launch.empty(x.shape, x.dtype), launch.empty((taps, channels), torch.float32)
    d_history = launch.empty(history.shape, torch.float32)
    inputs = [tensor.float().contiguous() for tensor in (weight.flatten(1).T, history, *grads)]
    marks = kda.marks(real, batch, tokens), kda.marks(starts, batch, tokens)
    sizes = (batch, tokens, channels, taps)
    spans, room = -(-channels // SPAN), 2 * (taps + 1) * SPAN + 2 * taps
    unconvolve(spans, room, x.contiguous(), *inputs, *marks, d_x, d_weight, d_history, *sizes)
    return d_x, d_weight.T.reshape(weight.shape), d_history


@launch.Worker
def unconvolve(
    span: int, parts: int, room: int, x: int, weight: int, history: int, d_out: int, d_last: int, real: int,
    starts: int, d_x: int, d_weight: int, d_history: int, batch: int, tokens: int, channels: int, taps: int,
) -> None:  # fmt: skip
    """Goes forwards with a ring of the last inputs and their gradients. One is complete when it leaves the ring."""
    left, line = span * SPAN, 4 * SPAN
    count, slopes, totals = min(SPAN, channels - left), room + taps * line, room + 2 * taps * line
    places = runtime.integers(totals + 2 * line)  # each input's token, from -(taps - 1); or less, if it is a zero
    for tap in range(taps):
        runtime.clear(d_weight + 4 * (tap * channels + left), count)
    for row in range(batch):
        own_x, own_history = row * tokens * channels + left, (row + 1) * (taps - 1) * channels + left
        runtime.clear(room, 2 * taps * SPAN)
        for slot in range(taps):
            places[slot] = slot - taps
            if slot:
                runtime.read(history, own_history + places[slot] * channels, count, room + slot * line)
        newest = taps - 1
        for token in range(tokens + 1):
            is_end = token == tokens
            for tap in range(taps - 1 if is_end else 0):
                kept = d_last + 4 * (own_history + (tap + 1 - taps) * channels)
                math.add_scaled(slopes + (newest + 2 + tap) % taps * line, ONE, kept, count)
            is_real = not is_end and (not real or octets(real)[row * tokens + token] != 0)
            empties = is_end or (starts != 0 and octets(starts)[row * tokens + token] != 0)
            for _ in range(taps if empties else int(is_real)):
                newest = kda.following(newest, taps)
                if places[newest] >= 0:
                    runtime.write(slopes + newest * line, count, d_x, own_x + places[newest] * channels)
                elif places[newest] > -taps:
                    runtime.write(slopes + newest * line, count, d_history, own_history + places[newest] * channels)
                places[newest] = -taps
                runtime.clear(slopes + newest * line, count)
                runtime.clear(room + newest * line, count)
            runtime.clear(totals, count)
            if not is_real:
                if not is_end:
                    runtime.write(totals, count, d_x, own_x + token * channels)
                continue
            places[newest], sums = token, floats(totals)
            runtime.read(x, own_x + token * channels, count, room + newest * line)
            for tap in range(taps):
                inputs, weights = (
                    floats(room + (newest + 1 + tap) % taps * line),
                    floats(weight + 4 * (tap * channels + left)),
                )
                for i in range(count):
                    sums[i] += weights[i] * inputs[i]
            given = floats(d_out + 4 * (own_x + token * channels))
            for i in range(count):
                gate = math.sigmoid(sums[i])
                sums[i] = given[i] * gate * (ONE + sums[i] * (ONE - gate))
            for tap in range(taps):
                slot, at = (newest + 1 + tap) % taps, 4 * (tap * channels + left)
                math.add_products(slopes + slot * line, totals, weight + at, count)
                math.add_products(d_weight + at, totals, room + slot * line, count)
