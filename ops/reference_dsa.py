"""The ops of K3.1's sparse attention (DSA) in plain torch. `reference.py` has the legend of shapes and masks.

An indexer, with J heads of X channels, scores the keys that a query sees, and MLA attends to the `top_k` best alone.
Those are the query's `picks [B, T, top_k]`: their positions in rising order, followed by -1 if it sees fewer keys.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .backends import needs_gradients, refuse_capture
from .reference_mla import MAX_MASKED_QUERIES, MAX_SCORES, fused_attention, shifted, slabs_of, visible_keys, write_last

NO_PICK = -1
SCORED_KEYS = 4096  # So many keys are scored at a time, and then merged with the best of the earlier ones.


def index_scores(index_query: Tensor, head_weights: Tensor, index_keys: Tensor) -> Tensor:
    """Return `Σ_j head_weights[j] * relu(index_query[j] · index_key)` as float32 `[B, T, S]`.

    The inputs are `[B, T, J, X]`, `[B, T, J]` and `[B, S, X]`. The published formula has a positive factor too, which
    cannot change the order.
    """
    with torch.autocast(index_query.device.type, enabled=False):
        products = torch.einsum("btjx,bsx->btjs", index_query.float(), index_keys.float())
    return products.relu_().mul_(head_weights.unsqueeze(-1)).sum(2)


def pick_keys(
    index_query: Tensor,
    head_weights: Tensor,
    index_keys: Tensor,
    key_mask: Tensor | None,
    first_keys: Tensor | None,
    top_k: int,
) -> Tensor:
    """Return the picks: of each query's `visible_keys`, the `top_k` with the highest `index_scores`.

    The queries belong to the last T of the S positions. Among equal scores, the earlier key wins.
    """
    pick = opaque_pick_keys if torch.compiler.is_compiling() else pick_keys_in_slabs
    return pick(index_query.detach(), head_weights.detach(), index_keys.detach(), key_mask, first_keys, top_k)


def pick_keys_in_slabs(
    index_query: Tensor,
    head_weights: Tensor,
    index_keys: Tensor,
    key_mask: Tensor | None,
    first_keys: Tensor | None,
    top_k: int,
) -> Tensor:
    batch, num_tokens, num_heads, _ = index_query.shape
    num_keys = index_keys.shape[1]
    slab_size = max(1, MAX_SCORES // (batch * num_heads * min(num_keys, SCORED_KEYS)))
    picks = torch.full((batch, num_tokens, top_k), NO_PICK, device=index_query.device)
    for tokens in slabs_of(num_tokens, slab_size):
        queries = shifted(tokens, num_keys - num_tokens)
        own_first_keys = None if first_keys is None else first_keys[:, tokens]
        best = picks[:, tokens, :0]
        best_scores = best.float()
        for keys in slabs_of(queries.stop, SCORED_KEYS):
            is_visible = visible_keys(queries, keys, key_mask, own_first_keys, picks).expand(batch, -1, -1)
            scores = index_scores(index_query[:, tokens], head_weights[:, tokens], index_keys[:, keys])
            scores = scores.clamp(min=torch.finfo(scores.dtype).min).masked_fill(~is_visible, -torch.inf)
            # A hidden key gets a position past the end, so that it comes last once the picks are in order.
            positions = torch.arange(keys.start, keys.stop, device=picks.device).where(is_visible, num_keys)
            ranked = torch.cat([best_scores, scores], dim=-1).sort(dim=-1, descending=True, stable=True)
            best_scores = ranked.values[..., :top_k]
            best = torch.cat([best, positions], dim=-1).gather(-1, ranked.indices[..., :top_k])
        best = best.sort(dim=-1).values
        picks[:, tokens, : best.shape[-1]] = best.masked_fill(best == num_keys, NO_PICK)
    return picks


def empty_picks(index_query: Tensor, *arguments: Any) -> Tensor:
    *_, top_k = arguments
    return index_query.new_empty(*index_query.shape[:2], top_k, dtype=torch.int64)


# torch.compile would unroll the loops anew for each length, so it calls them as a custom op. The package and each copy
# of the remote code register one of their own, so its namespace depends on the module's name.
opaque_pick_keys = torch.library.custom_op(
    f"kimi_k3_{zlib.crc32(__name__.encode())}::pick_keys", pick_keys_in_slabs, mutates_args=()
)
opaque_pick_keys.register_fake(empty_picks)


def picked_keys(picks: Tensor, keys: slice) -> Tensor:
    """Tell which of the keys at these positions each query has picked, as `[B, T, keys]`."""
    num_keys = keys.stop - keys.start
    is_inside = (picks >= keys.start) & (picks < keys.stop)
    columns = (picks - keys.start).where(is_inside, num_keys)  # The other picks go to a spare column.
    is_picked = picks.new_zeros(*picks.shape[:2], num_keys + 1, dtype=torch.bool)
    return is_picked.scatter_(-1, columns, True)[..., :num_keys]


def by_slabs(attend: Callable[[slice], Tensor], num_tokens: int, slab_size: int, has_gradients: bool) -> Tensor:
    """Call `attend` for a slab of the queries at a time. Of several slabs, autograd keeps only the inputs."""
    slabs = slabs_of(num_tokens, slab_size)
    if has_gradients and len(slabs) > 1:
        return torch.cat([checkpoint(attend, tokens, use_reentrant=False) for tokens in slabs], dim=1)
    return torch.cat([attend(tokens) for tokens in slabs], dim=1)


def attend_to_picks(query: Tensor, latents: Tensor, picks: Tensor, rank: int, scale: float) -> Tensor:
    """Attend from `query [B, T, H, R + rope]` to its picks of `latents [B, S, R + rope]`. Return `[B, T, H, R]`.

    The first `rank` channels of a latent are its value. With bf16 latents, a kernel may round the softmax's weights.
    """
    batch, num_tokens, num_heads, width = query.shape
    rows = torch.arange(batch, device=query.device)[:, None, None]

    def attend(tokens: slice) -> Tensor:
        # Each query becomes a sequence of its own, whose keys are its picks.
        own_query = query[:, tokens].flatten(0, 1).unsqueeze(1)
        picked = latents[rows, picks[:, tokens].clamp(min=0)].flatten(0, 1).unsqueeze(2)
        is_visible = (picks[:, tokens] != NO_PICK).flatten(0, 1).unsqueeze(1)
        return fused_attention(own_query, picked, rank, is_visible, scale).reshape(batch, -1, num_heads, rank)

    slab_size = max(1, 4 * MAX_SCORES // (batch * picks.shape[-1] * (width + num_heads)))
    return by_slabs(attend, num_tokens, slab_size, needs_gradients(query, latents))


def masked_attention(query: Tensor, key: Tensor, value: Tensor, picks: Tensor, scale: float) -> Tensor:
    """Do `attention` with the picks as a mask over all the earlier keys. This is for keys that have been expanded."""
    num_tokens = query.shape[1]

    def attend(tokens: slice) -> Tensor:
        keys = slice(0, key.shape[1] - num_tokens + tokens.stop)
        is_picked = picked_keys(picks[:, tokens], keys)
        return fused_attention(query[:, tokens], key[:, keys], value[:, keys], is_picked, scale)

    return by_slabs(attend, num_tokens, MAX_MASKED_QUERIES, needs_gradients(query, key, value))


def attend_to_picked_latents(
    query: Tensor,
    index_query: Tensor,
    head_weights: Tensor,
    new_parts: Sequence[Tensor],
    caches: Sequence[Tensor],
    key_mask: Tensor | None,
    top_k: int,
    scale: float,
    max_keys: int,
    addresses: Tensor | None,
) -> tuple[Tensor, ...]:
    """Do what `attend_to_latents` does, over each sequence's picks alone.

    `new_parts` are the new tokens' latents `[B, 1, R]`, shared keys `[B, 1, rope]` and index keys `[B, 1, X]`, which
    lie side by side in the caches. A kernel makes room for the scores of `max_keys` keys, so no cache may be longer,
    whether it is one of these or one that `addresses` names when a graph is replayed.
    """
    refuse_capture(query)
    rank = new_parts[0].shape[-1]
    outputs = []
    start = 0
    for cache in caches:
        rows = slice(start, start + len(cache))
        write_last(cache, [part[rows] for part in new_parts])
        latents, index_keys = cache.split([query.shape[-1], index_query.shape[-1]], dim=-1)
        picks = pick_keys(index_query[rows], head_weights[rows], index_keys, key_mask, None, top_k)
        outputs.append(attend_to_picks(query[rows], latents, picks, rank, scale))
        start = rows.stop
    return torch.cat(outputs), *caches
