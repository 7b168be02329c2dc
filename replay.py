"""Decoding without Python's cost for each op: a step's kernels are recorded once, and replayed for later steps."""

import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .backends import cpu_kernels
from .formats import MatrixBank, PackedMatrix
from .layers import is_hooked

Forward = Callable[[Tensor], Tensor]

KEPT_TAPES = 4
TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))


def is_foreign(module: nn.Module) -> bool:
    """Whether calling it may do something that launching its kernels again would not."""
    is_ours = type(module).__module__.rpartition(".")[0] == __package__
    return is_hooked(module) or not (is_ours or type(module) in (nn.ModuleList, nn.ModuleDict))


def tensors_in(value: object) -> Sequence[Tensor]:
    if isinstance(value, PackedMatrix):
        return value.codes, value.scales
    return value.buffers if isinstance(value, MatrixBank) else [value] if isinstance(value, Tensor) else []


class Snapshot:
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
        self.snapshot: Snapshot | None = None
        self.tapes: dict[object, Any] = {}  # None for a step that cannot be replayed

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def run(self, function: Forward, x: Tensor, roots: list[nn.Module], cache: Any, real: Tensor | None) -> Tensor:
        """`function(x)`, which takes one more token for each row of the cache through the modules `roots`."""
        if nn.modules.module._has_any_global_hook() or not self.lock.acquire(blocking=False):
            return function(x)
        try:
            if self.snapshot is None or not self.snapshot.holds_for(roots):
                self.forget()
                if any(is_foreign(module) for root in roots for module in root.modules()):
                    return function(x)
                self.snapshot = Snapshot(roots)
            return self.step(function, x, self.snapshot.tensors, cache, real)
        finally:
            self.lock.release()

    def step(self, function: Forward, x: Tensor, weights: list[Tensor], cache: Any, real: Tensor | None) -> Tensor:
        variables = [tensor for layer in cache.layers for tensor in layer.make_room(1)]
        variables += [] if real is None else [real]
        key = (x.shape, x.dtype, real is None, torch.get_num_threads(), *(layer.layout() for layer in cache.layers))
        if key not in self.tapes:
            tape = cpu_kernels().Tape(function, x, variables, weights)
            self.tapes = dict([*self.tapes.items(), (key, None if tape.obstacles else tape)][-KEPT_TAPES:])
        elif (tape := self.tapes[key]) is None:
            return function(x)
        else:
            cache.layers[0].is_changing = True
            tape.replay(x, variables)
            for layer in reversed(cache.layers):
                layer.advance(1)
        return tape.output.clone()
