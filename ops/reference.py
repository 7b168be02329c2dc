"""Ops in plain, differentiable torch: the specification that kernels are tested against.

These are the products, norms and routing. `ops_reference_kda` and `ops_reference_mla` have the rest.

Shape letters: B batch, T tokens, H heads, S keys, G heads of keys, K channels of a head, D channels, W taps.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..weights.banks import Bank
from ..weights.formats import PackedMatrix


class RoutingRule(NamedTuple):
    top_k: int
    groups: int
    kept_groups: int
    softmax: bool
    renormalize: bool
    scale: float


def linear(x: Tensor, weight: Tensor | PackedMatrix) -> Tensor:
    if isinstance(weight, Tensor):
        return F.linear(x, weight)
    return torch.cat([F.linear(x.float(), slab.decode(x.device)) for slab in weight.slabs()], dim=-1).to(x.dtype)


def float_linear(x: Tensor, weight: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(x.float(), weight.float())


def rows_by_expert(x: Tensor, ids: Tensor, sources: Tensor | None) -> list[tuple[int, Tensor]]:
    """Each id with its adjacent rows of `x`, or of `x[sources]`."""
    distinct, counts = ids.unique_consecutive(return_counts=True)
    rows = x if sources is None else x.index_select(0, sources)
    return list(zip(distinct.tolist(), rows.split(counts.tolist()), strict=True))


def grouped_linear(x: Tensor, bank: Bank, ids: Tensor, sources: Tensor | None) -> Tensor:
    """Row `r` is the matrix `ids[r]` times row `r` of `x`, or row `sources[r]`. Equal ids should be adjacent."""
    return torch.cat([linear(rows, bank.matrix(index)) for index, rows in rows_by_expert(x, ids, sources)])


def grouped_activation(
    x: Tensor, gates: Bank, ups: Bank, ids: Tensor, sources: Tensor, gate_limit: float | None, up_limit: float | None
) -> Tensor:
    gate, up = (grouped_linear(x, bank, ids, sources) for bank in (gates, ups))
    return gated_activation(gate, up, gate_limit, up_limit)


def transposed_linear(grad: Tensor, weight: Tensor | PackedMatrix) -> Tensor:
    """`grad @ weight`. A packed matrix is decoded a slab at a time."""
    if isinstance(weight, Tensor):
        return grad @ weight.to(grad.dtype)
    slabs = list(weight.slabs())
    parts = zip(grad.float().split([len(slab.codes) for slab in slabs], dim=-1), slabs, strict=True)
    return sum((part @ slab.decode(grad.device) for part, slab in parts), grad.new_zeros(())).to(grad.dtype)


def transposed_grouped_linear(grad: Tensor, bank: Bank, ids: Tensor) -> Tensor:
    return torch.cat([transposed_linear(rows, bank.matrix(index)) for index, rows in rows_by_expert(grad, ids, None)])


def float_zeros(like: Tensor) -> Tensor:
    return torch.zeros_like(like, dtype=torch.promote_types(like.dtype, torch.float32))


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


def add(a: Tensor, b: Tensor) -> Tensor:
    return a + b


def join_tokens(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts), dim=1)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return (x * gate.float().sigmoid()).to(gate.dtype)


def rms_norm(x: Tensor, weight: Tensor | float, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def gated_activation(gate: Tensor, up: Tensor, gate_limit: float | None, up_limit: float | None) -> Tensor:
    """SiTU: `silu(gate) * up` with each linear factor softly capped at its limit, where it has one."""

    def capped(x: Tensor, limit: float | None) -> Tensor:
        return x if limit is None else limit * torch.tanh(x / limit)

    wide = gate.float()
    return (capped(wide, gate_limit) * wide.sigmoid() * capped(up.float(), up_limit)).to(gate.dtype)


def blend(candidates: Sequence[Tensor], scores: Sequence[Tensor]) -> Tensor:
    """The candidates' sum, weighted by the softmax of their `[..., 1]` scores."""
    shares = torch.stack(list(scores)).float().softmax(0).unbind()
    total = candidates[0] * shares[0]
    for candidate, share in zip(candidates[1:], shares[1:], strict=True):
        total = torch.addcmul(total, candidate, share)
    return total.to(candidates[-1].dtype)


def mix_residuals(candidates: Sequence[Tensor], norm_weight: Tensor, query: Tensor, eps: float) -> Tensor:
    """Attention over depth: each `[..., D]` candidate is scored by its normalised product with `query [1, D]`."""
    probe = norm_weight.float() * query[0].float()
    scores = [
        (wide * probe).sum(-1, keepdim=True) * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
        for wide in (candidate.float() for candidate in candidates)
    ]
    return blend(candidates, scores)


def route(logits: Tensor, bias: Tensor, rule: RoutingRule) -> tuple[Tensor, Tensor]:
    """The chosen experts' weights and indices, both `[tokens, top_k]` in no set order."""
    scores = logits.softmax(-1) if rule.softmax else logits.sigmoid()
    biased = scores.detach() + bias
    if rule.groups > rule.kept_groups:
        grouped = biased.unflatten(-1, (rule.groups, -1))
        best = grouped.topk(2).values.sum(-1).topk(rule.kept_groups).indices
        dropped = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter_(-1, best, False)
        biased = grouped.masked_fill(dropped.unsqueeze(-1), -torch.inf).flatten(-2)
    chosen = biased.topk(rule.top_k, sorted=False).indices
    weights = scores.gather(-1, chosen)
    if rule.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights * rule.scale, chosen


def sort_choices(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """All choices, by expert: each one's expert, its place in the flattened `chosen`, and its token."""
    ids, order = chosen.flatten().sort(stable=True)
    return ids, order, order // chosen.shape[-1]


def add_choices(total: Tensor, outputs: Tensor, weights: Tensor, order: Tensor) -> Tensor:
    """Add the outputs for the choices `order`, each by its weight, to their tokens' rows of `total`, in place."""
    shares = weights.reshape(-1, 1).index_select(0, order)
    return total.index_add_(0, order // weights.shape[-1], (outputs * shares).to(total.dtype))
