"""A decoding step on a GPU as CUDA graphs. Where a layer must fetch experts, one graph ends and the next begins."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..cache.model_cache import KimiK3Cache, caches_in
from ..network.experts import FloatExperts
from ..network.sequences import PassContext, Sequences
from ..offload.graph_breaks import GRAPH_BREAKER, Work
from ..ops.backends import logger
from ..ops.triton_backend import FALLBACK_REASONS
from .guards import Guards

MAX_CAPTURES = 4
# A capture whose relative error is above this is broken. Less can come from an expert that the CPU computed in only
# one of the two runs that are compared.
MAX_CAPTURE_ERROR = 0.5


class StepInputs(NamedTuple):
    """All that differs between two static steps on one cache. `key_mask` is as long as the buffers of latents."""

    hidden_states: Tensor
    position: Tensor
    key_mask: Tensor | None


def run_step(model: PreTrainedModel, cache: KimiK3Cache, inputs: StepInputs) -> Tensor:
    """Run the layers for one token in each row, in a way that depends on nothing but `inputs` and the cache."""
    token_mask = None if inputs.key_mask is None else inputs.key_mask.index_select(1, inputs.position)
    sequences = Sequences(token_mask=token_mask, key_mask=inputs.key_mask, position=inputs.position)
    return model.run_layers(inputs.hidden_states, PassContext(sequences, cache))


class Capture:
    """One step's graphs, with the Python work between them.

    Making it also runs the step once, on the current stream, which must not be the default one.
    """

    def __init__(self, step: Callable[[StepInputs], Tensor], inputs: StepInputs) -> None:
        key_mask = None if inputs.key_mask is None else inputs.key_mask.clone()
        self.inputs = StepInputs(inputs.hidden_states.clone(), inputs.position.clone(), key_mask)
        self.pool = torch.cuda.graph_pool_handle()
        self.pieces: list[Callable[[], object]] = []
        self.open_graph: torch.cuda.CUDAGraph | None = None
        self.begin_graph()
        token = GRAPH_BREAKER.set(self.break_graph)
        try:
            self.output = step(self.inputs)
        finally:
            GRAPH_BREAKER.reset(token)
            self.end_graph()

    def begin_graph(self) -> None:
        self.open_graph = torch.cuda.CUDAGraph()
        self.open_graph.capture_begin(self.pool, capture_error_mode="thread_local")

    def end_graph(self) -> None:
        graph = self.open_graph
        if graph is not None:
            self.open_graph = None
            graph.capture_end()
            self.pieces.append(graph.replay)
            graph.replay()  # Capturing has only noted the kernels, and what follows needs their results.

    def break_graph(self, work: Work) -> Tensor:
        self.end_graph()
        result = work()
        self.pieces.append(lambda: result.copy_(work()))  # The next graph reads the result at this address.
        self.begin_graph()
        return result

    def replay(self, inputs: StepInputs) -> None:
        for own, given in zip(self.inputs, inputs, strict=True):
            if own is not None and given is not None:
                own.copy_(given)
        for piece in self.pieces:
            piece()


class GraphRecorder:
    """The `Recorder` for a GPU. It takes static steps, and each capture is for the addresses of one cache."""

    def __init__(self) -> None:
        self.captures: dict[object, Capture] = {}
        self.can_capture: dict[object, bool] = {}  # This is by a step's shapes, for those that have been tried.
        self.last_key: object = None

    def accepts(self, model: PreTrainedModel, hidden_states: Tensor, context: PassContext) -> bool:
        assert context.cache is not None
        return context.sequences.position is not None and not caches_in(context.cache)[0].awaits_marks

    def run(self, model: PreTrainedModel, hidden_states: Tensor, context: PassContext, guards: Guards) -> Tensor:
        # torch's grouped products wait for the GPU, and a capture that fails may leave CUDA's generator unusable.
        if FloatExperts in guards.classes or FALLBACK_REASONS:
            return model.run_layers(hidden_states, context)

        assert context.cache is not None and context.sequences.position is not None
        (cache,) = caches_in(context.cache)
        for layer in cache.layers:
            layer.make_room(1)
        capacities = [layer.buffer.shape[2] for layer in cache.mla_layers().values() if layer.buffer is not None]
        key_mask = context.sequences.key_mask_for_buffer(max(capacities, default=cache.get_seq_length() + 1))
        inputs = StepInputs(hidden_states, context.sequences.position, key_mask)

        shapes = hidden_states.shape, hidden_states.dtype, key_mask is None, torch.is_inference_mode_enabled()
        addresses = [(x.data_ptr(), x.shape, x.stride()) for layer in cache.layers for x in layer.tensors()]
        key = (shapes, None if key_mask is None else key_mask.shape, *addresses)
        # Only a cache that has stayed put is captured. Beams move at every step, and the first step compiles kernels.
        is_repeated = key == self.last_key
        self.last_key = key
        if not self.can_capture.get(shapes, True) or not (is_repeated or key in self.captures):
            return run_step(model, cache, inputs)

        with torch.cuda.device(hidden_states.device):
            if key in self.captures:
                return replay(self.captures[key], cache, inputs).clone()
            with on_side_stream():
                output = self.capture(model, cache, inputs, key, shapes)
            return output.clone()

    def capture(
        self, model: PreTrainedModel, cache: KimiK3Cache, inputs: StepInputs, key: object, shapes: object
    ) -> Tensor:
        """Run a step while capturing it.

        A model's first capture is checked against a plain step on a copy of the cache, which stands in if it fails.
        """
        twin = None
        expected = None
        if not any(self.can_capture.values()):
            try:
                twin = cache.branch()
                expected = run_step(model, twin, inputs)
            except torch.OutOfMemoryError as error:
                self.give_up(shapes, error)
                twin = None
            if expected is None:  # This comes after the handler, whose traceback would keep the copy in memory.
                return run_step(model, cache, inputs)

        try:
            capture = Capture(functools.partial(run_step, model, cache), inputs)
            if expected is not None and not (capture.output - expected).norm() <= MAX_CAPTURE_ERROR * expected.norm():
                raise ArithmeticError("the result differs from a plain step's")
        except (RuntimeError, ArithmeticError) as error:
            self.give_up(shapes, error)
            if twin is None or expected is None:
                raise
            cache.layers = twin.layers
            return expected

        self.can_capture[shapes] = True
        self.captures[key] = capture
        if len(self.captures) > MAX_CAPTURES:
            del self.captures[next(iter(self.captures))]
        return capture.output

    def give_up(self, shapes: object, error: Exception) -> None:
        logger.warning_once(f"Decoding without CUDA graphs, which is slower ({type(error).__name__}: {error})")
        self.can_capture[shapes] = False


def replay(capture: Capture, cache: KimiK3Cache, inputs: StepInputs) -> Tensor:
    # The first layer is flagged first and counted last, so that an interruption anywhere shows in the cache.
    cache.layers[0].is_changing = True
    capture.replay(inputs)
    for layer in reversed(cache.layers):
        layer.advance(1)
    return capture.output


@contextlib.contextmanager
def on_side_stream() -> Iterator[None]:
    """Leave the default stream, which cannot be captured."""
    stream = side_stream(torch.cuda.current_device())
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        torch.cuda.synchronize()


@functools.cache
def side_stream(device: int) -> torch.cuda.Stream:
    """Return the same stream every time, since cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)
