"""The weights that the products take, and how a worker is told where they lie.

A worker gets a table of 64-bit addresses `[matrices, 2]`, with those of each matrix's codes and scales. The table does
not keep the matrices alive, so the caller must hold them until the launch returns.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .cpu_formats import FORMAT_IDS
from .cpu_vectors import FEATURES

# These are the fields of a matrix's entry in the table.
CODES, SCALES = range(2)
ENTRY_BYTES = 16

HAS_AMX = "amx-bf16" in FEATURES
MIN_AMX_TOKENS = 32


class NamedFormat(Protocol):
    """A packed format, of which the kernels need only the name."""

    @property
    def name(self) -> str: ...


class PackedWeight(Protocol):
    """What the kernels need of a `PackedMatrix`."""

    @property
    def format(self) -> NamedFormat: ...

    @property
    def shape(self) -> tuple[int, int]: ...

    def addresses(self) -> tuple[int, int]: ...


class WeightBank(Protocol):
    """What the kernels need of a `MatrixBank` or a `FloatBank`: the same matrix of many experts."""

    form: torch.dtype | str
    shape: Sequence[int]

    def addresses(self) -> array: ...

    def __len__(self) -> int: ...


Weight = Tensor | PackedWeight


class Matrices(NamedTuple):
    """One or more matrices of the same format and shape, with their table of addresses."""

    format_id: int
    rows: int
    columns: int
    addresses: array


def contiguous_weight(weight: Weight) -> Weight:
    return weight.contiguous() if isinstance(weight, Tensor) else weight


def describe_weight(weight: Weight) -> Matrices:
    """Describe one matrix, which must be contiguous."""
    rows, columns = weight.shape
    if isinstance(weight, Tensor):
        return Matrices(FORMAT_IDS[weight.dtype], rows, columns, array("q", (weight.data_ptr(), 0)))
    return Matrices(FORMAT_IDS[weight.format.name], rows, columns, array("q", weight.addresses()))


def describe_bank(bank: WeightBank) -> Matrices:
    rows, columns = bank.shape
    return Matrices(FORMAT_IDS[bank.form], rows, columns, bank.addresses())


def suits_amx(x: Tensor, weight: Weight) -> bool:
    """Tell whether to leave a product to torch, which uses Intel's matrix unit. Vector code cannot match that."""
    if not HAS_AMX or x.numel() < MIN_AMX_TOKENS * x.shape[-1]:
        return False
    return isinstance(weight, Tensor) and x.dtype == weight.dtype == torch.bfloat16
