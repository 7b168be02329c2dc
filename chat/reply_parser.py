"""The streaming parser that turns a reply's token ids into reasoning, content and tool calls.

chat_format.py shows the elements of a reply. A "marker" here is the opening or the closing of an element, from
`<|open|>` or `<|close|>` to `<|sep|>`. The parser reads ids and not text, so that a marker which the model only spells
out is not taken for a real one.
"""

import codecs
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal, NamedTuple

from .chat_format import CLOSE, END_OF_MESSAGE, OPEN, SEP, unescape_attribute

Channel = Literal["reasoning_content", "content"]  # These are the fields of a message that stream as text.

ARGUMENT_TAGS = ("argument", "json")
KNOWN_TAGS = ("think", "response", "tools", "call", *ARGUMENT_TAGS, "message")
_KNOWN_TAG = re.compile("|".join(KNOWN_TAGS))
_ATTRIBUTE = re.compile(r' (\w+)="([^"]*)"')
# Batched generation fills finished rows with padding, and some configurations stop at [EOS].
_PADDING_TOKENS = ("[PAD]", "[EOS]")


class Delta(NamedTuple):
    """New text for one field of the message, in whole characters."""

    channel: Channel
    text: str


@dataclass
class _Marker:
    """An opening or a closing whose tag and attributes are still arriving."""

    is_opening: bool
    pieces: list[str] = field(default_factory=list)


@dataclass
class _Argument:
    """An `argument` element, or a `json` element, which has no key and holds all of a call's arguments."""

    key: str | None
    is_string: bool
    pieces: list[str] = field(default_factory=list)


@dataclass
class _Call:
    """A `call` element, with the arguments that have begun so far."""

    name: str
    arguments: list[_Argument] = field(default_factory=list)


class ReplyParser:
    """Parses one reply. It reads one id at a time, so the result cannot depend on how the reply was split.

    An element also ends where the next one begins, because the model sometimes leaves out a closing marker.

    Args:
        token_bytes: The bytes of every token, by id.
        control_tokens: The spelling of every control token, by id.
        prefix: The ids of the prompt, which say what element the reply starts in.
        end_ids: Further ids that end the reply, such as those of the checkpoint's generation config.
    """

    def __init__(
        self,
        token_bytes: Sequence[bytes],
        control_tokens: Mapping[int, str],
        prefix: Sequence[int],
        end_ids: Collection[int],
    ) -> None:
        self._token_bytes = token_bytes
        self._control_tokens = control_tokens
        self._utf8_decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

        # New text goes to the marker if there is one, or else to the argument, or else to the channel.
        self._marker: _Marker | None = None
        self._argument: _Argument | None = None
        self._channel: Channel | None = "content"  # It is None among the tool calls, where loose text is dropped.
        self._call: _Call | None = None

        self._channel_pieces: dict[Channel, list[str]] = {"content": []}
        self._closed_calls: list[_Call] = []
        self._pending_deltas: list[Delta] = []
        self.done = False  # Once the reply has ended, further ids are ignored.

        self._end_ids: Collection[int] = ()  # They end the reply, but not the part of it that the prompt holds.
        self.feed(self._unfinished_message(prefix))  # The prompt's text is not new, so its deltas are dropped.
        self._end_ids = end_ids

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message so far, with any part of it that the prefix held."""
        message: dict[str, Any] = {"role": "assistant"}
        for channel in ("reasoning_content", "content"):
            if channel in self._channel_pieces:
                message[channel] = "".join(self._channel_pieces[channel])
        if self._closed_calls:
            message["tool_calls"] = self.tool_calls()
        return message

    def tool_calls(self, skipped: int = 0) -> list[dict[str, Any]]:
        """Return the calls that have been closed, except for the first `skipped` of them."""
        return [
            {"type": "function", "function": {"name": call.name, "arguments": _parse_arguments(call.arguments)}}
            for call in self._closed_calls[skipped:]
        ]

    def channel_of(self, token_id: int) -> Channel | None:
        """Return the field that this token would add its text to, if it came next."""
        is_text = token_id not in self._control_tokens and token_id not in self._end_ids
        if self.done or not is_text or self._marker is not None or self._argument is not None:
            return None
        return self._channel

    def feed(self, ids: Iterable[int]) -> list[Delta]:
        """Read the next token ids, from a list or a 1-D array or tensor, and return the text that they complete."""
        for token_id in map(int, ids):
            if self.done:
                break
            if token_id in self._control_tokens:
                self._read_control_token(self._control_tokens[token_id])
                if token_id in self._end_ids:
                    self._end_reply()
            elif token_id in self._end_ids:
                self._end_reply()
            elif 0 <= token_id < len(self._token_bytes):
                self._add_text(self._utf8_decoder.decode(self._token_bytes[token_id]))
            else:
                raise ValueError(f"id {token_id} is outside the vocabulary of {len(self._token_bytes)} tokens")
        return self._take_deltas()

    def finish(self, is_complete: bool = False) -> list[Delta]:
        """End the reply, and return the text that was held back. An incomplete character becomes U+FFFD.

        A call that is still open counts only if the reply `is_complete`.
        """
        self._end_reply()
        if is_complete:
            self._end_call()
        return self._take_deltas()

    def _end_reply(self) -> None:
        """Stop reading. A call that is still open was cut short, and may lack arguments, so it does not count."""
        self._add_text(self._utf8_decoder.decode(b"", final=True))
        self._end_marker(has_separator=False)
        self.done = True

    def _end_call(self) -> None:
        """Keep the open call, which the model has finished. One that names no tool cannot be made."""
        if self._call is not None and self._call.name:
            self._closed_calls.append(self._call)
        self._call = None

    def _unfinished_message(self, prefix: Sequence[int]) -> list[int]:
        """Return the ids of the message that the prompt leaves open, if there is one, without padding."""
        start = len(prefix)
        for position in reversed(range(len(prefix))):
            control_token = self._control_tokens.get(prefix[position])
            if control_token == END_OF_MESSAGE:
                break
            if control_token == OPEN:
                start = position
                # A pipeline may have dropped the special tokens that end the earlier messages.
                tag = b"".join(self._token_bytes[token_id] for token_id in prefix[position + 1 : position + 8])
                if tag.startswith(b"message"):
                    break
        return [token_id for token_id in prefix[start:] if self._control_tokens.get(token_id) not in _PADDING_TOKENS]

    def _take_deltas(self) -> list[Delta]:
        """Return the deltas since the last call, with neighbours of the same channel joined."""
        runs = groupby(self._pending_deltas, key=lambda delta: delta.channel)
        joined = [Delta(channel, "".join(delta.text for delta in run)) for channel, run in runs]
        self._pending_deltas = []
        return joined

    def _add_text(self, text: str) -> None:
        if not text or self.done:
            return
        if self._marker is not None:
            self._marker.pieces.append(text)
        elif self._argument is not None:
            self._argument.pieces.append(text)
        elif self._channel is not None:
            self._channel_pieces[self._channel].append(text)
            self._pending_deltas.append(Delta(self._channel, text))

    def _read_control_token(self, control_token: str) -> None:
        """Act on a control token. One that has no part in the format is dropped."""
        self._add_text(self._utf8_decoder.decode(b"", final=True))  # No character reaches across a control token.
        if control_token == SEP:
            self._end_marker(has_separator=True)
        elif control_token in (OPEN, CLOSE):
            self._end_marker(has_separator=False)
            self._marker = _Marker(is_opening=control_token == OPEN)
        elif control_token == END_OF_MESSAGE:
            self._end_reply()
            self._end_call()
        elif control_token in _PADDING_TOKENS:
            self._end_reply()

    def _end_marker(self, has_separator: bool) -> None:
        """Open or close the element that the current marker names. A marker with an unknown tag is dropped."""
        marker = self._marker
        if marker is None:
            return
        self._marker = None

        text = "".join(marker.pieces)
        match = _KNOWN_TAG.match(text)
        if match is None:
            return
        tag = match.group()
        after_tag = text[match.end() :]
        if has_separator and after_tag and not after_tag[0].isspace():
            return  # This is another tag, which only starts like a known one.

        if marker.is_opening:
            attributes = {key: unescape_attribute(value) for key, value in _ATTRIBUTE.findall(after_tag)}
            self._open_element(tag, attributes)
        else:
            self._close_element(tag)
        if not has_separator and tag in ("think", "response"):
            self._add_text(after_tag)  # Without the separator, the reply's text ran on from the tag.

    def _open_element(self, tag: str, attributes: Mapping[str, str]) -> None:
        if tag in ARGUMENT_TAGS:
            self._open_argument(tag, attributes)
            return
        self._argument = None
        self._end_call()
        if tag == "call":
            self._call = _Call(attributes.get("tool", ""))
        if tag == "think":
            self._channel = "reasoning_content"
            self._channel_pieces.setdefault("reasoning_content", [])
        elif tag in ("tools", "call"):
            self._channel = None
        else:
            self._channel = "content"

    def _open_argument(self, tag: str, attributes: Mapping[str, str]) -> None:
        """Start an argument. If it lies outside a call or lacks its key, its text is read and then dropped."""
        key = attributes.get("key") if tag == "argument" else None
        self._argument = _Argument(key, is_string=attributes.get("type") == "string")
        if self._call is not None and (tag == "json" or key is not None):
            self._call.arguments.append(self._argument)

    def _close_element(self, tag: str) -> None:
        self._argument = None
        if tag in ARGUMENT_TAGS:
            return
        self._end_call()
        if tag == "message":
            self.done = True
        elif tag != "call":
            self._channel = "content"


class PlainReplyParser(ReplyParser):
    """Reads a reply in another model's format. All up to its end is content, with any markup spelled out."""

    def __init__(self, token_bytes: Sequence[bytes], end_ids: Collection[int]) -> None:
        super().__init__(token_bytes, control_tokens={}, prefix=[], end_ids=end_ids)


def _parse_arguments(arguments: Iterable[_Argument]) -> dict[str, Any] | str:
    """Return a call's arguments as a dict.

    If a `json` element holds no object, its text is returned instead, which the chat format renders again as it was.
    """
    values = {}
    for argument in arguments:
        text = "".join(argument.pieces)
        value = text if argument.is_string else _parse_json_or_keep_text(text)
        if argument.key is not None:
            values[argument.key] = value
        elif isinstance(value, dict):
            values.update(value)
        elif text:
            return text
    return values


def _parse_json_or_keep_text(text: str) -> object:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return text
