"""Keeping adapters equal on all ranks of a model that FSDP has sharded.

FSDP knows only the parameters that were there at loading. Each rank would draw an adapter of its own, and train it on
its own batches alone.
"""

from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..internals import peft
from ..internals.torch import call_after_backward, tree_leaves


@dataclass(eq=False)
class ReplicatedAdapters:
    """Hooks that give every rank the first rank's adapters, and average their gradients after each backward pass."""

    group: "dist.ProcessGroup"
    weights: list[nn.Parameter] = field(default_factory=list)  # These were trainable in the latest call.
    is_average_queued: bool = False

    def __deepcopy__(self, memo: dict[int, object]) -> "ReplicatedAdapters":
        return ReplicatedAdapters(self.group)

    def attach(self, model: PreTrainedModel) -> None:
        model.register_forward_pre_hook(self.share_new_weights)
        # Lazy logits lead back to the hidden states by a way of their own, which passes none of the model's outputs.
        for module in dict.fromkeys([model, model.base_model]):
            module.register_forward_hook(self.watch_outputs)

    def share_new_weights(self, model: nn.Module, args: object) -> None:
        known = set(self.weights)
        adapter_weights = peft.adapter_parameters(model) if peft.has_peft_config(model) else []
        self.weights = [
            weight for weight in adapter_weights if weight.requires_grad and not hasattr(weight, "full_tensor")
        ]
        self.is_average_queued = False  # A backward pass that failed would have left it set.
        for weight in self.weights:
            if weight not in known:
                dist.broadcast(weight.data, group=self.group, group_src=0)

    def watch_outputs(self, module: nn.Module, args: object, outputs: object) -> None:
        for output in tree_leaves(outputs):
            if self.weights and isinstance(output, Tensor) and output.requires_grad:
                output.register_hook(self.queue_average)

    def queue_average(self, grad: Tensor) -> None:
        """Wait for the end of the pass, since the ranks may reach different experts' adapters, and in any order."""
        if not self.is_average_queued:
            self.is_average_queued = True
            call_after_backward(self.average_gradients)

    @torch.no_grad()
    def average_gradients(self) -> None:
        """Average the gradients in place. What earlier passes have added up is equal on all ranks, and stays so."""
        self.is_average_queued = False
        num_users = torch.tensor(
            [int(weight.grad is not None) for weight in self.weights], device=self.weights[0].device
        )
        dist.all_reduce(num_users, group=self.group)
        for weight, count in zip(self.weights, num_users.tolist(), strict=True):
            if count == 0:
                continue
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            dist.all_reduce(weight.grad, group=self.group)
            weight.grad.div_(self.group.size())
