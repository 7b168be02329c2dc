"""What the parts of gpu.py share: their sizes, their checkpoints, the GPU's ceilings, and the form of a result."""

import functools
import importlib.util
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from checkpoints import DEMO_VOCAB_SIZE, make_checkpoint, with_trunk
from machine import GIB, MIB
from transformers import PreTrainedModel
from transformers.utils import logging
from workload import time_call

from kimi_k3 import KimiK3ForConditionalGeneration

DEVICE = torch.device("cuda:0")


class Sizes(NamedTuple):
    """How much work the parts do."""

    preset: str
    changes: tuple[str, ...]  # Each is a `KEY=JSON` for the preset.
    indexer: tuple[str, ...]  # These further changes make it a K3.1.
    contexts: tuple[int, ...]
    chunk_tokens: int  # So many follow each of those contexts.
    prompt_tokens: int
    decode_steps: int
    checked_steps: int  # These are enough to capture a graph and replay it.
    streams: int
    max_threads: int
    rounds: int
    repeats: int  # A short call is repeated this often within a round.
    matrix_size: int  # This and the next are for measuring the ceilings.
    copy_bytes: int


FULL = Sizes(
    preset="slice",
    changes=(),
    indexer=("index_topk=2048",),
    contexts=(2048, 32_768, 262_144, 1_000_000),
    chunk_tokens=512,
    prompt_tokens=4096,
    decode_steps=256,
    checked_steps=16,
    streams=32,
    max_threads=16,
    rounds=3,
    repeats=8,
    matrix_size=8192,
    copy_bytes=GIB,
)
REHEARSAL = Sizes(
    preset="tiny",
    changes=("num_hidden_layers=4", f"vocab_size={DEMO_VOCAB_SIZE}"),
    indexer=("index_topk=6",),
    contexts=(40,),
    chunk_tokens=70,
    prompt_tokens=16,
    decode_steps=3,
    checked_steps=4,
    streams=2,
    max_threads=2,
    rounds=1,
    repeats=1,
    matrix_size=64,
    copy_bytes=MIB,
)


class Ceilings(NamedTuple):
    """The GPU's highest rates."""

    bytes_per_second: float  # This counts both the bytes that a copy reads and those that it writes.
    flops_per_second: float  # This is for a bf16 matrix product.


@dataclass
class Setup:
    """What a part runs on. Checkpoints are made in `scratch` when they are first needed."""

    scratch: Path
    sizes: Sizes

    @property
    def folder(self) -> Path:
        name = "-".join([self.sizes.preset, *self.sizes.changes])
        return make_checkpoint(self.scratch / name, self.sizes.preset, self.sizes.changes)

    def load(self, backend: str = "triton", trunk: str = "bf16", max_bytes: int | None = None) -> PreTrainedModel:
        """Load the model onto the GPU, where it may take up to `max_bytes`."""
        logging.disable_progress_bar()
        return KimiK3ForConditionalGeneration.from_pretrained(
            with_trunk(self.folder, trunk),
            backend=backend,
            device_map={"": DEVICE},
            max_memory=None if max_bytes is None else {DEVICE.index: max_bytes},
        )

    @functools.cached_property
    def ceilings(self) -> Ceilings:
        """The GPU's rates, which are measured and printed once."""
        size = self.sizes.matrix_size
        source, target = torch.ones(2, self.sizes.copy_bytes, dtype=torch.uint8, device=DEVICE)
        matrix = torch.randn(size, size, device=DEVICE).bfloat16()
        copy_rate = 2 * source.nbytes / self.seconds_per_call(lambda _: target.copy_(source))
        product_rate = 2 * size**3 / self.seconds_per_call(lambda _: matrix @ matrix.T)

        rates = f"{copy_rate / 1e9:,.0f} GB/s, {product_rate / 1e12:,.0f} TFLOP/s"
        fla = "with" if importlib.util.find_spec("fla") else "WITHOUT"
        print(f"{torch.cuda.get_device_name(DEVICE)}: {rates}, torch {torch.__version__}, {fla} fla-core", flush=True)
        return Ceilings(copy_rate, product_rate)

    def median(self, measure: Callable[[int], float]) -> float:
        """Return the median of the rounds, after one that warms up. `measure` takes a seed."""
        values = [measure(seed) for seed in range(1 + self.sizes.rounds)]
        return statistics.median(values[1:])

    def seconds_per_call(self, function: Callable[[int], object], use_graph: bool = False) -> float:
        """Time a function that takes the number of the repeat. In a graph, as in decoding, launches cost nothing."""

        def call_repeatedly() -> None:
            for repeat in range(self.sizes.repeats):
                function(repeat)

        run: Callable[[], None] = call_repeatedly
        if use_graph:
            call_repeatedly()  # Kernels are compiled and tuned outside the capture.
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                call_repeatedly()
            run = graph.replay
        return self.median(lambda _: time_call(run)) / self.sizes.repeats


def print_result(task: str, *figures: str) -> None:
    print(f"- {task}: {'; '.join(figures)}", flush=True)


def describe_bandwidth(bytes_per_second: float, ceilings: Ceilings, target: float | None = None) -> str:
    return f"{bytes_per_second / 1e9:,.0f} GB/s, {describe_share(bytes_per_second / ceilings.bytes_per_second, target)}"


def describe_arithmetic(flops_per_second: float, ceilings: Ceilings, target: float | None = None) -> str:
    share = describe_share(flops_per_second / ceilings.flops_per_second, target)
    return f"{flops_per_second / 1e12:,.0f} TFLOP/s, {share}"


def describe_share(share: float, target: float | None = None) -> str:
    text = f"{share:.0%} of the ceiling"
    return text if target is None else f"{text} (target: {target:.0%})"
