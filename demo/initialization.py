"""Starting weights for a narrow model and a short run: random ones, around a ready-made induction circuit.

An induction circuit copies text. One head writes each position's previous token into the hidden state. Later heads then
attend to the positions whose previous token equals the current one, and so find what followed it before. Left alone,
the model discovers this too late in the run to copy well.
"""

import torch
from torch import nn

from ..modeling_kimi_k3 import KimiK3ForCausalLM
from ..network.kda import KimiDeltaAttention
from ..network.mla import LatentAttention

# These projections end a block, and so write to the residual stream. They start smaller than the others.
OUTPUT_PROJECTIONS = ("o_proj", "down_proj", "routed_expert_up_proj")
OUTPUT_GAIN = 0.2
INNER_GAIN = 0.7

# The circuit uses two ranges of the hidden state's channels, each as wide as a KDA head. The embedding leaves the first
# empty, and the first layer fills it with what the previous position had in the second.
CIRCUIT_WIDTH = 64
PREVIOUS_TOKEN = slice(0, CIRCUIT_WIDTH)
CURRENT_TOKEN = slice(CIRCUIT_WIDTH, 2 * CIRCUIT_WIDTH)
FIRST_KDA_HEAD = slice(0, CIRCUIT_WIDTH)


@torch.no_grad()
def initialise(model: KimiK3ForCausalLM) -> None:
    """Set the model's starting weights, with draws from torch's global generator."""
    for name, module in model.model.named_modules():
        if name.endswith("res_proj"):
            module.weight.zero_()  # The attention residuals start as a plain average.
        elif isinstance(module, nn.Linear):
            _, _, own_name = name.rpartition(".")
            gain = OUTPUT_GAIN if own_name in OUTPUT_PROJECTIONS else INNER_GAIN
            module.weight.normal_(std=gain * module.in_features**-0.5)
        elif isinstance(module, KimiDeltaAttention):
            module.dt_bias.uniform_(-7, -1)  # The channels remember from one token to a few hundred.

    embeddings = model.model.embed_tokens.weight
    embeddings.normal_()
    embeddings[:, PREVIOUS_TOKEN] = 0

    first_kda = next(module for module in model.modules() if isinstance(module, KimiDeltaAttention))
    wire_previous_token_head(first_kda)
    for module in model.modules():
        if isinstance(module, LatentAttention):
            wire_induction_heads(module)


def copy_channels(projection: nn.Linear, channels: slice, first_row: int = 0, gain: float = 1.0) -> None:
    """Make the projection's outputs from `first_row` on equal these input channels, times `gain`."""
    rows = gain * torch.eye(projection.in_features)[channels]
    projection.weight[first_row : first_row + len(rows)] = rows


def wire_previous_token_head(kda: KimiDeltaAttention) -> None:
    """Make the first head write each position's previous token into the `PREVIOUS_TOKEN` channels."""
    # The head forgets at once and its keys equal its queries, so it outputs the value that it has just stored.
    kda.dt_bias[FIRST_KDA_HEAD] = 1
    kda.k_proj.weight[FIRST_KDA_HEAD] = kda.q_proj.weight[FIRST_KDA_HEAD]
    kda.k_conv1d.weight[FIRST_KDA_HEAD] = kda.q_conv1d.weight[FIRST_KDA_HEAD]
    # That value is the token, which the convolution delays by one position.
    copy_channels(kda.v_proj, CURRENT_TOKEN)
    one_step_delay = torch.eye(kda.conv_kernel_size)[-2]
    kda.v_conv1d.weight[FIRST_KDA_HEAD] = one_step_delay
    copy_channels(kda.o_proj, FIRST_KDA_HEAD, first_row=PREVIOUS_TOKEN.start, gain=2.5)


def wire_induction_heads(mla: LatentAttention) -> None:
    """Make the first heads attend to the positions whose previous token is the current one.

    Each of those heads compares its own part of the circuit's channels. Their values are left for training to find.
    """
    copy_channels(mla.q_a_proj, CURRENT_TOKEN)
    copy_channels(mla.kv_a_proj_with_mqa, PREVIOUS_TOKEN)
    key_value_head_dim = mla.qk_nope_head_dim + mla.v_head_dim
    for head, start in enumerate(range(0, CIRCUIT_WIDTH, mla.qk_nope_head_dim)):
        channels = slice(start, start + mla.qk_nope_head_dim)
        copy_channels(mla.q_b_proj, channels, first_row=head * mla.qk_head_dim, gain=1.2)
        copy_channels(mla.kv_b_proj, channels, first_row=head * key_value_head_dim, gain=1.2)
