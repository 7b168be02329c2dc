"""What all parts of the simulation share: each thread's state, the counts, and the error for a broken rule."""

import contextlib
import sys
import threading
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

HOST = torch.device("cpu")
INNER_FOLDERS = (str(Path(__file__).parent), str(Path(torch.__file__).parent), contextlib.__file__)

lock = threading.RLock()


class SimulatedError(RuntimeError):
    """The program did something that fails on a GPU, or that gives a wrong result there."""


class ThreadState(threading.local):
    def __init__(self):
        self.device_index = 0
        self.streams = {}  # The current stream of each device, where it is not the default one.
        self.capture = None  # The graph that this thread is capturing.
        self.target = None  # The device that the factory function under way was asked for.
        self.is_raw = False  # The simulation itself is at work, and every tensor is a plain CPU tensor.


thread = ThreadState()


@contextlib.contextmanager
def thread_state(**values):
    before = {name: getattr(thread, name) for name in values}
    vars(thread).update(values)
    try:
        yield
    finally:
        vars(thread).update(before)


def gpu(device=None):
    """Return the GPU that an argument of `torch.cuda` stands for."""
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return torch.device("cuda", thread.device_index if index is None else index)


def caller():
    """Return the innermost line that is neither torch's nor the simulation's."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(INNER_FOLDERS):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


class Entry(NamedTuple):
    """One thing that a thread asked of a GPU."""

    kind: str  # "launch", "graph", "wait", "copy" or the autotuner's "benchmark"
    name: str  # An op or a kernel, the line that waited, or a copy's way, such as "cpu>cuda:0"
    device: torch.device
    thread: int
    nbytes: int = 0


@dataclass
class Counts:
    """All that happened within `counting`, in order. What a graph replays is not listed."""

    entries: list = field(default_factory=list)
    thread: int = field(default_factory=threading.get_ident)

    def of(self, kind):
        return [entry for entry in self.entries if entry.kind == kind]

    @property
    def launches(self):
        return Counter(entry.name for entry in self.of("launch"))

    @property
    def waits(self):
        """The waits of the thread that counts, by their lines."""
        return Counter(entry.name for entry in self.of("wait") if entry.thread == self.thread)

    @property
    def bytes_copied(self):
        totals = Counter()
        for entry in self.of("copy"):
            totals[entry.name] += entry.nbytes
        return totals


open_counts = []


@contextlib.contextmanager
def counting():
    open_counts.append(Counts())
    try:
        yield open_counts[-1]
    finally:
        open_counts.pop()


def count(kind, name, device, nbytes=0):
    for counts in open_counts:
        counts.entries.append(Entry(kind, name, device, threading.get_ident(), nbytes))
