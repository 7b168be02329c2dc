"""Each op once: it goes to a kernel where one can take the call, and to the reference otherwise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .backends import cpu_kernels
from .formats import MatrixBank
from .ops_reference import (
    delta_rule,
    gated_activation,
    grouped_linear,
    head_linear,
    linear,
    mix_residuals,
    rms_norm,
    short_conv,
)

KERNEL_DTYPES = (torch.bfloat16, torch.float32)
PLAIN_TENSORS = (Tensor, nn.Parameter)


def is_being_recorded() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def needs_gradients(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


@dataclass(frozen=True)
class Ops:
    """The ops of `ops_reference`, on one back end."""

    backend: str = "torch"

    def has_kernels_for(self, *tensors: Tensor) -> bool:
        if self.backend != "cpu" or torch.is_autocast_enabled("cpu") or is_being_recorded():
            return False
        for x in tensors:  # noqa: SIM110 (a generator would double the cost of a check that every op makes)
            # Kernels read raw memory, which a sharded or quantized tensor subclass does not have.
            if type(x) not in PLAIN_TENSORS or not x.is_cpu or x.dtype not in KERNEL_DTYPES:
                return False
        return True

    def _choose(self, reference: Callable[..., Any], *tensors: Tensor) -> Callable[..., Any]:
        if self.has_kernels_for(*tensors) and not needs_gradients(*tensors):
            return getattr(cpu_kernels(), reference.__name__)
        return reference

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        if needs_gradients(x, weight) and weight.dtype == torch.bfloat16 and self.has_kernels_for(x, weight):
            return _KernelLinear.apply(x, weight)
        return self._choose(linear, x, weight)(x, weight)

    def float_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """The product in float32. Only the reference needs a float32 copy of the weight for that."""
        op = self._choose(linear, x, weight)
        return op(x.float(), weight.float() if op is linear else weight)

    def grouped_linear(self, x: Tensor, bank: MatrixBank, ids: Sequence[int], counts: Sequence[int]) -> Tensor:
        if needs_gradients(x):
            return _FrozenLinear.apply(x, self, bank, ids, counts)
        return self._choose(grouped_linear, x)(x, bank, ids, counts)

    def head_linear(self, x: Tensor, weight: Tensor, transposed: bool) -> Tensor:
        return self._choose(head_linear, x, weight)(x, weight, transposed)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._choose(rms_norm, x, weight)(x, weight, eps)

    def gated_activation(self, gate: Tensor, up: Tensor, gate_limit: float | None, up_limit: float | None) -> Tensor:
        return self._choose(gated_activation, gate, up)(gate, up, gate_limit, up_limit)

    def mix_residuals(self, candidates: Sequence[Tensor], norm_weight: Tensor, query: Tensor, eps: float) -> Tensor:
        return self._choose(mix_residuals, *candidates, norm_weight, query)(candidates, norm_weight, query, eps)

    def short_conv(
        self, x: Tensor, weight: Tensor, history: Tensor, real: Tensor | None, starts: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return self._choose(short_conv, x, weight, history)(x, weight, history, real, starts)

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


class _FrozenLinear(torch.autograd.Function):
    """A product with packed matrices. The backward pass reads the bank again, so no decoded weight is kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ops: Ops, bank: MatrixBank, ids: Sequence[int], counts: Sequence[int]) -> Tensor:
        ctx.groups = bank, ids, counts
        return ops.grouped_linear(x, bank, ids, counts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        bank, ids, counts = ctx.groups
        runs = zip(grad.split(list(counts)), ids, strict=True)
        grad_x = torch.cat([rows.float() @ bank[index].decode(grad.device) for rows, index in runs])
        return grad_x.to(grad.dtype), None, None, None, None
