"""Routing: choosing each token's experts, sorting the choices, and summing the experts' outputs.

A decoding step has so few choices that a program can compare its own with all the others. That takes one launch where
torch takes several. No kernel uses atomics, so the bits are the same on every run.
"""

from types import NotImplementedType
from typing import Protocol

import torch
from torch import Tensor

from .triton_launch import block_size, check_tensor, launch, tl, triton

MAX_EXPERTS = 4096  # A token's scores must fit in one program's registers.
MAX_SEARCHED_CHOICES = 1024  # The work of comparing choices grows with the square of their number.
SEARCH_BLOCK = 128  # A program compares its choices with so many others at a time.
SORT_BLOCK = 16  # The choices that one program of `sort_choices` puts in place.
CHOICE_BLOCK_WIDTH = 256  # The columns that one program of `add_choices` takes.


class RoutingRule(Protocol):
    """What the kernel needs of `ops.reference.RoutingRule`."""

    top_k: int
    num_groups: int
    num_kept_groups: int
    use_softmax: bool
    renormalize: bool
    scale: float


def route(logits: Tensor, bias: Tensor, rule: RoutingRule) -> tuple[Tensor, Tensor] | NotImplementedType:
    num_tokens, num_experts = logits.shape
    if rule.num_groups > rule.num_kept_groups or not rule.top_k <= num_experts <= MAX_EXPERTS:
        return NotImplemented
    check_tensor(bias, (num_experts,), logits.device)
    weights = logits.new_empty(num_tokens, rule.top_k)
    chosen = logits.new_empty(num_tokens, rule.top_k, dtype=torch.int64)
    block_experts = block_size(num_experts)
    launch(
        route_kernel,
        (num_tokens,),
        logits.contiguous(),
        bias.contiguous(),
        weights,
        chosen,
        float(rule.scale),
        NUM_EXPERTS=num_experts,
        TOP_K=rule.top_k,
        USE_SOFTMAX=rule.use_softmax,
        RENORMALIZE=rule.renormalize,
        BLOCK_EXPERTS=block_experts,
        num_warps=max(1, block_experts // 256),
    )
    return weights, chosen


@triton.jit
def route_kernel(
    logits_ptr: tl.tensor,  # [tokens, NUM_EXPERTS]
    bias_ptr: tl.tensor,
    weights_ptr: tl.tensor,  # [tokens, TOP_K]
    chosen_ptr: tl.tensor,
    scale: float,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    USE_SOFTMAX: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
) -> None:
    """Choose one token's experts, the best first. They are distinct and in range, whatever the logits hold."""
    token = tl.program_id(0).to(tl.int64)
    experts = tl.arange(0, BLOCK_EXPERTS)
    exists = experts < NUM_EXPERTS
    logits = tl.load(logits_ptr + token * NUM_EXPERTS + experts, mask=exists, other=float("-inf")).to(tl.float32)
    if USE_SOFTMAX:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(logits)
    biased = scores + tl.load(bias_ptr + experts, mask=exists, other=0).to(tl.float32)
    biased = tl.where(biased == biased, biased, float("inf"))  # NaN counts as the largest, as it does in torch.

    places = tl.full((BLOCK_EXPERTS,), -1, tl.int32)  # Each expert's place among the chosen ones
    for place in range(TOP_K):
        is_left = exists & (places < 0)
        best_score = tl.max(tl.where(is_left, biased, float("-inf")))
        best_expert = tl.min(tl.where(is_left & (biased == best_score), experts, BLOCK_EXPERTS))
        places = tl.where(experts == best_expert, place, places)

    is_chosen = places >= 0
    if RENORMALIZE:
        scores /= tl.sum(tl.where(is_chosen, scores, 0)) + 1e-20
    tl.store(weights_ptr + token * TOP_K + places, scores * scale, mask=is_chosen)
    tl.store(chosen_ptr + token * TOP_K + places, experts, mask=is_chosen)


def sort_choices(chosen: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor] | NotImplementedType:
    num_choices = chosen.numel()
    if num_choices > MAX_SEARCHED_CHOICES:
        return NotImplemented
    expert_ids, order, token_ids = (chosen.new_empty(num_choices) for _ in range(3))
    launch(
        sort_choices_kernel,
        (triton.cdiv(num_choices, SORT_BLOCK),),
        chosen.contiguous(),
        expert_ids,
        order,
        token_ids,
        num_choices,
        TOP_K=chosen.shape[-1],
        BLOCK_CHOICES=SORT_BLOCK,
        BLOCK_SEARCH=SEARCH_BLOCK,
    )
    return expert_ids, order, token_ids


@triton.jit(do_not_specialize=["num_choices"])
def sort_choices_kernel(
    chosen_ptr: tl.tensor,
    expert_ids_ptr: tl.tensor,
    order_ptr: tl.tensor,
    token_ids_ptr: tl.tensor,
    num_choices: int,
    TOP_K: tl.constexpr,
    BLOCK_CHOICES: tl.constexpr,
    BLOCK_SEARCH: tl.constexpr,
) -> None:
    """Put some choices in their places. A choice's place is the number of choices that come before it."""
    choices = tl.program_id(0) * BLOCK_CHOICES + tl.arange(0, BLOCK_CHOICES)
    mask = choices < num_choices
    experts = tl.load(chosen_ptr + choices, mask=mask, other=0)
    places = tl.zeros((BLOCK_CHOICES,), tl.int32)
    for start in range(0, num_choices, BLOCK_SEARCH):
        others = start + tl.arange(0, BLOCK_SEARCH)[None, :]
        other_experts = tl.load(chosen_ptr + others, mask=others < num_choices, other=0)
        is_tied = other_experts == experts[:, None]
        comes_before = tl.where(is_tied, others < choices[:, None], other_experts < experts[:, None])
        places += tl.sum((comes_before & (others < num_choices)).to(tl.int32), axis=1)
    tl.store(expert_ids_ptr + places, experts, mask=mask)
    tl.store(order_ptr + places, choices, mask=mask)
    tl.store(token_ids_ptr + places, choices // TOP_K, mask=mask)


def sum_choices(inputs: Tensor, outputs: Tensor, weights: Tensor, order: Tensor) -> Tensor | NotImplementedType:
    total = inputs.new_empty(inputs.shape, dtype=torch.float32)
    return gather_choices(total, outputs, weights, order, is_added=False)


def add_choices(total: Tensor, outputs: Tensor, weights: Tensor, order: Tensor) -> Tensor | NotImplementedType:
    return gather_choices(total, outputs, weights, order, is_added=True)


def gather_choices(
    total: Tensor, outputs: Tensor, weights: Tensor, order: Tensor, is_added: bool
) -> Tensor | NotImplementedType:
    """Let each token gather its own outputs, and write their sum to `total` or add it."""
    num_tokens, width = total.shape
    top_k = weights.shape[-1]
    # Only if `top_k` is 1 may `order` name a choice twice, and then it cannot be inverted.
    if top_k == 1 or not total.is_contiguous():
        return NotImplemented
    check_tensor(outputs, (len(order), width), total.device)
    check_tensor(weights, (num_tokens, top_k), total.device)
    output_rows = None
    if num_tokens * top_k > MAX_SEARCHED_CHOICES:
        output_rows = order.new_full((num_tokens * top_k,), -1)
        output_rows.scatter_(0, order, torch.arange(len(order), device=order.device))
    launch(
        gather_choices_kernel,
        (num_tokens, triton.cdiv(width, CHOICE_BLOCK_WIDTH)),
        total,
        outputs.contiguous(),
        weights.contiguous(),
        order.contiguous(),
        output_rows,
        len(order),
        width,
        top_k,
        IS_ADDED=is_added,
        BLOCK_CHOICES=triton.next_power_of_2(top_k),
        BLOCK_SEARCH=SEARCH_BLOCK,
        BLOCK_WIDTH=CHOICE_BLOCK_WIDTH,
    )
    return total


@triton.jit(do_not_specialize=["num_rows"])
def gather_choices_kernel(
    total_ptr: tl.tensor,  # [tokens, width]
    outputs_ptr: tl.tensor,  # [num_rows, width]
    weights_ptr: tl.tensor,  # [tokens, top_k]
    order_ptr: tl.tensor,  # [num_rows]
    output_rows_ptr: tl.tensor,  # [tokens, top_k]: each choice's row of the outputs or -1, or None to search the order
    num_rows: int,
    width: int,
    top_k: int,
    IS_ADDED: tl.constexpr,
    BLOCK_CHOICES: tl.constexpr,
    BLOCK_SEARCH: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """Sum the weighted outputs for one block of one token's columns."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    choices = token * top_k + tl.arange(0, BLOCK_CHOICES)
    is_own = tl.arange(0, BLOCK_CHOICES) < top_k
    if output_rows_ptr is None:
        rows = tl.full((BLOCK_CHOICES,), -1, tl.int32)
        for start in range(0, num_rows, BLOCK_SEARCH):
            searched = start + tl.arange(0, BLOCK_SEARCH)[None, :]
            order = tl.load(order_ptr + searched, mask=searched < num_rows, other=-1)
            rows = tl.maximum(rows, tl.max(tl.where(order == choices[:, None], searched, -1), axis=1))
    else:
        rows = tl.load(output_rows_ptr + choices, mask=is_own, other=-1)
    has_output = is_own & (rows >= 0)
    weights = tl.load(weights_ptr + choices, mask=has_output, other=0).to(tl.float32)
    output_ptrs = outputs_ptr + rows[:, None].to(tl.int64) * width + columns
    outputs = tl.load(output_ptrs, mask=has_output[:, None] & (columns < width), other=0)
    total = tl.sum(outputs.to(tl.float32) * weights[:, None], axis=0)

    total_ptrs = total_ptr + token * width + columns
    if IS_ADDED:
        total += tl.load(total_ptrs, mask=columns < width)
        tl.debug_barrier()  # Several threads may hold the same sum, and each must read it before any writes it.
    tl.store(total_ptrs, total, mask=columns < width)
