"""Turns a job's tokens into the chunks of a streamed reply.

A reply that is not streamed is joined from the same chunks, so the two cannot differ.
"""

import codecs
import json
import uuid
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from ..chat.reply_parser import Delta
from ..tokenization_kimi import TikTokenTokenizer
from .errors import ApiError
from .sampling import SampledToken

Chunk = dict[str, Any]  # This is what a streamed event holds for one choice: an entry of its `choices`.
Sender = Callable[[Chunk | ApiError], None]


class StopStrings:
    """Finds the first stop string in a text that arrives in parts, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops = stops
        self.held_text = ""
        self.is_hit = False

    def feed(self, text: str, is_last: bool) -> str:
        """Take the next part, and return the text that is now certain to come before any stop string."""
        text = self.held_text + text
        self.held_text = ""
        stop_start = self.find_stop(text)
        if stop_start is not None:
            self.is_hit = True
            return text[:stop_start]
        if is_last or not self.stops:
            return text
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self.stops):
                self.held_text = text[start:]
                return text[:start]
        return text

    def find_stop(self, text: str) -> int | None:
        """Return the start of the stop string that ends first, which does not depend on how the text was split."""
        matches = []
        for stop in self.stops:
            start = text.find(stop)
            if start >= 0:
                matches.append((start + len(stop), start))
        if not matches:
            return None
        _, start = min(matches)
        return start


class ReplySettings(NamedTuple):
    """What all the choices of one prompt have in common."""

    tokenizer: TikTokenTokenizer
    end_ids: Collection[int]
    max_tokens: int
    stop_strings: Sequence[str]
    has_logprobs: bool


class Reply:
    """The choice at `index` of a response. It listens to a job, and calls `send` with each chunk or with an error."""

    def __init__(self, index: int, settings: ReplySettings, send: Sender) -> None:
        self.index = index
        self.settings = settings
        self.send = send
        self.tokenizer = settings.tokenizer
        self.stop_strings = StopStrings(settings.stop_strings)
        self.num_tokens = 0
        self.num_reasoning_tokens = 0

    def on_token(self, token: SampledToken) -> bool:
        """Send what the token adds, if anything, and return whether the reply goes on."""
        self.num_tokens += 1
        if token.token_id in self.settings.end_ids:
            finish_reason = "stop"
        elif self.num_tokens == self.settings.max_tokens:
            finish_reason = "length"
        else:
            finish_reason = None
        chunk = self.make_chunk(token, finish_reason)
        if any(chunk.values()):
            self.send({"index": self.index, **chunk})
        return chunk["finish_reason"] is None

    def on_error(self, error: ApiError) -> None:
        self.send(error)

    def make_chunk(self, token: SampledToken, finish_reason: str | None) -> Chunk:
        """Return the token's chunk, without its index. The chunk may end the reply for a reason of its own."""
        raise NotImplementedError

    def token_text(self, token_id: int) -> str:
        """Spell one token, with escapes for bytes that are only a part of a character."""
        return self.tokenizer.token_bytes(token_id).decode(errors="backslashreplace")


class TextReply(Reply):
    """A choice of `/v1/completions`. `text_offset` is the length of the prompt in characters."""

    def __init__(self, index: int, settings: ReplySettings, send: Sender, text_offset: int) -> None:
        super().__init__(index, settings, send)
        self.utf8_decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.text_offset = text_offset

    def make_chunk(self, token: SampledToken, finish_reason: str | None) -> Chunk:
        is_last = finish_reason is not None
        is_end_token = finish_reason == "stop"
        token_bytes = b"" if is_end_token else self.tokenizer.token_bytes(token.token_id)
        text = self.utf8_decoder.decode(token_bytes, final=is_last)
        logprobs = self.logprobs_of(token) if self.settings.has_logprobs and not is_end_token else None
        self.text_offset += len(text)

        text = self.stop_strings.feed(text, is_last)
        if self.stop_strings.is_hit:
            finish_reason = "stop"
        return {"text": text, "logprobs": logprobs, "finish_reason": finish_reason}

    def logprobs_of(self, token: SampledToken) -> dict[str, list[Any]]:
        """Return the chunk's `logprobs`. In this format, the top tokens always include the sampled one."""
        text = self.token_text(token.token_id)
        top_logprobs = {self.token_text(token_id): logprob for token_id, logprob in token.top_logprobs}
        top_logprobs[text] = token.logprob
        return {
            "tokens": [text],
            "token_logprobs": [token.logprob],
            "top_logprobs": [top_logprobs],
            "text_offset": [self.text_offset],
        }


class ChatReply(Reply):
    """A choice of `/v1/chat/completions`, parsed into reasoning, content and tool calls.

    Stop strings end the content, but not the reasoning. A tool call is sent once it is whole.
    """

    def __init__(
        self, index: int, settings: ReplySettings, send: Sender, prompt_ids: Sequence[int], ends_after_call: bool
    ) -> None:
        super().__init__(index, settings, send)
        self.parser = self.tokenizer.reply_parser(prompt_ids, settings.end_ids)
        self.ends_after_call = ends_after_call
        self.num_calls = 0

    def make_chunk(self, token: SampledToken, finish_reason: str | None) -> Chunk:
        channel = self.parser.channel_of(token.token_id)
        if channel == "reasoning_content":
            self.num_reasoning_tokens += 1
        text_deltas = self.parser.feed([token.token_id])
        new_calls = self.parser.tool_calls(self.num_calls)
        if self.parser.done or (new_calls and self.ends_after_call):
            finish_reason = "stop"
        is_last = finish_reason is not None
        if is_last:
            text_deltas = text_deltas + self.parser.finish()

        delta = self.text_fields(text_deltas, is_last)
        if new_calls:
            numbered_calls = enumerate(new_calls, start=self.num_calls)
            delta["tool_calls"] = [format_tool_call(call["function"], index) for index, call in numbered_calls]
            self.num_calls += len(new_calls)

        if self.stop_strings.is_hit:
            finish_reason = "stop"
        elif finish_reason == "stop" and self.num_calls:
            finish_reason = "tool_calls"

        logprobs = None
        if self.settings.has_logprobs and channel is not None:
            logprobs = self.logprobs_of(token, channel)
        return {"delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}

    def text_fields(self, deltas: Sequence[Delta], is_last: bool) -> dict[str, Any]:
        """Return the new reasoning and content, leaving out whichever is empty."""
        reasoning = "".join(delta.text for delta in deltas if delta.channel == "reasoning_content")
        content = "".join(delta.text for delta in deltas if delta.channel == "content")
        fields = {"reasoning_content": reasoning, "content": self.stop_strings.feed(content, is_last)}
        return {name: text for name, text in fields.items() if text}

    def logprobs_of(self, token: SampledToken, channel: str) -> dict[str, list[Any]]:
        """Return the chunk's `logprobs`, under the field that the token adds to. The format always has `content`."""
        entry = self.logprob_entry(token.token_id, token.logprob)
        entry["top_logprobs"] = [self.logprob_entry(token_id, logprob) for token_id, logprob in token.top_logprobs]
        return {"content": [], channel: [entry]}

    def logprob_entry(self, token_id: int, logprob: float) -> dict[str, Any]:
        token_bytes = self.tokenizer.token_bytes(token_id)
        return {"token": self.token_text(token_id), "logprob": logprob, "bytes": list(token_bytes)}


def format_tool_call(function: dict[str, Any], index: int) -> dict[str, Any]:
    """Return a parsed call as the API streams it: with a new id, and with its arguments as JSON text."""
    arguments = function["arguments"]
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    call_id = f"call_{uuid.uuid4().hex[:24]}"
    return {"index": index, "id": call_id, "type": "function", "function": function | {"arguments": arguments}}


def join_text_chunks(chunks: Sequence[Chunk]) -> dict[str, Any]:
    """Return the whole choice that the chunks of a `TextReply` add up to."""
    last_chunk = chunks[-1]
    return {
        "index": last_chunk["index"],
        "finish_reason": last_chunk["finish_reason"],
        "text": "".join(chunk["text"] for chunk in chunks),
        "logprobs": join_logprobs(chunks) or None,
    }


def join_chat_chunks(chunks: Sequence[Chunk], has_logprobs: bool) -> dict[str, Any]:
    """Return the whole choice that the chunks of a `ChatReply` add up to."""
    deltas = [chunk["delta"] for chunk in chunks]
    content = "".join(delta.get("content", "") for delta in deltas)
    reasoning = "".join(delta.get("reasoning_content", "") for delta in deltas)
    message: dict[str, Any] = {"role": "assistant", "content": content, "reasoning_content": reasoning or None}
    calls = [call for delta in deltas for call in delta.get("tool_calls", ())]
    if calls:
        message["content"] = content or None
        # Only a streamed call has an index.
        message["tool_calls"] = [{key: value for key, value in call.items() if key != "index"} for call in calls]

    last_chunk = chunks[-1]
    return {
        "index": last_chunk["index"],
        "finish_reason": last_chunk["finish_reason"],
        "message": message,
        "logprobs": {"content": [], **join_logprobs(chunks)} if has_logprobs else None,
    }


def join_logprobs(chunks: Sequence[Chunk]) -> dict[str, list[Any]]:
    """Concatenate the lists in the chunks' `logprobs`, key by key."""
    joined: dict[str, list[Any]] = {}
    for chunk in chunks:
        for key, entries in (chunk["logprobs"] or {}).items():
            joined.setdefault(key, []).extend(entries)
    return joined
