"""Printing a reply as it grows."""

import json
import sys
from collections.abc import Callable, Iterable
from typing import Self

from torch import Tensor

from ..chat.reply_parser import Delta, ReplyParser

ANSI_DIM = "\x1b[2m"
ANSI_RESET = "\x1b[0m"


class ReplyPrinter:
    """A streamer for `generate`, which prints the answer to standard output and the reasoning to standard error.

    Leaving its `with` block ends the last line, however the reply ended.
    """

    def __init__(self, parser: ReplyParser, on_token: Callable[[], None]) -> None:
        self.parser = parser
        self.on_token = on_token
        self.has_seen_prompt = False
        self.is_cut_short = False  # Generation stopped before the model had ended its reply.
        self.channel: str | None = None  # This is the channel, such as "content", whose line is not yet ended.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end_line()

    def put(self, token_ids: Tensor) -> None:
        """Take new tokens from `generate`, whose first call brings the prompt."""
        if not self.has_seen_prompt:
            self.has_seen_prompt = True
            return
        self.on_token()
        self.print_deltas(self.parser.feed(token_ids.flatten().tolist()))

    def end(self) -> None:
        """Print the text that the parser has held back, and then each tool call as a line of JSON."""
        self.is_cut_short = not self.parser.done
        self.print_deltas(self.parser.finish())
        for call in self.parser.message.get("tool_calls", ()):
            self.end_line()
            print(json.dumps(call["function"], ensure_ascii=False))

    def print_deltas(self, deltas: Iterable[Delta]) -> None:
        for delta in deltas:
            if delta.channel != self.channel:
                self.end_line()
                self.channel = delta.channel
            self.write(delta.text)

    def end_line(self) -> None:
        if self.channel is not None:
            self.write("\n")
            self.channel = None

    def write(self, text: str) -> None:
        """Print text on the current channel's stream. A terminal shows reasoning dimmed."""
        if self.channel == "content":
            print(text, end="", flush=True)
            return
        if sys.stderr.isatty():
            text = f"{ANSI_DIM}{text}{ANSI_RESET}"
        print(text, end="", file=sys.stderr, flush=True)
