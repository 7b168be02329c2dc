"""Slots, the choice between copying and the CPU, and spreading layers, as plain logic."""

import random
from collections import Counter

import pytest

from kimi_k3.offload.budget import share_slots
from kimi_k3.offload.gpu_policy import ExpertTimings, SlotPlanner, assign_gpus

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
        assert len(planner.expert_in_slot) == slots and (speeds is not None or not errands.computed)


@pytest.mark.parametrize("seed", range(20))
def test_the_cpu_and_the_links_end_as_soon_as_they_can(seed):
    choices = random.Random(seed)
    speeds = ExpertTimings(choices.uniform(0.1, 9), 1.0, 0.1)
    num_links = choices.choice([1, 3])
    rows = {expert: choices.choice([1, 1, 5, 60]) for expert in range(30)}
    plan = SlotPlanner(30, 0).plan(rows, speeds, num_links)

    def seconds(computed):
        return max(sum(map(speeds.on_cpu, computed)), (30 - len(computed)) * speeds.copy / num_links)

    best = min(seconds(sorted(rows.values())[:count]) for count in range(31))
    assert seconds([rows[expert] for expert in plan.computed]) == pytest.approx(best)

    rounds = plan.rounds(num_links, group_size=4)
    assert sorted(x for copied, computed in rounds for share in (*copied, computed) for x in share) == sorted(rows)
    assert all(len(share) <= 4 for copied, _ in rounds for share in copied)


def test_slots_follow_lasting_use_and_not_one_token():
    planner = SlotPlanner(9, 1)
    assert run(planner, {0: 1}, SLOW_LINK).admitted == {0: 0}
    assert [bool(run(planner, {5: 1}, SLOW_LINK).admitted) for _ in range(7)] == [False] * 5 + [True, False]


def test_empty_slots_take_the_most_used_experts():
    planner = SlotPlanner(9, 3)
    planner.observe({7: 3, 4: 2, 5: 1}, 3)
    planner.occupy(1, 7)
    assert planner.fill_empty() == {4: 0, 5: 2}


@pytest.mark.parametrize("speeds", [SLOW_LINK, FAST_LINK])
def test_even_routing_keeps_the_link_and_the_cpu_busy(speeds):
    choices = random.Random(0)
    planner = SlotPlanner(64, 16)
    seconds = []
    for _ in range(400):
        plan = run(planner, dict.fromkeys(choices.sample(range(64), 16), 1), speeds)
        seconds.append(max((len(plan.admitted) + len(plan.passing)) * speeds.copy, len(plan.computed) * speeds.one_row))
    assert sum(seconds[100:]) / 300 < 1.1 * 12 / (1 / speeds.copy + 1 / speeds.one_row)


def test_sharing_slots():
    assert share_slots([12, 0, 12, 12], 20) == [6, 0, 7, 7]
    assert share_slots([12, 12], 99) == [12, 12] and share_slots([12, 12], -5) == [0, 0]


def test_spreading():
    assert assign_gpus([10] * 4, 50, [100, 100]) == [0] * 4
    assert assign_gpus([10] * 6, 1000, [200, 100]) == [0, 0, 0, 0, 1, 1]
    assert assign_gpus([10] * 6, 1000, [25, -5, 15]) == [0, 0, 2, None, None, None]
