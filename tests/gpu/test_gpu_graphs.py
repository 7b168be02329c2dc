"""Decoding steps as CUDA graphs."""

import gc
import random

import pytest
import torch
import torch.distributed as dist
from gpu_helpers import GPU, each_place, needs_simulation, on_gpu, recorder, with_slots
from helpers import assert_equal, greedy, load, logits, random_ids, warm_cache
from simulation.allocator import allocators
from simulation.state import counting

from kimi_k3 import CacheGroup
from kimi_k3.cache.layers import LatentLayer
from kimi_k3.inference import graphs
from kimi_k3.training.expert_parallel import ExpertParallel

pytestmark = pytest.mark.gpu


@pytest.fixture
def warnings(monkeypatch):
    monkeypatch.setattr(graphs.logger, "warning_once", (found := []).append)
    return found


@pytest.mark.parametrize(("slots", "options"), [(12, {"num_beams": 2}), (4, {"cache_implementation": "static"})])
@each_place
def test_graphs_give_the_tokens_of_the_cpu(small, on_cpu, places, slots, options):
    model, ids = on_gpu(small, device_map=places), random_ids(2, 9)
    mask = (torch.arange(9) >= torch.tensor([[0], [4]])).long()
    with_slots(model, slots)
    for rows in 2, 1:
        found = greedy(model, ids[:rows].to(GPU), 5, attention_mask=mask[:rows].to(GPU), **options)
        assert torch.equal(found.cpu(), greedy(on_cpu, ids[:rows], 5, attention_mask=mask[:rows], **options))
    assert len(recorder(model).captures) == 2 and not recorder(model).failed_keys


@each_place
def test_one_capture_serves_any_group_of_caches(small, on_cpu, places):
    model, choices = on_gpu(small, device_map=places), random.Random(0)
    rows = [random_ids(1, 12, seed=seed) for seed in range(4)]
    expected = [logits(on_cpu, row)[0] for row in rows]
    caches = [warm_cache(model, row[:, : 1 + index].to(GPU)) for index, row in enumerate(rows)]
    caches[0].mark([3])
    for _ in range(7):
        members = choices.sample(range(4), 3)
        positions = [caches[index].get_seq_length() for index in members]
        ids = torch.stack([rows[index][0, at] for index, at in zip(members, positions, strict=True)])
        found = logits(model, ids[None].to(GPU), cache=CacheGroup([caches[index] for index in members], [1] * 3))
        assert_equal(found[0], torch.stack([expected[index][at] for index, at in zip(members, positions, strict=True)]))
        caches[members[0]] = caches[members[0]].branch() if members[0] else caches[0]  # It moves, and the old one goes.
    assert len(recorder(model).captures) == 1
    caches[0].restore(caches[0].snapshot(3))
    assert_equal(logits(model, rows[0][:, 3:4].to(GPU), cache=caches[0])[0], expected[0][3:4])


def test_a_graph_is_not_replayed_on_a_cache_of_another_kind(small, on_cpu):
    model, ids = on_gpu(small), random_ids(1, 3)
    greedy(model, ids.to(GPU), 4)
    with pytest.raises(ValueError, match=r"on cuda:0, not .* on cpu"):
        logits(model, ids[:, 2:].to(GPU), cache=warm_cache(on_cpu, ids[:, :2]))


def test_padding_in_the_middle_of_a_reply(small, on_cpu):
    model, ids = on_gpu(small), random_ids(2, 7)
    mask = torch.tensor([[1] * 7, [0, 1, 1, 0, 1, 0, 1]])
    cache = warm_cache(model, ids[:, :2].to(GPU), attention_mask=mask[:, :2].to(GPU))
    for end in range(3, 8):
        found = logits(model, ids[:, end - 1 : end].to(GPU), attention_mask=mask[:, :end].to(GPU), cache=cache)
    assert_equal(found, logits(on_cpu, ids, attention_mask=mask)[:, -1:])


@pytest.mark.parametrize("kind", ["plain", "padded", "group"])
@each_place
def test_a_resident_step_launches_only_its_graphs_and_never_waits(small, places, kind):
    model, ids = on_gpu(small, device_map=places), random_ids(2, 6).to(GPU)
    mask = (torch.arange(6, device=GPU) >= 1).expand(2, -1)
    caches = [warm_cache(model, row[None, :2]) for row in ids]
    cache = caches[0].join(caches[1])

    def step(end):
        if kind == "group":
            return logits(model, ids[None, :, end - 1], cache=CacheGroup(caches, [1, 1]))
        return logits(
            model, ids[:, end - 1 : end], cache=cache, attention_mask=mask[:, :end] if kind == "padded" else None
        )

    for end in 3, 4, 5:
        step(end)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with counting() as counts:
            step(6)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    # On a real GPU, nothing is counted.
    assert len(counts.of("graph")) in (0, len(set(places.values()))) and counts.launches.total() <= 12


def test_a_models_graphs_outlive_another_models(small, on_cpu):
    first, second, ids = on_gpu(small), on_gpu(small), random_ids(1, 3)
    for model in first, second:
        greedy(model, ids.to(GPU), 4)
    assert recorder(first).sites[GPU].stream != recorder(second).sites[GPU].stream
    first.close()
    torch.cuda.empty_cache()
    assert torch.equal(greedy(second, ids.to(GPU), 4).cpu(), greedy(on_cpu, ids, 4))


def test_ctrl_c_as_a_capture_begins(small, on_cpu, monkeypatch):
    model, ids, begin = on_gpu(small), random_ids(1, 3), torch.cuda.CUDAGraph.capture_begin

    def interrupted(*args, **kwargs):
        begin(*args, **kwargs)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch.cuda.CUDAGraph, "capture_begin", interrupted)
        greedy(model, ids.to(GPU), 4)
    assert torch.equal(greedy(model, ids.to(GPU), 4).cpu(), greedy(on_cpu, ids, 4)) and recorder(model).captures


def test_a_step_finds_latents_that_have_grown(small, on_cpu, monkeypatch):
    monkeypatch.setattr(LatentLayer, "min_growth", 1)
    model, ids = on_gpu(small), random_ids(1, 8)
    cache = warm_cache(model, ids[:, :1].to(GPU))
    found = [logits(model, token, cache=cache) for token in ids[:, 1:].to(GPU).split(1, dim=1)]
    assert_equal(torch.cat(found, dim=1), logits(on_cpu, ids)[:, 1:])


def test_replies_leave_no_memory_behind(small):
    model, ids, reserved = on_gpu(small), random_ids(1, 3).to(GPU), []
    for _ in range(4):
        greedy(model, ids, 4)
        gc.collect()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[1] == reserved[-1] and len(recorder(model).captures) == 1


@needs_simulation
@pytest.mark.parametrize("is_cached", [True, False])
def test_a_capture_that_lacks_memory(small, on_cpu, monkeypatch, warnings, is_cached):
    """The GPU is full, either with memory that torch has only cached, or really."""
    model, ids = on_gpu(small), random_ids(1, 6)
    cache = warm_cache(model, ids[:, :2].to(GPU))
    logits(model, ids[:, 2:3].to(GPU), cache=cache)
    gc.collect()
    torch.cuda.empty_cache()
    if is_cached:
        torch.empty(100 << 20, dtype=torch.uint8, device=GPU)
    else:
        monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)
    monkeypatch.setattr(allocators[GPU], "capacity", torch.cuda.memory_reserved())
    found = [logits(model, token, cache=cache) for token in ids[:, 3:].to(GPU).split(1, dim=1)]
    assert_equal(torch.cat(found, dim=1), logits(on_cpu, ids)[:, 3:])
    assert bool(recorder(model).captures) == is_cached and ("out of memory" in "".join(warnings)) != is_cached


def test_sizes_that_the_kernels_decline_are_not_captured(checkpoint, warnings):
    folder, ids = checkpoint(num_hidden_layers=4, kv_lora_rank=544), random_ids(1, 4)
    model, on_cpu = on_gpu(folder), load(folder)
    for prompt in ids, ids.flip(1):
        assert torch.equal(greedy(model, prompt.to(GPU), 4).cpu(), greedy(on_cpu, prompt, 4))
    assert not recorder(model).captures and "sizes of attention" in warnings[0]


def test_expert_parallelism_is_not_captured(small, on_cpu, warnings):
    model, ids = on_gpu(small), random_ids(1, 4)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for layer in model.base_model.layers[1:]:
            layer.block_sparse_moe.dispatcher = ExpertParallel(dist.group.WORLD, dist.group.WORLD, 0, 1, 1)
        assert torch.equal(greedy(model, ids.to(GPU), 4).cpu(), greedy(on_cpu, ids, 4))
    finally:
        dist.destroy_process_group()
    assert not recorder(model).captures and not warnings
