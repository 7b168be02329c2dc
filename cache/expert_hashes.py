"""Hashing every byte of a model's packed experts.

The full model has 1.45 TB of them, so each bank is read only once. Its hash is remembered for as long as the bank
lives. That of a large one is also kept on disk, under a name that stands for the files as they are now.
"""

import contextlib
import hashlib
import weakref
from pathlib import Path

from huggingface_hub import constants
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import logging

from ..ops.dispatch import Ops
from ..weights.banks import MatrixBank
from .checksums import checksum_of

MIN_KEPT_BYTES = 2 << 20  # A smaller bank is quick to read again.
HASH_BYTES = hashlib.sha256().digest_size
PROGRESS_DELAY = 2  # The progress bar appears after this many seconds.

known_hashes: weakref.WeakKeyDictionary[MatrixBank, bytes] = weakref.WeakKeyDictionary()


def expert_banks(module: nn.Module) -> dict[str, MatrixBank]:
    """Return the weights of a `PackedExperts`, and nothing for any other module."""
    return vars(module).get("banks", {})


def hash_experts(base_model: PreTrainedModel) -> str:
    """Hash all the packed experts of a `KimiK3Model`."""
    banks = [(module, matrix) for module in base_model.modules() for matrix in sorted(expert_banks(module))]
    digest = hashlib.sha256()
    for experts, matrix in logging.tqdm(banks, desc="Hashing the experts", delay=PROGRESS_DELAY):
        bank = expert_banks(experts)[matrix]
        if bank not in known_hashes:
            known_hashes[bank] = kept_hash(bank) or keep_hash(bank, read_hash(base_model.ops, experts, matrix))
        digest.update(known_hashes[bank])
    return digest.hexdigest()


def read_hash(ops: Ops, experts: PreTrainedModel, matrix: str) -> bytes:
    """Hash one matrix of all a layer's experts. Those on disk are read as a pass would, within the budget."""
    digest = hashlib.sha256()
    with experts.host_source.read(range(experts.num_experts), [matrix]) as found:
        for matrices in found:
            digest.update(checksum_of(ops, matrices[matrix].codes))
            digest.update(checksum_of(ops, matrices[matrix].scales))
    return digest.digest()


def hash_path(bank: MatrixBank) -> Path | None:
    """Return the file for a bank's hash, or None if it is not to be kept."""
    if bank.origin is None or bank.nbytes < MIN_KEPT_BYTES:
        return None
    name = hashlib.sha256(bank.origin.encode(errors="surrogateescape") + bank.places.tobytes()).hexdigest()
    return Path(constants.HF_ASSETS_CACHE, "kimi-k3", "expert-hashes", name)


def kept_hash(bank: MatrixBank) -> bytes | None:
    path = hash_path(bank)
    if path is None or not path.is_file():
        return None
    value = path.read_bytes()
    return value if len(value) == HASH_BYTES else None  # Its writer may have been interrupted.


def keep_hash(bank: MatrixBank, value: bytes) -> bytes:
    path = hash_path(bank)
    if path is not None:
        with contextlib.suppress(OSError):  # With a read-only home, each process reads the experts.
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(value)
    return value
