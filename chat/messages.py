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
    """Tell whether this is a system message that adds tools. The prompt leaves out the content of such a message."""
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
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            results.append(IndexedMessage(index, message))
            continue
        if results:
            yield from _match_results(results, calls)
            results = []
        yield IndexedMessage(index, message)
        if message["role"] == "assistant":
            calls = read_tool_calls(message)
    yield from _match_results(results, calls)


def _match_results(results: list[IndexedMessage], calls: Sequence[ToolCall]) -> list[IndexedMessage]:
    """Sort tool results into the order of their calls, and give each its call's name under `tool`.

    Ids are compared as strings. If any result matches no call, all of them stay as they were.
    """
    call_indices: dict[str, int] = {}
    for call_index, call in enumerate(calls):
        if call.id is not None:
            call_indices.setdefault(str(call.id), call_index)  # Of duplicate ids, the first counts.

    results_by_call: dict[int, list[IndexedMessage]] = {}
    for message_index, message in results:
        call_id = message.get("tool_call_id")
        if call_id is None:
            call_id = message.get("id")
        if call_id is None or str(call_id) not in call_indices:
            return results
        call_index = call_indices[str(call_id)]
        named = IndexedMessage(message_index, {**message, "tool": calls[call_index].name})
        results_by_call.setdefault(call_index, []).append(named)
    return [result for call_index in sorted(results_by_call) for result in results_by_call[call_index]]
