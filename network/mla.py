"""Multi-head latent attention (MLA), with no position encoding."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..cache.layers import LatentLayer, LayerGroup, Segment
from ..cache.static_step import LayerStep
from ..configuration_kimi_k3 import KimiK3TextConfig
from ..internals.transformers import attention_implementation
from ..ops.reference_mla import group_rows, ungroup_rows, visible_keys
from .layers import RMSNorm
from .linear import OpsModule, is_unmodified, matrix_of, project, projection
from .sequences import Sequences

LATENT_NORM_EPS = 1e-6  # The released code ignores `rms_norm_eps` for the two norms of MLA.

# The output `[batch, tokens, heads, dim]`, and the attention weights if the implementation gives them.
Attended = tuple[Tensor, Tensor | None]


class QuerySpan(NamedTuple):
    """Some consecutive queries of a pass, and the latents `[batch, keys, rank + rope_dim]` that they attend to."""

    num_queries: int
    latents: Tensor


class LatentAttention(OpsModule):
    """Softmax attention whose keys and values all come from one small latent for each token, which is cached.

    `[c, k_rope] = kv_a(x)` and `[k_nope, v] = kv_b(norm(c))`. The output is
    `o(softmax(q · [k_nope, k_rope] / √d) v * sigmoid(g(x)))`.

    A head's key is its own "nope" part, from `kv_b_proj`, followed by a "rope" part that all heads share. In spite
    of the names, K3 rotates neither.
    """

    is_causal = True

    def __init__(self, config: KimiK3TextConfig, layer_idx: int) -> None:
        super().__init__()
        self.config = config
        self.layer_idx = layer_idx
        self.num_heads = config.num_attention_heads
        self.q_lora_rank = config.q_lora_rank
        self.kv_lora_rank = config.kv_lora_rank
        self.qk_nope_head_dim = config.qk_nope_head_dim
        self.qk_rope_head_dim = config.qk_rope_head_dim or 0
        self.qk_head_dim = self.qk_nope_head_dim + self.qk_rope_head_dim
        self.v_head_dim = config.v_head_dim
        self.scaling = self.qk_head_dim**-0.5
        self.use_output_gate = config.mla_use_output_gate
        hidden_size = config.hidden_size

        if self.q_lora_rank:
            self.q_a_proj = projection(hidden_size, self.q_lora_rank)
            self.q_a_layernorm = RMSNorm(self.q_lora_rank, LATENT_NORM_EPS)
            self.q_b_proj = projection(self.q_lora_rank, self.num_heads * self.qk_head_dim)
        else:
            self.q_proj = projection(hidden_size, self.num_heads * self.qk_head_dim)
        self.kv_a_proj_with_mqa = projection(hidden_size, self.kv_lora_rank + self.qk_rope_head_dim)
        self.kv_a_layernorm = RMSNorm(self.kv_lora_rank, LATENT_NORM_EPS)
        self.kv_b_proj = projection(self.kv_lora_rank, self.num_heads * (self.qk_nope_head_dim + self.v_head_dim))
        if self.use_output_gate:
            self.g_proj = projection(hidden_size, self.num_heads * self.v_head_dim)
        self.o_proj = projection(self.num_heads * self.v_head_dim, hidden_size)

    def forward(
        self,
        hidden_states: Tensor,
        sequences: Sequences,
        layer_cache: LatentLayer | LayerGroup | LayerStep | None = None,
        last_only: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Map `[batch, tokens, hidden]` to the same shape and the attention weights, and add the tokens to the cache.

        With `last_only`, the output may hold just the last position.
        """
        segments: Sequence[Segment] = []
        if layer_cache is not None and not isinstance(layer_cache, LayerStep):
            segments = layer_cache.segments(hidden_states.shape[1])
        querying = hidden_states[:, -1:] if last_only and len(segments) <= 1 else hidden_states
        if self.q_lora_rank:
            query = project(self.q_b_proj, self.q_a_layernorm(project(self.q_a_proj, querying)))
        else:
            query = project(self.q_proj, querying)
        query = query.unflatten(-1, (self.num_heads, self.qk_head_dim))

        compressed = project(self.kv_a_proj_with_mqa, hidden_states)
        latent, shared_key = compressed.split([self.kv_lora_rank, self.qk_rope_head_dim], dim=-1)
        new_latents = [self.kv_a_layernorm(latent), shared_key]

        if isinstance(layer_cache, LayerStep):
            output, weights = self.step(query, new_latents, layer_cache)
        else:
            spans = self.extend_caches(new_latents, segments, query.shape[1])
            output, weights = self.attend_to_spans(query, spans, sequences)

        output = output.flatten(2)
        if self.use_output_gate:
            output = self.ops.sigmoid_gate(output, project(self.g_proj, querying))
        return project(self.o_proj, output), weights

    # The two forms of the same attention

    def attend_expanded(self, query: Tensor, latents: Tensor, sequences: Sequences) -> Attended:
        """Expand the latents into each head's keys and values, which suits a prompt."""
        latent, shared_key = latents.split([self.kv_lora_rank, self.qk_rope_head_dim], dim=-1)
        expanded = project(self.kv_b_proj, latent).unflatten(-1, (self.num_heads, -1))
        own_key, value = expanded.split([self.qk_nope_head_dim, self.v_head_dim], dim=-1)
        key = torch.cat([own_key, shared_key.unsqueeze(2).expand(-1, -1, self.num_heads, -1)], dim=-1)
        return self.attend(query, key, value, sequences)

    def attend_absorbed(self, query: Tensor, spans: Sequence[QuerySpan], sequences: Sequences) -> Attended:
        """Absorb `kv_b_proj` into the query and the output, and attend to the latents, which suits decoding."""
        kv_b = matrix_of(self.kv_b_proj)
        absorbed = self.ops.absorb_query(query, kv_b, self.qk_nope_head_dim)
        by_span = absorbed.split([span.num_queries for span in spans], dim=1)
        results = [
            self.attend(own, span.latents.unsqueeze(2), self.kv_lora_rank, sequences)
            for own, span in zip(by_span, spans, strict=True)
        ]
        mixed_latents, weights = self.join(results)
        return self.ops.expand_values(mixed_latents, kv_b, self.qk_nope_head_dim), weights

    def can_step(self) -> bool:
        return is_unmodified(self.kv_b_proj)

    def step(self, query: Tensor, new_latents: Sequence[Tensor], step: LayerStep) -> Attended:
        """Do `attend_absorbed` for a static step, and write the new tokens' latents into the caches."""
        kv_b = matrix_of(self.kv_b_proj)
        absorbed = self.ops.absorb_query(query.reshape(-1, 1, *query.shape[2:]), kv_b, self.qk_nope_head_dim)
        latent, shared_key = (part.flatten(0, 1).unsqueeze(1) for part in new_latents)
        mixed_latents, *_ = self.ops.attend_to_latents(
            absorbed, latent, shared_key, step.tensors, step.key_mask, self.scaling, step.addresses
        )
        output = self.ops.expand_values(mixed_latents, kv_b, self.qk_nope_head_dim)
        return output.reshape(*query.shape[:3], -1), None

    def attend(self, query: Tensor, key: Tensor, value: Tensor | int, sequences: Sequences) -> Attended:
        """Run the `attention` op, which describes the shapes. An int `value` means that many first channels of `key`.

        Any implementation but "sdpa" gets a whole mask.
        """
        tokens = query.shape[1]
        first_keys = None if sequences.first_keys is None else sequences.first_keys[:, -tokens:]
        implementation = attention_implementation(self.config)
        if implementation == "sdpa":
            return self.ops.attention(query, key, value, sequences.key_mask, first_keys, self.scaling), None

        interface = ALL_ATTENTION_FUNCTIONS.get_interface(implementation, eager_attention)
        if isinstance(value, int):
            value = key[..., :value]
        is_visible = visible_keys(query, key, sequences.key_mask, first_keys)
        mask = torch.where(is_visible, 0.0, -torch.inf).to(query.dtype)
        rows = group_rows(query, key.shape[2])
        output, weights = interface(
            self, rows, key.transpose(1, 2), value.transpose(1, 2), mask, scaling=self.scaling, is_causal=False
        )
        if weights is not None:
            weights = ungroup_rows(weights, tokens).transpose(1, 2)
        return ungroup_rows(output.transpose(1, 2), tokens), weights

    # Choosing a form for each cache of a pass

    def extend_caches(
        self, new_latents: Sequence[Tensor], segments: Sequence[Segment], num_queries: int
    ) -> list[QuerySpan]:
        """Add the new latents to their caches, if there are any, and return what each segment's queries see."""
        if not segments:
            return [QuerySpan(num_queries, torch.cat(list(new_latents), dim=-1))]
        if len(segments) == 1:
            return [QuerySpan(num_queries, segments[0].layer_cache.append(new_latents, self.ops))]
        return [
            QuerySpan(span.stop - span.start, own.append([part[:, span] for part in new_latents], self.ops))
            for own, span in segments
        ]

    def attend_to_spans(self, query: Tensor, spans: Sequence[QuerySpan], sequences: Sequences) -> Attended:
        """Use the cheaper form for each span. Neighbours that absorb `kv_b_proj` share one reading of it."""
        results = []
        start = 0
        for absorbs, neighbours in itertools.groupby(spans, key=self.should_absorb):
            run = list(neighbours)
            for batch in [run] if absorbs else [[span] for span in run]:
                end = start + sum(span.num_queries for span in batch)
                if absorbs:
                    results.append(self.attend_absorbed(query[:, start:end], batch, sequences))
                else:
                    results.append(self.attend_expanded(query[:, start:end], batch[0].latents, sequences))
                start = end
        return self.join(results)

    def should_absorb(self, span: QuerySpan) -> bool:
        """Tell whether attending to a cached latent is less work than expanding it."""
        # Both count the multiplications for one head and one cached token.
        absorbed_extra = span.num_queries * 2 * (self.kv_lora_rank - self.qk_nope_head_dim)
        expansion = self.kv_lora_rank * (self.qk_nope_head_dim + self.v_head_dim)
        has_earlier_keys = span.num_queries < span.latents.shape[1]
        return has_earlier_keys and absorbed_extra < expansion and is_unmodified(self.kv_b_proj)

    def join(self, results: Sequence[Attended]) -> Attended:
        if len(results) == 1:
            return results[0]
        return self.ops.join_tokens([output for output, _ in results]), None


def eager_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scaling: float, **_: object
) -> tuple[Tensor, Tensor]:
    """Compute `attn_implementation="eager"`, with the signature of transformers' attention interface."""
    scores = (query @ key.mT).float() * scaling
    weights = (scores + mask).softmax(-1).to(value.dtype)
    return (weights @ value).transpose(1, 2), weights
