"""Banks: the same matrix (w1, w2 or w3) of many experts, in a form that one grouped product can take."""

import math
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from .formats import MXFP4, PackedMatrix, Shape, cpu_address

Span = slice | Tensor  # Some of a layer's sorted choices, as a range or as indices.


class Bank(Protocol):
    """Matrices of one shape that are in memory now, on the device that multiplies by them."""

    def matrix(self, index: int) -> Tensor | PackedMatrix: ...


# It gets a bank, the span of the choices whose experts are in that bank, and those experts' indices in the bank.
BankProduct = Callable[[Bank, Span, Tensor], Tensor]


class FrozenBank(Protocol):
    """Packed matrices as autograd holds them. They may have to be fetched for each product, forwards or backwards."""

    def apply(self, product: BankProduct, ids: Tensor) -> Tensor:
        """Return a row for each of the sorted expert `ids`, from one or more calls to `product`."""


class AddressTable(NamedTuple):
    """The addresses of a bank's matrices, which hold for as long as its buffers stay where they were."""

    buffer_addresses: list[int]
    matrix_addresses: array


class MatrixBank:
    """MXFP4 matrices of one shape that lie anywhere in a few byte buffers, such as mapped shards.

    The full model has a quarter of a million such matrices, so there is no object for each. Instead, `places` is int64
    `[matrices, 2, 2]`. For a matrix's codes and then its scales, it has a buffer's index and an offset in that buffer.
    If the buffers are files, `origin` has their stamps. A bank never changes: a write to an expert makes a new one.
    """

    form = MXFP4.name  # The CPU kernels choose their decoder by this.

    def __init__(
        self, shape: tuple[int, int], buffers: Sequence[Tensor], places: np.ndarray, origin: str | None = None
    ) -> None:
        self.origin = origin
        self.shape = shape
        self.buffers = buffers
        self.places = places
        self.address_table = AddressTable([], array("q"))

    @classmethod
    def of(cls, matrices: Sequence[PackedMatrix]) -> "MatrixBank":
        """Make a bank in which each matrix's codes and scales are buffers of their own."""
        buffers = [part.contiguous().view(-1) for matrix in matrices for part in (matrix.codes, matrix.scales)]
        buffer_indices = np.arange(len(buffers), dtype=np.int64).reshape(-1, 2)
        offsets = np.zeros_like(buffer_indices)
        return cls(matrices[0].shape, buffers, np.stack([buffer_indices, offsets], axis=-1))

    def __len__(self) -> int:
        return len(self.places)

    @property
    def nbytes(self) -> int:
        return len(self) * self.matrix(0).nbytes

    def matrix(self, index: int) -> PackedMatrix:
        codes_place, scales_place = self.places[index].tolist()
        codes_shape, scales_shape = MXFP4.stored_shapes(*self.shape)
        return PackedMatrix(MXFP4, self.view_at(codes_place, codes_shape), self.view_at(scales_place, scales_shape))

    def with_matrix(self, index: int, matrix: PackedMatrix) -> "MatrixBank":
        """Return a bank that has another matrix at this index, and shares the rest with this one."""
        buffers = list(self.buffers)
        places = self.places.copy()
        current = self.matrix(index)
        for part, (old, new) in enumerate([(current.codes, matrix.codes), (current.scales, matrix.scales)]):
            if new.data_ptr() != old.data_ptr():
                places[index, part] = len(buffers), 0
                buffers.append(new.view(-1))
        # The buffers that no matrix lies in any more are let go.
        used, new_indices = np.unique(places[..., 0], return_inverse=True)
        places[..., 0] = new_indices.reshape(-1, 2)
        return MatrixBank(self.shape, [buffers[buffer_index] for buffer_index in used], places)

    def view_at(self, place: Sequence[int], shape: Shape) -> Tensor:
        buffer_index, offset = place
        return self.buffers[buffer_index][offset : offset + math.prod(shape)].view(shape)

    def addresses(self) -> array:
        """Return the address of each matrix's codes and then of its scales, for a CPU kernel.

        Ask again for each product, because torch moves a buffer when it is shared with another process.
        """
        buffer_addresses = list(map(cpu_address, self.buffers))
        if buffer_addresses != self.address_table.buffer_addresses:
            buffer_indices = self.places[..., 0]
            offsets = self.places[..., 1]
            addresses = np.array(buffer_addresses, dtype=np.int64).take(buffer_indices) + offsets
            self.address_table = AddressTable(buffer_addresses, array("q", addresses.tobytes()))
        return self.address_table.matrix_addresses

    def apply(self, product: BankProduct, ids: Tensor) -> Tensor:
        """Act as a `FrozenBank`. Every matrix is at hand, so one product covers all the ids."""
        return product(self, slice(None), ids)

    def __deepcopy__(self, memo: dict[int, object]) -> "MatrixBank":
        return self  # Nothing writes to it, and a copy would pull mapped files into memory.


class StackedBank(NamedTuple):
    """MXFP4 matrices at equal distances, as in a GPU's slots. Both tensors are uint8 `[matrices, rows, bytes]`."""

    codes: Tensor
    scales: Tensor

    def matrix(self, index: int) -> PackedMatrix:
        return PackedMatrix(MXFP4, self.codes[index], self.scales[index])

    def apply(self, product: BankProduct, ids: Tensor) -> Tensor:
        """Act as a `FrozenBank`. Every matrix is at hand, so one product covers all the ids."""
        return product(self, slice(None), ids)


class FloatBank:
    """Contiguous float matrices of one shape and dtype, for the CPU kernels that take a `MatrixBank`."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.weights = weights
        self.shape = weights[0].shape
        self.form = weights[0].dtype

    @classmethod
    def of(cls, matrices: Sequence[Tensor | PackedMatrix]) -> "FloatBank | None":
        """Make a bank of these matrices, or return None if they are not all contiguous floats of one kind."""
        weights = [matrix for matrix in matrices if isinstance(matrix, Tensor) and matrix.is_contiguous()]
        kinds = {(weight.shape, weight.dtype) for weight in weights}
        if len(weights) != len(matrices) or len(kinds) != 1:
            return None
        return cls(weights)

    def __len__(self) -> int:
        return len(self.weights)

    def matrix(self, index: int) -> Tensor:
        return self.weights[index]

    def addresses(self) -> array:
        """Return addresses as `MatrixBank` does, with 0 for the scales that a float matrix lacks."""
        return array("q", [address for weight in self.weights for address in (cpu_address(weight), 0)])
