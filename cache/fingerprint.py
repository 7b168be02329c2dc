"""The hashes by which a cache file knows the model that filled it.

Any change to the bytes that are hashed, or to their order, makes the existing files unreadable.
"""

import hashlib
import json
import math
import zlib
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..configuration_kimi_k3 import CHOICES, SITU_LIMITS, SWITCHES, KimiK3TextConfig
from ..internals import peft
from ..internals.torch import CHECKPOINT_WRAPPED_CHILD, own_buffers, own_parameters
from ..weights.virtual_tensor import in_memory
from .expert_hashes import expert_banks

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
# The modules copy these from the config when they are built, and a user may have set them since.
HASHED_ATTRIBUTES = (
    "eps",
    "gate_limit",
    "up_limit",
    "gate_lower_bound",
    "scaling",
    "top_k",
    "num_groups",
    "num_kept_groups",
    "use_softmax",
    "renormalize",
    "scale",
    "index_topk",
)
VALUES_PER_CRC = 1 << 22
# The sample of the packed experts is the first rows of a few in each layer.
SAMPLED_EXPERTS = 16
SAMPLED_EXPERT_ROWS = 8
# A wrapper keeps the module that it wraps as a child with one of these names.
WRAPPED_CHILDREN = (*peft.WRAPPED_CHILDREN, CHECKPOINT_WRAPPED_CHILD)


class Digest(Protocol):
    """A running hash from `hashlib`."""

    def update(self, data: bytes, /) -> None: ...

    def hexdigest(self) -> str: ...


class Digests(NamedTuple):
    """The running hashes that one walk over the modules adds to."""

    model: Digest
    adapter: Digest  # It gets what PEFT keeps in a table of modules or of parameters, as it does LoRA's factors.
    attributes: Digest  # It gets the settings as the modules have them now.
    other_adapters: Digest  # It gets what PEFT keeps in other ways, as it does trainable tokens.


def identify(model: PreTrainedModel, has_images: bool) -> dict[str, str]:
    """Return the model's dtype, and hashes of its settings and weights and of its active adapters.

    This reads the whole trunk and the active adapters. Of the packed experts it reads only a sample, which turns most
    other models down before `hash_experts` reads them all.
    """
    base_model = peft.unwrap_model(model).base_model
    base_model.runtime.check_weights()
    settings = encode_settings(model.config.get_text_config())
    digests = Digests(hashlib.sha256(settings), hashlib.sha256(), hashlib.sha256(), hashlib.sha256())
    for path, root in root_modules(base_model, has_images).items():
        hash_module(digests, path, root)
    return {"dtype": str(model.dtype)} | {name: digest.hexdigest() for name, digest in digests._asdict().items()}


# What a cache depends on


def root_modules(base_model: PreTrainedModel, has_images: bool) -> dict[str, nn.Module]:
    """Return the modules that a cache's contents depend on, which leaves out the head.

    Their names are the same for each class of model, whether or not it is inside a `PeftModel`.
    """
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
    if config.dsa_config is not None:  # Nothing is appended for K3, so that its files keep their hashes.
        values.append(config.dsa_config["index_topk"])
    return json.dumps([float(value) if isinstance(value, int) else value for value in values]).encode()


def hash_module(digests: Digests, path: str, module: nn.Module) -> None:
    """Add a module and all below it to the digests. Of a wrapper's adapters, only the active ones count."""
    hash_own_tensors(digests.model, path, module)
    hash_attributes(digests.attributes, path, module)
    has_adapters = peft.is_adapter_wrapper(module)
    for name, child in module.named_children():
        if not has_adapters or name in WRAPPED_CHILDREN:
            hash_module(digests, child_path(path, name), child)
        elif peft.is_peft_layer(child):
            # The wrapper for trainable tokens holds a whole layer, and the embeddings lie inside that.
            other = digests.other_adapters
            hash_module(Digests(other, other, other, other), path, child)
        else:
            hash_active_adapters(digests, f"{path}.{name}", module, child)


def hash_active_adapters(digests: Digests, path: str, wrapper: nn.Module, table: nn.Module) -> None:
    """Add what one of a wrapper's tables, such as `lora_A`, holds for the active adapters."""
    for adapter in peft.applied_adapters(wrapper):
        # An adapter's name is the user's choice, so only its scaling is hashed.
        adapter_path = f"{path} {adapter.scaling}"
        weights = peft.adapter_weights(table, adapter.name)
        if weights is not None:
            hash_adapter(digests.adapter, adapter_path, weights)
        for tensor in peft.adapter_buffers(wrapper, table, adapter.name):
            hash_tensor(digests.other_adapters, adapter_path, tensor.reshape(-1))


def hash_adapter(digest: Digest, path: str, module: nn.Module) -> None:
    """Add a module that belongs to an adapter, and all below it, to the digest."""
    hash_own_tensors(digest, path, module)
    for name, child in module.named_children():
        hash_adapter(digest, child_path(path, name), child)


def child_path(path: str, name: str) -> str:
    """Name a module's child. A wrapped module takes its wrapper's path, so that wrapping changes no hash."""
    return path if name in WRAPPED_CHILDREN else f"{path}.{name}"


def hash_attributes(digest: Digest, path: str, module: nn.Module) -> None:
    for name in HASHED_ATTRIBUTES:
        value = vars(module).get(name)
        if isinstance(value, int | float):
            digest.update(f"{path}.{name} {float(value)}".encode())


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
