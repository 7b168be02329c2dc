"""Budgets and device maps: where the weights go, and that the answers do not depend on it."""

import copy
import functools
import re
import subprocess
import sys
import weakref

import pytest
import torch
from helpers import (
    TINY_PRESETS,
    assert_equal,
    digests,
    experts_on_disk,
    gradients,
    greedy,
    load,
    logits,
    min_budget,
    random_ids,
    stored,
    write_shifted,
)
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from kimi_k3 import KimiK3ForCausalLM, KimiK3Model
from kimi_k3.checkpoint import loading
from kimi_k3.cli.main import main
from kimi_k3.offload import budget, claims, disk_matrix
from kimi_k3.offload import disk_slots as slots
from kimi_k3.offload.budget import parse_size
from kimi_k3.weights import waves

MOE_LAYERS = range(1, 9)
EXPERT_BYTES = 9792


@pytest.fixture(autouse=True, scope="module")
def small_reads():
    """So that tiny matrices have several slabs, and tiny experts several pieces."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(disk_matrix, "SLAB_BYTES", 20_000)
        patch.setattr(slots, "MAX_READ_BYTES", 8192)
        patch.setattr(loading, "MIN_PRIVATE_MAP_BYTES", 30_000)
        yield


@pytest.fixture(scope="module")
def layouts(checkpoint, tmp_path_factory):
    @functools.cache
    def make(name):
        if name in TINY_PRESETS:
            return checkpoint(name)
        folder = tmp_path_factory.mktemp(name)
        if name == "shifted":
            tensors = {name: x for name, x in stored(checkpoint()).items() if name.startswith("language_model.")}
            write_shifted(folder, checkpoint(), tensors, 1)
        elif name == "scattered":
            load(checkpoint(), "auto").save_pretrained(folder)
            shuffle_into_shards(folder)
        else:
            assert main(["prepare", str(checkpoint()), str(folder), "--bits", "4"]) == 0
        return folder

    return make


def shuffle_into_shards(folder):
    """An expert's six tensors then lie apart, in three files."""
    from safetensors.torch import save_file

    from kimi_k3.checkpoint.saving import write_index

    tensors = {name: x.clone() for name, x in stored(folder).items()}
    for path in folder.glob("*.safetensors"):
        path.unlink()
    shards = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(sorted(tensors))}
    for shard in set(shards.values()):
        save_file({name: x for name, x in tensors.items() if shards[name] == shard}, folder / shard)
    write_index(folder / "model.safetensors.index.json", shards, 0)


def set_spare_bytes(model, num_bytes):
    """Without a claim, the figure stays as it is while other models come and go."""
    plan = model.base_model.runtime.host_memory.plan
    del claims.LEDGER.claims[plan]
    plan.spare_bytes = num_bytes


def skew_routing(model, seed, strength):
    generator = torch.Generator().manual_seed(seed)
    for name, bias in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            bias += strength * torch.randn(bias.shape, generator=generator)
    return model


@pytest.mark.parametrize("layout", [*TINY_PRESETS, "shifted", "scattered", "prepared"])
@settings(max_examples=4, deadline=None, derandomize=True, phases=[Phase.generate])
@given(data=st.data())
@pytest.mark.slow
def test_any_budget_gives_the_resident_logits_and_gradients(layouts, layout, data):
    folder, draw = layouts(layout), data.draw
    backend, seed = draw(st.sampled_from(["cpu", "torch"])), draw(st.integers(0, 999))
    routing = seed, draw(st.sampled_from([0, 0.1, 10]))
    resident = skew_routing(load(folder, backend=backend), *routing)
    report, least = resident.memory_report(), min_budget(folder)
    whole = report.trunk.in_memory + report.experts.in_memory + report.embeddings.in_memory
    limit = least + (whole - least - 1) * draw(st.integers(0, 20)) // 20
    model = skew_routing(load(folder, backend=backend, max_memory={"cpu": limit}), *routing)
    assert model.base_model.runtime.host_memory.plan.on_disk
    for turn in range(3):
        ids = random_ids(draw(st.integers(1, 2)), draw(st.sampled_from([1, 2, 5, 30])), seed=seed + turn)
        assert_equal(logits(model, ids), logits(resident, ids))
    if draw(st.booleans()):
        model.train().gradient_checkpointing_enable()
    ids = random_ids(2, 9, seed=seed)
    found, wanted = (gradients(x, x(ids, labels=ids).loss) for x in (model, resident))
    assert found.keys() == wanted.keys()
    for name in wanted:
        assert_equal(found[name], wanted[name])


@pytest.mark.parametrize("slots", [0, 1, 7, 24, 96])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.mostly_slow
def test_the_cache_does_not_change_a_bit(checkpoint, slots, dtype, monkeypatch):
    monkeypatch.setattr(waves, "WAVE_VALUES", 20 * 64)
    model, resident = load(checkpoint(), dtype, device_map=experts_on_disk(*MOE_LAYERS)), load(checkpoint(), dtype)
    placement, ids = model.base_model.runtime.host_memory, random_ids(2, 20)
    set_spare_bytes(model, slots * placement.expert_cache.slot_size)
    mask = torch.ones_like(ids).triu(-1).index_fill(1, torch.tensor(3), 0)
    for _ in range(2):
        assert torch.equal(logits(model, ids, attention_mask=mask), logits(resident, ids, attention_mask=mask))
    assert torch.equal(greedy(model, ids), greedy(resident, ids))
    assert model.memory_report(False).cache_slots == slots


def test_the_least_budget_has_one_slot_and_a_byte_less_is_refused(checkpoint):
    least, ids = min_budget(checkpoint()), random_ids(1, 12)
    with pytest.raises(ValueError, match=f"{least:,} bytes") as refusal:
        load(checkpoint(), max_memory={"cpu": least - 1})
    load(checkpoint(), max_memory={"cpu": re.search(r"(\d+KB)", str(refusal.value))[1]})
    model = load(checkpoint(), max_memory={"cpu": least}, device_map="auto")
    cache = model.base_model.runtime.host_memory.expert_cache
    assert len(cache.ring.slots) == 1 and cache.quotas.capacity == 0
    assert torch.equal(greedy(model, ids), greedy(load(checkpoint()), ids))


@pytest.mark.parametrize(
    "options", [{}, {"device_map": "auto"}, {"device_map": "cpu"}, {"max_memory": {"cpu": "9GiB"}}]
)
def test_what_fits_is_mapped(checkpoint, options):
    model = load(checkpoint(), **options)
    report = model.memory_report()
    assert model.base_model.runtime.host_memory.reader is None and report.disk_bytes_per_token == 0
    assert report.experts.in_memory == 96 * EXPERT_BYTES and report.tokens_per_second is None


@pytest.mark.parametrize("limit", [None, {"cpu": "1000GB"}])
def test_the_budget_is_never_more_than_the_free_memory(checkpoint, monkeypatch, limit):
    monkeypatch.setattr(claims.LEDGER, "claims", weakref.WeakKeyDictionary())
    monkeypatch.setattr(claims, "free_memory", lambda: 3_000_000)
    assert load(checkpoint(), max_memory=limit).memory_report().trunk.on_disk
    monkeypatch.setattr(claims, "free_memory", lambda: 100_000)
    with pytest.raises(ValueError, match=r"machine or container has 95.0kB .* at least \d+KB"):
        load(checkpoint(), max_memory=limit)
    assert not load(checkpoint(), device_map="cpu").memory_report().experts.on_disk


def test_a_map_is_followed_and_nothing_is_written(copied, tmp_path):
    places = experts_on_disk(2, 5) | {"language_model.model.layers.3": "disk", "language_model.lm_head": "disk"}
    places["language_model.model.layers.3.block_sparse_moe.experts"] = torch.device("cpu")
    given_places, before, ids = dict(places), digests(tmp_path), random_ids(1, 9)
    model = load(copied, device_map=places, offload_folder=tmp_path / "offload")
    assert_equal(logits(model, ids), logits(load(copied), ids))
    on_disk = [part.name.removeprefix("language_model.") for part in model.base_model.runtime.host_memory.plan.on_disk]
    assert {re.sub(r"\.self_attn.*|\.block.*_proj", "", name) for name in on_disk} == {
        *(f"model.layers.{index}.block_sparse_moe.experts" for index in (2, 5)),
        *("model.layers.3", "lm_head"),
    }
    assert places == given_places and digests(tmp_path) == before


@pytest.mark.parametrize("kind", [KimiK3ForCausalLM, KimiK3Model])
@pytest.mark.parametrize("prefix", ["", "model.", "language_model.model."])
@pytest.mark.mostly_slow
def test_each_class_takes_each_spelling_of_a_map(checkpoint, kind, prefix):
    model = kind.from_pretrained(checkpoint(), device_map={f"{prefix}layers.1.block_sparse_moe.experts": "disk"})
    assert model.memory_report().experts.on_disk == 12 * EXPERT_BYTES
    assert torch.equal(model(random_ids(1, 4))[0], kind.from_pretrained(checkpoint())(random_ids(1, 4))[0])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_memory": "8GB"}, "dictionary"),
        ({"max_memory": {"CPU": "8GB"}}, "'CPU'"),
        ({"max_memory": {"cpu": "8,5GB"}}, "'8,5GB'"),
        ({"max_memory": {"cpu": -1}}, "number of bytes"),
        ({"device_map": {"model.layers.9": "disk"}}, "layers.9"),
        ({"device_map": {"model.layers.1.block_sparse_moe.experts.3": "disk"}}, "together"),
        ({"device_map": {"": "cpu", "lm_head": "dsik"}}, "dsik"),
        ({"device_map": "cpu", "max_memory": {"cpu": "3MB"}}, 'puts on "cpu"'),
    ],
)
def test_a_bad_request_is_named(checkpoint, options, words):
    with pytest.raises(ValueError, match=words):
        load(checkpoint(), **options)


@pytest.mark.parametrize("tokens", [1, 60])
def test_only_chosen_experts_are_read_and_each_once(checkpoint, tokens):
    model = load(checkpoint(), device_map=experts_on_disk(*MOE_LAYERS))
    set_spare_bytes(model, 0)
    chosen = []
    for layer in model.base_model.layers[1:]:
        layer.block_sparse_moe.gate.register_forward_hook(lambda _, x, out: chosen.append(len(out[2].unique())))
    greedy(model, random_ids(1, tokens), 1)
    report = model.memory_report(False)
    assert report.experts_needed == sum(chosen) and report.hit_rate == 0
    assert EXPERT_BYTES <= report.bytes_read / sum(chosen) < EXPERT_BYTES + 8192


def test_the_report_follows_a_run(checkpoint):
    model, ids = load(checkpoint(), device_map=experts_on_disk(*MOE_LAYERS)), random_ids(1, 1)
    assert model.memory_report().hit_rate is None
    logits(model, ids)
    first = model.memory_report().bytes_read
    logits(model, ids)
    report = model.memory_report()
    assert (report.hit_rate, report.bytes_read) == (0.5, first) and "50% of 48 experts" in str(report)
    report = load(checkpoint(), "auto", device_map="disk", max_memory={"cpu": "600KB"}).memory_report()
    assert report.trunk.on_disk < report.disk_bytes_per_token <= report.trunk.on_disk + 24 * EXPERT_BYTES
    assert report.tokens_per_second > 0 and "tokens a second" in str(report)


def test_the_trunk_is_read_once_and_ahead(checkpoint):
    model = load(checkpoint(), device_map={"": "disk"} | {"model.embed_tokens": "cpu"})
    set_spare_bytes(model, 0)
    loads, original = [], slots.Slot.load

    def load_slot(slot, extents, reader):
        if not (found := original(slot, extents, reader)):
            loads.append(tuple(extents))
        return found

    def check_next_layer_has_begun(layer, *_):
        following = next(x for x in model.base_model.layers[layer.layer_idx + 1].self_attn.parameters() if x.ndim == 2)
        assert tuple(following.matrix.blocks[0].extents) in loads

    for layer in model.base_model.layers[:-1]:
        layer.register_forward_hook(check_next_layer_has_begun)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(slots.Slot, "load", load_slot)
        logits(model, random_ids(1, 3))
    assert len(loads) == len(set(loads))


def test_a_long_prompt_takes_the_caches_memory_and_then_goes_in_chunks(checkpoint, monkeypatch):
    monkeypatch.setattr(budget, "RUNTIME_BYTES", 0)
    places, lengths = experts_on_disk(*MOE_LAYERS), []
    limit = min_budget(checkpoint(), device_map=places) + 1_500_000
    model, resident = load(checkpoint(), device_map=places, max_memory={"cpu": limit}), load(checkpoint())
    shares = model.base_model.runtime.host_memory.expert_cache.quotas
    model.base_model.layers[0].register_forward_hook(lambda _, x, out: lengths.append((x[0].shape[1], shares.capacity)))
    full = shares.capacity
    for tokens in 512, 600, 1500:
        assert torch.equal(greedy(model, random_ids(1, tokens), 2), greedy(resident, random_ids(1, tokens), 2))
    assert [length for length, _ in lengths] == [512, 1, 600, 1, 500, 500, 500, 1]
    assert lengths[0][1] == lengths[3][1] == full > lengths[2][1]


def test_a_prompts_records_are_whole_under_any_budget(checkpoint, monkeypatch):
    monkeypatch.setattr(budget, "RUNTIME_BYTES", 0)
    model = load(checkpoint(), max_memory={"cpu": min_budget(checkpoint())})
    output = greedy(model, random_ids(1, 600), 1, output_hidden_states=True, return_dict_in_generate=True)
    assert output.hidden_states[0][0].shape[1] == 600


@pytest.mark.parametrize(
    ("text", "count"), [("4000000", 4e6), (4e6, 4e6), ("64mb", 64e6), (" 1.5 TB", 1.5e12), ("2GiB", 2**31), ("8G", 8e9)]
)
def test_sizes_as_people_type_them(text, count):
    assert parse_size(text) == count


def test_copies_and_changed_experts(checkpoint):
    model, resident, ids = load(checkpoint(), device_map="disk"), load(checkpoint()), random_ids(1, 6)
    twin, want = copy.deepcopy(model), logits(resident, ids)
    changes = {name: x + 1 for name, x in stored(checkpoint()).items() if name.endswith("3.w1.weight_scale")}
    for each in model, resident:
        each.load_state_dict(changes, strict=False)
    assert_equal(logits(model, ids), logits(resident, ids))
    model.close()
    assert_equal(logits(twin, ids), want)


PEAK = """
import re, sys, torch
from kimi_k3 import KimiK3ForCausalLM
def status(key): return 1024 * int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
before = status("VmRSS")
model = KimiK3ForCausalLM.from_pretrained(sys.argv[1], max_memory={"cpu": int(sys.argv[2])})
model.generate(torch.arange(600)[None] * 50, max_new_tokens=4)
peak = status("VmHWM") - before
if sys.argv[3] == "True":
    with torch.no_grad():
        model(torch.arange(5000)[None], logits_to_keep=1)
        peak = status("VmHWM") - before
        logits = model(torch.arange(600)[None]).logits
    peak = max(peak, status("VmHWM") - before - logits.nbytes)
print(peak, model.memory_report(False).trunk.on_disk)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/status")
@pytest.mark.slow
def test_peak_memory_stays_within_the_budget(checkpoint, monkeypatch):
    monkeypatch.setattr(disk_matrix, "SLAB_BYTES", 32 << 20)
    folder = checkpoint("dev")
    least = min_budget(folder, dtype="auto")
    greedy(load(folder, "auto"), random_ids(1, 40), 2)  # compiling takes memory of its own, once
    for limit in least, least + 300_000_000:
        calls_directly = limit == least
        command = [sys.executable, "-c", PEAK, folder, str(limit), str(calls_directly)]
        done = subprocess.run(command, capture_output=True, check=True)
        peak, on_disk = map(int, done.stdout.split())
        assert peak < 1.1 * limit and on_disk


def test_auto_takes_the_cpu_on_a_mac(checkpoint, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    model = load(checkpoint(), device_map="auto")
    assert (model.device.type, model.backend) == ("cpu", "cpu")
