"""Against outputs of Moonshot's released code, and against transformers' own Kimi-Linear."""

import json
import shutil
import statistics

import pytest
import torch
import transformers
from helpers import DATA, TINY_PRESETS, assert_equal, edit_tensors, error, greedy, load, logits, random_ids, stored
from safetensors import safe_open
from safetensors.torch import load_file


def expected(preset):
    return load_file(DATA / f"{preset}.safetensors")


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("preset", TINY_PRESETS)
@pytest.mark.mostly_slow
def test_logits_and_greedy_tokens(checkpoint, preset, backend, attention):
    model, want = load(checkpoint(preset), backend=backend, attn_implementation=attention), expected(preset)
    assert model.base_model.config._attn_implementation == attention
    assert_equal(logits(model, want["input_ids"]), want["logits"])
    assert torch.equal(greedy(model, want["input_ids"][:, :20], 32)[:, 20:], want["greedy_ids"])


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}])
@pytest.mark.parametrize("preset", TINY_PRESETS)
@pytest.mark.mostly_slow
def test_loss_and_gradients(checkpoint, preset, backend, checkpointing):
    model, want = load(checkpoint(preset), backend=backend).train(), expected(preset)
    if checkpointing:
        model.gradient_checkpointing_enable(checkpointing)
    loss = model(want["input_ids"], labels=want["input_ids"]).loss
    assert loss.item() == pytest.approx(want["loss"].item(), rel=1e-5)
    loss.backward()
    weights, state = dict(model.named_parameters()), model.state_dict()
    for name in (key.removeprefix("grad.") for key in want if key.startswith("grad.")):
        if f"{name}_packed" not in state:
            assert error(weights[name].grad.flatten()[:1024], want[f"grad.{name}"]) < 1e-3, name


def test_bfloat16_is_about_as_accurate_as_the_released_code(checkpoint, backend):
    ratios = []
    for preset in TINY_PRESETS:
        want, model = expected(preset), load(checkpoint(preset), torch.bfloat16, backend=backend)
        errors = (logits(model, want["input_ids"]) - want["logits"]).norm(dim=-1) / want["logits"].norm(dim=-1)
        with safe_open(DATA / f"{preset}.safetensors", "pt") as file:
            ratios.append(errors.median().item() / float(file.metadata()["bf16_median_relative_error"]))
    print(f"{backend}: {ratios}")
    assert statistics.mean(ratios) <= 1.5 and max(ratios) <= 2.5


@pytest.mark.parametrize(
    "changes",
    [{}, {"moe_renormalize": False}, {"num_experts_per_token": 2, "topk_group": 1}, {"v_head_dim": 56}],
    ids=str,
)
def test_transformers_kimi_linear_agrees(checkpoint, changes, tmp_path):
    folder, ids = shutil.copytree(checkpoint("tiny-linear", **changes), tmp_path / "copy"), random_ids(2, 70)
    for name, values in stored(folder).items():
        if name.endswith("A_log"):  # the shape that Kimi-Linear's own checkpoints have
            edit_tensors(folder, name, {name: values.view(1, 1, -1, 1).clone()})
    oracle = transformers.KimiLinearForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert_equal(logits(load(folder), ids), logits(oracle, ids))


ODD_SIZES = dict(
    vocab_size=301,
    hidden_size=77,
    intermediate_size=101,
    num_hidden_layers=5,
    num_attention_heads=3,
    q_lora_rank=19,
    kv_lora_rank=37,
    qk_nope_head_dim=11,
    qk_rope_head_dim=5,
    v_head_dim=23,
    kda_num_heads=3,
    kda_head_dim=13,
    kda_short_conv_kernel_size=3,
    num_experts=7,
    moe_intermediate_size=160,
    routed_expert_hidden_size=32,
)


@pytest.mark.parametrize("changes", [ODD_SIZES, ODD_SIZES | {"packed": None, "moe_intermediate_size": 45}])
def test_sizes_that_are_no_multiple_of_the_vector_width(checkpoint, changes):
    folder, ids = checkpoint(**changes), random_ids(2, 41)
    fast, plain = load(folder, backend="cpu"), load(folder, backend="torch")
    assert_equal(logits(fast, ids), logits(plain, ids))
    assert torch.equal(greedy(fast, ids), greedy(plain, ids, use_cache=False))


@pytest.mark.slow
def test_a_checkpoint_on_the_real_040b_header_and_config(reference, tmp_path):
    header = json.loads((reference / "header-0.40B-MXFP4.json").read_text())
    (tmp_path / "config.json").write_bytes((reference / "config-0.40B.json").read_bytes())
    text, generator = json.dumps(header, separators=(",", ":")).encode(), torch.Generator().manual_seed(0)
    text += b" " * (-len(text) % 8)
    del header["__metadata__"]
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, about in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if about["dtype"] == "U8":
                least, most = (119, 122) if name.endswith("scale") else (0, 256)
                values = torch.randint(least, most, about["shape"], generator=generator, dtype=torch.uint8)
            else:
                values = torch.empty(about["shape"]).uniform_(-0.05, 0.05, generator=generator).add_("norm" in name)
            file.write(values.numpy().data)
    model = load(tmp_path, "auto")
    settings = model.generation_config
    assert (settings.eos_token_id, settings.pad_token_id, settings.use_cache) == (163586, 163839, True)
    ids = torch.tensor([[0, 1, 2, 1008, 163000]])  # 0, 1 and 2 are text, whatever that config says
    output = model.generate(ids, max_new_tokens=6)
    assert output.shape == (1, 11)
    assert torch.equal(logits(load(tmp_path, backend="torch"), output[:, :-1]).argmax(-1)[:, 4:], output[:, 5:])
    (tmp_path / "model.safetensors").unlink()
