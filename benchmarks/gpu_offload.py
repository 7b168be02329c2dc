"""The part of gpu.py that times decoding with room on the GPU for a quarter of the experts."""

import gc
import re
import sys

import torch
from checkpoints import shard_paths
from gpu_generate import check_decoding, decoding_speed
from gpu_setup import DEVICE, Setup, describe_share, print_result
from machine import warm_page_cache
from transformers import PreTrainedModel
from workload import random_ids

from kimi_k3.ops.dispatch import choose_ops

SHARE_ON_GPU = 0.25
MAX_STEPS = 64
MAX_LOADS = 24


def describe_slots(model: PreTrainedModel) -> str:
    return model.memory_report(measure_disk=False).rows()[str(DEVICE)]


def share_on_gpu(model: PreTrainedModel) -> float:
    """Return the share of the experts that have slots, which the model sizes at its first pass."""
    model(random_ids(model, 1, 1, seed=0).to(DEVICE))
    counts = re.findall(r"([\d,]+) of ([\d,]+) experts", describe_slots(model))[0]
    num_slots, num_experts = (int(count.replace(",", "")) for count in counts)
    return num_slots / num_experts


def load_with_few_slots(setup: Setup, expert_bytes: int) -> PreTrainedModel:
    """Search for a `max_memory` that leaves the experts their share. How much the model keeps free is its own affair.

    Only a limit that gives some slots but not all shows how far off it is. Until there is one, the range is halved.
    """
    too_low = torch.cuda.memory_allocated(DEVICE)
    too_high = torch.cuda.get_device_properties(DEVICE).total_memory
    limit = too_low + 4 * expert_bytes
    for _ in range(MAX_LOADS):
        gc.collect()
        model = setup.load(max_bytes=limit)
        share = share_on_gpu(model)
        if abs(share - SHARE_ON_GPU) < 0.03:
            return model
        del model
        if share < SHARE_ON_GPU:
            too_low = limit
        else:
            too_high = limit
        if 0 < share < 1:
            limit += round((SHARE_ON_GPU - share) * expert_bytes)
        else:
            limit = min(2 * limit, (too_low + too_high) // 2)
    sys.exit(f"No max_memory gave slots to {SHARE_ON_GPU:.0%} of the experts")


def link_bytes_per_second(setup: Setup) -> float:
    source = torch.ones(setup.sizes.copy_bytes, dtype=torch.uint8).pin_memory()
    target = torch.empty_like(source, device=DEVICE)
    return source.nbytes / setup.seconds_per_call(lambda _: target.copy_(source, non_blocking=True))


def cpu_bytes_per_second(setup: Setup, model: PreTrainedModel) -> float:
    """Measure how fast the CPU's kernels take one token through every expert, which no cache could hold."""
    ops = choose_ops("cpu")
    banks = [bank for module in model.modules() for bank in getattr(module, "banks", {}).values()]
    calls = [(torch.randn(len(bank), bank.shape[1]).to(model.dtype), bank, torch.arange(len(bank))) for bank in banks]

    def multiply(_: int) -> None:
        for rows, bank, expert_ids in calls:
            ops.grouped_linear(rows, bank, expert_ids, None)

    return sum(bank.nbytes for bank in banks) / setup.seconds_per_call(multiply)


@torch.no_grad()
def time_offloading(setup: Setup) -> None:
    """The ceiling is a resident step, plus the time to copy the absent experts or to compute them on the CPU."""
    steps = min(MAX_STEPS, setup.sizes.decode_steps)
    torch_model = setup.load("torch")
    resident_model = setup.load()
    check_decoding(setup, resident_model, torch_model)
    resident_speed = decoding_speed(setup, resident_model, steps)
    expert_bytes = resident_model.memory_report(measure_disk=False).experts.total

    warm_page_cache(shard_paths(setup.folder))
    link_rate = link_bytes_per_second(setup)
    cpu_rate = cpu_bytes_per_second(setup, resident_model)
    print(f"Link {link_rate / 1e9:.0f} GB/s, CPU {cpu_rate / 1e9:.0f} GB/s, resident {resident_speed:.1f} tokens/s")

    model = load_with_few_slots(setup, expert_bytes)
    check_decoding(setup, model, torch_model)
    speed = decoding_speed(setup, model, steps)
    config = model.config.get_text_config()
    absent_bytes = (1 - share_on_gpu(model)) * expert_bytes * config.num_experts_per_token / config.num_experts

    def share_of_ceiling(bytes_per_second: float) -> float:
        return speed * (1 / resident_speed + absent_bytes / bytes_per_second)

    print_result(
        "Decoding with a quarter of the experts on the GPU",
        f"{speed:.1f} tokens/s",
        describe_share(share_of_ceiling(max(link_rate, cpu_rate)), target=0.8),
        f"{share_of_ceiling(link_rate + cpu_rate):.0%} of what the link and the CPU allow together",
    )
    print(describe_slots(model), flush=True)
