"""Replayed decoding steps give the bits of steps that run in Python, whatever changes between them."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import TINY_PRESETS, greedy, load, random_ids
from peft import LoraConfig, inject_adapter_in_model

from kimi_k3 import KimiK3Cache
from kimi_k3.cache import layers as cache_layers
from kimi_k3.kernels import cpu_launch
from kimi_k3.kernels.cpu_tape import Tape

pytestmark = pytest.mark.usefixtures("two_threads")


@torch.no_grad()
def step(model, ids, memory, mask=None, in_python=False):
    """Recording hidden states turns the replay off."""
    return model(ids, attention_mask=mask, past_key_values=memory, output_hidden_states=in_python).logits


def started(model, ids, mask=None):
    step(model, ids, memory := KimiK3Cache(model.config), mask)
    return memory


def assert_steps_agree(model, memory, rows=1, mask=None):
    """Two steps, so that one of them is a replay even if the first was recorded."""
    twin = copy.deepcopy(memory)
    for seed in range(2):
        ids, mask = random_ids(rows, 1, seed=seed), None if mask is None else torch.cat([mask, mask[:, -1:]], dim=1)
        assert torch.equal(step(model, ids, memory, mask), step(model, ids, twin, mask, in_python=True))
    return mask


@pytest.fixture
def replays(monkeypatch):
    """A list that grows with each replay."""
    tape, made = Tape, []
    replay = tape.replay
    monkeypatch.setattr(tape, "replay", lambda *arguments: (made.append(1), replay(*arguments)))
    return made


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("preset", TINY_PRESETS)
@pytest.mark.mostly_slow
def test_as_the_cache_grows_moves_and_changes_its_rows(checkpoint, replays, monkeypatch, preset, dtype):
    monkeypatch.setattr(cache_layers.LatentLayer, "min_growth", 3)
    model, choices = load(checkpoint(preset), dtype, backend="cpu"), random.Random(preset)
    mask = torch.arange(185) >= torch.tensor([[0], [7], [180]])
    memory = started(model, random_ids(3, 185), mask)
    for _ in range(8):
        mask = assert_steps_agree(model, memory, len(mask), mask)
        rows = torch.tensor(choices.choices(range(len(mask)), k=choices.choice([1, 3, 3, 10])))
        memory.batch_select_indices(rows)
        mask = mask[rows]
    assert len(replays) >= 8


def doubled(module):
    forward = module.forward
    module.forward = lambda x: 2 * forward(x)


def add_lora(model, _):
    inject_adapter_in_model(LoraConfig(target_modules=["q_proj"], init_lora_weights=False), model)


CHANGES = {
    "a write": lambda _, layer: layer.self_attn.q_proj.weight.data.mul_(-1),
    "new data": lambda _, layer: setattr(weight := layer.self_attn.q_proj.weight, "data", -weight.data),
    "a parameter": lambda _, layer: setattr(layer.input_layernorm, "weight", torch.nn.Parameter(torch.rand(128))),
    "a bias": lambda _, layer: setattr(layer.self_attn.o_proj, "bias", torch.nn.Parameter(torch.rand(128))),
    "a setting": lambda _, layer: setattr(layer.block_sparse_moe.gate, "top_k", 1),
    "a module": lambda _, layer: setattr(layer.block_sparse_moe, "shared_experts", torch.nn.Tanh()),
    "a hook": lambda _, layer: layer.self_attn.register_forward_hook(lambda _, __, output: -output),
    "a forward": lambda _, layer: doubled(layer.post_attention_layernorm),
    "an adapter": add_lora,
    "experts": lambda model, _: model.load_state_dict(
        {name: x + 1 for name, x in model.state_dict().items() if name.endswith("_scale")}, strict=False
    ),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.mostly_slow
def test_a_change_to_the_model_counts_from_the_next_step(checkpoint, replays, change):
    model, ids = load(checkpoint(), backend="cpu"), random_ids(1, 5)
    assert_steps_agree(model, memory := started(model, ids))
    before = step(model, ids[:, :1], copy.deepcopy(memory))
    assert len(replays) == 2
    CHANGES[change](model, model.base_model.layers[1])
    assert not torch.equal(step(model, ids[:, :1], copy.deepcopy(memory)), before)
    assert_steps_agree(model, memory)


@pytest.mark.parametrize("trained", ["q_proj", "k_proj", "q_conv1d", "f_b_proj"])
@pytest.mark.parametrize("later", [1, 3])
@pytest.mark.mostly_slow
def test_later_steps_leave_a_pending_gradient_alone(checkpoint, trained, later):
    model, ids, found = load(checkpoint(), backend="cpu").requires_grad_(False), random_ids(1, 5), []
    weight = model.base_model.layers[0].self_attn.get_submodule(trained).weight.requires_grad_()
    for goes_on in False, True:
        with torch.inference_mode():
            memory = started(model, ids)
        step(model, ids[:, :1], memory)
        loss = model(ids[:, :1], past_key_values=memory).logits.square().sum()
        if goes_on:
            step(model, ids[:, :later], memory)
        found += torch.autograd.grad(loss, weight)
    assert torch.equal(*found)


@pytest.mark.slow
def test_callers_on_several_threads_get_their_own_answers(checkpoint):
    model, prompts = load(checkpoint(), backend="cpu"), [random_ids(1, 4, seed=seed) for seed in range(6)]
    alone = [greedy(model, ids, 20) for ids in prompts]
    with ThreadPoolExecutor(3) as pool:
        assert all(map(torch.equal, pool.map(lambda ids: greedy(model, ids, 20), prompts), alone))


def test_an_interrupted_replay_spoils_only_its_cache(checkpoint, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, ids = load(checkpoint(), backend="cpu"), random_ids(1, 4)
    want, memory = greedy(model, ids), started(model, ids)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cpu_launch, "run", interrupt)
        step(model, ids[:, :1], memory)
    with pytest.raises(ValueError, match="interrupted"):
        step(model, ids[:, :1], memory)
    assert torch.equal(greedy(model, ids), want)
