"""Each Triton kernel against the reference."""

import itertools
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import triton
from helpers import ROOT, assert_equal, kernels_by_name
from safetensors.torch import load_file
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.backends.compiler import GPUTarget

from kimi_k3.kernels import triton_attention, triton_indexer, triton_top_k, triton_tuning
from kimi_k3.kernels.triton_tilings import Problem, candidates_for
from kimi_k3.kernels.triton_tuning import with_each_tiling
from kimi_k3.offload.gpu_slots import SlotLayout, Slots
from kimi_k3.ops import reference_kda, reference_mla
from kimi_k3.ops.reference import RoutingRule
from kimi_k3.ops.triton_self_test import in_order_of_ids
from kimi_k3.ops.triton_table import KERNELS
from kimi_k3.weights.banks import StackedBank
from kimi_k3.weights.formats import FORMATS, MXFP4, PackedMatrix

pytestmark = pytest.mark.gpu
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")  # The CPU means Triton's interpreter.
kernels = kernels_by_name(KERNELS)
REFERENCES = {op.__name__: op for op in KERNELS}
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
each_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
each_form = pytest.mark.parametrize("format", [*FORMATS.values(), None], ids=[*FORMATS, "float"])


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    """Outputs start as NaN or 99, so that a value that is not written shows."""
    torch.manual_seed(0)
    make = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *sizes, **options: spoiled(make(*sizes, **options)))


@pytest.fixture(autouse=True)
def tilings(request, monkeypatch):
    """The interpreter has no device to ask. It is slow, so but for the tests of tilings it takes bf16's default one.

    That tiling is then checked exactly, in float32.
    """
    if DEVICE.type == "cpu":
        properties = SimpleNamespace(shared_memory_per_block_optin=227 << 10)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        if "each_tiling" not in request.node.name:
            monkeypatch.setattr(
                triton_tuning, "candidates_for", lambda x: candidates_for(x._replace(dtype=torch.bfloat16))[:1]
            )


def spoiled(x):
    return x.fill_(torch.nan if x.is_floating_point() else 99)


def on_device(arguments):
    return tree_map_only(torch.Tensor, lambda x: x.to(DEVICE, copy=True), arguments)


def run(op, *arguments):
    """The result of each tiling."""
    return with_each_tiling(lambda: getattr(kernels, op)(*on_device(arguments)))


def check(op, *arguments):
    """The reference runs in float32 on the same values. The interpreter cuts bf16 results off, rather than rounding."""
    is_narrow = any(x.dtype == torch.bfloat16 for x in tree_leaves(arguments) if torch.is_tensor(x))
    results = run(op, *arguments)
    wanted = REFERENCES[op](
        *tree_map_only(torch.Tensor, lambda x: x.float() if x.dtype == torch.bfloat16 else x, arguments)
    )
    for found in results:
        for ours, theirs in zip(tree_leaves(found), tree_leaves(wanted), strict=True):
            assert_equal(ours, theirs, 6e-3 if is_narrow and ours.dtype == torch.bfloat16 else 1e-5)
    return len(results)


def random_matrix(format, rows, columns, dtype):
    weight = torch.randn(rows, columns)
    return weight.to(dtype) if format is None else PackedMatrix.quantize(weight, format)


def bank(experts, rows, columns):
    _, codes, scales = PackedMatrix.quantize(torch.randn(experts * rows, columns))
    return StackedBank(codes.unflatten(0, (experts, -1)), scales.unflatten(0, (experts, -1)))


@each_dtype
@each_format
@pytest.mark.parametrize(("tokens", "rows", "groups"), [(1, 1, 1), (5, 67, 9), (131, 33, 3)])
@pytest.mark.mostly_slow
def test_dense_products(dtype, format, tokens, rows, groups):
    weight = PackedMatrix.quantize(torch.randn(rows, columns := groups * (format.group_size or 36)), format)
    check("linear", torch.randn(1, tokens, columns).to(dtype), weight)
    check("transposed_linear", torch.randn(tokens, rows).to(dtype), weight)


def test_the_routers_product_in_each_tiling():
    assert check("float_linear", torch.randn(9, 1101).bfloat16(), torch.randn(13, 1101).bfloat16()) == 3


@each_format
@pytest.mark.slow
def test_dense_products_in_each_tiling(format):
    for tokens, columns, num_tilings in (2, 2112, 3), (19, 64, 1), (70, 64, 2):
        weight = random_matrix(format, 5, columns, None)
        assert check("linear", torch.randn(tokens, columns).bfloat16(), weight) == num_tilings
    assert check("transposed_linear", torch.randn(70, 5).bfloat16(), weight) == 2


@pytest.mark.slow
def test_float32_in_each_tiling():
    weight = random_matrix(MXFP4, 35, 96, None)
    for tokens in 2, 33:
        check("linear", torch.randn(tokens, 96), weight)
        check("transposed_linear", torch.randn(tokens, 35), weight)


@pytest.mark.parametrize("counts", [[1, 2], [70, 1]], ids=str)
@pytest.mark.slow
def test_grouped_products_in_each_tiling(counts):
    ids = torch.arange(2).repeat_interleave(torch.tensor(counts))
    x = torch.randn(len(ids), 32).bfloat16()
    assert check("grouped_linear", x, bank(2, 40, 32), ids, None) == 2
    check("grouped_activation", x, bank(2, 40, 32), bank(2, 40, 32), ids, torch.arange(len(ids)), 4.0, 25.0)
    check("transposed_grouped_linear", x, bank(2, 32, 32), ids)


@each_dtype
@each_form
@pytest.mark.mostly_slow
def test_a_gated_product(dtype, format):
    gate, up = (random_matrix(format, 19, 64, dtype) for _ in range(2))
    check("gated_linear", torch.randn(1, 3, 64).to(dtype), gate, up, 4.0, 25.0)


@pytest.mark.parametrize(("experts", "top_k", "use_softmax"), [(896, 16, False), (5, 5, False), (37, 1, True)])
def test_routing(experts, top_k, use_softmax):
    rule = RoutingRule(top_k, 1, 1, use_softmax, renormalize=top_k > 1, scale=2.5)
    arguments = torch.randn(2, experts), torch.randn(experts) / 8 - 1, rule
    weights, chosen = in_order_of_ids(*run("route", *arguments))
    wanted_weights, wanted = in_order_of_ids(REFERENCES["route"](*arguments))
    assert chosen.tolist() == wanted.tolist()
    assert_equal(weights, wanted_weights, 1e-5)


def test_routing_names_distinct_experts_whatever_the_scores():
    logits = torch.tensor([[torch.nan] * 5, [0.0] * 5])
    bias = torch.tensor([-torch.inf] * 4 + [0.0])
    ((weights, chosen),) = run("route", logits, bias, RoutingRule(3, 1, 1, False, True, 1.0))
    assert chosen.tolist() == [[0, 1, 2], [4, 0, 1]]
    assert weights.isnan().tolist() == [[True] * 3, [False] * 3]


@pytest.mark.parametrize(("tokens", "top_k"), [(1, 1), (45, 3)])
def test_sorting_choices(tokens, top_k):
    chosen = torch.randint(7, (tokens, top_k))
    (found,) = run("sort_choices", chosen, 7)
    assert [x.tolist() for x in found] == [x.tolist() for x in REFERENCES["sort_choices"](chosen, 7)]


@pytest.mark.parametrize("top_k", [50, 400], ids=["searched", "inverted"])
def test_summing_some_of_many_choices(top_k):
    arguments = torch.randn(3, 9), torch.randn(140, 9), torch.rand(3, top_k), torch.randperm(3 * top_k)[:140]
    check("sum_choices", *arguments)
    check("add_choices", *arguments)


@each_dtype
@pytest.mark.parametrize(
    "counts", [[0, 1, 0, 0, 1], [15, 0, 3, 17, 1], [0, 130, 0, 1, 64], [129, 0, 0, 0, 512]], ids=str
)
@pytest.mark.mostly_slow
def test_grouped_products_with_empty_experts_in_any_slots(dtype, counts):
    ids = torch.randperm(5).repeat_interleave(torch.tensor(counts))
    gates, ups, x, sources = bank(5, 70, 96), bank(5, 70, 96), torch.randn(7, 96).to(dtype), torch.randint(7, ids.shape)
    check("grouped_linear", x[sources], gates, ids, None)
    check("grouped_activation", x, gates, ups, ids, sources, *((4.0, 25.0) if counts[0] else (None, None)))
    check("transposed_grouped_linear", torch.randn(len(ids), 70).to(dtype), gates, ids)


def test_a_slot_beyond_four_gigabytes():
    layout = SlotLayout({"w1": (16, 32)})
    layout.size = 1 << 30
    slots, small, x = Slots(layout, 6, DEVICE).banks["w1"], bank(1, 16, 32), torch.randn(2, 32)
    for target, source in zip(slots, small, strict=True):
        target[5] = source[0]
    found, *_ = with_each_tiling(
        lambda: kernels.grouped_linear(x.to(DEVICE), slots, torch.tensor([5, 5]).to(DEVICE), None)
    )
    assert_equal(found, REFERENCES["linear"](x, small.matrix(0)), 1e-5)


@each_dtype
@pytest.mark.slow
def test_real_rows_decode_exactly(reference, dtype):
    real = load_file(reference / "mxfp4_real_rows.safetensors")
    matrix = PackedMatrix(MXFP4, real["weight_packed"], real["weight_scale"]).to(DEVICE)
    wanted = real["expected"].to(DEVICE, dtype)
    columns = torch.arange(0, wanted.shape[1], 61)
    for found in run("linear", torch.eye(wanted.shape[1])[columns].to(dtype), matrix):
        assert torch.equal(found, wanted.T[columns])
    for found in run("transposed_linear", torch.eye(64).to(dtype), matrix):
        assert torch.equal(found, wanted)


def test_every_code_under_every_scale():
    scales, codes = torch.tensor([*range(253), 255], dtype=torch.uint8)[:, None], torch.arange(16, dtype=torch.uint8)
    matrix = PackedMatrix(MXFP4, (codes + 16 * codes.flip(0)).repeat(len(scales), 1), scales)
    found = run("linear", torch.eye(32), matrix)[0].T.cpu()
    assert torch.equal(found[:-1], matrix.decode()[:-1]) and not found[-1].isfinite().any()


@each_dtype
@each_form
@pytest.mark.mostly_slow
def test_products_by_head(dtype, format):
    weight = random_matrix(format, 3 * (24 + 19), 64, dtype)
    check("absorb_query", torch.randn(2, 3, 3, 24 + 5).to(dtype), weight, 24)
    check("expand_values", torch.randn(2, 9, 3, 64).to(dtype), weight, 24)


@each_dtype
@pytest.mark.parametrize("width", [1, 37, 1030])
def test_rows(dtype, width):
    a, b, c = (torch.randn(3, 2, 5, width) * torch.logspace(-3, 2, 5)[:, None]).to(dtype)
    check("rms_norm", a, torch.randn(width), 1e-5)
    check("layer_norm", a[:, 3:] + 9, torch.randn(width), torch.randn(width), 1e-5)
    check("rms_norm", a[:, 1:], 0.3, 1e-6)
    check("rms_norm_as", a[0, 3:], torch.randn(width), 1e-5, torch.float32)
    scorer = torch.randn(width), torch.randn(1, width) / width**0.5, 1e-5
    check("mix_residuals", [a, b, c], *scorer)
    for candidates, update in ([a[0, 3:]], None), ([a[0, 3:], b[0, 3:]], c[0, 3:]):
        check("read_residuals", candidates, update, *scorer, torch.randn(width), 1e-3)
    for limits in (4.0, 25.0), (1.0, None), (None, None):
        check("gated_activation", a, b, *limits)
        check("gated_activation", a[:, 0], b[:, 0], *limits)
    check("sigmoid_gate", a.float(), b)
    check(
        "add_choices", torch.randn(4, width), torch.randn(9, width).to(dtype), torch.rand(4, 3), torch.randperm(12)[:9]
    )


@each_dtype
@pytest.mark.parametrize(("dim", "taps", "bound"), [(128, 4, -5.0), (24, 3, None), (5, 2, -5.0)])
@pytest.mark.mostly_slow
def test_a_kda_step(dtype, dim, taps, bound):
    inputs = [*torch.randn(4, 3, 1, 3 * dim).to(dtype), torch.randn(3, 1, 3).to(dtype)]
    states = [[*torch.randn(3, rows, taps - 1, 3 * dim), torch.randn(rows, 3, dim, dim)] for rows in (2, 1)]
    weights = [*torch.randn(3, 3 * dim, 1, taps), 4 * torch.randn(3 * dim), torch.randn(3)]
    check("kda_step", inputs, states, weights, bound, 1e-6, None, None)
    arguments = inputs, states, weights, bound, 1e-6, torch.tensor([[0], [1], [1]]), None
    (output, *found), (wanted, *after) = kernels.kda_step(*on_device(arguments)), reference_kda.kda_step(*arguments)
    for ours, theirs in zip((output[1:], *found), (wanted[1:], *after), strict=True):
        assert_equal(ours, theirs, 1e-5)


@each_dtype
@pytest.mark.parametrize(("heads", "rank", "rest", "last"), [(3, 40, 8, 0), (17, 64, 0, 90), (2, 512, 64, 1100)])
@pytest.mark.mostly_slow
def test_attention_over_latents(dtype, heads, rank, rest, last):
    query, latent, shared_key = (
        torch.randn(2, 1, *shape).to(dtype) for shape in [(heads, rank + rest), [rank], [rest]]
    )
    cache, other = torch.randn(2, last + 1, rank + rest).to(dtype), torch.randn(1, 7, rank + rest).to(dtype)
    cache[:, last] = torch.nan
    key_mask = torch.arange(last + 1) >= torch.tensor([[3], [last + 5]])
    for caches, mask in ([cache], key_mask), ([other, cache[1:]], None):
        check("attend_to_latents", query, latent, shared_key, caches, mask, 0.1, None)


def padding_and_packing(num_tokens, num_keys):
    """For two rows. The second is padding up to its last two positions, and sequences start at random."""
    key_mask = torch.rand(2, num_keys) > 0.3
    key_mask[1, :-2] = False
    positions = torch.arange(num_keys)
    first_keys = (positions * (torch.rand(2, num_keys) < 4 / num_keys)).cummax(1).values
    return key_mask, first_keys[:, -num_tokens:]


def whole_numbers(*shape):
    """Their scores are exact in any order of summing, and many are equal, zero or negative."""
    return torch.randint(-2, 3, shape).float()


def check_picks(*arguments):
    (found,) = run("pick_keys", *arguments)
    assert found.tolist() == REFERENCES["pick_keys"](*arguments).tolist()


@pytest.mark.parametrize(
    ("dtype", "tokens", "keys", "heads", "dim", "top_k"),
    [
        (torch.bfloat16, 5, 41, 32, 128, 7),
        (torch.float32, 1, 1, 1, 1, 1),
        (torch.float32, 3, 3, 3, 5, 3),
        (torch.float32, 2, 19, 17, 24, 2100),
        (torch.bfloat16, 1, 270, 2, 3, 100),
        (torch.float32, 3, 70, 1, 7, 69),
    ],
    ids=str,
)
@pytest.mark.mostly_slow
def test_picks(dtype, tokens, keys, heads, dim, top_k):
    queries = whole_numbers(2, tokens, heads, dim).to(dtype), whole_numbers(2, tokens, heads).to(dtype)
    index_keys = whole_numbers(2, keys, dim + 3).to(dtype)[..., 3:]
    for masks in (None, None), padding_and_packing(tokens, keys):
        check_picks(*queries, index_keys, *masks, top_k)


@pytest.mark.parametrize("max_scores", [1, 2 * 80, 4 * 80], ids=["one query", "two queries", "one sequence"])
@pytest.mark.slow
def test_picks_in_slabs_and_splits(monkeypatch, max_scores):
    monkeypatch.setattr(triton_indexer, "MAX_INDEX_SCORES", max_scores)
    monkeypatch.setattr(triton_top_k, "BLOCK_RANKS", 16)
    monkeypatch.setattr(triton_top_k, "MAX_SPLITS", 2)
    inputs = whole_numbers(2, 3, 2, 3), whole_numbers(2, 3, 2), whole_numbers(2, 75, 3)
    check_picks(*inputs, *padding_and_packing(3, 75), 9)


@pytest.mark.parametrize("top_k", [3, 140, 300, 520])
@pytest.mark.mostly_slow
def test_picks_among_scores_that_differ_in_any_byte(top_k):
    """With two heads of opposite signs, a key's score is the key itself."""
    neighbours = (torch.arange(-130, 130, dtype=torch.int32) + 0x3F800000).view(torch.float32)
    special = torch.tensor([0.0, -0.0, 3e38, -3e38, 1e-30, -1e-30, 0.0])
    scores = torch.cat([neighbours, -neighbours, special, torch.randn(20)])
    signs = torch.tensor([[[1.0, -1.0]]])
    check_picks(signs[..., None], signs, scores[None, torch.randperm(len(scores)), None], None, None, top_k)


def test_scores_that_are_not_numbers_still_give_distinct_picks():
    inputs = torch.ones(1, 1, 1, 1), torch.full((1, 1, 1), torch.nan), torch.randn(1, 9, 1)
    assert run("pick_keys", *inputs, None, None, 4)[0].tolist() == [[[0, 1, 2, 3]]]


@pytest.fixture(params=["few queries", "many queries"])
def attention_tiling(request, monkeypatch):
    """Gives a few queries the tiling of many, which also have no splits."""
    if request.param == "many queries":
        monkeypatch.setattr(triton_attention, "MANY_QUERIES", 1)
        monkeypatch.setattr(triton_attention, "TARGET_PROGRAMS", 1)


@each_dtype
@pytest.mark.parametrize(("heads", "rank", "rest", "keys", "top_k"), [(3, 37, 5, 60, 19), (1, 512, 64, 40, 70)])
@pytest.mark.mostly_slow
def test_attention_to_picks(attention_tiling, dtype, heads, rank, rest, keys, top_k):
    query = torch.randn(2, 2, heads, rank + rest).to(dtype)
    latents = torch.randn(2, keys, rank + rest + 8).to(dtype)
    indexed = torch.randn(2, 2, 4, 4), torch.randn(2, 2, 4), torch.randn(2, keys, 4)
    picks = REFERENCES["pick_keys"](*indexed, *padding_and_packing(2, keys), top_k)
    wanted = REFERENCES["attend_to_picks"](query.float(), latents[..., :-8].float(), picks, rank, 0.1)
    found = kernels.attend_to_picks(query.to(DEVICE), latents.to(DEVICE)[..., :-8], picks.to(DEVICE), rank, 0.1)
    assert_equal(found, wanted, 6e-3 if dtype == torch.bfloat16 else 1e-5)


@each_dtype
@pytest.mark.mostly_slow
def test_absorbed_attention_of_several_tokens(attention_tiling, monkeypatch, dtype):
    monkeypatch.setattr(triton_attention, "MAX_SPLITS", 2)
    query, key = torch.randn(2, 2, 3, 45).to(dtype), torch.randn(2, 70, 1, 45).to(dtype)
    for masks in (None, None), padding_and_packing(2, 70):
        check("attention", query, key, 37, *masks, 0.1)
    assert run("attention", query, key, key, None, None, 0.1) == [NotImplemented]


@each_dtype
@pytest.mark.parametrize("top_k", [5, 40, 41])
@pytest.mark.mostly_slow
def test_a_step_over_picked_latents(dtype, top_k):
    queries = [x.to(dtype) for x in (torch.randn(2, 1, 2, 45), whole_numbers(2, 1, 3, 7), whole_numbers(2, 1, 3))]
    new_parts = [whole_numbers(2, 1, width).to(dtype) for width in (37, 8, 7)]
    cache, other = whole_numbers(2, 40, 52).to(dtype), whole_numbers(1, 3, 52).to(dtype)
    cache[:, -1] = torch.nan
    for caches, mask in ([cache], padding_and_packing(1, 40)[0]), ([other, cache[1:]], None):
        check("attend_to_picked_latents", *queries, new_parts, caches, mask, top_k, 0.1, 64, None)
    with pytest.raises(ValueError, match="room to score"):
        run("attend_to_picked_latents", *queries, new_parts, [cache], None, top_k, 0.1, 39, None)


@pytest.mark.parametrize(
    ("dtype", "tokens", "keys", "dims"),
    [
        (torch.float32, 33, 50, (11, 5, 23)),
        (torch.float32, 2, 35, (16, 0, 16)),
        (torch.bfloat16, 130, 200, (128, 64, 128)),
    ],
    ids=str,
)
@pytest.mark.mostly_slow
def test_attention_in_blocks_equals_one_pass(dtype, tokens, keys, dims):
    """The first block ends before the queries, and the last begins among them."""
    nope_dim, rope_dim, value_dim = dims
    query = torch.randn(2, tokens, 2, nope_dim + rope_dim).to(dtype)
    expanded = torch.randn(2, keys, 2, nope_dim + value_dim).to(dtype)
    shared_key = torch.randn(2, keys, rope_dim).to(dtype)
    own_key, value = expanded.to(DEVICE).split([nope_dim, value_dim], dim=-1)
    whole_key = reference_mla.join_keys(own_key.cpu(), shared_key).float()
    for key_mask, first_keys in (None, None), padding_and_packing(tokens, keys):
        running = reference_mla.RunningAttention.empty(query.to(DEVICE), value_dim)
        for start, end in itertools.pairwise([0, 7, keys - 1, keys]):
            block = own_key[:, start:end], shared_key[:, start:end].to(DEVICE), value[:, start:end]
            masks = (None, None) if key_mask is None else on_device((key_mask[:, start:end], first_keys - start))
            kernels.attend_to_block(query.to(DEVICE), *block, *running, *masks, keys - tokens - start, 0.1)
        wanted = reference_mla.attention(query.float(), whole_key, value.cpu().float(), key_mask, first_keys, 0.1)
        assert_equal(running.output, wanted, 6e-3 if dtype == torch.bfloat16 and DEVICE.type == "cuda" else 1e-5)


def test_cached_rows_beyond_four_gigabytes():
    """The memory between the rows is never touched."""
    cache = torch.empty(1, 130, 1 << 24, dtype=torch.bfloat16, device=DEVICE)[..., :24]
    cache.copy_(whole_numbers(1, 130, 24))
    cache[:, -2, 20:] = 3  # This gives the last earlier key the highest score.
    queries = torch.randn(1, 1, 2, 20), torch.ones(1, 1, 1, 4), torch.ones(1, 1, 1)
    new_parts = [whole_numbers(1, 1, width) for width in (16, 4, 4)]
    options = None, 3, 0.1, 130, None
    wanted = REFERENCES["attend_to_picked_latents"](*queries, new_parts, [cache.cpu().float()], *options)
    *queries, new_parts = tree_map_only(torch.Tensor, lambda x: x.to(cache), (*queries, new_parts))
    found = kernels.attend_to_picked_latents(*queries, new_parts, [cache], *options)
    for ours, theirs in zip(found, wanted, strict=True):
        assert_equal(ours, theirs, 6e-3)


def test_a_block_skips_the_keys_that_no_query_sees():
    """A value that was read would spoil the output, even with a weight of 0."""
    query, own_key, value = torch.randn(1, 3, 1, 20), torch.randn(1, 90, 1, 16), torch.randn(1, 90, 1, 16)
    shared_key, running = torch.randn(1, 90, 4), (torch.randn(1, 3, 1, 16), torch.randn(1, 3, 1))
    options = None, torch.tensor([[40, 40, 45]]), 43, 0.1
    spoiled_value = value.index_fill(1, torch.tensor([*range(40), *range(46, 90)]), torch.nan)
    (found,) = run("attend_to_block", query, own_key, shared_key, spoiled_value, *running, *options)
    wanted = reference_mla.attend_to_block(query, own_key, shared_key, value, *running, *options)
    for ours, theirs in zip(found, wanted, strict=True):
        assert_equal(ours, theirs, 1e-5)


@pytest.mark.slow
def test_each_tiling_is_timed_once_for_a_model_of_gpu(monkeypatch, tmp_path):
    """`tune` keeps nothing in memory, so what it knows the second time is from the disk."""
    timed = []

    def benchmark(call, quantiles):
        call()
        return [1 / timed[-1].NUM_SPLITS]

    driver = SimpleNamespace(get_benchmarker=lambda: benchmark, get_current_target=lambda: GPUTarget("cuda", 90, 32))
    monkeypatch.setattr("triton.runtime.autotuner.driver", SimpleNamespace(active=driver))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    router = Problem(DEVICE, torch.bfloat16, 0, 896, 7168, 16, *[False] * 5)

    @triton.jit
    def kernel():
        pass

    for name, times in ("H100", 1), ("H100", 1), ("H200", 2):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _, name=name: name)
        assert triton_tuning.tune(kernel, router, timed.append).NUM_SPLITS > 1
        assert timed.pop().NUM_SPLITS > 1  # The autotuner ends by running its choice.
        assert timed == candidates_for(router) * times


@pytest.mark.skipif(DEVICE.type == "cuda", reason="the other tests compile for the GPU")
@pytest.mark.parametrize(("target", "formats"), [(80, ["int8"]), (90, ["int8", "int4-g64"]), (100, [])])
@pytest.mark.slow
def test_every_kernel_compiles_at_the_real_sizes(target, formats):
    settings = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, ROOT / "tests" / "kernels" / "compile_triton.py", str(target), *formats]
    done = subprocess.run(command, env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    rows = [line.split() for line in done.stdout.splitlines()]
    sources = "".join(path.read_text() for path in ROOT.glob("kernels/triton_*.py"))
    launched = set(re.findall(r"\blaunch(?:_by_rows)?\(\s*(\w+)", sources)) - {"kernel"}
    assert {row[0] for row in rows} == launched
    assert [row for row in rows if target == 90 and row[2] != "spilled=0"] == []
    assert [row for row in rows if target == 80 and int(row[3].removeprefix("shared=")) > 99 * 1024] == []
