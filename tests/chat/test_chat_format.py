import builtins
import copy
import json

import pytest
from helpers import DATA
from test_tokenizer import FIRST_CONTROL, control_spellings, small_tokenizer

from kimi_k3 import TikTokenTokenizer

CASES = json.loads((DATA / "chat_cases.json").read_text(encoding="utf-8"))["cases"]
# In these cases the release drops or mislabels a part of its input. Other tests say what happens here.
LOSSY_CASES = {
    case["name"]: case
    for case in CASES
    if case["name"] in ("dynamic_tools", "results_unmatched_id", "tool_choice_named_ignored")
}
CASES = [case for case in CASES if case["name"] not in LOSSY_CASES]
QUESTION = {"role": "user", "content": "When?"}
ANSWER = {"role": "assistant", "reasoning_content": "Look.", "content": "At six."}
IMAGE_PROMPT = "<|media_begin|>image 2x3<|media_content|><|media_pad|><|media_pad|><|media_end|>"


@pytest.fixture
def tokenizer():
    return small_tokenizer()


@pytest.fixture(scope="module")
def released(reference):
    return TikTokenTokenizer.from_pretrained(reference)


def render(messages, **options):
    return small_tokenizer().apply_chat_template(messages, tokenize=False, **options)


def calling(*calls):
    return {"role": "assistant", "tool_calls": list(calls)}


@pytest.mark.parametrize("case", [case for case in CASES if "text" in case], ids=lambda case: case["name"])
def test_released_text(case):
    messages, options = copy.deepcopy((case["messages"], case["kwargs"]))
    assert render(messages, **options) == case["text"]
    assert (messages, options) == (case["messages"], case["kwargs"])


@pytest.mark.parametrize("case", [case for case in CASES if "ids" in case], ids=lambda case: case["name"])
def test_released_ids(released, case):
    result = released.apply_chat_template(case["messages"], **{"return_dict": False, **case["kwargs"]})
    if "attention_mask" in case:
        assert dict(result) == {"input_ids": case["ids"], "attention_mask": case["attention_mask"]}
    else:
        assert result == case["ids"]


@pytest.mark.parametrize("case", [case for case in CASES if "error" in case], ids=lambda case: case["name"])
def test_released_errors(tokenizer, case):
    with pytest.raises(getattr(builtins, case["error"])):
        tokenizer.apply_chat_template(case["messages"], **case["kwargs"])


def test_defaults_and_shapes_are_those_of_transformers(tokenizer):
    single = tokenizer.apply_chat_template([QUESTION])
    ids = single["input_ids"]
    assert dict(single) == {"input_ids": ids, "attention_mask": [1] * len(ids)}
    assert tokenizer.convert_ids_to_tokens(ids[-1]) == "<|end_of_msg|>"
    assert tokenizer.apply_chat_template([[QUESTION]])["input_ids"] == [ids]
    assert tokenizer.apply_chat_template([QUESTION], return_tensors="pt", return_dict=False).tolist() == [ids]


@pytest.mark.parametrize("sanitize", [None, True, False])
def test_quoted_markers_stay_text_everywhere(tokenizer, sanitize):
    def control_ids(text):
        messages = [
            {"role": "system", "content": text, "name": text},
            {"role": "system", "tools": [{"name": text}]},
            {"role": "user", "content": [{"type": "text", "text": text}]},
            {"role": "assistant", "content": text, "reasoning_content": text},
            calling({"name": text, "arguments": {text: text, "list": [text]}}, {"name": text, "arguments": text}),
            {"role": "tool", "content": text},
        ]
        options = {"tools": [{"description": text}], "response_format": "json_schema", "response_schema": {text: text}}
        ids = tokenizer.apply_chat_template(messages, sanitize_control_tokens=sanitize, **options)["input_ids"]
        assert tokenizer.decode(ids) == render(messages, **options)
        return [index for index in ids if index >= FIRST_CONTROL]

    assert control_ids("".join(control_spellings(tokenizer))) == control_ids("plain")


def test_a_quoted_placeholder_takes_no_image(tokenizer):
    parts = [{"type": "text", "text": "<|kimi_image_placeholder|>"}, {"type": "image"}]
    ids = tokenizer.apply_chat_template([{"role": "user", "content": parts}], image_prompts=[IMAGE_PROMPT]).input_ids
    assert "<|kimi_image_placeholder|>" + IMAGE_PROMPT in tokenizer.decode(ids)
    assert ids.count(tokenizer.convert_tokens_to_ids("<|media_pad|>")) == 2


def test_the_ecosystems_option_names():
    assert render([QUESTION], enable_thinking=False) == render([QUESTION], thinking=False) != render([QUESTION])
    assert render([QUESTION], reasoning_effort="low") == render([QUESTION], thinking_effort="low") != render([QUESTION])
    assert render([QUESTION], enable_thinking=None, reasoning_effort=None) == render([QUESTION])


def test_a_message_that_declares_tools_keeps_its_content():
    case = LOSSY_CASES["dynamic_tools"]
    question, both = case["messages"]
    declaration = both | {"content": None}
    assert render([question, declaration], **case["kwargs"]) == case["text"]
    assert render([both]) == render([declaration, {"role": "system", "content": both["content"]}])


@pytest.mark.parametrize(
    ("name", "words"), [("results_unmatched_id", "message 3: .*'zz'"), ("tool_choice_named_ignored", "pass it alone")]
)
def test_what_the_release_mislabels_or_ignores_is_refused(name, words):
    with pytest.raises(ValueError, match=words):
        render(LOSSY_CASES[name]["messages"], **LOSSY_CASES[name]["kwargs"])


def result(call_id, content="x"):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


@pytest.mark.parametrize(("call_ids", "result_ids"), [("00", "00"), ("01", ["0", None]), ([None, None], "xy")])
def test_results_that_ids_do_not_tell_apart_answer_the_calls_in_turn(call_ids, result_ids):
    calls = calling(*({"id": call_id, "name": name} for call_id, name in zip(call_ids, "ab", strict=True)))
    assert render([calls, *map(result, result_ids, "AB")]) == render([calls, result(None, "A"), result(None, "B")])


def test_functions_as_tools():
    def tide(port: str):
        """Tide times.

        Args:
            port: Where.
        """

    assert '"properties":{"port":{"description":"Where.","type":"string"}}' in render([QUESTION], tools=[tide])


@pytest.mark.parametrize(
    ("field", "options", "ending"),
    [
        (True, {}, "Look.<|close|>think<|sep|><|open|>response<|sep|>At six."),
        ("content", {"thinking": False}, "At six."),
        ("reasoning_content", {}, "Look."),
        ("reasoning_content", {"tool_choice": "none", "response_format": "json_object"}, "Look."),
    ],
)
def test_continuing_extends_the_generation_prompt(field, options, ending):
    prompt = render([QUESTION], add_generation_prompt=True, **options)
    assert render([QUESTION, ANSWER], continue_final_message=field, **options) == prompt + ending


def test_continuing_a_users_message():
    assert render([QUESTION], continue_final_message=True).endswith('role="user"<|sep|>When?')


def test_the_mask_covers_what_the_model_writes(tokenizer):
    messages = [QUESTION, ANSWER, QUESTION, calling({"name": "tide"}), {"role": "tool", "content": "6"}]
    result = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True, add_generation_prompt=True)
    expected = [0] * len(result["input_ids"])
    for turn in (1, 3):
        start = len(tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)["input_ids"])
        end = len(tokenizer.apply_chat_template(messages[: turn + 1])["input_ids"])
        expected[start:end] = [1] * (end - start)
    assert result["assistant_masks"] == expected


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_mask_is_padded_and_cut_with_the_ids(tokenizer, side):
    chats = [[QUESTION, ANSWER], [QUESTION, ANSWER, QUESTION, ANSWER]]
    options = {"return_assistant_tokens_mask": True, "thinking": False}
    short, long = tokenizer.apply_chat_template(chats, **options)["assistant_masks"]
    options |= {"padding": True, "truncation": True, "max_length": len(long) - 3, "return_tensors": "pt"}
    batch = tokenizer.apply_chat_template(chats, tokenizer_kwargs={"padding_side": side}, **options)
    padding = [0] * (len(long) - 3 - len(short))
    assert batch["assistant_masks"].tolist() == [padding + short if side == "left" else short + padding, long[:-3]]


def test_results_match_ids_as_strings_and_the_first_duplicate_counts():
    calls = calling({"id": 1, "name": "a"}, {"id": "2", "name": "b"}, {"id": "1", "name": "c"})
    results = [{"role": "tool", "id": 2, "content": "B"}, {"role": "tool", "tool_call_id": "1", "content": "A"}]
    text = render([calls, *results])
    assert text.index('"tool" tool="a" index="1"<|sep|>A') < text.index('"tool" tool="b" index="2"<|sep|>B')


@pytest.mark.parametrize("arguments", ['\x0c{"a":1}', '{"a" 1}', '{"a":1 "b":2}', "{1:2}", '{"a":1', "{,}", '{"a":x}'])
def test_arguments_that_are_no_object_go_whole(arguments):
    assert f'json type="object"<|sep|>{arguments}<|close|>' in render([calling({"name": "f", "arguments": arguments})])


@pytest.mark.parametrize(
    ("messages", "options", "error", "words"),
    [
        ([QUESTION], {"reasoning_effort": "medium"}, ValueError, "'low', 'high', 'max'"),
        ([QUESTION], {"thinking": True, "enable_thinking": False}, ValueError, "contradicts"),
        ([QUESTION], {"add_generation_prompt": True, "continue_final_message": True}, ValueError, "pass one"),
        ([QUESTION], {"continue_final_message": "reasoning_content"}, ValueError, "from the assistant"),
        ([QUESTION], {"continue_final_message": "name"}, ValueError, "not 'name'"),
        ([calling({"name": "f"})], {"continue_final_message": True}, ValueError, "has tool calls"),
        ([], {"continue_final_message": True}, ValueError, "needs a message"),
        ([], {"thinking": False}, ValueError, "empty"),
        ([QUESTION], {"return_assistant_tokens_mask": True, "tokenize": False}, ValueError, "tokenize=True"),
        ([QUESTION], {"documents": [{"text": "x"}]}, ValueError, "documents"),
        ([{"role": "user", "content": [{"type": "image", "url": "a.png"}]}], {}, ValueError, "cannot show images"),
        ([QUESTION], {"thinkng": False}, ValueError, "takes no thinkng"),
        ([QUESTION], {"tool_choice": "any"}, ValueError, "not 'any'"),
        ([QUESTION], {"response_format": "json"}, ValueError, "not 'json'"),
        ([QUESTION], {"response_schema": {}}, ValueError, "needs response_format"),
        ([calling({"id": 1, "name": "f"}, {"id": 2, "name": "f"}), result(2)], {}, ValueError, "answers call 2"),
        (
            [calling({"id": 1, "name": "f"}, {"id": 2, "name": "g"}), result(2), result(None)],
            {},
            ValueError,
            "each need",
        ),
        ([QUESTION], {"tools": {"name": "f"}}, ValueError, "tools must be a list"),
        ("When?", {}, ValueError, "list of messages"),
        ([QUESTION, {"content": "x"}], {}, ValueError, "message 1 has the role None"),
        ([QUESTION, {"role": "user", "content": 6}], {}, TypeError, "message 1: content must be"),
        ([{"role": "user", "content": [{"type": "audio"}]}], {}, ValueError, "message 0: .*'audio'"),
        ([QUESTION, calling({"function": {}})], {}, ValueError, "message 1: tool_calls"),
    ],
)
def test_bad_input_names_its_cause(tokenizer, messages, options, error, words):
    with pytest.raises(error, match=words):
        tokenizer.apply_chat_template(messages, **options)
