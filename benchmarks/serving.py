"""Time `kimi-k3 serve` over HTTP, or put it under sustained load. docs/serving.md has the results.

python benchmarks/serving.py speed --work SCRATCH
python benchmarks/serving.py soak
"""

import argparse
import contextlib
import functools
import json
import random
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import llama_cpp
import torch
from checkpoints import DEMO_TEXT_TOKENS, copy_demo_tokenizer, make_checkpoint_and_gguf, shard_paths
from machine import warm_page_cache
from server_client import arrival_times, running_server
from workload import Workload

QUESTIONS = ("Who are you?", "Tell me a story.", "Hello", "What is the weather in Paris?")
# A kind that is listed twice is sent twice as often.
REQUEST_KINDS = ("whole", "whole", "stream", "stream", "text", "disconnect", "timeout", "malformed")
FINISH_REASONS = ("stop", "length", "tool_calls")
SOAK_CLIENTS = 16
REQUESTS_PER_REPORT = 250


def total_speed(url: str, num_streams: int, num_tokens: int, seed: int) -> float:
    """Measure the tokens a second of all streams together, during the time in which all of them are decoding."""
    streams = arrival_times(url, num_streams, num_tokens, seed)
    all_started = max(arrivals[0] for arrivals in streams)
    first_finished = min(arrivals[-1] for arrivals in streams)
    speeds = []
    for arrivals in streams:
        counted = [arrival for arrival in arrivals if all_started <= arrival <= first_finished]
        speeds.append((len(counted) - 1) / (counted[-1] - counted[0]))
    return sum(speeds)


def measure_speed(scratch: Path, preset: str, num_rounds: int) -> None:
    """Compare one stream, 32 streams, and llama.cpp's batch of 32."""
    folder, gguf = make_checkpoint_and_gguf(scratch, preset)
    copy_demo_tokenizer(folder)
    batch = Workload(decode_steps=8, batch_size=32)
    rounds = []
    with running_server("--model", folder, "--prefix-memory", 0) as server:
        for seed in range(num_rounds):
            warm_page_cache([gguf])
            theirs = llama_cpp.tokens_per_second(gguf, torch.get_num_threads(), batch)
            warm_page_cache(shard_paths(folder))
            single = total_speed(server.url, num_streams=1, num_tokens=40, seed=seed)
            batched = total_speed(server.url, num_streams=32, num_tokens=20, seed=seed)
            rounds.append((theirs, single, batched))

    theirs, single, batched = (statistics.median(speeds) for speeds in zip(*rounds, strict=True))
    print(f"Tokens a second: one stream {single:.1f}, 32 streams {batched:.1f}, llama.cpp's batch of 32 {theirs:.1f}")
    print(f"32 streams are {batched / single:.1f}× one, and {batched / theirs:.2f}× llama.cpp")


def send_request(client: httpx.Client, kind: str, rng: random.Random) -> bool:
    """Send one request of this kind, and tell whether it ended as it should."""
    question = rng.choice(QUESTIONS) + " " * rng.randrange(50)
    body: dict[str, Any] = {
        "messages": [{"role": "user", "content": question}],
        "max_tokens": rng.randint(1, 24),
        "stream": kind in ("stream", "disconnect"),
    }

    if kind == "malformed":
        text = json.dumps(body)
        cut_short = text[: rng.randrange(len(text))]
        unknown_role = text.replace("user", "x")
        unknown_parameter = text.replace("stream", "x")
        content = rng.choice([cut_short, unknown_role, unknown_parameter])
        return client.post("chat/completions", content=content).status_code == 400
    if kind == "text":
        prompt = rng.choices(range(DEMO_TEXT_TOKENS), k=rng.randint(1, 200))
        response = client.post("completions", json={"prompt": prompt, "n": 2})
        return len(response.json()["choices"]) == 2
    if kind == "timeout":
        with contextlib.suppress(httpx.TimeoutException):
            client.post("chat/completions", json=body | {"max_tokens": 999}, timeout=httpx.Timeout(60, read=0.02))
        return True
    with client.stream("POST", "chat/completions", json=body) as response:
        if kind == "disconnect":
            return bool(next(response.iter_lines()))
        received = response.read()
        return any(f'"finish_reason": "{reason}"'.encode() in received for reason in FINISH_REASONS)


def send_random_request(client: httpx.Client, seed: int) -> str:
    """Send a request of a random kind. Return that kind if it ended as it should, and "lost" if not."""
    rng = random.Random(seed)
    kind = rng.choice(REQUEST_KINDS)
    return kind if send_request(client, kind, rng) else "lost"


def soak(num_requests: int) -> None:
    """Send the demo model a mix of good and bad requests, and watch the server's memory and open files."""
    outcomes: Counter[str] = Counter()
    with running_server("--prefix-memory", "20MB") as server, ThreadPoolExecutor(SOAK_CLIENTS) as pool:
        headers = {"content-type": "application/json"}
        client = httpx.Client(base_url=server.url, headers=headers, timeout=120)
        for start in range(0, num_requests, REQUESTS_PER_REPORT):
            end = start + REQUESTS_PER_REPORT
            outcomes.update(pool.map(functools.partial(send_random_request, client), range(start, end)))
            time.sleep(1)
            health = client.get(client.base_url.join("/health")).json()
            megabytes = server.process.memory_info().rss / 1e6
            print(f"{end:,}: {megabytes:.0f} MB, {server.process.num_fds()} files, {health}", flush=True)
    print(dict(outcomes), f"lost: {outcomes['lost']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "soak"])
    parser.add_argument("--work", type=Path, help="keeps the checkpoint and its GGUF (19 GB)")
    parser.add_argument("--preset", default="slice")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=2000)
    args = parser.parse_args()

    if args.what == "soak":
        soak(args.requests)
    elif args.work is None:
        parser.error("speed needs --work")
    else:
        measure_speed(args.work, args.preset, args.rounds)


if __name__ == "__main__":
    main()
