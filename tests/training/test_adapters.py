"""LoRA on the experts and on packed trunks, and merging."""

import contextlib
import copy

import pytest
import torch
from helpers import assert_equal, gradients, load, logits, random_ids, stored
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from transformers import BitsAndBytesConfig

from kimi_k3.cli.main import main
from kimi_k3.network.experts import FloatExperts
from kimi_k3.network.linear import project

IDS = random_ids(2, 12)
EACH, SHARED = ["w1", "w2", "w3"], ["layer_w1", "layer_w2", "layer_w3"]


def adapted(model, targets, size=0.05, **options):
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(r=3, lora_alpha=6, target_modules=targets, **options))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=size)
    return model


@pytest.fixture(scope="module")
def decoded(checkpoint, tmp_path_factory):
    """`tiny` with its experts as floats."""
    model, folder = load(checkpoint()), tmp_path_factory.mktemp("decoded")
    for layer in model.base_model.layers[1:]:
        packed, floats = layer.block_sparse_moe.experts, FloatExperts(model.config.text_config, 12)
        floats.load_state_dict({f"{i}.{x}.weight": packed.banks[x].matrix(i).decode() for x in EACH for i in range(12)})
        layer.block_sparse_moe.experts = floats
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def prepared(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared")
    assert main(["prepare", str(checkpoint()), str(folder), "--bits", "4"]) == 0
    return folder


@pytest.mark.parametrize("place", ["cpu", "disk"])
@pytest.mark.mostly_slow
def test_lora_on_each_packed_expert_is_pefts_own_on_float_experts(checkpoint, decoded, backend, place):
    ours, pefts = adapted(load(checkpoint(), backend=backend, device_map=place), EACH), adapted(load(decoded), EACH)

    def blocks(name, tensor):
        parts = tensor[..., 0].chunk(12, dim=1 if "lora_A" in name else 0)
        return {name.replace("experts.", f"experts.{index}."): part for index, part in enumerate(parts)}

    weights = {k: v for name, x in ours.named_parameters() if x.requires_grad for k, v in blocks(name, x).items()}
    assert not pefts.load_state_dict(weights, strict=False).unexpected_keys
    assert all(0.8 < x.abs().max() * x.shape[1] ** 0.5 <= 1.001 for name, x in weights.items() if "lora_A" in name)
    assert_equal(logits(ours, IDS), logits(pefts, IDS))
    wanted = gradients(pefts, pefts(IDS, labels=IDS).loss)
    for name, grad in gradients(ours, ours(IDS, labels=IDS).loss).items():
        found = blocks(name, grad)
        assert_equal(torch.stack(list(found.values())), torch.stack([wanted[key] for key in found]))


@pytest.mark.parametrize("targets", [EACH, SHARED, [*SHARED, "w2", "q_proj"]], ids=["each", "shared", "mixed"])
@pytest.mark.mostly_slow
def test_expert_adapters_change_in_a_step_and_load_again(checkpoint, tmp_path, targets):
    model, plain = adapted(load(checkpoint()), targets, size=0), logits(load(checkpoint()), IDS)
    assert_equal(logits(model, IDS), plain)
    before = {name: x.clone() for name, x in model.named_parameters() if "lora_B" in name}
    model(IDS, labels=IDS).loss.backward()
    torch.optim.Adam(model.parameters(), 0.01).step()
    assert len(before) >= 24 and not any(torch.equal(x, model.get_parameter(name)) for name, x in before.items())
    want, tokens = logits(model, IDS), model.generate(IDS[:1], max_new_tokens=4, do_sample=False)
    assert not torch.allclose(want, plain, atol=1e-2) and tokens[0, -1] == logits(model, tokens[:, :-1])[0, -1].argmax()
    with model.disable_adapter():
        assert_equal(logits(model, IDS), plain)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(PeftModel.from_pretrained(load(checkpoint()), tmp_path), IDS), want)
    (direct := load(checkpoint())).load_adapter(str(tmp_path))
    assert torch.equal(logits(direct, IDS), want)


def test_lora_on_a_bf16_model_is_pefts_to_rounding_and_steps_aside_for_hooks(checkpoint):
    model, calls = adapted(load(checkpoint(), "auto"), "all-linear"), []
    linear, x = model.get_base_model().base_model.layers[0].mlp.up_proj, torch.randn(2, 90, 128).bfloat16()
    fused, pefts = project(linear, x), linear(x)
    assert_equal(fused, pefts, 2**-7)
    found, wanted = (gradients(linear, y.float().square().sum()) for y in (fused, pefts))
    for name in wanted:
        assert_equal(found[name], wanted[name], 2**-6)
    linear.lora_A["default"].register_forward_hook(lambda *_: calls.append(1))
    assert torch.equal(project(linear, x), pefts) and calls


def test_all_linear_and_the_default_targets_leave_packed_experts_alone(checkpoint):
    for targets, some in ("all-linear", "shared_experts.up_proj"), (None, "q_b_proj"):
        names = [name for name, x in adapted(load(checkpoint()), targets).named_parameters() if x.requires_grad]
        assert any(some in name for name in names) and not any(x in name for name in names for x in EACH)


@pytest.mark.parametrize(
    "config",
    [
        LoraConfig(target_modules=["q_proj"], target_parameters=["experts.0.w1.weight_packed"]),
        LoraConfig(target_parameters=["w1.weight_packed"]),
        LoraConfig(target_modules=["experts"]),
        LoraConfig(target_modules=["q_proj"], modules_to_save=["block_sparse_moe.experts"]),
        LoraConfig(target_modules=["layer_w1"], lora_bias=True),
        IA3Config(target_modules=["q_proj"], feedforward_modules=[], modules_to_save=["block_sparse_moe"]),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_training_packed_bytes_is_an_error_that_names_the_way(checkpoint, config):
    with pytest.raises(ValueError, match=r"LoRA.*w1.*w2.*w3"):
        get_peft_model(load(checkpoint()), config).train()


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"modules_to_save": ["norm"]}])
def test_a_merged_trunk_is_saved_in_the_released_layout(checkpoint, tmp_path, options):
    model = adapted(load(checkpoint()), "all-linear", **options)
    want = logits(model, IDS)
    model.merge_adapters().save_pretrained(tmp_path)
    assert_equal(logits(load(tmp_path), IDS), want)
    saved, source = stored(tmp_path), stored(checkpoint())
    assert saved.keys() == source.keys() and all(torch.equal(saved[x], source[x]) for x in source if ".experts." in x)


def test_adapters_merge_into_float_experts(decoded):
    model = adapted(load(decoded), [*SHARED, "w1"])
    want = logits(model, IDS)
    assert_equal(logits(model.merge_adapters(), IDS), want)


@pytest.mark.parametrize(
    ("source", "targets", "form"),
    [
        ("tiny", EACH, "MXFP4"),
        ("tiny", SHARED, "MXFP4"),
        ("tiny", ["q_proj"], "bfloat16"),
        ("prepared", ["v_proj"], "int4"),
    ],
)
@pytest.mark.mostly_slow
def test_a_merge_that_rounds_an_adapter_away_is_refused(checkpoint, prepared, tmp_path, source, targets, form):
    folder = prepared if source == "prepared" else checkpoint()
    model = adapted(load(folder, "auto"), targets, size=1e-4)
    want = logits(model, IDS)
    with pytest.raises(ValueError, match=f"rounding to {form}.*allow_rounding"):
        model.merge_adapters()
    with pytest.raises(ValueError, match="merge_adapters"):
        copy.deepcopy(model).merge_and_unload()
    assert torch.equal(logits(model, IDS), want)
    model.merge_adapters(allow_rounding=True).save_pretrained(tmp_path)
    assert stored(tmp_path).keys() == stored(folder).keys()


@pytest.mark.parametrize("method", ["merge_and_unload", "merge_adapter"])
def test_pefts_own_merge_checks_the_rounding_before_it_writes(checkpoint, method):
    model = adapted(load(checkpoint(num_hidden_layers=2), "auto"), ["q_proj", "o_proj"], size=1e-4)
    model.add_adapter("large", LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    want = logits(model, IDS)
    with pytest.raises(ValueError, match="rounding to bfloat16"):
        getattr(model, method)()
    assert torch.equal(logits(model, IDS), want)

    layer = model.get_base_model().base_model.layers[0].self_attn.q_proj
    merged = layer.weight.float() + layer.get_delta_weight("large")
    getattr(model, method)(adapter_names=["large"])
    assert_equal(layer.weight.float(), merged, 2**-8)


def test_the_layers_of_a_later_adapter_are_checked_too(checkpoint, tmp_path):
    folder = checkpoint(num_hidden_layers=2)
    adapted(load(folder, "auto"), ["q_proj"], size=1e-4).save_pretrained(tmp_path)
    model = adapted(load(folder, "auto"), ["o_proj"])
    model.load_adapter(tmp_path, "small")
    with pytest.raises(ValueError, match="rounding to bfloat16"):
        model.merge_and_unload(adapter_names=["small"])


def test_pefts_own_merge_checks_other_kinds_of_adapter_and_refuses_bitsandbytes(checkpoint):
    folder = checkpoint(num_hidden_layers=2)
    model = get_peft_model(load(folder, "auto"), IA3Config(target_modules=["q_proj"], feedforward_modules=[]))
    for name, weight in model.named_parameters():
        if "ia3_l" in name:
            weight.data.fill_(1.001)
    with pytest.raises(ValueError, match="rounding to bfloat16"):
        model.merge_and_unload()
    model = adapted(load(folder, "auto", quantization_config=BitsAndBytesConfig(load_in_4bit=True)), ["q_proj"])
    with pytest.raises(ValueError, match="unquantized"):
        model.merge_and_unload()


def test_a_forced_merge_gives_the_nearest_packed_experts(checkpoint, decoded):
    packed, floats = (adapted(load(folder), SHARED) for folder in (checkpoint(), decoded))
    (floats := floats.merge_adapters()).pack_experts()
    assert_equal(logits(packed.merge_adapters(allow_rounding=True), IDS), logits(floats, IDS))


def test_a_packed_projections_weight_reads_as_its_values(prepared):
    model = load(prepared)
    head, want = model.get_output_embeddings(), logits(model, IDS)
    assert torch.equal(head.weight[100:130].T, head.matrix.decode()[100:130].T) and not head.weight.requires_grad
    with pytest.raises(ValueError, match="int8, and cannot be written"):
        head.weight.data[0] += 1
    model = adapted(model, "all-linear", size=0, use_dora=True)
    assert_equal(logits(model, IDS), want)
    assert torch.equal(logits(model.unload(), IDS), want)


def test_no_merge_costs_a_saved_adapter(checkpoint, tmp_path):
    model = adapted(load(checkpoint()), ["o_proj", "w1"])
    want = logits(model, IDS)
    with pytest.raises(ValueError, match="merge_adapters"):
        model.merge_and_unload()
    model.save_pretrained(tmp_path)
    model.merge_adapters(allow_rounding=True)
    with contextlib.suppress(KeyError, IndexError):
        model.save_pretrained(tmp_path)
    assert_equal(logits(PeftModel.from_pretrained(load(checkpoint()), tmp_path), IDS), want)


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_for_the_other_kind_of_experts_is_refused(checkpoint, decoded, tmp_path):
    for source, target in (checkpoint(), decoded), (decoded, checkpoint()):
        adapted(load(source), ["w1"]).save_pretrained(tmp_path)
        with pytest.raises(ValueError, match="experts, and this model's are"):
            PeftModel.from_pretrained(load(target), tmp_path)


def test_several_adapters_on_the_experts(checkpoint):
    model = adapted(load(checkpoint()), ["w1"])
    model.add_adapter("second", LoraConfig(r=3, target_modules=["w1"]))
    model.add_adapter("normal", LoraConfig(r=8, target_modules=["w1"], init_lora_weights="gaussian"))
    drawn = model.get_base_model().base_model.layers[1].block_sparse_moe.experts.w1.lora_A
    spreads = {name: x.weight.std().item() for name, x in drawn.items()}
    assert spreads == pytest.approx({"default": 192**-0.5, "second": 192**-0.5, "normal": 1 / 8}, rel=0.1)
    with pytest.raises(ValueError, match="adapter_names"):
        model.eval()(IDS, adapter_names=["second"] * 2)
    with pytest.raises(ValueError, match="plain LoRA"):
        model.add_adapter("dora", LoraConfig(target_modules=["w1"], use_dora=True))
