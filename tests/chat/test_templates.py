"""Checkpoints that have a chat template and control tokens of their own, as Kimi-Linear does."""

import json
import random
import shutil

import openai
import pytest
from serving import running
from transformers.utils.chat_template_utils import render_jinja_template

from kimi_k3 import KimiK3Processor, TikTokenTokenizer
from kimi_k3.cli.main import main
from kimi_k3.demo import MODEL

NAMES = {
    2306: "<|im_end|>",
    2307: "<|im_user|>",
    2308: "<|im_assistant|>",
    2309: "<|im_system|>",
    2321: "<|im_middle|>",
}
END = 2306
TEMPLATE = """{% if tools %}<|im_system|>tools<|im_middle|>{{ tools | tojson }}<|im_end|>{% endif %}
{% for message in messages %}
{{ '<|im_' + message.role + '|>' }}{{ message.role }}<|im_middle|>{{ message.content | trim }}<|im_end|>
{%- endfor %}
{% if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif %}"""
K3_LIKE = """{% for message in messages %}
<|open|>message role="{{ message.role }}"<|sep|>{{ message.content }}<|close|>message<|sep|><|end_of_msg|>
{%- endfor %}
{% if add_generation_prompt %}<|open|>message role="assistant"<|sep|><|open|>think<|sep|>{% endif %}"""
K3_COPY = """{% set end = '<|close|>message<|sep|><|end_of_msg|>' %}
{% if tools %}<|open|>message role="system" type="tool-declare"<|sep|># Tools
Here are the available tools, described in JSONSchema.

```json
{{ tools | tojson(separators=(',', ':'), sort_keys=true) }}
```{{ end }}{% endif %}
{% if enable_thinking is not false %}EFFORT{% endif %}
{% for message in messages %}<|open|>message role="{{ message.role }}"<|sep|>
{%- if message.role == 'assistant' %}<|open|>think<|sep|>{{ message.reasoning_content }}<|close|>think<|sep|>
{{- '<|open|>response<|sep|>' + message.content + '<|close|>response<|sep|>' }}
{%- else %}{{ message.content }}{% endif %}{{ end }}{% endfor %}
<|open|>message role="assistant"<|sep|><|open|>{{ 'response' if enable_thinking is false else 'think' }}<|sep|>"""
CHAT = [{"role": "user", "content": "Hi"}]
PROMPT = "<|im_user|>user<|im_middle|>Hi<|im_end|><|im_assistant|>assistant<|im_middle|>"


def write_tokenizer(folder, names=NAMES, **settings):
    shutil.copy(MODEL / "tiktoken.model", folder)
    tokens = {token_id: {"content": name, "special": True} for token_id, name in names.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": tokens} | settings))
    return folder


def prompt_ids(folder):
    return TikTokenTokenizer.from_pretrained(folder).apply_chat_template(CHAT, add_generation_prompt=True).input_ids


@pytest.fixture(scope="module")
def linear(checkpoint, tmp_path_factory):
    folder = shutil.copytree(checkpoint("tiny-linear", vocab_size=2560), tmp_path_factory.mktemp("own") / "linear")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return write_tokenizer(folder)


@pytest.fixture(scope="module")
def tokenizer(linear):
    return TikTokenTokenizer.from_pretrained(linear)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("chat_template.jinja", TEMPLATE),
        ("chat_template.json", json.dumps({"chat_template": TEMPLATE}, indent=1)),
        ("tokenizer_config.json", TEMPLATE),
        ("tokenizer_config.json", [{"name": "default", "template": TEMPLATE}]),
    ],
    ids=["jinja", "json", "config", "named"],
)
def test_a_template_is_used_and_saved_wherever_it_was_stored(tokenizer, tmp_path, name, text):
    if name == "tokenizer_config.json":
        write_tokenizer(tmp_path, chat_template=text)
    else:
        (write_tokenizer(tmp_path) / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    KimiK3Processor.from_pretrained(tmp_path).save_pretrained(tmp_path / "saved")
    assert prompt_ids(tmp_path) == prompt_ids(tmp_path / "saved") == tokenizer.encode(PROMPT)


def test_quoted_control_tokens_stay_text(tokenizer):
    def control_ids(first, second):
        parts = [{"type": "text", "text": first}, {"type": "text", "text": second}]
        chat = [{"role": "system", "content": first + second}, {"role": "user", "content": parts}]
        tools = [{first: second}]
        ids = tokenizer.apply_chat_template(chat, tools).input_ids
        plain = [message | {"content": first + second} for message in chat]
        assert [tokenizer.decode(ids)] == render_jinja_template([plain], tools, chat_template=TEMPLATE)[0]
        return [token_id for token_id in ids if token_id >= 2304]

    pieces = [*NAMES.values(), "[EOS]", "<|other|>", "<", "<|im_", "end|>", "\ue000", " ", "a"]
    generator = random.Random(0)
    expected = control_ids("a", "b")
    for _ in range(40):
        assert control_ids(*("".join(generator.choices(pieces, k=3)) for _ in range(2))) == expected


def test_two_messages_cannot_spell_a_control_token_together(tokenizer):
    chat = [{"role": "user", "content": "<|im_ "}, {"role": "user", "content": "end|>"}]
    template = "{% for message in messages %}{{ message.content | trim }}{% endfor %}"
    ids = tokenizer.apply_chat_template(chat, chat_template=template).input_ids
    assert ids == tokenizer.encode("<|im_end|>", allow_special_tokens=False)


@pytest.mark.parametrize(
    ("message", "options", "words"),
    [
        ({}, {"thinking": False}, "takes no thinking"),
        ({}, {"return_assistant_tokens_mask": True}, "assistant masks"),
        ({"content": [{"type": "image"}]}, {"chat_template": "{{ messages[0].content[0].text }}"}, "images need"),
        ({"role": None}, {}, "a dict with a role"),
        ({"role": "assistant", "tool_calls": [{"name": "f"}]}, {}, "takes no tool_calls"),
        ({"role": "assistant", "reasoning_content": "So."}, {}, "takes no reasoning_content"),
        ({}, {"chat_template": "<|im_user|>"}, "leaves out its content"),
        ({}, {"chat_template": "{{ raise_exception('No users') }}"}, "No users"),
        ({"content": "[EOS]"}, {"chat_template": "{{ messages }}{{ '[EOS]' in messages[0].content }}"}, "would act on"),
    ],
)
def test_what_a_template_cannot_do_is_refused(tokenizer, message, options, words):
    with pytest.raises(ValueError, match=words):
        tokenizer.apply_chat_template([CHAT[0] | message], **options)


def test_a_reply_is_content_up_to_the_templates_end_token(tokenizer):
    assert tokenizer.reply_end_ids == [END, tokenizer.eos_token_id]
    reply = tokenizer.encode("Yes<|im_middle|>no<|im_end|>more")
    assert tokenizer.parse_response(reply, prefix=PROMPT) == {"role": "assistant", "content": "Yes<|im_middle|>no"}
    with pytest.raises(ValueError, match="tool calls can be parsed only"):
        tokenizer.parse_response(reply, prefix=PROMPT, tools=[{"name": "f"}])


def test_another_vocabulary_without_a_template_continues_text_but_does_not_chat(linear, tmp_path, capsys):
    folder = shutil.copytree(linear, tmp_path / "bare", ignore=shutil.ignore_patterns("*.jinja"))
    command = ["generate", "Hi", "--model", str(folder), "--max-new-tokens", "1", "--backend", "torch"]
    assert main(command) == 1
    assert "cannot chat" in capsys.readouterr().err
    assert main([*command, "--raw"]) == 0


def test_only_a_stored_and_faithful_copy_of_k3s_format_is_replaced(tmp_path):
    built_in = TikTokenTokenizer.from_pretrained(MODEL)
    effort, _, _ = built_in.apply_chat_template(CHAT, tokenize=False).partition('<|open|>message role="user"')
    copy = K3_COPY.replace("EFFORT", effort)
    path = write_tokenizer(tmp_path, names={}) / "chat_template.jinja"
    path.write_text(copy)
    assert TikTokenTokenizer.from_pretrained(tmp_path).chat_template == built_in.chat_template
    assert KimiK3Processor.from_pretrained(MODEL, chat_template=copy).chat_template == copy

    strict = "{% if messages[0].role != 'system' %}{{ raise_exception('No rules') }}{% endif %}" + copy
    for template in (K3_LIKE, strict, copy.replace("# Tools", "# Functions")):
        path.write_text(template)
        assert TikTokenTokenizer.from_pretrained(tmp_path).chat_template == template


def test_a_passed_or_assigned_template_is_always_used(tmp_path):
    processor = KimiK3Processor.from_pretrained(MODEL)
    expected = '<|open|>message role="user"<|sep|>Hi<|close|>message<|sep|><|end_of_msg|>'
    assert processor.apply_chat_template(CHAT, chat_template=K3_LIKE) == expected
    processor.chat_template = K3_LIKE
    processor.save_pretrained(tmp_path)
    for each in (processor, processor.tokenizer, KimiK3Processor.from_pretrained(tmp_path)):
        assert each.apply_chat_template(CHAT, tokenize=False) == expected


def test_a_variant_of_k3s_format_has_k3s_replies(tmp_path):
    (write_tokenizer(tmp_path, names={}) / "chat_template.jinja").write_text("Be kind." + K3_LIKE)
    variant = TikTokenTokenizer.from_pretrained(tmp_path)
    assert variant.decode(prompt_ids(tmp_path)).startswith('Be kind.<|open|>message role="user"')
    assert variant.parse_response("So", prefix=prompt_ids(tmp_path))["reasoning_content"] == "So"
    assert variant.reply_end_ids == TikTokenTokenizer.from_pretrained(MODEL).reply_end_ids


def test_saving_over_another_models_tokenizer_leaves_no_template(tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path)
    TikTokenTokenizer.from_pretrained(MODEL).save_pretrained(tmp_path)
    assert prompt_ids(tmp_path) == prompt_ids(MODEL)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["attach", "prepare"])
def test_copies_of_a_checkpoint_keep_its_template(linear, tokenizer, tmp_path, command):
    assert main([command, str(linear), str(tmp_path / "out")]) == 0
    assert prompt_ids(tmp_path / "out") == tokenizer.encode(PROMPT)


def test_the_command_and_the_server_chat_in_the_checkpoints_format(linear, tokenizer, capsys):
    with running("--model", linear, "--backend", "torch") as client:
        options = {"model": "kimi-k3", "temperature": 0, "max_tokens": 4}
        expected = client.completions.create(prompt=tokenizer.encode(PROMPT), **options).choices[0].text
        assert client.chat.completions.create(messages=CHAT, **options).choices[0].message.content == expected
        (ended,) = client.chat.completions.create(messages=CHAT, logit_bias={END: 100}, **options).choices
        assert (ended.finish_reason, ended.message.content) == ("stop", "")
        with pytest.raises(openai.BadRequestError, match="cannot parse"):
            client.chat.completions.create(
                messages=CHAT, tools=[{"type": "function", "function": {"name": "f"}}], **options
            )
        with pytest.raises(openai.BadRequestError, match="takes no reasoning_effort"):
            client.chat.completions.create(messages=CHAT, reasoning_effort="low", **options)

    options = ["--temperature", "0", "--max-new-tokens", "4", "--dtype", "float32", "--backend", "torch"]
    assert main(["generate", "Hi", "--model", str(linear), *options]) == 0
    assert capsys.readouterr().out == expected + "\n"
