"""A loaded model's budget at work: before each pass, the cache of experts gives way to what the pass needs."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .budget import LEAST_CHUNK, Plan, Work
from .direct_reads import Reader
from .expert_cache import ExpertCache
from .mappings import Mappings
from .ops import is_being_traced


@dataclass
class Placement:
    """A model that was not loaded from files has an empty one."""

    mappings: Mappings = field(default_factory=Mappings)
    plan: Plan | None = None
    work: Work | None = None  # None for a toy, whose work is not counted
    reader: Reader | None = None  # None if all is in memory
    cache: ExpertCache | None = None
    streams_layers: bool = False
    stores: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)  # of prefixes
    vision_bytes: int = 0  # of the mapped tower, once an image has needed it

    def __deepcopy__(self, memo: dict[int, object]) -> "Placement":
        return self  # copies of a model share its files and its cache

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def check_files(self) -> None:
        if not is_being_traced():
            self.mappings.check()

    def room_beside(self, needed: Callable[[Work], int]) -> int:
        assert self.plan is not None
        spare = self.plan.spare - self.vision_bytes - sum(store.budget for store in self.stores)
        if self.work is None:
            return spare
        return spare + self.work.of_pass(1, LEAST_CHUNK, LEAST_CHUNK) - needed(self.work)

    def make_room(
        self, rows: int, tokens: int, seen: int, logits: int, is_recomputed: bool, others: Sequence[int] = ()
    ) -> None:
        """`others` are the lengths of further caches that take part."""

        def needed(work: Work) -> int:
            kept = work.of_training(rows, tokens, is_recomputed) if torch.is_grad_enabled() else 0
            kept += sum(work.of_context(1, length, is_prompt=False) for length in others)
            # The allocator may hold on to what the last prompt took, so a step is never counted as less.
            return max(
                work.of_pass(1, LEAST_CHUNK, LEAST_CHUNK), kept + work.of_pass(rows, tokens, seen + tokens, logits)
            )

        self.lend(needed)

    def lend(self, needed: Callable[[Work], int]) -> None:
        if self.cache is not None:
            self.cache.resize(self.room_beside(needed))

    def holds(self, lengths: Sequence[int]) -> bool:
        """Whether caches of these lengths fit the budget together, if the cache of experts gives way."""
        return (
            self.work is None
            or self.room_beside(
                lambda work: (
                    sum(work.of_context(1, length, is_prompt=False) for length in lengths)
                    + LEAST_CHUNK * work.per_token
                )
            )
            >= 0
        )

    def chunk_size(self, rows: int, tokens: int, context: int) -> int:
        """The tokens of each row that go through the layers together: as many as fit, in equal chunks."""
        if self.work is None:
            return tokens
        room = self.room_beside(lambda work: work.of_context(rows, context, is_prompt=True) + rows * work.per_logits)
        most = max(1, max(LEAST_CHUNK, room // self.work.per_token) // rows)
        return -(-tokens // -(-tokens // most))


def in_one_turn(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Reads go on between the modules of a pass, and end with it. Passes on other threads wait."""

    @functools.wraps(forward)
    def run(model: Any, *args: Any, **kwargs: Any) -> Any:
        reader = model.base_model.placement.reader
        with contextlib.nullcontext() if reader is None else reader.turn():
            return forward(model, *args, **kwargs)

    return run
