"""The model on a card, with its experts in slots."""

import copy
import gc
import weakref

import pytest
import torch
from helpers import (
    CARD,
    DATA,
    assert_equal,
    assert_same_gradients,
    experts_on_disk,
    gradients,
    greedy,
    load,
    logits,
    random_ids,
    warm_cache,
)
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from kimi_k3 import CacheGroup, KimiK3Cache
from kimi_k3.checkpoint import gpu_placement
from kimi_k3.checkpoint.loading import match_tensors, read_headers
from kimi_k3.cli.main import main
from kimi_k3.offload.budget import PassSize
from kimi_k3.offload.gpu_memory import min_activation_bytes
from kimi_k3.offload.gpu_policy import ExpertTimings
from kimi_k3.ops import triton_backend

pytestmark = pytest.mark.gpu
needs_card = pytest.mark.skipif(CARD.type != "cuda", reason="needs a GPU")
SMALL = {"num_hidden_layers": 4}  # the interpreter is slow
SPEEDS = {
    "cpu": ExpertTimings(1e9, 1, 1),
    "copy": ExpertTimings(0, 1, 1),
    "both": ExpertTimings(2.5, 1, 1),
    "measured": None,
}
EXPERTS = "language_model.model.layers.{}.block_sparse_moe.experts"


def on_card(folder, dtype=torch.float32, **options):
    return load(folder, dtype, **{"backend": "triton", "device_map": {"": CARD}} | options)


def with_slots(model, slots, speeds=None):
    """So many for each layer."""
    logits(model, random_ids(1, 1).to(CARD))
    (pool,) = model.base_model.runtime.gpu_memory.pools
    pool.budget, pool.reserved = pool.reserved + (slots * len(pool.layers) + 8) * pool.link.layout.size, None
    pool.link.timings = speeds
    return pool


@pytest.fixture
def quick(monkeypatch):
    """For tests of what lies around the kernels, which the interpreter would take minutes over."""
    if CARD.type != "cuda":
        monkeypatch.setattr(triton_backend, "passes_self_test", lambda *_: False)


@pytest.fixture(scope="module")
def plain(checkpoint):
    return load(checkpoint(**SMALL), backend="torch")


@pytest.mark.slow
def test_tiny_matches_the_released_code(checkpoint):
    model, want = on_card(checkpoint()), load_file(DATA / "tiny.safetensors")
    ids, steps = want["input_ids"].to(CARD), 32 if CARD.type == "cuda" else 3
    assert model.backend == "triton"
    assert_equal(logits(model, ids), want["logits"])
    assert torch.equal(greedy(model, ids[:, :20], steps)[:, 20:].cpu(), want["greedy_ids"][:, :steps])
    assert "96 of 96 experts" in str(model.memory_report())


@pytest.mark.slow
def test_a_prepared_trunk_with_padding(checkpoint, tmp_path):
    assert main(["prepare", str(checkpoint(**SMALL)), str(tmp_path), "--mla-bits=4"]) == 0
    ids, mask = random_ids(2, 7), torch.tensor([[1] * 7, [0, 0, 1, 1, 1, 0, 1]])
    model, expected = on_card(tmp_path), logits(load(tmp_path, backend="torch"), ids, attention_mask=mask)
    cache = warm_cache(model, ids[:, :5].to(CARD), attention_mask=mask[:, :5].to(CARD))
    for end in 6, 7:
        found = logits(model, ids[:, end - 1 : end].to(CARD), attention_mask=mask[:, :end].to(CARD), cache=cache)
        assert_equal(found[mask[:, end - 1] == 1], expected[mask[:, end - 1] == 1, end - 1 : end])


@pytest.mark.parametrize(
    ("slots", "speeds", "on_disk"), [(0, "copy", False), (3, "cpu", True), (5, "both", True), (3, "measured", False)]
)
def test_any_share_of_the_experts_gives_the_same_logits(quick, checkpoint, plain, slots, speeds, on_disk):
    places = experts_on_disk(1, 2, 3) if on_disk else {}
    model, ids = on_card(checkpoint(**SMALL), device_map=places | {"": CARD}), random_ids(1, 16)
    for name in list(places)[2:]:
        model.get_submodule(name).stays_on_host = False  # as for experts that the budget leaves on disk
    pool, cache = with_slots(model, slots, SPEEDS[speeds]), KimiK3Cache(model.config)
    pool.link.needed = pool.link.found = pool.link.copied = 0
    found = [logits(model, part, cache=cache) for part in ids.to(CARD).split([12, 1, 1, 1, 1], dim=1)]
    assert_equal(torch.cat(found, dim=1), logits(plain, ids))
    assert not any(layer.on_gpu.is_resident for layer in pool.layers) and min(pool.link.timings[1:]) > 0
    assert not on_disk or not len(pool.layers[0].on_gpu.slots)
    computed = pool.link.needed - pool.link.found - pool.link.copied
    assert {"copy": not computed, "cpu": computed, "both": computed and pool.link.copied > 15, "measured": True}[speeds]


@pytest.mark.parametrize("slots", [12, 2])
@pytest.mark.slow
def test_gradients_with_adapters_on_the_experts(checkpoint, slots):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        settings = peft.LoraConfig(target_modules=["q_proj", "w1", "layer_w2"], init_lora_weights=False, lora_alpha=1)
        return peft.get_peft_model(model, settings)

    ids, folder = random_ids(1, 9), checkpoint(num_hidden_layers=2)
    expected, model = adapted(load(folder, backend="torch")), adapted(load(folder, backend="triton")).to(CARD)
    with_slots(model.get_base_model(), slots, SPEEDS["cpu"])
    found = gradients(model, model(ids.to(CARD), labels=ids.to(CARD)).loss)
    assert_same_gradients(found, gradients(expected, expected(ids, labels=ids).loss))
    assert_equal(logits(model, ids.to(CARD)), logits(expected, ids))


def test_max_memory_sizes_the_slots_and_a_large_pass_takes_some_back(quick, checkpoint):
    folder, ids = checkpoint(**SMALL), random_ids(1, 2).to(CARD)
    logits(model := on_card(folder, max_memory={0: "2GB"}), ids)
    (pool,) = model.base_model.runtime.gpu_memory.pools
    assert 1.5e9 < pool.budget <= 2e9 and [len(layer.on_gpu.slots) for layer in pool.layers] == [12] * 3
    greedy(model, ids)
    pool.budget, old = pool.reserved + 36 * pool.link.layout.size, weakref.ref(pool.layers[0].on_gpu)
    model.base_model.runtime.reserve(model.base_model, PassSize(rows=64, tokens=4096, num_cached=0))
    assert [len(layer.on_gpu.slots) for layer in pool.layers] == [0] * 3 and old() is None
    assert_equal(logits(copy.deepcopy(model), ids), logits(model, ids))


def test_dropping_a_model_frees_its_slots_at_once(quick, checkpoint):
    model = on_card(checkpoint(**SMALL))
    with_slots(model, 3)
    greedy(model, random_ids(1, 2).to(CARD))
    gc.collect()
    slots = weakref.ref(model.base_model.layers[1].block_sparse_moe.experts.on_gpu.slots)
    del model
    assert slots() is None


def test_float_experts_and_groups_of_caches(quick, checkpoint):
    model = on_card(checkpoint("tiny-float"))
    plain = load(checkpoint("tiny-float"), backend="torch")
    ids = random_ids(2, 5)
    assert torch.equal(greedy(model, ids.to(CARD)).cpu(), greedy(plain, ids))
    group = CacheGroup([warm_cache(model, row[None, :4].to(CARD)) for row in ids], [1, 1])
    assert_equal(logits(model, ids[None, :, 4].to(CARD), cache=group)[0], logits(plain, ids)[:, 4])


class HostReads(TorchDispatchMode):
    """The ops that would wait for a card."""

    NAMES = ("_local_scalar_dense", "nonzero", "unique", "masked_select", "equal", "is_nonzero", "repeat_interleave")

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        by_mask = "index" in func.name() and any(
            getattr(x, "dtype", None) == torch.bool for x in (args[1] if isinstance(args[1], list) else ())
        )
        self.seen += [func.name()] * (by_mask or any(name in func.name() for name in self.NAMES))
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.slow
def test_a_resident_step_never_waits_for_the_card(checkpoint, is_padded):
    model, ids = on_card(checkpoint(**SMALL)), random_ids(1, 8).to(CARD)
    mask = (torch.arange(8, device=CARD) >= 2)[None]
    cache = warm_cache(model, ids[:, :3], attention_mask=mask[:, :3] if is_padded else None)
    for end in range(4, 9 if CARD.type == "cuda" else 6):
        with HostReads() if end == 5 and CARD.type != "cuda" else torch.no_grad() as reads:
            if end == 8:
                torch.cuda.set_sync_debug_mode("error")
            try:
                logits(model, ids[:, end - 1 : end], attention_mask=mask[:, :end] if is_padded else None, cache=cache)
            finally:
                if end == 8:
                    torch.cuda.set_sync_debug_mode("default")
    assert reads is None or reads.seen == []


@pytest.mark.slow
def test_a_resident_step_traces_as_one_graph(checkpoint, plain):
    model, ids, graphs = on_card(checkpoint(**SMALL)), random_ids(1, 9), []
    cache = warm_cache(model, ids[:, :5].to(CARD))
    logits(model, ids[:, 5:6].to(CARD), cache=cache)

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    step = torch.compile(model, fullgraph=True, backend=backend)
    found = [logits(step, token, past_key_values=cache) for token in ids[:, 6:].to(CARD).split(1, dim=1)]
    assert_equal(torch.cat(found, dim=1), logits(plain, ids)[:, 6:])
    assert len(graphs) <= 2 and ".product" in graphs[0]


def test_layers_are_spread_by_their_stored_bytes(checkpoint):
    folder, cards = checkpoint("tiny-packed"), [torch.device("cuda", index) for index in range(2)]
    with torch.device("meta"):
        model = type(loaded := load(folder, device_map="cpu"))(loaded.config)
    claims = match_tensors(model, read_headers([str(folder / "model.safetensors")]), torch.float32)
    work = min_activation_bytes(model.config.get_text_config(), model.dtype)
    for room, places in (10**9, cards[:1]), (2 * 10**6, cards), (600_000, [*cards, torch.device("cpu")]):
        devices = gpu_placement.automatic_devices(model, claims, dict.fromkeys(cards, work + room))
        assert list(dict.fromkeys(devices.values())) == places
        assert all(any(name.startswith(f"{key}.") for key in devices) for name, _ in model.named_parameters())


def test_a_map_must_keep_a_layer_together(plain):
    devices = gpu_placement.devices_from_map(
        plain, {"": 0, "model.layers.3": "disk", "lm_head": 0, EXPERTS.format(1): "cpu"}
    )
    assert [str(devices[f"language_model.model.layers.{index}"]) for index in (1, 3)] == ["cuda:0", "cpu"]
    for places in {"": 0, "layers.1.self_attn": 1}, {"": 0, EXPERTS.format(1): 1}, {"lm_head": 0}:
        with pytest.raises(ValueError, match="one device"):
            gpu_placement.devices_from_map(plain, places)


@needs_card
@pytest.mark.parametrize("slots", [12, 4])
@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"num_beams": 2}], ids=str)
def test_graphs_give_the_tokens_of_the_cpu(checkpoint, plain, slots, options):
    model = on_card(checkpoint(**SMALL))
    ids = random_ids(2, 9)
    mask = (torch.arange(9) >= torch.tensor([[0], [4]])).long()
    with_slots(model, slots)
    for rows in 1, 2, 2:
        found = greedy(model, ids[:rows].to(CARD), 20, attention_mask=mask[:rows].to(CARD), **options)
        assert torch.equal(found.cpu(), greedy(plain, ids[:rows], 20, attention_mask=mask[:rows], **options))
    graphs = model.base_model.runtime.replayer.graphs
    assert all(graphs.can_capture.values()) and ("num_beams" in options or graphs.captures)
    assert all(len(x.pieces) == (1 if slots == 12 else 7) for x in graphs.captures.values())


@needs_card
@pytest.mark.parametrize(
    "places",
    ["auto", {"": 0, "language_model.model.layers.2": "cpu"}, {"": 0, "language_model.model.layers.3": "disk"}],
    ids=str,
)
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_device_maps_drafts_and_prefixes(checkpoint, plain, places, backend):
    model, ids = on_card(checkpoint(**SMALL), device_map=places, backend=backend), random_ids(1, 30) % 5
    store, expected = model.prefix_store(), greedy(plain, ids)
    for options in {}, {"prompt_lookup_num_tokens": 3}, {}:
        assert torch.equal(greedy(model, ids.to(CARD), prefixes=store, **options).cpu(), expected)
    assert store.reused_tokens == 58


@needs_card
def test_bfloat16_is_as_accurate_as_on_the_cpu(checkpoint):
    want, model = load_file(DATA / "tiny.safetensors"), on_card(checkpoint(), torch.bfloat16)
    ids, cache = want["input_ids"].to(CARD), KimiK3Cache(model.config)
    found = torch.cat([logits(model, part, cache=cache) for part in ids.split([100] + [1] * 50, dim=1)], dim=1).cpu()
    errors = (found - want["logits"]).norm(dim=-1) / want["logits"].norm(dim=-1)
    assert errors.median() < 2.5 * 0.0695  # that of the released code in bf16
