"""Time training steps, on Linux. docs/training.md has the method.

python benchmarks/training.py lora --work SCRATCH [--experts 192 --free 8]
python benchmarks/training.py peer --work SCRATCH
"""

import argparse
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from checkpoints import make_checkpoint, shard_paths
from machine import GIB, in_new_process, occupy_memory, process_memory, warm_page_cache
from training_steps import LORA_TOKENS, make_training_step, time_lora, with_lora
from transformers import AutoModelForCausalLM, PreTrainedModel
from workload import random_ids, time_call

from kimi_k3 import KimiK3ForCausalLM

# These changes give `dev` the options of Kimi-Linear, for which transformers has a model of its own.
KIMI_LINEAR_CHANGES = [
    "vocab_size=4096",
    'hidden_act="silu"',
    "mla_use_output_gate=false",
    "kda_use_full_rank_gate=false",
    "latent_moe_use_norm=false",
    "attn_res_block_size=null",
    "q_lora_rank=null",
    "routed_expert_hidden_size=null",
    "packed=null",
    "vision=null",
]


class TrainingResult(NamedTuple):
    """What one process measured while it trained all of a model's weights."""

    first_loss: float
    step_seconds: float
    peak_bytes: int

    def describe_cost(self) -> str:
        return f"{self.step_seconds:.2f} s, {self.peak_bytes / 1e9:.1f} GB"


def measure_lora(folder: Path, targets: str | list[str], num_rounds: int) -> None:
    """Time a LoRA step against forward passes. The peak memory is meaningful only in a new process."""
    size_before = process_memory("RssAnon")
    base_model = KimiK3ForCausalLM.from_pretrained(folder)
    print(time_lora(with_lora(base_model, targets), random_ids(base_model, 1, LORA_TOKENS, seed=0), num_rounds))
    peak_growth = process_memory("VmHWM") - process_memory("RssFile") - size_before
    print(f"Peak memory beside mapped weights: {peak_growth / 1e9:.2f} GB")
    print(base_model.memory_report(measure_disk=False))


def run_lora_benchmark(args: argparse.Namespace) -> None:
    changes = [f"num_experts={args.experts}"] if args.experts else []
    folder = make_checkpoint(args.work / "-".join(["slice", *changes]), "slice", changes)
    occupied = []
    if args.free:
        occupied = occupy_memory(args.free * GIB)
    else:
        warm_page_cache(shard_paths(folder))
    in_new_process(measure_lora, folder, args.targets, args.rounds)
    del occupied


def load_our_model(folder: Path, dtype: torch.dtype) -> PreTrainedModel:
    return KimiK3ForCausalLM.from_pretrained(folder, dtype=dtype)


def load_kimi_linear(folder: Path, dtype: torch.dtype) -> PreTrainedModel:
    """Load transformers' own model. It expects `A_log` in another shape, so those values are copied in afterwards."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, ignore_mismatched_sizes=True)
    for name, weight in KimiK3ForCausalLM.from_pretrained(folder).named_parameters():
        if name.endswith("A_log"):
            target = model.get_parameter(name.replace("A_log", "forget_gate.A_log"))
            target.data.view(-1).copy_(weight.data)
    return model


def measure_full_training(
    load: Callable[[Path, torch.dtype], PreTrainedModel],
    folder: Path,
    dtype: torch.dtype,
    num_tokens: int,
    num_rounds: int,
) -> TrainingResult:
    """Time steps that train every weight. The peak memory is meaningful only in a new process."""
    model = load(folder, dtype).train()
    step = make_training_step(model, random_ids(model, 1, num_tokens, seed=0))
    first_loss = step()
    step_seconds = statistics.median(time_call(step) for _ in range(num_rounds))
    return TrainingResult(first_loss, step_seconds, process_memory("VmHWM"))


def compare_with_kimi_linear(args: argparse.Namespace) -> None:
    folder = make_checkpoint(args.work / "dev-linear", "dev", KIMI_LINEAR_CHANGES)
    print("| dtype | Tokens | `kimi_linear` | Ours | Ratio | First loss of each |")
    print("|---" * 6 + "|")
    for dtype in torch.float32, torch.bfloat16:
        dtype_name = str(dtype).removeprefix("torch.")
        for num_tokens in args.tokens:
            theirs = in_new_process(measure_full_training, load_kimi_linear, folder, dtype, num_tokens, args.rounds)
            ours = in_new_process(measure_full_training, load_our_model, folder, dtype, num_tokens, args.rounds)
            costs = f"{theirs.describe_cost()} | {ours.describe_cost()}"
            speedup = theirs.step_seconds / ours.step_seconds
            losses = f"{theirs.first_loss:.4f}, {ours.first_loss:.4f}"
            print(f"| {dtype_name} | {num_tokens:,} | {costs} | {speedup:.1f}× | {losses} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=["lora", "peer"])
    parser.add_argument("--work", type=Path, required=True, help="keeps the checkpoint")
    parser.add_argument("--experts", type=int, help="of slice, in place of 64")
    parser.add_argument("--free", type=float, help="GiB of memory to leave")
    parser.add_argument("--targets", nargs="+", default="all-linear")
    parser.add_argument("--tokens", type=int, nargs="+", default=[512, 4096])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.table == "lora":
        run_lora_benchmark(args)
    else:
        compare_with_kimi_linear(args)


if __name__ == "__main__":
    main()
