"""A prefix store gives the tokens of a cold run, and feeds only what is new."""

import random

import pytest
import torch
from helpers import greedy, load, random_ids
from peft import LoraConfig, PromptTuningConfig, get_peft_model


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
