"""The latent mixture of experts (MoE)."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..configuration_kimi_k3 import KimiK3TextConfig
from ..internals.torch import is_hooked, own_modules
from ..weights.banks import StackedBank
from ..weights.waves import RoutedTokens, Wave
from .expert_lora import AdapterSite, ExpertAdapter, HasAdapterSites, active_adapters, check_adapter_layout
from .experts import FloatExperts, PackedExperts, matrix_shapes
from .layers import MLP, GatedActivation, RMSNorm, is_plain
from .linear import OpsModule, project, projection
from .router import Router, TokenDispatcher

GATE, UP, DOWN = "w1", "w3", "w2"  # These are the checkpoint's names for an expert's three matrices.

Adapters = Mapping[str, Sequence[ExpertAdapter]]  # The active LoRA adapters on each of those matrices.


class LatentMoE(OpsModule, HasAdapterSites):
    """Each token goes through a few of many small MLPs, which work in a narrower latent space, and a shared MLP.

    This module does not know where the experts' weights lie. It asks `experts.source`, an `ExpertSource`.
    """

    dispatcher = TokenDispatcher()

    def __init__(self, config: KimiK3TextConfig) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        latent_size = config.routed_expert_hidden_size
        shared_size = config.moe_intermediate_size * (config.num_shared_experts or 0)
        self.num_experts = config.num_experts or 0

        self.gate = Router(config)
        # A model that waits for a packed checkpoint does not build a module for each of its experts' matrices.
        awaits_packed = config.packed_format is not None and self.gate.weight.is_meta
        self.experts: FloatExperts | PackedExperts = PackedExperts(config) if awaits_packed else FloatExperts(config)
        # These have no weights. PEFT targets them for a LoRA adapter that all the experts share.
        for matrix, shape in matrix_shapes(config).items():
            self.add_module(f"layer_{matrix}", AdapterSite.for_matrices(shape, count=1))
        self.act_fn = GatedActivation(config)
        self.routed_expert_down_proj = projection(hidden_size, latent_size) if latent_size else None
        self.routed_expert_norm = (
            RMSNorm(latent_size or hidden_size, config.rms_norm_eps) if config.latent_moe_use_norm else None
        )
        self.shared_experts = MLP(config, shared_size) if shared_size else None
        self.routed_expert_up_proj = projection(latent_size, hidden_size) if latent_size else None

    def forward(self, hidden_states: Tensor, token_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Map `[batch, tokens, hidden]` to the same shape, and the router's logits `[batch * tokens, experts]`.

        Padding, where `token_mask` is false, visits no routed expert.
        """
        x = hidden_states.flatten(0, -2)
        router_logits, weights, chosen = self.gate(x)
        latents = x if self.routed_expert_down_proj is None else project(self.routed_expert_down_proj, x)
        routed, combine = self.dispatcher.dispatch(self.ops, latents, weights, chosen, token_mask, self.num_experts)

        adapters = {matrix: self.adapters(matrix) for matrix in (GATE, UP, DOWN)}
        with self.experts.source.fetch(routed, may_use_cpu=not any(adapters.values())) as delivery:
            # Experts on disk are being read while the shared ones run.
            shared = None if self.shared_experts is None else self.shared_experts(x)
            output = delivery.run(functools.partial(self.sum_experts, adapters))
        output = self.normalize(combine(output), hidden_states.dtype)
        if self.routed_expert_up_proj is not None:
            output = project(self.routed_expert_up_proj, output)
        if shared is not None:
            output = self.ops.add(output, shared)
        return output.view_as(hidden_states), router_logits

    def normalize(self, total: Tensor, dtype: torch.dtype) -> Tensor:
        """Take the experts' float32 sum through the norm, if there is one, and to the model's dtype."""
        norm = self.routed_expert_norm
        if norm is None:
            return self.ops.cast(total, dtype)
        if is_plain(norm, RMSNorm):
            return self.ops.rms_norm_as(total, norm.weight, norm.eps, dtype)
        return self.ops.cast(norm(total), dtype)

    def sum_experts(self, adapters: Adapters, routed: RoutedTokens, waves: Iterable[Wave]) -> Tensor:
        """Return `Σ weight · w2(act(w1(x), w3(x)))` over the choices in the waves, as float32 `[tokens, latent]`."""
        total = None
        for wave in waves:
            activated = self.activate(adapters, routed, wave)
            order = routed.choices.order[wave.span]
            outputs = self.multiply(DOWN, activated, None, adapters, routed, wave)
            if total is None:
                total = self.ops.sum_choices(routed.inputs, outputs, routed.weights, order)
            else:
                total = self.ops.add_choices(total, outputs, routed.weights, order)
            del outputs  # The next wave would otherwise need room beside it.
        return self.ops.float_zeros(routed.inputs) if total is None else total

    def activate(self, adapters: Adapters, routed: RoutedTokens, wave: Wave) -> Tensor:
        """Return `act(w1(x), w3(x))`, with a row for each choice of the wave."""
        token_ids = routed.choices.token_ids[wave.span]
        gates = wave.banks.get(GATE)
        ups = wave.banks.get(UP)
        # On a GPU one kernel does it all, unless something needs the values in between.
        if isinstance(gates, StackedBank) and isinstance(ups, StackedBank) and len(wave.ids):
            needs_steps = adapters[GATE] or adapters[UP] or torch.is_grad_enabled() or is_hooked(self.act_fn)
            if not needs_steps:
                limits = self.act_fn.gate_limit, self.act_fn.up_limit
                return self.ops.grouped_activation(routed.inputs, gates, ups, wave.ids, token_ids, *limits)
        gate = self.multiply(GATE, routed.inputs, token_ids, adapters, routed, wave)
        up = self.multiply(UP, routed.inputs, token_ids, adapters, routed, wave)
        return self.act_fn(gate, up)

    def multiply(
        self, matrix: str, x: Tensor, token_ids: Tensor | None, adapters: Adapters, routed: RoutedTokens, wave: Wave
    ) -> Tensor:
        """Multiply each choice's row, `x[token_ids]` or else `x`, by one matrix of its expert and by its adapters."""
        result = self.experts(matrix, x, wave, token_ids)
        for adapter in adapters[matrix]:
            result = adapter.add_to(result, x, routed.choices.expert_ids[wave.span], token_ids)
        return result

    def adapter_sites(self, matrix: str) -> tuple[nn.Module | None, nn.Module | None]:
        """Return the site for an adapter that the experts share, and the one for an adapter on each packed expert."""
        return own_modules(self)[f"layer_{matrix}"], own_modules(self.experts).get(matrix)

    def adapters(self, matrix: str) -> list[ExpertAdapter]:
        prepare = self.dispatcher.adapter_weight
        return [adapter for site in self.adapter_sites(matrix) for adapter in active_adapters(site, prepare)]

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        check_adapter_layout(state_dict, f"{prefix}experts.", isinstance(self.experts, PackedExperts))
        super()._load_from_state_dict(state_dict, prefix, *args)
