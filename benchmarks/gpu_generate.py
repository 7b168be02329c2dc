"""The parts of gpu.py that time `generate` with the whole model on the GPU."""

import functools

import torch
from ceilings import token_cost
from checkpoints import require_agreement
from gpu_setup import DEVICE, Setup, describe_arithmetic, describe_bandwidth, print_result
from transformers import PreTrainedModel
from workload import Workload, random_ids, tokens_per_second, unskipped_tokens_per_second

TORCH_DECODE_STEPS = 16  # The torch back end decodes every packed matrix for each token, so it gets only a few.


@torch.no_grad()
def check_decoding(setup: Setup, model: PreTrainedModel, torch_model: PreTrainedModel) -> None:
    """Exit unless the steps of `generate`, most of which replay a graph, agree with one pass of the torch back end."""
    prompt = random_ids(model, 1, 1, seed=0).to(DEVICE)
    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=setup.sizes.checked_steps,
        eos_token_id=None,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    expected = torch_model(output.sequences[:, :-1]).logits
    require_agreement("the logits in decoding", torch.stack(output.logits, dim=1), expected)


def decoding_speed(setup: Setup, model: PreTrainedModel, steps: int) -> float:
    return setup.median(functools.partial(tokens_per_second, model, Workload(decode_steps=steps)))


def report_decoding(setup: Setup, trunk: str, model: PreTrainedModel, torch_model: PreTrainedModel) -> None:
    check_decoding(setup, model, torch_model)
    speed = decoding_speed(setup, model, setup.sizes.decode_steps)
    torch_speed = decoding_speed(setup, torch_model, min(TORCH_DECODE_STEPS, setup.sizes.decode_steps))
    bytes_per_token = token_cost(model, Workload(decode_steps=1)).bytes_read
    print_result(
        f"Decoding, {trunk} trunk",
        f"{speed:,.1f} tokens/s",
        describe_bandwidth(speed * bytes_per_token, setup.ceilings, target=0.6),
        f"{speed / torch_speed:.1f}× the torch back end (target: 2×)",
    )


@torch.no_grad()
def report_prompt(setup: Setup, trunk: str, model: PreTrainedModel, torch_model: PreTrainedModel) -> None:
    """The rate counts only products with weights, and is that of a pass whose last layer skips no positions."""
    workload = Workload(prompt_tokens=setup.sizes.prompt_tokens)
    input_ids = random_ids(model, 1, workload.prompt_tokens, seed=0).to(DEVICE)
    require_agreement("a prompt's logits", model(input_ids).logits, torch_model(input_ids).logits)

    speed = setup.median(functools.partial(tokens_per_second, model, workload))
    unskipped_speed = setup.median(functools.partial(unskipped_tokens_per_second, model, workload))
    print_result(
        f"A {workload}, {trunk} trunk",
        f"{speed:,.0f} tokens/s",
        f"{unskipped_speed:,.0f} with nothing skipped",
        describe_arithmetic(unskipped_speed * token_cost(model, workload).flops, setup.ceilings, target=0.5),
    )


def time_decoding(setup: Setup) -> None:
    report_decoding(setup, "bf16", setup.load(), setup.load("torch"))


def time_prompt(setup: Setup) -> None:
    report_prompt(setup, "bf16", setup.load(), setup.load("torch"))


def time_prepared(setup: Setup, trunk: str) -> None:
    model = setup.load(trunk=trunk)
    torch_model = setup.load("torch", trunk)
    report_decoding(setup, trunk, model, torch_model)
    report_prompt(setup, trunk, model, torch_model)


time_int8 = functools.partial(time_prepared, trunk="int8")
time_int4 = functools.partial(time_prepared, trunk="int4")
