"""Experts' bytes on a card, and their way there."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..weights.banks import StackedBank
from ..weights.formats import MXFP4, PackedMatrix

ALIGNMENT = 128
PINNED_BUFFERS = 4


class SlotLayout:
    """Where an expert's codes and scales lie in a slot."""

    def __init__(self, shapes: Mapping[str, tuple[int, int]]) -> None:
        self.shapes = {name: [shape for _, shape in MXFP4.tensors(*x).values()] for name, x in shapes.items()}
        sizes = [-(-rows * width // ALIGNMENT) * ALIGNMENT for pair in self.shapes.values() for rows, width in pair]
        *starts, self.size = itertools.accumulate(sizes, initial=0)
        self.starts = dict(zip(shapes, zip(starts[::2], starts[1::2], strict=True), strict=True))

    def banks(self, memory: Tensor) -> dict[str, StackedBank]:
        """Views of `memory [slots, size]`."""

        def part(start: int, shape: tuple[int, ...]) -> Tensor:
            return memory[:, start : start + shape[0] * shape[1]].unflatten(1, shape)

        return {name: StackedBank(*map(part, self.starts[name], self.shapes[name])) for name in self.shapes}

    def span(self, matrices: Iterable[str]) -> slice:
        ends = [(self.starts[x][0], self.starts[x][1] + self.shapes[x][1][0] * self.shapes[x][1][1]) for x in matrices]
        return slice(min(ends)[0], max(ends)[1])


class Slots:
    def __init__(self, layout: SlotLayout, count: int, device: torch.device, is_pinned: bool = False) -> None:
        with torch.inference_mode(False):  # they outlive the call that made them
            self.memory = torch.empty(count, layout.size, dtype=torch.uint8, device=device, pin_memory=is_pinned)
            self.banks = layout.banks(self.memory)

    def __len__(self) -> int:
        return len(self.memory)


class Uploader:
    """Copies through pinned buffers on a stream of its own, so that the card computes meanwhile."""

    def __init__(self, layout: SlotLayout, device: torch.device) -> None:
        self.layout, self.device, self.runtime = layout, device, torch.get_device_module(device)
        self.stream = self.runtime.Stream(device) if device.type == "cuda" else self.runtime.Stream()
        self.pinned = Slots(layout, PINNED_BUFFERS, torch.device("cpu"), is_pinned=device.type == "cuda")
        self.turns = itertools.cycle([(index, self.runtime.Event()) for index in range(PINNED_BUFFERS)])

    @property
    def computing(self) -> Any:
        return self.runtime.current_stream(self.device)

    def send(self, matrices: Mapping[str, PackedMatrix], slots: Slots, slot: int) -> None:
        """The host's bytes are free again when this returns. The card's are there for work queued after `join`."""
        (index, emptied), span = next(self.turns), self.layout.span(matrices)
        emptied.synchronize()
        for name, matrix in matrices.items():
            for target, source in zip(self.pinned.banks[name].matrix(index)[1:], matrix[1:], strict=True):
                target.copy_(source)
        with self.runtime.stream(self.stream):
            slots.memory[slot, span].copy_(self.pinned.memory[index, span], non_blocking=True)
        emptied.record(self.stream)

    def follow(self) -> None:
        """Later copies wait for the work that is queued, which may read their slots."""
        self.stream.wait_stream(self.computing)

    def join(self) -> None:
        self.computing.wait_stream(self.stream)
