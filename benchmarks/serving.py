"""Time `kimi-k3 serve` through the openai client, or wear it in. docs/serving.md has the results.

python benchmarks/serving.py speed --work SCRATCH
python benchmarks/serving.py soak
"""

import argparse
import contextlib
import json
import random
import shutil
import statistics
import subprocess
import sys
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import llama_cpp
import openai
import psutil
import torch
from compare import make_files, warm
from work import Work

from kimi_k3.demo import MODEL

DEMO_WORDS = 2304  # ordinary tokens of the demo model's vocabulary
QUESTIONS = ("Who are you?", "Tell me a story.", "Hello", "What is the weather in Paris?")


@contextlib.contextmanager
def server(*options: object) -> Iterator[tuple[openai.OpenAI, psutil.Process]]:
    command = [Path(sys.executable).with_name("kimi-k3"), "serve", "--port", 0, *options]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            url = process.stdout.readline().split()[-1]
            yield openai.OpenAI(base_url=url, api_key="none", max_retries=0), psutil.Process(process.pid)
        finally:
            process.terminate()


def total_rate(client: openai.OpenAI, streams: int, steps: int, seed: int) -> float:
    """Of all streams together, while all are decoding. Sampling among random words varies the experts."""

    def arrivals(index: int) -> list[float]:
        words = random.Random(100 * seed + index).sample(range(DEMO_WORDS), 50)
        options: dict[str, Any] = {"logit_bias": dict.fromkeys(map(str, words), 100), "temperature": 2, "logprobs": 0}
        warnings.simplefilter("ignore", DeprecationWarning)  # the client's, for this route
        chunks = client.completions.create(model="kimi-k3", prompt=words[:1], max_tokens=steps, stream=True, **options)
        return [time.perf_counter() for _ in chunks]

    with ThreadPoolExecutor(streams) as pool:
        times = list(pool.map(arrivals, range(streams)))
    start, end = max(own[0] for own in times), min(own[-1] for own in times)
    return statistics.fmean(
        streams * (len(x) - 1) / (x[-1] - x[0]) for x in ([t for t in own if start <= t <= end] for own in times)
    )


def speed(args: argparse.Namespace) -> None:
    folder, gguf = make_files(argparse.Namespace(preset=args.preset, work=args.work, set=[], trunk="bf16"))
    for name in "tiktoken.model", "tokenizer_config.json":
        shutil.copy(MODEL / name, folder)
    rounds = []
    with server("--model", folder, "--prefix-memory", 0) as (client, _):
        for seed in range(args.rounds):
            warm([gguf])
            theirs = llama_cpp.tokens_per_second(gguf, torch.get_num_threads(), Work(decode=8, batch=32))
            warm(folder.glob("*.safetensors"))
            rounds.append((theirs, total_rate(client, 1, 40, seed), total_rate(client, 32, 20, seed)))
    theirs, one, many = map(statistics.median, zip(*rounds, strict=True))
    print(f"Tokens a second: one stream {one:.1f}, 32 streams {many:.1f}, llama.cpp's batch of 32 {theirs:.1f}")
    print(f"32 streams are {many / one:.1f}× one, and {many / theirs:.2f}× llama.cpp")


def mixed_request(client: httpx.Client, seed: int) -> str:
    """Returns its kind if it ended as it should."""
    choices = random.Random(seed)
    kind = choices.choice(["whole", "whole", "stream", "stream", "text", "disconnect", "timeout", "malformed"])
    messages = [{"role": "user", "content": f"{choices.choice(QUESTIONS)}{' ' * choices.randrange(50)}"}]
    body = {"messages": messages, "max_tokens": choices.randint(1, 24), "stream": kind in ("stream", "disconnect")}
    if kind == "malformed":
        text = json.dumps(body)
        content = choices.choice(
            [text[: choices.randrange(len(text))], text.replace("user", "x"), text.replace("stream", "x")]
        )
        return kind if client.post("chat/completions", content=content).status_code == 400 else "lost"
    if kind == "text":
        reply = client.post(
            "completions", json={"prompt": choices.choices(range(DEMO_WORDS), k=choices.randint(1, 200)), "n": 2}
        )
        return kind if len(reply.json()["choices"]) == 2 else "lost"
    if kind == "timeout":
        with contextlib.suppress(httpx.TimeoutException):
            client.post("chat/completions", json=body | {"max_tokens": 999}, timeout=httpx.Timeout(60, read=0.02))
        return kind
    with client.stream("POST", "chat/completions", json=body) as reply:
        if kind == "disconnect":
            return kind if next(reply.iter_lines()) else "lost"
        ended = any(
            f'"finish_reason": "{reason}"'.encode() in reply.read() for reason in ("stop", "length", "tool_calls")
        )
        return kind if ended else "lost"


def soak(args: argparse.Namespace) -> None:
    kinds: Counter[str] = Counter()
    with server("--prefix-memory", "20MB") as (api, process), ThreadPoolExecutor(16) as pool:
        client = httpx.Client(base_url=str(api.base_url), headers={"content-type": "application/json"}, timeout=120)
        for start in range(0, args.requests, 250):
            kinds.update(pool.map(lambda seed: mixed_request(client, seed), range(start, start + 250)))
            time.sleep(1)
            state = client.get(client.base_url.join("/health")).json()
            print(
                f"{start + 250:,}: {process.memory_info().rss / 1e6:.0f} MB, {process.num_fds()} files, {state}",
                flush=True,
            )
    print(dict(kinds), f"lost: {kinds['lost']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "soak"])
    parser.add_argument("--work", type=Path, help="keeps the checkpoint and its GGUF (19 GB)")
    parser.add_argument("--preset", default="slice")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=2000)
    args = parser.parse_args()
    if args.what == "speed" and args.work is None:
        parser.error("speed needs --work")
    (speed if args.what == "speed" else soak)(args)


if __name__ == "__main__":
    main()
