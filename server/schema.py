"""The fields that a request may hold. Any other field is refused by name."""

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

MAX_CHOICES = 32
MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 1000
MAX_MAP_ENTRIES = 4096  # This limits `logit_bias` and `metadata`.
MAX_TOP_LOGPROBS = 20

# Each of these fields of a message is only for one role.
ROLE_OF_FIELD = {
    "reasoning_content": "assistant",
    "reasoning": "assistant",
    "tool_calls": "assistant",
    "tools": "system",
    "tool_call_id": "tool",
}


def whole_float_to_int(value: object) -> object:
    """Let a number such as 4.0 pass as an integer, since JSON does not tell the two apart."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def prompt_tag(prompt: object) -> str:
    return "ids" if isinstance(prompt, list) else "text"


Item = TypeVar("Item")
# This list stops at its first bad item, because an error for each of a million items would take gigabytes.
FailFastList = Annotated[list[Item], Field(fail_fast=True)]
Integer = Annotated[int, BeforeValidator(whole_float_to_int)]
PositiveInteger = Annotated[Integer, Field(ge=1)]
TopLogprobs = Annotated[Integer, Field(ge=0, le=MAX_TOP_LOGPROBS)]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenIdKey = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
Bias = Annotated[float, Field(ge=-100, le=100)]
TextOrIds = Annotated[Annotated[str, Tag("text")] | Annotated[FailFastList[int], Tag("ids")], Discriminator(prompt_tag)]


class StrictModel(BaseModel):
    """A JSON object that takes no unknown key, and converts no value to another type."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def check_keys(cls, data: object) -> object:
        """Treat a null as a key that was left out, and answer an unknown key with the list of known ones."""
        if not isinstance(data, dict):
            return data
        given = {key: value for key, value in data.items() if value is not None}
        known_keys = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given:
            if key not in known_keys:
                message = f"{key!r:.80} is not supported here. These are: {', '.join(known_keys)}"
                raise ApiError(400, message, param=key[:80])
        return given


class StreamOptions(StrictModel):
    """What a stream holds besides the reply."""

    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class BaseRequest(StrictModel):
    """The fields that text completions and chats have in common."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[Integer, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: PositiveInteger | None = None
    stop: Annotated[FailFastList[StopString], Field(max_length=MAX_STOP_STRINGS)] = []
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[Integer, Field(ge=-1)] | None = None
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    logit_bias: dict[TokenIdKey, Bias] = {}
    seed: Integer | None = None
    user: str | None = None  # This is a label, which changes nothing.

    @field_validator("stop", mode="before")
    @classmethod
    def wrap_single_stop(cls, stop: object) -> object:
        """Take one string for a list of it, and an empty string for no stop string at all."""
        if not isinstance(stop, str):
            return stop
        return [stop] if stop else []

    @field_validator("logit_bias", "metadata", mode="before", check_fields=False)
    @classmethod
    def check_map_size(cls, entries: object) -> object:
        """Refuse a huge map before its entries are validated one by one."""
        if isinstance(entries, dict) and len(entries) > MAX_MAP_ENTRIES:
            raise ValueError(f"it takes up to {MAX_MAP_ENTRIES} entries")
        return entries


class CompletionRequest(BaseRequest):
    """The body of `/v1/completions`."""

    prompt: Annotated[FailFastList[TextOrIds], Field(min_length=1, max_length=MAX_CHOICES)]
    max_tokens: PositiveInteger | None = 16
    logprobs: TopLogprobs | None = None
    echo: Literal[False] = False
    best_of: Literal[1] = 1

    @field_validator("prompt", mode="before")
    @classmethod
    def wrap_single_prompt(cls, prompt: object) -> object:
        """Take one text, or one list of ids, for a list of prompts."""
        if not isinstance(prompt, list):
            return [prompt]
        is_token_ids = len(prompt) > 0 and isinstance(prompt[0], int)
        return [prompt] if is_token_ids else prompt

    @property
    def num_top_logprobs(self) -> int | None:
        """How many of the likeliest tokens to report, or None if no log-probabilities are wanted."""
        return self.logprobs


class TextPart(StrictModel):
    """A text in a message's content."""

    type: Literal["text"]
    text: str


class ImageUrl(StrictModel):
    """The source of an image. The encoder accepts only a data URL."""

    url: str
    detail: Literal["auto", "high"] = "auto"


class ImagePart(StrictModel):
    """An image in a message's content."""

    type: Literal["image_url"]
    image_url: ImageUrl


ContentPart = Annotated[TextPart | ImagePart, Field(discriminator="type")]


class CalledFunction(StrictModel):
    """The name and the arguments of a tool call."""

    name: Annotated[str, Field(min_length=1)]
    arguments: str | dict[str, Any] = ""
    # The openai client's helpers add this, and the other excluded fields, to a reply that is then sent back.
    parsed_arguments: Any = Field(None, exclude=True)


class ToolCall(StrictModel):
    """A call that the assistant made in an earlier message."""

    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = Field(None, exclude=True)


class Function(StrictModel):
    """The declaration of a function. `parameters` is a JSON schema."""

    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(StrictModel):
    """A function that the model may call or, as `tool_choice`, must call."""

    type: Literal["function"]
    function: Function


class Message(StrictModel):
    """One message of a chat."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | FailFastList[ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: FailFastList[ToolCall] | None = None
    tool_call_id: str | None = None
    tools: FailFastList[Tool] | None = None
    annotations: Annotated[list[Any], Field(max_length=0)] = Field([], exclude=True)
    parsed: Any = Field(None, exclude=True)

    @model_validator(mode="after")
    def check_fields_suit_role(self) -> "Message":
        if self.role == "developer":
            self.role = "system"
        for field, role in ROLE_OF_FIELD.items():
            if getattr(self, field) and self.role != role:
                raise ValueError(f"only a message of the role {role} takes {field}")
        if self.tools and self.content:
            raise ValueError("a message takes either tools or content")
        if self.content is None and self.role != "assistant" and not self.tools:
            raise ValueError("content is missing")
        return self


class JsonSchema(StrictModel):
    """The schema that a reply is asked to follow."""

    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field(alias="schema")  # pydantic's models have a method named `schema`.
    strict: bool | None = None


class ResponseFormat(StrictModel):
    """The form of reply that the prompt asks for. Decoding is not constrained to it."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def check_schema_suits_type(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema, and no other, takes a json_schema")
        return self


class ChatRequest(BaseRequest):
    """The body of `/v1/chat/completions`."""

    messages: Annotated[FailFastList[Message], Field(min_length=1)]
    max_completion_tokens: PositiveInteger | None = None
    reasoning_effort: Literal["none", "low", "high", "max"] | None = None
    tools: FailFastList[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    modalities: FailFastList[Literal["text"]] = ["text"]
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    # These three are labels, which change nothing.
    metadata: dict[str, str] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    @property
    def num_top_logprobs(self) -> int | None:
        """How many of the likeliest tokens to report, or None if no log-probabilities are wanted."""
        return self.top_logprobs if self.logprobs else None


ApiRequest = ChatRequest | CompletionRequest


def parse_request(request_class: type[ApiRequest], body: bytes, precheck: Callable[[object], None]) -> ApiRequest:
    """Parse and validate a body, or raise a 400. `precheck` sees the raw JSON first, and may refuse it."""
    try:
        data = json.loads(body)
        precheck(data)
        return request_class.model_validate(data)
    except ValidationError as error:
        raise first_failure(error) from None
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from None


def first_failure(error: ValidationError) -> ApiError:
    """Describe what is wrong with the first field that failed, with a path such as `messages.0.role`."""
    failures = error.errors(include_input=False)
    first_field = failures[0]["loc"][:1]
    in_first_field = [failure for failure in failures if failure["loc"][:1] == first_field]
    # Every member of a union reports a failure. The deepest is from the member that the client meant.
    deepest = max(in_first_field, key=lambda failure: len(failure["loc"]))
    path = ".".join(str(key)[:80] for key in deepest["loc"] if not is_union_label(key))
    return ApiError(400, f"{path or 'The body'}: {deepest['msg']:.300}", param=path or None)


def is_union_label(key: str | int) -> bool:
    """Tell whether a step of an error's location is pydantic's name for a union's member, and not a key of the body."""
    return "[" in str(key) or key in ("str", "Tool")
