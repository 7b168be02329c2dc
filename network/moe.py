"""The latent mixture of experts (MoE)."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..configuration_kimi_k3 import KimiK3TextConfig
from ..internals.torch import is_hooked, own_modules
from ..weights.banks import StackedBank
from ..weights.waves import RoutedTokens, Wave
from .expert_lora import AdapterSite, ExpertAdapter, HasAdapterSites, active_adapters, check_adapter_layout
from .expert_modules import DOWN, GATE, UP
from .experts import FloatExperts, PackedExperts, matrix_shapes
from .layers import MLP, GatedActivation, RMSNorm, is_plain
from .linear import OpsModule, project, projection
from .router import Router, Routing, TokenDispatcher
from .watched_experts import Adapters, Sites, WatchedWave, has_hooked_expert, hooked_sites


class LatentMoE(OpsModule, HasAdapterSites):
    """Each token goes through a few of many small MLPs, which work in a narrower latent space, and a shared MLP.

    This module does not know where the experts' weights lie. It asks `experts.source`, an `ExpertSource`.
    """

    dispatcher = TokenDispatcher()

    def __init__(self, config: KimiK3TextConfig, num_experts: int) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        latent_size = config.routed_expert_hidden_size
        shared_size = config.moe_intermediate_size * (config.num_shared_experts or 0)
        self.num_experts = num_experts

        self.gate = Router(config, num_experts)
        # A model that waits for a packed checkpoint does not build a module for each of its experts' matrices.
        awaits_packed = config.packed_format is not None and self.gate.weight.is_meta
        experts_class = PackedExperts if awaits_packed else FloatExperts
        self.experts: FloatExperts | PackedExperts = experts_class(config, num_experts)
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

    def forward(self, hidden_states: Tensor, token_mask: Tensor | None = None) -> tuple[Tensor, Routing]:
        """Map `[batch, tokens, hidden]` to the same shape, and the routing of the `batch * tokens` tokens.

        Padding, where `token_mask` is false, visits no routed expert. The projections see the batch's own shape, since
        PEFT may give each row another adapter.
        """
        routing = self.gate(hidden_states.flatten(0, -2))
        _, weights, chosen = routing
        latents = hidden_states
        if self.routed_expert_down_proj is not None:
            latents = project(self.routed_expert_down_proj, hidden_states)
        routed, combine = self.dispatcher.dispatch(
            self.ops, latents.flatten(0, -2), weights, chosen, token_mask, self.num_experts
        )

        adapters = {matrix: self.adapters(matrix) for matrix in (GATE, UP, DOWN)}
        watchers = self.find_watchers()
        with self.experts.source.fetch(routed, may_use_cpu=watchers is None and not any(adapters.values())) as delivery:
            # Experts on disk are being read while the shared ones run.
            shared = None if self.shared_experts is None else self.shared_experts(hidden_states)
            output = delivery.run(functools.partial(self.sum_experts, adapters, watchers))
        output = self.normalize(combine(output).view(latents.shape), hidden_states.dtype)
        if self.routed_expert_up_proj is not None:
            output = project(self.routed_expert_up_proj, output)
        if shared is not None:
            output = self.ops.add(output, shared)
        return output, Routing(*routing)

    def find_watchers(self) -> Sites | None:
        """Return the hooked sites if these or any expert have a hook, and otherwise None."""
        sites = {matrix: hooked_sites(self.adapter_sites(matrix)) for matrix in (GATE, UP, DOWN)}
        return sites if any(sites.values()) or has_hooked_expert(self.experts) else None

    def normalize(self, total: Tensor, dtype: torch.dtype) -> Tensor:
        """Take the experts' float32 sum through the norm, if there is one, and to the model's dtype."""
        norm = self.routed_expert_norm
        if norm is None:
            return self.ops.cast(total, dtype)
        if is_plain(norm, RMSNorm):
            return self.ops.rms_norm_as(total, norm.weight, norm.eps, dtype)
        return self.ops.cast(norm(total), dtype)

    def sum_experts(
        self, adapters: Adapters, watchers: Sites | None, routed: RoutedTokens, waves: Iterable[Wave]
    ) -> Tensor:
        """Return `Σ weight · w2(act(w1(x), w3(x)))` over the choices in the waves, as float32 `[tokens, latent]`."""
        total = None
        for wave in waves:
            if watchers is not None and len(wave.ids):
                outputs = WatchedWave(self.experts, self.act_fn, adapters, watchers, routed, wave).run()
            else:
                outputs = self.multiply(DOWN, self.activate(adapters, routed, wave), None, adapters, routed, wave)
            order = routed.choices.order[wave.span]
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
