"""What internals/peft.py assumes, checked against PEFT itself on a plain torch module."""

import copy
import sys

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
from torch import nn
from transformers import PreTrainedModel

from kimi_k3.internals import peft

IDS = torch.tensor([[1, 2, 3], [4, 5, 6]])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(8, 4)
        self.proj = nn.Linear(4, 6, bias=False)
        self.head = nn.Linear(6, 8, bias=False)

    def forward(self, ids):
        return self.head(self.proj(self.embed(ids)))


def lora(targets=("proj",), **options):
    return LoraConfig(**{"r": 2, "lora_alpha": 6, "init_lora_weights": False} | options, target_modules=list(targets))


def adapt(config):
    """Return the `PeftModel`, and the module inside it."""
    torch.manual_seed(0)
    net = Net()
    return get_peft_model(net, config).eval(), net


def activate(model, *adapters):
    model.base_model.set_adapter(list(adapters))


def test_a_peft_model_is_unwrapped_and_has_a_config():
    model, net = adapt(lora())
    assert peft.unwrap_model(model) is net
    assert peft.unwrap_model(net) is net
    assert peft.has_peft_config(model) and peft.has_peft_config(net)
    assert not peft.has_peft_config(Net())


def test_default_targets_are_registered_only_once_peft_is_imported(monkeypatch):
    class Config(dict):
        model_type = "a_test_model"

    try:
        with monkeypatch.context() as patch:
            patch.delitem(sys.modules, "peft")
            peft.register_default_targets("a_test_model", ["head"])
            assert "peft" not in sys.modules
        peft.register_default_targets("a_test_model", ["proj"])
        peft.register_default_targets("a_test_model", ["embed"])
        net = Net()
        net.config = Config(model_type="a_test_model")
        get_peft_model(net, LoraConfig())
        assert list(peft.peft_layers(net)) == ["proj"]
    finally:
        TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.pop("a_test_model", None)


def test_the_kinds_of_wrapper_are_told_apart():
    _, net = adapt(lora(["embed", "proj"], modules_to_save=["head"]))
    _, ia3_net = adapt(IA3Config(target_modules=["proj"], feedforward_modules=[]))
    modules = {"linear": net.proj, "embedding": net.embed, "ia3": ia3_net.proj, "copy": net.head, "plain": ia3_net.head}

    def accepted_by(test):
        return {name for name, module in modules.items() if test(module)}

    assert accepted_by(peft.is_adapter_wrapper) == {"linear", "embedding", "ia3", "copy"}
    assert accepted_by(peft.is_peft_layer) == {"linear", "embedding", "ia3"}
    assert accepted_by(peft.is_lora_layer) == {"linear", "embedding"}
    assert accepted_by(peft.is_lora_linear) == {"linear"}
    assert accepted_by(peft.holds_trained_copy) == {"copy"}
    assert peft.peft_layers(net) == {"embed": net.embed, "proj": net.proj}
    assert callable(PreTrainedModel.disable_adapters) and not peft.is_adapter_wrapper(PreTrainedModel)


def test_a_wrapper_holds_the_original_under_a_known_name():
    net = Net()
    proj, head = net.proj, net.head
    get_peft_model(net, lora(modules_to_save=["head"]))
    assert peft.base_layer(net.proj) is proj
    for wrapper, original in (net.proj, proj), (net.head, head):
        assert [child for name, child in wrapper.named_children() if name in peft.WRAPPED_CHILDREN] == [original]


def test_applied_adapters_follow_switching_disabling_and_merging():
    model, net = adapt(lora(modules_to_save=["head"]))
    model.add_adapter("other", lora(lora_alpha=1))
    assert peft.applied_adapters(net.proj) == [("default", 3.0)]
    assert peft.applied_adapters(net.head) == [("default", None)]
    assert peft.applied_adapters(net.embed) == []
    assert not peft.are_adapters_disabled(net.proj) and not peft.are_adapters_disabled(net.head)
    with model.disable_adapter():
        assert peft.are_adapters_disabled(net.proj) and peft.are_adapters_disabled(net.head)
        assert peft.applied_adapters(net.proj) == peft.applied_adapters(net.head) == peft.active_factors(net.proj) == []
    model.set_adapter("other")
    assert peft.applied_adapters(net.proj) == [("other", 0.5)]
    assert peft.only_adds_factors(net.proj) and not peft.is_merged(net.proj)
    model.merge_adapter()
    assert peft.is_merged(net.proj) and not peft.only_adds_factors(net.proj)
    assert peft.applied_adapters(net.proj) == []


def test_a_calls_adapter_names_arrive_through_a_hook():
    model, net = adapt(lora())
    model.add_adapter("other", lora(lora_alpha=1))
    seen = []
    net.embed.register_forward_hook(
        lambda *_: seen.append((peft.has_adapter_names(net.proj), peft.applied_adapters(net.proj)))
    )
    model(IDS, adapter_names=["other", "other"])
    model(IDS, adapter_names=["__base__", "default"])
    model(IDS)
    assert seen == [
        (True, [("other", 0.5)]),
        (True, [("__base__", None), ("default", 3.0)]),
        (False, [("default", 3.0)]),
    ]


@pytest.mark.parametrize(
    "config",
    [
        lora(["embed", "proj"], modules_to_save=["head"]),
        lora(use_dora=True),
        IA3Config(target_modules=["proj"], feedforward_modules=[]),
    ],
    ids=["lora", "dora", "ia3"],
)
def test_all_of_an_adapters_weights_are_found_in_the_wrappers_children(config):
    _, net = adapt(config)
    found = set()
    for wrapper in filter(peft.is_adapter_wrapper, net.children()):
        for child in wrapper.children():
            assert peft.adapter_weights(child, "missing") is None
            weights = peft.adapter_weights(child, "default")
            if weights is not None:
                found.update(weights.parameters())
    assert found == {parameter for parameter in net.parameters() if parameter.requires_grad}


def test_the_active_factors_give_the_layers_output():
    model, net = adapt(lora(lora_dropout=0.5))
    model.add_adapter("second", lora(r=3))
    model.add_adapter("idle", lora())
    model.add_adapter("elsewhere", lora(["head"]))
    activate(model, "default", "second", "elsewhere")
    assert peft.lora_adapters(net.proj) == ["default", "second", "idle"]
    assert peft.active_factors(net.proj) == [peft.lora_factors(net.proj, name) for name in ("default", "second")]

    model.train()
    x = torch.randn(5, 4)
    torch.manual_seed(1)
    expected = net.proj(x)
    torch.manual_seed(1)
    output = peft.base_layer(net.proj)(x)
    for a, b, scaling, dropout in peft.active_factors(net.proj):
        output = output + scaling * b(a(dropout(x)))
    torch.testing.assert_close(output, expected)


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize("option", [None, "use_dora", "lora_bias"])
def test_variants_and_biases_are_noticed(option):
    _, net = adapt(lora(init_lora_weights=True, **({option: True} if option else {})))
    assert peft.is_plain_lora(net.proj, "default") == (option is None)
    assert peft.only_adds_factors(net.proj) == (option != "use_dora")
    assert peft.has_lora_bias(net.proj) == (option == "lora_bias")


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("target", ["embed", "proj"])
@torch.no_grad()
def test_the_merged_weight_is_that_of_pefts_own_merge(target, use_dora):
    model, net = adapt(lora([target], use_dora=use_dora))
    model.add_adapter("second", lora([target]))
    model.add_adapter("idle", lora([target]))
    model.add_adapter("elsewhere", lora(["head"]))
    activate(model, "default", "second", "elsewhere")
    expected = copy.deepcopy(model).merge_and_unload().get_submodule(target).weight

    layer = net.get_submodule(target)
    weight = peft.base_layer(layer).weight
    before = weight.clone()
    torch.testing.assert_close(peft.merged_weight(layer, weight), expected)
    assert torch.equal(weight, before) and not torch.allclose(weight, expected)
    with model.disable_adapter():
        assert torch.equal(peft.merged_weight(layer, weight), before)


def test_removing_adapters_keeps_the_trained_copies_and_empties_the_peft_model():
    model, net = adapt(lora(modules_to_save=["head"]))
    proj = peft.base_layer(net.proj)
    trained_head = peft.adapter_weights(net.head.modules_to_save, "default")
    peft.remove_adapters(net)
    assert net.proj is proj and net.head is trained_head
    assert not peft.has_peft_config(net) and not model.peft_config


@pytest.mark.parametrize("method", ["merge_adapter", "merge_and_unload"])
def test_peft_merges_through_the_replaced_method(method):
    def refuse(*args, **kwargs):
        raise ValueError("refused")

    model, net = adapt(lora())
    peft.replace_merge(net.proj, refuse)
    with pytest.raises(ValueError, match="refused"):
        getattr(model, method)()


def test_new_adapters_are_watched():
    model, net = adapt(lora())
    events = []
    peft.watch_new_adapters(
        net.proj,
        check=lambda uses_dora: events.append((uses_dora, peft.lora_adapters(net.proj))),
        finish=lambda layer, adapter: events.append((adapter, peft.lora_adapters(layer))),
    )
    model.add_adapter("plain", lora())
    model.add_adapter("dora", lora(use_dora=True))
    assert events == [
        (False, ["default"]),
        ("plain", ["default", "plain"]),
        (True, ["default", "plain"]),
        ("dora", ["default", "plain", "dora"]),
    ]


def test_the_adapters_parameters_are_those_that_peft_trains():
    model, net = adapt(lora(["embed", "proj"], modules_to_save=["head"]))
    assert set(peft.adapter_parameters(net)) == {weight for weight in model.parameters() if weight.requires_grad}


def test_a_trial_merge_leaves_the_layer_alone():
    model, net = adapt(lora())
    model.add_adapter("other", lora())
    before = net.proj.weight.clone()
    trial = peft.merged_in_float32(net.proj, ["other"]).weight
    assert torch.equal(net.proj.weight, before) and not peft.is_merged(net.proj)
    peft.replace_merge(net.proj, None)
    peft.merge_layer(net.proj, adapter_names=["other"])
    assert torch.equal(net.proj.weight, trial) and not torch.equal(trial, before)


def test_a_layer_takes_an_adapter_for_each_row_whatever_its_hook_says():
    model, net = adapt(lora())
    x, found = torch.randn(3, 4), []
    names = ["default", "__base__", "default"]
    with net.embed.register_forward_hook(lambda *_: found.append(peft.call_with_adapters(net.proj, x, names))):
        model(IDS, adapter_names=["__base__"] * 2)
    is_adapted = torch.tensor([[True], [False], [True]])
    torch.testing.assert_close(found[0], torch.where(is_adapted, net.proj(x), net.proj.base_layer(x)))


def test_doras_norms_take_a_floor():
    net = Net()
    net.proj.weight.data[2] = 0
    model = get_peft_model(net, lora(use_dora=True, init_lora_weights=True))
    assert model(IDS).isnan().all()
    (magnitude,) = peft.dora_magnitudes(net.proj)
    peft.set_least_norm(magnitude, 2**-20)
    torch.testing.assert_close(model(IDS), net.head(net.proj.base_layer(net.embed(IDS))))


def test_only_dora_asks_for_the_float_weight():
    class Frozen(peft.AskedToDequantize, nn.Linear):
        def dequantize(self):
            raise LookupError

    def with_frozen_projection():
        net = Net()
        net.proj = Frozen(4, 6)
        return net

    assert get_peft_model(with_frozen_projection(), lora())(IDS).shape == (2, 3, 8)
    with pytest.raises(LookupError):
        get_peft_model(with_frozen_projection(), lora(use_dora=True))
