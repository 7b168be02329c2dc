"""Scores and comparisons, against plain computations on one sample at a time."""

import json
import math

import pytest
import torch
from helpers import assert_equal, load, logits, min_budget, random_ids
from peft import LoraConfig, PromptTuningConfig, get_peft_model

from kimi_k3 import (
    ExpertScores,
    KimiK3TextConfig,
    TikTokenTokenizer,
    choose_experts,
    compare_models,
    read_chats,
    read_samples,
    score_experts,
)
from kimi_k3.demo import MODEL
from kimi_k3.evaluation import batches, comparison
from kimi_k3.inference import chunks
from kimi_k3.offload import budget, host_memory

SAMPLES = [{"input_ids": random_ids(length, seed=length).tolist()} for length in (24, 7, 13, 1, 20, 9, 23)]
THREE_LAYERS = {"num_hidden_layers": 3}
ON_DISK = {"": "disk"}


@pytest.fixture(scope="module")
def short(checkpoint):
    return checkpoint(**THREE_LAYERS)


@pytest.fixture(scope="module")
def tokenizer():
    return TikTokenTokenizer.from_pretrained(MODEL)


@torch.no_grad()
def plain_scores(model):
    """Each expert is called by itself on every token, and the routing then says which results count."""
    moes = {i: layer.block_sparse_moe for i, layer in enumerate(model.get_decoder().layers) if layer.is_moe}
    inputs = {moe: [] for moe in moes.values()}
    hooks = [moe.register_forward_pre_hook(lambda moe, args: inputs[moe].append(args[0][0])) for moe in inputs]
    for sample in SAMPLES:
        model(torch.tensor([sample["input_ids"]]))
    for hook in hooks:
        hook.remove()
    scores = {}
    for index, moe in moes.items():
        x = torch.cat(inputs[moe])
        _, weights, chosen = moe.gate(x)
        latents = x if moe.routed_expert_down_proj is None else moe.routed_expert_down_proj(x)
        terms = [
            (weights * moe.experts[i](latents).norm(dim=-1, keepdim=True))[chosen == i] for i in range(moe.num_experts)
        ]
        scores[index] = torch.stack([values.mean().nan_to_num() for values in terms])
    return scores


@pytest.mark.parametrize(
    ("preset", "changes", "options"),
    [
        ("tiny", {}, {}),
        ("tiny", {"n_routed_experts_per_layer": [0, 5, 40]}, {"device_map": ON_DISK}),
        ("tiny-linear", {}, {"backend": "torch"}),
        ("tiny-k31", {}, {"device_map": ON_DISK}),
    ],
)
@pytest.mark.mostly_slow
def test_the_scores_equal_a_plain_computation(checkpoint, preset, changes, options):
    folder = checkpoint(preset, **THREE_LAYERS, **changes)
    scores, expected = score_experts(load(folder, **options), SAMPLES, batch_tokens=72), plain_scores(load(folder))
    assert scores.means.keys() == expected.keys() == {1, 2}
    for index, means in scores.means.items():
        assert_equal(means, expected[index])
        assert scores.counts[index].sum() == 3 * batches.count_tokens(SAMPLES)


def test_a_progress_file_is_only_for_its_own_samples_and_model(short, tmp_path):
    model, path = load(short), tmp_path / "progress.json"
    first, again = score_experts(model, SAMPLES, path), score_experts(model, SAMPLES, path)
    assert torch.equal(first.sums[1], again.sums[1]) and torch.equal(first.counts[2], again.counts[2])
    with pytest.raises(ValueError, match="these samples"):
        score_experts(model, SAMPLES[1:], path)
    model.get_decoder().layers[1].block_sparse_moe.gate.e_score_correction_bias[0] = 1
    with pytest.raises(ValueError, match="other weights"):
        score_experts(model, SAMPLES, path)
    experts = model.get_decoder().layers[1].block_sparse_moe.experts
    with experts[0].register_forward_hook(print), pytest.raises(ValueError, match="hooks"):
        score_experts(model, SAMPLES)
    with pytest.raises(ValueError, match="vocab_size is 384"):
        score_experts(model, [{"input_ids": [384]}])
    with pytest.raises(ValueError, match="not a file of experts' scores"):
        ExpertScores.load(short / "config.json")


@pytest.mark.slow
def test_the_budget_decides_how_often_the_weights_are_read(short, monkeypatch):
    for module in budget, host_memory:
        monkeypatch.setattr(module, "RUNTIME_BYTES", 0)  # A tiny model's passes are counted then.
    for module in budget, host_memory, chunks:
        monkeypatch.setattr(module, "MIN_CHUNK_TOKENS", 16)
    least = min_budget(short, device_map=ON_DISK)
    found = []
    for limit in least, 100 * least:
        model = load(short, device_map=ON_DISK, max_memory={"cpu": limit})
        passes = []
        reserve = model.get_decoder().runtime.host_memory.reserve
        monkeypatch.setattr(
            model.get_decoder().runtime.host_memory,
            "reserve",
            lambda size, f=reserve, seen=passes: (seen.append(size), f(size)),
        )
        found.append((score_experts(model, SAMPLES), passes, model.memory_report(measure_disk=False)))
    (tight, many, tight_report), (roomy, (single,), report) = found
    assert len(many) > 5 and max(size.rows * size.tokens for size in many) <= 24 and single[:2] == (5, 24)
    assert tight_report.bytes_read > 5 * report.bytes_read
    assert_equal(tight.means[2], roomy.means[2])


def test_the_best_experts_are_chosen_within_each_group():
    scores = {1: torch.tensor([9.0, 8, 7, 6, 0, 0, 0, 1]), 2: torch.tensor([1.0, 2, 3, 4])}
    kda_sizes = {"num_heads": 2, "head_dim": 16, "short_conv_kernel_size": 4}
    sizes = {
        "num_hidden_layers": 3,
        "linear_attn_config": {"kda_layers": [1, 2], "full_attn_layers": [3]} | kda_sizes,
        "first_k_dense_replace": 1,
        "num_experts": 8,
        "n_routed_experts_per_layer": [0, 8, 4],
        "num_experts_per_token": 2,
    }
    plain, grouped = KimiK3TextConfig(**sizes), KimiK3TextConfig(**sizes, num_expert_group=2, topk_group=1)
    assert choose_experts(scores, 6, plain) == {1: [0, 1, 2, 3, 4, 7], 2: [0, 1, 2, 3]}
    assert choose_experts(scores, 4, grouped) == {1: [0, 1, 4, 7], 2: [0, 1, 2, 3]}
    softmax = KimiK3TextConfig(**sizes, moe_router_activation_func="softmax")
    for count, config, words in (
        (1, plain, "each token uses 2"),
        (8, plain, "prune nothing"),
        (5, grouped, "num_expert_group"),
        (2, grouped, "groups of two or more"),
        (4, softmax, "softmax"),
    ):
        with pytest.raises(ValueError, match=words):
            choose_experts(scores, count, config)
    with pytest.raises(ValueError, match="other layers"):
        choose_experts({1: scores[1]}, 4, plain)


def test_a_comparison_equals_a_plain_computation(short, monkeypatch):
    model_a, model_b = load(short), load(short)
    model_b.get_decoder().layers[1].block_sparse_moe.gate.e_score_correction_bias[:6] = -torch.inf
    samples = [{**SAMPLES[0], "labels": [-100] * 10 + SAMPLES[0]["input_ids"][10:]}, *SAMPLES[1:]]
    targets = torch.tensor([label for x in samples for label in x.get("labels", x["input_ids"])[1:]])
    log_a, log_b = (
        torch.cat([logits(model, torch.tensor([x["input_ids"]]))[0, :-1] for x in samples])[targets >= 0].log_softmax(
            -1
        )
        for model in (model_a, model_b)
    )
    expected = [math.exp(torch.nn.functional.nll_loss(log, targets[targets >= 0])) for log in (log_a, log_b)]
    expected.append(torch.nn.functional.kl_div(log_b, log_a, log_target=True, reduction="batchmean").item())
    expected.append((log_a.argmax(-1) == log_b.argmax(-1)).float().mean().item())

    monkeypatch.setattr(comparison, "LOGITS_AT_A_TIME", 10 * 384)
    sizes = []
    model_b.get_output_embeddings().register_forward_hook(lambda _, __, output: sizes.append(len(output)))
    result = compare_models(model_a, model_b, samples, batch_tokens=72)
    assert result == pytest.approx((len(log_a), *expected), rel=1e-4) and 0 < result.top_token_agreement < 1
    assert max(sizes) == 10
    with pytest.raises(ValueError, match="no token to predict"):
        compare_models(model_a, model_b, [{"input_ids": [5]}])


def test_text_stays_text_and_chats_keep_their_labels(tokenizer, tmp_path):
    text = "One [EOS] fox,\nand <|sep|> two."
    (tmp_path / "a.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    pieces = [sample["input_ids"] for sample in read_samples(tmp_path / "a.txt", tokenizer, context=5)]
    token_ids = [token_id for piece in pieces for token_id in piece]
    assert tokenizer.decode(token_ids) == text and max(token_ids) < 2304 and max(map(len, pieces)) == 5

    (tmp_path / "a.JSONL").write_text(json.dumps({"prompt": "Hi", "completion": "Hello"}))
    (chat,), pieces = read_chats(tmp_path / "a.JSONL", tokenizer), read_samples(tmp_path / "a.JSONL", tokenizer, 7)
    assert {key: [value for piece in pieces for value in piece[key]] for key in chat} == chat

    for contents, words in (b" \n", "no text"), (text.encode("utf-16-le"), "UTF-16"), (b"caf\xe9", "not UTF-8"):
        (tmp_path / "a.txt").write_bytes(contents)
        with pytest.raises(ValueError, match=words):
            read_samples(tmp_path / "a.txt", tokenizer)


def test_an_adapter_counts_without_its_dropout_or_is_refused(short):
    config = LoraConfig(target_modules=["o_proj"], init_lora_weights=False, lora_dropout=0.5)
    plain, adapted = load(short), get_peft_model(load(short), config).train()
    result = compare_models(plain, adapted, SAMPLES)
    assert all(module.training for module in adapted.modules())
    assert result.kl_divergence > 0.01 and result == compare_models(plain, adapted.eval(), SAMPLES)
    tuned = get_peft_model(load(short), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(ValueError, match="prompt tuning"):
        compare_models(plain, tuned, SAMPLES)
