"""Decoding without Python's cost for each op: a step's kernels are recorded once, and replayed for later steps."""

import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .backends import cpu_kernels
from .cache import members
from .formats import MatrixBank, PackedMatrix
from .layers import is_hooked

Forward = Callable[[Tensor], Tensor]

KEPT_TAPES = 16
TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))


def is_foreign(module: nn.Module) -> bool:
    """Whether calling it may do something that launching its kernels again would not."""
    is_ours = type(module).__module__.rpartition(".")[0] == __package__
    return is_hooked(module) or not (is_ours or type(module) in (nn.ModuleList, nn.ModuleDict))


def tensors_in(value: object) -> Sequence[Tensor]:
    if isinstance(value, PackedMatrix):
        return value.codes, value.scales
    return value.buffers if isinstance(value, MatrixBank) else [value] if isinstance(value, Tensor) else []


class Assumptions:
    """All that a tape assumes of some modules. Checking it runs no Python loop, as there are thousands of them."""

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self.roots, self.modules = roots, [module for root in roots for module in root.modules()]
        self.classes = list({type(module) for module in self.modules})
        stores = [x for m in self.modules for x in (m._modules, m._parameters, m._buffers, vars(m).get("banks")) if x]
        places = [(store, key) for store in stores for key in store]
        places += [(vars(m), key) for m in self.modules for key in vars(m).keys() - TORCH_ATTRIBUTES]
        self.stores, self.keys = zip(*places, strict=True)
        self.values = [store[key] for store, key in places]
        self.sized = [x for m in self.modules for x in (vars(m), m._forward_hooks, m._forward_pre_hooks)] + stores
        self.tensors = [x for value in self.values for x in tensors_in(value)]
        self.storages = [tensor.untyped_storage() for tensor in self.tensors]  # or another could take an address
        self.marks = self.read_marks()

    def read_marks(self) -> list[list[Any]]:
        sizes, addresses = list(map(len, self.sized)), list(map(Tensor.data_ptr, self.tensors))
        return [sizes, addresses, list(map(type, self.modules)), [kind.forward for kind in self.classes]]

    def holds_for(self, roots: Sequence[nn.Module]) -> bool:
        same_values = all(map(operator.is_, map(dict.get, self.stores, self.keys), self.values))
        return roots == self.roots and same_values and self.read_marks() == self.marks


class Replayer:
    """The tapes of one model. They are dropped once any of its modules, weights or hooks has changed."""

    def __init__(self) -> None:
        self.lock = threading.Lock()  # a tape has one set of buffers
        self.forget()

    def forget(self) -> None:
        self.assumed: Assumptions | None = None
        self.tapes: dict[object, Any] = {}  # None for a step that cannot be replayed
        self.seen: list[object] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def run(self, function: Forward, x: Tensor, roots: list[nn.Module], cache: Any, real: Tensor | None) -> Tensor:
        """`function(x)`, which takes equally many tokens for each of the caches through the modules `roots`."""
        if nn.modules.module._has_any_global_hook() or not self.lock.acquire(blocking=False):
            return function(x)
        try:
            if self.assumed is None or not self.assumed.holds_for(roots):
                self.forget()
                if any(is_foreign(module) for root in roots for module in root.modules()):
                    return function(x)
                self.assumed = Assumptions(roots)
            return self.step(function, x, self.assumed.tensors, cache, real)
        finally:
            self.lock.release()

    def step(self, function: Forward, x: Tensor, weights: list[Tensor], cache: Any, real: Tensor | None) -> Tensor:
        caches = members(cache)
        tokens, layers = x.shape[1] // len(caches), [layer for own in caches for layer in own.layers]
        variables = [tensor for layer in layers for tensor in layer.make_room(tokens)] + (
            [] if real is None else [real]
        )
        key = (x.shape, x.dtype, real is None, len(variables), torch.get_num_threads(), *(x.layout() for x in layers))
        if key not in self.tapes:
            if x.shape[1] > 1 and key not in self.seen:  # drafts and groups come in many sizes, some only once
                self.seen = [*self.seen[-KEPT_TAPES:], key]
                return function(x)
            tape = cpu_kernels().Tape(function, x, variables, weights)
            self.tapes = dict([*self.tapes.items(), (key, None if tape.obstacles else tape)][-KEPT_TAPES:])
        elif (tape := self.tapes[key]) is None:
            return function(x)
        else:
            for layer in layers:
                layer.is_changing = True
            tape.replay(x, variables)
            for layer in layers:
                layer.advance(tokens)
        return tape.output.clone()
