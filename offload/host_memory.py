"""A model's budget on the host at work: before each pass, the cache of experts gives way to what the pass needs."""

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch

from ..internals.torch import is_being_traced
from ..weights.mappings import Mappings
from .budget import MIN_CHUNK_TOKENS, ActivationMemory, MemoryPlan, PassSize
from .direct_reads import Reader
from .disk_experts import ExpertCache


class HasBudget(Protocol):
    """Something else that takes a part of the model's budget, such as a store of prefixes."""

    budget: int


@dataclass
class HostMemory:
    """The files, the plan and the cache of a loaded model. One that was not loaded from files has an empty one."""

    mappings: Mappings = field(default_factory=Mappings)
    plan: MemoryPlan | None = None
    activations: ActivationMemory | None = None  # It is None for a toy model, whose passes are not counted.
    reader: Reader | None = None  # It is None if all the weights are in memory.
    expert_cache: ExpertCache | None = None
    streams_layers: bool = False  # Some decoder layer has weights on disk.
    prefix_stores: weakref.WeakSet[HasBudget] = field(default_factory=weakref.WeakSet)
    vision_bytes: int = 0  # The mapped vision tower counts once an image has needed it.

    def __deepcopy__(self, memo: dict[int, object]) -> "HostMemory":
        return self  # Copies of a model share its files and its cache.

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def check_files(self) -> None:
        """Raise if a mapped shard has been cut short, since touching it would end the process."""
        if not is_being_traced():
            self.mappings.check()

    def reserve(self, size: PassSize) -> None:
        """Resize the cache of experts, so that it leaves room for a pass."""
        if self.expert_cache is None:
            return
        needed = 0
        if self.activations is not None:
            needed = self.activations.for_pass(size.rows, size.tokens, size.num_cached + size.tokens, size.num_logits)
            needed += self.activations.for_caches(size.other_lengths)
            if torch.is_grad_enabled():
                needed += self.activations.for_training(size.rows, size.tokens, size.is_recomputed)
            # The allocator may keep what the last prompt took, so a decoding step is never counted as less.
            needed = max(needed, self.activations.for_min_chunk())
        self.reserve_bytes(needed)

    def reserve_bytes(self, num_bytes: int) -> None:
        if self.expert_cache is not None:
            self.expert_cache.resize(self.room_beside(num_bytes))

    def room_beside(self, num_bytes: int) -> int:
        """Return the bytes that the budget has left beside the weights and this many bytes of activations."""
        assert self.plan is not None
        spare = self.plan.spare_bytes - self.vision_bytes - sum(store.budget for store in self.prefix_stores)
        if self.activations is None:
            return spare
        return spare + self.activations.for_min_chunk() - num_bytes  # The plan has set that chunk's room aside.

    def fits(self, lengths: Sequence[int]) -> bool:
        """Tell whether caches of these lengths fit the budget together, if the cache of experts gives way."""
        if self.activations is None:
            return True
        needed = self.activations.for_caches(lengths) + MIN_CHUNK_TOKENS * self.activations.per_token
        return self.room_beside(needed) >= 0

    def chunk_size(self, rows: int, tokens: int, context: int) -> int:
        """Return the tokens of each row that go through the layers together: as many as fit, in equal chunks."""
        if self.activations is None:
            return tokens
        fixed = self.activations.for_context(rows, context, is_prompt=True) + rows * self.activations.per_logits
        fitting_tokens = max(MIN_CHUNK_TOKENS, self.room_beside(fixed) // self.activations.per_token)
        num_chunks = math.ceil(tokens / max(1, fitting_tokens // rows))
        return math.ceil(tokens / num_chunks)
