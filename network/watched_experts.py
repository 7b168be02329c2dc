"""The MoE's slow path, which calls each chosen expert and each of its matrices as a module, so that hooks fire."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..internals import peft
from ..internals.torch import forward_hooks, is_hooked, own_modules
from ..ops.backends import logger
from ..weights.waves import RoutedTokens, Wave
from .expert_lora import AdapterSite, Compute, ExpertAdapter, wrapped_site
from .expert_modules import Activation, apply_mlp
from .experts import FloatExperts, PackedExperts

Adapters = Mapping[str, Sequence[ExpertAdapter]]  # The active LoRA adapters on "w1", "w2" and "w3".
Sites = Mapping[str, Sequence[nn.Module]]  # The hooked `AdapterSite`s that stand for each of those matrices.


def hooked_sites(sites: Sequence[nn.Module | None]) -> list[nn.Module]:
    """Pick out the hooked ones among some sites, which PEFT may have wrapped."""
    found: list[nn.Module] = []
    for site in sites:
        if site is not None and not isinstance(site, AdapterSite):
            if forward_hooks(site):
                logger.warning_once("PEFT's wrapper around the routed experts is never called. Hook experts[i] instead")
            site = wrapped_site(site)
        if site is not None and is_hooked(site):
            found.append(site)
    return found


def has_hooked_expert(experts: FloatExperts | PackedExperts) -> bool:
    for name, expert in own_modules(experts).items():
        if name.isdecimal() and expert is not None and any(map(is_hooked, (expert, *expert.children()))):
            return True
    return False


@dataclass
class WatchedWave:
    """One wave of a layer's choices, taken an expert at a time."""

    experts: FloatExperts | PackedExperts
    act_fn: Activation
    adapters: Adapters
    sites: Sites
    routed: RoutedTokens
    wave: Wave

    def __post_init__(self) -> None:
        self.expert_ids = self.routed.choices.expert_ids[self.wave.span]
        self.token_ids = self.routed.choices.token_ids[self.wave.span]

    def run(self) -> Tensor:
        """Return the experts' outputs, with a row for each choice."""
        outputs = []
        for expert_id, rows in self.rows_of_each_expert():
            multiply = functools.partial(self.multiply, expert_id, rows)
            x = self.routed.inputs.index_select(0, self.token_ids[rows])
            outputs.append(self.experts[expert_id](x, compute=functools.partial(apply_mlp, multiply, self.act_fn)))
        return torch.cat(outputs)

    def rows_of_each_expert(self) -> list[tuple[int, slice]]:
        expert_ids, counts = self.expert_ids.unique_consecutive(return_counts=True)
        bounds = itertools.pairwise(itertools.accumulate(counts.tolist(), initial=0))
        rows = {expert_id: slice(*own) for expert_id, own in zip(expert_ids.tolist(), bounds, strict=True)}
        # DDP and FSDP need the same parameters to get gradients on every rank, so idle experts get no rows.
        if isinstance(self.experts, FloatExperts) and torch.is_grad_enabled():
            return [(expert_id, rows.get(expert_id, slice(0))) for expert_id in range(len(self.experts))]
        return list(rows.items())

    def multiply(self, expert_id: int, rows: slice, matrix: str, x: Tensor) -> Tensor:
        """Multiply by one matrix of one expert, through each module that stands for it, and add the adapters."""
        product: Compute = functools.partial(self.call_matrix, self.experts[expert_id][matrix], rows, matrix)  # type: ignore[index]
        for site in self.sites[matrix]:
            product = functools.partial(site, compute=product)
        result = product(x)
        for adapter in self.adapters[matrix]:
            result = adapter.add_to(result, x, self.expert_ids[rows], None)
        return result

    def call_matrix(self, module: nn.Module, rows: slice, matrix: str, x: Tensor) -> Tensor:
        if isinstance(self.experts, PackedExperts):
            wave = Wave(rows, self.wave.ids[rows], self.wave.banks)
            return module(x, compute=lambda x: self.experts(matrix, x, wave))
        names = peft.requested_adapters(module)
        if not names:
            return module(x)
        # PEFT has a name for each row of the batch, and this expert has only some tokens of each.
        tokens_per_row = len(self.routed.inputs) // len(names)
        own_names = [names[token // tokens_per_row] for token in self.token_ids[rows].tolist()]
        return peft.call_with_adapters(module, x, own_names)
