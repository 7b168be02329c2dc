"""The way from the host to one GPU, which all of its layers share, and measuring how fast that way is."""

import math
import statistics
import threading
import time
from collections.abc import Mapping

import torch

from ..ops.dispatch import Ops
from ..weights.banks import MatrixBank
from ..weights.formats import PackedMatrix
from .expert_source import HostSource, MemoryExperts
from .gpu_policy import ExpertTimings
from .gpu_slots import SlotLayout, Slots
from .gpu_uploads import Upload, Uploader, sending

PASSING_SLOTS = 8  # Each of two groups has up to this many. One group is filled while the other is read.
PROBED_ROWS = 64


class GpuLink:
    """Copies experts to one GPU, and counts them. A pass may use all of a model's links, so they share their `lock`."""

    def __init__(
        self, device: torch.device, layout: SlotLayout, num_experts: int, cpu_ops: Ops, lock: threading.RLock
    ) -> None:
        self.device = device
        self.layout = layout
        self.cpu_ops = cpu_ops
        self.lock = lock
        self.uploader = Uploader(layout, device)
        # Even in a small model, the two groups hold less than a layer. `num_experts` is that of the smallest.
        self.group_size = min(PASSING_SLOTS, math.ceil(num_experts / 3))
        self.passing: list[Slots] = []  # Missing experts arrive in these two groups.
        self.timings: ExpertTimings | None = None  # They are measured at the first miss.
        self.needed = 0
        self.found = 0
        self.copied = 0

    def measure(self, source: HostSource, dtype: torch.dtype) -> None:
        """Set `timings` from a few experts. Medians hide the first round, which compiles the CPU's kernel."""
        names = list(self.layout.codes)
        experts = range(self.group_size)
        # Neither way is charged for the disk, or for a mapped page's first use.
        with source.read(experts, names) as found:
            samples = [{name: cloned(matrix) for name, matrix in matrices.items()} for matrices in found]
        in_memory = MemoryExperts({name: MatrixBank.of([sample[name] for sample in samples]) for name in names})

        one_row = statistics.median(self.time_on_cpu(sample, 1, dtype) for sample in samples)
        many_rows = statistics.median(self.time_on_cpu(sample, PROBED_ROWS, dtype) for sample in samples)
        group_seconds = min(self.time_to_fill(group, in_memory) for group in self.passing)
        self.timings = ExpertTimings(group_seconds / self.group_size, one_row, many_rows / PROBED_ROWS)

    def time_on_cpu(self, matrices: Mapping[str, PackedMatrix], rows: int, dtype: torch.dtype) -> float:
        start = time.perf_counter()
        for matrix in matrices.values():
            self.cpu_ops.linear(torch.ones(rows, matrix.shape[1], dtype=dtype, device="cpu"), matrix)
        return time.perf_counter() - start

    def time_to_fill(self, group: Slots, source: MemoryExperts) -> float:
        places = {slot: slot for slot in range(len(group))}
        stream = torch.cuda.current_stream(self.device)
        stream.synchronize()
        start = time.perf_counter()
        with sending([Upload(self.uploader, source, list(source.banks), group, places)]):
            pass
        stream.synchronize()
        return time.perf_counter() - start


def cloned(matrix: PackedMatrix) -> PackedMatrix:
    return PackedMatrix(matrix.format, matrix.codes.clone(), matrix.scales.clone())
