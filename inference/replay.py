"""Decoding without Python's cost for each op: a step's kernels are recorded once, and replayed for later steps."""

import threading
from typing import Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..internals.torch import has_global_hooks, is_being_traced
from ..network.sequences import PassContext
from .graphs import GraphRecorder, run_in_python
from .guards import Guards, is_replayable
from .tapes import TapeRecorder


class Recorder(Protocol):
    """One device's way to record the layers of a `KimiK3Model`: tapes on the CPU, or CUDA graphs."""

    def accepts(self, model: PreTrainedModel, hidden_states: Tensor, context: PassContext) -> bool:
        """Tell whether this pass, which has a cache and needs no gradients, is of a kind that can be recorded."""

    def run(self, model: PreTrainedModel, hidden_states: Tensor, context: PassContext, guards: Guards) -> Tensor:
        """Return `model.run_layers(hidden_states, context)`, from a recording if there is a fitting one."""


class Replayer:
    """The recorded steps of one model. They are dropped once any of its modules, weights or hooks has changed."""

    def __init__(self) -> None:
        self.lock = threading.Lock()  # A recording has one set of buffers, so only one thread may use it.
        self.invalidate()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def invalidate(self) -> None:
        self.guards: Guards | None = None
        self.tapes = TapeRecorder()
        self.graphs = GraphRecorder()

    def run(self, model: PreTrainedModel, hidden_states: Tensor, context: PassContext) -> Tensor:
        """Return `model.run_layers(hidden_states, context)`, which runs in Python if it cannot be replayed."""
        if self.accepts(model, hidden_states, context) and self.lock.acquire(blocking=False):
            try:
                guards = self.current_guards(model)
                if guards is not None:
                    return self.recorder_for(hidden_states).run(model, hidden_states, context, guards)
            finally:
                self.lock.release()
        return run_in_python(model, hidden_states, context)

    def recorder_for(self, hidden_states: Tensor) -> Recorder:
        return self.graphs if hidden_states.is_cuda else self.tapes

    def accepts(self, model: PreTrainedModel, hidden_states: Tensor, context: PassContext) -> bool:
        if context.cache is None or torch.is_grad_enabled() or is_being_traced():
            return False
        if torch.is_autocast_enabled(hidden_states.device.type) or has_global_hooks():
            return False
        return self.recorder_for(hidden_states).accepts(model, hidden_states, context)

    def current_guards(self, model: PreTrainedModel) -> Guards | None:
        """Drop the recordings if the model has changed. Return None if one of its modules must run in Python."""
        roots: list[nn.Module] = [module for module in model.children() if module is not model.embed_tokens]
        if self.guards is None or not self.guards.hold_for(roots):
            self.invalidate()
            if all(is_replayable(module) for root in roots for module in root.modules()):
                self.guards = Guards(roots)
        return self.guards
