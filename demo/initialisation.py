"""Starting weights for a narrow model and a short run."""

import torch
from torch import nn

from ..modeling_kimi_k3 import KimiK3ForCausalLM
from ..network.kda import KimiDeltaAttention
from ..network.mla import LatentAttention

BRANCH_ENDS = ("o_proj", "down_proj", "routed_expert_up_proj")
# The residual stream's first 64 channels start out holding the previous token's next 64.
SPAN = 64
PREVIOUS, CURRENT = slice(0, SPAN), slice(SPAN, 2 * SPAN)


@torch.no_grad()
def initialise(model: KimiK3ForCausalLM) -> None:
    """Random weights around a ready-made induction circuit. Left alone, the model finds one too late to copy well."""
    for name, module in model.model.named_modules():
        if name.endswith("res_proj"):
            module.weight.zero_()
        elif isinstance(module, nn.Linear):
            gain = 0.2 if name.rpartition(".")[2] in BRANCH_ENDS else 0.7
            module.weight.normal_(std=gain * module.in_features**-0.5)
        elif isinstance(module, KimiDeltaAttention):
            module.dt_bias.uniform_(-7, -1)  # memories of one token to a few hundred
    model.model.embed_tokens.weight.normal_()[:, PREVIOUS] = 0
    pass_on_previous_token(next(module for module in model.modules() if isinstance(module, KimiDeltaAttention)))
    for module in model.modules():
        if isinstance(module, LatentAttention):
            look_for_current_token(module)


def read(projection: nn.Linear, first_row: int, channels: slice, gain: float = 1.0) -> None:
    """Make consecutive rows copy these input channels."""
    rows = gain * torch.eye(projection.in_features)[channels]
    projection.weight[first_row : first_row + len(rows)] = rows


def pass_on_previous_token(kda: KimiDeltaAttention) -> None:
    """The first head forgets at once and its queries equal its keys, so it gives back its value: the token before."""
    kda.dt_bias[:SPAN] = 1
    kda.k_proj.weight[:SPAN] = kda.q_proj.weight[:SPAN]
    kda.k_conv1d.weight[:SPAN] = kda.q_conv1d.weight[:SPAN]
    read(kda.v_proj, 0, CURRENT)
    kda.v_conv1d.weight[:SPAN] = torch.eye(kda.conv_kernel_size)[-2]
    read(kda.o_proj, 0, slice(0, SPAN), gain=2.5)


def look_for_current_token(mla: LatentAttention) -> None:
    """The first heads attend to the places whose previous token is the current one. Their values are left to learn."""
    read(mla.q_a_proj, 0, CURRENT)
    read(mla.kv_a_proj_with_mqa, 0, PREVIOUS)
    for head, start in enumerate(range(0, SPAN, mla.qk_nope_head_dim)):
        part = slice(start, start + mla.qk_nope_head_dim)
        read(mla.q_b_proj, head * mla.qk_head_dim, part, gain=1.2)
        read(mla.kv_b_proj, head * (mla.qk_nope_head_dim + mla.v_head_dim), part, gain=1.2)
