"""The part of gpu.py that times one layer's MXFP4 experts against torch's grouped products on bf16 weights."""

import sys
from typing import NamedTuple

import torch
from checkpoints import median_relative_error
from gpu_setup import DEVICE, Setup, describe_arithmetic, describe_bandwidth, print_result
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from kimi_k3.ops.reference import sort_choices
from kimi_k3.weights.banks import MatrixBank, StackedBank

MAX_ROUNDING_ERROR = 0.03  # The routing is given, so only rounding can differ.


class Routing(NamedTuple):
    """The tokens' choices of experts, sorted by expert."""

    expert_ids: Tensor  # [choices]
    token_ids: Tensor  # [choices]
    group_ends: Tensor  # [experts]. Each is the index after an expert's last choice.


def random_routing(config: PreTrainedConfig, num_tokens: int) -> Routing:
    scores = torch.rand(num_tokens, config.num_experts, device=DEVICE)
    expert_ids, _, token_ids = sort_choices(scores.topk(config.num_experts_per_token).indices, config.num_experts)
    group_ends = expert_ids.bincount(minlength=config.num_experts).cumsum(0).int()
    return Routing(expert_ids, token_ids, group_ends)


def copy_to_gpu(bank: MatrixBank) -> StackedBank:
    matrices = [bank.matrix(expert) for expert in range(len(bank))]
    codes = torch.stack([matrix.codes for matrix in matrices])
    scales = torch.stack([matrix.scales for matrix in matrices])
    return StackedBank(codes.to(DEVICE), scales.to(DEVICE))


def compare_with_torch(setup: Setup, model: PreTrainedModel, num_tokens: int) -> None:
    config = model.config.get_text_config()
    moe = model.base_model.layers[1].block_sparse_moe
    banks = {name: copy_to_gpu(bank) for name, bank in moe.experts.banks.items()}
    limits = (moe.act_fn.gate_limit, moe.act_fn.up_limit)
    latents = torch.randn(num_tokens, config.routed_expert_hidden_size, device=DEVICE).bfloat16()
    # Each repeat has other experts, so that the GPU's own cache does not serve them.
    routings = [random_routing(config, num_tokens) for _ in range(setup.sizes.repeats)]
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

    # As a single row, so that a wrong value anywhere counts.
    if not median_relative_error(run_ours(0).float().flatten(), run_torch(0).float().flatten()) < MAX_ROUNDING_ERROR:
        sys.exit("The experts' output is wrong, so it is not timed")

    is_decoding = num_tokens == 1
    our_seconds = setup.seconds_per_call(run_ours, use_graph=is_decoding)
    torch_seconds = setup.seconds_per_call(run_torch, use_graph=is_decoding)
    speedup = f"{torch_seconds / our_seconds:.2f}× torch's bf16 grouped products"
    choices_per_second = num_tokens * config.num_experts_per_token / our_seconds
    if is_decoding:
        bytes_per_expert = sum(bank.matrix(0).nbytes for bank in banks.values())
        rate = describe_bandwidth(choices_per_second * bytes_per_expert, setup.ceilings, target=0.7)
        print_result("MXFP4 experts, decoding", rate, f"{speedup} (target: 2×)")
    else:
        weights_per_expert = sum(weights[0].numel() for weights in bf16_weights.values())
        rate = describe_arithmetic(2 * choices_per_second * weights_per_expert, setup.ceilings, target=0.5)
        print_result(f"MXFP4 experts, {num_tokens:,} tokens", rate, speedup)


@torch.no_grad()
def time_experts(setup: Setup) -> None:
    torch.manual_seed(0)
    model = setup.load()
    for num_tokens in 1, setup.sizes.prompt_tokens:
        compare_with_torch(setup, model, num_tokens)
