"""A static step as CUDA graphs. Where a layer must fetch experts, or lies on another GPU, a new graph begins.

A capture is made in a dry run, which leaves the caches as they were. So it can be checked against a plain dry run, and
a capture that fails, as for lack of memory, costs nothing but time.
"""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..cache.static_step import StaticStep, Tables
from ..checkpoint.loading import garbage_collection_paused
from ..network.experts import FloatExperts
from ..network.moe import LatentMoE
from ..network.router import TokenDispatcher
from ..network.sequences import PassContext, Sequences
from ..offload.graph_breaks import GRAPH_BREAKER, Work
from ..ops.backends import logger
from ..ops.triton_backend import FALLBACK_REASONS
from .guards import Guards

MAX_CAPTURES = 64
# A capture whose relative error is above this is broken. Less can come from an expert that the CPU computed in only
# one of the two runs that are compared.
MAX_CAPTURE_ERROR = 0.5


class CaptureSite(NamedTuple):
    """Where a recorder's graphs on one GPU are captured.

    cuBLAS keeps a workspace for each stream, and takes it from the pool of the first capture there. So a stream must
    not serve another pool.
    """

    stream: torch.cuda.Stream
    pool: Any  # torch keeps the type of a pool's handle private.


Sites = dict[torch.device, CaptureSite]


def run_in_python(model: PreTrainedModel, hidden_states: Tensor, context: PassContext) -> Tensor:
    """Run the layers of any pass without a recording."""
    step = context.step
    if step is not None:
        step.begin()
        context = PassContext(context.sequences, step.as_group(step.tables))
    return model.run_layers(hidden_states, context)


def run_step(model: PreTrainedModel, step: StaticStep, hidden_states: Tensor, tables: Tables) -> Tensor:
    """Run the layers in a way that depends on nothing but the contents of `hidden_states` and `tables`."""
    return model.run_layers(hidden_states, PassContext(Sequences(is_static=True), step.as_group(tables)))


class Capture:
    """One step's graphs, with the Python work between them. It is the `GraphBreaker` while it is being made."""

    def __init__(self, model: PreTrainedModel, step: StaticStep, hidden_states: Tensor, sites: Sites) -> None:
        self.hidden_states = hidden_states.clone()
        self.tables = step.dry_tables()
        self.sites = sites
        self.device = hidden_states.device
        self.pieces: list[Callable[[], object]] = []
        self.capturing = contextlib.ExitStack()
        token = GRAPH_BREAKER.set(self)
        try:
            # CUDA fails a capture during which another graph is destroyed, as a collection might do.
            with garbage_collection_paused(), self.capturing:
                self.begin_graph()
                self.output = run_step(model, step, self.hidden_states, self.tables)
                self.end_graph()
        finally:
            GRAPH_BREAKER.reset(token)

    def begin_graph(self) -> None:
        if self.device not in self.sites:
            self.sites[self.device] = CaptureSite(torch.cuda.Stream(self.device), torch.cuda.graph_pool_handle())
        site = self.sites[self.device]
        # The default stream cannot be captured. Nothing runs on the other one, so the two need not wait for each other.
        self.capturing.enter_context(torch.cuda.stream(site.stream))
        self.graph = torch.cuda.CUDAGraph()
        self.capturing.callback(end_capture, self.graph)  # It comes first, since Ctrl-C may come as the capture begins.
        with torch.inference_mode(False):  # torch makes tensors for its generator here, which later captures write to.
            self.graph.capture_begin(site.pool, capture_error_mode="thread_local")

    def end_graph(self) -> None:
        self.capturing.close()
        self.pieces.append(self.graph.replay)
        self.graph.replay()  # Capturing has only noted the kernels, and what follows needs their results.

    def run(self, work: Work) -> Tensor:
        self.end_graph()
        result = work()
        self.pieces.append(lambda: result.copy_(work()))  # The next graph reads the result at this address.
        self.begin_graph()
        return result

    def move(self, tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
        self.end_graph()
        moved = [tensor.to(device) for tensor in tensors]
        self.pieces += [functools.partial(target.copy_, source) for target, source in zip(moved, tensors, strict=True)]
        self.device = device
        self.begin_graph()
        return moved

    def replay(self, hidden_states: Tensor, tables: Tables) -> Tensor:
        self.hidden_states.copy_(hidden_states)
        for gpu, table in tables.items():
            self.tables[gpu].copy_(table)
        for piece in self.pieces:
            piece()
        return self.output.clone()  # Another capture may use the output's memory.


class GraphRecorder:
    """The `Recorder` for GPUs. It has a capture for each number of sequences, and they share one pool on each GPU."""

    def __init__(self) -> None:
        self.captures: OrderedDict[object, Capture] = OrderedDict()  # The least recently used comes first.
        self.sites: Sites = {}
        self.failed_keys: set[object] = set()
        self.last_key: object = None

    def accepts(self, model: PreTrainedModel, hidden_states: Tensor, context: PassContext) -> bool:
        # An op that has fallen back on torch may wait for the GPU.
        if context.step is None or not context.step.is_whole or FALLBACK_REASONS:
            return False
        return model.norm.weight.is_cuda

    def run(self, model: PreTrainedModel, hidden_states: Tensor, context: PassContext, guards: Guards) -> Tensor:
        step = context.step
        assert step is not None
        max_keys = None if model.config.dsa_config is None else step.max_keys
        key = hidden_states.shape, hidden_states.dtype, step.layouts, max_keys, torch.is_inference_mode_enabled()
        # A capture costs two more steps, so a size that comes only once gets none.
        if key == self.last_key and key not in self.captures and key not in self.failed_keys:
            is_captured = not any(map(waits_for_gpu, guards.modules)) and self.capture(model, step, hidden_states, key)
            if not is_captured:
                self.failed_keys.add(key)
        self.last_key = key

        if key not in self.captures:
            return run_in_python(model, hidden_states, context)
        self.captures.move_to_end(key)
        step.begin()
        return self.captures[key].replay(hidden_states, step.tables)

    def capture(self, model: PreTrainedModel, step: StaticStep, hidden_states: Tensor, key: object) -> bool:
        """Try to capture a step, and tell whether that worked."""
        # This also compiles and tunes the kernels, which cannot be done inside a capture.
        expected = run_step(model, step, hidden_states, step.dry_tables())
        if not self.captures:
            self.sites = {}  # A pool ends with its last graph.
        # Inside a capture, torch's allocator cannot take back the memory that it has cached, or that of ended pools.
        torch.cuda.empty_cache()
        try:
            capture = Capture(model, step, hidden_states, self.sites)
            if not (capture.output - expected).norm() <= MAX_CAPTURE_ERROR * expected.norm():
                raise ArithmeticError("the result differs from a plain step's")
        except (RuntimeError, ArithmeticError) as error:
            logger.warning_once(f"Decoding without CUDA graphs, which is slower ({type(error).__name__}: {error})")
            return False
        self.captures[key] = capture
        if len(self.captures) > MAX_CAPTURES:
            self.captures.popitem(last=False)
        return True


def end_capture(graph: torch.cuda.CUDAGraph) -> None:
    if torch.cuda.is_current_stream_capturing():
        graph.capture_end()


def waits_for_gpu(module: nn.Module) -> bool:
    """Float experts wait to learn which ones were chosen, and expert parallelism to learn the ranks' tokens."""
    if isinstance(module, LatentMoE):
        return type(module.dispatcher) is not TokenDispatcher
    return isinstance(module, FloatExperts)
