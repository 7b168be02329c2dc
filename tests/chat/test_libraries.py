"""Other libraries that read the tokenizer, on the demo and on the released layout."""

import json
import re

import pytest
import torch
from helpers import load
from transformers import (
    AutoProcessor,
    AutoTokenizer,
    LlamaConfig,
    LlamaForTokenClassification,
    PreTrainedTokenizerFast,
    pipeline,
)

from kimi_k3 import KimiK3Processor, TikTokenTokenizer
from kimi_k3.demo import MODEL

pytestmark = pytest.mark.slow

CHATS = [
    [{"role": "user", "content": "When is high tide in 青岛?"}, {"role": "assistant", "content": "At six 🌊"}],
    [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello", "reasoning_content": "A greeting."}],
]
PATTERN = r"(yes|no) 潮🌊 [0-9]{2}"
SCHEMA = {
    "type": "object",
    "properties": {"port": {"enum": ["青岛", "Brest"]}},
    "required": ["port"],
    "additionalProperties": False,
}
CHATML = """{% for message in messages %}<|im_start|>{{ message.role }}
{% if message.role == 'assistant' %}{% generation %}{{ message.content }}<|im_end|>{% endgeneration %}
{% else %}{{ message.content }}<|im_end|>{% endif %}{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
TRAINING = {
    "max_steps": 1,
    "use_cpu": True,
    "bf16": False,
    "report_to": [],
    "save_strategy": "no",
    "disable_tqdm": True,
}


@pytest.fixture(scope="module", params=["demo", "sighted"])
def folder(request):
    return MODEL if request.param == "demo" else request.getfixturevalue("sighted")


@pytest.fixture(scope="module")
def tokenizer():
    return TikTokenTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def model(folder):
    return load(folder)


def constrained_reply(model, tokenizer, processor):
    inputs = tokenizer.apply_chat_template(
        CHATS[0][:1], add_generation_prompt=True, thinking=False, return_tensors="pt"
    )
    # `sighted` has the end ids of another vocabulary.
    ends = {} if model.name_or_path == str(MODEL) else {"eos_token_id": tokenizer.reply_end_ids}
    output = model.generate(**inputs, logits_processor=[processor], do_sample=False, max_new_tokens=40, **ends)
    reply = output[0, inputs.input_ids.shape[1] :].tolist()
    assert reply.index(tokenizer.eos_token_id) == len(reply) - 1
    return tokenizer.decode(reply, skip_special_tokens=True)


def test_llguidance_constrains_a_reply(model, tokenizer):
    import llguidance.hf
    import llguidance.numpy

    vocabulary = llguidance.hf.from_tokenizer(tokenizer)
    matcher = llguidance.LLMatcher(vocabulary, llguidance.LLMatcher.grammar_from_regex(PATTERN))
    mask = llguidance.numpy.allocate_token_bitmask(1, vocabulary.vocab_size)

    def choose(input_ids, scores):
        llguidance.numpy.fill_next_token_bitmask(matcher, mask)
        llguidance.numpy.apply_token_bitmask_inplace(scores.numpy(), mask)
        assert matcher.consume_token(scores.argmax().item())
        return scores

    assert re.fullmatch(PATTERN, constrained_reply(model, tokenizer, choose))


def test_xgrammar_constrains_a_reply(model, tokenizer):
    import xgrammar

    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo.from_huggingface(tokenizer))
    processor = xgrammar.contrib.hf.LogitsProcessor(compiler.compile_json_schema(SCHEMA, any_whitespace=False))
    assert json.loads(constrained_reply(model, tokenizer, processor)) in ({"port": "青岛"}, {"port": "Brest"})


def test_both_read_the_released_vocabulary(reference):
    import llguidance.hf
    import xgrammar

    released = TikTokenTokenizer.from_pretrained(reference)
    ordinary = [released.token_bytes(token_id) for token_id in range(released.bos_token_id)]
    assert xgrammar.TokenizerInfo.from_huggingface(released).decoded_vocab[: len(ordinary)] == ordinary
    vocabulary = llguidance.hf.from_tokenizer(released, slices=[])
    text = CHATS[0][0]["content"]
    assert vocabulary.tokenize_str(text) == released.encode(text)
    assert vocabulary.is_special_token(released.convert_tokens_to_ids("<|close|>"))


def test_gkd_learns_from_the_assistants_tokens(folder, model, tokenizer, tmp_path):
    from datasets import Dataset
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    student = load(folder).requires_grad_(False)
    head = student.get_output_embeddings().weight
    head.data = head.data * 0.5
    before = head.requires_grad_().detach().clone()
    # The teacher is the same model with a sharper head.
    arguments = GKDConfig(
        tmp_path, lmbda=0.0, per_device_train_batch_size=2, learning_rate=1e-3, gradient_checkpointing=False, **TRAINING
    )
    rows = [{"messages": chat} for chat in CHATS]
    trainer = GKDTrainer(student, model, arguments, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)

    batch = trainer.data_collator(rows)
    expected = tokenizer.apply_chat_template(
        CHATS, padding=True, padding_side="left", return_assistant_tokens_mask=True, return_tensors="pt"
    )
    assert torch.equal(batch["input_ids"], expected["input_ids"])
    assert torch.equal(batch["labels"] != -100, expected["assistant_masks"].bool())

    quoting = [{"role": "user", "content": "[EOS]"}, CHATS[0][1]]
    encoded = tokenizer.apply_chat_template(quoting, return_assistant_tokens_mask=True)
    row = {"messages": quoting, "input_ids": encoded.input_ids, "completion_mask": encoded.assistant_masks}
    assert trainer.data_collator([row])["input_ids"].tolist() == [encoded.input_ids]

    loss = trainer.train().training_loss
    with torch.no_grad():
        assert 0 < trainer.compute_loss(student, batch) < loss
    assert not torch.equal(head, before)


@pytest.mark.parametrize("source", ["file", "tokenizer"])
def test_sft_trains_with_another_template_and_saves_it(folder, tokenizer, tmp_path, source):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    donor = PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend_tokenizer, chat_template=CHATML)
    donor.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
    if source == "file":
        donor.chat_template = CHATML.replace("<|im_start|>", "[BOS]").replace("<|im_end|>", "[EOS]")
    donor.save_pretrained(tmp_path / "donor")
    path = tmp_path / "donor" / ("chat_template.jinja" if source == "file" else "")

    kind = TikTokenTokenizer if folder == MODEL else KimiK3Processor
    model = load(folder).requires_grad_(False)
    model.get_output_embeddings().requires_grad_()
    arguments = SFTConfig(
        tmp_path, chat_template_path=str(path), assistant_only_loss=True, gradient_checkpointing=False, **TRAINING
    )
    dataset = Dataset.from_list([{"messages": CHATS[0]}])
    trainer = SFTTrainer(model, arguments, train_dataset=dataset, processing_class=kind.from_pretrained(folder))
    batch = trainer.data_collator(list(trainer.train_dataset))
    expected = donor.apply_chat_template(CHATS[0], return_assistant_tokens_mask=True, return_tensors="pt")
    length = expected["input_ids"].shape[1]
    assert torch.equal(
        batch["labels"][:, :length], expected["input_ids"].masked_fill(expected["assistant_masks"] == 0, -100)
    )
    assert 0 < trainer.train().training_loss < 30

    trainer.processing_class.save_pretrained(tmp_path / "saved")
    auto = AutoTokenizer if folder == MODEL else AutoProcessor
    reloaded = auto.from_pretrained(tmp_path / "saved", trust_remote_code=True)
    inputs = reloaded.apply_chat_template(CHATS[0], tokenize=True, return_dict=True, return_tensors="pt")
    assert torch.equal(inputs["input_ids"], expected["input_ids"])


def test_token_classification_finds_each_word_of_a_long_text(tokenizer):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForTokenClassification(LlamaConfig(vocab_size=len(tokenizer), id2label={0: "B-WORD"}, **sizes))
    short = TikTokenTokenizer.from_pretrained(MODEL, model_max_length=6)
    tagger = pipeline("token-classification", model=model, tokenizer=short, device="cpu")
    text = "the old man and the little dog went to the sea"
    entities = tagger(text, aggregation_strategy="simple", stride=2)
    assert [text[entity["start"] : entity["end"]] for entity in entities] == tokenizer.decode(
        [[token_id] for token_id in tokenizer.encode(text)]
    )
