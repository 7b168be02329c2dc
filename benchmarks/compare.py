"""Time `generate` beside llama.cpp, on the same weights and threads. docs/benchmarks.md has the method.

python benchmarks/compare.py slice --work SCRATCH
"""

import argparse
import statistics
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import ceilings
import llama_cpp
import torch
from work import Work, random_ids, tokens_per_second

from kimi_k3 import KimiK3ForConditionalGeneration
from kimi_k3.cli.main import ROUNDED_BY
from kimi_k3.cli.main import main as command

GENERATOR = Path(__file__).resolve().parents[1] / "tests" / "make_checkpoint.py"
PEER_TRUNKS = {"bf16": "bf16", "f32": "f32", "int8": "q8_0", "int4": "q4_0"}


@torch.no_grad()
def check_output(model: Any, folder: Path) -> None:
    """Both product kernels against plain torch. In bf16, flipped routes compound, so: medians, after a few layers."""
    ids, plain = (
        random_ids(model, 1, 12, seed=0),
        type(model).from_pretrained(folder, backend="torch", dtype=model.dtype),
    )
    expected = plain.base_model(ids, output_hidden_states=True).hidden_states[4]
    for tokens in 3, 12:
        found, wanted = (
            model.base_model(ids[:, :tokens], output_hidden_states=True).hidden_states[4],
            expected[:, :tokens],
        )
        error = ((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median()
        print(f"Median error of {tokens} tokens after four layers, against the torch back end: {error:.3f}")
        if not error < 0.5:  # unrelated states give 1.4
            sys.exit("The output is wrong, so it is not timed")


def warm(paths: Iterable[Path]) -> None:
    """Read files into the page cache, which may have dropped them."""
    buffer = bytearray(1 << 24)
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def one_round(model: Any, folder: Path, gguf: Path, work: Work, seed: int) -> tuple[float, ...]:
    """llama.cpp's speed, ours, ours when the last layer computes every position, and the ceilings around that run."""
    warm([gguf])
    theirs = llama_cpp.tokens_per_second(gguf, torch.get_num_threads(), work)
    warm(folder.glob("*.safetensors"))
    tokens_per_second(model, Work(min(work.prompt or 64, 64)), 1000 + seed)
    before = ceilings.bytes_per_second()  # on a shared machine, this changes from minute to minute
    ours = every_position = tokens_per_second(model, work, seed)
    if work.prompt:
        with model.base_model.layers[-1].register_forward_hook(lambda *_: None):  # a hook turns the skipping off
            every_position = tokens_per_second(model, work, seed)
    bandwidth, rate = (before + ceilings.bytes_per_second()) / 2, ceilings.flops_per_second(model.dtype)
    print(f"{work}: {theirs:.2f}, {ours:.2f}, {every_position:.2f}, {bandwidth / 1e9:.1f} GB/s", file=sys.stderr)
    return theirs, ours, every_position, bandwidth, rate


def report(model: Any, folder: Path, gguf: Path, works: list[Work], args: argparse.Namespace) -> None:
    print("| Model | Work | llama.cpp | Ours | Ratio | Nothing skipped | Our rate, of the nearer ceiling |")
    print("|---|---|---|---|---|---|---|")
    for work in works:
        rounds = [one_round(model, folder, gguf, work, seed) for seed in range(args.rounds)]
        theirs, ours, whole, *limits = map(statistics.median, zip(*rounds, strict=True))
        bounds = zip(ceilings.work_per_token(model, work), limits, ("GB/s", "GFLOP/s"), strict=True)
        cost, limit, unit = max(bounds, key=lambda bound: bound[0] / bound[1])
        ratios = f"{ours / theirs:.2f}× |" + f" {whole / theirs:.2f}×" * bool(work.prompt)
        share = f"{whole * cost / 1e9:.0f} of {limit / 1e9:.0f} {unit}, {whole * cost / limit:.0%}"
        print(f"| `{args.preset}` {args.trunk} | {work} | {theirs:.1f} | {ours:.1f} | {ratios} | {share} |", flush=True)


def report_sampling(model: Any, args: argparse.Namespace) -> None:
    for options in {}, {"do_sample": True, "top_k": 50}, {"do_sample": True, "top_k": 0, "top_p": 0.9}:
        speeds = [tokens_per_second(model, Work(decode=args.decode), seed, **options) for seed in range(args.rounds)]
        print(f"Decoding with {options or 'no sampling'}: {1000 / statistics.median(speeds):.1f} ms a token")


def make_checkpoint(folder: Path, preset: str, changes: list[str]) -> Path:
    if not (folder / "model.safetensors.index.json").exists():
        options = ["--set", *changes] if changes else []
        subprocess.run([sys.executable, str(GENERATOR), preset, str(folder), *options], check=True)
    return folder


def make_files(args: argparse.Namespace) -> tuple[Path, Path]:
    """Our checkpoint and llama.cpp's."""
    name = "-".join([args.preset, *args.set])
    folder, gguf = make_checkpoint(args.work / name, args.preset, args.set), args.work / f"{name}-{args.trunk}.gguf"
    llama_cpp.build()
    if not gguf.exists():
        llama_cpp.convert(folder, gguf, PEER_TRUNKS[args.trunk])
    if not args.trunk.startswith("int"):
        return folder, gguf
    prepared, bits = args.work / f"{name}-{args.trunk}", [f"{option}={args.trunk[-1]}" for option in ROUNDED_BY]
    if failure := command(["prepare", str(folder), str(prepared), *bits]):
        sys.exit(failure)
    return prepared, gguf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", choices=["slice", "dev", "deep"])
    parser.add_argument("--work", type=Path, required=True, help="keeps the checkpoint and its GGUF (19 GB for slice)")
    parser.add_argument("--trunk", choices=PEER_TRUNKS, default="bf16")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=JSON", help="changes to the preset")
    parser.add_argument("--prompts", type=int, nargs="*", default=[512], help="prompt lengths")
    parser.add_argument("--batches", type=int, nargs="*", default=[1], help="numbers of sequences to decode together")
    parser.add_argument("--contexts", type=int, nargs="*", default=[], help="lengths to decode one sequence at")
    parser.add_argument("--decode", type=int, default=64, help="steps to decode")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sampling", action="store_true", help="also time our decoding with sampling")
    args = parser.parse_args()
    works = [Work(decode=args.decode, batch=batch) for batch in args.batches]
    works += [Work(decode=args.decode, context=context) for context in args.contexts]
    folder, gguf = make_files(args)
    dtype = torch.float32 if args.trunk == "f32" else torch.bfloat16
    model = KimiK3ForConditionalGeneration.from_pretrained(folder, backend="cpu", dtype=dtype)
    check_output(model, folder)
    report(model, folder, gguf, [*works, *map(Work, args.prompts)], args)
    if args.sampling:
        report_sampling(model, args)


if __name__ == "__main__":
    main()
