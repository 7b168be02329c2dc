"""The plans by which transformers' `distributed_config` shards a model, and gathering a sharded model to save it.

A plan maps patterns of module names to transformers' names for ways of sharding. There is one each for tensor
parallelism (TP), expert parallelism (EP) and fully sharded data parallelism (FSDP).
"""

import os
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..internals.transformers import set_parallel_plans
from ..network.experts import PackedExperts
from ..network.linear import PackedLinear
from ..network.moe import LatentMoE
from .expert_parallel import ExpertParallel
from .replicated import ReplicatedAdapters

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from transformers.distributed import DistributedConfig

# In both of these ways each rank has a part of the weight, but the whole input and the whole output.
GATHER_OUTPUT = "colwise_gather_output"
SPLIT_INPUT = "rowwise_split_input"

# Inside an MLP, each rank keeps its own part of the activations from the first two projections to the third.
MLP_TP_PLAN = {"gate_proj": "colwise", "up_proj": "colwise", "down_proj": "rowwise"}
# Attention's projections are shared out, while its recurrence and its cache are whole on each rank.
LAYER_TP_PLAN = {
    "self_attn.q_proj": GATHER_OUTPUT,
    "self_attn.k_proj": GATHER_OUTPUT,
    "self_attn.v_proj": GATHER_OUTPUT,
    "self_attn.g_proj": GATHER_OUTPUT,
    "self_attn.q_b_proj": GATHER_OUTPUT,
    "self_attn.o_proj": SPLIT_INPUT,
    "block_sparse_moe.routed_expert_down_proj": GATHER_OUTPUT,
    "block_sparse_moe.routed_expert_up_proj": GATHER_OUTPUT,
    **{f"mlp.{name}": style for name, style in MLP_TP_PLAN.items()},
    **{f"block_sparse_moe.shared_experts.{name}": style for name, style in MLP_TP_PLAN.items()},
}
ATTENTION_OR_ITS_PROJECTION = re.compile(r"\.self_attn(\.\w+_proj)?$")


class Meshes(Protocol):
    """transformers' arrangement of the ranks, which has a mesh for each kind of parallelism."""

    def get_mesh(self, name: str, /) -> "DeviceMesh": ...


class DeferredSharding(NamedTuple):
    """A call to transformers' `shard(model, config, meshes)` that has been put off.

    transformers would shard a model before the checkpoint has said what is packed, and the plans depend on that.
    """

    config: "DistributedConfig"
    meshes: Meshes
    shard: Callable[..., object]

    def apply(self, model: PreTrainedModel) -> None:
        """Shard a model whose packed modules are in place."""
        dispatcher = self.expert_dispatcher()
        if dispatcher is not None:
            set_dispatcher(model, dispatcher)
        prefix = base_model_prefix(model)
        # The dispatcher shares out the experts, so transformers is told to leave them alone.
        ep_plan = {f"{prefix}layers.*.block_sparse_moe.experts": "replicate"}
        set_parallel_plans(model, tensor=tp_plan(model, prefix), expert=ep_plan, fsdp=fsdp_plan(model, prefix))
        self.shard(model, self.config, self.meshes)
        # The ranks' batches differ along both of these axes. A mean over one and then the other is the mean over all.
        for axis in ("fsdp", "dp_replicate"):
            if getattr(self.config, f"{axis}_size", 1) > 1:
                ReplicatedAdapters(self.meshes.get_mesh(axis).get_group()).attach(model)

    def expert_dispatcher(self) -> ExpertParallel | None:
        """Return what takes tokens to the experts of other ranks, if there is expert parallelism."""
        if getattr(self.config, "ep_size", 1) == 1:
            return None
        ep_mesh = self.meshes.get_mesh("ep")
        tp_mesh = self.meshes.get_mesh("tp")
        return ExpertParallel(
            group=ep_mesh.get_group(),
            tp_group=tp_mesh.get_group(),
            rank=ep_mesh.get_local_rank(),
            size=ep_mesh.size(),
            tp_size=tp_mesh.size(),
        )


def set_dispatcher(model: nn.Module, dispatcher: ExpertParallel) -> None:
    for module in model.modules():
        if isinstance(module, LatentMoE):
            if not isinstance(module.experts, PackedExperts):
                raise ValueError("Expert parallelism is for MXFP4 experts. FSDP alone shards float ones")
            module.dispatcher = dispatcher


def base_model_prefix(model: PreTrainedModel) -> str:
    """Return what the names of the base model's modules start with, such as "language_model.model."."""
    for name, module in model.named_modules():
        if name and module is model.base_model:
            return f"{name}."
    return ""


def tp_plan(model: PreTrainedModel, prefix: str) -> dict[str, str]:
    """Return the rules of tensor parallelism that this model has modules for."""
    shardable = shardable_names(model.base_model.layers)
    plan = {f"{prefix}layers.*.{name}": style for name, style in LAYER_TP_PLAN.items() if name in shardable}
    plan[f"{prefix}embed_tokens"] = "embedding_rowwise"
    head = model.get_output_embeddings()
    for name, module in model.named_modules():
        if module is head and not isinstance(module, PackedLinear):
            plan[name] = GATHER_OUTPUT
    return plan


def shardable_names(layers: nn.ModuleList) -> set[str]:
    """Name the modules within a layer that may be sharded. A packed matrix stays whole, as does the rest of its MLP."""
    names = set()
    unsharded = set()
    for layer in layers:
        for name, module in layer.named_modules():
            names.add(name)
            if not isinstance(module, PackedLinear):
                continue
            unsharded.add(name)
            parent, _, own_name = name.rpartition(".")
            if own_name in MLP_TP_PLAN:
                unsharded.update(f"{parent}.{sibling}" for sibling in MLP_TP_PLAN)
    return names - unsharded


def fsdp_plan(model: PreTrainedModel, prefix: str) -> dict[str, str]:
    """Return the modules whose parameters FSDP gathers as one group.

    A group must have a single dtype, and KDA has float32 parameters in a bf16 model too. There each of attention's
    projections is a group, which leaves only the float32 parameters to the attention module itself.
    """
    patterns = [f"{prefix}layers.*"]
    if model.dtype.itemsize < 4:
        for name, _ in model.named_modules():
            if ATTENTION_OR_ITS_PROJECTION.search(name):
                patterns.append(re.sub(r"\.\d+\.", ".*.", name))
    return dict.fromkeys(patterns, "free_full_weight")


def world_sizes() -> tuple[int, int]:
    """Return the number of processes that torchrun started on this machine, and the number on all machines."""
    local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    return local_world_size, max(local_world_size, world_size)


def is_sharded(tensors: Mapping[str, Tensor]) -> bool:
    return any(hasattr(tensor, "full_tensor") for tensor in tensors.values())


def gather_on_first_rank(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the whole tensors on the first rank, and nothing on the others, which must call this too."""
    whole_tensors = {}
    for name, tensor in tensors.items():
        whole = tensor.full_tensor().cpu() if hasattr(tensor, "full_tensor") else tensor
        if dist.get_rank() == 0:
            whole_tensors[name] = whole
    return whole_tensors
