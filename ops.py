"""Each op once: it goes to a kernel where one can take the call, and to the reference otherwise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .backends import cpu_kernels
from .formats import FloatBank, MatrixBank, PackedMatrix
from .ops_reference import (
    RoutingRule,
    add,
    add_choices,
    cast,
    float_linear,
    float_zeros,
    gated_activation,
    grouped_linear,
    linear,
    mix_residuals,
    rms_norm,
    route,
    runs,
    sigmoid_gate,
    sort_choices,
)
from .ops_reference_kda import delta_gates, delta_rule, short_conv
from .ops_reference_mla import attention, fold_query, unfold_values, write_last

KERNEL_DTYPES = (torch.bfloat16, torch.float32)
PLAIN_TENSORS = (Tensor, nn.Parameter)


def is_being_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def needs_gradients(*operands: object) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in operands)


@dataclass(frozen=True)
class Ops:
    """The reference's ops, on one back end."""

    backend: str = "torch"

    def has_kernels_for(self, *operands: object) -> bool:
        """Those that are not tensors, such as a packed matrix, need nothing of a kernel."""
        if self.backend != "cpu" or torch.is_autocast_enabled("cpu") or is_being_traced():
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

    def linear(self, x: Tensor, weight: Tensor | PackedMatrix) -> Tensor:
        if needs_gradients(x, weight):
            if isinstance(weight, PackedMatrix):
                return _PackedLinear.apply(x, self, weight)
            if weight.dtype == torch.bfloat16 and self.has_kernels_for(x, weight):
                return _KernelLinear.apply(x, weight)
        return self._choose(linear, x, weight)(x, weight)

    def float_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._choose(float_linear, x, weight)(x, weight)

    def grouped_linear(self, x: Tensor, bank: MatrixBank | FloatBank, ids: Tensor, sources: Tensor | None) -> Tensor:
        """A `FloatBank` is only for a call that `takes_kernel`."""
        if needs_gradients(x):
            return _BankLinear.apply(x if sources is None else x.index_select(0, sources), self, bank, ids)
        return self._choose(grouped_linear, x)(x, bank, ids, sources)

    def float_zeros(self, like: Tensor) -> Tensor:
        return self._choose(float_zeros, like)(like)

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if x.dtype == dtype or dtype not in KERNEL_DTYPES:
            return cast(x, dtype)
        return self._choose(cast, x)(x, dtype)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return (self._choose(add, a, b) if a.shape == b.shape else add)(a, b)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return self._choose(sigmoid_gate, x, gate)(x, gate)

    def rms_norm(self, x: Tensor, weight: Tensor | float, eps: float) -> Tensor:
        return self._choose(rms_norm, x, weight)(x, weight, eps)

    def gated_activation(self, gate: Tensor, up: Tensor, gate_limit: float | None, up_limit: float | None) -> Tensor:
        return self._choose(gated_activation, gate, up)(gate, up, gate_limit, up_limit)

    def mix_residuals(self, candidates: Sequence[Tensor], norm_weight: Tensor, query: Tensor, eps: float) -> Tensor:
        return self._choose(mix_residuals, *candidates, norm_weight, query)(candidates, norm_weight, query, eps)

    def route(self, logits: Tensor, bias: Tensor, rule: RoutingRule) -> tuple[Tensor, Tensor]:
        return self._choose(route, logits, bias)(logits, bias, rule)

    def sort_choices(self, chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
        return (self._choose(sort_choices) if chosen.is_cpu else sort_choices)(chosen, experts)

    def add_choices(self, total: Tensor, outputs: Tensor, weights: Tensor, order: Tensor) -> Tensor:
        return self._choose(add_choices, total, outputs, weights)(total, outputs, weights, order)

    def write_last(self, target: Tensor, parts: Sequence[Tensor]) -> None:
        self._choose(write_last, target, *parts)(target, parts)

    def fold_query(self, query: Tensor, weight: Tensor | PackedMatrix, own: int) -> Tensor:
        return self._choose(fold_query, query, weight)(query, weight, own)

    def unfold_values(self, mixed: Tensor, weight: Tensor | PackedMatrix, own: int) -> Tensor:
        return self._choose(unfold_values, mixed, weight)(mixed, weight, own)

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor | int, real: Tensor | None, first: Tensor | None, scale: float
    ) -> Tensor:
        return self._choose(attention, query, key, value)(query, key, value, real, first, scale)

    def short_conv(
        self, x: Tensor, weight: Tensor, history: Tensor, real: Tensor | None, starts: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return self._choose(short_conv, x, weight, history)(x, weight, history, real, starts)

    def delta_gates(self, z: Tensor, b: Tensor, dt_bias: Tensor, A_log: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
        return self._choose(delta_gates, z, b, dt_bias, A_log)(z, b, dt_bias, A_log, *options)

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self._choose(delta_rule, q, k, v, decay, beta, state)(q, k, v, decay, beta, state)


class _KernelLinear(torch.autograd.Function):
    """A bf16 product with gradients. torch's own is many times slower on a CPU without bf16 instructions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return cpu_kernels().linear(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        ops, grad_x, grad_weight = Ops("cpu"), None, None
        if ctx.needs_input_grad[0]:
            grad_x = ops.linear(grad, weight.T.contiguous())
        if ctx.needs_input_grad[1]:
            grad_weight = ops.linear(grad.reshape(-1, grad.shape[-1]).T, x.reshape(-1, x.shape[-1]).T.contiguous())
        return grad_x, grad_weight


def input_gradient(grad: Tensor, matrix: PackedMatrix) -> Tensor:
    """The matrix is decoded again, a slab at a time, so that no decoded weight is kept for the backward pass."""
    slabs = list(matrix.slabs())
    parts = zip(grad.float().split([len(slab.codes) for slab in slabs], dim=-1), slabs, strict=True)
    return sum((part @ slab.decode(grad.device) for part, slab in parts), grad.new_zeros(())).to(grad.dtype)


class _PackedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ops: Ops, matrix: PackedMatrix) -> Tensor:
        ctx.matrix = matrix
        return ops.linear(x, matrix)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return input_gradient(grad, ctx.matrix), None, None


class _BankLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ops: Ops, bank: MatrixBank, ids: Tensor) -> Tensor:
        ctx.bank, ctx.ids = bank.for_backward(), ids
        return ops.grouped_linear(x, bank, ids, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = [input_gradient(rows, ctx.bank[index]) for index, rows in runs(grad, ctx.ids, None)]
        return torch.cat(grads), None, None, None
