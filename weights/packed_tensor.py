"""The tensors that a state dict has for packed matrices.

A packed matrix lies in a read-only mapping of a whole shard, and copies of a model share it. Plain views of it would
end the process at a write, and savers would take them for tied weights, since they have one storage. So each gets a
storage of its own, and a write first gives the module a private copy of that one tensor.
"""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn, Protocol, Self, SupportsIndex

import numpy as np
import torch
from torch import Tensor

from ..internals.torch import OpOverload
from .formats import Format, PackedMatrix, Shape, as_bytes
from .mappings import check_shard_of
from .virtual_tensor import VirtualTensor

PARTS = ("codes", "scales")  # These fields of a `PackedMatrix` are in the order of its tensors in a checkpoint.


class MatrixHolder(Protocol):
    """The place of one packed matrix in a module."""

    def get(self) -> PackedMatrix: ...

    def replace(self, matrix: PackedMatrix) -> None: ...


class PackedPart:
    """The codes or the scales of a holder's matrix, as a checkpoint has them. It is a `PackedTensor`'s `RowSource`."""

    def __init__(self, holder: MatrixHolder, part: str, form: torch.dtype, shape: Shape, device: torch.device) -> None:
        self.holder = holder
        self.part = part
        self.form = form
        self.shape = shape
        self.device = device
        # These are the bytes that were last read, and their values. They keep an address that was given out good.
        self.last_read: tuple[Tensor, Tensor] | None = None

    def values(self) -> Tensor:
        """Return the module's current tensor, with a storage that holds nothing else. It is only for reading."""
        data: Tensor = getattr(self.holder.get(), self.part)
        check_shard_of(data)
        if self.last_read is None or self.last_read[0].data_ptr() != data.data_ptr():
            start = data.storage_offset()
            storage = data.untyped_storage()[start : start + data.nbytes]
            if data.data_ptr() % self.form.itemsize:  # torch needs aligned elements.
                storage = storage.clone()
            with torch.inference_mode(False):
                values = torch.empty(0, dtype=self.form, device=self.device).set_(storage).view(self.shape)
            self.last_read = data, values
        return self.last_read[1]

    def rows(self, start: int, end: int) -> Tensor:
        return self.values().view(-1, self.shape[-1])[start:end]

    def materialize(self) -> Tensor:
        # Each write gets a new copy, since a copy of the model or a backward pass may hold the last one by now.
        with torch.inference_mode(False):
            values = self.values().clone()
            matrix = self.holder.get()
            parts = {"codes": matrix.codes, "scales": matrix.scales} | {self.part: as_bytes(values)}
            self.holder.replace(PackedMatrix(matrix.format, **parts))
        return self.values()


class ReadOnlyStorage(torch.UntypedStorage):
    """The storage of a `PackedTensor`, which savers look at."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return torch.UntypedStorage(*args, **kwargs)  # torch makes a copy of a storage by calling its class.

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("The storage of packed weights is read-only. Write to the tensor itself, as with copy_")

    fill_ = copy_ = byteswap = __setitem__ = refuse


class PackedTensor(VirtualTensor):
    """A `VirtualTensor` for a `PackedPart`. Only torch's ops can write to it, so taking its address copies nothing."""

    matrix: PackedPart

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.aten.copy_.default:
            target, source, *_ = args
            # An average of two models would cut its floats off to bytes, and so ruin the weights in silence.
            if target.dtype == torch.uint8 and source.is_floating_point():
                raise ValueError(
                    "This tensor holds the codes of packed weights, and floats cannot be written to it. "
                    "Such weights are frozen, so skip the tensors for which is_floating_point() is false"
                )
        return super().__torch_dispatch__(func, types, args, kwargs)

    def read(self) -> Tensor:
        """Return an ordinary tensor on the module's own bytes, which nothing may write to."""
        values = self.matrix.values()
        return values if self.is_whole() else self.view_of(values)

    def data_ptr(self) -> int:
        return self.read().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        storage = self.matrix.values().untyped_storage()
        storage.__class__ = ReadOnlyStorage
        return storage

    def numpy(self, **options: bool) -> np.ndarray:
        array = self.clone().numpy(**options)  # `torch.from_numpy` would not heed the flag.
        array.flags.writeable = False
        return array

    def refuse_alias(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("The memory of packed weights cannot be shared. Clone the tensor first")

    storage = __dlpack__ = refuse_alias

    def __copy__(self) -> Self:
        return type(self)(self.matrix, self)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickle the values, as an ordinary tensor."""
        return self.read().__reduce_ex__(protocol)


def state_tensors(holder: MatrixHolder, format: Format, shape: Shape, device: torch.device) -> dict[str, Tensor]:
    """Return a matrix's codes and scales for a state dict, under the suffixes of their names."""
    specs = format.tensor_specs(*shape)
    return {
        suffix: PackedTensor(PackedPart(holder, part, dtype, stored_shape, device))
        for part, (suffix, (dtype, stored_shape)) in zip(PARTS, specs.items(), strict=True)
    }


def as_attributes(tensors: Mapping[str, Tensor], name: str) -> Tensor | SimpleNamespace:
    """Return the tensor with this dotted name, or an object whose attributes lead to those whose names start with it.

    torch.distributed.checkpoint follows each name in a state dict from the model, attribute by attribute.
    """
    if name in tensors:
        return tensors[name]
    prefix = f"{name}."
    below = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
    children = {key.partition(".")[0] for key in below}
    return SimpleNamespace(**{child: as_attributes(below, child) for child in children})
