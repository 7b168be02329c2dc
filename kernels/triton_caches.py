"""How a kernel finds a sequence's cached rows through a `latent_table`, which of them a query sees, and adding one.

Outside a static step the op makes the table itself, so that one kernel serves a prompt and a CUDA graph alike.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .triton_addresses import MASK_ROW, POSITION_ROW, alignment_of, latent_table, upload
from .triton_launch import block_size, check_tensor, launch, tl, triton

TABLE_ROWS = 3
MASKS = tl.constexpr(MASK_ROW)
POSITIONS = tl.constexpr(POSITION_ROW)


class CachedRows(NamedTuple):
    """Each sequence's `[tokens, channels]`, as a kernel is told of them."""

    addresses: Tensor  # This is their `latent_table`, `[3, batch]`.
    row_stride: int
    alignment: int
    key_mask: Tensor | None  # The table has only its address, so this keeps it alive.

    @classmethod
    def of(
        cls, caches: Sequence[Tensor], width: int, key_mask: Tensor | None, addresses: Tensor | None, query: Tensor
    ) -> "CachedRows":
        """Check the caches of `query`'s sequences, and make their table unless it is given."""
        batch_size = len(query)
        for cache in caches:
            check_tensor(cache, (*cache.shape[:2], width), query.device)
            if key_mask is not None:
                check_tensor(key_mask, (batch_size, cache.shape[1]), query.device)
        if addresses is None:
            key_mask = None if key_mask is None else key_mask.bool().contiguous()
            addresses = upload(latent_table(caches, key_mask), query.device)
        check_tensor(addresses, (TABLE_ROWS, batch_size), query.device)
        row_stride = caches[0].stride(1)
        return cls(addresses.contiguous(), row_stride, alignment_of(caches, row_stride * query.itemsize), key_mask)

    def within(self, sequences: slice) -> "CachedRows":
        return self._replace(addresses=self.addresses[:, sequences])

    def arguments(self) -> dict[str, object]:
        return {
            "addresses_ptr": self.addresses,
            "table_stride": self.addresses.stride(0),
            "ROW_STRIDE": self.row_stride,
            "ALIGNMENT": self.alignment,
        }


def can_read(caches: Sequence[Tensor], dtype: torch.dtype) -> bool:
    """There may be gaps between the sequences, and gaps of one size between their rows."""
    return all(cache.dtype == dtype and cache.stride()[1:] == (caches[0].stride(1), 1) for cache in caches)


def checked_first_keys(first_keys: Tensor | None, query: Tensor) -> Tensor | None:
    if first_keys is None:
        return None
    check_tensor(first_keys, query.shape[:2], query.device)
    return first_keys.contiguous()


@triton.jit
def load_pointer(address_ptr: tl.tensor, dtype: tl.constexpr, ALIGNMENT: tl.constexpr) -> tl.tensor:
    """Read an address from a table. Without its alignment, the compiler would load one value at a time."""
    return tl.multiple_of(tl.load(address_ptr).to(tl.pointer_type(dtype)), ALIGNMENT)


@triton.jit
def last_position(column_ptr: tl.tensor, table_stride: int) -> tl.tensor:
    """Return the position of a sequence's last token, from its column of the table."""
    return tl.load(column_ptr + POSITIONS * table_stride).to(tl.int32)


@triton.jit
def mask_address_of(column_ptr: tl.tensor, table_stride: int) -> tl.tensor:
    return tl.load(column_ptr + MASKS * table_stride)


@triton.jit
def are_tokens(mask_address: tl.tensor, keys: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Tell which keys before `end` are not padding. A sequence without a mask has the address 0."""
    masked_end = tl.where(mask_address != 0, end, 0)
    return tl.load(mask_address.to(tl.pointer_type(tl.int8)) + keys, mask=keys < masked_end, other=1) != 0


@triton.jit
def visible_keys(positions: tl.tensor, keys: tl.tensor, is_token: tl.tensor, first_keys: tl.tensor) -> tl.tensor:
    """Do what the reference's `visible_keys` does, for arguments that broadcast against each other."""
    return ((keys < positions) & is_token & (keys >= first_keys)) | (keys == positions)


@triton.jit
def split_range(count: tl.tensor, split: tl.tensor, num_splits: int, BLOCK: tl.constexpr) -> tuple:
    """Divide `range(count)` into splits of whole blocks, and return the start and end of one. It may be empty."""
    per_split = tl.cdiv(count, num_splits * BLOCK) * BLOCK
    start = split * per_split
    return start, tl.minimum(count, start + per_split)


def store_token(rows: CachedRows, parts: Sequence[Tensor], query: Tensor) -> None:
    """Write `[batch, 1, ...]` parts side by side into each sequence's last row. The caches have `query`'s dtype."""
    for part in parts:
        check_tensor(part, (len(query), 1, part.shape[-1]), query.device)
    # As a rule the shared key is the end of each row of a wider tensor, and is read in place.
    parts = [part if part.stride(-1) == 1 else part.contiguous() for part in parts if part.numel()]
    widths = tuple(part.shape[-1] for part in parts)
    launch(
        store_token_kernel,
        (len(query),),
        query,
        tuple(parts),
        tuple(part.stride(0) for part in parts),
        widths,
        NUM_PARTS=len(parts),
        BLOCK_WIDTH=block_size(max(widths)),
        **rows.arguments(),
    )


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["addresses_ptr"])
def store_token_kernel(
    like_ptr: tl.tensor,  # This only gives the caches' dtype.
    part_ptrs: tl.tuple,
    part_strides: tl.tuple,
    widths: tl.tuple,
    addresses_ptr: tl.tensor,
    table_stride: int,
    ROW_STRIDE: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    NUM_PARTS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    sequence = tl.program_id(0).to(tl.int64)
    position = last_position(addresses_ptr + sequence, table_stride).to(tl.int64)
    row_ptr = load_pointer(addresses_ptr + sequence, like_ptr.dtype.element_ty, ALIGNMENT) + position * ROW_STRIDE
    channels = tl.arange(0, BLOCK_WIDTH)
    for index in tl.static_range(NUM_PARTS):
        mask = channels < widths[index]
        values = tl.load(part_ptrs[index] + sequence * part_strides[index] + channels, mask=mask)
        tl.store(row_ptr + channels, values, mask=mask)
        row_ptr += widths[index]
