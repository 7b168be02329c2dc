"""A layer's choices as the host knows them, and the parts of them that it hands to a GPU or to the CPU."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from ..weights.banks import StackedBank
from ..weights.waves import Choices, RoutedTokens, Wave
from .gpu_slots import Slots

GPU_WAVE_VALUES = 1 << 26  # A wave's input has up to this many values.


def moved(routed: RoutedTokens, device: torch.device) -> RoutedTokens:
    """Start to copy the tokens and their choices from a GPU. The host must wait for that GPU before it reads them."""
    choices = Choices(*(part.to(device, non_blocking=True) for part in routed.choices))
    inputs = routed.inputs.to(device, non_blocking=True)
    return RoutedTokens(inputs, routed.weights.to(device, non_blocking=True), choices)


def uploaded(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to a GPU without waiting. From pageable memory, a copy could wait for all that is queued there."""
    return tensor.pin_memory().to(device, non_blocking=True)


class ChoiceIndex:
    """Where each expert's choices lie among the sorted `expert_ids`, which are on the host."""

    def __init__(self, expert_ids: Tensor) -> None:
        experts, starts, counts = np.unique(expert_ids.numpy(), return_index=True, return_counts=True)
        self.starts: dict[int, int] = dict(zip(experts.tolist(), starts.tolist(), strict=True))
        self.rows: dict[int, int] = dict(zip(experts.tolist(), counts.tolist(), strict=True))

    def span(self, experts: Iterable[int]) -> np.ndarray:
        """Return the indices of these experts' choices, in order."""
        ranges = [self.starts[expert] + np.arange(self.rows[expert]) for expert in sorted(experts)]
        return np.concatenate(ranges)

    def waves(self, slots: Slots, places: Mapping[int, int], max_rows: int) -> Iterator[Wave[StackedBank]]:
        """Give the choices of the experts that are in `slots`, where `places` has each one's slot."""
        if not places:
            return
        experts = sorted(places)
        slot_of_choice = np.repeat([places[expert] for expert in experts], [self.rows[expert] for expert in experts])
        indices = uploaded(torch.from_numpy(np.stack([self.span(experts), slot_of_choice])), slots.memory.device)
        for span, ids in indices.split(max_rows, dim=1):
            yield Wave(span, ids, slots.banks)

    def share(self, routed: RoutedTokens, experts: Iterable[int]) -> tuple[Tensor, RoutedTokens]:
        """Return the ids of the tokens that chose these experts, and just those tokens with just those choices."""
        choices = routed.choices.select(torch.from_numpy(self.span(experts)))
        tokens, token_ids = choices.token_ids.unique(return_inverse=True)
        top_k = routed.weights.shape[-1]
        renumbered = Choices(choices.expert_ids, token_ids * top_k + choices.order % top_k, token_ids)
        return tokens, RoutedTokens(routed.inputs[tokens], routed.weights[tokens], renumbered)
