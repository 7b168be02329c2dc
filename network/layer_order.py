"""Following a user who deletes, repeats or reorders a model's layers.

A layer's place decides its part of the cache and whether it opens a residual block, and the config must describe the
layers for a cache or a checkpoint to be made. So all of these are derived again, as they would be after reloading.
"""

import itertools
from collections.abc import Sequence

from torch import nn

from ..configuration_kimi_k3 import KimiK3TextConfig
from .decoder_layer import KimiK3DecoderLayer


def unwrap_layers(modules: Sequence[nn.Module]) -> list[KimiK3DecoderLayer]:
    """Find the decoder layer in each entry of `model.layers`, which may be a wrapper around one."""
    layers: list[KimiK3DecoderLayer] = []
    for index, module in enumerate(modules):
        # A layer of another copy of this code has another class, so it is recognised by its attribute.
        found = [inner for inner in module.modules() if "opens_block" in vars(inner)]
        if len(found) != 1 or not hasattr(module, "opens_block"):
            raise ValueError(
                f"layers[{index}] is a {type(module).__name__}, which lacks a decoder layer's attributes. To change a "
                "layer's output, use a forward hook. To skip a layer, delete it from the list"
            )
        if found[0] in layers:
            raise ValueError(
                f"layers[{index}] is the same module as an earlier layer, and each needs its own place in the cache. "
                "Insert a copy.deepcopy of it"
            )
        layers.append(found[0])  # type: ignore[arg-type]
    if not layers:
        raise ValueError("The model has no layers left")
    return layers


def describe_layers(config: KimiK3TextConfig, layers: Sequence[KimiK3DecoderLayer]) -> None:
    """Make a config describe these layers. Its dictionaries are replaced, since another config may share them."""
    mla_layers = [number for number, layer in enumerate(layers, start=1) if layer.is_mla]
    kda_layers = [number for number, layer in enumerate(layers, start=1) if not layer.is_mla]
    config.num_hidden_layers = len(layers)
    config.linear_attn_config = config.linear_attn_config | {"kda_layers": kda_layers, "full_attn_layers": mla_layers}
    if config.dsa_config is not None:
        config.dsa_config = config.dsa_config | {"dsa_layers": mla_layers}
    if any(layer.is_moe != config.is_moe_layer(index) for index, layer in enumerate(layers)):
        # If dense layers come after others, no config describes them, and saving refuses the model.
        config.first_k_dense_replace = len(list(itertools.takewhile(lambda layer: not layer.is_moe, layers)))
        config.moe_layer_freq = 1
    if config.n_routed_experts_per_layer is not None:
        counts = [layer.block_sparse_moe.num_experts if layer.is_moe else 0 for layer in layers]
        config.n_routed_experts_per_layer = counts


def renumber_layers(config: KimiK3TextConfig, modules: Sequence[nn.Module]) -> None:
    layers = unwrap_layers(modules)
    describe_layers(config, layers)
    for layer_idx, layer in enumerate(layers):
        layer.take_place(config, layer_idx)
