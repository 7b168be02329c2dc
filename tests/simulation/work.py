"""One piece of work for a GPU, and the graphs that record such pieces and replay them.

A graph holds addresses, and not tensors. So it keeps no memory alive, and it is an error to replay one whose tensors
have been freed, unless they came from its pool.
"""

import contextlib
import itertools
import weakref
from collections import defaultdict
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .allocator import graphs_in_pool
from .buffers import Buffer, TensorBase, buffer_of, use_tensors
from .state import SimulatedError, caller, count, thread, thread_state
from .streams import current_stream, default_stream

POISON = 0xFF  # As a float this is NaN, and as an integer -1.

pool_handles = itertools.count(1)
buffers_in_pool = defaultdict(weakref.WeakSet)


@contextlib.contextmanager
def raw():
    with thread_state(is_raw=True), _disable_current_modes():
        yield


def map_leaves(function, kind, tree):
    """Apply a function to the values of one type in nested tuples, lists and dictionaries."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, dict):
        return {key: map_leaves(function, kind, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple) and not isinstance(tree, torch.Size):
        values = [map_leaves(function, kind, value) for value in tree]
        return tree._make(values) if hasattr(tree, "_make") else type(tree)(values)
    return tree


def tensors_in(tree):
    found = []
    pending = [tree]
    while pending:
        value = pending.pop()
        if isinstance(value, (list, tuple)):
            pending += value
        elif type(value) is dict:
            pending += value.values()
        elif isinstance(value, TensorBase):
            found.append(value)
    return found[::-1]


def queue(device, compute, uses, arguments):
    """Do `compute(*arguments)` as one piece of work, and put its new results on the device. Call this while raw.

    `uses(*arguments)` gives the tensors that it reads, and those that it writes to.
    """
    stream = current_stream(device)
    capture = thread.capture if stream.is_capturing() else None
    read, written = uses(*arguments)
    if capture is None:
        use_tensors(stream, read, written)
    else:
        capture.remember(read, written)
    result = compute(*arguments)
    given = set(map(id, written))
    fresh = [None if id(tensor) in given or buffer_of(tensor) else tensor for tensor in tensors_in(result)]
    for tensor in fresh:
        if tensor is not None and buffer_of(tensor) is None:
            Buffer(tensor, device)
    if capture is not None:
        capture.nodes.append(Node(compute, uses, *map_leaves(Address.of, torch.Tensor, (arguments, fresh))))
    return result


class Address:
    """Where a tensor lay during a capture."""

    def __init__(self, tensor):
        self.buffer = buffer_of(tensor)
        self.dtype = tensor.dtype
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    @classmethod
    def of(cls, tensor):
        return tensor.clone() if buffer_of(tensor) is None else cls(tensor)  # A number on the host is baked in.

    def tensor(self):
        buffer = self.buffer
        storage = buffer.storage()
        if storage is None:
            if buffer.pool is None and buffer.nbytes:
                raise SimulatedError(f"A graph is replayed on memory that has been freed, at {caller()}")
            # The pool still holds the block, though no tensor does.
            if buffer.stand_in is None:
                buffer.stand_in = torch.UntypedStorage(buffer.nbytes)
            storage = buffer.stand_in
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.layout)


class Node(NamedTuple):
    compute: object
    uses: object
    arguments: tuple
    results: list  # An `Address` for each tensor of the result that is new, and None for the others.

    def replay(self, stream):
        arguments = map_leaves(Address.tensor, Address, self.arguments)
        targets = map_leaves(Address.tensor, Address, self.results)
        read, written = self.uses(*arguments)
        use_tensors(stream, read, [*written, *tensors_in(targets)])
        for target, values in zip(targets, tensors_in(self.compute(*arguments)), strict=True):
            if target is not None:
                target.copy_(values)


def graph_pool_handle():
    return 0, next(pool_handles)


class Graph:
    """`torch.cuda.CUDAGraph`. A real capture computes nothing, so what this one computes is undone at its end."""

    def __init__(self):
        self.is_ready = False

    def capture_begin(self, pool=None, capture_error_mode="global", check_input_liveness=False):
        self.stream = current_stream()
        if self.stream is default_stream() or thread.capture is not None:
            raise SimulatedError(f"A capture begins on the default stream, or inside another, at {caller()}")
        if pool in graphs_in_pool and not graphs_in_pool[pool]:
            raise SimulatedError(f"A capture uses a pool whose graphs have all been destroyed, at {caller()}")
        self.pool_handle = pool or graph_pool_handle()
        graphs_in_pool[self.pool_handle] += 1
        self.release = weakref.finalize(self, graphs_in_pool.subtract, [self.pool_handle])
        self.nodes = []
        self.buffers = set()
        self.borrowed = set()
        self.undo_log = []
        self.is_broken = False
        thread.capture = self

    def adopt(self, buffer):
        self.buffers.add(buffer)
        buffers_in_pool[self.pool_handle].add(buffer)

    def remember(self, read, written):
        """Keep the values that this graph's work finds in memory that it did not allocate."""
        self.undo_log += [(tensor, tensor.clone()) for tensor in written if buffer_of(tensor) not in self.buffers]
        for buffer in set(map(buffer_of, read)) - self.buffers - self.borrowed - {None}:
            if buffer.pool is not None:  # An earlier graph's result may be freed before this one is replayed.
                self.borrowed.add(buffer)
                buffer.stand_in = buffer.storage().clone()

    def capture_end(self):
        thread.capture = None
        with raw(), torch.inference_mode():
            while self.undo_log:
                tensor, values = self.undo_log.pop()
                tensor.data.copy_(values)
            poison(self.buffers)
        if self.is_broken:
            raise SimulatedError("The capture failed because of an earlier error")
        self.blocks = {buffer.block for buffer in self.buffers}
        self.is_ready = True

    def replay(self):
        if not self.is_ready:
            raise SimulatedError(f"A graph is replayed without a successful capture, at {caller()}")
        count("graph", "replay", self.stream.device)
        with raw(), torch.inference_mode():
            # A graph writes to all the blocks that it had, whichever tensors of its pool have them now.
            others = set(buffers_in_pool[self.pool_handle]) - self.buffers
            poison(x for x in others if x.storage() is not None and any(map(x.block.overlaps, self.blocks)))
            for node in self.nodes:
                node.replay(current_stream(self.stream.device))

    def pool(self):
        return self.pool_handle

    def reset(self):
        self.is_ready = False
        self.release()


def poison(buffers):
    for buffer in buffers:
        storage = buffer.storage()
        if storage is not None:
            TensorBase.fill_(torch.empty(0, dtype=torch.uint8).set_(storage), POISON)
