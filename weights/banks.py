"""Banks: the same matrix (w1, w2 or w3) of many experts, in a form that one grouped product can take."""

from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from .formats import MXFP4, PackedMatrix, cpu_address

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


class MatrixBank:
    """MXFP4 matrices of one shape that lie anywhere in a few byte buffers, with no object for each.

    `places[matrix, part]` is a buffer's index and an offset in it, for the codes and then the scales.
    """

    form = MXFP4.name

    def __init__(self, shape: tuple[int, int], buffers: Sequence[Tensor], places: np.ndarray) -> None:
        self.shape, self.buffers, self.places = shape, buffers, places
        self.known_addresses: tuple[list[int], array] = [], array("q")

    @classmethod
    def of(cls, matrices: Sequence[PackedMatrix]) -> "MatrixBank":
        buffers = [part.contiguous().view(-1) for matrix in matrices for part in (matrix.codes, matrix.scales)]
        places = np.zeros((len(matrices), 2, 2), dtype=np.int64)
        places[..., 0] = np.arange(len(buffers)).reshape(-1, 2)
        return cls(matrices[0].shape, buffers, places)

    @property
    def nbytes(self) -> int:
        return len(self) * self.matrix(0).nbytes

    def addresses(self) -> array:
        """Of each matrix's codes and scales, for now: torch moves a buffer that is shared with another process."""
        starts = list(map(cpu_address, self.buffers))
        if starts != self.known_addresses[0]:
            table = np.array(starts, dtype=np.int64).take(self.places[..., 0]) + self.places[..., 1]
            self.known_addresses = starts, array("q", table.tobytes())
        return self.known_addresses[1]

    def __len__(self) -> int:
        return len(self.places)

    def matrix(self, index: int) -> PackedMatrix:
        parts = zip(self.places[index].tolist(), MXFP4.tensors(*self.shape).values(), strict=True)
        views = (self.buffers[buffer][at:][: shape[0] * shape[1]].view(shape) for (buffer, at), (_, shape) in parts)
        return PackedMatrix(MXFP4, *views)

    def apply(self, product: BankProduct, ids: Tensor) -> Tensor:
        """The rows of `product(bank, span of the ids, ids into that bank)`. A bank on disk calls it several times."""
        return product(self, slice(None), ids)

    def __deepcopy__(self, memo: dict[int, object]) -> "MatrixBank":
        return self  # as for a PackedMatrix


class StackedBank(NamedTuple):
    """MXFP4 matrices at equal distances, as in a card's slots. Both tensors are `[matrices, rows, bytes]`."""

    codes: Tensor
    scales: Tensor

    def matrix(self, index: int) -> PackedMatrix:
        return PackedMatrix(MXFP4, self.codes[index], self.scales[index])

    def apply(self, product: BankProduct, ids: Tensor) -> Tensor:
        return product(self, slice(None), ids)


class FloatBank:
    """Contiguous float matrices of one shape and dtype, for the kernels that take a `MatrixBank`."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.weights, self.shape, self.form = weights, weights[0].shape, weights[0].dtype

    @classmethod
    def of(cls, matrices: Sequence[Tensor | PackedMatrix]) -> "FloatBank | None":
        weights = [x for x in matrices if isinstance(x, Tensor) and x.is_contiguous()]
        alike = len(weights) == len(matrices) and len({(x.shape, x.dtype) for x in weights}) == 1
        return cls(weights) if alike else None

    def addresses(self) -> array:
        return array("q", [address for weight in self.weights for address in (cpu_address(weight), 0)])

    def matrix(self, index: int) -> Tensor:
        return self.weights[index]

    def __len__(self) -> int:
        return len(self.weights)
