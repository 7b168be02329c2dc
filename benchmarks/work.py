"""What is timed, and timing it through `generate`."""

import time
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import LogitsProcessor


class Work(NamedTuple):
    """Either a prompt, or `decode` steps of `batch` sequences that hold `context` tokens each."""

    prompt: int = 0
    decode: int = 0
    batch: int = 1
    context: int = 1

    def __str__(self) -> str:
        if self.prompt:
            return f"prompt of {self.prompt:,}"
        return "decode" + f", batch of {self.batch}" * (self.batch > 1) + f" at {self.context:,}" * (self.context > 1)


class RandomTokens(LogitsProcessor):
    """Forces seeded random tokens, since a greedy loop on random weights would reuse the same few experts."""

    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)
        self.times: list[float] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.times.append(time.perf_counter())
        forced = torch.randint(scores.shape[1], (len(scores), 1), generator=self.generator)
        return scores.scatter_(1, forced.to(scores.device), 1e4)


def random_ids(model: Any, batch: int, tokens: int, seed: int) -> Tensor:
    vocabulary = model.config.get_text_config().vocab_size
    return torch.randint(vocabulary, (batch, tokens), generator=torch.Generator().manual_seed(seed))


def tokens_per_second(model: Any, work: Work, seed: int, **sampling: Any) -> float:
    """A whole call for a prompt and one token; or the steps that follow the first token."""
    ids, forcing = random_ids(model, work.batch, work.prompt or work.context, seed).to(model.device), RandomTokens(seed)
    options = {"max_new_tokens": work.decode + 1, "eos_token_id": None, "do_sample": False} | sampling
    start = time.perf_counter()
    model.generate(ids, attention_mask=torch.ones_like(ids), logits_processor=[forcing], **options)
    if work.prompt:
        return work.prompt / (time.perf_counter() - start)
    return work.batch * work.decode / (forcing.times[-1] - forcing.times[0])
