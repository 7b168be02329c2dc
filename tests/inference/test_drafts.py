"""Rolling a cache back, and the ways of drafting that need it."""

import random

import pytest
import torch
from helpers import assert_equal, greedy, load, logits, random_ids, warm_cache
from transformers import LlamaConfig, LlamaForCausalLM

from kimi_k3 import KimiK3ForCausalLM, TikTokenTokenizer
from kimi_k3.demo import MODEL


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.mostly_slow
def test_random_drafts_and_crops_equal_one_pass(model, seed):
    choices, ids = random.Random(seed), random_ids(2, 1 + seed, seed=seed)
    cache = warm_cache(model, ids)
    cache.activate_past_recording()
    for step in range(16):
        drafts = [random_ids(2, choices.choice([1, 5, 5]), seed=step + n) for n in range(choices.choice([1, 1, 2]))]
        found = torch.cat([logits(model, draft, cache=cache) for draft in drafts], dim=1)
        ids = torch.cat([ids, *drafts], dim=1)
        assert_equal(found, logits(model, ids)[:, -found.shape[1] :])
        cache.crop(-(removed := choices.randint(0, found.shape[1])))
        ids = ids[:, : ids.shape[1] - removed]
        assert torch.equal(cache.tokens, ids)


def test_a_crop_that_cannot_be_done_raises_and_changes_nothing(model):
    ids = random_ids(1, 9)
    cache = warm_cache(model, ids[:, :6])
    with pytest.raises(ValueError, match="only by the 0 that are recorded"):
        cache.crop(-1)
    cache.activate_past_recording()
    logits(model, ids[:, 6:8], cache=cache)
    for count in -3, 1:
        with pytest.raises(ValueError, match="cannot be done"):
            cache.crop(count)
    assert torch.equal(greedy(model, ids, cache=cache), greedy(model, ids))


def test_a_draft_keeps_its_inputs_and_one_state(model):
    cache = warm_cache(model, random_ids(1, 6))
    cache.activate_past_recording()
    logits(model, random_ids(1, 8), cache=cache)
    journal, state = cache.layers[0].journal, cache.layers[0].state.recurrent
    assert journal.rows[:, 0].nbytes * 2 < state.nbytes == journal.initial_state.recurrent.nbytes


@pytest.fixture(scope="module")
def assistants(checkpoint):
    """One that is often right, one that never is, and one of another family."""
    near = load(checkpoint(), torch.bfloat16)
    near.generation_config.update(num_assistant_tokens=4, num_assistant_tokens_schedule="heuristic_transient")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    found = [near, load(checkpoint(num_hidden_layers=2)), LlamaForCausalLM(LlamaConfig(vocab_size=384, **sizes)).eval()]
    for assistant in found:
        assistant.generation_config.assistant_confidence_threshold = 0
    for assistant in found[1:]:
        assistant.generation_config.num_assistant_tokens = 3
    return found


@pytest.mark.parametrize("drafter", ["lookup", 0, 1, 2])
@pytest.mark.parametrize("start", ["cold", "warm", "padded", "one token"])
@pytest.mark.mostly_slow
def test_drafted_greedy_equals_plain_greedy(model, assistants, drafter, start):
    ids = random_ids(1, 1) if start == "one token" else random_ids(1, 14) % 5
    options = {"attention_mask": (torch.arange(ids.shape[1])[None] >= 3 * (start == "padded")).long()}
    plain = greedy(model, ids, 12, **options)
    options |= {"prompt_lookup_num_tokens": 4} if drafter == "lookup" else {"assistant_model": assistants[drafter]}
    cache = warm_cache(model, ids[:, :11]) if start == "warm" else None
    assert torch.equal(greedy(model, ids, 12, past_key_values=cache, **options), plain)
    if cache is not None:
        assert torch.equal(cache.tokens, plain[:, :-1]) and not cache.is_croppable
        assert torch.equal(greedy(model, plain, 3, past_key_values=cache), greedy(model, plain, 3))


def test_an_early_exit_is_refused_before_it_changes_the_config(model):
    with pytest.raises(ValueError, match="drafts with"):
        greedy(model, random_ids(1, 4), assistant_early_exit=2)
    assert model.config.text_config.num_hidden_layers == 9


@pytest.mark.parametrize("padding_bias", [0.0, 100.0], ids=["text", "the assistant's padding id"])
def test_k3_drafts_for_another_family(assistants, padding_bias):
    _, assistant, target = assistants
    ids, options = random_ids(1, 40), {"sequence_bias": {(assistant.generation_config.pad_token_id,): padding_bias}}
    assert torch.equal(greedy(target, ids, assistant_model=assistant, **options), greedy(target, ids, **options))


def test_lookup_takes_fewer_passes_on_text_that_repeats():
    model, passes = KimiK3ForCausalLM.from_pretrained(MODEL, dtype=torch.float32), []
    ids = TikTokenTokenizer.from_pretrained(MODEL)("The old man said, " * 8, return_tensors="pt").input_ids
    plain = greedy(model, ids, 40)
    with model.lm_head.register_forward_hook(lambda *_: passes.append(1)):
        assert torch.equal(greedy(model, ids, 40, prompt_lookup_num_tokens=4), plain)
    assert len(passes) < 25
