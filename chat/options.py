"""The options of the chat format, and how they are read from the keywords of `apply_chat_template`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from transformers.utils import get_json_schema

Tool = Mapping[str, Any] | Callable[..., Any]  # A tool is a JSON schema or a documented function.

THINKING_EFFORTS = ("low", "high", "max")
TOOL_CHOICES = ("auto", "required", "none")
RESPONSE_TYPES = ("text", "json_object", "json_schema")
# Other libraries know two of the options by these names.
ALIASES = {"enable_thinking": "thinking", "reasoning_effort": "thinking_effort"}
# These keywords of a call go to the tokenizer, when it pads and truncates the finished prompts.
PADDING_OPTIONS = frozenset(
    {"padding", "padding_side", "truncation", "max_length", "pad_to_multiple_of", "verbose"}
    | {"return_attention_mask", "return_token_type_ids", "return_special_tokens_mask", "return_length"}
)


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
        tool_choice: "required" and "none" add an instruction, and "auto" adds nothing.
        response_format: A type, or a dict with one under `type`. "json_object" and "json_schema" add an instruction.
        response_schema: The schema for "json_schema", in place of the one in `response_format`.
        image_prompts: The text that stands for each image. Control tokens that it spells become their ids.
    """

    tools: Sequence[Mapping[str, Any]] | None = None
    add_generation_prompt: bool = False
    continue_final_message: bool | str = False
    thinking: bool = True
    thinking_effort: str | None = "max"
    tool_choice: str | None = None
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
        if self.tool_choice not in (*TOOL_CHOICES, None):
            raise ValueError(
                f"tool_choice must be one of {TOOL_CHOICES}, not {self.tool_choice!r}. "
                "To ask for one tool, pass it alone in tools, with 'required'"
            )
        if self.response_format is not None and self.response_type not in RESPONSE_TYPES:
            raise ValueError(f"response_format's type must be one of {RESPONSE_TYPES}, not {self.response_type!r}")
        if self.response_schema is not None and self.response_type != "json_schema":
            raise ValueError("response_schema needs response_format='json_schema'")

    @property
    def response_type(self) -> object:
        return self.response_format.get("type") if isinstance(self.response_format, Mapping) else self.response_format


def read_chat_options(keywords: Mapping[str, Any]) -> ChatOptions:
    """Build the options from the keywords of `apply_chat_template`, and refuse any that the format would ignore."""
    keywords = dict(keywords)
    for alias, name in ALIASES.items():
        value = keywords.pop(alias, None)
        if value is None:  # Other libraries pass None for "not set".
            continue
        if name in keywords and keywords[name] != value:
            raise ValueError(f"{alias}={value!r} contradicts {name}={keywords[name]!r}")
        keywords[name] = value

    known = {field.name for field in fields(ChatOptions)}
    unknown = [name for name, value in keywords.items() if name not in known and value is not None]
    if unknown:
        raise ValueError(f"Kimi-K3's chat format takes no {', '.join(unknown)}. It takes {', '.join(sorted(known))}")
    return ChatOptions(**{name: value for name, value in keywords.items() if name in known})


def tool_schemas(tools: Sequence[Tool] | None) -> list[Mapping[str, Any]]:
    schemas = [get_json_schema(tool) if callable(tool) else tool for tool in tools or ()]
    if not all(isinstance(schema, Mapping) for schema in schemas):
        raise ValueError("tools must be a list of JSON schemas or of documented functions")
    return schemas
