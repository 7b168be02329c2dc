"""Multi-head latent attention, with no position encoding."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .cache_layers import WHOLE, LatentLayer, LayerGroup
from .configuration_kimi_k3 import KimiK3TextConfig
from .layers import OpsModule, RMSNorm, is_plain, matrix_of, project, projection
from .ops_reference_mla import group_rows, ungroup_rows, visible_keys
from .sequences import Sequences, widened

Context = tuple[int, Tensor]  # a number of queries, and the latents that they attend to

LATENT_NORM_EPS = 1e-6  # the released code ignores `rms_norm_eps` for these two norms


def eager_attention(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scaling: float, **_: object
) -> tuple[Tensor, Tensor]:
    scores = (query @ key.mT).float() * scaling
    weights = (scores + mask).softmax(-1).to(value.dtype)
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
        self, x: Tensor, sequences: Sequences, memory: LatentLayer | LayerGroup | None = None, last_only: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """The output, for every position or the last, and the attention weights where the implementation gives them."""
        every, x = x, x[:, -1:] if last_only else x
        if self.low_rank_query:
            query = project(self.q_b_proj, self.q_a_layernorm(project(self.q_a_proj, x)))
        else:
            query = project(self.q_proj, x)
        latent, shared_key = project(self.kv_a_proj_with_mqa, every).split([self.rank, self.shared_dim], dim=-1)
        parts = [self.kv_a_layernorm(latent), shared_key]
        query = query.unflatten(-1, (self.num_heads, self.key_dim))
        pieces: Any = [(None, WHOLE)] if memory is None else memory.pieces(every.shape[1])
        if sequences.position is not None and is_plain(self.kv_b_proj):
            latents = pieces[0][0].put(parts, sequences.position)
            output, weights = self.over_latents(query, [(1, latents)], sequences)
        elif len(pieces) == 1:
            latents = torch.cat(parts, dim=-1) if memory is None else pieces[0][0].append(parts, self.ops)
            output, weights = self.over_contexts(query, [(x.shape[1], latents)], sequences)
        else:
            contexts = [(at.stop - at.start, own.append([p[:, at] for p in parts], self.ops)) for own, at in pieces]
            output, weights = self.over_contexts(query, contexts, sequences)
        output = self.ops.sigmoid_gate(output.flatten(2), project(self.g_proj, x)) if self.gated else output.flatten(2)
        return project(self.o_proj, output), weights

    def over_contexts(
        self, query: Tensor, contexts: Sequence[Context], sequences: Sequences
    ) -> tuple[Tensor, Tensor | None]:
        """Neighbours that fold `kv_b_proj` share one reading of it."""
        results, start = [], 0
        for folds, run in itertools.groupby(contexts, lambda x: self.should_fold(x[0], x[1].shape[1])):
            for some in [list(run)] if folds else [[context] for context in run]:
                queries, start = query[:, start : (end := start + sum(count for count, _ in some))], end
                if folds:
                    results.append(self.over_latents(queries, some, sequences))
                else:
                    results.append(self.over_heads(queries, some[0][1], sequences))
        return self.joined(results)

    def joined(self, results: Sequence[tuple[Tensor, Tensor | None]]) -> tuple[Tensor, Tensor | None]:
        return results[0] if len(results) == 1 else (self.ops.join_tokens([output for output, _ in results]), None)

    def should_fold(self, new_tokens: int, all_tokens: int) -> bool:
        """Whether attending over the latents is less work, for each cached token, than expanding it."""
        extra_work = new_tokens * 2 * (self.rank - self.own_dim)
        expansion = self.rank * (self.own_dim + self.value_dim)
        return new_tokens < all_tokens and extra_work < expansion and is_plain(self.kv_b_proj)

    def over_heads(self, query: Tensor, latents: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor | None]:
        latent, shared_key = latents.split([self.rank, self.shared_dim], dim=-1)
        expanded = project(self.kv_b_proj, latent).unflatten(-1, (self.num_heads, -1))
        own_key, value = expanded.split([self.own_dim, self.value_dim], dim=-1)
        key = torch.cat([own_key, shared_key.unsqueeze(2).expand(-1, -1, self.num_heads, -1)], dim=-1)
        return self.attend(query, key, value, sequences)

    def over_latents(
        self, query: Tensor, contexts: Sequence[Context], sequences: Sequences
    ) -> tuple[Tensor, Tensor | None]:
        """Fold `kv_b_proj` into the query and the output. All heads then share their keys."""
        matrix = matrix_of(self.kv_b_proj)
        folded = self.ops.fold_query(query, matrix, self.own_dim).split([count for count, _ in contexts], dim=1)
        if sequences.position is None:
            pairs = zip(folded, contexts, strict=True)
            mixed, weights = self.joined(
                [self.attend(x, keys.unsqueeze(2), self.rank, sequences) for x, (_, keys) in pairs]
            )
        else:
            marks = widened(sequences.real_keys, (latents := contexts[0][1]).shape[1]), sequences.position
            mixed, weights = self.ops.attend_to_latents(folded[0], latents, self.rank, *marks, self.key_dim**-0.5), None
        return self.ops.unfold_values(mixed, matrix, self.own_dim), weights

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor | int, sequences: Sequences
    ) -> tuple[Tensor, Tensor | None]:
        """The `attention` op for "sdpa". Any other implementation gets a whole mask, through transformers."""
        tokens, scale = query.shape[1], self.key_dim**-0.5
        marks = sequences.real_keys, None if sequences.first_keys is None else sequences.first_keys[:, -tokens:]
        if self.config._attn_implementation == "sdpa":
            return self.ops.attention(query, key, value, *marks, scale), None
        interface = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention)
        value = key[..., :value] if isinstance(value, int) else value
        mask = torch.where(visible_keys(query, key, *marks), 0.0, -torch.inf).to(query.dtype)
        inputs = group_rows(query, key.shape[2]), key.transpose(1, 2), value.transpose(1, 2), mask
        output, weights = interface(self, *inputs, scaling=scale, is_causal=False)
        weights = None if weights is None else ungroup_rows(weights, tokens).transpose(1, 2)
        return ungroup_rows(output.transpose(1, 2), tokens), weights
