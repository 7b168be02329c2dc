"""The weights of a model that is made from a config alone."""

import math

from torch import nn
from transformers import initialization as init

from .expert_lora import AdapterSite
from .indexer import IndexProjection
from .kda import KimiDeltaAttention, ShortConv
from .linear import PackedLinear
from .router import Router
from .vision import PositionTable


def initialize(module: nn.Module, std: float) -> bool:
    """Draw the weights that a module holds itself. Return False for a kind that transformers' defaults should get."""
    if isinstance(module, PackedLinear | AdapterSite):
        return True  # These have no float weights.
    if isinstance(module, nn.Linear | IndexProjection | nn.Embedding | PositionTable):
        init.normal_(module.weight, std=std)
    elif isinstance(module, Router):
        init.normal_(module.weight, std=std)
        init.zeros_(module.e_score_correction_bias)
    elif isinstance(module, ShortConv):
        bound = module.weight.shape[-1] ** -0.5
        init.uniform_(module.weight, -bound, bound)
    elif isinstance(module, KimiDeltaAttention):
        # With either form of the gate, channels start out forgetting over about ten to a thousand tokens.
        init.zeros_(module.A_log)
        shift = math.log(-(module.gate_lower_bound or -1.0))
        init.uniform_(module.dt_bias, math.log(0.001) - shift, math.log(0.1) - shift)
    else:
        return False
    return True
