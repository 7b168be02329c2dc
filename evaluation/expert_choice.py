"""Which experts a pruned model keeps, and the config that it then has."""

import copy
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from ..configuration_kimi_k3 import KimiK3TextConfig
from .expert_scores import ExpertScores

KeptExperts = dict[int, list[int]]  # Each MoE layer, by its index, has the ascending ids of the experts that it keeps.


def choose_experts(scores: ExpertScores | Mapping[int, Tensor], num_kept: int, config: PreTrainedConfig) -> KeptExperts:
    """Return the ids of each layer's `num_kept` best experts. A layer that has no more keeps all its own.

    `scores` may also be a tensor `[experts]` of your own for each MoE layer. Of equal scores, the lower id wins. With
    grouped routing, each group keeps the same number.
    """
    config = config.get_text_config()
    means = scores.means if isinstance(scores, ExpertScores) else scores
    counts = expert_counts(config)
    check_prunable(config)
    if {layer_idx: tuple(values.shape) for layer_idx, values in means.items()} != {
        layer_idx: (count,) for layer_idx, count in counts.items()
    }:
        raise ValueError("The scores are of a model with other layers, or with other numbers of experts")
    if num_kept < config.num_experts_per_token:
        raise ValueError(f"Cannot keep {num_kept} experts, since each token uses {config.num_experts_per_token}")
    if num_kept >= max(counts.values()):
        raise ValueError(f"Keeping {num_kept} experts would prune nothing, since no layer has more")
    num_groups = count_groups(config)
    if num_kept % num_groups:
        raise ValueError(f"Cannot keep {num_kept} experts, since num_expert_group ({num_groups}) must divide that")

    kept = {}
    for layer_idx, values in means.items():
        if values.isnan().any():
            raise ValueError(f"The scores of layer {layer_idx} hold NaN")
        by_group = values.cpu().reshape(num_groups, -1)
        best = by_group.argsort(dim=1, descending=True, stable=True)[:, : num_kept // num_groups]
        first_ids = torch.arange(num_groups).unsqueeze(1) * by_group.shape[1]
        kept[layer_idx] = sorted((best + first_ids).flatten().tolist())
    return checked_choice(kept, config)


def expert_counts(config: KimiK3TextConfig) -> dict[int, int]:
    """Return the number of experts of each layer that has any."""
    layers = filter(config.is_moe_layer, range(config.num_hidden_layers))
    return {layer_idx: config.num_experts_in(layer_idx) for layer_idx in layers}


def count_groups(config: KimiK3TextConfig) -> int:
    """Return the number of groups that matter to the router. They do not if it keeps them all."""
    return config.num_expert_group if config.num_expert_group > config.topk_group else 1


def check_prunable(config: KimiK3TextConfig) -> None:
    if not expert_counts(config):
        raise ValueError("This model has no routed experts")
    if config.moe_router_activation_func == "softmax":
        raise ValueError(
            "moe_router_activation_func is softmax, which cannot be pruned: dropping an expert changes the other scores"
        )


def checked_choice(kept: Mapping[int, Iterable[int]], config: KimiK3TextConfig) -> KeptExperts:
    """Return a choice in ascending order, or raise if the pruned model would route differently among those experts."""
    check_prunable(config)
    counts = expert_counts(config)
    if kept.keys() != counts.keys():
        raise ValueError(f"The kept experts must be given for the layers {list(counts)}, not {list(kept)}")
    choice = {layer_idx: sorted(map(operator.index, kept[layer_idx])) for layer_idx in counts}
    num_groups = count_groups(config)
    for layer_idx, expert_ids in choice.items():
        count = counts[layer_idx]
        if len(set(expert_ids) & set(range(count))) != len(expert_ids):
            raise ValueError(f"Layer {layer_idx} must keep distinct experts with ids from 0 to {count - 1}")
        groups = [expert_id * num_groups // count for expert_id in expert_ids]
        if len({groups.count(group) for group in range(num_groups)}) > 1:
            raise ValueError(
                f"Layer {layer_idx} must keep as many experts of each group, since num_expert_group is {num_groups}"
            )
        if len(expert_ids) < config.num_experts_per_token:
            raise ValueError(
                f"Layer {layer_idx} keeps {len(expert_ids)} experts, and each token uses {config.num_experts_per_token}"
            )

    pruned = copy.deepcopy(config)
    pruned.update(pruned_settings(choice, config.num_hidden_layers))
    try:
        pruned.check()
    except ValueError as error:
        raise ValueError(f"Too few experts are kept. In the pruned model, {error}") from None
    return choice


def pruned_settings(kept: KeptExperts, num_layers: int) -> dict[str, Any]:
    """Return the keys of the text config that pruning changes. None stands for a key that is left out."""
    sizes = {len(expert_ids) for expert_ids in kept.values()}
    per_layer = [len(kept.get(layer_idx, ())) for layer_idx in range(num_layers)]
    return {"num_experts": max(sizes), "n_routed_experts_per_layer": per_layer if len(sizes) > 1 else None}
