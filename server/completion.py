"""One request under way: its jobs in the engine, and the response that is made of their chunks."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from .engine import Job
from .errors import ApiError
from .prompts import Prompt, RequestEncoder
from .replies import ChatReply, Chunk, Reply, ReplySettings, TextReply, join_chat_chunks, join_text_chunks
from .schema import ApiRequest, ChatRequest

KEEP_ALIVE_SECONDS = 15  # A long prompt would otherwise outlast a client's or a proxy's timeout.


class Completion:
    """The jobs and replies of one request, which has `n` choices for each of its prompts.

    Three threads use it. It is made on a worker thread, since encoding a prompt takes time. The engine's thread calls
    `send`, and the event loop reads the response from `stream` or `whole_body`.
    """

    def __init__(
        self, request: ApiRequest, encoder: RequestEncoder, model_name: str, loop: asyncio.AbstractEventLoop
    ) -> None:
        self.request = request
        self.loop = loop
        self.is_chat = isinstance(request, ChatRequest)
        self.events: asyncio.Queue[Chunk | ApiError] = asyncio.Queue()
        id_prefix = "chatcmpl" if self.is_chat else "cmpl"
        self.common_fields = {"id": f"{id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model_name}

        prompts = encoder.encode(request)
        self.num_prompt_tokens = sum(len(prompt.token_ids) for prompt in prompts)
        self.jobs: list[Job] = []
        self.replies: list[Reply] = []
        for prompt in prompts:
            self.add_choices(prompt, encoder)
        # A response that is not streamed gathers each choice's chunks here.
        self.collected_chunks: list[list[Chunk]] = [[] for _ in self.jobs]

    def add_choices(self, prompt: Prompt, encoder: RequestEncoder) -> None:
        """Add the `n` jobs of one prompt. The first leads the others, so that the prompt is fed only once."""
        request = self.request
        tokenizer = encoder.processor.tokenizer
        settings = ReplySettings(
            tokenizer=tokenizer,
            end_ids=encoder.defaults.end_ids,
            max_tokens=encoder.max_reply_tokens(request, prompt),
            stop_strings=request.stop,
            has_logprobs=request.num_top_logprobs is not None,
        )
        leader = None
        for choice_number in range(request.n):
            sampler = encoder.make_sampler(request, choice_number)
            reply = self.make_reply(len(self.replies), settings, prompt)
            job = Job(list(prompt.token_ids), sampler, reply, prompt.images, leader)
            self.replies.append(reply)
            self.jobs.append(job)
            if leader is None:
                leader = job

    def make_reply(self, index: int, settings: ReplySettings, prompt: Prompt) -> Reply:
        if isinstance(self.request, ChatRequest):
            ends_after_call = not self.request.parallel_tool_calls
            return ChatReply(index, settings, self.send, prompt.token_ids, ends_after_call)
        prompt_text = settings.tokenizer.decode(prompt.token_ids)
        return TextReply(index, settings, self.send, text_offset=len(prompt_text))

    def close(self) -> None:
        """Drop the jobs and replies. They refer back to this object, and the cycle would keep their memory."""
        self.jobs = []
        self.replies = []

    def send(self, event: Chunk | ApiError) -> None:
        """Pass a chunk or an error from the engine's thread to the event loop."""
        if isinstance(event, dict) and not self.request.stream:
            self.collected_chunks[event["index"]].append(event)
            # Waking the event loop takes the GIL from the engine, so only a choice's last chunk does it.
            if event["finish_reason"] is None:
                return
        self.loop.call_soon_threadsafe(self.events.put_nowait, event)

    async def receive_chunks(self) -> AsyncIterator[Chunk | None]:
        """Yield chunks until every choice has finished, and None whenever nothing has come for a while."""
        num_unfinished = len(self.jobs)
        while num_unfinished:
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    event = await self.events.get()
            except TimeoutError:
                yield None
                continue
            if isinstance(event, ApiError):
                raise event
            if event["finish_reason"] is not None:
                num_unfinished -= 1
            yield event

    def usage(self) -> dict[str, Any]:
        """Return the response's token counts. A prompt counts once, however many choices it has."""
        completion_tokens = sum(reply.num_tokens for reply in self.replies)
        reasoning_tokens = sum(reply.num_reasoning_tokens for reply in self.replies)
        cached_tokens = sum(job.num_reused_tokens for job in self.jobs if job.leader is None)
        return {
            "prompt_tokens": self.num_prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": self.num_prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
        }

    async def whole_body(self) -> dict[str, Any]:
        """Wait for every choice to finish, and return the body of a response that is not streamed."""
        async for _ in self.receive_chunks():
            pass
        if self.is_chat:
            object_type = "chat.completion"
            has_logprobs = self.request.num_top_logprobs is not None
            choices = [join_chat_chunks(chunks, has_logprobs) for chunks in self.collected_chunks]
        else:
            object_type = "text_completion"
            choices = [join_text_chunks(chunks) for chunks in self.collected_chunks]
        return self.common_fields | {"object": object_type, "choices": choices, "usage": self.usage()}

    async def stream(self) -> AsyncIterator[str]:
        """Yield the response as server-sent events. An error is an event too, as the status is already sent."""
        fields = self.common_fields | {"object": "chat.completion.chunk" if self.is_chat else "text_completion"}
        if self.is_chat:
            for index in range(len(self.jobs)):
                opening = {"index": index, "delta": {"role": "assistant"}, "logprobs": None, "finish_reason": None}
                yield data_event(fields | {"choices": [opening]})
        try:
            async for chunk in self.receive_chunks():
                if chunk is None:
                    yield ": working\n\n"  # Clients ignore a comment, but it keeps the connection open.
                else:
                    yield data_event(fields | {"choices": [chunk]})
            if self.request.stream_options.include_usage:
                yield data_event(fields | {"choices": [], "usage": self.usage()})
        except ApiError as error:
            yield data_event(error.body())
        yield "data: [DONE]\n\n"


def data_event(data: object) -> str:
    """Format a server-sent event that holds JSON."""
    return f"data: {json.dumps(data)}\n\n"
