"""Expert parallelism: each rank runs its own experts on the tokens of all ranks.

With 16 choices, a token needs nearly every rank. So every rank gets every token, and their partial sums are added up.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..network.router import TokenDispatcher, sort_by_expert
from ..ops.dispatch import Ops
from ..weights.waves import RoutedTokens

Collective = Callable[[Tensor], Tensor]

NO_EXPERT = -1


@dataclass(frozen=True)
class ExpertParallel(TokenDispatcher):
    """The dispatcher of the ranks that share out the experts.

    Each `tp_size` neighbours among them are also tensor parallel, and so have the same tokens.
    """

    group: "dist.ProcessGroup"
    tp_group: "dist.ProcessGroup"
    rank: int
    size: int
    tp_size: int

    def __deepcopy__(self, memo: dict[int, object]) -> "ExpertParallel":
        return self

    def own_experts(self, num_experts: int) -> range:
        return range(num_experts * self.rank // self.size, num_experts * (self.rank + 1) // self.size)

    def dispatch(
        self, ops: Ops, inputs: Tensor, weights: Tensor, chosen: Tensor, token_mask: Tensor | None, num_experts: int
    ) -> tuple[RoutedTokens, Collective]:
        exchange = TokenExchange(self, inputs)
        if token_mask is not None:
            chosen = chosen.masked_fill(~token_mask.reshape(-1, 1), NO_EXPERT)
        # float32 holds all three, and a single collective cannot get out of order between the ranks.
        joined = torch.cat([inputs, weights, chosen], dim=1)
        if torch.is_grad_enabled():  # Every rank takes part in the backward pass, whatever it has to train.
            joined.requires_grad_()
        joined = AdjointPair.apply(joined, exchange.all_gather, exchange.reduce_scatter)

        all_inputs, all_weights, all_chosen = joined.split([inputs.shape[1], weights.shape[1], chosen.shape[1]], dim=1)
        all_chosen = all_chosen.long()
        own = self.own_experts(num_experts)
        is_own = (all_chosen >= own.start) & (all_chosen < own.stop)
        choices = sort_by_expert(ops, all_chosen.clamp(min=0), is_own, num_experts)
        # This zero ties the result to what was gathered, even if this rank has nothing to run.
        zero = joined[:0].sum()

        def combine(total: Tensor) -> Tensor:
            return AdjointPair.apply(total + zero, exchange.reduce_scatter, exchange.all_gather)

        return RoutedTokens(all_inputs.to(inputs.dtype), all_weights, choices), combine

    def adapter_weight(self, weight: Tensor) -> Tensor:
        """Each tensor parallel rank computes only a part of an adapter's gradient, so theirs are summed."""
        return weight if self.tp_size == 1 else SumGradient.apply(weight, self.tp_group)


class TokenExchange:
    """The collectives for one layer's tokens, of which the ranks may have different numbers.

    Both are built on `all_reduce`, and each is the other's backward pass.
    """

    def __init__(self, ranks: ExpertParallel, tokens: Tensor) -> None:
        self.ranks = ranks
        own_batch = ranks.rank // ranks.tp_size
        counts = tokens.new_zeros(ranks.size // ranks.tp_size, dtype=torch.int64)
        counts[own_batch] = len(tokens)
        dist.all_reduce(counts, dist.ReduceOp.MAX, ranks.group)
        self.rows_before = int(counts[:own_batch].sum())
        self.rows_after = int(counts[own_batch + 1 :].sum())

    def all_gather(self, own_rows: Tensor) -> Tensor:
        """Return the rows of all ranks. Of the ranks that have the same tokens, only the first sends them."""
        if self.ranks.rank % self.ranks.tp_size:
            own_rows = torch.zeros_like(own_rows)
        rows = F.pad(own_rows, (0, 0, self.rows_before, self.rows_after)).clone()
        dist.all_reduce(rows, group=self.ranks.group)
        return rows

    def reduce_scatter(self, all_rows: Tensor) -> Tensor:
        """Sum over the ranks, and return this rank's rows."""
        total = all_rows.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.ranks.group)
        return total[self.rows_before : len(total) - self.rows_after].clone()


class AdjointPair(torch.autograd.Function):
    """One collective in the forward pass, and another on the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forwards: Collective, backwards: Collective) -> Tensor:
        ctx.backwards = backwards
        ctx.save_for_backward(x.new_empty(0))  # Checkpointing recomputes only as far as the last saved tensor.
        return forwards(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.backwards(grad), None, None


class SumGradient(torch.autograd.Function):
    """The identity, whose gradient is summed over a group of ranks."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: "dist.ProcessGroup") -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        total = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total, None
