"""One step of training: Muon for the hidden matrices, Adam for the rest, and K3's balancing of the experts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..modeling_kimi_k3 import KimiK3ForCausalLM
from ..network.router import Router
from ..training.balancing import balanced_bias, cutoff_margins
from .batches import Batch
from .muon import Muon

# These are the peak learning rates. All but the first are Adam's.
MUON_LR = 0.012
EMBEDDING_LR = 0.04
HEAD_LR = 0.004
OTHER_LR = 0.006

WARM_UP_STEPS = 20
DECAY_SHARE = 0.6  # The learning rates fall over this last part of the run.
MAX_GRADIENT_NORM = 1.0
# Routers and the other matrices with few rows hold unrelated scorers, which should not be orthogonalised.
MIN_MUON_ROWS = 64
# A step holds too few tokens to set a router's bias outright, so the bias moves only this share of the way.
BIAS_UPDATE_RATE = 0.2


def lr_schedule(step: int, steps: int) -> float:
    """Return the share of the peak learning rates at a step, counted from 0. It rises, stays level, and falls to 0."""
    warm_up = (step + 1) / WARM_UP_STEPS
    decay = (1 - step / steps) / DECAY_SHARE
    return min(warm_up, 1, decay)


class Trainer:
    """A model in training mode, with its two optimizers."""

    def __init__(self, model: KimiK3ForCausalLM) -> None:
        self.model = model.train()
        self.routers = [module for module in model.modules() if isinstance(module, Router)]

        parameters = dict(model.named_parameters())
        embedding = parameters.pop("model.embed_tokens.weight")
        head = parameters.pop("lm_head.weight")
        hidden_matrices = []
        others = []
        for parameter in parameters.values():
            if parameter.ndim == 2 and len(parameter) >= MIN_MUON_ROWS:
                hidden_matrices.append(parameter)
            else:
                others.append(parameter)

        self.muon = Muon(hidden_matrices)
        adam_groups = [
            {"params": [embedding], "peak_lr": EMBEDDING_LR},
            {"params": [head], "peak_lr": HEAD_LR},
            {"params": others, "peak_lr": OTHER_LR},
        ]
        self.adam = torch.optim.Adam(adam_groups, betas=(0.85, 0.97), fused=True)

    def step(self, batches: Sequence[Batch], lr_scale: float) -> list[float]:
        """Make one update from all the batches, at `lr_scale` times the peak rates. Return each batch's loss."""
        losses = []
        router_logits = []
        for batch in batches:
            output = self.model(input_ids=batch.input_ids, labels=batch.labels, output_router_logits=True)
            output.loss.backward()
            losses.append(output.loss.item())
            router_logits.append(torch.stack(output.router_logits).detach())

        torch.nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRADIENT_NORM, error_if_nonfinite=True)
        for group in self.adam.param_groups:
            group["lr"] = group["peak_lr"] * lr_scale
        self.adam.step()
        self.muon.step(MUON_LR * lr_scale)
        self.model.zero_grad()
        self.balance_experts(torch.cat(router_logits, dim=1))
        return losses

    def balance_experts(self, router_logits: Tensor) -> None:
        """Move each router's bias towards one that spreads `router_logits [routers, tokens, experts]` evenly."""
        for router, logits in zip(self.routers, router_logits, strict=True):
            target = balanced_bias(cutoff_margins(router, logits), router.top_k)
            router.e_score_correction_bias.lerp_(target, BIAS_UPDATE_RATE)
