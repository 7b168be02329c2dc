"""Loading the released layout, and refusing what is damaged or not implemented."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch
from helpers import (
    TINY_PRESETS,
    assert_equal,
    digests,
    edit_config,
    edit_tensors,
    load,
    logits,
    random_ids,
    stored,
    write_shifted,
)
from make_checkpoint import MXFP4

from kimi_k3 import KimiK3Config, KimiK3ForCausalLM, KimiK3ForConditionalGeneration, KimiK3Model
from kimi_k3.checkpoint.quirks import sanitize
from kimi_k3.weights import mappings

LAYER = "language_model.model.layers.1."
A_LOG, Q_PROJ = f"{LAYER}self_attn.A_log", f"{LAYER}self_attn.q_proj.weight"
CODES, SCALES = (f"{LAYER}block_sparse_moe.experts.10.w2.weight_{part}" for part in ("packed", "scale"))
SHARD = "model-00002-of-000011.safetensors"


def refused(folder, *words, **options):
    with pytest.raises((ValueError, OSError)) as caught:
        load(folder, **options)
    assert all(word in str(caught.value) for word in words), caught.value


@pytest.mark.parametrize("preset", TINY_PRESETS)
def test_every_loaded_tensor_has_the_files_bits(checkpoint, preset):
    model = load(checkpoint(preset), "auto")
    held, files = model.state_dict(), stored(checkpoint(preset))
    assert held.keys() == files.keys()
    for name, want in files.items():
        want = want[:4] if name.endswith("A_log") else want
        assert held[name].dtype == want.dtype and torch.equal(held[name], want), name


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/maps")
def test_experts_are_mapped_read_only_and_the_trunk_privately(copied, monkeypatch):
    monkeypatch.setattr(mappings, "MIN_PRIVATE_MAP_BYTES", 1000)
    model, before = load(copied, "auto"), digests(copied)

    def mapping_of(name):
        address = model.state_dict()[name].data_ptr()
        for span, access, *_, path in map(str.split, Path("/proc/self/maps").read_text().splitlines()):
            if address in range(*(int(end, 16) for end in span.split("-"))):
                return access, path

    assert mapping_of(CODES) == ("r--s", str(copied / SHARD))
    assert mapping_of(Q_PROJ) == ("rw-p", str(copied / SHARD))
    for weight in model.parameters():
        weight.data.add_(1)
    assert digests(copied) == before


def test_each_class_loads_each_layout(checkpoint):
    ids = random_ids(1, 5)
    for folder in checkpoint("tiny"), checkpoint("tiny-linear"):
        want = load(folder)(ids, output_hidden_states=True)
        for kind in KimiK3ForCausalLM, KimiK3ForConditionalGeneration:
            assert torch.equal(kind.from_pretrained(folder, dtype=torch.float32)(ids).logits, want.logits)
        bare = KimiK3Model.from_pretrained(folder, dtype=torch.float32)
        assert torch.equal(bare(ids).last_hidden_state, want.hidden_states[-1])


@pytest.mark.parametrize("shift", [1, 2, 3])
def test_any_order_and_alignment_of_tensors(checkpoint, tmp_path, shift, monkeypatch):
    monkeypatch.setattr(mappings, "MIN_PRIVATE_MAP_BYTES", 1000)
    text_only = {name: x for name, x in stored(checkpoint()).items() if name.startswith("language_model.")}
    write_shifted(tmp_path, checkpoint(), text_only, shift)
    ids = random_ids(1, 20)
    assert torch.equal(logits(load(tmp_path, "auto"), ids), logits(load(checkpoint(), "auto"), ids))


@pytest.mark.parametrize("place", ["top", "nowhere", "on a float checkpoint"])
def test_the_tensors_decide_what_is_packed(checkpoint, tmp_path, place):
    source = checkpoint("tiny-float" if place == "on a float checkpoint" else "tiny")
    for path in source.glob("model*"):
        (tmp_path / path.name).symlink_to(path)
    config = json.loads((source / "config.json").read_text())
    config["text_config"].pop("quantization_config", None)
    (tmp_path / "config.json").write_text(
        json.dumps(config | ({} if place == "nowhere" else {"quantization_config": MXFP4}))
    )
    ids = random_ids(1, 5)
    assert torch.equal(logits(load(tmp_path), ids), logits(load(source), ids))


@pytest.mark.parametrize("shape", [(16,), (4,), (1, 1, 4, 1)])
@pytest.mark.mostly_slow
def test_a_log_loads_trains_and_saves_in_each_shape(copied, tmp_path, shape):
    ids, values = random_ids(1, 9), stored(copied)[A_LOG].clone()
    before = logits(load(copied), ids)
    edit_tensors(copied, A_LOG, {A_LOG: values[: max(shape)].view(shape)})
    model = load(copied)
    assert torch.equal(logits(model, ids), before)
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    model.save_pretrained(tmp_path / "out")
    saved = stored(tmp_path / "out")[A_LOG]
    assert saved.shape == shape and not saved.flatten()[4:].any()
    assert torch.equal(saved.flatten()[:4], model.get_parameter(A_LOG)) and (saved.flatten()[:4] != values[:4]).all()


def test_the_real_a_log_and_config(reference):
    with torch.device("meta"):
        model = KimiK3ForConditionalGeneration(KimiK3Config.from_json_file(reference / "config.json"))
    assert model.config.text_config.layer_types.count("full_attention") == 24
    record = json.loads((reference / "a_log_layer12.json").read_text())
    values = torch.tensor(next(value for value in record.values() if isinstance(value, list) and len(value) == 128))
    tensors = {"layers.12.self_attn.A_log": values}
    assert sanitize(tensors, model.config.text_config) == {"layers.12.self_attn.A_log": (128,)}
    assert torch.equal(tensors["layers.12.self_attn.A_log"], values[:96])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({A_LOG: torch.ones(16)}, [A_LOG, SHARD, "not zero"]),
        ({A_LOG: torch.ones(3)}, [A_LOG, "4 heads"]),
        ({Q_PROJ: None}, ["lacks", Q_PROJ]),
        ({CODES: None, SCALES: None}, ["lacks", CODES]),
        ({Q_PROJ: torch.ones(64, 127)}, [Q_PROJ, SHARD, "[64, 127]", "[64, 128]"]),
        ({Q_PROJ: torch.ones(64, 128).byte()}, [Q_PROJ, "U8"]),
        ({CODES: torch.ones(64, 47).byte()}, [CODES, "[64, 48]"]),
        ({SCALES: torch.ones(64, 3)}, [SCALES, "F32"]),
        ({SCALES: torch.ones(64, 6).to(torch.float8_e4m3fn)}, [SCALES, "NVFP4"]),
        ({Q_PROJ: torch.ones(64, 128).to(torch.float8_e4m3fn)}, [Q_PROJ, "FP8"]),
        ({f"{Q_PROJ}.qs": torch.ones(64)}, [Q_PROJ, "BF16, not U8"]),
        ({f"{LAYER}self_attn.q_proj.bias": torch.ones(64)}, ["no place", "q_proj.bias"]),
        ({"language_model.lm_head.weight": torch.ones(384, 128)}, ["lm_head.weight", "in both"]),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_bad_tensors_are_named(copied, changes, words):
    edit_tensors(copied, A_LOG, changes)
    refused(copied, *words)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: data[:100],
        lambda data: b"",
        lambda data: b"version https://git-lfs.github.com/spec/v1\n",
        lambda data: data.replace(b'"shape"', b'"shope"', 1),
        lambda data: data.replace(b'"shape":[16]', b'"shape":[17]', 1),
        lambda data: data[:20] + b"\xff" + data[21:],
        None,
    ],
)
@pytest.mark.parametrize("dtype", ["auto", torch.float32])
def test_a_damaged_or_missing_shard_is_named(copied, damage, dtype):
    data = (copied / SHARD).read_bytes()
    (copied / SHARD).unlink()
    if damage:
        (copied / SHARD).write_bytes(damage(data))
    refused(copied, SHARD, dtype=dtype)


@pytest.mark.parametrize(
    ("keys", "word"),
    [
        ({"dsa_config": {"index_topk": 2048}}, "index_num_heads"),
        ({"num_nextn_predict_layers": 1}, "num_nextn_predict_layers"),
        ({"mla_use_nope": False}, "mla_use_nope"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"moe_router_activation_func": "relu"}, "moe_router_activation_func"),
        ({"num_hidden_layers": 8}, "kda_layers"),
        ({"num_experts_per_token": 13}, "num_experts_per_token"),
        ({"num_expert_group": 5}, "num_expert_group"),
        ({"hidden_size": "128"}, "hidden_size"),
        ({"moe_renormalize": "false"}, "moe_renormalize"),
        ({"linear_attn_config": [1]}, "linear_attn_config"),
        ({"dtype": "bf16"}, "dtype"),
        ({"activation_situ_beta": float("inf")}, "activation_situ_beta"),
        ({"rms_norm_eps": None}, "rms_norm_eps"),
        ({"num_experts": 11}, "block_sparse_moe"),
        ({"attn_res_block_size": None}, "res_norm"),
        ({"quantization_config": MXFP4 | {"format": "nvfp4-pack-quantized"}}, "nvfp4"),
        ({"quantization_config": {"quant_method": "fp8"}}, "fp8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_contradictory_or_unsupported_config_is_named(copied, keys, word):
    edit_config(copied, **keys)
    refused(copied, word)


@pytest.mark.parametrize("text", ["", "[]", '{"metadata": {}}', '{"weight_map": {"a": "b"}}'])
def test_a_damaged_index_is_named(copied, text):
    (copied / "model.safetensors.index.json").write_text(text)
    refused(copied, "model.safetensors.index.json")


def test_situs_limits_imply_situ(checkpoint, copied):
    edit_config(copied, hidden_act=None)
    assert torch.equal(logits(load(copied), random_ids(1, 4)), logits(load(checkpoint()), random_ids(1, 4)))


def test_keywords_and_the_top_level_are_checked_too(checkpoint, copied):
    refused(checkpoint("tiny-linear"), "num_experts_per_token", num_experts_per_token=9)
    refused(checkpoint(), "backend", backend="fast")
    edit_config(copied, top={"dsa_config": {}})
    refused(copied, "dsa_config")


def test_load_state_dict_takes_the_stored_tensors(checkpoint):
    source, ids = checkpoint(), random_ids(1, 9)
    model, tensors = load(source), stored(source)
    want, mapped = logits(model, ids), model.state_dict()[CODES].data_ptr()
    model.load_state_dict(tensors)
    assert model.state_dict()[CODES].data_ptr() == mapped
    model.load_state_dict({name: x + 1 for name, x in tensors.items() if name.endswith("_scale")}, strict=False)
    assert not torch.allclose(logits(model, ids), want)
    model.load_state_dict(tensors)
    assert_equal(logits(model, ids), want)
    with pytest.raises(RuntimeError, match=re.escape(CODES)):
        model.load_state_dict({name: x for name, x in tensors.items() if name != CODES})
