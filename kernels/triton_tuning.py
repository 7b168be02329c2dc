"""Choosing among a product's tilings with Triton's autotuner, which keeps its timings in Triton's cache on disk.

A product never reads its output, so it can be timed on the caller's own tensors. Every tiling adds in a fixed order,
so once the choice is made, each run gives the same bits.
"""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from .triton_launch import triton
from .triton_tilings import Problem, Tiling, candidates_for

Result = TypeVar("Result")
Product = Callable[[Tiling], None]  # It makes all the launches of one product.

CHOSEN: dict[Problem, Tiling] = {}
TUNING_LOCK = threading.Lock()


@dataclass
class Turn:
    """The index of the candidate that a product must take, and the number of candidates that it found."""

    index: int = 0
    num_candidates: int = 1


TURN: ContextVar[Turn | None] = ContextVar("turn", default=None)


def with_each_tiling(call: Callable[[], Result]) -> list[Result]:
    """Make a call once for each tiling that its product could be given, or just once if it has no product."""
    turn = Turn()
    results = []
    token = TURN.set(turn)
    try:
        while turn.index < turn.num_candidates:
            results.append(call())
            turn.index += 1
    finally:
        TURN.reset(token)
    return results


def choose_tiling(kernel: triton.JITFunction, problem: Problem, product: Product) -> Tiling:
    """Return the fastest tiling. The first time that a problem is seen, this may run the product many times."""
    turn = TURN.get()
    if turn is not None:
        candidates = candidates_for(problem)
        turn.num_candidates = len(candidates)
        return candidates[turn.index]
    if problem not in CHOSEN:
        with torch.cuda.device(problem.device):
            if torch.cuda.is_current_stream_capturing():  # Timing waits for the GPU, which a capture must not.
                return candidates_for(problem)[0]
            with TUNING_LOCK:
                if problem not in CHOSEN:
                    CHOSEN[problem] = tune(kernel, problem, product)
    return CHOSEN[problem]


class WholeProduct:
    """Stands for a kernel before the autotuner, as `triton.heuristics` does, so that all the launches are timed."""

    arg_names = ("description",)

    def __init__(self, kernel: triton.JITFunction, product: Product) -> None:
        self.fn = kernel  # The timings on disk are kept by this kernel's source.
        self.product = product

    def run(self, description: str, **options: Any) -> None:
        self.product(as_tiling(options))


def tune(kernel: triton.JITFunction, problem: Problem, product: Product) -> Tiling:
    candidates = candidates_for(problem)
    if len(candidates) == 1:
        return candidates[0]
    autotune = triton.autotune(list(map(as_config, candidates)), key=["description"], cache_results=True)
    tuner = autotune(WholeProduct(kernel, product))
    try:
        # GPUs of one model share their timings.
        tuner.run(f"{torch.cuda.get_device_name(problem.device)} {problem[1:]}")
    except torch.OutOfMemoryError:  # The timer takes 256 MB, with which it empties the GPU's cache.
        return candidates[0]
    return as_tiling(tuner.best_config.all_kwargs())


def as_config(tiling: Tiling) -> triton.Config:
    constants = tiling._asdict()
    num_warps = constants.pop("num_warps")
    num_stages = constants.pop("num_stages")
    return triton.Config(constants, num_warps=num_warps, num_stages=num_stages)


def as_tiling(options: dict[str, Any]) -> Tiling:
    return Tiling(*(options[name] for name in Tiling._fields))
