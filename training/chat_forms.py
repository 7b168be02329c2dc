"""The forms in which data sets hold a chat: messages, ShareGPT, Alpaca, and a prompt with its completion."""

from typing import Any, NamedTuple

from .fields import Fields
from .turns import REASONING_KEYS, WEIGHT_KEYS, Turn, check_results, read_tools, read_turns, text_of

SHAREGPT_KEYS = ("conversations", "conversation")
ANSWER_KEYS = ("output", "response")
# Beside a lone instruction or prompt, these may hold the text to work on, or say what to do with it.
PROMPT_KEYS = ("source", "task")
EXPECTED_FORMS = (
    'expected "messages" or "conversations", "instruction" with "output", or "prompt" with "completion", '
    'as in {"messages": [{"role": "user", "content": "..."}, ...]}'
)

# These options of the chat format may stand in a record or in its `chat_template_kwargs`, under any of their names.
OPTION_KEYS = {
    "thinking": ("thinking", "enable_thinking"),
    "thinking_effort": ("thinking_effort", "reasoning_effort"),
    "tool_choice": ("tool_choice",),
    "response_format": ("response_format",),
    "response_schema": ("response_schema",),
}


class Chat(NamedTuple):
    """What a record holds, whatever its form."""

    turns: list[Turn]
    options: dict[str, Any]  # These are keywords for `apply_chat_template`.


def read_chat(record: Fields, think_tags: bool) -> Chat:
    """Return a record's chat, or raise a ValueError if some of the record would be lost or misread."""
    is_sharegpt = "messages" not in record and any(key in record for key in SHAREGPT_KEYS)
    is_whole_chat = is_sharegpt or "messages" in record
    turns = read_form(record, think_tags)
    add_system_turn(record, turns)
    options = read_options(record, is_sharegpt)
    messages = [turn.message for turn in turns]
    check_results(messages)

    if not any(turn.is_trained for turn in turns):
        raise ValueError("the chat has no assistant turn to learn from")
    if not options.get("thinking", True) and any(message.get("reasoning_content") for message in messages):
        raise ValueError("the chat has reasoning, which would be left out because thinking is false")
    drop_rendering(record, turns)
    for key in WEIGHT_KEYS:
        if record.remaining.get(key) == 1:
            record.take(key)
    record.check_rest(kept=messages, prompt_keys=() if is_whole_chat else PROMPT_KEYS)
    return Chat(turns, options)


def read_form(record: Fields, think_tags: bool) -> list[Turn]:
    for key in ("messages", *SHAREGPT_KEYS):
        if key in record:
            return read_turns(record, record.take_list(key), think_tags)
    if "instruction" in record and any(key in record for key in ANSWER_KEYS):
        return read_turns(record, alpaca_messages(record), think_tags)
    if "prompt" in record and "completion" in record:
        prompt = record.take("prompt")
        completion = record.take("completion")
        if not isinstance(prompt, list):
            prompt = [{"role": "user", "content": prompt}]
        if not isinstance(completion, list):
            completion = [reply_message(record, completion)]
        return read_turns(record, prompt, think_tags, is_prompt=True) + read_turns(record, completion, think_tags)
    raise ValueError(f"{EXPECTED_FORMS}. The keys here are {list(record.remaining)!r:.200}")


def alpaca_messages(record: Fields) -> list[object]:
    messages: list[object] = []
    for pair in record.take_list("history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise ValueError(f"'history' must hold pairs of an instruction and its output, not {pair!r:.60}")
        question, answer = pair
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    pieces = [record.take_text("instruction"), record.take_text("input", "context")]
    messages.append({"role": "user", "content": "\n".join(piece for piece in pieces if piece)})
    messages.append(reply_message(record, record.take_text(*ANSWER_KEYS)))
    return messages


def reply_message(record: Fields, content: object) -> dict[str, object]:
    """Return the reply of a form that has just one, with any reasoning that stands beside it in the record."""
    # A `thinking` that is no string is the option of that name.
    keys = [key for key in REASONING_KEYS if isinstance(record.remaining.get(key), str)]
    return {"role": "assistant", "content": content, "reasoning_content": record.take(*keys)}


def add_system_turn(record: Fields, turns: list[Turn]) -> None:
    system = record.take_text("system", "system_prompt")
    if not system:
        return
    if not turns or turns[0].message["role"] != "system" or not turns[0].message["content"]:
        turns.insert(0, Turn({"role": "system", "content": system}, is_trained=False))
    elif text_of(turns[0].message["content"]) != system:
        raise ValueError("the chat starts with a system message, and 'system' holds a different one")


def drop_rendering(record: Fields, turns: list[Turn]) -> None:
    """Take out a `text` that shows the same chat in some other model's template, as Alpaca's own data has."""
    rendering = record.remaining.get("text")
    if not isinstance(rendering, str):
        return
    position = 0
    for turn in turns:
        for line in text_of(turn.message.get("content")).splitlines():
            position = rendering.find(line.strip(), position)
            if position < 0:
                return
    record.take("text")


def read_options(record: Fields, is_sharegpt: bool) -> dict[str, Any]:
    given = record.take("chat_template_kwargs") or {}
    nested = record.nested(given, "'chat_template_kwargs'")
    options = take_options(nested, is_sharegpt)
    # A chat is trained whole, which is what false asks for here.
    for key in ("add_generation_prompt", "continue_final_message"):
        if nested.remaining.get(key) is False:
            nested.take(key)
    if nested.remaining:
        raise ValueError(f"chat_template_kwargs has {list(nested.remaining)}, and takes {['tools', *OPTION_KEYS]}")
    for name, value in take_options(record, is_sharegpt).items():
        if options.setdefault(name, value) != value:
            raise ValueError(f"{name!r} has one value in the record, and another in chat_template_kwargs")
    if given.get("thinking_effort", "absent") is None:  # Here a null has a meaning, which is to name no effort.
        options.setdefault("thinking_effort", None)
    if options.get("thinking", True) not in (True, False):
        raise ValueError(
            f"'thinking' must be true or false here, not {options['thinking']!r:.60}. Reasoning goes in its message"
        )
    return options


def take_options(fields: Fields, is_sharegpt: bool) -> dict[str, Any]:
    options = {name: fields.take(*keys) for name, keys in OPTION_KEYS.items()}
    tools = read_tools(fields, "tools")
    if is_sharegpt:
        tools = [as_tool(tool) for tool in tools]
    tools += [as_tool(function) for function in read_tools(fields, "functions")]
    options["tools"] = tools or None
    return {name: value for name, value in options.items() if value not in (None, "")}


def as_tool(schema: dict[str, Any]) -> dict[str, Any]:
    """Wrap a function's bare schema as clients do, so that training shows the model what serving will."""
    return schema if "function" in schema else {"type": "function", "function": schema}
