"""Absorbing `kv_b_proj` into MLA's queries and outputs, so that attention can run on the latents themselves."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from ..internals import peft
from ..ops.dispatch import Ops
from ..weights.formats import PackedMatrix
from .linear import is_unmodified, matrix_of, plain_lora_factors


@dataclass(frozen=True, eq=False)
class Absorption:
    """A `kv_b_proj` that is just a matrix, plus the low-rank products of any LoRA adapters."""

    ops: Ops
    nope_dim: int
    matrix: Tensor | PackedMatrix
    adapters: Sequence[peft.LoraFactors] = ()

    @classmethod
    def of(cls, kv_b_proj: nn.Linear, ops: Ops, nope_dim: int) -> "Absorption | None":
        """Return None for a module that may do anything else, and so has to be called."""
        if is_unmodified(kv_b_proj):
            return cls(ops, nope_dim, matrix_of(kv_b_proj))
        adapters = plain_lora_factors(kv_b_proj)
        if adapters is None:
            return None
        layer: peft.PeftLayer = kv_b_proj
        if not is_unmodified(layer.base_layer) or any(map(drops_inputs, adapters)):
            return None
        return cls(ops, nope_dim, matrix_of(layer.base_layer), adapters)

    def absorb_query(self, query: Tensor) -> Tensor:
        """Turn queries for keys into queries for latents."""
        absorbed = self.ops.absorb_query(query, self.matrix, self.nope_dim)
        for adapter in self.adapters:
            a, b = factor_weights(adapter, query)
            low_rank = self.ops.absorb_query(query[..., : self.nope_dim], b, self.nope_dim)
            change = self.ops.linear(low_rank * adapter.scaling, a.T)
            absorbed = absorbed + F.pad(change, (0, query.shape[-1] - self.nope_dim))
        return absorbed

    def expand_values(self, mixed_latents: Tensor) -> Tensor:
        """Turn each head's mix of latents into the same mix of its values."""
        values = self.ops.expand_values(mixed_latents, self.matrix, self.nope_dim)
        for adapter in self.adapters:
            a, b = factor_weights(adapter, mixed_latents)
            low_rank = self.ops.linear(mixed_latents, a)
            values = values + self.ops.expand_values(low_rank * adapter.scaling, b, self.nope_dim)
        return values


def drops_inputs(adapter: peft.LoraFactors) -> bool:
    dropout = adapter.dropout
    return not (type(dropout) is nn.Identity or (type(dropout) is nn.Dropout and not dropout.training))


def factor_weights(adapter: peft.LoraFactors, like: Tensor) -> tuple[Tensor, Tensor]:
    return adapter.a.weight.to(like.dtype), adapter.b.weight.to(like.dtype)
