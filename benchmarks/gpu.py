"""Time the GPU path against its ceilings and against torch. It needs no network, and 10 GB in SCRATCH.

python benchmarks/gpu.py --work SCRATCH
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from ceilings import token_cost
from checkpoints import MAX_RELATIVE_ERROR, make_checkpoint, median_relative_error
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from workload import Workload, random_ids, tokens_per_second

from kimi_k3 import KimiK3ForConditionalGeneration
from kimi_k3.offload.gpu_link import PASSING_SLOTS
from kimi_k3.ops.reference import sort_choices

DEVICE = torch.device("cuda:0")
# A timed call is repeated this often, each time on other experts, so that the GPU's own cache does not serve them.
REPEATS = 8
MATRIX_SIZE = 8192


class Ceilings(NamedTuple):
    """The GPU's highest rates."""

    bytes_per_second: float  # This counts both the bytes that a copy reads and those that it writes.
    flops_per_second: float  # This is for a bf16 matrix product.


class Routing(NamedTuple):
    """The tokens' choices of experts, sorted by expert."""

    expert_ids: Tensor  # [choices]
    token_ids: Tensor  # [choices]
    group_ends: Tensor  # [experts]. Each is the index after an expert's last choice.


def seconds_per_call(function: Callable[[int], object], use_graph: bool = False) -> float:
    """Time a function that takes the number of the repeat. In a CUDA graph, as in decoding, launches cost nothing."""

    def call_repeatedly() -> None:
        for repeat in range(REPEATS):
            function(repeat)

    call_repeatedly()
    run: Callable[[], None] = call_repeatedly
    if use_graph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call_repeatedly()
        run = graph.replay

    times = []
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / REPEATS)
    return statistics.median(times)


def measure_ceilings() -> Ceilings:
    source, target = torch.ones(2, 1 << 28, device=DEVICE)
    matrix = torch.randn(MATRIX_SIZE, MATRIX_SIZE, device=DEVICE).bfloat16()
    copy_seconds = seconds_per_call(lambda _: target.copy_(source))
    product_seconds = seconds_per_call(lambda _: matrix @ matrix.T)
    return Ceilings(2 * source.nbytes / copy_seconds, 2 * MATRIX_SIZE**3 / product_seconds)


def print_row(task: str, measured: str, share_of_ceiling: float, target: float, remark: str) -> None:
    print(f"| {task} | {measured} | {share_of_ceiling:.0%} | {target:.0%} | {remark} |", flush=True)


def random_routing(config: PreTrainedConfig, num_tokens: int) -> Routing:
    scores = torch.rand(num_tokens, config.num_experts, device=DEVICE)
    expert_ids, _, token_ids = sort_choices(scores.topk(config.num_experts_per_token).indices, 0)
    group_ends = expert_ids.bincount(minlength=config.num_experts).cumsum(0).int()
    return Routing(expert_ids, token_ids, group_ends)


def time_experts(model: PreTrainedModel, num_tokens: int, ceilings: Ceilings) -> None:
    """Time one layer's MXFP4 experts against torch's grouped products on the same weights in bf16."""
    config = model.config.get_text_config()
    moe = model.base_model.layers[1].block_sparse_moe
    banks = moe.experts.on_gpu.slots.banks
    limits = (moe.act_fn.gate_limit, moe.act_fn.up_limit)
    latents = torch.randn(num_tokens, config.routed_expert_hidden_size, device=DEVICE).bfloat16()
    routings = [random_routing(config, num_tokens) for _ in range(REPEATS)]
    bf16_weights = {
        name: torch.stack([bank.matrix(expert).decode(DEVICE).bfloat16() for expert in range(config.num_experts)]).mT
        for name, bank in banks.items()
    }

    def run_ours(repeat: int) -> Tensor:
        expert_ids, token_ids, _ = routings[repeat]
        activations = moe.ops.grouped_activation(latents, banks["w1"], banks["w3"], expert_ids, token_ids, *limits)
        return moe.ops.grouped_linear(activations, banks["w2"], expert_ids, None)

    def run_torch(repeat: int) -> Tensor:
        _, token_ids, group_ends = routings[repeat]
        rows = latents[token_ids]
        gate = torch._grouped_mm(rows, bf16_weights["w1"], group_ends)
        up = torch._grouped_mm(rows, bf16_weights["w3"], group_ends)
        return torch._grouped_mm(moe.ops.gated_activation(gate, up, *limits), bf16_weights["w2"], group_ends)

    if not (run_ours(0) - run_torch(0)).float().norm() < 0.03 * run_torch(0).float().norm():
        sys.exit("The experts' output is wrong, so it is not timed")

    is_decoding = num_tokens == 1
    our_seconds = seconds_per_call(run_ours, use_graph=is_decoding)
    torch_seconds = seconds_per_call(run_torch, use_graph=is_decoding)
    speedup = f"{torch_seconds / our_seconds:.2f}× torch's bf16 grouped products"
    num_choices = num_tokens * config.num_experts_per_token
    if is_decoding:
        bytes_per_expert = sum(bank.matrix(0).nbytes for bank in banks.values())
        rate = num_choices * bytes_per_expert / our_seconds
        share = rate / ceilings.bytes_per_second
        print_row("MXFP4 experts, decoding", f"{rate / 1e9:,.0f} GB/s", share, 0.7, f"{speedup} (target: 2×)")
    else:
        weights_per_expert = sum(weights[0].numel() for weights in bf16_weights.values())
        rate = 2 * num_choices * weights_per_expert / our_seconds
        share = rate / ceilings.flops_per_second
        print_row(f"MXFP4 experts, {num_tokens:,} tokens", f"{rate / 1e12:,.0f} TFLOP/s", share, 0.5, speedup)


def decoding_speed(model: PreTrainedModel, steps: int) -> float:
    """Return the median tokens a second of three runs, after one that warms up."""
    speeds = [tokens_per_second(model, Workload(decode_steps=steps), seed) for seed in range(4)]
    return statistics.median(speeds[1:])


def time_resident_decoding(
    model: PreTrainedModel, torch_model: PreTrainedModel, steps: int, ceilings: Ceilings
) -> float:
    """Time decoding with every expert on the GPU, and return the speed."""
    speed = decoding_speed(model, steps)
    torch_speed = decoding_speed(torch_model, steps // 8)
    share = speed * token_cost(model, Workload(decode_steps=1)).bytes_read / ceilings.bytes_per_second
    graphs = "with" if model.base_model.runtime.replayer.graphs.captures else "WITHOUT"
    speedup = f"{speed / torch_speed:.1f}× the torch back end (target: 2×)"
    print_row("Resident decoding", f"{speed:.0f} tokens/s, {graphs} graphs", share, 0.6, speedup)
    return speed


def time_offloaded_decoding(model: PreTrainedModel, steps: int, resident_speed: float) -> None:
    """Time decoding with room on the GPU for a quarter of the experts.

    The best possible step is a resident one, plus the time to copy each absent expert or to compute it on the CPU.
    """
    (pool,) = model.base_model.runtime.gpu_memory.pools
    expert_bytes = pool.link.layout.size
    num_slots = sum(layer.num_experts for layer in pool.layers) // 4
    pool.budget = pool.reserved + (num_slots + 2 * PASSING_SLOTS) * expert_bytes
    pool.reserved = None  # This makes the next pass size the slots again.
    speed = decoding_speed(model, steps)

    source = pool.link.uploader.pinned.memory
    target = pool.link.passing[0].slots.memory
    copy_seconds = seconds_per_call(lambda _: target[0].copy_(source[0], non_blocking=True))
    cpu_seconds = pool.link.timings.one_row
    absent_per_token = 0.75 * len(pool.layers) * model.config.get_text_config().num_experts_per_token
    max_speed = 1 / (1 / resident_speed + absent_per_token * min(copy_seconds, cpu_seconds))
    rates = f"link {expert_bytes / copy_seconds / 1e9:.0f} GB/s, CPU {expert_bytes / cpu_seconds / 1e9:.0f} GB/s"
    print_row("A quarter of the experts on the GPU", f"{speed:.1f} tokens/s", speed / max_speed, 0.8, rates)


def check_output(model: PreTrainedModel, torch_model: PreTrainedModel) -> None:
    """Exit unless the Triton back end agrees with the plain torch one."""
    input_ids = random_ids(model, 1, 12, seed=0).to(DEVICE)
    expected = torch_model.base_model(input_ids).last_hidden_state.float()
    actual = model.base_model(input_ids).last_hidden_state.float()
    if not median_relative_error(actual, expected) < MAX_RELATIVE_ERROR:
        sys.exit("The output is wrong, so it is not timed")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--preset", default="slice")
    parser.add_argument("--decode", type=int, default=256, help="steps")
    parser.add_argument("--prompt", type=int, default=4096, help="tokens")
    args = parser.parse_args()

    folder = make_checkpoint(args.work / args.preset, args.preset)
    ceilings = measure_ceilings()
    rates = f"{ceilings.bytes_per_second / 1e9:,.0f} GB/s, {ceilings.flops_per_second / 1e12:,.0f} TFLOP/s"
    print(f"{torch.cuda.get_device_name(DEVICE)}: {rates}\n")

    torch_model = KimiK3ForConditionalGeneration.from_pretrained(folder, backend="torch").to(DEVICE)
    model = KimiK3ForConditionalGeneration.from_pretrained(folder, backend="triton").to(DEVICE)
    check_output(model, torch_model)

    print("| Work | Measured | Of the ceiling | Target | |")
    print("|---|---|---|---|---|")
    for num_tokens in 1, args.prompt:
        time_experts(model, num_tokens, ceilings)
    resident_speed = time_resident_decoding(model, torch_model, args.decode, ceilings)
    time_offloaded_decoding(model, args.decode // 4, resident_speed)


if __name__ == "__main__":
    main()
