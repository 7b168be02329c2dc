"""The Triton back end: some of the reference's ops, with its signatures, on float32 and bf16 tensors.

An op returns NotImplemented for a call that it leaves to the reference.
"""

from . import triton_attention, triton_kda, triton_launch, triton_products, triton_rows

linear, transposed_linear = triton_products.linear, triton_products.transposed_linear
grouped_linear, grouped_activation = triton_products.grouped_linear, triton_products.grouped_activation
transposed_grouped_linear, float_linear = triton_products.transposed_grouped_linear, triton_products.float_linear
fold_query, unfold_values = triton_products.fold_query, triton_products.unfold_values
rms_norm, mix_residuals, add_choices = triton_rows.rms_norm, triton_rows.mix_residuals, triton_rows.add_choices
gated_activation, sigmoid_gate = triton_rows.gated_activation, triton_rows.sigmoid_gate
kda_step, rounded_delta_rule = triton_kda.kda_step, triton_kda.rounded_delta_rule
attend_to_latents, IS_INTERPRETED = triton_attention.attend_to_latents, triton_launch.IS_INTERPRETED
