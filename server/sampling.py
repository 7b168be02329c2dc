"""Samples the next token of one job from its logits."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import (
    MinPLogitsWarper,
    NoRepeatNGramLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    TypicalLogitsWarper,
)

from .defaults import GenerationSettings

MIN_LOGPROB = -9999  # JSON has no infinity.
# `top_p` tries this many of the likeliest tokens first. Sorting them all takes longer than a small model's step.
LIKELY_NUCLEUS_SIZE = 512


class SampledToken(NamedTuple):
    """A token and, if they were asked for, the model's own log-probabilities, before any setting changed them."""

    token_id: int
    logprob: float = 0.0
    top_logprobs: tuple[tuple[int, float], ...] = ()  # These are the likeliest ids, each with its log-probability.


@dataclass
class Sampler:
    """One job's sampling settings and state. It has its own generator, so that other jobs do not disturb a seed."""

    settings: GenerationSettings
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    num_top_logprobs: int | None = None  # With None, no log-probability is computed.
    vocab_size: int | None = None  # The model's head may have more rows than the tokenizer has tokens.

    def __post_init__(self) -> None:
        self.token_counts: Counter[int] = Counter()
        self.seen_ids = torch.empty(1, 0, dtype=torch.long)
        self.bias_ids, self.bias_values = ids_and_values(self.logit_bias)
        self.generator = torch.Generator()
        if self.seed is None:
            self.generator.seed()
        else:
            self.generator.manual_seed(self.seed % 2**64)

    def sample(self, logits: Tensor, token_ids: Sequence[int]) -> SampledToken:
        """Choose the token that follows `token_ids`, from float32 `logits [vocab]` on the CPU."""
        logits = logits[: self.vocab_size]
        if not logits.max().isfinite():
            raise FloatingPointError("The model's logits are not finite")
        scores = self.apply_bias_and_penalties(self.discourage_repeats(logits, token_ids))
        token_id = int(scores.argmax()) if self.settings.is_greedy else self.draw(scores)
        self.token_counts[token_id] += 1
        if self.num_top_logprobs is None:
            return SampledToken(token_id)

        logprobs = logits.log_softmax(0).clamp(min=MIN_LOGPROB)
        top_values, top_ids = logprobs.topk(self.num_top_logprobs)
        top_logprobs = tuple(zip(top_ids.tolist(), top_values.tolist(), strict=True))
        return SampledToken(token_id, float(logprobs[token_id]), top_logprobs)

    def discourage_repeats(self, logits: Tensor, token_ids: Sequence[int]) -> Tensor:
        """Apply the checkpoint's settings against repetition, which count the prompt's tokens too."""
        processors = []
        if self.settings.repetition_penalty != 1:
            processors.append(RepetitionPenaltyLogitsProcessor(self.settings.repetition_penalty))
        if self.settings.no_repeat_ngram_size:
            processors.append(NoRepeatNGramLogitsProcessor(self.settings.no_repeat_ngram_size))
        if processors:
            # A job's tokens only grow, and converting a million of them at every step would take longer than the step.
            new_ids = torch.tensor([token_ids[self.seen_ids.shape[1] :]], dtype=torch.long)
            self.seen_ids = torch.cat([self.seen_ids, new_ids], dim=1)
        for processor in processors:
            logits = processor(self.seen_ids, logits[None])[0]
        return logits

    def apply_bias_and_penalties(self, logits: Tensor) -> Tensor:
        """Return the adjusted scores. `logits` stay as they are, since a prompt's choices share their first ones."""
        scores = logits
        if self.logit_bias:
            scores = scores.index_add(0, self.bias_ids, self.bias_values)
        if self.token_counts and (self.frequency_penalty or self.presence_penalty):
            token_ids, counts = ids_and_values(self.token_counts)
            scores = scores.index_add(0, token_ids, -self.presence_penalty - self.frequency_penalty * counts)
        return scores

    def draw(self, scores: Tensor) -> int:
        """Draw an id from the softmax of `scores [vocab]`, after the cuts, in transformers' order."""
        settings = self.settings
        candidate_ids = None  # None stands for the whole vocabulary, in order.
        if 0 < settings.top_k < len(scores):
            scores, candidate_ids = scores.topk(settings.top_k)
        probabilities = (scores / settings.temperature).softmax(0)
        if settings.top_p < 1:
            probabilities, kept = nucleus(probabilities, settings.top_p)
            candidate_ids = kept if candidate_ids is None else candidate_ids[kept]
        if settings.min_p:
            probabilities = MinPLogitsWarper(settings.min_p)(None, probabilities.log()[None])[0].softmax(0)
        if settings.typical_p < 1:
            probabilities = TypicalLogitsWarper(settings.typical_p)(None, probabilities.log()[None])[0].softmax(0)

        cumulative = probabilities.cumsum(0, dtype=torch.float64)
        threshold = torch.rand((), dtype=torch.float64, generator=self.generator) * cumulative[-1]
        index = int(torch.searchsorted(cumulative, threshold, right=True))
        return index if candidate_ids is None else int(candidate_ids[index])


def nucleus(probabilities: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    """Return the fewest of the largest probabilities that add up to `top_p`, and their indices."""
    largest, indices = probabilities.topk(min(LIKELY_NUCLEUS_SIZE, len(probabilities)))
    if largest.sum() < top_p:
        largest, indices = probabilities.sort(descending=True)
    size = int(torch.searchsorted(largest.cumsum(0), top_p)) + 1
    return largest[:size], indices[:size]


def ids_and_values(by_token_id: Mapping[int, float]) -> tuple[Tensor, Tensor]:
    token_ids = torch.tensor(list(by_token_id), dtype=torch.long)
    values = torch.tensor(list(by_token_id.values()), dtype=torch.float32)
    return token_ids, values
