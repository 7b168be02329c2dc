"""K3.1's indexer, which picks the tokens that an MLA layer attends to."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..configuration_kimi_k3 import KimiK3TextConfig
from .layers import LayerNorm
from .linear import OpsModule
from .sequences import Sequences


class IndexProjection(OpsModule):
    """A projection that is no `nn.Linear`, so that PEFT's "all-linear" and the quantizers pass over it."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(out_features, in_features))

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.linear(x, self.weight)

    def extra_repr(self) -> str:
        out_features, in_features = self.weight.shape
        return f"{in_features=}, {out_features=}"


class IndexQueries(NamedTuple):
    """Each token's `query [batch, tokens, heads, head_dim]`, and the `head_weights [batch, tokens, heads]`."""

    query: Tensor
    head_weights: Tensor

    def within(self, span: slice) -> "IndexQueries":
        return IndexQueries(self.query[:, span], self.head_weights[:, span])


class Indexer(OpsModule):
    """Scores each earlier token as `Σ_heads weight * relu(query · key)`, and keeps the best `index_topk`.

    A choice has no gradient, so the indexer is frozen.
    """

    def __init__(self, config: KimiK3TextConfig) -> None:
        super().__init__()
        assert config.dsa_config is not None and config.q_lora_rank
        self.index_topk: int = config.dsa_config["index_topk"]
        self.num_heads: int = config.dsa_config["index_num_heads"]
        self.head_dim: int = config.dsa_config["index_head_dim"]
        self.wq_b = IndexProjection(config.q_lora_rank, self.num_heads * self.head_dim)
        self.wk = IndexProjection(config.hidden_size, self.head_dim)
        self.k_norm = LayerNorm(self.head_dim, config.rms_norm_eps)
        self.weights_proj = IndexProjection(config.hidden_size, self.num_heads)
        self.requires_grad_(False)

    @torch.no_grad()
    def compute_keys(self, hidden_states: Tensor) -> Tensor:
        """Return the key `[batch, tokens, head_dim]` that all heads share."""
        return self.k_norm(self.wk(hidden_states))

    @torch.no_grad()
    def compute_queries(self, hidden_states: Tensor, query_latent: Tensor) -> IndexQueries:
        """`query_latent` is what MLA's own `q_b_proj` reads."""
        query = self.wq_b(query_latent).unflatten(-1, (self.num_heads, self.head_dim))
        return IndexQueries(query, self.weights_proj(hidden_states))

    @torch.no_grad()
    def forward(self, queries: IndexQueries, keys: Tensor, sequences: Sequences) -> Tensor:
        """Return the positions `[batch, tokens, index_topk]` that each query keeps, in rising order and then -1.

        The queries belong to the last positions of `keys [batch, positions, head_dim]`.
        """
        first_keys = sequences.last_first_keys(queries.query.shape[1])
        return self.ops.pick_keys(*queries, keys, sequences.key_mask, first_keys, self.index_topk)

    def extra_repr(self) -> str:
        return f"index_topk={self.index_topk}"
