"""All that we assume of PEFT's layers, and the places where we patch them.

PEFT is optional and slow to import, so its classes are recognised by their names and attributes.
tests/internals/test_peft_internals.py pins each assumption.

PEFT puts two kinds of *wrapper* around a model's modules. A *layer*, such as LoRA's, adds adapters to its base layer.
The other kind, for `modules_to_save`, holds a whole trained copy of the module for each adapter.
"""

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .torch import forward_pre_hooks, own_buffers

PeftLayer = Any  # The module that PEFT puts around one of ours, such as `peft.tuners.lora.Linear`.

# A layer holds the module that it wraps under the first name, and the other kind of wrapper under the second.
WRAPPED_CHILDREN = ("base_layer", "original_module")


class LoraFactors(NamedTuple):
    """One adapter of a layer. It adds `scaling * b(a(dropout(x)))` to the layer's output."""

    a: nn.Linear
    b: nn.Linear
    scaling: float
    dropout: Callable[[Tensor], Tensor]


class AppliedAdapter(NamedTuple):
    """An adapter that takes part in a wrapper's output. Only LoRA and its like have a scaling."""

    name: str
    scaling: float | None


class AskedToDequantize:
    """Makes PEFT call a module's `dequantize` when it needs the float weight, as DoRA does before its layer exists."""

    weight: Tensor

    @property
    def W_q(self) -> Tensor:
        """PEFT knows a module that is quantized with HQQ by this attribute."""
        return self.weight


# Whole models


def unwrap_model(model: PreTrainedModel) -> PreTrainedModel:
    """Return the model inside a `PeftModel`, with its wrappers still in place. Any other model is returned as it is."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def has_peft_config(model: nn.Module) -> bool:
    """Tell whether a model has been given an adapter, or is a `PeftModel`."""
    return hasattr(model, "peft_config")


def adds_virtual_tokens(model: nn.Module) -> bool:
    """Tell whether this is a `PeftModel` whose active adapter is of a kind such as prompt tuning."""
    config = getattr(model, "active_peft_config", None)
    return config is not None and config.is_prompt_learning


def register_default_targets(model_type: str, targets: list[str]) -> None:
    """Let `LoraConfig()` work without `target_modules`, if PEFT is imported. Importing it would slow every start."""
    peft = sys.modules.get("peft")
    if peft is not None:
        peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.setdefault(model_type, targets)


# Wrappers of both kinds


def is_adapter_wrapper(module: nn.Module) -> bool:
    """Tell whether a module is a wrapper of either kind. The public `disable_adapters` is also a model's method."""
    return hasattr(module, "_disable_adapters")


def are_adapters_disabled(wrapper: PeftLayer) -> bool:
    return wrapper.disable_adapters


def applied_adapters(module: PeftLayer) -> list[AppliedAdapter]:
    """List the adapters that a call to any module would apply. Merged ones are left out, being in its weights.

    Some of them may have no weights in this wrapper.
    """
    # The class is asked first, since that is quick and passes over modules that only forward a wrapper's attributes.
    if not hasattr(type(module), "disable_adapters") or not is_adapter_wrapper(module):
        return []
    names = requested_adapters(module)
    if not names and not module.disable_adapters and not getattr(module, "merged", False):
        names = module.active_adapters
    scalings = getattr(module, "scaling", {})
    return [AppliedAdapter(name, scalings.get(name)) for name in dict.fromkeys(names)]


def requested_adapters(wrapper: PeftLayer) -> list[str]:
    """Return the `adapter_names` of the current call, one for each row, which override the active adapters."""
    for hook in forward_pre_hooks(wrapper).values():
        names = names_in_hook(hook)
        if names:
            return names
    return []


def call_with_adapters(layer: PeftLayer, x: Tensor, names: list[str]) -> Tensor:
    """Call a layer with an adapter for each row of `x`. Its hook would put the batch's names in place of these."""
    return layer.forward(x, adapter_names=names)


def names_in_hook(hook: Callable[..., Any]) -> list[str]:
    """Return the `adapter_names` that a hook of PEFT's passes to a wrapper, and none for any other hook."""
    return getattr(hook, "keywords", {}).get("adapter_names") or []


def adapter_weights(child: nn.Module, adapter: str) -> nn.Module | None:
    """Return a module with one adapter's part of a wrapper's child, such as `lora_A`, if it has any."""
    if isinstance(child, nn.ModuleDict) and adapter in child:
        return child[adapter]
    if isinstance(child, nn.ParameterDict) and adapter in child:
        return nn.ParameterList([child[adapter]])
    return None


def adapter_buffers(wrapper: PeftLayer, child: nn.Module, adapter: str) -> list[Tensor]:
    """Return what an adapter needs beside `adapter_weights`: its buffer in a child, and the tokens that it trains."""
    buffer = own_buffers(child).get(adapter)
    token_ids = vars(wrapper).get("token_indices", {}).get(adapter)
    return [torch.as_tensor(values) for values in (buffer, token_ids) if values is not None]


# Layers


def is_peft_layer(module: nn.Module) -> bool:
    """Tell whether PEFT has put this module around another one, to adapt it."""
    return hasattr(module, "get_base_layer")


def peft_layers(model: nn.Module) -> dict[str, PeftLayer]:
    """Find all of PEFT's layers in a model, by their names."""
    return {name: module for name, module in model.named_modules() if is_peft_layer(module)}


def base_layer(layer: PeftLayer) -> nn.Module:
    """Return the model's own module inside a layer."""
    return layer.get_base_layer()


def is_lora_layer(module: nn.Module) -> bool:
    return hasattr(module, "lora_A")


def is_lora_linear(module: nn.Module) -> bool:
    """Tell whether this is exactly PEFT's LoRA layer for an unquantized `nn.Linear`."""
    kind = type(module)
    return kind.__name__ == "Linear" and kind.__module__ == "peft.tuners.lora.layer"


def is_plain_lora(layer: PeftLayer, adapter: str) -> bool:
    """Tell whether an adapter is LoRA itself, with no bias and no variant such as DoRA."""
    return adapter not in layer.lora_variant and not layer.lora_bias[adapter]


def only_adds_factors(layer: PeftLayer) -> bool:
    """Tell whether a LoRA layer's output is its base layer's plus that of its `active_factors`."""
    return not (layer.merged or layer.lora_variant)


def has_adapter_names(layer: PeftLayer) -> bool:
    """Tell whether the current call chooses adapters row by row. PEFT passes their names through a hook."""
    return bool(forward_pre_hooks(layer))


def lora_adapters(layer: PeftLayer) -> list[str]:
    """Name all the adapters of a LoRA layer, active or not."""
    return list(layer.lora_A)


def lora_factors(layer: PeftLayer, adapter: str) -> LoraFactors:
    return LoraFactors(
        layer.lora_A[adapter], layer.lora_B[adapter], layer.scaling[adapter], layer.lora_dropout[adapter]
    )


def active_factors(layer: PeftLayer) -> list[LoraFactors]:
    """Return the adapters that a call to a LoRA layer would apply."""
    if layer.disable_adapters:
        return []
    return [lora_factors(layer, adapter) for adapter in layer.active_adapters if adapter in layer.lora_A]


# Merging


def is_merged(layer: PeftLayer) -> bool:
    """Tell whether PEFT has added an adapter to the base layer's weight, and left the layer in place."""
    return layer.merged


def has_lora_bias(layer: PeftLayer) -> bool:
    """Tell whether any adapter of a LoRA layer, active or not, has a bias."""
    return any(layer.lora_bias.values())


def merged_weight(layer: PeftLayer, weight: Tensor) -> Tensor:
    """Return what a LoRA layer's active adapters make of its base layer's `weight`, which is left as it is."""
    if layer.disable_adapters:
        return weight
    for adapter in layer.active_adapters:
        if adapter not in layer.r:  # `lora_A` would not do, since an embedding keeps its factors elsewhere.
            continue
        variant = layer.lora_variant.get(adapter)
        if variant:
            weight = variant.merge_safe(layer, adapter, weight.clone())
        else:
            weight = weight + layer.get_delta_weight(adapter)
    return weight


def remove_adapters(model: nn.Module) -> None:
    """Take PEFT out of a model. Each layer gives way to its base layer, and any other wrapper to its trained copy."""
    for name, layer in peft_layers(model).items():
        model.set_submodule(name, base_layer(layer))
    for name, module in list(model.named_modules()):
        if holds_trained_copy(module):
            model.set_submodule(name, trained_copy(module))
    # The `PeftModel` shares this dictionary, and could otherwise save an empty adapter over a good one.
    vars(model).pop("peft_config", {}).clear()


def holds_trained_copy(module: nn.Module) -> bool:
    return hasattr(module, "unload_and_optionally_merge_module") and hasattr(module, "original_module")


def trained_copy(wrapper: PeftLayer) -> nn.Module:
    return wrapper.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)


# Patches


def replace_merge(layer: PeftLayer, replacement: Callable[..., None]) -> None:
    """Make PEFT call `replacement` when it would merge this layer's adapters."""
    layer.merge = replacement


def dora_magnitudes(layer: PeftLayer) -> list[nn.Module]:
    """Return the modules that hold the rows' lengths for a layer's DoRA adapters."""
    return list(getattr(layer, "lora_magnitude_vector", {}).values())


@torch.no_grad()
def set_least_norm(magnitude: Any, least: float) -> None:
    """Make DoRA take any norm of a row to be at least this, and start the lengths that are zero from there."""
    if "get_weight_norm" not in vars(magnitude):
        magnitude.get_weight_norm = functools.partial(floored_norm, magnitude, least)
        magnitude.weight.masked_fill_(magnitude.weight == 0, least)


def floored_norm(magnitude: Any, least: float, *args: Any, **kwargs: Any) -> Tensor:
    return type(magnitude).get_weight_norm(magnitude, *args, **kwargs).clamp(min=least)


def watch_new_adapters(
    layer: PeftLayer, check: Callable[[bool], None], finish: Callable[[PeftLayer, str], None]
) -> None:
    """Call `check(uses_dora)` before PEFT adds another adapter to a layer, and `finish(layer, adapter)` after."""
    layer.update_layer = functools.partial(add_watched_adapter, layer, check, finish)


def add_watched_adapter(
    layer: PeftLayer,
    check: Callable[[bool], None],
    finish: Callable[[PeftLayer, str], None],
    adapter: str,
    *args: Any,
    **kwargs: Any,
) -> None:
    check(getattr(kwargs.get("config"), "use_dora", False))
    type(layer).update_layer(layer, adapter, *args, **kwargs)
    finish(layer, adapter)


# Adapters' own weights, and trial merges


def adapter_parameters(model: nn.Module) -> list[nn.Parameter]:
    """List the parameters that PEFT has added to a model, in the same order in every process."""
    found: dict[nn.Parameter, None] = {}
    for wrapper in filter(is_adapter_wrapper, model.modules()):
        for name, weight in wrapper.named_parameters():
            if not set(name.split(".")).intersection(WRAPPED_CHILDREN):
                found[weight] = None
    return list(found)


def merge_layer(layer: PeftLayer, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
    """Run PEFT's own merge of a layer, even after `replace_merge`."""
    type(layer).merge(layer, safe_merge=safe_merge, adapter_names=adapter_names)


def merged_in_float32(layer: PeftLayer, adapter_names: list[str] | None) -> nn.Module:
    """Return a float32 copy of a layer's base, into which PEFT has merged adapters of any kind."""
    # `deepcopy` takes what it finds here in place of a copy. A replaced `merge` may refer to all the other layers.
    copies: dict[int, object] = {id(vars(layer).get("merge")): None}
    for weight in base_layer(layer).parameters():
        copies[id(weight)] = nn.Parameter(weight.detach().to(torch.float32, copy=True))
    trial = copy.deepcopy(layer, copies)
    merge_layer(trial, adapter_names=adapter_names)
    return base_layer(trial)
