"""Experts in a GPU's slots, and the ways of those that are not there."""

import copy
import gc
import weakref

import pytest
import torch
from gpu_helpers import GPU, SPEEDS, on_gpu, with_slots
from helpers import (
    assert_equal,
    assert_same_gradients,
    experts_on_disk,
    gradients,
    greedy,
    load,
    logits,
    random_ids,
)

from kimi_k3 import KimiK3Cache
from kimi_k3.offload.budget import PassSize

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("slots", "speeds", "on_disk"), [(0, "copy", False), (3, "cpu", True), (5, "both", True), (3, "measured", False)]
)
def test_any_share_of_the_experts_gives_the_same_logits(small, on_cpu, slots, speeds, on_disk):
    places = experts_on_disk(1, 2, 3) if on_disk else {}
    model, ids = on_gpu(small, device_map=places | {"": GPU}), random_ids(1, 16)
    for name in list(places)[2:]:
        model.get_submodule(name).stays_on_host = False  # as for experts that the budget leaves on disk
    pool, cache = with_slots(model, slots, SPEEDS[speeds]), KimiK3Cache(model.config)
    pool.link.needed = pool.link.found = pool.link.copied = 0
    found = [logits(model, part, cache=cache) for part in ids.to(GPU).split([12, 1, 1, 1, 1], dim=1)]
    assert_equal(torch.cat(found, dim=1), logits(on_cpu, ids))
    assert not any(layer.on_gpu.is_resident for layer in pool.layers) and min(pool.link.timings[1:]) > 0
    assert not on_disk or not len(pool.layers[0].on_gpu.slots)
    computed = pool.link.needed - pool.link.found - pool.link.copied
    assert {"copy": not computed, "cpu": computed, "both": computed and pool.link.copied > 15, "measured": True}[speeds]


@pytest.mark.parametrize("slots", [12, 2])
def test_gradients_with_adapters_on_the_experts(checkpoint, slots):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        settings = peft.LoraConfig(target_modules=["q_proj", "w1", "layer_w2"], init_lora_weights=False, lora_alpha=1)
        return peft.get_peft_model(model, settings)

    ids, folder = random_ids(1, 9), checkpoint(num_hidden_layers=2)
    expected, model = adapted(load(folder, backend="torch")), adapted(load(folder, backend="triton")).to(GPU)
    with_slots(model.get_base_model(), slots, SPEEDS["cpu"])
    found = gradients(model, model(ids.to(GPU), labels=ids.to(GPU)).loss)
    assert_same_gradients(found, gradients(expected, expected(ids, labels=ids).loss))
    assert_equal(logits(model, ids.to(GPU)), logits(expected, ids))


def test_max_memory_sizes_the_slots_and_a_large_pass_takes_some_back(small):
    folder, ids = small, random_ids(1, 2).to(GPU)
    logits(model := on_gpu(folder, max_memory={0: "2GB"}), ids)
    (pool,) = model.base_model.runtime.gpu_memory.pools
    assert 1.5e9 < pool.budget <= 2e9 and [len(layer.on_gpu.slots) for layer in pool.layers] == [12] * 3
    greedy(model, ids)
    pool.budget, old = pool.reserved + 36 * pool.link.layout.size, weakref.ref(pool.layers[0].on_gpu)
    model.base_model.runtime.reserve(model.base_model, PassSize(rows=64, tokens=4096, num_cached=0))
    assert [len(layer.on_gpu.slots) for layer in pool.layers] == [0] * 3 and old() is None
    assert_equal(logits(copy.deepcopy(model), ids), logits(model, ids))


def test_dropping_a_model_frees_its_slots_at_once(small):
    model = on_gpu(small)
    with_slots(model, 3)
    greedy(model, random_ids(1, 2).to(GPU))
    gc.collect()
    slots = weakref.ref(model.base_model.layers[1].block_sparse_moe.experts.on_gpu.slots)
    del model
    assert slots() is None
