"""K3.1 against llama.cpp's outputs, and against a plain masked implementation that uses none of the ops."""

import copy
import itertools
import random
import types

import pytest
import torch
import torch.nn.functional as F
from helpers import DATA, INDEXER, assert_equal, assert_same_gradients, gradients, greedy, load, logits, random_ids
from make_checkpoint import PRESETS, write_checkpoint
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from test_expected import ODD_SIZES

from kimi_k3 import KimiK3Cache
from kimi_k3.network import key_blocks
from kimi_k3.ops import reference_dsa

EXPECTED = load_file(DATA / "tiny-k31.safetensors")
MLA_LAYERS = 3, 7, 8
TOP_K = INDEXER["index_topk"]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The checkpoint that llama.cpp ran."""
    folder = tmp_path_factory.mktemp("tiny-k31")
    write_checkpoint(folder, PRESETS["tiny-k31"], seed=16)
    return folder


def masked_attention(self, x, *_, **__):
    """One MLA layer over whole, unpadded sequences, as the formulas have it."""
    indexer, tokens = self.indexer, x.shape[1]
    query_latent = self.q_a_layernorm(self.q_a_proj(x))
    index_query = (query_latent @ indexer.wq_b.weight.T).unflatten(-1, (indexer.num_heads, -1))
    norm = indexer.k_norm
    index_key = F.layer_norm(
        x @ indexer.wk.weight.T, norm.weight.shape, norm.weight, norm.bias, self.config.rms_norm_eps
    )
    products = torch.einsum("btgd,bsd->btgs", index_query, index_key).relu()
    scores = torch.einsum("btg,btgs->bts", x @ indexer.weights_proj.weight.T, products)
    is_earlier = torch.ones(tokens, tokens, dtype=torch.bool).tril()
    order = scores.masked_fill(~is_earlier, -torch.inf).argsort(dim=-1, descending=True, stable=True)
    is_kept = is_earlier & (order.argsort(dim=-1) < indexer.index_topk)

    latent, shared_key = self.kv_a_proj_with_mqa(x).split([self.kv_lora_rank, self.qk_rope_head_dim], dim=-1)
    expanded = self.kv_b_proj(self.kv_a_layernorm(latent)).unflatten(-1, (self.num_heads, -1))
    own_key, value = expanded.split([self.qk_nope_head_dim, self.v_head_dim], dim=-1)
    key = torch.cat([own_key, shared_key[:, :, None].expand(-1, -1, self.num_heads, -1)], dim=-1)
    query = self.q_b_proj(query_latent).unflatten(-1, (self.num_heads, -1))
    weights = torch.einsum("bthk,bshk->bhts", query, key) / key.shape[-1] ** 0.5
    weights = weights.masked_fill(~is_kept[:, None], -torch.inf).softmax(-1)
    output = torch.einsum("bhts,bshv->bthv", weights, value).flatten(2)
    return self.o_proj(output * self.g_proj(x).sigmoid()), weights


def plain_twin(model):
    twin = copy.deepcopy(model)
    for module in twin.modules():
        if getattr(module, "kv_lora_rank", None):
            module.forward = types.MethodType(masked_attention, module)
    return twin


def logits_in_parts(model, ids, cuts):
    cache = KimiK3Cache(model.config)
    bounds = itertools.pairwise([0, *cuts, ids.shape[1]])
    return torch.cat([logits(model, ids[:, start:stop], past_key_values=cache) for start, stop in bounds], dim=1)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.mostly_slow
def test_logits_picks_and_greedy_tokens_are_llama_cpps(released, backend, attention):
    model = load(released, backend=backend, attn_implementation=attention)
    assert_equal(logits(model, EXPECTED["input_ids"]), EXPECTED["logits"])
    assert torch.equal(greedy(model, EXPECTED["input_ids"][:, :20], 32)[:, 20:], EXPECTED["greedy_ids"])

    picks = {index: [] for index in MLA_LAYERS}
    for index, found in picks.items():
        indexer = model.base_model.layers[index].self_attn.indexer
        indexer.register_forward_hook(lambda _, __, output, found=found: found.append(output[0]))
    logits_in_parts(model, EXPECTED["input_ids"], [9, 10, 47])
    for index, found in picks.items():
        assert torch.equal(torch.cat(found), EXPECTED[f"layers.{index}.selected"].long())


@pytest.mark.parametrize("cuts", [[15], [16], [17], [1, 149], [37, 74, 111], range(1, 150), [3, 100]], ids=str)
@pytest.mark.mostly_slow
def test_any_split_of_the_prompt_equals_one_pass(released, backend, cuts):
    assert_equal(logits_in_parts(load(released, backend=backend), EXPECTED["input_ids"], cuts), EXPECTED["logits"])


@pytest.mark.slow
def test_every_split_in_two_equals_one_pass(released):
    model = load(released, backend="cpu")
    for cut in range(1, 150):
        assert_equal(logits_in_parts(model, EXPECTED["input_ids"], [cut]), EXPECTED["logits"])


def test_bfloat16_stays_near(released):
    """Rounding changes some picks, as it does some experts, so this compares medians with those of plain torch."""
    medians = []
    for backend in "cpu", "torch":
        found = logits(load(released, torch.bfloat16, backend=backend), EXPECTED["input_ids"])
        medians.append(((found - EXPECTED["logits"]).norm(dim=-1) / EXPECTED["logits"].norm(dim=-1)).median())
    assert medians[0] < 1.5 * medians[1]


def test_the_attention_weights_are_zero_outside_the_picks(released):
    with torch.no_grad():
        output = load(released, attn_implementation="eager")(EXPECTED["input_ids"], output_attentions=True)
    for index, weights in zip(MLA_LAYERS, output.attentions, strict=True):
        is_picked = reference_dsa.picked_keys(EXPECTED[f"layers.{index}.selected"][None].long(), slice(0, 150))
        assert torch.equal(weights[:, 0] > 0, is_picked)


@pytest.mark.parametrize("seed", range(9))
@pytest.mark.mostly_slow
def test_odd_sizes_and_any_top_k_equal_the_plain_implementation(checkpoint, backend, seed):
    choices = random.Random(seed)
    tokens = choices.randint(20, 60)
    top_k = [choices.randint(1, 12), tokens, tokens + 1, tokens - 1][seed % 4]
    sizes = {"index_num_heads": choices.choice([1, 7, 19]), "index_head_dim": choices.choice([3, 21, 40])}
    model = load(checkpoint(**ODD_SIZES, index_topk=top_k, **sizes), backend=backend)
    ids = random_ids(2, tokens, seed=seed)
    expected = logits(plain_twin(model), ids, use_cache=False)
    assert_equal(logits(model, ids), expected)
    assert_equal(logits(model, ids, logits_to_keep=1), expected[:, -1:])
    assert_equal(logits_in_parts(model, ids, sorted(choices.sample(range(1, tokens), 6))), expected)


def test_up_to_the_top_k_it_is_k3(checkpoint, backend):
    ids = random_ids(1, 20)
    sparse, dense = (logits(load(checkpoint(**x), backend=backend), ids) for x in (INDEXER, {"num_hidden_layers": 5}))
    assert_equal(sparse[:, :TOP_K], dense[:, :TOP_K])
    assert not torch.allclose(sparse[:, TOP_K], dense[:, TOP_K], atol=1e-2)


def test_padding_and_other_packed_sequences_are_never_picked(checkpoint, backend):
    model = load(checkpoint(**INDEXER), backend=backend)
    lengths = [25, 4, 11]
    parts = random_ids(1, 40).split(lengths, dim=1)
    alone = [logits(model, part) for part in parts]
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    assert_equal(logits(model, torch.cat(parts, 1), position_ids=positions), torch.cat(alone, 1))
    assert_equal(logits(model, torch.cat(parts, 1), position_ids=positions, logits_to_keep=1), alone[-1][:, -1:])

    # The rows have their padding on the left, on the right, and in the middle.
    mask = torch.ones(3, 30, dtype=torch.bool)
    mask[0, :5] = mask[1, 4:] = mask[2, 3:22] = False
    ids = torch.zeros(3, 30, dtype=torch.long).masked_scatter(mask, torch.cat(parts, 1))
    assert_equal(logits(model, ids, attention_mask=mask)[mask], torch.cat(alone, 1)[0])


def with_adapter(model, **options):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(target_modules="all-linear", r=3, init_lora_weights=False, **options))


@pytest.mark.parametrize("adapter", [None, {}, {"use_dora": True}], ids=["full", "lora", "dora"])
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("tokens", [31, 55], ids=["masked", "gathered"])
@pytest.mark.mostly_slow
def test_gradients_equal_those_of_the_plain_implementation(
    checkpoint, backend, adapter, checkpointing, tokens, monkeypatch
):
    # With these, there are several slabs of queries.
    monkeypatch.setattr(reference_dsa, "MAX_SCORES", 4000)
    monkeypatch.setattr(reference_dsa, "MAX_MASKED_QUERIES", 13)
    model = load(checkpoint(**INDEXER), backend=backend)
    model = (model if adapter is None else with_adapter(model, lora_alpha=1, **adapter)).train()
    plain = plain_twin(model)
    if checkpointing:
        model.gradient_checkpointing_enable()
    ids = random_ids(2, tokens)
    found, expected = (gradients(x, x(ids, labels=ids).loss) for x in (model, plain))
    assert_same_gradients(found, expected)
    assert not any("indexer" in name for name in found)
    assert all(x.any() for name, x in found.items() if "kv_b_proj" in name)


@pytest.mark.parametrize("adapter", [{}, {"use_dora": True}], ids=["lora", "dora"])
@pytest.mark.mostly_slow
def test_an_adapter_on_kv_b_proj_expands_no_more_than_the_picks(checkpoint, backend, adapter, monkeypatch):
    monkeypatch.setattr(key_blocks, "KEY_BLOCK", 7)
    model = with_adapter(load(checkpoint(**INDEXER), backend=backend), lora_alpha=1, **adapter).eval()
    ids = random_ids(1, 60)
    expected = logits(plain_twin(model), ids, use_cache=False)
    assert_equal(logits_in_parts(model, ids, [5, 40, 45]), expected)

    attention = model.get_base_model().base_model.layers[3].self_attn
    cache, expanded, expand = KimiK3Cache(model.config), [], attention.expand
    logits(model, ids[:, :-1], past_key_values=cache)
    monkeypatch.setattr(attention, "expand", lambda latents: (expanded.append(latents.shape[1]), expand(latents))[1])
    assert_equal(logits(model, ids[:, -1:], past_key_values=cache), expected[:, -1:])
    assert sum(expanded) == (TOP_K if adapter else 0)


def test_torch_compile_calls_the_picking_as_one_op_for_every_length():
    graphs = []

    def note(graph, _):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return graph

    compiled = torch.compile(reference_dsa.pick_keys, backend=note, fullgraph=True, dynamic=True)
    for num_keys in 5000, 9000:
        arguments = torch.randn(2, 3, 4, 8), torch.randn(2, 3, 4), torch.randn(2, num_keys, 8), None, None, 7
        assert torch.equal(compiled(*arguments), reference_dsa.pick_keys(*arguments))
    assert len(graphs) == 1 and sum("pick_keys" in target for target in graphs[0]) == 1
