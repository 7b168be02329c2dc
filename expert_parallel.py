"""Expert parallelism: each rank runs its own experts on the tokens of all.

With 16 choices, a token needs nearly every rank, so all get all tokens and their partial sums are added up.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class ExpertGroup:
    """Ranks that share out the experts. Each `copies` neighbours are tensor parallel, and have the same tokens."""

    group: Any
    copies_group: Any
    rank: int
    size: int
    copies: int

    def own(self, experts: int) -> range:
        return range(experts * self.rank // self.size, experts * (self.rank + 1) // self.size)

    def shared_weight(self, weight: Tensor) -> Tensor:
        """An adapter's, whose gradient each of the copies has only a part of."""
        return weight if self.copies == 1 else _SumGradient.apply(weight, self.copies_group)

    def __deepcopy__(self, memo: dict[int, object]) -> "ExpertGroup":
        return self


class Exchange:
    """One layer's tokens. `spread` and `collect` are each other's backward pass."""

    def __init__(self, ranks: ExpertGroup, tokens: Tensor) -> None:
        self.ranks, batch = ranks, ranks.rank // ranks.copies
        counts = tokens.new_zeros(ranks.size // ranks.copies, dtype=torch.int64)
        counts[batch] = len(tokens)
        dist.all_reduce(counts, dist.ReduceOp.MAX, ranks.group)
        self.before, self.after = int(counts[:batch].sum()), int(counts[batch + 1 :].sum())

    def spread(self, own: Tensor) -> Tensor:
        is_first = self.ranks.rank % self.ranks.copies == 0
        rows = F.pad(own if is_first else torch.zeros_like(own), (0, 0, self.before, self.after)).clone()
        dist.all_reduce(rows, group=self.ranks.group)
        return rows

    def collect(self, rows: Tensor) -> Tensor:
        dist.all_reduce(rows := rows.clone(memory_format=torch.contiguous_format), group=self.ranks.group)
        return rows[self.before : len(rows) - self.after].clone()

    def gather(
        self, x: Tensor, weights: Tensor, chosen: Tensor, real: Tensor | None, experts: int
    ) -> tuple[Tensor, ...]:
        """All ranks' inputs, weights and choices, which of the choices are this rank's, and a 0 for `reduce`."""
        chosen = chosen if real is None else chosen.masked_fill(~real.reshape(-1, 1), -1)
        joined = torch.cat([x, weights, chosen], dim=1)  # float32 holds them all, and one collective has one order
        if torch.is_grad_enabled():  # every rank takes part in the backward pass, whatever it has to train
            joined.requires_grad_()
        joined = _Adjoints.apply(joined, self.spread, self.collect)
        inputs, weights, chosen = joined.split([x.shape[1], weights.shape[1], chosen.shape[1]], dim=1)
        chosen, own = chosen.long(), self.ranks.own(experts)
        is_own = (chosen >= own.start) & (chosen < own.stop)
        return inputs.to(x.dtype), weights, chosen.clamp(min=0), is_own, joined[:0].sum()

    def reduce(self, total: Tensor, zero: Tensor) -> Tensor:
        """`zero` ties the result to what was gathered, even if this rank had nothing to run."""
        return _Adjoints.apply(total + zero, self.collect, self.spread)


class _Adjoints(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forwards: Any, backwards: Any) -> Tensor:
        ctx.backwards = backwards
        ctx.save_for_backward(x.new_empty(0))  # checkpointing recomputes only as far as the last saved tensor
        return forwards(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.backwards(grad), None, None


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dist.all_reduce(grad := grad.clone(memory_format=torch.contiguous_format), group=ctx.group)
        return grad, None
