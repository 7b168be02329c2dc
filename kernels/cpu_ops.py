"""The CPU back end: the reference's ops, with its signatures, on float32 and bf16 tensors that need no gradients.

Workers see only addresses, so each op checks every shape and index before it launches one.
"""

import functools

import torch

from . import (
    cpu_attention,
    cpu_kda,
    cpu_kda_backward,
    cpu_latents,
    cpu_launch,
    cpu_matmul,
    cpu_routing,
    cpu_rows,
    cpu_rows_backward,
    cpu_tape,
    cpu_transposed,
)

linear, float_linear, grouped_linear = cpu_matmul.linear, cpu_matmul.float_linear, cpu_matmul.grouped_linear
rms_norm, mix_residuals, gated_activation = cpu_rows.rms_norm, cpu_rows.mix_residuals, cpu_rows.gated_activation
float_zeros, cast, add, sigmoid_gate = cpu_rows.float_zeros, cpu_rows.cast, cpu_rows.add, cpu_rows.sigmoid_gate
route, sort_choices, add_choices = cpu_routing.route, cpu_routing.sort_choices, cpu_routing.add_choices
short_conv, delta_gates, delta_rule = cpu_kda.short_conv, cpu_kda.delta_gates, cpu_kda.delta_rule
write_last, fold_query, unfold_values = cpu_latents.write_last, cpu_latents.fold_query, cpu_latents.unfold_values
attention, join_tokens, Tape = cpu_attention.attention, cpu_latents.join_tokens, cpu_tape.Tape

transposed_linear = cpu_transposed.transposed_linear
transposed_grouped_linear = cpu_transposed.transposed_grouped_linear
short_conv_backward, delta_rule_backward = cpu_kda_backward.short_conv_backward, cpu_kda_backward.delta_rule_backward
rms_norm_backward, add_choices_backward = cpu_rows_backward.rms_norm_backward, cpu_rows_backward.add_choices_backward
gated_activation_backward = cpu_rows_backward.gated_activation_backward
sigmoid_gate_backward = cpu_rows_backward.sigmoid_gate_backward


@functools.cache
def check() -> None:
    """Compile the product and try it, so that a Numba that cannot run it is found at load time."""
    cpu_launch.start_pool()
    weight = torch.arange(15, dtype=torch.float32, device="cpu").view(3, 5)
    if not torch.equal(linear(weight, weight.bfloat16()), weight @ weight.T):
        raise RuntimeError("the matrix product gave a wrong result")
