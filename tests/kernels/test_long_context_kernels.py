"""The CPU kernels for long contexts against the reference: blocks of keys, the indexer, and attention to picks."""

import random

import pytest
import torch
from test_cpu_kernels import DTYPES, assert_rounded, kernels, poisoned_memory  # noqa: F401

from kimi_k3.ops import reference
from kimi_k3.ops import reference_dsa as dsa
from kimi_k3.ops import reference_mla as mla

pytestmark = pytest.mark.usefixtures("two_threads")


def random_masks(seed, batch, tokens, keys):
    key_mask = torch.rand(batch, keys) > 0.3 if seed % 3 == 1 else None
    first_keys = (torch.rand(batch, tokens) * torch.arange(keys - tokens, keys)).long() if seed % 5 > 2 else None
    return key_mask, first_keys


def assert_mixed(actual, exact, values):
    """bf16 values get weights that are rounded to bf16, so a mix may move by a small part of the largest value."""
    if values.dtype == torch.float32:
        torch.testing.assert_close(actual, exact, rtol=0, atol=1e-5 * exact.abs().max().item())
    else:
        torch.testing.assert_close(actual.float(), exact, rtol=2**-8, atol=2**-9 * values.abs().max().item())
        assert (actual - exact).norm() < 2**-8 * exact.norm()


@pytest.mark.parametrize("dtype", DTYPES)
def test_layer_norm(dtype):
    x, (weight, bias) = (3 + torch.randn(2, 300, 131)).to(dtype)[..., :77], torch.randn(2, 77).to(dtype)
    assert_rounded(kernels.layer_norm(x, weight, bias, 0.1), reference.layer_norm(x.float(), weight, bias, 0.1), dtype)


@pytest.mark.parametrize("module", [kernels, mla], ids=["cpu", "torch"])
@pytest.mark.parametrize("seed", range(12))
def test_blocks_add_up_to_one_attention(seed, module):
    sizes = random.Random(seed)
    dtype, batch, heads = DTYPES[seed % 2], sizes.randint(1, 2), sizes.choice([1, 5, 40])
    tokens, own_dim, shared_dim = sizes.choice([1, 3, 70, 210]), sizes.choice([7, 48]), sizes.choice([0, 5, 16])
    keys, block_size = tokens + sizes.choice([0, 1, 50, 900]), sizes.choice([37, 200, 1000])
    query = torch.randn(batch, tokens, heads, own_dim + shared_dim).to(dtype)
    own_key, value = torch.randn(batch, keys, heads, own_dim + 19).to(dtype).split([own_dim, 19], dim=-1)
    shared_key = torch.randn(batch, keys, 30).to(dtype)[..., 3 : 3 + shared_dim]
    key_mask, first_keys = random_masks(seed, batch, tokens, keys)

    running = mla.RunningAttention.empty(query, 19)
    for block in mla.slabs_of(keys, block_size):
        parts = own_key[:, block], shared_key[:, block], value[:, block]
        masks = (
            key_mask if key_mask is None else key_mask[:, block],
            first_keys if first_keys is None else first_keys - block.start,
        )
        module.attend_to_block(query, *parts, *running, *masks, keys - tokens - block.start, 0.2)
    key = mla.join_keys(own_key, shared_key).float()
    assert_mixed(running.output, mla.attention(query.float(), key, value.float(), key_mask, first_keys, 0.2), value)


def best_by_sorting(scores, is_visible, top_k):
    """One query's picks, straight from their definition."""
    candidates = sorted((-score, position) for position, score in enumerate(scores) if is_visible[position])
    kept = sorted(position for _, position in candidates[:top_k])
    return kept + [-1] * (top_k - len(kept))


@pytest.mark.parametrize("seed", range(20))
def test_picks_are_exact_and_ties_go_to_the_earlier_key(seed, monkeypatch):
    monkeypatch.setattr(dsa, "SCORED_KEYS", 1000)
    sizes = random.Random(seed)
    dtype, batch, tokens = DTYPES[seed % 2], sizes.randint(1, 2), sizes.choice([1, 1, 3, 70, 300])
    heads, dim = sizes.choice([1, 3, 16, 33]), sizes.choice([5, 24, 128])
    keys = tokens + sizes.choice([0, 1, 200, 3000])
    top_k = sizes.choice([1, 16, 150, max(1, keys - 1), keys, keys + 1])
    # With small integers every sum is exact, in whatever order, and many scores are equal.
    query = torch.randint(-2, 3, (batch, tokens, heads, dim)).to(dtype)
    weights = torch.randint(-2, 3, (batch, tokens, heads)).to(dtype)
    index_keys = torch.randint(-1, 2, (batch, keys + 5, dim + 9)).to(dtype)[:, :keys, 9:]
    masks = random_masks(seed, batch, tokens, keys)

    picks = kernels.pick_keys(query, weights, index_keys, *masks, top_k)
    assert torch.equal(picks, dsa.pick_keys(query, weights, index_keys, *masks, top_k))
    is_visible = mla.visible_keys(slice(keys - tokens, keys), slice(0, keys), *masks, query)
    scores = dsa.index_scores(query[-1:, -1:], weights[-1:, -1:], index_keys[-1:])
    assert picks[-1, -1].tolist() == best_by_sorting(scores.flatten().tolist(), is_visible[-1, -1].tolist(), top_k)


@pytest.mark.parametrize("direction", [1, -1, 0])
def test_scores_that_only_rise_or_fall(direction):
    index_keys = torch.arange(1.0, 5001).view(1, -1, 1)
    picks = kernels.pick_keys(
        torch.ones(1, 1, 1, 1), torch.full((1, 1, 1), 1.0 * direction), index_keys, None, None, 70
    )
    assert picks.flatten().tolist() == list(range(4930, 5000) if direction > 0 else range(70))


def test_scores_that_are_not_finite_still_name_different_keys():
    weights = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf]).view(1, 4, 1)
    for module in kernels, dsa:
        for picks in module.pick_keys(torch.ones(1, 4, 1, 1), weights, torch.ones(1, 300, 1), None, None, 9)[0]:
            assert len(set(picks.tolist()) & set(range(300))) == 9


@pytest.mark.parametrize("seed", range(12))
def test_attention_to_picks(seed):
    sizes = random.Random(seed)
    dtype, batch, heads = DTYPES[seed % 2], sizes.randint(1, 3), sizes.choice([1, 5, 100])
    tokens, width, top_k = sizes.choice([1, 3, 40]), sizes.choice([7, 48, 260]), sizes.choice([1, 16, 450])
    keys = tokens + sizes.choice([0, 20, 900])
    query = torch.randn(batch, tokens, heads, width).to(dtype)
    latents = torch.randn(batch, keys + 3, width + 24).to(dtype)[:, :keys, :width]
    indexer_inputs = torch.randn(batch, tokens, 4, 8), torch.randn(batch, tokens, 4), torch.randn(batch, keys, 8)
    picks = dsa.pick_keys(*indexer_inputs, *random_masks(seed, batch, tokens, keys), top_k)
    if seed % 4 == 3:  # A hook may leave them in any order.
        picks = picks.flip(-1)

    key = latents.float().unsqueeze(2)
    exact = dsa.masked_attention(query.float(), key, key[..., :-2], picks, width**-0.5)
    assert_mixed(kernels.attend_to_picks(query, latents, picks, width - 2, width**-0.5), exact, latents)
    assert_mixed(dsa.attend_to_picks(query.float(), key[:, :, 0], picks, width - 2, width**-0.5), exact, key)
