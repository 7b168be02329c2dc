"""The cache, and `generate` in each of its modes."""

import copy
import itertools

import pytest
import torch
from helpers import assert_equal, assert_same_gradients, gradients, greedy, load, logits, random_ids, warm_cache
from transformers import DynamicCache, StaticCache

from kimi_k3 import KimiK3Cache


def in_pieces(model, ids, cuts, mask=None):
    cache, pieces = KimiK3Cache(model.config), []
    for start, end in itertools.pairwise([0, *cuts, ids.shape[1]]):
        seen = None if mask is None else mask[:, :end]
        pieces.append(model(ids[:, start:end], attention_mask=seen, past_key_values=cache).logits)
    return torch.cat(pieces, dim=1)


@torch.no_grad()
@pytest.mark.slow
def test_every_split_of_130_tokens_equals_one_pass(checkpoint, backend):
    model, ids = load(checkpoint(num_hidden_layers=2), backend=backend), random_ids(1, 130)
    whole = logits(model, ids)
    for cut in range(1, 130):
        assert_equal(in_pieces(model, ids, [cut]), whole)


@torch.no_grad()
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.mostly_slow
def test_random_splits_of_a_padded_batch_equal_one_pass(model, seed):
    generator, ids = torch.Generator().manual_seed(seed), random_ids(3, 300, seed=seed)
    mask = torch.rand(ids.shape, generator=generator) > 0.3
    cuts = sorted({1, 2, 299, *torch.randint(1, 300, (5,), generator=generator).tolist()})
    assert_equal(in_pieces(model, ids, cuts, mask)[mask], logits(model, ids, attention_mask=mask)[mask])


def test_gradients_pass_through_a_cache_in_chunks_of_1_2_and_3(model):
    ids = random_ids(1, 12)
    chunked, whole = in_pieces(model, ids, [1, 3, 6, 7, 9]), model(ids).logits
    assert_same_gradients(gradients(model, chunked.square().sum()), gradients(model, whole.square().sum()))


@pytest.mark.parametrize("keyword", ["cache", "past_key_values"])
@pytest.mark.parametrize("kind", ["ours", "dynamic", "dynamic with config"])
@pytest.mark.mostly_slow
def test_a_cache_is_used_under_either_name(model, keyword, kind):
    ids = random_ids(1, 9)
    make = {"ours": KimiK3Cache, "dynamic": lambda config: DynamicCache(), "dynamic with config": DynamicCache}[kind]
    cache = make(config=model.config)
    logits(model, ids[:, :6], **{keyword: cache})
    assert_equal(logits(model, ids[:, 6:], **{keyword: cache}), logits(model, ids)[:, 6:])
    assert torch.equal(greedy(model, ids, **{keyword: make(config=model.config)}), greedy(model, ids))


def test_the_cache_holds_only_latents_and_a_fixed_state(model):
    short, long = (warm_cache(model, random_ids(2, length)) for length in (5, 50))
    assert long.layers[3].keys.shape == (2, 1, 50, 64 + 16) and long.layers[3].values is long.layers[3].keys
    assert [x.shape for x in short.layers[0].state] == [x.shape for x in long.layers[0].state]
    assert long.nbytes - short.nbytes == 3 * 2 * 45 * 80 * 4
    buffer = long.layers[3].buffer
    logits(model, random_ids(2, 1), past_key_values=long)
    assert long.layers[3].buffer is buffer and long.get_seq_length() == 51


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3},
        {"num_beams": 3, "num_return_sequences": 2},
        {"do_sample": True, "top_p": 0.9, "num_return_sequences": 3},
    ],
    ids=str,
)
@pytest.mark.mostly_slow
def test_with_a_cache_equals_without(model, options):
    ids, mask = random_ids(2, 10), torch.arange(10) >= torch.tensor([[0], [4]])

    def run(**more):
        torch.manual_seed(0)
        return greedy(model, ids, 6, attention_mask=mask.long(), **options, **more)

    plain = run(use_cache=False)
    assert torch.equal(run(), plain)
    assert torch.equal(run(prefill_chunk_size=3), plain)
    assert torch.equal(run(past_key_values=warm_cache(model, ids[:, :6], attention_mask=mask[:, :6])), plain)


def test_a_padded_two_turn_batch_equals_each_row_alone(model):
    first, second = random_ids(2, 9), random_ids(2, 7, seed=1)
    masks = torch.arange(9) >= torch.tensor([[0], [5]]), torch.arange(7) >= torch.tensor([[4], [0]])
    cache = KimiK3Cache(model.config)
    turn = greedy(model, first, 4, attention_mask=masks[0].long(), past_key_values=cache)
    ids, mask = torch.cat([turn, second], 1), torch.cat([masks[0], torch.ones(2, 4).bool(), masks[1]], 1)
    reply = greedy(model, ids, 5, attention_mask=mask.long(), past_key_values=cache)[:, -5:]
    for row in range(2):
        assert torch.equal(reply[row], greedy(model, ids[row, mask[row]][None], 5)[0, -5:])


@pytest.mark.parametrize("chunk", [None, 4])
@pytest.mark.parametrize("given", ["all ids", "new ids", "embeddings"])
@pytest.mark.mostly_slow
def test_continuing_from_a_cache_does_not_feed_the_prompt_again(model, chunk, given):
    ids = random_ids(1, 20)
    cache = warm_cache(model, ids[:, :9])
    options = {"past_key_values": cache, "prefill_chunk_size": chunk, "attention_mask": torch.ones_like(ids)}
    if given == "embeddings":
        options["inputs_embeds"] = model.get_input_embeddings()(ids)
    prompt = {"all ids": ids, "new ids": ids[:, 9:], "embeddings": None}[given]
    output = model.generate(prompt, max_new_tokens=5, eos_token_id=None, **options)
    assert torch.equal(output[:, -5:], greedy(model, ids, 5)[:, -5:]) and cache.get_seq_length() == 24


def test_two_branches_of_one_cache_stay_apart(model):
    ids = random_ids(2, 14)
    ids[1, :8] = ids[0, :8]
    with torch.inference_mode():
        trunk = warm_cache(model, ids[:1, :8])
    for row, branch in zip(ids, (copy.deepcopy(trunk), trunk), strict=True):
        assert torch.equal(greedy(model, row[None], past_key_values=branch), greedy(model, row[None]))


def test_selecting_repeating_and_resetting_rows(model):
    ids = random_ids(3, 8)
    cache = warm_cache(model, ids[:, :6])
    cache.batch_select_indices(torch.tensor([2, 0]))
    cache.batch_repeat_interleave(2)
    rows = ids[[2, 2, 0, 0]]
    assert_equal(logits(model, rows[:, 6:], past_key_values=cache), logits(model, rows)[:, 6:])
    cache.reset()
    assert_equal(logits(model, ids, past_key_values=cache), logits(model, ids))


def test_a_streamer_gets_every_token(model):
    class Collector(list):
        def put(self, ids):
            self.extend(ids.flatten().tolist())

        def end(self):
            self.append("end")

    streamer = Collector()
    assert [*greedy(model, random_ids(1, 5), streamer=streamer)[0].tolist(), "end"] == streamer


def test_a_cache_that_does_not_fit_is_refused(model):
    ids = random_ids(1, 6)
    with pytest.raises(ValueError, match="at least one more"):
        greedy(model, ids, past_key_values=warm_cache(model, ids))
    with pytest.raises(ValueError, match="holds 1 rows and the input 2"):
        model(random_ids(2, 1), past_key_values=warm_cache(model, ids))
    with pytest.raises(ValueError, match="needs a KimiK3Cache"):
        model(ids, past_key_values=StaticCache(config=model.config, max_cache_len=9))
    with pytest.raises(ValueError, match="needs a KimiK3Cache"):
        greedy(model, ids, past_key_values=StaticCache(config=model.config, max_cache_len=20))
    with pytest.raises(ValueError, match="packed sequences"):
        model(ids, position_ids=torch.tensor([[0, 1, 2, 0, 1, 2]]), past_key_values=KimiK3Cache(model.config))
    with pytest.raises(ValueError, match="cache_implementation"):
        greedy(model, ids, cache_implementation="quantized")


def test_a_cache_from_an_interrupted_call_is_refused(model):
    def interrupt(*_):
        raise KeyboardInterrupt

    cache = warm_cache(model, random_ids(1, 4))
    with model.base_model.layers[4].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(random_ids(1, 1), past_key_values=cache)
    with pytest.raises(ValueError, match="half updated"):
        model(random_ids(1, 1), past_key_values=cache)


def test_a_cache_that_holds_beams_is_refused_until_it_is_reset(model):
    cache = KimiK3Cache(model.config)
    output = greedy(model, random_ids(1, 6), 3, num_beams=3, past_key_values=cache)
    with pytest.raises(ValueError, match="beams"):
        greedy(model, output, num_beams=3, past_key_values=cache)
    cache.reset()
    assert torch.equal(greedy(model, output, past_key_values=cache), greedy(model, output))


def test_a_packed_prompt_is_refused(model):
    with pytest.raises(ValueError, match="packed"):
        greedy(model, random_ids(1, 6), position_ids=torch.tensor([[0, 1, 2, 0, 1, 2]]))


@pytest.mark.parametrize("use_cache", [True, False])
def test_a_prompt_that_ends_in_padding_is_refused(model, use_cache):
    with pytest.raises(ValueError, match="padding_side"):
        greedy(model, random_ids(2, 3), attention_mask=torch.tensor([[1, 1, 1], [1, 1, 0]]), use_cache=use_cache)
