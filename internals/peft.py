"""All that we assume of PEFT's layers, and the places where we patch them.

PEFT is optional and slow to import, so its classes are recognised by their names and attributes.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from .torch import forward_pre_hooks

PeftLayer = Any  # The module that PEFT puts around one of ours, such as `peft.tuners.lora.Linear`.


class LoraFactors(NamedTuple):
    """One adapter of a layer. It adds `scaling * b(a(dropout(x)))` to the layer's output."""

    a: nn.Linear
    b: nn.Linear
    scaling: float
    dropout: Callable[[Tensor], Tensor]


def is_peft_layer(module: nn.Module) -> bool:
    """Tell whether PEFT has put this module around another one, to adapt it."""
    return hasattr(module, "get_base_layer")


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


def replace_merge(layer: PeftLayer, replacement: Callable[..., None]) -> None:
    """Make PEFT call `replacement` when it would merge this layer's adapters."""
    layer.merge = replacement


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


def register_default_targets(model_type: str, targets: list[str]) -> None:
    """Let `LoraConfig()` work without `target_modules`, if PEFT is imported. Importing it would slow every start."""
    peft = sys.modules.get("peft")
    if peft is not None:
        peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.setdefault(model_type, targets)
