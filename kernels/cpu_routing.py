"""Choosing experts, sorting the choices, and adding up what the experts return."""

import torch
from torch import Tensor

from . import cpu_launch as launch
from . import cpu_math as math
from . import cpu_runtime as runtime

floats, integers, helper, expect = runtime.floats, runtime.integers, runtime.helper, launch.expect
ZERO, LOWEST = math.ZERO, math.LOWEST


def route(logits: Tensor, bias: Tensor, rule: tuple[int, int, int, bool, bool, float]) -> tuple[Tensor, Tensor]:
    (tokens, experts), (top_k, groups, kept_groups, softmax, renormalize, scale) = logits.shape, rule
    expect(bias, experts)
    if not 0 < top_k <= experts or (groups > kept_groups and not (kept_groups > 0 and experts >= 2 * groups)):
        raise ValueError(f"Cannot choose {top_k} of {experts} experts from {kept_groups} of {groups} groups")
    weights, chosen = launch.empty((tokens, top_k), torch.float32), launch.empty((tokens, top_k), torch.int64)
    tensors = (logits.contiguous(), bias.float().contiguous(), weights, chosen)
    options = (top_k, groups, kept_groups, softmax, renormalize, float(scale))
    choose(launch.parts_for(4 * logits.numel()), 6 * experts, *tensors, tokens, experts, *options)
    return weights, chosen


@helper
def largest(values: int, count: int, wanted: int, best: int, places: int) -> None:
    """The `wanted` largest in order, and their places, which differ even among NaNs."""
    scores, kept, indices = floats(values), floats(best), integers(places)
    for index in range(count):
        score = scores[index]
        if index < wanted or score > kept[wanted - 1]:
            at = min(index, wanted - 1)
            while at > 0 and score > kept[at - 1]:
                kept[at], indices[at] = kept[at - 1], indices[at - 1]
                at -= 1
            kept[at], indices[at] = score, index


@helper
def drop_groups(biased: int, size: int, groups: int, kept_groups: int, spare: int) -> None:
    best, places = spare + 4 * groups, spare + 8 * groups
    for group in range(groups):
        largest(biased + 4 * group * size, size, 2, best, places)
        floats(spare)[group] = floats(best)[0] + floats(best)[1]
    largest(spare, groups, groups, best, places)
    for rank in range(kept_groups, groups):
        for i in range(size):
            floats(biased)[integers(places)[rank] * size + i] = LOWEST


@launch.Worker
def choose(
    part: int, parts: int, line: int, logits: int, bias: int, weights: int, chosen: int, tokens: int, experts: int,
    top_k: int, groups: int, kept_groups: int, softmax: int, renormalize: int, scale: int,
) -> None:  # fmt: skip
    scores, biased, spare = floats(line), line + 4 * experts, line + 8 * experts
    for token in runtime.share(part, parts, tokens):
        runtime.read(logits, token * experts, experts, line)
        if softmax:
            top, mass = LOWEST, ZERO
            for i in range(experts):
                top = max(top, scores[i])
            for i in range(experts):
                scores[i] = math.falling(scores[i] - top)
                mass += scores[i]
            for i in range(experts):
                scores[i] /= mass
        else:
            for i in range(experts):
                scores[i] = math.sigmoid(scores[i])
        for i in range(experts):
            floats(biased)[i] = scores[i] + floats(bias)[i]
        if groups > kept_groups:
            drop_groups(biased, experts // groups, groups, kept_groups, spare)
        largest(biased, experts, top_k, spare, chosen + 8 * token * top_k)
        picks, shares, total = integers(chosen + 8 * token * top_k), floats(weights + 4 * token * top_k), ZERO
        for i in range(top_k):
            total += scores[picks[i]]
        for i in range(top_k):
            share = scores[picks[i]] / (total + math.f32(1e-20)) if renormalize else scores[picks[i]]
            shares[i] = share * runtime.from_bits(scale)


def sort_choices(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    count, top_k = chosen.numel(), chosen.shape[-1]
    ids, order, tokens = (launch.empty((count,), torch.int64) for _ in range(3))
    count_sort(1, 2 * experts, launch.indices(chosen, experts), ids, order, tokens, count, top_k, experts)
    return ids, order, tokens


@launch.Worker
def count_sort(
    part: int, parts: int, room: int, chosen: int, ids: int, order: int, tokens: int, count: int, top_k: int,
    experts: int,
) -> None:  # fmt: skip
    places, choices, start = integers(room), integers(chosen), 0
    runtime.clear(room, 2 * experts)
    for choice in range(count):
        places[choices[choice]] += 1
    for expert in range(experts):
        places[expert], start = start, start + places[expert]
    for choice in range(count):
        expert = choices[choice]
        at, places[expert] = places[expert], places[expert] + 1
        integers(ids)[at], integers(order)[at], integers(tokens)[at] = expert, choice, choice // top_k


def add_choices(total: Tensor, outputs: Tensor, weights: Tensor, order: Tensor) -> Tensor:
    (tokens, top_k), (rows, columns) = weights.shape, outputs.shape
    expect(total := total.float().contiguous(), tokens, columns)
    expect(order, rows)
    inputs = (outputs.contiguous(), weights.float().contiguous(), launch.indices(order, tokens * top_k))
    add_weighted(min(tokens, launch.parts_for(outputs.numel())) or 1, columns, total, *inputs, rows, columns, top_k)
    return total


@launch.Worker
def add_weighted(
    part: int, parts: int, line: int, total: int, outputs: int, weights: int, order: int, rows: int, columns: int,
    top_k: int,
) -> None:  # fmt: skip
    """Each token belongs to one part, so its sum has one order."""
    for row in range(rows):
        choice = integers(order)[row]
        if choice // top_k % parts == part:
            runtime.read(outputs, row * columns, columns, line)
            math.add_scaled(total + 4 * (choice // top_k) * columns, floats(weights)[choice], line, columns)
