"""The slots that hold experts on a GPU. A slot has all the bytes of one expert."""

import copy
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..weights.banks import StackedBank
from ..weights.formats import MXFP4, Shape

ALIGNMENT = 128  # Each tensor in a slot begins at a multiple of this many bytes.


class Region(NamedTuple):
    """The part of each slot that holds one uint8 tensor."""

    start: int
    shape: Shape

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape)

    @property
    def aligned_end(self) -> int:
        return self.end + -self.end % ALIGNMENT

    def view(self, memory: Tensor) -> Tensor:
        """View this part of `memory [slots, size]` as `[slots, *shape]`."""
        return memory[:, self.start : self.end].unflatten(1, self.shape)


class SlotLayout:
    """Where the codes and the scales of an expert's matrices lie in a slot. `shapes` has each one's `[out, in]`."""

    def __init__(self, shapes: Mapping[str, tuple[int, int]]) -> None:
        self.codes: dict[str, Region] = {}
        self.scales: dict[str, Region] = {}
        self.size = 0
        for name, (rows, columns) in shapes.items():
            codes_shape, scales_shape = MXFP4.stored_shapes(rows, columns)
            self.codes[name] = Region(self.size, codes_shape)
            self.scales[name] = Region(self.codes[name].aligned_end, scales_shape)
            self.size = self.scales[name].aligned_end

    def banks(self, memory: Tensor) -> dict[str, StackedBank]:
        """View `memory [slots, size]` as a bank for each matrix."""
        return {name: StackedBank(self.codes[name].view(memory), self.scales[name].view(memory)) for name in self.codes}

    def byte_range(self, names: Collection[str]) -> slice:
        """Return the shortest range of a slot that covers these matrices."""
        start = min(self.codes[name].start for name in names)
        end = max(self.scales[name].end for name in names)
        return slice(start, end)


class Slots:
    """Some slots in one allocation, `memory [slots, size]`, and the `banks` that view it."""

    def __init__(self, layout: SlotLayout, num_slots: int, device: torch.device, is_pinned: bool = False) -> None:
        self.layout = layout
        with torch.inference_mode(False):  # They outlive the call that made them.
            self.memory = torch.empty(num_slots, layout.size, dtype=torch.uint8, device=device, pin_memory=is_pinned)
            self.banks = layout.banks(self.memory)

    def __len__(self) -> int:
        return len(self.memory)

    def split(self, sizes: Sequence[int]) -> list["Slots"]:
        """Cut these slots into runs that share their allocation."""
        parts = []
        with torch.inference_mode(False):
            for memory in self.memory.split(list(sizes)):
                part = copy.copy(self)
                part.memory = memory
                part.banks = self.layout.banks(memory)
                parts.append(part)
        return parts
