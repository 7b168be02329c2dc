"""MXFP4 experts that lie on disk: reading those that a layer needs, and keeping some."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from .direct_reads import Shard
from .expert_policy import LayerShares
from .formats import MatrixBank
from .slots import Block, Extent, Ring, Slot, Stream
from .waves import Wave, wave_length


def newest_first(distinct: Tensor, counts: Tensor, order: Tensor, weights: Tensor) -> list[int]:
    """The next token is likeliest to choose what the last ones chose, and of those what they gave most weight."""
    latest = order[counts.cumsum(0) - 1]
    worth = latest // weights.shape[-1] + weights.detach().flatten()[latest].double().sigmoid()
    return distinct[worth.argsort(descending=True)].tolist()


class ExpertCache:
    """The slots that all layers on disk share."""

    def __init__(self, ring: Ring, layers: int, total: int, slot_size: int) -> None:
        self.ring, self.total, self.slot_size = ring, total, slot_size
        self.shares = LayerShares(layers, 0, functools.partial(Slot, slot_size))
        self.needed = self.found = 0

    def resize(self, room: int) -> None:
        """Slots take memory when they are first filled, and give it back when they are dropped."""
        self.shares.resize(max(0, min(self.total, room // self.slot_size)))

    def count(self, needed: int, found: int) -> None:
        self.needed, self.found = self.needed + needed, self.found + found


class DiskExperts:
    """One layer's. `banks` map the same bytes and give their places, and `shards` has the files of their buffers."""

    def __init__(
        self, cache: ExpertCache, layer: int, banks: Mapping[str, MatrixBank], shards: Mapping[str, Sequence[Shard]]
    ) -> None:
        self.cache, self.layer, self.banks, self.files = cache, layer, dict(banks), shards
        self.sizes = {name: [part.nbytes for part in bank.matrix(0)[1:]] for name, bank in banks.items()}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # a pickle has the banks' bytes

    def __deepcopy__(self, memo: dict[int, object]) -> "DiskExperts":
        return self

    def extents(self, expert: int, matrices: Iterable[str] | None = None) -> list[Extent]:
        """The codes and the scales of each matrix in turn."""
        return [
            Extent(self.files[name][buffer], start, size)
            for name in matrices or self.banks
            for (buffer, start), size in zip(self.banks[name].places[expert].tolist(), self.sizes[name], strict=True)
        ]

    def keep(self, newest_first: Sequence[int]) -> None:
        self.cache.shares.visit(self.layer, newest_first)

    def stream(self, experts: Sequence[int], matrices: Sequence[str]) -> Stream:
        """An expert that is kept is read whole, and of the others only these matrices."""
        homes = self.cache.shares.kept[self.layer]
        blocks = (Block(self.extents(x, None if x in homes else matrices), homes.get(x)) for x in experts)
        return Stream(self.cache.ring, blocks)

    def bank_in(self, slots: Sequence[Slot], matrix: str) -> MatrixBank:
        """Of just these slots' experts, in their order."""
        first = 2 * list(self.banks).index(matrix)
        offsets = [slot.offsets[first : first + 2] if len(slot.offsets) > 2 else slot.offsets for slot in slots]
        places = np.array([[(index, at) for at in pair] for index, pair in enumerate(offsets)], dtype=np.int64)
        return MatrixBank(self.banks[matrix].shape, [x.memory for x in slots if x.memory is not None], places)

    def arrivals(self, distinct: Tensor, counts: Tensor, matrices: Sequence[str], most_rows: int) -> Iterator[Wave]:
        """Reading starts at once. Experts come in order, whatever is cached, so the sums are a resident layer's."""
        stream, bounds = self.stream(distinct.tolist(), matrices), [0, *counts.cumsum(0).tolist()]
        ranks = torch.arange(len(distinct), device=distinct.device).repeat_interleave(counts)

        def waves() -> Iterator[Wave]:
            first = 0
            while first < len(distinct):
                slots = stream.take(wave_length(bounds, bounds[first], most_rows))
                span = slice(bounds[first], bounds[first + len(slots)])
                yield Wave(span, ranks[span] - first, {matrix: self.bank_in(slots, matrix) for matrix in matrices})
                first += len(slots)
            if "w1" in matrices:
                self.cache.count(len(distinct), stream.found)

        return waves()


class DiskBank:
    """One matrix of a layer's experts, for a pass with gradients. Each product, forwards or backwards, reads it."""

    def __init__(self, source: DiskExperts, matrix: str) -> None:
        self.source, self.matrix = source, matrix

    def apply(self, product: Callable[[MatrixBank, slice | Tensor, Tensor], Tensor], ids: Tensor) -> Tensor:
        with self.source.cache.ring.reader.turn():
            distinct, counts = ids.unique_consecutive(return_counts=True)
            waves = self.source.arrivals(distinct, counts, [self.matrix], len(ids))
            return torch.cat([product(wave.banks[self.matrix], wave.span, wave.ids) for wave in waves])
