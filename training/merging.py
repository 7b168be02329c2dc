"""Merging LoRA adapters into the weights, in the weights' own formats."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..network.expert_lora import AdapterSite, active_adapters
from ..network.experts import PackedExperts
from ..network.linear import Linear, PackedLinear, matrix_of
from ..network.moe import LatentMoE
from ..weights.formats import MXFP4, PackedMatrix

MOST_ROUNDING = 0.25  # of the adapters' size, in the weights of any one format
Matrix = Tensor | PackedMatrix


class Change(NamedTuple):
    """To some matrices of one shape."""

    matrices: list[Matrix]
    delta: Callable[[int, Tensor], Tensor]  # from a matrix's index and its float32 values
    store: Callable[[list[Any]], None]


def values_of(matrix: Matrix) -> Tensor:
    return matrix.decode(matrix.codes.device) if isinstance(matrix, PackedMatrix) else matrix.detach().float()


def rounded_like(values: Tensor, matrix: Matrix) -> Matrix:
    if isinstance(matrix, PackedMatrix):
        return PackedMatrix.quantize(values, matrix.format).to(values.device)
    return values.to(matrix.dtype)


def wrapper_change(name: str, wrapper: Any) -> Change:
    base = wrapper.get_base_layer()
    if type(base) not in (Linear, PackedLinear, nn.Linear, nn.Embedding):
        raise ValueError(f"{name} is a {type(base).__name__}. Load the adapter on the unquantized model to merge it")
    if not hasattr(wrapper, "lora_A") or any(wrapper.lora_bias.values()):
        raise ValueError(f"{name} is not LoRA without a bias. Use PEFT's merge_and_unload")
    if wrapper.merged:
        raise ValueError(f"{name} is merged already. Call unmerge_adapter first")
    names = [] if wrapper.disable_adapters else [x for x in wrapper.active_adapters if x in wrapper.r]

    def delta(_: int, values: Tensor) -> Tensor:
        merged = values
        for adapter in names:
            if variant := wrapper.lora_variant.get(adapter):
                merged = variant.merge_safe(wrapper, adapter, merged.clone())
            else:
                merged = merged + wrapper.get_delta_weight(adapter)
        return merged - values

    def store(matrices: list[Any]) -> None:
        if isinstance(base, PackedLinear):
            base.set_matrix(*matrices[0][1:])
        else:
            base.weight.copy_(matrices[0])

    return Change([matrix_of(base)], delta, store)


def experts_change(moe: LatentMoE, matrix: str) -> Iterator[Change]:
    experts, adapters = moe.experts, [x for site in moe.adapter_sites(matrix) for x in active_adapters(site)]

    def store(matrices: list[Any]) -> None:
        if isinstance(experts, PackedExperts):
            experts.set_bank(matrix, [x.to(torch.device("cpu")) for x in matrices])
        else:
            for old, new in zip(current, matrices, strict=True):
                old.copy_(new)

    if adapters:
        if isinstance(experts, PackedExperts):
            current: list[Any] = [experts.banks[matrix].matrix(index) for index in range(experts.count)]
        else:
            current = [expert[matrix].weight for expert in experts]  # type: ignore[index]
        yield Change(current, lambda index, values: sum(x.weight_change(index) for x in adapters).to(values), store)  # type: ignore[union-attr]


def check_rounding(changes: list[Change]) -> None:
    squares: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
    for change in changes:
        for index, matrix in enumerate(change.matrices):
            delta = change.delta(index, values := values_of(matrix))
            error = values_of(rounded_like(values + delta, matrix)) - values - delta
            form = matrix.format.name if isinstance(matrix, PackedMatrix) else str(matrix.dtype).removeprefix("torch.")
            squares[form] += torch.stack([error.square().sum(), delta.square().sum()]).cpu()
    for form, (error, size) in squares.items():
        if size and not (share := (error / size).sqrt().item()) <= MOST_ROUNDING:
            advice = "Keep the adapter apart" if form == MXFP4.name else "Merge into wider weights, or keep it apart"
            raise ValueError(
                f"Nothing was merged: rounding to {form} would make an error of {share:.0%} of the adapter's own "
                f"size. {advice}, or pass allow_rounding=True"
            )


@torch.no_grad()
def merge_adapters(model: Any, allow_rounding: bool) -> None:
    from_peft = {name: x for name, x in model.named_modules() if hasattr(x, "get_base_layer")}
    if not from_peft:
        raise ValueError("This model has no adapter to merge")
    wrappers = {name: x for name, x in from_peft.items() if not isinstance(x.get_base_layer(), AdapterSite)}
    if model.all_tied_weights_keys and any(name.endswith(("embed_tokens", "lm_head")) for name in wrappers):
        raise ValueError("The embeddings are tied to the head, so an adapter on one of them cannot be merged")
    changes = [wrapper_change(name, wrapper) for name, wrapper in wrappers.items()]
    for moe in (module for module in model.modules() if isinstance(module, LatentMoE)):
        changes += [change for matrix in ("w1", "w2", "w3") for change in experts_change(moe, matrix)]
    if not allow_rounding:
        check_rounding(changes)
    for change in changes:
        pairs = enumerate((matrix, values_of(matrix)) for matrix in change.matrices)
        change.store([rounded_like(values + change.delta(index, values), old) for index, (old, values) in pairs])
    for name, wrapper in from_peft.items():
        model.set_submodule(name, wrapper.get_base_layer())
    for name, module in list(model.named_modules()):  # what PEFT trained whole
        if hasattr(module, "unload_and_optionally_merge_module") and hasattr(module, "original_module"):
            model.set_submodule(name, module.unload_and_optionally_merge_module(True, False, None))
    # The PeftModel shares this, and could otherwise save an empty adapter over a good one.
    vars(model).pop("peft_config", {}).clear()
    model._hf_peft_config_loaded = False
