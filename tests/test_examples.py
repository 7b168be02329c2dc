"""The examples teach the demo model to name the sound of an animal in a sentence, and other tools take the model."""

import json
import random
import re
import runpy
import sys

import datasets
import pytest
import torch
from helpers import ROOT, load, logits, python, torchrun
from peft import PeftModel
from PIL import Image
from small_hub import offline  # noqa: F401
from transformers import AutoModelForSequenceClassification, BitsAndBytesConfig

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


@pytest.fixture
def example(files, tmp_path, monkeypatch, offline):  # noqa: F811
    """Runs an example in this process, which has imported the libraries already, and gives its output's path."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")

    def run(script, data, *options, out="out"):
        (tmp_path / "data").write_text(data if isinstance(data, str) else "\n".join(map(json.dumps, data)))
        monkeypatch.setattr(
            sys, "argv", list(map(str, [script, files[0], tmp_path / "data", tmp_path / out, *options]))
        )
        runpy.run_path(str(ROOT / "examples" / f"{script}.py"), run_name="__main__")
        return tmp_path / out

    return run


def pairs(sentences):
    """The sound is preferred to an apology."""
    return [
        {
            "prompt": [{"role": "user", "content": sentence}],
            "chosen": [{"role": "assistant", "content": sound}],
            "rejected": [{"role": "assistant", "content": "I do not know."}],
            "chat_template_kwargs": {"thinking": False},
        }
        for sentence, sound in sentences
    ]


@torch.no_grad()
def share_preferred(score, margin=0):
    """`score` takes the ids of a whole chat."""

    def score_of(pair, side):
        return score(
            TOKENIZER.apply_chat_template(pair["prompt"] + pair[side], thinking=False, return_tensors="pt").input_ids
        )

    is_right = [bool(score_of(pair, "chosen") > score_of(pair, "rejected") + margin) for pair in pairs(HELD_OUT[:12])]
    return sum(is_right) / len(is_right)


@pytest.mark.slow
def test_dpo_turns_the_models_preference(example):
    def log_probability(model):
        return lambda ids: -model(ids, labels=ids, num_items_in_batch=1).loss

    adapter = example("dpo", pairs(TRAINING[:24]), "--rate", 0.003)
    assert share_preferred(log_probability(load(MODEL))) < 0.3
    assert share_preferred(log_probability(PeftModel.from_pretrained(load(MODEL), adapter))) == 1


@pytest.mark.slow
def test_a_reward_model_ranks_held_out_pairs(example, files):
    adapter = example("reward_model", pairs(TRAINING[:24]), "--rate", 0.003)
    base = AutoModelForSequenceClassification.from_pretrained(files[0], trust_remote_code=True, num_labels=1)
    model = PeftModel.from_pretrained(base, adapter)
    # A margin of 2 is a preference of 88%, which a head that has not learnt does not reach.
    assert share_preferred(lambda ids: model(ids).logits, margin=2) == 1


@pytest.mark.slow
def test_grpo_makes_the_stories_about_a_fox(example):
    chat = [{"role": "user", "content": "Tell me a story."}]

    def share_of_foxes(model):
        torch.manual_seed(0)
        prompt = TOKENIZER.apply_chat_template(chat, add_generation_prompt=True, thinking=False, return_tensors="pt")
        replies = model.generate(**prompt, max_new_tokens=12, num_return_sequences=32, temperature=1.0, top_p=1.0)
        return sum("fox" in reply for reply in TOKENIZER.batch_decode(replies)) / 32

    options = "--batch", 16, "--rate", 0.003, "--max-new-tokens", 12, "--no-thinking"
    adapter = example("grpo", [{"prompt": chat, "answer": "fox"}] * 8, *options)
    assert share_of_foxes(load(MODEL)) < 0.4
    assert share_of_foxes(PeftModel.from_pretrained(load(MODEL), adapter)) > 0.8


@pytest.mark.slow
def test_the_routing_statistics_are_the_routers_choices(example, capsys):
    text = " ".join(sentence for sentence, _ in HELD_OUT)
    plot = example("routing", text, "--window", 200, out="routing.png")
    printed = re.findall(r"layer (\d+): expert (\d+) has ([\d.]+)", capsys.readouterr().out)

    model, choices = load(MODEL, "auto"), []
    with model.model.layers[2].block_sparse_moe.gate.register_forward_hook(lambda _, x, out: choices.append(out[2])):
        for window in TOKENIZER(text, return_tensors="pt").input_ids.split(200, dim=1):
            logits(model, window)
    counts = torch.cat(choices).flatten().bincount(minlength=16).float()
    assert len(choices) > 1 and [layer for layer, _, _ in printed] == ["1", "2", "3"]
    assert printed[1][1:] == (str(counts.argmax().item()), f"{counts.max() / counts.mean():.2f}")
    assert Image.open(plot).format == "PNG"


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
