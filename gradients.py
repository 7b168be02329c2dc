"""How gradients pass through kernels and packed matrices."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from .backends import cpu_kernels

# The operand that a kernel writes its result over.
OVERWRITTEN = {"short_conv": 2, "delta_rule": 5, "add_choices": 0}


def with_gradients(reference: Callable[..., Any], *arguments: Any) -> Any:
    leaves, structure = tree_flatten(arguments)
    return KernelOp.apply(reference, structure, *leaves)


class KernelOp(torch.autograd.Function):
    """An op on its kernel, which keeps only its inputs.

    The backward pass is the kernel `<op>_backward(grads, *arguments)`, for the first arguments. Without one, or for
    second derivatives, it runs the reference again.
    """

    @staticmethod
    def forward(ctx: Any, reference: Callable[..., Any], structure: Any, *leaves: Any) -> Any:
        ctx.reference, ctx.structure = reference, structure
        ctx.constants = [None if isinstance(x, Tensor) else x for x in leaves]
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in leaves))
        return getattr(cpu_kernels(), reference.__name__)(*spare_inputs(reference, structure, leaves))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        leaves = [constant if x is None else x for x, constant in zip(ctx.saved_tensors, ctx.constants, strict=True)]
        needed, is_traced = ctx.needs_input_grad[2:], torch.is_grad_enabled()
        if not is_traced and (kernel := getattr(cpu_kernels(), f"{ctx.reference.__name__}_backward", None)):
            found = kernel(grads, *tree_unflatten(leaves, ctx.structure))
            return None, None, *(found[index] if need else None for index, need in enumerate(needed))
        with torch.enable_grad():
            leaves = [x.view_as(x) if need else x for x, need in zip(leaves, needed, strict=True)]
            outputs = tree_leaves(ctx.reference(*spare_inputs(ctx.reference, ctx.structure, leaves)))
        ends, slopes = zip(*(pair for pair in zip(outputs, grads, strict=True) if pair[0].requires_grad), strict=True)
        inputs = [x for x, need in zip(leaves, needed, strict=True) if need]
        results = iter(torch.autograd.grad(ends, inputs, slopes, create_graph=is_traced, allow_unused=True))
        return None, None, *(next(results) if need else None for need in needed)


def spare_inputs(reference: Callable[..., Any], structure: Any, leaves: Any) -> list[Any]:
    overwritten, arguments = OVERWRITTEN.get(reference.__name__), tree_unflatten(leaves, structure)
    return [x.clone() if index == overwritten else x for index, x in enumerate(arguments)]


def weight_gradient(ops: Any, grad: Tensor, x: Tensor) -> Tensor:
    grad, x = grad.reshape(-1, grad.shape[-1]), x.reshape(-1, x.shape[-1]).to(grad.dtype)
    if x.shape[1] * 8 < min(grad.shape):  # as for LoRA's second matrix: copying the result is less than copying `grad`
        return ops.transposed_linear(x.T, grad).T
    return ops.transposed_linear(grad.T, x)


class Product(torch.autograd.Function):
    """`linear`, with a float or a packed matrix. No decoded weight is kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, ops: Any) -> Tensor:
        ctx.ops, ctx.packed = ops, None if isinstance(weight, Tensor) else weight
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight if ctx.packed is None else None)
        return ops.linear(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_x = ctx.ops.transposed_linear(grad, ctx.packed or weight) if ctx.needs_input_grad[0] else None
        return grad_x, None if x is None else weight_gradient(ctx.ops, grad, x), None


class ExpertProduct(torch.autograd.Function):
    """`grouped_linear` with frozen experts. Each direction asks the bank, which may have to read them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bank: Any, ids: Tensor, sources: Tensor | None, ops: Any) -> Tensor:
        ctx.bank, ctx.ops, ctx.shape = bank, ops, x.shape
        ctx.save_for_backward(ids, sources)
        rows = torch.arange(len(x), device=x.device) if sources is None else sources
        return bank.apply(lambda part, span, own: ops.grouped_linear(x, part, own, rows[span]), ids)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ops, (ids, sources) = ctx.ops, ctx.saved_tensors
        rows = ctx.bank.apply(lambda part, span, own: ops.transposed_grouped_linear(grad[span], part, own), ids)
        if sources is not None:
            total = grad.new_zeros(ctx.shape, dtype=torch.promote_types(grad.dtype, torch.float32))
            rows = ops.add_choices(total, rows, total.new_ones(len(total), 1), sources)
        return rows, None, None, None, None
