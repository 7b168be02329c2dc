"""Fitting a model to a checkpoint's headers: which matrices are packed, and whether every tensor is there.

A matrix is *packed* if it is stored as low-bit codes and their scales, and not as floats. The full checkpoint has
half a million tensors, so the loops that visit each one must stay cheap.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from ..configuration_kimi_k3 import KimiK3TextConfig
from ..network.experts import FloatExperts, PackedExperts
from ..network.linear import PackedLinear
from ..network.moe import LatentMoE
from ..weights.formats import INT4, INT8, MXFP4, MXFP4_DESCRIPTION, Format
from ..weights.headers import DTYPE_NAMES, DTYPES, CheckpointError, StoredTensor
from .quirks import has_free_shape, strip_model_prefix

StoredTensors = dict[str, StoredTensor]
# The dtype and the shape that a tensor must have. A dtype of None allows any float, and a shape of None any shape.
Requirement = tuple[torch.dtype | None, tuple[int, ...] | None]

VISION_PREFIXES = ("vision_tower.", "mm_projector.")
HEAD_PREFIX = "lm_head."
SCORE_PREFIX = "score."  # This is the head of a classifier.
SCORE_WEIGHT = f"{SCORE_PREFIX}weight"
INDEXER_MARK = ".indexer.wk.weight"  # Every indexer has this tensor.
# A tensor whose name ends like this gives away a format that is not implemented.
UNSUPPORTED_FORMATS = {
    "_global_scale": "NVFP4",
    ".weight_scale_2": "NVFP4",
    ".weight_scale_inv": "FP8",
}
MAX_LISTED_NAMES = 3


class TensorAssignment(NamedTuple):
    """Where each part of a model lies in the checkpoint's files. Every stored tensor is in exactly one field."""

    state_dict: StoredTensors  # These are the float parameters and buffers, under the model's names.
    experts: dict[PackedExperts, dict[str, StoredTensors]]  # For "w1", "w2" and "w3", each expert's codes and scales.
    projections: dict[PackedLinear, StoredTensors]  # Each has its codes, and then its scales.
    carried: StoredTensors  # The model does not run these, and saves them again as they came.


class Inventory:
    """The checkpoint's tensors that no part of the model has claimed yet. Names may have any class's prefix."""

    def __init__(self, stored: Mapping[str, StoredTensor]) -> None:
        check_formats_are_supported(stored)
        self.unclaimed = {strip_model_prefix(name): entry for name, entry in stored.items()}
        if len(self.unclaimed) < len(stored):
            raise CheckpointError("The checkpoint holds some tensors twice, with and without `language_model.`")

    def __contains__(self, name: str) -> bool:
        return strip_model_prefix(name) in self.unclaimed

    def has_prefix(self, prefixes: tuple[str, ...]) -> bool:
        return any(name.startswith(prefixes) for name in self.unclaimed)

    def format_of(self, module_name: str) -> Format | None:
        """Return the packed format of a projection, or None if it is stored as floats."""
        # Only its scales set a prepared matrix apart. int8 has one for each row, and int4 one for each group in a row.
        scales = self.unclaimed.get(strip_model_prefix(f"{module_name}.weight.qs"))
        if scales is not None:
            return INT8 if len(scales.shape) < 2 else INT4
        return MXFP4 if f"{module_name}.weight_packed" in self else None

    def claim(self, requirements: Mapping[str, Requirement]) -> StoredTensors:
        """Take these tensors, in this order. Raise if one is missing, or has the wrong dtype or shape."""
        claimed = {}
        missing = []
        for name in requirements:
            entry = self.unclaimed.pop(strip_model_prefix(name), None)
            if entry is None:
                missing.append(name)
            else:
                claimed[name] = entry
        if missing:
            raise CheckpointError(f"The checkpoint lacks {list_names(missing)}")

        # Going backwards checks scales before their codes, since the scales decide what the codes must be.
        for name, entry in reversed(claimed.items()):
            dtype, shape = requirements[name]
            stored_dtype = DTYPES[entry.dtype]
            has_right_dtype = stored_dtype.is_floating_point if dtype is None else stored_dtype == dtype
            if not has_right_dtype:
                raise wrong_dtype_error(name, entry, dtype)
            if shape is not None and shape != entry.shape:
                raise CheckpointError(
                    f"{name} in {entry.path} has the shape {list(entry.shape)}, and the config needs {list(shape)}"
                )
        return claimed

    def claim_by_prefix(self, prefixes: tuple[str, ...]) -> StoredTensors:
        """Take every tensor whose name starts with one of these, unchecked."""
        names = [name for name in self.unclaimed if name.startswith(prefixes)]
        return {name: self.unclaimed.pop(name) for name in names}

    def check_all_claimed(self) -> None:
        if self.unclaimed:
            reason = ""
            if f"{HEAD_PREFIX}weight" in self:
                reason = ", as tie_word_embeddings is set"
            elif any(name.endswith(INDEXER_MARK) for name in self.unclaimed):
                reason = ". An indexer marks Kimi-K3.1, whose config needs a dsa_config"
            raise CheckpointError(f"The config has no place for the checkpoint's {list_names(self.unclaimed)}{reason}")


def match_tensors(model: PreTrainedModel, stored: StoredTensors, dtype: torch.dtype) -> TensorAssignment:
    """Reshape a model on the meta device after a checkpoint, and assign every stored tensor to a part of it.

    The model gets packed modules where the checkpoint has packed matrices, and loses its vision tower if the
    checkpoint has none. A classifier's head may be missing. Any other difference raises a `CheckpointError`.
    """
    inventory = Inventory(stored)
    if hasattr(model, "vision_tower") and not inventory.has_prefix(VISION_PREFIXES):
        model.vision_tower = None
        model.mm_projector = None
    follow_packing(model, inventory, dtype)

    requirements = state_dict_requirements(model)
    if is_classifier(model):
        # transformers draws a head that is missing, and judges one of another shape, with its usual messages.
        del requirements[SCORE_WEIGHT]
        if SCORE_WEIGHT in inventory:
            requirements[SCORE_WEIGHT] = (None, None)
    state_dict = inventory.claim(requirements)
    experts = {}
    projections = {}
    for name, module in model.named_modules():
        prefix = f"{name}."
        if isinstance(module, PackedExperts):
            experts[module] = {matrix: inventory.claim(module.tensor_specs(prefix, matrix)) for matrix in module.shapes}
        elif isinstance(module, PackedLinear):
            projections[module] = inventory.claim(module.tensor_specs(prefix))
    carried = inventory.claim_by_prefix(carried_prefixes(model))
    inventory.check_all_claimed()
    return TensorAssignment(state_dict, experts, projections, carried)


def state_dict_requirements(model: PreTrainedModel) -> dict[str, Requirement]:
    """List the float tensors that a checkpoint must have. A head that is tied to the embeddings is not stored."""
    return {
        name: (None, None if has_free_shape(name) else tensor.shape)
        for name, tensor in model.state_dict().items()
        if name not in model.all_tied_weights_keys
    }


def carried_prefixes(model: PreTrainedModel) -> tuple[str, ...]:
    """Return the prefixes of the parts that a checkpoint may have, though this model does not run them."""
    prefixes: list[str] = []
    if getattr(model, "vision_tower", None) is None:
        prefixes += VISION_PREFIXES
    if not model.can_generate():
        prefixes.append(HEAD_PREFIX)
    if not is_classifier(model):
        prefixes.append(SCORE_PREFIX)
    return tuple(prefixes)


def is_classifier(model: PreTrainedModel) -> bool:
    return isinstance(getattr(model, "score", None), nn.Module)


# Packed modules


def follow_packing(model: PreTrainedModel, inventory: Inventory, dtype: torch.dtype) -> None:
    """Replace modules, so that the model has packed exactly what the files have packed.

    The config has its own list of packed layers, but in the released checkpoint that list is wrong.
    """
    config: KimiK3TextConfig = model.config.get_text_config()
    with torch.device("meta"):
        for name, module in list(model.named_modules()):
            if isinstance(module, LatentMoE):
                experts_class = stored_experts_class(name, inventory)
                if experts_class is not None and not isinstance(module.experts, experts_class):
                    module.experts = experts_class(config, module.num_experts).to(dtype)
            elif isinstance(module, nn.Linear) and ".experts." not in name:
                format = inventory.format_of(name)
                if format is not None:
                    model.set_submodule(name, packed_projection(name, module, format, dtype))
    update_packed_format(model)


def stored_experts_class(moe_name: str, inventory: Inventory) -> type[PackedExperts | FloatExperts] | None:
    """Tell from a layer's first expert how all its experts are stored. If that one is missing, return None."""
    first_matrix = f"{moe_name}.experts.0.w1"
    if f"{first_matrix}.weight_packed" in inventory or f"{first_matrix}.weight_scale" in inventory:
        return PackedExperts
    if f"{first_matrix}.weight" in inventory:
        return FloatExperts
    return None


def packed_projection(name: str, linear: nn.Linear, format: Format, dtype: torch.dtype) -> PackedLinear:
    """Make the packed module, with no weights yet, that takes the place of a float projection."""
    if not format.fits(linear.in_features):
        _, scales_suffix = format.suffixes
        raise CheckpointError(
            f"{name}.{scales_suffix} marks {format.name}, which needs a multiple of {format.group_size} columns, "
            f"and the config gives {linear.in_features}"
        )
    return PackedLinear(linear.in_features, linear.out_features, format, dtype)


def update_packed_format(model: PreTrainedModel) -> None:
    """Make the config say whether any of the model's weights are MXFP4. A description that it has already is kept."""
    config = model.config.get_text_config()
    if not any(map(is_mxfp4, model.modules())):
        config.packed_format = None
    elif not config.packed_format:
        config.packed_format = MXFP4_DESCRIPTION


def is_mxfp4(module: nn.Module) -> bool:
    return isinstance(module, PackedExperts) or getattr(module, "format", None) is MXFP4


# Errors


def check_formats_are_supported(stored: Mapping[str, StoredTensor]) -> None:
    suffixes = tuple(UNSUPPORTED_FORMATS)
    for name in stored:
        if name.endswith(suffixes):
            format_name = next(UNSUPPORTED_FORMATS[suffix] for suffix in suffixes if name.endswith(suffix))
            raise CheckpointError(f"{name} in {stored[name].path} marks {format_name}, which is not implemented")


def wrong_dtype_error(name: str, entry: StoredTensor, required: torch.dtype | None) -> CheckpointError:
    required_name = "a float" if required is None else DTYPE_NAMES[required]
    message = f"{name} in {entry.path} is {entry.dtype}, not {required_name}"
    if entry.dtype == "U8" and name.endswith(".weight"):  # It looks like a prepared matrix that has lost its scales.
        message += f", and there is no {name}.qs"
    return CheckpointError(message)


def list_names(names: Iterable[str]) -> str:
    """Give the first few names for an error message, and count the rest."""
    ordered = sorted(names)
    text = ", ".join(ordered[:MAX_LISTED_NAMES])
    if len(ordered) > MAX_LISTED_NAMES:
        text += f" and {len(ordered) - MAX_LISTED_NAMES:,} more"
    return text
