"""The memory behind a tensor on a GPU or in pinned memory, and the check that its uses are in order."""

import weakref

import torch

from .allocator import allocators
from .state import HOST, SimulatedError, caller, lock, thread
from .streams import current_stream, host_clock

TensorBase = torch._C.TensorBase
PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__
# torch's C++ code makes tensors "on the device of" another, which it takes for the CPU. Such a storage carries this
# in place of a `Buffer`, until it meets a tensor on a GPU.
ANYWHERE = "anywhere"

buffers_at = {}  # The live buffers on GPUs, by the address at which each begins.


def has_storage(tensor):
    return type(tensor).__torch_dispatch__ is PLAIN_DISPATCH and torch._C._has_storage(tensor)


def tag_of(tensor):
    return vars(TensorBase.untyped_storage(tensor)).get("simulated") if has_storage(tensor) else None


def set_tag(tensor, tag):
    TensorBase.untyped_storage(tensor).simulated = tag


def buffer_of(tensor):
    tag = tag_of(tensor)
    return None if tag is ANYWHERE else tag


def gpu_of(tensor):
    """Return the tensor's GPU, or None if it is on the host."""
    buffer = buffer_of(tensor)
    return None if buffer is None or buffer.device == HOST else buffer.device


def byte_range(tensor):
    start = TensorBase.data_ptr(tensor)
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.element_size()


class Buffer:
    """One allocation on a GPU, or on the host if it is pinned. It lives on in the graphs that use it."""

    def __init__(self, tensor, device):
        storage = TensorBase.untyped_storage(tensor)
        self.device = device
        self.nbytes = storage.nbytes()
        self.storage = weakref.ref(storage)
        self.uses = {}  # For each stream, the number of the last work on each (start, end, is_write).
        self.block = None
        self.pool = None
        self.stand_in = None  # Graphs use this storage once the real one is gone.
        if device != HOST and self.nbytes:
            self.allocate(storage)
        storage.simulated = self

    def allocate(self, storage):
        self.stream = current_stream(self.device)
        self.recorded_streams = {self.stream}
        capture = thread.capture
        if self.stream.is_capturing():
            self.pool = capture.pool_handle
        with lock:
            self.block = allocators[self.device].allocate(self.nbytes, self.stream, self.pool)
        self.address = storage.data_ptr()
        buffers_at[self.address] = self
        weakref.finalize(storage, self.free).atexit = False
        if self.pool is None:
            self.check_late_uses()
            # The work that is queued on this stream may still use the block, for the tensor that had it before.
            everything = storage.data_ptr(), storage.data_ptr() + self.nbytes, True
            self.uses[self.stream] = {everything: self.stream.clock[self.stream]}
        else:
            capture.adopt(self)

    def free(self):
        """Give the block back at once, as torch does, even if another stream still uses it."""
        for stream, uses in self.uses.items():
            if stream not in self.recorded_streams:
                self.block.segment.late_uses.append((self.block, stream, max(uses.values())))
        if buffers_at.get(self.address) is self:
            del buffers_at[self.address]
        allocators[self.device].freed.append(self.block)

    def check_late_uses(self):
        late_uses = self.block.segment.late_uses
        for late_use in list(late_uses):
            block, stream, number = late_use
            if number <= max(self.stream.clock.get(stream, 0), host_clock.get(stream, 0)):
                late_uses.remove(late_use)
            elif block.overlaps(self.block):
                late_uses.remove(late_use)
                raise SimulatedError(
                    f"A wait is missing at {caller()}: a new tensor gets memory that was freed while {stream} used it"
                )

    def use(self, tensor, stream, is_write):
        """Note that the latest work of a stream, or else the host, uses a tensor in this buffer. Raise on a race."""
        clock = host_clock if stream is None else stream.clock
        start, end = byte_range(tensor)
        with lock:
            for other, uses in self.uses.items():
                if other is stream:
                    continue
                known = clock.get(other, 0)
                for (other_start, other_end, other_is_write), number in uses.items():
                    if number > known and (is_write or other_is_write) and start < other_end and other_start < end:
                        raise SimulatedError(
                            f"A wait is missing at {caller()}: {stream or 'the host'} "
                            f"{'writes' if is_write else 'reads'} memory that {other} may still "
                            f"{'write' if other_is_write else 'read'}"
                        )
            if stream is not None:
                self.uses.setdefault(stream, {})[start, end, is_write] = clock[stream]


def use_tensors(stream, read, written):
    """Queue one piece of work on a stream, or do it on the host if that is None."""
    if stream is not None:
        stream.advance()
    for tensors, is_write in (read, False), (written, True):
        for tensor in tensors:
            buffer = buffer_of(tensor)
            if buffer is not None and tensor.numel():
                buffer.use(tensor, stream, is_write)
