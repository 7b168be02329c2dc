"""The part of gpu.py that times a LoRA step against forward passes."""

import torch
from checkpoints import require_agreement
from gpu_setup import DEVICE, Setup, print_result
from torch import Tensor, nn
from training_steps import LORA_TOKENS, time_lora, with_lora
from workload import random_ids

MAX_FORWARD_PASSES = 3.5


def adapter_gradient(model: nn.Module, input_ids: Tensor) -> Tensor:
    """Return the loss's gradient for all the trainable weights, end to end."""
    model(input_ids, labels=input_ids).loss.backward()
    gradient = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])
    model.zero_grad()
    return gradient


def time_lora_steps(setup: Setup) -> None:
    """A step as short as the CPU's is bound by launches on a GPU, so a longer one is timed too."""
    base_model = setup.load()
    input_ids = random_ids(base_model, 1, setup.sizes.prompt_tokens, seed=0).to(DEVICE)
    short_ids = input_ids[:, :LORA_TOKENS]
    model = with_lora(base_model, "all-linear")
    expected = adapter_gradient(with_lora(setup.load("torch"), "all-linear"), short_ids)
    require_agreement("the adapter's gradient", adapter_gradient(model, short_ids), expected)

    for num_tokens in sorted({short_ids.shape[1], input_ids.shape[1]}):
        times = time_lora(model, input_ids[:, :num_tokens], setup.sizes.rounds)
        print_result(f"LoRA on {num_tokens:,} tokens (target: within {MAX_FORWARD_PASSES} forward passes)", str(times))
