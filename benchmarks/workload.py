"""The workloads that the benchmarks run, and timing one through `generate`."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import LogitsProcessor, PreTrainedModel

from kimi_k3 import KimiK3Cache


class Workload(NamedTuple):
    """Either one prompt, or some decoding steps for a batch of sequences that hold `context_tokens` each."""

    prompt_tokens: int = 0
    decode_steps: int = 0
    batch_size: int = 1
    context_tokens: int = 1

    def __str__(self) -> str:
        if self.prompt_tokens:
            return f"prompt of {self.prompt_tokens:,}"
        label = "decode"
        if self.batch_size > 1:
            label += f", batch of {self.batch_size}"
        if self.context_tokens > 1:
            label += f" at {self.context_tokens:,}"
        return label


class RandomTokens(LogitsProcessor):
    """Forces seeded random tokens, and notes the time of each step.

    Greedy decoding on random weights would fall into a loop, and so would use the same few experts again and again.
    """

    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)
        self.step_times: list[float] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.step_times.append(time.perf_counter())
        batch_size, vocab_size = scores.shape
        forced_ids = torch.randint(vocab_size, (batch_size, 1), generator=self.generator)
        return scores.scatter_(1, forced_ids.to(scores.device), 1e4)


def random_ids(model: PreTrainedModel, batch_size: int, num_tokens: int, seed: int) -> Tensor:
    """Return seeded random token ids, `[batch_size, num_tokens]`."""
    vocab_size = model.config.get_text_config().vocab_size
    return torch.randint(vocab_size, (batch_size, num_tokens), generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def random_cache(model: PreTrainedModel, context: int, room: int) -> KimiK3Cache:
    """Return a cache of `context` random latents, which takes `room` more without moving. It is the same each time."""
    cache = KimiK3Cache(model.config)
    model(random_ids(model, 1, 1, seed=0).to(model.device), past_key_values=cache)
    torch.manual_seed(0)
    for layer in cache.mla_layers().values():
        (buffer,) = layer.tensors()
        layer.set_buffer(buffer.new_empty(1, 1, context + room, buffer.shape[-1]).normal_(), context)
    for state in cache.kda_layers().values():
        state.length = context
    return cache


def time_call(function: Callable[..., object], *args: Any, **kwargs: Any) -> float:
    """Call a function once, and return the seconds that it took, with whatever work it left to a GPU."""
    start = time.perf_counter()
    function(*args, **kwargs)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def time_generate(
    model: PreTrainedModel, input_ids: Tensor, steps: int, seed: int, **kwargs: Any
) -> tuple[float, float]:
    """Return the seconds of a whole `generate` call, and those from its first token to its last, `steps` later."""
    random_tokens = RandomTokens(seed)
    options = {"max_new_tokens": steps + 1, "eos_token_id": None, "do_sample": False} | kwargs
    mask = torch.ones_like(input_ids)
    seconds = time_call(model.generate, input_ids, attention_mask=mask, logits_processor=[random_tokens], **options)
    return seconds, random_tokens.step_times[-1] - random_tokens.step_times[0]


def tokens_per_second(model: PreTrainedModel, workload: Workload, seed: int, **kwargs: Any) -> float:
    """Measure the speed of `generate`, which also gets `kwargs`.

    A prompt is timed as a whole call that produces one token. Decoding is timed from the first token to the last.
    """
    num_tokens = workload.prompt_tokens or workload.context_tokens
    input_ids = random_ids(model, workload.batch_size, num_tokens, seed).to(model.device)
    seconds, decoding_seconds = time_generate(model, input_ids, workload.decode_steps, seed, **kwargs)
    if workload.prompt_tokens:
        return workload.prompt_tokens / seconds
    return workload.batch_size * workload.decode_steps / decoding_seconds


def unskipped_tokens_per_second(model: PreTrainedModel, workload: Workload, seed: int) -> float:
    """Measure a prompt's speed when the last layer computes every position, which it does if it has a hook."""
    with model.base_model.layers[-1].register_forward_hook(lambda *_: None):
        return tokens_per_second(model, workload, seed)
