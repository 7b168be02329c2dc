"""Sharing a budget of host memory among the weights, the buffers that read them from disk, and the activations.

This is all arithmetic on numbers of bytes. Nothing here touches a model or a file.
"""

import enum
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tqdm import tqdm

from ..configuration_kimi_k3 import KDA, MLA, KimiK3TextConfig
from ..ops.reference_mla import KEY_BLOCK

RUNTIME_BYTES = 256 << 20  # Numba, the kernels' scratch memory and the allocator's slack take this much.
BYTES_PER_TENSOR = 1200  # Reading the headers leaves this much behind for each tensor of a checkpoint.
MIN_CHUNK_TOKENS = 512  # Every budget has room for a chunk of a prompt that is this long.
AMPLE_CHUNK_TOKENS = 4096  # No memory is set aside for a longer chunk than this.
PROMPT_ROOM_DIVISOR = 16  # Nor is more set aside than the budget divided by this.
RING_SLOTS = 4  # A ring of buffers for reading has up to this many.
FLOAT32_BYTES = 4
PICK_BYTES = 8


# Sizes as people write them

SIZE_PATTERN = re.compile(r"(?P<number>\d+(?:\.\d*)?) ?(?:(?P<prefix>[KMGT])(?P<binary>I)?)?B?")
PREFIX_POWERS = {None: 0, "K": 1, "M": 2, "G": 3, "T": 4}


def format_bytes(num_bytes: float) -> str:
    return tqdm.format_sizeof(num_bytes, "B")


def parse_size(given: object, name: str = "max_memory") -> int:
    """Read a size as accelerate does, but also in terabytes, and never in bits. An error names the option `name`."""
    match = SIZE_PATTERN.fullmatch(str(given).strip().upper())
    if match is None:
        raise ValueError(f'{name} is {given!r}, and must be a number of bytes or a size such as "64GB"')
    base = 1024 if match["binary"] else 1000
    return int(float(match["number"]) * base ** PREFIX_POWERS[match["prefix"]])


# Activations


class PassSize(NamedTuple):
    """The sizes of a forward pass that decide how much memory it takes."""

    rows: int
    tokens: int
    num_cached: int  # In a group of caches, this is the longest one's length.
    other_lengths: Sequence[int] = ()  # These are the lengths of the group's other caches.
    num_logits: int = 1  # Each row gets logits at this many positions.
    is_recomputed: bool = False  # Gradient checkpointing is on.
    kept_bytes: int = 0  # The outputs of a call's other chunks take this much meanwhile.


class ActivationMemory:
    """Estimates of the bytes that a forward pass and its cache take, in a model whose dtype has `itemsize` bytes.

    The sizes of the cache follow from its tensors' shapes. The numbers of temporary tensors are round allowances, and
    not exact counts. Each attribute is for one row of a batch.
    """

    def __init__(self, config: KimiK3TextConfig, itemsize: int) -> None:
        self.num_layers = len(config.layer_types)
        self.kda_state = kda_state_bytes(config)
        self.num_kda_layers = config.layer_types.count(KDA)
        self.per_token = bytes_per_new_token(config, itemsize)

        self.per_latent_token = config.layer_types.count(MLA) * cached_channels(config) * itemsize
        self.per_cached_token = self.per_latent_token * 5 // 4  # A buffer grows by a quarter at a time.
        self.per_expanded_token = expanded_bytes(config, itemsize)

        self.per_logits = config.vocab_size * itemsize
        self.sampling = 3 * config.vocab_size * FLOAT32_BYTES  # Choosing a token takes a few copies of its logits.

    def for_context(self, rows: int, context: int, is_prompt: bool) -> int:
        """Return the bytes that rows of `context` tokens take, however many of those tokens are new."""
        block = self.for_key_block(context) if is_prompt else 0
        return rows * (self.kda_state + self.sampling + context * self.per_cached_token + block)

    def for_key_block(self, context: int) -> int:
        """Return the bytes of the keys that a prompt expands at a time. A longer block is part of `per_token`."""
        return min(context, KEY_BLOCK) * self.per_expanded_token

    def for_pass(self, rows: int, tokens: int, context: int, num_logits: int = 1) -> int:
        """Return the bytes of a pass without gradients. `context` includes the `tokens` that are new."""
        per_row = tokens * self.per_token + num_logits * self.per_logits
        return self.for_context(rows, context, is_prompt=tokens > 1) + rows * per_row

    def for_layers(self, rows: int, tokens: int, context: int, has_cache: bool) -> int:
        """Return `for_pass` without the head. If no cache keeps them, only one layer's state exists at a time."""
        per_row = tokens * self.per_token + self.for_key_block(context)
        if has_cache:
            return rows * (per_row + self.kda_state + context * self.per_cached_token)
        return rows * (per_row + self.kda_state // max(1, self.num_kda_layers))

    def least_for_tokens(self, tokens: int) -> int:
        """Return bytes that a pass over so many tokens is sure to take, where `per_token` is an allowance."""
        return tokens * self.per_token // 4

    def least_for_cache(self, rows: int, tokens: int, num_cached: int) -> int:
        """Return the bytes that a cache is sure to grow by."""
        state = 0 if num_cached else self.kda_state
        return rows * (state + tokens * self.per_latent_token)

    def for_min_chunk(self) -> int:
        return self.for_pass(rows=1, tokens=MIN_CHUNK_TOKENS, context=MIN_CHUNK_TOKENS)

    def for_caches(self, lengths: Sequence[int]) -> int:
        """Return the bytes of separate sequences of these lengths, while they are decoded."""
        return sum(self.for_context(1, length, is_prompt=False) for length in lengths)

    def for_training(self, rows: int, tokens: int, is_recomputed: bool) -> int:
        """Return the bytes that autograd keeps, beyond those of `for_pass`.

        That is `per_token` for each layer's attention and again for its feed-forward. Gradient checkpointing holds
        those of one layer at a time, and as much again is allowed for the gradients and the layers' saved inputs.
        """
        num_sublayers = 4 if is_recomputed else 2 * self.num_layers
        return rows * tokens * self.per_token * num_sublayers

    def prompt_room(self, budget: int) -> int:
        """Return the bytes that do more for a long prompt than for the trunk, as each chunk may read every weight."""
        return min(budget // PROMPT_ROOM_DIVISOR, AMPLE_CHUNK_TOKENS * self.per_token)

    def min_head_bytes(self) -> int:
        """Return the room that the head has under any budget. By then the layers have freed their scratch memory."""
        return RUNTIME_BYTES // 4

    def min_overhead(self, stored_bytes: int, num_tensors: int) -> int:
        """Return the fewest bytes for all that is not a weight, given the size of the checkpoint.

        Nothing is counted for a toy model, which is smaller than the code that runs it.
        """
        if stored_bytes < RUNTIME_BYTES:
            return 0
        return RUNTIME_BYTES + BYTES_PER_TENSOR * num_tensors + self.for_min_chunk()


def qk_head_dim(config: KimiK3TextConfig) -> int:
    return config.qk_nope_head_dim + (config.qk_rope_head_dim or 0)


def cached_channels(config: KimiK3TextConfig) -> int:
    """Return the values that an MLA layer caches for a token: its latent, its shared key, and any index key."""
    index_dim = 0 if config.dsa_config is None else config.dsa_config["index_head_dim"]
    return config.kv_lora_rank + (config.qk_rope_head_dim or 0) + index_dim


def expanded_bytes(config: KimiK3TextConfig, itemsize: int) -> int:
    """Return what expanding one latent takes: for each head, the output of `kv_b_proj` and a whole key made from it."""
    return config.num_attention_heads * (config.qk_nope_head_dim + config.v_head_dim + qk_head_dim(config)) * itemsize


def mla_bytes_per_token(config: KimiK3TextConfig, itemsize: int) -> int:
    heads = config.num_attention_heads
    # Every form has its queries, its output and the output's gate.
    common = 3 * heads * qk_head_dim(config) * itemsize
    in_blocks = expanded_bytes(config, itemsize) + heads * config.v_head_dim * FLOAT32_BYTES
    if config.dsa_config is None:
        return common + in_blocks
    # Sparse attention has the absorbed queries and their mix of latents, and the indexer's queries and picks.
    absorbed = heads * (2 * config.kv_lora_rank + (config.qk_rope_head_dim or 0)) * itemsize
    index_queries = config.dsa_config["index_num_heads"] * config.dsa_config["index_head_dim"] * itemsize
    return common + max(in_blocks, absorbed) + index_queries + config.dsa_config["index_topk"] * PICK_BYTES


def kda_channels(config: KimiK3TextConfig) -> int:
    options = config.linear_attn_config or {}
    return options.get("num_heads", 0) * options.get("head_dim", 0)


def kda_state_bytes(config: KimiK3TextConfig) -> int:
    """Return the bytes of one sequence's state in all the KDA layers, which is float32 and does not grow."""
    options = config.linear_attn_config or {}
    recurrent_values = options.get("head_dim", 0)  # Each channel is one row of its head's square matrix.
    # The convolutions of q, k and v each keep their last inputs.
    history_values = 3 * (options.get("short_conv_kernel_size", 1) - 1)
    per_layer = kda_channels(config) * (recurrent_values + history_values) * FLOAT32_BYTES
    return config.layer_types.count(KDA) * per_layer


def bytes_per_new_token(config: KimiK3TextConfig, itemsize: int) -> int:
    """Return the bytes that one token of a pass takes in the residual stream and in the hungriest sub-layer.

    Sub-layers run one after another, so only the largest counts. The routed experts are left out, because they work in
    waves of a bounded size.
    """
    # KDA has its four wide projections, q, k and v after their convolutions, the decay and the output.
    in_kda = 9 * kda_channels(config) * FLOAT32_BYTES
    # The dense MLP has its gate, its up projection, their activation and one temporary.
    in_mlp = 4 * config.intermediate_size * itemsize
    in_mla = mla_bytes_per_token(config, itemsize)

    # Beside the finished residual blocks are a few tensors such as the running sum, its mix and a sub-layer's output.
    num_layers = len(config.layer_types)
    num_blocks = num_layers // (config.attn_res_block_size or num_layers)
    in_residual_stream = (num_blocks + 6) * config.hidden_size * itemsize
    return max(in_kda, in_mlp, in_mla) + in_residual_stream


# Weights


class WeightKind(enum.IntEnum):
    """The kinds of weights that can stay on disk, in the order in which they get memory."""

    TRUNK = 0  # These are the projections that every token goes through.
    EXPERTS = 1
    EMBEDDINGS = 2


class MovableWeights(NamedTuple):
    """Weights that can stay on disk: one matrix, or all of a layer's packed experts."""

    name: str
    kind: WeightKind
    nbytes: int
    slot_size: int  # This is the size of a buffer that holds one slab of the matrix, or one expert.
    place: str | None = None  # It is "cpu" or "disk" if the user chose.
    num_experts: int = 0  # This counts packed experts, which are cached one by one. It is 0 for a matrix.


class RingSize(NamedTuple):
    """The buffers that one kind of weights is read through."""

    num_slots: int
    slot_size: int


@dataclass(eq=False)
class MemoryPlan:
    """Which weights stay on disk, and what the rest of a budget is for."""

    budget: int
    # These bytes are left beyond the smallest pass. The cache of experts has them, until a larger pass borrows them.
    spare_bytes: int = 0
    on_disk: list[MovableWeights] = field(default_factory=list)
    rings: dict[WeightKind, RingSize] = field(default_factory=dict)
    # A matrix on disk that is named here keeps this many of its first slabs in memory.
    kept_slabs: dict[str, int] = field(default_factory=dict)
    is_distributed: bool = False  # Several processes share the model.

    @property
    def crowded_out(self) -> list[MovableWeights]:
        """The projections that are on disk for lack of memory, and not by the user's choice."""
        matrices = [part for part in self.on_disk if not part.num_experts and part.kind != WeightKind.EMBEDDINGS]
        return placed_on(matrices, None)


def total_bytes(parts: Sequence[MovableWeights]) -> int:
    return sum(part.nbytes for part in parts)


def max_slot_size(parts: Sequence[MovableWeights]) -> int:
    return max((part.slot_size for part in parts), default=0)


def placed_on(parts: Sequence[MovableWeights], place: str | None) -> list[MovableWeights]:
    """Pick out the parts that the user put on "cpu" or on "disk", or with None, those that were left to the plan."""
    return [part for part in parts if part.place == place]


def streamable(parts: Sequence[MovableWeights], kind: WeightKind) -> list[MovableWeights]:
    """Pick out the parts of one kind that may stay on disk. Those that do will share a ring."""
    return [part for part in parts if part.kind == kind and part.place != "cpu"]


def bytes_if_streamed(group: Sequence[MovableWeights], num_slots: int) -> int:
    """Return the memory that parts of one kind take if they all stay on disk, which is just their ring."""
    return num_slots * max_slot_size(group)


def bytes_if_resident(group: Sequence[MovableWeights], num_slots: int) -> int:
    """Return the memory that parts of one kind take if only those that the user put on disk stay there."""
    return total_bytes(placed_on(group, None)) + bytes_if_streamed(placed_on(group, "disk"), num_slots)


def min_group_bytes(group: Sequence[MovableWeights], num_slots: int) -> int:
    return min(bytes_if_streamed(group, num_slots), bytes_if_resident(group, num_slots))


def min_budget(parts: Sequence[MovableWeights], fixed: int, num_slots: int = 1) -> int:
    """Return the smallest budget that works with rings of `num_slots` buffers.

    `fixed` is the bytes of the weights that cannot stay on disk, and of the smallest pass.
    """
    for_groups = sum(min_group_bytes(streamable(parts, kind), num_slots) for kind in WeightKind)
    return fixed + total_bytes(placed_on(parts, "cpu")) + for_groups


def plan_memory(parts: Sequence[MovableWeights], fixed: int, budget: int, prompt_room: int = 0) -> MemoryPlan:
    """Share out a budget of at least `min_budget`: first to the rings, and then to each kind of weights in turn.

    If not everything fits, the trunk leaves `prompt_room` bytes for the activations of long prompts.
    """
    num_slots = max(count for count in range(1, RING_SLOTS + 1) if min_budget(parts, fixed, count) <= budget)
    everything_fits = fixed + total_bytes(parts) <= budget
    plan = MemoryPlan(budget)
    room = budget - min_budget(parts, fixed, num_slots)

    for kind in WeightKind:
        group = streamable(parts, kind)
        withheld = 0
        if kind == WeightKind.TRUNK and not everything_fits:
            withheld = min(room, prompt_room)
        room -= withheld
        room += min_group_bytes(group, num_slots)  # `min_budget` had set this aside for the group.

        resident_bytes = bytes_if_resident(group, num_slots)
        if resident_bytes <= room:
            on_disk = placed_on(group, "disk")
            room -= resident_bytes
        else:
            room -= bytes_if_streamed(group, num_slots)
            on_disk, room = keep_first_matrices(plan, group, room)
        plan.on_disk += on_disk
        slot_size = max_slot_size(on_disk)
        if slot_size:
            plan.rings[kind] = RingSize(num_slots, slot_size)

        # The cache of packed experts comes before the kinds that follow.
        cache_bytes = min(room, sum(part.slot_size * part.num_experts for part in on_disk))
        plan.spare_bytes += cache_bytes
        room -= cache_bytes
        room += withheld

    plan.spare_bytes += room
    return plan


def share_slots(expert_counts: Sequence[int], capacity: int) -> list[int]:
    """Share slots among layers with these numbers of experts: equally, since a layer's first slots gain the most."""
    num_layers = len(expert_counts)
    shares = [0] * num_layers
    slots_left = max(0, capacity)
    # The smallest layers come first, so that the others get what those cannot use.
    smallest_first = sorted(range(num_layers), key=lambda layer: expert_counts[layer])
    for num_served, layer in enumerate(smallest_first):
        equal_share = slots_left // (num_layers - num_served)
        shares[layer] = min(expert_counts[layer], equal_share)
        slots_left -= shares[layer]
    return shares


def keep_first_matrices(
    plan: MemoryPlan, group: Sequence[MovableWeights], room: int
) -> tuple[list[MovableWeights], int]:
    """Fill `room` with the first matrices, and the first slabs of the next, which are noted in the plan.

    Return the parts that stay on disk, and the room that is left.
    """
    on_disk = []
    is_full = False
    for part in group:
        # Packed experts have their cache instead, and embeddings are read by the row and not by the slab.
        can_be_kept = part.place is None and not part.num_experts and part.kind != WeightKind.EMBEDDINGS
        if is_full or not can_be_kept:
            on_disk.append(part)
        elif part.nbytes <= room:
            room -= part.nbytes
        else:
            plan.kept_slabs[part.name] = room // part.slot_size
            room %= part.slot_size
            on_disk.append(part)
            is_full = True
    return on_disk, room
