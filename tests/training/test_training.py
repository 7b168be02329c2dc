"""Trainer and TRL, the chunked loss, mixed precision, and balancing."""

import runpy

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from helpers import ROOT, assert_equal, assert_same_gradients, gradients, load, logits, random_ids, stored
from peft import LoraConfig, get_peft_model
from sample_pictures import noise
from transformers import Trainer, TrainerState, TrainingArguments
from trl import SFTConfig, SFTTrainer

from kimi_k3 import KimiK3ForCausalLM, KimiK3Processor, QuantileBalancing, TikTokenTokenizer
from kimi_k3.cli.main import main
from kimi_k3.demo import MODEL
from kimi_k3.training import loss

pytestmark = pytest.mark.usefixtures("offline")

TOKENIZER = TikTokenTokenizer.from_pretrained(MODEL)
CHATS = [
    {"messages": [{"role": "user", "content": "Say " + "it " * n}, {"role": "assistant", "content": "No. " * (9 - n)}]}
    for n in range(1, 9)
]
ROWS = [{"input_ids": row, "labels": row} for row in random_ids(16, 10)]


def trained(model):
    return {name: x.detach().clone() for name, x in model.named_parameters() if x.requires_grad}


@pytest.mark.parametrize("options", [{}, {"num_items_in_batch": torch.tensor(77)}, {"shift_labels": random_ids(2, 30)}])
@pytest.mark.mostly_slow
def test_the_chunked_loss_is_the_whole_one(model, monkeypatch, options):
    ids, heights = random_ids(2, 30, seed=1), []
    labels = ids.masked_fill(ids % 3 == 0, -100)
    whole = model(ids, labels=labels, **options)
    monkeypatch.setattr(loss, "LOGITS_AT_A_TIME", 7 * 384)
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, x: heights.append(x[0].shape[:-1].numel())):
        chunked = model(ids, labels=labels, **options)
        assert chunked.logits.shape == whole.logits.shape and max(heights) == 7
    assert_equal(chunked.loss, whole.loss, 1e-6)
    assert_same_gradients(*(gradients(model, x.loss + x.logits[:, 3].square().mean()) for x in (chunked, whole)))
    assert torch.equal(chunked[1].detach(), whole.logits)


def test_a_custom_function_of_lazy_logits_has_gradients(checkpoint, monkeypatch):
    class Squares(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x.square().mean())
        backward = staticmethod(lambda ctx, grad: 2 * grad * ctx.saved_tensors[0] / ctx.saved_tensors[0].numel())

    ids, found = random_ids(1, 9), []
    for limit in loss.LOGITS_AT_A_TIME, 384:
        monkeypatch.setattr(loss, "LOGITS_AT_A_TIME", limit)
        output = (model := load(checkpoint("tiny-packed")))(ids, labels=ids)
        (output.loss + Squares.apply(output.logits)).backward()
        found.append({name: x.grad for name, x in model.named_parameters() if x.grad is not None})
    assert_same_gradients(*found)


@pytest.mark.parametrize("trains_head", [False, True])
@pytest.mark.parametrize("has_autocast", [False, True])
def test_lazy_logits_never_come_from_a_later_head(checkpoint, monkeypatch, trains_head, has_autocast):
    model = load(checkpoint(num_hidden_layers=2)).train()
    model.get_output_embeddings().requires_grad_(trains_head)
    ids = random_ids(1, 9)
    with torch.autocast("cpu", enabled=has_autocast):
        want = model(ids).logits.float()
        monkeypatch.setattr(loss, "LOGITS_AT_A_TIME", 384)
        used = model(ids, labels=ids)
        unused = model(ids, labels=ids)
    assert torch.equal(used.logits.detach(), want)
    unused.loss.backward()
    torch.optim.AdamW(model.parameters(), fused=True).step()  # This one writes without counting a new version.
    assert torch.equal(used.logits, want) and model.get_output_embeddings().training
    if trains_head:
        with pytest.raises(RuntimeError, match="head has changed"):
            unused.logits.argmax(-1)
    else:
        assert torch.equal(unused.logits, want)


def test_an_adapters_dropout_is_no_change_to_the_head(checkpoint, monkeypatch):
    monkeypatch.setattr(loss, "LOGITS_AT_A_TIME", 384)
    lora = LoraConfig(target_modules=["lm_head"], lora_dropout=0.5, init_lora_weights=False)
    model = get_peft_model(load(checkpoint(num_hidden_layers=2)), lora).train()
    ids = random_ids(1, 9)
    assert model(ids, labels=ids).logits.isfinite().all()
    assert all(module.training for module in model.modules())


def test_trainer_evaluates_a_long_sequence(model, monkeypatch, tmp_path):
    monkeypatch.setattr(loss, "LOGITS_AT_A_TIME", 384)
    found = Trainer(model, TrainingArguments(tmp_path, use_cpu=True)).predict(ROWS[:3]).predictions
    assert_equal(torch.from_numpy(found), logits(model, random_ids(16, 10)[:3]))


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_mixed_precision_keeps_the_experts_kernels(checkpoint, monkeypatch, place):
    model, ids = load(checkpoint(num_hidden_layers=2, num_experts_per_token=12), device_map=place), random_ids(2, 20)
    want = gradients(model, model(ids, labels=ids).loss)
    monkeypatch.delattr("kimi_k3.weights.formats.PackedMatrix.decode")
    with torch.autocast("cpu"):
        output = model(ids, labels=ids)
    found = gradients(model, output.loss)
    assert output.logits.dtype == torch.bfloat16
    assert_equal(*(torch.cat([x.flatten() for x in each.values()]) for each in (found, want)), 0.1)


@pytest.mark.parametrize("kind", ["full", "lora", "experts on disk"])
@pytest.mark.mostly_slow
def test_a_resumed_run_ends_with_the_same_weights(checkpoint, tmp_path, kind):
    def run(resume):
        torch.manual_seed(0)
        model = load(
            checkpoint("tiny-float" if kind == "full" else "tiny"), device_map="disk" if "disk" in kind else None
        )
        if kind != "full":
            targets = "all-linear" if kind == "lora" else ["w1", "layer_w2"]
            model = get_peft_model(model, LoraConfig(target_modules=targets, lora_dropout=0.1))
        options = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "gradient_checkpointing": True}
        settings = TrainingArguments(tmp_path / str(bool(resume)), use_cpu=True, learning_rate=1e-2, **options)
        callbacks = [QuantileBalancing()] if kind == "full" else []
        Trainer(model, settings, train_dataset=ROWS, callbacks=callbacks).train(resume)
        return trained(model) | dict(model.named_buffers())

    whole, resumed = run(None), run(str(tmp_path / "False" / "checkpoint-2"))
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)


def test_the_examples_pass_over_a_checkpoint_that_was_cut_short(tmp_path):
    last_whole_checkpoint = runpy.run_path(ROOT / "examples" / "common.py")["last_whole_checkpoint"]
    assert last_whole_checkpoint(tmp_path) is None
    for step in (50, 100, 150, 200):
        (tmp_path / f"checkpoint-{step}").mkdir()
    for step in (50, 100):
        TrainerState(global_step=step).save_to_json(tmp_path / f"checkpoint-{step}" / "trainer_state.json")
    (tmp_path / "checkpoint-150" / "trainer_state.json").touch()
    assert last_whole_checkpoint(tmp_path) == str(tmp_path / "checkpoint-100")


def sft_step(folder, tmp_path, model=None, lora=None, **options):
    """The loss of one step of SGD on all the chats, and the change that it makes."""
    settings = {"max_steps": 1, "per_device_train_batch_size": 8, "optim": "sgd", "learning_rate": 1.0, "bf16": False}
    settings = SFTConfig(tmp_path, use_cpu=True, max_grad_norm=0, save_strategy="no", **settings | options)
    model = model or load(folder)
    trainer = SFTTrainer(
        model, settings, train_dataset=Dataset.from_list(CHATS), processing_class=TOKENIZER, peft_config=lora
    )
    before, result = trained(trainer.model), trainer.train()
    return result.training_loss, torch.cat([(x - before[name]).flatten() for name, x in trained(trainer.model).items()])


def own_loss(model):
    """On the assistant's turns."""
    chats = [
        TOKENIZER.apply_chat_template(x["messages"], return_assistant_tokens_mask=True, return_tensors="pt")
        for x in CHATS
    ]
    options = {"num_items_in_batch": sum(chat["assistant_masks"].sum() for chat in chats)}
    return sum(model(x.input_ids, labels=x.input_ids.where(x.assistant_masks > 0, -100), **options).loss for x in chats)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4},
        {"packing": True, "max_length": 256},
        {"gradient_checkpointing": False, "compute": True},
    ],
    ids=["padded", "accumulated", "packed", "through forward"],
)
@pytest.mark.mostly_slow
def test_trls_step_is_that_of_the_models_own_loss(tmp_path, options, monkeypatch):
    model, options = load(MODEL), dict(options)
    want = own_loss(model)
    slope = torch.cat([x.flatten() for x in gradients(model, want).values()])
    if options.pop("compute", False):
        monkeypatch.setattr(SFTTrainer, "compute_loss", Trainer.compute_loss)
    found, change = sft_step(MODEL, tmp_path, assistant_only_loss=True, **options)
    assert found == pytest.approx(want.item(), rel=1e-4)
    assert_equal(-change, slope, 1e-3)


def test_trl_over_a_prepared_trunk_and_head(tmp_path):
    assert main(["prepare", "demo", str(tmp_path / "int4"), "--bits", "4"]) == 0
    lora = LoraConfig(target_modules="all-linear")
    found, change = sft_step(tmp_path / "int4", tmp_path / "out", lora=lora, assistant_only_loss=True)
    assert found == pytest.approx(own_loss(load(tmp_path / "int4")).item(), rel=1e-4) and change.any()


def test_a_model_from_a_config_learns_with_balanced_experts_and_is_saved_packed(checkpoint, tmp_path):
    def busiest_share(model):
        gate, found = model.model.layers[2].block_sparse_moe.gate, []
        with gate.register_forward_hook(lambda _, x, output: found.append(output[2])):
            logits(model.eval(), random_ids(16, 10))
        return found[0].flatten().bincount().max() / 160

    shares = []
    for callbacks in [], [QuantileBalancing()]:
        torch.manual_seed(0)
        model = KimiK3ForCausalLM(load(checkpoint("tiny-float")).config.text_config)
        bias = model.model.layers[2].block_sparse_moe.gate.e_score_correction_bias
        bias[0] = 1
        settings = TrainingArguments(
            tmp_path, use_cpu=True, max_steps=10, learning_rate=3e-3, per_device_train_batch_size=16
        )
        assert Trainer(model, settings, train_dataset=ROWS, callbacks=callbacks).train().training_loss < 5.5
        assert callbacks or bias.tolist() == [1] + [0] * 11
        shares.append(busiest_share(model))
    assert shares[0] == 1 and shares[1] < 0.35  # a fair share is 3 of 12
    before = logits(model, random_ids(1, 9))
    model.save_pretrained(tmp_path / "packed", pack_experts=True)
    assert torch.equal(logits(model, random_ids(1, 9)), before) and model.config.packed_format is None
    model.pack_experts()
    assert any(name.endswith("weight_packed") for name in stored(tmp_path / "packed"))
    assert_equal(logits(load(tmp_path / "packed"), random_ids(1, 9)), logits(model, random_ids(1, 9)))


def test_trl_on_images_has_the_models_own_loss_and_trains_the_tower(sighted, tmp_path):
    model, processor, picture = load(sighted), KimiK3Processor.from_pretrained(sighted), noise(60, 40)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}]
    chat += [{"role": "assistant", "content": [{"type": "text", "text": "Noise"}]}]
    inputs = processor(messages=chat, images=picture, add_generation_prompt=False, return_assistant_tokens_mask=True)
    labels = inputs["input_ids"].where(inputs.pop("assistant_masks") == 1, -100)
    want = model(**inputs, labels=labels).loss.item()
    settings = SFTConfig(tmp_path, use_cpu=True, bf16=False, max_steps=1, max_length=None, save_strategy="no")
    settings.gradient_checkpointing_kwargs = {"use_reentrant": True}
    data = Dataset.from_list([{"messages": chat, "images": [picture]}])
    lora = LoraConfig(target_modules=["wqkv", "q_proj"])
    with pytest.raises(ValueError, match="assistant_only_loss"):
        SFTTrainer(load(sighted), settings, train_dataset=data, processing_class=processor).train()
    settings.assistant_only_loss = True
    trainer = SFTTrainer(model, settings, train_dataset=data, processing_class=processor, peft_config=lora)
    assert trainer.train().training_loss == pytest.approx(want, rel=1e-4)
    assert all(x.any() for name, x in model.named_parameters() if "lora_B" in name)


def test_placeholders_carry_no_loss(sighted):
    model = load(sighted)
    processor = KimiK3Processor.from_pretrained(sighted)
    inputs = processor(images=noise(60, 40), text=f"Look: {processor.image_token} It is noise.")
    ids = inputs["input_ids"]
    is_text = ids[0, 1:] != model.config.media_placeholder_token_id
    want = F.cross_entropy(model(**inputs).logits[0, :-1][is_text], ids[0, 1:][is_text])
    assert not is_text.all()
    assert_equal(model(**inputs, labels=ids).loss, want)
    assert_equal(model(**inputs, labels=ids, shift_labels=F.pad(ids[:, 1:], (0, 1), value=-100)).loss, want)
    with pytest.raises(ValueError, match="placeholders"):
        model(**inputs, labels=ids, num_items_in_batch=ids.numel())
