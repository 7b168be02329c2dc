"""How a Kimi-K3.1 checkpoint gets in and out, and that its indexer stays frozen and unquantized."""

import copy
import json
import shutil

import pytest
import torch
from helpers import edit_config, edit_tensors, load, logits, min_budget, random_ids, stored, warm_cache
from make_checkpoint import PRESETS, config_json
from peft import LoraConfig, get_peft_model
from transformers import BitsAndBytesConfig, Trainer, TrainingArguments

from kimi_k3 import (
    KimiK3Cache,
    KimiK3Config,
    KimiK3ForCausalLM,
    KimiK3ForConditionalGeneration,
    KimiK3Model,
    KimiK3TextConfig,
)
from kimi_k3.cli.main import main

IDS = random_ids(1, 20)
MISSING = object()
INDEXER = "language_model.model.layers.3.self_attn.indexer."


@pytest.fixture
def source(sighted_k31, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(sighted_k31, tmp_path / "source")


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def indexer_weights(model):
    weights = {name: x for name, x in model.named_parameters() if ".indexer." in name}
    assert len(weights) == 5 * model.config.get_text_config().layer_types.count("full_attention")
    return weights


def frozen_names(model):
    return {name for name, x in model.named_parameters() if not x.requires_grad}


# The config


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("dsa_layers", [3, 7, 8]),
        ("dsa_layers", [4, 8]),
        ("dsa_layers", [4, "8", 9]),
        ("dsa_layers", MISSING),
        ("index_topk", MISSING),
        ("index_topk", 0),
        ("index_topk", True),
        ("index_num_heads", "32"),
        ("index_head_dim", 128.0),
        ("index_k_norm_type", "rmsnorm"),
        ("index_rope_dim", 64),
        ("index_rope_dim", None),
        ("index_topk_freq", 4),
        ("index_topk_freq", True),
        ("index_keeps_first", 4),
    ],
    ids=lambda value: "missing" if value is MISSING else str(value),
)
def test_a_value_that_is_not_implemented_is_refused_by_name(key, value):
    keys = config_json(PRESETS["tiny-k31"])
    changed = keys["text_config"]["dsa_config"] | {key: value}
    keys["text_config"]["dsa_config"] = {name: x for name, x in changed.items() if x is not MISSING}
    with pytest.raises(ValueError, match=f"dsa_config.{key} is"):
        KimiK3Config(**keys)


def test_the_keys_that_change_nothing_are_kept():
    keys = config_json(PRESETS["tiny-k31"])["text_config"]
    keys["dsa_config"] |= {"indexer_use_fp8": True, "index_skip_topk_offset": 7}
    assert json.loads(KimiK3TextConfig(**keys).to_json_string())["dsa_config"] == keys["dsa_config"]


def test_k3_has_no_dsa_config(checkpoint):
    for kind in KimiK3Config, KimiK3TextConfig:
        config = kind.from_pretrained(checkpoint())
        assert config.dsa_config is None and "dsa_config" not in config.to_json_string()


@pytest.mark.parametrize("kind", [KimiK3ForConditionalGeneration, KimiK3ForCausalLM])
@pytest.mark.parametrize(
    ("top", "text_keys", "words"),
    [
        ({}, {"dsa_config": None}, "'kimi_k31', and dsa_config is missing"),
        ({"model_type": "kimi_k3"}, {"dsa_config": None}, "indexer.*needs a dsa_config"),
        ({"dsa_config": {"index_topk": 4}}, {}, "dsa_config differs"),
        ({}, {"dsa_config": [8]}, "dsa_config.*must be an object"),
        ({}, {"q_lora_rank": None}, "needs q_lora_rank"),
    ],
)
@pytest.mark.mostly_slow
def test_a_contradiction_never_gives_a_dense_model(source, kind, top, text_keys, words):
    edit_config(source, top, **text_keys)
    with pytest.raises(ValueError, match=words):
        kind.from_pretrained(source)


def test_a_missing_tensor_of_the_indexer_is_named(source):
    edit_tensors(source, f"{INDEXER}k_norm.bias", {f"{INDEXER}k_norm.bias": None})
    with pytest.raises(ValueError, match=f"lacks {INDEXER}k_norm.bias"):
        load(source)


@pytest.mark.parametrize("kind", [KimiK3ForConditionalGeneration, KimiK3ForCausalLM])
def test_keywords_reach_the_indexer_and_are_checked(sighted_k31, kind):
    released = config_in(sighted_k31)["text_config"]["dsa_config"]
    model = kind.from_pretrained(sighted_k31, dsa_config=released | {"index_topk": 3})
    assert model.base_model.layers[3].self_attn.indexer.index_topk == 3
    with pytest.raises(ValueError, match="index_rope_dim"):
        kind.from_pretrained(sighted_k31, dsa_config=released | {"index_rope_dim": 64})
    with pytest.raises(ValueError, match="needs a dsa_config"):
        kind.from_pretrained(sighted_k31, dsa_config=None)


# Writing


@pytest.mark.parametrize("is_relabelled", [False, True])
@pytest.mark.parametrize("writer", ["save_pretrained", "attach", "prepare"])
@pytest.mark.mostly_slow
def test_what_is_written_has_the_releases_type_and_keys(source, tmp_path, writer, is_relabelled):
    released, out = config_in(source), tmp_path / "out"
    if is_relabelled:
        names = {"model_type": "kimi_k3", "architectures": ["KimiK3ForConditionalGeneration"]}
        edit_config(source, names | {"dsa_config": released["text_config"]["dsa_config"]}, dsa_config=None)
    if writer == "save_pretrained":
        load(source, "auto").save_pretrained(out)
    else:
        assert main([writer, str(source), str(out), *["--mla-bits", "4"] * (writer == "prepare")]) == 0

    written = config_in(out)
    assert released.pop("text_config").items() <= written["text_config"].items()
    assert released.pop("auto_map").items() < written["auto_map"].items()
    assert released.items() <= written.items() and "dsa_config" not in written
    old, new = ({name: x for name, x in stored(folder).items() if ".indexer." in name} for folder in (source, out))
    torch.testing.assert_close(new, old, rtol=0, atol=0)
    assert load(out).config.model_type == "kimi_k31"


@pytest.mark.parametrize("kind", [KimiK3ForCausalLM, KimiK3Model])
@pytest.mark.slow
def test_the_text_classes_save_a_k31_that_the_whole_class_restores(sighted_k31, tmp_path, kind):
    kind.from_pretrained(sighted_k31).save_pretrained(tmp_path)
    assert config_in(tmp_path)["model_type"] == "kimi_k3_text"
    model = KimiK3ForConditionalGeneration.from_pretrained(tmp_path, dtype=torch.float32, backend="torch")
    assert model.config.model_type == "kimi_k31"
    assert torch.equal(logits(model, IDS), logits(load(sighted_k31, backend="torch"), IDS))


# The frozen indexer


@pytest.mark.parametrize("options", [{}, {"device_map": "cpu"}, {"device_map": "disk"}, {"dtype": "auto"}], ids=str)
@pytest.mark.mostly_slow
def test_only_the_indexer_is_frozen_after_loading(sighted_k31, options):
    model = load(sighted_k31, **options)
    assert frozen_names(model) == indexer_weights(model).keys()


def test_a_model_from_a_config_has_a_drawn_and_frozen_indexer(checkpoint):
    model = KimiK3ForCausalLM(KimiK3TextConfig.from_pretrained(checkpoint("tiny-k31", num_hidden_layers=4)))
    indexer = model.model.layers[3].self_attn.indexer
    for projection in indexer.wq_b, indexer.wk, indexer.weights_proj:
        assert projection.weight.std().item() == pytest.approx(model.config.initializer_range, rel=0.1)
    assert (indexer.k_norm.weight == 1).all() and not indexer.k_norm.bias.any()
    assert frozen_names(model) == indexer_weights(model).keys()
    model.load_state_dict({name: x.clone() for name, x in model.state_dict().items()}, assign=True)
    assert frozen_names(copy.deepcopy(model).to(torch.bfloat16).train()) == indexer_weights(model).keys()


@pytest.mark.parametrize("targets", [None, "all-linear"])
def test_lora_leaves_the_indexer_alone(sighted_k31, targets):
    model = get_peft_model(load(sighted_k31), LoraConfig(target_modules=targets))
    assert any(".q_b_proj.lora_A." in name for name, _ in model.named_parameters())
    assert indexer_weights(model).keys() <= frozen_names(model)


@pytest.mark.slow
def test_bitsandbytes_leaves_the_indexer_alone(sighted_k31):
    model = load(sighted_k31, "auto", quantization_config=BitsAndBytesConfig(load_in_4bit=True))
    assert model.base_model.layers[3].self_attn.q_b_proj.weight.dtype == torch.uint8
    tensors = stored(sighted_k31)
    assert all(torch.equal(x, tensors[name]) and not x.requires_grad for name, x in indexer_weights(model).items())


@pytest.mark.slow
def test_trainer_changes_attention_and_not_the_indexer(sighted_k31, tmp_path):
    model = load(sighted_k31)
    before = {name: x.clone() for name, x in model.named_parameters()}
    settings = TrainingArguments(tmp_path, use_cpu=True, max_steps=2, weight_decay=0.1, save_strategy="no")
    Trainer(model, settings, train_dataset=[{"input_ids": row, "labels": row} for row in random_ids(2, 20)]).train()
    unchanged = {name for name, x in model.named_parameters() if ".self_attn." in name and torch.equal(x, before[name])}
    assert unchanged == indexer_weights(model).keys()


@pytest.mark.slow
def test_the_report_and_the_budget_count_the_indexer(checkpoint):
    k31, k3 = checkpoint("tiny-k31"), checkpoint("tiny-k31", index_topk=None)
    model = load(k31)
    num_bytes = sum(x.nbytes for x in indexer_weights(model).values())
    assert model.memory_report().trunk.total - load(k3).memory_report().trunk.total == num_bytes
    assert min_budget(k31) - min_budget(k3) == num_bytes


# A cache's identity


def test_a_cache_file_knows_its_top_k(sighted_k31, tmp_path):
    model, path = load(sighted_k31, backend="torch"), tmp_path / "cache.safetensors"
    warm_cache(model, IDS).save(path, model)
    assert KimiK3Cache.load(path, load(sighted_k31)).get_seq_length() == IDS.shape[1]
    other = load(sighted_k31, dsa_config=model.config.dsa_config | {"index_topk": 4})
    model.base_model.layers[3].self_attn.indexer.index_topk = 4
    for changed in other, model:
        with pytest.raises(ValueError, match="was saved from a model with"):
            KimiK3Cache.load(path, changed)


def test_a_prefix_store_notices_a_new_top_k(sighted_k31):
    model = load(sighted_k31, backend="torch")
    store, reused = model.prefix_store("10MB"), []
    for top_k in 8, 8, 4:
        model.base_model.layers[3].self_attn.indexer.index_topk = top_k
        model.generate(IDS, max_new_tokens=1, prefixes=store)
        reused.append(store.reused_tokens)
    assert reused == [0, 19, 19]
