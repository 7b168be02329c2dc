"""The heads for sequences and for tokens."""

import json
import logging

import pytest
import torch
import torch.nn.functional as F
from helpers import INDEXER, assert_equal, edit_tensors, load, logits, min_budget, random_ids, stored
from peft import LoraConfig, PeftModel, PrefixTuningConfig, get_peft_model
from transformers import (
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    Trainer,
    TrainingArguments,
    pipeline,
)

from kimi_k3 import (
    KimiK3ForSequenceClassification,
    KimiK3ForTokenClassification,
    KimiK3TextForSequenceClassification,
    KimiK3TextForTokenClassification,
    TikTokenTokenizer,
)
from kimi_k3.cli.main import main
from kimi_k3.demo import MODEL

SHORT = {"num_hidden_layers": 2}
IDS = random_ids(3, 9)


def classifier(folder, kind=KimiK3ForSequenceClassification, **options):
    torch.manual_seed(0)
    return kind.from_pretrained(folder, **{"dtype": torch.float32, "num_labels": 3} | options)


def train(model, labels, steps=6):
    """Returns the losses."""
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)
    losses = []
    model.train()
    for _ in range(steps):
        loss = model(input_ids=IDS, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    model.eval()
    return losses


def test_a_new_head_is_drawn_with_the_usual_notice(checkpoint, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    model, info = classifier(checkpoint(**SHORT), output_loading_info=True)
    assert set(info["missing_keys"]) == {"score.weight"} and not info["unexpected_keys"]
    assert "score.weight" in caplog.text and "newly initialized" in caplog.text
    assert model.score.weight.std().item() == pytest.approx(model.config.initializer_range, rel=0.3)


def test_any_other_missing_tensor_is_an_error(copied):
    name = "language_model.model.norm.weight"
    edit_tensors(copied, name, {name: None})
    with pytest.raises(ValueError, match=f"lacks {name}"):
        classifier(copied)


def test_a_row_is_scored_at_its_last_token_wherever_the_padding_is(checkpoint):
    model, row = classifier(checkpoint(**SHORT)), IDS[:1, :6]
    expected = model.score(load(checkpoint(**SHORT)).model(row).last_hidden_state[:, -1])
    pad = model.config.pad_token_id
    ids = torch.cat([F.pad(row, sides, value=pad) for sides in ((3, 0), (0, 3), (1, 2))])
    mask = (ids != pad).long()
    assert_equal(logits(model, ids, attention_mask=mask), expected.expand(3, -1))
    assert_equal(logits(model, None, inputs_embeds=model.model.embed_tokens(ids), attention_mask=mask)[1:2], expected)
    assert_equal(logits(model, ids[1:2]), expected)
    model.config.pad_token_id = int(row[0, -1])  # Scripts often pad with the token that also ends each text.
    assert_equal(logits(model, ids, attention_mask=mask), expected.expand(3, -1))


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("kind", "num_labels", "labels", "loss"),
    [
        (KimiK3ForSequenceClassification, 3, torch.tensor([0, 2, 1]), F.cross_entropy),
        (KimiK3ForSequenceClassification, 3, torch.eye(3), F.binary_cross_entropy_with_logits),
        (KimiK3TextForSequenceClassification, 1, torch.tensor([[0.5], [1.0], [-2.0]]), F.mse_loss),
        (
            KimiK3TextForTokenClassification,
            3,
            (IDS % 3).masked_fill(IDS < 30, -100),
            lambda x, y: F.cross_entropy(x.mT, y),
        ),
    ],
)
def test_the_loss_suits_the_labels(checkpoint, kind, num_labels, labels, loss):
    model = classifier(checkpoint(**SHORT), kind, num_labels=num_labels, dtype=torch.bfloat16, backend="torch")
    output = model(IDS, labels=labels)
    assert_equal(output.loss, loss(output.logits.float(), labels))
    output.loss.backward()
    assert model.score.weight.grad.any() and model.model.embed_tokens.weight.grad.any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "changes", "auto_class", "name"),
    [
        ("tiny", SHORT, AutoModelForSequenceClassification, "KimiK3ForSequenceClassification"),
        ("tiny", INDEXER, AutoModelForTokenClassification, "KimiK3ForTokenClassification"),
        ("tiny-linear", SHORT, AutoModelForSequenceClassification, "KimiK3TextForSequenceClassification"),
        ("tiny-linear", SHORT, AutoModelForTokenClassification, "KimiK3TextForTokenClassification"),
    ],
)
def test_a_head_from_an_auto_class_trains_and_reloads(checkpoint, tmp_path, preset, changes, auto_class, name):
    source, saved = checkpoint(preset, **changes), tmp_path / "saved"
    assert main(["attach", str(source), str(tmp_path / "attached")]) == 0
    options = {"trust_remote_code": True, "backend": "torch"}
    model = classifier(tmp_path / "attached", auto_class, **options)
    losses = train(model, IDS % 3 if "Token" in name else torch.arange(3))
    assert losses[-1] < 0.7 * losses[0]

    model.save_pretrained(saved)
    assert stored(saved).keys() == {*stored(source), "score.weight"}
    assert json.loads((saved / "config.json").read_text())["architectures"] == [name]
    assert torch.equal(logits(auto_class.from_pretrained(saved, **options), IDS), logits(model, IDS))


@pytest.mark.slow
def test_a_head_and_its_labels_survive_the_other_classes(checkpoint, tmp_path):
    labels = dict(enumerate("abc"))
    model = classifier(checkpoint(**SHORT), id2label=labels)
    model.save_pretrained(tmp_path)
    load(tmp_path).save_pretrained(tmp_path)
    for kind in KimiK3TextForSequenceClassification, KimiK3ForSequenceClassification:
        other = kind.from_pretrained(tmp_path)
        assert other.config.id2label == labels and torch.equal(logits(other, IDS), logits(model, IDS))
        other.save_pretrained(tmp_path)
    assert_equal(logits(KimiK3ForTokenClassification.from_pretrained(tmp_path), IDS)[:, -1], logits(model, IDS))

    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        classifier(tmp_path, id2label=dict(enumerate("abcde")), num_labels=5)
    assert logits(classifier(tmp_path, num_labels=5, ignore_mismatched_sizes=True), IDS).shape == (3, 5)
    with pytest.raises(ValueError, match=r"lacks score\.weight"):
        model.save_pretrained(tmp_path, state_dict={k: x for k, x in model.state_dict().items() if "score.w" not in k})


@pytest.mark.slow
def test_a_new_head_works_under_the_least_budget(checkpoint):
    source = checkpoint(**SHORT)
    on_disk = classifier(source, max_memory={"cpu": min_budget(source)})
    assert on_disk.model.runtime.reads_from_disk
    assert_equal(logits(on_disk, IDS), logits(classifier(source), IDS))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "labels", "options"),
    [
        (KimiK3ForSequenceClassification, torch.arange(3), {"task_type": "SEQ_CLS"}),
        (KimiK3TextForSequenceClassification, torch.arange(3), {"task_type": "SEQ_CLS"}),
        (KimiK3ForTokenClassification, IDS % 3, {"task_type": "TOKEN_CLS", "exclude_modules": ["score"]}),
    ],
)
def test_lora_trains_and_saves_the_head(checkpoint, tmp_path, kind, labels, options):
    source = checkpoint(**SHORT)
    model = get_peft_model(classifier(source, kind), LoraConfig(target_modules="all-linear", **options))
    losses = train(model, labels, steps=10)
    assert losses[-1] < 0.7 * losses[0]
    model.save_pretrained(tmp_path / "adapter")
    reloaded = PeftModel.from_pretrained(
        kind.from_pretrained(source, dtype=torch.float32, num_labels=3), tmp_path / "adapter"
    )
    assert_equal(logits(reloaded, IDS), logits(model, IDS))
    reloaded.merge_adapters().save_pretrained(tmp_path / "merged")
    assert_equal(logits(kind.from_pretrained(tmp_path / "merged"), IDS), logits(model, IDS))


@pytest.mark.slow
def test_trainer_averages_accumulated_batches_and_predicts(checkpoint, tmp_path):
    rows = [{"input_ids": row, "label": index} for index, row in enumerate(IDS)]
    model = classifier(checkpoint(**SHORT))
    expected = model(IDS, labels=torch.arange(3)).loss.item()
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3, "max_steps": 1}
    trainer = Trainer(model, TrainingArguments(tmp_path, use_cpu=True, save_strategy="no", **sizes), train_dataset=rows)
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-4)
    assert_equal(torch.from_numpy(trainer.predict(rows).predictions), logits(model, IDS))


@pytest.mark.slow
def test_an_image_reaches_the_head(checkpoint):
    model, whole = classifier(checkpoint(**SHORT)), load(checkpoint(**SHORT))
    ids = IDS[:1].index_fill(1, torch.tensor([2]), model.config.image_token_id)
    image = {"pixel_values": torch.randn(4, 3, 14, 14), "grid_thws": torch.tensor([[1, 2, 2]])}
    assert_equal(logits(model, ids, **image), model.score(whole.model(ids, **image).last_hidden_state[:, -1]))
    assert not torch.allclose(logits(model, ids, **image), logits(model, ids))


@pytest.mark.slow
def test_the_pipeline_classifies_a_batch():
    model, tokenizer = classifier(MODEL, KimiK3TextForSequenceClassification), TikTokenTokenizer.from_pretrained(MODEL)
    texts = ["The old man", "Once upon a time there was a little girl"]
    results = pipeline("text-classification", model=model, tokenizer=tokenizer)(texts, batch_size=2)
    for text, result in zip(texts, results, strict=True):
        score, label = logits(model, tokenizer(text, return_tensors="pt").input_ids)[0].softmax(0).max(0)
        assert result == {"label": f"LABEL_{label}", "score": pytest.approx(score.item(), rel=1e-4)}


@pytest.mark.parametrize("kind", [KimiK3ForSequenceClassification, KimiK3TextForTokenClassification])
def test_the_routing_is_returned_if_asked_for(checkpoint, kind):
    model = classifier(checkpoint(**SHORT), kind, backend="torch")
    output, expected = (part(IDS, output_router_logits=True) for part in (model, model.model))
    for name in "router_logits", "chosen_experts", "expert_weights":
        assert torch.equal(output[name][0], expected[name][0])
    assert list(model(IDS)) == ["logits"]


@pytest.mark.slow
def test_trainer_leaves_the_routing_out_of_its_predictions(checkpoint, tmp_path):
    model = classifier(checkpoint(**SHORT), backend="torch", output_router_logits=True)
    trainer = Trainer(model, TrainingArguments(tmp_path, use_cpu=True, report_to=[]))
    output = model(IDS)
    predictions = trainer.predict([{"input_ids": row, "labels": 1} for row in IDS]).predictions
    assert output.router_logits
    assert_equal(torch.from_numpy(predictions), output.logits)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("kind", "task"), [(KimiK3ForSequenceClassification, "SEQ_CLS"), (KimiK3TextForTokenClassification, "TOKEN_CLS")]
)
def test_prefix_tuning_is_refused_with_what_to_use(checkpoint, kind, task):
    model = classifier(checkpoint(**SHORT), kind, backend="torch")
    adapted = get_peft_model(model, PrefixTuningConfig(task_type=task, num_virtual_tokens=2))
    with pytest.raises(ValueError, match="In place of prefix tuning"):
        adapted(input_ids=IDS)
