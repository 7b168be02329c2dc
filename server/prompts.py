"""Turns a validated request into the token ids, images and sampling settings of its jobs."""

import base64
import binascii
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from transformers import PreTrainedModel

from ..chat.chat_format import image_parts
from ..chat.images import LazyImage
from ..inference.prompt_images import PromptImages
from ..processing_kimi_k3 import KimiK3Processor
from .defaults import GenerationSettings
from .errors import ApiError
from .sampling import Sampler
from .schema import MAX_CHOICES, ApiRequest, ChatRequest, CompletionRequest, ResponseFormat, Tool

MAX_IMAGES = 256
MAX_IMAGE_TOKENS = 1 << 17
MAX_CHARACTERS_PER_TOKEN = 32  # No real text averages this many, so it gives a lower bound on a text's tokens.
TOKENS_PER_MESSAGE = 16  # The markers around a message take about this many.


class Prompt(NamedTuple):
    """An encoded prompt, with the images that fill its placeholder tokens."""

    token_ids: list[int]
    images: PromptImages | None = None


@dataclass
class RequestEncoder:
    """Encodes requests for one model, and refuses those that it cannot take."""

    model: PreTrainedModel
    processor: KimiK3Processor
    max_context: int  # A prompt and its reply may have this many tokens together.

    def __post_init__(self) -> None:
        end_ids = self.processor.tokenizer.reply_end_ids
        self.defaults = GenerationSettings.from_checkpoint(self.model.generation_config, end_ids)

    @property
    def vocab_size(self) -> int:
        """The number of ids that both the tokenizer and the model know."""
        return min(len(self.processor.tokenizer), self.model.config.get_text_config().vocab_size)

    # Checks

    def check_length(self, num_tokens: int, is_lower_bound: bool = False) -> None:
        """Raise if a prompt of this length leaves no room for a reply."""
        if num_tokens >= self.max_context:
            amount = f"over {num_tokens:,}" if is_lower_bound else f"{num_tokens:,}"
            message = f"The prompt has {amount} tokens, and the context holds {self.max_context:,} with the reply"
            raise ApiError(400, message, code="context_length_exceeded")

    def check_estimated_length(self, body: object) -> None:
        """Refuse a chat that is far too long from its raw JSON, before any time goes into validating or encoding it."""
        if not isinstance(body, dict):
            return
        pending = [body.get(key) for key in ("messages", "tools", "response_format")]
        estimate = 0
        while pending:
            value = pending.pop()
            if isinstance(value, dict):
                estimate += len(value)
                if "role" in value:
                    estimate += TOKENS_PER_MESSAGE
                # An image's tokens do not follow from the length of its URL.
                pending.extend(child for key, child in value.items() if key != "image_url")
            elif isinstance(value, list):
                estimate += len(value) // 2
                pending.extend(value)
            elif isinstance(value, str):
                estimate += len(value) // MAX_CHARACTERS_PER_TOKEN
            # Halving the estimate leaves a margin for its errors.
            self.check_length(estimate // 2, is_lower_bound=True)

    def check_token_ids(self, token_ids: Sequence[int], param: str) -> None:
        if token_ids and (min(token_ids) < 0 or max(token_ids) >= self.vocab_size):
            raise ApiError(400, f"{param}: ids run from 0 to {self.vocab_size - 1}", param=param)

    # Prompts

    def encode(self, request: ApiRequest) -> list[Prompt]:
        """Return the request's prompts. A chat has one, and a text completion may have several."""
        try:
            prompts = [self.encode_chat(request)] if isinstance(request, ChatRequest) else self.encode_texts(request)
        except (ValueError, TypeError, RecursionError) as error:
            raise ApiError(400, str(error)) from None
        for prompt in prompts:
            self.check_length(len(prompt.token_ids))
        return prompts

    def encode_texts(self, request: CompletionRequest) -> list[Prompt]:
        if len(request.prompt) * request.n > MAX_CHOICES or not all(request.prompt):
            raise ApiError(400, f"A request takes up to {MAX_CHOICES} choices, and no empty prompt", param="prompt")
        prompts = []
        for text_or_ids in request.prompt:
            self.check_length(len(text_or_ids) // MAX_CHARACTERS_PER_TOKEN, is_lower_bound=True)
            if isinstance(text_or_ids, str):
                token_ids = self.processor.tokenizer.encode(text_or_ids, allow_special_tokens=False)
            else:
                token_ids = text_or_ids
            self.check_token_ids(token_ids, "prompt")
            prompts.append(Prompt(token_ids))
        return prompts

    def encode_chat(self, request: ChatRequest) -> Prompt:
        if request.top_logprobs and not request.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        offers_tools = request.tools or any(message.tools for message in request.messages)
        if offers_tools and not self.processor.tokenizer.has_k3_replies:
            reason = "This model has a chat format of its own, whose tool calls the server cannot parse"
            raise ApiError(400, reason, param="tools")
        messages = [message.model_dump(exclude_none=True) for message in request.messages]
        # The parts are dictionaries of this copy of the messages, so they may be changed in place.
        self.open_images([cast(dict[str, Any], image.part) for image in image_parts(messages)])
        inputs = self.processor(messages=messages, return_tensors=None, **chat_template_options(request))
        if "pixel_values" not in inputs:
            return Prompt(inputs["input_ids"][0])

        input_ids = inputs.convert_to_tensors("pt")["input_ids"]
        images = PromptImages(
            self.model.base_model,
            input_ids,
            attention_mask=None,
            pixel_values=inputs["pixel_values"].to(self.model.dtype),
            grid_thws=inputs["grid_thws"],
        )
        return Prompt(input_ids[0].tolist(), images)

    def open_images(self, parts: Sequence[dict[str, Any]]) -> None:
        """Put a `LazyImage` in place of each image part's URL, since the processor would open any URL or path."""
        if parts and getattr(self.model, "vision_tower", None) is None:
            raise ApiError(400, "This model has no vision tower, and reads text only", param="messages")
        num_tokens = 0
        for num_images, part in enumerate(parts, start=1):
            picture = open_data_url(part["image_url"]["url"])
            part["image_url"] = picture
            num_tokens += self.processor.image_processor.tokens(*picture.image.size)
            self.check_length(num_tokens, is_lower_bound=True)
            if num_images > MAX_IMAGES or num_tokens > MAX_IMAGE_TOKENS:
                message = f"A request takes {MAX_IMAGES} images, of {MAX_IMAGE_TOKENS:,} tokens in all"
                raise ApiError(400, message, param="messages")

    # Settings for the reply

    def max_reply_tokens(self, request: ApiRequest, prompt: Prompt) -> int:
        """Return the request's tightest limit, or else the checkpoint's, within the room left in the context."""
        room = self.max_context - len(prompt.token_ids)
        limits = [request.max_tokens]
        if isinstance(request, ChatRequest):
            limits.append(request.max_completion_tokens)
        given_limits = [limit for limit in limits if limit is not None]
        if given_limits:
            return min(room, *given_limits)
        try:
            return min(room, self.defaults.default_reply_tokens(len(prompt.token_ids), otherwise=room))
        except ValueError as error:
            raise ApiError(400, str(error), param="max_tokens") from None

    def make_sampler(self, request: ApiRequest, choice_number: int) -> Sampler:
        """Return the sampler for one of a prompt's `n` choices, which each get a seed of their own."""
        logit_bias = {int(token_id): bias for token_id, bias in request.logit_bias.items()}
        self.check_token_ids(list(logit_bias), "logit_bias")
        return Sampler(
            settings=self.defaults.with_choices(request.temperature, request.top_p, request.top_k),
            frequency_penalty=request.frequency_penalty,
            presence_penalty=request.presence_penalty,
            logit_bias=logit_bias,
            seed=None if request.seed is None else request.seed + choice_number,
            num_top_logprobs=request.num_top_logprobs,
            vocab_size=self.vocab_size,
        )


def open_data_url(url: str) -> LazyImage:
    """Open the image in a base64 data URL, and refuse any other URL."""
    header, _, data = url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise ApiError(400, "An image must be a base64 data URL: this server opens no file or URL", param="messages")
    try:
        return LazyImage(base64.b64decode("".join(data.split()), validate=True))
    except binascii.Error as error:
        raise ApiError(400, f"An image's data is not base64: {error}", param="messages") from None


def chat_template_options(request: ChatRequest) -> dict[str, Any]:
    """Translate a request's tools, response format and reasoning effort into keywords for `apply_chat_template`."""
    tools = request.tools
    tool_choice = request.tool_choice
    has_tools_in_messages = any(message.tools for message in request.messages)
    if isinstance(tool_choice, Tool):
        # The chat format cannot ask for one tool by name, so that tool is offered alone and a call is required.
        if has_tools_in_messages:
            reason = "A named tool_choice needs all tools under tools, and none in messages"
            raise ApiError(400, reason, param="tool_choice")
        tools = [tool for tool in tools if tool.function.name == tool_choice.function.name]
        tool_choice = "required"
    if tool_choice == "required" and not tools and not has_tools_in_messages:
        raise ApiError(400, "tool_choice asks for a tool that is not in tools", param="tool_choice")

    # Defaults are left out, since a checkpoint's own template refuses the options that it does not know.
    response_type = request.response_format.type
    options: dict[str, Any] = {
        "tools": [tool.model_dump(exclude_none=True) for tool in tools],
        "tool_choice": None if tool_choice == "auto" else tool_choice,
        "response_format": None if response_type == "text" else response_type,
        "response_schema": response_schema(request.response_format),
    }
    if request.reasoning_effort == "none":
        options["thinking"] = False
    else:
        options["reasoning_effort"] = request.reasoning_effort
    return options


def response_schema(response_format: ResponseFormat) -> dict[str, Any] | None:
    """Return the JSON schema to show the model, with the description that the request gives beside it."""
    json_schema = response_format.json_schema
    if json_schema is None:
        return None
    description = {"description": json_schema.description} if json_schema.description else {}
    return description | json_schema.schema_
