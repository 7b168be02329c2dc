"""Layers with different numbers of experts on a GPU, and scoring experts there."""

import pytest
import torch
from gpu_helpers import GPU, SMALL, SMALL_K31, SPEEDS, each_place, on_gpu, with_slots
from helpers import assert_equal, greedy, load, logits, random_ids

from kimi_k3 import score_experts

pytestmark = pytest.mark.gpu

COUNTS = [0, 20, 3, 7]


@pytest.mark.parametrize(
    ("sizes", "slots", "speeds", "shares"), [(SMALL, 1, "measured", [1, 1, 1]), (SMALL_K31, 5, "both", [6, 3, 6])]
)
def test_uneven_layers_share_the_slots(checkpoint, sizes, slots, speeds, shares):
    folder, ids = checkpoint(**sizes, n_routed_experts_per_layer=COUNTS), random_ids(1, 12)
    model, on_cpu = on_gpu(folder), load(folder)
    assert_equal(logits(model, ids.to(GPU)), logits(on_cpu, ids))
    pool = with_slots(model, slots, SPEEDS[speeds])
    assert torch.equal(greedy(model, ids.to(GPU), 3).cpu(), greedy(on_cpu, ids, 3))
    assert [len(layer.on_gpu.slots) for layer in pool.layers] == shares


@each_place
def test_the_scores_count_what_each_device_computes(small, on_cpu, places):
    samples = [{"input_ids": random_ids(length, seed=length).tolist()} for length in (16, 7, 6)]
    model = on_gpu(small, device_map=places)
    pool = with_slots(model, 3, SPEEDS["both"])
    pool.link.needed = pool.link.found = pool.link.copied = 0
    found, expected = score_experts(model, samples), score_experts(on_cpu, samples)
    assert pool.link.needed > pool.link.found + pool.link.copied  # The CPU took the rest.
    for index, sums in expected.sums.items():
        assert_equal(found.sums[index], sums)
        assert torch.equal(found.counts[index], expected.counts[index])
