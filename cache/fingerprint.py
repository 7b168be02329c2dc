"""Telling whether a model is still the one that computed a state."""

import hashlib
import json
import re
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..configuration_kimi_k3 import CHOICES, SITU_LIMITS, SWITCHES
from ..weights.formats import SLAB_VALUES
from ..weights.virtual_tensor import VirtualTensor, in_memory

# What the weights' shapes do not show. Cache files depend on this list.
SETTINGS = (
    *(*CHOICES, *SITU_LIMITS, *SWITCHES, "rms_norm_eps", "attn_res_block_size"),
    *("num_experts_per_token", "routed_scaling_factor", "num_expert_group", "topk_group"),
)
SAMPLED_EXPERTS = 16  # of each layer
WRAPPERS = re.compile(r"\.(?:base_layer|original_module|_checkpoint_wrapped_module)(?=\.|$)")


def raw_bytes(tensor: Tensor) -> Any:
    return in_memory(tensor).detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()


def add_tensor(digest: Any, name: str, tensor: Tensor) -> None:
    """A CRC for each slab, which is faster than reading it from a drive."""
    digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
    for slab in tensor.detach().split(max(1, SLAB_VALUES * len(tensor) // max(1, tensor.numel()))):
        digest.update(zlib.crc32(raw_bytes(slab)).to_bytes(4, "little"))


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and tensor.numel():
            yield name, tensor
    if (matrix := vars(module).get("matrix")) is not None:
        yield from (("codes", matrix.codes), ("scales", matrix.scales))


def sampled_experts(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, bank in vars(module).get("banks", {}).items():
        for expert in range(0, len(bank), -(-len(bank) // SAMPLED_EXPERTS)):
            yield from ((f"{expert}.{name}", part[:8]) for part in bank.matrix(expert)[1:])


def adapters_of(module: Any) -> list[tuple[str, object]]:
    """The names of those that count at a wrapper of PEFT's, with their scales. Merged ones are in its weights."""
    if not hasattr(type(module), "disable_adapters") or not hasattr(module, "_disable_adapters"):
        return []
    chosen = [getattr(hook, "keywords", {}).get("adapter_names") for hook in module._forward_pre_hooks.values()]
    active = [] if module.disable_adapters or getattr(module, "merged", False) else module.active_adapters
    names = dict.fromkeys(next(filter(None, chosen), active))  # a call's own adapter_names come first
    return [(name, getattr(module, "scaling", {}).get(name)) for name in names]


def roots(model: Any, has_images: bool = True) -> dict[str, nn.Module]:
    """The same for each class of model, inside a PeftModel or not. The head does not shape a state."""
    whole = model.get_base_model() if hasattr(model, "get_base_model") else model
    return {"": whole.base_model} | (whole.base_model.vision_modules.modules() if has_images else {})


def identify(model: Any, has_images: bool) -> dict[str, str]:
    """Reads the whole trunk, the active adapters, and the first rows of some experts."""
    config, weights, adapters = model.config.get_text_config(), hashlib.sha256(), hashlib.sha256()
    settings = [getattr(config, key) or None for key in SETTINGS] + [config.linear_attn_config.get("gate_lower_bound")]
    weights.update(json.dumps([float(x) if isinstance(x, int) else x for x in settings]).encode())

    def visit(module: nn.Module, path: str, digest: Any) -> None:
        for name, tensor in (*own_tensors(module), *sampled_experts(module)):
            add_tensor(digest, f"{WRAPPERS.sub('', path)}.{name}", tensor)
        is_wrapper = hasattr(module, "_disable_adapters") and digest is weights
        for name, child in module.named_children():
            if not is_wrapper or WRAPPERS.match(f".{name}"):
                visit(child, f"{path}.{name}", digest)
                continue
            for adapter, scale in adapters_of(module):  # their names are the user's, and do not count
                if isinstance(child, nn.ModuleDict | nn.ParameterDict) and adapter in child:
                    holder = child[adapter] if isinstance(child, nn.ModuleDict) else nn.ParameterList([child[adapter]])
                    visit(holder, f"{path}.{name} {scale}", adapters)

    for path, root in roots(model, has_images).items():
        visit(root, path, weights)
    return {"dtype": str(model.dtype), "model": weights.hexdigest(), "adapter": adapters.hexdigest()}


def version(model: Any) -> list[object]:
    """A quick look that changes when weights are trained, loaded, cast or merged, and when adapters are switched."""
    marks: list[object] = [torch.is_autocast_enabled(model.device.type)]
    for module in (module for root in roots(model).values() for module in root.modules()):
        marks += adapters_of(module) + [id(bank) for bank in vars(module).get("banks", {}).values()]
        for _, x in own_tensors(module):
            marks.append((id(x), x.dtype, x.is_inference() or x._version))
            if not isinstance(x, VirtualTensor):  # fused optimizers and writes to `data` leave the version alone
                marks.append(zlib.crc32(raw_bytes(x.detach()[-1][:256] if x.ndim > 1 else x.detach()[-256:])))
    return marks
