"""Time `generate` beside llama.cpp, on the same weights and threads. docs/benchmarks.md has the method.

python benchmarks/compare.py slice --work SCRATCH
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import ceilings
import llama_cpp
import torch
from torch import Tensor
from transformers import LogitsProcessor

from kimi_k3 import KimiK3ForConditionalGeneration

GENERATOR = Path(__file__).resolve().parents[1] / "tests" / "make_checkpoint.py"


class RandomTokens(LogitsProcessor):
    """Forces seeded random tokens, since a greedy loop on random weights would reuse the same few experts."""

    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)
        self.times: list[float] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.times.append(time.perf_counter())
        forced = torch.randint(scores.shape[1], (len(scores), 1), generator=self.generator)
        return scores.scatter_(1, forced, 1e4)


def random_ids(model: Any, tokens: int, seed: int) -> Tensor:
    vocabulary = model.config.get_text_config().vocab_size
    return torch.randint(vocabulary, (1, tokens), generator=torch.Generator().manual_seed(seed))


def tokens_per_second(model: Any, prompt: int, decode: int, seed: int, **sampling: Any) -> float:
    """A whole call for a prompt and one token; or the steps that follow a one-token prompt."""
    ids, forcing = random_ids(model, prompt or 1, seed), RandomTokens(seed)
    options = {"max_new_tokens": decode + 1, "eos_token_id": None, "do_sample": False} | sampling
    start = time.perf_counter()
    model.generate(ids, attention_mask=torch.ones_like(ids), logits_processor=[forcing], **options)
    return prompt / (time.perf_counter() - start) if prompt else decode / (forcing.times[-1] - forcing.times[0])


@torch.no_grad()
def check_output(model: Any, folder: Path) -> None:
    """Both product kernels against plain torch. Medians, because a routing flip in bf16 changes a token widely."""
    ids = random_ids(model, 8, seed=0)
    expected = KimiK3ForConditionalGeneration.from_pretrained(folder, backend="torch")(ids).logits.float()
    for tokens in 3, 8:
        errors = (model(ids[:, :tokens]).logits - expected[:, :tokens]).norm(dim=-1) / expected[:, :tokens].norm(dim=-1)
        print(f"Median error of {tokens} tokens' logits against the torch back end: {errors.median():.3f}")
        if not errors.median() < 0.5:  # unrelated logits give 1.4
            sys.exit("The output is wrong, so it is not timed")


def warm(paths: Iterable[Path]) -> None:
    """Read files into the page cache, which may have dropped them."""
    buffer = bytearray(1 << 24)
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def compare(model: Any, folder: Path, gguf: Path, prompt: int, decode: int, rounds: int) -> list[float]:
    """Median speeds, taken in turns: llama.cpp's, ours, and ours when the last layer computes every position."""
    speeds = []
    for seed in range(rounds):
        warm([gguf])
        theirs = llama_cpp.tokens_per_second(gguf, torch.get_num_threads(), prompt, decode)
        warm(folder.glob("*.safetensors"))
        tokens_per_second(model, min(prompt or 64, 64), 0, rounds + seed)
        ours = every_position = tokens_per_second(model, prompt, decode, seed)
        if prompt:
            with model.base_model.layers[-1].register_forward_hook(lambda *_: None):  # a hook turns the skipping off
                every_position = tokens_per_second(model, prompt, decode, seed)
        speeds.append((theirs, ours, every_position))
        print(f"round {seed + 1}: {theirs:.2f}, {ours:.2f}, {every_position:.2f}", file=sys.stderr)
    return [statistics.median(column) for column in zip(*speeds, strict=True)]


def report(model: Any, folder: Path, gguf: Path, args: argparse.Namespace) -> None:
    read, flops = ceilings.work_per_token(model)
    bandwidth, rate = ceilings.bytes_per_second(), ceilings.flops_per_second()
    print(f"{torch.get_num_threads()} threads. torch's best: {bandwidth / 1e9:.1f} GB/s, {rate / 1e9:.0f} GFLOP/s")
    print("| Work | llama.cpp | Ours | Ratio | Ratio, nothing skipped | Our rate | Of torch's best |")
    print("|---|---|---|---|---|---|---|")
    for prompt in 0, *args.prompts:
        theirs, ours, whole = compare(model, folder, gguf, prompt, 0 if prompt else args.decode, args.rounds)
        work = f"prompt of {prompt}" if prompt else "decode"
        cost, ceiling, unit = (flops, rate, "GFLOP/s") if prompt else (read, bandwidth, "GB/s")
        speeds = f"{theirs:.1f} | {ours:.1f} | {ours / theirs:.2f}× | {whole / theirs:.2f}×"
        rates = f"{whole * cost / 1e9:.1f} {unit} | {whole * cost / ceiling:.0%}"
        print(f"| `{args.preset}`, {work} | {speeds} | {rates} |", flush=True)


def report_sampling(model: Any, args: argparse.Namespace) -> None:
    for options in {}, {"do_sample": True, "top_k": 50}, {"do_sample": True, "top_k": 0, "top_p": 0.9}:
        speeds = [tokens_per_second(model, 0, args.decode, seed, **options) for seed in range(args.rounds)]
        print(f"Decoding with {options or 'no sampling'}: {1000 / statistics.median(speeds):.1f} ms a token")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", choices=["slice", "dev", "deep"])
    parser.add_argument("--work", type=Path, required=True, help="keeps the checkpoint and its GGUF (19 GB for slice)")
    parser.add_argument("--prompts", type=int, nargs="*", default=[512], help="prompt lengths")
    parser.add_argument("--decode", type=int, default=64, help="tokens to decode")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sampling", action="store_true", help="also time our decoding with sampling")
    args = parser.parse_args()
    folder, gguf = args.work / args.preset, args.work / f"{args.preset}.gguf"
    if not (folder / "model.safetensors.index.json").exists():
        subprocess.run([sys.executable, str(GENERATOR), args.preset, str(folder)], check=True)
    llama_cpp.build()
    if not gguf.exists():
        llama_cpp.convert(folder, gguf)
    model = KimiK3ForConditionalGeneration.from_pretrained(folder, backend="cpu")
    check_output(model, folder)
    report(model, folder, gguf, args)
    if args.sampling:
        report_sampling(model, args)


if __name__ == "__main__":
    main()
