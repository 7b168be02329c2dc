"""Slots, the choice between copying and the CPU, and spreading layers, as plain logic."""

import random
from collections import Counter

import pytest

from kimi_k3.offload.gpu_policy import ExpertTimings, SlotPlanner, assign_gpus, share_slots

SLOW_LINK, FAST_LINK = (
    ExpertTimings(copy=3.0, one_row=1.0, per_row=0.1),
    ExpertTimings(copy=0.5, one_row=1.0, per_row=0.1),
)


def run(planner, rows, speeds, tokens=1):
    planner.observe(rows, tokens)
    errands = planner.plan(rows, speeds)
    for expert, slot in errands.admitted.items():
        planner.occupy(slot, expert)
    return errands


@pytest.mark.parametrize("seed", range(10))
def test_each_expert_has_one_errand_and_no_needed_slot_is_taken(seed):
    choices = random.Random(seed)
    planner = SlotPlanner(40, slots := choices.choice([0, 1, 5, 39]))
    for _ in range(50):
        tokens, before = choices.choice([1, 1, 8, 300]), planner.expert_in_slot.copy()
        rows = Counter(x for _ in range(tokens) for x in choices.sample(range(choices.choice([10, 40])), 8))
        errands = run(planner, rows, speeds := choices.choice([SLOW_LINK, FAST_LINK, None]), tokens)
        assert sorted(expert for errand in errands for expert in errand) == sorted(rows)
        assert all(before[slot] == expert for expert, slot in errands.present.items())
        assert all(
            planner.expert_in_slot[slot] == expert for expert, slot in (errands.present | errands.admitted).items()
        )
        assert len(planner.expert_in_slot) == slots and (speeds is SLOW_LINK or not errands.computed)


def test_a_slow_link_computes_decoding_on_the_cpu_and_copies_for_prompts():
    errands = run(SlotPlanner(9, 0), {1: 1, 2: 29, 3: 31}, SLOW_LINK, tokens=40)
    assert (errands.computed, errands.passing) == ([2, 1], [3])


def test_slots_follow_lasting_use_and_not_one_token():
    planner = SlotPlanner(9, 1)
    assert run(planner, {0: 1}, SLOW_LINK).admitted == {0: 0}
    assert [bool(run(planner, {5: 1}, SLOW_LINK).admitted) for _ in range(5)] == [False, False, False, True, False]


def test_even_routing_costs_little_more_than_a_fixed_set():
    choices, planner, seconds = random.Random(0), SlotPlanner(64, 16), []
    for _ in range(400):
        errands = run(planner, dict.fromkeys(choices.sample(range(64), 16), 1), SLOW_LINK)
        seconds.append(len(errands.admitted) * SLOW_LINK.copy + len(errands.computed) * SLOW_LINK.one_row)
    assert sum(seconds[100:]) / 300 < 1.1 * 12


def test_sharing_slots():
    assert share_slots([12, 0, 12, 12], 20) == [6, 0, 7, 7]
    assert share_slots([12, 12], 99) == [12, 12] and share_slots([12, 12], -5) == [0, 0]


def test_spreading():
    assert assign_gpus([10] * 4, 50, [100, 100]) == [0] * 4
    assert assign_gpus([10] * 6, 1000, [200, 100]) == [0, 0, 0, 0, 1, 1]
    assert assign_gpus([10] * 6, 1000, [25, -5, 15]) == [0, 0, 2, None, None, None]
