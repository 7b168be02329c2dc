"""The Numba kernel for each op. Importing this file imports Numba."""

import torch

from ..kernels.cpu_attention import attend_to_block, attend_to_picks, attention
from ..kernels.cpu_checksums import block_checksums
from ..kernels.cpu_indexer import pick_keys
from ..kernels.cpu_kda import delta_gates, delta_rule, short_conv
from ..kernels.cpu_kda_backward import delta_rule_backward, short_conv_backward
from ..kernels.cpu_latents import absorb_query, expand_values, join_tokens, write_last
from ..kernels.cpu_launch import start_pool
from ..kernels.cpu_matmul import float_linear, grouped_linear, linear
from ..kernels.cpu_routing import add_choices, route, sort_choices
from ..kernels.cpu_rows import (
    add,
    cast,
    float_zeros,
    gated_activation,
    layer_norm,
    mix_residuals,
    rms_norm,
    sigmoid_gate,
)
from ..kernels.cpu_rows_backward import (
    add_choices_backward,
    gated_activation_backward,
    rms_norm_backward,
    sigmoid_gate_backward,
)
from ..kernels.cpu_transposed import transposed_grouped_linear, transposed_linear
from . import reference, reference_dsa, reference_kda, reference_mla
from .backends import Op
from .gradients import CpuKernel

KERNELS: dict[Op, CpuKernel] = {
    # Products. `Product` and `ExpertProduct` build their gradients from the transposed ones.
    reference.linear: CpuKernel(linear),
    reference.float_linear: CpuKernel(float_linear),
    reference.grouped_linear: CpuKernel(grouped_linear),
    reference.transposed_linear: CpuKernel(transposed_linear),
    reference.transposed_grouped_linear: CpuKernel(transposed_grouped_linear),
    # Row by row
    reference.float_zeros: CpuKernel(float_zeros),
    reference.cast: CpuKernel(cast),
    reference.add: CpuKernel(add),
    reference.join_tokens: CpuKernel(join_tokens),
    reference.sigmoid_gate: CpuKernel(sigmoid_gate, trains=True, backward=sigmoid_gate_backward),
    reference.rms_norm: CpuKernel(rms_norm, trains=True, backward=rms_norm_backward),
    reference.layer_norm: CpuKernel(layer_norm),
    reference.gated_activation: CpuKernel(gated_activation, trains=True, backward=gated_activation_backward),
    reference.mix_residuals: CpuKernel(mix_residuals, trains=True),
    # Routing
    reference.route: CpuKernel(route),
    reference.sort_choices: CpuKernel(sort_choices, dtypes=(torch.int64,)),
    reference.add_choices: CpuKernel(add_choices, trains=True, backward=add_choices_backward, overwrites=0),
    # KDA
    reference_kda.short_conv: CpuKernel(short_conv, trains=True, backward=short_conv_backward, overwrites=2),
    reference_kda.delta_gates: CpuKernel(delta_gates, trains=True),
    reference_kda.delta_rule: CpuKernel(delta_rule, trains=True, backward=delta_rule_backward, overwrites=5),
    # MLA
    reference_mla.write_last: CpuKernel(write_last),
    reference_mla.absorb_query: CpuKernel(absorb_query),
    reference_mla.expand_values: CpuKernel(expand_values),
    reference_mla.attention: CpuKernel(attention),
    reference_mla.attend_to_block: CpuKernel(attend_to_block),
    # Sparse attention
    reference_dsa.pick_keys: CpuKernel(pick_keys),
    reference_dsa.attend_to_picks: CpuKernel(attend_to_picks),
    # Checksums
    reference.block_checksums: CpuKernel(block_checksums, dtypes=(torch.uint8,)),
}


def run_self_test() -> None:
    """Compile the matrix product and try it, so that a Numba that cannot run it is found at load time."""
    start_pool()
    weight = torch.arange(15, dtype=torch.float32, device="cpu").view(3, 5)
    if not torch.equal(linear(weight, weight.bfloat16()), weight @ weight.T):
        raise RuntimeError("the matrix product gave a wrong result")
