"""The slots that hold experts on a GPU, and copying experts into them. A slot has all the bytes of one expert."""

import itertools
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..weights.banks import StackedBank
from ..weights.formats import MXFP4, PackedMatrix, Shape

ALIGNMENT = 128  # Each tensor in a slot begins at a multiple of this many bytes.
PINNED_BUFFERS = 4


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
        with torch.inference_mode(False):  # They outlive the call that made them.
            self.memory = torch.empty(num_slots, layout.size, dtype=torch.uint8, device=device, pin_memory=is_pinned)
            self.banks = layout.banks(self.memory)

    def __len__(self) -> int:
        return len(self.memory)


class Uploader:
    """Copies experts to a GPU through pinned buffers, on a stream of its own so that the GPU computes meanwhile."""

    def __init__(self, layout: SlotLayout, device: torch.device) -> None:
        self.layout = layout
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.pinned = Slots(layout, PINNED_BUFFERS, torch.device("cpu"), is_pinned=True)
        # Each pinned buffer's event is recorded after the copy out of it.
        self.buffer_freed = [torch.cuda.Event() for _ in range(PINNED_BUFFERS)]
        self.buffer_order = itertools.cycle(range(PINNED_BUFFERS))

    @property
    def compute_stream(self) -> torch.cuda.Stream:
        """The stream that the model computes on."""
        return torch.cuda.current_stream(self.device)

    def send(self, matrices: Mapping[str, PackedMatrix], slots: Slots, slot: int) -> None:
        """Start to copy some of an expert's matrices into a slot.

        The bytes of `matrices` may be reused once this returns. Work that is queued after `finish_copies` sees the
        slot filled.
        """
        buffer = next(self.buffer_order)
        byte_range = self.layout.byte_range(matrices)
        self.buffer_freed[buffer].synchronize()
        for name, matrix in matrices.items():
            pinned_matrix = self.pinned.banks[name].matrix(buffer)
            pinned_matrix.codes.copy_(matrix.codes)
            pinned_matrix.scales.copy_(matrix.scales)
        with torch.cuda.stream(self.stream):
            slots.memory[slot, byte_range].copy_(self.pinned.memory[buffer, byte_range], non_blocking=True)
        self.buffer_freed[buffer].record(self.stream)

    def wait_for_compute(self) -> None:
        """Make later copies wait for the work that is queued so far, which may still read their slots."""
        self.stream.wait_stream(self.compute_stream)

    def finish_copies(self) -> None:
        """Make later work wait for the copies that are queued so far."""
        self.compute_stream.wait_stream(self.stream)
