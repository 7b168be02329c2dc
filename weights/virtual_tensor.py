"""A tensor that stands for a matrix held in another form. Each op that reads it gets the rows that it needs."""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten


class Source(Protocol):
    shape: Any
    form: Any  # the dtype
    device: torch.device

    def rows(self, start: int, end: int) -> Tensor: ...

    def materialize(self) -> Tensor:
        """The whole matrix, in memory that keeps what is written to it."""


class VirtualTensor(Tensor):
    """The whole matrix, or a view of it with the layout of `like`."""

    matrix: Any
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, matrix: Source, like: Tensor | None = None) -> Any:
        like = torch.empty(matrix.shape, dtype=matrix.form, device="meta") if like is None else like
        layout: Any = {"strides": like.stride(), "storage_offset": like.storage_offset()}
        tensor = Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=matrix.device, **layout)
        tensor.matrix = matrix
        return tensor

    def __init__(self, matrix: Source, like: Tensor | None = None) -> None:
        super().__init__()

    def view_of(self, rows: Tensor, skipped: int = 0) -> Tensor:
        elements = rows.view(-1).view(self.dtype)
        offset = elements.storage_offset() + self.storage_offset() - skipped
        return elements.as_strided(self.shape, self.stride(), offset)

    def read(self) -> Tensor:
        if not self.numel():
            return torch.empty(self.shape, dtype=self.dtype, device=self.device)
        width = self.matrix.shape[-1] * self.matrix.form.itemsize // self.dtype.itemsize
        first = int(self.storage_offset())
        last = first + sum((size - 1) * stride for size, stride in zip(self.shape, self.stride(), strict=True))
        return self.view_of(self.matrix.rows(first // width, last // width + 1), first - first % width)

    def materialize(self) -> Tensor:
        return self.view_of(self.matrix.materialize())

    def on_meta(self) -> Tensor:
        return self.view_of(torch.empty(self.matrix.shape, dtype=self.matrix.form, device="meta"))

    def is_whole(self) -> bool:
        return self.shape == self.matrix.shape and self.is_contiguous() and self.dtype == self.matrix.form

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        # Under inference_mode, ops such as `to` arrive whole, and claim to be views whether or not they copy.
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd"):
            return func.decompose(*args, **kwargs)
        if isinstance(first, VirtualTensor):
            if func.is_view:
                views = func(first.on_meta(), *args[1:], **kwargs)
                with torch.inference_mode(first.is_inference()):
                    return tree_map_only(Tensor, lambda view: type(first)(first.matrix, view), views)
            if func is aten._to_copy.default and kwargs.get("device") == torch.device("meta"):
                return func(first.on_meta(), **kwargs)
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(argument.name) for argument in func._schema.arguments if argument.is_write]
        for tensor in tree_leaves(written):
            if isinstance(tensor, VirtualTensor):
                tensor.materialize()
        args, kwargs = tree_map_only(VirtualTensor, VirtualTensor.read, (args, kwargs))
        result = func(*args, **kwargs)
        return written[0] if len(written) == 1 and isinstance(written[0], VirtualTensor) else result

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return type(self)(self.matrix, self)

    @data.setter
    def data(self, value: Tensor) -> None:
        self.rebind(value)

    def rebind(self, value: Tensor) -> None:
        self.data.copy_(value)

    def data_ptr(self) -> int:
        return self.materialize().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.materialize().untyped_storage()

    def numpy(self, **options: Any) -> Any:
        return self.materialize().numpy(**options)

    def tolist(self) -> Any:
        return self.read().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(size={tuple(self.shape)}, dtype={self.dtype})"


def in_memory(tensor: Tensor) -> Tensor:
    """An ordinary tensor with the same values, for reading."""
    return tensor.read() if isinstance(tensor, VirtualTensor) else tensor
