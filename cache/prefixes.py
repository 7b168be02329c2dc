"""Keeping snapshots of earlier prompts, so that a new prompt is fed only from where it differs.

KDA's state cannot be trimmed to a shorter prefix. So the store guesses, before a prompt is fed, at which lengths later
prompts will leave it. It marks those in the cache, and afterwards takes a snapshot at each.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..offload.budget import ActivationMemory, parse_size
from ..offload.free_memory import free_memory
from ..offload.host_memory import HostMemory
from ..ops.backends import logger
from .model_cache import KimiK3Cache
from .model_version import Version, text_version, vision_version
from .snapshots import UNKNOWN_ID, Snapshot, has_images

MAX_SNAPSHOTS = 256
MAX_MARKS_PER_PROMPT = 8
MIN_SAVED_TOKENS = 16  # A snapshot in the middle of a message must save this many tokens to be worth its memory.
DEFAULT_BUDGET_DIVISOR = 8
UNKNOWN_STATE_WARNING = (
    "Prefixes are not reused while the model is sharded, or has hooks, modules or methods of your own, "
    "because a store cannot tell whether those still compute the same."
)


class PrefixStore:
    """Snapshots of single sequences, within `budget` bytes of the host's memory. The least recently used go first.

    Call `resume` before feeding a prompt to a cache, and `keep` afterwards.
    """

    def __init__(self, model: PreTrainedModel, host_memory: HostMemory, budget: int | str | None = None) -> None:
        self.model = model
        self.lock = threading.RLock()
        self.budget = default_budget(host_memory) if budget is None else parse_size(budget, "The budget for prefixes")
        # This is the size of one sequence's state in all the KDA layers, which each snapshot and each mark costs.
        self.state_bytes = max(1, ActivationMemory(model.config.get_text_config(), model.dtype.itemsize).kda_state)
        eos_token_id = model.generation_config.eos_token_id
        self.eos_token_ids = torch.tensor([] if eos_token_id is None else eos_token_id, dtype=torch.long, device="cpu")
        # Each cache that went through `resume` is here, with the `epoch` of that moment.
        self.resumed_caches: weakref.WeakKeyDictionary[KimiK3Cache, object] = weakref.WeakKeyDictionary()
        self.reused_tokens = 0
        # Looking for changes reads the trunk for each prompt, so an owner who never changes the model may skip it.
        self.watches_model = True
        # The snapshots come from the model as these describe it.
        self.versions: dict[Callable[[PreTrainedModel], Version | None], Version] = {}
        self.clear()
        host_memory.prefix_stores.add(self)

    def __deepcopy__(self, memo: dict[int, object]) -> "PrefixStore":
        return self

    def __len__(self) -> int:
        return len(self.snapshots)

    def clear(self) -> None:
        """Drop all the snapshots. Caches that were resumed before this call will add none."""
        with self.lock:
            # Each snapshot has its `part_sizes` here, and the least recently used comes first.
            self.snapshots: dict[Snapshot, dict[int, int]] = {}
            self.part_references: Counter[int] = Counter()
            self.nbytes = 0
            self.epoch = object()

    def resume(self, cache: KimiK3Cache, tokens: Tensor) -> None:
        """Prepare an empty cache for the prompt `tokens [length]`.

        The cache gets the longest snapshot that the prompt starts with and that leaves a token to feed. It also gets
        marks at the lengths that deserve a new snapshot.
        """
        with self.lock:
            tokens = tokens.cpu()
            if self.watches_model and not self.follow_model(has_images(tokens)):
                return
            shared_lengths = {
                snapshot: common_prefix_length(snapshot.tokens[0], tokens[:-1]) for snapshot in self.snapshots
            }
            prefix = longest(snapshot for snapshot, length in shared_lengths.items() if length == snapshot.length)
            if prefix is not None:
                self.touch(prefix)
                cache.restore(prefix)
            num_cached = cache.get_seq_length()
            self.reused_tokens += num_cached

            if self.budget > self.state_bytes:
                fork = max(shared_lengths.values(), default=0)
                lengths = self.promising_lengths(tokens, num_cached, fork)
                cache.mark(lengths[: self.num_affordable_marks()])
            self.resumed_caches[cache] = self.epoch
            self.evict()

    def keep(self, cache: KimiK3Cache, is_finished: bool = True) -> None:
        """Take snapshots at the marks that a resumed cache has passed, and at its end if it is finished."""
        num_cached = cache.get_seq_length()
        lengths = [mark for mark in cache.marks if mark <= num_cached]
        marks_ahead = [mark for mark in cache.marks if mark > num_cached]
        if is_finished:
            lengths.append(num_cached)
            marks_ahead = []

        with self.lock:
            is_current = self.resumed_caches.get(cache) is self.epoch
            if is_current and cache.rows == 1:
                for length in lengths:
                    self.add(cache, length)
                    # This frees the state at once if the store did not take it.
                    cache.mark(mark for mark in cache.marks if mark != length)
            cache.mark(marks_ahead)
            self.evict()

    def follow_model(self, with_vision: bool) -> bool:
        """Drop the snapshots if the model has changed. Return False if that cannot be told, as under a user's hook."""
        # The vision tower is left unread for as long as no prompt has an image.
        describers = [text_version, vision_version] if with_vision else [text_version]
        for describe in describers:
            version = describe(self.model)
            if version is None:
                logger.warning_once(UNKNOWN_STATE_WARNING)
                return False
            if self.versions.setdefault(describe, version) != version:
                self.clear()
                self.versions[describe] = version
        return True

    # Choosing the marks

    def promising_lengths(self, tokens: Tensor, num_cached: int, fork: int) -> list[int]:
        """List the lengths past `num_cached` at which a later prompt may leave this one, the likeliest first.

        `fork` is the length at which this prompt leaves the most similar one in the store.
        """
        is_message_end = torch.isin(tokens[:-1], self.eos_token_ids)
        message_ends = (is_message_end.nonzero().flatten() + 1).tolist()
        ends_before_fork = [end for end in message_ends if end <= fork]

        # Plain text has no messages, so all but its last token is taken for one.
        lengths = message_ends[-1:] or [len(tokens) - 1]
        if fork - max([num_cached, *ends_before_fork]) >= MIN_SAVED_TOKENS:
            lengths.append(fork)
        lengths += ends_before_fork[-1:]
        lengths += message_ends[-2:-1]
        lengths += message_ends[:3]
        lengths += message_ends[:: max(1, len(message_ends) // 3)]  # These few are spread over the whole chat.
        return [length for length in dict.fromkeys(lengths) if length > num_cached]

    def num_affordable_marks(self) -> int:
        """Return how many marks a new prompt may have. Those of all the running prompts share half of the budget."""
        max_marks = max(1, self.budget // 2 // self.state_bytes)
        return max(0, min(MAX_MARKS_PER_PROMPT, max_marks - self.num_pending_marks()))

    def num_pending_marks(self) -> int:
        return sum(len(cache.marks) for cache in self.resumed_caches)

    # Adding and evicting

    def add(self, cache: KimiK3Cache, length: int) -> None:
        """Store a snapshot of a cache's first tokens, unless it is stored already, too large, or could never match."""
        tokens = cache.tokens[0, :length].cpu()
        prefix = longest(
            snapshot for snapshot in self.snapshots if torch.equal(snapshot.tokens[0], tokens[: snapshot.length])
        )
        if prefix is not None and prefix.length == length:
            self.touch(prefix)
            return
        if self.state_bytes + length * bytes_per_token(cache) > self.budget or UNKNOWN_ID in tokens:
            return

        snapshot = cache.snapshot(length, earlier=prefix)
        self.snapshots[snapshot] = part_sizes(snapshot)
        for part, size in self.snapshots[snapshot].items():
            if not self.part_references[part]:
                self.nbytes += size
            self.part_references[part] += 1

    def touch(self, snapshot: Snapshot) -> None:
        """Make a snapshot the most recently used."""
        self.snapshots[snapshot] = self.snapshots.pop(snapshot)

    def evict(self) -> None:
        """Drop the least recently used snapshots, until the rest fit beside the states that the marks will take."""
        max_bytes = self.budget - self.state_bytes * self.num_pending_marks()
        while self.snapshots and (self.nbytes > max_bytes or len(self.snapshots) > MAX_SNAPSHOTS):
            self.remove(next(iter(self.snapshots)))

    def remove(self, snapshot: Snapshot) -> None:
        for part, size in self.snapshots.pop(snapshot).items():
            self.part_references[part] -= 1
            if not self.part_references[part]:
                self.nbytes -= size
                del self.part_references[part]


def default_budget(host_memory: HostMemory) -> int:
    """Return a share of the model's budget, but no more than half of what its weights leave."""
    plan = host_memory.plan
    if plan is None:
        return free_memory() // DEFAULT_BUDGET_DIVISOR
    return min(plan.budget // DEFAULT_BUDGET_DIVISOR, plan.spare_bytes // 2)


def part_sizes(snapshot: Snapshot) -> dict[int, int]:
    """Return the bytes of a snapshot's parts by their `id`: each span, which others may share, and all the rest."""
    sizes = {id(span): sum(latents.nbytes for latents in span.values()) for span in snapshot.latent_spans}
    state_bytes = sum(tensor.nbytes for state in snapshot.states.values() for tensor in state)
    sizes[id(snapshot)] = state_bytes + snapshot.tokens.nbytes
    return sizes


def bytes_per_token(cache: KimiK3Cache) -> int:
    """Return what one token's id and latents take in a snapshot."""
    buffers = [layer.buffer for layer in cache.mla_layers().values() if layer.buffer is not None]
    return torch.long.itemsize + sum(buffer.shape[-1] * buffer.itemsize for buffer in buffers)


def common_prefix_length(first: Tensor, second: Tensor) -> int:
    length = min(len(first), len(second))
    differences = (first[:length] != second[:length]).nonzero()
    return int(differences[0]) if len(differences) else length


def longest(snapshots: Iterable[Snapshot]) -> Snapshot | None:
    return max(snapshots, key=lambda snapshot: snapshot.length, default=None)
