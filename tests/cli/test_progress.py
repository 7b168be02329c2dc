"""The command's progress bar for a prompt."""

import re
import sys

import pytest
from helpers import greedy, load, random_ids

from kimi_k3.cli import progress
from kimi_k3.internals.user_code import runs_user_code

GENERATE = ["generate", "Who are you?", "--temperature", "0", "--max-new-tokens", "4", "--no-thinking"]


@pytest.fixture(autouse=True)
def draws_every_step(monkeypatch):
    monkeypatch.setattr(progress, "BAR_DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "REDRAW_SECONDS", 0)


def counts(text):
    return [int(count) for count in re.findall(r"\| (\d+)/\d+, ", text)]


def test_the_bar_counts_layers_and_chunks_after_a_reused_prefix(checkpoint, capsys, monkeypatch):
    model, ids = load(checkpoint(num_hidden_layers=4), backend="torch"), random_ids(1, 45)
    store = model.prefix_store("10MB")
    greedy(model, ids[:, :21], 1, prefixes=store)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with progress.PromptProgress(model, 45):
        assert not runs_user_code(model)  # A hook would keep a call from being cut, and from reusing prefixes.
        greedy(model, ids, 1, prefixes=store, prefill_chunk_size=8)
    out, err = capsys.readouterr()
    assert out == "" and counts(err) == list(range(21, 45, 2))
    assert re.search(r"43/45, +[\d.]+ tokens/s, \d\d:\d\d left", err)
    assert model.base_model.runtime.on_layer is None


def test_only_a_terminal_gets_the_bar_and_only_until_the_first_token(run, monkeypatch):
    _, reply, err = run(*GENERATE)
    assert "Reading the prompt" not in err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    _, out, err = run(*GENERATE)
    (total,) = set(re.findall(r"\| \d+/(\d+), ", err))
    assert out == reply and counts(err)[0] == 0 and int(total) / 2 < counts(err)[-1] < int(total)
