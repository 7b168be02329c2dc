"""The small modules that the rest is built from."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .configuration_kimi_k3 import KimiK3TextConfig
from .formats import MatrixBank, PackedMatrix, packed_shapes
from .ops import Ops
from .ops_reference import blend


class OpsModule(nn.Module):
    """A module that computes through `ops`, which `bind_ops` sets for a whole model."""

    ops = Ops()


class Linear(OpsModule, nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        product = self.ops.linear(x, self.weight)
        return product if self.bias is None else product + self.bias


class PackedLinear(OpsModule, nn.Linear):
    """A frozen MXFP4 projection. Its `weight` is empty, and only tells PEFT the device and the dtype."""

    weight_packed: Tensor
    weight_scale: Tensor

    def __init__(self, in_features: int, out_features: int, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = in_features, out_features
        self.register_parameter("bias", None)
        self.register_buffer("weight", torch.empty(0, dtype=dtype), persistent=False)
        for name, shape in packed_shapes(out_features, in_features).items():
            self.register_buffer(name, torch.empty(shape, dtype=torch.uint8))

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        bank = MatrixBank.of([PackedMatrix(self.weight_packed, self.weight_scale)])
        return self.ops.grouped_linear(rows, bank, [0], [len(rows)]).view(*x.shape[:-1], self.out_features)


def projection(in_features: int, out_features: int) -> nn.Linear:
    """Exactly an `nn.Linear` until `bind_ops`, because bitsandbytes passes over subclasses."""
    return nn.Linear(in_features, out_features, bias=False)


def bind_ops(model: nn.Module, ops: Ops) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear
        if isinstance(module, OpsModule):
            module.ops = ops


def is_hooked(module: nn.Module) -> bool:
    """By torch's hooks, on it or on all modules, or by accelerate's, which replace `forward`."""
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(own or nn.modules.module._has_any_global_hook()) or "forward" in vars(module)


def is_plain(module: nn.Module) -> bool:
    """Whether reading `module.weight` does all that calling it would: it is not wrapped, replaced or hooked."""
    return type(module) in (Linear, nn.Linear, RMSNorm) and not is_hooked(module)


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
        return self.down_proj(self.act_fn(self.gate_proj(x), self.up_proj(x)))


def residual_scorer(config: KimiK3TextConfig) -> tuple[RMSNorm | None, nn.Linear | None]:
    """The norm and the query of one attention residual, if the model has them."""
    if not config.attn_res_block_size:
        return None, None
    return RMSNorm(config.hidden_size, config.rms_norm_eps), projection(config.hidden_size, 1)


def attend_to_residuals(candidates: Sequence[Tensor], norm: RMSNorm | None, query: nn.Linear | None) -> Tensor:
    if norm is None or query is None:
        return candidates[-1]
    if is_plain(norm) and is_plain(query):
        return norm.ops.mix_residuals(candidates, norm.weight, query.weight[0], norm.eps)
    return blend(candidates, [query(norm(candidate)) for candidate in candidates])
