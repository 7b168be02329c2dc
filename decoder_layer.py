"""One layer: attention and a feed-forward, each over its own mix of the residual blocks."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from .configuration_kimi_k3 import MLA, KimiK3TextConfig
from .kda import KimiDeltaAttention
from .layers import MLP, OpsModule, RMSNorm, attend_to_residuals, residual_scorer
from .mla import LatentAttention
from .moe import LatentMoE
from .steps import Step


def last_positions(streams: Sequence[Tensor], count: int) -> Sequence[Tensor]:
    return [stream[:, -count:] for stream in streams] if count else streams


class KimiK3DecoderLayer(OpsModule, GradientCheckpointingLayer):
    def __init__(self, config: KimiK3TextConfig, index: int) -> None:
        super().__init__()
        self.index, self.is_mla, self.is_moe = index, config.layer_types[index] == MLA, config.is_moe_layer(index)
        self.opens_block = bool(config.attn_res_block_size and index % config.attn_res_block_size == 0)
        self.self_attention_res_norm, self.self_attention_res_proj = residual_scorer(config)
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = LatentAttention(config, index) if self.is_mla else KimiDeltaAttention(config)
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
        self, running: Tensor, *blocks: Tensor, step: Step, keep: int = 0
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The next running sum, the attention weights and the router's logits.

        The finished blocks are separate arguments, as reentrant checkpointing does not look inside a tuple.
        With `keep`, only that many last positions are returned.
        """
        x = attend_to_residuals((*blocks, running), self.self_attention_res_norm, self.self_attention_res_proj)
        x, memory = self.input_layernorm(x), None if step.cache is None else step.cache.layers[self.index]
        if self.is_mla:
            x, weights = self.self_attn(x, step.sequences, memory, last_only=keep == 1)
        else:
            x, weights = self.self_attn(x, step.sequences, memory), None
        *earlier, running, x = last_positions((*blocks, running, x), keep)
        sums = (running, x.to(running.dtype)) if self.opens_block else (self.ops.add(running, x),)
        candidates = (*earlier, *sums)
        real = step.sequences.real if step.sequences.position is None else None
        x = self.post_attention_layernorm(attend_to_residuals(candidates, self.mlp_res_norm, self.mlp_res_proj))
        if self.is_moe:
            x, router_logits = self.block_sparse_moe(x, None if real is None else real[:, -keep:])
        else:
            x, router_logits = self.mlp(x), None
        return self.ops.add(candidates[-1], x), weights, router_logits
