"""A checksum that reads weights about as fast as a decoding step does. A CRC would be ten times slower.

Cache files store hashes of these checksums, so any change to their values makes the existing files unreadable.
"""

import hashlib

import numpy as np
import torch
from torch import Tensor

from ..ops.dispatch import Ops

BLOCK_BYTES = 4096
# Each word of a block has a key of its own, so that moved values are noticed. No key is 0, so every word counts.
KEYS = torch.from_numpy(np.frombuffer(hashlib.shake_128(b"kimi-k3").digest(BLOCK_BYTES), dtype="<i4") | 1)


def checksum_of(ops: Ops, tensor: Tensor) -> bytes:
    """Return a hash of an ordinary tensor's bytes. It is the same on every device and back end."""
    data = tensor.detach().reshape(-1).contiguous().view(torch.uint8)
    end_of_blocks = len(data) - len(data) % BLOCK_BYTES
    digest = hashlib.sha256()
    if end_of_blocks:
        sums = ops.block_checksums(data[:end_of_blocks].view(-1, BLOCK_BYTES), KEYS.to(data.device))
        digest.update(sums.cpu().numpy().data)
    if end_of_blocks < len(data):
        digest.update(data[end_of_blocks:].cpu().numpy().data)
    return digest.digest()
