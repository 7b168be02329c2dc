"""The GPU tier of one layer's experts: those in its slots, and the way of those that are missing."""

import contextlib
import functools
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..weights.banks import BankProduct, StackedBank
from ..weights.waves import Choices, RoutedTokens, Wave
from .expert_source import Delivery, ExpertMatrices, HostSource, SumExperts, WaveDelivery
from .gpu_link import PASSING_SLOTS, PROBED_EXPERTS, GpuLink
from .gpu_policy import FetchPlan, SlotPlanner
from .gpu_slots import Slots
from .graph_breaks import outside_graphs

GPU_WAVE_VALUES = 1 << 26  # A wave's input has up to this many values.


class ExpertLayer(Protocol):
    """What the GPU tier needs of a `PackedExperts` module."""

    num_experts: int
    shapes: dict[str, tuple[int, int]]
    stays_on_host: bool
    on_gpu: "GpuExperts | None"

    @property
    def host_source(self) -> HostSource: ...


class GpuExperts:
    """The GPU copies of one layer's experts. If all fit, slot i holds expert i, so routing never waits for the host."""

    def __init__(self, link: GpuLink, layer: ExpertLayer, num_slots: int) -> None:
        self.link = link
        self.layer = layer
        self.slots = Slots(link.layout, num_slots, link.device)
        self.planner = SlotPlanner(layer.num_experts, num_slots)
        self.is_resident = num_slots == layer.num_experts
        if self.is_resident:
            self.admit({expert: expert for expert in range(num_slots)})

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # A copy of the model fills slots of its own.

    def fetch(self, routed: RoutedTokens, may_use_cpu: bool) -> AbstractContextManager[Delivery]:
        expert_ids = routed.choices.expert_ids
        if self.is_resident or not len(expert_ids):
            return nullcontext(WaveDelivery(routed, self.resident_waves(routed)))
        if torch.is_grad_enabled():
            banks = {name: FetchedBank(self.layer, name) for name in self.layer.shapes}
            return nullcontext(WaveDelivery(routed, [Wave(slice(None), expert_ids, banks)]))
        return nullcontext(SplitDelivery(self.layer, routed, may_use_cpu))

    def resident_waves(self, routed: RoutedTokens) -> Iterator[Wave[StackedBank]]:
        """Cut the choices anywhere, since finding where an expert's choices end would wait for the GPU."""
        expert_ids = routed.choices.expert_ids
        rows = max(1, len(expert_ids) if torch.is_grad_enabled() else GPU_WAVE_VALUES // routed.inputs.shape[-1])
        for start in range(0, max(1, len(expert_ids)), rows):
            span = slice(start, start + rows)
            yield Wave(span, expert_ids[span], self.slots.banks)

    @torch.compiler.disable
    def run_with_misses(self, routed: RoutedTokens, may_use_cpu: bool, sum_experts: SumExperts) -> Tensor:
        """Let the GPU work on the experts that it has or is sent, while the CPU computes the others."""
        expert_ids = routed.choices.expert_ids.cpu()
        with self.link.lock:
            if self.link.timings is None:
                probed = self.read_from_host(range(min(PROBED_EXPERTS, self.layer.num_experts)))
                self.link.measure((matrices for _, matrices in probed), routed.inputs.dtype)
            plan = self.plan(expert_ids, len(routed.inputs), may_use_cpu)
            # The CPU's inputs are copied now, because a later copy would wait for all the GPU's work.
            for_cpu = cpu_share(routed, expert_ids, plan.computed) if plan.computed else None
            with contextlib.closing(self.waves(expert_ids, plan)) as waves:
                total = sum_experts(routed, waves)
        if for_cpu is None:
            return total
        with self.layer.host_source.fetch(for_cpu, may_use_cpu=True) as delivery:
            return total + delivery.run(sum_experts).to(total.device)

    def plan(self, expert_ids: Tensor, num_tokens: int, may_use_cpu: bool) -> FetchPlan:
        """Decide each chosen expert's way. `expert_ids` are the sorted choices, on the host."""
        distinct, counts = expert_ids.unique_consecutive(return_counts=True)
        rows = dict(zip(distinct.tolist(), counts.tolist(), strict=True))
        self.planner.observe(rows, num_tokens)
        plan = self.planner.plan(rows, self.link.timings if may_use_cpu else None)
        self.link.needed += len(rows)
        self.link.found += len(plan.present)
        self.link.copied += len(plan.admitted) + len(plan.passing)
        return plan

    def waves(
        self, expert_ids: Tensor, plan: FetchPlan, matrices: Sequence[str] = ()
    ) -> Generator[Wave[StackedBank], None, None]:
        """Give all the choices that the CPU does not compute. The GPU works on each wave while the next is copied."""
        self.admit(plan.admitted)
        in_slots = plan.present | plan.admitted
        if in_slots:
            yield self.wave(expert_ids, in_slots, self.slots.banks)

        uploader = self.link.uploader
        arrived: dict[int, int] = {}
        with contextlib.closing(self.read_from_host(plan.passing, matrices)) as from_host:
            for index, (expert, expert_matrices) in enumerate(from_host):
                group = self.link.passing[index // PASSING_SLOTS % 2]
                slot = index % PASSING_SLOTS
                group.released.wait(uploader.stream)
                uploader.send(expert_matrices, group.slots, slot)
                arrived[expert] = slot
                if len(arrived) == PASSING_SLOTS or index + 1 == len(plan.passing):
                    uploader.finish_copies()
                    try:
                        yield self.wave(expert_ids, arrived, group.slots.banks)
                    finally:
                        group.released.record(uploader.compute_stream)
                    arrived = {}

    def wave(self, expert_ids: Tensor, slots: Mapping[int, int], banks: Mapping[str, StackedBank]) -> Wave[StackedBank]:
        """Make the wave of the choices whose experts are in `slots`, which gives each one's slot in the banks."""
        slot_of_expert = torch.full((self.layer.num_experts,), -1, device="cpu")
        slot_of_expert[list(slots)] = torch.tensor(list(slots.values()), device="cpu")
        slot_of_choice = slot_of_expert[expert_ids]
        places = (slot_of_choice >= 0).nonzero().flatten()
        # From pageable memory, a copy could wait for all that the GPU has queued.
        indices = torch.stack([places, slot_of_choice[places]]).pin_memory()
        span, ids = indices.to(self.link.device, non_blocking=True)
        return Wave(span, ids, banks)

    def admit(self, slots: Mapping[int, int]) -> None:
        """Copy each of these experts into the slot that it is given, to stay."""
        uploader = self.link.uploader
        uploader.wait_for_compute()
        try:
            for expert, matrices in self.read_from_host(slots):
                self.planner.vacate(slots[expert])
                uploader.send(matrices, self.slots, slots[expert])
                self.planner.occupy(slots[expert], expert)
        finally:
            uploader.finish_copies()

    def read_from_host(
        self, experts: Iterable[int], matrices: Sequence[str] = ()
    ) -> Generator[tuple[int, ExpertMatrices], None, None]:
        """Give these matrices, or all three, of each expert in ascending order. Each is good until the next."""
        ordered = sorted(experts)
        if not ordered:
            return
        names = matrices or list(self.layer.shapes)
        # The host need not cache what the GPU will never ask for again.
        with self.layer.host_source.read(ordered, names, should_cache=not self.is_resident) as found:
            yield from zip(ordered, found, strict=True)


def gpu_source(layer: ExpertLayer) -> GpuExperts:
    """Return the layer's source as it is now. The slots may have been resized since a step was captured or begun."""
    assert layer.on_gpu is not None
    return layer.on_gpu


class SplitDelivery(NamedTuple):
    """The `Delivery` of a layer whose experts do not all fit. The host has to learn which ones were chosen."""

    layer: ExpertLayer
    routed: RoutedTokens
    may_use_cpu: bool

    def run(self, sum_experts: SumExperts) -> Tensor:
        return outside_graphs(functools.partial(self.run_now, sum_experts))

    def run_now(self, sum_experts: SumExperts) -> Tensor:
        return gpu_source(self.layer).run_with_misses(self.routed, self.may_use_cpu, sum_experts)


class FetchedBank:
    """The `FrozenBank` for one matrix of experts that do not all fit. Each product, in each direction, fetches it."""

    def __init__(self, layer: ExpertLayer, matrix: str) -> None:
        self.layer = layer
        self.matrix = matrix

    def apply(self, product: BankProduct, ids: Tensor) -> Tensor:
        source = gpu_source(self.layer)
        expert_ids = ids.cpu()
        spans = []
        results = []
        with source.link.lock:
            plan = source.planner.plan(dict.fromkeys(expert_ids.unique().tolist(), 1), None)
            with contextlib.closing(source.waves(expert_ids, plan, [self.matrix])) as waves:
                for wave in waves:
                    assert isinstance(wave.span, Tensor)
                    spans.append(wave.span)
                    results.append(product(wave.banks[self.matrix], wave.span, wave.ids))
        return torch.cat(results)[torch.cat(spans).argsort()]


def cpu_share(routed: RoutedTokens, expert_ids: Tensor, experts: Sequence[int]) -> RoutedTokens:
    """Copy the tokens to the host, with only the choices of these experts. `expert_ids` is there already."""
    choices = Choices(expert_ids, routed.choices.order.cpu(), routed.choices.token_ids.cpu())
    is_for_cpu = torch.isin(expert_ids, torch.tensor(experts, device="cpu"))
    return RoutedTokens(routed.inputs.cpu(), routed.weights.cpu(), choices.select(is_for_cpu))
