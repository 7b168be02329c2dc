"""Quantile balancing, which sets the routers' biases when K3 is trained from the start."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import TrainerCallback

from ..network.moe import LatentMoE
from ..network.router import Router


def margins(router: Router, logits: Tensor) -> Tensor:
    """`[tokens, experts]`: the bias with which each expert would just reach each token's cut-off."""
    scores = logits.detach().softmax(-1) if router.softmax else logits.detach().sigmoid()
    return (scores + router.e_score_correction_bias).topk(router.top_k + 1).values[:, -1:] - scores


def balanced_bias(margins: Tensor, top_k: int) -> Tensor:
    """The bias that would put each expert above the cut-off for its fair share of the tokens."""
    wanted = margins.quantile(top_k / margins.shape[1], dim=0)
    return wanted - wanted.mean()


class QuantileBalancing(TrainerCallback):
    """After each optimizer step, moves each bias by `rate` of the way to the balanced one for that step's tokens."""

    def __init__(self, rate: float = 1.0) -> None:
        if not 0 < rate <= 1:
            raise ValueError(f"rate is {rate}, and must lie above 0 and up to 1")
        self.rate, self.hooks = rate, contextlib.ExitStack()
        self.seen: dict[Router, list[Tensor]] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        if hasattr(model, "peft_config"):
            raise ValueError("An adapter does not store the routers' biases, so balancing is for full training only")
        self.hooks.close()
        # By name, since a model that was loaded as remote code has its own copy of the class.
        layers: list[Any] = [x for name, x in model.named_modules() if name.endswith("block_sparse_moe")]
        self.seen = {layer.gate: [] for layer in layers if layer.gate.top_k < layer.num_experts}
        for layer in (layer for layer in layers if layer.gate in self.seen):
            self.hooks.enter_context(layer.register_forward_hook(self.record))

    def record(self, layer: LatentMoE, inputs: tuple[Tensor, Tensor | None], outputs: tuple[Tensor, Tensor]) -> None:
        is_recomputation = torch._C._current_graph_task_id() != -1
        if layer.training and not is_recomputation:
            real, found = inputs[1], margins(layer.gate, outputs[1])
            self.seen[layer.gate].append(found if real is None else found[real.flatten()])

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        for router, batches in self.seen.items():
            parts: list[Any] = [torch.cat(batches).cpu()]
            if dist.is_initialized():
                own, parts = parts[0], [None] * dist.get_world_size()
                dist.all_gather_object(parts, own)
            bias = router.e_score_correction_bias
            bias.lerp_(balanced_bias(torch.cat(parts), router.top_k).to(bias), self.rate)
            batches.clear()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.hooks.close()
