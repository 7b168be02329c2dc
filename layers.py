"""The small modules that the rest is built from."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .configuration_kimi_k3 import KimiK3TextConfig
from .disk_matrix import DiskMatrix, disk_linear
from .disk_tensor import DiskTensor
from .formats import Format, PackedMatrix, Specs, as_bytes
from .ops import Ops
from .ops_reference import blend
from .virtual_tensor import VirtualTensor

NO_MERGE = "Use model.merge_adapters(), which checks what rounding would do to it"


class OpsModule(nn.Module):
    """A module that computes through `ops`, which `bind_ops` sets for a whole model."""

    ops = Ops()


class Linear(OpsModule, nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if isinstance(weight := self.weight, DiskTensor) and weight.is_whole():
            product = disk_linear(self.ops, x, weight.matrix, weight)
        else:
            product = self.ops.linear(x, weight)
        return product if self.bias is None else product + self.bias


class DecodedRows:
    """The source of a `PackedLinear`'s `weight`."""

    def __init__(self, linear: "PackedLinear") -> None:
        self.linear, self.shape = linear, (linear.out_features, linear.in_features)
        self.form, self.device = linear.anchor.dtype, linear.anchor.device

    def rows(self, start: int, end: int) -> Tensor:
        format, codes, scales = matrix_of(self.linear)
        slabs = PackedMatrix(format, codes[start:end], scales[start:end]).slabs()
        return torch.cat([slab.decode(self.device).to(self.form) for slab in slabs])

    def hold(self) -> Tensor:
        name = self.linear.format.name
        raise ValueError(f"This weight is {name}, and cannot be written to. Is it for an adapter? {NO_MERGE}")


class PackedLinear(OpsModule, nn.Linear):
    """A frozen MXFP4, int8 or int4 projection. Its `weight` decodes the rows that are read, as TRL and DoRA need.

    The matrix is no buffer, since whatever writes to buffers would end the process on a read-only mapping.
    """

    anchor: Tensor

    def __init__(self, in_features: int, out_features: int, format: Format, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features, self.format = in_features, out_features, format
        self.matrix: PackedMatrix | None = None
        self.on_disk: DiskMatrix | None = None  # reads the same bytes, which are then not touched in `matrix`
        self.register_parameter("bias", None)
        self.register_buffer("anchor", torch.empty(0, dtype=dtype), persistent=False)  # follows casts and moves

    @property  # type: ignore[override]
    def weight(self) -> Tensor:
        return VirtualTensor(DecodedRows(self))

    @weight.setter
    def weight(self, value: Tensor) -> None:
        if getattr(getattr(value, "matrix", None), "linear", None) is not self:  # PEFT sets it to itself
            DecodedRows(self).hold()

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.linear(x, matrix_of(self)) if self.on_disk is None else disk_linear(self.ops, x, self.on_disk)

    def hold(self, codes: Tensor, scales: Tensor) -> None:
        self.matrix, self.on_disk = PackedMatrix(self.format, as_bytes(codes), as_bytes(scales)), None

    def _apply(self, fn: Any, recurse: bool = True) -> nn.Module:
        super()._apply(fn, recurse)
        self.follow_anchor()
        return self

    def follow_anchor(self) -> None:
        if self.matrix is not None and self.matrix.codes.device != self.anchor.device:
            self.matrix, self.on_disk = self.matrix.to(self.anchor.device), None

    def tensor_specs(self, prefix: str) -> Specs:
        return {prefix + name: spec for name, spec in self.format.tensors(self.out_features, self.in_features).items()}

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.format.name}"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self.matrix is not None:
            destination.update({prefix + name: tensor for name, tensor in self.matrix.stored().items()})

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *report: Any) -> None:
        held, specs = self.state_dict(prefix=prefix), self.tensor_specs(prefix)
        changed = changed_tensors(state_dict, prefix, specs, held, *report)
        if changed and len(parts := [(held | changed)[name] for name in specs if name in held | changed]) == 2:
            self.hold(*parts)


def changed_tensors(
    state_dict: Mapping[str, Tensor], prefix: str, specs: Mapping[str, Any], held: Mapping[str, Tensor], *report: Any
) -> dict[str, Tensor]:
    """Copies of the packed tensors that differ from those held, so that equal ones stay mapped.

    `report` is the rest of `_load_from_state_dict`'s arguments.
    """
    changed, (_, _, missing, unexpected, errors) = {}, report
    unexpected += [name for name in state_dict if name.startswith(prefix) and name not in specs]
    for name, (dtype, shape) in specs.items():
        if (tensor := state_dict.get(name)) is None:
            missing.append(name)
        elif tensor.dtype != dtype or tensor.shape != shape:
            errors.append(f"{name} must be {str(dtype).removeprefix('torch.')} of the shape {list(shape)}")
        elif name not in held or not torch.equal(tensor.cpu(), held[name].cpu()):
            changed[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
    return changed


def projection(in_features: int, out_features: int) -> nn.Linear:
    """Exactly an `nn.Linear` until `bind_ops`, because bitsandbytes passes over subclasses."""
    return nn.Linear(in_features, out_features, bias=False)


def bind_ops(model: nn.Module, ops: Ops) -> None:
    for name, module in model.named_modules():
        if type(module) is nn.Linear and ".lora_" not in name:  # or loading an adapter would change its rounding
            module.__class__ = Linear
        if isinstance(module, OpsModule):
            module.ops = ops
        elif getattr(module, "support_avx512bf16_for_cpu", False) and module.out_features % 32:  # type: ignore[operator]
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]  # bitsandbytes would fail on it


def is_hooked(module: nn.Module) -> bool:
    """By torch's hooks, on it or on all modules, or by accelerate's, which replace `forward`."""
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(own or nn.modules.module._has_any_global_hook()) or "forward" in vars(module)


def is_plain(module: nn.Module) -> bool:
    """Whether reading its weight does all that calling it would: it is not wrapped, replaced or hooked."""
    is_bare = type(module) in (Linear, PackedLinear, nn.Linear, RMSNorm) and module._parameters.get("bias") is None
    return is_bare and not is_hooked(module)


def active_adapters(wrapper: Any) -> list[str]:
    return [] if wrapper.disable_adapters else [name for name in wrapper.active_adapters if name in wrapper.lora_A]


def project(linear: Any, x: Tensor) -> Tensor:
    """`linear(x)`, but with PEFT's plain LoRA on a bf16 input computed as autocast would, on the kernels.

    PEFT's own float32 copies of each input and output take a tenth of a training step on a CPU, and 1 GB.
    """
    kind = type(linear)
    if x.dtype != torch.bfloat16 or (kind.__module__, kind.__name__) != ("peft.tuners.lora.layer", "Linear"):
        return linear(x)
    ops, names = getattr(linear.base_layer, "ops", Ops()), active_adapters(linear)
    factors = [matrices[name] for name in names for matrices in (linear.lora_A, linear.lora_B)]
    is_ordinary = all(map(is_plain, factors)) and not (is_hooked(linear) or linear.merged or linear.lora_variant)
    if not (is_ordinary and ops.has_kernels_for(x, *(factor.weight for factor in factors))):
        return linear(x)
    result = linear.base_layer(x)
    for name, a, b in zip(names, factors[::2], factors[1::2], strict=True):
        low = ops.linear(linear.lora_dropout[name](x), a.weight.to(x.dtype))
        result = ops.add(result, ops.linear(low * linear.scaling[name], b.weight.to(x.dtype)))
    return result


def matrix_of(linear: nn.Linear) -> Any:
    if not isinstance(linear, PackedLinear):
        return linear.weight
    if linear.matrix is None:
        raise RuntimeError(f"This {linear.format.name} projection has no weights: load the model with from_pretrained")
    linear.follow_anchor()  # FSDP and accelerate move buffers one by one
    return linear.matrix


class RMSNorm(OpsModule):
    def __init__(self, size: int, eps: float, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size, dtype=dtype))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.weight, self.eps)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}"


class GatedActivation(OpsModule):
    """SiTU, or SwiGLU, which is SiTU without its limits."""

    def __init__(self, config: KimiK3TextConfig) -> None:
        super().__init__()
        situ = config.hidden_act == "situ"
        self.gate_limit = (config.activation_situ_beta or 1.0) if situ else None
        self.up_limit = (config.activation_situ_linear_beta or None) if situ else None

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.ops.gated_activation(gate, up, self.gate_limit, self.up_limit)


class MLP(nn.Module):
    def __init__(self, config: KimiK3TextConfig, width: int) -> None:
        super().__init__()
        self.gate_proj = projection(config.hidden_size, width)
        self.up_proj = projection(config.hidden_size, width)
        self.down_proj = projection(width, config.hidden_size)
        self.act_fn = GatedActivation(config)

    def forward(self, x: Tensor) -> Tensor:
        return project(self.down_proj, self.act_fn(project(self.gate_proj, x), project(self.up_proj, x)))


def residual_scorer(config: KimiK3TextConfig) -> tuple[RMSNorm | None, nn.Linear | None]:
    """The norm and the query of one attention residual, if the model has them."""
    if not config.attn_res_block_size:
        return None, None
    return RMSNorm(config.hidden_size, config.rms_norm_eps), projection(config.hidden_size, 1)


def attend_to_residuals(candidates: Sequence[Tensor], norm: RMSNorm | None, query: nn.Linear | None) -> Tensor:
    if norm is None or query is None:
        return candidates[-1]
    if is_plain(norm) and is_plain(query) and not isinstance(query, PackedLinear):
        return norm.ops.mix_residuals(candidates, norm.weight, query.weight, norm.eps)
    return blend(candidates, [query(norm(candidate).to(query.weight.dtype)) for candidate in candidates])
