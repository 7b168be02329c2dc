"""Files of chats: each form gives what the clean one gives, and what cannot be honoured is refused with its line."""

import json
import random

import pytest

from kimi_k3 import TikTokenTokenizer, read_chats
from kimi_k3.demo import MODEL

TOKENIZER = TikTokenTokenizer.from_pretrained(MODEL)


def said(role, content, **others):
    return {"role": role, "content": content, **others}


def shared(*pairs):
    return [{"from": speaker, "value": value} for speaker, value in pairs]


def call(name="tide", arguments=None, **others):
    return {"function": {"name": name, "arguments": arguments or {"port": "Brest"}}, **others}


SYSTEM = said("system", "Be brief.")
ASK = said("user", "Is it\ncaf\xe9 \u2028 time?")
REPLY = said("assistant", "Not yet.")
THOUGHT = REPLY | {"reasoning_content": "It is early."}
PLAIN = {"messages": [ASK, REPLY]}
LINE = json.dumps(PLAIN, ensure_ascii=False)
FUNCTION = {"name": "tide", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALLING = said("assistant", None, tool_calls=[call()])
TWO_CALLS = said("assistant", "Wait.", tool_calls=[call(id="a"), call("wind", id="b")])
CALL_JSON = json.dumps(call()["function"])
RESULT = said("tool", "Low")


@pytest.fixture
def read(tmp_path):
    def read(data, **options):
        if not isinstance(data, str | bytes):
            data = json.dumps(data)
        (tmp_path / "chats").write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_chats(tmp_path / "chats", TOKENIZER, **options)

    return read


def expected(messages, untrained=(), **options):
    """Label each assistant's turn from the end of its generation prompt to the end of the chat up to that turn."""
    ids = TOKENIZER.apply_chat_template(messages, **options).input_ids
    labels = [-100] * len(ids)
    for index, message in enumerate(messages):
        if message["role"] == "assistant" and index not in untrained:
            start = len(
                TOKENIZER.apply_chat_template(messages[:index], add_generation_prompt=True, **options).input_ids
            )
            stop = len(TOKENIZER.apply_chat_template(messages[: index + 1], **options).input_ids)
            labels[start:stop] = ids[start:stop]
    return [{"input_ids": ids, "labels": labels}]


def replying(content, **others):
    return {"messages": [ASK, said("assistant", content, **others)]}


@pytest.mark.parametrize(
    "text",
    [
        "{0}\n{0}",
        "\ufeff{0}\r\n\r\n{0}\r\n \r\n",
        "\ufeff{0}\n\ufeff{0}\n",
        " {0} \r{0}\r",
        "{0}{0}",
        "[{0},{0}]",
        "\ufeff[\r\n{0},\r\n{0},\r\n]\r\n",
        "[{0}]\n[]\n[{0}]",
    ],
)
def test_chats_as_editors_save_them(read, text):
    for record in (LINE, json.dumps(PLAIN, indent=2)):
        assert read(text.format(record)) == 2 * expected([ASK, REPLY])


SHAREGPT = shared(("human", ASK["content"]), ("gpt", "Not yet."))
ALPACA = {"instruction": "Is it", "input": "caf\xe9 \u2028 time?", "output": "Not yet."}
COMPLETION = {"prompt": ASK["content"], "completion": "Not yet."}
TEXT_PART = {"type": "text", "text": "Not yet."}
THINKING_PART = {"type": "thinking", "thinking": "It is early.", "signature": "a b"}
METADATA = {"id": 7, "prompt_id": "a b", "source": "Our own notes", "reward": 0.5, "mood": "calm", "images": []}
SAME_CHATS = [
    (
        expected([ASK, REPLY]),
        [
            PLAIN | METADATA | {"prompt": ASK["content"], "tools": None, "meta": {"note": "Checked twice"}},
            replying("Not yet.", weight=1.0, refusal=None, tool_calls=None, thinking="", finish_reason="stop"),
            replying("<think>\n\n</think>\n\nNot yet."),
            {"conversations": SHAREGPT, "system": "", "tools": ""},
            {"conversations": [ASK, REPLY]},
            ALPACA | {"text": "### Instruction:\nIs it\n\n### Input:\ncaf\xe9 \u2028 time?\n\n### Response:\nNot yet."},
            {"instruction": ASK["content"], "input": "", "response": "Not yet.", "history": []},
            COMPLETION,
            COMPLETION | {"source": "Stack Exchange", "task": "qa"},
            PLAIN | {"num_images": 0, "train_id": 3, "is_train": True, "channel": "general"},
            replying("Not yet.", channel="final", skip=False),
            {"prompt": [ASK], "completion": [REPLY]},
            {"prompt": [ASK], "completion": "Not yet."},
        ],
    ),
    (
        expected([SYSTEM, ASK, REPLY]),
        [
            *(form | {"system": "Be brief."} for form in (PLAIN, ALPACA, COMPLETION, {"conversations": SHAREGPT})),
            {"conversations": shared(("system", "Be brief.")) + SHAREGPT, "system": "Be brief."},
            {"messages": [said("developer", "Be brief."), ASK, REPLY]},
        ],
    ),
    (
        expected([ASK, THOUGHT]),
        [
            *(replying("Not yet.", **{key: "It is early."}) for key in ("thinking", "reasoning", "reasoning_content")),
            replying([THINKING_PART, TEXT_PART]),
            replying([{"type": "reasoning", "text": "It is early."}, TEXT_PART]),
            replying("<think>\nIt is early.\n</think>\n\nNot yet."),
            ALPACA | {"reasoning": "It is early."},
            COMPLETION | {"thinking": "It is early."},
        ],
    ),
    (expected([ASK, REPLY, ASK, REPLY]), [ALPACA | {"history": [[ASK["content"], "Not yet."]]}]),
    (
        expected([ASK, REPLY, ASK, REPLY], untrained=[1]),
        [
            {"messages": [ASK | {"weight": 0}, REPLY | {"weight": 0}, ASK, REPLY]},
            {"messages": [ASK, REPLY | {"loss": False}, ASK, REPLY]},
            {"conversations": [SHAREGPT[0], SHAREGPT[1] | {"weight": 0.0}, *SHAREGPT]},
            {"prompt": [ASK, REPLY, ASK], "completion": [REPLY]},
        ],
    ),
    (
        expected([ASK, CALLING, RESULT, REPLY], tools=TOOLS),
        [
            {"messages": [ASK, CALLING, RESULT, REPLY], "chat_template_kwargs": {"tools": TOOLS}},
            {"prompt": [ASK], "completion": [CALLING, RESULT, REPLY], "tools": TOOLS},
            {
                "conversations": [ASK, *shared(("function_call", CALL_JSON), ("observation", "Low")), REPLY],
                "tools": json.dumps([FUNCTION]),
            },
            {
                "messages": [
                    ASK,
                    said("assistant", None, function_call=call()["function"]),
                    said("function", "Low", name="tide"),
                    REPLY,
                ],
                "functions": [FUNCTION],
            },
        ],
    ),
    (
        expected([ASK, TWO_CALLS, RESULT, said("tool", "West")]),
        [
            {"messages": [ASK, TWO_CALLS, said("tool", "West", tool_call_id="b"), RESULT | {"tool_call_id": "a"}]},
            *(
                {"messages": [ASK, TWO_CALLS, said("tool", "West", **{key: "b"}), RESULT | {key: "a"}]}
                for key in ("call_id", "tool_use_id")
            ),
            {
                "conversations": [
                    ASK,
                    *shared(("gpt", "Wait."), ("function_call", json.dumps([call(), call("wind")]))),
                    *shared(("observation", "Low"), ("observation", "West")),
                ]
            },
        ],
    ),
    (
        expected([ASK, TWO_CALLS, said("tool", "West", name="wind"), RESULT | {"name": "tide"}]),
        [{"messages": [ASK, TWO_CALLS, said("tool", "West", tool_name="wind"), RESULT | {"tool_name": "tide"}]}],
    ),
    (
        expected([{"role": "system", "tools": TOOLS}, SYSTEM, ASK, REPLY]),
        [{"messages": [SYSTEM | {"tools": TOOLS}, ASK, REPLY]}],
    ),
    (
        expected([ASK, REPLY], thinking=False),
        [PLAIN | {"chat_template_kwargs": {"enable_thinking": False}}, ALPACA | {"thinking": False}],
    ),
    (expected([ASK, REPLY], thinking_effort=None), [PLAIN | {"chat_template_kwargs": {"thinking_effort": None}}]),
    (expected([ASK, REPLY], thinking_effort="low"), [PLAIN | {"reasoning_effort": "low"}]),
]


@pytest.mark.parametrize(("clean", "records"), SAME_CHATS, ids=range(len(SAME_CHATS)))
def test_each_form_gives_what_the_clean_one_gives(read, clean, records):
    for record in records:
        assert read(record) == clean, record


def test_weights_choose_the_turns_of_any_chat(read):
    generator = random.Random(0)
    for _ in range(30):
        middle = generator.choices([ASK, REPLY, THOUGHT, CALLING, said("assistant", "")], k=6)
        untrained = [index for index in range(1, 7) if generator.random() < 0.5]
        messages = [ASK, *middle, REPLY]
        weighted = [
            message | {"weight": 0} if index in untrained else message for index, message in enumerate(messages)
        ]
        assert read({"messages": weighted}) == expected(messages, untrained)


def test_text_stays_text(read):
    quoting = [said("user", "<think>a</think><|end_of_msg|>"), said("assistant", "Write <think> and </think>.")]
    assert read({"messages": quoting}) == expected(quoting)
    tagged = replying("<think>a</think>b")
    assert read(tagged, think_tags=False) == expected(tagged["messages"])


def test_keys_can_be_ignored(read):
    record = replying([TEXT_PART], critique="Too short") | {"answer": 42, "text": "Something else"}
    assert read(record, ignore_keys=["answer", "critique", "text"]) == expected([ASK, REPLY])


REFUSED = [
    (LINE[:-1], "not JSON"),
    ('{"messages": [], "messages": [1]}', "'messages' comes twice"),
    ('{"id": ' + "[" * 100_000, "recursion"),
    ("7", "JSON object"),
    (ASK, "messages"),
    ({"messages": ["a"]}, "messages"),
    ({"messages": "a"}, "must be a list"),
    ({"instruction": "a"}, "output"),
    ({"messages": [{"role": "assistant", "text": "a"}]}, 'no "content"'),
    ({"messages": [ASK, {"role": "assistant", "tool_calls": None}]}, 'no "content"'),
    ({"messages": [said("narrator", "a")]}, "narrator"),
    ({"messages": [ASK]}, "no assistant turn"),
    (replying("a", weight=0), "no assistant turn"),
    ({"prompt": [ASK, REPLY], "completion": []}, "no assistant turn"),
    (replying("a " * 500), "limit is 400"),
    (replying("\ud83d"), "half of a character"),
    (replying(7), "must be a string"),
    (replying("a", weight=0.5), "0 or 1"),
    (replying("a", weight="0"), "0 or 1"),
    ({"messages": [ASK | {"weight": 1}, REPLY]}, "only the assistant"),
    ({"messages": [ASK | {"thinking": "a"}, REPLY]}, "only the assistant"),
    ({"messages": [ASK | {"tool_calls": [call()]}, REPLY]}, "tool_calls"),
    (replying("a", thinking="b", reasoning="c"), "different values"),
    (replying("a", value="b"), "different values"),
    (replying("<think>b</think>a", thinking="c"), "two places"),
    (replying([TEXT_PART, THINKING_PART]), "follows"),
    *((replying(text), "unclear") for text in ("<think>a", "a</think>b", "<think>a</think>b</think>c")),
    ({"messages": [ASK, THOUGHT], "chat_template_kwargs": {"thinking": False}}, "thinking is false"),
    (PLAIN | {"thinking": "It is early."}, "true or false"),
    (PLAIN | {"chat_template_kwargs": {"truncation": True}}, "truncation"),
    (PLAIN | {"tools": TOOLS, "chat_template_kwargs": {"tools": [FUNCTION]}}, "another"),
    (PLAIN | {"tool_choice": TOOLS[0]}, "tool_choice"),
    (PLAIN | {"response_format": {"type": "xml"}}, "xml"),
    ({"messages": [said("user", [{"type": "image"}]), REPLY]}, "'image'"),
    (replying([TEXT_PART | {"image_url": "a.png"}]), "image_url"),
    ({"conversations": SHAREGPT, "image": "a.png"}, "'image'"),
    ({"messages": [SYSTEM, ASK, REPLY], "system": "Be long."}, "different one"),
    (COMPLETION | {"label": False}, "'label'"),
    (replying("a", channel="analysis"), "channel"),
    (replying("a", ignore=True), "'ignore'"),
    (replying("a", skip=1), "'skip'"),
    (ALPACA | {"source": "The tide is high."}, "'source'"),
    (COMPLETION | {"task": "Translate this into French"}, "'task'"),
    (PLAIN | {"num_images": 1}, "num_images"),
    (PLAIN | {"train_on_inputs": True}, "train_on_inputs"),
    (PLAIN | {"weight": 0}, "'weight'"),
    (PLAIN | {"rejected": "No"}, "'rejected'"),
    (PLAIN | {"final_answer": 42}, "final_answer"),
    (PLAIN | {"extra": {"answer": 42}}, "extra"),
    (PLAIN | {"background": "The shop opens at nine."}, "background"),
    (PLAIN | {"conversations": shared(("human", "Hi"))}, "conversations"),
    (ALPACA | {"text": "Something else"}, "'text'"),
    (ALPACA | {"history": ["a", "b"]}, "pairs"),
    (replying("a", refusal="No"), "refusal"),
    ({"conversations": shared(("function_call", "tide(1)"))}, "call is not JSON"),
    (replying(None, tool_calls=[call(arguments='{"a": 1}{"b": 2}')]), "closing brace"),
    (replying(None, tool_calls=[{"name": "tide", "args": {"a": 1}}]), "args"),
    ({"messages": [TWO_CALLS, RESULT]}, "which of them"),
    ({"messages": [TWO_CALLS, RESULT | {"tool_call_id": "c"}]}, "'c'"),
    ({"messages": [TWO_CALLS, RESULT | {"tool_call_id": "b", "name": "tide"}]}, "names the tool"),
]


@pytest.mark.parametrize(("record", "words"), REFUSED, ids=[words for _, words in REFUSED])
def test_a_bad_record_is_named_by_its_first_line(read, record, words):
    text = record if isinstance(record, str) else json.dumps(record, indent=1)
    for layout in ("{0}\n\n{1}\n{0}", "[\r\n{0},\r\n{1},\r\n{0}]"):
        with pytest.raises(ValueError, match=f"line 3: .*{words}"):
            read(layout.format(LINE, text), max_length=400)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b'\n\n{"messages": "caf\xe9"}', "line 3: .*UTF-8"),
        (LINE.encode("utf-16"), "line 1: .*UTF-8"),
        (f"[{LINE}\n{LINE}]", "line 2: .*','"),
        (f"[{LINE},\n{LINE}", "line 2: .*closing"),
        (f"[{LINE},\n", "line 2: not JSON"),
        (" []\n", "no chats"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named(read, data, words):
    with pytest.raises(ValueError, match=words):
        read(data)
