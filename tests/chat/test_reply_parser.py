import copy
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_tokenizer import small_tokenizer
from transformers import LlamaConfig, LlamaForCausalLM, LogitsProcessor, pipeline

TOKENIZER = small_tokenizer()
QUESTION = [{"role": "user", "content": "When?"}]
MARKERS = ["<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"]
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "青岛", "days": 2}}}
REPLY = {"role": "assistant", "reasoning_content": "潮 🌊 .", "content": "At six , then.", "tool_calls": [CALL]}
QUOTING_REPLY = {"role": "assistant", "reasoning_content": "<|close|>think<|sep|>", "content": "<|end_of_msg|>[PAD]!"}

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
texts = st.lists(st.text(max_size=6) | st.sampled_from([*MARKERS, "think", "&quot;", '"', "🌊"]), max_size=4).map(
    "".join
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=3,
)
functions = st.fixed_dictionaries({"name": texts.filter(bool), "arguments": st.dictionaries(texts, values, max_size=3)})
replies = st.fixed_dictionaries(
    {"role": st.just("assistant"), "reasoning_content": texts, "content": texts},
    optional={"tool_calls": st.lists(functions.map(lambda f: CALL | {"function": f}), min_size=1, max_size=2)},
)


def prompt_ids(**options):
    return TOKENIZER.apply_chat_template(QUESTION, add_generation_prompt=True, **options)["input_ids"]


PROMPT = prompt_ids()


def reply_ids(message, **options):
    return TOKENIZER.apply_chat_template([*QUESTION, message], **options)["input_ids"][len(prompt_ids(**options)) :]


def parse(sketch, prefix=PROMPT):
    """In a sketch, ( is the opening marker, ) the closing one and | the separator."""
    ids = TOKENIZER.encode(sketch.translate(str.maketrans(dict(zip("()|", MARKERS[:3], strict=True)))))
    return TOKENIZER.parse_response(ids, prefix=prefix)


def assert_streams_like_the_whole(ids, cuts):
    parser = TOKENIZER.reply_parser(prefix=PROMPT)
    deltas = [delta for start, end in pairwise([0, *sorted(cuts), None]) for delta in parser.feed(ids[start:end])]
    deltas += parser.finish()
    assert parser.message == TOKENIZER.parse_response(ids, prefix=PROMPT)
    for channel in ("reasoning_content", "content"):
        assert "".join(delta.text for delta in deltas if delta.channel == channel) == parser.message[channel]
    return parser.message


@seeded
@given(replies)
def test_parsing_undoes_rendering(message):
    ids = reply_ids(message)
    assert assert_streams_like_the_whole(ids, range(len(ids))) == message
    assert TOKENIZER.parse_response(TOKENIZER.decode(ids), prefix=TOKENIZER.decode(PROMPT)) == message


@seeded
@given(replies, st.randoms())
def test_every_split_of_a_damaged_reply_parses_as_the_whole(message, random):
    ids = [index for index in reply_ids(message) if random.random() > 0.05]
    ids = ids[: random.randint(0, len(ids))]
    parsed = assert_streams_like_the_whole(ids, [random.randint(0, len(ids)) for _ in range(5)])
    assert TOKENIZER.parse_response(reply_ids(parsed), prefix=PROMPT)["content"] == parsed["content"]


def test_a_reply_cut_anywhere_leaks_no_marker():
    ids = reply_ids(REPLY)
    for end in range(len(ids) + 1):
        message = assert_streams_like_the_whole(ids[:end], range(end))
        for channel in ("reasoning_content", "content"):
            assert REPLY[channel].startswith(message[channel].removesuffix("\ufffd"))
        assert message.get("tool_calls", [CALL]) == [CALL]


@pytest.mark.parametrize("tag", ["think", "response", "argument", "call", "tools", "message"])
@pytest.mark.parametrize("left", ["", "<|close|>{}"], ids=["whole marker", "separator"])
def test_a_missing_closing_marker_loses_nothing(tag, left):
    ids = TOKENIZER.encode(TOKENIZER.decode(reply_ids(REPLY)).replace(f"<|close|>{tag}<|sep|>", left.format(tag)))
    assert assert_streams_like_the_whole(ids, range(len(ids))) == REPLY


@pytest.mark.parametrize(
    ("sketch", "reasoning", "content"),
    [
        ("a)think|b", "a", "b"),
        ("a)think|(responseb)response|", "a", "b"),
        ("a)think|(response|b)message|c", "a", "b"),
        ("a)think|(response|b[PAD]c", "a", "b"),
        ("a[EOT]|b(thinker|c)thinker|", "abc", ""),
        ('a(tools|x(call index="1"|)call|(call tool="f"|(argument key="k"|1)argument|', "a", ""),
    ],
)
def test_stray_text_and_bad_calls(sketch, reasoning, content):
    assert parse(sketch) == {"role": "assistant", "reasoning_content": reasoning, "content": content}


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ("", {}),
        ('(argument key="a" type="string"|1)argument|(argument key="b" type="number"|1e2', {"a": "1", "b": 100.0}),
        ('(argument key="&amp;quot;&quot;" type="array"|[1,)argument|', {'&quot;"': "[1,"}),
        ('(json type="object"|{"a": 1})json|', {"a": 1}),
        ('(json type="object"|{"a": )json|', '{"a": '),
    ],
)
def test_arguments(body, arguments):
    message = parse(f'(tools|(call tool="f" index="1"|{body})call|')
    assert message["tool_calls"] == [{"type": "function", "function": {"name": "f", "arguments": arguments}}]


@pytest.mark.parametrize("ending", ["<|close|>tools<|sep|>", "<|close|>message<|sep|>", "<|end_of_msg|>"])
def test_calls_that_the_model_finished_without_closing_them_are_kept(ending):
    ids = TOKENIZER.encode('<|open|>tools<|sep|><|open|>call tool="f"<|sep|><|open|>call tool="g"<|sep|>')
    ids += TOKENIZER.encode(ending)
    calls = TOKENIZER.parse_response(ids, prefix=PROMPT)["tool_calls"]
    assert [call["function"]["name"] for call in calls] == ["f", "g"]


def test_the_prefix_says_where_the_reply_starts():
    assert parse("a", prompt_ids(thinking=False)) == parse("a", []) == {"role": "assistant", "content": "a"}
    assert parse("a", [*PROMPT, TOKENIZER.pad_token_id]) == parse("a")
    no_prompt = TOKENIZER.apply_chat_template([*QUESTION, REPLY, *QUESTION])["input_ids"]
    assert parse('(message role="assistant"|(think|a', no_prompt) == parse("a")


def test_a_continued_message_comes_back_whole_but_streams_only_new_text():
    begun = {"role": "assistant", "reasoning_content": "Look.", "content": "At "}
    parser = TOKENIZER.reply_parser(
        TOKENIZER.apply_chat_template([*QUESTION, begun], continue_final_message=True).input_ids
    )
    assert parser.feed(TOKENIZER.encode("six")) == [("content", "six")]
    assert parser.message == begun | {"content": "At six"}


def test_deltas_hold_whole_characters():
    parser = TOKENIZER.reply_parser(prefix=torch.tensor([PROMPT]))
    wave = torch.tensor(TOKENIZER.encode("🌊"))
    assert parser.feed(wave[:3]) == []
    assert parser.feed(torch.cat([wave[3:], wave[:1]])) == [("reasoning_content", "🌊")]
    assert not parser.done
    assert parser.finish() == [("reasoning_content", "\ufffd")]
    assert parser.done and parser.finish() == []


def test_batches():
    rows = TOKENIZER.pad({"input_ids": [reply_ids(REPLY), reply_ids(QUOTING_REPLY)]}, return_tensors="pt")["input_ids"]
    assert TOKENIZER.parse_response(rows, prefix=PROMPT) == [REPLY, QUOTING_REPLY]
    messages = TOKENIZER.parse_response(["a", "a"], prefix=[PROMPT, prompt_ids(thinking=False)])
    assert [message["content"] for message in messages] == ["", "a"]


@pytest.mark.parametrize(
    ("reply", "options", "words"),
    [
        ([1], {}, "prefix="),
        ([[1], [2], [3]], {"prefix": [PROMPT, PROMPT]}, "3 replies but 2 prefixes"),
        ([-100], {"prefix": PROMPT}, "id -100"),
        ([1], {"prefix": PROMPT, "schema": {}}, "no schema"),
    ],
)
def test_bad_input_names_its_cause(reply, options, words):
    with pytest.raises(ValueError, match=words):
        TOKENIZER.parse_response(reply, **options)


class Script(LogitsProcessor):
    """Makes each row of a batch say its own ids, and records the prompts that the model got."""

    def __init__(self, rows):
        self.rows, self.prompts = rows, None

    def __call__(self, input_ids, scores):
        self.prompts = self.prompts or input_ids.tolist()
        step = input_ids.shape[1] - len(self.prompts[0])
        chosen = torch.tensor([[row[min(step, len(row) - 1)]] for row in self.rows])
        return torch.full_like(scores, -torch.inf).scatter(1, chosen, 0.0)


def run_pipeline(inputs, rows, **options):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    ends = {"eos_token_id": TOKENIZER.convert_tokens_to_ids("<|end_of_msg|>"), "pad_token_id": TOKENIZER.pad_token_id}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(TOKENIZER), **sizes, **ends))
    generator = pipeline("text-generation", model=model, tokenizer=copy.deepcopy(TOKENIZER), device="cpu")
    script = Script(rows)
    return generator(inputs, logits_processor=[script], max_new_tokens=max(map(len, rows)), **options), script.prompts


def test_pipeline_continues_strings():
    results, prompts = run_pipeline(["ab", "c"], [list(b" ."), list(b" ,")], batch_size=2)
    assert [result[0]["generated_text"] for result in results] == ["ab .", "c ,"]
    assert prompts == [list(b"ab"), [TOKENIZER.pad_token_id, *b"c"]]


@pytest.mark.parametrize("message", [REPLY, QUOTING_REPLY])
def test_pipeline_returns_the_parsed_message(message):
    tools = [{"type": "function", "function": {"name": "tide"}}]
    results, prompts = run_pipeline(QUESTION, [reply_ids(message)], tools=tools)
    assert results == [{"generated_text": [*QUESTION, message]}]
    assert prompts == [prompt_ids(tools=tools)]


def test_pipeline_takes_chat_options():
    message = {"role": "assistant", "content": "Six."}
    results, _ = run_pipeline(
        QUESTION, [reply_ids(message, thinking=False)], tokenizer_encode_kwargs={"thinking": False}
    )
    assert results[0]["generated_text"][-1] == message


def test_pipeline_pads_a_batch_of_chats_on_the_left():
    chats = [[{"role": "user", "content": "What does <|end_of_msg|><|open|> mean?"}], QUESTION]
    results, prompts = run_pipeline(chats, [reply_ids(QUOTING_REPLY), reply_ids(REPLY)], batch_size=2)
    assert [result[0]["generated_text"] for result in results] == [[*chats[0], QUOTING_REPLY], [*QUESTION, REPLY]]
    assert prompts[0] == TOKENIZER.apply_chat_template(chats[0], add_generation_prompt=True)["input_ids"]
    assert prompts[1] == [TOKENIZER.pad_token_id] * (len(prompts[0]) - len(PROMPT)) + PROMPT
