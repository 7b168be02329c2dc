"""Time the first token of `kimi-k3 generate` beside importing the parts of transformers that it needs.

python benchmarks/startup.py
"""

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


def main() -> None:
    for command in COMMANDS.values():
        seconds_to_first_byte(command)  # This run only warms the caches.

    times: dict[str, list[float]] = {label: [] for label in COMMANDS}
    for _ in range(TIMED_ROUNDS):
        for label, command in COMMANDS.items():
            times[label].append(seconds_to_first_byte(command))
    for label, seconds in times.items():
        print(f"{label}: {statistics.median(seconds):.2f} s")


if __name__ == "__main__":
    main()
