"""The Triton kernel for each op that has one. Importing this file imports Triton."""

import torch

from ..kernels.triton_attention import attend_to_latents, attend_to_picked_latents, attend_to_picks, attention
from ..kernels.triton_blocks import attend_to_block
from ..kernels.triton_indexer import pick_keys
from ..kernels.triton_kda import kda_step, rounded_delta_rule
from ..kernels.triton_products import (
    absorb_query,
    expand_values,
    float_linear,
    gated_linear,
    grouped_activation,
    grouped_linear,
    linear,
    transposed_grouped_linear,
    transposed_linear,
)
from ..kernels.triton_routing import add_choices, route, sort_choices, sum_choices
from ..kernels.triton_rows import (
    gated_activation,
    layer_norm,
    mix_residuals,
    read_residuals,
    rms_norm,
    rms_norm_as,
    sigmoid_gate,
)
from . import reference, reference_dsa, reference_kda, reference_mla
from .backends import Op
from .triton_self_test import Samples, TritonKernel, in_order_of_ids

KERNELS: dict[Op, TritonKernel] = {
    # Products. torch's own are used for float weights.
    reference.linear: TritonKernel(linear, Samples.linear, packed_only=True, compiles=True),
    reference.transposed_linear: TritonKernel(
        transposed_linear, Samples.transposed_linear, packed_only=True, compiles=True
    ),
    reference.grouped_linear: TritonKernel(grouped_linear, Samples.grouped_linear, packed_only=True, compiles=True),
    reference.grouped_activation: TritonKernel(
        grouped_activation, Samples.grouped_activation, packed_only=True, compiles=True
    ),
    reference.transposed_grouped_linear: TritonKernel(
        transposed_grouped_linear, Samples.transposed_grouped_linear, packed_only=True, compiles=True
    ),
    reference.float_linear: TritonKernel(float_linear, Samples.float_linear, dtypes=(torch.bfloat16,)),
    # Row by row
    reference.rms_norm: TritonKernel(rms_norm, Samples.rms_norm),
    reference.layer_norm: TritonKernel(layer_norm, Samples.layer_norm),
    reference.mix_residuals: TritonKernel(mix_residuals, Samples.mix_residuals),
    reference.gated_activation: TritonKernel(gated_activation, Samples.gated_activation),
    reference.sigmoid_gate: TritonKernel(sigmoid_gate, Samples.sigmoid_gate),
    # Routing
    reference.route: TritonKernel(route, Samples.route, dtypes=(torch.float32,), normalize=in_order_of_ids),
    reference.sort_choices: TritonKernel(sort_choices, Samples.sort_choices, dtypes=(torch.int64,)),
    reference.add_choices: TritonKernel(add_choices, Samples.add_choices),
    # Fused ops
    reference.gated_linear: TritonKernel(gated_linear, Samples.gated_linear),
    reference.rms_norm_as: TritonKernel(rms_norm_as, Samples.rms_norm_as),
    reference.read_residuals: TritonKernel(read_residuals, Samples.read_residuals),
    reference.sum_choices: TritonKernel(sum_choices, Samples.add_choices),
    # KDA
    reference_kda.kda_step: TritonKernel(kda_step, Samples.kda_step),
    reference_kda.rounded_delta_rule: TritonKernel(
        rounded_delta_rule, Samples.rounded_delta_rule, library="fla", trains=True, rounds_to_bfloat16=True
    ),
    # MLA
    reference_mla.absorb_query: TritonKernel(absorb_query, Samples.absorb_query),
    reference_mla.expand_values: TritonKernel(expand_values, Samples.expand_values),
    reference_mla.attend_to_latents: TritonKernel(attend_to_latents, Samples.attend_to_latents),
    reference_mla.attention: TritonKernel(attention, Samples.attention),
    reference_mla.attend_to_block: TritonKernel(attend_to_block, Samples.attend_to_block),
    # Sparse attention
    reference_dsa.pick_keys: TritonKernel(pick_keys, Samples.pick_keys),
    reference_dsa.attend_to_picks: TritonKernel(attend_to_picks, Samples.attend_to_picks),
    reference_dsa.attend_to_picked_latents: TritonKernel(attend_to_picked_latents, Samples.attend_to_picked_latents),
}
