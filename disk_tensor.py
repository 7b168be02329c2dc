"""The parameter of a float matrix that lies on disk.

To torch it is a CPU tensor, so gradients, optimizers, PEFT and state dicts work. An op that reads it maps the file for
that op. Once anything writes to it or takes its address, the matrix stays in memory, so that no change is lost.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from .disk_matrix import DiskMatrix

aten = torch.ops.aten


class DiskTensor(Tensor):
    """A whole matrix, or a view of one."""

    matrix: DiskMatrix
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, matrix: DiskMatrix, like: Tensor) -> "DiskTensor":
        layout = {"strides": like.stride(), "storage_offset": like.storage_offset()}
        tensor = Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=torch.device("cpu"), **layout)  # type: ignore[arg-type]
        tensor.matrix = matrix
        return tensor

    def __init__(self, matrix: DiskMatrix, like: Tensor) -> None:
        super().__init__()

    def view_of(self, whole: Tensor) -> Tensor:
        elements = whole.view(-1).view(self.dtype)
        return elements.as_strided(self.shape, self.stride(), elements.storage_offset() + self.storage_offset())

    def read(self) -> Tensor:
        return self.view_of(self.matrix.whole())

    def hold(self) -> Tensor:
        return self.view_of(self.matrix.hold())

    def on_meta(self) -> Tensor:
        form: Any = self.matrix.form
        return self.view_of(torch.empty(self.matrix.shape, dtype=form, device="meta"))

    def is_whole(self) -> bool:
        return self.shape == self.matrix.shape and self.is_contiguous() and self.dtype == self.matrix.form

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        # Under inference_mode, ops such as `to` arrive whole, and claim to be views whether or not they copy.
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd"):
            return func.decompose(*args, **kwargs)
        if isinstance(first, cls):
            if func.is_view:
                views = func(first.on_meta(), *args[1:], **kwargs)
                with torch.inference_mode(first.is_inference()):
                    return tree_map_only(Tensor, lambda view: cls(first.matrix, view), views)
            if func is aten._to_copy.default and kwargs.get("device") == torch.device("meta"):
                return func(first.on_meta(), **kwargs)
            if func is aten.embedding.default and first.is_whole() and first.matrix.changed is None:
                return first.matrix.look_up(args[1])
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(argument.name) for argument in func._schema.arguments if argument.is_write]
        for tensor in tree_leaves(written):
            if isinstance(tensor, cls):
                tensor.hold()
        args, kwargs = tree_map_only(cls, cls.read, (args, kwargs))
        result = func(*args, **kwargs)
        return written[0] if len(written) == 1 and isinstance(written[0], cls) else result

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        with torch.no_grad():
            return DiskTensor(self.matrix, self)

    @data.setter
    def data(self, value: Tensor) -> None:
        if isinstance(value, DiskTensor) and value.is_whole():
            matrix = value.matrix
        elif value.is_cpu:
            matrix = self.matrix.with_values(in_memory(value).detach().contiguous())
        else:
            grad, self.grad = self.grad, None
            torch.utils.swap_tensors(self, nn.Parameter(value.detach(), self.requires_grad))
            self.grad = None if grad is None else grad.to(value)
            return
        Tensor.data.__set__(self, DiskTensor(matrix, torch.empty(value.shape, dtype=value.dtype, device="meta")))  # type: ignore[attr-defined]
        self.matrix = matrix

    def data_ptr(self) -> int:
        return self.hold().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.hold().untyped_storage()

    def numpy(self, **options: Any) -> Any:
        return self.hold().numpy(**options)

    def tolist(self) -> Any:
        return self.read().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"DiskTensor(size={tuple(self.shape)}, dtype={self.dtype}, file={self.matrix.entries[0].path!r})"

    def like_this(self, tensor: Tensor) -> Tensor:
        is_parameter = isinstance(self, nn.Parameter)
        return nn.Parameter(tensor, self.requires_grad) if is_parameter else tensor.requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.like_this(DiskTensor(copy.deepcopy(self.matrix, memo), self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.like_this(self.read()).__reduce_ex__(protocol)


def in_memory(tensor: Tensor) -> Tensor:
    """An ordinary tensor with the same values, for reading."""
    return tensor.read() if isinstance(tensor, DiskTensor) else tensor
