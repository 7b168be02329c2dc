"""Several caches in one pass."""

import pytest
from helpers import assert_equal, load, logits, random_ids, warm_cache

from kimi_k3 import CacheGroup


@pytest.mark.parametrize("kept", [1, 2, 4])
@pytest.mark.parametrize("counts", [(1, 1), (3, 2), (40, 3)], ids=str)
@pytest.mark.mostly_slow
def test_logits_to_keep_gives_the_last_positions_of_the_whole_pass(checkpoint, backend, counts, kept):
    model, ids = load(checkpoint(), backend=backend), random_ids(1, sum(counts))
    assert model.base_model.layers[-1].is_mla

    def group():
        return CacheGroup([warm_cache(model, random_ids(1, 5 + seed, seed=seed)) for seed in (1, 2)], counts)

    assert_equal(logits(model, ids, cache=group(), logits_to_keep=kept), logits(model, ids, cache=group())[:, -kept:])
