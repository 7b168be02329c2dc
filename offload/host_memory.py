"""A model's budget on the host at work: before each pass, the cache of experts gives way to what the pass needs."""

import math
import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import psutil
import torch

from ..internals.torch import is_being_traced
from ..weights.mappings import Mappings
from .budget import MIN_CHUNK_TOKENS, RUNTIME_BYTES, ActivationMemory, MemoryPlan, PassSize, format_bytes
from .claims import LEDGER
from .direct_reads import Reader
from .disk_experts import ExpertCache
from .disk_matrix import DiskMatrix
from .free_memory import free_memory
from .slab_cache import SlabCache


class HasBudget(Protocol):
    """Something else that takes a part of the model's budget, such as a store of prefixes."""

    budget: int
    nbytes: int


@dataclass
class HostMemory:
    """The files, the plan and the cache of a loaded model. One that was not loaded from files has an empty one."""

    mappings: Mappings = field(default_factory=Mappings)
    plan: MemoryPlan | None = None
    activations: ActivationMemory | None = None  # It is None for a toy model, whose passes are not counted.
    reader: Reader | None = None  # It is None if all the weights are in memory.
    expert_cache: ExpertCache | None = None
    slab_cache: SlabCache = field(default_factory=lambda: SlabCache([], kept_free=0))
    applied_spare: int | None = None  # The caches were last fitted to so many spare bytes.
    streams_layers: bool = False  # Some decoder layer has weights on disk.
    prefix_stores: weakref.WeakSet[HasBudget] = field(default_factory=weakref.WeakSet)
    vision_bytes: int = 0  # The mapped vision tower counts once an image has needed it.

    def __post_init__(self) -> None:
        if self.plan is not None:
            LEDGER.claims[self.plan].user = weakref.ref(self)

    def __deepcopy__(self, memo: dict[int, object]) -> "HostMemory":
        if self.plan is not None:
            LEDGER.invalidate()  # The copy's float weights take some of what was spare.
        return self  # Copies of a model share its files and its cache.

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def check_files(self) -> None:
        """Raise if a mapped shard has been cut short, since touching it would end the process."""
        if not is_being_traced():
            self.mappings.check()

    # Sharing the memory with other models

    def finish_loading(self) -> None:
        if self.plan is not None:
            LEDGER.claims[self.plan].loading_thread = None

    def open_slab_cache(self, matrices: Sequence[DiskMatrix]) -> None:
        """Let these matrices on disk come into memory if the budget grows."""
        assert self.plan is not None
        prompt_room = 0 if self.activations is None else self.activations.prompt_room(free_memory())
        self.slab_cache = SlabCache(matrices, kept_free=max(self.plan.spare_bytes, prompt_room))

    def update_budget(self) -> None:
        """Take account of the models that have come or gone since the last call."""
        if self.plan is None or is_being_traced():
            return
        LEDGER.update()
        # The caches lag behind if this model was running when its share changed.
        if self.reader is not None and self.applied_spare != self.plan.spare_bytes:
            self.give_way(should_wait=False)

    @property
    def promised_bytes(self) -> int:
        return self.vision_bytes + sum(store.budget for store in self.prefix_stores)

    @property
    def stored_bytes(self) -> int:
        return sum(store.nbytes for store in self.prefix_stores)

    @property
    def cached_bytes(self) -> int:
        """The bytes that the caches of experts and of slabs have taken."""
        if self.expert_cache is None:
            return self.slab_cache.nbytes
        num_experts = sum(map(len, self.expert_cache.quotas.kept))
        return self.slab_cache.nbytes + num_experts * self.expert_cache.slot_size

    @property
    def cache_capacity(self) -> int:
        """The bytes that the cache of experts may take at present."""
        return 0 if self.expert_cache is None else self.expert_cache.quotas.capacity * self.expert_cache.slot_size

    def give_way(self, should_wait: bool) -> None:
        """Fit the caches to the plan's spare bytes. That cannot be done during a pass on another thread."""
        assert self.plan is not None
        if self.reader is None or not self.reader.lock.acquire(blocking=should_wait):
            return
        try:
            spare_bytes = self.plan.spare_bytes
            self.slab_cache.resize(spare_bytes - self.promised_bytes)
            self.shrink_cache(spare_bytes - self.promised_bytes - self.slab_cache.capacity)
            self.applied_spare = spare_bytes
        finally:
            self.reader.lock.release()

    def prepare_for_copy(self) -> None:
        """Empty the caches until the next call, since a copy of the model needs memory for its float weights."""
        if self.reader is not None:
            with self.reader.lock:
                self.applied_spare = None
                self.slab_cache.resize(0)
                self.shrink_cache(0)

    def shrink_cache(self, num_bytes: int) -> None:
        """Cut the cache of experts to at most this size, until the next pass."""
        if self.expert_cache is not None:
            self.expert_cache.resize(min(num_bytes, self.cache_capacity))

    # Passes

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
                needed += size.rows * size.num_cached * self.activations.per_expanded_token  # Autograd keeps them all.
            # The allocator may keep what the last prompt took, so a decoding step is never counted as less.
            needed = max(needed, self.activations.for_min_chunk())
        self.reserve_bytes(needed + size.kept_bytes)

    def leave_room(self, size: PassSize, logits_bytes: int) -> None:
        """Shrink the cache of experts for the logits of a call that has gone through the layers in chunks."""
        if logits_bytes:
            self.reserve(size._replace(tokens=1, num_cached=size.num_cached + size.tokens, kept_bytes=logits_bytes))

    def reserve_bytes(self, num_bytes: int) -> None:
        if self.expert_cache is not None:
            self.expert_cache.resize(self.room_beside(num_bytes))

    def room_beside(self, num_bytes: int) -> int:
        """Return the bytes that the budget has left beside the weights and this many bytes of activations."""
        assert self.plan is not None
        spare = self.plan.spare_bytes - self.promised_bytes - self.slab_cache.capacity
        if self.activations is None:
            return spare
        return spare + self.activations.for_min_chunk() - num_bytes  # The plan has set that chunk's room aside.

    def fits(self, lengths: Sequence[int]) -> bool:
        """Tell whether caches of these lengths fit the budget together, if the cache of experts gives way."""
        if self.activations is None:
            return True
        needed = self.activations.for_caches(lengths) + MIN_CHUNK_TOKENS * self.activations.per_token
        return self.room_beside(needed) >= 0

    def chunk_size(self, rows: int, tokens: int, context: int, kept_bytes: int = 0) -> int:
        """Return the tokens of each row that go through the layers together: as many as fit, in equal chunks."""
        if self.activations is None:
            return tokens
        fixed = self.activations.for_context(rows, context, is_prompt=True) + rows * self.activations.per_logits
        fitting_tokens = max(MIN_CHUNK_TOKENS, self.room_beside(fixed + kept_bytes) // self.activations.per_token)
        num_chunks = math.ceil(tokens / max(1, fitting_tokens // rows))
        return math.ceil(tokens / num_chunks)

    def reserve_for_head(self, wanted: int, hidden_bytes: int) -> int:
        """Return how many of the bytes that the head wants, beside its input and its logits, it may take."""
        assert self.activations is not None
        if wanted <= self.activations.min_head_bytes():
            return wanted
        granted = min(wanted, max(self.room_beside(hidden_bytes), self.activations.min_head_bytes()))
        self.shrink_cache(self.cache_capacity - granted)
        return granted

    # What no budget can hold

    def require_prompt(self, rows: int, tokens: int, num_cached: int, expands_context: bool) -> None:
        """Raise if the machine cannot hold this prompt's context, when it goes through a cache in chunks."""
        if self.activations is None or tokens <= MIN_CHUNK_TOKENS:
            return
        needed = self.activations.least_for_cache(rows, tokens, num_cached)
        if expands_context and rows == 1:  # The chunks of several rows may be so short that MLA absorbs instead.
            needed += (num_cached + tokens) * self.activations.per_expanded_token
        self.require(needed, rows, tokens)

    def require(self, num_bytes: int, rows: int, tokens: int) -> None:
        """Raise if a call is sure to take more than the machine has, since Linux would then kill the process."""
        if self.room_beside(num_bytes) >= 0 or sys.platform != "linux":
            return
        available = free_memory() + psutil.swap_memory().free + self.cached_bytes
        if num_bytes > available + RUNTIME_BYTES:  # The allocator may hold some memory that it can use again.
            raise MemoryError(
                f"A call on {rows:,} × {tokens:,} tokens needs at least {format_bytes(num_bytes)}, and this machine or "
                f"container has {format_bytes(available)} free. Pass fewer rows or tokens, or ask for fewer outputs, "
                "as with logits_to_keep=1 or use_cache=False"
            )
