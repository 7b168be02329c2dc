"""A prefix store gives the tokens of a cold run, and feeds only what is new."""

import contextlib
import functools
import random

import pytest
import torch
from helpers import assert_equal, greedy, load, random_ids
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AttentionInterface

from kimi_k3.network.mla import eager_attention


def chat(model, messages):
    end = model.generation_config.eos_token_id
    return torch.tensor([[token for message in messages for token in (*message, end)] + [7, 8]])


def reused(model, store, ids, **options):
    """How many tokens the store spared, after checking the result."""
    before = store.reused_tokens
    assert torch.equal(greedy(model, ids, 4, prefixes=store, **options), greedy(model, ids, 4, **options))
    assert store.nbytes <= store.budget
    return store.reused_tokens - before


@pytest.mark.parametrize(("seed", "budget"), [(0, "100MB"), (1, "100MB"), (2, "700KB")])
@pytest.mark.slow
def test_chats_with_edits_in_mid_history(model, seed, budget):
    choices, store = random.Random(seed), model.prefix_store(budget)
    chats = [[[1, 2, 3]]]
    for _ in range(10):
        messages = [list(message) for message in choices.choice(chats[-3:])]
        if choices.random() < 0.5:
            edited = choices.choice(messages)
            edited[choices.randrange(len(edited))] = choices.randrange(128)
        messages += [choices.choices(range(128), k=choices.randint(1, 25)) for _ in range(choices.randint(0, 2))]
        reused(model, store, chat(model, messages), **choices.choice([{}, {"prompt_lookup_num_tokens": 2}]))
        chats.append(messages)
    assert store.reused_tokens


@pytest.mark.slow
def test_what_is_reused(model):
    store, passes = model.prefix_store(), []
    store.watches_model = False  # The hook below only counts.
    system, question, other = (random_ids(length, seed=length).tolist() for length in (30, 10, 12))
    first = chat(model, [system, question])
    with model.base_model.layers[0].register_forward_hook(lambda _, inputs, __: passes.append(inputs[0].shape[1])):
        reply = greedy(model, first, 4, prefixes=store)
    assert passes == [44, 1, 1, 1]
    assert reused(model, store, torch.cat([reply, first[:, :5]], dim=1)) == 47
    assert reused(model, store, first) == 42
    assert reused(model, store, chat(model, [system, other])) == 31
    assert reused(model, store, first, num_beams=2) == 42
    assert reused(model, store, first, prefill_chunk_size=1) == 42
    assert reused(model, store, chat(model, [question])) == 0


def test_plain_prompts_share_their_common_start_from_the_third_on(model):
    store, shots = model.prefix_store(), random_ids(1, 40)
    prompts = [torch.cat([shots, torch.full((1, 5), token)], dim=1) for token in (1, 2, 3, 3)]
    assert [reused(model, store, ids) for ids in prompts] == [0, 0, 40, 44]


def test_snapshots_share_latents_and_the_budget_holds(checkpoint):
    model = load(checkpoint())
    store, ids = model.prefix_store(), random_ids(1, 2000)
    for _ in range(5):
        ids = greedy(model, ids, 3, prefixes=store)
    latents = 3 * 80 * 4 * ids.shape[1]
    assert latents < store.nbytes < 1.1 * latents + len(store) * (store.state_bytes + ids.nbytes)
    none = model.prefix_store(0)
    assert [reused(model, none, ids[:, :20]) for _ in range(2)] == [0, 0] and not len(none)


def test_training_and_switching_adapters_empty_the_store(checkpoint):
    model = get_peft_model(load(checkpoint()), LoraConfig(init_lora_weights=False)).eval()
    store, ids = model.prefix_store(), random_ids(1, 20)
    assert [reused(model, store, ids) for _ in range(2)] == [0, 19]
    with model.disable_adapter():
        assert reused(model, store, ids) == 0
    assert [reused(model, store, ids) for _ in range(2)] == [0, 19]
    assert [reused(model, store, ids, adapter_names=[x]) for x in ("default", "__base__")] == [19, 0]
    assert [reused(model, store, ids) for _ in range(2)] == [0, 19]
    model(ids, labels=ids).loss.backward()
    torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=0.1, fused=True).step()
    assert reused(model, store, ids) == 0


def first_mlp(model):
    return model.base_model.layers[0].mlp


def step_on_embeddings(model):
    ids, embeddings = random_ids(1, 20), model.get_input_embeddings().weight
    (embeddings.grad,) = torch.autograd.grad(model(ids, labels=ids).loss, embeddings)
    torch.optim.Adam([embeddings], lr=0.1, fused=True).step()


def swap_rows(weight):
    weight.data[[3, 4]] = weight.data[[4, 3]]


def swap_layers(model):
    layers = model.base_model.layers
    layers[1].block_sparse_moe, layers[2].block_sparse_moe = layers[2].block_sparse_moe, layers[1].block_sparse_moe


def clear_experts(model):
    for name, tensor in model.state_dict().items():
        if ".layers.1." in name and name.endswith("w2.weight_packed"):
            tensor.zero_()


CHANGES = {
    "fused Adam": step_on_embeddings,
    "first rows": lambda model: first_mlp(model).down_proj.weight.data[:64].zero_(),
    "swapped rows": lambda model: swap_rows(first_mlp(model).down_proj.weight),
    "two signs": lambda model: first_mlp(model).down_proj.weight.data[:, 3:5].neg_(),
    "numpy": lambda model: first_mlp(model).up_proj.weight.detach().numpy()[5].fill(1),
    "attribute": lambda model: setattr(model.base_model.layers[0].input_layernorm, "eps", 1.0),
    "swapped modules": swap_layers,
    "torch's module": lambda model: setattr(
        first_mlp(model), "down_proj", torch.nn.Sequential(first_mlp(model).down_proj, torch.nn.Tanh())
    ),
    "packed experts": clear_experts,
}


def first_logits(model, ids, **options):
    return greedy(model, ids, 1, output_logits=True, return_dict_in_generate=True, **options).logits[0]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("place", ["cpu", "disk"])
@pytest.mark.mostly_slow
def test_after_any_change_the_result_is_a_cold_runs(checkpoint, change, place):
    model, ids = load(checkpoint(), device_map=place), random_ids(1, 20)
    store = model.prefix_store("100MB")
    before = first_logits(model, ids, prefixes=store)
    CHANGES[change](model)
    cold = first_logits(model, ids)
    assert not torch.equal(cold, before)
    assert_equal(first_logits(model, ids, prefixes=store), cold)
    assert store.reused_tokens == 0
    assert_equal(first_logits(model, ids, prefixes=store), cold)
    assert store.reused_tokens == 19


@pytest.mark.parametrize("how", ["hook", "input", "global hook", "forward", "class", "module"])
@pytest.mark.mostly_slow
def test_code_of_the_users_own_gets_cold_runs(checkpoint, monkeypatch, how):
    model, ids, strength = load(checkpoint()), random_ids(1, 20), [0]
    store, norm = model.prefix_store(), model.base_model.layers[0].input_layernorm
    forward = type(norm).forward
    first_logits(model, ids, prefixes=store)

    def steer(module, _, output):
        return output + strength[0] if module is norm else None

    def shift_ids(_, args, kwargs):
        return args, kwargs | {"input_ids": kwargs["input_ids"] + strength[0]}

    @functools.wraps(forward)
    def steered(module, x):
        return forward(module, x) + strength[0]

    class Steering(torch.nn.Module):
        def forward(self, x):
            return steered(norm, x)

    with contextlib.ExitStack() as undo:
        patch = undo.enter_context(monkeypatch.context())
        {
            "hook": lambda: undo.enter_context(norm.register_forward_hook(steer)),
            "input": lambda: undo.enter_context(model.register_forward_pre_hook(shift_ids, with_kwargs=True)),
            "global hook": lambda: undo.enter_context(torch.nn.modules.module.register_module_forward_hook(steer)),
            "forward": lambda: patch.setitem(vars(norm), "forward", functools.partial(steered, norm)),
            "class": lambda: patch.setattr(type(norm), "forward", steered),
            "module": lambda: patch.setitem(model.base_model.layers[0]._modules, "input_layernorm", Steering()),
        }[how]()
        for strength[0] in 1, 2:
            assert_equal(first_logits(model, ids, prefixes=store), first_logits(model, ids))
    assert store.reused_tokens == 0
    assert reused(model, store, ids) == 19


def test_an_attention_function_of_the_users_own_gets_cold_runs(checkpoint, monkeypatch):
    monkeypatch.setitem(
        AttentionInterface._global_mapping, "mine", lambda *args, **kwargs: eager_attention(*args, **kwargs)
    )
    model, ids = load(checkpoint(), attn_implementation="mine"), random_ids(1, 20)
    store = model.prefix_store()
    assert [reused(model, store, ids) for _ in range(2)] == [0, 0]


def test_the_vision_tower_counts_for_prompts_with_images(checkpoint):
    model, ids = load(checkpoint()), random_ids(1, 20)
    ids[0, 3] = model.config.media_placeholder_token_id
    size = model.vision_tower.patch_size
    image = {"pixel_values": torch.ones(4, 3, size, size), "grid_thws": torch.tensor([[1, 2, 2]])}
    store = model.prefix_store()
    assert [reused(model, store, ids, **image) for _ in range(2)] == [0, 19]
    next(model.mm_projector.parameters()).data[0] += 1
    assert [reused(model, store, ids, **image) for _ in range(2)] == [0, 19]


def test_what_a_store_cannot_take_is_refused(model, checkpoint):
    store = model.prefix_store()
    for ids, options in (random_ids(2, 4), {}), (random_ids(1, 4), {"use_cache": False}):
        with pytest.raises(ValueError, match="prefixes"):
            greedy(model, ids, prefixes=store, **options)
    with pytest.raises(ValueError, match="this model's"):
        greedy(load(checkpoint()), random_ids(1, 4), prefixes=store)
    tuned = get_peft_model(load(checkpoint()), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()
    options = {"input_ids": random_ids(1, 4), "attention_mask": torch.ones(1, 4).long()}
    with pytest.raises(ValueError, match="prompt tuning"):
        tuned.generate(**options, prefixes=tuned.prefix_store())
    assert tuned.generate(**options, max_new_tokens=1)[0, -1] == tuned(**options).logits[0, -1].argmax()
    with pytest.raises(ValueError, match="budget for prefixes"):
        model.prefix_store("lots")
