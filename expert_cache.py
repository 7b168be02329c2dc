"""MXFP4 experts that lie on disk: reading those that a layer needs, and keeping some."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from .direct_reads import Shard
from .expert_policy import LayerShares
from .formats import MXFP4, MatrixBank, PackedMatrix
from .slots import Block, Extent, Ring, Slot, Stream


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
        self.cache, self.layer, self.banks, self.files = cache, layer, dict(banks), list(shards.values())
        self.sizes = [[part.nbytes for part in bank[0][1:]] for bank in banks.values()]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # a pickle has the banks' bytes

    def __deepcopy__(self, memo: dict[int, object]) -> "DiskExperts":
        return self

    def extents(self, expert: int) -> list[Extent]:
        """The codes and the scales of each matrix in turn."""
        return [
            Extent(files[buffer], start, size)
            for bank, files, sizes in zip(self.banks.values(), self.files, self.sizes, strict=True)
            for (buffer, start), size in zip(bank.places[expert].tolist(), sizes, strict=True)
        ]

    def stream(self, experts: Sequence[int], newest_first: Sequence[int] = ()) -> Stream:
        homes = self.cache.shares.visit(self.layer, newest_first)
        return Stream(self.cache.ring, [Block(self.extents(expert), homes.get(expert)) for expert in experts])

    def banks_in(self, slots: Sequence[Slot], experts: Sequence[int]) -> dict[str, MatrixBank]:
        """Banks of just these experts, in this order."""
        places = np.empty((len(slots), len(self.banks), 2, 2), dtype=np.int64)
        places[..., 0] = np.arange(len(slots)).reshape(-1, 1, 1)
        places[..., 1] = np.reshape([slot.offsets for slot in slots], places.shape[:-1])
        buffers = [slot.memory for slot in slots if slot.memory is not None]
        return {
            matrix: SlotBank(bank.shape, buffers, places[:, index], Rereader(self, matrix, experts))
            for index, (matrix, bank) in enumerate(self.banks.items())
        }


class Rereader:
    """Gives the backward pass the matrices of a wave, whose slots have since been used for others."""

    def __init__(self, source: DiskExperts, matrix: str, experts: Sequence[int]) -> None:
        self.source, self.matrix, self.experts = source, matrix, experts

    def __getitem__(self, index: int) -> PackedMatrix:
        one = [self.experts[index]]
        with self.source.cache.ring.reader.turn():
            _, codes, scales = self.source.banks_in(self.source.stream(one).take(), one)[self.matrix][0]
            return PackedMatrix(MXFP4, codes.clone(), scales.clone())


class SlotBank(MatrixBank):
    def __init__(self, shape: tuple[int, int], buffers: Sequence, places: np.ndarray, rereader: Rereader) -> None:
        super().__init__(shape, buffers, places)
        self.rereader = rereader

    def for_backward(self) -> Rereader:
        return self.rereader
