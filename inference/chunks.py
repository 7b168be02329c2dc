"""Cutting a call that would exceed the budget into passes that fit, and putting their outputs together.

A *block* is a part of the batch that needs nothing from the rest: some rows, or some of a row's packed sequences. A
call with a cache is a single block. A block that is still too large is cut into *chunks* of its tokens, which follow
one another through a cache. Here `model` is a `KimiK3Model`.
"""

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_managed_module

from ..cache.model_cache import CacheGroup, KimiK3Cache, caches_in, check_cache
from ..cache.snapshots import UNKNOWN_ID
from ..internals.torch import is_being_traced
from ..internals.user_code import runs_user_code
from ..network.sequences import PassContext
from ..offload.budget import MIN_CHUNK_TOKENS, PassSize
from .outputs import ROUTING_OUTPUTS, OutputCollector
from .passes import is_last_layer_watched
from .prompt_images import PromptImages, with_idle_tower


class Block(NamedTuple):
    """Some rows of a batch, and some of their positions."""

    rows: slice
    span: slice

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.span.stop - self.span.start


@dataclass
class CallInputs:
    """A call's tokens, which can be embedded all at once or a block at a time."""

    input_ids: Tensor | None
    inputs_embeds: Tensor | None
    images: PromptImages | None

    @property
    def positions(self) -> Tensor:
        """A view `[batch, tokens, ...]`, which has the first two dimensions and the device of the embeddings."""
        if self.inputs_embeds is not None:
            return self.inputs_embeds
        assert self.input_ids is not None
        return self.input_ids.unsqueeze(-1)

    def embed(self, model: PreTrainedModel) -> Tensor:
        if self.images is not None:
            assert self.input_ids is not None
            return self.images.embed(self.input_ids)
        embeds = model.embed_tokens(self.input_ids) if self.inputs_embeds is None else self.inputs_embeds
        return with_idle_tower(model, embeds)  # This matters only in distributed training.

    def embed_block(self, model: PreTrainedModel, block: Block) -> Tensor:
        if self.inputs_embeds is not None:
            return self.inputs_embeds[block]
        assert self.input_ids is not None
        if self.images is None:
            return model.embed_tokens(self.input_ids[block])
        images = copy.copy(self.images)  # It shares the features that are encoded so far.
        images.feature_rows = images.feature_rows[block.rows]
        return images.embed(self.input_ids[block], block.span.start)

    def cache_tokens(self, given: Tensor | None) -> Tensor:
        """Return the ids that a cache should remember. The caller may have `given` some for `inputs_embeds`."""
        if self.input_ids is not None:
            return self.input_ids if self.images is None else self.images.tokens(self.input_ids)
        if given is not None:
            return given
        return torch.full(self.positions.shape[:2], UNKNOWN_ID, device=self.positions.device)


# Deciding


def may_need_gradients(model: PreTrainedModel, inputs: CallInputs, cache: KimiK3Cache | CacheGroup | None) -> bool:
    """Tell whether a call must have gradients enabled. A long one on a frozen model takes far less memory without."""
    if not torch.is_grad_enabled():
        return False
    if is_being_traced() or inputs.positions.shape[:2].numel() <= MIN_CHUNK_TOKENS:
        return True
    if cache is not None or inputs.images is not None or inputs.positions.requires_grad:
        return True
    parts = list(model.children())
    return any(weight.requires_grad for weight in model.parameters()) or runs_user_code(*parts) or is_sharded(model)


def needs_chunks(
    model: PreTrainedModel,
    inputs: CallInputs,
    cache: KimiK3Cache | CacheGroup | None,
    use_cache: bool,
    collector: OutputCollector,
    logits_bytes: int,
) -> bool:
    """Tell whether a call must be cut to fit the budget. Raise if the machine cannot hold it in any case."""
    memory = model.runtime.host_memory
    if memory.activations is None or is_being_traced():
        return False
    shape = inputs.positions.shape
    if len(shape) != 3 or shape[0] * shape[1] <= MIN_CHUNK_TOKENS:
        return False
    rows, tokens, _ = shape
    is_group = hasattr(cache, "counts")  # Whoever makes a group has chosen each cache's share of the pass.
    has_cache = use_cache or cache is not None
    is_on_host = [layer.device.type == "cpu" for layer in model.layers]
    if is_group or (tokens == 1 and has_cache) or not any(is_on_host):
        return False

    num_cached = 0
    if cache is not None:
        check_cache(cache, model.config)
        num_cached = caches_in(cache)[0].get_seq_length()
    collected_bytes = rows * tokens * collector.bytes_per_token(model)
    pass_bytes = memory.activations.for_layers(rows, tokens, num_cached + tokens, has_cache)
    is_too_large = memory.room_beside(pass_bytes + collected_bytes) < 0
    is_cut = is_too_large and can_cut(model, *(child for child in model.children() if child is not model.embed_tokens))

    if all(is_on_host):
        # The logits are made after the layers' activations have been freed.
        activation_bytes = 0 if is_cut else memory.activations.least_for_tokens(rows * tokens)
        # Packed sequences get no cache, even if one is asked for, so only a cache that was passed is certain.
        cache_bytes = 0 if cache is None else memory.activations.least_for_cache(rows, tokens, num_cached)
        memory.require(collected_bytes + cache_bytes + max(logits_bytes, activation_bytes), rows, tokens)
    return is_cut


def can_cut(model: PreTrainedModel, *modules: nn.Module) -> bool:
    """Tell whether these modules may be called several times in place of once.

    With gradients that would save nothing. A hook, or a user's own module, may read or change particular rows and
    positions, so it must see them all. And the ranks of a sharded model wait for each other in every call of a layer.
    """
    if torch.is_grad_enabled() or runs_user_code(*modules):
        return False
    return not is_sharded(model)


def is_sharded(model: PreTrainedModel) -> bool:
    if not (dist.is_available() and dist.is_initialized()):
        return False
    plan = model.runtime.host_memory.plan
    if plan is not None and plan.is_distributed:
        return True
    return is_deepspeed_zero3_enabled() or any(map(is_fsdp_managed_module, model.modules()))


def cut_span(span: slice, max_size: int) -> list[slice]:
    return [slice(start, min(start + max_size, span.stop)) for start in range(span.start, span.stop, max_size)]


def independent_blocks(whole: Block, starts: Tensor | None, fits: Callable[[Block], bool]) -> Iterator[Block]:
    """Cut a batch without a cache into as few blocks as fit. One that does not fit is a single sequence."""
    for rows in longest_runs(range(whole.rows.stop + 1), lambda rows: fits(Block(rows, whole.span))):
        block = Block(rows, whole.span)
        if starts is None or fits(block):
            yield block
            continue
        bounds = [0, *starts[rows.start].nonzero().flatten().tolist(), whole.span.stop]
        for span in longest_runs(bounds, lambda span, rows=rows: fits(Block(rows, span))):  # type: ignore[misc]
            yield Block(rows, span)


def longest_runs(bounds: range | list[int], fits: Callable[[slice], bool]) -> Iterator[slice]:
    """Join the neighbouring pieces between these bounds for as long as they fit together."""
    start = bounds[0]
    for stop, next_stop in itertools.pairwise(bounds[1:]):
        if not fits(slice(start, next_stop)):
            yield slice(start, stop)
            start = stop
    yield slice(start, bounds[-1])


# Running


class ChunkedCall:
    """Runs a call in several passes. Each output is allocated once, and the passes fill in their parts."""

    def __init__(
        self,
        model: PreTrainedModel,
        inputs: CallInputs,
        context: PassContext,
        collector: OutputCollector,
        positions_needed: int,
    ) -> None:
        self.model = model
        self.memory = model.runtime.host_memory
        self.context = context
        self.collector = collector
        if runs_user_code(model.embed_tokens):
            inputs = CallInputs(None, inputs.embed(model), None)
        self.inputs = inputs
        self.rows, self.tokens, _ = inputs.positions.shape
        self.num_cached = 0 if context.cache is None else caches_in(context.cache)[0].get_seq_length()

        keeps_all = collector.outputs or not positions_needed or is_last_layer_watched(model)
        self.first_kept = 0 if keeps_all else max(0, self.tokens - positions_needed)
        self.output: Tensor | None = None
        last_state_bytes = (self.tokens - self.first_kept) * model.config.hidden_size * model.dtype.itemsize
        self.output_bytes = self.rows * (last_state_bytes + self.tokens * collector.bytes_per_token(model))

    def run(self) -> Tensor:
        """Return `last_hidden_state`, and leave the other outputs in the collector."""
        whole = Block(slice(0, self.rows), slice(0, self.tokens))
        if self.context.cache is None:
            blocks = list(independent_blocks(whole, self.context.sequences.starts, self.fits_without_cache))
        else:
            blocks = [whole]
        longest = max(blocks, key=lambda block: block.shape[1])
        self.model.runtime.require_prompt(self.model, *longest.shape, self.num_cached)

        for block in blocks:
            self.run_block(block)
        for name in self.collector.outputs.keys() & ROUTING_OUTPUTS:
            by_layer = self.collector.outputs[name]
            by_layer[:] = [values.flatten(0, 1) for values in by_layer]
        assert self.output is not None
        return self.output

    def fits_without_cache(self, block: Block) -> bool:
        rows, tokens = block.shape
        needed = self.memory.activations.for_layers(rows, tokens, tokens, has_cache=False)
        return rows * tokens <= MIN_CHUNK_TOKENS or self.memory.room_beside(needed + self.output_bytes) >= 0

    def run_block(self, block: Block) -> None:
        rows, tokens = block.shape
        cache = self.context.cache
        chunk_size = tokens
        if cache is not None or not self.fits_without_cache(block):
            chunk_size = self.memory.chunk_size(rows, tokens, self.num_cached + tokens, self.output_bytes)
        if cache is None and chunk_size < tokens:
            cache = KimiK3Cache(self.model.config)

        for span in cut_span(block.span, chunk_size):
            chunk = Block(block.rows, span)
            # The keys are numbered as in `key_mask`, where the cached tokens come first.
            keys = slice(block.span.start, self.num_cached + span.stop)
            hidden_states = self.inputs.embed_block(self.model, chunk)
            num_earlier = self.num_cached + span.start - block.span.start
            self.model.runtime.reserve(self.model, PassSize(*chunk.shape, num_earlier, kept_bytes=self.output_bytes))
            context = PassContext(self.context.sequences.part(block.rows, span, keys), cache)
            self.run_chunk(hidden_states, context, chunk, keys)

    def run_chunk(self, hidden_states: Tensor, context: PassContext, chunk: Block, keys: slice) -> None:
        rows, tokens = chunk.shape
        num_kept = min(tokens, chunk.span.stop - self.first_kept)
        collector = self.collector.empty_copy()
        if collector.outputs:
            output = self.model.run_layers(hidden_states, context, collector)
        else:
            output = self.model.run_layers(hidden_states, context, num_kept=max(1, num_kept))

        if self.output is None:
            self.output = output.new_empty(self.rows, self.tokens - self.first_kept, output.shape[-1])
        if num_kept > 0:
            stop = chunk.span.stop - self.first_kept
            self.output[chunk.rows, stop - num_kept : stop] = output

        for name, parts in collector.outputs.items():
            wholes = self.collector.outputs[name]
            if not wholes:
                wholes += [self.allocate(name, part) for part in parts]
            for whole, part in zip(wholes, parts, strict=True):
                if name == "attentions":
                    whole[chunk.rows, :, chunk.span, keys] = part
                else:
                    whole[chunk] = part.reshape(rows, tokens, -1)

    def allocate(self, name: str, part: Tensor) -> Tensor:
        """Make one layer's output for the whole call. A query gives no weight to the keys that its pass lacks."""
        if name == "attentions":
            return part.new_zeros(self.rows, part.shape[1], self.tokens, self.num_cached + self.tokens)
        return part.new_empty(self.rows, self.tokens, part.shape[-1])
