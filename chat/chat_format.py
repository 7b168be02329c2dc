"""The chat format: messages become segments, which the tokenizer encodes one by one.

Only segments marked `control` may become control ids, so whatever a message spells stays text.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

OPEN, CLOSE, SEP, END_OF_MESSAGE = "<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"
IMAGE_PLACEHOLDER = "<|kimi_image_placeholder|>"
ROLES = ("system", "user", "assistant", "tool")
EFFORTS = ("low", "high", "max")
_IMAGE_TYPES = ("image", "image_url")

# The model was trained on these exact words.
_TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n```json\n{}\n```"
_NEW_TOOLS = (
    "## New Tools Available\nThe system dynamically extends the toolset via lazy-loading.\n"
    "You have access to all existing and extended tools.\n"
    "Here are the specs for the extended tools.\n\n```json\n{}\n```"
)
_EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the response channel), "
    "supported values include `low`, `medium`, `high`, and `max`.\nNow the system is invoked with `thinking_effort={}`."
)
_TOOL_CHOICES = {
    "required": "The system is invoked with `tool_choice=required`.\nYou MUST call tools in the next message.",
    "none": "The system is invoked with `tool_choice=none`.\nYou MUST NOT call any tools in the next message.",
}
_FORMAT = (
    "The system is invoked with `response_format={}`.\n"
    "Your response must be raw JSON data without markdown code blocks (```json) or any additional formatting."
)
_SCHEMA = "\nThe JSON data must match the following schema:\n```json\n{}\n```"

# A JSON value's first character gives its type; every other start is a number's.
_JSON_TYPES = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}
_JSON = json.JSONDecoder(strict=False, parse_int=str)  # Numbers keep their source text, so none is too long.
_JSON_PUNCTUATION = re.compile(r"[ \t\r\n]*([{}:,])[ \t\r\n]*")

Message = Mapping[str, Any]


class Segment(NamedTuple):
    text: str
    control: bool = False  # Control spellings in the text become their ids.
    generated: bool = False  # The model writes this part, so training learns from it.


@dataclass(frozen=True)
class ChatOptions:
    tools: Sequence[Mapping[str, Any]] | None = None
    add_generation_prompt: bool = False
    continue_final_message: bool | str = False
    thinking: bool = True
    thinking_effort: str | None = "max"
    tool_choice: Any = None
    response_format: Mapping[str, Any] | str | None = None
    response_schema: Any = None
    image_prompts: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.thinking and self.thinking_effort not in (*EFFORTS, None):
            raise ValueError(f"thinking_effort must be one of {EFFORTS} or None, not {self.thinking_effort!r}")
        if self.add_generation_prompt and self.continue_final_message:
            raise ValueError("add_generation_prompt starts a message and continue_final_message extends one: pass one")
        if isinstance(self.image_prompts, str):
            raise TypeError("image_prompts must be a list with one string for each image")


class _Call(NamedTuple):
    name: str
    arguments: Any
    id: Any


_IMAGE = Segment(IMAGE_PLACEHOLDER)  # Found again by identity, so a quoted placeholder takes no image.


def chat_segments(messages: Sequence[Message], options: ChatOptions) -> list[Segment]:
    """The whole prompt for one conversation."""
    _check_roles(messages)
    turns = list(_turns(messages, options.thinking))
    ending: list[Segment] = []
    if options.continue_final_message:
        ending = _reopen_final_turn(turns, messages, options)
    elif options.add_generation_prompt:
        ending = _open("message", role="assistant") + _open("think" if options.thinking else "response")
    history = [segment for turn in turns for segment in turn]
    return _fill_images([*_opening_notes(options), *history, *_closing_notes(options), *ending], options.image_prompts)


def as_chats(conversation: Any) -> tuple[list[Any], bool]:
    """One conversation or a batch as a list, and whether it was a batch."""
    first = conversation[0] if isinstance(conversation, list | tuple) and conversation else None
    batched = isinstance(first, list | tuple) or hasattr(first, "messages")
    return [getattr(chat, "messages", chat) for chat in (conversation if batched else [conversation])], batched


def image_parts(messages: Sequence[Message]) -> list[tuple[tuple[int, int], Any]]:
    """In the order of the prompt, each with its message's index and its own."""
    _check_roles(messages)
    return [
        ((index, place), part)
        for index, message in _with_results_in_call_order(messages)
        if isinstance(message.get("content"), list | tuple) and not _declares_tools(message)
        for place, part in enumerate(message["content"])
        if isinstance(part, Mapping) and part.get("type") in _IMAGE_TYPES
    ]


def _declares_tools(message: Message) -> bool:
    return message["role"] == "system" and bool(message.get("tools"))


def escape(value: str) -> str:
    return value.replace("&", "&amp;").replace('"', "&quot;")


def unescape(value: str) -> str:
    return value.replace("&quot;", '"').replace("&amp;", "&")


def _open(tag: str, **attributes: object) -> list[Segment]:
    texts = [tag]
    for key, value in attributes.items():
        texts += [f" {key}", '="', escape(str(value)), '"']
    return [Segment(OPEN, control=True), *map(Segment, texts), Segment(SEP, control=True)]


def _close(tag: str) -> list[Segment]:
    return [Segment(CLOSE, control=True), Segment(tag), Segment(SEP, control=True)]


_MESSAGE_END = [*_close("message"), Segment(END_OF_MESSAGE, control=True)]


def _element(tag: str, body: Iterable[Segment], **attributes: object) -> list[Segment]:
    return [*_open(tag, **attributes), *body, *_close(tag)]


def _message(body: Iterable[Segment], **attributes: object) -> list[Segment]:
    return [*_open("message", **attributes), *body, *_MESSAGE_END]


def _note(kind: str, text: str) -> list[Segment]:
    return _message([Segment(text)], role="system", type=kind)


def _compact_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)


def _opening_notes(options: ChatOptions) -> Iterator[Segment]:
    if options.tools:
        yield from _note("tool-declare", _TOOLS.format(_compact_json(options.tools)))
    if options.thinking and options.thinking_effort is not None:
        yield from _note("thinking-effort", _EFFORT.format(options.thinking_effort))


def _closing_notes(options: ChatOptions) -> Iterator[Segment]:
    if isinstance(options.tool_choice, str) and options.tool_choice in _TOOL_CHOICES:
        yield from _note("tool-choice", _TOOL_CHOICES[options.tool_choice])
    request = options.response_format
    if not isinstance(request, Mapping):
        request = {"type": request}
    if request.get("type") == "json_object":
        yield from _note("response-format", _FORMAT.format("json_object"))
    elif request.get("type") == "json_schema":
        schema = _requested_schema(request) if options.response_schema is None else options.response_schema
        yield from _note("response-format", _FORMAT.format("json_schema") + _SCHEMA.format(_compact_json(schema)))


def _requested_schema(response_format: Mapping[str, Any]) -> Any:
    wrapper = response_format.get("json_schema")
    return wrapper.get("schema", wrapper.get("json_schema", wrapper)) if isinstance(wrapper, Mapping) else wrapper


def _check_roles(messages: Sequence[Message]) -> None:
    if not isinstance(messages, list | tuple):
        raise ValueError(f"a conversation must be a list of messages, not {type(messages).__name__}")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise ValueError(f"message {index} must be a dict with a role, not {type(message).__name__}")
        if message.get("role") not in ROLES:
            raise ValueError(f"message {index} has the role {message.get('role')!r}; the roles are {ROLES}")


def _turns(messages: Sequence[Message], thinking: bool) -> Iterator[list[Segment]]:
    calls: list[_Call] = []
    results_seen = 0
    for index, message in _with_results_in_call_order(messages):
        try:
            if message["role"] == "assistant":
                calls, results_seen = _calls(message), 0
                yield _assistant_turn(message, calls, thinking)
            elif message["role"] == "tool":
                results_seen += 1
                yield _tool_turn(message, calls, results_seen)
            elif _declares_tools(message):
                yield _note("tool-declare", _NEW_TOOLS.format(_compact_json(message["tools"])))
            else:
                yield _message(_content(message), **_speaker(message))
        except (TypeError, ValueError) as error:
            raise type(error)(f"message {index}: {error}") from error


def _with_results_in_call_order(messages: Sequence[Message]) -> Iterator[tuple[int, Message]]:
    """Each message with its index in the input. Tool results that all name a call are sorted and renamed."""
    calls_by_id: dict[str, tuple[int, str]] = {}
    run: list[tuple[int, Message]] = []
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            run.append((index, message))
            continue
        yield from _match_results(run, calls_by_id)
        run = []
        yield index, message
        if message["role"] == "assistant":
            last_first = reversed(list(enumerate(_calls(message))))  # Of duplicate ids, the first counts.
            calls_by_id = {str(call.id): (place, call.name) for place, call in last_first if call.id is not None}
    yield from _match_results(run, calls_by_id)


def _match_results(
    run: list[tuple[int, Message]], calls_by_id: Mapping[str, tuple[int, str]]
) -> list[tuple[int, Message]]:
    matched = []
    for index, message in run:
        call_id = message.get("id") if message.get("tool_call_id") is None else message["tool_call_id"]
        if call_id is None or str(call_id) not in calls_by_id:
            return run
        place, name = calls_by_id[str(call_id)]
        matched.append((place, index, {**message, "tool": name}))
    return [(index, message) for _, index, message in sorted(matched)]


def _speaker(message: Message) -> dict[str, object]:
    return {"role": message["role"], "name": message["name"]} if message.get("name") else {"role": message["role"]}


def _content(message: Message) -> list[Segment]:
    content = message.get("content")
    if content is None:
        return []
    if isinstance(content, list | tuple):
        return [_part(part) for part in content]
    if not isinstance(content, str):
        raise TypeError(f"content must be a string, a list of parts or None, not {type(content).__name__}")
    return [Segment(content)]


def _part(part: Any) -> Segment:
    if not isinstance(part, Mapping):
        raise TypeError(f"a content part must be a dict with a type, not {type(part).__name__}")
    if part.get("type") in _IMAGE_TYPES:
        return _IMAGE
    if part.get("type") in ("video", "video_url", "audio", "input_audio"):
        raise ValueError(f"a content part of type {part['type']!r} is not supported: Kimi-K3 takes text and images")
    if not isinstance(part.get("text"), str):
        raise ValueError(f"a content part of type {part.get('type')!r} needs a string under 'text'")
    return Segment(part["text"])


def _tool_turn(message: Message, calls: list[_Call], number: int) -> list[Segment]:
    name = message.get("tool") or message.get("name") or (calls[number - 1].name if number <= len(calls) else None)
    if not name:
        raise ValueError("this tool result answers no call of the last assistant message, and has no 'name'")
    return _message(_content(message), role="tool", tool=name, index=number)


def _assistant_turn(message: Message, calls: list[_Call], thinking: bool) -> list[Segment]:
    body = _element("think", [Segment(_reasoning(message))]) if thinking else []
    body += _element("response", _content(message))
    if calls:
        elements = (_element("call", _arguments(c.arguments), tool=c.name, index=n) for n, c in enumerate(calls, 1))
        body += _element("tools", (segment for element in elements for segment in element))
    prompted = len(_open("think"))  # The generation prompt supplies the first element's opening.
    written = [s if s is _IMAGE else Segment(s.text, s.control, True) for s in body[prompted:] + _MESSAGE_END]
    return _open("message", **_speaker(message)) + body[:prompted] + written


def _reasoning(message: Message) -> str:
    reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
    if not isinstance(reasoning, str):
        raise TypeError(f"reasoning_content must be a string, not {type(reasoning).__name__}")
    return reasoning


def _calls(message: Message) -> list[_Call]:
    calls = []
    for call in message.get("tool_calls") or ():
        function = (call.get("function") or call) if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not function.get("name"):
            raise ValueError("tool_calls must be a list of dicts, each with a 'name' in it or in its 'function'")
        calls.append(_Call(function["name"], function.get("arguments"), call.get("id")))
    return calls


def _arguments(arguments: Any) -> Iterator[Segment]:
    if arguments is None or arguments == "":
        return
    if isinstance(arguments, Mapping):
        members = [(key, json.dumps(value, ensure_ascii=False)) for key, value in arguments.items()]
    elif isinstance(arguments, str):
        try:
            members = list(_top_level_members(arguments))
        except (ValueError, RecursionError):
            yield from _element("json", [Segment(arguments)], type="object")
            return
    else:
        raise TypeError(f"a call's arguments must be a dict or a JSON string, not {type(arguments).__name__}")
    for key, source in members:
        kind = _JSON_TYPES.get(source[0], "number")
        body = _JSON.decode(source) if kind == "string" else source
        yield from _element("argument", [Segment(body)], key=key, type=kind)


def _top_level_members(text: str) -> Iterator[tuple[str, str]]:
    """Each key of a JSON object with its value's source text. Raises ValueError if `text` starts with no object."""
    mark, position = _punctuation(text, 0, "{")
    if text.startswith("}", position):
        return
    while mark != "}":
        if not text.startswith('"', position):
            raise ValueError("expected a key")
        key, position = _JSON.raw_decode(text, position)
        _, start = _punctuation(text, position, ":")
        _, end = _JSON.raw_decode(text, start)
        yield key, text[start:end]
        mark, position = _punctuation(text, end, ",}")


def _punctuation(text: str, position: int, allowed: str) -> tuple[str, int]:
    match = _JSON_PUNCTUATION.match(text, position)
    if match is None or match[1] not in allowed:
        raise ValueError(f"expected one of {allowed}")
    return match[1], match.end()


def _reopen_final_turn(turns: list[list[Segment]], messages: Sequence[Message], options: ChatOptions) -> list[Segment]:
    """Takes the last turn off `turns`, and returns it cut at the end of the field to continue."""
    if not turns:
        raise ValueError("continue_final_message needs a message to continue")
    turn, field, by_assistant = turns.pop(), options.continue_final_message, messages[-1]["role"] == "assistant"
    if field in ("reasoning_content", "reasoning"):
        if not (by_assistant and options.thinking):
            raise ValueError(f"continuing {field} needs thinking on, and a final message from the assistant")
    elif field not in (True, "content"):
        raise ValueError(f"continue_final_message must be True, 'content' or 'reasoning_content', not {field!r}")
    elif messages[-1].get("tool_calls"):
        raise ValueError("the final message has tool calls, so its content cannot be continued")
    closings = [index for index, segment in enumerate(turn) if segment.control and segment.text == CLOSE]
    after_reasoning = by_assistant and options.thinking and field in (True, "content")
    return turn[: closings[1 if after_reasoning else 0]]


def _fill_images(segments: list[Segment], prompts: Sequence[str] | None) -> list[Segment]:
    if prompts is None:
        return segments
    images = sum(segment is _IMAGE for segment in segments)
    if images != len(prompts):
        raise ValueError(f"the messages hold {images} images, but image_prompts has {len(prompts)} entries")
    remaining = iter(prompts)
    return [Segment(next(remaining), control=True) if segment is _IMAGE else segment for segment in segments]
