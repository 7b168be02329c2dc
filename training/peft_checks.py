"""Refusing or mending what PEFT would do wrongly, or leave undone without a word, on packed or narrow weights."""

import functools
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from ..internals import peft
from ..network.expert_lora import HOW_TO_ADAPT, AdapterSite, refuse_merge
from ..network.experts import PackedExperts
from ..network.linear import PackedLinear, floor_dora_norms
from .merging import check_changes, find_shared_weights, float_values, unshare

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


def prepare_layers(model: nn.Module) -> None:
    """Mend or guard PEFT's layers in a model. This may be done any number of times."""
    layers = list(peft.peft_layers(model).values())
    if layers:
        guard_merging(layers, find_shared_weights(model))
    for layer in layers:
        floor_dora_norms(layer)


def guard_merging(layers: list[peft.PeftLayer], shared_weights: list[tuple[nn.Module, str]]) -> None:
    """If PEFT cannot merge some layer, make it refuse at the first, or half of the adapter would be gone by then."""
    has_packed_base = any(isinstance(peft.base_layer(layer), AdapterSite | PackedLinear) for layer in layers)
    guard = RoundingGuard(layers, shared_weights)
    for layer in layers:
        peft.replace_merge(layer, refuse_merge if has_packed_base else functools.partial(guard.merge, layer))


class RoundingGuard:
    """Measures the rounding in all the layers when PEFT, which merges them one by one, comes to the first."""

    def __init__(self, layers: list[peft.PeftLayer], shared_weights: list[tuple[nn.Module, str]]) -> None:
        self.layers = layers
        self.shared_weights = shared_weights
        self.cleared: set[peft.PeftLayer] = set()  # These have passed the check, and are yet to be merged.

    def merge(self, layer: peft.PeftLayer, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        if layer not in self.cleared:
            with torch.no_grad():
                check_changes(self.changes(adapter_names))
            unshare(self.shared_weights)
            self.cleared = set(self.layers)
        self.cleared.remove(layer)
        peft.merge_layer(layer, safe_merge, adapter_names)

    def changes(self, adapter_names: list[str] | None) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each weight that is narrower than float32, with what the merge should add to it."""
        for layer in self.layers:
            base = peft.base_layer(layer)
            if type(base).__module__.startswith("bitsandbytes"):
                raise ValueError(
                    "Nothing was merged: bitsandbytes would round the adapter away. "
                    "Load it on the unquantized model to merge it"
                )
            if all(weight.element_size() >= 4 for weight in base.parameters()):
                continue
            merged = peft.merged_in_float32(layer, adapter_names)
            for name, weight in base.named_parameters():
                yield weight, merged.get_parameter(name) - float_values(weight)
