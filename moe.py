"""The latent mixture of experts."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .adapters import AdapterSite, HasSites, LowRank, adapt, check_layout, low_ranks
from .configuration_kimi_k3 import KimiK3TextConfig
from .expert_parallel import Exchange, ExpertGroup
from .expert_store import FloatExperts, PackedExperts, matrix_shapes
from .formats import StackedBank
from .gpu_experts import FetchedBank
from .graphs import outside_graphs
from .layers import MLP, GatedActivation, OpsModule, RMSNorm, is_hooked, project, projection
from .ops import Ops
from .ops_reference import RoutingRule
from .waves import Wave

MATRICES = ("w1", "w3", "w2")


class Router(OpsModule):
    e_score_correction_bias: Tensor

    def __init__(self, config: KimiK3TextConfig) -> None:
        super().__init__()
        experts = config.num_experts or 0
        self.top_k = config.num_experts_per_token
        self.groups = config.num_expert_group
        self.kept_groups = config.topk_group
        self.softmax = config.moe_router_activation_func == "softmax"
        self.renormalize, self.scale = config.moe_renormalize and self.top_k > 1, config.routed_scaling_factor
        self.weight = nn.Parameter(torch.empty(experts, config.hidden_size))
        self.register_buffer("e_score_correction_bias", torch.zeros(experts, dtype=torch.float32))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For `[tokens, hidden]`: the float32 logits, the chosen experts' weights, and their indices."""
        logits = self.ops.float_linear(x, self.weight)
        rule = RoutingRule(self.top_k, self.groups, self.kept_groups, self.softmax, self.renormalize, self.scale)
        return logits, *self.ops.route(logits, self.e_score_correction_bias, rule)


class LatentMoE(OpsModule, HasSites):
    ranks: ExpertGroup | None = None

    def __init__(self, config: KimiK3TextConfig) -> None:
        super().__init__()
        hidden, latent = config.hidden_size, config.routed_expert_hidden_size
        self.gate, self.num_experts = Router(config), config.num_experts or 0
        # A model that waits for a packed checkpoint does not build a module for each of its experts' matrices.
        awaits_packed = config.packed_format is not None and self.gate.weight.is_meta
        self.experts: FloatExperts | PackedExperts = PackedExperts(config) if awaits_packed else FloatExperts(config)
        for matrix, shape in matrix_shapes(config).items():
            self.add_module(f"layer_{matrix}", AdapterSite.of(shape, 1))
        self.act_fn = GatedActivation(config)
        self.routed_expert_down_proj = projection(hidden, latent) if latent else None
        self.routed_expert_norm = RMSNorm(latent or hidden, config.rms_norm_eps) if config.latent_moe_use_norm else None
        shared_width = config.moe_intermediate_size * (config.num_shared_experts or 0)
        self.shared_experts = MLP(config, shared_width) if shared_width else None
        self.routed_expert_up_proj = projection(latent, hidden) if latent else None

    def forward(self, x: Tensor, real: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The output, and the router's logits `[batch * tokens, experts]`. Padding visits no expert."""
        tokens = x.flatten(0, -2)
        logits, weights, chosen = self.gate(tokens)
        latents = tokens if self.routed_expert_down_proj is None else project(self.routed_expert_down_proj, tokens)
        exchange = self.ranks and Exchange(self.ranks, tokens)
        wanted = None if real is None else real.reshape(-1, 1).expand_as(chosen)
        if exchange:
            latents, weights, chosen, wanted, zero = exchange.gather(latents, weights, chosen, real, self.num_experts)
        choices = self.sorted_choices(chosen, wanted)
        with self.resident_or_read(latents, weights, choices) as waves:
            shared = None if self.shared_experts is None else self.shared_experts(tokens)  # while experts are read
            if waves is None:
                output = outside_graphs(self.fetched, latents, weights, *choices)
            else:
                output = self.routed(latents, weights, choices, waves)
        output = exchange.reduce(output, zero) if exchange else output
        if self.routed_expert_norm is not None:
            output = self.routed_expert_norm(output)
        output = self.ops.cast(output, x.dtype)
        if self.routed_expert_up_proj is not None:
            output = project(self.routed_expert_up_proj, output)
        if shared is not None:
            output = self.ops.add(output, shared)
        return output.view_as(x), logits

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        check_layout(state_dict, f"{prefix}experts.", isinstance(self.experts, PackedExperts))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def sorted_choices(self, chosen: Tensor, wanted: Tensor | None) -> Sequence[Tensor]:
        choices = self.ops.sort_choices(chosen, self.num_experts)
        if wanted is None:
            return choices
        kept = wanted.flatten()[choices[1]]
        return [column[kept] for column in choices]

    def resident_or_read(self, x: Tensor, weights: Tensor, choices: Sequence[Tensor]) -> AbstractContextManager[Any]:
        """Gives the waves, or None if a card first has to tell the host which experts it needs."""
        if (on_gpu := self.experts.on_gpu) is None:
            return self.experts.waves(choices[0], choices[1], weights, x.shape[-1])
        if on_gpu.is_resident or not len(choices[0]):
            return nullcontext(on_gpu.resident_waves(choices[0], x.shape[-1]))
        if torch.is_grad_enabled():
            return nullcontext([Wave(slice(None), choices[0], {x: FetchedBank(self.experts, x) for x in MATRICES})])
        return nullcontext()

    @torch.compiler.disable
    def fetched(self, x: Tensor, weights: Tensor, *choices: Tensor) -> Tensor:
        """The card works on the experts that it has or is sent, while the CPU computes the others."""
        on_gpu: Any = self.experts.on_gpu
        ids, card = choices[0].cpu(), on_gpu.card
        with card.lock:
            card.speeds = card.speeds or on_gpu.measure(x, Ops(self.ops.backend))
            errands = on_gpu.plan(ids, len(x), may_compute=not any(map(self.adapters, MATRICES)))
            host = [part.cpu() for part in (x, weights, *choices[1:])] if errands.computed else []  # before it is busy
            with closing(on_gpu.waves(ids, errands)) as waves:
                total = self.routed(x, weights, choices, waves)
        if not errands.computed:
            return total
        is_computed = torch.isin(ids, torch.tensor(errands.computed, device="cpu"))
        own = [column[is_computed] for column in (ids, *host[2:])]
        with self.experts.waves(own[0], own[1], host[1], x.shape[-1]) as waves:
            return total + self.routed(host[0], host[1], own, waves).to(total.device)

    def sites(self, matrix: str) -> tuple[nn.Module | None, ...]:
        """For an adapter that the experts share, and for one on each. Float experts have projections for that."""
        return self._modules[f"layer_{matrix}"], self.experts._modules.get(matrix)

    def adapters(self, matrix: str) -> list[LowRank]:
        prepare = self.ranks.shared_weight if self.ranks else None
        return [adapter for site in self.sites(matrix) for adapter in low_ranks(site, prepare)]

    def routed(self, x: Tensor, weights: Tensor, choices: Sequence[Tensor], waves: Iterable[Wave]) -> Tensor:
        """Run each expert once over its rows, and sum the results in float32."""
        total, adapters = self.ops.float_zeros(x), {name: self.adapters(name) for name in MATRICES}
        may_fuse = not (adapters["w1"] or adapters["w3"] or torch.is_grad_enabled())

        def product(matrix: str, inputs: Tensor, wave: Wave, sources: Tensor | None = None) -> Tensor:
            result = self.experts(matrix, inputs, wave, sources)
            for adapter in adapters[matrix]:
                result = adapt(result, inputs, choices[0][wave.span], sources, adapter)
            return result

        for wave in waves:
            order, tokens = choices[1][wave.span], choices[2][wave.span]
            if (
                may_fuse
                and isinstance(gates := wave.banks.get("w1"), StackedBank)
                and len(wave.ids)
                and not is_hooked(self.act_fn)
            ):
                limits = self.act_fn.gate_limit, self.act_fn.up_limit
                inner = self.ops.grouped_activation(x, gates, wave.banks["w3"], wave.ids, tokens, *limits)
            else:
                inner = self.act_fn(product("w1", x, wave, tokens), product("w3", x, wave, tokens))
            total = self.ops.add_choices(total, product("w2", inner, wave), weights, order)
        return total
