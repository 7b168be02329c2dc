"""The parameter of a float matrix that lies on disk.

To torch it is a CPU tensor, so gradients, optimizers, PEFT and state dicts work. Once anything writes to it or takes
its address, the matrix stays in memory, so that no change is lost.
"""

import copy
from collections.abc import Sequence
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn

from ..internals.torch import OpOverload
from ..weights.virtual_tensor import VirtualTensor, in_memory
from .disk_matrix import DiskMatrix


class DiskTensor(VirtualTensor):
    """A `VirtualTensor` for a `DiskMatrix`, which can also be cast, moved, copied and pickled."""

    matrix: DiskMatrix

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.aten.embedding.default:  # It needs only a few scattered rows of its argument.
            weight, token_ids, *_ = args
            if weight.is_whole() and weight.matrix.materialized is None:
                return weight.matrix.look_up(token_ids)
        return super().__torch_dispatch__(func, types, args, kwargs)

    def set_data(self, value: Tensor) -> None:
        """Do `self.data = value`, as a module's `to` does. The value may have another shape, dtype or device."""
        if isinstance(value, DiskTensor) and value.is_whole():
            self.set_matrix(value.matrix)
        elif value.is_cpu:
            self.set_matrix(self.matrix.with_values(in_memory(value).detach().contiguous()))
        else:
            self.become_parameter(value)

    def set_matrix(self, matrix: DiskMatrix) -> None:
        # torch's own setter takes over the new shape and dtype.
        Tensor.data.__set__(self, DiskTensor(matrix))  # type: ignore[attr-defined]
        self.matrix = matrix

    def become_parameter(self, value: Tensor) -> None:
        """Turn this very object into an ordinary parameter on another device, and take its gradient along."""
        grad = self.grad
        self.grad = None
        torch.utils.swap_tensors(self, nn.Parameter(value.detach(), self.requires_grad))
        self.grad = None if grad is None else grad.to(value)

    def with_same_role(self, tensor: Tensor) -> Tensor:
        """Make a tensor a parameter if this is one, and have it need gradients if this does."""
        if isinstance(self, nn.Parameter):
            return nn.Parameter(tensor, self.requires_grad)
        return tensor.requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.with_same_role(DiskTensor(copy.deepcopy(self.matrix, memo), self))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickle the values, as an ordinary tensor that needs no files."""
        return self.with_same_role(self.read()).__reduce_ex__(protocol)
