"""Checksums of weights, at the speed of the memory."""

import numpy as np
import torch
from torch import Tensor

from .cpu_launch import Worker, empty, expect_shape, parts_for
from .cpu_runtime import as_i32, as_i64, part_range


def block_checksums(blocks: Tensor, keys: Tensor) -> Tensor:
    num_blocks = len(blocks)
    num_words = len(keys)
    expect_shape(blocks, num_blocks, 4 * num_words)
    blocks = blocks.contiguous()
    keys = keys.to(torch.int32).contiguous()
    out = empty((num_blocks,), torch.int64)
    block_checksums_worker(parts_for(num_blocks * num_words // 8), 0, blocks, keys, out, num_blocks, num_words)
    return out


@Worker
def block_checksums_worker(
    part: int, num_parts: int, scratch: int, blocks: int, keys: int, out: int, num_blocks: int, num_words: int
) -> None:
    factors = as_i32(keys)
    for block in part_range(part, num_parts, num_blocks):
        words = as_i32(blocks + 4 * block * num_words)
        total = np.uint64(0)  # An unsigned sum may wrap around.
        for i in range(num_words):
            total += np.uint64(np.int64(words[i]) * np.int64(factors[i]))
        as_i64(out)[block] = np.int64(total)
