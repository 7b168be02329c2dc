"""Time the GPU path against its ceilings and against torch. It needs no network, and 10 GB in SCRATCH.

python benchmarks/gpu.py --work SCRATCH
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from ceilings import work_per_token
from compare import make_checkpoint
from work import Work, random_ids, tokens_per_second

from kimi_k3 import KimiK3ForConditionalGeneration
from kimi_k3.offload.gpu_link import PASSING_SLOTS
from kimi_k3.ops import reference as ops_reference

CARD = torch.device("cuda:0")
REPEATS = 8  # of a timed call, each on other experts, so that the card's own cache does not serve them


def seconds(work: Callable[[int], object], is_captured: bool = False) -> float:
    """For one call. A captured one pays for no launches, as in decoding."""

    def repeated() -> None:
        for index in range(REPEATS):
            work(index)

    repeated()
    run: Callable[[], None] = repeated
    if is_captured:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            repeated()
        run = graph.replay
    times = []
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / REPEATS)
    return statistics.median(times)


def ceilings() -> tuple[float, float]:
    """A copy's bytes a second, read and written together, and bf16 operations a second."""
    (source, target), matrix = torch.ones(2, 1 << 28, device=CARD), torch.randn(8192, 8192, device=CARD).bfloat16()
    return 2 * source.nbytes / seconds(lambda _: target.copy_(source)), 2 * 8192**3 / seconds(
        lambda _: matrix @ matrix.T
    )


def show(work: str, measured: str, share: float, target: float, more: str = "") -> None:
    print(f"| {work} | {measured} | {share:.0%} | {target:.0%} | {more} |", flush=True)


def time_experts(model: Any, tokens: int, bandwidth: float, rate: float) -> None:
    moe, config = model.base_model.layers[1].block_sparse_moe, model.config.get_text_config()
    banks, limits = moe.experts.on_gpu.slots.banks, (moe.act_fn.gate_limit, moe.act_fn.up_limit)
    x = torch.randn(tokens, config.routed_expert_hidden_size, device=CARD).bfloat16()
    scores = torch.rand(REPEATS, tokens, config.num_experts, device=CARD)
    choices = [ops_reference.sort_choices(own.topk(config.num_experts_per_token).indices, 0) for own in scores]
    ends = [ids.bincount(minlength=config.num_experts).cumsum(0).int() for ids, _, _ in choices]
    floats = {
        name: torch.stack([bank.matrix(index).decode(CARD).bfloat16() for index in range(config.num_experts)]).mT
        for name, bank in banks.items()
    }

    def ours(index: int) -> torch.Tensor:
        ids, _, sources = choices[index]
        inner = moe.ops.grouped_activation(x, banks["w1"], banks["w3"], ids, sources, *limits)
        return moe.ops.grouped_linear(inner, banks["w2"], ids, None)

    def theirs(index: int) -> torch.Tensor:
        rows = x[choices[index][2]]
        gate, up = (torch._grouped_mm(rows, floats[name], ends[index]) for name in ("w1", "w3"))
        return torch._grouped_mm(moe.ops.gated_activation(gate, up, *limits), floats["w2"], ends[index])

    if not (ours(0) - theirs(0)).float().norm() < 0.03 * theirs(0).float().norm():
        sys.exit("The experts' output is wrong, so it is not timed")
    taken, peer = seconds(ours, tokens == 1), seconds(theirs, tokens == 1)
    rows, ratio = tokens * config.num_experts_per_token, f"{peer / taken:.2f}× torch's bf16 grouped products"
    if tokens == 1:
        speed = rows * sum(bank.matrix(0).nbytes for bank in banks.values()) / taken
        show("MXFP4 experts, decoding", f"{speed / 1e9:,.0f} GB/s", speed / bandwidth, 0.7, f"{ratio} (target: 2×)")
    else:
        speed = 2 * rows * sum(weights[0].numel() for weights in floats.values()) / taken
        show(f"MXFP4 experts, {tokens:,} tokens", f"{speed / 1e12:,.0f} TFLOP/s", speed / rate, 0.5, ratio)


def decoding(model: Any, steps: int) -> float:
    return statistics.median([tokens_per_second(model, Work(decode=steps), seed) for seed in range(4)][1:])


def time_offloading(model: Any, steps: int, resident: float) -> None:
    """The limit is a resident step, and then the absent experts at the better of the link's and the CPU's speeds."""
    (pool,) = model.base_model.runtime.gpu_memory.pools
    slots = sum(layer.count for layer in pool.layers) // 4
    pool.budget, pool.reserved = pool.reserved + (slots + 2 * PASSING_SLOTS) * pool.link.layout.size, None
    speed, pinned, target = decoding(model, steps), pool.link.uploader.pinned.memory, pool.passing[0][0].memory
    link = seconds(lambda _: target[0].copy_(pinned[0], non_blocking=True))
    absent = 0.75 * len(pool.layers) * model.config.get_text_config().num_experts_per_token
    limit = 1 / (1 / resident + absent * min(link, pool.link.timings.read))
    rates = (
        f"{name} {pool.link.layout.size / x / 1e9:.0f} GB/s"
        for name, x in (("link", link), ("CPU", pool.link.timings.read))
    )
    show("A quarter of the experts on the card", f"{speed:.1f} tokens/s", speed / limit, 0.8, ", ".join(rates))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--preset", default="slice")
    parser.add_argument("--decode", type=int, default=256, help="steps")
    parser.add_argument("--prompt", type=int, default=4096, help="tokens")
    args = parser.parse_args()
    folder, (bandwidth, rate) = make_checkpoint(args.work / args.preset, args.preset, []), ceilings()
    print(f"{torch.cuda.get_device_name(CARD)}: {bandwidth / 1e9:,.0f} GB/s, {rate / 1e12:,.0f} TFLOP/s\n")
    plain, model = (
        KimiK3ForConditionalGeneration.from_pretrained(folder, backend=x).to(CARD) for x in ("torch", "triton")
    )
    ids = random_ids(model, 1, 12, seed=0).to(CARD)
    expected, found = (x.base_model(ids).last_hidden_state.float() for x in (plain, model))
    if not ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.5:  # unrelated states give 1.4
        sys.exit("The output is wrong, so it is not timed")
    print("| Work | Measured | Of the ceiling | Target | |\n|---|---|---|---|---|")
    for tokens in 1, args.prompt:
        time_experts(model, tokens, bandwidth, rate)
    speed, peer = decoding(model, args.decode), decoding(plain, args.decode // 8)
    share = speed * work_per_token(model, Work(decode=1))[0] / bandwidth
    graphs = "with" if model.base_model.runtime.replayer.graphs.captures else "WITHOUT"
    show(
        "Resident decoding",
        f"{speed:.0f} tokens/s, {graphs} graphs",
        share,
        0.6,
        f"{speed / peer:.1f}× the torch back end (target: 2×)",
    )
    time_offloading(model, args.decode // 4, speed)


if __name__ == "__main__":
    main()
