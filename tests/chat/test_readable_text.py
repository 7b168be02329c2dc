"""Decoding with `skip_special_tokens=True`, all at once and through transformers' streamers."""

import json
import pickle
import random

import pytest
import torch
from transformers import TextIteratorStreamer, TextStreamer

from kimi_k3 import KimiK3Processor, TikTokenTokenizer
from kimi_k3.demo import MODEL

QUESTION = [{"role": "user", "content": "When?"}]
FUNCTION = {"name": "tide", "arguments": {"port": "青岛\n", "days": [1, 2]}}
CALL_TEXT = f"<tool_call>{json.dumps(FUNCTION, ensure_ascii=False)}</tool_call>"
ANSWER = {"role": "assistant", "reasoning_content": "I think\nso.\n", "content": "The response:\n\n42\n"}
CALLING = ANSWER | {"tool_calls": [{"type": "function", "function": FUNCTION}] * 2}
QUOTING = {"role": "assistant", "reasoning_content": "<|close|>think<|sep|>", "content": "response<|sep|>[PAD]"}
CASES = [
    (ANSWER, False, "The response:\n\n42\n"),
    (ANSWER, True, "I think\nso.\n</think>The response:\n\n42\n"),
    (CALLING, False, "The response:\n\n42\n" + CALL_TEXT * 2),
    (QUOTING, True, "<|close|>think<|sep|></think>response<|sep|>[PAD]"),
]


@pytest.fixture(scope="module", params=["demo", pytest.param("released", marks=pytest.mark.slow)])
def tokenizer(request):
    return TikTokenTokenizer.from_pretrained(MODEL if request.param == "demo" else request.getfixturevalue("reference"))


def prompt_and_reply(tokenizer, message, thinking):
    options = {"thinking": thinking, "thinking_effort": None, "return_dict": False}
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, **options)
    return prompt, tokenizer.apply_chat_template([*QUESTION, message], **options)[len(prompt) :]


def read(tokenizer, ids):
    return tokenizer.decode(ids, skip_special_tokens=True)


def streamed(tokenizer, chunks):
    streamer = TextIteratorStreamer(tokenizer, skip_special_tokens=True)
    for chunk in chunks:
        streamer.put(torch.tensor(chunk))
    streamer.end()
    return "".join(streamer)


@pytest.mark.parametrize(("message", "thinking", "expected"), CASES)
def test_a_reply_reads_well_alone_padded_and_after_its_prompt(tokenizer, message, thinking, expected):
    prompt, reply = prompt_and_reply(tokenizer, message, thinking)
    padding = [tokenizer.pad_token_id] * 3
    rows = [reply, reply + padding, padding + prompt + reply]
    opening = "user\nWhen?\nassistant\n" + ("<think>" if thinking else "")
    assert tokenizer.batch_decode(rows, skip_special_tokens=True) == [expected, expected, opening + expected]

    # The image pipeline cuts the prompt's text off the whole, and parses the rest.
    parsed = tokenizer.parse_response(read(tokenizer, rows[2])[len(opening) :], prefix=read(tokenizer, prompt))
    assert parsed == tokenizer.parse_response(reply, prefix=prompt)


@pytest.mark.parametrize(("message", "thinking", "expected"), CASES)
def test_a_reply_that_is_cut_anywhere_is_a_start_of_the_whole(tokenizer, message, thinking, expected):
    _, reply = prompt_and_reply(tokenizer, message, thinking)
    for length in range(len(reply)):
        assert expected.startswith(read(tokenizer, reply[:length]))


@pytest.mark.parametrize(("message", "thinking", "expected"), CASES)
def test_streamers_agree(tokenizer, message, thinking, expected, capsys):
    prompt, reply = prompt_and_reply(tokenizer, message, thinking)
    singles = [[token_id] for token_id in reply]
    assert streamed(tokenizer, singles) == expected
    assert streamed(tokenizer, [prompt, *singles]) == read(tokenizer, prompt + reply)

    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    for chunk in (prompt, *singles):
        streamer.put(torch.tensor(chunk))
    streamer.end()
    assert capsys.readouterr().out == expected + "\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("think response message", "think response message"),
        ("So<|close|>think<|open|>responseYes<|end_of_msg|>", "So</think>Yes"),
        ("a<|close|>b c<|sep|>d<|open|>", "ab cd"),
        ('<|open|>call tool="f"<|sep|><|end_of_msg|>', '<tool_call>{"name": "f", "arguments": {}}</tool_call>'),
        ('<|open|>call tool="f"<|sep|><|open|>argument key="a"<|sep|>1', "<tool_call>"),
    ],
)
def test_broken_markup_loses_no_answer(tokenizer, text, expected):
    assert read(tokenizer, tokenizer.encode(text)) == expected


def test_markup_in_any_order_streams_as_it_decodes(tokenizer):
    pieces = ["<|open|>", "<|close|>"] * 3 + [
        "<|sep|>",
        "<|end_of_msg|>",
        "[PAD]",
        "\n",
        "a b",
        ' tool="f"',
        ' role="x"',
    ]
    pieces += ["think", "response", "tools", "call", "argument", "message"]
    generator = random.Random(0)
    for _ in range(100):
        ids = [token_id for piece in generator.choices(pieces, k=14) for token_id in tokenizer.encode(piece)]
        text = read(tokenizer, ids)
        assert "<|" not in text
        assert streamed(tokenizer, [[token_id] for token_id in ids]) == text, tokenizer.decode(ids)


def test_the_processor_agrees_and_stored_text_is_plain():
    processor = KimiK3Processor.from_pretrained(MODEL)
    message, thinking, expected = CASES[1]
    _, reply = prompt_and_reply(processor.tokenizer, message, thinking)
    assert processor.batch_decode(torch.tensor([reply]), skip_special_tokens=True) == [expected]
    stored = pickle.loads(pickle.dumps(read(processor, reply)))
    assert type(stored) is str and stored == expected


def test_text_for_reading_is_parsed_by_its_ids_or_refused(tokenizer):
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True).input_ids
    reply = tokenizer.encode("why<|close|>think<|sep|><|open|>response<|sep|>42")
    text = tokenizer.decode(reply, skip_special_tokens=True)
    assert tokenizer.parse_response(text, prefix=prompt)["content"] == "42"
    with pytest.raises(ValueError, match="Pass its ids"):
        tokenizer.parse_response(text.encode().decode(), prefix=prompt)
    quotation = tokenizer.decode(tokenizer.encode("why</think>42"))
    assert tokenizer.parse_response(quotation, prefix=prompt)["reasoning_content"] == "why</think>42"
