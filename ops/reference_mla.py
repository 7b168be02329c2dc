"""The ops of multi-head latent attention (MLA) in plain torch. `reference.py` has the legend of shapes and masks.

The cache holds, for each token, a latent of R channels and then the "rope" channels, which all heads share and which
K3 never rotates. `kv_b_proj`'s weight `[H * (nope_dim + V), R]` has, for each head, the rows that make the rest of a
key from the latent, and then the rows that make a value. Attention can run on the cache itself if the key rows are
first absorbed into the query, and the value rows are applied to its result.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..internals.torch import is_being_traced
from ..weights.formats import PackedMatrix
from .backends import needs_gradients, refuse_capture

MAX_MASKED_QUERIES = 1024  # Only so many attend at a time, so that no mask grows with the square of a prompt.
KEY_BLOCK = 1024  # A long context is taken so many keys at a time, so that a pass's memory does not grow with it.
MAX_SCORES = 1 << 23  # Plain torch holds about this many scores at a time.
LOWEST_LOG_SUM = -3e38  # This stands for no keys. It is finite, because the difference of two infinities is NaN.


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


def visible_keys(
    queries: slice, keys: slice, key_mask: Tensor | None, first_keys: Tensor | None, like: Tensor
) -> Tensor:
    """Tell which of the keys at these positions each query sees, as `[B or 1, queries, keys]` on `like`'s device.

    A query sees the earlier keys that are not padding, back to its entry in `first_keys [B, queries]` if there is one.
    It always sees itself, even if it is padding. `key_mask` starts at position 0.
    """
    key_positions = torch.arange(keys.start, keys.stop, device=like.device)
    query_positions = torch.arange(queries.start, queries.stop, device=like.device)[None, :, None]
    is_visible = key_positions < query_positions
    if key_mask is not None:
        is_visible = is_visible & key_mask[:, None, keys]
    if first_keys is not None:
        is_visible = is_visible & (key_positions >= first_keys[..., None])
    return is_visible | (key_positions == query_positions)


def group_mask(is_visible: Tensor, query: Tensor, num_groups: int) -> Tensor:
    """Turn a mask `[B, T, S]` into one for the rows of `group_rows`, `[B, 1, T * H / G, S]`."""
    return is_visible.repeat_interleave(query.shape[2] // num_groups, dim=1).unsqueeze(1)


def slabs_of(count: int, max_size: int) -> list[slice]:
    """Cut `range(count)` into parts."""
    if count <= max_size:  # Under torch.compile, a loop would tie the graph to one length.
        return [slice(0, count)]
    return [slice(start, min(start + max_size, count)) for start in range(0, count, max_size)]


def shifted(span: slice, offset: int) -> slice:
    return slice(span.start + offset, span.stop + offset)


def attention(
    query: Tensor, key: Tensor, value: Tensor | int, key_mask: Tensor | None, first_keys: Tensor | None, scale: float
) -> Tensor:
    """Return `softmax(scale * query @ key.T) @ value` over the `visible_keys`, as `[B, T, H, V]`.

    `query [B, T, H, K]` belongs to the last T positions of `key [B, S, G, K]` and `value [B, S, G, V]`. Each run of
    H / G heads shares a head of keys. A number for `value` means that many first channels of the keys.
    """
    _, num_tokens, num_heads, _ = query.shape
    _, num_keys, num_groups, _ = key.shape
    num_cached = num_keys - num_tokens

    # One token sees every key. torch's own causal mask fits only if row i and key i are the same token.
    fits_causal_mask = not num_cached and num_heads == num_groups
    if key_mask is None and first_keys is None and (num_tokens == 1 or fits_causal_mask):
        return fused_attention(query, key, value, None, scale)

    values = key[..., :value] if isinstance(value, int) else value
    if not is_being_traced() and num_cached > KEY_BLOCK and not needs_gradients(query, key, values):
        running = RunningAttention.empty(query, values.shape[-1])
        for keys in slabs_of(num_keys, KEY_BLOCK):
            is_visible = visible_keys(slice(num_cached, num_keys), keys, key_mask, first_keys, query)
            add_keys(running, query, key[:, keys], values[:, keys], is_visible, scale)
        return running.output.to(query.dtype)

    outputs = []
    for tokens in slabs_of(num_tokens, MAX_MASKED_QUERIES):
        keys = slice(0, num_cached + tokens.stop)
        own_first_keys = None if first_keys is None else first_keys[:, tokens]
        is_visible = visible_keys(shifted(tokens, num_cached), keys, key_mask, own_first_keys, query)
        own_value = value if isinstance(value, int) else value[:, keys]
        outputs.append(fused_attention(query[:, tokens], key[:, keys], own_value, is_visible, scale))
    return torch.cat(outputs, dim=1)


def fused_attention(query: Tensor, key: Tensor, value: Tensor | int, is_visible: Tensor | None, scale: float) -> Tensor:
    """Do `attention` through torch's own kernel, with a mask `[B, T, S]`, or else with torch's causal one."""
    num_tokens = query.shape[1]
    num_groups = key.shape[2]
    if isinstance(value, int):
        value_dim = value
        value = key
    else:
        value_dim = value.shape[-1]

    # With equal widths torch takes its fused kernel, which never holds all the scores at once.
    width = max(key.shape[-1], value_dim)
    query, key, value = (_pad_channels(x, width) for x in (query, key, value))
    rows = F.scaled_dot_product_attention(
        group_rows(query, num_groups),
        key.transpose(1, 2),
        value.transpose(1, 2),
        None if is_visible is None else group_mask(is_visible, query, num_groups),
        is_causal=is_visible is None and num_tokens > 1,
        scale=scale,
    )
    return ungroup_rows(rows[..., :value_dim], num_tokens)


def _pad_channels(x: Tensor, width: int) -> Tensor:
    """Append zeros to the last dimension if it is narrower than `width`."""
    return F.pad(x, (0, width - x.shape[-1])) if x.shape[-1] < width else x


# Attention over one block of keys after another


class RunningAttention(NamedTuple):
    """Attention over the keys so far, in float32: its `output [B, T, H, V]`, and `log(sum(exp(scores)))`."""

    output: Tensor
    log_sums: Tensor

    @classmethod
    def empty(cls, query: Tensor, value_dim: int) -> "RunningAttention":
        output = query.new_zeros(*query.shape[:3], value_dim, dtype=torch.float32)
        return cls(output, output.new_full(query.shape[:3], LOWEST_LOG_SUM))


def add_keys(
    running: RunningAttention, query: Tensor, key: Tensor, value: Tensor, is_visible: Tensor, scale: float
) -> None:
    """Add more keys to `running`, in place. The shapes are those of `attention`, and the mask is `[B or 1, T, S]`."""
    batch, num_tokens, num_heads, _ = query.shape
    _, num_keys, num_groups, _ = key.shape
    key = key.float().transpose(1, 2)
    value = value.float().transpose(1, 2)
    for tokens in slabs_of(num_tokens, max(1, MAX_SCORES // (batch * num_heads * num_keys))):
        count = tokens.stop - tokens.start
        scores = (group_rows(query[:, tokens].float() * scale, num_groups) @ key.mT).float()
        scores.masked_fill_(~group_mask(is_visible[:, tokens], query, num_groups), -torch.inf)
        old_log_sums = group_rows(running.log_sums[:, tokens, :, None], num_groups)
        log_sums = torch.logaddexp(old_log_sums, scores.logsumexp(-1, keepdim=True))
        mixed = scores.sub_(log_sums).exp_() @ value
        kept_share = ungroup_rows((old_log_sums - log_sums).exp(), count)
        running.output[:, tokens] = kept_share * running.output[:, tokens] + ungroup_rows(mixed, count)
        running.log_sums[:, tokens] = ungroup_rows(log_sums, count).squeeze(-1)


def join_keys(own_key: Tensor, shared_key: Tensor) -> Tensor:
    """Follow each head's own key `[B, S, H, nope_dim]` with the part `[B, S, rope]` that all heads share."""
    return torch.cat([own_key, shared_key.unsqueeze(2).expand(-1, -1, own_key.shape[2], -1)], dim=-1)


def attend_to_block(
    query: Tensor,
    own_key: Tensor,
    shared_key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sums: Tensor,
    key_mask: Tensor | None,
    first_keys: Tensor | None,
    first_query: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Add a block of S expanded keys to a `RunningAttention`, in place, and return that. It has no gradient.

    The keys come in the two parts that `join_keys` takes, and `value` is `[B, S, H, V]`. `key_mask` is the block's own.
    `first_query`, which is the first query's position, and `first_keys` count from the block's first key. They may lie
    outside the block on either side. With bf16 values, a kernel may round the softmax's weights to bf16.
    """
    queries = slice(first_query, first_query + query.shape[1])
    is_visible = visible_keys(queries, slice(0, value.shape[1]), key_mask, first_keys, query)
    add_keys(RunningAttention(output, log_sums), query, join_keys(own_key, shared_key), value, is_visible, scale)
    return output, log_sums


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
