"""Which of a layer's experts stay on a card, and whether the others are copied there or computed on the CPU."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

HORIZON = 32  # tokens over which an expert's use is averaged, and expected to last


class ExpertTimings(NamedTuple):
    """Seconds for one expert. Copying includes the pass through a pinned buffer."""

    copy: float
    read: float  # computing one row on the CPU, which memory bounds
    row: float  # each of many rows

    def on_cpu(self, rows: int) -> float:
        return max(self.read, rows * self.row)


class FetchPlan(NamedTuple):
    """Each needed expert is in one of these."""

    present: dict[int, int]  # with their slots
    admitted: dict[int, int]
    passing: list[int]  # copied for this pass alone
    computed: list[int]


class SlotPlanner:
    """It plans only. Whoever fills a slot calls `vacate` before and `occupy` after, so no failure can mislead it."""

    def __init__(self, experts: int, slots: int) -> None:
        self.owners, self.rates = np.full(slots, -1), np.zeros(experts)

    def vacate(self, slot: int) -> None:
        self.owners[slot] = -1

    def occupy(self, slot: int, expert: int) -> None:
        self.owners[slot] = expert

    def observe(self, rows: Mapping[int, int], tokens: int) -> None:
        kept = (1 - 1 / HORIZON) ** tokens
        self.rates *= kept
        self.rates[list(rows)] += (1 - kept) / tokens * np.array(list(rows.values()))

    def plan(self, rows: Mapping[int, int], speeds: ExpertTimings | None) -> FetchPlan:
        """For each needed expert's number of rows. Without `speeds`, nothing is computed on the CPU.

        An expert takes the slot of the least used one if the CPU time that this should save pays for its copy.
        """
        present = {expert: slot for slot, expert in enumerate(self.owners.tolist()) if expert in rows}
        worths = np.append(self.rates, -np.inf)[self.owners]
        victims = (slot for slot in worths.argsort(kind="stable").tolist() if self.owners[slot] not in rows)
        errands, victim = FetchPlan(present, {}, [], []), next(victims, None)
        for expert in sorted(rows.keys() - present.keys(), key=lambda x: (-self.rates[x], x)):
            extra = 0 if speeds is None else max(0, speeds.copy - speeds.on_cpu(rows[expert])) / speeds.read
            if victim is not None and HORIZON * (self.rates[expert] - worths[victim]) > extra:
                errands.admitted[expert], victim = victim, next(victims, None)
            else:
                (errands.computed if extra else errands.passing).append(expert)
        return errands


def share_slots(counts: Sequence[int], capacity: int) -> list[int]:
    """Equally among layers that have so many experts each, since a layer's first slots gain the most."""
    shares, left = [0] * len(counts), max(0, capacity)
    for done, layer in enumerate(sorted(range(len(counts)), key=lambda layer: counts[layer])):
        shares[layer] = min(counts[layer], left // (len(counts) - done))
        left -= shares[layer]
    return shares


def spread(trunks: Sequence[int], experts: int, rooms: Sequence[int]) -> list[int | None]:
    """The card for each of a model's parts in order, or None for the host. `experts` is all their bytes.

    A model that fits one card stays on it. Otherwise each card takes a share by its room, and has the rest for slots.
    """
    if sum(trunks) + experts <= rooms[0]:
        return [0] * len(trunks)

    def fill(share: float) -> list[int | None]:
        places, card, used = list[int | None](), 0, 0
        for size in trunks:
            while card < len(rooms) and used + size > share * rooms[card]:
                card, used = card + 1, 0
            places.append(card if card < len(rooms) else None)
            used += size
        return places

    return next((places for percent in range(1, 100) if None not in (places := fill(percent / 100))), fill(1))
