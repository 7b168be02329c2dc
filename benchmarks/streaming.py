"""Time a model that does not fit in memory, on Linux. docs/hardware.md has the method.

python benchmarks/streaming.py peer --work SCRATCH       beside llama.cpp, with the rest of the memory taken
python benchmarks/streaming.py budgets --work SCRATCH    speed and peak memory for each max_memory
"""

import argparse
import mmap
import multiprocessing
import os
import re
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp
import psutil
import torch
from compare import check_output, make_files
from work import Work, tokens_per_second

from kimi_k3 import KimiK3ForConditionalGeneration
from kimi_k3.checkpoint.memory_report import MemoryReport


class Result(NamedTuple):
    """For each token."""

    speed: float
    bytes_read: float
    chosen_bytes: float


class Run(NamedTuple):
    results: dict[Work, Result]
    report: MemoryReport
    growth: int  # of the peak resident memory, over the size before loading


def status(key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def time_work(model: Any, work: Work, seed: int) -> Result:
    before, speed = model.memory_report(False), tokens_per_second(model, work, seed)
    after, tokens, cache = (
        model.memory_report(False),
        work.prompt or work.decode + 1,
        model.base_model.runtime.host_memory.expert_cache,
    )
    chosen = (after.experts_needed - before.experts_needed) * after.experts.on_disk / cache.num_experts if cache else 0
    return Result(speed, (after.bytes_read - before.bytes_read) / tokens, chosen / tokens)


def run_here(folder: Path, works: list[Work], seed: int, options: dict[str, Any]) -> Run:
    before = status("VmRSS")
    model = KimiK3ForConditionalGeneration.from_pretrained(folder, backend="cpu", **options)
    for warming in Work(256), Work(decode=8):  # reads what stays in memory, and fills the cache
        tokens_per_second(model, warming, 1000 + seed)
    results = {work: time_work(model, work, seed) for work in works}
    growth = status("VmHWM") - before
    return Run(results, model.memory_report(), growth)


def check_here(folder: Path) -> None:
    check_output(KimiK3ForConditionalGeneration.from_pretrained(folder, device_map="disk"), folder)


def in_new_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def drop_from_cache(*paths: Path) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def take_all_but(free: float) -> list[mmap.mmap]:
    taken = []
    while (excess := int(psutil.virtual_memory().available - free)) > 1 << 24:
        taken.append(mmap.mmap(-1, min(excess, 1 << 30), flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
    return taken


def median_result(runs: list[Run], work: Work) -> Result:
    return Result(*map(statistics.median, zip(*(run.results[work] for run in runs), strict=True)))


def peer(folder: Path, gguf: Path, works: list[Work], args: argparse.Namespace) -> None:
    drop_from_cache(gguf)
    resident, free = in_new_process(run_here, folder, works, 0, {"device_map": "cpu"}), args.free * 2**30
    taken, runs, theirs = take_all_but(free), [], []
    for seed in range(args.rounds):
        drop_from_cache(*folder.glob("*.safetensors"))
        mapped = ("-lm", "mmap", "--repack", "0")
        theirs.append(
            {work: llama_cpp.tokens_per_second(gguf, torch.get_num_threads(), work, *mapped) for work in works}
        )
        drop_from_cache(gguf)
        runs.append(in_new_process(run_here, folder, works, seed, {}))
        print(list(theirs[-1].values()), list(runs[-1].results.values()), runs[-1].report, sep="\n", file=sys.stderr)
    del taken
    disk, report = statistics.median(run.report.disk_bytes_per_second for run in runs), resident.report
    unfit = 1 - (free - report.trunk.in_memory) / report.experts.in_memory
    print(f"Direct reads: {disk / 1e9:.2f} GB/s. {unfit:.0%} of the experts cannot fit.")
    print("| Work | llama.cpp | Ours | Ratio | Resident | Limit | Of the limit | Read per token |\n" + "|---" * 8 + "|")
    for work in works:
        ours, other = median_result(runs, work), statistics.median(speeds[work] for speeds in theirs)
        limit = min(disk / (ours.chosen_bytes * unfit), whole := resident.results[work].speed)
        figures = f"{other:.2f} | {ours.speed:.2f} | {ours.speed / other:.2f}× | {whole:.2f} | {limit:.2f}"
        print(f"| {work} | {figures} | {ours.speed / limit:.0%} | {ours.bytes_read / 1e6:.0f} MB |")


def budgets(folder: Path, gguf: Path, works: list[Work], args: argparse.Namespace) -> None:
    drop_from_cache(gguf)
    columns = ["`max_memory`", "Peak growth", "Trunk on disk", "Cached experts", *map(str, works)]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for budget in args.budgets:
        options = {"max_memory": {"cpu": f"{budget}GB"}}
        runs = [in_new_process(run_here, folder, works, seed, options) for seed in range(args.rounds)]
        report, peak = runs[0].report, max(run.growth for run in runs)
        cached = report.cache_slots if report.experts.on_disk else "all, mapped"
        speeds = " | ".join(f"{median_result(runs, work).speed:.2f}" for work in works)
        places = f"{report.trunk.on_disk / 1e9:.1f} GB | {cached}"
        print(f"| {budget:g} GB | {peak / 1e9:.2f} GB | {places} | {speeds} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=["peer", "budgets"])
    parser.add_argument("--work", type=Path, required=True, help="keeps the checkpoint and its GGUF, 37 GB")
    parser.add_argument("--free", type=float, default=8, help="GiB of memory to leave")
    parser.add_argument("--budgets", type=float, nargs="+", default=[1, 4, 8, 12, 16, 20], help="in GB")
    parser.add_argument("--prompts", type=int, nargs="*", default=[32, 512], help="prompt lengths")
    parser.add_argument("--decode", type=int, default=24, help="steps to decode")
    parser.add_argument("--rounds", type=int, default=3)
    parser.set_defaults(preset="slice", set=["num_experts=192"], trunk="bf16")
    args = parser.parse_args()
    folder, gguf = make_files(args)
    in_new_process(check_here, folder)
    table = peer if args.table == "peer" else budgets
    table(folder, gguf, [Work(decode=args.decode), *map(Work, args.prompts)], args)


if __name__ == "__main__":
    main()
