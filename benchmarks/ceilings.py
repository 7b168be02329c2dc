"""The CPU's highest memory bandwidth and arithmetic rate, and how much of each one token needs."""

import functools
import math
import statistics
import timeit
from collections.abc import Callable
from typing import NamedTuple

import torch
from machine import GIB
from torch import Tensor
from transformers import PreTrainedModel
from workload import Workload

from kimi_k3.network.linear import PackedLinear, matrix_of
from kimi_k3.ops.dispatch import choose_ops

MATRIX_SIZE = 2048
ROW_LENGTH = 8192


class TokenCost(NamedTuple):
    """The bytes of weights that one token reads, and the floating-point operations that it does with them."""

    bytes_read: float
    flops: float


def median_seconds(function: Callable[[], object]) -> float:
    return statistics.median(timeit.repeat(function, number=1, repeat=5))


@functools.cache
def rows_of_ones(num_bytes: int) -> Tensor:
    return torch.ones(num_bytes // torch.float32.itemsize // ROW_LENGTH, ROW_LENGTH)


def bytes_per_second(num_bytes: int = GIB) -> float:
    """Measure the fastest of three ways to read memory once: two of torch's, and our own float32 product."""
    values = rows_of_ones(num_bytes)
    readers: list[Callable[[], object]] = [
        values.sum,
        lambda: values @ values[0],
        lambda: choose_ops("cpu").linear(values[0], values),
    ]
    return values.nbytes / min(median_seconds(read) for read in readers)


def flops_per_second(dtype: torch.dtype, size: int = MATRIX_SIZE) -> float:
    """Measure torch's matrix product in float32 and in `dtype`, and return the better rate."""
    times = []
    for product_dtype in {torch.float32, dtype}:
        matrix = torch.randn(size, size).to(product_dtype)
        times.append(median_seconds(functools.partial(torch.mm, matrix, matrix.T)))
    return 2 * size**3 / min(times)


def token_cost(model: PreTrainedModel, workload: Workload) -> TokenCost:
    """Calculate one token's share of a pass of this workload."""
    config = model.config.get_text_config()
    layers = model.base_model.layers
    head = matrix_of(model.get_output_embeddings())
    packed_matrices = [matrix_of(module) for module in layers.modules() if isinstance(module, PackedLinear)]
    trunk = [*layers.parameters(), *packed_matrices]
    expert_banks = [bank for module in model.modules() for bank in getattr(module, "banks", {}).values()]

    # A pass reads each expert that any of its tokens chose. This takes the routing to be uniform.
    tokens_per_pass = workload.prompt_tokens or workload.batch_size
    share_of_experts_read = 1 - (1 - config.num_experts_per_token / config.num_experts) ** tokens_per_pass
    expert_bytes = share_of_experts_read * sum(bank.nbytes for bank in expert_banks)
    bytes_per_pass = sum(weight.nbytes for weight in (*trunk, head)) + expert_bytes

    trunk_products = sum(math.prod(weight.shape) for weight in trunk)
    expert_products = config.num_experts_per_token * sum(math.prod(bank.shape) for bank in expert_banks)
    head_products = math.prod(head.shape) / (workload.prompt_tokens or 1)  # A prompt runs the head only once.
    return TokenCost(
        bytes_read=bytes_per_pass / tokens_per_pass,
        flops=2 * (trunk_products + expert_products + head_products),
    )
