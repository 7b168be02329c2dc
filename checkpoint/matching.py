"""Fitting a model to a checkpoint: what is packed, and whether every tensor is there."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ..network.experts import FloatExperts, PackedExperts
from ..network.linear import PackedLinear
from ..network.moe import LatentMoE
from ..weights.formats import INT4, INT8, MXFP4, MXFP4_DESCRIPTION, Format
from ..weights.headers import DTYPE_NAMES, DTYPES, CheckpointError, StoredTensor
from .quirks import has_free_shape, strip_model_prefix

StoredTensors = dict[str, StoredTensor]

VISION_PREFIXES = ("vision_tower.", "mm_projector.")
HEAD_PREFIX = "lm_head."
OTHER_FORMATS = {
    "_global_scale": "NVFP4",
    ".weight_scale_2": "NVFP4",
    ".weight_scale_inv": "FP8",
}


def list_names(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:3]) + (f" and {len(ordered) - 3:,} more" if len(ordered) > 3 else "")


class TensorAssignment(NamedTuple):
    """Where each part of a model lies in the files."""

    tensors: StoredTensors  # of the state dict, under the model's names
    experts: dict[PackedExperts, dict[str, StoredTensors]]
    projections: dict[PackedLinear, StoredTensors]  # codes and scales
    carried: StoredTensors  # not run, and saved again as they came


class Inventory:
    """The checkpoint's tensors that no part of the model has claimed yet."""

    def __init__(self, entries: Mapping[str, StoredTensor]) -> None:
        marks = tuple(OTHER_FORMATS)
        for name in entries:
            if name.endswith(marks):
                kind = next(kind for suffix, kind in OTHER_FORMATS.items() if name.endswith(suffix))
                raise CheckpointError(f"{name} in {entries[name].path} marks {kind}, which is not implemented")
        self.entries = {strip_model_prefix(name): entry for name, entry in entries.items()}
        if len(self.entries) < len(entries):
            raise CheckpointError("The checkpoint holds some tensors twice, with and without `language_model.`")

    def __contains__(self, name: str) -> bool:
        return strip_model_prefix(name) in self.entries

    def format_of(self, module: str) -> Format | None:
        """Only its scales mark a prepared matrix, and their rank tells the two forms apart."""
        if scales := self.entries.get(strip_model_prefix(f"{module}.weight.qs")):
            return INT8 if len(scales.shape) < 2 else INT4
        return MXFP4 if f"{module}.weight_packed" in self else None

    def claim(self, specs: Mapping[str, tuple[torch.dtype | None, tuple[int, ...] | None]]) -> StoredTensors:
        """Take these tensors. A dtype of None means any float, and a shape of None is not checked."""
        found = {name: self.entries.pop(strip_model_prefix(name), None) for name in specs}
        if missing := [name for name, entry in found.items() if entry is None]:
            raise CheckpointError(f"The checkpoint lacks {list_names(missing)}")
        entries = {name: entry for name, entry in found.items() if entry is not None}
        for name, entry in reversed(entries.items()):  # scales first, since they decide what their codes must be
            dtype, shape = specs[name]
            if not (DTYPES[entry.dtype] == dtype if dtype else DTYPES[entry.dtype].is_floating_point):
                needed = DTYPE_NAMES[dtype] if dtype else "a float"
                remark = f", and there is no {name}.qs" if entry.dtype == "U8" and name.endswith(".weight") else ""
                raise CheckpointError(f"{name} in {entry.path} is {entry.dtype}, not {needed}{remark}")
            if shape not in (None, entry.shape):
                raise CheckpointError(
                    f"{name} in {entry.path} has the shape {list(entry.shape)}, "
                    f"and the config needs {list(shape or ())}"
                )
        return entries

    def take_all(self, prefixes: tuple[str, ...]) -> dict[str, StoredTensor]:
        return {name: self.entries.pop(name) for name in [name for name in self.entries if name.startswith(prefixes)]}


def match(model: Any, stored: StoredTensors, dtype: torch.dtype) -> TensorAssignment:
    """Give every stored tensor to the state dict, to a packed matrix or to those carried, or raise."""
    inventory = Inventory(stored)
    if hasattr(model, "vision_tower") and not any(name.startswith(VISION_PREFIXES) for name in inventory.entries):
        model.vision_tower = model.mm_projector = None
    follow_packing(model, inventory, dtype)
    wanted = {name: tensor for name, tensor in model.state_dict().items() if name not in model.all_tied_weights_keys}
    entries = inventory.claim({name: (None, None if has_free_shape(name) else x.shape) for name, x in wanted.items()})
    banks, projections = {}, {}
    for name, module in model.named_modules():
        if isinstance(module, PackedExperts):
            banks[module] = {part: inventory.claim(module.tensor_specs(f"{name}.", part)) for part in module.shapes}
        elif isinstance(module, PackedLinear):
            projections[module] = inventory.claim(module.tensor_specs(f"{name}."))
    unused = () if getattr(model, "vision_tower", None) else VISION_PREFIXES
    carried = inventory.take_all(unused if model.can_generate() else (*unused, HEAD_PREFIX))
    if inventory.entries:
        reason = ", as tie_word_embeddings is set" if f"{HEAD_PREFIX}weight" in inventory else ""
        raise CheckpointError(f"The config has no place for the checkpoint's {list_names(inventory.entries)}{reason}")
    return TensorAssignment(entries, banks, projections, carried)


def follow_packing(model: Any, inventory: Inventory, dtype: torch.dtype) -> None:
    """Pack what the files have packed. The config's own list of packed layers is wrong in the released files."""
    config = model.config.get_text_config()
    with torch.device("meta"):
        for name, module in list(model.named_modules()):
            if isinstance(module, LatentMoE):
                first = f"{name}.experts.0.w1"
                packed = f"{first}.weight_packed" in inventory or f"{first}.weight_scale" in inventory
                kind = PackedExperts if packed else FloatExperts if f"{first}.weight" in inventory else None
                if kind is not None and not isinstance(module.experts, kind):
                    module.experts = kind(config).to(dtype)
            elif isinstance(module, nn.Linear) and ".experts." not in name and (format := inventory.format_of(name)):
                if not format.fits(module.in_features):
                    raise CheckpointError(
                        f"{name}.{format.suffixes[1]} marks {format.name}, which needs a multiple of {format.group} "
                        f"columns, and the config gives {module.in_features}"
                    )
                model.set_submodule(name, PackedLinear(module.in_features, module.out_features, format, dtype))
    describe_packing(model)


def describe_packing(model: Any) -> None:
    """Make the config say whether anything is MXFP4."""
    config = model.config.get_text_config()
    packed = any(isinstance(x, PackedExperts) or getattr(x, "format", None) is MXFP4 for x in model.modules())
    config.packed_format = (config.packed_format or MXFP4_DESCRIPTION) if packed else None
