"""Streams and events, as vector clocks.

Each stream numbers its work. A clock says, for each stream, up to which number the work is known to be done. Waiting
for a stream or an event merges its clock into the waiter's.
"""

import functools
import time

from .state import SimulatedError, caller, count, gpu, lock, thread

host_clock = {}
all_streams = []
settings = {"waits_are_errors": False}


def merge(clock, other):
    with lock:
        for stream, number in other.items():
            if number > clock.get(stream, 0):
                clock[stream] = number


def wait_on_host(clock, device, reason):
    """Let the host wait for the work in a clock."""
    if thread.capture is not None:
        thread.capture.is_broken = True
        raise SimulatedError(f"{reason} waits for the GPU during a capture, at {caller()}")
    if settings["waits_are_errors"]:
        raise SimulatedError(f"{reason} waits for the GPU, at {caller()}")
    count("wait", f"{reason} at {caller()}", device)
    merge(host_clock, clock)


class Stream:
    def __init__(self, device=None, priority=0):
        self.device = gpu(device)
        self.clock = {self: 0}
        all_streams.append(self)

    def __repr__(self):
        return f"stream {all_streams.index(self)} of {self.device}"

    def advance(self):
        """Queue one more piece of work, which comes after all that the host has seen finish."""
        merge(self.clock, host_clock)
        self.clock[self] += 1

    def is_capturing(self):
        return thread.capture is not None and thread.capture.stream is self

    def check_not_captured(self):
        if self.is_capturing():
            raise SimulatedError(f"A stream that is being captured is linked to work outside, at {caller()}")

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def wait_event(self, event):
        self.check_not_captured()
        merge(self.clock, event.clock)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self, reason="Stream.synchronize"):
        wait_on_host(self.clock, self.device, reason)


class Event:
    def __init__(self, *args, **kwargs):
        self.clock = {}
        self.device = None
        self.time = None

    def record(self, stream=None):
        stream = stream or current_stream()
        stream.check_not_captured()
        if self.device not in (None, stream.device):
            raise SimulatedError(f"An event of {self.device} is recorded on {stream.device}, at {caller()}")
        with lock:
            self.clock = dict(stream.clock)
        self.device = stream.device
        self.time = time.perf_counter()

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def synchronize(self):
        if any(number > host_clock.get(stream, 0) for stream, number in self.clock.items()):
            wait_on_host(self.clock, self.device, "Event.synchronize")

    def query(self):
        """The work is always done, and from now on the host knows that."""
        merge(host_clock, self.clock)
        return True

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)


@functools.cache
def default_stream_of(device):
    return Stream(device)


def default_stream(device=None):
    return default_stream_of(gpu(device))


def current_stream(device=None):
    device = gpu(device)
    return thread.streams.get(device) or default_stream_of(device)


def synchronize(device=None):
    clock = {}
    for stream in all_streams:
        if stream.device == gpu(device):
            merge(clock, stream.clock)
    wait_on_host(clock, gpu(device), "synchronize")
