"""The part of gpu.py that times K3 and K3.1 after long contexts, whose latents are random."""

import torch
from checkpoints import require_agreement
from gpu_setup import DEVICE, Setup, print_result
from torch import Tensor
from transformers import PreTrainedModel
from workload import random_cache, random_ids, time_call

from kimi_k3 import KimiK3Cache

WARM_UP_STEPS = 3  # These capture the graph.


def decode(model: PreTrainedModel, cache: KimiK3Cache, input_ids: Tensor) -> Tensor:
    return torch.cat([model(token, past_key_values=cache).logits for token in input_ids.split(1, dim=1)], dim=1)


def check_output(setup: Setup, model: PreTrainedModel) -> None:
    """Exit unless a chunk, and the steps after it, agree with the torch back end."""
    sizes = setup.sizes
    input_ids = random_ids(model, 1, sizes.chunk_tokens + sizes.checked_steps, seed=1).to(DEVICE)
    chunk, steps = input_ids.split([sizes.chunk_tokens, sizes.checked_steps], dim=1)
    context = 2 * sizes.contexts[0]
    torch_model = setup.load("torch")
    expected = torch_model(input_ids, past_key_values=random_cache(torch_model, context, 0)).logits
    cache = random_cache(model, context, 0)
    require_agreement("a chunk's logits", model(chunk, past_key_values=cache).logits, expected[:, : sizes.chunk_tokens])
    require_agreement("the logits in decoding", decode(model, cache, steps), expected[:, sizes.chunk_tokens :])


def seconds_per_step(setup: Setup, model: PreTrainedModel, context: int) -> float:
    steps = setup.sizes.decode_steps

    def measure(seed: int) -> float:
        cache = random_cache(model, context, WARM_UP_STEPS + steps)
        input_ids = random_ids(model, 1, WARM_UP_STEPS + steps, seed).to(DEVICE)
        time_call(decode, model, cache, input_ids[:, :WARM_UP_STEPS])
        return time_call(decode, model, cache, input_ids[:, WARM_UP_STEPS:]) / steps

    return setup.median(measure)


def seconds_and_bytes_of_chunk(setup: Setup, model: PreTrainedModel, context: int) -> tuple[float, int]:
    """The bytes are the peak beyond the weights and the cache."""
    peaks = []

    def measure(seed: int) -> float:
        cache = random_cache(model, context, setup.sizes.chunk_tokens)
        input_ids = random_ids(model, 1, setup.sizes.chunk_tokens, seed).to(DEVICE)
        torch.cuda.synchronize()
        before = torch.cuda.memory_allocated(DEVICE)
        torch.cuda.reset_peak_memory_stats(DEVICE)
        seconds = time_call(model.base_model, input_ids, past_key_values=cache)
        peaks.append(torch.cuda.max_memory_allocated(DEVICE) - before)
        return seconds

    return setup.median(measure), peaks[-1]


@torch.no_grad()
def report_model(setup: Setup, name: str) -> None:
    model = setup.load()
    check_output(setup, model)
    for context in setup.sizes.contexts:
        print_result(f"{name}, decoding at {context:,}", f"{seconds_per_step(setup, model, context) * 1e3:.2f} ms")
        seconds, peak = seconds_and_bytes_of_chunk(setup, model, context)
        task = f"{name}, {setup.sizes.chunk_tokens} tokens after {context:,}"
        print_result(task, f"{seconds * 1e3:,.1f} ms", f"{peak / 1e6:,.0f} MB beyond the cache")


def time_long_contexts(setup: Setup) -> None:
    report_model(setup, "K3")
    sizes = setup.sizes._replace(changes=setup.sizes.changes + setup.sizes.indexer)
    report_model(Setup(setup.scratch, sizes), "K3.1")
