"""Time training steps, on Linux. docs/training.md has the method.

python benchmarks/training.py lora --work SCRATCH [--experts 192 --free 8]
python benchmarks/training.py peer --work SCRATCH
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from compare import make_checkpoint, warm
from peft import LoraConfig, get_peft_model
from streaming import in_new_process, status, take_all_but
from transformers import AutoModelForCausalLM
from work import random_ids

from kimi_k3 import KimiK3ForCausalLM

# `dev` with Kimi-Linear's options, which transformers has a model for.
KIMI_LINEAR = [
    *("vocab_size=4096", 'hidden_act="silu"', "mla_use_output_gate=false", "kda_use_full_rank_gate=false"),
    *("latent_moe_use_norm=false", "attn_res_block_size=null", "q_lora_rank=null", "routed_expert_hidden_size=null"),
    *("packed=null", "vision=null"),
]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def stepper(model: Any, ids: torch.Tensor) -> Callable[[], float]:
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 1e-5, fused=True)

    def step() -> float:
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def lora(folder: Path, args: argparse.Namespace) -> None:
    before, base = status("RssAnon"), KimiK3ForCausalLM.from_pretrained(folder)
    model, ids = get_peft_model(base, LoraConfig(r=16, target_modules=args.targets)), random_ids(base, 1, 512, 0)
    model.train().gradient_checkpointing_enable()
    step = stepper(model, ids)

    @torch.no_grad()
    def forward() -> None:
        model(ids, use_cache=False)

    def bare_forward() -> None:
        with model.disable_adapter():
            forward()

    step()
    rounds = [[seconds(work) for work in (forward, step, bare_forward)] for _ in range(args.rounds)]
    passes, steps, bare = map(statistics.median, zip(*rounds, strict=True))
    print(f"A step takes {steps:.1f} s: {steps / passes:.2f} forward passes, or {steps / bare:.2f} without the adapter")
    print(f"Peak memory beside mapped weights: {(status('VmHWM') - status('RssFile') - before) / 1e9:.2f} GB")
    print(base.memory_report(False))


def load_peer(folder: Path, dtype: torch.dtype) -> Any:
    """It wants `A_log` in another shape."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, ignore_mismatched_sizes=True)
    for name, weight in KimiK3ForCausalLM.from_pretrained(folder).named_parameters():
        if name.endswith("A_log"):
            model.get_parameter(name.replace("A_log", "forget_gate.A_log")).data.view(-1).copy_(weight.data)
    return model


def full_steps(folder: Path, is_ours: bool, tokens: int, dtype: torch.dtype, rounds: int) -> tuple[float, float, int]:
    """The first loss, the median time and the peak memory."""
    model = (KimiK3ForCausalLM.from_pretrained if is_ours else load_peer)(folder, dtype=dtype).train()
    step = stepper(model, random_ids(model, 1, tokens, 0))
    return step(), statistics.median(seconds(step) for _ in range(rounds)), status("VmHWM")


def peer(folder: Path, args: argparse.Namespace) -> None:
    print("| dtype | Tokens | `kimi_linear` | Ours | Ratio | First loss of each |\n" + "|---" * 6 + "|")
    for dtype in torch.float32, torch.bfloat16:
        for tokens in args.tokens:
            theirs, ours = (in_new_process(full_steps, folder, x, tokens, dtype, args.rounds) for x in (False, True))
            costs = " | ".join(f"{duration:.2f} s, {peak / 1e9:.1f} GB" for _, duration, peak in (theirs, ours))
            name, losses = str(dtype).removeprefix("torch."), f"{theirs[0]:.4f}, {ours[0]:.4f}"
            print(f"| {name} | {tokens:,} | {costs} | {theirs[1] / ours[1]:.1f}× | {losses} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=["lora", "peer"])
    parser.add_argument("--work", type=Path, required=True, help="keeps the checkpoint")
    parser.add_argument("--experts", type=int, help="of slice, in place of 64")
    parser.add_argument("--free", type=float, help="GiB of memory to leave")
    parser.add_argument("--targets", nargs="+", default="all-linear")
    parser.add_argument("--tokens", type=int, nargs="+", default=[512, 4096])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.table == "peer":
        return peer(make_checkpoint(args.work / "dev-linear", "dev", KIMI_LINEAR), args)
    changes = [f"num_experts={args.experts}"] if args.experts else []
    folder = make_checkpoint(args.work / "-".join(["slice", *changes]), "slice", changes)
    taken = take_all_but(args.free * 2**30) if args.free else warm(folder.glob("*.safetensors"))
    in_new_process(lora, folder, args)
    del taken


if __name__ == "__main__":
    main()
