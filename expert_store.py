"""A layer's routed experts, as trainable float modules or as frozen MXFP4 bytes."""

import bisect
import contextlib
import itertools
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .configuration_kimi_k3 import KimiK3TextConfig
from .expert_cache import DiskExperts
from .formats import MXFP4, FloatBank, MatrixBank, PackedMatrix, Specs
from .layers import OpsModule, changed_tensors, is_plain, matrix_of, projection
from .ops_reference import runs

# Input values that go through the experts together, which bounds the memory that a long prompt takes.
WAVE_VALUES = 1 << 22


class Wave(NamedTuple):
    """Some of the sorted choices, whose experts are in memory until the next wave."""

    span: slice
    ids: Tensor  # into the banks
    banks: Mapping[str, MatrixBank]


def resident_waves(ids: Tensor, width: int, banks: Mapping[str, MatrixBank]) -> Iterator[Wave]:
    """Cut the sorted choices between experts. The ids are read only if one wave cannot take them all."""
    start, rows = 0, WAVE_VALUES // width
    counts = ids.unique_consecutive(return_counts=True)[1].tolist() if len(ids) > rows else [len(ids)]
    ends = list(itertools.accumulate(counts))
    while start < len(ids):
        end = ends[bisect.bisect(ends, start) + wave_length(ends, start, rows) - 1]
        yield Wave(slice(start, end), ids[start:end], banks)
        start = end


def wave_length(ends: Sequence[int], start: int, rows: int) -> int:
    """How many experts from this choice on fit in so many rows, and at least one."""
    return max(1, bisect.bisect(ends, start + rows) - bisect.bisect(ends, start))


def disk_waves(source: DiskExperts, ids: Tensor, order: Tensor, weights: Tensor, width: int) -> Iterator[Wave]:
    """Reading starts at once. Experts come in order, whatever is cached, so the sums are those of a resident layer."""
    distinct, counts = ids.unique_consecutive(return_counts=True)
    experts, ends, ranks = distinct.tolist(), counts.cumsum(0), torch.arange(len(distinct), device=ids.device)
    # The next token is likeliest to choose what the last ones chose, and of those what they gave most weight.
    latest = order[ends - 1]
    worth = latest // weights.shape[-1] + weights.detach().flatten()[latest].double().sigmoid()
    stream = source.stream(experts, newest_first=distinct[worth.argsort(descending=True)].tolist())
    positions, bounds = ranks.repeat_interleave(counts), [0, *ends.tolist()]

    def waves() -> Iterator[Wave]:
        first = 0
        while first < len(experts):
            # Gradient checkpointing needs the same waves twice, so with gradients they cannot depend on the disk.
            slots = stream.take(
                1 if torch.is_grad_enabled() else wave_length(bounds, bounds[first], WAVE_VALUES // width)
            )
            span = slice(bounds[first], bounds[last := first + len(slots)])
            yield Wave(span, positions[span] - first, source.banks_in(slots, experts[first:last]))
            first = last
        source.cache.count(len(experts), stream.found)

    return waves()


def matrix_shapes(config: KimiK3TextConfig) -> dict[str, tuple[int, int]]:
    """An expert's gate, down and up projections."""
    latent, width = config.routed_expert_hidden_size or config.hidden_size, config.moe_intermediate_size
    return {"w1": (width, latent), "w2": (latent, width), "w3": (width, latent)}


class FloatExperts(OpsModule, nn.ModuleList):
    def __init__(self, config: KimiK3TextConfig) -> None:
        shapes = matrix_shapes(config)
        super().__init__(
            nn.ModuleDict({name: projection(columns, rows) for name, (rows, columns) in shapes.items()})
            for _ in range(config.num_experts or 0)
        )

    def waves(self, ids: Tensor, order: Tensor, weights: Tensor, width: int) -> AbstractContextManager[Iterator[Wave]]:
        """For the sorted choices, their places in the router's `weights`, and the width of the input."""
        return contextlib.nullcontext(resident_waves(ids, width, {}))

    def forward(self, matrix: str, x: Tensor, wave: Wave, sources: Tensor | None = None) -> Tensor:
        """The op `grouped_linear`, on the matrices "w1", "w2" or "w3"."""
        linears = [expert[matrix] for expert in self]  # type: ignore[index]
        if self.ops.takes_kernel(x) and all(map(is_plain, linears)):
            bank = FloatBank.of(list(map(matrix_of, linears)))
            if bank is not None and self.ops.takes_kernel(*bank.weights):
                return self.ops.grouped_linear(x, bank, wave.ids, sources)
        return torch.cat([linears[expert](rows) for expert, rows in runs(x, wave.ids, sources)])


class PackedExperts(OpsModule):
    """One module for all of a layer's experts: a full model has half a million of their tensors.

    They are neither parameters nor buffers, so no cast, move or optimizer reaches them. The state dict lists them
    under the checkpoint's names, as views that must not be written to.
    """

    def __init__(self, config: KimiK3TextConfig) -> None:
        super().__init__()
        self.count, self.shapes = config.num_experts or 0, matrix_shapes(config)
        self.banks: dict[str, MatrixBank] = {}
        self.on_disk: DiskExperts | None = None  # reads the same bytes, which are then not touched in `banks`

    def pack(self, experts: FloatExperts) -> None:
        for matrix in self.shapes:
            weights = (experts.get_parameter(f"{expert}.{matrix}.weight") for expert in range(self.count))
            self.banks[matrix] = MatrixBank.of([PackedMatrix.quantize(weight) for weight in weights])

    @contextlib.contextmanager
    def waves(self, ids: Tensor, order: Tensor, weights: Tensor, width: int) -> Iterator[Iterator[Wave]]:
        if not self.banks:
            raise RuntimeError("These experts are MXFP4 and have no weights yet: load the model with from_pretrained")
        if self.on_disk is None:
            yield resident_waves(ids, width, self.banks)
        else:
            with self.on_disk.cache.ring.reader.turn():
                yield disk_waves(self.on_disk, ids, order, weights, width)

    def forward(self, matrix: str, x: Tensor, wave: Wave, sources: Tensor | None = None) -> Tensor:
        return self.ops.grouped_linear(x, wave.banks[matrix], wave.ids, sources)

    def tensor_specs(self, prefix: str, matrix: str) -> Specs:
        """Each tensor of one bank, in the bank's order."""
        parts = MXFP4.tensors(*self.shapes[matrix]).items()
        return {f"{prefix}{expert}.{matrix}.{part}": spec for expert in range(self.count) for part, spec in parts}

    def extra_repr(self) -> str:
        return f"{self.count} x MXFP4 {self.shapes}"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for matrix, bank in self.banks.items():
            parts = (part for expert in range(self.count) for part in bank[expert][1:])
            destination.update(zip(self.tensor_specs(prefix, matrix), parts, strict=True))

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *report: Any) -> None:
        held: dict[str, Tensor] = {}
        self._save_to_state_dict(held, prefix, False)
        specs = {matrix: self.tensor_specs(prefix, matrix) for matrix in self.shapes}
        changed = changed_tensors(state_dict, prefix, ChainMap(*specs.values()), held, *report)
        held |= changed
        for matrix, names in specs.items():
            if changed.keys() & names.keys() and names.keys() <= held.keys():
                parts = [held[name] for name in names]
                pairs = zip(parts[::2], parts[1::2], strict=True)
                self.banks[matrix] = MatrixBank.of([PackedMatrix(MXFP4, *pair) for pair in pairs])
                self.on_disk = None
