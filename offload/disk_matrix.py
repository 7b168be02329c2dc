"""Projections and embeddings that lie on disk, and are read a slab of rows at a time."""

import copy
import itertools
import mmap
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops.backends import needs_gradients
from ..ops.dispatch import Ops
from ..ops.gradients import weight_gradient
from ..weights.formats import Format, PackedMatrix
from ..weights.headers import DTYPES, StoredTensor
from .direct_reads import ShardFile
from .disk_slots import Block, Extent, ReadAhead, Slot, SlotRing, room_for

SLAB_BYTES = 32 << 20
ROWS_AT_A_TIME = 64


def row_bytes(entry: StoredTensor) -> int:
    return entry.nbytes // entry.shape[0]


def slab_rows(entries: Sequence[StoredTensor]) -> int:
    """Slabs of about equal height. `entries` are a float matrix, or codes and scales."""
    count = -(-sum(entry.nbytes for entry in entries) // SLAB_BYTES)
    return -(-entries[0].shape[0] // count)


def slot_size(entries: Sequence[StoredTensor]) -> int:
    return room_for(slab_rows(entries) * sum(map(row_bytes, entries)), len(entries))


class DiskMatrix:
    """`form` is a packed format, or the dtype that a float matrix is used in."""

    device = torch.device("cpu")

    def __init__(
        self,
        entries: Sequence[StoredTensor],
        shards: Sequence[ShardFile],
        form: Format | torch.dtype,
        ring: SlotRing,
        kept: int = 0,
    ) -> None:
        """The first `kept` slabs stay in memory once they are read."""
        self.entries, self.shards, self.form, self.ring = entries, shards, form, ring
        self.shape = entries[0].shape  # as stored
        rows, height = entries[0].shape[0], slab_rows(entries)
        self.blocks = [
            Block(self.extents(top, min(height, rows - top)), Slot(slot_size(entries)) if index < kept else None)
            for index, top in enumerate(range(0, rows, height))
        ]
        self.following: list[Block] = []  # what the model reads next
        self.changed: Tensor | None = None  # takes the file's place once it may have been written to

    def extents(self, top: int, height: int) -> list[Extent]:
        parts = zip(self.shards, self.entries, map(row_bytes, self.entries), strict=True)
        return [Extent(shard, entry.start + top * width, height * width) for shard, entry, width in parts]

    def rows_in(self, slot: Slot) -> Any:
        parts = [slot.part(index).view(-1, row_bytes(entry)) for index, entry in enumerate(self.entries)]
        return PackedMatrix(self.form, *parts) if isinstance(self.form, Format) else self.floats(parts[0])

    def floats(self, data: Tensor) -> Tensor:
        stored = DTYPES[self.entries[0].dtype]
        assert isinstance(self.form, torch.dtype)
        data = data.clone() if data.data_ptr() % stored.itemsize else data  # torch needs aligned elements
        return data.view(stored).to(self.form)

    def slabs(self, read_on: bool = False) -> Iterator[Any]:
        """Use it within a turn of the reader, and each slab before asking for the next."""
        if self.changed is not None:
            yield self.changed
            return
        ring = self.ring if self.ring.slots else SlotRing(self.ring.reader, 2, slot_size(self.entries))
        stream = ReadAhead(ring, self.blocks + self.following if read_on else self.blocks)
        for _ in self.blocks:
            yield self.rows_in(*stream.take())
        stream.give_back()

    def rows(self, start: int, end: int) -> Tensor:
        """Of a float matrix, mapped copy-on-write where they need no conversion."""
        if self.changed is not None:
            return self.changed.view(-1, self.shape[-1])[start:end]
        ((shard, first, size),) = self.extents(start, end - start)
        view = shard.mappings.map(
            shard.handle, self.entries[0]._replace(start=first, end=first + size), mmap.ACCESS_COPY
        )
        return self.floats(torch.frombuffer(view, dtype=torch.uint8))

    def materialize(self) -> Tensor:
        if self.changed is None:
            with torch.inference_mode(False):  # it may be trained later
                self.changed = self.load()
        return self.changed

    def with_values(self, values: Tensor | None) -> "DiskMatrix":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), changed=values)
        if values is not None:
            twin.form, twin.shape = values.dtype, values.shape
        return twin

    def load(self) -> Tensor:
        """A float matrix in memory, with no more than a slab besides."""
        assert isinstance(self.form, torch.dtype)
        result, top = torch.empty(self.entries[0].shape, dtype=self.form, device="cpu"), 0
        with self.ring.reader.read_scope():
            for slab in self.slabs():
                result.view(len(result), -1)[top : (top := top + len(slab))] = slab
        return result

    def look_up(self, ids: Tensor) -> Tensor:
        """Rows of a float matrix. Each is read once."""
        rows, width = self.entries[0].shape
        distinct, places = ids.unique(return_inverse=True)
        if len(distinct) and not 0 <= distinct[0] <= distinct[-1] < rows:
            raise IndexError(f"Token ids from {int(distinct[0])} to {int(distinct[-1])} do not all lie below {rows}")
        assert isinstance(self.form, torch.dtype)
        table = torch.empty(len(distinct), width, dtype=self.form, device="cpu")
        ring = SlotRing(self.ring.reader, ROWS_AT_A_TIME, room_for(row_bytes(self.entries[0]), 1))
        with ring.reader.read_scope():
            stream = ReadAhead(ring, [Block(self.extents(row, 1)) for row in distinct.tolist()])
            for row in range(len(table)):
                table[row] = self.rows_in(*stream.take())
        return table[places]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # a pickle has the weights themselves

    def __deepcopy__(self, memo: dict[int, object]) -> "DiskMatrix":
        return self.with_values(copy.deepcopy(self.changed, memo))


def chain(matrices: Sequence[DiskMatrix]) -> None:
    """Tell matrices that are used in this order what to read ahead."""
    blocks = [block for matrix in matrices for block in matrix.blocks]
    for matrix, end in zip(matrices, itertools.accumulate(len(x.blocks) for x in matrices), strict=True):
        matrix.following = blocks[end : end + len(matrix.ring.slots)]


def disk_linear(ops: Ops, x: Tensor, matrix: DiskMatrix, weight: Tensor | None = None) -> Tensor:
    """`weight` is the parameter that stands for a float matrix."""
    if needs_gradients(x, weight):
        return _DiskLinear.apply(x, weight, ops, matrix)
    with matrix.ring.reader.read_scope() as in_a_pass:
        result, top = None, 0
        for slab in matrix.slabs(read_on=in_a_pass):
            part = ops.linear(x, slab)
            result = part.new_empty(*x.shape[:-1], matrix.shape[0]) if result is None else result
            result[..., top : (top := top + part.shape[-1])] = part
    assert result is not None
    return result


class _DiskLinear(torch.autograd.Function):
    """Reads the matrix again for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, ops: Ops, matrix: DiskMatrix) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)  # autograd checks that it is unchanged
        ctx.ops, ctx.matrix = ops, matrix
        return disk_linear(ops, x, matrix)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_x, top = None, 0
        with ctx.matrix.ring.reader.read_scope():
            # A graph for second derivatives would keep slabs, whose memory is used again.
            slabs = [weight] if weight is not None and torch.is_grad_enabled() else ctx.matrix.slabs()
            for slab in slabs if ctx.needs_input_grad[0] else ():
                part = grad[..., top : (top := top + slab.shape[0])]
                term = ctx.ops.transposed_linear(part, slab).to(torch.promote_types(grad.dtype, torch.float32))
                grad_x = term if grad_x is None else grad_x + term
        return grad_x, None if x is None else weight_gradient(ctx.ops, grad, x), None, None
