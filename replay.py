"""Decoding without Python's cost for each op: a step's kernels are recorded once, and replayed for later steps."""

import contextlib
import functools
import operator
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .backends import cpu_kernels
from .cache import members
from .expert_store import FloatExperts
from .formats import MatrixBank, PackedMatrix
from .gpu_checks import CHECKED
from .graphs import Graphs
from .layers import is_hooked
from .ops import is_being_traced
from .sequences import Sequences, widened
from .steps import Step

Forward = Callable[[Tensor], Tensor]

KEPT_TAPES, LONGEST_REPLAYED_DRAFT = 16, 32
WORTH_RECORDING = 6  # passes of one size. Drafts and groups come in many, and recording costs about four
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
    """The tapes and graphs of one model. They are dropped once any of its modules, weights or hooks has changed."""

    def __init__(self) -> None:
        self.lock = threading.Lock()  # a tape has one set of buffers
        self.forget()

    def forget(self) -> None:
        self.assumed: Assumptions | None = None
        self.tapes: dict[object, Any] = {}  # None for a step that cannot be replayed
        self.seen: deque[int] = deque(maxlen=KEPT_TAPES * WORTH_RECORDING)
        self.graphs = Graphs()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    @contextlib.contextmanager
    def turn(self, roots: list[nn.Module]) -> Iterator[Assumptions | None]:
        """Gives None if these modules must run in Python now."""
        if nn.modules.module._has_any_global_hook() or not self.lock.acquire(blocking=False):
            yield None
            return
        try:
            if self.assumed is None or not self.assumed.holds_for(roots):
                self.forget()
                if not any(is_foreign(module) for root in roots for module in root.modules()):
                    self.assumed = Assumptions(roots)
            yield self.assumed
        finally:
            self.lock.release()

    def step(self, function: Forward, x: Tensor, weights: list[Tensor], cache: Any, real: Tensor | None) -> Tensor:
        """`function(x)` on the CPU, which takes equally many tokens for each of the caches."""
        caches = members(cache)
        tokens, layers = x.shape[1] // len(caches), [layer for own in caches for layer in own.layers]
        variables = [tensor for layer in layers for tensor in layer.make_room(tokens)]
        variables += [] if real is None else [real]
        key = (x.shape, x.dtype, real is None, len(variables), torch.get_num_threads(), *(x.layout() for x in layers))
        if key not in self.tapes:
            self.seen.append(hash(key))
            if x.shape[1] > 1 and self.seen.count(hash(key)) < WORTH_RECORDING:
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


def roots_of(model: Any) -> list[nn.Module]:
    return [module for module in model.children() if module is not model.embed_tokens]


def is_decoding(model: Any, embeds: Tensor, step: Step) -> bool:
    """Whether this pass takes one token for each row of filled caches, or a draft, and so may be replayed."""
    if step.cache is None or torch.is_grad_enabled() or is_being_traced() or model.cards.is_spread:
        return False
    caches, tokens = members(step.cache), embeds.shape[1]
    if torch.is_autocast_enabled(embeds.device.type) or (model.placement.streams_layers and not embeds.is_cuda):
        return False
    if embeds.is_cuda:
        return step.sequences.position is not None and not step.cache.awaits_marks
    is_draft = len(caches) == 1 and tokens <= LONGEST_REPLAYED_DRAFT and caches[0].is_croppable
    if step.sequences.real is not None or (tokens > len(caches) and (not is_draft or caches[0].awaits_marks)):
        return False
    on_kernels = model.config._attn_implementation == "sdpa" and model.ops.has_kernels_for(embeds)
    return on_kernels and all(cache.get_seq_length() for cache in caches)


def replay(model: Any, embeds: Tensor, step: Step) -> Tensor:
    """A `KimiK3Model`'s layers, for a pass that `is_decoding`."""
    if embeds.is_cuda:
        return replay_graphs(model, embeds, step)
    run = functools.partial(model.run_layers, step=step, records={}, keep=0)
    with model.replayer.turn(roots_of(model)) as assumed:
        if assumed is None:
            return run(embeds)
        return model.replayer.step(run, embeds, assumed.tensors, step.cache, step.sequences.real_keys)


def replay_graphs(model: Any, embeds: Tensor, step: Step) -> Tensor:
    def run(cache: Any, x: Tensor, position: Tensor, real_keys: Tensor | None = None) -> Tensor:
        real = None if real_keys is None else real_keys.index_select(1, position)
        return model.run_layers(x, Step(Sequences(real, None, real_keys, None, position), cache), {}, 0)

    for layer in step.cache.layers:
        layer.make_room(1)
    buffers = [layer.buffer.shape[2] for layer in step.cache.of_kind(is_kda=False).values()]
    real_keys = widened(step.sequences.real_keys, max(buffers, default=step.cache.get_seq_length() + 1))
    inputs = [x for x in (embeds, step.sequences.position, real_keys) if x is not None]
    with model.replayer.turn(roots_of(model)) as assumed:
        # torch's grouped products wait for the card, and a capture that fails may leave CUDA's generator unusable.
        if assumed is None or FloatExperts in assumed.classes or CHECKED.has_faults:
            return run(step.cache, *inputs)
        return model.replayer.graphs.step(run, step.cache, inputs)
