"""Multi-head latent attention, with no position encoding."""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .cache import LatentLayer
from .configuration_kimi_k3 import KimiK3TextConfig
from .layers import OpsModule, RMSNorm, is_plain, projection

LATENT_NORM_EPS = 1e-6  # the released code ignores `rms_norm_eps` for these two norms


def eager_attention(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scaling: float, **_: object
) -> tuple[Tensor, Tensor]:
    scores = (query @ key.mT).float() * scaling
    weights = (scores if mask is None else scores + mask).softmax(-1).to(value.dtype)
    return (weights @ value).transpose(1, 2), weights


class LatentAttention(OpsModule):
    is_causal = True

    def __init__(self, config: KimiK3TextConfig, layer_idx: int) -> None:
        super().__init__()
        self.config, self.layer_idx = config, layer_idx
        hidden, heads = config.hidden_size, config.num_attention_heads
        self.num_heads, self.rank, self.value_dim = heads, config.kv_lora_rank, config.v_head_dim
        self.own_dim, self.shared_dim = config.qk_nope_head_dim, config.qk_rope_head_dim or 0
        self.key_dim = self.own_dim + self.shared_dim
        self.low_rank_query, self.gated = bool(config.q_lora_rank), config.mla_use_output_gate
        if config.q_lora_rank:
            self.q_a_proj = projection(hidden, config.q_lora_rank)
            self.q_a_layernorm = RMSNorm(config.q_lora_rank, LATENT_NORM_EPS)
            self.q_b_proj = projection(config.q_lora_rank, heads * self.key_dim)
        else:
            self.q_proj = projection(hidden, heads * self.key_dim)
        self.kv_a_proj_with_mqa = projection(hidden, self.rank + self.shared_dim)
        self.kv_a_layernorm = RMSNorm(self.rank, LATENT_NORM_EPS)
        self.kv_b_proj = projection(self.rank, heads * (self.own_dim + self.value_dim))
        if self.gated:
            self.g_proj = projection(hidden, heads * self.value_dim)
        self.o_proj = projection(heads * self.value_dim, hidden)

    def forward(
        self, x: Tensor, mask: Tensor | None, memory: LatentLayer | None = None, last_only: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """The output, for every position or the last, and the attention weights where the implementation gives them."""
        latent, shared_key = self.kv_a_proj_with_mqa(x).split([self.rank, self.shared_dim], dim=-1)
        latents = torch.cat([self.kv_a_layernorm(latent), shared_key], dim=-1).unsqueeze(1)
        if memory is not None:
            latents = memory.append(latents)
        if last_only:
            x, mask = x[:, -1:], None if mask is None else mask[:, :, -1:]
        query = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))) if self.low_rank_query else self.q_proj(x)
        query = query.unflatten(-1, (self.num_heads, self.key_dim)).transpose(1, 2)
        attend = self.over_latents if self.should_fold(x.shape[1], latents.shape[2]) else self.over_heads
        output, weights = attend(query, latents, mask)
        output = output.flatten(2)
        return self.o_proj(output * self.g_proj(x).sigmoid() if self.gated else output), weights

    def should_fold(self, new_tokens: int, all_tokens: int) -> bool:
        """Whether attending over the latents is less work, for each cached token, than expanding it."""
        extra_work = new_tokens * 2 * (self.rank - self.own_dim)
        expansion = self.rank * (self.own_dim + self.value_dim)
        return new_tokens < all_tokens and extra_work < expansion and is_plain(self.kv_b_proj)

    def over_heads(self, query: Tensor, latents: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        latent, shared_key = latents.split([self.rank, self.shared_dim], dim=-1)
        expanded = self.kv_b_proj(latent[:, 0]).unflatten(-1, (self.num_heads, -1)).transpose(1, 2)
        own_key, value = expanded.split([self.own_dim, self.value_dim], dim=-1)
        key = torch.cat([own_key, shared_key.expand(-1, self.num_heads, -1, -1)], dim=-1)
        # With equal widths torch takes its fused kernel, which never holds all the scores at once.
        width = max(self.key_dim, self.value_dim)
        query, key, value = (
            F.pad(x, (0, width - x.shape[-1])) if x.shape[-1] < width else x for x in (query, key, value)
        )
        output, weights = self.attend(query, key, value, mask, causal=query.shape[2] > 1)
        return output[..., : self.value_dim], weights

    def over_latents(self, query: Tensor, latents: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Fold `kv_b_proj` into the query and the output. All heads then share their keys, as one head's rows do."""
        batch, heads, tokens, _ = query.shape
        to_key, to_value = self.kv_b_proj.weight.view(heads, -1, self.rank).split([self.own_dim, self.value_dim], dim=1)
        own_query, shared_query = query.transpose(0, 1).flatten(1, 2).split([self.own_dim, self.shared_dim], dim=-1)
        rows = torch.cat([self.ops.head_linear(own_query, to_key, transposed=True), shared_query], dim=-1)
        rows = rows.unflatten(1, (batch, tokens)).transpose(0, 1).reshape(batch, 1, heads * tokens, -1)
        if mask is not None and tokens > 1:
            mask = mask.repeat(1, 1, heads, 1)
        mixed, weights = self.attend(rows, latents, latents, mask, causal=False)
        mixed = mixed[..., : self.rank].reshape(batch, heads, tokens, -1).transpose(0, 1).flatten(1, 2)
        output = self.ops.head_linear(mixed, to_value, transposed=False).unflatten(1, (batch, tokens))
        return output.permute(1, 2, 0, 3), None if weights is None else weights.view(batch, heads, tokens, -1)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool
    ) -> tuple[Tensor, Tensor | None]:
        interface = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention)
        return interface(self, query, key, value, mask, scaling=self.key_dim**-0.5, is_causal=causal)
