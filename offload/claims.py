"""Sharing the free memory among the models of one process.

The system counts as free both what a model has been promised but has not used yet, and the weights that it has mapped.
So each model has a *claim* here. Its weights and buffers are settled when it is loaded. What the claims leave is shared
out as their `spare_bytes`, and again whenever a model comes or goes.
"""

import gc
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from .budget import MemoryPlan
from .free_memory import free_memory

USABLE_SHARE = 0.95  # The rest of the free memory is a margin, since a system that has to page is many times slower.

FilePlace = tuple[int, int, int]  # This is a file's device and inode, and an offset in it.
MappedWeights = Mapping[FilePlace, int]  # These are the bytes of each mapped weight, by where it starts.


class SpareUser(Protocol):
    """What uses a loaded model's spare bytes."""

    @property
    def cached_bytes(self) -> int:
        """The memory that it has taken, and can give up."""

    @property
    def promised_bytes(self) -> int:
        """The spare bytes that it cannot give up."""

    @property
    def stored_bytes(self) -> int:
        """The part of `promised_bytes` that the system no longer counts as free."""

    def give_way(self, should_wait: bool) -> None:
        """Free what no longer fits the spare bytes. A pass on another thread may have to end first."""


@dataclass
class Claim:
    """One model's part of the memory. The sizes are for all `num_ranks` processes that load it on this machine."""

    mapped: MappedWeights  # Models that map the same file share these pages.
    copied_bytes: int  # These weights are in the process's own memory, as they were cast or quantized.
    working_bytes: int  # These are for the kernels, the buffers and the smallest pass.
    wanted_spare: int  # This much would hold the weights on disk and a long chunk of a prompt.
    min_spare: int = 0
    limit: int | None = None  # This is `max_memory["cpu"]`.
    num_ranks: int = 1
    # This is None once the model is loaded. Until then, its copies may not have been made.
    loading_thread: int | None = field(default_factory=threading.get_ident)
    user: weakref.ref[SpareUser] | None = None

    @property
    def settled_bytes(self) -> int:
        return sum(self.mapped.values()) + self.copied_bytes + self.working_bytes

    def live_user(self) -> SpareUser | None:
        return None if self.user is None else self.user()


class Room(NamedTuple):
    """What there is for the models, if every cache of experts gives way."""

    usable: int  # A model could have this if the system dropped the others' mapped pages for it.
    unclaimed: int  # This is what no claim has settled. It is negative if they have more than there is.
    min_spares: list[int]  # Each claim keeps this much in any case, which `unclaimed` allows for.


class Ledger:
    """The claims of the live models. Each lasts as long as its model's plan."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # A load holds it from measuring the room until it has added its claim.
        self.claims: weakref.WeakKeyDictionary[MemoryPlan, Claim] = weakref.WeakKeyDictionary()
        self.num_shares: int | None = 0  # The spare bytes were last shared among so many claims.

    def room(self, claims: Sequence[tuple[MemoryPlan, Claim]]) -> Room:
        usable = int(free_memory() * USABLE_SHARE)
        settled = sum(mapped_by(claims).values())
        min_spares = []
        for plan, claim in claims:
            settled += claim.working_bytes
            if claim.loading_thread is not None:
                settled += claim.copied_bytes
            promised = 0
            user = claim.live_user()
            if user is not None:
                usable += int(user.cached_bytes * USABLE_SHARE)
                promised = min(user.promised_bytes, plan.spare_bytes)
                settled -= min(user.stored_bytes, promised)
            min_spares.append(max(claim.min_spare, promised * claim.num_ranks))
        return Room(usable, usable - settled - sum(min_spares), min_spares)

    def room_for(self, wanted: int) -> Room:
        """Measure the room for a new model that could use this many bytes."""
        for plan, claim in list(self.claims.items()):
            if claim.loading_thread == threading.get_ident():  # That load has failed, and its traceback keeps the plan.
                del self.claims[plan]
        if self.claims and self.room(list(self.claims.items())).unclaimed < wanted:
            gc.collect()  # A dropped model keeps its claim for as long as it lies in a cycle of references.
        return self.room(list(self.claims.items()))

    def shared_bytes(self, weights: MappedWeights) -> int:
        """Count the bytes of these weights that cost nothing, because another model has mapped them."""
        mapped = mapped_by(list(self.claims.items()))
        return sum(num_bytes for place, num_bytes in weights.items() if place in mapped)

    def add(self, plan: MemoryPlan, claim: Claim) -> None:
        self.claims[plan] = claim
        self.num_shares = 1 if len(self.claims) == 1 else None  # The plan of a model alone has all that is spare.

    def invalidate(self) -> None:
        """Have the memory measured and shared out again before the next call."""
        self.num_shares = None

    def update(self, should_wait: bool = False) -> None:
        """Share out the spare bytes again if a model has come or gone, and shrink the caches that must give way.

        Only a load should wait for the models that are running. Two calls could wait for each other.
        """
        if self.num_shares == len(self.claims):
            return
        with self.lock:
            claims = list(self.claims.items())
            for (plan, claim), spare in zip(claims, share_spare(self.room(claims), claims), strict=True):
                plan.budget = claim.settled_bytes + spare
                plan.spare_bytes = spare // claim.num_ranks
            self.num_shares = len(claims)
        # This is outside the lock, which a running model may be waiting for.
        for _, claim in claims:
            user = claim.live_user()
            if user is not None:
                user.give_way(should_wait)


def mapped_by(claims: Sequence[tuple[MemoryPlan, Claim]]) -> MappedWeights:
    return {place: num_bytes for _, claim in claims for place, num_bytes in claim.mapped.items()}


def share_spare(room: Room, claims: Sequence[tuple[MemoryPlan, Claim]]) -> list[int]:
    """Give each claim what it wants, as far as that goes. What nobody wants is for long contexts, in equal parts."""
    total = max(0, room.unclaimed) + sum(room.min_spares)
    most = [total if claim.limit is None else claim.limit - claim.settled_bytes for _, claim in claims]
    wanted = [min(own, claim.wanted_spare) for own, (_, claim) in zip(most, claims, strict=True)]
    return top_up(top_up(room.min_spares, wanted, total), most, total)


def top_up(shares: Sequence[int], targets: Sequence[int], total: int) -> list[int]:
    """Add equal amounts to the shares, but none beyond its target, until they come to `total`."""
    shares = list(shares)
    lacking = [max(0, target - share) for share, target in zip(shares, targets, strict=True)]
    order = sorted(range(len(shares)), key=lacking.__getitem__)
    for num_served, index in enumerate(order):
        shares[index] += min(lacking[index], (total - sum(shares)) // (len(order) - num_served))
    return shares


# The package and each checkpoint's remote code are separate copies of this module, which must all find one ledger. The
# number in its name has to change when a copy could no longer use an older copy's ledger.
LEDGER: Ledger = vars(sys).setdefault("kimi_k3_memory_ledger_1", Ledger())
