"""The ops of latent attention in plain torch. `ops_reference` has the shape letters."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..weights.formats import PackedMatrix

MASKED_QUERIES = 1024  # at a time, so that no mask grows with the square of a prompt


def write_last(target: Tensor, parts: Sequence[Tensor]) -> None:
    """Put `[B, T, ...]` parts side by side in the last T positions of `target [B, S, D]`."""
    target[:, -parts[0].shape[1] :] = torch.cat(list(parts), dim=-1)


def _by_head(weight: Tensor | PackedMatrix, like: Tensor) -> Tensor:
    values = weight if isinstance(weight, Tensor) else weight.decode(like.device).to(like.dtype)
    return values.unflatten(0, (like.shape[2], -1))


def absorb_query(query: Tensor, weight: Tensor | PackedMatrix, own: int) -> Tensor:
    """Queries `[B, T, H, K]` for the latents: the first `own` channels go back through `kv_b_proj`'s key rows."""
    folded = torch.einsum("bthk,hkd->bthd", query[..., :own], _by_head(weight, query)[:, :own])
    return torch.cat([folded, query[..., own:]], dim=-1)


def expand_values(mixed: Tensor, weight: Tensor | PackedMatrix, own: int) -> Tensor:
    """Each head's mixed latents `[B, T, H, D]` through `kv_b_proj`'s value rows."""
    return torch.einsum("bthd,hkd->bthk", mixed, _by_head(weight, mixed)[:, own:])


def group_rows(query: Tensor, groups: int) -> Tensor:
    """`[B, T, H, K]` as `[B, G, rows, K]`: the heads that share keys become more rows of one head."""
    return query.unflatten(2, (groups, -1)).transpose(1, 2).flatten(2, 3)


def ungroup_rows(rows: Tensor, tokens: int) -> Tensor:
    return rows.unflatten(2, (tokens, -1)).transpose(1, 2).flatten(2, 3)


def visible_keys(query: Tensor, key: Tensor, real: Tensor | None, first: Tensor | None) -> Tensor:
    """The mask `[B or 1, 1, rows, S]` for `group_rows`. A query sees itself even if it is padding."""
    places = torch.arange(key.shape[1], device=key.device)
    own = places[None, -query.shape[1] :, None]
    earlier = places < own
    if real is not None:
        earlier = earlier & real[:, None]
    if first is not None:
        earlier = earlier & (places >= first[..., None])
    return (earlier | (places == own)).repeat_interleave(query.shape[2] // key.shape[2], dim=1).unsqueeze(1)


def attend_to_latents(
    query: Tensor, latents: Tensor, rank: int, real: Tensor | None, last: Tensor, scale: float
) -> Tensor:
    """`attention` for one token, whose position `last [1]` in a longer buffer `[B, S, D]` only the device knows."""
    places = torch.arange(latents.shape[1], device=latents.device)[None]
    seen = places <= last if real is None else (real & (places < last)) | (places == last)
    keys = latents.masked_fill(~seen[..., None], 0)[:, None]  # what is not written yet may be NaN
    return F.scaled_dot_product_attention(query, keys, keys, seen[:, None, None], scale=scale)[..., :rank]


def attention(
    query: Tensor, key: Tensor, value: Tensor | int, real: Tensor | None, first: Tensor | None, scale: float
) -> Tensor:
    """Causal attention of the last T positions `[B, T, H, K]` to keys and values `[B, S, G, ...]`.

    A number for `value` means that many first channels of the keys. `real [B, S]` marks the keys that are not padding,
    and `first [B, T]` is the first key that each query may see.
    """
    (_, tokens, heads, _), (_, keys, groups, _) = query.shape, key.shape
    value, value_dim = (key, value) if isinstance(value, int) else (value, value.shape[-1])
    # With equal widths torch takes its fused kernel, which never holds all the scores at once.
    width = max(query.shape[-1], value_dim)
    query, key, value = (F.pad(x, (0, width - x.shape[-1])) if x.shape[-1] < width else x for x in (query, key, value))
    needs_mask = real is not None or first is not None or not (tokens == 1 or (tokens, heads) == (keys, groups))
    outputs, size = [], MASKED_QUERIES if needs_mask else tokens
    for start in range(0, tokens, size):
        queries, end = query[:, start : start + size], min(keys, keys - tokens + start + size)
        marks = None if real is None else real[:, :end], None if first is None else first[:, start : start + size]
        rows = F.scaled_dot_product_attention(
            group_rows(queries, groups),
            key[:, :end].transpose(1, 2),
            value[:, :end].transpose(1, 2),
            visible_keys(queries, key[:, :end], *marks) if needs_mask else None,
            is_causal=tokens > 1 and not needs_mask,
            scale=scale,
        )
        outputs.append(ungroup_rows(rows[..., :value_dim], queries.shape[1]))
    return torch.cat(outputs, dim=1)
