"""Which experts stay in memory.

A token scans every layer in turn, so one LRU order over all layers drops each expert just before it is needed again.
Here each layer has its own share and order. An expert that the layer needs now is never dropped for another, which is
what keeps a share useful when it is smaller than a token's choices or a prompt's.
"""

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

Slot = TypeVar("Slot")


class LayerQuotas(Generic[Slot]):
    def __init__(self, layers: int, capacity: int, new_home: Callable[[], Slot]) -> None:
        self.capacity, self.new_home = capacity, new_home
        self.kept: list[dict[int, Slot]] = [{} for _ in range(layers)]  # from the least recently used

    def share(self, layer: int) -> int:
        return (self.capacity + layer) // len(self.kept)

    def resize(self, capacity: int) -> None:
        self.capacity = capacity
        for layer, kept in enumerate(self.kept):
            while len(kept) > self.share(layer):
                del kept[next(iter(kept))]

    def visit(self, layer: int, needed: Iterable[int]) -> dict[int, Slot]:
        """The homes of the layer's experts, once these are kept as far as they fit. The first count as the newest."""
        kept, wanted = self.kept[layer], dict.fromkeys(needed)
        victims = (expert for expert in list(kept) if expert not in wanted)
        for expert in [expert for expert in wanted if expert not in kept]:
            if len(kept) < self.share(layer):
                kept[expert] = self.new_home()
            elif (victim := next(victims, None)) is not None:
                kept[expert] = kept.pop(victim)
        for expert in reversed(wanted):
            if expert in kept:
                kept[expert] = kept.pop(expert)
        return kept
