"""Kimi Delta Attention: a gated delta rule whose state decays channel by channel."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .cache_layers import WHOLE, KDALayer, KDAState, LayerGroup
from .configuration_kimi_k3 import KimiK3TextConfig
from .layers import OpsModule, RMSNorm, is_hooked, project, projection
from .sequences import Sequences

L2_EPS = 1e-6


class ShortConv(OpsModule):
    def __init__(self, channels: int, taps: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, taps, dtype=torch.float32))

    def forward(self, x: Tensor, history: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
        return self.ops.short_conv(x, self.weight, history, sequences.real, sequences.starts)


class KimiDeltaAttention(OpsModule):
    def __init__(self, config: KimiK3TextConfig) -> None:
        super().__init__()
        options, hidden = config.linear_attn_config, config.hidden_size
        self.num_heads, self.head_dim = options["num_heads"], options["head_dim"]
        self.taps, self.gate_lower_bound = options["short_conv_kernel_size"], options.get("gate_lower_bound")
        self.full_rank_gate = bool(options.get("use_full_rank_gate"))
        channels = self.num_heads * self.head_dim
        self.q_proj, self.k_proj, self.v_proj = (projection(hidden, channels) for _ in range(3))
        self.q_conv1d, self.k_conv1d, self.v_conv1d = (ShortConv(channels, self.taps) for _ in range(3))
        self.f_a_proj, self.f_b_proj = projection(hidden, self.head_dim), projection(self.head_dim, channels)
        self.A_log = nn.Parameter(torch.empty(self.num_heads, dtype=torch.float32))
        self.stored_A_log_shape: tuple[int, ...] = (self.num_heads,)
        self.dt_bias = nn.Parameter(torch.empty(channels, dtype=torch.float32))
        self.b_proj = projection(hidden, self.num_heads)
        if self.full_rank_gate:
            self.g_proj = projection(hidden, channels)
        else:
            self.g_a_proj, self.g_b_proj = projection(hidden, self.head_dim), projection(self.head_dim, channels)
        self.o_norm = RMSNorm(self.head_dim, config.rms_norm_eps, torch.float32)
        self.o_proj = projection(channels, hidden)

    def forward(self, x: Tensor, sequences: Sequences, memory: KDALayer | LayerGroup | None = None) -> Tensor:
        inputs = [project(linear, x) for linear in (self.q_proj, self.k_proj, self.v_proj)]
        inputs += project(self.f_b_proj, project(self.f_a_proj, x)), project(self.b_proj, x)
        pieces = [(None, WHOLE)] if memory is None else memory.pieces(x.shape[1])
        if len(pieces) == 1:
            output = self.recur(inputs, sequences, pieces[0][0])
        else:
            output = self.ops.join_tokens(
                [self.recur([part[:, span] for part in inputs], sequences.within(span), own) for own, span in pieces]
            )
        gate = project(self.g_proj, x) if self.full_rank_gate else project(self.g_b_proj, project(self.g_a_proj, x))
        return project(self.o_proj, self.ops.sigmoid_gate(self.o_norm(output).flatten(2), gate))

    def recur(self, inputs: Sequence[Tensor], sequences: Sequences, memory: KDALayer | None) -> Tensor:
        """Take the projections q, k, v, z and b of one cache's tokens through its state."""
        if memory is None:
            return self.mix(inputs, self.empty_state(inputs[0]), sequences)[0]
        memory.state = memory.state or self.empty_state(inputs[0])
        held = memory.make_room(tokens := inputs[0].shape[1])
        memory.is_changing = True
        is_step = tokens == 1 and memory.journal is None and not torch.is_grad_enabled()
        if not (is_step and self.ops.has_triton_for(inputs[0])):
            output, state = self.mix(inputs, KDAState(*held[:4]), sequences, *held[4:])
        else:
            output, state = self.static_step(inputs, KDAState(*held), sequences)
        # Autograd may hold these, and a later step's kernels overwrite the cache's.
        memory.state = state.map(Tensor.clone) if torch.is_grad_enabled() else state
        memory.advance(tokens)
        return output

    def static_step(self, inputs: Sequence[Tensor], state: KDAState, sequences: Sequences) -> tuple[Tensor, KDAState]:
        """The state stays where it is, so that a CUDA graph can find it again."""
        convolutions = self.q_conv1d, self.k_conv1d, self.v_conv1d
        if any(type(x) is not ShortConv or is_hooked(x) for x in convolutions):
            output, after = self.mix(inputs, state, sequences)
        else:
            weights = [*(x.weight for x in convolutions), self.dt_bias, self.A_log]
            output, *after = self.ops.kda_step(inputs, state, weights, self.gate_lower_bound, L2_EPS, sequences.real)  # type: ignore[assignment]
        for old, new in zip(state, after, strict=True):
            if new is not old:
                old.copy_(new)
        return output, state

    def mix(
        self, inputs: Sequence[Tensor], state: KDAState, sequences: Sequences, journal: Tensor | None = None
    ) -> tuple[Tensor, KDAState]:
        heads, settings = (*inputs[0].shape[:2], self.num_heads, -1), (self.dt_bias, self.A_log, self.gate_lower_bound)
        q, q_history = self.q_conv1d(inputs[0], state.q_history, sequences)
        k, k_history = self.k_conv1d(inputs[1], state.k_history, sequences)
        v, v_history = self.v_conv1d(inputs[2], state.v_history, sequences)
        q, k = self.with_length(q.view(heads), self.head_dim**-0.5), self.with_length(k.view(heads), 1.0)
        decay, beta = self.ops.delta_gates(inputs[3], inputs[4], *settings, sequences.real, sequences.starts)
        may_round = inputs[0].dtype == torch.bfloat16 and journal is None
        if journal is not None:
            self.ops.write_last(journal, [x.detach().flatten(2) for x in (*inputs[:3], k, v, decay, beta)])
        output, recurrent = self.ops.delta_rule(q, k, v.view(heads), decay, beta, state.recurrent, may_round)
        return output, KDAState(q_history, k_history, v_history, recurrent)

    def with_length(self, x: Tensor, length: float) -> Tensor:
        """Scale each head to this Euclidean length, which is an RMS norm with other constants."""
        return self.ops.rms_norm(x, length * self.head_dim**-0.5, L2_EPS / self.head_dim)

    def empty_state(self, x: Tensor) -> KDAState:
        history = (len(x), self.taps - 1, self.num_heads * self.head_dim)
        shapes = (history, history, history, (len(x), self.num_heads, self.head_dim, self.head_dim))
        return KDAState(*(x.new_zeros(shape, dtype=torch.float32) for shape in shapes))

    def unpadded_A_log(self, stored: Tensor, name: str) -> Tensor:
        """One value a head. The released files append zeros, and other writers store `[1, 1, heads, 1]`."""
        values = stored.flatten()
        if len(values) < self.num_heads or len(values) != max(stored.shape):
            raise ValueError(
                f"{name} has the shape {list(stored.shape)}, and needs one value for {self.num_heads} heads"
            )
        if values[self.num_heads :].any():
            raise ValueError(f"{name} holds values that are not zero after those of its {self.num_heads} heads")
        return values[: self.num_heads]

    def padded_A_log(self, values: Tensor) -> Tensor:
        """The inverse of `unpadded_A_log`, in the shape that was loaded."""
        return F.pad(values, (0, math.prod(self.stored_A_log_shape) - len(values))).view(self.stored_A_log_shape)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        name = f"{prefix}A_log"
        if name in state_dict and state_dict[name].shape != self.A_log.shape:
            state_dict[name] = self.unpadded_A_log(state_dict[name], name)
        super()._load_from_state_dict(state_dict, prefix, *args)
