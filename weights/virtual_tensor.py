"""A tensor that stands for a matrix held in another form, such as packed codes or bytes on disk.

It has a shape, a dtype and a device, but no memory. An op that reads it gets just the rows that it needs, and a view of
it is virtual too. An op that writes to it, or anything that takes its address, first has the matrix put in memory.
"""

from collections.abc import Sequence
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from ..internals.torch import (
    DISABLED_TORCH_FUNCTION,
    TO_COPY,
    OpOverload,
    is_composite,
    make_wrapper_subclass,
    refuse_raw_writes,
    tree_leaves,
    tree_map_only,
    written_arguments,
)

# Their results are views, although their schemas do not say so.
UNDECLARED_VIEWS = (torch.ops.aten.unsafe_split, torch.ops.aten.unsafe_split_with_sizes)


class RowSource(Protocol):
    """The matrix behind a `VirtualTensor`."""

    form: Any  # Behind a tensor, this is its dtype. Elsewhere, a `DiskMatrix` may have a packed format here.
    device: torch.device

    @property
    def shape(self) -> tuple[int, ...]: ...

    def rows(self, start: int, end: int) -> Tensor:
        """Return contiguous `[end - start, columns]`. They are only read, unless the matrix has been materialized."""

    def materialize(self) -> Tensor:
        """Return the whole matrix, in memory that keeps what is written to it, or raise if it cannot be written to."""


class VirtualTensor(Tensor):
    """The whole of `matrix`, or the view of it that has the shape, strides, offset and dtype of `like`."""

    matrix: RowSource
    __torch_function__ = DISABLED_TORCH_FUNCTION

    @staticmethod
    def __new__(cls: type[Self], matrix: RowSource, like: Tensor | None = None) -> Self:
        if like is None:
            like = meta_matrix(matrix)
        tensor = make_wrapper_subclass(
            cls,
            like.shape,
            strides=like.stride(),
            storage_offset=like.storage_offset(),
            dtype=like.dtype,
            device=matrix.device,
        )
        refuse_raw_writes(tensor)
        tensor.matrix = matrix
        return tensor

    def __init__(self, matrix: RowSource, like: Tensor | None = None) -> None:
        super().__init__()

    def is_whole(self) -> bool:
        """Tell whether this is the matrix as it is, and not a part, a transpose or another view of it."""
        return self.shape == self.matrix.shape and self.is_contiguous() and self.dtype == self.matrix.form

    def holds(self, values: Tensor) -> bool:
        """Tell whether this tensor has these values already, so that copying them into it would change nothing."""
        if values.shape != self.shape or values.is_meta:
            return False
        return torch.equal(self.read(), in_memory(values).to(self.device, self.dtype))

    # Ordinary tensors with this one's layout

    def read(self) -> Tensor:
        """Return the values, from no more rows of the matrix than this view spans."""
        if not self.numel():
            return torch.empty(self.shape, dtype=self.dtype, device=self.device)
        # These count elements of this view's dtype, which need not be the matrix's.
        row_length = self.matrix.shape[-1] * self.matrix.form.itemsize // self.dtype.itemsize
        first = int(self.storage_offset())
        last = first + sum((size - 1) * stride for size, stride in zip(self.shape, self.stride(), strict=True))
        start_row = first // row_length
        end_row = last // row_length + 1
        return self.view_of(self.matrix.rows(start_row, end_row), skipped_elements=start_row * row_length)

    def materialize(self) -> Tensor:
        """Return the values in memory that keeps what is written to it."""
        return self.view_of(self.matrix.materialize())

    def on_meta(self) -> Tensor:
        """Return just the layout, on the meta device."""
        return self.view_of(meta_matrix(self.matrix))

    def view_of(self, rows: Tensor, skipped_elements: int = 0) -> Tensor:
        """Lay this view over some of the matrix's rows, which begin `skipped_elements` into it."""
        elements = rows.view(-1).view(self.dtype)
        offset = elements.storage_offset() + self.storage_offset() - skipped_elements
        return elements.as_strided(self.shape, self.stride(), offset)

    # torch's ops

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # Under inference_mode, ops such as `to` arrive whole, and claim to be views whether or not they copy.
        if is_composite(func):
            return func.decompose(*args, **kwargs)

        # Views and moves to the meta device need no values.
        first, *others = args
        if isinstance(first, VirtualTensor):
            if func.is_view or func.overloadpacket in UNDECLARED_VIEWS:
                views = func(first.on_meta(), *others, **kwargs)
                with torch.inference_mode(first.is_inference()):
                    return tree_map_only(Tensor, lambda view: type(first)(first.matrix, view), views)
            if func is TO_COPY and kwargs.get("device") == torch.device("meta"):
                return func(first.on_meta(), **kwargs)

        if torch.Tag.inplace_view in func.tags and func is not torch.ops.aten.detach_.default:
            raise ValueError(f"{func} does not work with weights that are packed or on disk. Clone the tensor first")
        # Restoring a checkpoint writes to every weight, and those that it leaves equal can stay where they are.
        if func is torch.ops.aten.copy_.default and isinstance(first, VirtualTensor) and first.holds(others[0]):
            return first

        # Once a matrix is materialized, `read` gives views of its memory, so the op's writes last.
        written = written_arguments(func, args, kwargs)
        for tensor in tree_leaves(written):
            if isinstance(tensor, VirtualTensor):
                tensor.materialize()
        plain_args, plain_kwargs = tree_map_only(VirtualTensor, VirtualTensor.read, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        if len(written) == 1 and isinstance(written[0], VirtualTensor):
            return written[0]  # An op that works in place returns the very tensor that it was given.
        return result

    # What does not go through `__torch_dispatch__`

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return type(self)(self.matrix, self)

    @data.setter
    def data(self, value: Tensor) -> None:
        self.set_data(value)

    def set_data(self, value: Tensor) -> None:
        """Do `self.data = value`. This class can only treat that as a write."""
        self.data.copy_(value)

    def data_ptr(self) -> int:
        return self.materialize().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.materialize().untyped_storage()

    def numpy(self, **options: bool) -> np.ndarray:
        return self.materialize().numpy(**options)

    def __dlpack__(self, **options: Any) -> Any:
        return self.materialize().__dlpack__(**options)

    def tolist(self) -> Any:
        return self.read().tolist()

    def __repr__(self, *, tensor_contents: str | None = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(size={tuple(self.shape)}, dtype={self.dtype})"


def meta_matrix(matrix: RowSource) -> Tensor:
    return torch.empty(matrix.shape, dtype=matrix.form, device="meta")


def in_memory(tensor: Tensor) -> Tensor:
    """Return an ordinary tensor with the same values, for reading."""
    return tensor.read() if isinstance(tensor, VirtualTensor) else tensor
