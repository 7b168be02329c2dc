"""A layer's routed experts, as trainable float modules or as frozen MXFP4 bytes."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..configuration_kimi_k3 import KimiK3TextConfig
from ..internals.torch import own_modules
from ..offload.disk_experts import DiskExperts
from ..offload.expert_source import ExpertSource, HostSource, MemoryExperts
from ..offload.gpu_experts import GpuExperts
from ..ops.backends import needs_gradients
from ..ops.reference import rows_by_expert
from ..weights.banks import FloatBank, MatrixBank
from ..weights.formats import MXFP4, PackedMatrix, TensorSpecs
from ..weights.packed_tensor import state_tensors
from ..weights.waves import Wave
from .expert_lora import AdapterSite, HasAdapterSites
from .expert_modules import FloatExpert, PackedExpert
from .layers import GatedActivation
from .linear import LoadReport, OpsModule, changed_tensors, is_unmodified, matrix_of, projection


def matrix_shapes(config: KimiK3TextConfig) -> dict[str, tuple[int, int]]:
    """Return the `[out, in]` shapes of an expert's gate (w1), down (w2) and up (w3) projections."""
    latent_size = config.routed_expert_hidden_size or config.hidden_size
    width = config.moe_intermediate_size
    return {"w1": (width, latent_size), "w2": (latent_size, width), "w3": (width, latent_size)}


class FloatExperts(OpsModule, nn.ModuleList):
    """Experts whose matrices are ordinary projections, so that they train and move with their layer."""

    source: ExpertSource = MemoryExperts(banks={})

    def __init__(self, config: KimiK3TextConfig, num_experts: int) -> None:
        shapes = matrix_shapes(config)
        act_fn = GatedActivation(config)
        super().__init__(
            FloatExpert({matrix: projection(columns, rows) for matrix, (rows, columns) in shapes.items()}, act_fn)
            for _ in range(num_experts)
        )

    def projections(self, matrix: str) -> list[nn.Linear]:
        """Return "w1", "w2" or "w3" of every expert."""
        return [expert[matrix] for expert in self]  # type: ignore[index]

    def forward(self, matrix: str, x: Tensor, wave: Wave, token_ids: Tensor | None = None) -> Tensor:
        """Do the op `grouped_linear` with the matrices "w1", "w2" or "w3"."""
        linears = self.projections(matrix)
        if len(wave.ids) and self.takes_kernel(x) and all(map(is_unmodified, linears)):
            bank = FloatBank.of([matrix_of(linear) for linear in linears])
            if bank is not None and self.takes_kernel(*bank.weights):
                return self.ops.grouped_linear(x, bank, wave.ids, token_ids)
        rows = dict(rows_by_expert(x, wave.ids, token_ids))
        # DDP and FSDP need the same parameters to get gradients on every rank, so idle experts get zeros.
        experts = range(len(linears)) if torch.is_grad_enabled() else rows
        return torch.cat([linears[expert](rows.get(expert, x[:0])) for expert in experts])

    def takes_kernel(self, *tensors: Tensor) -> bool:
        return self.ops.has_cpu_kernels_for(*tensors) and not needs_gradients(*tensors)


class PackedExperts(OpsModule, HasAdapterSites):
    """One module for all of a layer's MXFP4 experts, since a full model has half a million of their tensors.

    They are neither parameters nor buffers, so no cast, move or optimizer reaches them. The state dict lists them
    under the checkpoint's names, and `experts[i]` is a module for calling or hooking one.
    """

    act_fn: GatedActivation

    def __init__(self, config: KimiK3TextConfig, num_experts: int) -> None:
        super().__init__()
        self.num_experts = num_experts
        vars(self)["act_fn"] = GatedActivation(config)  # Only a direct call to one expert uses it, so it is no child.
        self.shapes = matrix_shapes(config)
        self.banks: dict[str, MatrixBank] = {}
        self.on_disk: DiskExperts | None = None  # It reads the same bytes, which are then not touched in `banks`.
        self.on_gpu: GpuExperts | None = None  # The runtime sets it when the layer runs on a GPU.
        self.stays_on_host = False  # `device_map` may ask that a GPU keep none of them.
        for matrix, shape in self.shapes.items():
            self.add_module(matrix, AdapterSite.for_matrices(shape, self.num_experts))

    @property
    def source(self) -> ExpertSource:
        """The tier that the layer asks for its experts."""
        return self.host_source if self.on_gpu is None else self.on_gpu

    @property
    def host_source(self) -> HostSource:
        """The tier that has every expert, and that a GPU's copies come from."""
        if not self.banks:
            raise RuntimeError("These experts are MXFP4 and have no weights yet: load the model with from_pretrained")
        return MemoryExperts(self.banks) if self.on_disk is None else self.on_disk

    def forward(self, matrix: str, x: Tensor, wave: Wave, token_ids: Tensor | None = None) -> Tensor:
        """Do the op `grouped_linear` with the matrices "w1", "w2" or "w3"."""
        if not len(wave.ids):
            out_features, _ = self.shapes[matrix]
            return x[:0, :1].expand(-1, out_features)  # The empty result stays in autograd's graph.
        return self.ops.grouped_linear(x, wave.banks[matrix], wave.ids, token_ids)

    def pack(self, experts: FloatExperts) -> None:
        """Take the weights of float experts, rounded to MXFP4."""
        for matrix in self.shapes:
            weights = (experts.get_parameter(f"{expert}.{matrix}.weight") for expert in range(self.num_experts))
            self.set_bank(matrix, [PackedMatrix.quantize(weight) for weight in weights])

    def set_bank(self, matrix: str, matrices: Sequence[PackedMatrix]) -> None:
        """Replace one matrix of every expert."""
        self.replace_bank(matrix, MatrixBank.of(matrices))

    def replace_bank(self, matrix: str, bank: MatrixBank) -> None:
        """Take another bank. The copies on disk and on a GPU are then out of date."""
        self.banks[matrix] = bank
        self.on_disk = None
        self.on_gpu = None

    def drop_weights(self) -> None:
        self.banks = {}
        self.on_disk = None
        self.on_gpu = None

    def tensor_specs(self, prefix: str, matrix: str) -> TensorSpecs:
        """Give the names, dtypes and shapes of one bank in a checkpoint: each expert's codes and then its scales."""
        parts = MXFP4.tensor_specs(*self.shapes[matrix]).items()
        return {f"{prefix}{expert}.{matrix}.{part}": spec for expert in range(self.num_experts) for part, spec in parts}

    def state_tensors(self, prefix: str, expert_ids: Sequence[int]) -> dict[str, Tensor]:
        """Return these experts' tensors for a state dict, bank by bank."""
        return {
            f"{prefix}{expert}.{matrix}.{suffix}": tensor
            for matrix in self.banks
            for expert in expert_ids
            for suffix, tensor in self.matrix_tensors(matrix, expert).items()
        }

    def matrix_tensors(self, matrix: str, expert: int) -> dict[str, Tensor]:
        """Return one matrix's codes and scales for a state dict, under the suffixes of their names."""
        bank = self.banks[matrix]
        return state_tensors(ExpertHolder(self, matrix, expert), MXFP4, bank.shape, bank.buffers[0].device)

    # One expert at a time

    def __len__(self) -> int:
        return self.num_experts

    def __getitem__(self, index: int) -> PackedExpert:
        expert_id = range(self.num_experts)[index]
        view = own_modules(self).get(str(expert_id))
        if view is None:
            views = unhooked_views.setdefault(self, weakref.WeakValueDictionary())
            view = views.get(expert_id)
        if view is None:
            view = views[expert_id] = PackedExpert(self, expert_id)
        return cast("PackedExpert", view)

    def __getattr__(self, name: str) -> Any:
        if name.isdecimal() and int(name) < self.num_experts:
            return self[int(name)]
        return super().__getattr__(name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for child in self.children():
            if isinstance(child, PackedExpert):
                child.set_owner(self)

    def extra_repr(self) -> str:
        return f"{self.num_experts} x MXFP4, for LoRA on w1, w2 and w3"

    def _replicate_for_data_parallel(self) -> nn.Module:
        raise ValueError("DataParallel cannot copy MXFP4 experts. Use torchrun, or one GPU in CUDA_VISIBLE_DEVICES")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        self.on_gpu = None  # The next pass sees where the layer is.
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        destination.update(self.state_tensors(prefix, range(self.num_experts)))

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        bank_specs = {matrix: self.tensor_specs(prefix, matrix) for matrix in self.shapes}
        all_specs = {name: spec for specs in bank_specs.values() for name, spec in specs.items()}
        adapter_prefixes = tuple(f"{prefix}{matrix}." for matrix in self.shapes)
        given = {name: tensor for name, tensor in state_dict.items() if not name.startswith(adapter_prefixes)}
        current: dict[str, Tensor] = {}
        for matrix, bank in self.banks.items():
            matrices = map(bank.matrix, range(self.num_experts))
            views = (view for packed in matrices for view in (packed.codes, packed.scales))
            current.update(zip(bank_specs[matrix], views, strict=True))

        changed = changed_tensors(given, prefix, all_specs, current, LoadReport(*args))
        updated = current | changed
        for matrix, specs in bank_specs.items():
            if changed.keys() & specs.keys() and specs.keys() <= updated.keys():
                tensors = [updated[name] for name in specs]
                pairs = zip(tensors[::2], tensors[1::2], strict=True)
                self.set_bank(matrix, [PackedMatrix(MXFP4, codes, scales) for codes, scales in pairs])


# While a user holds a module for some expert, asking for that expert again gives the same one.
unhooked_views: weakref.WeakKeyDictionary[PackedExperts, weakref.WeakValueDictionary[int, PackedExpert]] = (
    weakref.WeakKeyDictionary()
)


class ExpertHolder:
    """The `MatrixHolder` for one matrix of one expert. It keeps that matrix once the module is closed or dropped."""

    def __init__(self, experts: PackedExperts, matrix: str, expert: int) -> None:
        self.experts = weakref.ref(experts)
        self.matrix = matrix
        self.expert = expert
        self.bank = experts.banks[matrix]

    def get(self) -> PackedMatrix:
        experts = self.experts()
        if experts is not None and experts.banks:
            self.bank = experts.banks[self.matrix]
        return self.bank.matrix(self.expert)

    def replace(self, matrix: PackedMatrix) -> None:
        self.bank = self.bank.with_matrix(self.expert, matrix)
        experts = self.experts()
        if experts is not None and experts.banks:
            experts.replace_bank(self.matrix, self.bank)
