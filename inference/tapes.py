"""A decoding step on the CPU as a tape of kernel calls."""

import functools
from collections import deque
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..cache.model_cache import caches_in
from ..internals.transformers import attention_implementation
from ..network.sequences import PassContext
from .guards import Guards

if TYPE_CHECKING:
    from ..kernels.cpu_tape import Tape

MAX_TAPES = 16
MAX_DRAFT_TOKENS = 32
# Drafts and groups of caches come in many sizes, and recording costs about four passes. So a size with several tokens
# is recorded only once it has come this often.
MIN_REPEATS = 6


class TapeRecorder:
    """The `Recorder` for the CPU kernels. It takes one token for each row of filled caches, or a short draft."""

    def __init__(self) -> None:
        self.tapes: dict[object, Tape | None] = {}  # None stands for a step that turned out not to be replayable.
        self.recent_keys: deque[int] = deque(maxlen=MAX_TAPES * MIN_REPEATS)

    def accepts(self, model: PreTrainedModel, hidden_states: Tensor, context: PassContext) -> bool:
        assert context.cache is not None
        caches = caches_in(context.cache)
        tokens = hidden_states.shape[1]
        if tokens > len(caches):
            is_draft = len(caches) == 1 and tokens <= MAX_DRAFT_TOKENS and caches[0].is_croppable
            if not is_draft or caches[0].awaits_marks:
                return False
        if context.sequences.token_mask is not None or not all(cache.get_seq_length() for cache in caches):
            return False
        return attention_implementation(model.config) == "sdpa" and model.ops.has_cpu_kernels_for(hidden_states)

    def run(self, model: PreTrainedModel, hidden_states: Tensor, context: PassContext, guards: Guards) -> Tensor:
        assert context.cache is not None
        caches = caches_in(context.cache)
        layers = [layer for cache in caches for layer in cache.layers]
        tokens = hidden_states.shape[1] // len(caches)
        # These are the tensors whose addresses and lengths differ from one step to the next.
        variables = [tensor for layer in layers for tensor in layer.make_room(tokens)]
        key_mask = context.sequences.key_mask
        if key_mask is not None:
            variables.append(key_mask)
        shapes = hidden_states.shape, hidden_states.dtype, key_mask is None, len(variables)
        key = (shapes, torch.get_num_threads(), *(layer.layout() for layer in layers))

        if key not in self.tapes and self.is_worth_recording(key, hidden_states):
            from ..kernels.cpu_tape import Tape  # This imports Numba, which is optional.

            run_layers = functools.partial(model.run_layers, context=context)
            recorded = Tape(run_layers, hidden_states, variables, guards.weights)
            self.keep(key, recorded)
            return recorded.output.clone()

        tape = self.tapes.get(key)
        if tape is None:
            return model.run_layers(hidden_states, context)
        for layer in layers:
            layer.is_changing = True
        tape.replay(hidden_states, variables)
        for layer in layers:
            layer.advance(tokens)
        return tape.output.clone()

    def is_worth_recording(self, key: object, hidden_states: Tensor) -> bool:
        self.recent_keys.append(hash(key))
        return hidden_states.shape[1] == 1 or self.recent_keys.count(hash(key)) >= MIN_REPEATS

    def keep(self, key: object, tape: "Tape") -> None:
        self.tapes[key] = None if tape.unsupported_ops else tape
        if len(self.tapes) > MAX_TAPES:
            del self.tapes[next(iter(self.tapes))]
