"""The decisions about GPUs, as plain logic that touches no device.

They are which layers go on which GPU, which of a layer's experts stay in its slots there, and whether the other experts
are copied for one pass or computed on the CPU.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

HORIZON_TOKENS = 32  # An expert's use is averaged over about this many tokens, and expected to last for as many more.
PROMPT_ROWS = 4  # With this many rows for the average expert, a pass needs nearly all of them.
EMPTY = -1  # This stands for the expert in a slot that has none.


class ExpertTimings(NamedTuple):
    """The seconds that one expert takes."""

    copy: float  # This is for copying it to the GPU, by way of a pinned buffer.
    one_row: float  # This is for computing one row on the CPU, which takes as long as reading the weights.
    per_row: float  # This is for each of many rows on the CPU.

    def on_cpu(self, rows: int) -> float:
        return max(self.one_row, rows * self.per_row)

    def split(self, rows: Sequence[int], num_links: int) -> int:
        """Count the first of some experts that the CPU should take, for it and the links to end as soon as they can."""
        cpu_seconds = 0.0
        for count, expert_rows in enumerate(rows):
            cpu_seconds += self.on_cpu(expert_rows)
            if cpu_seconds >= (len(rows) - count) * self.copy / num_links:
                return count
        return len(rows)

    @property
    def hits_per_copy(self) -> float:
        """The hits that pay for one more copy. A miss takes `1 / (1 / copy + 1 / one_row)` with both ways at work."""
        return 1 + self.copy / self.one_row


class Round(NamedTuple):
    """Missing experts that are dealt with at the same time."""

    copied: list[list[int]]  # There is a list for each link.
    computed: list[int]


class FetchPlan(NamedTuple):
    """What happens to the experts that a pass needs. Each is in exactly one of these."""

    present: dict[int, int]  # These are on the GPU already, each in the slot given.
    admitted: dict[int, int]  # These are copied into the slot given, and stay.
    passing: list[int]  # These are copied for this pass alone.
    computed: list[int]  # These are computed on the CPU.

    def rounds(self, num_links: int, group_size: int) -> list[Round]:
        """Deal the missing experts out evenly. The first link is that of the GPU whose slots admit some."""
        shares: list[list[int]] = [list(self.admitted), *([] for _ in range(num_links - 1))]
        for expert in sorted(self.passing):
            min(shares, key=len).append(expert)
        count = max(1, math.ceil(max(map(len, shares)) / group_size))
        return [Round([share[start::count] for share in shares], self.computed[start::count]) for start in range(count)]


def is_prompt(num_choices: int, num_experts: int) -> bool:
    """Tell whether a pass is so long that it needs nearly every expert."""
    return num_choices >= PROMPT_ROWS * num_experts


class SlotPlanner:
    """Decides which of one layer's experts are in its slots on a GPU.

    It only plans. Whoever fills a slot calls `vacate` before and `occupy` after, so no failure can mislead it.
    """

    def __init__(self, num_experts: int, num_slots: int) -> None:
        self.expert_in_slot = np.full(num_slots, EMPTY)
        self.rates = np.zeros(num_experts)  # This is a moving average of the share of tokens that chose each expert.

    def vacate(self, slot: int) -> None:
        self.expert_in_slot[slot] = EMPTY

    def occupy(self, slot: int, expert: int) -> None:
        self.expert_in_slot[slot] = expert

    def observe(self, rows: Mapping[int, int], num_tokens: int) -> None:
        """Update the rates after a pass. `rows` has the number of its tokens that chose each expert."""
        decay = (1 - 1 / HORIZON_TOKENS) ** num_tokens
        self.rates *= decay
        self.rates[list(rows)] += (1 - decay) / num_tokens * np.array(list(rows.values()))

    def most_used_first(self, experts: Iterable[int]) -> list[int]:
        return sorted(experts, key=lambda expert: (-self.rates[expert], expert))

    def fill_empty(self) -> dict[int, int]:
        """Return the most used experts that have no slot, each with one of the empty slots."""
        absent = set(range(len(self.rates))) - set(self.expert_in_slot.tolist())
        empty_slots = np.flatnonzero(self.expert_in_slot == EMPTY).tolist()
        return dict(zip(self.most_used_first(absent), empty_slots, strict=False))

    def plan(self, rows: Mapping[int, int], timings: ExpertTimings | None, num_links: int = 1) -> FetchPlan:
        """Plan a pass, given each needed expert's number of rows. Without `timings`, nothing is computed on the CPU.

        The CPU and the links work at once, and the CPU takes the missing experts that have the fewest rows and the
        least use. One that is copied anyway takes the slot of a less used one. One of the CPU's does so only if the
        hits that this should bring pay for its copy. An expert that this pass needs never loses its slot.
        """
        experts = self.expert_in_slot.tolist()
        present = {expert: slot for slot, expert in enumerate(experts) if expert in rows}
        plan = FetchPlan(present, admitted={}, passing=[], computed=[])

        slot_rates = np.where(self.expert_in_slot == EMPTY, -np.inf, self.rates[self.expert_in_slot])
        least_used_first = slot_rates.argsort(kind="stable").tolist()
        evictable = (slot for slot in least_used_first if experts[slot] not in rows)
        slot = next(evictable, None)

        missing = self.most_used_first(rows.keys() - present.keys())
        penalties: dict[int, float] = {}  # This has the CPU's experts.
        if timings is not None:
            cheapest_first = sorted(reversed(missing), key=rows.__getitem__)
            count = timings.split([rows[expert] for expert in cheapest_first], num_links)
            penalties = dict.fromkeys(cheapest_first[:count], timings.hits_per_copy)

        for expert in missing:
            penalty = penalties.get(expert, 0)
            if slot is not None and HORIZON_TOKENS * (self.rates[expert] - slot_rates[slot]) > penalty:
                plan.admitted[expert] = slot
                slot = next(evictable, None)
            elif penalty > 0:
                plan.computed.append(expert)
            else:
                plan.passing.append(expert)
        return plan


def assign_gpus(trunk_sizes: Sequence[int], expert_bytes: int, gpu_rooms: Sequence[int]) -> list[int | None]:
    """Return an index into `gpu_rooms` for each of a model's parts in order, or None for one that stays on the host.

    `trunk_sizes` are the parts' bytes without their packed experts, and `expert_bytes` is the sum of those. A model
    that fits the first GPU stays on it. Otherwise the trunk takes the same fraction of each GPU's room, the smallest
    that holds it, and the rest is left for the experts' slots.
    """
    if sum(trunk_sizes) + expert_bytes <= gpu_rooms[0]:
        return [0] * len(trunk_sizes)
    for percent in range(1, 100):
        gpus = fill_in_order(trunk_sizes, [percent / 100 * room for room in gpu_rooms])
        if None not in gpus:
            return gpus
    return fill_in_order(trunk_sizes, gpu_rooms)


def fill_in_order(sizes: Sequence[int], limits: Sequence[float]) -> list[int | None]:
    """Put parts on one GPU until the next would pass its limit, and then go on to the next GPU, and at last to None."""
    gpus: list[int | None] = []
    gpu = 0
    used = 0
    for size in sizes:
        while gpu < len(limits) and used + size > limits[gpu]:
            gpu += 1
            used = 0
        gpus.append(gpu if gpu < len(limits) else None)
        used += size
    return gpus
