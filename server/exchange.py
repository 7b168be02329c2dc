"""One request's life: its jobs in the engine, and their pieces on the way to the client."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from .engine import Job
from .errors import ApiError
from .prompts import Prompter
from .replies import ChatReply, Piece, Reply, TextReply, whole
from .schema import ChatRequest, Request

KEEP_ALIVE = 15  # seconds. A long prompt would otherwise outlast a client's or a proxy's patience


class Exchange:
    """It is made off the event loop, since encoding a prompt takes time."""

    def __init__(self, request: Request, prompter: Prompter, name: str, loop: asyncio.AbstractEventLoop) -> None:
        self.request, self.loop, self.is_chat = request, loop, isinstance(request, ChatRequest)
        self.events: asyncio.Queue[Piece | ApiError] = asyncio.Queue()
        self.head = {
            "id": f"{'chat' * self.is_chat}cmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": name,
        }
        tokenizer, prompts = prompter.processor.tokenizer, prompter.prompts(request)
        ends = tokenizer.reply_end_ids
        self.prompt_tokens = sum(len(prompt.ids) for prompt in prompts[:: request.n])
        self.jobs, self.replies = list[Job](), list[Reply]()
        self.collected: list[list[Piece]] = [[] for _ in prompts]
        for index, prompt in enumerate(prompts):
            sampler = prompter.sampler(request, index % request.n)
            common = (
                index,
                tokenizer,
                ends,
                prompter.reply_limit(request, prompt),
                request.stop,
                sampler.logprobs is not None,
            )
            if isinstance(request, ChatRequest):
                reply: Reply = ChatReply(
                    *common, self.send, prompt=prompt.ids, has_one_call=not request.parallel_tool_calls
                )
            else:
                reply = TextReply(*common, self.send, offset=len(tokenizer.decode(prompt.ids)))
            self.replies.append(reply)
            leader = self.jobs[index - index % request.n] if index % request.n else None
            self.jobs.append(Job(list(prompt.ids), sampler, reply, prompt.images, leader))

    def send(self, event: Piece | ApiError) -> None:
        if isinstance(event, dict) and not self.request.stream:
            self.collected[event["index"]].append(event)
            if event["finish_reason"] is None:  # waking the event loop would take the interpreter from the engine
                return
        self.loop.call_soon_threadsafe(self.events.put_nowait, event)

    async def pieces(self) -> AsyncIterator[Piece | None]:
        """With a None whenever nothing has come for a while."""
        unfinished = len(self.jobs)
        while unfinished:
            try:
                async with asyncio.timeout(KEEP_ALIVE):
                    event = await self.events.get()
            except TimeoutError:
                yield None
                continue
            if isinstance(event, ApiError):
                raise event
            unfinished -= event["finish_reason"] is not None
            yield event

    def usage(self) -> dict[str, Any]:
        made, cached = sum(x.tokens for x in self.replies), sum(x.cached_tokens for x in self.jobs[:: self.request.n])
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": made,
            "total_tokens": self.prompt_tokens + made,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": sum(x.reasoning_tokens for x in self.replies)},
        }

    async def whole(self) -> dict[str, Any]:
        async for _ in self.pieces():
            pass
        choices = [whole(pieces, self.replies[0].has_logprobs) for pieces in self.collected]
        kind = "chat.completion" if self.is_chat else "text_completion"
        return self.head | {"object": kind, "choices": choices, "usage": self.usage()}

    async def stream(self) -> AsyncIterator[str]:
        head = self.head | {"object": "chat.completion.chunk" if self.is_chat else "text_completion"}
        for index in range(len(self.jobs) * self.is_chat):
            opening = {"index": index, "delta": {"role": "assistant"}, "logprobs": None, "finish_reason": None}
            yield event(head | {"choices": [opening]})
        try:
            async for piece in self.pieces():
                yield ": working\n\n" if piece is None else event(head | {"choices": [piece]})
            if self.request.stream_options.include_usage:
                yield event(head | {"choices": [], "usage": self.usage()})
        except ApiError as error:
            yield event(error.body())
        yield "data: [DONE]\n\n"


def event(data: object) -> str:
    return f"data: {json.dumps(data)}\n\n"
