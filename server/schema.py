"""What a request may hold. Whatever else it holds is refused, by name."""

import json
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    field_validator,
    model_validator,
)

from .errors import ApiError

MOST_CHOICES, MOST_STOPS, LONGEST_STOP = 32, 16, 1000
MOST_BIASES = 4096
Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # an error for each of a million items would take gigabytes
Integer = Annotated[int, BeforeValidator(lambda x: int(x) if isinstance(x, float) and x.is_integer() else x)]
Stop = Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]
Count = Annotated[Integer, Field(ge=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Prompt = Annotated[
    Annotated[str, Tag("text")] | Annotated[Items[int], Tag("ids")],
    Discriminator(lambda x: "ids" if isinstance(x, list) else "text"),
]


class Shape(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def known_keys(cls, data: Any) -> Any:
        """A null is a key that was left out."""
        if not isinstance(data, dict):
            return data
        data = {key: value for key, value in data.items() if value is not None}
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in (key for key in data if key not in known):
            raise ApiError(400, f"{key!r:.80} is not supported here. These are: {', '.join(known)}", key[:80])
        return data


class StreamOptions(Shape):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Request(Shape):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[Integer, Field(ge=1, le=MOST_CHOICES)] = 1
    max_tokens: Count | None = None
    stop: Annotated[Items[Stop], Field(max_length=MOST_STOPS)] = []
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[Integer, Field(ge=-1)] | None = None
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: Integer | None = None
    user: str | None = None  # this and the like are labels, which ask for nothing

    @field_validator("stop", mode="before")
    @classmethod
    def listed_stops(cls, given: Any) -> Any:
        return [given] * bool(given) if isinstance(given, str) else given

    @field_validator("logit_bias", "metadata", mode="before", check_fields=False)
    @classmethod
    def of_bounded_size(cls, given: Any) -> Any:
        if isinstance(given, dict) and len(given) > MOST_BIASES:
            raise ValueError(f"it takes up to {MOST_BIASES} entries")
        return given


class CompletionRequest(Request):
    prompt: Annotated[Items[Prompt], Field(min_length=1, max_length=MOST_CHOICES)]
    max_tokens: Count | None = 16
    logprobs: Annotated[Integer, Field(ge=0, le=20)] | None = None
    echo: Literal[False] = False
    best_of: Literal[1] = 1

    @field_validator("prompt", mode="before")
    @classmethod
    def listed_prompts(cls, given: Any) -> Any:
        return given if isinstance(given, list) and not (given and isinstance(given[0], int)) else [given]


class TextPart(Shape):
    type: Literal["text"]
    text: str


class ImageUrl(Shape):
    url: str
    detail: Literal["auto", "high"] = "auto"


class ImagePart(Shape):
    type: Literal["image_url"]
    image_url: ImageUrl


class CalledFunction(Shape):
    name: Annotated[str, Field(min_length=1)]
    arguments: str | dict[str, Any] = ""
    parsed_arguments: Any = Field(None, exclude=True)  # the client's helpers leave this and others in a reply


class ToolCall(Shape):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = Field(None, exclude=True)


class Function(Shape):
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Shape):
    type: Literal["function"]
    function: Function


class Message(Shape):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Annotated[TextPart | ImagePart, Field(discriminator="type")]] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None
    tools: Items[Tool] | None = None
    annotations: Annotated[list[Any], Field(max_length=0)] = Field([], exclude=True)
    parsed: Any = Field(None, exclude=True)

    @model_validator(mode="after")
    def suits_role(self) -> "Message":
        owners = {
            "assistant": ("reasoning_content", "reasoning", "tool_calls"),
            "system": ("tools",),
            "tool": ("tool_call_id",),
        }
        self.role = "system" if self.role == "developer" else self.role
        for role, key in ((role, key) for role, keys in owners.items() for key in keys):
            if getattr(self, key) and self.role != role:
                raise ValueError(f"only a message of the role {role} takes {key}")
        if self.tools and self.content:
            raise ValueError("a message takes either tools or content")
        if self.content is None and self.role != "assistant" and not self.tools:
            raise ValueError("content is missing")
        return self


class JsonSchema(Shape):
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(Shape):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def has_schema(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema, and no other, takes a json_schema")
        return self


class ChatRequest(Request):
    messages: Annotated[Items[Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    reasoning_effort: Literal["none", "low", "high", "max"] = "max"
    tools: Items[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    logprobs: bool = False
    top_logprobs: Annotated[Integer, Field(ge=0, le=20)] = 0
    modalities: Items[Literal["text"]] = ["text"]
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    metadata: dict[str, str] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None


Kind = TypeVar("Kind", bound=Request)


def parse(kind: type[Kind], body: bytes, look_first: Callable[[Any], None]) -> Kind:
    try:
        look_first(data := json.loads(body))
        return kind.model_validate(data)
    except ValidationError as error:
        # Of a union's failures, the deepest is from the member that the client meant.
        faults = error.errors(include_input=False)
        fault = max((x for x in faults if x["loc"][:1] == faults[0]["loc"][:1]), key=lambda x: len(x["loc"]))
        keys = [str(key)[:80] for key in fault["loc"] if "[" not in str(key) and key not in ("str", "Tool")]
        raise ApiError(400, f"{'.'.join(keys) or 'The body'}: {fault['msg']:.300}", ".".join(keys) or None) from None
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from None
