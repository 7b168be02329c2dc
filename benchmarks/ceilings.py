"""What this machine can do at most, and what one token asks of it."""

import functools
import math
import statistics
import timeit
from collections.abc import Callable
from typing import Any

import torch
from work import Work

from kimi_k3.network.linear import PackedLinear, matrix_of
from kimi_k3.ops.dispatch import choose_ops


def seconds(work: Callable[[], object]) -> float:
    return statistics.median(timeit.repeat(work, number=1, repeat=5))


@functools.cache
def gigabyte() -> torch.Tensor:
    return torch.ones(1 << 15, 1 << 13)


def bytes_per_second() -> float:
    """The fastest of three ways to read memory once: two of torch's, and our own float32 product."""
    values = gigabyte()
    ways: tuple[Callable[[], object], ...]
    ways = values.sum, lambda: values @ values[0], lambda: choose_ops("cpu").linear(values[0], values)
    return values.nbytes / min(seconds(way) for way in ways)


def flops_per_second(dtype: torch.dtype) -> float:
    """torch's best matrix product, in float32 or in `dtype`."""
    matrices = (torch.randn(2048, 2048).to(kind) for kind in {torch.float32, dtype})
    return 2 * 2048**3 / min(seconds(functools.partial(torch.mm, matrix, matrix.T)) for matrix in matrices)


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
