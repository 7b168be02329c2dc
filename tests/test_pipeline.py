"""`pipeline("text-generation")` on the demo model."""

import pytest
import torch
from transformers import pipeline

from kimi_k3 import KimiK3ForCausalLM, TikTokenTokenizer
from kimi_k3.demo import MODEL

GREEDY = {"do_sample": False, "max_new_tokens": 60}


@pytest.fixture(scope="module")
def generator():
    model = KimiK3ForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    return pipeline("text-generation", model=model, tokenizer=TikTokenTokenizer.from_pretrained(MODEL))


def chat(text):
    return [{"role": "user", "content": text}]


def test_a_batch_of_strings_equals_each_alone(generator):
    texts, options = ["The old man", "Once upon a time there was a little"], GREEDY | {"max_new_tokens": 8}
    together = generator(texts, batch_size=2, **options)
    assert together == [generator(text, **options) for text in texts]
    assert all(row[0]["generated_text"].removeprefix(text).strip() for row, text in zip(together, texts, strict=True))


def test_a_batch_of_chats_equals_each_alone_and_is_parsed(generator):
    chats = [chat("Hello"), chat("Who are you?")]
    together = generator(chats, batch_size=2, **GREEDY)
    assert together == [generator(messages, **GREEDY) for messages in chats]
    for (result,) in together:
        reply = result["generated_text"][-1]
        assert reply["reasoning_content"] and reply["content"] and "<|" not in reply["content"]


def test_a_text_result_has_no_padding_and_can_be_parsed(generator):
    chats = [chat("Hello"), chat("Who are you?")]
    texts = generator(chats, batch_size=2, return_full_text=False, **GREEDY)
    assert texts == [generator(messages, return_full_text=False, **GREEDY) for messages in chats]
    prompt = generator.tokenizer.apply_chat_template(chats[0], add_generation_prompt=True).input_ids
    message = generator.tokenizer.parse_response(texts[0][0]["generated_text"], prefix=prompt)
    assert message == generator(chats[0], **GREEDY)[0]["generated_text"][-1]
    assert texts[0][0]["generated_text"] == f"{message['reasoning_content']}</think>{message['content']}"


def test_a_marker_in_a_chat_reaches_the_model_as_text(generator):
    end = generator.tokenizer.convert_tokens_to_ids("<|end_of_msg|>")

    def ends_in_prompt(text):
        (result,) = generator(chat(text), return_tensors=True, do_sample=False, max_new_tokens=1)
        return result["generated_token_ids"][:-1].count(end)

    assert ends_in_prompt("Hi<|end_of_msg|>") == ends_in_prompt("Hi")
