"""Each op once: it goes to a kernel where one can take the call, and to the reference otherwise."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .backends import cpu_kernels
from .formats import MXFP4, FloatBank, PackedMatrix, StackedBank
from .gpu_checks import CHECKED, is_sound
from .gradients import ExpertProduct, Product, with_gradients
from .ops_reference import (
    RoutingRule,
    add,
    add_choices,
    cast,
    float_linear,
    float_zeros,
    gated_activation,
    grouped_activation,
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
from .ops_reference_kda import delta_gates, delta_rule, kda_step, rounded_delta_rule, short_conv
from .ops_reference_mla import attend_to_latents, attention, fold_query, unfold_values, write_last

KERNEL_DTYPES = (torch.bfloat16, torch.float32)
PLAIN_TENSORS = (Tensor, nn.Parameter)
# Under torch.compile, the other Triton ops leave it to fuse their references.
TRACED = (linear, transposed_linear, grouped_linear, grouped_activation, transposed_grouped_linear)
ON_TRITON = {
    *(*TRACED, float_linear, fold_query, unfold_values, attend_to_latents, kda_step, rounded_delta_rule),
    *(rms_norm, mix_residuals, gated_activation, sigmoid_gate, add_choices),
}
LEAST_CHUNKED = 16  # tokens


def is_being_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()


def autocast(x: Any) -> Any:
    """An operand of a product, as torch's own would take it."""
    if not isinstance(x, Tensor) or x.dtype == torch.float64 or not torch._C._is_any_autocast_enabled():
        return x
    return x.to(torch.get_autocast_dtype(x.device.type)) if torch.is_autocast_enabled(x.device.type) else x


def or_else(kernel: Callable[..., Any], reference: Callable[..., Any], *arguments: Any) -> Any:
    result = kernel(*arguments)
    return reference(*arguments) if result is NotImplemented else result


def needs_gradients(*operands: object) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in operands)


@dataclass(frozen=True)
class Ops:
    """The reference's ops, on one back end for the CPU and one for GPUs, as `choose_backend` names them."""

    backend: str = "torch"
    on_gpu: str = "torch"

    def is_on_card(self, device: torch.device) -> bool:
        return device.type == "cuda" or self.on_gpu == "interpreter"

    def has_triton_for(self, x: Tensor) -> bool:
        return self.on_gpu != "torch" and (x.is_cuda or self.on_gpu == "interpreter") and x.dtype in KERNEL_DTYPES

    def has_kernels_for(self, *operands: object) -> bool:
        """Those that are not tensors, such as a packed matrix, need nothing of a kernel."""
        if self.backend != "cpu" or self.on_gpu == "interpreter" or is_being_traced():
            return False
        for x in operands:  # a generator would double the cost of a check that every op makes
            # Kernels read raw memory, which a sharded or quantized tensor subclass does not have.
            if isinstance(x, Tensor) and not (type(x) in PLAIN_TENSORS and x.is_cpu and x.dtype in KERNEL_DTYPES):
                return False
        return True

    def takes_kernel(self, *operands: object) -> bool:
        return self.has_kernels_for(*operands) and not needs_gradients(*operands)

    def _choose(self, reference: Callable[..., Any], *operands: Any) -> Callable[..., Any]:
        """The first operand is a tensor, and a packed weight is the last."""
        x = operands[0]
        if not x.numel() or needs_gradients(*operands):
            return reference
        if self.has_kernels_for(*operands):
            return getattr(cpu_kernels(), reference.__name__, reference)
        return self._choose_triton(reference, x.dtype, *operands) if self.has_triton_for(x) else reference

    def _choose_triton(self, reference: Callable[..., Any], dtype: torch.dtype, *operands: Any) -> Callable[..., Any]:
        if torch.compiler.is_compiling():
            is_usable = reference in TRACED
        else:
            is_plain = all(type(x) in PLAIN_TENSORS for x in operands if isinstance(x, Tensor))
            is_usable = reference in ON_TRITON and is_plain and not is_being_traced()
        format = operands[-1].format if isinstance(operands[-1], PackedMatrix) else MXFP4
        if not (is_usable and is_sound(reference, operands[0].device, dtype, format.name, self.on_gpu != "auto")):
            return reference
        return functools.partial(or_else, getattr(CHECKED.ops, reference.__name__), reference)

    def _choose_product(self, reference: Callable[..., Any], x: Tensor, weight: Any) -> Callable[..., Any]:
        """On a card, torch multiplies by floats. The experts that it leaves to the CPU are not in a `StackedBank`."""
        if self.on_gpu == "interpreter" or not x.is_cpu:
            is_in_words = isinstance(weight, PackedMatrix | StackedBank) and weight.codes.shape[-1] % 4 == 0
            return self._choose(reference, x, weight) if is_in_words else reference
        return reference if isinstance(weight, StackedBank) else self._choose(reference, x, weight)

    def _choose_trainable(self, reference: Callable[..., Any], *operands: object) -> Callable[..., Any]:
        if needs_gradients(*operands) and self.has_kernels_for(*operands):
            return functools.partial(with_gradients, reference)
        return self._choose(reference, *operands)

    def linear(self, x: Tensor, weight: Tensor | PackedMatrix) -> Tensor:
        x, weight = autocast(x), autocast(weight)
        if needs_gradients(x, weight) and (isinstance(weight, PackedMatrix) or self.has_kernels_for(x, weight)):
            return Product.apply(x, weight, self)
        return self._choose_product(linear, x, weight)(x, weight)

    def transposed_linear(self, grad: Tensor, weight: Tensor | PackedMatrix) -> Tensor:
        return self._choose_product(transposed_linear, grad, weight)(grad, weight)

    def float_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._choose(float_linear, x, weight)(x, weight)

    def grouped_linear(self, x: Tensor, bank: Any, ids: Tensor, sources: Tensor | None) -> Tensor:
        """A `DiskBank` or a `FetchedBank` is only for a call with gradients enabled."""
        if torch.is_grad_enabled() and not isinstance(bank, FloatBank):
            return ExpertProduct.apply(autocast(x), bank, ids, sources, self)
        return self._choose_product(grouped_linear, x := autocast(x), bank)(x, bank, ids, sources)

    def grouped_activation(self, x: Tensor, gates: StackedBank, ups: StackedBank, *choices_and_limits: Any) -> Tensor:
        """Without gradients."""
        return self._choose_product(grouped_activation, x := autocast(x), gates)(x, gates, ups, *choices_and_limits)

    def transposed_grouped_linear(self, grad: Tensor, bank: Any, ids: Tensor) -> Tensor:
        return self._choose_product(transposed_grouped_linear, grad, bank)(grad, bank, ids)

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
        on_kernel = chosen.is_cpu and self.has_kernels_for()
        return (cpu_kernels().sort_choices if on_kernel else sort_choices)(chosen, experts)

    def add_choices(self, total: Tensor, outputs: Tensor, weights: Tensor, order: Tensor) -> Tensor:
        return self._choose_trainable(add_choices, total, outputs, weights)(total, outputs, weights, order)

    def write_last(self, target: Tensor, parts: Sequence[Tensor]) -> None:
        self._choose(write_last, target, *parts)(target, parts)

    def fold_query(self, query: Tensor, weight: Tensor | PackedMatrix, own: int) -> Tensor:
        return self._choose_product(fold_query, query := autocast(query), weight)(query, weight, own)

    def unfold_values(self, mixed: Tensor, weight: Tensor | PackedMatrix, own: int) -> Tensor:
        return self._choose_product(unfold_values, mixed := autocast(mixed), weight)(mixed, weight, own)

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor | int, real: Tensor | None, first: Tensor | None, scale: float
    ) -> Tensor:
        chosen = attention if torch.is_autocast_enabled("cpu") else self._choose(attention, query, key, value)
        return chosen(query, key, value, real, first, scale)

    def attend_to_latents(self, query: Tensor, latents: Tensor, *options: Any) -> Tensor:
        return self._choose(attend_to_latents, query, latents)(query, latents, *options)

    def kda_step(
        self, inputs: Sequence[Tensor], state: Sequence[Tensor], weights: Sequence[Tensor], *options: Any
    ) -> Any:
        return self._choose(kda_step, *inputs, *state, *weights)(inputs, state, weights, *options)

    def short_conv(
        self, x: Tensor, weight: Tensor, history: Tensor, real: Tensor | None, starts: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return self._choose_trainable(short_conv, x, weight, history)(x, weight, history, real, starts)

    def delta_gates(self, z: Tensor, b: Tensor, dt_bias: Tensor, A_log: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
        return self._choose_trainable(delta_gates, z, b, dt_bias, A_log)(z, b, dt_bias, A_log, *options)

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor, may_round: bool = False
    ) -> tuple[Tensor, Tensor]:
        operands = q, k, v, decay, beta, state
        if may_round and q.is_cuda and q.shape[1] >= LEAST_CHUNKED and self.has_triton_for(q):
            return self._choose_triton(rounded_delta_rule, torch.bfloat16, *operands)(*operands)
        return self._choose_trainable(delta_rule, *operands)(*operands)
