"""The ways into the released class, and the models that give hidden states."""

import json
import shutil

import pytest
import torch
from helpers import INDEXER, assert_equal, greedy, load, logits, random_ids, stored
from peft import LoraConfig, get_peft_model
from transformers import AutoModel, AutoModelForCausalLM, pipeline

import kimi_k3
from kimi_k3 import KimiK3Config, KimiK3ForConditionalGeneration, KimiK3MultimodalModel, KimiK3TextConfig
from kimi_k3.cli.main import main
from kimi_k3.demo import MODEL
from kimi_k3.publisher import auto_map

TEXTS = ["The old man", "Once upon a time there was a little girl"]


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def test_the_usual_ways_lead_into_the_whole_model(checkpoint):
    model, ids = load(checkpoint(num_hidden_layers=2), backend="torch"), random_ids(1, 5)
    decoder, names = model.language_model.model, list(model.state_dict())
    assert model.model is model.get_decoder() is decoder and model.get_encoder("image") is model.vision_tower
    assert torch.equal(model.lm_head(model.model(ids).last_hidden_state), logits(model, ids))

    head = torch.nn.Linear(model.config.hidden_size, model.config.vocab_size, bias=False)
    model.lm_head = head
    model.model = decoder
    assert model.get_output_embeddings() is model.language_model.lm_head is head
    assert list(model.state_dict()) == names


def test_the_whole_config_reads_and_sets_the_text_models_keys(checkpoint):
    config = KimiK3Config.from_pretrained(checkpoint())
    keys = config.to_dict().keys()
    for key in "hidden_size", "num_hidden_layers", "num_key_value_heads", "vocab_size", "num_experts":
        assert getattr(config, key) == config_in(checkpoint())["text_config"][key]
    assert config.num_experts_per_tok == config.text_config.num_experts_per_tok == config.num_experts_per_token
    config.num_experts_per_token = 1
    config.pad_token_id = 7
    assert (config.text_config.num_experts_per_token, config.text_config.pad_token_id, config.pad_token_id) == (1, 7, 7)
    assert config.to_dict().keys() == keys and not hasattr(config, "quantization_config")
    assert KimiK3Config.from_pretrained(checkpoint(), rms_norm_eps=0.5).text_config.rms_norm_eps == 0.5


def test_the_whole_config_passes_its_keywords_on(checkpoint):
    keys = config_in(checkpoint())["text_config"]
    for text_config in keys, KimiK3TextConfig(**keys):
        config = KimiK3Config(text_config=text_config, hidden_size=8, pad_token_id=5, eos_token_id=None)
        for level in config, config.text_config:
            assert (level.hidden_size, level.pad_token_id, level.eos_token_id) == (8, 5, keys["eos_token_id"])


def test_a_files_top_level_decides_the_token_ids_but_not_the_architecture(checkpoint, tmp_path):
    keys = config_in(checkpoint())
    (tmp_path / "config.json").write_text(json.dumps(keys | {"num_experts_per_token": 1, "pad_token_id": 5}))
    config = KimiK3Config.from_pretrained(tmp_path)
    for level in config, config.text_config:
        assert level.num_experts_per_token == keys["text_config"]["num_experts_per_token"] > 1
        assert level.pad_token_id == 5


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("kind", "added"),
    [(KimiK3MultimodalModel, 8), (kimi_k3.KimiK3Model, -8), (kimi_k3.KimiK3TextForSequenceClassification, 8)],
)
def test_a_resized_headless_model_saves_all_that_generating_needs(checkpoint, tmp_path, kind, added):
    source = load(checkpoint(num_hidden_layers=2), "auto", backend="torch")
    source.generation_config.update(do_sample=True, temperature=0.6, eos_token_id=[9, 77])
    source.save_pretrained(tmp_path / "source")
    model, old = kind.from_pretrained(tmp_path / "source", backend="torch"), source.lm_head.weight
    model.resize_token_embeddings(len(old) + added, mean_resizing=False)
    model.save_pretrained(tmp_path / "saved")
    saved = load(tmp_path / "saved", "auto", backend="torch")
    assert (saved.generation_config.temperature, saved.generation_config.eos_token_id) == (0.6, [9, 77])
    assert torch.equal(saved.lm_head.weight, torch.cat([old, old.mean(0).expand(8, -1)])[: len(old) + added])


def test_every_config_knows_the_image_token(sighted):
    expected = kimi_k3.TikTokenTokenizer.from_pretrained(MODEL).convert_tokens_to_ids("<|media_pad|>")
    for folder, kind in (sighted, KimiK3Config), (sighted, KimiK3TextConfig), (MODEL, KimiK3TextConfig):
        assert kind.from_pretrained(folder).image_token_id == expected
    assert not hasattr(KimiK3TextConfig(vocab_size=1000, bos_token_id=1, pad_token_id=0), "image_token_id")


def test_the_headless_model_gives_the_heads_input_and_saves_the_released_tensors(checkpoint, tmp_path):
    source, ids = checkpoint(num_hidden_layers=2), random_ids(2, 5)
    model, whole = KimiK3MultimodalModel.from_pretrained(source, backend="torch"), load(source, "auto", backend="torch")
    assert torch.equal(whole.lm_head(model(ids).last_hidden_state), logits(whole, ids))
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(stored(tmp_path), stored(source), rtol=0, atol=0)
    without_head = {name: x for name, x in model.state_dict().items() if "lm_head" not in name}
    with pytest.raises(ValueError, match=r"lacks language_model\.lm_head"):
        model.save_pretrained(tmp_path, state_dict=without_head)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [KimiK3MultimodalModel, kimi_k3.KimiK3Model])
def test_a_carried_head_does_not_mislead_peft(checkpoint, kind):
    model = kind.from_pretrained(checkpoint(num_hidden_layers=2), dtype=torch.float32)
    adapted = get_peft_model(model, LoraConfig(target_modules="all-linear", task_type="FEATURE_EXTRACTION"))
    adapted(random_ids(1, 5)).last_hidden_state.sum().backward()
    assert model.base_model.layers[0].self_attn.q_proj.lora_B.default.weight.grad.any()


@pytest.fixture(scope="module")
def attached(sighted, tmp_path_factory):
    folder = tmp_path_factory.mktemp("attached")
    assert main(["attach", str(sighted), str(folder)]) == 0
    return folder


@pytest.mark.slow
def test_feature_extraction_gives_hidden_states(attached):
    options = {"trust_remote_code": True, "dtype": torch.float32, "model_kwargs": {"backend": "torch"}}
    extract = pipeline("feature-extraction", model=str(attached), **options)
    expected = load(attached).model(**extract.tokenizer(TEXTS[1], return_tensors="pt")).last_hidden_state
    for batch_size in 1, 2:
        assert_equal(extract(TEXTS, return_tensors=True, batch_size=batch_size)[1], expected)


@pytest.mark.slow
def test_sentence_transformers_embeds_a_batch(attached):
    from sentence_transformers import SentenceTransformer

    options = {"dtype": torch.float32}
    embedder = SentenceTransformer(str(attached), trust_remote_code=True, model_kwargs=options, device="cpu")
    decoder = load(attached).model
    for text, embedding in zip(TEXTS, embedder.encode(TEXTS, convert_to_tensor=True), strict=True):
        ids = embedder.preprocess([text])["input_ids"]  # The library may put a text into a chat.
        assert text in embedder.tokenizer.decode(ids[0])
        assert_equal(embedding, decoder(ids).last_hidden_state[0].mean(0))


@pytest.mark.slow
def test_attaching_again_names_the_new_classes_and_keeps_the_users_edits(sighted, attached, tmp_path):
    folder = shutil.copytree(attached, tmp_path / "old", symlinks=True)
    whole = "modeling_kimi_k3.KimiK3ForConditionalGeneration"
    own = {"AutoModelForTokenClassification": "mine.Tagger"}
    old_map = {"AutoConfig": "configuration_kimi_k3.KimiK3Config", "AutoModel": whole, **own}
    old = config_in(folder) | {"auto_map": old_map, "note": 1}
    (folder / "config.json").write_text(json.dumps(old))
    assert AutoModel.from_pretrained(folder, trust_remote_code=True, backend="torch").can_generate()
    assert main(["attach", str(sighted), str(folder)]) == 0
    assert config_in(folder) == old | {"auto_map": auto_map(is_whole=True) | own}


# Flat text configs with a whole model's type


def flattened(source, folder, model_type, **changes):
    shutil.copytree(source, folder)
    config = config_in(source)
    config = config.get("text_config", config) | {"model_type": model_type} | changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", [name for name in kimi_k3.__all__ if "Model" in name or "For" in name])
def test_a_flat_config_loads_in_every_class(checkpoint, tmp_path, name):
    source, ids = checkpoint(num_hidden_layers=2), random_ids(1, 5)
    flat = flattened(source, tmp_path / "flat", "kimi_k3")
    model = getattr(kimi_k3, name).from_pretrained(flat, dtype=torch.float32, backend="torch")
    assert torch.equal(model.base_model(ids)[0], load(source, backend="torch").base_model(ids)[0])


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["kimi_k3", "kimi_k31"])
def test_a_flat_k31_keeps_its_indexer(checkpoint, tmp_path, model_type):
    source, ids = checkpoint(**INDEXER), random_ids(1, 12)
    flat = flattened(source, tmp_path / "flat", model_type)
    for kind in kimi_k3.KimiK3ForCausalLM, KimiK3ForConditionalGeneration:
        assert torch.equal(logits(kind.from_pretrained(flat, dtype=torch.float32), ids), logits(load(source), ids))
    with pytest.raises(ValueError, match="dsa_config is missing"):
        load(flattened(source, tmp_path / "dense", "kimi_k31", dsa_config=None))


@pytest.mark.slow
def test_the_commands_take_a_flat_config(tmp_path, capsys):
    flat, ids = flattened(MODEL, tmp_path / "flat", "kimi_k3"), random_ids(1, 5)
    replies = []
    for folder in flat, MODEL:
        assert main(["generate", "Who are you?", "--model", str(folder), "--temperature", "0"]) == 0
        replies.append(capsys.readouterr().out)
    assert replies[0] == replies[1] != ""
    assert main(["inspect", str(flat)]) == 0
    for command in "attach", "prepare":
        assert main([command, str(flat), str(tmp_path / command)]) == 0
        assert config_in(tmp_path / command)["model_type"] == "kimi_k3_text"
    options = {"dtype": torch.float32, "backend": "torch"}
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "attach", trust_remote_code=True, **options)
    assert torch.equal(greedy(model, ids, 3), greedy(load(MODEL), ids, 3))
