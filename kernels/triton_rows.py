"""What works on one token's row at a time: norms, attention residuals, activations and the sum over experts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import triton_launch as launch

triton, tl, expect = launch.triton, launch.tl, launch.expect
SPAN = 1024  # the least values for a program
WIDEST_ROW = 16384


def by_rows(kernel: Any, out: Tensor, *arguments: Any) -> Tensor:
    """Narrow rows share a program."""
    block = launch.block_for(width := out.shape[-1])
    count, rows = out.numel() // width, max(1, SPAN // block)
    warps = min(16, rows * block // 256)
    launch.run(kernel, (triton.cdiv(count, rows),), out, *arguments, count, width, rows, block, num_warps=warps)
    return out


@triton.jit
def own_rows(count: int, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    return rows * WIDTH + columns, (rows < count) & (columns < WIDTH), columns


def rms_norm(x: Tensor, weight: Tensor | float, eps: float) -> Any:
    if x.shape[-1] > WIDEST_ROW:
        return NotImplemented
    if not isinstance(weight, Tensor):
        return by_rows(normalise, x.new_empty(x.shape), x.contiguous(), None, weight, eps)
    expect(weight, x, x.shape[-1])
    return by_rows(normalise, x.new_empty(x.shape), x.contiguous(), weight.contiguous(), 1.0, eps)


@triton.jit(do_not_specialize=["count"])
def normalise(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, factor: float, eps: float, count: int, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at, inside, columns = own_rows(count, WIDTH, ROWS, BLOCK)
    values = tl.load(x + at, inside, 0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps) * factor
    if weight is not None:
        values *= tl.load(weight + columns, columns < WIDTH, 0).to(tl.float32)
    tl.store(out + at, values, inside)


def mix_residuals(candidates: Sequence[Tensor], norm_weight: Tensor, query: Tensor, eps: float) -> Any:
    if (width := (last := candidates[-1]).shape[-1]) > WIDEST_ROW:
        return NotImplemented
    for tensor, shape in (norm_weight, (width,)), (query, (1, width)), *((x, last.shape) for x in candidates):
        expect(tensor, last, *shape)
    inputs = tuple(x.to(last.dtype).contiguous() for x in candidates), norm_weight.contiguous(), query.contiguous()
    return by_rows(mix, last.new_empty(last.shape), *inputs, eps, len(candidates))


@triton.jit(do_not_specialize=["count"])
def mix(
    out: tl.tensor, candidates: tl.tuple, weight: tl.tensor, query: tl.tensor, eps: float, CANDIDATES: tl.constexpr,
    count: int, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A running softmax, so that each candidate is read once."""
    at, inside, columns = own_rows(count, WIDTH, ROWS, BLOCK)
    probe = tl.load(weight + columns, columns < WIDTH, 0).to(tl.float32)
    probe *= tl.load(query + columns, columns < WIDTH, 0).to(tl.float32)
    total, mass = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, 1), tl.float32)
    best = mass - 3e38
    for index in range(CANDIDATES):  # unrolled, it would load them all at once and spill
        candidate = candidates[0]
        for other in tl.static_range(1, CANDIDATES):
            if index == other:
                candidate = candidates[other]
        values = tl.load(candidate + at, inside, 0).to(tl.float32)
        score = (tl.sum(values * probe, 1) * tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps))[:, None]
        top = tl.maximum(best, score)
        fade, share = tl.exp(best - top), tl.exp(score - top)
        total, mass, best = total * fade + values * share, mass * fade + share, top
    tl.store(out + at, total / mass, inside)


@triton.jit
def capped(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    if LIMIT is not None:
        y = x * (1 / LIMIT)
        near_zero = y * (1 - y * y * (1 / 3 - y * y * (2 / 15)))  # where the other form would cancel
        x = LIMIT * tl.where(tl.abs(y) < 0.1, near_zero, 2 * tl.sigmoid(2 * y) - 1)
    return x


@triton.jit
def situ(gate: tl.tensor, up: tl.tensor, GATE_LIMIT: tl.constexpr, UP_LIMIT: tl.constexpr) -> tl.tensor:
    return capped(gate, GATE_LIMIT) * tl.sigmoid(gate) * capped(up, UP_LIMIT)


def gated(gate: Tensor, x: Tensor, *settings: Any) -> Tensor:
    expect(x, gate, *gate.shape)
    out = gate.new_empty(gate.shape)
    launch.run(
        apply_gate,
        (triton.cdiv(out.numel(), SPAN),),
        gate.contiguous(),
        x.contiguous(),
        out,
        out.numel(),
        *settings,
        SPAN,
    )
    return out


def gated_activation(gate: Tensor, up: Tensor, gate_limit: float | None, up_limit: float | None) -> Tensor:
    return gated(gate, up, True, gate_limit, up_limit)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return gated(gate, x, False, None, None)


@triton.jit
def apply_gate(
    gate: tl.tensor, x: tl.tensor, out: tl.tensor, count: tl.tensor, IS_SITU: tl.constexpr, GATE_LIMIT: tl.constexpr,
    UP_LIMIT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gates, values = tl.load(gate + at, at < count, 0).to(tl.float32), tl.load(x + at, at < count, 0).to(tl.float32)
    tl.store(out + at, situ(gates, values, GATE_LIMIT, UP_LIMIT) if IS_SITU else values * tl.sigmoid(gates), at < count)


def add_choices(total: Tensor, outputs: Tensor, weights: Tensor, order: Tensor) -> Any:
    """Each token gathers its own rows. So there are no atomic sums, and the bits are the same on every run."""
    (tokens, width), top_k = total.shape, weights.shape[-1]
    if top_k == 1 or not total.is_contiguous():  # only then may a choice be named twice
        return NotImplemented
    expect(outputs, total, len(order), width)
    expect(weights, total, tokens, top_k)
    rows = order.new_full((tokens * top_k,), -1).scatter_(0, order, torch.arange(len(order), device=order.device))
    launch.run(
        gather,
        (tokens, triton.cdiv(width, 256)),
        total,
        outputs.contiguous(),
        weights.contiguous(),
        rows,
        width,
        top_k,
        triton.next_power_of_2(top_k),
        256,
    )
    return total


@triton.jit
def gather(
    total: tl.tensor, outputs: tl.tensor, weights: tl.tensor, rows: tl.tensor, width: int, top_k: int,
    CHOICES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    ranks = tl.arange(0, CHOICES)
    own = tl.load(rows + token * top_k + ranks, ranks < top_k, -1)
    shares = tl.load(weights + token * top_k + ranks, own >= 0, 0).to(tl.float32)
    values = tl.load(outputs + own[:, None] * width + columns, (own >= 0)[:, None] & (columns < width), 0)
    before = tl.load(total + token * width + columns, columns < width)
    tl.debug_barrier()  # several threads may hold the same sum, and each must have read it
    tl.store(
        total + token * width + columns, before + tl.sum(values.to(tl.float32) * shares[:, None], 0), columns < width
    )
