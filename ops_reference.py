"""Every op in plain, differentiable torch: the specification that kernels are tested against.

Shape letters: B batch, T tokens, H heads, K channels of a head, D channels, W convolution taps.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .formats import MatrixBank

CHUNK = 32


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x, weight)


def grouped_linear(x: Tensor, bank: MatrixBank, ids: Sequence[int], counts: Sequence[int]) -> Tensor:
    """Multiply each run of `counts[i]` rows by the packed matrix `ids[i]`."""
    runs = zip(x.split(list(counts)), ids, strict=True)
    return torch.cat([F.linear(rows.float(), bank[index].decode(x.device)) for rows, index in runs]).to(x.dtype)


def head_linear(x: Tensor, weight: Tensor, transposed: bool) -> Tensor:
    """Multiply each head's rows `[H, rows, in]` by its own matrix: `[H, out, in]`, or `[H, in, out]` if transposed."""
    return x @ (weight if transposed else weight.mT)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def gated_activation(gate: Tensor, up: Tensor, gate_limit: float | None, up_limit: float | None) -> Tensor:
    """SiTU: `silu(gate) * up` with each linear factor softly capped at its limit, where it has one."""

    def capped(x: Tensor, limit: float | None) -> Tensor:
        return x if limit is None else limit * torch.tanh(x / limit)

    wide = gate.float()
    return (capped(wide, gate_limit) * wide.sigmoid() * capped(up.float(), up_limit)).to(gate.dtype)


def blend(candidates: Sequence[Tensor], scores: Sequence[Tensor]) -> Tensor:
    """The candidates' sum, weighted by the softmax of their `[..., 1]` scores."""
    shares = torch.stack(list(scores)).float().softmax(0).unbind()
    total = candidates[0] * shares[0]
    for candidate, share in zip(candidates[1:], shares[1:], strict=True):
        total = torch.addcmul(total, candidate, share)
    return total.to(candidates[-1].dtype)


def mix_residuals(candidates: Sequence[Tensor], norm_weight: Tensor, query: Tensor, eps: float) -> Tensor:
    """Attention over depth: each `[..., D]` candidate is scored by its normalised product with `query`."""
    probe = norm_weight.float() * query.float()
    scores = [
        (wide * probe).sum(-1, keepdim=True) * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
        for wide in (candidate.float() for candidate in candidates)
    ]
    return blend(candidates, scores)


def short_conv(
    x: Tensor, weight: Tensor, history: Tensor, real: Tensor | None, starts: Tensor | None
) -> tuple[Tensor, Tensor]:
    """SiLU of a causal convolution of `x [B, T, D]`, in float32, that skips padding and stops at each start.

    `history [B, W - 1, D]` holds the inputs that came before. Returns the output and the next history.
    """
    taps, tokens = weight.shape[-1], x.shape[1]
    line = torch.cat([history, x.float()], dim=1)
    if real is None and starts is None:
        inputs, history = [line[:, tap : tap + tokens] for tap in range(taps)], line[:, tokens:].clone()
    else:
        index = _tap_sources(taps, real, starts)
        rows = F.pad(line.flatten(0, 1), (0, 0, 0, 1))
        inputs = [F.embedding(sources, rows) for sources in index[:, 1:].unbind(-1)]
        history = F.embedding(index[:, -1, 1:], rows)
    weights = weight.float().flatten(1).T.contiguous().unbind()
    total = inputs[0] * weights[0]
    for tap_input, tap_weight in zip(inputs[1:], weights[1:], strict=True):
        total = torch.addcmul(total, tap_input, tap_weight)
    return F.silu(total), history


def _tap_sources(taps: int, real: Tensor | None, starts: Tensor | None) -> Tensor:
    """`[B, 1 + T, W]`: the row of the flattened `[history, tokens]` that each tap reads, or the row after the last.

    Position 0 stands before the first token. A padded position repeats the window of the token before it.
    """
    marks = real if real is not None else starts
    assert marks is not None
    batch, length, device = marks.shape[0], marks.shape[1] + taps - 1, marks.device
    present = F.pad(torch.ones_like(marks) if real is None else real, (taps - 1, 0), value=True)
    by_rank = present.logical_not().argsort(dim=1, stable=True)
    rank = F.pad(present.cumsum(1) - 1, (1, 0), value=-1)[:, taps - 1 :]
    first = torch.zeros_like(rank) if starts is None else (rank * F.pad(starts, (1, 0))).cummax(1).values
    wanted = rank.unsqueeze(-1) + torch.arange(1 - taps, 1, device=device)
    source = by_rank.gather(1, wanted.clamp(min=0).flatten(1)).view_as(wanted)
    source = source + length * torch.arange(batch, device=device).view(-1, 1, 1)
    return source.masked_fill(wanted < first.unsqueeze(-1), batch * length)


def delta_rule(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """KDA's recurrence over `[B, T, H, K]` inputs, with `beta [B, T, H]` and `state [B, H, K, K]`, all in float32.

    `decay` is the factor itself, not its logarithm: 0 starts a new sequence, and 1 with a `beta` of 0 skips a token.
    Returns the output and the next state.
    """
    form = recurrent_delta_rule if q.shape[1] <= 2 else chunked_delta_rule
    with torch.autocast(q.device.type, enabled=False):
        return form(q, k, v, decay, beta, state)


def recurrent_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    outputs = []
    for t in range(q.shape[1]):
        key = k[:, t, :, :, None]
        state = state * decay[:, t, :, :, None]
        error = v[:, t, :, None, :] - key.mT @ state
        state = state + key * (beta[:, t, :, None, None] * error)
        outputs.append((q[:, t, :, None, :] @ state).squeeze(-2))
    return torch.stack(outputs, dim=1), state


def chunked_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The same, with the tokens of a chunk solved together and the state carried only between chunks."""
    tokens = q.shape[1]

    def chunks(x: Tensor, filler: float = 0.0) -> Tensor:  # [chunks, B, H, CHUNK, K]
        padded = F.pad(x, (0, 0, 0, 0, 0, -tokens % CHUNK), value=filler)
        return padded.unflatten(1, (-1, CHUNK)).permute(1, 0, 3, 2, 4).contiguous()

    q, k, v, decay, beta = chunks(q), chunks(k), chunks(v), chunks(decay, 1.0), chunks(beta.unsqueeze(-1))
    scores, readers, writers, chunk_decay = _decayed_products(q, k, decay)
    query_scores, key_scores = scores.unbind(-2)
    # Forward substitution. An inverse by repeated squaring loses all accuracy when the keys are alike.
    solvers = torch.linalg.solve_triangular(
        beta * key_scores, torch.diag_embed(beta.squeeze(-1)), upper=False, unitriangular=True
    )
    outputs = []
    for value, solver, score, reader, writer, kept in zip(
        v, solvers, query_scores, readers, writers, chunk_decay, strict=True
    ):
        query_past, key_past = (reader.flatten(-3, -2) @ state).unflatten(-2, (CHUNK, 2)).unbind(-2)
        update = solver @ (value - key_past)
        outputs.append((query_past + score @ update).transpose(1, 2))
        state = kept.mT * state + writer.mT @ update
    return torch.cat(outputs, dim=1)[:, :tokens], state


def _decayed_products(q: Tensor, k: Tensor, decay: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Products of each query and key with the earlier keys of its chunk, under the decay between the two.

    Blocks of 1, 2, 4, ... tokens are merged in pairs, each side decayed to their border. No factor exceeds 1, so
    nothing overflows however fast the decay. Returns the scores `[..., CHUNK, 2, CHUNK]`, q and k decayed from the
    chunk's start `[..., CHUNK, 2, K]`, k decayed to its end `[..., CHUNK, K]`, and its whole decay `[..., 1, K]`.
    """

    def halves(x: Tensor) -> tuple[Tensor, ...]:
        return x.unflatten(3, (-1, 2)).unbind(4)

    pairs = torch.stack([q, k], dim=-2)
    scores = (pairs * k.unsqueeze(-2)).sum(-1, keepdim=True).unsqueeze(4)
    readers, writers, total = (pairs * decay.unsqueeze(-2)).unsqueeze(4), k.unsqueeze(4), decay.unsqueeze(4)
    while (size := writers.shape[4]) < CHUNK:
        (left_scores, right_scores), (left_total, right_total) = halves(scores), halves(total)
        (left_readers, right_readers), (left_writers, right_writers) = halves(readers), halves(writers)
        across = (right_readers.flatten(4, 5) @ left_writers.mT).unflatten(4, (size, 2))
        scores = torch.cat([F.pad(left_scores, (0, size)), torch.cat([across, right_scores], dim=-1)], dim=4)
        readers = torch.cat([left_readers, right_readers * left_total.unsqueeze(-2)], dim=4)
        writers = torch.cat([left_writers * right_total, right_writers], dim=4)
        total = left_total * right_total
    return scores.squeeze(3), readers.squeeze(3), writers.squeeze(3), total.squeeze(3)
