"""Choosing experts, sorting the choices by expert, and adding up what the experts return.

A choice is one of a token's `top_k` experts, and its index is `token * top_k + rank`. The best experts are found by
insertion into a short sorted list, and the choices are sorted by counting. All tensors are contiguous.
"""

import torch
from numpy import float32 as f32
from torch import Tensor

from .cpu_launch import Worker, checked_indices, empty, expect_shape, parts_for
from .cpu_math import NEGATIVE_INFINITY, ZERO, add_scaled, exp_neg_abs, sigmoid
from .cpu_runtime import as_f32, as_i64, clear_floats, float_from_bits, helper, part_range, read_floats


def route(logits: Tensor, bias: Tensor, rule: tuple[int, int, int, bool, bool, float]) -> tuple[Tensor, Tensor]:
    """Return the chosen experts' weights and ids, both `[tokens, top_k]`. `rule` is a `RoutingRule`."""
    tokens, num_experts = logits.shape
    top_k, num_groups, kept_groups, softmax, renormalize, scale = rule
    expect_shape(bias, num_experts)
    groups_fit = num_groups <= kept_groups or (kept_groups > 0 and num_experts >= 2 * num_groups)
    if not 0 < top_k <= num_experts or not groups_fit:
        raise ValueError(f"Cannot choose {top_k} of {num_experts} experts from {kept_groups} of {num_groups} groups")
    weights = empty((tokens, top_k), torch.float32)
    chosen = empty((tokens, top_k), torch.int64)
    tensors = (logits.contiguous(), bias.float().contiguous(), weights, chosen)
    options = (top_k, num_groups, kept_groups, softmax, renormalize, float(scale))
    route_worker(parts_for(4 * logits.numel()), 6 * num_experts, *tensors, tokens, num_experts, *options)
    return weights, chosen


@helper
def find_top_k(values: int, count: int, k: int, top_values: int, top_indices: int) -> None:
    """Write the `k` largest of `count` floats in falling order, and their indices, which differ even among NaNs."""
    scores = as_f32(values)
    best = as_f32(top_values)
    indices = as_i64(top_indices)
    for index in range(count):
        score = scores[index]
        if index < k or score > best[k - 1]:
            rank = min(index, k - 1)
            while rank > 0 and score > best[rank - 1]:
                best[rank] = best[rank - 1]
                indices[rank] = indices[rank - 1]
                rank -= 1
            best[rank] = score
            indices[rank] = index


@helper
def drop_groups(scores: int, group_size: int, num_groups: int, kept_groups: int, scratch: int) -> None:
    """Rank the groups by the sum of their two best scores, and set the scores of all but the best groups to -inf."""
    group_scores = scratch
    top_values = scratch + 4 * num_groups
    top_indices = scratch + 8 * num_groups
    for group in range(num_groups):
        find_top_k(scores + 4 * group * group_size, group_size, 2, top_values, top_indices)
        as_f32(group_scores)[group] = as_f32(top_values)[0] + as_f32(top_values)[1]
    find_top_k(group_scores, num_groups, num_groups, top_values, top_indices)
    for rank in range(kept_groups, num_groups):
        for i in range(group_size):
            as_f32(scores)[as_i64(top_indices)[rank] * group_size + i] = NEGATIVE_INFINITY


@Worker
def route_worker(
    part: int,
    num_parts: int,
    scratch: int,
    logits: int,
    bias: int,
    weights: int,
    chosen: int,
    tokens: int,
    num_experts: int,
    top_k: int,
    num_groups: int,
    kept_groups: int,
    softmax: int,
    renormalize: int,
    scale_bits: int,
) -> None:
    """`scratch` holds a token's scores, its biased scores, and then the lists of `find_top_k`."""
    scores = as_f32(scratch)
    biased_scores = scratch + 4 * num_experts
    lists = scratch + 8 * num_experts
    for token in part_range(part, num_parts, tokens):
        read_floats(logits, token * num_experts, num_experts, scratch)
        if softmax:
            max_logit = NEGATIVE_INFINITY
            denominator = ZERO
            for i in range(num_experts):
                max_logit = max(max_logit, scores[i])
            for i in range(num_experts):
                scores[i] = exp_neg_abs(scores[i] - max_logit)
                denominator += scores[i]
            for i in range(num_experts):
                scores[i] /= denominator
        else:
            for i in range(num_experts):
                scores[i] = sigmoid(scores[i])

        # The bias decides which experts are chosen, and has no part in their weights.
        for i in range(num_experts):
            as_f32(biased_scores)[i] = scores[i] + as_f32(bias)[i]
        if num_groups > kept_groups:
            drop_groups(biased_scores, num_experts // num_groups, num_groups, kept_groups, lists)
        find_top_k(biased_scores, num_experts, top_k, lists, chosen + 8 * token * top_k)

        expert_ids = as_i64(chosen + 8 * token * top_k)
        token_weights = as_f32(weights + 4 * token * top_k)
        total = ZERO
        for i in range(top_k):
            total += scores[expert_ids[i]]
        for i in range(top_k):
            weight = scores[expert_ids[i]] / (total + f32(1e-20)) if renormalize else scores[expert_ids[i]]
            token_weights[i] = weight * float_from_bits(scale_bits)


def sort_choices(chosen: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sort the choices by expert, stably. Return each one's expert, its index before the sort, and its token."""
    count = chosen.numel()
    top_k = chosen.shape[-1]
    expert_ids = empty((count,), torch.int64)
    order = empty((count,), torch.int64)
    token_ids = empty((count,), torch.int64)
    chosen = checked_indices(chosen, num_experts)
    sort_choices_worker(1, 2 * num_experts, chosen, expert_ids, order, token_ids, count, top_k, num_experts)
    return expert_ids, order, token_ids


@Worker
def sort_choices_worker(
    part: int,
    num_parts: int,
    scratch: int,
    chosen: int,
    expert_ids: int,
    order: int,
    token_ids: int,
    count: int,
    top_k: int,
    num_experts: int,
) -> None:
    """`scratch` holds an int64 for each expert: first the number of its choices, and then where the next one goes."""
    positions = as_i64(scratch)
    choices = as_i64(chosen)
    clear_floats(scratch, 2 * num_experts)
    for choice in range(count):
        positions[choices[choice]] += 1

    start = 0
    for expert in range(num_experts):
        end = start + positions[expert]
        positions[expert] = start
        start = end

    for choice in range(count):
        expert = choices[choice]
        position = positions[expert]
        positions[expert] = position + 1
        token = choice // top_k
        as_i64(expert_ids)[position] = expert
        as_i64(order)[position] = choice
        as_i64(token_ids)[position] = token


def add_choices(total: Tensor, outputs: Tensor, weights: Tensor, order: Tensor) -> Tensor:
    """Add each row of `outputs`, times the weight of its choice in `order`, to its token's row of `total`."""
    tokens, top_k = weights.shape
    rows, columns = outputs.shape
    total = total.float().contiguous()
    expect_shape(total, tokens, columns)
    expect_shape(order, rows)
    inputs = (outputs.contiguous(), weights.float().contiguous(), checked_indices(order, tokens * top_k))
    num_parts = min(tokens, parts_for(outputs.numel())) or 1
    add_choices_worker(num_parts, columns, total, *inputs, rows, columns, top_k)
    return total


@Worker
def add_choices_worker(
    part: int,
    num_parts: int,
    scratch: int,
    total: int,
    outputs: int,
    weights: int,
    order: int,
    rows: int,
    columns: int,
    top_k: int,
) -> None:
    """Each token belongs to one part, so its sum has the same order on any number of threads."""
    for row in range(rows):
        choice = as_i64(order)[row]
        if choice // top_k % num_parts == part:
            read_floats(outputs, row * columns, columns, scratch)
            token_total = total + 4 * (choice // top_k) * columns
            add_scaled(token_total, as_f32(weights)[choice], scratch, columns)
