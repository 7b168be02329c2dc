import json
import resource
import signal

import pytest
import torch
from helpers import TINY_PRESETS, assert_equal, digests, load, logits, random_ids, stored
from make_checkpoint import PRESETS, config_json
from peft import LoraConfig, get_peft_model
from safetensors import SafetensorError

from kimi_k3 import KimiK3ForCausalLM, KimiK3ForConditionalGeneration, KimiK3Model, KimiK3TextConfig
from kimi_k3.cli.main import main
from kimi_k3.weights import mappings
from kimi_k3.weights.formats import PackedMatrix

HEADLESS = {"AutoModel": "modeling_kimi_k3.KimiK3MultimodalModel"}  # The release names the class with the head.


def shard_digests(folder):
    return {path: digest for path, digest in digests(folder).items() if path.suffix == ".safetensors"}


@pytest.mark.parametrize("preset", TINY_PRESETS)
@pytest.mark.mostly_slow
def test_saving_writes_the_released_layout_back(checkpoint, preset, tmp_path):
    source, ids = checkpoint(preset), random_ids(1, 7)
    model = load(source, "auto")
    model.save_pretrained(tmp_path)
    before, after = stored(source), stored(tmp_path)
    assert after.keys() == before.keys()
    assert all(after[name].dtype == x.dtype and torch.equal(after[name], x) for name, x in before.items())
    if not PRESETS[preset]["one_file"]:
        assert shard_digests(tmp_path) == shard_digests(source)
    assert torch.equal(logits(load(tmp_path, "auto"), ids), logits(model, ids))
    assert (tmp_path / "kernels" / "cpu_matmul.py").exists() and not (tmp_path / "kernels" / "__init__.py").exists()


def test_the_saved_config_keeps_the_released_keys(checkpoint, tmp_path):
    load(checkpoint(), "auto").save_pretrained(tmp_path)
    old, new = (json.loads((folder / "config.json").read_text()) for folder in (checkpoint(), tmp_path))
    old_text, new_text = old.pop("text_config"), new.pop("text_config")
    assert (old.pop("auto_map") | HEADLESS).items() <= new["auto_map"].items()
    assert old.items() <= new.items() and old_text.items() <= new_text.items()


def test_a_text_only_model_is_not_saved_as_transformers_own_type(checkpoint, tmp_path):
    load(checkpoint("tiny-linear")).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["model_type"] == "kimi_k3_text"
    assert config["auto_map"]["AutoModelForCausalLM"] == "modeling_kimi_k3.KimiK3ForCausalLM"


@pytest.mark.parametrize("limit", ["50GB", "100KB"])
def test_saving_over_the_source_leaves_both_models_whole(copied, limit, monkeypatch):
    monkeypatch.setattr(mappings, "MIN_PRIVATE_MAP_BYTES", 1000)
    model, other, ids = load(copied, "auto"), load(copied, "auto"), random_ids(1, 7)
    untouched = logits(other, ids)
    model.base_model.norm.weight.data *= 2
    model.save_pretrained(copied, max_shard_size=limit)
    assert torch.equal(logits(other, ids), untouched)
    assert torch.equal(logits(load(copied, "auto"), ids), logits(model, ids))
    index = json.loads((copied / "model.safetensors.index.json").read_text())
    assert {path.name for path in copied.glob("*.safetensors")} == set(index["weight_map"].values())


def test_saving_into_an_attached_folder_leaves_the_source_alone(copied, tmp_path):
    before, out = digests(copied), tmp_path / "attached"
    main(["attach", str(copied), str(out)])
    load(out, torch.float32).save_pretrained(out)
    assert digests(copied) == before
    assert stored(out)["language_model.lm_head.weight"].dtype == torch.float32


def test_a_save_that_fails_changes_nothing(copied):
    model, before, limits = load(copied), digests(copied), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, limits[1]))  # the first shard fits, and a later one does not
    try:
        with pytest.raises((OSError, SafetensorError)):
            model.save_pretrained(copied)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert digests(copied) == before


def test_variants_lie_side_by_side(copied):
    model, ids, before = load(copied), random_ids(1, 5), shard_digests(copied)
    model.base_model.norm.weight.data *= 2
    model.save_pretrained(copied, variant="tuned")
    assert before.items() < shard_digests(copied).items()
    assert torch.equal(logits(load(copied, variant="tuned"), ids), logits(model, ids))


@pytest.mark.parametrize("tied", [False, True])
def test_packed_experts_equal_their_decoded_weights_after_saving(tmp_path, tied):
    torch.manual_seed(0)
    config = KimiK3TextConfig(**config_json(PRESETS["tiny-float"])["text_config"] | {"tie_word_embeddings": tied})
    model, ids = KimiK3ForCausalLM(config), random_ids(1, 12)
    for name, weight in model.named_parameters():
        if ".experts." in name:
            weight.data = PackedMatrix.quantize(weight).decode()
    want = logits(model, ids)
    model.pack_experts()
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["format"] == "mxfp4-pack-quantized"
    assert_equal(logits(load(tmp_path), ids), want)


def test_an_adapter_is_saved_alone_and_loads_onto_the_base(checkpoint, tmp_path):
    model, ids = load(checkpoint()), random_ids(1, 5)
    model.add_adapter(LoraConfig(target_modules=["o_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path)
    assert [path.name for path in tmp_path.glob("*.safetensors")] == ["adapter_model.safetensors"]
    again = load(checkpoint())
    again.load_adapter(str(tmp_path))
    assert_equal(logits(again, ids), logits(model, ids))


@pytest.mark.parametrize("fault", ["adapters", "no experts", "no vision", "extra module"])
def test_what_would_not_load_again_is_never_saved(copied, fault):
    model, before, options = load(copied), digests(copied), {}
    if fault == "adapters":
        get_peft_model(model, LoraConfig(target_modules=["q_proj"]))
    elif fault == "extra module":
        model.value_head = torch.nn.Linear(128, 1)
    else:
        left_out = ".experts." if fault == "no experts" else "vision_tower"
        options["state_dict"] = {name: x for name, x in model.state_dict().items() if left_out not in name}
    with pytest.raises(ValueError, match=r"Nothing was saved|PEFT adapters"):
        model.save_pretrained(copied, **options)
    assert digests(copied) == before


def test_a_head_that_is_no_longer_tied_is_not_dropped(tmp_path):
    config = KimiK3TextConfig(**config_json(PRESETS["tiny-float"])["text_config"] | {"tie_word_embeddings": True})
    model = KimiK3ForCausalLM(config)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight + 1)
    with pytest.raises(ValueError, match="tie_word_embeddings"):
        model.save_pretrained(tmp_path)


@pytest.mark.parametrize("kind", [KimiK3ForCausalLM, KimiK3Model])
def test_a_trip_through_a_text_only_class_loses_nothing(checkpoint, copied, tmp_path, kind):
    kind.from_pretrained(copied).save_pretrained(copied)
    KimiK3ForConditionalGeneration.from_pretrained(copied).save_pretrained(tmp_path / "whole")
    assert shard_digests(tmp_path / "whole") == shard_digests(checkpoint())
    old, new = (json.loads((folder / "config.json").read_text()) for folder in (checkpoint(), tmp_path / "whole"))
    del old["text_config"]
    assert (old.pop("auto_map") | HEADLESS).items() <= new["auto_map"].items()
    assert old.items() <= new.items()


def test_a_cast_keeps_the_float32_tensors(checkpoint, tmp_path):
    load(checkpoint()).to(torch.bfloat16).save_pretrained(tmp_path)
    assert shard_digests(tmp_path) == shard_digests(checkpoint())


def test_shards_with_other_names_are_attached_and_replaced(copied, tmp_path):
    index, ids = copied / "model.safetensors.index.json", random_ids(1, 4)
    index.write_text(index.read_text().replace("model-0", "part-0"))
    for path in list(copied.glob("*.safetensors")):
        path.rename(path.with_name(path.name.replace("model", "part")))
    main(["attach", str(copied), str(tmp_path / "out")])
    model = load(tmp_path / "out")
    assert torch.equal(logits(model, ids), logits(load(copied), ids))
    model.save_pretrained(copied)
    assert not list(copied.glob("part*"))


def test_a_folder_with_an_adapter_is_refused(model, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(FileExistsError, match="holds an adapter"):
        model.save_pretrained(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["adapter_config.json"]
