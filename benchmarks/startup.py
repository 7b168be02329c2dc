"""Time the first token of `kimi-k3 generate` beside importing the parts of transformers that it needs.

With --load, time `from_pretrained` on a checkpoint instead, such as `hollow` or `hollow-k31`.

python benchmarks/startup.py [--load FOLDER]
"""

import argparse
import statistics
import subprocess
import sys
import time

CLASSES = "PreTrainedModel, GenerationMixin, PreTrainedTokenizer, AutoModelForCausalLM, AutoTokenizer"
COMMANDS = {
    "Importing transformers": [sys.executable, "-uc", f"from transformers import {CLASSES}; print()"],
    "The first token": ["kimi-k3", "generate", "Who are you?"],
}
TIMED_ROUNDS = 5
LOAD_SCRIPT = """
import sys, time
from kimi_k3 import KimiK3ForConditionalGeneration
start = time.perf_counter()
model = KimiK3ForConditionalGeneration.from_pretrained(sys.argv[1])
print(time.perf_counter() - start)
"""


def seconds_to_first_byte(command: list[str]) -> float:
    """Run a command to its end, and return how long it took to print anything."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        assert process.stdout
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
    if process.returncode:
        sys.exit(f"{command} failed")
    return seconds


def seconds_to_load(folder: str) -> float:
    """Load a checkpoint in a new process, and return how long that took once the package was imported."""
    return float(subprocess.check_output([sys.executable, "-c", LOAD_SCRIPT, folder]))


def time_loading(folder: str) -> None:
    seconds_to_load(folder)  # This run only warms the caches.
    times = [seconds_to_load(folder) for _ in range(TIMED_ROUNDS)]
    print(f"Loading {folder}: {statistics.median(times):.2f} s")


def time_first_token() -> None:
    for command in COMMANDS.values():
        seconds_to_first_byte(command)  # This run only warms the caches.

    times: dict[str, list[float]] = {label: [] for label in COMMANDS}
    for _ in range(TIMED_ROUNDS):
        for label, command in COMMANDS.items():
            times[label].append(seconds_to_first_byte(command))
    for label, seconds in times.items():
        print(f"{label}: {statistics.median(seconds):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--load", metavar="FOLDER", help="a checkpoint whose loading is timed")
    args = parser.parse_args()
    if args.load is None:
        time_first_token()
    else:
        time_loading(args.load)


if __name__ == "__main__":
    main()
