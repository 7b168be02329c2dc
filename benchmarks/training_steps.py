"""A training step, and timing one with LoRA against forward passes."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
from peft import LoraConfig, PeftMixedModel, PeftModel, get_peft_model
from torch import Tensor, nn
from transformers import PreTrainedModel
from workload import time_call

LORA_TOKENS = 512


class LoraTimes(NamedTuple):
    """The seconds of a step, and of a forward pass with and without the adapter."""

    step: float
    forward: float
    base_forward: float

    def __str__(self) -> str:
        return (
            f"A step takes {self.step:.3g} s: {self.step / self.forward:.2f} forward passes, "
            f"or {self.step / self.base_forward:.2f} without the adapter"
        )


def make_training_step(model: nn.Module, input_ids: Tensor) -> Callable[[], float]:
    """Return a function that takes one AdamW step on these tokens, and returns the loss."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=1e-5, fused=True)

    def step() -> float:
        loss = model(input_ids, labels=input_ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def with_lora(base_model: PreTrainedModel, targets: str | list[str]) -> PeftModel | PeftMixedModel:
    """Add an adapter, the same one each time, and make the model ready to train with gradient checkpointing."""
    torch.manual_seed(0)
    model = get_peft_model(base_model, LoraConfig(r=16, target_modules=targets))
    model.train().gradient_checkpointing_enable()
    return model


def time_lora(model: PeftModel | PeftMixedModel, input_ids: Tensor, num_rounds: int) -> LoraTimes:
    """Return the medians of some rounds, after a step that warms up."""
    step = make_training_step(model, input_ids)

    @torch.no_grad()
    def forward() -> None:
        model(input_ids, use_cache=False)

    def forward_without_adapter() -> None:
        with model.disable_adapter():
            forward()

    step()
    rounds = [(time_call(step), time_call(forward), time_call(forward_without_adapter)) for _ in range(num_rounds)]
    return LoraTimes(*(statistics.median(times) for times in zip(*rounds, strict=True)))
