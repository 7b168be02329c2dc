"""Time K3 and K3.1 after long contexts, and K3.1 beside llama.cpp. docs/long-context.md has the method.

python benchmarks/long_context.py --work SCRATCH [chunks] [decoding] [peer]
"""

import argparse
import ctypes
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ceilings
import llama_cpp
import torch
from checkpoints import make_checkpoint, make_checkpoint_and_gguf, require_agreement, shard_paths
from machine import in_new_process, process_memory, warm_page_cache
from transformers import PreTrainedModel
from workload import Workload, random_cache, random_ids, time_call, time_generate, unskipped_tokens_per_second

from kimi_k3 import KimiK3ForConditionalGeneration
from kimi_k3.network.sequences import Sequences

CHECKED_CONTEXT = 3000  # This is past the top-k, and makes several blocks of keys.
CHECKED_TOKENS = 192  # So many queries expand the latents.


def load(folder: Path, backend: str = "cpu") -> PreTrainedModel:
    warm_page_cache(shard_paths(folder))
    return KimiK3ForConditionalGeneration.from_pretrained(folder, backend=backend, dtype=torch.bfloat16)


def last_attention(model: PreTrainedModel) -> Any:
    return model.base_model.layers[-1].self_attn


@torch.no_grad()
def check_attention(folder: Path) -> None:
    """Exit unless the MLA layer agrees with plain torch, for a chunk after a long context and for a step after that."""
    outputs = []
    for backend in "cpu", "torch":
        model = load(folder, backend)
        layer_cache = random_cache(model, CHECKED_CONTEXT, 0).layers[-1]
        x = torch.randn(1, CHECKED_TOKENS + 1, model.base_model.config.hidden_size, dtype=model.dtype)
        outputs.append(
            [last_attention(model)(part, Sequences(), layer_cache)[0] for part in x.split(CHECKED_TOKENS, 1)]
        )
    for what, actual, expected in zip(("a chunk", "a step"), *outputs, strict=True):
        require_agreement(f"{folder.name}'s MLA layer on {what}", actual, expected)


# A chunk after a long context


class Chunk(NamedTuple):
    """What one chunk took, and the machine's arithmetic ceiling at the time."""

    seconds: float
    layer_seconds: float  # This is the MLA layer, with its projections.
    attention_seconds: float  # This is the layer without them, but with the expansion of the latents, or the picking.
    attention_flops: float
    max_flops_per_second: float
    extra_bytes: int


def add_time(owner: object, name: str, totals: dict[str, float], key: str) -> None:
    """Have each call to a method add its seconds to `totals[key]`."""
    method = getattr(owner, name)

    def timed(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = method(*args, **kwargs)
        totals[key] += time.perf_counter() - start
        return result

    setattr(owner, name, timed)


def attention_flops(attention: Any, tokens: int, context: int) -> float:
    """Count the multiplications and additions that the mathematics needs, in the cheaper of its two forms."""
    pairs = tokens * (context + (tokens + 1) / 2)
    rank = attention.kv_lora_rank
    expansion = attention.num_heads * rank * (attention.qk_nope_head_dim + attention.v_head_dim)
    indexer = attention.indexer
    if indexer is None:
        per_pair = attention.num_heads * (attention.qk_head_dim + attention.v_head_dim)
        return 2 * ((context + tokens) * expansion + pairs * per_pair)
    per_pick = attention.num_heads * (2 * rank + attention.qk_rope_head_dim)
    scoring = pairs * indexer.num_heads * indexer.head_dim
    return 2 * (scoring + tokens * (expansion + min(context, indexer.index_topk) * per_pick))


@torch.no_grad()
def measure_chunk(folder: Path, tokens: int, context: int) -> Chunk:
    """Run in a process of its own. The base model computes every position, so its last layer skips nothing."""
    model = load(folder)
    input_ids = random_ids(model, 1, tokens, seed=1)
    model.base_model(input_ids, past_key_values=random_cache(model, CHECKED_CONTEXT, tokens))  # This maps the weights.
    cache = random_cache(model, context, tokens)
    attention = last_attention(model)
    totals = {"layer": 0.0, "attention": 0.0}
    add_time(attention, "forward", totals, "layer")
    add_time(attention, "pick", totals, "attention")
    add_time(attention, "attend_to_spans", totals, "attention")
    ceiling_before = ceilings.flops_per_second(model.dtype)

    # The allocator gives back what the warm-up has left with it, and the peak starts again from the present size.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    resident_bytes = process_memory("VmRSS")
    seconds = time_call(model.base_model, input_ids, past_key_values=cache)
    extra_bytes = process_memory("VmHWM") - resident_bytes
    ceiling = (ceiling_before + ceilings.flops_per_second(model.dtype)) / 2
    flops = attention_flops(attention, tokens, context)
    return Chunk(seconds, totals["layer"], totals["attention"], flops, ceiling, extra_bytes)


def print_chunks(args: argparse.Namespace) -> None:
    print(f"| Model | {args.chunk} tokens after | Pass, s | MLA layer, s | Attention, of the ceiling | Extra memory |")
    print("|---|---|---|---|---|---|")
    for folder in args.folders:
        for context in args.chunk_contexts:
            rounds = [in_new_process(measure_chunk, folder, args.chunk, context) for _ in range(args.rounds)]
            chunk = Chunk(*(statistics.median(values) for values in zip(*rounds, strict=True)))
            rate = chunk.attention_flops / chunk.attention_seconds
            ceiling = chunk.max_flops_per_second
            times = f"{chunk.seconds:.1f} | {chunk.layer_seconds:.2f}"
            share = f"{rate / 1e9:.0f} of {ceiling / 1e9:.0f} GFLOP/s, {rate / ceiling:.0%}"
            print(
                f"| `{folder.name}` | {context:,} | {times} | {share} | {chunk.extra_bytes / 1e6:.0f} MB |", flush=True
            )


# Decoding


def print_decoding(args: argparse.Namespace) -> None:
    """The contexts take turns, since the machine's bandwidth changes from minute to minute."""
    print("| Model | Decoding at | ms a token | Over the first |")
    print("|---|---|---|---|")
    num_rounds = 3 * args.rounds
    for folder in args.folders:
        model = load(folder)
        caches = [random_cache(model, context, num_rounds * (args.decode + 1)) for context in args.decode_contexts]
        times: list[list[float]] = [[] for _ in caches]
        for seed in range(num_rounds):
            for cache, own_times in zip(caches, times, strict=True):
                input_ids = torch.cat([cache.tokens.clamp(min=0), random_ids(model, 1, 1, seed)], dim=1)
                _, seconds = time_generate(model, input_ids, args.decode, seed, cache=cache)
                own_times.append(seconds / args.decode)
        medians = [statistics.median(own_times) for own_times in times]
        for context, median in zip(args.decode_contexts, medians, strict=True):
            print(f"| `{folder.name}` | {context:,} | {1000 * median:.0f} | {median / medians[0]:.2f}× |", flush=True)


# Beside llama.cpp


def print_peer(args: argparse.Namespace) -> None:
    """Each engine reads a real prompt once, and then decodes from there."""
    folder, gguf = make_checkpoint_and_gguf(args.work, f"{args.preset}-k31")
    workload = Workload(decode_steps=8 * args.decode, context_tokens=args.prompt)
    model = load(folder)
    time_generate(model, random_ids(model, 1, CHECKED_TOKENS, seed=1), 2, seed=1)
    unskipped_speed = unskipped_tokens_per_second(model, Workload(prompt_tokens=args.prompt), seed=0)

    warm_page_cache([gguf])
    peer = llama_cpp.batched_speeds(gguf, torch.get_num_threads(), workload)
    warm_page_cache(shard_paths(folder))
    input_ids = random_ids(model, 1, args.prompt, seed=0)
    seconds, decoding_seconds = time_generate(model, input_ids, workload.decode_steps, seed=0)
    speeds = {
        f"prompt of {args.prompt:,}": (peer.prompt, args.prompt / (seconds - decoding_seconds)),
        "the same, with no positions skipped": (peer.prompt, unskipped_speed),
        f"decoding at {args.prompt:,}": (peer.decoding, workload.decode_steps / decoding_seconds),
    }
    print(f"| `{folder.name}` | llama.cpp | Ours | Ratio |")
    print("|---|---|---|---|")
    for work, (theirs, ours) in speeds.items():
        print(f"| {work} | {theirs:.1f} | {ours:.1f} | {ours / theirs:.2f}× |")


PARTS: dict[str, Callable[[argparse.Namespace], None]] = {
    "chunks": print_chunks,
    "decoding": print_decoding,
    "peer": print_peer,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"some of {', '.join(PARTS)}; default: all")
    parser.add_argument("--work", type=Path, required=True, help="keeps two checkpoints and a GGUF (28 GB for slice)")
    parser.add_argument("--preset", choices=["slice", "tiny"], default="slice")
    parser.add_argument("--chunk", type=int, default=512, help="tokens in a chunk")
    parser.add_argument("--chunk-contexts", type=int, nargs="+", default=[32768, 262144])
    parser.add_argument("--decode-contexts", type=int, nargs="+", default=[2048, 262144, 1048576])
    parser.add_argument("--decode", type=int, default=8, help="steps in a turn")
    parser.add_argument("--prompt", type=int, default=8192, help="tokens in the prompt beside llama.cpp")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if not set(args.parts) <= PARTS.keys():
        parser.error(f"the parts are {', '.join(PARTS)}")
    return args


def main() -> None:
    args = parse_arguments()
    args.folders = [make_checkpoint(args.work / preset, preset) for preset in (args.preset, f"{args.preset}-k31")]
    for folder in args.folders:
        check_attention(folder)
    for part in args.parts or PARTS:
        PARTS[part](args)


if __name__ == "__main__":
    main()
