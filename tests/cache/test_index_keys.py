"""K3.1's index keys go wherever the latents go. The imported tests run here again, on a model with a small top-k."""

# ruff: noqa: F401

import pytest
import torch
from helpers import INDEXER, greedy, load, random_ids, warm_cache
from test_prefixes import test_chats_with_edits_in_mid_history, test_what_is_reused
from test_snapshots import (
    test_a_group_equals_each_cache_alone,
    test_any_history_of_branches_and_restores_equals_a_cold_run,
    test_joined_and_selected_rows_go_on_as_they_would_alone,
    test_marked_states_are_taken_in_mid_pass,
)

from kimi_k3 import KimiK3Cache


@pytest.fixture(scope="module")
def model(checkpoint):
    return load(checkpoint(**INDEXER))


def test_a_file_gives_the_cold_tokens_and_k3_refuses_it(model, checkpoint, tmp_path):
    ids = random_ids(1, 23)
    warm_cache(model, ids[:, :20]).save(tmp_path / "cache", model)
    assert torch.equal(greedy(model, ids, cache=KimiK3Cache.load(tmp_path / "cache", model)), greedy(model, ids))
    with pytest.raises(ValueError, match="other weights or another config"):
        KimiK3Cache.load(tmp_path / "cache", load(checkpoint(num_hidden_layers=INDEXER["num_hidden_layers"])))


def test_a_cache_of_the_other_model_is_refused(model, checkpoint):
    dense = load(checkpoint(num_hidden_layers=INDEXER["num_hidden_layers"]))
    for writer, reader in (dense, model), (model, dense):
        cache = warm_cache(writer, random_ids(1, 5))
        with pytest.raises(ValueError, match="channels for each token"):
            greedy(reader, random_ids(1, 7), cache=cache)
        assert torch.equal(greedy(writer, random_ids(1, 7), cache=cache), greedy(writer, random_ids(1, 7)))
