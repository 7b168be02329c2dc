"""Keeping snapshots of earlier prompts, so that a new one is fed only from where it differs."""

import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..offload.budget import ActivationMemory, parse_size
from ..offload.free_memory import free_memory
from ..offload.host_memory import HostMemory
from .fingerprint import version
from .model_cache import KimiK3Cache
from .snapshots import UNKNOWN, Snapshot

MOST_SNAPSHOTS, MOST_MARKS = 256, 8  # in all, and for one prompt
BUDGET_SHARE = 8
LEAST_GAIN = 16  # tokens that a snapshot inside a message must save


def common_length(a: Tensor, b: Tensor) -> int:
    length = min(len(a), len(b))
    differences = (a[:length] != b[:length]).nonzero()
    return int(differences[0]) if len(differences) else length


def parts_of(snapshot: Snapshot) -> dict[int, int]:
    """The bytes of each, by its identity."""
    states = sum(part.nbytes for state in snapshot.states.values() for part in state)
    spans = {id(span): sum(latents.nbytes for latents in span.values()) for span in snapshot.latents}
    return spans | {id(snapshot): states + snapshot.tokens.nbytes}


class PrefixStore:
    """Snapshots of single sequences, within `budget` bytes of the host's memory. The least recently used go first."""

    def __init__(self, model: Any, host_memory: HostMemory, budget: int | str | None = None) -> None:
        self.model, self.lock = model, threading.RLock()
        if budget is not None:
            self.budget = parse_size(budget, "The budget for prefixes")
        elif host_memory.plan is None:
            self.budget = free_memory() // BUDGET_SHARE
        else:
            self.budget = min(host_memory.plan.budget // BUDGET_SHARE, host_memory.plan.spare // 2)
        self.state_bytes = max(1, ActivationMemory(model.config.get_text_config(), model.dtype.itemsize).state)
        ends = model.generation_config.eos_token_id
        self.message_ends = torch.tensor([] if ends is None else ends, dtype=torch.long, device="cpu")
        self.marking: weakref.WeakKeyDictionary[KimiK3Cache, object] = weakref.WeakKeyDictionary()
        self.reused_tokens, self.watches_model = 0, True  # a look at the weights takes a few ms for each prompt
        self.clear()
        host_memory.prefix_stores.add(self)

    def __deepcopy__(self, memo: dict[int, object]) -> "PrefixStore":
        return self

    def __len__(self) -> int:
        return len(self.snapshots)

    def clear(self) -> None:
        with self.lock:
            self.snapshots: dict[Snapshot, dict[int, int]] = {}  # from the least recently used, with their parts
            self.users: Counter[int] = Counter()
            self.nbytes, self.version = 0, version(self.model)

    def resume(self, cache: KimiK3Cache, tokens: Tensor) -> None:
        """Put the longest snapshot that leaves some of `tokens [length]` to feed into an empty cache, and mark it."""
        with self.lock:
            if self.watches_model and version(self.model) != self.version:
                self.clear()
            tokens = tokens.cpu()
            shared = {snapshot: common_length(snapshot.tokens[0], tokens[:-1]) for snapshot in self.snapshots}
            if found := longest(snapshot for snapshot, length in shared.items() if length == snapshot.length):
                self.snapshots[found] = self.snapshots.pop(found)
                cache.restore(found)
            self.reused_tokens += (start := cache.get_seq_length())
            pending = sum(len(other.marks) for other in self.marking)
            room = min(MOST_MARKS, max(1, self.budget // 2 // self.state_bytes) - pending)
            if self.budget > self.state_bytes:
                cache.mark(self.worth_keeping(tokens, start, max(shared.values(), default=0))[: max(0, room)])
            self.marking[cache] = self.version
            self.shrink()

    def worth_keeping(self, tokens: Tensor, start: int, fork: int) -> list[int]:
        """The likeliest first: the last two messages' ends, where earlier prompts went another way, and other ends."""
        ends = (torch.isin(tokens[:-1], self.message_ends).nonzero().flatten() + 1).tolist()
        last = ends[:-3:-1] or [len(tokens) - 1]
        forks = [fork] if fork - max([start, *(end for end in ends if end <= fork)]) >= LEAST_GAIN else []
        before_fork = [end for end in ends if end <= fork][-1:]
        spread = ends[:: max(1, len(ends) // 3)]
        order = itertools.chain(last[:1], forks, before_fork, last[1:], ends[:3], spread)
        return [length for length in dict.fromkeys(order) if length > start]

    def keep(self, cache: KimiK3Cache, is_finished: bool = True) -> None:
        """Take the snapshots at the marks that a resumed cache has passed, and at its end if it is finished."""
        length, marks = cache.get_seq_length(), cache.marks
        lengths = [mark for mark in marks if mark <= length] + [length] * is_finished
        with self.lock:
            if lengths and cache.rows == 1 and self.marking.get(cache) is self.version:
                for end in lengths:
                    cache.mark(marks)
                    self.add(cache, end)
                    marks = [mark for mark in marks if mark != end]
            cache.mark([] if is_finished else [mark for mark in marks if mark > length])
            self.shrink()

    def add(self, cache: KimiK3Cache, length: int) -> None:
        tokens = cache.tokens[0, :length].cpu()
        earlier = longest(x for x in self.snapshots if torch.equal(x.tokens[0], tokens[: x.length]))
        if earlier is not None and earlier.length == length:
            self.snapshots[earlier] = self.snapshots.pop(earlier)
        elif self.state_bytes + length * cache_bytes_per_token(cache) <= self.budget and UNKNOWN not in tokens:
            snapshot = cache.snapshot(length, earlier)
            self.snapshots[snapshot] = parts = parts_of(snapshot)
            self.nbytes += sum(size for part, size in parts.items() if not self.users[part])
            self.users.update(parts.keys())

    def shrink(self) -> None:
        room = self.budget - self.state_bytes * sum(len(cache.marks) for cache in self.marking)
        while self.snapshots and (self.nbytes > room or len(self.snapshots) > MOST_SNAPSHOTS):
            for part, size in self.snapshots.pop(next(iter(self.snapshots))).items():
                self.users[part] -= 1
                if not self.users[part]:
                    self.nbytes -= size
                    del self.users[part]


def longest(snapshots: Iterable[Snapshot]) -> Snapshot | None:
    return max(snapshots, key=lambda snapshot: snapshot.length, default=None)


def cache_bytes_per_token(cache: KimiK3Cache) -> int:
    return 8 + sum(layer.buffer[0, 0, 0].nbytes for layer in cache.mla_layers().values())
