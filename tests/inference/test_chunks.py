"""A direct call that exceeds the budget: it is cut into passes, and gives the results of one."""

import copy
import random

import pytest
import torch
from helpers import assert_equal, load, logits, random_ids, warm_cache
from peft import LoraConfig, get_peft_model

from kimi_k3 import KimiK3Cache, KimiK3ForCausalLM, KimiK3ForConditionalGeneration, KimiK3Model
from kimi_k3.inference import chunks
from kimi_k3.offload import budget, host_memory
from kimi_k3.ops.dispatch import Ops

CHUNK = 16
IMAGE_ID = 149


@pytest.fixture(autouse=True, scope="module")
def small_chunks():
    """So that a tiny model's passes are counted, and a few dozen tokens are too many."""
    with pytest.MonkeyPatch.context() as patch:
        for module in budget, host_memory:
            patch.setattr(module, "RUNTIME_BYTES", 0)
        for module in budget, host_memory, chunks:
            patch.setattr(module, "MIN_CHUNK_TOKENS", CHUNK)
        yield


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint(num_hidden_layers=4)


def load_tight(folder, kind=KimiK3ForConditionalGeneration, **options):
    """The weights are mapped, which is quick, and the budget has room for the smallest chunk and no more."""
    options |= {"dtype": torch.float32, "device_map": "cpu"}
    plan = kind.from_pretrained(folder, **options).base_model.runtime.host_memory.plan
    return kind.from_pretrained(folder, max_memory={"cpu": plan.budget - plan.spare_bytes}, **options)


@pytest.fixture(scope="module")
def tight(folder):
    return load_tight(folder)


@pytest.fixture(scope="module")
def roomy(folder):
    return load(folder)


@pytest.fixture
def passes(monkeypatch):
    """The rows and tokens of each pass. A hook would stop the cutting."""
    shapes = []
    run_layers = KimiK3Model.run_layers

    def record(model, hidden_states, *args, **kwargs):
        shapes.append(tuple(hidden_states.shape[:2]))
        return run_layers(model, hidden_states, *args, **kwargs)

    monkeypatch.setattr(KimiK3Model, "run_layers", record)
    return shapes


def assert_same_outputs(found, wanted):
    assert found.keys() == wanted.keys()
    for name, value in wanted.items():
        if isinstance(value, torch.Tensor):
            assert_equal(found[name], value)
        elif isinstance(value, tuple):
            for found_part, part in zip(found[name], value, strict=True):
                assert_equal(found_part, part)
        else:
            assert torch.equal(found[name].tokens, value.tokens) and found[name].is_padded == value.is_padded


def random_call(seed, model):
    chance = random.Random(seed)
    generator = torch.Generator().manual_seed(seed)
    rows, tokens = chance.choice([(1, 45), (2, 37), (7, 6), (3, 17)])
    ids = random_ids(rows, tokens, seed=seed)
    layout = ["own cache", "no cache", "filled cache", "positions", "boundaries"][seed % 5]
    num_cached = 5 if layout == "filled cache" else 0
    mask = torch.rand(rows, num_cached + tokens, generator=generator) > chance.choice([0, 0.3])
    mask[:, -2:] = True
    options = {"attention_mask": mask, "use_cache": layout != "no cache"}

    if num_cached:
        options["past_key_values"] = warm_cache(model, ids[:, :5], attention_mask=mask[:, :5])
    starts = torch.rand(rows, tokens, generator=generator) < chance.choice([0.05, 0.3])
    if layout == "positions":
        options["position_ids"] = (~starts).long()
    elif layout == "boundaries":
        options["cu_seq_lens_q"] = starts.flatten().nonzero().flatten()

    source = chance.choice(["ids", "embeddings", "images"])
    if source == "images":
        ids[-1, -2:] = ids[0, -1] = IMAGE_ID
        count = int((ids == IMAGE_ID).sum())
        options["pixel_values"] = torch.randn(4 * count, 3, 14, 14, generator=generator)
        options["grid_thws"] = torch.tensor([[1, 2, 2]] * count)
    options |= {"inputs_embeds": model.get_input_embeddings()(ids)} if source == "embeddings" else {"input_ids": ids}
    wishes = [{}, {"labels": ids}, {"output_hidden_states": True, "output_router_logits": True}]
    wishes += [{"logits_to_keep": keep} for keep in (1, 20, torch.tensor([0, 4]))]
    return options | chance.choice(wishes)


@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 30), marks=pytest.mark.slow)])
def test_any_call_gives_the_results_of_one_pass(tight, roomy, passes, seeds):
    for seed in seeds:
        options = random_call(seed, roomy)
        passes.clear()
        wanted = roomy(**copy.deepcopy(options))
        assert len(passes) == 1
        found = tight(**options)
        assert len(passes) > 2 and all(rows * tokens <= 2 * CHUNK for rows, tokens in passes[1:]), seed
        assert_same_outputs(found, wanted)
        cache_key = next((key for key in ("cache", "past_key_values") if key in wanted), None)
        if cache_key is not None:
            following = random_ids(wanted[cache_key].rows, 2)
            assert_equal(*(logits(roomy, following, cache=output[cache_key]) for output in (found, wanted)))


@pytest.mark.parametrize("kind", [KimiK3Model, KimiK3ForCausalLM])
def test_the_other_classes_and_attention_weights(folder, passes, kind):
    tight = load_tight(folder, kind, attn_implementation="eager")
    roomy = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    ids = random_ids(2, 40)
    for options in {}, {"position_ids": torch.cat([torch.arange(7), torch.arange(33)])[None]}:
        passes.clear()
        found = tight(ids, output_attentions=True, **options)
        assert len(passes) > 2 and found.attentions
        assert_same_outputs(found, roomy(ids, output_attentions=True, **options))


def test_marks_and_recordings_go_through_chunks(tight, roomy):
    ids = random_ids(1, 50)
    cache = warm_cache(tight, ids[:, :3])
    cache.mark([21])
    cache.activate_past_recording()
    logits(tight, ids[:, 3:], cache=cache)
    cache.crop(-20)
    assert_equal(logits(roomy, ids[:, 30:], cache=cache), logits(roomy, ids)[:, 30:])
    cache.restore(cache.snapshot(21))
    assert_equal(logits(roomy, ids[:, 21:], cache=cache), logits(roomy, ids)[:, 21:])


def test_hooks_and_gradients_see_one_pass(tight, passes):
    ids, seen = random_ids(2, 40), []
    base = tight.base_model
    for module, is_cut in (base, True), (base.embed_tokens, True), (base.layers[1].self_attn, False):
        passes.clear()
        with module.register_forward_hook(lambda _, inputs, output: seen.append(output[0].shape[-2])):
            logits(tight, ids, logits_to_keep=1)
        assert (len(passes) > 1) == is_cut
    assert seen == [40] * 3
    passes.clear()
    with torch.enable_grad():
        tight(ids)
    assert passes == [(2, 40)]


def test_a_module_of_the_users_own_sees_one_pass(folder, passes):
    model = load_tight(folder)

    class Steering(torch.nn.Sequential):
        def forward(self, x):
            return super().forward(x).flip(1)

    model.base_model.layers[0].mlp = Steering(model.base_model.layers[0].mlp)
    logits(model, random_ids(2, 40))
    assert passes == [(2, 40)]


def test_a_frozen_model_is_cut_with_gradients_enabled(folder, roomy, passes):
    model, ids = load_tight(folder).requires_grad_(False), random_ids(2, 40)
    with torch.enable_grad():
        found = model(ids).logits
        assert len(passes) > 1
        embeds = model.get_input_embeddings()(ids).requires_grad_()
        assert model(inputs_embeds=embeds).logits.requires_grad
    assert_equal(found, logits(roomy, ids))


@pytest.mark.slow
def test_the_head_and_its_adapter_take_a_few_positions_at_a_time(folder, monkeypatch):
    def adapted(model):
        torch.manual_seed(0)
        return get_peft_model(model, LoraConfig(target_modules=["lm_head"], init_lora_weights=False))

    tight, roomy, ids, sizes = adapted(load_tight(folder)), adapted(load(folder)), random_ids(2, 90), []
    wanted = roomy(ids, labels=ids)
    head, multiply = tight.get_output_embeddings().weight, Ops.linear

    def watched(ops, x, weight):
        if weight is head:
            sizes.append(x.shape[:-1].numel())
        return multiply(ops, x, weight)

    monkeypatch.setattr(Ops, "linear", watched)  # A patched module would count as a user's code, and not be cut.
    assert_equal(logits(tight, ids), wanted.logits)
    assert len(sizes) > 1 and sum(sizes) == 180
    sizes.clear()
    assert_same_outputs(tight(ids, labels=ids), wanted)
    assert max(sizes) < 90


def test_only_what_the_machine_cannot_hold_is_refused(tight, roomy, monkeypatch):
    monkeypatch.setattr(host_memory.sys, "platform", "linux")
    monkeypatch.setattr(host_memory, "free_memory", lambda: 300_000 - host_memory.psutil.swap_memory().free)
    ids = random_ids(30, 20)
    cache = warm_cache(roomy, ids[:, :1])
    with pytest.raises(MemoryError, match=r"30 × 20 tokens needs at least .* has 300kB free"):
        tight(ids, cache=cache)
    assert_equal(logits(roomy, ids[:, 1:], cache=cache), logits(roomy, ids)[:, 1:])
    assert_equal(logits(tight, ids[:4], logits_to_keep=1, use_cache=False), logits(roomy, ids[:4])[:, -1:])
    for call in lambda ids: tight(ids, logits_to_keep=1), lambda ids: tight.generate(ids, max_new_tokens=1):
        with pytest.raises(MemoryError, match="1 × 2,000 tokens"):
            call(random_ids(1, 2000))

    # This cache fits, but under a hook the whole context would be expanded beside it.
    assert tight.generate(random_ids(1, 500), max_new_tokens=1).shape == (1, 501)
    hook = tight.base_model.layers[3].self_attn.kv_b_proj.register_forward_hook(lambda *_: None)
    with hook, pytest.raises(MemoryError, match="1 × 500 tokens"):
        tight.generate(random_ids(1, 500), max_new_tokens=1)


@pytest.mark.slow
def test_a_long_call_still_traces_as_one_graph(folder):
    model, ids = load_tight(folder, backend="torch"), random_ids(1, 30)
    del model.base_model.layers[1:]  # On a CPU, the MoE and MLA break the graph.
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_equal(logits(compiled, ids, cache=KimiK3Cache(model.config)), logits(model, ids))
