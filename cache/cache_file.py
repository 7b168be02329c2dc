"""Writing a snapshot to a safetensors file, and reading it back. docs/reuse.md describes the format."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from ..configuration_kimi_k3 import KDA
from ..files.staging import staged_file
from ..internals import peft
from .expert_hashes import hash_experts
from .fingerprint import hash_tensor, identify
from .layers import KDAState
from .snapshots import Snapshot, has_images

FORMAT = "kimi-k3-cache"
FORMAT_VERSION = "2"
LATENTS = "latents"

# An error describes a mismatch in each entry of `identify` with these words.
MISMATCHES = {
    "dtype": "another dtype",
    "model": "other weights or another config",
    "attributes": "other settings in its modules",
    "adapter": "other adapters",
    "other_adapters": "other adapters",
}
# The versions that can be read, and the entries of the identity that a file of each has.
IDENTITY_KEYS = {"1": ("dtype", "model", "adapter"), FORMAT_VERSION: (*MISMATCHES, "experts")}


def write_snapshot(snapshot: Snapshot, path: str | os.PathLike[str], model: PreTrainedModel) -> None:
    """Write a snapshot of a cache that `model` filled. An older cache file is replaced once the new one is whole."""
    path = Path(path)
    if path.exists() and not is_cache_file(path):
        raise FileExistsError(f"{path} exists and is no cache file, so it is not replaced")

    tensors = {"tokens": snapshot.tokens}
    for layer_idx, state in snapshot.states.items():
        for field, tensor in zip(KDAState._fields, state, strict=True):
            tensors[tensor_name(layer_idx, field)] = tensor
    for layer_idx in snapshot.mla_layer_indices:
        tensors[tensor_name(layer_idx, LATENTS)] = snapshot.latents(layer_idx)
    metadata = {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "checksum": checksum(tensors),
        **identify(model, has_images(snapshot.tokens)),
        "experts": hash_experts(peft.unwrap_model(model).base_model),
    }

    with staged_file(path) as scratch_path:
        save_file(tensors, scratch_path, metadata)


def read_snapshot(path: str | os.PathLike[str], model: PreTrainedModel) -> Snapshot:
    """Read a snapshot, and raise a ValueError unless it is intact and `model` would have computed it.

    The states and the latents may still map the file, since `KimiK3Cache.restore` copies them. It keeps the tokens as
    they are, so those are copied here.
    """
    tensors, metadata = read_checked_file(path)
    check_identity(path, metadata, model, has_images(tensors["tokens"]))

    states = {}
    latents = {}
    for layer_idx, layer_type in enumerate(model.config.get_text_config().layer_types):
        if layer_type == KDA:
            states[layer_idx] = KDAState(*(tensors[tensor_name(layer_idx, field)] for field in KDAState._fields))
        else:
            latents[layer_idx] = tensors[tensor_name(layer_idx, LATENTS)]
    return Snapshot(tensors["tokens"].clone(), states, latent_spans=(latents,))


def check_identity(
    path: str | os.PathLike[str], metadata: Mapping[str, str], model: PreTrainedModel, holds_images: bool
) -> None:
    """Raise unless the model is the one that a file's metadata describes."""
    keys = IDENTITY_KEYS[metadata["version"]]
    identity = identify(model, holds_images)
    for key, mismatch in MISMATCHES.items():
        if key in keys and metadata.get(key) != identity[key]:
            raise ValueError(f"{path} was saved from a model with {mismatch}")
    # This comes last, because it may have to read every expert.
    if "experts" in keys and metadata.get("experts") != hash_experts(peft.unwrap_model(model).base_model):
        raise ValueError(f"{path} was saved from a model with other weights in its experts")


def read_checked_file(path: str | os.PathLike[str]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return a cache file's tensors and metadata, after checking its format, its version and its checksum."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ValueError(f"{path} is not a Kimi-K3 cache file")
            version = metadata.get("version")
            if version not in IDENTITY_KEYS:
                raise ValueError(f"{path} has the format version {version}, and this code reads up to {FORMAT_VERSION}")
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is no safetensors file: {error}") from None
    if checksum(tensors) != metadata.get("checksum"):
        raise ValueError(f"{path} is damaged: its data does not match its checksum")
    return tensors, metadata


def is_cache_file(path: Path) -> bool:
    """Judge a file by its start alone, so that one that was cut short counts too, as does an empty one."""
    with path.open("rb") as file:
        start = file.read(1024)
    return not start or f'"{FORMAT}"'.encode() in start


def tensor_name(layer_idx: int, field: str) -> str:
    return f"layers.{layer_idx}.{field}"


def checksum(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        hash_tensor(digest, name, tensors[name])
    return digest.hexdigest()
