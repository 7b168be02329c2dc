"""Keeping packed weights out of the state dicts of a model that accelerate's FSDP has sharded, as Trainer's does.

To resume, torch sends each tensor from the first rank to the others, and fails at any that is neither a parameter nor
a buffer. Packed weights are frozen and every rank has loaded them, so they need not travel. Nor need each checkpoint of
an adapter hold a copy of them.
"""

import os
from collections.abc import Mapping

from torch import Tensor
from transformers import PreTrainedModel
from transformers.integrations import is_fsdp_managed_module

from ..network.experts import PackedExperts
from ..network.linear import PackedLinear
from ..weights.packed_tensor import PackedTensor


def left_out_tensors(model: PreTrainedModel, prefix: str = "") -> dict[str, Tensor]:
    """Return what this model's state dict leaves out, which is nothing unless accelerate has sharded it."""
    if os.environ.get("ACCELERATE_USE_FSDP", "").lower() != "true" or not is_fsdp_managed_module(model):
        return {}
    tensors = {prefix + name: tensor for name, tensor in model.carried_tensors.items()}
    for name, module in model.named_modules():
        if isinstance(module, PackedExperts | PackedLinear):
            own = module.state_dict(prefix=f"{prefix}{name}.")
            tensors |= {key: tensor for key, tensor in own.items() if isinstance(tensor, PackedTensor)}
    return tensors


def leave_out(model: PreTrainedModel, state_dict: dict[str, Tensor], prefix: str, metadata: object) -> None:
    """This is a hook for `state_dict`."""
    for name in left_out_tensors(model, prefix):
        state_dict.pop(name, None)  # An inner model's hook may have been there first.


def with_left_out(model: PreTrainedModel, state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a state dict together with the model's own tensors for those that were left out of it."""
    left_out = left_out_tensors(model)
    if left_out and not state_dict:
        raise ValueError("Nothing was saved: FSDP gives only the first rank the weights. Turn off save_on_each_node")
    return {**left_out, **state_dict}
