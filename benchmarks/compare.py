"""Time `generate` beside llama.cpp, on the same weights and threads. docs/benchmarks.md has the method.

python benchmarks/compare.py slice --work SCRATCH
"""

import argparse
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import ceilings
import llama_cpp
import torch
from checkpoints import LLAMA_CPP_TRUNKS, check_output, make_checkpoint_and_gguf, shard_paths
from machine import warm_page_cache
from transformers import PreTrainedModel
from workload import Workload, tokens_per_second, unskipped_tokens_per_second

from kimi_k3 import KimiK3ForConditionalGeneration

MAX_WARM_UP_TOKENS = 64
SAMPLING_OPTIONS: list[dict[str, float]] = [
    {},
    {"do_sample": True, "top_k": 50},
    {"do_sample": True, "top_k": 0, "top_p": 0.9},
]


class Measurement(NamedTuple):
    """One workload's speeds in tokens a second, and the machine's ceilings at the time."""

    llama_cpp_speed: float
    our_speed: float
    unskipped_speed: float  # This is our speed when the last layer computes every position of a prompt.
    max_bytes_per_second: float
    max_flops_per_second: float


def measure_round(model: PreTrainedModel, folder: Path, gguf: Path, workload: Workload, seed: int) -> Measurement:
    """Run llama.cpp and then our model, each with its files in the page cache."""
    warm_page_cache([gguf])
    llama_cpp_speed = llama_cpp.tokens_per_second(gguf, torch.get_num_threads(), workload)

    warm_page_cache(shard_paths(folder))
    warm_up_tokens = min(workload.prompt_tokens or MAX_WARM_UP_TOKENS, MAX_WARM_UP_TOKENS)
    tokens_per_second(model, Workload(prompt_tokens=warm_up_tokens), 1000 + seed)

    # On a shared machine the bandwidth changes from minute to minute, so it is measured before and after.
    bandwidth_before = ceilings.bytes_per_second()
    our_speed = tokens_per_second(model, workload, seed)
    unskipped_speed = our_speed
    if workload.prompt_tokens:
        unskipped_speed = unskipped_tokens_per_second(model, workload, seed)
    bandwidth = (bandwidth_before + ceilings.bytes_per_second()) / 2
    flops = ceilings.flops_per_second(model.dtype)

    speeds = f"{llama_cpp_speed:.2f}, {our_speed:.2f}, {unskipped_speed:.2f}"
    print(f"{workload}: {speeds}, {bandwidth / 1e9:.1f} GB/s", file=sys.stderr)
    return Measurement(llama_cpp_speed, our_speed, unskipped_speed, bandwidth, flops)


def describe_nearer_ceiling(model: PreTrainedModel, workload: Workload, measured: Measurement) -> str:
    """Say how much we use of the bandwidth or of the arithmetic, whichever is closer to its ceiling."""
    cost = ceilings.token_cost(model, workload)
    if cost.bytes_read / measured.max_bytes_per_second >= cost.flops / measured.max_flops_per_second:
        rate = measured.unskipped_speed * cost.bytes_read
        ceiling = measured.max_bytes_per_second
        unit = "GB/s"
    else:
        rate = measured.unskipped_speed * cost.flops
        ceiling = measured.max_flops_per_second
        unit = "GFLOP/s"
    return f"{rate / 1e9:.0f} of {ceiling / 1e9:.0f} {unit}, {rate / ceiling:.0%}"


def print_comparison(
    model: PreTrainedModel, folder: Path, gguf: Path, workloads: list[Workload], args: argparse.Namespace
) -> None:
    """Print a Markdown table, with the medians of the rounds for each workload."""
    print("| Model | Work | llama.cpp | Ours | Ratio | Nothing skipped | Our rate, of the nearer ceiling |")
    print("|---|---|---|---|---|---|---|")
    for workload in workloads:
        rounds = [measure_round(model, folder, gguf, workload, seed) for seed in range(args.rounds)]
        median = Measurement(*(statistics.median(values) for values in zip(*rounds, strict=True)))
        speeds = f"{median.llama_cpp_speed:.1f} | {median.our_speed:.1f}"
        ratios = f"{median.our_speed / median.llama_cpp_speed:.2f}× |"
        if workload.prompt_tokens:
            ratios += f" {median.unskipped_speed / median.llama_cpp_speed:.2f}×"
        ceiling = describe_nearer_ceiling(model, workload, median)
        print(f"| `{args.preset}` {args.trunk} | {workload} | {speeds} | {ratios} | {ceiling} |", flush=True)


def print_sampling_costs(model: PreTrainedModel, decode_steps: int, num_rounds: int) -> None:
    workload = Workload(decode_steps=decode_steps)
    for options in SAMPLING_OPTIONS:
        speeds = [tokens_per_second(model, workload, seed, **options) for seed in range(num_rounds)]
        print(f"Decoding with {options or 'no sampling'}: {1000 / statistics.median(speeds):.1f} ms a token")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", choices=["slice", "slice-k31", "dev", "deep"])
    parser.add_argument("--work", type=Path, required=True, help="keeps the checkpoint and its GGUF (19 GB for slice)")
    parser.add_argument("--trunk", choices=LLAMA_CPP_TRUNKS, default="bf16")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=JSON", help="changes to the preset")
    parser.add_argument("--prompts", type=int, nargs="*", default=[512], help="prompt lengths")
    parser.add_argument("--batches", type=int, nargs="*", default=[1], help="numbers of sequences to decode together")
    parser.add_argument("--contexts", type=int, nargs="*", default=[], help="lengths to decode one sequence at")
    parser.add_argument("--decode", type=int, default=64, help="steps to decode")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sampling", action="store_true", help="also time our decoding with sampling")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    workloads = [Workload(decode_steps=args.decode, batch_size=size) for size in args.batches]
    workloads += [Workload(decode_steps=args.decode, context_tokens=length) for length in args.contexts]
    workloads += [Workload(prompt_tokens=length) for length in args.prompts]

    folder, gguf = make_checkpoint_and_gguf(args.work, args.preset, args.set, args.trunk)
    dtype = torch.float32 if args.trunk == "f32" else torch.bfloat16
    model = KimiK3ForConditionalGeneration.from_pretrained(folder, backend="cpu", dtype=dtype)
    check_output(model, folder)
    print_comparison(model, folder, gguf, workloads, args)
    if args.sampling:
        print_sampling_costs(model, args.decode, args.rounds)


if __name__ == "__main__":
    main()
