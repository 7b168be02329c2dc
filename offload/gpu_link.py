"""The way from the host to one GPU, which all of its layers share, and measuring how fast that way is."""

import statistics
import threading
import time
from collections.abc import Iterable
from typing import NamedTuple

import torch

from ..ops.dispatch import Ops
from .expert_source import ExpertMatrices
from .gpu_policy import ExpertTimings
from .gpu_slots import SlotLayout, Slots, Uploader

PASSING_SLOTS = 4  # Each of two groups has this many. One group is filled while the other is read.
PROBED_EXPERTS = 6
PROBED_ROWS = 64
PAGE_BYTES = 4096


class PassingGroup(NamedTuple):
    """Slots for experts that are copied for one pass alone."""

    slots: Slots
    released: torch.cuda.Event  # It is recorded once the GPU has finished with them.


class GpuLink:
    """Copies experts to one GPU, and counts them. `cpu_ops` compute those that are not worth a copy."""

    def __init__(self, device: torch.device, layout: SlotLayout, cpu_ops: Ops) -> None:
        self.device = device
        self.layout = layout
        self.cpu_ops = cpu_ops
        self.uploader = Uploader(layout, device)
        self.lock = threading.RLock()
        self.passing: list[PassingGroup] = []
        self.timings: ExpertTimings | None = None  # They are measured at the first miss.
        self.needed = 0
        self.found = 0
        self.copied = 0

    def open_passing_slots(self) -> None:
        while len(self.passing) < 2:
            slots = Slots(self.layout, PASSING_SLOTS, self.device)
            self.passing.append(PassingGroup(slots, torch.cuda.Event()))

    def measure(self, experts: Iterable[ExpertMatrices], dtype: torch.dtype) -> None:
        """Set `timings` from a few experts. Medians hide the first round, which compiles the CPU's kernel."""
        one_row = []
        many_rows = []
        staging = []
        transfer = []
        self.uploader.wait_for_compute()
        for matrices in experts:
            for matrix in matrices.values():
                for part in matrix.codes, matrix.scales:
                    part.view(-1)[::PAGE_BYTES].sum()  # A mapped page's first use is slow.
            one_row.append(self.time_on_cpu(matrices, 1, dtype))
            many_rows.append(self.time_on_cpu(matrices, PROBED_ROWS, dtype))

            start = time.perf_counter()
            self.uploader.send(matrices, self.passing[0].slots, 0)
            staged = time.perf_counter()
            self.uploader.finish_copies()
            torch.cuda.synchronize(self.device)
            staging.append(staged - start)
            transfer.append(time.perf_counter() - staged)

        # Staging one expert overlaps the transfer of the one before, so the slower of the two sets the pace.
        copy = max(statistics.median(staging), statistics.median(transfer))
        self.timings = ExpertTimings(copy, statistics.median(one_row), statistics.median(many_rows) / PROBED_ROWS)

    def time_on_cpu(self, matrices: ExpertMatrices, rows: int, dtype: torch.dtype) -> float:
        start = time.perf_counter()
        for matrix in matrices.values():
            self.cpu_ops.linear(torch.ones(rows, matrix.shape[1], dtype=dtype, device="cpu"), matrix)
        return time.perf_counter() - start
