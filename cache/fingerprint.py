"""Telling whether a model is still the one that filled a cache.

`identify` reads the weights, and gives the hashes that cache files store. Any change to the bytes that it hashes, or to
their order, makes the existing files unreadable. `weights_version` is far quicker, but holds only within one process.
"""

import hashlib
import json
import math
import zlib
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..configuration_kimi_k3 import CHOICES, SITU_LIMITS, SWITCHES, KimiK3TextConfig
from ..internals import peft
from ..internals.torch import CHECKPOINT_WRAPPED_CHILD, own_buffers, own_parameters, write_count
from ..weights.banks import MatrixBank
from ..weights.virtual_tensor import VirtualTensor, in_memory

# These settings change what the model computes, and the weights' shapes do not show them.
HASHED_SETTINGS = (
    *CHOICES,
    *SITU_LIMITS,
    *SWITCHES,
    "rms_norm_eps",
    "attn_res_block_size",
    "num_experts_per_token",
    "routed_scaling_factor",
    "num_expert_group",
    "topk_group",
)
VALUES_PER_CRC = 1 << 22
# The packed experts are too large to read, so `identify` takes the first rows of a few in each layer.
SAMPLED_EXPERTS = 16
SAMPLED_EXPERT_ROWS = 8
# `weights_version` reads this many values of each tensor.
SAMPLED_VALUES = 256
# A wrapper keeps the module that it wraps as a child with one of these names.
WRAPPED_CHILDREN = (*peft.WRAPPED_CHILDREN, CHECKPOINT_WRAPPED_CHILD)


class Digest(Protocol):
    """A running hash from `hashlib`."""

    def update(self, data: bytes, /) -> None: ...


def identify(model: PreTrainedModel, has_images: bool) -> dict[str, str]:
    """Return the model's dtype, a hash of its settings and weights, and a hash of its active adapters.

    This reads the whole trunk, the active adapters, and the first rows of some experts.
    """
    model_digest = hashlib.sha256(encode_settings(model.config.get_text_config()))
    adapter_digest = hashlib.sha256()
    for path, root in root_modules(model, has_images).items():
        hash_module(model_digest, adapter_digest, path, root)
    return {"dtype": str(model.dtype), "model": model_digest.hexdigest(), "adapter": adapter_digest.hexdigest()}


def weights_version(model: PreTrainedModel) -> list[object]:
    """Return a value that changes when weights are trained, loaded, cast or merged, and when adapters are switched."""
    version: list[object] = [torch.is_autocast_enabled(model.device.type)]
    for root in root_modules(model, has_images=True).values():
        for module in root.modules():
            version.extend(peft.applied_adapters(module))
            version.extend(id(bank) for bank in expert_banks(module).values())
            version.extend(tensor_version(tensor) for _, tensor in own_tensors(module))
    return version


def tensor_version(tensor: Tensor) -> tuple[object, ...]:
    num_writes = None if tensor.is_inference() else write_count(tensor)
    if isinstance(tensor, VirtualTensor):
        return id(tensor), tensor.dtype, num_writes
    # Fused optimizers and writes to `data` are not counted, so a few values are compared too.
    values = tensor.detach()
    sample = values[-1][:SAMPLED_VALUES] if values.ndim > 1 else values[-SAMPLED_VALUES:]
    return id(tensor), tensor.dtype, num_writes, zlib.crc32(raw_bytes(sample))


# What a cache depends on


def root_modules(model: PreTrainedModel, has_images: bool) -> dict[str, nn.Module]:
    """Return the modules that a cache's contents depend on, which leaves out the head.

    Their names are the same for each class of model, whether or not it is inside a `PeftModel`.
    """
    base_model = peft.unwrap_model(model).base_model
    roots = {"": base_model}
    if has_images:
        roots.update(base_model.vision_modules.modules())
    return roots


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the weights that a module holds itself, with their names, apart from packed experts."""
    for name, tensor in (*own_parameters(module).items(), *own_buffers(module).items()):
        if tensor is not None and tensor.numel():
            yield name, tensor
    packed_matrix = vars(module).get("matrix")  # A `PackedLinear` has neither a parameter nor a buffer for it.
    if packed_matrix is not None:
        yield "codes", packed_matrix.codes
        yield "scales", packed_matrix.scales


def expert_banks(module: nn.Module) -> dict[str, MatrixBank]:
    """Return the weights of a `PackedExperts`, and nothing for any other module."""
    return vars(module).get("banks", {})


def expert_samples(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the first rows of some evenly spaced packed experts, with their names."""
    for matrix_name, bank in expert_banks(module).items():
        step = math.ceil(len(bank) / SAMPLED_EXPERTS)
        for expert_id in range(0, len(bank), step):
            matrix = bank.matrix(expert_id)
            yield f"{expert_id}.{matrix_name}", matrix.codes[:SAMPLED_EXPERT_ROWS]
            yield f"{expert_id}.{matrix_name}", matrix.scales[:SAMPLED_EXPERT_ROWS]


# Hashing


def encode_settings(config: KimiK3TextConfig) -> bytes:
    """Spell the settings so that equal ones give equal bytes: 0 and false become null, and 2 becomes 2.0."""
    values = [getattr(config, name) or None for name in HASHED_SETTINGS]
    values.append(config.linear_attn_config.get("gate_lower_bound"))
    return json.dumps([float(value) if isinstance(value, int) else value for value in values]).encode()


def hash_module(model_digest: Digest, adapter_digest: Digest, path: str, module: nn.Module) -> None:
    """Add a module and all below it to the digests: the active adapters to one, and the model's own to the other."""
    hash_own_tensors(model_digest, path, module)
    has_adapters = peft.is_adapter_wrapper(module)
    for name, child in module.named_children():
        if not has_adapters or name in WRAPPED_CHILDREN:
            hash_module(model_digest, adapter_digest, child_path(path, name), child)
            continue
        for adapter in peft.applied_adapters(module):
            weights = peft.adapter_weights(child, adapter.name)
            if weights is not None:
                # An adapter's name is the user's choice, so only its scaling is hashed.
                hash_adapter(adapter_digest, f"{path}.{name} {adapter.scaling}", weights)


def hash_adapter(digest: Digest, path: str, module: nn.Module) -> None:
    """Add a module that belongs to an adapter, and all below it, to the digest."""
    hash_own_tensors(digest, path, module)
    for name, child in module.named_children():
        hash_adapter(digest, child_path(path, name), child)


def child_path(path: str, name: str) -> str:
    """Name a module's child. A wrapped module takes its wrapper's path, so that wrapping changes no hash."""
    return path if name in WRAPPED_CHILDREN else f"{path}.{name}"


def hash_own_tensors(digest: Digest, path: str, module: nn.Module) -> None:
    for name, tensor in (*own_tensors(module), *expert_samples(module)):
        hash_tensor(digest, f"{path}.{name}", tensor)


def hash_tensor(digest: Digest, name: str, tensor: Tensor) -> None:
    """Add a tensor's name, dtype and shape, and a CRC of each slab of its rows. A CRC is faster than a drive."""
    digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
    rows_per_slab = max(1, VALUES_PER_CRC * len(tensor) // max(1, tensor.numel()))
    for slab in tensor.detach().split(rows_per_slab):
        digest.update(zlib.crc32(raw_bytes(slab)).to_bytes(4, "little"))


def raw_bytes(tensor: Tensor) -> memoryview:
    """Return the bytes of a tensor's values, wherever it lies."""
    values = in_memory(tensor).detach().cpu().contiguous()
    return values.view(-1).view(torch.uint8).numpy().data
