"""Reading the conversations that callers pass: batches, roles, tool calls and the order of tool results.

Nothing here changes its input.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

Message = Mapping[str, Any]
Conversations = Sequence[Message] | Sequence[Sequence[Message]]  # This is one conversation, or a batch of them.

ROLES = ("system", "user", "assistant", "tool")


class ToolCall(NamedTuple):
    """One call in an assistant's message. `arguments` and `id` are as the caller gave them, and None if absent."""

    name: str
    arguments: object
    id: object


class IndexedMessage(NamedTuple):
    """A message with its index in the caller's conversation, which may differ from its place in the prompt."""

    message_index: int
    message: Message


def is_batch(conversation: object) -> bool:
    """Tell a batch of conversations from a single one."""
    if not isinstance(conversation, list | tuple) or not conversation:
        return False
    return isinstance(conversation[0], list | tuple) or hasattr(conversation[0], "messages")


def as_batch(conversation: Any) -> list[Sequence[Message]]:
    """Return one conversation, or a batch of them, as a list of conversations.

    A conversation is a list of messages, or an object that has one under `messages`, like a pipeline's `Chat`.
    """
    conversations = conversation if is_batch(conversation) else [conversation]
    return [getattr(each, "messages", each) for each in conversations]


def check_roles(messages: Sequence[Message]) -> None:
    """Raise a ValueError unless this is a list of dicts that each have a known role."""
    if not isinstance(messages, list | tuple):
        raise ValueError(f"a conversation must be a list of messages, not {type(messages).__name__}")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise ValueError(f"message {index} must be a dict with a role, not {type(message).__name__}")
        if message.get("role") not in ROLES:
            raise ValueError(f"message {index} has the role {message.get('role')!r}; the roles are {ROLES}")


def declares_tools(message: Message) -> bool:
    """Tell whether this is a system message that adds tools."""
    return message["role"] == "system" and bool(message.get("tools"))


def read_reasoning(message: Message) -> str:
    """Return an assistant's reasoning, which may stand under either of two keys."""
    reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
    if not isinstance(reasoning, str):
        raise TypeError(f"reasoning_content must be a string, not {type(reasoning).__name__}")
    return reasoning


def read_tool_calls(message: Message) -> list[ToolCall]:
    """Return an assistant's calls. Each has its name and arguments under `function`, or at its top level."""
    calls = []
    for call in message.get("tool_calls") or ():
        function = (call.get("function") or call) if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not function.get("name"):
            raise ValueError("tool_calls must be a list of dicts, each with a 'name' in it or in its 'function'")
        calls.append(ToolCall(function["name"], function.get("arguments"), call.get("id")))
    return calls


def in_prompt_order(messages: Sequence[Message]) -> Iterator[IndexedMessage]:
    """Yield the messages, with each unbroken run of tool results in the order of the calls that they answer.

    The prompt shows no call ids, so only the order tells the model which result belongs to which call.
    """
    calls: list[ToolCall] = []
    results: list[IndexedMessage] = []
    num_answered = 0  # This many results came in earlier runs since the last assistant message.
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            results.append(IndexedMessage(index, message))
            continue
        if results:
            yield from _match_results(results, calls, num_answered)
            num_answered += len(results)
            results = []
        yield IndexedMessage(index, message)
        if message["role"] == "assistant":
            calls = read_tool_calls(message)
            num_answered = 0
    yield from _match_results(results, calls, num_answered)


def _match_results(results: list[IndexedMessage], calls: Sequence[ToolCall], num_answered: int) -> list[IndexedMessage]:
    """Sort tool results into the order of their calls, and give each its call's name under `tool`.

    Ids are compared as strings, and calls that share one are answered in turn. A result without an id answers the call
    at its own position. If the calls or the results have no ids at all, the results stay as they were.
    """
    result_ids = [_read_result_id(message) for _, message in results]
    if all(call.id is None for call in calls) or all(result_id is None for result_id in result_ids):
        return results

    matched: list[tuple[int, IndexedMessage]] = []
    for offset, (message_index, message) in enumerate(results):
        result_id = result_ids[offset]
        position = num_answered + offset
        if result_id is None:
            candidates = [position] if position < len(calls) else []
        else:
            candidates = [index for index, call in enumerate(calls) if str(call.id) == result_id]
        if not candidates:
            raise ValueError(
                f"message {message_index}: the tool_call_id {result_id!r} is not that of a call in the last assistant "
                f"message. Those are {[call.id for call in calls]}"
            )
        taken = {call_index for call_index, _ in matched}
        call_index = next((index for index in candidates if index not in taken), candidates[-1])
        matched.append((call_index, IndexedMessage(message_index, {**message, "tool": calls[call_index].name})))

    matched.sort(key=lambda match: match[0])
    for position, (call_index, result) in enumerate(matched, start=num_answered):
        if position == call_index:
            continue
        if None in result_ids:
            raise ValueError(f"message {result.message_index}: results out of order each need a tool_call_id")
        if position < len(calls) and calls[position].name == calls[call_index].name:
            raise ValueError(
                f"message {result.message_index} answers call {call_index + 1}, but the model would take it for the "
                f"result of call {position + 1}, to the same tool. Give each call one result"
            )
    return [result for _, result in matched]


def _read_result_id(message: Message) -> str | None:
    for key in ("tool_call_id", "id"):
        if message.get(key) is not None:
            return str(message[key])
    return None
