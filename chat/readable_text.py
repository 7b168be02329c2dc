"""How the chat format's markup reads once special tokens are skipped.

The answer stays bare. Reasoning and tool calls get the plain tags that readers and reward functions know from other
models, and a message starts with a line that names its role:

    user
    When is high tide?
    assistant
    <think>The tool knows.</think>Checking.<tool_call>{"name": "tide", "arguments": {"port": "Brest"}}</tool_call>

transformers' streamers decode a growing list of ids, print what is new, and start a new list after each line. So more
ids only ever add to the end of the text, and no line depends on the one before it. That is also why a reply, which
starts inside its reasoning, has no `<think>`.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence

from .chat_format import CLOSE, END_OF_MESSAGE, OPEN, SEP
from .reply_parser import ARGUMENT_TAGS, KNOWN_TAGS, ReplyParser

_TAG = re.compile("|".join(KNOWN_TAGS).encode())
_ROLE = re.compile(rb' role="([^"]*)"')
_TAGS_WITH_ATTRIBUTES = ("message", "call", *ARGUMENT_TAGS)
REASONING_END = "</think>"
_PLAIN_TAGS = {(OPEN, "think"): b"<think>", (CLOSE, "think"): REASONING_END.encode(), (OPEN, "call"): b"<tool_call>"}
_CALL_END = b"</tool_call>"


class ReadableText:
    """Works out what each of a row's tokens adds to its text.

    Args:
        token_ids: Any part of a prompt or a reply.
        token_bytes: The bytes of every token, by id.
        control_tokens: The spelling of every control token, by id.
        special_ids: The tokens that add nothing.

    Attributes:
        pieces: The bytes that each token adds. All that a marker adds is given to its last token.
        has_markup: Whether the text differs from the ids by more than their special tokens.
    """

    def __init__(
        self,
        token_ids: Sequence[int],
        token_bytes: Sequence[bytes],
        control_tokens: Mapping[int, str],
        special_ids: Collection[int],
    ) -> None:
        self._token_ids = token_ids
        self._token_bytes = token_bytes
        self._control_tokens = control_tokens
        self._call_start: int | None = None  # This is the position of the open call's marker.
        self._call_body_start = 0
        self.pieces = [b"" if token_id in special_ids else token_bytes[token_id] for token_id in token_ids]
        self.has_markup = False

        delimiters = [
            position
            for position, token_id in enumerate(token_ids)
            if control_tokens.get(token_id) in (OPEN, CLOSE, SEP, END_OF_MESSAGE)
        ]
        for position in delimiters:
            self.pieces[position] = b""
        for position, next_position in zip(delimiters, [*delimiters[1:], len(token_ids)], strict=False):
            if self._control_at(position) == END_OF_MESSAGE:
                self._end_call(position)
                continue
            self.has_markup = True
            if self._control_at(position) != SEP:
                self._rewrite_marker(position, next_position)
        if self._call_start is not None:  # As in a parsed message, a call that was cut short has no arguments.
            self._hide(self._call_body_start, len(token_ids))

    def _control_at(self, position: int) -> str | None:
        if position == len(self._token_ids):
            return None
        return self._control_tokens.get(self._token_ids[position])

    def _hide(self, start: int, stop: int) -> None:
        self.pieces[start:stop] = [b""] * (stop - start)

    def _rewrite_marker(self, start: int, stop: int) -> None:
        """Replace the marker whose `<|open|>` or `<|close|>` is at `start`, and whose text runs up to `stop`."""
        text = b"".join(self.pieces[start:stop])
        is_arriving = stop == len(self._token_ids)
        match = _TAG.match(text)
        if match is None:
            if is_arriving and any(tag.encode().startswith(text) for tag in KNOWN_TAGS):
                self._hide(start, stop)
            return  # What follows a stray control token is ordinary text.

        tag = match[0].decode()
        kind = self._control_at(start) or ""
        after_tag = text[match.end() :]
        # The plain tag does not wait for `<|sep|>`, or a streamer could start a new list in the middle of the marker.
        replacement = _PLAIN_TAGS.get((kind, tag), b"")
        if kind == CLOSE or tag not in _TAGS_WITH_ATTRIBUTES:
            replacement += after_tag  # Without a separator, the reply's text runs on from the tag.
        elif tag == "message" and not is_arriving:
            replacement = self._role_line(after_tag, start)

        if self._control_at(stop) == SEP:
            stop += 1
        self._hide(start, stop)
        if tag not in ARGUMENT_TAGS:
            self._end_call(start)
        self.pieces[stop - 1] = replacement
        if (kind, tag) == (OPEN, "call"):
            self._call_start = start
            self._call_body_start = stop

    def _role_line(self, attributes: bytes, position: int) -> bytes:
        role = _ROLE.search(attributes)
        if role is None:
            return b""
        if self._call_start is None:
            earlier = (self.pieces[index] for index in reversed(range(position)))
            previous = next(filter(None, earlier), b"\n")
        else:
            previous = _CALL_END
        line_break = b"" if previous.endswith(b"\n") else b"\n"
        return line_break + role[1] + b"\n"

    def _end_call(self, position: int) -> None:
        """Write the open call as JSON, which holds no line break at which a streamer would forget the call."""
        if self._call_start is None:
            return
        parser = ReplyParser(self._token_bytes, self._control_tokens, prefix=[], end_ids=())
        parser.feed(self._token_ids[self._call_start : position])
        parser.finish(is_complete=True)
        text = "".join(json.dumps(call["function"], ensure_ascii=False) for call in parser.tool_calls())
        self._hide(self._call_body_start, position)
        self.pieces[position] = text.encode(errors="replace") + _CALL_END
        self._call_start = None
