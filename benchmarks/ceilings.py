"""What this machine can do at most, and what one token asks of it."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from work import Work

from kimi_k3.backends import cpu_kernels
from kimi_k3.layers import PackedLinear, matrix_of


def best_seconds(work: Callable[[], object], runs: int = 7) -> float:
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def bytes_per_second() -> float:
    """The fastest of three ways to read 2 GB once: two of torch's, and our own float32 product."""
    values, vector = torch.ones(1 << 16, 1 << 13), torch.ones(1 << 13)
    ways = values.sum, lambda: values @ vector, lambda: cpu_kernels().linear(vector, values)
    return values.nbytes / min(map(best_seconds, ways))


def flops_per_second(dtype: torch.dtype) -> float:
    """torch's best matrix product, in float32 or in `dtype`."""

    def rate(dtype: torch.dtype, size: int) -> float:
        matrix = torch.randn(size, size).to(dtype)
        return 2 * size**3 / best_seconds(lambda: matrix @ matrix.T, runs=3)

    return max(rate(torch.float32, 3072), rate(dtype, 1536))


def work_per_token(model: Any, work: Work) -> tuple[float, float]:
    """The bytes of weights that a token reads, and the operations on them. A prompt runs the head only once."""
    config, head = model.config.get_text_config(), matrix_of(model.get_output_embeddings())
    layers, tokens = model.base_model.layers, work.prompt or work.batch
    trunk = [*layers.parameters(), *(matrix_of(x) for x in layers.modules() if isinstance(x, PackedLinear))]
    banks = [bank for module in model.modules() for bank in getattr(module, "banks", {}).values()]
    chosen = config.num_experts_per_token
    visited = 1 - (1 - chosen / config.num_experts) ** tokens  # if routing is uniform
    read = sum(weight.nbytes for weight in (*trunk, head)) + visited * sum(bank.nbytes for bank in banks)
    products = sum(math.prod(x.shape) for x in trunk) + chosen * sum(math.prod(bank.shape) for bank in banks)
    return read / tokens, 2 * (products + math.prod(head.shape) / (work.prompt or 1))
