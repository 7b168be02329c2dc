"""One pass of a layer whose experts are not all on its GPU.

The missing experts are dealt out over *rounds*. In each round, every link fills a group of passing slots in the
background, the GPUs multiply by what the last round brought, and the calling thread computes the CPU's part.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..weights.waves import RoutedTokens
from .expert_source import HostSource, SumExperts
from .gpu_choices import GPU_WAVE_VALUES, ChoiceIndex, moved, uploaded
from .gpu_host_reads import borrow
from .gpu_link import GpuLink
from .gpu_policy import Round
from .gpu_slots import Slots
from .gpu_uploads import Upload, sending


class Arrival(NamedTuple):
    """Experts that a GPU's later work will find in some slots."""

    link: GpuLink
    slots: Slots
    places: Mapping[int, int]  # This has each expert's slot.


def run_rounds(
    rounds: Sequence[Round],
    links: Sequence[GpuLink],
    source: HostSource,
    names: Sequence[str],
    present: Arrival,
    on_gpu: Callable[[Arrival], None],
    on_cpu: Callable[[Sequence[int]], None] | None = None,
) -> None:
    """Bring the matrices `names` of the rounds' experts, and hand those and the `present` ones to `on_gpu`."""
    arrived = [present]
    for number, (copied, computed) in enumerate(rounds):
        # The work that last read these groups was queued in the round before, so the copies come after it.
        arriving = [
            Arrival(link, link.passing[number % 2], {expert: slot for slot, expert in enumerate(experts)})
            for link, experts in zip(links, copied, strict=True)
            if experts
        ]
        with sending([Upload(link.uploader, source, names, slots, places) for link, slots, places in arriving]):
            for arrival in arrived:
                on_gpu(arrival)
            if computed:
                assert on_cpu is not None
                on_cpu(computed)
        arrived = arriving
    for arrival in arrived:
        on_gpu(arrival)


class SplitSum:
    """The sum over a layer's experts, of which each device computes a part. The first of `links` has the tokens."""

    def __init__(
        self, routed: RoutedTokens, index: ChoiceIndex, links: Sequence[GpuLink], sum_experts: SumExperts
    ) -> None:
        self.index = index
        self.sum_experts = sum_experts
        self.device = routed.inputs.device
        self.max_rows = max(1, GPU_WAVE_VALUES // routed.inputs.shape[-1])
        # A copy between GPUs waits for the work of both, so the tokens go out first and the parts come back last.
        self.routed = {link.device: moved(routed, link.device) for link in links}
        self.totals: dict[torch.device, Tensor] = {}

    def add_on_gpu(self, arrival: Arrival) -> None:
        if not arrival.places:
            return
        device = arrival.link.device
        part = self.sum_experts(self.routed[device], self.index.waves(arrival.slots, arrival.places, self.max_rows))
        if device in self.totals:
            self.totals[device] += part
        else:
            self.totals[device] = part

    def add_on_cpu(self, source: HostSource, on_host: RoutedTokens, experts: Sequence[int]) -> None:
        tokens, share = self.index.share(on_host, experts)
        with borrow(source, experts) as borrowed, borrowed.fetch(share, may_use_cpu=True) as delivery:
            part = delivery.run(self.sum_experts)
        self.own_total().index_add_(0, uploaded(tokens, self.device), uploaded(part, self.device))

    def own_total(self) -> Tensor:
        if self.device not in self.totals:
            self.totals[self.device] = self.sum_experts(self.routed[self.device], [])
        return self.totals[self.device]

    def result(self) -> Tensor:
        total = self.own_total()
        for device, part in self.totals.items():
            if device != self.device:
                total += part.to(self.device)
        return total
