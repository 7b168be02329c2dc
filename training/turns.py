"""Turning the messages of a data set into those of the chat format, which would pass over whatever it does not know."""

import json
from dataclasses import dataclass
from typing import Any

from .fields import Fields
from .records import parse_field

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response"), "tool"),
}
CALL_ROLES = ("function_call", "tool_call")  # The content of such a message is the JSON of its calls.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
WEIGHT_KEYS = ("weight", "loss", "train", "training", "trainable", "is_train")
TOOL_NAME_KEYS = ("tool", "tool_name", "toolName", "function_name")
CALL_ID_KEYS = ("tool_call_id", "call_id", "tool_use_id", "toolCallId")
TEXT_PARTS = ("text", "input_text", "output_text")
REASONING_PARTS = ("thinking", "reasoning")
THINK_START = "<think>"
THINK_END = "</think>"

Message = dict[str, Any]
Content = str | list[dict[str, str]]  # The list holds text parts.


@dataclass
class Turn:
    """A message of the chat format, and whether it gets labels."""

    message: Message
    is_trained: bool


def read_turns(record: Fields, messages: list[object], think_tags: bool, is_prompt: bool = False) -> list[Turn]:
    """Read some of a record's messages. The assistant's are trained, unless they are part of a prompt."""
    turns: list[Turn] = []
    for number, value in enumerate(messages, start=1):
        try:
            add_turn(turns, record.nested(value, "each of the messages"), think_tags, is_prompt)
        except ValueError as error:
            raise ValueError(f"message {number}: {error}") from None
    return turns


def add_turn(turns: list[Turn], fields: Fields, think_tags: bool, is_prompt: bool) -> None:
    speaker = fields.take_text("role", "from")
    if speaker is None or speaker.lower() not in ROLES:
        raise ValueError(f'the role is {speaker!r}, but "messages" need one of {", ".join(ROLES)}')
    role = ROLES[speaker.lower()]
    is_trained = read_weight(fields, can_be_trained=role == "assistant" and not is_prompt)
    channel = fields.take_text("channel")
    if channel and channel != "final":
        raise ValueError(f'its "channel" is {channel!r}, not "final". Put reasoning under "reasoning_content"')
    content, reasoning = read_content(fields)
    message: Message = {"role": role, "content": content, "name": fields.take_text("name")}

    if role == "assistant":
        message["reasoning_content"] = reasoning
        if think_tags:
            move_tagged_reasoning(message)
        message["tool_calls"] = read_calls(fields, message, is_call=speaker.lower() in CALL_ROLES)
    elif reasoning:
        raise ValueError(f"only the assistant has reasoning, and this is a {role} message")
    elif role == "tool":
        message["name"] = fields.take_text(*TOOL_NAME_KEYS) or message["name"]
        message["tool_call_id"] = read_call_id(fields)
    elif role == "system":
        message["tools"] = read_tools(fields, "tools")
    if content is None and not (reasoning or message.get("tools") or message.get("tool_calls")):
        raise ValueError('it has no "content"')
    fields.check_rest(kept=message)

    turn = Turn(message, is_trained)
    if speaker.lower() in CALL_ROLES and turns and continues(turns[-1], turn):
        turns[-1].message["tool_calls"] += message["tool_calls"]
    else:
        turns.append(turn)


def continues(previous: Turn, call: Turn) -> bool:
    """Tell whether a message that holds only calls is the rest of the assistant's turn before it."""
    is_alike = previous.message["role"] == "assistant" and previous.is_trained == call.is_trained
    return is_alike and not call.message["reasoning_content"] and not call.message["name"]


def read_weight(fields: Fields, can_be_trained: bool) -> bool:
    """Tell whether a message gets labels."""
    weight = fields.take(*WEIGHT_KEYS)
    if weight is None:
        return can_be_trained
    if weight not in (0, 1):
        raise ValueError(f"a weight must be 0 or 1, not {weight!r:.60}")
    if weight == 1 and not can_be_trained:
        raise ValueError("its weight is 1, but only the assistant's turns are trained, and none in a prompt")
    return weight == 1


# Content and reasoning


def read_content(fields: Fields) -> tuple[Content | None, str]:
    """Return a message's content, and its reasoning, which may be in a field or in the first of its parts."""
    reasoning = fields.take_text(*REASONING_KEYS) or ""
    content = fields.take("content", "value")
    if isinstance(content, str | None):
        return content, reasoning
    if not isinstance(content, list):
        raise ValueError(f"the content must be a string or a list of parts, not {content!r:.60}")

    texts: list[str] = []
    thoughts = []
    for value in content:
        part = Fields(value, "a content part", set(fields.ignore_keys) - {"text", "type"})
        part_type = part.take_text("type") or "text"
        if part_type not in (*TEXT_PARTS, *REASONING_PARTS):
            raise ValueError(f"it has a part of the type {part_type!r}, but only text and reasoning can be read")
        text = part.take_text("text", part_type)
        if text is None:
            raise ValueError(f'a part of the type {part_type!r} has no "text"')
        part.check_rest()
        if part_type in TEXT_PARTS:
            texts.append(text)
        elif any(texts):
            raise ValueError("its reasoning follows some of its text, but a turn can only begin with reasoning")
        else:
            thoughts.append(text)
    return [{"type": "text", "text": text} for text in texts], only_reasoning(reasoning, "".join(thoughts))


def only_reasoning(first: str, second: str) -> str:
    if first and second and first.strip() != second.strip():
        raise ValueError("it has reasoning in two places, and they differ")
    return first or second


def text_of(content: Content | None) -> str:
    if isinstance(content, list):
        return "".join(part["text"] for part in content)
    return content or ""


def move_tagged_reasoning(message: Message) -> None:
    """Make reasoning of a `<think>` element that opens a reply, as other models write it. Later tags are only text."""
    text = text_of(message["content"])
    before_end, end, reply = text.partition(THINK_END)
    is_opened = text.lstrip().startswith(THINK_START)
    is_only_closed = bool(end) and THINK_START not in before_end
    if not is_opened and not is_only_closed:
        return
    if text.count(THINK_START) != 1 or text.count(THINK_END) != 1 or not is_opened:
        raise ValueError(
            f"its reasoning is unclear, as it does not start with a single {THINK_START}...{THINK_END}. "
            'Put the reasoning under "reasoning_content", or pass think_tags=False to keep such tags as text'
        )
    reasoning = before_end.lstrip().removeprefix(THINK_START).strip()
    message["reasoning_content"] = only_reasoning(message["reasoning_content"], reasoning)
    message["content"] = reply.lstrip(" ").lstrip("\r\n")  # The first line keeps its indentation.


# Tools


def read_tools(fields: Fields, key: str) -> list[Any]:
    """Return a list of tools, which data sets often keep as JSON in a string."""
    tools = fields.take(key)
    if isinstance(tools, str):
        tools = parse_field(tools, repr(key)) if tools.strip() else None
    if tools is None:
        return []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ValueError(f"{key!r} must be a list of JSON schemas, not {tools!r:.60}")
    return tools


def read_calls(fields: Fields, message: Message, is_call: bool) -> list[Message]:
    """Return an assistant's calls. If they are the message's content, take them out of there."""
    calls = fields.take("tool_calls", "function_call") or []
    if is_call:
        if calls:
            raise ValueError("it has calls both in its content and beside it")
        calls = text_of(message["content"])
        message["content"] = None
    if isinstance(calls, str):
        calls = parse_field(calls, "the call")
    if not isinstance(calls, list):
        calls = [calls]
    return [read_call(fields.nested(call, "a call")) for call in calls]


def read_call(call: Fields) -> Message:
    function = call.nested(call.take("function"), "a call's function") if "function" in call else call
    name = function.take_text("name")
    if not name:
        raise ValueError('a call has no "name"')
    arguments = function.take("arguments", "parameters")
    if isinstance(arguments, str):
        check_arguments(arguments)
    result = {"id": read_call_id(call), "function": {"name": name, "arguments": arguments}}
    function.check_rest()
    call.check_rest(kept=result)
    return result


def read_call_id(fields: Fields) -> object:
    """Return the id that ties a result to its call. Beside a more exact key, `id` only names the object itself."""
    call_id = fields.take(*CALL_ID_KEYS)
    return fields.take("id") if call_id is None else call_id


def check_arguments(text: str) -> None:
    """Refuse text after the arguments' object, which the format leaves out. It keeps any other string whole."""
    text = text.strip()
    try:
        arguments, end = json.JSONDecoder(strict=False).raw_decode(text)
    except json.JSONDecodeError:
        return
    if isinstance(arguments, dict) and end < len(text):
        raise ValueError(f"a call's arguments go on after their closing brace: {text[end:]!r:.60}")


def check_results(messages: list[Message]) -> None:
    """Raise if the format, which shows no ids, would present some tool's result as that of another call."""
    calls: list[Message] = []
    results: list[Message] = []
    for message in messages:
        if message["role"] == "tool":
            results.append(message)
        elif message["role"] == "assistant":
            check_answers(calls, results)
            calls = message["tool_calls"]
            results = []
    check_answers(calls, results)


def check_answers(calls: list[Message], results: list[Message]) -> None:
    names = {str(call["id"]): call["function"]["name"] for call in calls if call["id"] is not None}
    for result in results:
        call_id = result["tool_call_id"]
        if names and call_id is not None:  # The format itself refuses an id that no call has.
            if result["name"] and result["name"] != names.get(str(call_id), result["name"]):
                raise ValueError(f"the result {call_id!r} names the tool {result['name']!r}, but its call does not")
        elif not result["name"] and len(results) < len(calls):
            raise ValueError(f"a turn has {len(calls)} calls, and it is unclear which of them a result answers")
