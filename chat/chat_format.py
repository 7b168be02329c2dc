"""The chat format, which turns messages into the segments of a prompt.

A prompt is a tree of elements, as in XML, with control tokens in place of the angle brackets. An assistant's turn
looks like this, without the line breaks and the indentation:

    <|open|>message role="assistant"<|sep|>
        <|open|>think<|sep|>The tool knows.<|close|>think<|sep|>
        <|open|>response<|sep|>Checking.<|close|>response<|sep|>
        <|open|>tools<|sep|>
            <|open|>call tool="tide" index="1"<|sep|>
                <|open|>argument key="port" type="string"<|sep|>Brest<|close|>argument<|sep|>
            <|close|>call<|sep|>
        <|close|>tools<|sep|>
    <|close|>message<|sep|><|end_of_msg|>

The tokenizer encodes each segment by itself, so the borders between segments decide the ids. Only segments with
`allows_controls` can become control tokens, so whatever a message spells stays text.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .messages import Message, ToolCall, check_roles, declares_tools, in_prompt_order, read_reasoning, read_tool_calls
from .options import ChatOptions
from .tool_arguments import arguments_from_dict, arguments_from_json

OPEN = "<|open|>"
CLOSE = "<|close|>"
SEP = "<|sep|>"
END_OF_MESSAGE = "<|end_of_msg|>"
IMAGE_PLACEHOLDER = "<|kimi_image_placeholder|>"

_IMAGE_PART_TYPES = ("image", "image_url")
_UNSUPPORTED_PART_TYPES = ("video", "video_url", "audio", "input_audio")

# The format adds these instructions as system messages. The model was trained on these exact words.
_TOOLS_INSTRUCTION = "# Tools\nHere are the available tools, described in JSONSchema.\n\n```json\n{}\n```"
_NEW_TOOLS_INSTRUCTION = (
    "## New Tools Available\nThe system dynamically extends the toolset via lazy-loading.\n"
    "You have access to all existing and extended tools.\n"
    "Here are the specs for the extended tools.\n\n```json\n{}\n```"
)
_EFFORT_INSTRUCTION = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the response channel), "
    "supported values include `low`, `medium`, `high`, and `max`.\nNow the system is invoked with `thinking_effort={}`."
)
_TOOL_CHOICE_INSTRUCTIONS = {
    "required": "The system is invoked with `tool_choice=required`.\nYou MUST call tools in the next message.",
    "none": "The system is invoked with `tool_choice=none`.\nYou MUST NOT call any tools in the next message.",
}
_RESPONSE_FORMAT_INSTRUCTION = (
    "The system is invoked with `response_format={}`.\n"
    "Your response must be raw JSON data without markdown code blocks (```json) or any additional formatting."
)
_SCHEMA_INSTRUCTION = "\nThe JSON data must match the following schema:\n```json\n{}\n```"


class Segment(NamedTuple):
    """A piece of a prompt that is encoded by itself."""

    text: str
    allows_controls: bool = False  # Control tokens that the text spells become their ids.
    is_generated: bool = False  # The model writes this piece, so training learns from it.
    is_image: bool = False  # It stands for an image. Text that only quotes the placeholder does not.
    generated_spans: tuple[tuple[int, int], ...] = ()  # A template may have the model write only these characters.


class ImagePart(NamedTuple):
    """A content part that stands for an image."""

    position: tuple[int, int]  # This is the index of its message in the input, and its own index in that message.
    part: Mapping[str, Any]


def render_prompt(messages: Sequence[Message], options: ChatOptions) -> list[Segment]:
    """Return the whole prompt for one conversation."""
    check_roles(messages)
    turns = _render_turns(messages, options.thinking)

    open_turn: list[Segment] = []
    if options.continue_final_message:
        if not turns:
            raise ValueError("continue_final_message needs a message to continue")
        open_turn = _leave_open(turns.pop(), messages[-1], options)
    elif options.add_generation_prompt:
        open_turn = _opening("message", role="assistant") + _opening(_first_assistant_tag(options.thinking))

    segments = _leading_instructions(options)
    for turn in turns:
        segments += turn
    segments += _trailing_instructions(options)
    segments += open_turn
    if options.image_prompts is None:
        return segments
    return insert_image_prompts(segments, options.image_prompts)


def image_parts(messages: Sequence[Message]) -> list[ImagePart]:
    """List the parts of a conversation that stand for images, in the order in which the prompt shows them."""
    if not any(_own_image_parts(message) for message in messages):
        return []  # A template of the user's own may take roles and tool results that the built-in format refuses.
    check_roles(messages)
    return [
        ImagePart((message_index, part_index), part)
        for message_index, message in in_prompt_order(messages)
        for part_index, part in _own_image_parts(message)
    ]


def _own_image_parts(message: object) -> list[tuple[int, Mapping[str, Any]]]:
    content = message.get("content") if isinstance(message, Mapping) else None
    if not isinstance(content, list | tuple):
        return []
    return [
        (part_index, part)
        for part_index, part in enumerate(content)
        if isinstance(part, Mapping) and part.get("type") in _IMAGE_PART_TYPES
    ]


# Markup


def escape_attribute(value: str) -> str:
    return value.replace("&", "&amp;").replace('"', "&quot;")


def unescape_attribute(value: str) -> str:
    return value.replace("&quot;", '"').replace("&amp;", "&")


_OPEN_SEGMENT = Segment(OPEN, allows_controls=True)
_CLOSE_SEGMENT = Segment(CLOSE, allows_controls=True)
_SEP_SEGMENT = Segment(SEP, allows_controls=True)


def _opening(tag: str, **attributes: object) -> list[Segment]:
    texts = [tag]
    for key, value in attributes.items():
        texts += [f" {key}", '="', escape_attribute(str(value)), '"']
    return [_OPEN_SEGMENT, *map(Segment, texts), _SEP_SEGMENT]


def _closing(tag: str) -> list[Segment]:
    return [_CLOSE_SEGMENT, Segment(tag), _SEP_SEGMENT]


_MESSAGE_END = [*_closing("message"), Segment(END_OF_MESSAGE, allows_controls=True)]


def _element(tag: str, body: Iterable[Segment], **attributes: object) -> list[Segment]:
    return [*_opening(tag, **attributes), *body, *_closing(tag)]


def _message(body: Iterable[Segment], **attributes: object) -> list[Segment]:
    return [*_opening("message", **attributes), *body, *_MESSAGE_END]


# Instructions


def _instruction(instruction_type: str, text: str) -> list[Segment]:
    return _message([Segment(text)], role="system", type=instruction_type)


def _compact_json(value: object) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)


def _leading_instructions(options: ChatOptions) -> list[Segment]:
    """Return the instructions that come before the conversation: the tools and the thinking effort."""
    segments = []
    if options.tools:
        segments += _instruction("tool-declare", _TOOLS_INSTRUCTION.format(_compact_json(options.tools)))
    if options.thinking and options.thinking_effort is not None:
        segments += _instruction("thinking-effort", _EFFORT_INSTRUCTION.format(options.thinking_effort))
    return segments


def _trailing_instructions(options: ChatOptions) -> list[Segment]:
    """Return the instructions that come just before the reply: the tool choice and the response format."""
    segments = []
    if options.tool_choice in _TOOL_CHOICE_INSTRUCTIONS:
        segments += _instruction("tool-choice", _TOOL_CHOICE_INSTRUCTIONS[options.tool_choice])

    if options.response_type == "json_object":
        segments += _instruction("response-format", _RESPONSE_FORMAT_INSTRUCTION.format("json_object"))
    elif options.response_type == "json_schema":
        schema = _find_schema(options.response_format) if options.response_schema is None else options.response_schema
        text = _RESPONSE_FORMAT_INSTRUCTION.format("json_schema") + _SCHEMA_INSTRUCTION.format(_compact_json(schema))
        segments += _instruction("response-format", text)
    return segments


def _find_schema(response_format: Mapping[str, Any] | str | None) -> object:
    """Return the schema, which is the value of `json_schema` or lies one level inside it."""
    json_schema = response_format.get("json_schema") if isinstance(response_format, Mapping) else None
    if isinstance(json_schema, Mapping):
        for key in ("schema", "json_schema"):
            if key in json_schema:
                return json_schema[key]
    return json_schema


# Turns


def _render_turns(messages: Sequence[Message], thinking: bool) -> list[list[Segment]]:
    """Return the segments of each message. An error names the message that caused it."""
    turns = []
    calls: list[ToolCall] = []  # These are the calls of the latest assistant message.
    num_results = 0
    for message_index, message in in_prompt_order(messages):
        try:
            if message["role"] == "assistant":
                calls = read_tool_calls(message)
                num_results = 0
                turn = _assistant_turn(message, calls, thinking)
            elif message["role"] == "tool":
                num_results += 1
                turn = _tool_turn(message, calls, num_results)
            elif declares_tools(message):
                turn = _instruction("tool-declare", _NEW_TOOLS_INSTRUCTION.format(_compact_json(message["tools"])))
                if message.get("content"):  # A declaration has no room for it, so it follows as a message of its own.
                    turn += _message(render_content(message), **_speaker_attributes(message))
            else:
                turn = _message(render_content(message), **_speaker_attributes(message))
        except (TypeError, ValueError) as error:
            raise type(error)(f"message {message_index}: {error}") from error
        turns.append(turn)
    return turns


def _speaker_attributes(message: Message) -> dict[str, object]:
    attributes = {"role": message["role"]}
    if message.get("name"):
        attributes["name"] = message["name"]
    return attributes


def render_content(message: Message) -> list[Segment]:
    content = message.get("content")
    if content is None:
        return []
    if isinstance(content, list | tuple):
        return [_render_part(part) for part in content]
    if not isinstance(content, str):
        raise TypeError(f"content must be a string, a list of parts or None, not {type(content).__name__}")
    return [Segment(content)]


def _render_part(part: object) -> Segment:
    if not isinstance(part, Mapping):
        raise TypeError(f"a content part must be a dict with a type, not {type(part).__name__}")
    part_type = part.get("type")
    if part_type in _IMAGE_PART_TYPES:
        return Segment(IMAGE_PLACEHOLDER, is_image=True)
    if part_type in _UNSUPPORTED_PART_TYPES:
        raise ValueError(f"a content part of type {part_type!r} is not supported: Kimi-K3 takes text and images")
    if not isinstance(part.get("text"), str):
        raise ValueError(f"a content part of type {part_type!r} needs a string under 'text'")
    return Segment(part["text"])


def _tool_turn(message: Message, calls: Sequence[ToolCall], result_number: int) -> list[Segment]:
    """Render a tool's result. `result_number` counts the results since the last assistant message, from 1."""
    name = message.get("tool") or message.get("name")
    if not name:
        if result_number > len(calls):
            raise ValueError("this tool result answers no call of the last assistant message, and has no 'name'")
        name = calls[result_number - 1].name
    return _message(render_content(message), role="tool", tool=name, index=result_number)


def _first_assistant_tag(thinking: bool) -> str:
    return "think" if thinking else "response"


def _assistant_turn(message: Message, calls: Sequence[ToolCall], thinking: bool) -> list[Segment]:
    """Render an assistant's message, with `is_generated` set on the segments that the model would have written."""
    body = []
    if thinking:
        body += _element("think", [Segment(read_reasoning(message))])
    body += _element("response", render_content(message))
    if calls:
        body += _element("tools", _render_calls(calls))

    # The generation prompt opens the first element, so the model writes only what follows that opening.
    num_prompted = len(_opening(_first_assistant_tag(thinking)))
    turn = _opening("message", **_speaker_attributes(message)) + body[:num_prompted]
    for segment in body[num_prompted:] + _MESSAGE_END:
        turn.append(segment if segment.is_image else Segment(segment.text, segment.allows_controls, is_generated=True))
    return turn


def _render_calls(calls: Sequence[ToolCall]) -> list[Segment]:
    segments = []
    for call_number, call in enumerate(calls, start=1):
        segments += _element("call", _render_arguments(call.arguments), tool=call.name, index=call_number)
    return segments


def _render_arguments(given: object) -> list[Segment]:
    """Return an `argument` element for each argument. A string that is no JSON object goes whole into a `json` one."""
    if given is None or given == "":
        return []
    if not isinstance(given, Mapping | str):
        raise TypeError(f"a call's arguments must be a dict or a JSON string, not {type(given).__name__}")
    if isinstance(given, str):
        arguments = arguments_from_json(given)
        if arguments is None:
            return _element("json", [Segment(given)], type="object")
    else:
        arguments = arguments_from_dict(given)

    segments = []
    for argument in arguments:
        segments += _element("argument", [Segment(argument.text)], key=argument.key, type=argument.json_type)
    return segments


def _leave_open(turn: list[Segment], message: Message, options: ChatOptions) -> list[Segment]:
    """Cut the final message's turn at the end of the field that `continue_final_message` names."""
    field = options.continue_final_message
    has_think_element = message["role"] == "assistant" and options.thinking
    closing_positions = [
        position for position, segment in enumerate(turn) if segment.text == CLOSE and segment.allows_controls
    ]

    if field in ("reasoning_content", "reasoning"):
        if not has_think_element:
            raise ValueError(f"continuing {field} needs thinking on, and a final message from the assistant")
        return turn[: closing_positions[0]]

    if field not in (True, "content"):
        raise ValueError(f"continue_final_message must be True, 'content' or 'reasoning_content', not {field!r}")
    if message.get("tool_calls"):
        raise ValueError("the final message has tool calls, so its content cannot be continued")
    content_end = closing_positions[1] if has_think_element else closing_positions[0]
    return turn[:content_end]


def insert_image_prompts(segments: list[Segment], image_prompts: Sequence[str]) -> list[Segment]:
    """Replace each image's placeholder with the next of the prompts."""
    positions = [position for position, segment in enumerate(segments) if segment.is_image]
    if len(positions) != len(image_prompts):
        raise ValueError(
            f"the messages hold {len(positions)} images, but image_prompts has {len(image_prompts)} entries"
        )
    segments = list(segments)
    for position, image_prompt in zip(positions, image_prompts, strict=True):
        segments[position] = Segment(image_prompt, allows_controls=True)
    return segments
