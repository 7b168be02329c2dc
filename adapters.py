"""PEFT's LoRA on the routed experts, and what else PEFT has to be told.

PEFT adapts only the layer types that it knows, and loading an adapter must need no code of ours. So the experts have
sites for it: `Conv1d` modules without weights, which "all-linear" passes over. Nothing calls a site. The experts read
the matrices that PEFT hangs on it: `A [r, experts * inputs, 1]` and `B [experts * outputs, r, 1]`, in which each expert
has a block, or of which all share the only one.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .layers import NO_MERGE, PackedLinear, active_adapters
from .ops_reference import runs

DEFAULT_TARGETS = ["q_proj", "v_proj", "q_b_proj", "kv_a_proj_with_mqa"]  # queries and values, as for Llama
HOW_TO_ADAPT = (
    'MXFP4 experts cannot be trained directly. Give LoRA the target_modules "w1", "w2" and "w3" for an adapter on each '
    'expert, or "layer_w1", "layer_w2" and "layer_w3" for one that a layer\'s experts share'
)
PLAIN_ONLY = f"The routed experts take plain LoRA only, without DoRA or a bias. {HOW_TO_ADAPT}"


class AdapterSite(nn.Conv1d):
    """PEFT makes `A` and `B` of this class too, so its constructor stays torch's."""

    blocks = 0

    @classmethod
    def of(cls, shape: tuple[int, int], blocks: int) -> "AdapterSite":
        site = cls(blocks * shape[1], blocks * shape[0], 1, bias=False, device="meta")
        del site.weight
        site.blocks = blocks
        site.register_buffer("weight", torch.empty(0, 0, 0), persistent=False)  # tells PEFT the device and the dtype
        return site

    def reset_parameters(self) -> None:
        if not self.weight.is_meta:
            super().reset_parameters()


class HasSites(nn.Module):
    def __setattr__(self, name: str, value: Any) -> None:
        site = self.__dict__.get("_modules", {}).get(name)
        if isinstance(site, AdapterSite) and not isinstance(value, AdapterSite):
            adopt(site, value)
        super().__setattr__(name, value)


def adopt(site: AdapterSite, wrapper: Any) -> None:
    if not hasattr(wrapper, "lora_A"):
        raise ValueError(PLAIN_ONLY)
    for name in wrapper.lora_A:
        settle(site, wrapper, name)
    wrapper.merge, wrapper.update_layer = refuse_merge, functools.partial(add_adapter, wrapper)


def add_adapter(wrapper: Any, name: str, *args: Any, **kwargs: Any) -> None:
    if getattr(kwargs.get("config"), "use_dora", False):
        raise ValueError(PLAIN_ONLY)
    type(wrapper).update_layer(wrapper, name, *args, **kwargs)
    settle(wrapper.get_base_layer(), wrapper, name)


@torch.no_grad()
def settle(site: AdapterSite, wrapper: Any, name: str) -> None:
    if name in wrapper.lora_variant or wrapper.lora_bias[name]:
        raise ValueError(PLAIN_ONLY)
    a = wrapper.lora_A[name].weight
    if not a.is_meta and a.abs().max() <= 1.01 * site.in_channels**-0.5:  # drawn as if one expert read all the blocks
        a.mul_(site.blocks**0.5)


def refuse_merge(*_: Any, **__: Any) -> None:
    raise ValueError(f"PEFT cannot merge an adapter on the routed experts or on packed weights. {NO_MERGE}")


def guard_merging(model: nn.Module) -> None:
    """PEFT merges module by module, so a refusal must come at the first, or half of the adapter would be gone."""
    wrappers: list[Any] = [module for module in model.modules() if hasattr(module, "get_base_layer")]
    if any(isinstance(wrapper.get_base_layer(), AdapterSite | PackedLinear) for wrapper in wrappers):
        for wrapper in wrappers:
            wrapper.merge = refuse_merge


def check_layout(names: Iterable[str], prefix: str, is_packed: bool) -> None:
    """PEFT would pass over the matrices of an adapter that was made for the other kind of experts."""
    for name in names:
        if name.startswith(prefix) and ".lora_" in name and name[len(prefix)].isdigit() == is_packed:
            theirs, ours = ("float", "MXFP4") if is_packed else ("MXFP4", "float")
            raise ValueError(
                f"{name} is for {theirs} experts, and this model's are {ours}. Merge it into its own model"
            )


class LowRank(NamedTuple):
    a: Tensor  # [blocks, r, inputs]
    b: Tensor  # [blocks, outputs, r]
    scaling: float
    dropout: Callable[[Tensor], Tensor]

    def delta(self, expert: int) -> Tensor:
        block = expert % len(self.a)
        return self.scaling * self.b[block].float() @ self.a[block].float()


def low_ranks(site: Any, prepare: Callable[[Tensor], Tensor] | None = None) -> Iterator[LowRank]:
    for name in () if site is None or isinstance(site, AdapterSite) else active_adapters(site):
        if site._forward_pre_hooks:  # which is how PEFT passes them
            raise ValueError("An adapter on the routed experts takes no adapter_names. Use set_adapter")
        blocks, (a, b) = site.get_base_layer().blocks, (x[name].weight for x in (site.lora_A, site.lora_B))
        a, b = (prepare(a), prepare(b)) if prepare else (a, b)
        a, b = a.reshape(len(a), blocks, -1).transpose(0, 1), b.reshape(blocks, -1, len(a))
        yield LowRank(a, b, site.scaling[name], site.lora_dropout[name])


def adapt(result: Tensor, x: Tensor, ids: Tensor, sources: Tensor | None, adapter: LowRank) -> Tensor:
    """Add an adapter to the result of `grouped_linear(x, bank, ids, sources)`."""
    x = adapter.dropout(x.to(adapter.a.dtype))
    if len(adapter.a) == 1 or not len(ids):
        low = x @ adapter.a[0].T
        change = (adapter.scaling * (low if sources is None else low.index_select(0, sources))) @ adapter.b[0].T
    else:
        a, b = adapter.a.unbind(), adapter.b.unbind()
        change = torch.cat([adapter.scaling * (rows @ a[i].T) @ b[i].T for i, rows in runs(x, ids, sources)])
    return (result + change).to(result.dtype)


def register_default_targets(model_type: str) -> None:
    """So that `LoraConfig()` works as it is. Importing PEFT only for this would slow every start."""
    if (peft := sys.modules.get("peft")) is not None:
        peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.setdefault(model_type, DEFAULT_TARGETS)


def check_targets(configs: Mapping[str, Any]) -> None:
    """PEFT passes over names that match no parameter."""
    for config in configs.values():
        for name in getattr(config, "target_parameters", None) or ():
            if name.endswith(("weight_packed", "weight_scale")):
                raise ValueError(f"target_parameters names {name}. {HOW_TO_ADAPT}")
