"""The seam between the MoE, which computes, and the tiers that get its experts to it.

| Source          | Where the experts are                                                       |
|-----------------|-----------------------------------------------------------------------------|
| `MemoryExperts` | In the host's memory, or mapped into it                                     |
| `DiskExperts`   | On disk. Those that a pass needs are read, and some are kept                |
| `GpuExperts`    | Some are on the GPU. The others are copied there, or computed on the CPU    |
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

from torch import Tensor

from ..weights.banks import MatrixBank
from ..weights.formats import PackedMatrix
from ..weights.waves import RoutedTokens, Wave, cut_into_waves

# This is the MoE's arithmetic. It returns the weighted sum `[tokens, latent]` of the choices in the waves.
SumExperts = Callable[[RoutedTokens, Iterable[Wave]], Tensor]
ExpertMatrices = dict[str, PackedMatrix]  # Some of one expert's "w1", "w2" and "w3".


class Delivery(Protocol):
    """The experts that one pass needs, which may still be on their way."""

    def run(self, sum_experts: SumExperts) -> Tensor:
        """Hand every choice to `sum_experts` in some wave, on whichever device suits it, and return the total."""


class ExpertSource(Protocol):
    """Where one layer's routed experts come from."""

    def fetch(self, routed: RoutedTokens, may_use_cpu: bool) -> AbstractContextManager[Delivery]:
        """Prepare to get the chosen experts. A source may start at once.

        With `may_use_cpu`, a GPU's source may have some of them computed on the CPU.
        """


class HostSource(ExpertSource, Protocol):
    """A source that has every expert, and so can supply a GPU."""

    def read(
        self, expert_ids: Sequence[int], matrices: Sequence[str]
    ) -> AbstractContextManager[Iterator[ExpertMatrices]]:
        """Give these matrices of each expert, for ascending ids. Each one's bytes are good until the next."""


class WaveDelivery(NamedTuple):
    """A `Delivery` whose waves all run on the device that the tokens are on."""

    routed: RoutedTokens
    waves: Iterable[Wave]

    def run(self, sum_experts: SumExperts) -> Tensor:
        return sum_experts(self.routed, self.waves)


class MemoryExperts(NamedTuple):
    """The `HostSource` for experts that need no fetching. Float experts, which are parameters, have no banks."""

    banks: Mapping[str, MatrixBank]

    def fetch(self, routed: RoutedTokens, may_use_cpu: bool) -> AbstractContextManager[Delivery]:
        return nullcontext(WaveDelivery(routed, cut_into_waves(routed, self.banks)))

    def read(
        self, expert_ids: Sequence[int], matrices: Sequence[str]
    ) -> AbstractContextManager[Iterator[ExpertMatrices]]:
        return nullcontext({name: self.banks[name].matrix(expert) for name in matrices} for expert in expert_ids)
