"""The ways in which people use a GPU: the command, the server, Trainer, the examples and the docs' samples."""

import importlib
import json
import re
import runpy
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from gpu_helpers import GPU, ON_TWO_GPUS, SMALL_K31, needs_two_gpus, on_gpu
from helpers import ROOT, assert_equal, load, random_ids
from safetensors.torch import load_file
from transformers import Trainer, TrainingArguments

from kimi_k3.checkpoint import gpu_placement
from kimi_k3.cli.main import main
from kimi_k3.demo import MODEL

pytestmark = pytest.mark.gpu


@pytest.fixture(params=[1, pytest.param(2, marks=needs_two_gpus)])
def num_gpus(request, monkeypatch):
    """Makes `device_map="auto"` spread a small model evenly over so many GPUs."""

    def assign_gpus(sizes, *_):
        return [index * request.param // len(sizes) for index in range(len(sizes))]

    monkeypatch.setattr(gpu_placement, "assign_gpus", assign_gpus)
    return request.param


@pytest.fixture(scope="module")
def attached(tmp_path_factory):
    folder = tmp_path_factory.mktemp("attached") / "my-k3"
    assert main(["attach", "demo", str(folder)]) == 0
    return folder


def test_the_command(num_gpus, capsys):
    replies = []
    for device in "cpu", "auto":
        options = ["--device", device, "--dtype", "float32", "--temperature", "0", "--max-new-tokens", "6"]
        assert main(["generate", "--raw", "The old man", *options]) == 0
        replies.append(capsys.readouterr().out)
    assert replies[0].strip() and replies[0] == replies[1]


@pytest.mark.parametrize(
    ("num_gpus", "is_k31"), [(1, False), pytest.param(2, False, marks=needs_two_gpus), (1, True)], indirect=["num_gpus"]
)
def test_the_server(num_gpus, is_k31, checkpoint, tmp_path):
    options = []
    if is_k31:
        options = ["--model", shutil.copytree(checkpoint(**SMALL_K31, vocab_size=2560), tmp_path / "k31")]
        for name in "tiktoken.model", "tokenizer_config.json":
            shutil.copy(MODEL / name, tmp_path / "k31")
    for library in "fastapi", "uvicorn", "openai":
        pytest.importorskip(library)
    serving = importlib.import_module("serving")
    prompts = ["The old man", "She looked at the door, and", "Once"]

    def replies(client):
        def complete(prompt):
            return (
                client.completions.create(model="kimi-k3", prompt=prompt, max_tokens=6, temperature=0).choices[0].text
            )

        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(complete, prompts))

    with serving.running(*options, "--device", "auto") as client:
        found = replies(client)
        assert len({weight.device for weight in client.engine.model.parameters()}) == num_gpus
    with serving.running(*options) as client:
        assert found == replies(client)


@pytest.mark.parametrize("places", [{"": 0}, pytest.param(ON_TWO_GPUS, marks=needs_two_gpus)], ids=["one", "two"])
def test_a_lora_step_with_trainer(small, tmp_path, monkeypatch, places):
    peft = pytest.importorskip("peft")
    rows = [{"input_ids": row, "labels": row} for row in random_ids(2, 9)]
    settings = peft.LoraConfig(target_modules=["o_proj", "w2"], init_lora_weights=False, lora_alpha=1)
    expected, model = (peft.get_peft_model(x, settings) for x in (load(small), on_gpu(small, device_map=places)))
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(expected))
    before = {name: x.clone() for name, x in peft.get_peft_model_state_dict(expected).items()}

    monkeypatch.setattr(TrainingArguments, "n_gpu", 1)  # As with one GPU in CUDA_VISIBLE_DEVICES, or a map over two.
    options = {"max_steps": 1, "learning_rate": 1, "optim": "sgd", "gradient_checkpointing": True, "max_grad_norm": 1e9}
    Trainer(model, TrainingArguments(tmp_path, **options), train_dataset=rows).train()
    ids = torch.stack([row["input_ids"] for row in rows])
    expected(ids, labels=ids).loss.backward()
    torch.optim.SGD(expected.parameters(), lr=1).step()
    found = load_file(tmp_path / "checkpoint-1" / "adapter_model.safetensors")
    for name, weight in peft.get_peft_model_state_dict(expected).items():
        assert_equal(found[name] - before[name], weight - before[name], 1e-2)
    assert model.device == GPU


@pytest.mark.parametrize("script", ["lora", "qlora"])
def test_the_examples(attached, tmp_path, monkeypatch, script):
    pytest.importorskip("peft")
    if script == "qlora":
        pytest.importorskip("bitsandbytes")
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Woof"}]
    (tmp_path / "chats.jsonl").write_text(
        json.dumps({"messages": messages, "chat_template_kwargs": {"thinking": False}})
    )
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [script, *map(str, [attached, tmp_path / "chats.jsonl", tmp_path / "out"])])
    model = runpy.run_path(ROOT / "examples" / f"{script}.py")["model"]
    saved = load_file(tmp_path / "out" / "adapter_model.safetensors")
    assert model.device.type == "cuda" and all(x.isfinite().all() for x in saved.values())
    assert all(x.any() for name, x in saved.items() if "o_proj.lora_B" in name)


def test_the_samples_of_the_gpu_page(attached, monkeypatch, capsys):
    monkeypatch.chdir(attached.parent)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "gpu.md").read_text(), flags=re.DOTALL)), names)
    assert names["model"].backend == "triton" and "cuda:0" in capsys.readouterr().out
