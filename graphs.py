"""A decoding step as CUDA graphs. Where a layer must fetch experts, one graph ends and the next begins."""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from .backends import logger

KEPT_GRAPHS = 4
UNRELATED = 0.5  # of a relative error. Less can come from an expert that the CPU computed in only one of two runs
CAPTURE: ContextVar["Capture | None"] = ContextVar("capture", default=None)


def outside_graphs(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    capture = None if torch.compiler.is_compiling() else CAPTURE.get()
    return function(*inputs) if capture is None else capture.interrupt(function, inputs)


class Capture:
    """Making it also runs `function(*inputs)` once, on the current stream, which must not be the default one."""

    def __init__(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> None:
        self.inputs, self.pool = [x.clone() for x in inputs], torch.cuda.graph_pool_handle()
        self.pieces: list[Callable[[], object]] = []
        self.begin()
        token = CAPTURE.set(self)
        try:
            self.output = function(*self.inputs)
        finally:
            CAPTURE.reset(token)
            self.end()

    def begin(self) -> None:
        self.open: Any = torch.cuda.CUDAGraph()
        self.open.capture_begin(self.pool, capture_error_mode="thread_local")

    def end(self) -> None:
        if (graph := self.open) is not None:
            self.open = None
            graph.capture_end()
            self.pieces.append(graph.replay)
            graph.replay()

    def interrupt(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
        self.end()
        result = function(*inputs)
        self.pieces.append(lambda: result.copy_(function(*inputs)))
        self.begin()
        return result

    def replay(self, inputs: Sequence[Tensor]) -> None:
        for own, given in zip(self.inputs, inputs, strict=True):
            own.copy_(given)
        for piece in self.pieces:
            piece()


class Graphs:
    """One model's, each for the addresses of one cache. `function(cache, *inputs)` takes a token for each row,
    for which the cache has room."""

    def __init__(self) -> None:
        self.captures: dict[object, Capture] = {}
        self.sound: dict[object, bool] = {}  # by the shapes of a step
        self.last_key: object = None

    def step(self, function: Callable[..., Tensor], cache: Any, inputs: Sequence[Tensor]) -> Tensor:
        shapes = (inputs[0].shape, inputs[0].dtype, len(inputs), torch.is_inference_mode_enabled())
        key = (
            shapes,
            inputs[-1].shape,
            *((x.data_ptr(), x.shape, x.stride()) for layer in cache.layers for x in layer.tensors()),
        )
        is_repeated, self.last_key = key == self.last_key, key  # beams move at every step, and the first compiles
        if not self.sound.get(shapes, True) or not (is_repeated or key in self.captures):
            return function(cache, *inputs)
        with torch.cuda.device(inputs[0].device):
            if key not in self.captures:
                return self.on_side_stream(
                    functools.partial(self.capture, function, cache, inputs, key, shapes)
                ).clone()
            cache.layers[0].is_changing = True
            self.captures[key].replay(inputs)
            for layer in reversed(cache.layers):
                layer.advance(1)
            return self.captures[key].output.clone()

    def on_side_stream(self, work: Callable[[], Tensor]) -> Tensor:
        stream = side_stream(torch.cuda.current_device())
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(stream):
                return work()
        finally:
            torch.cuda.synchronize()

    def capture(
        self, function: Callable[..., Tensor], cache: Any, inputs: Sequence[Tensor], key: object, shapes: object
    ) -> Tensor:
        """A model's first is checked against a plain step on a copy of the cache, which can stand in."""
        twin = expected = None
        try:
            if not any(self.sound.values()):
                expected = function(twin := cache.branch(), *inputs)
        except torch.OutOfMemoryError as error:
            self.give_up(shapes, error)
            twin = None
        if not self.sound.get(shapes, True):
            return function(cache, *inputs)
        try:
            capture = Capture(functools.partial(function, cache), inputs)
            if expected is not None and not (capture.output - expected).norm() <= UNRELATED * expected.norm():
                raise ArithmeticError("the result differs from a plain step's")
        except (RuntimeError, ArithmeticError) as error:
            self.give_up(shapes, error)
            if twin is None or expected is None:
                raise
            cache.layers = twin.layers
            return expected
        self.sound[shapes], self.captures = True, dict([*self.captures.items(), (key, capture)][-KEPT_GRAPHS:])
        return capture.output

    def give_up(self, shapes: object, error: Exception) -> None:
        logger.warning_once(f"Decoding without CUDA graphs, which is slower ({type(error).__name__}: {error})")
        self.sound[shapes] = False


@functools.cache
def side_stream(device: int) -> Any:
    """Always the same, since cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)
