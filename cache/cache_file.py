"""A snapshot as a safetensors file. docs/reuse.md has the format."""

import hashlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..configuration_kimi_k3 import KDA
from .fingerprint import add_tensor, identify
from .layers import KDAState
from .snapshots import UNKNOWN, Snapshot

FORMAT, VERSION = "kimi-k3-cache", "1"
DIFFERENCES = {"dtype": "another dtype", "model": "other weights or another config", "adapter": "other adapters"}


def checksum(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        add_tensor(digest, name, tensors[name])
    return digest.hexdigest()


def has_images(tensors: Mapping[str, Tensor]) -> bool:
    return bool((tensors["tokens"] < UNKNOWN).any())


def write_snapshot(snapshot: Snapshot, path: str | os.PathLike[str], model: Any) -> None:
    """An older cache file is replaced once the new one is whole."""
    path, tensors = Path(path), {"tokens": snapshot.tokens}
    if path.exists() and not is_cache_file(path):
        raise FileExistsError(f"{path} exists and is no cache file, so it is not replaced")
    for layer, state in snapshot.states.items():
        tensors |= {f"layers.{layer}.{name}": part for name, part in state._asdict().items()}
    tensors |= {f"layers.{layer}.latents": snapshot.joined(layer) for layer in snapshot.latents[0]}
    metadata = {
        "format": FORMAT,
        "version": VERSION,
        "checksum": checksum(tensors),
        **identify(model, has_images(tensors)),
    }
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        save_file(tensors, Path(scratch, path.name), metadata)
        os.replace(Path(scratch, path.name), path)


def is_cache_file(path: Path) -> bool:
    """By its start, so that one that was cut short counts, and so does an empty file."""
    with path.open("rb") as file:
        start = file.read(1024)
    return not start or f'"{FORMAT}"'.encode() in start


def read_snapshot(path: str | os.PathLike[str], model: Any) -> Snapshot:
    """All but the tokens, which a cache keeps as they are, may still map the file."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ValueError(f"{path} is not a Kimi-K3 cache file")
            if (version := metadata.get("version")) != VERSION:
                raise ValueError(f"{path} has the format version {version}, and this code reads {VERSION}")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is no safetensors file: {error}") from None
    if checksum(tensors) != metadata.get("checksum"):
        raise ValueError(f"{path} is damaged: its data does not match its checksum")
    ours = identify(model, has_images(tensors))
    for key in (key for key in DIFFERENCES if metadata.get(key) != ours[key]):
        raise ValueError(f"{path} was saved from a model with {DIFFERENCES[key]}")
    states, latents = {}, {}
    for layer, kind in enumerate(model.config.get_text_config().layer_types):
        if kind == KDA:
            states[layer] = KDAState(*(tensors[f"layers.{layer}.{name}"] for name in KDAState._fields))
        else:
            latents[layer] = tensors[f"layers.{layer}.latents"]
    return Snapshot(tensors["tokens"].clone(), states, (latents,))
