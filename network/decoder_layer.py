"""One layer: attention and then a feed-forward, each of which reads its own mix of the residual blocks."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from ..configuration_kimi_k3 import MLA, KimiK3TextConfig
from .kda import KimiDeltaAttention
from .layers import MLP, RMSNorm, read_residuals, residual_scorer
from .linear import OpsModule
from .mla import LatentAttention
from .moe import LatentMoE
from .sequences import PassContext, Sequences


def last_positions(streams: Sequence[Tensor], count: int) -> list[Tensor]:
    """Cut tensors `[batch, tokens, ...]` to their last `count` positions. A count of 0 keeps them all."""
    return [stream[:, -count:] for stream in streams] if count else list(streams)


class KimiK3DecoderLayer(OpsModule, GradientCheckpointingLayer):
    """KDA or MLA, followed by an MoE or an MLP.

    K3's residual stream is a list of finished *blocks* and a running sum. Each sub-layer reads a learned mix of them
    all, and adds its output to the running sum. Every `attn_res_block_size` layers, that sum becomes a block and
    starts again from zero.
    """

    def __init__(self, config: KimiK3TextConfig, layer_idx: int) -> None:
        super().__init__()
        self.layer_idx = layer_idx
        self.is_mla = config.layer_types[layer_idx] == MLA
        self.is_moe = config.is_moe_layer(layer_idx)
        self.opens_block = bool(config.attn_res_block_size and layer_idx % config.attn_res_block_size == 0)

        self.self_attention_res_norm, self.self_attention_res_proj = residual_scorer(config)
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = LatentAttention(config, layer_idx) if self.is_mla else KimiDeltaAttention(config)
        self.mlp_res_norm, self.mlp_res_proj = residual_scorer(config)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        if self.is_moe:
            self.block_sparse_moe = LatentMoE(config)
        else:
            self.mlp = MLP(config, config.intermediate_size)

    @property
    def device(self) -> torch.device:
        return self.input_layernorm.weight.device

    def forward(
        self, hidden_states: Tensor, *residual_blocks: Tensor, context: PassContext, num_kept: int = 0
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return the next running sum `[batch, tokens, hidden]`, the attention weights and the router's logits.

        `hidden_states` is the running sum. The blocks are separate arguments, as reentrant checkpointing does not
        look inside a tuple. With `num_kept`, only that many last positions are returned.
        """
        scorer = self.self_attention_res_norm, self.self_attention_res_proj
        x, _ = read_residuals(self.ops, (*residual_blocks, hidden_states), None, *scorer, self.input_layernorm)
        x, attention_weights = self.attend(x, context, num_kept)

        *blocks, hidden_states, x = last_positions((*residual_blocks, hidden_states, x), num_kept)
        if self.opens_block:
            candidates = *blocks, hidden_states, x.to(hidden_states.dtype)
            update = None
        else:
            candidates = *blocks, hidden_states
            update = x

        scorer = self.mlp_res_norm, self.mlp_res_proj
        x, hidden_states = read_residuals(self.ops, candidates, update, *scorer, self.post_attention_layernorm)
        del candidates, update  # The feed-forward would otherwise need room beside these.
        x, router_logits = self.feed_forward(x, context.sequences)
        return self.ops.add(hidden_states, x), attention_weights, router_logits

    def attend(self, x: Tensor, context: PassContext, num_kept: int) -> tuple[Tensor, Tensor | None]:
        layer_cache = None if context.cache is None else context.cache.layers[self.layer_idx]
        if self.is_mla:
            return self.self_attn(x, context.sequences, layer_cache, last_only=num_kept == 1)
        return self.self_attn(x, context.sequences, layer_cache), None

    def feed_forward(self, x: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor | None]:
        if not self.is_moe:
            return self.mlp(x), None
        # A static step sends its padding to the experts too, since leaving it out would wait for the GPU.
        if sequences.token_mask is None or sequences.is_static:
            return self.block_sparse_moe(x, None)
        return self.block_sparse_moe(x, sequences.token_mask[:, -x.shape[1] :])
