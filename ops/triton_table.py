"""The Triton kernel for each op that has one. Importing this file imports Triton."""

from ..kernels.triton_attention import attend_to_latents
from ..kernels.triton_kda import kda_step, rounded_delta_rule
from ..kernels.triton_products import (
    absorb_query,
    expand_values,
    float_linear,
    grouped_activation,
    grouped_linear,
    linear,
    transposed_grouped_linear,
    transposed_linear,
)
from ..kernels.triton_rows import add_choices, gated_activation, mix_residuals, rms_norm, sigmoid_gate
from . import reference, reference_kda, reference_mla
from .backends import Op
from .triton_self_test import Samples, TritonKernel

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
    reference.float_linear: TritonKernel(float_linear, Samples.float_linear),
    # Row by row
    reference.rms_norm: TritonKernel(rms_norm, Samples.rms_norm),
    reference.mix_residuals: TritonKernel(mix_residuals, Samples.mix_residuals),
    reference.gated_activation: TritonKernel(gated_activation, Samples.gated_activation),
    reference.sigmoid_gate: TritonKernel(sigmoid_gate, Samples.sigmoid_gate),
    reference.add_choices: TritonKernel(add_choices, Samples.add_choices),
    # KDA
    reference_kda.kda_step: TritonKernel(kda_step, Samples.kda_step),
    reference_kda.rounded_delta_rule: TritonKernel(
        rounded_delta_rule, Samples.rounded_delta_rule, library="fla", trains=True, rounds_to_bfloat16=True
    ),
    # MLA
    reference_mla.absorb_query: TritonKernel(absorb_query, Samples.absorb_query, packed_only=True),
    reference_mla.expand_values: TritonKernel(expand_values, Samples.expand_values, packed_only=True),
    reference_mla.attend_to_latents: TritonKernel(attend_to_latents, Samples.attend_to_latents),
}
