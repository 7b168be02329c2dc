"""Starting `kimi-k3 serve`, and streaming completions from it.

The client only notes when each chunk arrives. One that parsed them all could be slower than a GPU's server.
"""

import contextlib
import random
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil
from checkpoints import DEMO_TEXT_TOKENS
from machine import python_command

COMMAND_SCRIPT = Path(__file__).with_name("command.py")
TIMEOUT_SECONDS = 600  # The first request waits for the kernels to compile.


class Server(NamedTuple):
    """A running `kimi-k3 serve`."""

    url: str
    process: psutil.Process


class Chunk(NamedTuple):
    """A part of a streamed completion."""

    arrival_time: float
    json_text: str


@contextlib.contextmanager
def running_server(*options: object) -> Iterator[Server]:
    """Run `kimi-k3 serve` with these options, on a free port."""
    command = [*python_command(), COMMAND_SCRIPT, "serve", "--port", 0, *options]
    with subprocess.Popen([str(word) for word in command], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            first_line = process.stdout.readline()  # It ends with the server's address.
            if not first_line:
                sys.exit("The server did not start")
            yield Server(first_line.split()[-1], psutil.Process(process.pid))
        finally:
            process.terminate()


def stream_together(url: str, requests: Sequence[dict[str, object]]) -> list[list[Chunk]]:
    """Send these requests for completions at once. Return each one's chunks, which have a token each."""

    def stream(request: dict[str, object]) -> list[Chunk]:
        body = {"model": "kimi-k3", "stream": True, "logprobs": 0} | request
        with client.stream("POST", "completions", json=body) as response:
            lines = response.raise_for_status().iter_lines()
            chunks = [
                Chunk(time.perf_counter(), line.removeprefix("data: ")) for line in lines if "token_logprobs" in line
            ]
        if len(chunks) != request["max_tokens"]:
            sys.exit(f"A stream had {len(chunks)} of its {request['max_tokens']} tokens")
        return chunks

    # A proxy in the environment is not for a server on this machine.
    client = httpx.Client(base_url=url, timeout=TIMEOUT_SECONDS, trust_env=False)
    with client, ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(stream, requests))


def arrival_times(url: str, num_streams: int, num_tokens: int, seed: int) -> list[list[float]]:
    """Return when each token of each stream came. Each samples among 50 random tokens, so that its experts vary."""
    requests: list[dict[str, object]] = []
    for index in range(num_streams):
        token_ids = random.Random(100 * seed + index).sample(range(DEMO_TEXT_TOKENS), 50)
        bias = {str(token_id): 100 for token_id in token_ids}
        requests.append({"prompt": token_ids[:1], "max_tokens": num_tokens, "logit_bias": bias, "temperature": 2})
    return [[chunk.arrival_time for chunk in chunks] for chunks in stream_together(url, requests)]
