"""`kimi-k3 generate` and `kimi-k3 chat`: running the model in a terminal."""

import argparse
import contextlib
import sys
from typing import Any

import torch
from torch import Tensor
from transformers import BatchFeature

from ..chat.images import LazyImage
from ..server.defaults import GenerationSettings
from .progress import PromptProgress
from .source import find_checkpoint, load_model_from_args, load_processor, read_config
from .streaming import ReplyPrinter

DEFAULT_MAX_NEW_TOKENS = 4096

Message = dict[str, Any]  # A message of a chat has a "role" and its "content".


def generate(args: argparse.Namespace) -> None:
    """Answer one prompt, or with `--raw` continue it as plain text."""
    # "utf-8-sig" drops the byte order mark that some programs put first.
    prompt = sys.stdin.buffer.read().decode("utf-8-sig") if args.prompt == "-" else args.prompt
    if not prompt:
        raise ValueError("The prompt is empty")
    if args.raw and (args.system or args.image):
        raise ValueError("--system and --image need a chat, and --raw continues plain text")
    images = [{"type": "image", "image": LazyImage(path)} for path in args.image]

    assistant = Assistant(args)
    # The prompt is encoded first, so that a fault in it costs neither a download nor the time to load.
    if args.raw:
        token_ids = assistant.encode_text(prompt)
        assistant.load_model()
        assistant.stream_reply(token_ids, parser_prefix=[])
    else:
        question = {"role": "user", "content": [*images, {"type": "text", "text": prompt}]}
        inputs = assistant.encode_chat([*system_messages(args), question])
        assistant.load_model()
        assistant.answer(inputs)


def chat(args: argparse.Namespace) -> None:
    """Answer each line of standard input, as the turns of one conversation."""
    assistant = Assistant(args)
    messages = system_messages(args)
    assistant.encode_chat([*messages, {"role": "user", "content": "Hi"}])  # The template may refuse an option.
    assistant.load_model()
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if not line.strip():
            continue
        question = {"role": "user", "content": line}
        with contextlib.suppress(KeyboardInterrupt):  # Ctrl-C stops the reply, and that turn is left out of the chat.
            reply = assistant.answer(assistant.encode_chat([*messages, question]))
            messages += [question, reply]


def system_messages(args: argparse.Namespace) -> list[Message]:
    return [{"role": "system", "content": args.system}] if args.system else []


class Assistant:
    """A model that prints its replies as it generates them. It can encode prompts before `load_model`."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.folder = find_checkpoint(args.model, args.revision)
        self.args = args
        self.processor = load_processor(self.folder, args)
        self.tokenizer = self.processor.tokenizer
        self.max_context = read_config(self.folder).get_text_config().max_position_embeddings

    def load_model(self) -> None:
        args = self.args
        self.model = load_model_from_args(self.folder, args)
        end_ids = self.tokenizer.reply_end_ids
        defaults = GenerationSettings.from_checkpoint(self.model.generation_config, end_ids, for_server=False)
        self.settings = defaults.with_choices(args.temperature, args.top_p)
        # Each turn of a chat starts with the earlier ones, which snapshots of the cache save from being read again.
        self.prefixes = self.model.prefix_store(args.prefix_memory) if args.command == "chat" else None
        if self.prefixes is not None:
            self.prefixes.watches_model = False  # Nothing changes the model during a chat.
        if args.seed is None:
            torch.seed()
        else:
            torch.manual_seed(args.seed)

    def encode_chat(self, messages: list[Message]) -> BatchFeature:
        # None leaves an option unset, since a checkpoint's own template refuses those that it does not know.
        thinking = False if self.args.no_thinking else None
        effort = None if self.args.effort == "max" else self.args.effort
        inputs = self.processor(messages=messages, enable_thinking=thinking, reasoning_effort=effort)
        self.check_length(inputs["input_ids"].shape[1])
        return inputs

    def encode_text(self, text: str) -> list[int]:
        """Encode plain text, with no chat format around it."""
        token_ids = self.tokenizer.encode(text, allow_special_tokens=False)
        self.check_length(len(token_ids))
        return token_ids

    def check_length(self, num_tokens: int) -> None:
        if num_tokens >= self.max_context:
            raise ValueError(f"The prompt has {num_tokens:,} tokens, and this model's context is {self.max_context:,}")

    def answer(self, inputs: BatchFeature) -> Message:
        """Print the reply to an encoded conversation, and return it as a message."""
        token_ids = inputs["input_ids"][0].tolist()
        return self.stream_reply(
            token_ids,
            parser_prefix=token_ids,
            pixel_values=inputs.get("pixel_values"),
            grid_thws=inputs.get("grid_thws"),
        )

    def stream_reply(self, token_ids: list[int], parser_prefix: list[int], **image_inputs: Tensor | None) -> Message:
        """Generate and print what follows these tokens. `parser_prefix` tells the parser which channel is open."""
        config = self.model.config.get_text_config()
        limit = self.args.max_new_tokens or self.settings.default_reply_tokens(len(token_ids), DEFAULT_MAX_NEW_TOKENS)
        max_new_tokens = min(limit, self.max_context - len(token_ids))
        input_ids = torch.tensor([token_ids], device=self.model.device)
        parser = self.tokenizer.reply_parser(parser_prefix, self.settings.end_ids)
        unspellable_ids = list(range(len(self.tokenizer), config.vocab_size))  # The head may have rows to spare.
        suppressed_ids = [*(self.model.generation_config.suppress_tokens or ()), *unspellable_ids]

        with (
            PromptProgress(self.model, len(token_ids)) as progress,
            ReplyPrinter(parser, on_token=progress.close) as printer,
        ):
            self.model.generate(
                input_ids,
                attention_mask=torch.ones_like(input_ids),
                **image_inputs,
                prefixes=self.prefixes,
                prompt_lookup_num_tokens=self.args.lookup,
                streamer=printer,
                max_new_tokens=max_new_tokens,
                max_length=None,
                suppress_tokens=suppressed_ids or None,
                pad_token_id=self.tokenizer.pad_token_id,
                **self.settings.generate_options(),
            )

        if printer.is_cut_short:
            max_time = self.model.generation_config.max_time
            time_limit = "" if max_time is None else f" or {max_time} seconds"
            print(f"kimi-k3: stopped at the limit of {max_new_tokens:,} new tokens{time_limit}", file=sys.stderr)
        if self.args.report:
            print(self.model.memory_report(measure_disk=False), file=sys.stderr)
        return parser.message
