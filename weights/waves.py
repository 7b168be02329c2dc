"""A layer's work for its routed experts, and cutting it into waves.

A *choice* is one token's use of one expert. Choices are sorted by expert, so that each expert is read once. A *wave* is
the part of them that is computed together, which bounds the memory that a long prompt takes.
"""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from .banks import Bank, FrozenBank, Span

BankT = TypeVar("BankT", bound=Bank | FrozenBank)

WAVE_VALUES = 1 << 22  # A wave's input has about this many values, unless one expert alone has more.


class Choices(NamedTuple):
    """Choices, sorted by expert. Each tensor is `[choices]`."""

    expert_ids: Tensor
    order: Tensor  # Each choice's place in the router's flattened `[tokens, top_k]` outputs.
    token_ids: Tensor

    def select(self, span: Span) -> "Choices":
        return Choices(self.expert_ids[span], self.order[span], self.token_ids[span])


class RoutedTokens(NamedTuple):
    """All that a layer's routed experts work on."""

    inputs: Tensor  # [tokens, latent]
    weights: Tensor  # [tokens, top_k]
    choices: Choices


class Wave(NamedTuple, Generic[BankT]):
    """Some of the sorted choices, whose experts are in memory until the next wave."""

    span: Span
    ids: Tensor  # For each of these choices, its expert's index in the banks.
    banks: Mapping[str, BankT]  # There is one for each of "w1", "w2" and "w3".


def cut_into_waves(routed: RoutedTokens, banks: Mapping[str, BankT]) -> Iterator[Wave[BankT]]:
    """Cut the choices between experts, for banks that hold every expert under its own id."""
    expert_ids = routed.choices.expert_ids
    if torch.is_grad_enabled():  # Autograd would keep every wave anyway.
        yield Wave(slice(None), expert_ids, banks)
        return
    max_rows = max_wave_rows(routed)
    if len(expert_ids) > max_rows:
        _, counts = expert_ids.unique_consecutive(return_counts=True)
        ends = list(itertools.accumulate(counts.tolist()))
    else:  # The ids are not read here, so that a decoding step can be recorded.
        ends = [len(expert_ids)]
    start = 0
    while start < len(expert_ids):
        end = ends[bisect.bisect(ends, start) + experts_in_wave(ends, start, max_rows) - 1]
        yield Wave(slice(start, end), expert_ids[start:end], banks)
        start = end


def experts_in_wave(ends: Sequence[int], start: int, max_rows: int) -> int:
    """Count the experts that fit in a wave from `start`, and at least one. Their choices end at `ends`."""
    return max(1, bisect.bisect(ends, start + max_rows) - bisect.bisect(ends, start))


def max_wave_rows(routed: RoutedTokens) -> int:
    return WAVE_VALUES // routed.inputs.shape[-1]
