"""A checkpoint's own Jinja chat template, such as Kimi-Linear's: reading it, and turning a chat into segments with it.

A template gives one string, in which a control token that a message quotes looks like a real one. So a chat that
quotes one is rendered a second time, with a guard character inside each quotation. What is still spelled whole in that
string is the template's own.
"""

import functools
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from .chat_format import CLOSE, END_OF_MESSAGE, OPEN, SEP, Segment, image_parts, render_content, render_prompt
from .messages import Message, read_reasoning
from .options import ALIASES, ChatOptions
from .settings_files import read_settings, read_text
from .splitting import compile_token_pattern

TEMPLATE_FILE = "chat_template.jinja"
JSON_TEMPLATE_FILE = "chat_template.json"  # Older processors saved their template under this name.
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
K3_MARKERS = (OPEN, CLOSE, SEP, END_OF_MESSAGE)
# K3's format is built in, but TRL looks for these Jinja tags before it asks for `assistant_masks`.
STUB_TEMPLATE = "{% generation %}{% endgeneration %}{{ raise_exception('Use the tokenizer.apply_chat_template') }}"

_MARKER = re.compile(r"<\|\w+\|>")  # Text of this shape in a template is meant to be a control token.
_JINJA_CODE = re.compile(r"\{\{.*?\}\}|\{%.*?%\}", re.DOTALL)
_FIRST_PRIVATE_CHARACTER = 0xE000
_PROBE_QUESTION = {"role": "user", "content": "A question"}
_PROBE_ANSWER = {"role": "assistant", "content": "An answer"}
_PROBE_SYSTEM = {"role": "system", "content": "A rule"}
_PROBE_TOOL = {"function": {"name": "f"}, "type": "function"}
# A copy of K3's format must give the built-in prompt for each of these chats, with these options.
_PROBES: list[tuple[list[Message], dict[str, Any]]] = [
    ([_PROBE_QUESTION], {}),
    ([_PROBE_QUESTION], {"thinking": False}),
    ([_PROBE_QUESTION], {"tools": [_PROBE_TOOL]}),
    ([_PROBE_SYSTEM, _PROBE_QUESTION, _PROBE_ANSWER | {"reasoning_content": "A thought"}, _PROBE_QUESTION], {}),
]


def read_template(path: Path) -> str:
    """Read a template from a `.jinja` file or from chat_template.json."""
    template = read_settings(path).get("chat_template") if path.suffix == ".json" else read_text(path)
    return check_template(template, path)


def check_template(template: object, path: Path) -> str:
    """Return a template that came from this file, or raise unless it is valid Jinja."""
    if not isinstance(template, str) or not template.strip():
        raise ValueError(f"{path} holds no chat template")
    try:
        render_jinja_template([], chat_template=template)
    except Exception as error:
        raise ValueError(f"{path} holds a chat template that is not valid Jinja: {error}") from error
    return template


def writes_k3_markers(template: str) -> bool:
    return template == STUB_TEMPLATE or all(marker in template for marker in K3_MARKERS)


@functools.lru_cache(maxsize=16)
def is_k3_format(template: str) -> bool:
    """Tell whether a stored template only stands for the built-in format, as a third party's copy of it does."""
    if template == STUB_TEMPLATE:
        return True
    for messages, options in _PROBES:
        segments = render_prompt(messages, ChatOptions(add_generation_prompt=True, **options))
        aliases = {alias: options[name] for alias, name in ALIASES.items() if name in options}
        try:
            text = _render(template, messages, {"add_generation_prompt": True, **options, **aliases})
        except ValueError:  # The built-in format takes this chat, so a template that refuses it is another.
            return False
        if text != "".join(segment.text for segment in segments):
            return False
    return True


def adopt_templates(stored: str | dict[str, str] | None) -> str | dict[str, str] | None:
    """Return a checkpoint's own templates, or the stub if they are only copies of the built-in format."""
    if not stored:
        return None
    if isinstance(stored, str):
        template = stored.removeprefix("\ufeff")  # transformers leaves a file's byte order mark in its template.
        return STUB_TEMPLATE if is_k3_format(template) else template
    templates = {name: template.removeprefix("\ufeff") for name, template in stored.items()}
    return STUB_TEMPLATE if all(map(is_k3_format, templates.values())) else templates


class JinjaFormat:
    """The chat format that a template describes. It refuses a chat of which the template would drop a part.

    Args:
        template: The Jinja source.
        added_tokens: The spellings that the tokenizer matches whole.
        variables: What every rendering gets, such as `bos_token`.
    """

    def __init__(self, template: str, added_tokens: Collection[str], variables: Mapping[str, Any]) -> None:
        self.template = template
        self.variables = variables
        self.token_pattern = compile_token_pattern(added_tokens)
        self.quotation_pattern = re.compile(f"{self.token_pattern.pattern}|{_MARKER.pattern}")
        self.token_starts = tuple({token[:end] for token in added_tokens for end in range(1, len(token))})
        self.names = set(re.findall(r"\w+", " ".join(_JINJA_CODE.findall(template))))

    def render_prompt(self, messages: Sequence[Message], keywords: Mapping[str, Any]) -> list[Segment]:
        """Return the whole prompt for one conversation. `keywords` are those of `apply_chat_template`."""
        if image_parts(messages):
            raise ValueError("images need Kimi-K3's chat format, and this checkpoint has a chat template of its own")
        chat = [self._read_message(message, index) for index, message in enumerate(messages)]
        options = self._read_options(keywords)
        text = _render(self.template, chat, {**self.variables, **options})
        for index, message in enumerate(chat):
            if message["role"] in ("system", "user") and message["content"].strip() not in text:
                raise ValueError(f"message {index}: this checkpoint's chat template leaves out its content")

        guard = next(chr(code) for code in itertools.count(_FIRST_PRIVATE_CHARACTER) if chr(code) not in text)
        guarded_chat, guarded_options = self._guard([chat, options], guard)
        guarded_text = text
        if guarded_chat != chat or guarded_options != options:
            guarded_text = _render(self.template, guarded_chat, {**self.variables, **guarded_options})
        if guarded_text.replace(guard, "") != text:
            raise ValueError("the chat quotes a control token, which this checkpoint's chat template would act on")
        return self._split(guarded_text, guard)

    def closing_tokens(self) -> list[str]:
        """List the control tokens that the template writes after an answer."""
        try:
            text = _render(self.template, [_PROBE_QUESTION, _PROBE_ANSWER], self.variables)
        except ValueError:  # Plain text can still be continued, and a chat will report the fault.
            return []
        _, _, closing = text.partition(_PROBE_ANSWER["content"])
        return self.token_pattern.findall(closing)

    def _read_message(self, message: Message, index: int) -> dict[str, Any]:
        """Return a message with its content as one string, since some templates would print a list as Python does."""
        for key in ("tool_calls", "tools"):
            if message.get(key) and key not in self.names:
                raise ValueError(f"message {index}: this checkpoint's chat template takes no {key}")
        if read_reasoning(message) and self.names.isdisjoint(("reasoning_content", "reasoning")):
            raise ValueError(f"message {index}: this checkpoint's chat template takes no reasoning_content")
        return {**message, "content": "".join(segment.text for segment in render_content(message))}

    def _read_options(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """Return the keywords that are set, each under the name by which the template knows it."""
        synonyms = ALIASES | {name: alias for alias, name in ALIASES.items()}
        options = {}
        for name, value in keywords.items():
            if value is None or value == []:
                continue
            if name in self.names or name in ("add_generation_prompt", "continue_final_message"):
                options[name] = value
            elif synonyms.get(name) in self.names:
                options[synonyms[name]] = value
            else:
                raise ValueError(f"this checkpoint's chat template takes no {name}")
        return options

    def _guard(self, value: Any, guard: str) -> Any:
        """Copy nested data, with the guard inside each control token that a string spells, or begins at its end."""
        if isinstance(value, Mapping):
            return {self._guard(key, guard): self._guard(item, guard) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._guard(item, guard) for item in value]
        if not isinstance(value, str):
            return value
        text = self.quotation_pattern.sub(lambda match: match[0][0] + guard + match[0][1:], value)
        trimmed = text.rstrip()
        if trimmed.endswith(self.token_starts):  # The template may put the rest of the token right after it.
            return trimmed + guard + text[len(trimmed) :]
        return text

    def _split(self, guarded_text: str, guard: str) -> list[Segment]:
        segments = []
        for position, part in enumerate(self.token_pattern.split(guarded_text)):
            if position % 2 == 1:  # `split` puts the pattern's matches at the odd positions.
                segments.append(Segment(part, allows_controls=True))
                continue
            unknown = _MARKER.search(part)
            if unknown:
                raise ValueError(
                    f"this checkpoint's chat template writes {unknown[0]}, which is not a token of its vocabulary. "
                    "If the model knows Kimi-K3's chat format, remove the template"
                )
            if part:
                segments.append(Segment(part.replace(guard, "")))
        return segments


def _render(template: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
    try:
        texts, _ = render_jinja_template([list(messages)], chat_template=template, **variables)
    except Exception as error:  # A template is a program, and can raise anything.
        raise ValueError(f"this checkpoint's chat template refuses the chat: {error}") from error
    return texts[0]
