"""The server's default context, and what a long request may take."""

import openai
import pytest
import torch
from helpers import min_budget
from serving import running

from kimi_k3.cli import serve
from kimi_k3.offload import budget
from kimi_k3.server import engine
from kimi_k3.server.defaults import GenerationSettings
from kimi_k3.server.sampling import Sampler


@pytest.fixture
def within(sighted_k31, monkeypatch):
    """Starts a server that has so many bytes more than the least. The model counts as large, so its caches count."""
    monkeypatch.setattr(budget, "RUNTIME_BYTES", 0)
    least = min_budget(sighted_k31)
    return lambda extra, *options: running("--model", sighted_k31, "--max-memory", least + extra, *options)


def context_of(client):
    return client.models.retrieve("kimi-k3").max_model_len


def test_with_enough_memory_the_context_is_the_models(sighted_k31, capsys):
    with running("--model", sighted_k31) as client:
        assert context_of(client) == 1048576
    assert "limits the context" not in capsys.readouterr().err


def test_the_context_is_the_longest_that_fits_once_the_prefixes_give_way(within, capsys):
    with within(60_000_000) as client:
        context, runtime = context_of(client), client.engine.model.base_model.runtime
        assert not runtime.fits([context])
    client.engine.prefixes.budget = 0
    assert context > serve.MIN_DEFAULT_CONTEXT and runtime.fits([context]) and not runtime.fits([context + 1])
    assert f"limits the context to {context:,} of the model's 1,048,576 tokens" in capsys.readouterr().err


@pytest.mark.parametrize(("options", "context"), [([], serve.MIN_DEFAULT_CONTEXT), (["--max-context", 99999], 99999)])
def test_the_smallest_budget_keeps_a_usable_context_and_the_users_choice(within, options, context):
    with within(0, *options) as client:
        assert context_of(client) == context


def test_a_long_request_borrows_the_prefix_stores_memory(within):
    with within(60_000_000, "--backend", "torch") as client:
        client.completions.create(model="kimi-k3", prompt=[5] * 20, max_tokens=1)
        context, idle = context_of(client), client.engine
    store, runtime = idle.prefixes, idle.model.base_model.runtime
    full_budget, num_snapshots = store.budget, len(store)
    assert num_snapshots

    def admit(length):
        idle.running = [engine.Job([5] * length, Sampler(GenerationSettings()), listener=None)]
        idle.admit_jobs()
        assert runtime.fits([length])
        return store.budget

    assert 0 < admit(context - 1000) < full_budget and len(store) == num_snapshots
    assert admit(context) < store.state_bytes and len(store) == 0
    assert admit(100) == full_budget


def test_the_queue_is_limited_in_tokens_too(monkeypatch):
    monkeypatch.setattr(engine, "MAX_WAITING_TOKENS", 50)
    with running("--max-batch", 1) as client, client.engine.condition:  # The engine cannot admit a job meanwhile.
        client.engine.waiting.append(engine.Job([5] * 51, Sampler(GenerationSettings()), listener=None))
        try:
            with pytest.raises(openai.InternalServerError, match="queue is full"):
                client.completions.create(model="demo", prompt="The")
        finally:
            client.engine.waiting.clear()


def test_the_penalty_for_repeats_follows_a_growing_reply():
    sampler = Sampler(GenerationSettings(do_sample=False, repetition_penalty=10.0))
    token_ids = [0]
    for _ in range(3):
        token_ids.append(sampler.sample(torch.tensor([5.0, 4, 3, 2, 1]), token_ids).token_id)
    assert token_ids == [0, 1, 2, 3]
