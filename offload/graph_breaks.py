"""Work that must run in Python at every step, in the middle of a step that is captured as CUDA graphs."""

from collections.abc import Callable
from contextvars import ContextVar

import torch
from torch import Tensor

Work = Callable[[], Tensor]

# While a step is captured, this ends the open graph, runs some work, and begins the next graph.
GRAPH_BREAKER: ContextVar[Callable[[Work], Tensor] | None] = ContextVar("graph_breaker", default=None)


def outside_graphs(work: Work) -> Tensor:
    """Run work that waits for the GPU. A captured step calls it again at each replay, between two graphs."""
    breaker = None if torch.compiler.is_compiling() else GRAPH_BREAKER.get()
    return work() if breaker is None else breaker(work)
