"""The options of the chat format, and how they are read from the keywords of `apply_chat_template`."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from transformers.utils import get_json_schema

Tool = Mapping[str, Any] | Callable[..., Any]  # A tool is a JSON schema or a documented function.

THINKING_EFFORTS = ("low", "high", "max")
# Other libraries know two of the options by these names.
_ALIASES = {"enable_thinking": "thinking", "reasoning_effort": "thinking_effort"}


@dataclass(frozen=True)
class ChatOptions:
    """Everything besides the messages that shapes a prompt.

    Attributes:
        tools: The JSON schemas of the tools that the model may call.
        add_generation_prompt: Whether the prompt ends by opening the assistant's turn.
        continue_final_message: Leaves the last message open, after its content (True or "content") or after its
            reasoning ("reasoning_content").
        thinking: Whether the reply starts with reasoning. If not, the reasoning of past turns is left out too.
        thinking_effort: One of `THINKING_EFFORTS`, or None for no instruction.
        tool_choice: "required" and "none" add an instruction, and other values add nothing.
        response_format: A type, or a dict with one under `type`. "json_object" and "json_schema" add an instruction.
        response_schema: The schema for "json_schema", in place of the one in `response_format`.
        image_prompts: The text that stands for each image. Control tokens that it spells become their ids.
    """

    tools: Sequence[Mapping[str, Any]] | None = None
    add_generation_prompt: bool = False
    continue_final_message: bool | str = False
    thinking: bool = True
    thinking_effort: str | None = "max"
    tool_choice: object = None
    response_format: Mapping[str, Any] | str | None = None
    response_schema: object = None
    image_prompts: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.thinking and self.thinking_effort not in (*THINKING_EFFORTS, None):
            raise ValueError(f"thinking_effort must be one of {THINKING_EFFORTS} or None, not {self.thinking_effort!r}")
        if self.add_generation_prompt and self.continue_final_message:
            raise ValueError("add_generation_prompt starts a message and continue_final_message extends one: pass one")
        if isinstance(self.image_prompts, str):
            raise TypeError("image_prompts must be a list with one string for each image")


def read_chat_options(tools: Sequence[Tool] | None, keywords: Mapping[str, Any]) -> ChatOptions:
    """Build the options from the arguments of `apply_chat_template`, and warn its caller of unknown keywords."""
    keywords = dict(keywords)
    keywords.pop("add_special_tokens", None)  # This tokenizer has none to add.
    for alias, name in _ALIASES.items():
        value = keywords.pop(alias, None)
        if value is None:  # Other libraries pass None for "not set".
            continue
        if name in keywords and keywords[name] != value:
            raise ValueError(f"{alias}={value!r} contradicts {name}={keywords[name]!r}")
        keywords[name] = value

    known = {field.name for field in fields(ChatOptions)}
    unknown = keywords.keys() - known
    if unknown:
        warnings.warn(f"Kimi-K3's chat format ignores {', '.join(sorted(unknown))}", stacklevel=3)

    schemas = [get_json_schema(tool) if callable(tool) else tool for tool in tools or ()]
    if not all(isinstance(schema, Mapping) for schema in schemas):
        raise ValueError("tools must be a list of JSON schemas or of documented functions")
    return ChatOptions(tools=schemas, **{name: value for name, value in keywords.items() if name in known})
