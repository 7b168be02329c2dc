"""Checkpoints whose layers have different numbers of experts, in K3 and in K3.1."""

import json

import pytest
import torch
from helpers import (
    INDEXER,
    assert_equal,
    experts_on_disk,
    greedy,
    load,
    logits,
    min_budget,
    random_ids,
    stored,
    warm_cache,
)

from kimi_k3 import KimiK3Cache
from kimi_k3.cli.main import main

COUNTS = [0, 20, 3, 7]
IDS = random_ids(2, 40)


@pytest.fixture(scope="module", params=[{}, pytest.param(INDEXER, marks=pytest.mark.slow)], ids=["k3", "k31"])
def folder(request, checkpoint):
    return checkpoint(**request.param | {"num_hidden_layers": 4}, n_routed_experts_per_layer=COUNTS)


@pytest.fixture(scope="module")
def whole(folder):
    return load(folder)


def test_a_small_layer_leaves_its_slots_to_the_others(folder, whole):
    model = load(folder, device_map=experts_on_disk(1, 2, 3))
    assert torch.equal(logits(model, IDS), logits(whole, IDS))
    bytes_read = model.memory_report(measure_disk=False).bytes_read
    logits(model, IDS)
    report = model.memory_report()
    assert (report.cache_slots, report.bytes_read, report.disk_bytes_per_token) == (30, bytes_read, 0)
    expert_bytes = report.experts.total / 30
    assert report.bytes_per_token == pytest.approx(report.trunk.total + 3 * 3 * expert_bytes)

    cache = model.base_model.runtime.host_memory.expert_cache
    cache.resize(15 * cache.slot_size)
    assert [cache.quotas.quota(layer) for layer in range(3)] == [6, 3, 6]
    assert model.memory_report(False).disk_bytes_per_token == pytest.approx(3 * (14 / 20 + 1 / 7) * expert_bytes)


@pytest.mark.slow
def test_the_smallest_budget(folder, whole):
    model = load(folder, max_memory={"cpu": min_budget(folder)})
    assert_equal(logits(model, IDS), logits(load(folder, backend="torch"), IDS))
    assert torch.equal(greedy(model, IDS), greedy(whole, IDS))


@pytest.mark.slow
def test_saving_and_cache_files(folder, whole, tmp_path):
    load(folder, "auto").save_pretrained(tmp_path / "saved")
    saved, original = stored(tmp_path / "saved"), stored(folder)
    assert saved.keys() == original.keys() and all(torch.equal(saved[name], x) for name, x in original.items())
    config = json.loads((tmp_path / "saved" / "config.json").read_text())
    assert config["text_config"]["n_routed_experts_per_layer"] == COUNTS

    warm_cache(whole, IDS[:, :30]).save(tmp_path / "cache.safetensors", whole)
    model = load(tmp_path / "saved", device_map=experts_on_disk(1, 2))
    cache = KimiK3Cache.load(tmp_path / "cache.safetensors", model)
    assert_equal(logits(model, IDS[:, 30:], past_key_values=cache), logits(whole, IDS)[:, 30:])


@pytest.mark.slow
def test_prepare_and_inspect(folder, tmp_path, capsys):
    assert main(["prepare", str(folder), str(tmp_path)]) == main(["inspect", str(tmp_path)]) == 0
    assert "3 experts a token, of 3 to 20 in a layer" in capsys.readouterr().out
    found = stored(tmp_path)
    assert all(torch.equal(found[name], x) for name, x in stored(folder).items() if ".experts." in name)
