"""Projections and embeddings that lie on disk. A projection is read in *slabs*, each a range of its rows."""

import copy
import math
import mmap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops.backends import needs_gradients
from ..ops.dispatch import Ops
from ..ops.gradients import weight_gradient
from ..weights.formats import Format, PackedMatrix
from ..weights.headers import DTYPES, StoredTensor
from ..weights.mappings import MIN_PRIVATE_MAP_BYTES, has_spare_descriptors, map_bytes
from .direct_reads import ShardFile
from .disk_slots import Block, Extent, ReadAhead, Slot, SlotRing, slot_size_for

SLAB_BYTES = 32 << 20  # A slab has up to about this many bytes.
LOOK_UP_SLOTS = 64  # This many rows of the embeddings are read at a time.
TEMPORARY_SLOTS = 2  # A matrix whose ring has no slots makes this many, to use one while the other is filled.

Slab = Tensor | PackedMatrix


def row_bytes(entry: StoredTensor) -> int:
    return entry.nbytes // entry.shape[0]


def rows_per_slab(entries: Sequence[StoredTensor]) -> int:
    """Return the height that cuts a matrix into about equal slabs. `entries` are its floats, or codes and scales."""
    num_rows = entries[0].shape[0]
    num_slabs = math.ceil(sum(entry.nbytes for entry in entries) / SLAB_BYTES)
    return math.ceil(num_rows / num_slabs)


def slot_size(entries: Sequence[StoredTensor]) -> int:
    """Return the size of a slot that holds one slab of this matrix."""
    slab_bytes = rows_per_slab(entries) * sum(map(row_bytes, entries))
    return slot_size_for(slab_bytes, len(entries))


def can_be_mapped(entry: StoredTensor, dtype: torch.dtype) -> bool:
    """Tell whether stored floats can be used in this dtype as they lie, and are worth a mapping of their own."""
    is_aligned = entry.start % dtype.itemsize == 0
    return DTYPES[entry.dtype] == dtype and is_aligned and entry.nbytes >= MIN_PRIVATE_MAP_BYTES


class DiskMatrix:
    """A float or packed matrix on disk.

    `entries` are its floats, or its codes and its scales, and `shards` has the open file of each. `form` is the dtype
    that floats are used in, or the packed format. The first `kept_slabs` stay in memory once they are read, and the
    others pass through `ring`. A float matrix is also the `RowSource` of a `DiskTensor`.
    """

    device = torch.device("cpu")

    def __init__(
        self,
        entries: Sequence[StoredTensor],
        shards: Sequence[ShardFile],
        form: Format | torch.dtype,
        ring: SlotRing,
        kept_slabs: int = 0,
    ) -> None:
        self.entries = entries
        self.shards = shards
        self.form = form
        self.ring = ring
        self.shape = entries[0].shape  # For a packed matrix, this is the shape of its codes.

        num_rows = self.shape[0]
        height = rows_per_slab(entries)
        self.blocks: list[Block] = []  # There is one for each slab.
        for index, start in enumerate(range(0, num_rows, height)):
            own_slot = Slot(slot_size(entries)) if index < kept_slabs else None
            self.blocks.append(Block(self.extents(start, min(start + height, num_rows)), own_slot))
        self.next_blocks: list[Block] = []  # The model reads these after this matrix. `link_read_ahead` sets them.
        self.materialized: Tensor | None = None  # It takes the file's place once the matrix may have been written to.

    def extents(self, start: int, end: int) -> list[Extent]:
        """Locate a range of rows in each of the entries."""
        extents = []
        for shard, entry in zip(self.shards, self.entries, strict=True):
            width = row_bytes(entry)
            extents.append(Extent(shard, entry.start + start * width, (end - start) * width))
        return extents

    def slabs(self, read_next_blocks: bool = False) -> Iterator[Slab]:
        """Give the slabs in order, inside a `read_scope`. Each is good until the next is asked for."""
        if self.materialized is not None:
            yield self.materialized
            return
        ring = self.ring
        if not ring.slots:
            ring = SlotRing(ring.reader, TEMPORARY_SLOTS, slot_size(self.entries))
        blocks = self.blocks + self.next_blocks if read_next_blocks else self.blocks
        reads = ReadAhead(ring, blocks)
        for _ in self.blocks:
            (slot,) = reads.take()
            yield self.slab_in(slot)
        reads.release()  # The last slab's slot can now start on one of the next blocks.

    def slab_in(self, slot: Slot) -> Slab:
        """Return the rows that a slot holds."""
        parts = [slot.part(index).view(-1, row_bytes(entry)) for index, entry in enumerate(self.entries)]
        if isinstance(self.form, Format):
            return PackedMatrix(self.form, *parts)
        return self.as_floats(*parts)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # A pickled model has the weights themselves, and needs no files.

    def __deepcopy__(self, memo: dict[int, object]) -> "DiskMatrix":
        return self.with_values(copy.deepcopy(self.materialized, memo))

    def with_values(self, values: Tensor | None) -> "DiskMatrix":
        """Return a matrix with the same files and slots, which holds these values, or with None, those of the file."""
        result = object.__new__(type(self))  # `copy.copy` would go through `__reduce__`.
        vars(result).update(vars(self))
        result.materialized = values
        if values is not None:
            result.form = values.dtype
            result.shape = values.shape
        return result

    # The rest is only for float matrices.

    @property
    def dtype(self) -> torch.dtype:
        assert isinstance(self.form, torch.dtype)
        return self.form

    def as_floats(self, data: Tensor) -> Tensor:
        """Turn the file's bytes into floats of the dtype that they are used in, without a copy if possible."""
        stored_dtype = DTYPES[self.entries[0].dtype]
        if data.data_ptr() % stored_dtype.itemsize:  # torch needs aligned elements.
            data = data.clone()
        return data.view(stored_dtype).to(self.dtype)

    def rows(self, start: int, end: int) -> Tensor:
        """Return the values of a range of rows. Where they need no conversion, they are mapped copy-on-write."""
        if self.materialized is not None:
            return self.materialized.view(-1, self.shape[-1])[start:end]
        (extent,) = self.extents(start, end)
        entry = self.entries[0]._replace(start=extent.start, end=extent.start + extent.size)
        view = map_bytes(extent.shard.watched, entry, mmap.ACCESS_COPY)
        return self.as_floats(torch.frombuffer(view, dtype=torch.uint8))

    def materialize(self) -> Tensor:
        """Return the whole matrix in memory, where it stays from now on."""
        if self.materialized is None:
            (entry,) = self.entries
            self.shards[0].watched.check()
            with torch.inference_mode(False):  # It may be trained later.
                if can_be_mapped(entry, self.dtype) and has_spare_descriptors():
                    # Savers take every weight's address at once, and the system can drop mapped pages again.
                    self.materialized = self.rows(0, self.shape[0]).view(self.shape)
                else:
                    self.materialized = self.load()
        return self.materialized

    def load(self) -> Tensor:
        """Read the whole matrix into a new tensor, through no more memory than its slots."""
        result = torch.empty(self.entries[0].shape, dtype=self.dtype, device="cpu")
        start = 0
        with self.ring.reader.read_scope():
            for slab in self.slabs():
                assert isinstance(slab, Tensor)
                end = start + len(slab)
                result.view(len(result), -1)[start:end] = slab
                start = end
        return result

    def look_up(self, token_ids: Tensor) -> Tensor:
        """Return the embeddings `[*token_ids.shape, hidden]`. Each distinct row is read once."""
        (entry,) = self.entries
        vocab_size, hidden_size = entry.shape
        distinct, inverse = token_ids.unique(return_inverse=True)
        if len(distinct) and not 0 <= distinct[0] <= distinct[-1] < vocab_size:
            raise IndexError(
                f"Token ids from {int(distinct[0])} to {int(distinct[-1])} do not all lie below {vocab_size}"
            )

        embeddings = torch.empty(len(distinct), hidden_size, dtype=self.dtype, device="cpu")
        ring = SlotRing(self.ring.reader, LOOK_UP_SLOTS, slot_size_for(row_bytes(entry), 1))
        with ring.reader.read_scope():
            reads = ReadAhead(ring, [Block(self.extents(row, row + 1)) for row in distinct.tolist()])
            for index in range(len(embeddings)):
                (slot,) = reads.take()
                embeddings[index] = self.as_floats(slot.part(0))
        return embeddings[inverse]


def link_read_ahead(matrices: Sequence[DiskMatrix]) -> None:
    """Tell matrices that a pass uses in this order which blocks to read ahead: as many as their ring has slots."""
    blocks = [block for matrix in matrices for block in matrix.blocks]
    end = 0
    for matrix in matrices:
        end += len(matrix.blocks)
        matrix.next_blocks = blocks[end : end + len(matrix.ring.slots)]


def disk_linear(ops: Ops, x: Tensor, matrix: DiskMatrix, weight: Tensor | None = None) -> Tensor:
    """Map `x [..., in]` to `[..., out]`, slab by slab. A float matrix's gradient goes to its parameter, `weight`."""
    if needs_gradients(x, weight):
        return _DiskLinear.apply(x, weight, ops, matrix)
    result = None
    start = 0
    # Reading ahead for the next matrix only helps inside a pass's own scope, since the end of a scope abandons reads.
    with matrix.ring.reader.read_scope() as is_inside_pass:
        for slab in matrix.slabs(read_next_blocks=is_inside_pass):
            product = ops.linear(x, slab)
            if result is None:  # The first product tells the dtype, which autocast may have changed.
                result = product.new_empty(*x.shape[:-1], matrix.shape[0])
            end = start + product.shape[-1]
            result[..., start:end] = product
            start = end
    assert result is not None
    return result


def input_gradient(ops: Ops, grad_output: Tensor, slabs: Iterable[Slab]) -> Tensor | None:
    """Return `grad_output [..., out]` times the matrix, summed over its slabs in at least float32."""
    dtype = torch.promote_types(grad_output.dtype, torch.float32)
    total = None
    start = 0
    for slab in slabs:
        end = start + slab.shape[0]
        term = ops.transposed_linear(grad_output[..., start:end], slab).to(dtype)
        total = term if total is None else total + term
        start = end
    return total


class _DiskLinear(torch.autograd.Function):
    """`disk_linear` with gradients. It keeps no slabs, and reads the matrix again for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, ops: Ops, matrix: DiskMatrix) -> Tensor:
        _, weight_needs_grad, _, _ = ctx.needs_input_grad
        # The weight is saved so that autograd checks that it has not changed by then.
        ctx.save_for_backward(x if weight_needs_grad else None, weight)
        ctx.ops = ops
        ctx.matrix = matrix
        return disk_linear(ops, x, matrix)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        x_needs_grad, weight_needs_grad, _, _ = ctx.needs_input_grad
        grad_x = None
        grad_weight = None
        if x_needs_grad:
            with ctx.matrix.ring.reader.read_scope():
                # A graph for second derivatives would keep the slabs, whose slots are used again.
                takes_whole_weight = weight is not None and torch.is_grad_enabled()
                slabs = [weight] if takes_whole_weight else ctx.matrix.slabs()
                grad_x = input_gradient(ctx.ops, grad_output, slabs)
        if weight_needs_grad:
            grad_weight = weight_gradient(ctx.ops, grad_output, x)
        return grad_x, grad_weight, None, None
