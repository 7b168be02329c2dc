"""The standard ways to save and restore a torch model keep every tensor."""

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator, load_checkpoint_in_model
from accelerate.state import AcceleratorState
from helpers import load, logits, random_ids
from peft import LoraConfig, get_peft_model
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from kimi_k3 import KimiK3ForCausalLM
from kimi_k3.demo import MODEL

IDS = random_ids(2, 8)
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(autouse=True)
def fresh_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def with_pickle(source, target, folder):
    torch.save(source.state_dict(), folder / "file")
    assert (folder / "file").stat().st_size < sum(x.nbytes + 600 for x in source.state_dict().values())
    target.load_state_dict(torch.load(folder / "file", weights_only=True))


def with_safetensors(source, target, folder):
    safetensors.torch.save_model(source, folder / "file")
    safetensors.torch.load_model(target, folder / "file")


def with_accelerate(source, target, folder):
    Accelerator(cpu=True).save_model(source, folder, max_shard_size="2MB")
    load_checkpoint_in_model(target, folder)


def with_distributed_checkpoint(source, target, folder):
    dcp.async_save(get_model_state_dict(source), checkpoint_id=folder).result()
    state = get_model_state_dict(target)
    dcp.load(state, checkpoint_id=folder)
    set_model_state_dict(target, state)


@pytest.mark.parametrize("way", [with_safetensors, with_pickle, with_distributed_checkpoint, with_accelerate])
@pytest.mark.parametrize("kind", ["tiny", "tiny-packed", "prepared", "text-only class", "on disk"])
@pytest.mark.mostly_slow
def test_every_tensor_comes_back(checkpoint, prepared, tmp_path, way, kind):
    opener = {
        "prepared": lambda: load(prepared),
        "text-only class": lambda: KimiK3ForCausalLM.from_pretrained(checkpoint()),
        "on disk": lambda: load(checkpoint(), device_map="disk"),
    }.get(kind, lambda: load(checkpoint(kind)))
    source, target = opener(), opener()
    for tensor in list(target.state_dict().values())[::3]:
        tensor.zero_()
    way(source, target, tmp_path)
    restored = target.state_dict()
    assert all(torch.equal(restored.pop(name), x) for name, x in source.state_dict().items()) and not restored
    assert torch.equal(logits(target, IDS), logits(source, IDS))


@pytest.mark.parametrize(("kind", "lora"), [("tiny", True), ("demo", False), ("tiny", False)])
@pytest.mark.mostly_slow
def test_a_loop_of_ones_own_resumes(checkpoint, tmp_path, kind, lora):
    def start(seed):
        torch.manual_seed(seed)
        model = load(MODEL if kind == "demo" else checkpoint())
        if lora:
            model = get_peft_model(model, LoraConfig(target_modules=["o_proj", "w1"]))
        accelerator = Accelerator(cpu=True)
        return accelerator, *accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-3))

    def step(accelerator, model, optimizer):
        accelerator.backward(model(IDS, labels=IDS).loss)
        optimizer.step()
        optimizer.zero_grad()
        return logits(model, IDS)

    first, second = start(seed=0), start(seed=1)
    step(*first)
    first[0].save_state(tmp_path)
    assert safetensors.torch.load_file(tmp_path / "model.safetensors").keys() == first[1].state_dict().keys()
    second[0].load_state(tmp_path)
    assert torch.equal(step(*second), step(*first))
