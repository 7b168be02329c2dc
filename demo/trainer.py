"""One step of training: Muon for the hidden matrices, Adam for the rest, and K3's balancing of the experts."""

from collections.abc import Sequence

import torch

from ..modeling_kimi_k3 import KimiK3ForCausalLM
from ..network.router import Router
from ..training.balancing import balanced_bias, margins
from .batches import Batch
from .muon import Muon

MUON_RATE, EMBEDDING_RATE, HEAD_RATE, OTHER_RATE = 0.012, 0.04, 0.004, 0.006
WARM_UP_STEPS = 20
DECAY_SHARE = 0.6
BIAS_RATE = 0.2  # a step holds too few tokens to set the routers' bias outright


def schedule(step: int, steps: int) -> float:
    """The share of the full learning rate: up, level, then straight down."""
    return min((step + 1) / WARM_UP_STEPS, 1, (1 - step / steps) / DECAY_SHARE)


class Trainer:
    def __init__(self, model: KimiK3ForCausalLM) -> None:
        self.model = model.train()
        self.routers = [module for module in model.modules() if isinstance(module, Router)]
        rest = dict(model.named_parameters())
        embedding, head = rest.pop("model.embed_tokens.weight"), rest.pop("lm_head.weight")
        # Routers and the other thin matrices are rows of unrelated scorers, which should not be orthogonalised.
        self.muon = Muon([rest.pop(name) for name, x in list(rest.items()) if x.ndim == 2 and len(x) >= 64])
        groups = [([embedding], EMBEDDING_RATE), ([head], HEAD_RATE), (list(rest.values()), OTHER_RATE)]
        self.adam = torch.optim.Adam(
            [{"params": params, "full_rate": rate} for params, rate in groups], betas=(0.85, 0.97), fused=True
        )

    def step(self, batches: Sequence[Batch], share: float) -> list[float]:
        """Learn from the batches at this share of the full rates. Returns the loss of each."""
        losses, router_logits = [], []
        for batch in batches:
            output = self.model(input_ids=batch.input_ids, labels=batch.labels, output_router_logits=True)
            output.loss.backward()
            losses.append(output.loss.item())
            router_logits.append(torch.stack(output.router_logits).detach())
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0, error_if_nonfinite=True)
        for group in self.adam.param_groups:
            group["lr"] = group["full_rate"] * share
        self.adam.step()
        self.muon.step(MUON_RATE * share)
        self.model.zero_grad()
        for router, logits in zip(self.routers, torch.cat(router_logits, dim=1), strict=True):
            bias = router.e_score_correction_bias
            bias.lerp_(balanced_bias(margins(router, logits), router.top_k), BIAS_RATE)
        return losses
