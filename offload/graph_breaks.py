"""What a step does between its CUDA graphs: waiting for a GPU, and going on to another one."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Protocol

import torch
from torch import Tensor

Work = Callable[[], Tensor]


class GraphBreaker(Protocol):
    """A capture under way. Each method ends the open graph, works now and at each replay, and begins a new graph."""

    def run(self, work: Work) -> Tensor: ...

    def move(self, tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]: ...


GRAPH_BREAKER: ContextVar[GraphBreaker | None] = ContextVar("graph_breaker", default=None)


def current_breaker() -> GraphBreaker | None:
    return None if torch.compiler.is_compiling() else GRAPH_BREAKER.get()


def outside_graphs(work: Work) -> Tensor:
    """Run work that waits for the GPU. A captured step calls it again at each replay, between two graphs."""
    breaker = current_breaker()
    return work() if breaker is None else breaker.run(work)


def move_pass(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Take the tensors of a pass to the device on which it goes on."""
    breaker = current_breaker()
    if breaker is None or all(tensor.device == device for tensor in tensors):
        return [tensor.to(device) for tensor in tensors]
    return breaker.move(tensors, device)
