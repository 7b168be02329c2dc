"""What a forward pass returns, and gathering the parts of it that are optional."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import (
    MoeCausalLMOutputWithPast,
    MoeModelOutputWithPast,
    SequenceClassifierOutputWithPast,
    TokenClassifierOutput,
)

from ..offload.budget import FLOAT32_BYTES

# `output_router_logits` asks for all three, since the logits alone do not tell which experts the bias has chosen.
ROUTING_OUTPUTS = ("router_logits", "chosen_experts", "expert_weights")
# These are the outputs that each `output_...` flag asks for.
OPTIONAL_OUTPUTS = {
    "hidden_states": ("hidden_states",),
    "attentions": ("attentions",),
    "router_logits": ROUTING_OUTPUTS,
}


@dataclass
class KimiK3ModelOutput(MoeModelOutputWithPast):
    """transformers' output, with each MoE layer's choices and their weights, `[batch * tokens, experts_per_token]`."""

    chosen_experts: tuple[Tensor, ...] | None = None
    expert_weights: tuple[Tensor, ...] | None = None


@dataclass
class KimiK3CausalLMOutput(MoeCausalLMOutputWithPast):
    """transformers' output, with the same additions as `KimiK3ModelOutput`."""

    chosen_experts: tuple[Tensor, ...] | None = None
    expert_weights: tuple[Tensor, ...] | None = None


@dataclass
class KimiK3SequenceClassifierOutput(SequenceClassifierOutputWithPast):
    """transformers' output, with the routing of `KimiK3ModelOutput`."""

    router_logits: tuple[Tensor, ...] | None = None
    chosen_experts: tuple[Tensor, ...] | None = None
    expert_weights: tuple[Tensor, ...] | None = None


@dataclass
class KimiK3TokenClassifierOutput(TokenClassifierOutput):
    """transformers' output, with the routing of `KimiK3ModelOutput`."""

    router_logits: tuple[Tensor, ...] | None = None
    chosen_experts: tuple[Tensor, ...] | None = None
    expert_weights: tuple[Tensor, ...] | None = None


def outer_options(model: PreTrainedModel, **options: Any) -> dict[str, Any]:
    """Complete a call's keywords with what is set on a whole model's outer config, which its base model cannot see."""
    config = model.config
    if config is model.base_model.config:
        return options
    for flag in (f"output_{name}" for name in OPTIONAL_OUTPUTS):
        if options.get(flag) is None and getattr(config, flag, False):
            options[flag] = True
    if options.get("use_cache") is None and config.use_cache is False:
        options["use_cache"] = False
    if options.get("return_dict") is None and not config.return_dict:
        options["return_dict"] = False
    return options


class OutputCollector:
    """Gathers, layer by layer, the outputs that the caller asked for with `output_hidden_states` and the like."""

    def __init__(self, config: PreTrainedConfig, flags: Mapping[str, Any]) -> None:
        self.outputs: dict[str, list[Tensor]] = {}
        for option, names in OPTIONAL_OUTPUTS.items():
            flag = flags.get(f"output_{option}")
            if getattr(config, f"output_{option}") if flag is None else flag:
                self.outputs |= {name: [] for name in names}

    @property
    def looks_inside_layers(self) -> bool:
        return any(name != "hidden_states" for name in self.outputs)

    def add(self, **values: Tensor | None) -> None:
        for name, collected in self.outputs.items():
            value = values.get(name)
            if value is not None:
                collected.append(value)

    def empty_copy(self) -> "OutputCollector":
        """Return a collector of the same outputs, for one chunk of the call."""
        collector = copy.copy(self)
        collector.outputs = {name: [] for name in self.outputs}
        return collector

    def bytes_per_token(self, model: PreTrainedModel) -> int:
        """Return what the hidden states and the routing take for one token, if they are collected."""
        total = 0
        if "hidden_states" in self.outputs:
            total += (len(model.layers) + 1) * model.config.hidden_size * model.dtype.itemsize
        if "router_logits" in self.outputs:
            choice_bytes = model.config.num_experts_per_token * (torch.long.itemsize + FLOAT32_BYTES)
            moes = [layer.block_sparse_moe for layer in model.layers if layer.is_moe]
            total += sum(moe.num_experts * FLOAT32_BYTES + choice_bytes for moe in moes)
        return total

    def as_tuples(self) -> dict[str, tuple[Tensor, ...]]:
        return {name: tuple(collected) for name, collected in self.outputs.items()}
