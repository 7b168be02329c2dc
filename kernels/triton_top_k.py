"""An exact top-k of long rows, in which the earlier of two equal scores wins, by radix selection.

A score is stored as its *rank*, an unsigned integer that is ordered as the floats are. The k-th highest rank of a row
is its *threshold*. Each of four launches counts the ranks by one more of their bytes, which settles that byte of the
threshold. A fifth writes the positions of the ranks above the threshold, and of the first ones that equal it.

Several programs share a row, each with a split of it. They add only integers, so their order changes nothing. A row
belongs to a query, and ends at that query's position, which is read on the GPU.
"""

import torch
from torch import Tensor

from .triton_caches import CachedRows, last_position, split_range
from .triton_launch import launch, tl, triton

HIDDEN_RANK = tl.constexpr(0)  # A key with this rank is never picked.
DIGIT_BITS = tl.constexpr(8)
NUM_DIGITS = tl.constexpr(4)
NUM_BINS = tl.constexpr(256)
BLOCK_RANKS = 2048
TARGET_PROGRAMS = 1024
MAX_SPLITS = 128


@triton.jit
def rank_of(scores: tl.tensor, is_visible: tl.tensor) -> tl.tensor:
    """Turn float32 scores into ranks, as the int32 that holds their bits."""
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))  # -0.0 is equal to 0.0.
    # Flipping the sign puts the positive numbers on top. The negative ones also have their order reversed.
    ranks = bits ^ ((bits >> 31) | -(1 << 31))
    ranks = tl.where(scores != scores, -1, ranks)  # NaN is the highest, as in torch's sort.
    return tl.where(is_visible, ranks, HIDDEN_RANK)


def new_counts(ranks: Tensor) -> Tensor:
    """Make room for the counts of each row of `ranks`. Whatever writes the ranks must call `clear_counts`."""
    return ranks.new_empty(*ranks.shape[:-1], NUM_DIGITS.value, NUM_BINS.value)


@triton.jit
def clear_counts(counts_ptr: tl.tensor, rows: tl.tensor, row_mask: tl.tensor) -> None:
    columns = tl.arange(0, NUM_DIGITS * NUM_BINS)
    tl.store(counts_ptr + rows[:, None] * (NUM_DIGITS * NUM_BINS) + columns, 0, mask=row_mask[:, None])


def select_top_k(picks: Tensor, ranks: Tensor, counts: Tensor, rows: CachedRows, first_token: int) -> None:
    """Fill `picks [batch, tokens, top_k]` from `ranks [batch, tokens, max_keys]`.

    `first_token` is the position of the first query, counted from the last of its sequence's `rows`.
    """
    batch_size, num_tokens, max_keys = ranks.shape
    num_rows = batch_size * num_tokens
    num_splits = min(MAX_SPLITS, triton.cdiv(TARGET_PROGRAMS, num_rows), triton.cdiv(max_keys, BLOCK_RANKS))
    split_counts = ranks.new_empty(num_rows, num_splits, NUM_BINS.value + 1, dtype=torch.int32)
    grid = num_rows, num_splits
    table = rows.addresses, rows.addresses.stride(0)
    shared = ranks, counts, split_counts, *table, num_tokens, first_token, max_keys, picks.shape[-1]
    for digit in range(NUM_DIGITS.value):
        launch(count_ranks_kernel, grid, *shared, digit, BLOCK_RANKS=BLOCK_RANKS, num_warps=8)
    launch(write_picks_kernel, grid, picks, *shared, BLOCK_RANKS=BLOCK_RANKS, BLOCK_SPLITS=MAX_SPLITS, num_warps=8)


@triton.jit
def own_range(
    addresses_ptr: tl.tensor, table_stride: int, num_tokens: int, first_token: int, BLOCK_RANKS: tl.constexpr
) -> tuple:
    """Return the start and the end of this program's split."""
    row = tl.program_id(0)
    position = last_position(addresses_ptr + row // num_tokens, table_stride) + first_token + row % num_tokens
    return split_range(position + 1, tl.program_id(1), tl.num_programs(1), BLOCK_RANKS)


@triton.jit
def load_ranks(ranks_ptr: tl.tensor, keys: tl.tensor, end: tl.tensor) -> tl.tensor:
    return tl.load(ranks_ptr + keys, mask=keys < end, other=HIDDEN_RANK).to(tl.uint32, bitcast=True)


@triton.jit
def shift_of(digit: tl.tensor) -> tl.tensor:
    """Return the number of bits below a digit. Digit 0 is the highest."""
    return (32 - (digit + 1) * DIGIT_BITS).to(tl.uint32)


@triton.jit
def threshold_from(counts_ptr: tl.tensor, top_k: int, num_known: int) -> tl.tensor:
    """Return the threshold's first `num_known` digits, followed by zeros. In a short row it is `HIDDEN_RANK`."""
    digits = tl.arange(0, NUM_DIGITS)
    count_ptrs = counts_ptr + digits[:, None] * NUM_BINS + tl.arange(0, NUM_BINS)
    counts = tl.load(count_ptrs, mask=digits[:, None] < num_known, other=0)
    # The counts fall from bin to bin, and a digit is the last bin that still has enough.
    values = tl.maximum(tl.sum((counts >= top_k).to(tl.int32), axis=1) - 1, 0).to(tl.uint32)
    return tl.sum(values << shift_of(digits))


SIZES = ["table_stride", "num_tokens", "first_token", "top_k"]


@triton.jit(do_not_specialize=[*SIZES, "digit"], do_not_specialize_on_alignment=["addresses_ptr"])
def count_ranks_kernel(
    ranks_ptr: tl.tensor,  # [rows, max_keys]
    counts_ptr: tl.tensor,  # [rows, NUM_DIGITS, NUM_BINS]
    split_counts_ptr: tl.tensor,  # [rows, splits, NUM_BINS + 1]
    addresses_ptr: tl.tensor,
    table_stride: int,
    num_tokens: int,
    first_token: int,
    max_keys: int,
    top_k: int,
    digit: int,
    BLOCK_RANKS: tl.constexpr,
) -> None:
    """For each value that the threshold's next digit could have, count the ranks that would reach the threshold.

    For the last digit, each split also keeps its own counts, followed by that of the ranks above all the bins.
    """
    row = tl.program_id(0).to(tl.int64)
    start, end = own_range(addresses_ptr, table_stride, num_tokens, first_token, BLOCK_RANKS)
    counts_ptr += row * (NUM_DIGITS * NUM_BINS)
    shift = shift_of(digit)
    known = threshold_from(counts_ptr, top_k, digit) >> shift >> DIGIT_BITS

    in_bin = tl.zeros((NUM_BINS,), tl.int32)
    above_by_lane = tl.zeros((BLOCK_RANKS,), tl.int32)
    for first_key in range(start, end, BLOCK_RANKS):
        keys = first_key + tl.arange(0, BLOCK_RANKS)
        leading = load_ranks(ranks_ptr + row * max_keys, keys, end) >> shift
        is_candidate = (leading >> DIGIT_BITS == known) & (keys < end)
        in_bin += tl.histogram((leading % NUM_BINS).to(tl.int32), NUM_BINS, mask=is_candidate)
        above_by_lane += (leading >> DIGIT_BITS > known).to(tl.int32)

    num_above = tl.sum(above_by_lane)
    counts = num_above + tl.cumsum(in_bin, reverse=True)
    bins = tl.arange(0, NUM_BINS)
    tl.atomic_add(counts_ptr + digit * NUM_BINS + bins, counts, mask=counts > 0, sem="relaxed")
    if digit == NUM_DIGITS - 1:
        split_counts_ptr += (row * tl.num_programs(1) + tl.program_id(1)) * (NUM_BINS + 1)
        tl.store(split_counts_ptr + bins, counts)
        tl.store(split_counts_ptr + NUM_BINS, num_above)


@triton.jit(do_not_specialize=SIZES, do_not_specialize_on_alignment=["addresses_ptr"])
def write_picks_kernel(
    picks_ptr: tl.tensor,  # [rows, top_k]
    ranks_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    split_counts_ptr: tl.tensor,
    addresses_ptr: tl.tensor,
    table_stride: int,
    num_tokens: int,
    first_token: int,
    max_keys: int,
    top_k: int,
    BLOCK_RANKS: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
) -> None:
    """Write one split's picks after those of the earlier splits. The first split also fills the rest with -1."""
    row = tl.program_id(0).to(tl.int64)
    split = tl.program_id(1)
    start, end = own_range(addresses_ptr, table_stride, num_tokens, first_token, BLOCK_RANKS)
    picks_ptr += row * top_k
    threshold = threshold_from(counts_ptr + row * (NUM_DIGITS * NUM_BINS), top_k, NUM_DIGITS)

    splits = tl.arange(0, BLOCK_SPLITS)
    count_ptrs = split_counts_ptr + (row * tl.num_programs(1) + splits) * (NUM_BINS + 1) + threshold % NUM_BINS
    reaching = tl.load(count_ptrs, mask=splits < tl.num_programs(1), other=0)
    above = tl.load(count_ptrs + 1, mask=splits < tl.num_programs(1), other=0)
    max_ties = tl.where(threshold == HIDDEN_RANK, 0, top_k - tl.sum(above))
    num_above = tl.sum(tl.where(splits < split, above, 0))
    num_ties = tl.sum(tl.where(splits < split, reaching - above, 0))

    for first_key in range(start, end, BLOCK_RANKS):
        keys = first_key + tl.arange(0, BLOCK_RANKS)
        ranks = load_ranks(ranks_ptr + row * max_keys, keys, end)
        is_above = ranks > threshold
        is_tie = ranks == threshold
        # One scan counts both kinds, each in half of an integer.
        flags = is_above.to(tl.int32) + (is_tie.to(tl.int32) << 16)
        earlier = tl.cumsum(flags) - flags
        earlier_ties = num_ties + (earlier >> 16)
        places = num_above + (earlier & 0xFFFF) + tl.minimum(earlier_ties, max_ties)
        tl.store(picks_ptr + places, keys, mask=is_above | (is_tie & (earlier_ties < max_ties)))
        in_block = tl.sum(flags)
        num_above += in_block & 0xFFFF
        num_ties += in_block >> 16

    if split == 0:
        for first_place in range(tl.sum(above) + max_ties, top_k, BLOCK_RANKS):
            places = first_place + tl.arange(0, BLOCK_RANKS)
            tl.store(picks_ptr + places, -1, mask=places < top_k)
