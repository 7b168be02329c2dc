"""Where the tensors of published checkpoints differ from the model's parameters. The modules know nothing of this."""

import math
from collections.abc import Callable, Mapping

import torch.nn.functional as F
from torch import Tensor

from ..configuration_kimi_k3 import KimiK3TextConfig

# Even a bf16 checkpoint has these in float32, and they stay so when the model is cast.
ALWAYS_FLOAT32 = (
    "q_conv1d.weight",
    "k_conv1d.weight",
    "v_conv1d.weight",
    "A_log",
    "dt_bias",
    "o_norm.weight",
    "e_score_correction_bias",
)
# The model classes hold the same tensors under different prefixes, and each loads the others' checkpoints.
MODEL_PREFIXES = ("language_model.", "model.")


def strip_model_prefix(name: str) -> str:
    """Return the part of a tensor's or a module's name that is the same in all model classes."""
    outer, inner = MODEL_PREFIXES
    return name.removeprefix(outer).removeprefix(inner)


def has_free_shape(name: str) -> bool:
    """Tell whether checkpoints store this tensor in several shapes, so that `sanitize` must reshape it.

    `A_log` has one value for each head. The released files append zeros, and other writers store `[1, 1, heads, 1]`.
    """
    return name.endswith(".A_log")


def sanitize(
    tensors: dict[str, Tensor], config: KimiK3TextConfig, describe: Callable[[str], str] = str
) -> dict[str, tuple[int, ...]]:
    """Give stored tensors the shapes of the model's parameters, in place, and return the shapes that they had.

    `describe` turns a tensor's name into the words for it in an error.
    """
    num_heads = config.linear_attn_config["num_heads"]
    stored_shapes = {}
    for name in list(filter(has_free_shape, tensors)):
        stored = tensors[name]
        stored_shapes[strip_model_prefix(name)] = tuple(stored.shape)
        if stored.shape == (num_heads,):
            continue
        values = stored.flatten()
        if len(values) < num_heads or len(values) != max(stored.shape):
            raise ValueError(
                f"{describe(name)} has the shape {list(stored.shape)}, and needs one value for {num_heads} heads"
            )
        if values[num_heads:].any():
            raise ValueError(f"{describe(name)} holds values that are not zero after those of its {num_heads} heads")
        tensors[name] = values[:num_heads].clone()  # safetensors refuses a model with a view of a larger tensor.
    return stored_shapes


def restore_stored_shapes(tensors: dict[str, Tensor], stored_shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Undo `sanitize`, in place, so that other engines find a saved checkpoint as they found the original."""
    for name in list(filter(has_free_shape, tensors)):
        values = tensors[name].detach().flatten()
        usual_shape = next(iter(stored_shapes.values()), values.shape)  # A layer may have moved since it was loaded.
        shape = stored_shapes.get(strip_model_prefix(name), usual_shape)
        tensors[name] = F.pad(values, (0, math.prod(shape) - len(values))).view(shape)
