"""Cutting a layer's sorted choices of experts into waves, which bounds the memory that a long prompt takes."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

WAVE_VALUES = 1 << 22  # of the input


class Wave(NamedTuple):
    """Some of the sorted choices, whose experts are in memory until the next wave."""

    span: slice | Tensor
    ids: Tensor  # into the banks
    banks: Mapping[str, Any]


def resident_waves(ids: Tensor, width: int, banks: Mapping[str, Any]) -> Iterator[Wave]:
    """Cut the sorted choices between experts. The ids are read only if one wave cannot take them all."""
    if torch.is_grad_enabled():  # autograd keeps every wave anyway
        yield Wave(slice(None), ids, banks)
        return
    start, rows = 0, most_rows(width)
    counts = ids.unique_consecutive(return_counts=True)[1].tolist() if len(ids) > rows else [len(ids)]
    ends = list(itertools.accumulate(counts))
    while start < len(ids):
        end = ends[bisect.bisect(ends, start) + wave_length(ends, start, rows) - 1]
        yield Wave(slice(start, end), ids[start:end], banks)
        start = end


def wave_length(ends: Sequence[int], start: int, rows: int) -> int:
    """How many experts from this choice on fit in so many rows, and at least one."""
    return max(1, bisect.bisect(ends, start + rows) - bisect.bisect(ends, start))


def most_rows(width: int) -> int:
    return WAVE_VALUES // width
