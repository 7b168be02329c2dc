"""The progress bar that a terminal shows while the model reads a long prompt."""

import sys
from typing import Self

from tqdm import tqdm
from transformers import PreTrainedModel

from ..cache.model_cache import caches_in
from ..network.sequences import PassContext

BAR_FORMAT = "Reading the prompt: {percentage:3.0f}%|{bar}| {n:,}/{total:,}, {rate_noinv_fmt}, {remaining} left"
BAR_DELAY_SECONDS = 2
REDRAW_SECONDS = 0.1
# The rate follows about the last fifty redraws, since it differs from layer to layer and falls as the context grows.
RATE_SMOOTHING = 0.02


class PromptProgress:
    """Counts a prompt's tokens on standard error, if that is a terminal, from the start of its `with` block to `close`.

    One chunk may take minutes, so each layer that it has passed counts for a share of its tokens.
    """

    def __init__(self, model: PreTrainedModel, prompt_length: int) -> None:
        self.runtime = model.base_model.runtime
        self.num_layers = len(model.base_model.layers)
        self.prompt_length = prompt_length
        self.chunk_start = 0
        self.bar: tqdm | None = None

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            self.runtime.on_layer = self.advance
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def advance(self, layer_idx: int, num_tokens: int, context: PassContext) -> None:
        """Note that a chunk has come to this layer."""
        if layer_idx == 0 and context.cache is not None:
            self.chunk_start = caches_in(context.cache)[0].get_seq_length()
        if self.bar is None:
            self.bar = self.open_bar(num_reused=self.chunk_start)
        position = self.chunk_start + num_tokens * layer_idx // self.num_layers
        # Before the first new token, a draft may run past the prompt, and guidance runs a short prompt of its own.
        self.bar.update(max(0, min(position, self.prompt_length) - self.bar.n))

    def open_bar(self, num_reused: int) -> tqdm:
        """Start the bar after the tokens that came from a snapshot, so that they do not count towards the rate."""
        return tqdm(
            total=self.prompt_length,
            initial=num_reused,
            unit=" tokens",
            bar_format=BAR_FORMAT,
            delay=BAR_DELAY_SECONDS,
            mininterval=REDRAW_SECONDS,
            miniters=1,
            smoothing=RATE_SMOOTHING,
            dynamic_ncols=True,
            leave=False,
        )

    def close(self) -> None:
        """Clear the bar's line, and stop counting."""
        self.runtime.on_layer = None
        if self.bar is not None:
            self.bar.close()
