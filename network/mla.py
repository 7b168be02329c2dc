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
from ..internals.torch import is_being_traced, is_hooked
from ..internals.transformers import attention_implementation
from ..ops.backends import needs_gradients
from ..ops.reference_dsa import masked_attention, picked_keys
from ..ops.reference_mla import group_mask, group_rows, ungroup_rows, visible_keys
from .absorption import Absorption
from .indexer import Indexer, IndexQueries
from .key_blocks import Expanded, KeyBlocks
from .layers import RMSNorm, is_plain
from .linear import OpsModule, is_unmodified, project, projection
from .sequences import Sequences

LATENT_NORM_EPS = 1e-6  # The released code ignores `rms_norm_eps` for the two norms of MLA.
# With gradients, a mask over all the keys is faster than gathering the picks, up to so many times as many keys.
MAX_MASKED_KEYS_PER_PICK = 8

# The output `[batch, tokens, heads, dim]`, and the attention weights if the implementation gives them.
Attended = tuple[Tensor, Tensor | None]


class QuerySpan(NamedTuple):
    """Some consecutive queries of a pass, and the latents `[batch, keys, rank + rope_dim]` that they attend to."""

    num_queries: int
    latents: Tensor
    picks: Tensor | None = None  # With these, `[batch, queries, index_topk]`, each query attends to its own alone.

    @property
    def has_earlier_keys(self) -> bool:
        return self.num_queries < self.latents.shape[1]


class LatentAttention(OpsModule):
    """Softmax attention whose keys and values all come from one small latent for each token, which is cached.

    `[c, k_rope] = kv_a(x)` and `[k_nope, v] = kv_b(norm(c))`. The output is
    `o(softmax(q · [k_nope, k_rope] / √d) v * sigmoid(g(x)))`.

    A head's key is its own "nope" part, from `kv_b_proj`, followed by a "rope" part that all heads share. In spite
    of the names, K3 rotates neither.

    In K3.1 the softmax runs only over the tokens that the `indexer` picks. Its keys are cached with the latents, as
    more channels of the same rows.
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
        self.indexer = None if config.dsa_config is None else Indexer(config)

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
            query_latent = self.q_a_layernorm(project(self.q_a_proj, querying))
            query = project(self.q_b_proj, query_latent)
        else:
            query = project(self.q_proj, querying)
        query = query.unflatten(-1, (self.num_heads, self.qk_head_dim))

        compressed = project(self.kv_a_proj_with_mqa, hidden_states)
        latent, shared_key = compressed.split([self.kv_lora_rank, self.qk_rope_head_dim], dim=-1)
        new_latents = [self.kv_a_layernorm(latent), shared_key]
        if self.indexer is not None:
            new_latents.append(self.indexer.compute_keys(hidden_states))

        if isinstance(layer_cache, LayerStep):
            index_queries = None if self.indexer is None else self.indexer.compute_queries(querying, query_latent)
            output, weights = self.step(query, new_latents, index_queries, layer_cache)
        else:
            spans = self.extend_caches(new_latents, segments, query.shape[1])
            if self.indexer is not None:
                spans = self.pick(self.indexer, spans, querying, query_latent, sequences)
            output, weights = self.attend_to_spans(query, spans, sequences)

        output = output.flatten(2)
        if self.use_output_gate:
            output = self.ops.sigmoid_gate(output, project(self.g_proj, querying))
        return project(self.o_proj, output), weights

    # The two forms of the same attention

    def expand(self, latents: Tensor) -> Expanded:
        latent, shared_key = latents.split([self.kv_lora_rank, self.qk_rope_head_dim], dim=-1)
        expanded = project(self.kv_b_proj, latent).unflatten(-1, (self.num_heads, -1))
        own_key, value = expanded.split([self.qk_nope_head_dim, self.v_head_dim], dim=-1)
        return Expanded(own_key, shared_key, value)

    def attend_expanded(self, query: Tensor, span: QuerySpan, sequences: Sequences) -> Attended:
        """Expand the latents into each head's keys and values, which suits a prompt."""
        if not span.has_earlier_keys or not self.can_expand_in_blocks() or self.needs_gradients(query, span):
            expanded = self.expand(span.latents)
            return self.attend(query, expanded.whole_key(), expanded.value, span.picks, sequences)
        blocks = KeyBlocks(self.ops, self.expand, self.v_head_dim, self.scaling)
        if span.picks is None:
            return blocks.attend(query, span.latents, sequences), None
        return blocks.attend_to_expanded_picks(query, span.latents, span.picks), None

    def can_expand_in_blocks(self) -> bool:
        """Tell whether `kv_b_proj` may be called several times. A hook may read or change particular positions."""
        return self.uses_own_ops and not is_being_traced() and not is_hooked(self.kv_b_proj)

    def needs_gradients(self, query: Tensor, span: QuerySpan) -> bool:
        return torch.is_grad_enabled() and needs_gradients(query, span.latents, *self.kv_b_proj.parameters())

    def absorption(self) -> Absorption | None:
        return Absorption.of(self.kv_b_proj, self.ops, self.qk_nope_head_dim)

    def attend_absorbed(
        self, query: Tensor, spans: Sequence[QuerySpan], sequences: Sequences, absorption: Absorption
    ) -> Attended:
        """Absorb `kv_b_proj` into the query and the output, and attend to the latents, for decoding or picks."""
        by_span = absorption.absorb_query(query).split([span.num_queries for span in spans], dim=1)
        results = [
            self.attend(own, span.latents.unsqueeze(2), self.kv_lora_rank, span.picks, sequences)
            for own, span in zip(by_span, spans, strict=True)
        ]
        mixed_latents, weights = self.join(results)
        return absorption.expand_values(mixed_latents), weights

    def can_step(self) -> bool:
        return is_unmodified(self.kv_b_proj) and (self.indexer is None or is_plain(self.indexer, Indexer))

    def step(
        self, query: Tensor, new_latents: Sequence[Tensor], index_queries: IndexQueries | None, step: LayerStep
    ) -> Attended:
        """Do `attend_absorbed` for a static step, and write the new tokens' latents into the caches."""
        absorption = self.absorption()
        assert absorption is not None
        absorbed = absorption.absorb_query(one_token_each(query))
        new_parts = list(map(one_token_each, new_latents))
        if self.indexer is None or index_queries is None:
            latent, shared_key = new_parts
            mixed_latents, *_ = self.ops.attend_to_latents(
                absorbed, latent, shared_key, step.tensors, step.key_mask, self.scaling, step.addresses
            )
        else:
            index_query, head_weights = map(one_token_each, index_queries)
            mixed_latents, *_ = self.ops.attend_to_picked_latents(
                absorbed,
                index_query,
                head_weights,
                new_parts,
                step.tensors,
                step.key_mask,
                self.indexer.index_topk,
                self.scaling,
                step.max_keys,
                step.addresses,
            )
        return absorption.expand_values(mixed_latents).reshape(*query.shape[:3], -1), None

    @property
    def uses_own_ops(self) -> bool:
        """Whether attention is "sdpa". Any other implementation is called through transformers, with a whole mask."""
        return attention_implementation(self.config) == "sdpa"

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor | int, picks: Tensor | None, sequences: Sequences
    ) -> Attended:
        """The `attention` op describes the shapes. An int `value` means that many first channels of `key`."""
        tokens = query.shape[1]
        first_keys = sequences.last_first_keys(tokens)
        if self.uses_own_ops:
            if picks is None:
                return self.ops.attention(query, key, value, sequences.key_mask, first_keys, self.scaling), None
            if isinstance(value, int):
                return self.ops.attend_to_picks(query, key.squeeze(2), picks, value, self.scaling), None
            return masked_attention(query, key, value, picks, self.scaling), None

        interface = ALL_ATTENTION_FUNCTIONS.get_interface(attention_implementation(self.config), eager_attention)
        if isinstance(value, int):
            value = key[..., :value]
        _, num_keys, num_groups, _ = key.shape
        keys = slice(0, num_keys)
        if picks is None:
            is_visible = visible_keys(slice(num_keys - tokens, num_keys), keys, sequences.key_mask, first_keys, query)
        else:
            is_visible = picked_keys(picks, keys)
        mask = torch.where(group_mask(is_visible, query, num_groups), 0.0, -torch.inf).to(query.dtype)
        rows = group_rows(query, num_groups)
        output, weights = interface(
            self, rows, key.transpose(1, 2), value.transpose(1, 2), mask, scaling=self.scaling, is_causal=False
        )
        # With a group for each head, they have their final shape, and so stay the very tensor that gets a gradient.
        if weights is not None and num_groups != query.shape[2]:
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

    def pick(
        self, indexer: Indexer, spans: Sequence[QuerySpan], querying: Tensor, query_latent: Tensor, sequences: Sequences
    ) -> list[QuerySpan]:
        """Take the index keys out of the spans' latents, and give picks to each span that needs them."""
        queries = None
        picked_spans = []
        start = 0
        for span in spans:
            latents, keys = span.latents.split([self.kv_lora_rank + self.qk_rope_head_dim, indexer.head_dim], dim=-1)
            picks = None
            keeps_every_key = keys.shape[1] <= indexer.index_topk and is_plain(indexer, Indexer)
            # Only the absorbed form can be recorded, and a recording must serve longer contexts too.
            may_be_recorded = self.is_absorbing_cheaper(span)
            if may_be_recorded or not keeps_every_key:
                queries = queries or indexer.compute_queries(querying, query_latent)
                picks = indexer(queries.within(slice(start, start + span.num_queries)), keys, sequences)
            picked_spans.append(QuerySpan(span.num_queries, latents, picks))
            start += span.num_queries
        return picked_spans

    def attend_to_spans(self, query: Tensor, spans: Sequence[QuerySpan], sequences: Sequences) -> Attended:
        """Use the cheaper form for each span. Neighbours that absorb `kv_b_proj` share one reading of it."""
        absorption = self.absorption()

        def should_absorb(span: QuerySpan) -> bool:
            if not self.uses_own_ops and self.needs_gradients(query, span):  # The attention weights may be asked for.
                return False
            return self.is_gathering_cheaper(query, span) or self.is_absorbing_cheaper(span)

        results = []
        start = 0
        for absorbs, neighbours in itertools.groupby(spans, key=should_absorb):
            run = list(neighbours)
            counts = [span.num_queries for span in run]
            own_query = query[:, start : start + sum(counts)]
            start += sum(counts)
            if absorbs and absorption is not None:
                results.append(self.attend_absorbed(own_query, run, sequences, absorption))
            else:
                for span_query, span in zip(own_query.split(counts, dim=1), run, strict=True):
                    results.append(self.attend_expanded(span_query, span, sequences))
        return self.join(results)

    def is_gathering_cheaper(self, query: Tensor, span: QuerySpan) -> bool:
        """Tell whether each query should attend to just its picked latents, rather than to all through a mask."""
        if span.picks is None or not self.uses_own_ops:
            return False
        is_short = span.latents.shape[1] <= MAX_MASKED_KEYS_PER_PICK * span.picks.shape[-1]
        return not (is_short and self.needs_gradients(query, span))

    def is_absorbing_cheaper(self, span: QuerySpan) -> bool:
        """Tell whether attending to a cached latent with all the queries is less work than expanding it."""
        # Both count the multiplications for one head and one cached token.
        absorbed_extra = span.num_queries * 2 * (self.kv_lora_rank - self.qk_nope_head_dim)
        expansion = self.kv_lora_rank * (self.qk_nope_head_dim + self.v_head_dim)
        return span.has_earlier_keys and absorbed_extra < expansion

    def join(self, results: Sequence[Attended]) -> Attended:
        if len(results) == 1:
            return results[0]
        return self.ops.join_tokens([output for output, _ in results]), None


def one_token_each(x: Tensor) -> Tensor:
    """Make each token of `[batch, tokens, ...]` a sequence of its own, as a group of caches has them in one row."""
    return x.flatten(0, 1).unsqueeze(1)


def eager_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scaling: float, **_: object
) -> tuple[Tensor, Tensor]:
    """Compute `attn_implementation="eager"`, with the signature of transformers' attention interface."""
    scores = (query @ key.mT).float() * scaling
    weights = (scores + mask).softmax(-1).to(value.dtype)
    return (weights @ value).transpose(1, 2), weights
