"""The command's arguments, and its one-line errors. Heavy imports wait until a subcommand runs."""

import argparse
import math
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import NoReturn

SOURCE_HELP = 'a checkpoint folder, a Hub id, or "demo"'
ROUNDED_BY = {
    "--bits": "KDA's and the latent projections, shared experts and the dense MLP",
    "--mla-bits": "MLA's projections",
    "--head-bits": "the head",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def number(kind: type, least: float, most: float = math.inf) -> Callable[[str], float]:
    def parse(text: str) -> float:
        value = kind(text)
        if not least <= value <= most or value == math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not in the range from {least} to {most}")
        return value

    parse.__name__ = kind.__name__
    return parse


def memory_options() -> Parser:
    options = Parser(add_help=False)
    options.add_argument("--dtype", choices=["auto", "bfloat16", "float32"], default="auto")
    options.add_argument(
        "--max-memory", type=lambda text: {"cpu": text}, metavar="SIZE", help="such as 64GB; default: what is free"
    )
    return options


def model_options() -> Parser:
    options = Parser(add_help=False, parents=[memory_options()])
    options.add_argument("--model", default="demo", metavar="SOURCE", help=f"{SOURCE_HELP} (the default)")
    options.add_argument("--backend", choices=["auto", "torch", "cpu", "triton"], default="auto")
    options.add_argument("--device", default="cpu", help='"cpu" (the default), a GPU such as "cuda:0", or "auto"')
    options.add_argument("--image-tokens", type=number(int, 1), metavar="N", help="scale images down to about N tokens")
    options.add_argument("--prefix-memory", metavar="SIZE", help="for snapshots of earlier prompts; 0 keeps none")
    return options


def server_options() -> Parser:
    options, count = Parser(add_help=False, parents=[model_options()]), number(int, 1)
    options.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1; any other needs an API key")
    options.add_argument("--port", type=number(int, 0, 65535), default=8000, metavar="N", help="default: 8000")
    options.add_argument("--api-key", metavar="KEY", help="default: $KIMI_K3_API_KEY, which other users cannot see")
    options.add_argument("--max-batch", type=count, default=32, metavar="N", help="replies at once; default: 32")
    options.add_argument("--max-queue", type=number(int, 0), default=256, metavar="N", help="waiting; default: 256")
    options.add_argument("--max-context", type=count, metavar="N", help="tokens; default: the model's, up to 131072")
    options.add_argument(
        "--prompt-chunk", type=count, metavar="N", help="prompt tokens in a step; default: 512, or 4096 from disk"
    )
    return options


def generation_options() -> Parser:
    options = Parser(add_help=False, parents=[model_options()])
    options.add_argument("--system", metavar="TEXT", help="a system message")
    options.add_argument("--effort", choices=["low", "high", "max"], default="max", help="how much to think")
    options.add_argument("--no-thinking", action="store_true", help="answer without reasoning first")
    options.add_argument("--max-new-tokens", type=number(int, 1), default=4096, metavar="N", help="default: 4096")
    options.add_argument("--temperature", type=number(float, 0), metavar="T", help="0 is greedy; default: the model's")
    options.add_argument("--top-p", type=number(float, 0, 1), metavar="P", help="sample from this share of the mass")
    options.add_argument("--seed", type=number(int, 0, 2**63 - 1), metavar="N", help="make sampling repeatable")
    options.add_argument("--lookup", type=number(int, 1, 31), metavar="N", help="draft N tokens from the prompt")
    options.add_argument("--report", action="store_true", help="after each reply, show the memory and the hit rate")
    return options


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="kimi-k3", description="Run Kimi-K3 through transformers.")
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, module: str, summary: str, *parents: Parser) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, parents=parents)
        command.set_defaults(module=module)
        return command

    generate = add("generate", "talk", "Answer one prompt. Reasoning goes to standard error.", generation_options())
    generate.add_argument("prompt", metavar="PROMPT", help='the text, or "-" to read standard input')
    generate.add_argument("--raw", action="store_true", help="continue the text instead of answering it")
    generate.add_argument("--image", action="append", default=[], metavar="FILE", help="show it first; repeatable")
    add("serve", "serve", "Serve the OpenAI API.", server_options())
    add("chat", "talk", "Chat, a line at a time. Ctrl-C stops a reply, and Ctrl-D leaves.", generation_options())
    attach = add("attach", "attach", "Make OUT a remote-code checkpoint that links to SOURCE's weights.")
    attach.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    attach.add_argument("out", metavar="OUT", help="a new folder, or one that attach made")
    prepare = add("prepare", "prepare", "Copy SOURCE to OUT with an int8 or int4 trunk. Run it again to resume.")
    prepare.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    prepare.add_argument("out", metavar="OUT", help="a new folder, or one that the same command began")
    for option, matrices in ROUNDED_BY.items():
        prepare.add_argument(option, type=int, choices=[8, 4], default=8, help=f"for {matrices}; default: 8")
    inspect = add(
        "inspect", "report", "Check a checkpoint's files, and show where its weights would go.", memory_options()
    )
    inspect.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    try:
        getattr(import_module(f".{args.module}", __package__), args.command)(args)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OSError, ValueError) as error:
        print(f"kimi-k3: error: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    return 0
