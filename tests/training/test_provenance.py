"""An adapter tells a colleague which weights on the Hub it belongs to, and still loads where it was trained."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import assert_equal, edit_tensors, load, logits, random_ids, stored
from huggingface_hub import ModelCard
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model

from kimi_k3.cli.main import main
from kimi_k3.demo import MODEL

IDS = random_ids(1, 7)
NAME = "someone/k3-tiny"


def save_adapter(folder, out):
    lora = LoraConfig(target_modules=["o_proj", "w1"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = get_peft_model(load(Path(folder)), lora)
    model.save_pretrained(out)
    return logits(model, IDS)


def recorded(adapter):
    settings = json.loads(Path(adapter, "adapter_config.json").read_text())
    tags = ModelCard.load(Path(adapter, "README.md")).data.tags
    names = [tag.removeprefix("base_model:") for tag in tags if tag.count(":") == 1]
    return settings["base_model_name_or_path"], names, settings["revision"]


@pytest.mark.parametrize("layout", ["tiny", "demo"])
@pytest.mark.slow
def test_a_colleague_finds_the_weights_after_the_branch_has_moved(hub, checkpoint, tmp_path, monkeypatch, layout):
    source = Path(shutil.copytree(MODEL if layout == "demo" else checkpoint(num_hidden_layers=4), tmp_path / "source"))
    commit = hub.commit(source)
    assert main(["attach", NAME, "k3"]) == 0
    name, weight = next(item for item in stored(source).items() if item[0].endswith("lm_head.weight"))
    edit_tensors(source, name, {name: -weight})
    later_commit = hub.commit(source)
    assert main(["attach", NAME, "later"]) == 0

    want = save_adapter("k3", tmp_path / "adapter")
    save_adapter("later", tmp_path / "later-adapter")
    assert recorded(tmp_path / "adapter") == ("k3", [NAME], commit)
    assert recorded(tmp_path / "later-adapter") == ("later", [NAME], later_commit)

    (tmp_path / "colleague").mkdir()
    monkeypatch.chdir(tmp_path / "colleague")
    shutil.rmtree(hub.cache)
    folder, (repo_id,), revision = recorded(tmp_path / "adapter")
    assert main(["attach", repo_id, folder, "--revision", revision]) == 0
    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", trust_remote_code=True, dtype=torch.float32)
    assert_equal(logits(model, IDS), want)
    base = type(load(source)).from_pretrained(repo_id, revision=revision, dtype=torch.float32)
    assert_equal(logits(PeftModel.from_pretrained(base, tmp_path / "adapter"), IDS), want)


def test_weights_saved_over_an_attached_folder_are_not_the_hubs(hub, checkpoint):
    hub.commit(checkpoint(num_hidden_layers=4))
    assert main(["attach", NAME, "k3"]) == 0
    load(Path("k3")).save_pretrained("k3")
    save_adapter("k3", "adapter")
    assert recorded("adapter") == ("k3", [], None)
