"""A layer's routed experts, as trainable float modules or as frozen MXFP4 bytes."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .configuration_kimi_k3 import KimiK3TextConfig
from .formats import MatrixBank, PackedMatrix, packed_shapes
from .layers import OpsModule, projection

# Rows that go through the experts together, which bounds the memory that a long prompt takes.
WAVE_ROWS = 1024


class Wave(NamedTuple):
    """Some experts, and how many rows in a run each of them takes."""

    ids: list[int]
    counts: list[int]


def plan_waves(ids: Sequence[int], counts: Sequence[int]) -> Iterator[Wave]:
    wave, rows = Wave([], []), 0
    for expert, count in zip(ids, counts, strict=True):
        if rows and rows + count > WAVE_ROWS:
            yield wave
            wave, rows = Wave([], []), 0
        wave.ids.append(expert)
        wave.counts.append(count)
        rows += count
    if rows:
        yield wave


def matrix_shapes(config: KimiK3TextConfig) -> dict[str, tuple[int, int]]:
    """An expert's gate, down and up projections."""
    latent, width = config.routed_expert_hidden_size or config.hidden_size, config.moe_intermediate_size
    return {"w1": (width, latent), "w2": (latent, width), "w3": (width, latent)}


class FloatExperts(nn.ModuleList):
    def __init__(self, config: KimiK3TextConfig) -> None:
        shapes = matrix_shapes(config)
        super().__init__(
            nn.ModuleDict({name: projection(columns, rows) for name, (rows, columns) in shapes.items()})
            for _ in range(config.num_experts or 0)
        )

    def forward(self, matrix: str, rows: Tensor, wave: Wave) -> Tensor:
        runs = zip(wave.ids, rows.split(wave.counts), strict=True)
        return torch.cat([self.get_submodule(f"{expert}.{matrix}")(run) for expert, run in runs])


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

    def forward(self, matrix: str, rows: Tensor, wave: Wave) -> Tensor:
        if not self.banks:
            raise RuntimeError("These experts are MXFP4 and have no weights yet: load the model with from_pretrained")
        return self.ops.grouped_linear(rows, self.banks[matrix], wave.ids, wave.counts)

    def tensor_shapes(self, prefix: str, matrix: str) -> dict[str, tuple[int, int]]:
        """The name and shape of each tensor of one bank, in the bank's order."""
        parts = packed_shapes(*self.shapes[matrix]).items()
        return {f"{prefix}{expert}.{matrix}.{part}": shape for expert in range(self.count) for part, shape in parts}

    def extra_repr(self) -> str:
        return f"{self.count} x MXFP4 {self.shapes}"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for matrix, bank in self.banks.items():
            parts = (part for expert in range(self.count) for part in bank[expert])
            destination.update(zip(self.tensor_shapes(prefix, matrix), parts, strict=True))

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        held: dict[str, Tensor] = {}
        self._save_to_state_dict(held, prefix, False)
        given = {name: tensor for name, tensor in state_dict.items() if name.startswith(prefix)}
        for matrix in self.shapes:
            shapes = self.tensor_shapes(prefix, matrix)
            missing_keys += [name for name in shapes if name not in given]
            changed = {}
            for name in shapes.keys() & given.keys():
                tensor = given.pop(name)
                if tensor.dtype != torch.uint8 or tensor.shape != shapes[name]:
                    error_msgs.append(f"{name} must be uint8 of the shape {list(shapes[name])}")
                elif name not in held or not torch.equal(tensor.cpu(), held[name]):  # equal ones stay mapped
                    changed[name] = tensor.to("cpu", copy=True)
            held |= changed
            if changed and shapes.keys() <= held.keys():
                parts = [held[name] for name in shapes]
                self.banks[matrix] = MatrixBank.of([*map(PackedMatrix, parts[::2], parts[1::2])])
        unexpected_keys += given
