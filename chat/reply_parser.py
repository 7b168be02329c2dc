"""Reads a reply as it is generated: ids become reasoning, content and tool calls."""

import codecs
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal, NamedTuple

from .chat_format import CLOSE, END_OF_MESSAGE, OPEN, SEP, unescape

Channel = Literal["reasoning_content", "content"]

_TAG = re.compile(r"think|response|tools|call|argument|json|message")
_ATTRIBUTE = re.compile(r' (\w+)="([^"]*)"')
# Batched generation fills finished rows with padding, and some configurations stop at [EOS].
_FILLERS = ("[PAD]", "[EOS]")


class Delta(NamedTuple):
    """New text for one field of the message, in whole characters."""

    channel: Channel
    text: str


@dataclass
class _Marker:
    """An opening or a closing whose tag and attributes are still arriving."""

    opens: bool
    header: list[str] = field(default_factory=list)


@dataclass
class _Argument:
    key: str | None  # None for a `json` element, which holds all the arguments.
    is_string: bool
    body: list[str] = field(default_factory=list)


@dataclass
class _Call:
    name: str
    arguments: list[_Argument] = field(default_factory=list)


class ReplyParser:
    """Takes one id at a time, so the result cannot depend on how the reply was split.

    An element also ends where the next one begins, as the model sometimes leaves out a closing marker.
    """

    def __init__(self, token_bytes: Sequence[bytes], controls: Mapping[int, str], prefix: Sequence[int]) -> None:
        self._token_bytes, self._controls = token_bytes, controls
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._texts: dict[Channel, list[str]] = {"content": []}
        self._channel: Channel | None = "content"  # None among tool calls, where loose text means nothing.
        self._marker: _Marker | None = None
        self._call: _Call | None = None
        self._argument: _Argument | None = None
        self._closed_calls: list[_Call] = []
        self._deltas: list[Delta] = []
        self.done = False  # The reply has ended, and further ids are ignored.
        self.feed(self._unfinished_message(prefix))

    @property
    def message(self) -> dict[str, Any]:
        """The assistant message so far, with any part of it that the prefix held."""
        message: dict[str, Any] = {"role": "assistant"}
        for channel in ("reasoning_content", "content"):
            if channel in self._texts:
                message[channel] = "".join(self._texts[channel])
        return message | {"tool_calls": self.tool_calls()} if self._closed_calls else message

    def tool_calls(self, skipped: int = 0) -> list[dict[str, Any]]:
        """Those that are closed, but for the first few."""
        return [
            {"type": "function", "function": {"name": call.name, "arguments": _read_arguments(call.arguments)}}
            for call in self._closed_calls[skipped:]
        ]

    def channel_of(self, token: int) -> Channel | None:
        """The field that this id would add its text to, if it came next."""
        return None if token in self._controls or self._marker or self._argument or self.done else self._channel

    def feed(self, ids: Iterable[int]) -> list[Delta]:
        """Takes the next ids (a list, or a 1-D array or tensor) and returns the text that they complete."""
        for token in map(int, ids):
            if self.done:
                break
            if token in self._controls:
                self._read_control(self._controls[token])
            elif 0 <= token < len(self._token_bytes):
                self._write(self._utf8.decode(self._token_bytes[token]))
            else:
                raise ValueError(f"id {token} is outside the vocabulary of {len(self._token_bytes)} tokens")
        return self._take_deltas()

    def finish(self) -> list[Delta]:
        """Ends the reply and returns what was held back; half a character becomes U+FFFD."""
        if not self.done:
            self._read_control(END_OF_MESSAGE)
        return self._take_deltas()

    def _unfinished_message(self, prefix: Sequence[int]) -> list[int]:
        start = len(prefix)
        for position in reversed(range(len(prefix))):
            control = self._controls.get(prefix[position])
            if control == END_OF_MESSAGE:
                break
            if control == OPEN:
                start = position
        return [token for token in prefix[start:] if self._controls.get(token) not in _FILLERS]

    def _take_deltas(self) -> list[Delta]:
        deltas, self._deltas = self._deltas, []
        runs = groupby(deltas, key=lambda delta: delta.channel)
        return [Delta(channel, "".join(delta.text for delta in run)) for channel, run in runs]

    def _write(self, text: str) -> None:
        if not text or self.done:
            return
        if self._marker is not None:
            self._marker.header.append(text)
        elif self._argument is not None:
            self._argument.body.append(text)
        elif self._channel is not None:
            self._texts[self._channel].append(text)
            self._deltas.append(Delta(self._channel, text))

    def _read_control(self, control: str) -> None:
        """Control tokens with no part in the format are dropped."""
        self._write(self._utf8.decode(b"", final=True))
        if control == SEP:
            self._end_marker(complete=True)
        elif control in (OPEN, CLOSE):
            self._end_marker(complete=False)
            self._marker = _Marker(opens=control == OPEN)
        elif control == END_OF_MESSAGE or control in _FILLERS:
            self._end_marker(complete=False)
            self.done = True

    def _end_marker(self, complete: bool) -> None:
        marker, self._marker = self._marker, None
        if marker is None:
            return
        header = "".join(marker.header)
        known = _TAG.match(header)
        if known is None:
            return
        tag, rest = known[0], header[known.end() :]
        if complete and rest[:1].strip():  # Another tag, which only starts like one of ours.
            return
        if marker.opens:
            self._open(tag, {key: unescape(value) for key, value in _ATTRIBUTE.findall(rest)})
        else:
            self._close(tag)
        if not complete and tag in ("think", "response"):  # With no separator, the text ran on from the tag.
            self._write(rest)

    def _open(self, tag: str, attributes: Mapping[str, str]) -> None:
        self._argument = None
        if tag in ("argument", "json"):
            key = attributes.get("key") if tag == "argument" else None
            self._argument = _Argument(key, is_string=attributes.get("type") == "string")
            if self._call is not None and (tag == "json" or key is not None):
                self._call.arguments.append(self._argument)
            return
        self._call = _Call(attributes.get("tool", "")) if tag == "call" else None
        if tag == "think":
            self._channel = "reasoning_content"
            self._texts.setdefault("reasoning_content", [])
        else:
            self._channel = None if tag in ("tools", "call") else "content"

    def _close(self, tag: str) -> None:
        self._argument = None
        if tag in ("argument", "json"):
            return
        if tag == "call" and self._call is not None and self._call.name:
            self._closed_calls.append(self._call)
        self._call = None
        if tag == "message":
            self.done = True
        elif tag != "call":
            self._channel = "content"


def _read_arguments(arguments: Iterable[_Argument]) -> dict[str, Any] | str:
    """A dict; or the text of a `json` element that holds no object, which the format renders again as it was."""
    values = {}
    for argument in arguments:
        text = "".join(argument.body)
        value = text if argument.is_string else _json_or_text(text)
        if argument.key is not None:
            values[argument.key] = value
        elif isinstance(value, dict):
            values.update(value)
        elif text:
            return text
    return values


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return text
