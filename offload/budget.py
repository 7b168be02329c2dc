"""Sharing a budget of bytes between the weights, the buffers for reading and the work. Nothing here touches a model."""

import enum
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tqdm import tqdm

from ..configuration_kimi_k3 import KDA, MLA

RUNTIME = 256 << 20  # Numba, the kernels' scratch memory and the allocator's slack
BYTES_PER_TENSOR = 1200  # what reading the headers leaves behind
MIN_CHUNK_TOKENS, AMPLE_CHUNK_TOKENS = 512, 4096  # tokens; every budget has room for the first
WORK_SHARE = 16
RING_SLOTS = 4
SIZE = re.compile(r"(\d+(?:\.\d*)?) ?(?:([KMGT])(I)?)?B?")


def format_bytes(count: float) -> str:
    return tqdm.format_sizeof(count, "B")


def parse_size(given: Any, name: str = "max_memory") -> int:
    """As accelerate reads a size, but also in terabytes, and never in bits."""
    if not (match := SIZE.fullmatch(str(given).strip().upper())):
        raise ValueError(f'{name} is {given!r}, and must be a number of bytes or a size such as "64GB"')
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))


class WeightKind(enum.IntEnum):
    """In the order in which they get memory."""

    TRUNK = 0
    EXPERTS = 1
    EMBEDDINGS = 2


class MovableWeights(NamedTuple):
    """Weights that can stay on disk: a matrix, or a layer's packed experts."""

    name: str
    kind: WeightKind
    nbytes: int
    slot: int  # the bytes of a buffer to read it through
    place: str | None = None  # "cpu" or "disk", if the user chose
    experts: int = 0  # if they are packed, and so are cached one by one


class PassSize(NamedTuple):
    """The sizes of a forward pass that decide how much memory it takes."""

    rows: int
    tokens: int
    num_cached: int  # In a group of caches, this is the longest one's length.
    other_lengths: Sequence[int] = ()  # These are the lengths of the group's other caches.
    num_logits: int = 1  # Each row gets logits at this many positions.
    is_recomputed: bool = False  # Gradient checkpointing is on.


class ActivationMemory:
    """Estimates of the memory that a forward pass takes."""

    def __init__(self, config: Any, itemsize: int) -> None:
        options, kinds, heads = config.linear_attn_config or {}, config.layer_types, config.num_attention_heads
        head_dim = options.get("head_dim", 0)
        channels, shared = options.get("num_heads", 0) * head_dim, config.qk_rope_head_dim or 0
        key, blocks = config.qk_nope_head_dim + shared, len(kinds) // (config.attn_res_block_size or len(kinds))
        in_layer = max(36 * channels, 4 * itemsize * config.intermediate_size, 3 * itemsize * heads * key)
        self.layers, self.state = len(kinds), kinds.count(KDA) * 4 * channels * (head_dim + 9)
        self.per_token = in_layer + (blocks + 6) * itemsize * config.hidden_size
        self.per_cached_token = kinds.count(MLA) * (config.kv_lora_rank + shared) * itemsize * 5 // 4
        self.per_expanded_token = heads * (key + config.qk_nope_head_dim + config.v_head_dim) * itemsize
        self.per_logits, self.sampling = itemsize * config.vocab_size, 3 * 4 * config.vocab_size

    def for_context(self, rows: int, context: int, is_prompt: bool) -> int:
        return rows * (
            self.state + self.sampling + context * (self.per_cached_token + is_prompt * self.per_expanded_token)
        )

    def for_pass(self, rows: int, tokens: int, context: int, logits: int = 1) -> int:
        return self.for_context(rows, context, tokens > 1) + rows * (tokens * self.per_token + logits * self.per_logits)

    def for_min_chunk(self) -> int:
        return self.for_pass(1, MIN_CHUNK_TOKENS, MIN_CHUNK_TOKENS)

    def for_caches(self, lengths: Sequence[int]) -> int:
        return sum(self.for_context(1, length, is_prompt=False) for length in lengths)

    def for_training(self, rows: int, tokens: int, is_recomputed: bool) -> int:
        return rows * tokens * self.per_token * (4 if is_recomputed else 2 * self.layers)

    def room(self, budget: int) -> int:
        """What is worth more to a long prompt than to the trunk: each chunk may read all the weights."""
        return min(budget // WORK_SHARE, AMPLE_CHUNK_TOKENS * self.per_token)

    def least(self, stored_bytes: int, tensors: int) -> int:
        """With all else that is not a weight. A toy, which is smaller than the code that runs it, needs none."""
        if stored_bytes < RUNTIME:
            return 0
        return RUNTIME + BYTES_PER_TENSOR * tensors + self.for_min_chunk()


@dataclass
class MemoryPlan:
    budget: int
    spare: int = 0  # beyond the least room for work: for the cache of experts, which a large pass borrows from
    on_disk: list[MovableWeights] = field(default_factory=list)
    rings: dict[WeightKind, tuple[int, int]] = field(default_factory=dict)  # the number of slots, and their size
    kept_slabs: dict[str, int] = field(default_factory=dict)


def rings_for(parts: Sequence[MovableWeights], slots: int) -> dict[WeightKind, tuple[int, int]]:
    sizes = {kind: max((part.slot for part in parts if part.kind == kind), default=0) for kind in WeightKind}
    return {kind: (slots, slot) for kind, slot in sizes.items() if slot}


def ring_bytes(parts: Sequence[MovableWeights], slots: int) -> int:
    return sum(count * slot for count, slot in rings_for(parts, slots).values())


def least_budget(parts: Sequence[MovableWeights], fixed: int, slots: int = 1) -> int:
    """`fixed` is the weights that cannot stay on disk, and the least room for work."""
    movable = [part for part in parts if part.place != "cpu"]
    least = fixed + sum(part.nbytes for part in parts if part.place == "cpu")
    for group in ([part for part in movable if part.kind == kind] for kind in WeightKind):
        streamed, forced = ring_bytes(group, slots), [part for part in group if part.place == "disk"]
        least += min(streamed, sum(part.nbytes for part in group if not part.place) + ring_bytes(forced, slots))
    return least


def plan_memory(parts: Sequence[MovableWeights], fixed: int, budget: int, work_room: int = 0) -> MemoryPlan:
    """Buffers come first, then each kind in turn. If not all fits, the trunk leaves `work_room` for long prompts."""
    slots = max(count for count in range(1, RING_SLOTS + 1) if least_budget(parts, fixed, count) <= budget)
    plan, room = MemoryPlan(budget), budget - least_budget(parts, fixed, slots)
    fits = fixed + sum(part.nbytes for part in parts) <= budget
    for kind in WeightKind:
        group = [part for part in parts if part.kind == kind and part.place != "cpu"]
        aside = min(room, work_room) if kind == WeightKind.TRUNK and not fits else 0
        room += least_budget(group, 0, slots) - aside
        on_disk = [part for part in group if part.place]
        if (whole := sum(part.nbytes for part in group if not part.place) + ring_bytes(on_disk, slots)) <= room:
            room -= whole
        else:
            on_disk, room = fill(plan, group, room - ring_bytes(group, slots))
        plan.on_disk += on_disk
        plan.rings |= rings_for(on_disk, slots)
        cached = min(room, sum(part.slot * part.experts for part in on_disk))
        plan.spare, room = plan.spare + cached, room - cached + aside
    plan.spare += room
    return plan


def fill(plan: MemoryPlan, group: Sequence[MovableWeights], room: int) -> tuple[list[MovableWeights], int]:
    """Keep the first matrices, and the first slabs of the next. Returns the parts on disk, and the room left."""
    on_disk, is_full = [], False
    for part in group:
        if part.place or part.experts or is_full or part.kind == WeightKind.EMBEDDINGS:
            on_disk.append(part)
        elif part.nbytes <= room:
            room -= part.nbytes
        else:
            plan.kept_slabs[part.name], room = divmod(room, part.slot)
            on_disk.append(part)
            is_full = True
    return on_disk, room
