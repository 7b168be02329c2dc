"""From a request to the ids, images and sampling settings of its jobs."""

import base64
import binascii
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..chat.chat_format import image_parts
from ..chat.pictures import Picture
from ..inference.prompt_images import PromptImages
from .errors import ApiError
from .sampling import Sampler
from .schema import MOST_CHOICES, ChatRequest, CompletionRequest, Request, Tool

MOST_IMAGES, MOST_IMAGE_TOKENS = 256, 1 << 17
CHARACTERS_PER_TOKEN = 32  # more than any real text has


class Prompt(NamedTuple):
    ids: list[int]
    images: PromptImages | None = None


@dataclass
class Prompter:
    model: Any
    processor: Any
    context: int

    @property
    def vocabulary(self) -> int:
        return min(len(self.processor.tokenizer), self.model.config.get_text_config().vocab_size)

    def prompts(self, request: Request) -> list[Prompt]:
        """One for each choice."""
        try:
            prompts = [self.chat(request)] if isinstance(request, ChatRequest) else self.texts(request)  # type: ignore[arg-type]
        except (ValueError, TypeError, RecursionError) as error:
            raise ApiError(400, str(error)) from None
        for prompt in prompts:
            self.check_length(len(prompt.ids))
        return [prompt for prompt in prompts for _ in range(request.n)]

    def check_length(self, tokens: int, remark: str = "") -> None:
        if tokens >= self.context:
            message = f"The prompt has {remark}{tokens:,} tokens, and the context holds {self.context:,} with the reply"
            raise ApiError(400, message, code="context_length_exceeded")

    def check_roughly(self, body: Any) -> None:
        """Refuse a chat that is far too long before any of it is checked or encoded."""
        pending = [body.get(key) for key in ("messages", "tools", "response_format")] if isinstance(body, dict) else []
        tokens = 0
        while pending:
            if isinstance(value := pending.pop(), dict):
                tokens += len(value) + 16 * ("role" in value)
                pending += (inner for key, inner in value.items() if key != "image_url")
            elif isinstance(value, list | str):
                tokens += len(value) // (CHARACTERS_PER_TOKEN if isinstance(value, str) else 2)
                pending += () if isinstance(value, str) else value
            self.check_length(tokens // 2, "over ")

    def check_ids(self, ids: Sequence[int], param: str) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self.vocabulary:
            raise ApiError(400, f"{param}: ids run from 0 to {self.vocabulary - 1}", param)

    def texts(self, request: CompletionRequest) -> list[Prompt]:
        given = request.prompt
        if len(given) * request.n > MOST_CHOICES or not all(given):
            raise ApiError(400, f"A request takes up to {MOST_CHOICES} choices, and no empty prompt", "prompt")
        prompts = []
        for prompt in given:
            self.check_length(len(prompt) // CHARACTERS_PER_TOKEN, "over ")
            ids = (
                self.processor.tokenizer.encode(prompt, allow_special_tokens=False)
                if isinstance(prompt, str)
                else prompt
            )
            self.check_ids(ids, "prompt")
            prompts.append(Prompt(ids))
        return prompts

    def chat(self, request: ChatRequest) -> Prompt:
        if request.top_logprobs and not request.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        messages = [message.model_dump(exclude_none=True) for message in request.messages]
        self.open_images([part for _, part in image_parts(messages)])
        inputs = self.processor(messages=messages, return_tensors=None, **chat_options(request))
        if "pixel_values" not in inputs:
            return Prompt(inputs["input_ids"][0])
        ids = inputs.convert_to_tensors("pt")["input_ids"]
        pixels = inputs["pixel_values"].to(self.model.dtype)
        return Prompt(ids[0].tolist(), PromptImages(self.model.base_model, ids, None, pixels, inputs["grid_thws"]))

    def open_images(self, parts: Sequence[Any]) -> None:
        """Put a `Picture` in place of each data URL. The processor would open any other URL, and a path."""
        if parts and getattr(self.model, "vision_tower", None) is None:
            raise ApiError(400, "This model has no vision tower, and reads text only", "messages")
        tokens = 0
        for count, part in enumerate(parts, 1):
            header, _, data = part["image_url"]["url"].partition(",")
            if not (header.startswith("data:") and header.endswith(";base64")):
                raise ApiError(400, "An image must be a base64 data URL: this server opens no file or URL", "messages")
            try:
                part["image_url"] = picture = Picture(base64.b64decode("".join(data.split()), validate=True))
            except binascii.Error as error:
                raise ApiError(400, f"An image's data is not base64: {error}", "messages") from None
            self.check_length(tokens := tokens + self.processor.image_processor.tokens(*picture.image.size), "over ")
            if count > MOST_IMAGES or tokens > MOST_IMAGE_TOKENS:
                raise ApiError(
                    400, f"A request takes {MOST_IMAGES} images, of {MOST_IMAGE_TOKENS:,} tokens in all", "messages"
                )

    def reply_limit(self, request: Request, prompt: Prompt) -> int:
        limits = [x for x in (request.max_tokens, getattr(request, "max_completion_tokens", None)) if x is not None]
        return min([*limits, self.context - len(prompt.ids)])

    def sampler(self, request: Request, choice: int) -> Sampler:
        """What a request leaves out is the model's own setting, or else OpenAI's default."""
        bias, own = {int(token): value for token, value in request.logit_bias.items()}, self.model.generation_config
        self.check_ids(list(bias), "logit_bias")
        defaults = {"temperature": 1.0, "top_p": 1.0, "top_k": 0}
        for source in own, request:
            defaults |= {key: value for key in defaults if (value := getattr(source, key)) is not None}
        is_chat = isinstance(request, ChatRequest)
        return Sampler(
            **defaults,  # type: ignore[arg-type]
            frequency_penalty=request.frequency_penalty,
            presence_penalty=request.presence_penalty,
            bias=bias,
            words=self.vocabulary,
            seed=None if request.seed is None else request.seed + choice,
            logprobs=(request.top_logprobs if request.logprobs else None) if is_chat else request.logprobs,  # type: ignore[attr-defined]
        )


def chat_options(request: ChatRequest) -> dict[str, Any]:
    tools, choice, form = request.tools, request.tool_choice, request.response_format
    if isinstance(choice, Tool):  # the format has no words for one named tool
        if any(message.tools for message in request.messages):
            raise ApiError(400, "A named tool_choice needs all tools under tools, and none in messages", "tool_choice")
        tools, choice = [tool for tool in tools if tool.function.name == choice.function.name], "required"
    if choice == "required" and not tools and not any(message.tools for message in request.messages):
        raise ApiError(400, "tool_choice asks for a tool that is not in tools", "tool_choice")
    schema = None
    if form.json_schema is not None:
        described = {"description": form.json_schema.description} if form.json_schema.description else {}
        schema = described | form.json_schema.schema_
    return {
        "tools": [tool.model_dump(exclude_none=True) for tool in tools],
        "tool_choice": choice,
        "response_format": form.type,
        "response_schema": schema,
        "thinking": request.reasoning_effort != "none",
        "thinking_effort": None if request.reasoning_effort == "none" else request.reasoning_effort,
    }
