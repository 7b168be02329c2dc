"""Sharing a budget of bytes between the weights, the buffers for reading and the work. Nothing here touches a model."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tqdm import tqdm

from .configuration_kimi_k3 import KDA, MLA

RUNTIME = 256 << 20  # Numba, the kernels' scratch memory and the allocator's slack
BYTES_PER_TENSOR = 1200  # what reading the headers leaves behind
LEAST_CHUNK, AMPLE_CHUNK = 512, 4096  # tokens; every budget has room for the first
WORK_SHARE = 16
RING_SLOTS = 4


def size(count: float) -> str:
    return tqdm.format_sizeof(count, "B")


class Kind(enum.IntEnum):
    """In the order in which they get memory."""

    TRUNK = 0
    EXPERTS = 1
    EMBEDDINGS = 2


class Part(NamedTuple):
    """Weights that can stay on disk: a matrix, or a layer's packed experts."""

    name: str
    kind: Kind
    nbytes: int
    slot: int  # the bytes of a buffer to read it through
    place: str | None = None  # "cpu" or "disk", if the user chose
    experts: int = 0  # if they are packed, and so are cached one by one


class Work:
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

    def of_context(self, rows: int, context: int, is_prompt: bool) -> int:
        return rows * (
            self.state + self.sampling + context * (self.per_cached_token + is_prompt * self.per_expanded_token)
        )

    def of_pass(self, rows: int, tokens: int, context: int, logits: int = 1) -> int:
        return self.of_context(rows, context, tokens > 1) + rows * (tokens * self.per_token + logits * self.per_logits)

    def of_training(self, rows: int, tokens: int, is_recomputed: bool) -> int:
        return rows * tokens * self.per_token * (4 if is_recomputed else 2 * self.layers)

    def room(self, budget: int) -> int:
        """What is worth more to a long prompt than to the trunk: each chunk may read all the weights."""
        return min(budget // WORK_SHARE, AMPLE_CHUNK * self.per_token)

    def least(self, stored_bytes: int, tensors: int) -> int:
        """With all else that is not a weight. A toy, which is smaller than the code that runs it, needs none."""
        if stored_bytes < RUNTIME:
            return 0
        return RUNTIME + BYTES_PER_TENSOR * tensors + self.of_pass(1, LEAST_CHUNK, LEAST_CHUNK)


@dataclass
class Plan:
    budget: int
    spare: int = 0  # beyond the least room for work: for the cache of experts, which a large pass borrows from
    on_disk: list[Part] = field(default_factory=list)
    rings: dict[Kind, tuple[int, int]] = field(default_factory=dict)  # the number of slots, and their size
    kept_slabs: dict[str, int] = field(default_factory=dict)


def rings_for(parts: Sequence[Part], slots: int) -> dict[Kind, tuple[int, int]]:
    sizes = {kind: max((part.slot for part in parts if part.kind == kind), default=0) for kind in Kind}
    return {kind: (slots, slot) for kind, slot in sizes.items() if slot}


def ring_bytes(parts: Sequence[Part], slots: int) -> int:
    return sum(count * slot for count, slot in rings_for(parts, slots).values())


def least_budget(parts: Sequence[Part], fixed: int, slots: int = 1) -> int:
    """`fixed` is the weights that cannot stay on disk, and the least room for work."""
    movable = [part for part in parts if part.place != "cpu"]
    least = fixed + sum(part.nbytes for part in parts if part.place == "cpu")
    for group in ([part for part in movable if part.kind == kind] for kind in Kind):
        streamed, forced = ring_bytes(group, slots), [part for part in group if part.place == "disk"]
        least += min(streamed, sum(part.nbytes for part in group if not part.place) + ring_bytes(forced, slots))
    return least


def plan_memory(parts: Sequence[Part], fixed: int, budget: int, work_room: int = 0) -> Plan:
    """Buffers come first, then each kind in turn. If not all fits, the trunk leaves `work_room` for long prompts."""
    slots = max(count for count in range(1, RING_SLOTS + 1) if least_budget(parts, fixed, count) <= budget)
    plan, room = Plan(budget), budget - least_budget(parts, fixed, slots)
    fits = fixed + sum(part.nbytes for part in parts) <= budget
    for kind in Kind:
        group = [part for part in parts if part.kind == kind and part.place != "cpu"]
        aside = min(room, work_room) if kind == Kind.TRUNK and not fits else 0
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


def fill(plan: Plan, group: Sequence[Part], room: int) -> tuple[list[Part], int]:
    """Keep the first matrices, and the first slabs of the next. Returns the parts on disk, and the room left."""
    on_disk, is_full = [], False
    for part in group:
        if part.place or part.experts or is_full or part.kind == Kind.EMBEDDINGS:
            on_disk.append(part)
        elif part.nbytes <= room:
            room -= part.nbytes
        else:
            plan.kept_slabs[part.name], room = divmod(room, part.slot)
            on_disk.append(part)
            is_full = True
    return on_disk, room
