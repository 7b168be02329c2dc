"""Time a model that does not fit in memory, on Linux. docs/hardware.md has the method.

python benchmarks/streaming.py peer --work SCRATCH       beside llama.cpp, with the rest of the memory taken
python benchmarks/streaming.py budgets --work SCRATCH    speed and peak memory for each max_memory
"""

import argparse
import statistics
import sys
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp
import torch
from checkpoints import check_output, make_checkpoint_and_gguf, shard_paths
from machine import GIB, drop_from_page_cache, in_new_process, occupy_memory, process_memory
from transformers import PreTrainedModel
from workload import Workload, tokens_per_second

from kimi_k3 import KimiK3ForConditionalGeneration
from kimi_k3.checkpoint.memory_report import MemoryReport

# These read the weights that stay in memory, and fill the expert cache.
WARM_UP_WORKLOADS = (Workload(prompt_tokens=256), Workload(decode_steps=8))
# With these options, llama.cpp runs straight from its mapped file.
LLAMA_CPP_OPTIONS = ("-lm", "mmap", "--repack", "0")


class Result(NamedTuple):
    """What one workload measured."""

    speed: float  # This is in tokens a second.
    bytes_read: float  # Each token read this much from the disk.
    chosen_bytes: float  # Each token needed this much of the experts, whether they were cached or not.


class Run(NamedTuple):
    """What one process measured."""

    results: dict[Workload, Result]
    report: MemoryReport
    peak_growth: int  # This is the peak resident memory, minus the process's size before loading.


def measure_workload(model: PreTrainedModel, workload: Workload, seed: int) -> Result:
    before = model.memory_report(measure_disk=False)
    speed = tokens_per_second(model, workload, seed)
    after = model.memory_report(measure_disk=False)

    num_tokens = workload.prompt_tokens or workload.decode_steps + 1
    expert_cache = model.base_model.runtime.host_memory.expert_cache
    chosen_bytes = 0.0
    if expert_cache:
        bytes_per_expert = after.experts.on_disk / expert_cache.num_experts
        chosen_bytes = (after.experts_needed - before.experts_needed) * bytes_per_expert
    return Result(speed, (after.bytes_read - before.bytes_read) / num_tokens, chosen_bytes / num_tokens)


def load_and_measure(folder: Path, workloads: list[Workload], seed: int, load_options: dict[str, Any]) -> Run:
    """Load the model and run the workloads. The peak memory is meaningful only in a new process."""
    size_before = process_memory("VmRSS")
    model = KimiK3ForConditionalGeneration.from_pretrained(folder, backend="cpu", **load_options)
    for workload in WARM_UP_WORKLOADS:
        tokens_per_second(model, workload, 1000 + seed)
    results = {workload: measure_workload(model, workload, seed) for workload in workloads}
    peak_growth = process_memory("VmHWM") - size_before
    return Run(results, model.memory_report(), peak_growth)


def check_output_from_disk(folder: Path) -> None:
    check_output(KimiK3ForConditionalGeneration.from_pretrained(folder, device_map="disk"), folder)


def median_result(runs: list[Run], workload: Workload) -> Result:
    results = [run.results[workload] for run in runs]
    return Result(*(statistics.median(values) for values in zip(*results, strict=True)))


def compare_with_llama_cpp(
    folder: Path, gguf: Path, workloads: list[Workload], free_bytes: float, num_rounds: int
) -> None:
    """Run the two engines in turn with only `free_bytes` of memory available, and print a table."""
    drop_from_page_cache([gguf])
    resident = in_new_process(load_and_measure, folder, workloads, 0, {"device_map": "cpu"})

    occupied = occupy_memory(free_bytes)
    our_runs = []
    llama_cpp_runs = []
    for seed in range(num_rounds):
        drop_from_page_cache(shard_paths(folder))
        llama_cpp_speeds = {
            workload: llama_cpp.tokens_per_second(gguf, torch.get_num_threads(), workload, *LLAMA_CPP_OPTIONS)
            for workload in workloads
        }
        llama_cpp_runs.append(llama_cpp_speeds)
        drop_from_page_cache([gguf])
        run = in_new_process(load_and_measure, folder, workloads, seed, {})
        our_runs.append(run)
        print(list(llama_cpp_speeds.values()), list(run.results.values()), run.report, sep="\n", file=sys.stderr)
    del occupied

    disk_speed = statistics.median(run.report.disk_bytes_per_second for run in our_runs)
    room_for_experts = free_bytes - resident.report.trunk.in_memory
    share_on_disk = 1 - room_for_experts / resident.report.experts.in_memory
    print(f"Direct reads: {disk_speed / 1e9:.2f} GB/s. {share_on_disk:.0%} of the experts cannot fit.")
    print("| Work | llama.cpp | Ours | Ratio | Resident | Limit | Of the limit | Read per token |")
    print("|---" * 8 + "|")
    for workload in workloads:
        ours = median_result(our_runs, workload)
        llama_cpp_speed = statistics.median(speeds[workload] for speeds in llama_cpp_runs)
        resident_speed = resident.results[workload].speed
        max_speed = min(disk_speed / (ours.chosen_bytes * share_on_disk), resident_speed)
        comparison = f"{llama_cpp_speed:.2f} | {ours.speed:.2f} | {ours.speed / llama_cpp_speed:.2f}×"
        limits = f"{resident_speed:.2f} | {max_speed:.2f} | {ours.speed / max_speed:.0%}"
        print(f"| {workload} | {comparison} | {limits} | {ours.bytes_read / 1e6:.0f} MB |")


def compare_budgets(folder: Path, workloads: list[Workload], budgets_in_gb: list[float], num_rounds: int) -> None:
    """Print a table of the peak memory and the speeds at each `max_memory`."""
    columns = ["`max_memory`", "Peak growth", "Trunk on disk", "Cached experts", *map(str, workloads)]
    print(f"| {' | '.join(columns)} |")
    print("|---" * len(columns) + "|")
    for budget in budgets_in_gb:
        load_options = {"max_memory": {"cpu": f"{budget}GB"}}
        runs = [in_new_process(load_and_measure, folder, workloads, seed, load_options) for seed in range(num_rounds)]
        report = runs[0].report
        peak_growth = max(run.peak_growth for run in runs)
        cached_experts = report.cache_slots if report.experts.on_disk else "all, mapped"
        placement = f"{report.trunk.on_disk / 1e9:.1f} GB | {cached_experts}"
        speeds = " | ".join(f"{median_result(runs, workload).speed:.2f}" for workload in workloads)
        print(f"| {budget:g} GB | {peak_growth / 1e9:.2f} GB | {placement} | {speeds} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=["peer", "budgets"])
    parser.add_argument("--work", type=Path, required=True, help="keeps the checkpoint and its GGUF, 37 GB")
    parser.add_argument("--free", type=float, default=8, help="GiB of memory to leave")
    parser.add_argument("--budgets", type=float, nargs="+", default=[1, 4, 8, 12, 16, 20], help="in GB")
    parser.add_argument("--prompts", type=int, nargs="*", default=[32, 512], help="prompt lengths")
    parser.add_argument("--decode", type=int, default=24, help="steps to decode")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    workloads = [Workload(decode_steps=args.decode), *(Workload(prompt_tokens=length) for length in args.prompts)]

    folder, gguf = make_checkpoint_and_gguf(args.work, "slice", ["num_experts=192"])
    in_new_process(check_output_from_disk, folder)
    if args.table == "peer":
        compare_with_llama_cpp(folder, gguf, workloads, args.free * GIB, args.rounds)
    else:
        drop_from_page_cache([gguf])
        compare_budgets(folder, workloads, args.budgets, args.rounds)


if __name__ == "__main__":
    main()
