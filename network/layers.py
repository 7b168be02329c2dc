"""The small modules that the rest is built from: the norms, the MLP and the attention residual."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..configuration_kimi_k3 import KimiK3TextConfig
from ..internals.torch import is_hooked
from ..ops.dispatch import Ops
from ..ops.reference import blend
from .linear import OpsModule, PackedLinear, floor_dora_norms, is_unmodified, matrix_of, project, projection


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Tell whether a fused op may stand in for a module, which is so unless it is wrapped, replaced or hooked."""
    return type(module) is kind and not is_hooked(module)


class RMSNorm(OpsModule):
    """`weight * x / sqrt(mean(x²) + eps)` over the last dimension, computed in float32."""

    def __init__(self, size: int, eps: float, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size, dtype=dtype))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.weight, self.eps)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}"


class LayerNorm(OpsModule):
    """`RMSNorm` of `x - mean(x)`, plus a bias."""

    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.bias = nn.Parameter(torch.zeros(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.layer_norm(x, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}"


class GatedActivation(OpsModule):
    """SiTU, which is SwiGLU with a soft limit on each of its two linear factors. Without limits it is SwiGLU."""

    def __init__(self, config: KimiK3TextConfig) -> None:
        super().__init__()
        is_situ = config.hidden_act == "situ"
        self.gate_limit = (config.activation_situ_beta or 1.0) if is_situ else None
        self.up_limit = (config.activation_situ_linear_beta or None) if is_situ else None

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.ops.gated_activation(gate, up, self.gate_limit, self.up_limit)


class MLP(nn.Module):
    """The feed-forward of a dense layer, and the shared experts of an MoE layer."""

    def __init__(self, config: KimiK3TextConfig, intermediate_size: int) -> None:
        super().__init__()
        self.gate_proj = projection(config.hidden_size, intermediate_size)
        self.up_proj = projection(config.hidden_size, intermediate_size)
        self.down_proj = projection(intermediate_size, config.hidden_size)
        self.act_fn = GatedActivation(config)

    def forward(self, x: Tensor) -> Tensor:
        return project(self.down_proj, self.activate(x))

    def activate(self, x: Tensor) -> Tensor:
        act_fn = self.act_fn
        # Only a GPU gains by fusing, and on the CPU a projection may have to read its weight from disk.
        if x.is_cuda and is_plain(act_fn, GatedActivation) and all(map(is_unmodified, (self.gate_proj, self.up_proj))):
            matrices = matrix_of(self.gate_proj), matrix_of(self.up_proj)
            return act_fn.ops.gated_linear(x, *matrices, act_fn.gate_limit, act_fn.up_limit)
        return act_fn(project(self.gate_proj, x), project(self.up_proj, x))


def residual_scorer(config: KimiK3TextConfig) -> tuple[RMSNorm | None, nn.Linear | None]:
    """Make the norm and the query of one attention residual, if the model has them."""
    if not config.attn_res_block_size:
        return None, None
    return RMSNorm(config.hidden_size, config.rms_norm_eps), projection(config.hidden_size, 1)


def is_plain_scorer(norm: RMSNorm, query: nn.Linear) -> bool:
    return is_plain(norm, RMSNorm) and is_unmodified(query) and not isinstance(query, PackedLinear)


def mix_residuals(candidates: Sequence[Tensor], norm: RMSNorm | None, query: nn.Linear | None) -> Tensor:
    """Sum the candidates `[batch, tokens, hidden]`, weighted for each token by the softmax of `query(norm(...))`.

    The candidates are the finished residual blocks and then the running sum. A model without attention residuals
    just takes the running sum.
    """
    if norm is None or query is None:
        return candidates[-1]
    if is_plain_scorer(norm, query):
        return norm.ops.mix_residuals(candidates, norm.weight, query.weight, norm.eps)
    floor_dora_norms(query)  # PEFT does not tell the model of an adapter that comes after the first.
    scores = [query(norm(candidate).to(query.weight.dtype)) for candidate in candidates]
    return blend(candidates, scores)


def read_residuals(
    ops: Ops,
    candidates: Sequence[Tensor],
    update: Tensor | None,
    norm: RMSNorm | None,
    query: nn.Linear | None,
    output_norm: RMSNorm,
) -> tuple[Tensor, Tensor]:
    """Add any `update` to the running sum. Return a sub-layer's input, which is the normalized mix, and that sum."""
    if norm is not None and query is not None and is_plain_scorer(norm, query) and is_plain(output_norm, RMSNorm):
        return ops.read_residuals(
            candidates, update, norm.weight, query.weight, norm.eps, output_norm.weight, output_norm.eps
        )
    *blocks, running_sum = candidates
    if update is not None:
        running_sum = ops.add(running_sum, update)
    return output_norm(mix_residuals([*blocks, running_sum], norm, query)), running_sum
