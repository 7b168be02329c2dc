"""Each op once: it goes to a kernel where one can take the call, and to the reference otherwise."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .backends import cpu_kernels
from .formats import FloatBank, MatrixBank, PackedMatrix
from .gradients import ExpertProduct, Product, with_gradients
from .ops_reference import (
    RoutingRule,
    add,
    add_choices,
    cast,
    float_linear,
    float_zeros,
    gated_activation,
    grouped_linear,
    join_tokens,
    linear,
    mix_residuals,
    rms_norm,
    route,
    sigmoid_gate,
    sort_choices,
    transposed_grouped_linear,
    transposed_linear,
)
from .ops_reference_kda import delta_gates, delta_rule, short_conv
from .ops_reference_mla import attention, fold_query, unfold_values, write_last

KERNEL_DTYPES = (torch.bfloat16, torch.float32)
PLAIN_TENSORS = (Tensor, nn.Parameter)


def is_being_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()


def autocast(x: Any) -> Any:
    """An operand of a product, as torch's own would take it."""
    is_cast = torch.is_autocast_enabled("cpu") and isinstance(x, Tensor) and x.is_cpu and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype("cpu")) if is_cast else x


def needs_gradients(*operands: object) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in operands)


@dataclass(frozen=True)
class Ops:
    """The reference's ops, on one back end."""

    backend: str = "torch"

    def has_kernels_for(self, *operands: object) -> bool:
        """Those that are not tensors, such as a packed matrix, need nothing of a kernel."""
        if self.backend != "cpu" or is_being_traced():
            return False
        for x in operands:  # a generator would double the cost of a check that every op makes
            # Kernels read raw memory, which a sharded or quantized tensor subclass does not have.
            if isinstance(x, Tensor) and not (type(x) in PLAIN_TENSORS and x.is_cpu and x.dtype in KERNEL_DTYPES):
                return False
        return True

    def takes_kernel(self, *operands: object) -> bool:
        return self.has_kernels_for(*operands) and not needs_gradients(*operands)

    def _choose(self, reference: Callable[..., Any], *operands: object) -> Callable[..., Any]:
        return getattr(cpu_kernels(), reference.__name__) if self.takes_kernel(*operands) else reference

    def _choose_trainable(self, reference: Callable[..., Any], *operands: object) -> Callable[..., Any]:
        if needs_gradients(*operands) and self.has_kernels_for(*operands):
            return functools.partial(with_gradients, reference)
        return self._choose(reference, *operands)

    def _choose_unless_autocast(self, reference: Callable[..., Any], *operands: object) -> Callable[..., Any]:
        return reference if torch.is_autocast_enabled("cpu") else self._choose(reference, *operands)

    def linear(self, x: Tensor, weight: Tensor | PackedMatrix) -> Tensor:
        x, weight = autocast(x), autocast(weight)
        if needs_gradients(x, weight):
            if isinstance(weight, PackedMatrix) or (x.numel() and self.has_kernels_for(x, weight)):
                return Product.apply(x, weight, self)
            return linear(x, weight)
        return (self._choose(linear, x, weight) if x.numel() else linear)(x, weight)

    def transposed_linear(self, grad: Tensor, weight: Tensor | PackedMatrix) -> Tensor:
        return (self._choose(transposed_linear, grad, weight) if grad.numel() else transposed_linear)(grad, weight)

    def float_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._choose(float_linear, x, weight)(x, weight)

    def grouped_linear(self, x: Tensor, bank: Any, ids: Tensor, sources: Tensor | None) -> Tensor:
        """A `FloatBank` is only for a call that `takes_kernel`, and a `DiskBank` for one with gradients enabled."""
        if torch.is_grad_enabled() and not isinstance(bank, FloatBank):
            return ExpertProduct.apply(autocast(x), bank, ids, sources, self)
        return self._choose(grouped_linear, x := autocast(x))(x, bank, ids, sources)

    def transposed_grouped_linear(self, grad: Tensor, bank: MatrixBank, ids: Tensor) -> Tensor:
        return self._choose(transposed_grouped_linear, grad)(grad, bank, ids)

    def float_zeros(self, like: Tensor) -> Tensor:
        return self._choose(float_zeros, like)(like)

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if x.dtype == dtype or dtype not in KERNEL_DTYPES:
            return cast(x, dtype)
        return self._choose(cast, x)(x, dtype)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return (self._choose(add, a, b) if a.shape == b.shape else add)(a, b)

    def join_tokens(self, parts: Sequence[Tensor]) -> Tensor:
        return self._choose(join_tokens, *parts)(parts)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return self._choose_trainable(sigmoid_gate, x, gate)(x, gate)

    def rms_norm(self, x: Tensor, weight: Tensor | float, eps: float) -> Tensor:
        return self._choose_trainable(rms_norm, x, weight)(x, weight, eps)

    def gated_activation(self, gate: Tensor, up: Tensor, gate_limit: float | None, up_limit: float | None) -> Tensor:
        return self._choose_trainable(gated_activation, gate, up)(gate, up, gate_limit, up_limit)

    def mix_residuals(self, candidates: Sequence[Tensor], norm_weight: Tensor, query: Tensor, eps: float) -> Tensor:
        return self._choose_trainable(mix_residuals, *candidates, norm_weight, query)(
            candidates, norm_weight, query, eps
        )

    def route(self, logits: Tensor, bias: Tensor, rule: RoutingRule) -> tuple[Tensor, Tensor]:
        return self._choose(route, logits, bias)(logits, bias, rule)

    def sort_choices(self, chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
        return (self._choose(sort_choices) if chosen.is_cpu else sort_choices)(chosen, experts)

    def add_choices(self, total: Tensor, outputs: Tensor, weights: Tensor, order: Tensor) -> Tensor:
        return self._choose_trainable(add_choices, total, outputs, weights)(total, outputs, weights, order)

    def write_last(self, target: Tensor, parts: Sequence[Tensor]) -> None:
        self._choose(write_last, target, *parts)(target, parts)

    def fold_query(self, query: Tensor, weight: Tensor | PackedMatrix, own: int) -> Tensor:
        return self._choose_unless_autocast(fold_query, query, weight)(query, weight, own)

    def unfold_values(self, mixed: Tensor, weight: Tensor | PackedMatrix, own: int) -> Tensor:
        return self._choose_unless_autocast(unfold_values, mixed, weight)(mixed, weight, own)

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor | int, real: Tensor | None, first: Tensor | None, scale: float
    ) -> Tensor:
        return self._choose_unless_autocast(attention, query, key, value)(query, key, value, real, first, scale)

    def short_conv(
        self, x: Tensor, weight: Tensor, history: Tensor, real: Tensor | None, starts: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return self._choose_trainable(short_conv, x, weight, history)(x, weight, history, real, starts)

    def delta_gates(self, z: Tensor, b: Tensor, dt_bias: Tensor, A_log: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
        return self._choose_trainable(delta_gates, z, b, dt_bias, A_log)(z, b, dt_bias, A_log, *options)

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self._choose_trainable(delta_rule, q, k, v, decay, beta, state)(q, k, v, decay, beta, state)
