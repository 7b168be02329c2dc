"""TRL's trainers start from a path, score with the model's own log-probabilities, and move them the right way."""

import dill
import pytest
import torch
import trl
from datasets import Dataset
from helpers import assert_equal, error, load
from sample_pictures import noise
from transformers import AutoModelForSequenceClassification, AutoProcessor, AutoTokenizer

from kimi_k3 import KimiK3Processor
from kimi_k3.cli.main import main

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("offline")]

QUESTION = "Tell me a story"
GOOD, BAD = ([{"role": "assistant", "content": text}] for text in ("There was a fox.", "No."))
PICTURES = noise(60, 40), noise(60, 40, seed=1)
CASES = pytest.mark.parametrize(("layout", "has_image"), [("demo", False), ("tiny", False), ("tiny", True)])


@pytest.fixture(scope="module")
def folders(sighted, tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("trl") / "k3" for name in ("demo", "tiny")}
    assert main(["attach", "demo", str(folders["demo"])]) == main(["attach", str(sighted), str(folders["tiny"])]) == 0
    return folders


def make_trainer(name, folder, out, rows, has_image=False, options=(), **arguments):
    """As TRL's quick-starts do, with only what a short run in float32 on a CPU needs."""
    settings = {"use_cpu": True, "bf16": False, "save_strategy": "no", "logging_steps": 1, "disable_tqdm": True}
    settings |= {"max_steps": 2, "learning_rate": 1e-5, "per_device_train_batch_size": 2, **dict(options)}
    settings = getattr(trl, f"{name}Config")(str(out), trust_remote_code=True, **settings)
    shared = {"prompt": [{"role": "user", "content": QUESTION}]} | ({"images": [PICTURES[0]]} if has_image else {})
    data = Dataset.from_list([shared | row for row in rows])
    return getattr(trl, f"{name}Trainer")(model=str(folder), args=settings, train_dataset=data, **arguments)


def train(trainer):
    """Returns the ids of each row of the first step, and the log-probabilities that the trainer gave to its reply."""
    calls = []

    def record(_, args, inputs, output):
        if torch.is_grad_enabled():
            calls.append((inputs, output.log_probs.detach()))

    with trainer.model.register_forward_hook(record, with_kwargs=True):
        trainer.train()
    inputs, log_probs = calls[0]
    rows = zip(inputs["input_ids"], inputs["attention_mask"], log_probs, inputs["labels"], strict=True)
    return [(ids[mask == 1], scores[labels[1:] != -100]) for ids, mask, scores, labels in rows]


@torch.no_grad()
def reply_log_probs(model, folder, ids, picture, **chat_options):
    """Scores one row alone through the model's own head. The row must start with the processor's own prompt."""
    content = ([{"type": "image", "image": picture}] if picture else []) + [{"type": "text", "text": QUESTION}]
    inputs = KimiK3Processor.from_pretrained(folder)(messages=[{"role": "user", "content": content}], **chat_options)
    prompt = inputs.pop("input_ids")[0]
    del inputs["attention_mask"]
    assert torch.equal(ids[: len(prompt)], prompt)
    log_probs = model(input_ids=ids[None], **inputs).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    return log_probs.gather(1, ids[len(prompt) :, None])[:, 0]


def check_log_probs(rows, folder, has_image, **chat_options):
    model = load(folder)
    for ids, found in rows:
        assert_equal(found, reply_log_probs(model, folder, ids, PICTURES[0] if has_image else None, **chat_options))
        if has_image:
            assert error(found, reply_log_probs(model, folder, ids, PICTURES[1], **chat_options)) > 1e-3


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("auto_class", [AutoTokenizer, AutoProcessor])
def test_datasets_hashes_the_remote_classes_by_name_and_not_by_their_code(folders, auto_class):
    assert len(dill.dumps(type(auto_class.from_pretrained(folders["tiny"], trust_remote_code=True)))) < 200


@CASES
@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("SFT", [{"completion": GOOD}, {"completion": BAD}]),
        ("DPO", [{"chosen": GOOD, "rejected": BAD}]),
        ("KTO", [{"completion": GOOD, "label": True}, {"completion": BAD, "label": False}]),
    ],
    ids=["SFT", "DPO", "KTO"],
)
def test_training_on_given_replies(folders, tmp_path, name, rows, layout, has_image):
    trainer = make_trainer(name, folders[layout], tmp_path, rows, has_image)
    check_log_probs(train(trainer), folders[layout], has_image)
    first, second = losses(trainer)
    assert second < first
    if name != "SFT":  # The reference, which TRL loads from the same path, scores as the model does at first.
        assert first == pytest.approx({"DPO": 0.6931, "KTO": 0.5}[name], abs=1e-3)


@CASES
@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_training_on_sampled_replies(folders, tmp_path, name, layout, has_image):
    folder, rewards = folders[layout], {}

    def reward(completions, completion_ids, **_):
        assert all(isinstance(turns[0]["content"], str) for turns in completions)
        rewards.update({tuple(ids): float(sum(ids)) for ids in completion_ids})
        return [rewards[tuple(ids)] for ids in completion_ids]

    options = {"max_steps": 1, "num_generations": 2, "max_completion_length": 8}
    options["chat_template_kwargs"] = {"thinking": False}
    trainer = make_trainer(name, folder, tmp_path, [{}], has_image, options, reward_funcs=reward)
    rows = train(trainer)
    check_log_probs(rows, folder, has_image, thinking=False)

    gains = {}
    for ids, before in rows:
        after = reply_log_probs(trainer.model, folder, ids, PICTURES[0] if has_image else None, thinking=False)
        gains[rewards[tuple(ids[-len(before) :].tolist())]] = (after - before).sum()
    worse, better = sorted(gains)
    assert gains[better] > gains[worse]


@pytest.mark.parametrize("layout", ["demo", "tiny"])
def test_a_reward_model_learns_is_saved_and_rewards_grpo(folders, tmp_path, layout):
    options = {"max_steps": 3, "learning_rate": 1e-4}
    trainer = make_trainer("Reward", folders[layout], tmp_path, [{"chosen": GOOD, "rejected": BAD}], options=options)
    trainer.train()
    trainer.save_model(str(tmp_path / "k3"))
    assert losses(trainer)[-1] < losses(trainer)[0]

    saved = AutoModelForSequenceClassification.from_pretrained(tmp_path / "k3", trust_remote_code=True)

    @torch.no_grad()
    def score(reply):
        chat = [{"role": "user", "content": QUESTION}, *reply]
        return saved(**trainer.processing_class.apply_chat_template(chat, return_tensors="pt")).logits.item()

    want = -torch.nn.functional.logsigmoid(torch.tensor(score(GOOD) - score(BAD))).item()
    assert trainer.evaluate(trainer.train_dataset)["eval_loss"] == pytest.approx(want, rel=1e-3)

    replies = []

    def record(completions, **_):
        replies.extend(completions)
        return [0.0] * len(completions)

    options = {"max_steps": 1, "num_generations": 2, "max_completion_length": 8}
    rewards = [str(tmp_path / "k3"), record]
    grpo = make_trainer("GRPO", folders[layout], tmp_path / "grpo", [{}], options=options, reward_funcs=rewards)
    grpo.train()
    assert grpo.state.log_history[0]["reward"] == pytest.approx(sum(map(score, replies)) / 2, abs=1e-3)
