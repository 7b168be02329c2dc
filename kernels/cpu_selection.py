"""Keeping the `top_k` highest of a stream of scores, in memory that does not depend on the stream's length.

A *shortlist* takes every score above its threshold, in the order of the positions. When it is full, it is cut back to
its best `top_k`, and the worst of those is the new threshold. So an earlier position wins a tie. It is all int32:

    the number of entries, the threshold, `capacity` ranks, `capacity` positions

A rank is an integer that sorts as its score does.
"""

import numpy as np

from .cpu_runtime import as_i32, helper, jitable

COUNT, THRESHOLD, HEADER = range(3)
MAX_OFFERED = 128  # A shortlist always has room for so many more entries.
NO_THRESHOLD = -(1 << 31)  # Every rank is above this.
MAGNITUDE = (1 << 31) - 1  # These are a float's bits without its sign.


@jitable
def capacity_for(top_k: int) -> int:
    return 2 * top_k + MAX_OFFERED


@jitable
def shortlist_bytes(top_k: int) -> int:
    return 4 * (HEADER + 2 * capacity_for(top_k))


@helper
def entries_of(shortlist: int, top_k: int) -> tuple[int, int]:
    """Return the addresses of the ranks and of the positions."""
    ranks = shortlist + 4 * HEADER
    return ranks, ranks + 4 * capacity_for(top_k)


@helper
def reset_shortlist(shortlist: int) -> None:
    as_i32(shortlist)[COUNT] = 0
    as_i32(shortlist)[THRESHOLD] = NO_THRESHOLD


@helper
def scores_to_ranks(scores: int, count: int) -> None:
    """Convert floats in place. Both zeros get the same rank."""
    bits = as_i32(scores)
    for i in range(count):
        bits[i] = -(bits[i] & MAGNITUDE) if bits[i] < 0 else bits[i]


@helper
def count_at_least(ranks: int, count: int, limit: np.int32) -> int:
    values = as_i32(ranks)
    total = np.int32(0)
    for i in range(count):
        total = np.int32(total + (values[i] >= limit))
    return int(total)


@helper
def offer(shortlist: int, top_k: int, offered_ranks: int, offered_positions: int, num_offered: int) -> None:
    """Take up to MAX_OFFERED entries, whose positions rise and come after all the earlier ones."""
    header = as_i32(shortlist)
    ranks, positions = entries_of(shortlist, top_k)
    count = np.int64(header[COUNT])
    threshold = header[THRESHOLD]
    for i in range(num_offered):
        # A branch would be mispredicted, so each entry is written, and only a good one is counted.
        rank = as_i32(offered_ranks)[i]
        as_i32(ranks)[count] = rank
        as_i32(positions)[count] = as_i32(offered_positions)[i]
        count += rank > threshold
    header[COUNT] = count
    if count > 2 * top_k:
        cut_back(shortlist, top_k)


@helper
def cut_back(shortlist: int, top_k: int) -> None:
    """Keep the best `top_k` entries, in their order."""
    header = as_i32(shortlist)
    count = np.int64(header[COUNT])
    if count <= top_k:
        return
    ranks, positions = entries_of(shortlist, top_k)

    # A bisection finds the highest rank that `top_k` entries reach. Its counts vectorize, where a sort would not.
    reached = np.int64(NO_THRESHOLD)
    too_high = np.int64(MAGNITUDE + 1)
    num_higher = 0
    while too_high - reached > 1:
        middle = (reached + too_high) >> 1
        num_reaching = count_at_least(ranks, count, np.int32(middle))
        if num_reaching >= top_k:
            reached = middle
        else:
            too_high = middle
            num_higher = num_reaching

    ties_left = top_k - num_higher
    num_kept = 0
    for i in range(count):
        rank = as_i32(ranks)[i]
        as_i32(ranks)[num_kept] = rank
        as_i32(positions)[num_kept] = as_i32(positions)[i]
        is_kept_tie = (rank == reached) & (ties_left > 0)
        ties_left -= is_kept_tie
        num_kept += (rank > reached) | is_kept_tie
    header[COUNT] = num_kept
    header[THRESHOLD] = reached


@helper
def merge_shortlists(shortlist: int, later: int, top_k: int) -> None:
    """Offer a shortlist all the entries of another one, which covers later positions."""
    ranks, positions = entries_of(later, top_k)
    count = as_i32(later)[COUNT]
    for first in range(0, count, MAX_OFFERED):
        offer(shortlist, top_k, ranks + 4 * first, positions + 4 * first, min(MAX_OFFERED, count - first))
