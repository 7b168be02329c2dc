"""Tables of addresses, through which a GPU kernel finds each sequence's part of a cache. This file needs no Triton.

The sequences of a step may lie in many tensors, and a CUDA graph must serve whichever caches come. So a kernel's
argument is a table of int64 on the GPU, with a column for each sequence, and only the table's contents change.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

MAX_ALIGNMENT = 16  # A thread loads up to this many bytes at once.
NO_MASK = 0
MASK_ROW = 1  # These are two of the rows of `latent_table`.
POSITION_ROW = 2

Table = list[list[int]]


def row_addresses(tensors: Iterable[Tensor]) -> list[int]:
    """Return where each row of these tensors begins."""
    addresses = []
    for tensor in tensors:
        start = tensor.data_ptr()
        row_bytes = tensor.stride(0) * tensor.itemsize
        addresses += [start + row * row_bytes for row in range(tensor.shape[0])]
    return addresses


def state_table(states: Sequence[Sequence[Tensor]]) -> Table:
    """Locate KDA's states. The table has a row for each of their four parts."""
    return [row_addresses(parts) for parts in zip(*states, strict=True)]


def latent_table(latents: Sequence[Tensor], key_mask: Tensor | None) -> Table:
    """Locate MLA's latents. The rows are their addresses, their masks' addresses, and the new tokens' positions."""
    positions = [own.shape[1] - 1 for own in latents for _ in range(own.shape[0])]
    masks = [NO_MASK] * len(positions) if key_mask is None else row_addresses([key_mask])
    return [row_addresses(latents), masks, positions]


def upload(table: Table | np.ndarray, device: torch.device) -> Tensor:
    """Send a table to a GPU. From pageable memory, the copy would wait for all the work that is queued there."""
    values = torch.as_tensor(table, dtype=torch.int64, device="cpu")
    on_host = torch.empty_like(values, pin_memory=device.type == "cuda").copy_(values)
    return on_host.to(device, non_blocking=True)


def alignment_of(tensors: Iterable[Tensor], width_bytes: int) -> int:
    """Return what a kernel may assume to divide these rows' addresses, and those of any later table like theirs.

    That holds for tensors that start their storage, since their rows lie whole numbers of `width_bytes` apart.
    """
    return math.gcd(MAX_ALIGNMENT, width_bytes, *row_addresses(tensors))
