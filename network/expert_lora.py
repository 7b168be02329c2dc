"""LoRA on the routed experts.

PEFT adapts only the layer types that it knows, and loading an adapter must need no code of ours. So the experts have
*sites* for it: `Conv1d` modules without weights, which "all-linear" passes over. A site is called only for the sake
of a hook. The MoE reads the matrices that PEFT hangs on it: `A [r, experts * inputs, 1]` and
`B [experts * outputs, r, 1]`, in which each expert has a block, or of which all share the only one.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from ..internals import peft
from ..internals.torch import own_modules
from ..ops.reference import rows_by_expert
from .linear import HOW_TO_MERGE

HOW_TO_ADAPT = (
    'MXFP4 experts cannot be trained directly. Give LoRA the target_modules "w1", "w2" and "w3" for an adapter on each '
    'expert, or "layer_w1", "layer_w2" and "layer_w3" for one that a layer\'s experts share'
)
PLAIN_LORA_ONLY = f"The routed experts take plain LoRA only, without DoRA or a bias. {HOW_TO_ADAPT}"

Compute = Callable[[Tensor], Tensor]  # It does the work of a module that holds no weights.


class AdapterSite(peft.AskedToDequantize, nn.Conv1d):
    """A module for PEFT to wrap. PEFT makes `A` and `B` of this class too, so its constructor stays torch's."""

    num_blocks = 0

    @classmethod
    def for_matrices(cls, shape: tuple[int, int], count: int) -> "AdapterSite":
        """Make a site for `count` matrices of the shape `[out, in]`."""
        out_features, in_features = shape
        site = cls(count * in_features, count * out_features, 1, bias=False, device="meta")
        site.num_blocks = count
        # PEFT reads the device and the dtype from the weight, so an empty one stands in.
        del site.weight
        site.register_buffer("weight", torch.empty(0, 0, 0), persistent=False)
        return site

    def forward(self, x: Tensor, *, compute: Compute | None = None) -> Tensor:
        return super().forward(x) if compute is None else compute(x)

    def dequantize(self) -> Tensor:
        raise ValueError(PLAIN_LORA_ONLY)

    def reset_parameters(self) -> None:
        if not self.weight.is_meta:
            super().reset_parameters()


class HasAdapterSites(nn.Module):
    """A module that notices when PEFT replaces one of its sites with a wrapper."""

    def __setattr__(self, name: str, value: Any) -> None:
        replaced = own_modules(self).get(name)
        if isinstance(replaced, AdapterSite) and not isinstance(value, AdapterSite):
            prepare_wrapper(value)
        super().__setattr__(name, value)


class ExpertAdapter(NamedTuple):
    """One LoRA adapter on one matrix of a layer's experts. It has a block for each expert, or one for all."""

    a: Tensor  # [blocks, r, inputs]
    b: Tensor  # [blocks, outputs, r]
    scaling: float
    dropout: Callable[[Tensor], Tensor]

    def add_to(self, result: Tensor, x: Tensor, expert_ids: Tensor, token_ids: Tensor | None) -> Tensor:
        """Add this adapter's share to the result of `grouped_linear(x, bank, expert_ids, token_ids)`."""
        x = self.dropout(x.to(self.a.dtype))
        if len(self.a) == 1 or not len(expert_ids):
            low_rank = x @ self.a[0].T
            if token_ids is not None:
                low_rank = low_rank.index_select(0, token_ids)
            change = (self.scaling * low_rank) @ self.b[0].T
        else:
            # Indexing block by block would make a gradient of the whole tensor for each expert.
            a = self.a.unbind()
            b = self.b.unbind()
            groups = rows_by_expert(x, expert_ids, token_ids)
            change = torch.cat([self.scaling * (rows @ a[expert].T) @ b[expert].T for expert, rows in groups])
        return (result + change).to(result.dtype)

    def weight_change(self, expert: int) -> Tensor:
        """Return what merging adds to one expert's matrix, as float32 `[outputs, inputs]`."""
        block = expert % len(self.a)
        return self.scaling * self.b[block].float() @ self.a[block].float()


def active_adapters(
    site: peft.PeftLayer | None, prepare: Callable[[Tensor], Tensor] = lambda weight: weight
) -> list[ExpertAdapter]:
    """Return the active adapters at a site, which has none unless PEFT has wrapped it. Each matrix is `prepare`d."""
    if site is None or isinstance(site, AdapterSite):
        return []
    num_blocks = wrapped_site(site).num_blocks
    adapters = []
    for factors in peft.active_factors(site):
        if peft.has_adapter_names(site):
            raise ValueError("An adapter on the routed experts takes no adapter_names. Use set_adapter")
        rank = len(factors.a.weight)
        a = prepare(factors.a.weight).reshape(rank, num_blocks, -1).transpose(0, 1)
        b = prepare(factors.b.weight).reshape(num_blocks, -1, rank)
        adapters.append(ExpertAdapter(a, b, factors.scaling, factors.dropout))
    return adapters


def wrapped_site(wrapper: peft.PeftLayer) -> AdapterSite:
    return cast("AdapterSite", peft.base_layer(wrapper))


def prepare_wrapper(wrapper: peft.PeftLayer) -> None:
    """Check and initialise the adapters in a site's new wrapper, and arrange the same for those that come later."""
    if not peft.is_lora_layer(wrapper):
        raise ValueError(PLAIN_LORA_ONLY)
    for adapter in peft.lora_adapters(wrapper):
        initialize_adapter(wrapper, adapter)
    peft.replace_merge(wrapper, refuse_merge)
    peft.watch_new_adapters(wrapper, check=refuse_dora, finish=initialize_adapter)


@torch.no_grad()
def initialize_adapter(wrapper: peft.PeftLayer, adapter: str) -> None:
    """Rescale a new `A`, which PEFT has drawn as if one expert read the inputs of all the blocks."""
    if not peft.is_plain_lora(wrapper, adapter):
        raise ValueError(PLAIN_LORA_ONLY)
    site = wrapped_site(wrapper)
    a = peft.lora_factors(wrapper, adapter).a.weight
    default_bound = site.in_channels**-0.5
    if not a.is_meta and a.abs().max() <= 1.01 * default_bound:
        a.mul_(site.num_blocks**0.5)


def refuse_dora(uses_dora: bool) -> None:
    if uses_dora:
        raise ValueError(PLAIN_LORA_ONLY)


def refuse_merge(*args: object, **kwargs: object) -> None:
    raise ValueError(f"PEFT cannot merge an adapter on the routed experts or on packed weights. {HOW_TO_MERGE}")


def check_adapter_layout(names: Iterable[str], prefix: str, is_packed: bool) -> None:
    """Refuse an adapter that was made for the other kind of experts. PEFT would pass over its matrices."""
    for name in names:
        if not name.startswith(prefix) or ".lora_" not in name:
            continue
        is_for_float = name[len(prefix)].isdigit()  # Only float experts have numbered modules.
        if is_for_float == is_packed:
            theirs, ours = ("float", "MXFP4") if is_packed else ("MXFP4", "float")
            raise ValueError(
                f"{name} is for {theirs} experts, and this model's are {ours}. Merge it into its own model"
            )
