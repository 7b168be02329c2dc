"""`kimi-k3 generate` and `kimi-k3 chat`."""

import argparse
import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tqdm import tqdm

from ..chat.pictures import Picture
from .source import find, load_processor, load_to_run
from .streaming import ReplyPrinter

BAR = "Reading the prompt: {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left"
PROGRESS_DELAY = 2  # seconds


class Speaker:
    """A model that prints its replies."""

    def __init__(self, args: argparse.Namespace) -> None:
        folder = find(args.model)
        self.args, self.processor = args, load_processor(folder, args)
        self.tokenizer, self.model = self.processor.tokenizer, load_to_run(folder, args)
        self.prefixes = self.model.prefix_store(args.prefix_memory) if args.command == "chat" else None
        torch.seed() if args.seed is None else torch.manual_seed(args.seed)

    def answer(self, messages: list[dict[str, Any]]) -> dict[str, Any]:
        options = {"thinking": not self.args.no_thinking, "thinking_effort": self.args.effort}
        inputs = self.processor(messages=messages, **options)
        ids = inputs.pop("input_ids")[0].tolist()
        return self.complete(ids, prefix=ids, **{key: inputs.get(key) for key in ("pixel_values", "grid_thws")})

    def complete(self, ids: list[int], prefix: list[int], **images: Any) -> dict[str, Any]:
        limit = self.model.config.get_text_config().max_position_embeddings
        if len(ids) >= limit:
            raise ValueError(f"The prompt has {len(ids):,} tokens, and this model's context is {limit:,}")
        room, prompt = min(self.args.max_new_tokens, limit - len(ids)), torch.tensor([ids], device=self.model.device)
        with self.progress(len(ids)) as finish, ReplyPrinter(self.tokenizer.reply_parser(prefix), finish) as printer:
            self.model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                **images,
                prefixes=self.prefixes,
                prompt_lookup_num_tokens=self.args.lookup,
                streamer=printer,
                max_new_tokens=room,
                max_length=None,
                eos_token_id=self.tokenizer.reply_end_ids,
                pad_token_id=self.tokenizer.pad_token_id,
                **self.sampling(),
            )
        if printer.cut_short:
            print(f"kimi-k3: stopped at the limit of {room:,} new tokens", file=sys.stderr)
        if self.args.report:
            print(self.model.memory_report(measure_disk=False), file=sys.stderr)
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

            def advance(layer: object, inputs: Any, options: Any, outputs: object) -> None:
                if not bar.n:  # a snapshot may have spared some
                    bar.total = (tokens + inputs[0].shape[1] - options["context"].cache.get_seq_length()) * len(layers)
                bar.update(inputs[0].shape[1])

            for layer in layers:
                stack.enter_context(layer.register_forward_hook(advance, with_kwargs=True))
            yield stack.close


def opening(args: argparse.Namespace) -> list[dict[str, Any]]:
    return [{"role": "system", "content": args.system}] if args.system else []


def generate(args: argparse.Namespace) -> None:
    prompt = sys.stdin.buffer.read().decode("utf-8-sig") if args.prompt == "-" else args.prompt
    if not prompt:
        raise ValueError("The prompt is empty")
    if args.raw and (args.system or args.image):
        raise ValueError("--system and --image need a chat, and --raw continues plain text")
    images = [{"type": "image", "image": Picture(name)} for name in args.image]
    speaker = Speaker(args)
    if args.raw:
        speaker.complete(speaker.tokenizer.encode(prompt, allow_special_tokens=False), prefix=[])
    else:
        speaker.answer([*opening(args), {"role": "user", "content": [*images, {"type": "text", "text": prompt}]}])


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
