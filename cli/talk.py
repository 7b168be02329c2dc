"""`kimi-k3 generate` and `kimi-k3 chat`."""

import argparse
import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tqdm import tqdm

from ..cache import KimiK3Cache
from ..chat_format import END_OF_MESSAGE
from ..generation import CACHE_KEY
from ..tokenization_kimi import TikTokenTokenizer
from .source import find, load_model
from .streaming import ReplyPrinter

BAR = "Reading the prompt: {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left"
PROGRESS_DELAY = 2  # seconds


class Speaker:
    """A model that prints its replies. It keeps its cache while each prompt goes on from the last reply."""

    def __init__(self, args: argparse.Namespace) -> None:
        folder = find(args.model)
        self.args, self.tokenizer = args, TikTokenTokenizer.from_pretrained(folder)
        self.model = load_model(folder, backend=args.backend, dtype=args.dtype, max_memory=args.max_memory)
        self.cache = KimiK3Cache(self.model.config)
        self.cached_ids: list[int] = []
        torch.seed() if args.seed is None else torch.manual_seed(args.seed)

    def answer(self, messages: list[dict[str, Any]]) -> dict[str, Any]:
        options = {"thinking": not self.args.no_thinking, "thinking_effort": self.args.effort}
        ids = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)
        return self.complete(ids, prefix=ids)

    def complete(self, ids: list[int], prefix: list[int]) -> dict[str, Any]:
        limit = self.model.config.get_text_config().max_position_embeddings
        if len(ids) >= limit:
            raise ValueError(f"The prompt has {len(ids):,} tokens, and this model's context is {limit:,}")
        known, self.cached_ids = self.cached_ids, []  # an interrupted call leaves nothing to go on from
        if not (0 < len(known) < len(ids) and ids[: len(known)] == known):
            self.cache.reset()
        room, prompt = min(self.args.max_new_tokens, limit - len(ids)), torch.tensor([ids])
        new = len(ids) - self.cache.get_seq_length()
        with self.progress(new) as finish, ReplyPrinter(self.tokenizer.reply_parser(prefix), finish) as printer:
            output = self.model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                **{CACHE_KEY: self.cache},
                streamer=printer,
                max_new_tokens=room,
                max_length=None,
                eos_token_id=self.tokenizer.convert_tokens_to_ids([END_OF_MESSAGE, self.tokenizer.eos_token]),
                pad_token_id=self.tokenizer.pad_token_id,
                **self.sampling(),
            )
        if printer.cut_short:
            print(f"kimi-k3: stopped at the limit of {room:,} new tokens", file=sys.stderr)
        if self.args.report:
            print(self.model.memory_report(measure_disk=False), file=sys.stderr)
        self.cached_ids = output[0, :-1].tolist()
        return printer.parser.message

    def sampling(self) -> dict[str, Any]:
        if self.args.temperature == 0:
            return {"do_sample": False, "temperature": None, "top_p": None, "top_k": None}
        given = {key: value for key in ("temperature", "top_p") if (value := getattr(self.args, key)) is not None}
        return given and given | {"do_sample": True}

    @contextlib.contextmanager
    def progress(self, tokens: int) -> Iterator[Callable[[], None]]:
        """A bar over the layers and the prompt's chunks, which shows if the prompt takes more than a moment.

        Gives a function that ends it, and removes the hooks, which would slow decoding.
        """
        layers = self.model.base_model.layers[:-1]  # a hook on the last would make it compute every position
        with contextlib.ExitStack() as stack:
            bar = tqdm(total=tokens * len(layers), bar_format=BAR, delay=PROGRESS_DELAY, leave=False, disable=None)
            stack.enter_context(bar)

            def advance(layer: object, inputs: Any, outputs: object) -> None:
                bar.update(inputs[0].shape[1])

            for layer in layers:
                stack.enter_context(layer.register_forward_hook(advance))
            yield stack.close


def opening(args: argparse.Namespace) -> list[dict[str, Any]]:
    return [{"role": "system", "content": args.system}] if args.system else []


def generate(args: argparse.Namespace) -> None:
    prompt = sys.stdin.buffer.read().decode("utf-8-sig") if args.prompt == "-" else args.prompt
    if not prompt:
        raise ValueError("The prompt is empty")
    if args.raw and args.system:
        raise ValueError("--system needs a chat, and --raw continues plain text")
    speaker = Speaker(args)
    if args.raw:
        speaker.complete(speaker.tokenizer.encode(prompt, allow_special_tokens=False), prefix=[])
    else:
        speaker.answer([*opening(args), {"role": "user", "content": prompt}])


def chat(args: argparse.Namespace) -> None:
    speaker, messages = Speaker(args), opening(args)
    while True:
        try:
            question = {"role": "user", "content": input("> " if sys.stdin.isatty() else "")}
        except EOFError:
            return
        if question["content"].strip():
            with contextlib.suppress(KeyboardInterrupt):  # the stopped turn is forgotten
                messages += [question, speaker.answer([*messages, question])]
