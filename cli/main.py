"""The command's arguments, and its one-line errors.

This file imports only the standard library. A subcommand's module, and torch with it, is imported when that
subcommand runs, so `--help` and mistakes in the arguments are answered at once.
"""

import argparse
import math
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import NoReturn

SOURCE_HELP = 'a checkpoint folder, a Hub id, or "demo"'
REVISION_HELP = "a Hub id's branch, tag or commit; default: main"
OUT_HELP = "a new folder, or one that the same command began"
FILE_HELP = "plain text, or chats in a .json or .jsonl file"
DEVICE_HELP = '"cpu" (the default), a GPU such as "cuda:0", or "auto"'
# These are the options of `prepare`, each with the matrices whose width it sets.
BITS_OPTIONS = {
    "--bits": "KDA's and the latent projections, shared experts and the dense MLP",
    "--mla-bits": "MLA's projections",
    "--head-bits": "the head",
}

EXIT_ERROR = 1
EXIT_USAGE = 2
# Shells report these two for a process that SIGINT or SIGPIPE has ended.
EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand, and return the exit status. A mistake of the user's gives one line and no traceback."""
    args = build_parser().parse_args(argv)
    try:
        module = import_module(f".{args.module}", __package__)
        run_command = getattr(module, args.command)
        run_command(args)
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, has all that it wants. Python flushes the output at exit, which must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_BROKEN_PIPE
    except (OSError, ValueError) as error:
        one_line = " ".join(str(error).split())
        print(f"kimi-k3: error: {one_line}", file=sys.stderr)
        return EXIT_ERROR
    return 0


class Parser(argparse.ArgumentParser):
    """A parser that reports a mistake in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(EXIT_USAGE, f"{self.prog}: error: {message}\n")


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="kimi-k3", description="Run Kimi-K3 and Kimi-K3.1 through transformers.")
    subparsers = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, summary: str, module: str) -> argparse.ArgumentParser:
        """Add a subcommand, which the function of the same name in `module` runs."""
        command = subparsers.add_parser(name, help=summary, description=summary)
        command.set_defaults(module=module)
        return command

    generate = add_command("generate", "Answer one prompt. Reasoning goes to standard error.", module="generation")
    add_generation_options(generate)
    generate.add_argument("prompt", metavar="PROMPT", help='the text, or "-" to read standard input')
    generate.add_argument("--raw", action="store_true", help="continue the text instead of answering it")
    generate.add_argument("--image", action="append", default=[], metavar="FILE", help="show it first; repeatable")

    serve = add_command("serve", "Serve the OpenAI API.", module="serve")
    add_server_options(serve)

    chat = add_command("chat", "Chat, a line at a time. Ctrl-C stops a reply, and Ctrl-D leaves.", module="generation")
    add_generation_options(chat)

    attach = add_command("attach", "Make OUT a remote-code checkpoint that links to SOURCE's weights.", module="attach")
    add_source(attach)
    attach.add_argument("out", metavar="OUT", help="a new folder, or one that attach made")

    prepare = add_command(
        "prepare", "Copy SOURCE to OUT with an int8 or int4 trunk. Run it again to resume.", module="prepare"
    )
    add_source(prepare)
    prepare.add_argument("out", metavar="OUT", help=OUT_HELP)
    for option, matrices in BITS_OPTIONS.items():
        prepare.add_argument(option, type=int, choices=[8, 4], default=8, help=f"for {matrices}; default: 8")

    prune = add_command(
        "prune", "Copy SOURCE to OUT with only each layer's best experts. Run it again to resume.", module="prune"
    )
    add_source(prune)
    add_pruning_options(prune)

    compare = add_command("compare", "Show how two models' predictions differ on FILE.", module="compare")
    add_comparison_options(compare)

    inspect = add_command(
        "inspect", "Check a checkpoint's headers, and show where its weights would go.", module="report"
    )
    add_memory_options(inspect)
    add_source(inspect)
    inspect.add_argument("--verify", action="store_true", help="read every file, and compare it with the Hub's hash")
    return parser


def add_source(command: argparse.ArgumentParser) -> None:
    command.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    add_revision(command)


def add_revision(command: argparse.ArgumentParser) -> None:
    command.add_argument("--revision", metavar="NAME", help=REVISION_HELP)


def add_memory_options(command: argparse.ArgumentParser) -> None:
    """Add the options that decide which weights fit in memory."""
    add = command.add_argument
    add("--dtype", choices=["auto", "bfloat16", "float32"], default="auto")
    add("--max-memory", type=lambda size: {"cpu": size}, metavar="SIZE", help="such as 64GB; default: what is free")


def add_sample_options(command: argparse.ArgumentParser) -> None:
    """Add the options of the subcommands that run a model over a file."""
    add_memory_options(command)
    add = command.add_argument
    add(
        "--context", type=bounded(int, 2), default=2048, metavar="N", help="cut text to N tokens a piece; default: 2048"
    )
    add("--batch-tokens", type=bounded(int, 1), metavar="N", help="at most; default: what fits, up to 65536")


def add_pruning_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("out", metavar="OUT", help=OUT_HELP)
    add("--keep", type=bounded(int, 1), required=True, metavar="N", help="the experts that each layer keeps")
    add_evidence = command.add_mutually_exclusive_group(required=True).add_argument
    add_evidence("--calibration", action="append", metavar="FILE", help=f"{FILE_HELP}; repeatable")
    add_evidence("--scores", metavar="FILE", help="the expert_scores.json of an earlier run on SOURCE")
    add_sample_options(command)
    add("--device", default="cpu", help=DEVICE_HELP)


def add_comparison_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("a", metavar="A", help=f"the original: {SOURCE_HELP}")
    add("b", metavar="B", help="the model to judge, with the same tokenizer")
    add("file", metavar="FILE", help=FILE_HELP)
    add("--revision-a", metavar="NAME", help=REVISION_HELP)
    add("--revision-b", metavar="NAME", help=REVISION_HELP)
    add_sample_options(command)


def add_model_options(command: argparse.ArgumentParser) -> None:
    """Add the options of every subcommand that runs a model."""
    add_memory_options(command)
    add = command.add_argument
    add("--model", default="demo", metavar="SOURCE", help=f"{SOURCE_HELP} (the default)")
    add_revision(command)
    add("--backend", choices=["auto", "torch", "cpu", "triton"], default="auto")
    add("--device", default="cpu", help=DEVICE_HELP)
    add("--image-tokens", type=bounded(int, 1), metavar="N", help="scale images down to about N tokens")
    add("--prefix-memory", metavar="SIZE", help="for snapshots of earlier prompts; 0 keeps none")


def add_server_options(command: argparse.ArgumentParser) -> None:
    add_model_options(command)
    add = command.add_argument
    add("--host", default="127.0.0.1", help="default: 127.0.0.1; any other needs an API key")
    add("--port", type=bounded(int, 0, 65535), default=8000, metavar="N", help="default: 8000")
    add("--api-key", metavar="KEY", help="default: $KIMI_K3_API_KEY, which other users cannot see")
    add("--max-batch", type=bounded(int, 1), default=32, metavar="N", help="replies at once; default: 32")
    add("--max-queue", type=bounded(int, 0), default=256, metavar="N", help="waiting; default: 256")
    add("--max-context", type=bounded(int, 1), metavar="N", help="tokens; default: the model's, or what fits")
    add(
        "--prompt-chunk",
        type=bounded(int, 1),
        metavar="N",
        help="prompt tokens in a step; default: 512, 4096 from disk, or all that fit if a GPU lacks experts",
    )


def add_generation_options(command: argparse.ArgumentParser) -> None:
    """Add the options that `generate` and `chat` share."""
    add_model_options(command)
    add = command.add_argument
    add("--system", metavar="TEXT", help="a system message")
    add("--effort", choices=["low", "high", "max"], default="max", help="how much to think")
    add("--no-thinking", action="store_true", help="answer without reasoning first")
    add("--max-new-tokens", type=bounded(int, 1), metavar="N", help="default: the model's, or 4096")
    add("--temperature", type=bounded(float, 0), metavar="T", help="0 is greedy; default: the model's, or 1")
    add("--top-p", type=bounded(float, 0, 1), metavar="P", help="sample from this share of the mass")
    add("--seed", type=bounded(int, 0, 2**63 - 1), metavar="N", help="make sampling repeatable")
    add("--lookup", type=bounded(int, 1, 31), metavar="N", help="draft N tokens from the prompt")
    add("--report", action="store_true", help="after each reply, show the memory and the hit rate")


def bounded(number_type: type[int | float], minimum: float, maximum: float = math.inf) -> Callable[[str], float]:
    """Make an argparse `type` that accepts a finite number within these bounds, both included."""

    def parse(text: str) -> float:
        value = number_type(text)
        if not minimum <= value <= maximum or value == math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not in the range from {minimum} to {maximum}")
        return value

    parse.__name__ = number_type.__name__  # argparse puts this name in its error, as in "invalid int value".
    return parse
