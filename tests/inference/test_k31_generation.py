"""Each way to generate with K3.1. The imported tests run here again, on a model with a small top-k."""

# ruff: noqa: F401, F811

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import INDEXER, assert_equal, greedy, load, logits, random_ids
from serving import running
from test_chunks import CHUNK, load_tight, passes, small_chunks
from test_drafts import test_random_drafts_and_crops_equal_one_pass
from test_generation import (
    test_a_padded_two_turn_batch_equals_each_row_alone,
    test_gradients_pass_through_a_cache_in_chunks_of_1_2_and_3,
    test_random_splits_of_a_padded_batch_equal_one_pass,
    test_with_a_cache_equals_without,
)
from test_replay import assert_steps_agree, replays, started


@pytest.fixture(scope="module")
def model(checkpoint):
    return load(checkpoint(**INDEXER))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_recording_serves_lengths_on_both_sides_of_the_top_k(checkpoint, replays, dtype):
    model = load(checkpoint(**INDEXER), dtype)
    for length in 2, 5, 1500:
        assert_steps_agree(model, started(model, random_ids(1, length)))
    assert len(replays) == 5


def test_drafts_equal_plain_decoding(model, checkpoint):
    ids = random_ids(1, 4).repeat(1, 3)
    expected = greedy(model, ids, 20)
    assert torch.equal(greedy(model, ids, 20, prompt_lookup_num_tokens=3), expected)
    assert torch.equal(greedy(model, ids, 20, assistant_model=load(checkpoint(**INDEXER))), expected)


def test_a_prompt_that_the_budget_cuts_equals_one_pass(model, checkpoint, passes):
    ids = random_ids(1, 50)
    positions = torch.cat([torch.arange(35), torch.arange(15)])[None]
    tight = load_tight(checkpoint(**INDEXER))
    for options in {}, {"position_ids": positions}:
        passes.clear()
        found = logits(tight, ids, **options)
        assert max(tokens for _, tokens in passes) <= CHUNK
        assert_equal(found, logits(model, ids, **options))


def test_images_with_a_cache_equal_those_without(model):
    ids = torch.cat(
        [random_ids(1, 5), torch.full((1, 6), model.config.media_placeholder_token_id), random_ids(1, 3)], 1
    )
    images = {
        "pixel_values": torch.linspace(-9, 9, 24 * 588).sin().view(24, 3, 14, 14),
        "grid_thws": torch.tensor([[1, 4, 6]]),
    }
    assert torch.equal(
        greedy(model, ids, prefill_chunk_size=4, **images), greedy(model, ids, use_cache=False, **images)
    )
    assert not torch.equal(logits(model, ids, **images), logits(model, ids))


@pytest.mark.slow
def test_the_servers_batches_equal_generate(sighted_k31):
    prompts = [random_ids(1, length, seed=length) for length in (1, 3, 8, 9, 40, 70)]
    with running("--model", sighted_k31, "--prompt-chunk", 16) as client, ThreadPoolExecutor(len(prompts)) as pool:

        def ask(ids):
            options = {"max_tokens": 12, "temperature": 0, "logprobs": 0}
            reply = client.completions.create(model="kimi-k3", prompt=ids[0].tolist(), **options)
            return torch.tensor(reply.choices[0].logprobs.token_logprobs)

        found = list(pool.map(ask, prompts))
    model = load(sighted_k31)
    for ids, logprobs in zip(prompts, found, strict=True):
        scores = logits(model, greedy(model, ids, len(logprobs)))[0, ids.shape[1] - 1 : -1]
        assert_equal(logprobs, scores.log_softmax(-1).amax(-1))
