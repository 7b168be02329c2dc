"""The ops that the network calls. Each goes to a back end's kernel if one takes the call, or else to the reference.

The reference files say what each op computes, and give its shapes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..internals.torch import is_any_autocast_enabled
from ..weights.banks import Bank, FloatBank, FrozenBank, StackedBank
from ..weights.formats import Format, PackedMatrix
from . import reference, reference_dsa, reference_kda, reference_mla
from .backends import KERNEL_DTYPES, Backend, Op, logger, needs_gradients
from .cpu_backend import CpuBackend, cpu_kernels
from .gradients import ExpertProduct, Product
from .reference import RoutingRule
from .triton_backend import TritonBackend, optional_triton_backend, required_triton_backend

Operand = TypeVar("Operand", bound=Tensor | PackedMatrix)

BACKEND_NAMES = ("auto", "torch", "cpu", "triton")
MIN_CHUNKED_TOKENS = 16  # Below this, a chunked KDA kernel has no gain.
MAX_GATED_TOKENS = 16  # Above this, two separate products are worth their launches.


def choose_ops(backend: str) -> "Ops":
    """Return the ops for a value of `backend=`. This raises if a back end that is asked for by name cannot run."""
    if backend not in BACKEND_NAMES:
        raise ValueError(f"backend is {backend!r}, and must be one of {BACKEND_NAMES}")
    if backend == "torch":
        return Ops()
    gpu = None
    if backend == "auto":
        gpu = optional_triton_backend()
    elif backend == "triton":
        gpu = required_triton_backend()
    try:
        cpu_kernels()
    except Exception as error:  # A missing or changed Numba may raise anything.
        reason = f"The CPU kernels, which need Numba, cannot run ({type(error).__name__}: {error})"
        if backend == "cpu":
            raise RuntimeError(reason) from error
        logger.warning_once(f"{reason}. Using plain torch on the CPU, which is much slower.")
        return Ops(gpu=gpu)
    return Ops(CpuBackend(), gpu)


def autocast(x: Operand) -> Operand:
    """Cast an operand of a product as torch's own products would under autocast."""
    if not is_any_autocast_enabled() or not isinstance(x, Tensor) or x.dtype == torch.float64:
        return x
    if not torch.is_autocast_enabled(x.device.type):
        return x
    return x.to(torch.get_autocast_dtype(x.device.type))  # type: ignore[return-value]


def form_of(weight: Tensor | PackedMatrix) -> torch.dtype | Format:
    return weight.dtype if isinstance(weight, Tensor) else weight.format


@dataclass(frozen=True)
class Ops:
    """Every op, on up to one back end for each kind of device. `Ops()` is plain torch."""

    cpu: CpuBackend | None = None
    gpu: TritonBackend | None = None

    def choose(self, op: Op, *operands: Any) -> Op:
        """Return the function that takes this call. `Backend.kernel_for` describes the operands."""
        if operands[0].numel():
            backends: tuple[Backend | None, ...] = self.cpu, self.gpu
            for backend in backends:
                kernel = None if backend is None else backend.kernel_for(op, operands)
                if kernel is not None:
                    return kernel
        return op

    def fused_kernel(self, op: Op, *operands: Any) -> Op | None:
        """Return a GPU's kernel for a fused op. Without one, the caller runs the parts, each on its own kernel."""
        if self.gpu is None or not operands[0].is_cuda or not operands[0].numel():
            return None
        return self.gpu.kernel_for(op, operands)

    # What the back ends can do

    def backend_name(self, device: torch.device) -> str:
        """Name the back end that runs on a device."""
        if device.type == "cuda":
            return "torch" if self.gpu is None else "triton"
        return "torch" if self.cpu is None else "cpu"

    def has_cpu_kernels_for(self, *operands: object) -> bool:
        return self.cpu is not None and self.cpu.accepts(operands)

    def has_triton_kernels_for(self, x: Tensor) -> bool:
        return self.gpu is not None and self.gpu.accepts(x)

    # Products

    def linear(self, x: Tensor, weight: Tensor | PackedMatrix) -> Tensor:
        x = autocast(x)
        weight = autocast(weight)
        if needs_gradients(x, weight) and (isinstance(weight, PackedMatrix) or self.has_cpu_kernels_for(x, weight)):
            return Product.apply(x, weight, self)
        return self.choose(reference.linear, x, weight)(x, weight)

    def transposed_linear(self, grad: Tensor, weight: Tensor | PackedMatrix) -> Tensor:
        return self.choose(reference.transposed_linear, grad, weight)(grad, weight)

    def float_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.choose(reference.float_linear, x, weight)(x, weight)

    def grouped_linear(
        self, x: Tensor, bank: Bank | FrozenBank, expert_ids: Tensor, token_ids: Tensor | None
    ) -> Tensor:
        """A bank whose matrices have yet to be fetched is only for a call with gradients enabled."""
        x = autocast(x)
        if torch.is_grad_enabled() and not isinstance(bank, FloatBank):
            return ExpertProduct.apply(x, bank, expert_ids, token_ids, self)
        return self.choose(reference.grouped_linear, x, bank)(x, bank, expert_ids, token_ids)

    def grouped_activation(
        self,
        x: Tensor,
        gates: StackedBank,
        ups: StackedBank,
        expert_ids: Tensor,
        token_ids: Tensor,
        gate_limit: float | None,
        up_limit: float | None,
    ) -> Tensor:
        """This is only for a call without gradients."""
        x = autocast(x)
        chosen = self.choose(reference.grouped_activation, x, gates)
        return chosen(x, gates, ups, expert_ids, token_ids, gate_limit, up_limit)

    def transposed_grouped_linear(self, grad: Tensor, bank: Bank, expert_ids: Tensor) -> Tensor:
        return self.choose(reference.transposed_grouped_linear, grad, bank)(grad, bank, expert_ids)

    # Row by row

    def float_zeros(self, like: Tensor) -> Tensor:
        return self.choose(reference.float_zeros, like)(like)

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if x.dtype == dtype or dtype not in KERNEL_DTYPES:
            return reference.cast(x, dtype)
        return self.choose(reference.cast, x)(x, dtype)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        if a.shape != b.shape:  # Kernels do not broadcast.
            return reference.add(a, b)
        return self.choose(reference.add, a, b)(a, b)

    def join_tokens(self, parts: Sequence[Tensor]) -> Tensor:
        return self.choose(reference.join_tokens, *parts)(parts)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return self.choose(reference.sigmoid_gate, x, gate)(x, gate)

    def rms_norm(self, x: Tensor, weight: Tensor | float, eps: float) -> Tensor:
        return self.choose(reference.rms_norm, x, weight)(x, weight, eps)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return self.choose(reference.layer_norm, x, weight, bias)(x, weight, bias, eps)

    def gated_activation(self, gate: Tensor, up: Tensor, gate_limit: float | None, up_limit: float | None) -> Tensor:
        return self.choose(reference.gated_activation, gate, up)(gate, up, gate_limit, up_limit)

    def mix_residuals(self, candidates: Sequence[Tensor], norm_weight: Tensor, query: Tensor, eps: float) -> Tensor:
        chosen = self.choose(reference.mix_residuals, *candidates, norm_weight, query)
        return chosen(candidates, norm_weight, query, eps)

    # Routing

    def route(self, logits: Tensor, bias: Tensor, rule: RoutingRule) -> tuple[Tensor, Tensor]:
        return self.choose(reference.route, logits, bias)(logits, bias, rule)

    def sort_choices(self, chosen: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
        return self.choose(reference.sort_choices, chosen)(chosen, num_experts)

    def add_choices(self, total: Tensor, outputs: Tensor, weights: Tensor, order: Tensor) -> Tensor:
        return self.choose(reference.add_choices, total, outputs, weights)(total, outputs, weights, order)

    # Fused ops

    def gated_linear(
        self,
        x: Tensor,
        gate: Tensor | PackedMatrix,
        up: Tensor | PackedMatrix,
        gate_limit: float | None,
        up_limit: float | None,
    ) -> Tensor:
        x = autocast(x)
        gate = autocast(gate)
        up = autocast(up)
        if x.numel() <= MAX_GATED_TOKENS * x.shape[-1] and form_of(gate) is form_of(up):
            kernel = self.fused_kernel(reference.gated_linear, x, gate, up)
            if kernel is not None:
                return kernel(x, gate, up, gate_limit, up_limit)
        return self.gated_activation(self.linear(x, gate), self.linear(x, up), gate_limit, up_limit)

    def rms_norm_as(self, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        kernel = self.fused_kernel(reference.rms_norm_as, x, weight)
        if kernel is not None:
            return kernel(x, weight, eps, dtype)
        return self.cast(self.rms_norm(x, weight, eps), dtype)

    def read_residuals(
        self,
        candidates: Sequence[Tensor],
        update: Tensor | None,
        norm_weight: Tensor,
        query: Tensor,
        eps: float,
        output_weight: Tensor,
        output_eps: float,
    ) -> tuple[Tensor, Tensor]:
        kernel = self.fused_kernel(reference.read_residuals, *candidates, update, norm_weight, query, output_weight)
        if kernel is not None:
            return kernel(candidates, update, norm_weight, query, eps, output_weight, output_eps)
        *blocks, running_sum = candidates
        if update is not None:
            running_sum = self.add(running_sum, update)
        mixed = self.mix_residuals([*blocks, running_sum], norm_weight, query, eps)
        return self.rms_norm(mixed, output_weight, output_eps), running_sum

    def sum_choices(self, inputs: Tensor, outputs: Tensor, weights: Tensor, order: Tensor) -> Tensor:
        kernel = self.fused_kernel(reference.sum_choices, inputs, outputs, weights)
        if kernel is not None:
            return kernel(inputs, outputs, weights, order)
        return self.add_choices(self.float_zeros(inputs), outputs, weights, order)

    # KDA

    def short_conv(
        self, x: Tensor, weight: Tensor, history: Tensor, token_mask: Tensor | None, starts: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return self.choose(reference_kda.short_conv, x, weight, history)(x, weight, history, token_mask, starts)

    def delta_gates(
        self,
        z: Tensor,
        b: Tensor,
        dt_bias: Tensor,
        A_log: Tensor,
        lower_bound: float | None,
        token_mask: Tensor | None,
        starts: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        chosen = self.choose(reference_kda.delta_gates, z, b, dt_bias, A_log)
        return chosen(z, b, dt_bias, A_log, lower_bound, token_mask, starts)

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor, may_round: bool = False
    ) -> tuple[Tensor, Tensor]:
        """With `may_round`, a GPU's kernel may round q, k and v to bf16."""
        operands = q, k, v, decay, beta, state
        if may_round and q.is_cuda and q.shape[1] >= MIN_CHUNKED_TOKENS:
            return self.choose(reference_kda.rounded_delta_rule, *operands)(*operands)
        return self.choose(reference_kda.delta_rule, *operands)(*operands)

    def kda_step(
        self,
        inputs: Sequence[Tensor],
        states: Sequence[Sequence[Tensor]],
        weights: Sequence[Tensor],
        lower_bound: float | None,
        eps: float,
        token_mask: Tensor | None,
        addresses: Tensor | None,
    ) -> tuple[Tensor, ...]:
        chosen = self.choose(reference_kda.kda_step, *inputs, *weights)
        return chosen(inputs, states, weights, lower_bound, eps, token_mask, addresses)

    # MLA

    def write_last(self, target: Tensor, parts: Sequence[Tensor]) -> None:
        self.choose(reference_mla.write_last, target, *parts)(target, parts)

    def absorb_query(self, query: Tensor, weight: Tensor | PackedMatrix, nope_dim: int) -> Tensor:
        query = autocast(query)
        return self.choose(reference_mla.absorb_query, query, weight)(query, weight, nope_dim)

    def expand_values(self, mixed: Tensor, weight: Tensor | PackedMatrix, nope_dim: int) -> Tensor:
        mixed = autocast(mixed)
        return self.choose(reference_mla.expand_values, mixed, weight)(mixed, weight, nope_dim)

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor | int,
        key_mask: Tensor | None,
        first_keys: Tensor | None,
        scale: float,
    ) -> Tensor:
        if torch.is_autocast_enabled("cpu"):  # Only torch's own attention follows autocast.
            return reference_mla.attention(query, key, value, key_mask, first_keys, scale)
        return self.choose(reference_mla.attention, query, key, value)(query, key, value, key_mask, first_keys, scale)

    def attend_to_block(
        self,
        query: Tensor,
        own_key: Tensor,
        shared_key: Tensor,
        value: Tensor,
        running: reference_mla.RunningAttention,
        key_mask: Tensor | None,
        first_keys: Tensor | None,
        first_query: int,
        scale: float,
    ) -> None:
        operands = query, own_key, shared_key, value, *running
        self.choose(reference_mla.attend_to_block, *operands)(*operands, key_mask, first_keys, first_query, scale)

    def attend_to_latents(
        self,
        query: Tensor,
        latent: Tensor,
        shared_key: Tensor,
        caches: Sequence[Tensor],
        key_mask: Tensor | None,
        scale: float,
        addresses: Tensor | None,
    ) -> tuple[Tensor, ...]:
        chosen = self.choose(reference_mla.attend_to_latents, query, latent, shared_key)
        return chosen(query, latent, shared_key, caches, key_mask, scale, addresses)

    # Sparse attention

    def pick_keys(
        self,
        index_query: Tensor,
        head_weights: Tensor,
        index_keys: Tensor,
        key_mask: Tensor | None,
        first_keys: Tensor | None,
        top_k: int,
    ) -> Tensor:
        operands = index_query, head_weights, index_keys
        return self.choose(reference_dsa.pick_keys, *operands)(*operands, key_mask, first_keys, top_k)

    def attend_to_picks(self, query: Tensor, latents: Tensor, picks: Tensor, rank: int, scale: float) -> Tensor:
        return self.choose(reference_dsa.attend_to_picks, query, latents)(query, latents, picks, rank, scale)

    def attend_to_picked_latents(
        self,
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
        chosen = self.choose(reference_dsa.attend_to_picked_latents, query, index_query, head_weights, *new_parts)
        return chosen(query, index_query, head_weights, new_parts, caches, key_mask, top_k, scale, max_keys, addresses)

    # Checksums

    def block_checksums(self, blocks: Tensor, keys: Tensor) -> Tensor:
        return self.choose(reference.block_checksums, blocks)(blocks, keys)
