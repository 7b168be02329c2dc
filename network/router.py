"""The router, which chooses each token's experts, and the sorting that takes tokens to them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..configuration_kimi_k3 import KimiK3TextConfig
from ..ops.dispatch import Ops
from ..ops.reference import RoutingRule
from ..weights.waves import Choices, RoutedTokens
from .linear import OpsModule


class Routing(NamedTuple):
    """A router's float32 logits `[tokens, experts]`, and its choices' weights and ids `[tokens, top_k]`."""

    router_logits: Tensor
    expert_weights: Tensor
    chosen_experts: Tensor


class Router(OpsModule):
    """Scores every expert for each token. A bias steers which ones are chosen, but not how much they weigh."""

    e_score_correction_bias: Tensor

    def __init__(self, config: KimiK3TextConfig, num_experts: int) -> None:
        super().__init__()
        self.top_k = config.num_experts_per_token
        self.num_groups = config.num_expert_group
        self.num_kept_groups = config.topk_group
        self.use_softmax = config.moe_router_activation_func == "softmax"
        self.renormalize = config.moe_renormalize and self.top_k > 1
        self.scale = config.routed_scaling_factor
        self.weight = nn.Parameter(torch.empty(num_experts, config.hidden_size))
        self.register_buffer("e_score_correction_bias", torch.zeros(num_experts, dtype=torch.float32))

    def forward(self, x: Tensor) -> Routing:
        """Route `[tokens, hidden]`."""
        logits = self.ops.float_linear(x, self.weight)
        rule = RoutingRule(
            self.top_k, self.num_groups, self.num_kept_groups, self.use_softmax, self.renormalize, self.scale
        )
        weights, chosen = self.ops.route(logits, self.e_score_correction_bias, rule)
        return Routing(logits, weights, chosen)


class TokenDispatcher:
    """Takes tokens to their experts within one process. `ExpertParallel` does the same across several."""

    def dispatch(
        self, ops: Ops, inputs: Tensor, weights: Tensor, chosen: Tensor, token_mask: Tensor | None, num_experts: int
    ) -> tuple[RoutedTokens, Callable[[Tensor], Tensor]]:
        """Return the work for this process's experts, and the function that brings their sum back to the tokens."""
        is_wanted = None if token_mask is None else token_mask.reshape(-1, 1).expand_as(chosen)
        choices = sort_by_expert(ops, chosen, is_wanted, num_experts)
        return RoutedTokens(inputs, weights, choices), lambda total: total

    def adapter_weight(self, weight: Tensor) -> Tensor:
        """Return a matrix of an adapter on the experts, as this process must use it."""
        return weight


def sort_by_expert(ops: Ops, chosen: Tensor, is_wanted: Tensor | None, num_experts: int) -> Choices:
    """Sort the choices `[tokens, top_k]`, and leave out those that a mask of that shape does not want."""
    choices = Choices(*ops.sort_choices(chosen, num_experts))
    if is_wanted is None:
        return choices
    return choices.select(is_wanted.flatten()[choices.order])
