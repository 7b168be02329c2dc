"""One token's attention over MLA's latents. All heads share each tile, which serves as keys and as values.

The latents are split among a fixed number of programs, which read the length on the device, so a step can be captured.
"""

from typing import Any

import torch
from torch import Tensor

from . import triton_launch as launch

triton, tl, expect = launch.triton, launch.tl, launch.expect
HEADS, PROGRAMS, WIDEST = 16, 256, 512
MOST_SPLITS, LEAST_SPLIT = 32, 128
LOWEST = tl.constexpr(-3e38)


def attend_to_latents(
    query: Tensor, latents: Tensor, rank: int, real: Tensor | None, last: Tensor, scale: float
) -> Any:
    (batch, _, heads, width), capacity = query.shape, latents.shape[1]
    if rank > WIDEST or width - rank > WIDEST // 4 or query.dtype != latents.dtype:
        return NotImplemented
    expect(query, query, batch, 1, heads, width)
    expect(latents, query, batch, capacity, width)
    expect(last, query, 1)
    if real is not None:
        expect(real := real.bool().contiguous(), query, batch, capacity)
    latents, groups = latents if latents[0].is_contiguous() else latents.contiguous(), triton.cdiv(heads, HEADS)
    splits = min(MOST_SPLITS, triton.cdiv(PROGRAMS, batch * groups), triton.cdiv(capacity, LEAST_SPLIT))
    sums = query.new_empty(batch, heads, splits, rank, dtype=torch.float32)
    masses, out = sums.new_empty(batch, heads, splits), query.new_empty(batch, 1, heads, rank)
    blocks = HEADS, 64 // query.dtype.itemsize, launch.block_for(rank), launch.block_for(width - rank)
    tensors = query.contiguous(), latents, real, last, sums, masses
    sizes = latents.stride(0), capacity, splits, scale, heads, rank, width
    launch.run(
        scan, (batch * groups, splits), *tensors, *sizes, *blocks, num_warps=8, num_stages=2 if blocks[1] > 16 else 1
    )
    launch.run(merge, (batch * heads,), sums, masses, out, splits, rank, MOST_SPLITS, blocks[2], num_warps=8)
    return out


@triton.jit(do_not_specialize=["capacity", "splits"])
def scan(
    query: tl.tensor, latents: tl.tensor, real: tl.tensor, last: tl.tensor, sums: tl.tensor, masses: tl.tensor,
    stride: tl.tensor, capacity: int, splits: int, scale: float, heads: tl.constexpr, rank: tl.constexpr,
    width: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, RANK: tl.constexpr, REST: tl.constexpr,
) -> None:  # fmt: skip
    """Leaves its share of the keys' weighted mean, and the logarithm of their mass."""
    groups = tl.cdiv(heads, HEADS)
    row, own = (tl.program_id(0) // groups).to(tl.int64), tl.program_id(0) % groups * HEADS + tl.arange(0, HEADS)
    front, back, lines, is_head = tl.arange(0, RANK), rank + tl.arange(0, REST), row * heads + own, own < heads
    query_front = tl.load(query + lines[:, None] * width + front, is_head[:, None] & (front < rank), 0)
    query_back = tl.load(query + lines[:, None] * width + back, is_head[:, None] & (back < width), 0)
    length = tl.minimum(tl.load(last).to(tl.int32) + 1, capacity)
    span = tl.cdiv(length, splits * KEYS) * KEYS
    first, end = tl.program_id(1) * span, tl.minimum(length, (tl.program_id(1) + 1) * span)
    total, mass = tl.zeros((HEADS, RANK), tl.float32), tl.zeros((HEADS,), tl.float32)
    best = tl.full((HEADS,), LOWEST, tl.float32)
    for start in range(first, end, KEYS):
        keys = start + tl.arange(0, KEYS)
        is_seen = keys < end
        if real is not None:
            is_seen &= (tl.load(real + row * capacity + keys, is_seen, 0) != 0) | (keys == length - 1)
        places = latents + row * stride + keys[:, None].to(tl.int64) * width
        values = tl.load(places + front, is_seen[:, None] & (front < rank), 0)
        shared = tl.load(places + back, is_seen[:, None] & (back < width), 0)
        scores = launch.dot(query_front, tl.trans(values), tl.zeros((HEADS, KEYS), tl.float32))
        scores = tl.where(is_seen, launch.dot(query_back, tl.trans(shared), scores) * scale, LOWEST)
        top = tl.maximum(best, tl.max(scores, 1))
        fade, shares = tl.exp(best - top), tl.where(is_seen, tl.exp(scores - top[:, None]), 0)
        total = launch.dot(launch.narrowed(shares, values), values, total * fade[:, None])
        mass, best = mass * fade + tl.sum(shares, 1), top
    mass, parts = tl.maximum(mass, 1e-30), lines * splits + tl.program_id(1)
    tl.store(sums + parts[:, None] * rank + front, total / mass[:, None], is_head[:, None] & (front < rank))
    tl.store(masses + parts, best + tl.log(mass), is_head)


@triton.jit(do_not_specialize=["splits"])
def merge(
    sums: tl.tensor, masses: tl.tensor, out: tl.tensor, splits: int, rank: tl.constexpr, SPLITS: tl.constexpr,
    RANK: tl.constexpr,
) -> None:  # fmt: skip
    line, parts, front = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS), tl.arange(0, RANK)
    logs = tl.load(masses + line * splits + parts, parts < splits, LOWEST)
    shares = tl.exp(logs - tl.max(logs))
    means = tl.load(
        sums + (line * splits + parts[:, None]) * rank + front, (parts < splits)[:, None] & (front < rank), 0
    )
    tl.store(out + line * rank + front, tl.sum(means * shares[:, None], 0) / tl.sum(shares), front < rank)
