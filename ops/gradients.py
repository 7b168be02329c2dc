"""How gradients pass through kernels and packed matrices."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..internals.torch import TreeSpec, tree_flatten, tree_leaves, tree_unflatten
from ..weights.banks import Bank, FrozenBank, Span
from ..weights.formats import PackedMatrix
from .backends import KERNEL_DTYPES, Op


class CpuKernel(NamedTuple):
    """One row of the CPU back end's table."""

    forward: Op
    trains: bool = False  # It also takes the calls that need gradients, through `KernelFunction`.
    backward: Op | None = None  # It maps `(grads, *arguments)` to the gradients of the first arguments.
    overwrites: int | None = None  # The index of the argument that `forward` writes its result over.
    dtypes: tuple[torch.dtype, ...] = KERNEL_DTYPES


class ProductOps(Protocol):
    """The part of `Ops` that the gradient of a product is built from."""

    def linear(self, x: Tensor, weight: Tensor | PackedMatrix) -> Tensor: ...

    def transposed_linear(self, grad: Tensor, weight: Tensor | PackedMatrix) -> Tensor: ...

    def grouped_linear(self, x: Tensor, bank: Bank, expert_ids: Tensor, token_ids: Tensor | None) -> Tensor: ...

    def transposed_grouped_linear(self, grad: Tensor, bank: Bank, expert_ids: Tensor) -> Tensor: ...

    def add_choices(self, total: Tensor, outputs: Tensor, weights: Tensor, order: Tensor) -> Tensor: ...


def with_gradients(op: Op, kernel: CpuKernel, *arguments: Any) -> Any:
    """Run a kernel so that autograd can follow it, also into arguments that are lists of tensors."""
    leaves, structure = tree_flatten(arguments)
    return KernelFunction.apply(op, kernel, structure, *leaves)


class KernelFunction(torch.autograd.Function):
    """An op on its kernel, which saves only its inputs.

    Without a backward kernel, or for second derivatives, the backward pass runs the reference again.
    """

    @staticmethod
    def forward(ctx: Any, op: Op, kernel: CpuKernel, structure: TreeSpec, *leaves: Any) -> Any:
        ctx.op = op
        ctx.kernel = kernel
        ctx.structure = structure
        ctx.constants = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        ctx.save_for_backward(*(leaf if isinstance(leaf, Tensor) else None for leaf in leaves))
        return kernel.forward(*protected_arguments(kernel, structure, leaves))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = zip(ctx.saved_tensors, ctx.constants, strict=True)
        leaves = [constant if tensor is None else tensor for tensor, constant in saved]
        needs_grad = ctx.needs_input_grad[3:]
        wanted = [index for index, is_needed in enumerate(needs_grad) if is_needed]
        for_second_derivative = torch.is_grad_enabled()

        if ctx.kernel.backward is not None and not for_second_derivative:
            found = dict(enumerate(ctx.kernel.backward(grads, *tree_unflatten(leaves, ctx.structure))))
        else:
            with torch.enable_grad():
                for index in wanted:  # A view keeps apart the gradients of a tensor that is passed twice.
                    leaves[index] = leaves[index].view_as(leaves[index])
                outputs = tree_leaves(ctx.op(*protected_arguments(ctx.kernel, ctx.structure, leaves)))
            differentiable = [index for index, output in enumerate(outputs) if output.requires_grad]
            input_grads = torch.autograd.grad(
                [outputs[index] for index in differentiable],
                [leaves[index] for index in wanted],
                [grads[index] for index in differentiable],
                create_graph=for_second_derivative,
                allow_unused=True,
            )
            found = dict(zip(wanted, input_grads, strict=True))
        return None, None, None, *(found[index] if index in wanted else None for index in range(len(leaves)))


def protected_arguments(kernel: CpuKernel, structure: TreeSpec, leaves: Sequence[Any]) -> list[Any]:
    """Rebuild an op's arguments, with a copy of the one that it writes to, since the backward pass needs that one."""
    arguments = list(tree_unflatten(leaves, structure))
    if kernel.overwrites is not None:
        arguments[kernel.overwrites] = arguments[kernel.overwrites].clone()
    return arguments


def weight_gradient(ops: ProductOps, grad: Tensor, x: Tensor) -> Tensor:
    """Return the gradient `[out, in]` of a projection's weight, from `grad [..., out]` and its input `x [..., in]`."""
    grad = grad.reshape(-1, grad.shape[-1])
    x = x.reshape(-1, x.shape[-1]).to(grad.dtype)
    # For a narrow input, as that of LoRA's second matrix, transposing the result costs less than transposing `grad`.
    if x.shape[1] * 8 < min(grad.shape):
        return ops.transposed_linear(x.T, grad).T
    return ops.transposed_linear(grad.T, x)


class Product(torch.autograd.Function):
    """`linear`, with a float or a packed matrix. No decoded weight is saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | PackedMatrix, ops: ProductOps) -> Tensor:
        _, weight_needs_grad, _ = ctx.needs_input_grad
        ctx.ops = ops
        if isinstance(weight, Tensor):
            ctx.packed = None
            ctx.save_for_backward(x if weight_needs_grad else None, weight)
        else:
            ctx.packed = weight
            ctx.save_for_backward(None, None)
        return ops.linear(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_needs_grad, weight_needs_grad, _ = ctx.needs_input_grad
        x, weight = ctx.saved_tensors
        grad_x = ctx.ops.transposed_linear(grad, ctx.packed or weight) if x_needs_grad else None
        grad_weight = weight_gradient(ctx.ops, grad, x) if weight_needs_grad else None
        return grad_x, grad_weight, None


class ExpertProduct(torch.autograd.Function):
    """`grouped_linear` with frozen experts. Each direction asks the bank, which may have to fetch them again."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bank: FrozenBank, expert_ids: Tensor, token_ids: Tensor | None, ops: ProductOps
    ) -> Tensor:
        ctx.bank = bank
        ctx.ops = ops
        ctx.input_shape = x.shape
        ctx.save_for_backward(expert_ids, token_ids)
        rows = torch.arange(len(x), device=x.device) if token_ids is None else token_ids

        def multiply(present: Bank, span: Span, ids: Tensor) -> Tensor:
            return ops.grouped_linear(x, present, ids, rows[span])

        return bank.apply(multiply, expert_ids)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        expert_ids, token_ids = ctx.saved_tensors

        def multiply(present: Bank, span: Span, ids: Tensor) -> Tensor:
            return ctx.ops.transposed_grouped_linear(grad[span], present, ids)

        grad_x = ctx.bank.apply(multiply, expert_ids)
        if token_ids is not None:  # A token's gradient is the sum over its choices.
            total = grad.new_zeros(ctx.input_shape, dtype=torch.promote_types(grad.dtype, torch.float32))
            grad_x = ctx.ops.add_choices(total, grad_x, total.new_ones(len(total), 1), token_ids)
        return grad_x, None, None, None, None
