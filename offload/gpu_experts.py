"""The GPU tier of one layer's experts: those in its slots, and the way of those that are missing."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..weights.banks import BankProduct, StackedBank
from ..weights.waves import RoutedTokens, Wave
from .expert_source import Delivery, HostSource, SumExperts, WaveDelivery
from .gpu_choices import GPU_WAVE_VALUES, ChoiceIndex, moved
from .gpu_host_reads import cache_on_host, host_scope
from .gpu_link import GpuLink
from .gpu_misses import Arrival, SplitSum, run_rounds
from .gpu_policy import FetchPlan, SlotPlanner, is_prompt
from .gpu_slots import Slots
from .gpu_uploads import Upload, sending
from .graph_breaks import outside_graphs


class ExpertLayer(Protocol):
    """What the GPU tier needs of a `PackedExperts` module."""

    num_experts: int
    shapes: dict[str, tuple[int, int]]
    stays_on_host: bool
    on_gpu: "GpuExperts | None"

    @property
    def host_source(self) -> HostSource: ...


class GpuExperts:
    """The GPU copies of one layer's experts. If all fit, slot i holds expert i, so routing never waits for the host.

    `link` leads to the layer's own GPU, and `all_links` to each of the model's.
    """

    def __init__(self, link: GpuLink, all_links: Sequence[GpuLink], layer: ExpertLayer, slots: Slots) -> None:
        self.link = link
        self.all_links = all_links
        self.layer = layer
        self.slots = slots
        self.planner = SlotPlanner(layer.num_experts, len(slots))
        self.is_resident = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # A copy of the model fills slots of its own.

    def first_experts(self) -> dict[int, int]:
        """Choose experts for the slots, before any pass has asked for them."""
        if len(self.slots) == self.layer.num_experts:
            return {expert: expert for expert in range(len(self.slots))}
        return self.planner.fill_empty()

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
        """Share the missing experts among the link and the CPU, and for a prompt among the other GPUs too."""
        # All that the CPU may need comes with the choices, so this is the host's only wait for the GPU.
        wanted = routed if may_use_cpu else routed._replace(inputs=routed.inputs[:0])
        on_host = moved(wanted, torch.device("cpu"))
        torch.cuda.current_stream(self.link.device).synchronize()
        index = ChoiceIndex(on_host.choices.expert_ids)
        source = self.layer.host_source
        with host_scope(source), self.link.lock:
            links = [self.link]
            # Adapters keep the work from the other GPUs as they do from the CPU, since they lie on this one.
            if may_use_cpu and is_prompt(len(routed.choices.order), self.layer.num_experts):
                links += [link for link in self.all_links if link is not self.link]
            if may_use_cpu and self.link.timings is None:
                self.link.measure(source, routed.inputs.dtype)
            self.planner.observe(index.rows, len(routed.inputs))
            plan = self.planner.plan(index.rows, self.link.timings if may_use_cpu else None, len(links))
            self.count(plan)
            cache_on_host(source, self.planner.most_used_first(index.rows.keys() - plan.present.keys()))
            total = SplitSum(routed, index, links, sum_experts)

            def on_gpu(arrival: Arrival) -> None:
                total.add_on_gpu(arrival)
                self.keep(arrival, plan.admitted)

            rounds = plan.rounds(len(links), self.link.group_size)
            present = Arrival(self.link, self.slots, plan.present)
            on_cpu = functools.partial(total.add_on_cpu, source, on_host)
            run_rounds(rounds, links, source, list(self.layer.shapes), present, on_gpu, on_cpu)
            return total.result()

    def count(self, plan: FetchPlan) -> None:
        self.link.needed += sum(map(len, plan))
        self.link.found += len(plan.present)
        self.link.copied += len(plan.admitted) + len(plan.passing)

    def keep(self, arrival: Arrival, admitted: Mapping[int, int]) -> None:
        """Copy the admitted experts among these from their passing slots to their own, which stays within the GPU."""
        for expert, place in arrival.places.items():
            if expert in admitted:
                slot = admitted[expert]
                self.planner.vacate(slot)
                self.slots.memory[slot].copy_(arrival.slots.memory[place])
                self.planner.occupy(slot, expert)

    def multiply_with_misses(self, matrix: str, product: BankProduct, ids: Tensor) -> Tensor:
        """Do `FrozenBank.apply` for one matrix, and copy only that matrix of the experts that do not stay."""
        index = ChoiceIndex(ids.cpu())
        spans = []
        results = []

        def on_gpu(arrival: Arrival) -> None:
            for wave in index.waves(arrival.slots, arrival.places, len(ids)):
                assert isinstance(wave.span, Tensor)
                spans.append(wave.span)
                results.append(product(wave.banks[matrix], wave.span, wave.ids))

        source = self.layer.host_source
        with host_scope(source), self.link.lock:
            plan = self.planner.plan(index.rows, None)
            cache_on_host(source, plan.passing)
            admit([(self, plan.admitted)])
            rounds = plan._replace(admitted={}).rounds(1, self.link.group_size)
            present = Arrival(self.link, self.slots, plan.present | plan.admitted)
            run_rounds(rounds, [self.link], source, [matrix], present, on_gpu)
        return torch.cat(results)[torch.cat(spans).argsort()]


def admit(admissions: Sequence[tuple[GpuExperts, Mapping[int, int]]]) -> None:
    """Copy experts into the slots that they are given, for layers on different GPUs at once.

    The caller holds the layers' `host_scope`, and the links' lock.
    """
    uploads = []
    for experts, places in admissions:
        for slot in places.values():
            experts.planner.vacate(slot)
        layer = experts.layer
        uploads.append(Upload(experts.link.uploader, layer.host_source, list(layer.shapes), experts.slots, places))
    with sending(uploads):
        pass
    for experts, places in admissions:
        for expert, slot in places.items():
            experts.planner.occupy(slot, expert)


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
        return gpu_source(self.layer).multiply_with_misses(self.matrix, product, ids)
