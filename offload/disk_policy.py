"""Which experts on disk are kept in the host's memory.

A token goes through every layer in turn, so one LRU order over all layers would drop each expert just before it is
needed again. Here each layer has its own quota of slots and its own order. An expert that the layer needs now is never
dropped for another, which keeps a quota useful even when it is smaller than what one token or one prompt chooses.
"""

import sys
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from .budget import share_slots

SlotT = TypeVar("SlotT")


class LayerQuotas(Generic[SlotT]):
    """Assigns up to `capacity` slots to experts. It reads nothing: a slot itself knows whether it must be filled."""

    def __init__(self, num_layers: int, capacity: int, new_slot: Callable[[], SlotT]) -> None:
        self.capacity = capacity
        self.new_slot = new_slot
        # Each layer has its experts' slots by expert id, in order from the least recently used.
        self.kept: list[dict[int, SlotT]] = [{} for _ in range(num_layers)]
        self.expert_counts = [sys.maxsize] * num_layers
        self.shares = share_slots(self.expert_counts, capacity)

    def set_num_experts(self, layer: int, num_experts: int) -> None:
        """Give a layer no more slots than it has experts. The other layers get those that it could not use."""
        self.expert_counts[layer] = num_experts
        self.shares = share_slots(self.expert_counts, self.capacity)

    def quota(self, layer: int) -> int:
        """Return a layer's number of slots. Among layers of the same size, the last may get one more."""
        return self.shares[layer]

    def resize(self, capacity: int) -> None:
        """Change the capacity. A layer that is then over its quota drops its least recently used experts."""
        if capacity != self.capacity:
            self.shares = share_slots(self.expert_counts, capacity)
            self.capacity = capacity
        for layer, kept in enumerate(self.kept):
            while len(kept) > self.quota(layer):
                oldest = next(iter(kept))
                del kept[oldest]

    def visit(self, layer: int, expert_ids: Iterable[int]) -> dict[int, SlotT]:
        """Give slots to the experts that a layer needs now, as far as they fit, and return all the layer's slots.

        The first of `expert_ids` have the first claim, and count as the most recently used.
        """
        kept = self.kept[layer]
        needed = dict.fromkeys(expert_ids)
        evictable = (expert for expert in list(kept) if expert not in needed)
        missing = [expert for expert in needed if expert not in kept]
        for expert in missing:
            if len(kept) < self.quota(layer):
                kept[expert] = self.new_slot()
                continue
            evicted = next(evictable, None)
            if evicted is not None:
                kept[expert] = kept.pop(evicted)

        for expert in reversed(needed):
            if expert in kept:
                kept[expert] = kept.pop(expert)  # This moves it to the end of the order.
        return kept
