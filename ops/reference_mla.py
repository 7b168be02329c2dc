"""The ops of multi-head latent attention (MLA) in plain torch. `reference.py` has the legend of shapes and masks.

The cache holds, for each token, a latent of R channels and then the "rope" channels, which all heads share and which
K3 never rotates. `kv_b_proj`'s weight `[H * (nope_dim + V), R]` has, for each head, the rows that make the rest of a
key from the latent, and then the rows that make a value. Attention can run on the cache itself if the key rows are
first absorbed into the query, and the value rows are applied to its result.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..weights.formats import PackedMatrix
from .backends import refuse_capture

MAX_MASKED_QUERIES = 1024  # Only so many attend at a time, so that no mask grows with the square of a prompt.


def write_last(target: Tensor, parts: Sequence[Tensor]) -> None:
    """Write `[B, T, ...]` parts side by side into the last T positions of `target [B, S, D]`."""
    num_tokens = parts[0].shape[1]
    target[:, -num_tokens:] = torch.cat(list(parts), dim=-1)


def _by_head(weight: Tensor | PackedMatrix, like: Tensor) -> Tensor:
    """Return `kv_b_proj`'s weight as floats `[H, nope_dim + V, R]`, for a product with `like [B, T, H, ...]`."""
    if not isinstance(weight, Tensor):
        weight = weight.decode(like.device).to(like.dtype)
    num_heads = like.shape[2]
    return weight.unflatten(0, (num_heads, -1))


def absorb_query(query: Tensor, weight: Tensor | PackedMatrix, nope_dim: int) -> Tensor:
    """Turn queries for keys, `[B, T, H, nope_dim + rope]`, into queries for the cache, `[B, T, H, R + rope]`.

    Each head's first channels become `query[:nope_dim] @ key_rows`, and its rope channels stay as they are.
    """
    key_rows = _by_head(weight, query)[:, :nope_dim]
    absorbed = torch.einsum("bthk,hkr->bthr", query[..., :nope_dim], key_rows)
    return torch.cat([absorbed, query[..., nope_dim:]], dim=-1)


def expand_values(mixed: Tensor, weight: Tensor | PackedMatrix, nope_dim: int) -> Tensor:
    """Turn each head's mix of latents `[B, T, H, R]` into values `[B, T, H, V]`, as `mixed @ value_rows.T`."""
    value_rows = _by_head(weight, mixed)[:, nope_dim:]
    return torch.einsum("bthr,hvr->bthv", mixed, value_rows)


def group_rows(query: Tensor, num_groups: int) -> Tensor:
    """Reshape `[B, T, H, K]` to `[B, G, T * H / G, K]`, so that the heads that share keys are more rows of one head."""
    return query.unflatten(2, (num_groups, -1)).transpose(1, 2).flatten(2, 3)


def ungroup_rows(rows: Tensor, num_tokens: int) -> Tensor:
    """Undo `group_rows`, from `[B, G, T * H / G, V]` to `[B, T, H, V]`."""
    return rows.unflatten(2, (num_tokens, -1)).transpose(1, 2).flatten(2, 3)


def visible_keys(query: Tensor, key: Tensor, key_mask: Tensor | None, first_keys: Tensor | None) -> Tensor:
    """Return the mask of `attention` for the rows of `group_rows`, as `[B or 1, 1, T * H / G, S]`."""
    _, num_tokens, num_heads, _ = query.shape
    _, num_keys, num_groups, _ = key.shape
    key_positions = torch.arange(num_keys, device=key.device)
    query_positions = key_positions[None, -num_tokens:, None]
    is_visible = key_positions < query_positions
    if key_mask is not None:
        is_visible = is_visible & key_mask[:, None]
    if first_keys is not None:
        is_visible = is_visible & (key_positions >= first_keys[..., None])
    is_visible = is_visible | (key_positions == query_positions)
    return is_visible.repeat_interleave(num_heads // num_groups, dim=1).unsqueeze(1)


def attention(
    query: Tensor, key: Tensor, value: Tensor | int, key_mask: Tensor | None, first_keys: Tensor | None, scale: float
) -> Tensor:
    """Return causal attention, `softmax(scale * query @ key.T) @ value`, as `[B, T, H, V]`.

    `query [B, T, H, K]` belongs to the last T positions of `key [B, S, G, K]` and `value [B, S, G, V]`. Each run of
    H / G heads shares a head of keys. A number for `value` means that many first channels of the keys.

    A query sees the earlier keys that are not padding, back to its entry in `first_keys [B, T]` if there is one. It
    always sees itself, even if it is padding.
    """
    _, num_tokens, num_heads, key_dim = query.shape
    _, num_keys, num_groups, _ = key.shape
    if isinstance(value, int):
        value_dim = value
        value = key
    else:
        value_dim = value.shape[-1]

    # With equal widths torch takes its fused kernel, which never holds all the scores at once.
    width = max(key_dim, value_dim)
    query, key, value = (_pad_channels(x, width) for x in (query, key, value))

    # One token sees every key. torch's own causal mask fits only if row i and key i are the same token.
    fits_causal_mask = num_tokens == num_keys and num_heads == num_groups
    needs_mask = key_mask is not None or first_keys is not None or not (num_tokens == 1 or fits_causal_mask)
    chunk_size = MAX_MASKED_QUERIES if needs_mask else num_tokens
    num_cached = num_keys - num_tokens

    outputs = []
    for start in range(0, num_tokens, chunk_size):
        tokens = slice(start, start + chunk_size)
        keys = slice(min(num_keys, num_cached + tokens.stop))
        chunk = query[:, tokens]
        mask = None
        if needs_mask:
            chunk_key_mask = None if key_mask is None else key_mask[:, keys]
            chunk_first_keys = None if first_keys is None else first_keys[:, tokens]
            mask = visible_keys(chunk, key[:, keys], chunk_key_mask, chunk_first_keys)
        rows = F.scaled_dot_product_attention(
            group_rows(chunk, num_groups),
            key[:, keys].transpose(1, 2),
            value[:, keys].transpose(1, 2),
            mask,
            is_causal=num_tokens > 1 and not needs_mask,
            scale=scale,
        )
        outputs.append(ungroup_rows(rows[..., :value_dim], chunk.shape[1]))
    return torch.cat(outputs, dim=1)


def _pad_channels(x: Tensor, width: int) -> Tensor:
    """Append zeros to the last dimension if it is narrower than `width`."""
    return F.pad(x, (0, width - x.shape[-1])) if x.shape[-1] < width else x


def attend_to_latents(
    query: Tensor,
    latent: Tensor,
    shared_key: Tensor,
    caches: Sequence[Tensor],
    key_mask: Tensor | None,
    scale: float,
    addresses: Tensor | None,
) -> tuple[Tensor, ...]:
    """Write one token of each sequence into the last position of its cache, and take its `attention` over that cache.

    `query` is `[B, 1, H, R + rope]`, `latent` is `[B, 1, R]` and `shared_key` is `[B, 1, rope]`. The B sequences are
    the rows of some `caches [rows, S, R + rope]`, one after another, each with its own S. A row's positions are the
    keys of every head, and their first R channels are the values. `key_mask` goes only with a single cache.

    Return the output `[B, 1, H, R]`, followed by the caches. A kernel finds them through `addresses`, their
    `latent_table`, if that is given.
    """
    refuse_capture(query)
    outputs = []
    start = 0
    for cache in caches:
        rows = slice(start, start + len(cache))
        write_last(cache, [latent[rows], shared_key[rows]])
        outputs.append(attention(query[rows], cache.unsqueeze(2), latent.shape[-1], key_mask, None, scale))
        start = rows.stop
    return torch.cat(outputs), *caches
