"""Copying experts to a GPU in the background, so that the calling thread can compute meanwhile.

A GPU can only fetch from pinned memory by itself, so each expert is first *staged* in a pinned buffer. One core stages
more slowly than a link carries, so several *lanes* do it, each on a thread. No thread outlives a `with` block.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from .direct_reads import DriveQueue, Read
from .expert_source import HostSource
from .gpu_host_reads import ThreadRing, borrow
from .gpu_slots import SlotLayout, Slots

NUM_LANES = 4
BUFFERS_PER_LANE = 2  # One is staged while the link empties the other.


class Lane:
    """What one thread needs to stage experts and send them on a stream."""

    def __init__(self, layout: SlotLayout, stream: torch.cuda.Stream) -> None:
        self.layout = layout
        self.stream = stream
        self.ring = ThreadRing()
        self.pinned = Slots(layout, BUFFERS_PER_LANE, torch.device("cpu"), is_pinned=True)
        # Each is recorded after the copy out of its buffer. A thread sleeps on it, and leaves its core to the kernels.
        self.buffer_freed = [torch.cuda.Event(blocking=True) for _ in range(BUFFERS_PER_LANE)]
        self.buffer_order = itertools.cycle(range(BUFFERS_PER_LANE))

    def send(
        self, queue: DriveQueue, source: HostSource, names: Sequence[str], slots: Slots, places: Mapping[int, int]
    ) -> None:
        """Queue the copies of some experts, in ascending order. This runs on the thread of `queue`."""
        torch.cuda.set_device(self.stream.device)  # Leaving the stream would otherwise open a context on GPU 0.
        byte_range = self.layout.byte_range(names)
        with torch.cuda.stream(self.stream), source.read(list(places), names) as experts:
            for slot, matrices in zip(places.values(), experts, strict=True):
                if queue.is_stopped:
                    return
                buffer = next(self.buffer_order)
                self.buffer_freed[buffer].synchronize()
                for name, matrix in matrices.items():
                    # torch's own copy would start a team of threads for each lane.
                    staged = self.pinned.banks[name].matrix(buffer)
                    np.copyto(staged.codes.numpy(), matrix.codes.numpy())
                    np.copyto(staged.scales.numpy(), matrix.scales.numpy())
                slots.memory[slot, byte_range].copy_(self.pinned.memory[buffer, byte_range], non_blocking=True)
                self.buffer_freed[buffer].record(self.stream)


class Uploader:
    """Copies experts to one GPU, on a stream of its own so that the GPU computes meanwhile."""

    def __init__(self, layout: SlotLayout, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.lanes = [Lane(layout, self.stream) for _ in range(NUM_LANES)]
        self.queues: list[DriveQueue] = []  # Each has one lane's thread, and unlike a `Thread` is safe from Ctrl-C.

    def start(self, upload: "Upload", stack: contextlib.ExitStack) -> list[Read]:
        """Give each lane its part of the experts. Their threads end when the stack does."""
        _, source, names, slots, places = upload
        self.finish(self.queues)  # A second Ctrl-C may have interrupted the last upload's own `finish`.
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        experts = sorted(places)
        self.queues = [DriveQueue() for _ in experts[:NUM_LANES]]
        stack.callback(self.finish, self.queues)
        tasks = []
        for index, queue in enumerate(self.queues):
            lane = self.lanes[index]
            lane_places = {expert: places[expert] for expert in experts[index::NUM_LANES]}
            lane_source = stack.enter_context(borrow(source, lane_places, lane.ring))
            tasks.append(queue.submit(functools.partial(lane.send, queue, lane_source, names, slots, lane_places)))
        return tasks

    def finish(self, queues: Sequence[DriveQueue]) -> None:
        """End these threads, and make the GPU's later work wait for the copies that they have queued."""
        for queue in queues:
            queue.is_stopped = True
        for queue in queues:
            queue.stop()
        torch.cuda.current_stream(self.device).wait_stream(self.stream)


class Upload(NamedTuple):
    """The matrices `names` of some experts, on their way to one GPU."""

    uploader: Uploader
    source: HostSource
    names: Sequence[str]
    slots: Slots
    places: Mapping[int, int]  # This has each expert's slot.


@contextlib.contextmanager
def sending(uploads: Sequence[Upload]) -> Iterator[None]:
    """Do uploads to different GPUs while the block runs. The caller holds each source's `host_scope`.

    The copies come after a GPU's work from before the block, and before its work from after the block.
    """
    with contextlib.ExitStack() as stack:
        tasks = [task for upload in uploads for task in upload.uploader.start(upload, stack)]
        yield
        for task in tasks:
            task.wait()
