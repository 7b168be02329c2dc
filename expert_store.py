"""A layer's routed experts, as trainable float modules or as frozen MXFP4 bytes."""

from collections import ChainMap
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .configuration_kimi_k3 import KimiK3TextConfig
from .formats import MXFP4, FloatBank, MatrixBank, PackedMatrix, Specs
from .layers import OpsModule, changed_tensors, is_plain, matrix_of, projection
from .ops_reference import runs

# Input values that go through the experts together, which bounds the memory that a long prompt takes.
WAVE_VALUES = 1 << 22


def plan_waves(ids: Tensor, width: int) -> Iterator[slice]:
    """Cut the sorted choices between experts. The ids are read only if one wave cannot take them all."""
    start, end, rows = 0, 0, WAVE_VALUES // width
    for count in ids.unique_consecutive(return_counts=True)[1].tolist() if len(ids) > rows else [len(ids)]:
        if start < end and end + count - start > rows:
            yield slice(start, end)
            start = end
        end += count
    if start < end:
        yield slice(start, end)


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

    def forward(self, matrix: str, x: Tensor, ids: Tensor, sources: Tensor | None = None) -> Tensor:
        """The op `grouped_linear`, on the matrices "w1", "w2" or "w3"."""
        linears = [expert[matrix] for expert in self]  # type: ignore[index]
        if self.ops.takes_kernel(x) and all(map(is_plain, linears)):
            bank = FloatBank.of(list(map(matrix_of, linears)))
            if bank is not None and self.ops.takes_kernel(*bank.weights):
                return self.ops.grouped_linear(x, bank, ids, sources)
        return torch.cat([linears[expert](rows) for expert, rows in runs(x, ids, sources)])


class PackedExperts(OpsModule):
    """One module for all of a layer's experts: a full model has half a million of their tensors.

    They are neither parameters nor buffers, so no cast, move or optimizer reaches them. The state dict lists them
    under the checkpoint's names, as views that must not be written to.
    """

    def __init__(self, config: KimiK3TextConfig) -> None:
        super().__init__()
        self.count, self.shapes = config.num_experts or 0, matrix_shapes(config)
        self.banks: dict[str, MatrixBank] = {}

    def pack(self, experts: FloatExperts) -> None:
        for matrix in self.shapes:
            weights = (experts.get_parameter(f"{expert}.{matrix}.weight") for expert in range(self.count))
            self.banks[matrix] = MatrixBank.of([PackedMatrix.quantize(weight) for weight in weights])

    def forward(self, matrix: str, x: Tensor, ids: Tensor, sources: Tensor | None = None) -> Tensor:
        if not self.banks:
            raise RuntimeError("These experts are MXFP4 and have no weights yet: load the model with from_pretrained")
        return self.ops.grouped_linear(x, self.banks[matrix], ids, sources)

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
