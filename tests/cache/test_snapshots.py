"""Branching, restoring, joining and saving a cache, and taking several through one pass."""

import copy
import json
import random
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_equal, edit_tensors, greedy, load, logits, random_ids, warm_cache
from peft import LoraConfig, get_peft_model
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from kimi_k3 import CacheGroup, KimiK3Cache, KimiK3ForCausalLM
from kimi_k3.cache import expert_hashes
from kimi_k3.cache.fingerprint import identify


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.mostly_slow
def test_any_history_of_branches_and_restores_equals_a_cold_run(model, seed):
    choices, ids = random.Random(seed), random_ids(1, 5, seed=seed)
    lines = [(ids, warm_cache(model, ids))]
    kept = [(ids, lines[0][1].snapshot())]
    for step in range(12):
        ids, cache = lines.pop(choices.randrange(len(lines)))
        if choices.random() < 0.3:
            ids, snapshot = choices.choice(kept)
            cache.restore(snapshot)
        if choices.random() < 0.4:
            lines.append((ids, choices.choice([KimiK3Cache.branch, copy.copy, copy.deepcopy])(cache)))
        more = random_ids(1, choices.choice([1, 1, 2, 40]), seed=step)
        ids = torch.cat([ids, more], dim=1)
        assert_equal(logits(model, more, cache=cache), logits(model, ids)[:, -more.shape[1] :])
        assert torch.equal(cache.tokens, ids)
        lines.append((ids, cache))
        kept.append((ids, cache.snapshot()))


def test_marked_states_are_taken_in_mid_pass(model):
    ids, cache = random_ids(1, 50), KimiK3Cache(model.config)
    cache.mark([1, 2, 33, 49])
    assert_equal(logits(model, ids, cache=cache), whole := logits(model, ids))
    first = cache.snapshot(2)
    for snapshot in cache.snapshot(1), first, cache.snapshot(33, first), cache.snapshot(49):
        (other := KimiK3Cache(model.config)).restore(snapshot)
        assert_equal(logits(model, ids[:, snapshot.length :], cache=other), whole[:, snapshot.length :])
    with pytest.raises(ValueError, match="after 7 was not marked"):
        cache.snapshot(7)


def test_joined_and_selected_rows_go_on_as_they_would_alone(model):
    prompts, more = [random_ids(1, length, seed=length) for length in (9, 2, 30)], random_ids(3, 4)
    first, *others = (warm_cache(model, ids) for ids in prompts)
    joined = first.join(*others)
    expected = torch.cat(
        [logits(model, torch.cat([ids, row[None]], 1))[:, -4:] for ids, row in zip(prompts, more, strict=True)]
    )
    assert joined.attention_mask.sum(1).tolist() == [9, 2, 30]
    assert_equal(logits(model, more[[1]], cache=joined.select([1])), expected[[1]])
    assert_equal(logits(model, more, cache=joined.branch()), expected)
    ids = torch.cat([joined.tokens.clamp(min=0), more], dim=1)
    mask = torch.cat([joined.attention_mask, torch.ones_like(more)], dim=1)
    replies = greedy(model, ids, attention_mask=mask, cache=joined)[:, -8:]
    assert torch.equal(replies[1], greedy(model, torch.cat([prompts[1], more[[1]]], 1))[0, -8:])
    assert first.get_seq_length() == 9
    with pytest.raises(ValueError, match="hold tokens"):
        first.join(KimiK3Cache(model.config))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.mostly_slow
def test_a_group_equals_each_cache_alone(model, seed):
    choices, ids = random.Random(seed), random_ids(4, 400, seed=seed)
    caches, whole = [KimiK3Cache(model.config) for _ in ids], logits(model, ids)
    caches[0].mark([3])
    for sizes in [(1, 5, 70)] * 3 + [(1,)] * 8 + [(1, 2, 150)]:  # the last steps of ones are replayed
        rows = choices.sample(range(4), 3) if len(sizes) > 1 else [2, 0, 1]
        spans = [slice(start := caches[row].get_seq_length(), start + choices.choice(sizes)) for row in rows]
        group = CacheGroup([caches[row] for row in rows], [span.stop - span.start for span in spans])
        packed, expected = (
            torch.cat([x[row, span] for row, span in zip(rows, spans, strict=True)]) for x in (ids, whole)
        )
        assert_equal(logits(model, packed[None], cache=group)[0], expected)
    with pytest.raises(ValueError, match="one row of"):
        logits(model, random_ids(1, 1), cache=group)


def test_generate_refuses_a_cache_of_other_tokens(model):
    ids = random_ids(1, 12)
    cache = warm_cache(model, ids[:, :8])
    ids[0, 3] += 1
    with pytest.raises(ValueError, match=r"other tokens.*position 3"):
        greedy(model, ids, cache=cache)


@pytest.fixture
def saved(model, tmp_path):
    warm_cache(model, random_ids(1, 20)).save(tmp_path / "state.safetensors", model)
    return tmp_path / "state.safetensors"


def test_a_file_gives_the_cold_tokens_to_any_class_and_placement(model, saved, checkpoint):
    ids = torch.cat([random_ids(1, 20), random_ids(1, 3, seed=1)], dim=1)
    text_only = KimiK3ForCausalLM.from_pretrained(checkpoint(), dtype=torch.float32)
    for reader in load(checkpoint(), device_map="disk"), text_only:
        assert torch.equal(greedy(reader, ids, cache=KimiK3Cache.load(saved, reader)), greedy(model, ids))
    with pytest.raises(ValueError, match="other tokens"):
        greedy(model, random_ids(1, 23, seed=5), cache=KimiK3Cache.load(saved, model))


def test_the_identity_in_files_of_version_1_does_not_change(model):
    assert (
        identify(model, has_images=True)["model"] == "8498b7de8834789be6b041ae80d8aaf8e4a683b1a3744fa949e286424dad5c29"
    )


def test_the_adapters_identity_in_files_of_version_1_does_not_change(checkpoint):
    config = LoraConfig(r=2, lora_alpha=3, target_modules=["embed_tokens", "q_proj", "w1"])
    adapted = get_peft_model(load(checkpoint()), config)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data.copy_(torch.arange(weight.numel()).view_as(weight))
    identity = identify(adapted, has_images=False)
    assert identity["adapter"] == "2ab6d74876ccbaa8a68d17e5f81ae968b00a37e984726135df78f3b2c2d0d0f6"


def test_torchs_checkpoint_wrapper_does_not_change_the_identity(checkpoint):
    model = load(checkpoint())
    before = identify(model, has_images=False)
    layer = model.base_model.layers[0]
    layer.mlp = checkpoint_wrapper(layer.mlp)
    assert identify(model, has_images=False) == before


def test_a_loaded_cache_does_not_depend_on_its_file(model, saved):
    cache = KimiK3Cache.load(saved, model)
    saved.write_bytes(bytes(saved.stat().st_size))
    assert torch.equal(cache.tokens, random_ids(1, 20))


def test_a_file_from_another_model_is_refused(saved, checkpoint):
    changed = load(checkpoint())
    changed.base_model.layers[5].self_attn.o_proj.weight.data[77, 3] += 0.01
    fewer_experts = load(checkpoint())
    fewer_experts.base_model.layers[2].block_sparse_moe.gate.top_k = 1
    others = {
        "in its modules": fewer_experts,
        "other weights": changed,
        "another dtype": load(checkpoint(), torch.bfloat16),
    }
    for reason, other in (others | {"another config": load(checkpoint(rms_norm_eps=1e-3))}).items():
        with pytest.raises(ValueError, match=reason):
            KimiK3Cache.load(saved, other)


def test_a_file_knows_its_adapter(saved, checkpoint, tmp_path):
    adapted = get_peft_model(load(checkpoint()), LoraConfig(init_lora_weights=False, target_modules=["q_proj", "w1"]))
    warm_cache(adapted, random_ids(1, 6)).save(tmp_path / "adapted", adapted)
    assert KimiK3Cache.load(tmp_path / "adapted", adapted).get_seq_length() == 6
    with pytest.raises(ValueError, match="other adapters"):
        KimiK3Cache.load(saved, adapted)
    with adapted.disable_adapter():
        assert KimiK3Cache.load(saved, adapted).get_seq_length() == 20
    next(x for name, x in adapted.named_parameters() if "w1.lora_B" in name).data[-1] += 1
    with pytest.raises(ValueError, match="other adapters"):
        KimiK3Cache.load(tmp_path / "adapted", adapted)


def test_a_file_knows_the_trained_tokens_and_the_embeddings_under_them(checkpoint, tmp_path):
    def adapted(token_ids=(3, 4)):
        config = LoraConfig(target_modules=["q_proj"], trainable_token_indices=list(token_ids))
        torch.manual_seed(0)
        return get_peft_model(load(checkpoint()), config)

    original, trained, other_base, other_tokens = adapted(), adapted(), adapted(), adapted((3, 5))
    warm_cache(original, random_ids(1, 6)).save(tmp_path / "file", original)
    assert KimiK3Cache.load(tmp_path / "file", trained).get_seq_length() == 6
    trained.get_input_embeddings().token_adapter.trainable_tokens_delta["default"].data[0] += 1
    other_base.get_input_embeddings().original_module.weight.data[9] += 1
    rows = original.get_input_embeddings().token_adapter.trainable_tokens_delta["default"]
    other_tokens.get_input_embeddings().token_adapter.trainable_tokens_delta["default"].data.copy_(rows)
    for model in trained, other_base, other_tokens:
        with pytest.raises(ValueError, match="other adapters"):
            KimiK3Cache.load(tmp_path / "file", model)


def test_any_byte_of_any_expert_counts(checkpoint, tmp_path):
    model, choices = load(checkpoint(num_experts=64)), random.Random(0)
    warm_cache(model, random_ids(1, 6)).save(tmp_path / "file", model)
    tensors = [tensor for name, tensor in model.state_dict().items() if ".experts." in name]
    for tensor in choices.sample(tensors, 6):
        place = choices.randrange(tensor.numel())
        tensor.view(-1)[place] ^= 1
        with pytest.raises(ValueError, match="other weights"):
            KimiK3Cache.load(tmp_path / "file", model)
        tensor.view(-1)[place] ^= 1
    assert KimiK3Cache.load(tmp_path / "file", model).get_seq_length() == 6


def test_the_experts_are_read_once_until_their_files_change(copied, tmp_path, monkeypatch):
    reads, read_hash = [], expert_hashes.read_hash
    monkeypatch.setattr(expert_hashes, "read_hash", lambda *args: reads.append(1) or read_hash(*args))
    monkeypatch.setattr(expert_hashes, "MIN_KEPT_BYTES", 0)
    monkeypatch.setattr(expert_hashes, "constants", SimpleNamespace(HF_ASSETS_CACHE=tmp_path))
    model = load(copied, device_map="disk")
    warm_cache(model, random_ids(1, 6)).save(tmp_path / "file", model)
    assert KimiK3Cache.load(tmp_path / "file", load(copied)).get_seq_length() == 6 and len(reads) == 8 * 3

    name = "language_model.model.layers.3.block_sparse_moe.experts.5.w2.weight_packed"
    codes = model.state_dict()[name].clone()
    codes[-1, -1] ^= 1
    edit_tensors(copied, name, {name: codes})
    with pytest.raises(ValueError, match="in its experts"):
        KimiK3Cache.load(tmp_path / "file", load(copied))
    assert len(reads) == 9 * 3


def test_the_identity_in_files_of_version_2_does_not_change(model):
    assert (
        identify(model, has_images=True)["attributes"]
        == "658374793aecfbaeea9b80d70f68a5d0ddb97c500e4d817931eafb493a69f531"
    )
    assert (
        expert_hashes.hash_experts(model.base_model)
        == "edec28a51a581df674ea5da266a69bc0e1bb2b9e4bdc2473a431e9e811e29e0e"
    )


def test_a_damaged_file_is_refused(model, saved):
    data, choices = saved.read_bytes(), random.Random(0)
    body = 8 + int.from_bytes(data[:8], "little")
    flips = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in choices.sample(range(body, len(data)), 5)]
    for damaged in b"", data[:100], data[:-1], data + b"\0", data.replace(b"layers.1.", b"layers.9."), *flips:
        saved.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            KimiK3Cache.load(saved, model)


def test_other_files_are_neither_read_nor_replaced(model, saved, copied):
    with safe_open(saved, "pt") as file:
        metadata = file.metadata()
    save_file({name: x.clone() for name, x in load_file(saved).items()}, saved, metadata | {"version": "3"})
    with pytest.raises(ValueError, match="version 3"):
        KimiK3Cache.load(saved, model)
    shard = copied / next(
        iter(json.loads((copied / "model.safetensors.index.json").read_text())["weight_map"].values())
    )
    with pytest.raises(ValueError, match="not a Kimi-K3 cache file"):
        KimiK3Cache.load(shard, model)
    cache = warm_cache(model, random_ids(1, 3))
    with pytest.raises(FileExistsError):
        cache.save(shard, model)
    cache.save(saved, model)
    assert KimiK3Cache.load(saved, model).get_seq_length() == 3
