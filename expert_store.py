"""A layer's routed experts, as trainable float modules or as frozen MXFP4 bytes."""

import contextlib
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from .adapters import AdapterSite, HasSites
from .configuration_kimi_k3 import KimiK3TextConfig
from .expert_cache import DiskBank, DiskExperts, newest_first
from .formats import MXFP4, FloatBank, MatrixBank, PackedMatrix, Specs
from .gpu_experts import GpuExperts
from .layers import OpsModule, changed_tensors, is_plain, matrix_of, projection
from .ops_reference import runs
from .waves import Wave, most_rows, resident_waves


def matrix_shapes(config: KimiK3TextConfig) -> dict[str, tuple[int, int]]:
    """An expert's gate, down and up projections."""
    latent, width = config.routed_expert_hidden_size or config.hidden_size, config.moe_intermediate_size
    return {"w1": (width, latent), "w2": (latent, width), "w3": (width, latent)}


class FloatExperts(OpsModule, nn.ModuleList):
    on_gpu = None  # they are parameters, and move with their layer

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
        if len(wave.ids) and self.ops.takes_kernel(x) and all(map(is_plain, linears)):
            bank = FloatBank.of(list(map(matrix_of, linears)))
            if bank is not None and self.ops.takes_kernel(*bank.weights):
                return self.ops.grouped_linear(x, bank, wave.ids, sources)
        groups = dict(runs(x, wave.ids, sources))
        # DDP and FSDP need the same parameters to get gradients on every rank, so idle experts get zeros.
        experts = range(len(linears)) if torch.is_grad_enabled() else groups
        return torch.cat([linears[expert](groups.get(expert, x[:0])) for expert in experts])


class PackedExperts(OpsModule, HasSites):
    """One module for all of a layer's experts: a full model has half a million of their tensors.

    They are neither parameters nor buffers, so no cast, move or optimizer reaches them. The state dict lists them
    under the checkpoint's names, as views that must not be written to.
    """

    def __init__(self, config: KimiK3TextConfig) -> None:
        super().__init__()
        self.count, self.shapes = config.num_experts or 0, matrix_shapes(config)
        self.banks: dict[str, MatrixBank] = {}
        self.on_disk: DiskExperts | None = None  # reads the same bytes, which are then not touched in `banks`
        self.on_gpu: GpuExperts | None = None
        self.stays_on_host = False  # as `device_map` may ask
        for matrix, shape in self.shapes.items():
            self.add_module(matrix, AdapterSite.of(shape, self.count))

    def pack(self, experts: FloatExperts) -> None:
        for matrix in self.shapes:
            weights = (experts.get_parameter(f"{expert}.{matrix}.weight") for expert in range(self.count))
            self.hold(matrix, [PackedMatrix.quantize(weight) for weight in weights])

    def hold(self, matrix: str, matrices: Sequence[PackedMatrix]) -> None:
        self.banks[matrix], self.on_disk, self.on_gpu = MatrixBank.of(matrices), None, None

    @contextlib.contextmanager
    def waves(self, ids: Tensor, order: Tensor, weights: Tensor, width: int) -> Iterator[Iterator[Wave]]:
        if not self.banks:
            raise RuntimeError("These experts are MXFP4 and have no weights yet: load the model with from_pretrained")
        if self.on_disk is None:
            yield resident_waves(ids, width, self.banks)
            return
        with self.on_disk.cache.ring.reader.turn():
            distinct, counts = ids.unique_consecutive(return_counts=True)
            self.on_disk.keep(newest_first(distinct, counts, order, weights))
            if torch.is_grad_enabled():
                yield resident_waves(ids, width, {matrix: DiskBank(self.on_disk, matrix) for matrix in self.banks})
            else:
                yield self.on_disk.arrivals(distinct, counts, list(self.banks), most_rows(width))

    @contextlib.contextmanager
    def reading(self, experts: Tensor, matrices: Sequence[str]) -> Iterator[Iterator[Wave]]:
        """Each of these once, for a card."""
        if self.on_disk is None:
            yield iter([Wave(slice(None), experts, self.banks)])
            return
        with self.on_disk.cache.ring.reader.turn():
            if not (self.on_gpu is None or self.on_gpu.is_resident):
                self.on_disk.keep(experts.tolist())
            yield self.on_disk.arrivals(experts, torch.ones_like(experts), matrices, len(experts))

    def _replicate_for_data_parallel(self) -> nn.Module:
        raise ValueError("DataParallel cannot copy MXFP4 experts. Use torchrun, or one card in CUDA_VISIBLE_DEVICES")

    def _apply(self, fn: Any, recurse: bool = True) -> nn.Module:
        self.on_gpu = None  # the next pass sees where the layer is
        return super()._apply(fn, recurse)

    def forward(self, matrix: str, x: Tensor, wave: Wave, sources: Tensor | None = None) -> Tensor:
        if not len(wave.ids):
            return x[:0, :1].expand(-1, self.shapes[matrix][0])
        return self.ops.grouped_linear(x, wave.banks[matrix], wave.ids, sources)

    def tensor_specs(self, prefix: str, matrix: str) -> Specs:
        """Each tensor of one bank, in the bank's order."""
        parts = MXFP4.tensors(*self.shapes[matrix]).items()
        return {f"{prefix}{expert}.{matrix}.{part}": spec for expert in range(self.count) for part, spec in parts}

    def extra_repr(self) -> str:
        return f"{self.count} x MXFP4, for LoRA on w1, w2 and w3"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for matrix, bank in self.banks.items():
            parts = (part for expert in range(self.count) for part in bank.matrix(expert)[1:])
            destination.update(zip(self.tensor_specs(prefix, matrix), parts, strict=True))

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *report: Any) -> None:
        held: dict[str, Tensor] = {}
        self._save_to_state_dict(held, prefix, False)
        specs = {matrix: self.tensor_specs(prefix, matrix) for matrix in self.shapes}
        sites = tuple(f"{prefix}{matrix}." for matrix in self.shapes)
        state_dict = {name: x for name, x in state_dict.items() if not name.startswith(sites)}
        changed = changed_tensors(state_dict, prefix, ChainMap(*specs.values()), held, *report)
        held |= changed
        for matrix, names in specs.items():
            if changed.keys() & names.keys() and names.keys() <= held.keys():
                parts = [held[name] for name in names]
                pairs = zip(parts[::2], parts[1::2], strict=True)
                self.hold(matrix, [PackedMatrix(MXFP4, *pair) for pair in pairs])
