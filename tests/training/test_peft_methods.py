"""PEFT's other methods and options, on the released layout and on the demo."""

import pytest
import torch
from helpers import assert_equal, greedy, load, logits, random_ids
from peft import LoraConfig, PeftModel, PrefixTuningConfig, get_peft_model

from kimi_k3.demo import MODEL

IDS = random_ids(3, 9)


@pytest.fixture(params=["tiny", "tiny-float", "demo"])
def folder(request, checkpoint):
    return MODEL if request.param == "demo" else checkpoint(request.param, num_hidden_layers=5)


@pytest.mark.mostly_slow
def test_dora_learns_although_a_weight_is_zero(folder, tmp_path):
    def base_model():
        model = load(folder)
        model.base_model.layers[2].mlp_res_proj.weight.data.zero_()
        return model

    torch.manual_seed(0)
    model = get_peft_model(base_model(), LoraConfig(target_modules="all-linear", use_dora=True))
    assert_equal(logits(model, IDS), logits(base_model(), IDS))
    optimizer, losses = torch.optim.AdamW(model.train().parameters(), lr=1e-3), []
    for _ in range(4):
        losses.append(model(IDS, labels=IDS).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.95 * losses[0]

    expected = logits(model.eval(), IDS)
    model.save_pretrained(tmp_path)
    assert_equal(logits(PeftModel.from_pretrained(base_model(), tmp_path), IDS), expected)
    merged = model.merge_and_unload()
    assert_equal(logits(merged, IDS), expected)
    assert merged.base_model.layers[2].mlp_res_proj.weight.any()


def test_dora_as_a_second_adapter():
    model = get_peft_model(load(MODEL), LoraConfig())
    expected = logits(model, IDS)
    model.add_adapter("second", LoraConfig(target_modules="all-linear", use_dora=True))
    model.set_adapter("second")
    assert_equal(logits(model, IDS), expected)


@pytest.mark.mostly_slow
def test_each_row_equals_its_adapter_alone(folder):
    torch.manual_seed(0)
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=1, task_type="CAUSAL_LM")
    model = get_peft_model(load(folder), config, adapter_name="first")
    model.add_adapter("second", config)
    names, mask = ["second", "__base__", "first"], torch.arange(9) >= torch.tensor([[0], [2], [4]])
    together = logits(model.eval(), IDS, attention_mask=mask, adapter_names=names)
    replies = greedy(model, IDS, 4, attention_mask=mask, adapter_names=names)[:, -4:]

    for row, name in enumerate(names):
        alone = load(folder) if name == "__base__" else model
        if alone is model:
            model.set_adapter(name)
        ids = IDS[row, mask[row]][None]
        assert_equal(together[row, mask[row]], logits(alone, ids)[0])
        assert torch.equal(replies[row], greedy(alone, ids, 4)[0, -4:])


@pytest.mark.mostly_slow
def test_prefix_tuning_is_refused_by_name(folder):
    model = get_peft_model(load(folder), PrefixTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"))
    for call in logits, greedy:
        with pytest.raises(ValueError, match="In place of prefix tuning, use prompt tuning"):
            call(model, IDS)


@pytest.mark.parametrize("target", ["w1", "layer_w2"])
def test_dora_on_the_routed_experts_is_refused_by_name(checkpoint, target):
    with pytest.raises(ValueError, match="plain LoRA only, without DoRA"):
        get_peft_model(load(checkpoint(num_hidden_layers=5)), LoraConfig(target_modules=[target], use_dora=True))
