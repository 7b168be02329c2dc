"""What this machine can do at most, and what one token asks of it."""

import time
from collections.abc import Callable
from typing import Any

import torch


def best_seconds(work: Callable[[], object], runs: int = 7) -> float:
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def bytes_per_second() -> float:
    """The faster of two ways to read 2 GB once, on torch's threads."""
    values, vector = torch.ones(1 << 16, 1 << 13), torch.ones(1 << 13)
    return values.nbytes / min(best_seconds(values.sum), best_seconds(lambda: values @ vector))


def flops_per_second() -> float:
    """torch's best matrix product, in float32 or in bf16."""

    def rate(dtype: torch.dtype, size: int) -> float:
        matrix = torch.randn(size, size).to(dtype)
        return 2 * size**3 / best_seconds(lambda: matrix @ matrix.T, runs=3)

    return max(rate(torch.float32, 3072), rate(torch.bfloat16, 1024))


def work_per_token(model: Any) -> tuple[float, float]:
    """The bytes of weights that a token reads, and the operations on them. A prompt runs the head only once."""
    config, head = model.config.get_text_config(), model.get_output_embeddings().weight
    layers = list(model.base_model.layers.parameters())
    banks = [bank for module in model.modules() for bank in getattr(module, "banks", {}).values()]
    chosen = config.num_experts_per_token
    read = sum(weight.nbytes for weight in (*layers, head)) + sum(chosen * bank.nbytes / len(bank) for bank in banks)
    products = sum(weight.numel() for weight in layers) + sum(chosen * bank.shape[0] * bank.shape[1] for bank in banks)
    return read, 2 * products
