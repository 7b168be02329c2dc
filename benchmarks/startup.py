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


def seconds_to_first_byte(command: list[str]) -> float:
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        assert process.stdout
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
    if process.returncode:
        sys.exit(f"{command} failed")
    return seconds


if __name__ == "__main__":
    _, *rounds = ([seconds_to_first_byte(command) for command in COMMANDS.values()] for _ in range(6))
    for label, times in zip(COMMANDS, zip(*rounds, strict=True), strict=True):
        print(f"{label}: {statistics.median(times):.2f} s")
