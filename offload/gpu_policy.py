"""The decisions about GPUs, as plain logic that touches no device.

They are which layers go on which GPU, which of a layer's experts stay in its slots there, and whether the other experts
are copied for one pass or computed on the CPU.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

HORIZON_TOKENS = 32  # An expert's use is averaged over about this many tokens, and expected to last for as many more.
EMPTY = -1  # This stands for the expert in a slot that has none.


class ExpertTimings(NamedTuple):
    """The seconds that one expert takes."""

    copy: float  # This is for copying it to the GPU, by way of a pinned buffer.
    one_row: float  # This is for computing one row on the CPU, which takes as long as reading the weights.
    per_row: float  # This is for each of many rows on the CPU.

    def on_cpu(self, rows: int) -> float:
        return max(self.one_row, rows * self.per_row)

    def copy_penalty(self, rows: int) -> float:
        """Return how much longer a copy takes than computing these rows on the CPU, in units of `one_row`, or 0."""
        return max(0, self.copy - self.on_cpu(rows)) / self.one_row


class FetchPlan(NamedTuple):
    """What happens to the experts that a pass needs. Each is in exactly one of these."""

    present: dict[int, int]  # These are on the GPU already, each in the slot given.
    admitted: dict[int, int]  # These are copied into the slot given, and stay.
    passing: list[int]  # These are copied for this pass alone.
    computed: list[int]  # These are computed on the CPU.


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

    def plan(self, rows: Mapping[int, int], timings: ExpertTimings | None) -> FetchPlan:
        """Plan a pass, given each needed expert's number of rows. Without `timings`, nothing is computed on the CPU.

        A missing expert takes the slot of the least used one if the CPU time that this should save pays for its copy.
        An expert that this pass needs never loses its slot.
        """
        experts = self.expert_in_slot.tolist()
        present = {expert: slot for slot, expert in enumerate(experts) if expert in rows}
        plan = FetchPlan(present, admitted={}, passing=[], computed=[])

        slot_rates = np.where(self.expert_in_slot == EMPTY, -np.inf, self.rates[self.expert_in_slot])
        least_used_first = slot_rates.argsort(kind="stable").tolist()
        evictable = (slot for slot in least_used_first if experts[slot] not in rows)
        slot = next(evictable, None)

        missing = rows.keys() - present.keys()
        for expert in sorted(missing, key=lambda expert: (-self.rates[expert], expert)):
            penalty = 0 if timings is None else timings.copy_penalty(rows[expert])
            # Each further hit within the horizon saves one `one_row`, which is the penalty's unit.
            if slot is not None and HORIZON_TOKENS * (self.rates[expert] - slot_rates[slot]) > penalty:
                plan.admitted[expert] = slot
                slot = next(evictable, None)
            elif penalty > 0:
                plan.computed.append(expert)
            else:
                plan.passing.append(expert)
        return plan


def share_slots(expert_counts: Sequence[int], capacity: int) -> list[int]:
    """Share slots among layers with these numbers of experts: equally, since a layer's first slots gain the most."""
    num_layers = len(expert_counts)
    shares = [0] * num_layers
    slots_left = max(0, capacity)
    # The smallest layers come first, so that the others get what those cannot use.
    smallest_first = sorted(range(num_layers), key=lambda layer: expert_counts[layer])
    for num_served, layer in enumerate(smallest_first):
        equal_share = slots_left // (num_layers - num_served)
        shares[layer] = min(expert_counts[layer], equal_share)
        slots_left -= shares[layer]
    return shares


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
