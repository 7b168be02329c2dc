"""Printing a reply as it is generated: the answer to standard output, and the reasoning to standard error."""

import json
import sys
from collections.abc import Callable, Iterable

from torch import Tensor

from ..chat.reply_parser import Delta, ReplyParser

DIM, NORMAL = "\x1b[2m", "\x1b[0m"


class ReplyPrinter:
    """A streamer for `generate`. Leaving its `with` block ends the last line, however the reply ended."""

    def __init__(self, parser: ReplyParser, on_token: Callable[[], None]) -> None:
        self.parser, self.on_token = parser, on_token
        self.seen_prompt = self.cut_short = False
        self.channel: str | None = None

    def put(self, ids: Tensor) -> None:
        if self.seen_prompt:
            self.on_token()
            self.show(self.parser.feed(ids.flatten().tolist()))
        self.seen_prompt = True

    def end(self) -> None:
        self.cut_short = not self.parser.done
        self.show(self.parser.finish())
        for call in self.parser.message.get("tool_calls", ()):
            self.switch_to(None)
            print(json.dumps(call["function"], ensure_ascii=False))

    def show(self, deltas: Iterable[Delta]) -> None:
        for delta in deltas:
            self.switch_to(delta.channel)
            self.write(delta.text)

    def switch_to(self, channel: str | None) -> None:
        if self.channel not in (None, channel):
            self.write("\n")
        self.channel = channel

    def write(self, text: str) -> None:
        if self.channel == "content":
            print(text, end="", flush=True)
        else:
            print(f"{DIM}{text}{NORMAL}" if sys.stderr.isatty() else text, end="", file=sys.stderr, flush=True)

    def __enter__(self) -> "ReplyPrinter":
        return self

    def __exit__(self, *_: object) -> None:
        self.switch_to(None)
