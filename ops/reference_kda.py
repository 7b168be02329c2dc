"""The ops of Kimi Delta Attention (KDA) in plain torch. `reference.py` has the legend of shapes and masks.

Here a token has `D = H * K` channels, and values are as wide as keys.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .backends import refuse_capture
from .reference import rms_norm

CHUNK_SIZE = 32  # It must be a power of two.
MAX_RECURRENT_TOKENS = 2  # Up to here, the delta rule runs token by token.


def short_conv(
    x: Tensor, weight: Tensor, history: Tensor, token_mask: Tensor | None, starts: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Convolve each channel causally, in float32: `out[t] = silu(Σ weight[:, 0, w] * x[t - (W - 1) + w])`.

    `x` is `[B, T, D]`, `weight` is `[D, 1, W]`, and `history [B, W - 1, D]` holds the inputs that came before. The
    window skips padding, and sees zeros before a start. Return the output `[B, T, D]` and the next history, which a
    kernel writes over the old one.
    """
    num_taps = weight.shape[-1]
    num_tokens = x.shape[1]
    inputs = torch.cat([history, x.float()], dim=1)
    if token_mask is None and starts is None:
        tap_inputs = [inputs[:, tap : tap + num_tokens] for tap in range(num_taps)]
        next_history = inputs[:, num_tokens:].clone()
    else:
        sources = _tap_sources(num_taps, token_mask, starts)
        rows = F.pad(inputs.flatten(0, 1), (0, 0, 0, 1))  # A tap with nothing to read takes the added row of zeros.
        tap_inputs = [F.embedding(tap_sources, rows) for tap_sources in sources[:, 1:].unbind(-1)]
        last_window = sources[:, -1]
        next_history = F.embedding(last_window[:, 1:], rows)

    tap_weights = weight.float().flatten(1).T.contiguous().unbind()
    total = tap_inputs[0] * tap_weights[0]
    for tap_input, tap_weight in zip(tap_inputs[1:], tap_weights[1:], strict=True):
        total = torch.addcmul(total, tap_input, tap_weight)
    return F.silu(total), next_history


def _tap_sources(num_taps: int, token_mask: Tensor | None, starts: Tensor | None) -> Tensor:
    """Return `[B, 1 + T, W]`: the row that each tap of each window reads in the flattened `[B, history + tokens]`.

    A tap that reaches back past a start gets the row after the last. Window 0 stands before the first token, and a
    padding token repeats the window before it.
    """
    if token_mask is None:
        assert starts is not None
        token_mask = torch.ones_like(starts)
    batch_size, num_tokens = token_mask.shape
    history_length = num_taps - 1
    num_inputs = history_length + num_tokens
    device = token_mask.device

    # An input's rank is its position once the padding is taken out. Each window covers consecutive ranks.
    input_mask = F.pad(token_mask, (history_length, 0), value=True)
    position_of_rank = input_mask.logical_not().argsort(dim=1, stable=True)
    last_ranks = F.pad(input_mask.cumsum(1) - 1, (1, 0), value=-1)[:, history_length:]
    tap_ranks = last_ranks.unsqueeze(-1) + torch.arange(-history_length, 1, device=device)
    if starts is None:
        min_ranks = torch.zeros_like(last_ranks)
    else:
        min_ranks = last_ranks.where(F.pad(starts, (1, 0)), 0).cummax(1).values

    positions = position_of_rank.gather(1, tap_ranks.clamp(min=0).flatten(1)).view_as(tap_ranks)
    rows = positions + num_inputs * torch.arange(batch_size, device=device).view(-1, 1, 1)
    return rows.masked_fill(tap_ranks < min_ranks.unsqueeze(-1), batch_size * num_inputs)


def delta_gates(
    z: Tensor,
    b: Tensor,
    dt_bias: Tensor,
    A_log: Tensor,
    lower_bound: float | None,
    token_mask: Tensor | None,
    starts: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return each channel's decay `[B, T, H, K]` and each head's step size `beta [B, T, H]`, in float32.

        decay = exp(lower_bound * sigmoid(exp(A_log) * (z + dt_bias)))    with a lower bound
        decay = exp(-exp(A_log) * softplus(z + dt_bias))                  without one
        beta = sigmoid(b)

    `z` is `[B, T, D]`, `b` is `[B, T, H]`, `dt_bias` is `[D]`, and `A_log` is `[H]`. Padding gets a decay of 1 and a
    beta of 0, which leave the state as it is. A start gets a decay of 0, which clears the state.
    """
    num_heads = len(A_log)
    z = (z.float() + dt_bias.float()).unflatten(-1, (num_heads, -1))
    rate = A_log.float().exp().unsqueeze(-1)
    if lower_bound is None:
        decay = torch.exp(-rate * F.softplus(z))
    else:
        decay = torch.exp(lower_bound * torch.sigmoid(rate * z))
    beta = b.float().sigmoid()
    if token_mask is not None:
        decay = decay.where(token_mask[..., None, None], 1.0)
        beta = beta.where(token_mask[..., None], 0.0)
    if starts is not None:
        decay = decay.masked_fill(starts[..., None, None], 0.0)
    return decay, beta


def delta_rule(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Run KDA's recurrence. For each token in turn, and each head's matrix `state[key, value]`:

        state = diag(decay) state
        state = state + beta k (v - stateᵀ k)ᵀ
        output = stateᵀ q

    `q`, `k`, `v` and `decay` are `[B, T, H, K]`, `beta` is `[B, T, H]`, and `state` is `[B, H, K, K]`, all in float32.
    `decay` is the factor itself, and not its logarithm. Return the output `[B, T, H, K]` and the next state, which a
    kernel writes over the old one.
    """
    with torch.autocast(q.device.type, enabled=False):
        if q.shape[1] <= MAX_RECURRENT_TOKENS:
            return recurrent_delta_rule(q, k, v, decay, beta, state)
        return chunked_delta_rule(q, k, v, decay, beta, state)


def rounded_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Run `delta_rule` for a bf16 model. It is an op of its own because its kernel may round q, k and v to bf16."""
    return delta_rule(q, k, v, decay, beta, state)


def kda_step(
    inputs: Sequence[Tensor],
    states: Sequence[Sequence[Tensor]],
    weights: Sequence[Tensor],
    lower_bound: float | None,
    eps: float,
    token_mask: Tensor | None,
    addresses: Tensor | None,
) -> tuple[Tensor, ...]:
    """Take one token through `short_conv`, the L2 norms, `delta_gates` and `delta_rule`, which a kernel fuses.

    Each part of `inputs` and `weights` has the shape that those ops give it, with T = 1. Each head's q and k are
    divided by `sqrt(sum of squares + eps)`, and q also by `sqrt(K)`. The B sequences are the rows of some `states`, one
    after another. Each has four contiguous float32 parts, which are written over. Return the output `[B, 1, H, K]`,
    followed by all those parts. A kernel finds them through `addresses`, their `state_table`, if that is given.
    """
    refuse_capture(inputs[0])
    token_mask = None if token_mask is None else token_mask.bool()
    q, k, v, z, b = inputs
    by_part = list(zip(*states, strict=True))
    q_history, k_history, v_history, recurrent = (torch.cat(parts) for parts in by_part)
    q_weight, k_weight, v_weight, dt_bias, A_log = weights
    head_dim = recurrent.shape[-1]

    q, q_history = short_conv(q, q_weight, q_history, token_mask, None)
    k, k_history = short_conv(k, k_weight, k_history, token_mask, None)
    v, v_history = short_conv(v, v_weight, v_history, token_mask, None)

    # An L2 norm is an RMS norm with other constants.
    by_head = (-1, head_dim)
    q = rms_norm(q.unflatten(-1, by_head), 1 / head_dim, eps / head_dim)
    k = rms_norm(k.unflatten(-1, by_head), head_dim**-0.5, eps / head_dim)
    v = v.unflatten(-1, by_head)

    decay, beta = delta_gates(z, b, dt_bias, A_log, lower_bound, token_mask, None)
    output, recurrent = delta_rule(q, k, v, decay, beta, recurrent)

    for parts, values in zip(by_part, (q_history, k_history, v_history, recurrent), strict=True):
        for part, own_values in zip(parts, values.split([len(part) for part in parts]), strict=True):
            part.copy_(own_values)
    return output, *(part for state in states for part in state)


# The two forms of the delta rule


def recurrent_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute `delta_rule` token by token, just as it is defined."""
    outputs = []
    for t in range(q.shape[1]):
        key = k[:, t, :, :, None]
        state = state * decay[:, t, :, :, None]
        error = v[:, t, :, None, :] - key.mT @ state
        state = state + key * (beta[:, t, :, None, None] * error)
        output = q[:, t, :, None, :] @ state
        outputs.append(output.squeeze(-2))
    return torch.stack(outputs, dim=1), state


def chunked_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute `delta_rule` with matrix products, a chunk of tokens at a time.

    Token `t` adds `k[t] u[t]ᵀ` to the state. Its update `u[t]` depends on the state at the chunk's start and on the
    chunk's earlier updates. With each product decayed over the tokens between its two factors:

        u[t] = beta[t] (v[t] - stateᵀ k[t] - Σ (k[t] · k[s]) u[s])    over s < t
        output[t] = stateᵀ q[t] + Σ (q[t] · k[s]) u[s]                over s ≤ t

    The first is a triangular system that can be inverted without the state, for all chunks at once. Only the state is
    then carried from one chunk to the next.
    """
    num_tokens = q.shape[1]

    def split_chunks(x: Tensor, fill_value: float = 0.0) -> Tensor:
        """Reshape `[B, T, H, K]` to `[chunks, B, H, CHUNK_SIZE, K]`."""
        padded = F.pad(x, (0, 0, 0, 0, 0, -num_tokens % CHUNK_SIZE), value=fill_value)
        return padded.unflatten(1, (-1, CHUNK_SIZE)).permute(1, 0, 3, 2, 4).contiguous()

    # The tokens that fill the last chunk have a decay of 1 and a beta of 0, so they leave the state as it is.
    q = split_chunks(q)
    k = split_chunks(k)
    v = split_chunks(v)
    decay = split_chunks(decay, fill_value=1.0)
    beta = split_chunks(beta.unsqueeze(-1))

    products = _decayed_products(q, k, decay)
    query_scores, key_scores = products.scores.unbind(-2)
    # This is forward substitution. An inverse by repeated squaring loses all accuracy when the keys are alike.
    inverses = torch.linalg.solve_triangular(
        beta * key_scores, torch.diag_embed(beta.squeeze(-1)), upper=False, unitriangular=True
    )

    outputs = []
    chunks = zip(v, inverses, query_scores, products.qk_from_start, products.k_to_end, products.decay, strict=True)
    for values, inverse, scores, qk_from_start, k_to_end, chunk_decay in chunks:
        recalled = qk_from_start.flatten(-3, -2) @ state
        recalled_by_q, recalled_by_k = recalled.unflatten(-2, (CHUNK_SIZE, 2)).unbind(-2)
        updates = inverse @ (values - recalled_by_k)
        outputs.append((recalled_by_q + scores @ updates).transpose(1, 2))
        state = chunk_decay.mT * state + k_to_end.mT @ updates
    return torch.cat(outputs, dim=1)[:, :num_tokens], state


class DecayedProducts(NamedTuple):
    """What the delta rule needs to know of each block of L tokens. A dimension of 2 holds q and then k."""

    scores: Tensor  # `[..., L, 2, L]`: a token's product with each key up to its own, decayed between the two.
    qk_from_start: Tensor  # `[..., L, 2, K]`: q and k, times the decay from the block's start through their token.
    k_to_end: Tensor  # `[..., L, K]`: k, times the decay of the block's later tokens.
    decay: Tensor  # `[..., 1, K]`: the decay of the whole block.


def _decayed_products(q: Tensor, k: Tensor, decay: Tensor) -> DecayedProducts:
    """Return the products of each chunk, from inputs `[chunks, B, H, CHUNK_SIZE, K]`.

    Blocks of 1, 2, 4, ... tokens are merged in pairs, with each side decayed to the border between them. No factor
    exceeds 1, so nothing overflows however fast the decay.
    """
    block_dim = 3
    token_dim = 4

    def split_pairs(x: Tensor) -> tuple[Tensor, ...]:
        """Return the left and the right block of each pair."""
        return x.unflatten(block_dim, (-1, 2)).unbind(block_dim + 1)

    # At first, each token is a block.
    qk = torch.stack([q, k], dim=-2)
    blocks = DecayedProducts(
        scores=(qk * k.unsqueeze(-2)).sum(-1, keepdim=True).unsqueeze(token_dim),
        qk_from_start=(qk * decay.unsqueeze(-2)).unsqueeze(token_dim),
        k_to_end=k.unsqueeze(token_dim),
        decay=decay.unsqueeze(token_dim),
    )
    block_size = 1
    while block_size < CHUNK_SIZE:
        left_fields, right_fields = zip(*map(split_pairs, blocks), strict=True)
        left = DecayedProducts(*left_fields)
        right = DecayedProducts(*right_fields)

        # The right block's tokens also see the left block's keys, and the left block's tokens see no more than before.
        cross_scores = right.qk_from_start.flatten(token_dim, token_dim + 1) @ left.k_to_end.mT
        cross_scores = cross_scores.unflatten(token_dim, (block_size, 2))
        left_scores = F.pad(left.scores, (0, block_size))
        right_scores = torch.cat([cross_scores, right.scores], dim=-1)
        blocks = DecayedProducts(
            scores=torch.cat([left_scores, right_scores], token_dim),
            qk_from_start=torch.cat([left.qk_from_start, right.qk_from_start * left.decay.unsqueeze(-2)], token_dim),
            k_to_end=torch.cat([left.k_to_end * right.decay, right.k_to_end], token_dim),
            decay=left.decay * right.decay,
        )
        block_size *= 2
    return DecayedProducts(*(field.squeeze(block_dim) for field in blocks))
