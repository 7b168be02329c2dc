"""Which matrices of a *prepared container* are rounded to int8 or int4. That is most of the float projections."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from ..checkpoint.quirks import strip_model_prefix
from ..network.kda import KimiDeltaAttention
from ..network.layers import MLP
from ..network.linear import PackedLinear
from ..network.mla import LatentAttention
from ..network.moe import LatentMoE
from ..weights.formats import INT4, INT8, Format


class RoundingRule(NamedTuple):
    """The projections of a module that are rounded, and the setting that gives their bits."""

    setting: str
    projections: tuple[str, ...]


RULES_BY_PARENT: dict[type[nn.Module], RoundingRule] = {
    KimiDeltaAttention: RoundingRule("bits", ("q_proj", "k_proj", "v_proj", "g_proj", "o_proj")),
    LatentMoE: RoundingRule("bits", ("routed_expert_down_proj", "routed_expert_up_proj")),
    MLP: RoundingRule("bits", ("gate_proj", "up_proj", "down_proj")),
    LatentAttention: RoundingRule(
        "mla_bits", ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "g_proj", "o_proj")
    ),
}
HEAD_RULE = RoundingRule("head_bits", ("lm_head",))  # The class of the head's parent depends on the model's.


def choose_formats(model: nn.Module, bits: Mapping[str, int]) -> dict[str, Format]:
    """Return the format of each weight to round, by its name without the model's prefix. MXFP4 stays as it is."""
    formats = {}
    for name, module in model.named_modules():
        if not isinstance(module, nn.Linear) or isinstance(module, PackedLinear):
            continue
        parent_name, _, projection = name.rpartition(".")
        rule = RULES_BY_PARENT.get(type(model.get_submodule(parent_name)), HEAD_RULE)
        if projection in rule.projections:
            is_int4 = bits[rule.setting] == 4 and INT4.fits(module.in_features)
            formats[f"{strip_model_prefix(name)}.weight"] = INT4 if is_int4 else INT8
    return formats
