"""Kimi Delta Attention (KDA): linear attention by a gated delta rule, whose state decays channel by channel."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..cache.layers import KDALayer, KDAState, LayerGroup
from ..cache.static_step import LayerStep, state_in_place
from ..configuration_kimi_k3 import KimiK3TextConfig
from .layers import RMSNorm, is_plain
from .linear import OpsModule, project, projection
from .sequences import Sequences

L2_EPS = 1e-6


class KDAInputs(NamedTuple):
    """The projections that enter the recurrence. `b` is `[batch, tokens, heads]`, and the others have channels."""

    q: Tensor
    k: Tensor
    v: Tensor
    z: Tensor  # It decides each channel's decay.
    b: Tensor  # It decides each head's step size, beta.

    def within(self, span: slice) -> "KDAInputs":
        return KDAInputs(*(part[:, span] for part in self))


class ShortConv(OpsModule):
    """A causal convolution of each channel over its last few tokens, followed by SiLU."""

    def __init__(self, channels: int, kernel_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, kernel_size, dtype=torch.float32))

    def forward(self, x: Tensor, history: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
        """Return the output `[batch, tokens, channels]`, and the last inputs as the next call's `history`."""
        return self.ops.short_conv(x, self.weight, history, sequences.token_mask, sequences.starts)


class KimiDeltaAttention(OpsModule):
    """Each head keeps a matrix `S[key, value]`, whatever the sequence's length. For each token:

    `S = diag(decay) S`, then `S += beta k (v - Sᵀk)ᵀ`, and the output is `Sᵀq`.

    q, k and v are short convolutions of projections, with q and k normalized. `delta_gates` gives `decay` and `beta`.
    The output is normalized and gated before `o_proj`.
    """

    def __init__(self, config: KimiK3TextConfig) -> None:
        super().__init__()
        options = config.linear_attn_config
        hidden_size = config.hidden_size
        self.num_heads = options["num_heads"]
        self.head_dim = options["head_dim"]
        self.conv_kernel_size = options["short_conv_kernel_size"]
        self.gate_lower_bound = options.get("gate_lower_bound")
        self.use_full_rank_gate = bool(options.get("use_full_rank_gate"))
        channels = self.num_heads * self.head_dim

        # Projections on disk are read ahead in this order, so it must be the order in which `forward` uses them.
        self.q_proj = projection(hidden_size, channels)
        self.k_proj = projection(hidden_size, channels)
        self.v_proj = projection(hidden_size, channels)
        self.q_conv1d = ShortConv(channels, self.conv_kernel_size)
        self.k_conv1d = ShortConv(channels, self.conv_kernel_size)
        self.v_conv1d = ShortConv(channels, self.conv_kernel_size)
        self.f_a_proj = projection(hidden_size, self.head_dim)
        self.f_b_proj = projection(self.head_dim, channels)
        self.A_log = nn.Parameter(torch.empty(self.num_heads, dtype=torch.float32))
        self.dt_bias = nn.Parameter(torch.empty(channels, dtype=torch.float32))
        self.b_proj = projection(hidden_size, self.num_heads)
        if self.use_full_rank_gate:
            self.g_proj = projection(hidden_size, channels)
        else:
            self.g_a_proj = projection(hidden_size, self.head_dim)
            self.g_b_proj = projection(self.head_dim, channels)
        self.o_norm = RMSNorm(self.head_dim, config.rms_norm_eps, torch.float32)
        self.o_proj = projection(channels, hidden_size)

    def forward(
        self, hidden_states: Tensor, sequences: Sequences, layer_cache: KDALayer | LayerGroup | LayerStep | None = None
    ) -> Tensor:
        """Map `[batch, tokens, hidden]` to the same shape, and take the cache's state past these tokens."""
        inputs = KDAInputs(
            q=project(self.q_proj, hidden_states),
            k=project(self.k_proj, hidden_states),
            v=project(self.v_proj, hidden_states),
            z=project(self.f_b_proj, project(self.f_a_proj, hidden_states)),
            b=project(self.b_proj, hidden_states),
        )
        if layer_cache is None:
            output, _ = self.recur(inputs, self.zero_state(hidden_states), sequences)
        elif isinstance(layer_cache, LayerStep):
            output = self.step(inputs, layer_cache.tensors, layer_cache.token_mask, layer_cache.addresses)
        else:
            output = self.recur_with_cache(inputs, layer_cache, sequences)

        if self.use_full_rank_gate:
            gate = project(self.g_proj, hidden_states)
        else:
            gate = project(self.g_b_proj, project(self.g_a_proj, hidden_states))
        return project(self.o_proj, self.ops.sigmoid_gate(self.o_norm(output).flatten(2), gate))

    def recur(
        self, inputs: KDAInputs, state: KDAState, sequences: Sequences, journal: Tensor | None = None
    ) -> tuple[Tensor, KDAState]:
        """Run the recurrence from `state`. Return the output `[batch, tokens, heads, head_dim]` and the next state.

        If a cache may have to take these tokens back, it passes the rows of its `Journal` to be filled.
        """
        q, q_history = self.q_conv1d(inputs.q, state.q_history, sequences)
        k, k_history = self.k_conv1d(inputs.k, state.k_history, sequences)
        v, v_history = self.v_conv1d(inputs.v, state.v_history, sequences)

        by_head = (*q.shape[:2], self.num_heads, self.head_dim)
        q = self.l2_normalize(q.view(by_head), scale=self.head_dim**-0.5)
        k = self.l2_normalize(k.view(by_head), scale=1.0)
        v = v.view(by_head)
        decay, beta = self.ops.delta_gates(
            inputs.z, inputs.b, self.dt_bias, self.A_log, self.gate_lower_bound, sequences.token_mask, sequences.starts
        )

        if journal is not None:
            columns = inputs.q, inputs.k, inputs.v, k, v, decay, beta
            self.ops.write_last(journal, [column.detach().flatten(2) for column in columns])
        # A GPU may round q, k and v to bf16, unless a journal has to reproduce the state.
        may_round = inputs.q.dtype == torch.bfloat16 and journal is None
        output, recurrent = self.ops.delta_rule(q, k, v, decay, beta, state.recurrent, may_round)
        return output, KDAState(q_history, k_history, v_history, recurrent)

    def l2_normalize(self, x: Tensor, scale: float) -> Tensor:
        """Give each head the Euclidean length `scale`. That is an RMS norm with other constants."""
        return self.ops.rms_norm(x, scale * self.head_dim**-0.5, L2_EPS / self.head_dim)

    def zero_state(self, like: Tensor) -> KDAState:
        """Return the state before the first token, for the batch and the device of `like`."""
        history = (len(like), self.conv_kernel_size - 1, self.num_heads * self.head_dim)
        recurrent = (len(like), self.num_heads, self.head_dim, self.head_dim)
        shapes = history, history, history, recurrent
        return KDAState(*(like.new_zeros(shape, dtype=torch.float32) for shape in shapes))

    def recur_with_cache(self, inputs: KDAInputs, layer_cache: KDALayer | LayerGroup, sequences: Sequences) -> Tensor:
        """Take each segment of the tokens through the state of the cache that it belongs to."""
        segments = layer_cache.segments(inputs.q.shape[1])
        if len(segments) == 1:
            return self.recur_segment(inputs, segments[0].layer_cache, sequences)
        outputs = [self.recur_segment(inputs.within(span), own, sequences.within(span)) for own, span in segments]
        return self.ops.join_tokens(outputs)

    def recur_segment(self, inputs: KDAInputs, layer_cache: KDALayer, sequences: Sequences) -> Tensor:
        tokens = inputs.q.shape[1]
        if layer_cache.state is None:
            layer_cache.state = self.zero_state(inputs.q)
        state, journal = layer_cache.begin_update(tokens)
        is_decoding = tokens == 1 and journal is None and not torch.is_grad_enabled()
        if is_decoding and self.ops.has_triton_kernels_for(inputs.q) and self.can_step():
            state = state_in_place(layer_cache)
            output = self.step(inputs, [state], sequences.token_mask, addresses=None)
        else:
            output, state = self.recur(inputs, state, sequences, journal)
        layer_cache.finish_update(state, tokens)
        return output

    def can_step(self) -> bool:
        """Tell whether `step` does all that calling the convolutions would."""
        convolutions = self.q_conv1d, self.k_conv1d, self.v_conv1d
        return all(is_plain(convolution, ShortConv) for convolution in convolutions)

    def step(
        self, inputs: KDAInputs, states: Sequence[KDAState], token_mask: Tensor | None, addresses: Tensor | None
    ) -> Tensor:
        """Do `recur` in one kernel on a GPU, for one token of each sequence. It writes over the caches' states."""
        by_sequence = [part.reshape(-1, 1, part.shape[-1]) for part in inputs]
        weights = [self.q_conv1d.weight, self.k_conv1d.weight, self.v_conv1d.weight, self.dt_bias, self.A_log]
        output, *_ = self.ops.kda_step(
            by_sequence, states, weights, self.gate_lower_bound, L2_EPS, token_mask, addresses
        )
        return output.reshape(*inputs.q.shape[:2], self.num_heads, self.head_dim)
