"""The parameter of a float matrix that lies on disk.

To torch it is a CPU tensor, so gradients, optimizers, PEFT and state dicts work. Once anything writes to it or takes
its address, the matrix stays in memory, so that no change is lost.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from ..weights.virtual_tensor import VirtualTensor, in_memory


class DiskTensor(VirtualTensor):
    """Its `matrix` is a `DiskMatrix`."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.embedding.default and args[0].is_whole() and args[0].matrix.changed is None:
            return args[0].matrix.look_up(args[1])
        return super().__torch_dispatch__(func, types, args, kwargs)

    def rebind(self, value: Tensor) -> None:
        if isinstance(value, DiskTensor) and value.is_whole():
            matrix = value.matrix
        elif value.is_cpu:
            matrix = self.matrix.with_values(in_memory(value).detach().contiguous())
        else:
            grad, self.grad = self.grad, None
            torch.utils.swap_tensors(self, nn.Parameter(value.detach(), self.requires_grad))
            self.grad = None if grad is None else grad.to(value)
            return
        Tensor.data.__set__(self, DiskTensor(matrix))  # type: ignore[attr-defined]
        self.matrix = matrix

    def like_this(self, tensor: Tensor) -> Tensor:
        is_parameter = isinstance(self, nn.Parameter)
        return nn.Parameter(tensor, self.requires_grad) if is_parameter else tensor.requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.like_this(DiskTensor(copy.deepcopy(self.matrix, memo), self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.like_this(self.read()).__reduce_ex__(protocol)
