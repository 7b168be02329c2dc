"""Turning a chat into segments with a Jinja template.

A template gives one string, in which a control token that a message quotes looks like a real one. So a chat that
quotes one is rendered again, with a guard character inside each quotation. A template can also make a control token
out of other text, by editing it or by writing around it. So each chat is rendered in cipher too, and must then give
the same control tokens.
"""

import bisect
import itertools
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from .chat_format import (
    IMAGE_PLACEHOLDER,
    Segment,
    image_parts,
    insert_image_prompts,
    render_content,
)
from .cipher import ChatCipher
from .messages import Message, read_reasoning
from .options import ALIASES
from .splitting import compile_token_pattern

_MARKER = re.compile(r"<\|\w+\|>")  # Text of this shape in a template is meant to be a control token.
_JINJA_CODE = re.compile(r"\{\{.*?\}\}|\{%.*?%\}", re.DOTALL)
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_READS_PART_TEXT = re.compile(r"""\.text\b|["']text["']""")  # A template that does so takes content as a list of parts.
_FIRST_PRIVATE_CHARACTER = 0xE000
_TRACER = "7391046582"  # Digits survive a template's escaping and changes of case.
PROBE_QUESTION = {"role": "user", "content": "A question"}
PROBE_ANSWER = {"role": "assistant", "content": "An answer"}


class JinjaFormat:
    """The chat format that a template describes. It refuses a chat of which the template would drop a part.

    Args:
        template: The Jinja source.
        added_tokens: The spellings that the tokenizer matches whole.
        user_words: Those of them that are not control tokens, so that a message may use them.
        variables: What every rendering gets, such as `bos_token`.
    """

    def __init__(
        self, template: str, added_tokens: Collection[str], user_words: Collection[str], variables: Mapping[str, Any]
    ) -> None:
        self.template = template
        self.variables = {**variables, "image_token": IMAGE_PLACEHOLDER}
        self.token_pattern = compile_token_pattern([*added_tokens, IMAGE_PLACEHOLDER])
        controls = [token for token in (*added_tokens, IMAGE_PLACEHOLDER) if token not in user_words]
        self.quotation_pattern = re.compile(f"{compile_token_pattern(controls).pattern}|{_MARKER.pattern}")
        self.token_starts = tuple({token[:end] for token in controls for end in range(1, len(token))})
        code = " ".join(_JINJA_CODE.findall(template))
        self.names = set(re.findall(r"\w+", code))
        self.controls = frozenset(controls)
        self.cipher = ChatCipher(code, self.names, controls)
        self.takes_parts = _READS_PART_TEXT.search(code) is not None

    def render_prompt(
        self, messages: Sequence[Message], keywords: Mapping[str, Any], marks_generated: bool = False
    ) -> list[Segment]:
        """Return the whole prompt for one conversation. `keywords` are those of `apply_chat_template`."""
        if marks_generated and not _GENERATION_TAG.search(self.template):
            raise ValueError("assistant masks need {% generation %} and {% endgeneration %} in the chat template")
        chat = [self._read_message(message, index) for index, message in enumerate(messages)]
        options = self._read_options({name: value for name, value in keywords.items() if name != "image_prompts"})
        text, generated_spans = self._render_chat(chat, options, marks_generated)
        self._check_content_is_used(chat, options, text)

        guard = next(chr(code) for code in itertools.count(_FIRST_PRIVATE_CHARACTER) if chr(code) not in text)
        guarded_chat, guarded_options = self._guard([chat, options], guard)
        guarded_text = text
        if guarded_chat != chat or guarded_options != options:
            guarded_text, _ = self._render_chat(guarded_chat, guarded_options)
        if guarded_text.replace(guard, "") != text:
            raise ValueError("the chat quotes a control token, which this checkpoint's chat template would act on")
        ciphered_text, _ = self._render_chat(*self.cipher.apply(guarded_chat, guarded_options))
        if self._find_controls(ciphered_text) != self._find_controls(guarded_text):
            raise ValueError("this checkpoint's chat template would turn the chat's text or roles into control tokens")

        segments = _mark_generated(self._split(guarded_text, guard), generated_spans)
        _check_images(messages, segments)
        image_prompts = keywords.get("image_prompts")
        return segments if image_prompts is None else insert_image_prompts(segments, image_prompts)

    def _render_chat(
        self, chat: Sequence[Message], options: Mapping[str, Any], marks_generated: bool = False
    ) -> tuple[str, list[tuple[int, int]]]:
        if not self.takes_parts:  # Such a template would print a list as Python does.
            chat = [{**message, "content": _content_text(message)} for message in chat]
        return render_template(self.template, chat, {**self.variables, **options}, marks_generated)

    def _find_controls(self, text: str) -> list[str]:
        return [token for token in self.token_pattern.findall(text) if token in self.controls]

    def _check_content_is_used(self, chat: Sequence[Message], options: Mapping[str, Any], text: str) -> None:
        """Refuse a chat of which a message is dropped. Only the assistant's earlier turns are the template's to cut."""
        traced = {
            index: _prepend(f"{_TRACER}{index}{_TRACER}", message)
            for index, message in enumerate(chat)
            if message["role"] != "assistant"
            and any(segment.text.strip() for segment in render_content(message) if not segment.is_image)
        }

        def render_traced(messages: Mapping[int, Message]) -> str | None:
            try:
                return self._render_chat([messages.get(index, each) for index, each in enumerate(chat)], options)[0]
            except ValueError:  # A template that objects to the tracer has read the content.
                return None

        shown = set(re.findall(rf"{_TRACER}(\d+?){_TRACER}", render_traced(traced) or ""))
        for index, message in traced.items():
            # The template may have reworded the content, in which case other content gives another prompt.
            if str(index) not in shown and render_traced({index: message}) == text:
                raise ValueError(f"message {index}: this checkpoint's chat template leaves out its content")

    def closing_tokens(self) -> list[str]:
        """List the control tokens that the template writes after an answer."""
        try:
            text, _ = self._render_chat([PROBE_QUESTION, PROBE_ANSWER], {})
        except ValueError:  # Plain text can still be continued, and a chat will report the fault.
            return []
        _, _, closing = text.partition(PROBE_ANSWER["content"])
        return self.token_pattern.findall(closing)

    def _read_message(self, message: Message, index: int) -> dict[str, Any]:
        """Return a message whose content is a string, or a list of parts that hold only their type and their text."""
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise ValueError(f"message {index} must be a dict with a role")
        for key in ("tool_calls", "tools"):
            if message.get(key) and key not in self.names:
                raise ValueError(f"message {index}: this checkpoint's chat template takes no {key}")
        if read_reasoning(message) and self.names.isdisjoint(("reasoning_content", "reasoning")):
            raise ValueError(f"message {index}: this checkpoint's chat template takes no reasoning_content")
        if not isinstance(message.get("content"), list | tuple):
            return {**message, "content": _content_text(message)}
        parts = [
            {"type": "image"} if segment.is_image else {"type": "text", "text": segment.text}
            for segment in render_content(message)
        ]
        return {**message, "content": parts}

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
            if part == IMAGE_PLACEHOLDER:
                segments.append(Segment(part, is_image=True))
                continue
            if position % 2 == 1:  # `split` puts the pattern's matches at the odd positions.
                segments.append(Segment(part, allows_controls=True))
                continue
            for unknown in _MARKER.findall(part):
                warnings.warn(
                    f"The chat template writes {unknown}, which is not a token of the vocabulary, and so stays text. "
                    "If the model knows only Kimi-K3's chat format, remove the template",
                    stacklevel=1,
                )
            if part:
                segments.append(Segment(part.replace(guard, "")))
        return segments


def _content_text(message: Message) -> str:
    return "".join(segment.text for segment in render_content(message))


def _prepend(text: str, message: Message) -> Message:
    """Copy a message, with this text in front of each of its own texts."""
    content = message["content"]
    if isinstance(content, str):
        return {**message, "content": text + content}
    parts = [{**part, "text": text + part["text"]} if "text" in part else part for part in content]
    return {**message, "content": parts}


def _mark_generated(segments: Sequence[Segment], spans: Sequence[tuple[int, int]]) -> list[Segment]:
    """Hand each segment its share of the spans that the model writes, which count the whole prompt's characters."""
    starts = [0, *itertools.accumulate(len(segment.text) for segment in segments)]
    shares: list[list[tuple[int, int]]] = [[] for _ in segments]
    for left, right in spans:
        if left >= right:
            continue
        stop = min(bisect.bisect_left(starts, right), len(segments))
        for index in range(bisect.bisect_right(starts, left) - 1, stop):
            shares[index].append((left - starts[index], right - starts[index]))
    return [segment._replace(generated_spans=tuple(share)) for segment, share in zip(segments, shares, strict=True)]


def _check_images(messages: Sequence[Message], segments: Sequence[Segment]) -> None:
    positions = [image.position for image in image_parts(messages)]
    if sum(segment.is_image for segment in segments) != len(positions):
        raise ValueError("images need a chat template that writes {{ image_token }} once for each of them")
    if positions != sorted(positions):
        raise ValueError("with a chat template, tool results that hold images must be in the order of their calls")


def render_template(
    template: str, messages: Sequence[Message], variables: Mapping[str, Any], marks_generated: bool = False
) -> tuple[str, list[tuple[int, int]]]:
    """Return the prompt's text and, if asked, the spans that lie between `{% generation %}` tags."""
    try:
        texts, spans = render_jinja_template(
            [list(messages)], chat_template=template, return_assistant_tokens_mask=marks_generated, **variables
        )
    except Exception as error:  # A template is a program, and can raise anything.
        raise ValueError(f"this checkpoint's chat template refuses the chat: {error}") from error
    return texts[0], spans[0] if marks_generated else []
