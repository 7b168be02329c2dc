"""K3.1's sparse attention on a GPU, and the memory that either model takes after a long context."""

import pytest
import torch
from gpu_helpers import GPU, IS_SIMULATED, SMALL, SMALL_K31, each_place, needs_simulation, on_gpu, recorder
from helpers import assert_equal, assert_same_gradients, gradients, greedy, load, logits, random_ids, warm_cache
from simulation.state import counting

from kimi_k3 import CacheGroup
from kimi_k3.kernels import triton_indexer, triton_scratch
from kimi_k3.network import key_blocks

pytestmark = pytest.mark.gpu


@each_place
def test_one_capture_serves_padded_beams_below_and_above_the_top_k(small_k31, k31_on_cpu, places):
    model, ids = on_gpu(small_k31, device_map=places), random_ids(2, 3)
    mask = torch.tensor([[1, 1, 1], [0, 1, 1]])
    found = greedy(model, ids.to(GPU), 8, attention_mask=mask.to(GPU), num_beams=2)
    assert torch.equal(found.cpu(), greedy(k31_on_cpu, ids, 8, attention_mask=mask, num_beams=2))
    assert len(recorder(model).captures) == 1 and not recorder(model).failed_keys


@each_place
def test_a_group_of_caches_is_replayed_without_a_wait(small_k31, k31_on_cpu, places):
    model, ids, lengths = on_gpu(small_k31, device_map=places), random_ids(2, 20), torch.tensor([3, 15])
    caches = [warm_cache(model, row[None, :length].to(GPU)) for row, length in zip(ids, lengths, strict=True)]
    expected = logits(k31_on_cpu, ids)
    for step in range(5):
        tokens = ids[[0, 1], lengths + step][None].to(GPU)
        with counting() as counts:
            found = logits(model, tokens, cache=CacheGroup(caches, [1, 1]))
        assert_equal(found[0], expected[[0, 1], lengths + step])
    assert len(recorder(model).captures) == 1 and not counts.waits and counts.launches.total() <= 12


@pytest.mark.parametrize(("changes", "num_captures"), [(SMALL, 1), (SMALL_K31, 2)], ids=["k3", "k31"])
def test_a_cache_outgrows_the_room_for_its_scores(checkpoint, monkeypatch, changes, num_captures):
    monkeypatch.setattr(triton_scratch, "FIRST_KEY_LIMIT", 8)
    folder, ids = checkpoint(**changes), random_ids(1, 11)
    model = on_gpu(folder)
    cache = warm_cache(model, ids[:, :5].to(GPU))
    found = [logits(model, token, cache=cache) for token in ids[:, 5:].to(GPU).split(1, dim=1)]
    assert_equal(torch.cat(found, dim=1), logits(load(folder, backend="torch"), ids)[:, 5:])
    assert len(recorder(model).captures) == num_captures


@needs_simulation
def test_the_launches_of_a_sparse_layer(small_k31, monkeypatch):
    model, ids = on_gpu(small_k31, torch.bfloat16), random_ids(1, 9).to(GPU)
    caches = [warm_cache(model, ids) for _ in range(2)]
    logits(model, ids[:, :1], cache=caches[0])  # This runs the self-tests and the tuning.
    layer = model.base_model.layers[3]
    forward, by_layer = type(layer).forward, {}

    def counted(layer, *args, **kwargs):  # A hook would turn the fast paths off.
        with counting() as by_layer[layer]:
            return forward(layer, *args, **kwargs)

    monkeypatch.setattr(type(layer), "forward", counted)
    logits(model, ids[:, :1], cache=caches[1])
    launches = by_layer[layer].launches
    assert launches["score_keys_kernel"] == 1 and launches.total() <= 38 and not by_layer[layer].waits
    assert not launches.keys() & {"clone", "copy_", "_to_copy"}


def test_k31_with_packing_and_drafts(small_k31, k31_on_cpu):
    model, ids = on_gpu(small_k31), random_ids(1, 24)
    positions = torch.cat([torch.arange(15), torch.arange(9)])[None]
    found = logits(model, ids.to(GPU), position_ids=positions.to(GPU), use_cache=False)
    assert_equal(found, torch.cat([logits(k31_on_cpu, part) for part in ids.split(15, dim=1)], dim=1))
    ids = ids.repeat(1, 2)
    assert torch.equal(greedy(model, ids.to(GPU), 4, prompt_lookup_num_tokens=3).cpu(), greedy(k31_on_cpu, ids, 4))


def test_a_training_step_of_k31(small_k31, k31_on_cpu):
    model, ids = on_gpu(small_k31), random_ids(1, 12)
    found, expected = model(ids.to(GPU), labels=ids.to(GPU)).loss, k31_on_cpu(ids, labels=ids).loss
    assert_same_gradients(gradients(model, found), gradients(k31_on_cpu, expected))


def test_a_padded_chunk_attends_in_blocks(small, on_cpu, monkeypatch):
    monkeypatch.setattr(key_blocks, "KEY_BLOCK", 1)
    model, ids = on_gpu(small), random_ids(2, 150)
    mask = torch.arange(150) >= torch.tensor([[0], [75]])
    cache = warm_cache(model, ids[:, :80].to(GPU), attention_mask=mask[:, :80].to(GPU))
    with counting() as counts:
        found = logits(model, ids[:, 80:].to(GPU), attention_mask=mask.to(GPU), cache=cache)
    assert_equal(found, logits(on_cpu, ids, attention_mask=mask)[:, 80:])
    assert not IS_SIMULATED or counts.launches["attend_block_kernel"] >= 3


def with_random_context(model, length):
    """A cache with room for a chunk, whose latents no prompt has made."""
    cache = warm_cache(model, random_ids(1, 1).to(GPU))
    for layer in cache.mla_layers().values():
        layer.set_buffer(torch.randn(1, 1, length + 256, layer.buffer.shape[-1], device=GPU), length)
    for layer in cache.kda_layers().values():
        layer.length = length
    cache.known_tokens = cache.tokens
    return cache


@pytest.mark.parametrize("changes", [SMALL, SMALL_K31], ids=["k3", "k31"])
def test_the_memory_of_a_chunk_does_not_grow_with_the_context(checkpoint, monkeypatch, changes):
    monkeypatch.setattr(triton_indexer, "MAX_INDEX_SCORES", 1 << 17)
    model, ids, peaks = on_gpu(checkpoint(**changes)), random_ids(1, 128).to(GPU), []
    for length in 2048, 2048, 16384:  # The first also runs the self-tests.
        cache = with_random_context(model, length)
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        logits(model, ids, cache=cache)
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[2] <= peaks[1]
