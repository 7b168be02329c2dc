"""From a job's tokens to the pieces of a reply. A whole reply is the sum of its pieces, so the two cannot differ."""

import codecs
import json
import uuid
from collections.abc import Callable, Collection, Sequence
from typing import Any

from ..chat.reply_parser import Delta
from .errors import ApiError
from .sampling import Choice

Piece = dict[str, Any]  # an entry of a streamed chunk's `choices`


class StopStrings:
    """Holds back the text that may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops, self.held, self.is_hit = stops, "", False

    def feed(self, text: str, is_last: bool) -> str:
        text, self.held = self.held + text, ""
        if hits := [(at + len(stop), at) for stop in self.stops if (at := text.find(stop)) >= 0]:
            self.is_hit = True
            return text[: min(hits)[1]]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self.stops))
        end = len(text) if is_last or not self.stops else next(starts, len(text))
        self.held = text[end:]
        return text[:end]


class Reply:
    """One choice. `send` gets each piece, or an error."""

    def __init__(
        self,
        index: int,
        tokenizer: Any,
        ends: Collection[int],
        limit: int,
        stops: Sequence[str],
        has_logprobs: bool,
        send: Callable[[Piece | ApiError], None],
    ) -> None:
        self.index, self.tokenizer, self.ends, self.limit, self.send = index, tokenizer, ends, limit, send
        self.stops, self.has_logprobs, self.tokens, self.reasoning_tokens = StopStrings(stops), has_logprobs, 0, 0

    def take(self, choice: Choice) -> bool:
        self.tokens += 1
        piece = self.read(
            choice, "stop" if choice.token in self.ends else "length" if self.tokens == self.limit else None
        )
        if any(piece.values()):
            self.send({"index": self.index, **piece})
        return piece["finish_reason"] is None

    def read(self, choice: Choice, reason: str | None) -> Piece:
        raise NotImplementedError

    def fail(self, error: ApiError) -> None:
        self.send(error)

    def spelling(self, token: int) -> str:
        return self.tokenizer.token_bytes(token).decode(errors="backslashreplace")


class TextReply(Reply):
    def __init__(self, *args: Any, offset: int) -> None:
        super().__init__(*args)
        self.utf8, self.offset = codecs.getincrementaldecoder("utf-8")(errors="replace"), offset

    def read(self, choice: Choice, reason: str | None) -> Piece:
        text = self.utf8.decode(
            b"" if reason == "stop" else self.tokenizer.token_bytes(choice.token), reason is not None
        )
        logprobs = None
        if self.has_logprobs and reason != "stop":
            best = {self.spelling(token): value for token, value in (*choice.best, choice[:2])}
            entry = {"tokens": self.spelling(choice.token), "token_logprobs": choice.logprob, "top_logprobs": best}
            logprobs = {key: [value] for key, value in (entry | {"text_offset": self.offset}).items()}
        self.offset += len(text)
        text = self.stops.feed(text, reason is not None)
        return {"text": text, "logprobs": logprobs, "finish_reason": "stop" if self.stops.is_hit else reason}


class ChatReply(Reply):
    """Stop strings end the content, not the reasoning. A tool call is sent once it is whole."""

    def __init__(self, *args: Any, prompt: Sequence[int], has_one_call: bool) -> None:
        super().__init__(*args)
        self.parser, self.has_one_call, self.calls = self.tokenizer.reply_parser(prompt), has_one_call, 0

    def read(self, choice: Choice, reason: str | None) -> Piece:
        channel = self.parser.channel_of(choice.token)
        self.reasoning_tokens += channel == "reasoning_content"
        deltas, calls = self.parser.feed([choice.token]), self.parser.tool_calls(self.calls)
        if self.parser.done or (calls and self.has_one_call):
            reason = "stop"
        delta = self.texts(deltas + (self.parser.finish() if reason else []), reason is not None)
        if calls:
            delta["tool_calls"] = [described(call["function"], index) for index, call in enumerate(calls, self.calls)]
            self.calls += len(calls)
        reason = "stop" if self.stops.is_hit else "tool_calls" if reason == "stop" and self.calls else reason
        logprobs = None
        if self.has_logprobs and channel is not None:
            best = [self.scored(token, value) for token, value in choice.best]
            logprobs = {"content": [], channel: [self.scored(*choice[:2]) | {"top_logprobs": best}]}
        return {"delta": delta, "logprobs": logprobs, "finish_reason": reason}

    def texts(self, deltas: Sequence[Delta], is_last: bool) -> dict[str, Any]:
        texts = {key: "".join(x.text for x in deltas if x.channel == key) for key in ("reasoning_content", "content")}
        texts["content"] = self.stops.feed(texts["content"], is_last)
        return {key: text for key, text in texts.items() if text}

    def scored(self, token: int, logprob: float) -> dict[str, Any]:
        return {"token": self.spelling(token), "logprob": logprob, "bytes": list(self.tokenizer.token_bytes(token))}


def described(function: dict[str, Any], index: int) -> dict[str, Any]:
    arguments = function["arguments"]
    function = function | {
        "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    }
    return {"index": index, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}


def whole(pieces: Sequence[Piece], has_logprobs: bool) -> dict[str, Any]:
    """The choice of a reply that is not streamed."""
    logprobs: dict[str, list[Any]] = {}
    for key, entries in (item for piece in pieces for item in (piece["logprobs"] or {}).items()):
        logprobs.setdefault(key, []).extend(entries)
    choice = {key: pieces[-1][key] for key in ("index", "finish_reason")}
    if "text" in pieces[-1]:
        return choice | {"text": "".join(piece["text"] for piece in pieces), "logprobs": logprobs or None}
    deltas = [piece["delta"] for piece in pieces]
    content, reasoning = ("".join(x.get(key, "") for x in deltas) for key in ("content", "reasoning_content"))
    message: dict[str, Any] = {"role": "assistant", "content": content, "reasoning_content": reasoning or None}
    if calls := [call for delta in deltas for call in delta.get("tool_calls", ())]:
        unnumbered = [{key: value for key, value in call.items() if key != "index"} for call in calls]
        message |= {"content": content or None, "tool_calls": unnumbered}
    return choice | {"message": message, "logprobs": {"content": [], **logprobs} if has_logprobs else None}
