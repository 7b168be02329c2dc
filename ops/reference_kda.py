"""The ops of KDA in plain torch. `ops_reference` has the shape letters."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .reference import rms_norm

CHUNK = 32


def short_conv(
    x: Tensor, weight: Tensor, history: Tensor, real: Tensor | None, starts: Tensor | None
) -> tuple[Tensor, Tensor]:
    """SiLU of a causal convolution of `x [B, T, D]`, in float32, that skips padding and stops at each start.

    `history [B, W - 1, D]` holds the inputs that came before. Returns the output and the next history, which a
    kernel writes over the old one.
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


def delta_gates(
    z: Tensor,
    b: Tensor,
    dt_bias: Tensor,
    A_log: Tensor,
    bound: float | None,
    real: Tensor | None,
    starts: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Each channel's decay and each head's step size, set to skip padding and to forget at each start."""
    z, rate = (z.float() + dt_bias.float()).unflatten(-1, (len(A_log), -1)), A_log.float().exp().unsqueeze(-1)
    decay = (-rate * F.softplus(z) if bound is None else bound * torch.sigmoid(rate * z)).exp()
    beta = b.float().sigmoid()
    if real is not None:
        decay, beta = decay.where(real[..., None, None], 1.0), beta.where(real[..., None], 0.0)
    return decay if starts is None else decay.masked_fill(starts[..., None, None], 0.0), beta


def delta_rule(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """KDA's recurrence over `[B, T, H, K]` inputs, with `beta [B, T, H]` and `state [B, H, K, K]`, all in float32.

    `decay` is the factor itself, not its logarithm: 0 starts a new sequence, and 1 with a `beta` of 0 skips a token.
    Returns the output and the next state, which a kernel writes over the old one.
    """
    form = recurrent_delta_rule if q.shape[1] <= 2 else chunked_delta_rule
    with torch.autocast(q.device.type, enabled=False):
        return form(q, k, v, decay, beta, state)


def rounded_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The same, for a bf16 model, where a kernel may round q, k and v."""
    return delta_rule(q, k, v, decay, beta, state)


def kda_step(
    inputs: Sequence[Tensor],
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    bound: float | None,
    eps: float,
    real: Tensor | None,
) -> tuple[Tensor, ...]:
    """The ops above for one token, which a kernel fuses. Returns the output, and then the next state.

    The inputs are q, k, v, z and b, and the weights those of the three convolutions, `dt_bias` and `A_log`.
    """
    dim = state[3].shape[-1]
    outputs, histories = zip(*(short_conv(inputs[i], weights[i], state[i], real, None) for i in range(3)), strict=True)
    q, k, v = (x.unflatten(-1, (-1, dim)) for x in outputs)
    q, k = rms_norm(q, 1 / dim, eps / dim), rms_norm(k, dim**-0.5, eps / dim)
    gates = delta_gates(inputs[3], inputs[4], weights[3], weights[4], bound, real, None)
    output, recurrent = delta_rule(q, k, v, *gates, state[3])
    return output, *histories, recurrent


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
