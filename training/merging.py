"""Merging LoRA adapters into the weights, which keep their own formats.

Rounding to a narrow format can wipe out a small adapter. So every merge is first planned and measured, and no weight
is written until all of them have passed.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Protocol, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..internals import peft
from ..internals.transformers import forget_own_adapter
from ..network.expert_lora import AdapterSite, ExpertAdapter, active_adapters
from ..network.experts import FloatExperts, PackedExperts
from ..network.linear import Linear, PackedLinear, matrix_of
from ..network.moe import LatentMoE
from ..weights.formats import MXFP4, PackedMatrix

# In the weights of any one format, the norm of the rounding error may be this share of the norm of the adapters.
MAX_RELATIVE_ERROR = 0.25
MERGEABLE_TYPES = (Linear, PackedLinear, nn.Linear, nn.Embedding)

Matrix = Tensor | PackedMatrix


class Merge(Protocol):
    """A planned change to some matrices of one shape."""

    matrices: Sequence[Matrix]

    def delta(self, index: int, values: Tensor) -> Tensor:
        """Return what the adapters add to `matrices[index]`, whose float32 values are given."""

    def store(self, merged: Sequence[Matrix]) -> None:
        """Replace the matrices in the model with others of the same format."""


class LayerMerge:
    """The merge of one of PEFT's layers into the projection or the embedding that it wraps."""

    def __init__(self, name: str, layer: peft.PeftLayer) -> None:
        base = peft.base_layer(layer)
        if type(base) not in MERGEABLE_TYPES:
            kind = type(base).__name__
            raise ValueError(f"{name} is a {kind}. Load the adapter on the unquantized model to merge it")
        if not peft.is_lora_layer(layer) or peft.has_lora_bias(layer):
            raise ValueError(f"{name} is not LoRA without a bias. Use PEFT's merge_and_unload")
        if peft.is_merged(layer):
            raise ValueError(f"{name} is merged already. Call unmerge_adapter first")
        self.layer = layer
        self.base = cast("nn.Linear", base)  # An embedding has its weight under the same name.
        self.matrices: Sequence[Matrix] = [matrix_of(self.base)]

    def delta(self, index: int, values: Tensor) -> Tensor:
        return peft.merged_weight(self.layer, values) - values

    def store(self, merged: Sequence[Matrix]) -> None:
        (matrix,) = merged
        if isinstance(matrix, PackedMatrix):
            cast("PackedLinear", self.base).set_matrix(matrix.codes, matrix.scales)
        else:
            self.base.weight.copy_(matrix)


class ExpertsMerge:
    """The merge of adapters into the matrix "w1", "w2" or "w3" of all of a layer's routed experts."""

    def __init__(
        self, experts: FloatExperts | PackedExperts, matrix_name: str, adapters: Sequence[ExpertAdapter]
    ) -> None:
        self.experts = experts
        self.matrix_name = matrix_name
        self.adapters = adapters
        self.matrices: Sequence[Matrix]
        if isinstance(experts, PackedExperts):
            self.matrices = [experts.banks[matrix_name].matrix(expert_id) for expert_id in range(experts.num_experts)]
        else:
            self.matrices = [linear.weight for linear in experts.projections(matrix_name)]

    def delta(self, index: int, values: Tensor) -> Tensor:
        first, *others = (adapter.weight_change(index) for adapter in self.adapters)
        return sum(others, start=first).to(values)

    def store(self, merged: Sequence[Matrix]) -> None:
        if isinstance(self.experts, PackedExperts):
            packed = cast("Sequence[PackedMatrix]", merged)
            self.experts.set_bank(self.matrix_name, [matrix.to(torch.device("cpu")) for matrix in packed])
        else:
            for weight, matrix in zip(self.matrices, merged, strict=True):
                cast("Tensor", weight).copy_(cast("Tensor", matrix))


@torch.no_grad()
def merge_adapters(model: PreTrainedModel, allow_rounding: bool) -> None:
    """Merge the active adapters into a model's weights in place, and take PEFT out of the model."""
    merges = plan_merges(model)
    if not allow_rounding:
        check_rounding(merges)
    unshare(find_shared_weights(model))
    for merge in plan_merges(model):  # The first plan may hold weights that were shared.
        merged = []
        for index, matrix in enumerate(merge.matrices):
            values = float_values(matrix)
            merged.append(round_like(values + merge.delta(index, values), matrix))
        merge.store(merged)
    peft.remove_adapters(model)
    forget_own_adapter(model)


def find_shared_weights(model: PreTrainedModel) -> list[tuple[nn.Module, str]]:
    """List the weights, by module and name, that an earlier layer has too, as after PEFT's `layer_replication`."""
    seen: set[int] = set()
    shared = []
    for module in model.base_model.layers.modules():
        for name, weight in module.named_parameters(recurse=False):
            if id(weight) in seen:
                shared.append((module, name))
            seen.add(id(weight))
    return shared


def unshare(weights: list[tuple[nn.Module, str]]) -> None:
    """Give each module a copy of its own, since its adapter's merge must not reach the others. The list is emptied."""
    while weights:
        module, name = weights.pop()
        weight = module.get_parameter(name)
        setattr(module, name, nn.Parameter(weight.detach().clone(), weight.requires_grad))


def plan_merges(model: PreTrainedModel) -> list[Merge]:
    """List the merges of all the active adapters, and raise if any of them cannot be done."""
    layers = peft.peft_layers(model)
    if not layers:
        raise ValueError("This model has no adapter to merge")
    if model.all_tied_weights_keys and any(name.endswith(("embed_tokens", "lm_head")) for name in layers):
        raise ValueError("The embeddings are tied to the head, so an adapter on one of them cannot be merged")

    merges: list[Merge] = []
    for name, layer in layers.items():
        if not isinstance(peft.base_layer(layer), AdapterSite):  # A site has no weights. Its adapter is the experts'.
            merges.append(LayerMerge(name, layer))
    for module in model.modules():
        if not isinstance(module, LatentMoE):
            continue
        for matrix_name in ("w1", "w2", "w3"):
            adapters = [adapter for site in module.adapter_sites(matrix_name) for adapter in active_adapters(site)]
            if adapters:
                merges.append(ExpertsMerge(module.experts, matrix_name, adapters))
    return merges


def check_rounding(merges: Sequence[Merge]) -> None:
    changes = (
        (matrix, merge.delta(index, float_values(matrix)))
        for merge in merges
        for index, matrix in enumerate(merge.matrices)
    )
    check_changes(changes)


def check_changes(changes: Iterable[tuple[Matrix, Tensor]]) -> None:
    """Raise if, over all the matrices of some format, rounding would lose too much of what is added to them."""
    squared_errors: dict[str, float] = defaultdict(float)
    squared_deltas: dict[str, float] = defaultdict(float)
    for matrix, delta in changes:
        values = float_values(matrix)
        error = float_values(round_like(values + delta, matrix)) - values - delta
        squared_errors[format_name(matrix)] += error.square().sum().item()
        squared_deltas[format_name(matrix)] += delta.square().sum().item()

    for name, squared_delta in squared_deltas.items():
        if not squared_delta:
            continue
        relative_error = math.sqrt(squared_errors[name] / squared_delta)
        if relative_error > MAX_RELATIVE_ERROR or math.isnan(relative_error):
            advice = "Keep the adapter apart" if name == MXFP4.name else "Merge into wider weights, or keep it apart"
            raise ValueError(
                f"Nothing was merged: rounding to {name} would make an error of {relative_error:.0%} of the adapter's "
                f"own size. {advice}, or call merge_adapters(allow_rounding=True)"
            )


def float_values(matrix: Matrix) -> Tensor:
    """Return a matrix's values as float32, on its own device."""
    if isinstance(matrix, PackedMatrix):
        return matrix.decode(matrix.codes.device)
    return matrix.detach().float()


def round_like(values: Tensor, matrix: Matrix) -> Matrix:
    """Round float32 values to the format of `matrix`."""
    if isinstance(matrix, PackedMatrix):
        return PackedMatrix.quantize(values, matrix.format).to(values.device)
    return values.to(matrix.dtype)


def format_name(matrix: Matrix) -> str:
    if isinstance(matrix, PackedMatrix):
        return matrix.format.name
    return str(matrix.dtype).removeprefix("torch.")
