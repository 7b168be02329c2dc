"""Quantile balancing, which sets the routers' biases when K3 is trained from the start.

A token takes the `top_k` experts whose score plus bias is highest. Balancing gives each expert the bias with which it
would have been taken by its fair share of the last step's tokens. No auxiliary loss is needed.
"""

import contextlib
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import TrainerCallback

from ..internals import peft
from ..internals.torch import is_in_backward_pass
from ..network.moe import LatentMoE
from ..network.router import Router, Routing


def cutoff_margins(router: Router, logits: Tensor) -> Tensor:
    """Map a router's logits `[tokens, experts]` to the bias with which each expert would reach each token's cut-off.

    The cut-off is the biased score of the best expert that the token did not take.
    """
    logits = logits.detach()
    scores = logits.softmax(-1) if router.use_softmax else logits.sigmoid()
    biased_scores = scores + router.e_score_correction_bias
    cutoffs = biased_scores.topk(router.top_k + 1).values[:, -1:]
    return cutoffs - scores


def balanced_bias(token_margins: Tensor, top_k: int) -> Tensor:
    """Map `margins [tokens, experts]` to the bias that puts each expert above the cut-off for its share of tokens."""
    fair_share = top_k / token_margins.shape[1]
    bias = token_margins.quantile(fair_share, dim=0)
    return bias - bias.mean()


class QuantileBalancing(TrainerCallback):
    """After each optimizer step, moves each bias by `rate` of the way to the balanced one for that step's tokens."""

    def __init__(self, rate: float = 1.0) -> None:
        if not 0 < rate <= 1:
            raise ValueError(f"rate is {rate}, and must lie above 0 and up to 1")
        self.rate = rate
        self.hooks = contextlib.ExitStack()
        self.step_margins: dict[Router, list[Tensor]] = {}  # A router has a tensor for each batch of the present step.

    def on_train_begin(self, args: object, state: object, control: object, model: nn.Module, **kwargs: Any) -> None:
        if peft.has_peft_config(model):
            raise ValueError("An adapter does not store the routers' biases, so balancing is for full training only")
        self.hooks.close()
        self.step_margins = {}
        for moe in moe_layers(model):
            if moe.gate.top_k < moe.num_experts:  # Otherwise every token takes every expert.
                self.step_margins[moe.gate] = []
                self.hooks.enter_context(moe.register_forward_hook(self.collect_margins))

    def collect_margins(
        self, moe: LatentMoE, inputs: tuple[Tensor, Tensor | None], outputs: tuple[Tensor, Routing]
    ) -> None:
        """Keep the margins of one batch's tokens, without its padding. This is a forward hook."""
        # Gradient checkpointing repeats the call in the backward pass, which would count the tokens twice.
        if not moe.training or is_in_backward_pass():
            return
        _, token_mask = inputs
        _, routing = outputs
        token_margins = cutoff_margins(moe.gate, routing.router_logits)
        if token_mask is not None:
            token_margins = token_margins[token_mask.flatten()]
        self.step_margins[moe.gate].append(token_margins)

    def on_step_end(self, args: object, state: object, control: object, **kwargs: Any) -> None:
        for router, batches in self.step_margins.items():
            token_margins = concatenate_ranks(torch.cat(batches).cpu())
            bias = router.e_score_correction_bias
            bias.lerp_(balanced_bias(token_margins, router.top_k).to(bias), self.rate)
            batches.clear()

    def on_train_end(self, args: object, state: object, control: object, **kwargs: Any) -> None:
        self.hooks.close()


def moe_layers(model: nn.Module) -> list[LatentMoE]:
    """Find the MoEs by name, since a model that was loaded as remote code has its own copy of the class."""
    return [cast("LatentMoE", module) for name, module in model.named_modules() if name.endswith("block_sparse_moe")]


def concatenate_ranks(rows: Tensor) -> Tensor:
    """Return the rows of all the ranks, which may have different numbers of them."""
    if not dist.is_initialized():
        return rows
    rows_by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(rows_by_rank, rows)
    return torch.cat(rows_by_rank)
