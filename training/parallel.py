"""The plans that transformers' `distributed_config` follows, and gathering a sharded model to save it."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from ..network.experts import PackedExperts
from ..network.linear import PackedLinear
from ..network.moe import LatentMoE
from .expert_parallel import ExpertParallel

GATHERED, SPLIT = "colwise_gather_output", "rowwise_split_input"
MLP_PLAN = {"gate_proj": "colwise", "up_proj": "colwise", "down_proj": "rowwise"}
# Attention's products are shared out, and its recurrence and cache are whole on each rank.
TP_PLAN = {
    **{f"self_attn.{name}_proj": GATHERED for name in ("q", "k", "v", "g", "q_b")},
    "self_attn.o_proj": SPLIT,
    "block_sparse_moe.routed_expert_down_proj": GATHERED,
    "block_sparse_moe.routed_expert_up_proj": GATHERED,
    **{
        f"{mlp}.{name}": style for mlp in ("mlp", "block_sparse_moe.shared_experts") for name, style in MLP_PLAN.items()
    },
}


def tp_plan(base_model: Any) -> dict[str, str]:
    """The rules that these layers have a use for. A packed matrix stays whole, and with it the rest of its MLP."""
    modules = [(name, module) for layer in base_model.layers for name, module in layer.named_modules()]
    packed = {name for name, module in modules if isinstance(module, PackedLinear)}
    packed |= {
        f"{mlp}.{x}" for mlp, _, end in (name.rpartition(".") for name in packed) if end in MLP_PLAN for x in MLP_PLAN
    }
    usable = {name for name, _ in modules} - packed
    rules = {f"layers.*.{name}": style for name, style in TP_PLAN.items() if name in usable}
    return rules | {"embed_tokens": "embedding_rowwise"}


class Distribution(NamedTuple):
    """transformers shards a model before the checkpoint has said what is packed, so this waits until it has."""

    config: Any
    meshes: Any
    shard: Callable[..., Any]

    def experts(self) -> ExpertParallel | None:
        if getattr(self.config, "ep_size", 1) == 1:
            return None
        mesh, copies = self.meshes.get_mesh("ep"), self.meshes.get_mesh("tp")
        return ExpertParallel(mesh.get_group(), copies.get_group(), mesh.get_local_rank(), mesh.size(), copies.size())

    def apply(self, model: Any) -> None:
        base = next((f"{name}." for name, module in model.named_modules() if module is model.base_model and name), "")
        model._tp_plan = {base + name: style for name, style in tp_plan(model.base_model).items()}
        model._ep_plan = {f"{base}layers.*.block_sparse_moe.experts": "replicate"}
        ranks = self.experts()
        for name, module in model.named_modules():
            if module is model.get_output_embeddings() and not isinstance(module, PackedLinear):
                model._tp_plan[name] = GATHERED
            if isinstance(module, LatentMoE) and ranks:
                if not isinstance(module.experts, PackedExperts):
                    raise ValueError("Expert parallelism is for MXFP4 experts. FSDP alone shards float ones")
                module.dispatcher = ranks
        model._fsdp_plan = fsdp_plan(model, base)
        self.shard(model, self.config, self.meshes)


def fsdp_plan(model: Any, base: str) -> dict[str, str]:
    """FSDP wants one dtype in a group, so KDA's float32 parameters are what its bf16 projections leave over."""
    names = [f"{base}layers.*"]
    if model.dtype.itemsize < 4:
        found = (re.sub(r"\.\d+\.", ".*.", name) for name, _ in model.named_modules())
        names += {name for name in found if re.search(r"\.self_attn(\.\w+_proj)?$", name)}
    return dict.fromkeys(names, "free_full_weight")


def local_ranks() -> tuple[int, int]:
    """The processes that torchrun started on this machine, and on all."""
    local = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return local, max(local, int(os.environ.get("WORLD_SIZE", 1)))


def is_sharded(tensors: Mapping[str, Tensor]) -> bool:
    return any(hasattr(tensor, "full_tensor") for tensor in tensors.values())


def gathered(tensors: Mapping[str, Any]) -> dict[str, Tensor]:
    """Whole on the first rank, and empty on the others, which must call it too."""
    wholes = ((name, x.full_tensor().cpu() if hasattr(x, "full_tensor") else x) for name, x in tensors.items())
    return {name: tensor for name, tensor in wholes if dist.get_rank() == 0}
