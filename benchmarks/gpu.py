"""Time the GPU path against its ceilings and its targets. It needs no network, and about 32 GB in SCRATCH.

python benchmarks/gpu.py --work SCRATCH [PART ...]

Each part checks its output first, and has a process of its own, since a fault on a GPU spoils the rest of a process.
The parts share their checkpoints in SCRATCH. `server` needs the extra [serve], and `lora` needs PEFT.
"""

import argparse
import importlib
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil
from machine import python_command


class Part(NamedTuple):
    """A function that takes a `Setup`. Only its own process imports its module, and the libraries that it needs."""

    module: str
    function: str
    summary: str


PARTS = {
    "experts": Part("gpu_experts", "time_experts", "one layer's MXFP4 experts, on one token and on a prompt"),
    "decode": Part("gpu_generate", "time_decoding", "decoding with the whole model on the GPU"),
    "prompt": Part("gpu_generate", "time_prompt", "a whole prompt"),
    "int8": Part("gpu_generate", "time_int8", "decoding and a prompt with an int8 trunk"),
    "int4": Part("gpu_generate", "time_int4", "decoding and a prompt with an int4 trunk"),
    "context": Part("gpu_context", "time_long_contexts", "K3 and K3.1 after up to a million tokens"),
    "offload": Part("gpu_offload", "time_offloading", "decoding with a quarter of the experts on the GPU"),
    "server": Part("gpu_server", "time_server", "the server with one stream and with 32"),
    "lora": Part("gpu_lora", "time_lora_steps", "a LoRA step against a forward pass"),
    "threads": Part("cpu_threads", "time_threads", "the CPU at 1 to 16 threads, which needs no GPU"),
}


def run_here(name: str, scratch: Path, is_rehearsal: bool) -> None:
    from gpu_setup import FULL, REHEARSAL, Setup

    part = PARTS[name]
    run = getattr(importlib.import_module(part.module), part.function)
    run(Setup(scratch, REHEARSAL if is_rehearsal else FULL))


def run_in_new_process(name: str, args: argparse.Namespace) -> bool:
    """Run one part, and tell whether it succeeded within the limit."""
    command = [*python_command(), __file__, name, "--work", str(args.work), "--in-process"]
    if args.rehearse:
        command.append("--rehearse")
    with subprocess.Popen(command) as process:
        try:
            return process.wait(args.limit) == 0
        except subprocess.TimeoutExpired:
            for child in psutil.Process(process.pid).children(recursive=True):  # A server would keep the GPU busy.
                child.kill()
            process.kill()
            print(f"Stopped at the limit of {args.limit:g} s")
            return False


def parse_arguments() -> argparse.Namespace:
    epilog = "parts:\n" + "\n".join(f"  {name:9}{part.summary}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=list(PARTS), metavar="PART", help="default: all")
    parser.add_argument("--work", type=Path, required=True, metavar="SCRATCH", help="keeps the checkpoints")
    parser.add_argument("--limit", type=float, default=300, metavar="SECONDS", help="for each part; default: 300")
    parser.add_argument("--rehearse", action="store_true", help="use a tiny model, whose figures mean nothing")
    parser.add_argument("--in-process", action="store_true", help="start no processes for the parts, as for a debugger")
    args = parser.parse_args()
    for name in args.parts:
        if name not in PARTS:
            parser.error(f"there is no part {name!r}. The parts are {', '.join(PARTS)}")
    return args


def main() -> None:
    args = parse_arguments()
    failed = []
    for name in args.parts:
        if args.in_process:
            run_here(name, args.work, args.rehearse)
            continue
        print(f"## {name}: {PARTS[name].summary}", flush=True)
        start = time.perf_counter()
        if not run_in_new_process(name, args):
            failed.append(name)
        outcome = "FAILED" if name in failed else "finished"
        print(f"{name} {outcome} after {time.perf_counter() - start:.0f} s\n", flush=True)
    if failed:
        sys.exit(f"These parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
