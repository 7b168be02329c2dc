"""Projections: float ones in memory or on disk, frozen packed ones, and a faster way to apply LoRA to them."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..internals import peft
from ..internals.bitsandbytes import avoid_failing_cpu_kernel
from ..internals.torch import is_hooked, own_parameters
from ..offload.disk_matrix import DiskMatrix, disk_linear
from ..offload.disk_tensor import DiskTensor
from ..ops.dispatch import Ops
from ..weights.formats import Format, PackedMatrix, TensorSpecs, as_bytes
from ..weights.packed_tensor import state_tensors
from ..weights.virtual_tensor import VirtualTensor, in_memory

HOW_TO_MERGE = "Use model.merge_adapters(), which checks what rounding would do to it"
# DoRA divides each row of a weight by its norm, and a residual scorer may be all zeros. With this floor such a row
# starts unchanged and can still learn. It is a power of two, which every dtype holds exactly.
LEAST_DORA_NORM = 2.0**-20


class OpsModule(nn.Module):
    """A module that computes through `ops`, which `bind_ops` sets for a whole model."""

    ops = Ops()


class Linear(OpsModule, nn.Linear):
    """A float projection, whose weight may lie on disk."""

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if isinstance(weight, DiskTensor) and weight.is_whole():
            product = disk_linear(self.ops, x, weight.matrix, weight)
        else:
            product = self.ops.linear(x, weight)
        return product if self.bias is None else product + self.bias


class PackedLinear(OpsModule, nn.Linear):
    """A frozen MXFP4, int8 or int4 projection. Its `weight` decodes the rows that are read, as TRL and DoRA need.

    The matrix is no buffer, since whatever writes to buffers would end the process on a read-only mapping.
    """

    anchor: Tensor  # This empty buffer follows casts and moves, and so tells the dtype and the device.

    def __init__(self, in_features: int, out_features: int, format: Format, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.in_features = in_features
        self.out_features = out_features
        self.format = format
        self.matrix: PackedMatrix | None = None
        self.on_disk: DiskMatrix | None = None  # It reads the same bytes, which are then not touched in `matrix`.
        self.register_parameter("bias", None)
        self.register_buffer("anchor", torch.empty(0, dtype=dtype), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.on_disk is not None:
            return disk_linear(self.ops, x, self.on_disk)
        return self.ops.linear(x, self.packed_matrix())

    @property  # type: ignore[override]
    def weight(self) -> Tensor:
        weight = VirtualTensor(DecodedRows(self))
        # torch.distributed.checkpoint follows each name in a state dict attribute by attribute, "weight.qs" too.
        vars(weight)["qs"] = self.state_tensors().get("weight.qs")
        return weight

    @weight.setter
    def weight(self, value: Tensor) -> None:
        source = getattr(value, "matrix", None)
        is_own_weight = isinstance(source, DecodedRows) and source.linear is self  # PEFT sets it to itself.
        if not is_own_weight:
            raise self.write_error()

    def write_error(self) -> ValueError:
        name = self.format.name
        return ValueError(
            f"This weight is {name}, and cannot be written to. Change it in a float checkpoint, or put a new "
            f"nn.Linear in this module's place. Is it for an adapter? {HOW_TO_MERGE}"
        )

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == "weight":
            raise self.write_error()
        super().register_parameter(name, param)

    def packed_matrix(self) -> PackedMatrix:
        """Return the matrix, on the module's device."""
        self.follow_anchor()  # FSDP and accelerate move buffers one by one, without telling the module.
        if self.matrix is None:
            name = self.format.name
            raise RuntimeError(f"This {name} projection has no weights: load the model with from_pretrained")
        return self.matrix

    def set_matrix(self, codes: Tensor, scales: Tensor) -> None:
        self.matrix = PackedMatrix(self.format, as_bytes(codes), as_bytes(scales))
        self.on_disk = None

    def drop_weights(self) -> None:
        self.matrix = None
        self.on_disk = None

    def follow_anchor(self) -> None:
        if self.matrix is not None and self.matrix.codes.device != self.anchor.device:
            self.matrix = self.matrix.to(self.anchor.device)
            self.on_disk = None

    def tensor_specs(self, prefix: str) -> TensorSpecs:
        """Give the names, dtypes and shapes of the codes and the scales in a checkpoint."""
        specs = self.format.tensor_specs(self.out_features, self.in_features)
        return {prefix + name: spec for name, spec in specs.items()}

    def state_tensors(self) -> dict[str, Tensor]:
        """Return the codes and the scales for a state dict, under the suffixes of their names."""
        if self.matrix is None:
            return {}
        holder = ProjectionHolder(self, self.matrix)
        return state_tensors(holder, self.format, self.matrix.shape, self.matrix.codes.device)

    @property
    def weight_packed(self) -> Tensor | None:
        return self.state_tensors().get("weight_packed")

    @property
    def weight_scale(self) -> Tensor | None:
        return self.state_tensors().get("weight_scale")

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.format.name}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        super()._apply(fn, recurse)
        self.follow_anchor()
        return self

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in self.state_tensors().items()})

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        stored = {} if self.matrix is None else self.matrix.stored()
        current = {prefix + name: tensor for name, tensor in stored.items()}
        specs = self.tensor_specs(prefix)
        changed = changed_tensors(state_dict, prefix, specs, current, LoadReport(*args))
        updated = current | changed
        if changed and specs.keys() <= updated.keys():
            self.set_matrix(*(updated[name] for name in specs))


class ProjectionHolder:
    """The `MatrixHolder` for a projection. It keeps the matrix once the module is moved, closed or dropped."""

    def __init__(self, linear: PackedLinear, matrix: PackedMatrix) -> None:
        self.linear = weakref.ref(linear)
        self.matrix = matrix

    def owner(self) -> PackedLinear | None:
        linear = self.linear()
        if linear is None or linear.matrix is None or linear.matrix.codes.device != self.matrix.codes.device:
            return None
        return linear

    def get(self) -> PackedMatrix:
        linear = self.owner()
        if linear is not None and linear.matrix is not None:
            self.matrix = linear.matrix
        return self.matrix

    def replace(self, matrix: PackedMatrix) -> None:
        linear = self.owner()
        self.matrix = matrix
        if linear is not None:
            linear.set_matrix(matrix.codes, matrix.scales)


class DecodedRows:
    """The source of a `PackedLinear`'s `weight`, which decodes rows as they are read."""

    def __init__(self, linear: PackedLinear) -> None:
        self.linear = linear
        self.shape = (linear.out_features, linear.in_features)
        self.form = linear.anchor.dtype
        self.device = linear.anchor.device

    def rows(self, start: int, end: int) -> Tensor:
        matrix = self.linear.packed_matrix()
        wanted = PackedMatrix(matrix.format, matrix.codes[start:end], matrix.scales[start:end])
        return torch.cat([slab.decode(self.device).to(self.form) for slab in wanted.slabs()])

    def materialize(self) -> Tensor:
        raise self.linear.write_error()


class LoadReport(NamedTuple):
    """The arguments that torch passes to `_load_from_state_dict` after the prefix. A module adds to the lists."""

    metadata: dict[str, Any]
    strict: bool
    missing_keys: list[str]
    unexpected_keys: list[str]
    errors: list[str]


def changed_tensors(
    state_dict: Mapping[str, Tensor], prefix: str, specs: TensorSpecs, current: Mapping[str, Tensor], report: LoadReport
) -> dict[str, Tensor]:
    """Copy the packed tensors of a state dict that differ from the current ones, so that equal ones stay mapped."""
    report.unexpected_keys.extend(name for name in state_dict if name.startswith(prefix) and name not in specs)
    changed = {}
    for name, (dtype, shape) in specs.items():
        tensor = state_dict.get(name)
        if tensor is None:
            report.missing_keys.append(name)
        elif tensor.dtype != dtype or tensor.shape != shape:
            report.errors.append(f"{name} must be {str(dtype).removeprefix('torch.')} of the shape {list(shape)}")
        elif name not in current or not is_equal(in_memory(tensor), current[name]):
            changed[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
    return changed


def is_equal(first: Tensor, second: Tensor) -> bool:
    """Compare two tensors of one shape. A model's own state dict is known by its addresses, without being read."""
    if first.data_ptr() == second.data_ptr() and first.stride() == second.stride():
        return True
    return torch.equal(first.cpu(), second.cpu())


def projection(in_features: int, out_features: int) -> nn.Linear:
    """Make a projection. It is exactly an `nn.Linear` until `bind_ops`, because bitsandbytes passes over subclasses."""
    return nn.Linear(in_features, out_features, bias=False)


def bind_ops(model: nn.Module, ops: Ops) -> None:
    """Make every module of a model compute through these ops."""
    for name, module in model.named_modules():
        # LoRA's own matrices stay torch's, or saving and loading an adapter would change its rounding.
        if type(module) is nn.Linear and ".lora_" not in name:
            module.__class__ = Linear
        if isinstance(module, OpsModule):
            module.ops = ops
        else:
            avoid_failing_cpu_kernel(module)


def is_unmodified(linear: nn.Module) -> bool:
    """Tell whether a projection only multiplies by its weight: it is not wrapped, replaced, hooked or biased."""
    if type(linear) not in (Linear, PackedLinear, nn.Linear):
        return False
    return own_parameters(linear).get("bias") is None and not is_hooked(linear)


def matrix_of(linear: nn.Linear) -> Tensor | PackedMatrix:
    """Return a projection's weight in the form that the ops take."""
    return linear.packed_matrix() if isinstance(linear, PackedLinear) else linear.weight


def floor_dora_norms(linear: nn.Module) -> None:
    """Keep any DoRA adapters on a projection from dividing by zero. This may be done any number of times."""
    for magnitude in peft.dora_magnitudes(linear):
        peft.set_least_norm(magnitude, LEAST_DORA_NORM)


def plain_lora_factors(linear: nn.Module) -> list[peft.LoraFactors] | None:
    """Return the active adapters of a LoRA layer that only adds their products to its base layer's, or else None."""
    if not peft.is_lora_linear(linear) or not peft.only_adds_factors(linear) or is_hooked(linear):
        return None
    adapters = peft.active_factors(linear)
    is_plain = all(is_unmodified(adapter.a) and is_unmodified(adapter.b) for adapter in adapters)
    return adapters if is_plain else None


def project(linear: nn.Module, x: Tensor) -> Tensor:
    """Return `linear(x)`. Plain LoRA on a bf16 input is computed on the kernels, as autocast would round it.

    PEFT's own float32 copies of each input and output take a tenth of a training step on a CPU, and 1 GB.
    """
    adapters = plain_lora_factors(linear) if x.dtype == torch.bfloat16 else None
    if adapters is None:
        return linear(x)
    layer: peft.PeftLayer = linear
    ops = getattr(layer.base_layer, "ops", OpsModule.ops)
    if not ops.has_cpu_kernels_for(x, *(factor.weight for adapter in adapters for factor in (adapter.a, adapter.b))):
        return linear(x)

    result = layer.base_layer(x)
    for adapter in adapters:
        low_rank = ops.linear(adapter.dropout(x), adapter.a.weight.to(x.dtype))
        result = ops.add(result, ops.linear(low_rank * adapter.scaling, adapter.b.weight.to(x.dtype)))
    return result
