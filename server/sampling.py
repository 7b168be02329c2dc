"""Choosing one request's next token."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

LIKELY_NUCLEUS = 512  # sorting the whole vocabulary takes longer than a small model's step


class Choice(NamedTuple):
    """The log-probabilities are the model's own, before any setting changes them."""

    token: int
    logprob: float = 0.0
    best: tuple[tuple[int, float], ...] = ()


def as_tensors(by_token: Mapping[int, float]) -> tuple[Tensor, Tensor]:
    return torch.tensor(list(by_token), dtype=torch.long), torch.tensor(list(by_token.values()), dtype=torch.float32)


@dataclass
class Sampler:
    """With its own generator, so that a seed gives the same reply whatever else runs."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    logprobs: int | None = None  # how many of the best to give
    words: int | None = None  # of the tokenizer, where the head has more rows

    def __post_init__(self) -> None:
        self.counts: Counter[int] = Counter()
        self.biases, self.generator = as_tensors(self.bias), torch.Generator()
        self.generator.seed() if self.seed is None else self.generator.manual_seed(self.seed % 2**64)

    def choose(self, logits: Tensor) -> Choice:
        """`logits` are float32, on the CPU."""
        logits = logits[: self.words]
        if not logits.max().isfinite():
            raise FloatingPointError("The model's logits are not finite")
        scores = logits.index_add(0, *self.biases) if self.bias else logits
        if self.counts and (self.frequency_penalty or self.presence_penalty):
            tokens, counts = as_tensors(self.counts)
            scores = scores.index_add(0, tokens, -self.presence_penalty - self.frequency_penalty * counts)
        token = self.draw(scores) if self.temperature > 1e-6 else int(scores.argmax())
        self.counts[token] += 1
        if self.logprobs is None:
            return Choice(token)
        logprobs = logits.log_softmax(0).clamp(min=-9999)
        values, tokens = logprobs.topk(self.logprobs)
        return Choice(token, float(logprobs[token]), tuple(zip(tokens.tolist(), values.tolist(), strict=True)))

    def draw(self, scores: Tensor) -> int:
        tokens = None
        if 0 < self.top_k < len(scores):
            scores, tokens = scores.topk(self.top_k)
        shares = (scores / self.temperature).softmax(0)
        if self.top_p < 1:
            best, places = shares.topk(min(LIKELY_NUCLEUS, len(shares)))
            if best.sum() < self.top_p:
                best, places = shares.sort(descending=True)
            count = int(torch.searchsorted(best.cumsum(0), self.top_p)) + 1
            shares, tokens = best[:count], places if tokens is None else tokens[places]
        totals = shares.cumsum(0, dtype=torch.float64)
        point = torch.rand((), dtype=torch.float64, generator=self.generator) * totals[-1]
        place = int(torch.searchsorted(totals, point, right=True))
        return place if tokens is None else int(tokens[place])
