"""The model on one GPU or on two gives the CPU's results."""

import pytest
import torch
from gpu_helpers import EXPERTS, GPU, IS_SIMULATED, ON_TWO_GPUS, needs_two_gpus, on_gpu
from helpers import DATA, assert_equal, assert_same_gradients, gradients, greedy, load, logits, random_ids, warm_cache
from safetensors.torch import load_file

from kimi_k3 import CacheGroup, KimiK3Cache
from kimi_k3.checkpoint import gpu_placement
from kimi_k3.checkpoint.loading import match_tensors, read_headers
from kimi_k3.cli.main import main
from kimi_k3.offload.gpu_memory import min_activation_bytes
from kimi_k3.training import loss

pytestmark = pytest.mark.gpu


def test_tiny_matches_the_released_code(checkpoint):
    model, want = on_gpu(checkpoint()), load_file(DATA / "tiny.safetensors")
    ids, steps = want["input_ids"].to(GPU), 8 if IS_SIMULATED else 32
    assert model.backend == "triton"
    assert_equal(logits(model, ids), want["logits"])
    assert torch.equal(greedy(model, ids[:, :20], steps)[:, 20:].cpu(), want["greedy_ids"][:, :steps])
    assert "96 of 96 experts" in str(model.memory_report())


def test_bfloat16_is_as_accurate_as_on_the_cpu(checkpoint):
    want, model = load_file(DATA / "tiny.safetensors"), on_gpu(checkpoint(), torch.bfloat16)
    ids, cache = want["input_ids"].to(GPU), KimiK3Cache(model.config)
    steps = 4 if IS_SIMULATED else 50
    parts = ids.split([150 - steps] + [1] * steps, dim=1)
    found = torch.cat([logits(model, part, cache=cache) for part in parts], dim=1).cpu()
    errors = (found - want["logits"]).norm(dim=-1) / want["logits"].norm(dim=-1)
    assert errors.median() < 2.5 * 0.0695  # that of the released code in bf16


def test_a_prepared_trunk_with_padding(small, tmp_path):
    assert main(["prepare", str(small), str(tmp_path), "--mla-bits=4"]) == 0
    ids, mask = random_ids(2, 7), torch.tensor([[1] * 7, [0, 0, 1, 1, 1, 0, 1]])
    model, expected = on_gpu(tmp_path), logits(load(tmp_path, backend="torch"), ids, attention_mask=mask)
    cache = warm_cache(model, ids[:, :5].to(GPU), attention_mask=mask[:, :5].to(GPU))
    for end in 6, 7:
        found = logits(model, ids[:, end - 1 : end].to(GPU), attention_mask=mask[:, :end].to(GPU), cache=cache)
        assert_equal(found[mask[:, end - 1] == 1], expected[mask[:, end - 1] == 1, end - 1 : end])


def test_float_experts_and_groups_of_caches(checkpoint):
    model = on_gpu(checkpoint("tiny-float"))
    on_cpu = load(checkpoint("tiny-float"), backend="torch")
    ids = random_ids(2, 5)
    assert torch.equal(greedy(model, ids.to(GPU)).cpu(), greedy(on_cpu, ids))
    group = CacheGroup([warm_cache(model, row[None, :4].to(GPU)) for row in ids], [1, 1])
    assert_equal(logits(model, ids[None, :, 4].to(GPU), cache=group)[0], logits(on_cpu, ids)[:, 4])


@pytest.mark.parametrize(
    ("places", "backend"),
    [
        ("auto", "auto"),
        ("auto", "torch"),
        ({"": 0, "language_model.model.layers.2": "cpu"}, "auto"),
        ({"": 0, "language_model.model.layers.3": "disk"}, "auto"),
        pytest.param(ON_TWO_GPUS, "auto", marks=needs_two_gpus, id="two GPUs"),
    ],
    ids=str,
)
def test_device_maps_drafts_and_prefixes(small, on_cpu, places, backend):
    model, ids = on_gpu(small, device_map=places, backend=backend), random_ids(1, 30) % 5
    store, expected = model.prefix_store(), greedy(on_cpu, ids, 5)
    for options in {}, {"prompt_lookup_num_tokens": 3}, {}:
        assert torch.equal(greedy(model, ids.to(GPU), 5, prefixes=store, **options).cpu(), expected)
    assert store.reused_tokens == 58


def test_layers_are_spread_by_their_stored_bytes(checkpoint):
    folder, gpus = checkpoint("tiny-packed"), [torch.device("cuda", index) for index in range(2)]
    with torch.device("meta"):
        model = type(loaded := load(folder, device_map="cpu"))(loaded.config)
    claims = match_tensors(model, read_headers([str(folder / "model.safetensors")]), torch.float32)
    work = min_activation_bytes(model.config.get_text_config(), model.dtype)
    for room, places in (10**9, gpus[:1]), (2 * 10**6, gpus), (600_000, [*gpus, torch.device("cpu")]):
        devices = gpu_placement.automatic_devices(model, claims, dict.fromkeys(gpus, work + room))
        assert list(dict.fromkeys(devices.values())) == places
        assert all(any(name.startswith(f"{key}.") for key in devices) for name, _ in model.named_parameters())


def test_a_map_must_keep_a_layer_together(on_cpu):
    devices = gpu_placement.devices_from_map(
        on_cpu, {"": 0, "model.layers.3": "disk", "lm_head": 0, EXPERTS.format(1): "cpu"}
    )
    assert [str(devices[f"language_model.model.layers.{index}"]) for index in (1, 3)] == ["cuda:0", "cpu"]
    for places in {"": 0, "layers.1.self_attn": 1}, {"": 0, EXPERTS.format(1): 1}, {"lm_head": 0}:
        with pytest.raises(ValueError, match="one device"):
            gpu_placement.devices_from_map(on_cpu, places)


@pytest.mark.parametrize("places", [{"": 0}, pytest.param(ON_TWO_GPUS, marks=needs_two_gpus)], ids=["one", "two"])
def test_a_cache_from_a_file_joins_one_on_the_gpu(small, on_cpu, tmp_path, places):
    model, ids = on_gpu(small, device_map=places), random_ids(2, 6)
    warm_cache(on_cpu, ids[:1, :5]).save(tmp_path / "file", on_cpu)
    loaded, live = KimiK3Cache.load(tmp_path / "file", model), warm_cache(model, ids[1:, :5].to(GPU))
    for caches, order in ((loaded, live), [0, 1]), ((live, loaded), [1, 0]):
        found = logits(model, ids[order, 5:].to(GPU), cache=caches[0].join(caches[1]))
        assert_equal(found, logits(on_cpu, ids[order])[:, 5:])


@needs_two_gpus
@pytest.mark.parametrize("logits_at_a_time", [1 << 25, 1000])
def test_outputs_come_back_to_the_first_gpu(small, on_cpu, monkeypatch, logits_at_a_time):
    monkeypatch.setattr(loss, "LOGITS_AT_A_TIME", logits_at_a_time)
    model, ids = on_gpu(small, device_map=ON_TWO_GPUS), random_ids(1, 6)
    found, expected = model(ids.to(GPU), labels=ids.to(GPU)), on_cpu(ids, labels=ids)
    assert found.loss.device == found.logits.device == (found.logits + 0).device == GPU
    assert_equal(found.logits, expected.logits)
    assert_same_gradients(gradients(model, found.loss), gradients(on_cpu, expected.loss))


def test_autocast(small, on_cpu):
    model, ids = on_gpu(small), random_ids(1, 8)
    with torch.autocast("cuda", torch.bfloat16):
        found = model(ids.to(GPU), labels=ids.to(GPU)).loss
        assert greedy(model, ids.to(GPU), 3).shape == (1, 11)
    assert all(x.isfinite().all() for x in gradients(model, found).values())
    assert_equal(found, on_cpu(ids, labels=ids).loss, 0.05)


def test_a_write_to_a_state_dict_reaches_the_gpu(prepared):
    models, ids = [on_gpu(prepared), load(prepared)], random_ids(1, 4)
    before = logits(models[0], ids.to(GPU))
    for model in models:
        for name, tensor in model.state_dict().items():
            if ".layers.1." in name and name.endswith(("w2.weight_packed", "o_proj.weight.qs")):
                tensor.zero_()
    after = logits(models[0], ids.to(GPU))
    assert_equal(after, logits(models[1], ids))
    assert not torch.equal(after, before)
