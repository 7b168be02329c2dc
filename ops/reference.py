"""The ops in plain, differentiable torch. They are the specification that every kernel is tested against.

This file has the products, the ops on single rows, and routing. `reference_kda.py` and `reference_mla.py` have the ops
of the two kinds of attention, and `reference_dsa.py` those that K3.1 adds. They all use these letters for shapes:

    B  sequences in the batch        D  channels of a token            I  inputs of a matrix, which is `[O, I]`
    T  tokens of this call           H  heads                          O  outputs of a matrix
    S  keys, cached ones included    G  heads of keys                  E  experts
    N  tokens of the whole batch     K  channels of a query or a key   C  choices, each one expert of one token
    W  taps of a convolution         V  channels of a value            R  rank of MLA's latents

A `token_mask [B, T]` or a `key_mask [B, S]` is False at padding. `starts [B, T]` is True where one packed sequence
follows another in a row. Each may be None.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..weights.banks import Bank
from ..weights.formats import SLAB_VALUES, PackedMatrix


class RoutingRule(NamedTuple):
    """How `route` turns a token's logits into its experts and their weights."""

    top_k: int  # The number of experts that a token uses.
    num_groups: int  # The experts form so many groups of consecutive ids.
    num_kept_groups: int  # A token chooses from only so many of the groups.
    use_softmax: bool  # The scores are the logits' softmax, and not their sigmoid.
    renormalize: bool  # The chosen scores are divided by their sum.
    scale: float  # The last factor of every weight.


# Products


def linear(x: Tensor, weight: Tensor | PackedMatrix) -> Tensor:
    """Return `x @ weight.T`, from `[..., I]` to `[..., O]`, in the dtype of `x`.

    A packed matrix is multiplied in float32. It is decoded a slab of rows at a time, to bound the memory.
    """
    if isinstance(weight, Tensor):
        return F.linear(x, weight)
    return torch.cat([F.linear(x.float(), slab.decode(x.device)) for slab in weight.slabs()], dim=-1).to(x.dtype)


def transposed_linear(grad: Tensor, weight: Tensor | PackedMatrix) -> Tensor:
    """Return `grad @ weight`, from `[..., O]` to `[..., I]`, in the dtype of `grad`. It is `linear`'s backward pass."""
    if isinstance(weight, Tensor):
        return grad @ weight.to(grad.dtype)
    slabs = list(weight.slabs())
    slab_grads = grad.float().split([len(slab.codes) for slab in slabs], dim=-1)
    total = grad.new_zeros(())
    for slab_grad, slab in zip(slab_grads, slabs, strict=True):
        total = total + slab_grad @ slab.decode(grad.device)
    return total.to(grad.dtype)


def float_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight.T`, from `[..., I]` to `[..., O]`, in float32 even under autocast."""
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(x.float(), weight.float())


def rows_by_expert(x: Tensor, expert_ids: Tensor, token_ids: Tensor | None) -> list[tuple[int, Tensor]]:
    """Split the rows of `x`, or of `x[token_ids]`, into runs of equal `expert_ids`. Return each run's id and rows."""
    run_ids, run_lengths = expert_ids.unique_consecutive(return_counts=True)
    rows = x if token_ids is None else x.index_select(0, token_ids)
    return list(zip(run_ids.tolist(), rows.split(run_lengths.tolist()), strict=True))


def grouped_linear(x: Tensor, bank: Bank, expert_ids: Tensor, token_ids: Tensor | None) -> Tensor:
    """Multiply each choice's input by its expert's matrix: `out[c] = x[token_ids[c]] @ bank[expert_ids[c]].T`.

    `x` is `[N, I]`, both ids are `[C]`, and the result is `[C, O]`. Without `token_ids`, `x` is `[C, I]` and choice `c`
    takes its row `c`. Equal expert ids should be adjacent.
    """
    runs = rows_by_expert(x, expert_ids, token_ids)
    return torch.cat([linear(rows, bank.matrix(expert_id)) for expert_id, rows in runs])


def transposed_grouped_linear(grad: Tensor, bank: Bank, expert_ids: Tensor) -> Tensor:
    """Return `out[c] = grad[c] @ bank[expert_ids[c]]`, from `[C, O]` to `[C, I]`."""
    runs = rows_by_expert(grad, expert_ids, None)
    return torch.cat([transposed_linear(rows, bank.matrix(expert_id)) for expert_id, rows in runs])


def grouped_activation(
    x: Tensor,
    gates: Bank,
    ups: Bank,
    expert_ids: Tensor,
    token_ids: Tensor,
    gate_limit: float | None,
    up_limit: float | None,
) -> Tensor:
    """Return `gated_activation` of the `grouped_linear` products with two banks, from `[N, I]` to `[C, O]`."""
    gate = grouped_linear(x, gates, expert_ids, token_ids)
    up = grouped_linear(x, ups, expert_ids, token_ids)
    return gated_activation(gate, up, gate_limit, up_limit)


# Row by row. Even the simplest steps are ops, so that a back end can run a whole decoding step on its own kernels.


def float_zeros(like: Tensor) -> Tensor:
    """Return zeros with the shape and device of `like`, in float32, or in float64 if `like` is."""
    return torch.zeros_like(like, dtype=torch.promote_types(like.dtype, torch.float32))


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `x`, of any shape, in `dtype`."""
    return x.to(dtype)


def add(a: Tensor, b: Tensor) -> Tensor:
    """Return `a + b`, for any shapes that broadcast."""
    return a + b


def join_tokens(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate `[B, T, ...]` tensors along their tokens."""
    return torch.cat(list(parts), dim=1)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    """Return `x * sigmoid(gate)`, computed in float32, in the gate's dtype. All are `[..., D]`."""
    return (x * gate.float().sigmoid()).to(gate.dtype)


def rms_norm(x: Tensor, weight: Tensor | float, eps: float) -> Tensor:
    """Return `weight * x / sqrt(mean(x²) + eps)`, computed in float32, in the dtype of `x`.

    `x` is `[..., D]`, the mean is over D, and `weight` is `[D]` or one number.
    """
    x_float = x.float()
    inverse_rms = torch.rsqrt(x_float.square().mean(-1, keepdim=True) + eps)
    return (x_float * inverse_rms * weight).to(x.dtype)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Return `rms_norm(x - mean(x)) + bias`, computed in float32, in the dtype of `x`."""
    return F.layer_norm(x.float(), weight.shape, weight.float(), bias.float(), eps).to(x.dtype)


def gated_activation(gate: Tensor, up: Tensor, gate_limit: float | None, up_limit: float | None) -> Tensor:
    """Return SiTU, `cap(gate, gate_limit) * sigmoid(gate) * cap(up, up_limit)`, computed in float32.

    `cap(x, limit)` is `limit * tanh(x / limit)`, or `x` if the limit is None. So without limits this is
    `silu(gate) * up`. All tensors are `[..., D]`, and the result has the gate's dtype.
    """

    def cap(x: Tensor, limit: float | None) -> Tensor:
        return x if limit is None else limit * torch.tanh(x / limit)

    gate_float = gate.float()
    return (cap(gate_float, gate_limit) * gate_float.sigmoid() * cap(up.float(), up_limit)).to(gate.dtype)


def blend(candidates: Sequence[Tensor], scores: Sequence[Tensor]) -> Tensor:
    """Return `Σ softmax(scores)[i] * candidates[i]`, summed in float32, in the last candidate's dtype.

    Each candidate is `[..., D]`, and its score is `[..., 1]`.
    """
    weights = torch.stack(list(scores)).float().softmax(0).unbind()
    total = candidates[0] * weights[0]
    for candidate, weight in zip(candidates[1:], weights[1:], strict=True):
        total = torch.addcmul(total, candidate, weight)
    return total.to(candidates[-1].dtype)


def mix_residuals(candidates: Sequence[Tensor], norm_weight: Tensor, query: Tensor, eps: float) -> Tensor:
    """Attend over depth: `blend` the candidates, each with the score `query · rms_norm(candidate, norm_weight, eps)`.

    The candidates and the result are `[..., D]`, `norm_weight` is `[D]`, and `query` is `[1, D]`.
    """
    weighted_query = norm_weight.float() * query[0].float()

    def score(candidate: Tensor) -> Tensor:
        product = (candidate * weighted_query).sum(-1, keepdim=True)
        return product * torch.rsqrt(candidate.square().mean(-1, keepdim=True) + eps)

    return blend(candidates, [score(candidate.float()) for candidate in candidates])


# Routing


def route(logits: Tensor, bias: Tensor, rule: RoutingRule) -> tuple[Tensor, Tensor]:
    """Choose experts from `logits [N, E]`. Return their weights and their ids, both `[N, top_k]` in no set order.

    The scores are the logits' sigmoid or softmax. A token takes the `top_k` largest of `scores + bias [E]`, within the
    `kept_groups` groups whose two best have the largest sum. The weights are the chosen scores without the bias,
    divided by their sum if the rule says so, times its scale.
    """
    scores = logits.softmax(-1) if rule.use_softmax else logits.sigmoid()
    biased = scores.detach() + bias
    if rule.num_groups > rule.num_kept_groups:
        by_group = biased.unflatten(-1, (rule.num_groups, -1))
        group_scores = by_group.topk(2).values.sum(-1)
        kept_groups = group_scores.topk(rule.num_kept_groups).indices
        is_dropped = torch.ones_like(group_scores, dtype=torch.bool).scatter_(-1, kept_groups, False)
        biased = by_group.masked_fill(is_dropped.unsqueeze(-1), -torch.inf).flatten(-2)
    chosen = biased.topk(rule.top_k, sorted=False).indices
    weights = scores.gather(-1, chosen)
    if rule.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights * rule.scale, chosen


def sort_choices(chosen: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sort the choices `[N, top_k]` by expert, and keep the tokens' order within an expert.

    Return three `[C]` tensors: each choice's expert, its index in the flattened `chosen`, and its token.
    Only a kernel needs `num_experts`, which is above every id.
    """
    expert_ids, order = chosen.flatten().sort(stable=True)
    token_ids = order // chosen.shape[-1]
    return expert_ids, order, token_ids


def add_choices(total: Tensor, outputs: Tensor, weights: Tensor, order: Tensor) -> Tensor:
    """Do `total[order[c] // top_k] += weights.flatten()[order[c]] * outputs[c]` in place, and return `total`.

    `total` is `[N, D]`, `outputs` is `[C, D]`, and `weights` is `[N, top_k]`. `order [C]` is any part of the order from
    `sort_choices`. It may repeat an index only if `top_k` is 1.
    """
    choice_weights = weights.reshape(-1, 1).index_select(0, order)
    token_ids = order // weights.shape[-1]
    return total.index_add_(0, token_ids, (outputs * choice_weights).to(total.dtype))


# Fused ops. Each is a few of the ops above, which a GPU does in one launch.


def gated_linear(
    x: Tensor, gate: Tensor | PackedMatrix, up: Tensor | PackedMatrix, gate_limit: float | None, up_limit: float | None
) -> Tensor:
    """Return `gated_activation` of the `linear` products with two matrices of one shape and format."""
    return gated_activation(linear(x, gate), linear(x, up), gate_limit, up_limit)


def rms_norm_as(x: Tensor, weight: Tensor | float, eps: float, dtype: torch.dtype) -> Tensor:
    """Return `rms_norm` in another dtype."""
    return cast(rms_norm(x, weight, eps), dtype)


def read_residuals(
    candidates: Sequence[Tensor],
    update: Tensor | None,
    norm_weight: Tensor,
    query: Tensor,
    eps: float,
    output_weight: Tensor,
    output_eps: float,
) -> tuple[Tensor, Tensor]:
    """Add any `update` to the last candidate. Return the `rms_norm` of `mix_residuals`, and that last candidate."""
    *blocks, running_sum = candidates
    if update is not None:
        running_sum = add(running_sum, update)
    mixed = mix_residuals([*blocks, running_sum], norm_weight, query, eps)
    return rms_norm(mixed, output_weight, output_eps), running_sum


def sum_choices(inputs: Tensor, outputs: Tensor, weights: Tensor, order: Tensor) -> Tensor:
    """Return `add_choices` for a total that starts as `float_zeros(inputs)`."""
    return add_choices(float_zeros(inputs), outputs, weights, order)


# Checksums


def block_checksums(blocks: Tensor, keys: Tensor) -> Tensor:
    """Read each row of the bytes `[blocks, 4 * words]` as int32, and return its dot product with `keys [words]`.

    The result is int64 `[blocks]`, and wraps around.
    """
    wide_keys = keys.long()
    sums = []
    for slab in blocks.split(SLAB_VALUES // len(keys)):
        words = slab.clone().view(torch.int32)  # The copy is aligned.
        sums.append((words * wide_keys).sum(-1))
    return torch.cat(sums)
