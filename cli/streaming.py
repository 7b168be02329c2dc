"""What the terminal shows during `generate`: a progress bar for the prompt, and then the reply as it grows."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

from torch import Tensor, nn
from tqdm import tqdm
from transformers import PreTrainedModel

from ..chat.reply_parser import Delta, ReplyParser

BAR_FORMAT = "Reading the prompt: {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left"
BAR_DELAY_SECONDS = 2
ANSI_DIM = "\x1b[2m"
ANSI_RESET = "\x1b[0m"


@contextlib.contextmanager
def prompt_progress(model: PreTrainedModel, prompt_length: int) -> Iterator[Callable[[], None]]:
    """Show a bar over the layers and the prompt's chunks, if the prompt takes more than a moment.

    It gives a function to call at the first new token. That ends the bar and removes its hooks, which slow decoding.
    """
    layers = model.base_model.layers[:-1]  # A hook on the last layer would make it compute every position.
    with contextlib.ExitStack() as stack:
        total = prompt_length * len(layers)
        bar = tqdm(total=total, bar_format=BAR_FORMAT, delay=BAR_DELAY_SECONDS, leave=False, disable=None)
        stack.enter_context(bar)

        def advance(layer: nn.Module, args: tuple[Tensor, ...], kwargs: Mapping[str, Any], output: object) -> None:
            hidden_states = args[0]
            chunk_length = hidden_states.shape[1]
            if bar.n == 0:
                # A snapshot of an earlier prompt may have filled the cache with a part of this one.
                num_reused = kwargs["context"].cache.get_seq_length() - chunk_length
                bar.total = (prompt_length - num_reused) * len(layers)
            bar.update(chunk_length)

        for layer in layers:
            stack.enter_context(layer.register_forward_hook(advance, with_kwargs=True))
        yield stack.close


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
