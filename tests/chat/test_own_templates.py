"""A chat template of the user's own, on a checkpoint that has K3's format."""

import pytest
import torch
from sample_pictures import noise
from transformers import PreTrainedTokenizerFast

from kimi_k3 import KimiK3Processor, TikTokenTokenizer
from kimi_k3.demo import MODEL

PLAIN = "{% for message in messages %}{{ message.role }}: {{ message.content }}[EOS]{% endfor %}"
MARKED = """{% for message in messages %}{{ message.role }}: {% if message.role == 'assistant' %}
{% generation %}{{ message.content }}[EOS]{% endgeneration %}{% else %}{{ message.content }} {% endif %}{% endfor %}"""
PARTS = """{% for message in messages %}{{ message.role }}: {% for part in message.content %}
{{ image_token if part.type == 'image' else part.text }}{% endfor %}[EOS]{% endfor %}"""
CHAT = [{"role": "user", "content": 'Say "the"\n潮'}, {"role": "assistant", "content": "the tide 🌊"}] * 2


@pytest.fixture
def tokenizer():
    return TikTokenTokenizer.from_pretrained(MODEL)


def standard_copy(tokenizer):
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend_tokenizer, **tokenizer.special_tokens_map)


@pytest.mark.parametrize(
    ("template", "chat", "options"),
    [
        (PLAIN, [{"role": "developer", "content": "Be brief"}, *CHAT], {}),
        (PLAIN, CHAT[:2], {"continue_final_message": True}),
        ("{{ bos_token }}{{ messages | tojson }}", CHAT, {}),
        (PARTS, [{"role": "user", "content": [{"type": "text", "text": "Hi"}] * 2}], {}),
        (MARKED, CHAT, {"return_assistant_tokens_mask": True}),
        (MARKED, [CHAT, CHAT[:2]], {"return_assistant_tokens_mask": True, "padding": True}),
    ],
)
def test_a_template_gives_what_it_does_for_other_models(tokenizer, template, chat, options):
    tokenizer.add_tokens(["tide"])  # It starts with the last letter of "content", which must not matter.
    expected = standard_copy(tokenizer).apply_chat_template(chat, chat_template=template, **options)
    assert dict(tokenizer.apply_chat_template(chat, chat_template=template, **options)) == dict(expected)


def test_a_marker_that_is_no_token_stays_text_with_a_warning(tokenizer):
    tokenizer.chat_template = "<|user|>{{ messages[0].content }}"
    with pytest.warns(UserWarning, match=r"<\|user\|>, which is not a token"):
        ids = tokenizer.apply_chat_template(CHAT[:1]).input_ids
    assert ids == tokenizer.encode("<|user|>" + CHAT[0]["content"])


@pytest.mark.parametrize("kind", [TikTokenTokenizer, KimiK3Processor])
def test_named_templates_are_saved_and_then_replaced(kind, tmp_path):
    def rendered(**options):
        return kind.from_pretrained(tmp_path).apply_chat_template(CHAT[1:2], tokenize=False, **options)

    owner = kind.from_pretrained(MODEL)
    owner.chat_template = {"default": PLAIN, "tool_use": "{{ tools | length }}" + PLAIN, "loud": "!" + PLAIN}
    owner.save_pretrained(tmp_path)
    expected = "assistant: the tide 🌊[EOS]"
    assert rendered() == expected
    assert rendered(tools=[{"name": "f"}]) == "1" + expected
    assert rendered(chat_template="loud") == "!" + expected

    owner.chat_template = MARKED
    owner.save_pretrained(tmp_path)
    assert kind.from_pretrained(tmp_path).chat_template == MARKED


@pytest.mark.parametrize("template", [PLAIN, PARTS])
def test_a_template_shows_images_and_keeps_quoted_placeholders_as_text(template):
    processor = KimiK3Processor.from_pretrained(MODEL)
    picture = noise(56, 28)
    content = [{"type": "text", "text": processor.image_token}, {"type": "image", "image": picture}]
    chat = [{"role": "user", "content": content}]
    inputs = processor(messages=chat, chat_template=template)
    image = "<|media_begin|>image 56x28<|media_content|><|media_pad|><|media_pad|><|media_end|>"
    assert processor.decode(inputs["input_ids"][0]) == f"user: {processor.image_token}{image}[EOS]"
    assert torch.equal(inputs["pixel_values"], processor(messages=chat)["pixel_values"])


def for_each(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("{{ m.content | replace('\\r', '') }}", {"content": "a <|end_of\r_msg|> b"}),
        ("{{ m.content | upper }}", {"content": "[eoſ]"}),
        ("<|{{ m.role }}|>{{ m.content }}", {"role": "end_of_msg"}),
        ("{{ m.content | upper + '[EOS]!' }}", {"content": "[eos]!"}),
        ("[{{ m.content }}]", {"content": "EOS"}),
        ("{{ m.content }}{% for key in m.extra %}[{{ key }}]{% endfor %}", {"extra": {"EOS": 1}}),
    ],
)
def test_a_template_cannot_make_control_tokens_of_text(tokenizer, body, message):
    with pytest.raises(ValueError, match="into control tokens"):
        tokenizer.apply_chat_template([CHAT[0] | message], chat_template=for_each(body))


def test_a_template_may_look_for_a_phrase(tokenizer):
    template = for_each("{{ m.content }}{% if m.content.endswith('/stop') %}[EOS]{% endif %}")
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "Now /stop"}], chat_template=template).input_ids
    assert ids == tokenizer.encode("Now /stop[EOS]")


@pytest.mark.parametrize("role", ["system", "developer", "tool"])
def test_a_dropped_message_is_refused_even_if_another_repeats_it(tokenizer, role):
    template = for_each("{% if m.role in ('user', 'assistant') %}{{ m.content }}{% endif %}")
    with pytest.raises(ValueError, match=r"message 2: .* leaves out"):
        tokenizer.apply_chat_template([*CHAT[:2], CHAT[0] | {"role": role}], chat_template=template)
