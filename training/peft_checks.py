"""Refusing what PEFT would do wrongly, or leave undone without a word, on packed weights."""

from collections.abc import Mapping

from torch import nn

from ..internals import peft
from ..network.expert_lora import HOW_TO_ADAPT, AdapterSite, refuse_merge
from ..network.experts import PackedExperts
from ..network.linear import PackedLinear

DEFAULT_LORA_TARGETS = ["q_proj", "v_proj", "q_b_proj", "kv_a_proj_with_mqa"]  # Queries and values, as for Llama.


def check_target_parameters(peft_configs: Mapping[str, object]) -> None:
    """Refuse the names of packed tensors, which are no parameters, so that PEFT would pass over them."""
    for config in peft_configs.values():
        for name in getattr(config, "target_parameters", None) or ():
            if name.endswith(("weight_packed", "weight_scale")):
                raise ValueError(f"target_parameters names {name}. {HOW_TO_ADAPT}")


def check_modules_to_save(model: nn.Module) -> None:
    """Refuse a packed module in `modules_to_save`, where PEFT would find no parameter to train."""
    for name, module in model.named_modules():
        if ".modules_to_save." not in name:
            continue
        if isinstance(module, PackedLinear):
            raise ValueError(f"{name} is {module.format.name} and cannot be trained. Use LoRA or float weights")
        if isinstance(module, PackedExperts):
            raise ValueError(f"modules_to_save holds {name}. {HOW_TO_ADAPT}")


def guard_merging(model: nn.Module) -> None:
    """If PEFT cannot merge some layer, make it refuse at the first, or half of the adapter would be gone by then."""
    layers = peft.peft_layers(model).values()
    if any(isinstance(peft.base_layer(layer), AdapterSite | PackedLinear) for layer in layers):
        for layer in layers:
            peft.replace_merge(layer, refuse_merge)
