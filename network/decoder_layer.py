"""One layer: attention and then a feed-forward, each of which reads its own mix of the residual blocks."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from ..configuration_kimi_k3 import MLA, KimiK3TextConfig
from ..internals.torch import forward_pre_hooks
from ..internals.user_code import is_known_code
from .kda import KimiDeltaAttention
from .layers import MLP, RMSNorm, read_residuals, residual_scorer
from .linear import OpsModule
from .mla import LatentAttention
from .moe import LatentMoE
from .router import Routing
from .sequences import PassContext, Sequences


def last_positions(streams: Sequence[Tensor], count: int) -> list[Tensor]:
    """Cut tensors `[batch, tokens, ...]` to their last `count` positions. A count of 0 keeps them all."""
    return [stream[:, -count:] for stream in streams] if count else list(streams)


def call_layer(layer: nn.Module, streams: Sequence[Tensor], **kwargs: Any) -> tuple[Tensor, Tensor]:
    """Return the running sum that a layer took, which a user's hook may have changed, and the one that it gave."""
    pre_hooks = forward_pre_hooks(layer)
    if not pre_hooks or all(map(is_known_code, pre_hooks.values())):
        return streams[0], layer(*streams, **kwargs)
    taken = []
    with layer.register_forward_pre_hook(lambda _, inputs: taken.append(inputs[0])):  # This runs after the others.
        output = layer(*streams, **kwargs)
    return taken[0], output


class ResidualState(nn.Module):
    """The place to hook for the whole residual stream after a layer, `[batch, tokens, blocks + 1, hidden]`.

    That is the finished blocks, and then the running sum. Stacking them is a copy, so it is called only if hooked.
    """

    def forward(self, state: Tensor) -> Tensor:
        return state


class KimiK3DecoderLayer(OpsModule, GradientCheckpointingLayer):
    """KDA or MLA, followed by an MoE or an MLP.

    K3's residual stream is a list of finished *blocks* and a running sum. Each sub-layer reads a learned mix of them
    all, and adds its output to the running sum. Every `attn_res_block_size` layers, that sum becomes a block and
    starts again from zero.
    """

    gradient_checkpointing: bool

    def __init__(self, config: KimiK3TextConfig, layer_idx: int) -> None:
        super().__init__()
        self.is_mla = config.layer_types[layer_idx] == MLA
        self.is_moe = config.is_moe_layer(layer_idx)

        self.self_attention_res_norm, self.self_attention_res_proj = residual_scorer(config)
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = LatentAttention(config, layer_idx) if self.is_mla else KimiDeltaAttention(config)
        self.mlp_res_norm, self.mlp_res_proj = residual_scorer(config)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        if self.is_moe:
            self.block_sparse_moe = LatentMoE(config, config.num_experts_in(layer_idx))
        else:
            self.mlp = MLP(config, config.intermediate_size)
        self.residual_state = ResidualState()
        self.take_place(config, layer_idx)

    def take_place(self, config: KimiK3TextConfig, layer_idx: int) -> None:
        """Set all that depends on where the layer stands among the others."""
        self.layer_idx = layer_idx
        self.opens_block = bool(config.attn_res_block_size and layer_idx % config.attn_res_block_size == 0)
        for module in self.self_attn.modules():
            if "layer_idx" in vars(module):
                module.layer_idx = layer_idx  # type: ignore[assignment]

    @property
    def device(self) -> torch.device:
        return self.input_layernorm.weight.device

    def __call__(self, *streams: Tensor, **kwargs: Any) -> Tensor:
        context = kwargs.get("context")
        if context is not None and context.report is not None and self.gradient_checkpointing and self.training:
            # Reentrant checkpointing would give no gradient to what the layer reports, so this kind takes its place.
            return checkpoint(functools.partial(self.call_unwrapped, **kwargs), *streams, use_reentrant=False)
        return super().__call__(*streams, **kwargs)

    def call_unwrapped(self, *streams: Tensor, **kwargs: Any) -> Tensor:
        """Call a layer that has gradient checkpointing on, without transformers' own checkpoint around it."""
        self.gradient_checkpointing = False
        try:
            return super().__call__(*streams, **kwargs)
        finally:
            self.gradient_checkpointing = True

    def forward(
        self, hidden_states: Tensor, *residual_blocks: Tensor, context: PassContext, num_kept: int = 0
    ) -> Tensor:
        """Return the next running sum `[batch, tokens, hidden]`.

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
        x, routing = self.feed_forward(x, context.sequences)
        if context.report is not None:
            context.report(attentions=attention_weights, **({} if routing is None else routing._asdict()))
        return self.ops.add(hidden_states, x)

    def attend(self, x: Tensor, context: PassContext, num_kept: int) -> tuple[Tensor, Tensor | None]:
        layer_cache = None if context.cache is None else context.cache.layers[self.layer_idx]
        if self.is_mla:
            return self.self_attn(x, context.sequences, layer_cache, last_only=num_kept == 1)
        return self.self_attn(x, context.sequences, layer_cache), None

    def feed_forward(self, x: Tensor, sequences: Sequences) -> tuple[Tensor, Routing | None]:
        if not self.is_moe:
            return self.mlp(x), None
        # A static step sends its padding to the experts too, since leaving it out would wait for the GPU.
        if sequences.token_mask is None or sequences.is_static:
            return self.block_sparse_moe(x, None)
        return self.block_sparse_moe(x, sequences.token_mask[:, -x.shape[1] :])
