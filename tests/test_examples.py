"""The examples teach the demo model to name the sound of an animal in a sentence, and other tools take the model."""

import json
import random

import pytest
import torch
from helpers import ROOT, load, python, torchrun
from peft import PeftModel
from transformers import BitsAndBytesConfig

from kimi_k3 import TikTokenTokenizer
from kimi_k3.cli.main import main
from kimi_k3.demo import MODEL

SOUNDS = {"dog": "Woof", "cat": "Miaow", "horse": "Neigh", "bird": "Tweet"}
SENTENCES = [
    (f"{who} {did} the {what} {animal} {where}.", sound)
    for who in ("I", "She", "The king", "Nobody", "My mother")
    for did in ("saw", "heard", "found", "left", "called")
    for what in ("old", "little", "white", "poor")
    for where in ("at night", "in the house", "by the river", "again")
    for animal, sound in SOUNDS.items()
]
random.Random(0).shuffle(SENTENCES)
HELD_OUT, TRAINING = SENTENCES[:40], SENTENCES[40:360]
TOKENIZER = TikTokenTokenizer.from_pretrained(MODEL, padding_side="left")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    assert main(["attach", "demo", str(folder / "k3")]) == 0
    turns = ([{"role": "user", "content": x}, {"role": "assistant", "content": y}] for x, y in TRAINING)
    lines = (json.dumps({"messages": x, "chat_template_kwargs": {"thinking": False}}) for x in turns)
    (folder / "chats.jsonl").write_text("\n".join(lines))
    return folder / "k3", folder / "chats.jsonl"


def accuracy(model):
    chats = [[{"role": "user", "content": sentence}] for sentence, _ in HELD_OUT]
    prompts = TOKENIZER.apply_chat_template(
        chats, add_generation_prompt=True, thinking=False, padding=True, return_tensors="pt"
    )
    replies = model.generate(**prompts, max_new_tokens=6, do_sample=False)[:, prompts.input_ids.shape[1] :]
    right = [TOKENIZER.decode(reply).startswith(sound) for reply, (_, sound) in zip(replies, HELD_OUT, strict=True)]
    print(f"{sum(right)} of {len(right)} held-out sentences")
    return sum(right) / len(right)


def test_the_demo_model_cannot_do_it():
    assert accuracy(load(MODEL, "auto")) == 0


@pytest.mark.parametrize(
    ("script", "options"),
    [("lora", []), ("qlora", []), ("lora", ["--targets", "w1", "w2", "w3", "--rate", 0.01, "--epochs", 8])],
)
@pytest.mark.slow
def test_an_adapter_learns_it(files, tmp_path, script, options):
    python(ROOT / "examples" / f"{script}.py", *files, tmp_path, "--epochs", 2, "--batch", 8, "--rate", 0.003, *options)
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
    base = load(MODEL, "auto", **{"quantization_config": four_bits} if script == "qlora" else {})
    if script == "qlora":
        kinds = {name: type(module).__name__ for name, module in base.model.layers[1].named_modules()}
        assert (kinds["self_attn.o_proj"], kinds["mlp_res_proj"]) == ("Linear4bit", "Linear")
        assert base.memory_report().experts.forms.keys() == {"MXFP4"}
    assert accuracy(PeftModel.from_pretrained(base, tmp_path)) >= 0.9


@pytest.mark.slow
def test_two_processes_learn_it(files, tmp_path):
    torchrun(ROOT / "examples" / "parallel.py", *files, tmp_path, "--batch", 4, "--rate", 0.001)
    assert accuracy(load(tmp_path)) >= 0.9


@pytest.mark.slow
def test_lm_evaluation_harness_scores_a_local_task(files, tmp_path):
    texts = ["The old man said that he would", "She looked at the door, and then she", "Once upon a time there was a"]
    choices = [[" not", " qzx"], [" qzx", " said"], [" little", " qzx"]]
    rows = ({"text": x, "choices": y, "label": 1 - y.index(" qzx")} for x, y in zip(texts, choices, strict=True))
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {"task": "local", "dataset_path": "json", "test_split": "train", "output_type": "multiple_choice"}
    task |= {"dataset_kwargs": {"data_files": str(tmp_path / "rows.jsonl")}, "target_delimiter": ""}
    task |= {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "label"}
    (tmp_path / "local.yaml").write_text(json.dumps(task | {"metric_list": [{"metric": "acc"}]}))
    model = f"pretrained={files[0]},trust_remote_code=True,dtype=float32"
    options = "--tasks", "local", "--include_path", tmp_path, "--output_path", tmp_path / "out", "--log_samples"
    python("-m", "lm_eval", "--model", "hf", "--model_args", model, "--device", "cpu", "--batch_size", 2, *options)
    sample = json.loads(next(tmp_path.rglob("samples_*")).read_text().splitlines()[0])
    ids = TOKENIZER(texts[0] + " not", return_tensors="pt").input_ids
    want = load(MODEL)(ids).logits[0, -2].log_softmax(-1)[ids[0, -1]].item()
    assert float(sample["filtered_resps"][0][0]) == pytest.approx(want, abs=1e-3)
    assert json.loads(next(tmp_path.rglob("results_*")).read_text())["results"]["local"]["acc,none"] == 1
