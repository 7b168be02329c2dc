"""The part of gpu.py that times the CPU's kernels at each number of threads, since a machine with a GPU has many."""

import statistics

import ceilings
import psutil
import torch
from checkpoints import check_output, shard_paths
from gpu_setup import Setup, describe_share, print_result
from machine import warm_page_cache
from transformers import PreTrainedModel
from transformers.utils import logging
from workload import Workload, tokens_per_second, unskipped_tokens_per_second

from kimi_k3 import KimiK3ForConditionalGeneration

THREAD_COUNTS = (16, 8, 4, 2, 1)  # The slowest comes last, where a time limit costs the least.
MAX_PROMPT_TOKENS = 256
MAX_DECODE_STEPS = 8


def report_speeds(setup: Setup, model: PreTrainedModel, num_threads: int) -> None:
    sizes = setup.sizes
    decoding = Workload(decode_steps=min(MAX_DECODE_STEPS, sizes.decode_steps))
    prompt = Workload(prompt_tokens=min(MAX_PROMPT_TOKENS, sizes.prompt_tokens))
    seeds = range(min(sizes.rounds, num_threads))  # A round on very few threads is long enough by itself.

    speed = statistics.median(tokens_per_second(model, decoding, seed) for seed in seeds)
    rate = speed * ceilings.token_cost(model, decoding).bytes_read
    share = describe_share(rate / ceilings.bytes_per_second(sizes.copy_bytes))
    print_result(f"Threads: {num_threads}, {decoding}", f"{speed:.2f} tokens/s", f"{rate / 1e9:.1f} GB/s, {share}")

    speed = statistics.median(unskipped_tokens_per_second(model, prompt, seed) for seed in seeds)
    rate = speed * ceilings.token_cost(model, prompt).flops
    share = describe_share(rate / ceilings.flops_per_second(model.dtype, min(ceilings.MATRIX_SIZE, sizes.matrix_size)))
    speed_text = f"{speed:.1f} tokens/s with nothing skipped"
    print_result(f"Threads: {num_threads}, {prompt}", speed_text, f"{rate / 1e9:,.0f} GFLOP/s, {share}")


def time_threads(setup: Setup) -> None:
    default_threads = torch.get_num_threads()
    max_threads = min(psutil.cpu_count() or 1, setup.sizes.max_threads)
    cores = f"{psutil.cpu_count(logical=False)} cores with {psutil.cpu_count()} threads"
    print(f"{cores}, {torch.backends.cpu.get_cpu_capability()}", flush=True)
    warm_page_cache(shard_paths(setup.folder))
    logging.disable_progress_bar()
    model = KimiK3ForConditionalGeneration.from_pretrained(setup.folder, backend="cpu")
    check_output(model, setup.folder)
    # This compiles the remaining kernels, and touches the mapped pages of all experts.
    tokens_per_second(model, Workload(decode_steps=2, context_tokens=min(64, setup.sizes.prompt_tokens)), seed=0)
    for num_threads in THREAD_COUNTS:
        if num_threads <= max_threads:
            torch.set_num_threads(num_threads)
            report_speeds(setup, model, num_threads)
    torch.set_num_threads(default_threads)
