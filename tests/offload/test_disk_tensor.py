"""Parameters that lie on disk behave as any others."""

import copy
import io

import pytest
import torch
from helpers import assert_equal, digests, load, logits, random_ids, stored
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import Trainer, TrainingArguments

from kimi_k3.offload.disk_tensor import DiskTensor

NAME = "language_model.model.layers.1.self_attn.q_proj.weight"
IDS = random_ids(2, 8)


@pytest.fixture
def pair(checkpoint):
    model = load(checkpoint(), device_map="disk")
    assert isinstance(model.get_parameter(NAME), DiskTensor)
    return model, load(checkpoint())


def held(model):
    return [
        name for name, x in model.named_parameters() if isinstance(x, DiskTensor) and x.matrix.materialized is not None
    ]


@pytest.mark.parametrize(
    "read",
    [
        lambda w: w.T @ w[:, 3],
        lambda w: w.detach()[5:9].t().reshape(-1),
        lambda w: torch.cat(w.split(20)[::-1]),
        lambda w: w.detach().view(torch.uint8)[1, 7:].float(),
        lambda w: torch.tensor(w[2].tolist()),
        lambda w: w.data.double().clone(),
        lambda w: torch.nn.functional.embedding(torch.tensor([[3, 0, 3]]), w),
        lambda w: torch.nn.functional.embedding(torch.tensor([1]), w.T),
        lambda w: w.half(),
        lambda w: w.T.contiguous()[1].to(torch.float64),
    ],
)
@pytest.mark.mostly_slow
def test_reading_keeps_it_on_disk(pair, read):
    for mode in torch.enable_grad, torch.inference_mode:
        with mode():
            assert torch.equal(*(read(model.get_parameter(NAME)) for model in pair))
    assert not held(pair[0])


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.mul_(2),
        lambda w: w.data.T[3].fill_(1),
        lambda w: w.__setitem__(slice(2, 5), 0.0),
        lambda w: torch.add(w, 1, out=w.data),
        lambda w: torch._foreach_mul_([w], 3),
        lambda w: setattr(w, "data", w.data * 2),
        lambda w: w.detach().numpy().fill(0.1),
        lambda w: torch.nn.init.eye_(w),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.mostly_slow
def test_no_write_is_lost(checkpoint, write, dtype):
    folder, name = checkpoint("tiny-float"), NAME
    before, models = digests(folder), [load(folder, dtype, device_map=place) for place in ("disk", "cpu")]
    twin, unchanged = copy.deepcopy(models[0]), logits(models[1], IDS)
    with torch.no_grad():
        for model in models:
            write(model.get_parameter(name))
    assert_equal(*(logits(model, IDS) for model in models))
    assert_equal(logits(twin, IDS), unchanged)
    assert held(models[0]) == [name] and digests(folder) == before


def test_moving_and_casting(pair):
    assert not held(pair[0].to("cpu").float()) and isinstance(pair[0].get_parameter(NAME), DiskTensor)
    outputs = [model(IDS, labels=IDS) for model in pair]
    for output in outputs:
        output.loss.backward(retain_graph=True)
    assert_equal(*(logits(model.double(), IDS) for model in pair))
    assert_equal(*(model.get_parameter(NAME).grad for model in pair))
    with torch.inference_mode():
        assert_equal(*(model.float()(IDS).logits for model in pair))


def test_swapping_data_and_weights(pair):
    for model in pair:
        q, k = model.get_parameter(NAME), model.get_parameter(NAME.replace("q_proj", "k_proj"))
        old, q.data = q.data, torch.zeros(q.shape)
        q.data, k.data = k.data, old
        model.get_output_embeddings().weight = model.get_input_embeddings().weight
    assert_equal(*(logits(model, IDS) for model in pair))
    for head in (model.get_output_embeddings() for model in pair):
        head.weight = torch.nn.Parameter(head.weight[100:200])
    assert_equal(*(logits(model, IDS) for model in pair))
    assert not held(pair[0])


def test_second_derivatives(pair):
    def curvature(model):
        norm = model.base_model.norm.weight
        (slope,) = torch.autograd.grad(model(IDS, labels=IDS).loss, norm, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), norm)[0]

    assert_equal(*map(curvature, pair))


def test_an_id_out_of_range_is_an_error(pair):
    with pytest.raises(IndexError, match="384"):
        pair[0](torch.tensor([[384]]))


def test_saving_over_the_source(copied, checkpoint):
    model = load(copied, "auto", device_map="disk")
    with torch.inference_mode():
        model.save_pretrained(copied, max_shard_size="100KB")
    want = stored(checkpoint())
    assert all(torch.equal(x, want.pop(name)) for name, x in stored(copied).items()) and not want and not held(model)
    assert torch.equal(logits(model, IDS), logits(load(checkpoint(), "auto"), IDS))


def test_pickles_and_safetensors_hold_the_values(pair, tmp_path):
    torch.save(pair[0], file := io.BytesIO())
    assert_equal(logits(torch.load(io.BytesIO(file.getvalue()), weights_only=False), IDS), logits(pair[1], IDS))
    torch.save(state := {NAME: pair[0].state_dict()[NAME]}, tmp_path / "pickle")
    save_file(state, tmp_path / "safe")
    for found in torch.load(tmp_path / "pickle"), load_file(tmp_path / "safe"):
        assert torch.equal(found[NAME], pair[1].get_parameter(NAME))


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.slow
def test_training_and_merging(pair, tmp_path, lora):
    results, rows = [], [{"input_ids": row, "labels": row} for row in IDS]
    for model in pair:
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(target_modules="all-linear")) if lora else model
        options = {"max_steps": 2, "learning_rate": 1e-2, "optim": "sgd", "gradient_checkpointing": True}
        Trainer(model, TrainingArguments(tmp_path, use_cpu=True, **options), train_dataset=rows).train()
        assert not (lora and held(model))
        results.append(logits((model.merge_and_unload(safe_merge=True) if lora else model).eval(), IDS))
    assert_equal(*results)
