"""MXFP4 experts that lie on disk: reading those that a layer needs, and keeping some in memory."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ..weights.banks import BankProduct, MatrixBank
from ..weights.waves import RoutedTokens, Wave, cut_into_waves, experts_in_wave, max_wave_rows
from .direct_reads import ShardFile
from .disk_policy import LayerQuotas
from .disk_slots import Block, Extent, ReadAhead, Slot, SlotRing
from .expert_source import Delivery, ExpertMatrices, WaveDelivery


class ExpertCache:
    """The slots of host memory that all layers on disk share, and the count of their hits."""

    def __init__(self, ring: SlotRing, num_layers: int, num_experts: int, slot_size: int) -> None:
        self.ring = ring  # The experts that are not kept pass through it.
        self.num_experts = num_experts  # This counts the experts of all those layers.
        self.slot_size = slot_size
        self.quotas = LayerQuotas(num_layers, 0, functools.partial(Slot, slot_size))
        self.needed = 0
        self.found = 0

    def resize(self, num_bytes: int) -> None:
        """Set the cache's size. Slots take memory when they are first filled, and give it back when dropped."""
        self.quotas.resize(max(0, min(self.num_experts, num_bytes // self.slot_size)))


class DiskExperts:
    """The `HostSource` for one layer's experts on disk.

    `banks` map the same bytes, and only serve to locate them. `files` has the shard behind each buffer of each bank.
    """

    def __init__(
        self, cache: ExpertCache, layer: int, banks: Mapping[str, MatrixBank], files: Mapping[str, Sequence[ShardFile]]
    ) -> None:
        self.cache = cache
        self.layer = layer
        self.banks = dict(banks)
        self.files = files
        cache.quotas.set_num_experts(layer, len(banks["w1"]))
        samples = {name: bank.matrix(0) for name, bank in banks.items()}
        self.sizes = {name: (sample.codes.nbytes, sample.scales.nbytes) for name, sample in samples.items()}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # A pickled model has the banks' bytes, and needs no files.

    def __deepcopy__(self, memo: dict[int, object]) -> "DiskExperts":
        return self

    @contextlib.contextmanager
    def fetch(self, routed: RoutedTokens, may_use_cpu: bool) -> Iterator[Delivery]:
        with self.cache.ring.reader.read_scope():
            distinct, counts = routed.choices.expert_ids.unique_consecutive(return_counts=True)
            self.cache.quotas.visit(self.layer, likeliest_first(routed, distinct, counts))
            waves: Iterator[Wave]
            if torch.is_grad_enabled():
                waves = cut_into_waves(routed, {name: DiskBank(self, name) for name in self.banks})
            else:
                waves = self.read_waves(distinct, counts, list(self.banks), max_wave_rows(routed))
            yield WaveDelivery(routed, waves)

    @contextlib.contextmanager
    def read(self, expert_ids: Sequence[int], matrices: Sequence[str]) -> Iterator[Iterator[ExpertMatrices]]:
        with self.cache.ring.reader.read_scope():
            distinct = torch.tensor(expert_ids, dtype=torch.long, device="cpu")
            waves = self.read_waves(distinct, torch.ones_like(distinct), matrices, len(distinct))
            yield (
                {name: wave.banks[name].matrix(index) for name in matrices}
                for wave in waves
                for index in wave.ids.tolist()
            )

    def read_waves(
        self, distinct: Tensor, counts: Tensor, matrices: Sequence[str], max_rows: int
    ) -> Iterator[Wave[MatrixBank]]:
        """Start to read the `distinct` experts, which have `counts` choices each, and give waves as they arrive.

        They come in order, whatever is cached, so that the sums have the bits of a layer in memory.
        """
        kept = self.cache.quotas.kept[self.layer]
        # An expert that is kept is read whole, and of the others only these matrices.
        blocks = (
            Block(self.extents(expert, None if expert in kept else matrices), kept.get(expert))
            for expert in distinct.tolist()
        )
        reads = ReadAhead(self.cache.ring, blocks)
        bounds = [0, *counts.cumsum(0).tolist()]
        ranks = torch.arange(len(distinct), device=distinct.device).repeat_interleave(counts)

        def waves() -> Iterator[Wave[MatrixBank]]:
            first = 0
            while first < len(distinct):
                slots = reads.take(experts_in_wave(bounds, bounds[first], max_rows))
                span = slice(bounds[first], bounds[first + len(slots)])
                yield Wave(span, ranks[span] - first, {name: self.bank_in(slots, name) for name in matrices})
                first += len(slots)
            if "w1" in matrices:  # A pass with gradients reads each matrix apart, and an expert must count once.
                self.cache.needed += len(distinct)
                self.cache.found += reads.found

        return waves()

    def extents(self, expert: int, matrices: Iterable[str] | None = None) -> list[Extent]:
        """Locate the codes and then the scales of each of these matrices, or of all three."""
        extents = []
        for name in matrices or self.banks:
            places = self.banks[name].places[expert].tolist()
            for (buffer, start), size in zip(places, self.sizes[name], strict=True):
                extents.append(Extent(self.files[name][buffer], start, size))
        return extents

    def bank_in(self, slots: Sequence[Slot], matrix: str) -> MatrixBank:
        """Make a bank of one matrix of the experts in these slots, in their order."""
        first = 2 * list(self.banks).index(matrix)
        places = []
        for index, slot in enumerate(slots):
            has_all_matrices = len(slot.offsets) > 2
            codes_offset, scales_offset = slot.offsets[first : first + 2] if has_all_matrices else slot.offsets
            places.append([(index, codes_offset), (index, scales_offset)])
        buffers = [slot.memory for slot in slots if slot.memory is not None]
        return MatrixBank(self.banks[matrix].shape, buffers, np.array(places, dtype=np.int64))


class DiskBank:
    """The `FrozenBank` for one matrix of a layer's experts on disk. Each product, forwards or backwards, reads it."""

    def __init__(self, source: DiskExperts, matrix: str) -> None:
        self.source = source
        self.matrix = matrix

    def apply(self, product: BankProduct, ids: Tensor) -> Tensor:
        with self.source.cache.ring.reader.read_scope():
            distinct, counts = ids.unique_consecutive(return_counts=True)
            waves = self.source.read_waves(distinct, counts, [self.matrix], len(ids))
            return torch.cat([product(wave.banks[self.matrix], wave.span, wave.ids) for wave in waves])


def likeliest_first(routed: RoutedTokens, distinct: Tensor, counts: Tensor) -> list[int]:
    """Order the chosen experts by how likely the next token is to need them.

    Those of the latest tokens come first, and among one token's experts, those that it weighted highest.
    """
    last_choices = routed.choices.order[counts.cumsum(0) - 1]
    last_tokens = last_choices // routed.weights.shape[-1]
    tie_breakers = routed.weights.detach().flatten()[last_choices].double().sigmoid()
    return distinct[(last_tokens + tie_breakers).argsort(descending=True)].tolist()
