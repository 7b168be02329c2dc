"""Running workers on torch's number of threads, and the memory that they work in.

A worker is a C function `(part, num_parts, scratch, *arguments)` of 64-bit integers. It does one part of an op, and
`scratch` is the address of memory that only its thread uses. `encode_argument` says what each argument becomes.

A program is a list of calls to workers. Each call is a record of 64-bit fields:

    the worker's address, the number of parts, the record's length, the arguments..., the stage

Threads take the parts in order from one counter, and a part starts when all parts of the earlier calls are done. So
one parallel loop serves every kernel, and it finishes however many of its threads really run.
"""

import math
import os
import struct
import threading
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from .cpu_compile import address_of, cache_folder
from .cpu_runtime import BF16_FLAG, INT, VOID, as_i64, helper, primitive
from .cpu_vectors import CACHE_LINE, HAS_X86_INTRINSICS, I64, Emitter, FunctionType, Value, VoidType
from .numba_internals import enable_caching_in

# The `try` keeps transformers from demanding Numba, which is optional.
try:
    import numba
except ImportError:
    raise

# These are the fields of a call's record.
FUNCTION, NUM_PARTS, LENGTH, ARGUMENTS = range(4)
MAX_ARGUMENTS = 24

# A run's memory starts with the counts of parts taken and of parts done, each in cache lines of its own.
COUNTER_BYTES = 256
DONE_OFFSET = COUNTER_BYTES // 2

MIN_PART_VALUES = 1 << 14  # For this many values, another thread costs as much as it saves.
MAX_KEPT_SCRATCH_BYTES = 128 << 20
MIN_LARGE_PAGE_BYTES = 4 << 20  # From here on numpy, unlike torch, asks for large pages, which saves most page faults.


# The compiled loop that runs a program


@primitive(INT)
def atomic_increment(emit: Emitter, counter: Value) -> Value:
    """Add one to the integer at an address, and return what it was before."""
    return emit.builder.atomic_rmw("add", emit.builder.inttoptr(counter, I64.as_pointer()), I64(1), "acq_rel")


@primitive(INT)
def atomic_load(emit: Emitter, counter: Value) -> Value:
    return emit.builder.load_atomic(emit.builder.inttoptr(counter, I64.as_pointer()), "acquire", 8)


@primitive(VOID)
def pause(emit: Emitter) -> None:
    """Tell the CPU that this thread is spinning."""
    if HAS_X86_INTRINSICS:
        emit.call("llvm.x86.sse2.pause", VoidType())


@primitive(VOID)
def call_worker(emit: Emitter, call: Value, part: Value, scratch: Value) -> None:
    """Run one part of the call whose record lies at the address `call`.

    Every worker gets MAX_ARGUMENTS arguments, and the record's last field is repeated to make up that number. A worker
    with fewer parameters ignores the rest, in every 64-bit calling convention.
    """
    builder = emit.builder
    record = emit.pointer(call)
    last_field = builder.sub(emit.load(I64, record, 8 * LENGTH), I64(1))
    arguments = [part, emit.load(I64, record, 8 * NUM_PARTS), scratch]
    for index in range(MAX_ARGUMENTS):
        field = emit.call("llvm.smin.i64", I64, I64(ARGUMENTS + index), last_field)
        arguments.append(emit.load(I64, emit.at(record, field, 8)))
    signature = FunctionType(VoidType(), [I64] * len(arguments))
    worker = builder.inttoptr(emit.load(I64, record, 8 * FUNCTION), signature.as_pointer())
    builder.call(worker, arguments)


@helper
def run_parts(call: int, end: int, taken_counter: int, scratch: int) -> None:
    """Take and run parts of the program from `call` to `end`, until none is left. Each thread does this.

    The parts of all the calls are numbered in one sequence, and `ticket` is the number that this thread has taken.
    """
    done_counter = taken_counter + DONE_OFFSET
    earlier_parts = 0
    ticket = atomic_increment(taken_counter)
    while call < end:
        num_parts = as_i64(call)[NUM_PARTS]
        next_call = call + 8 * as_i64(call)[LENGTH]
        # Adjacent calls of one part count as a single part, so that their data stays on one core.
        while num_parts == 1 and next_call < end and as_i64(next_call)[NUM_PARTS] == 1:
            next_call += 8 * as_i64(next_call)[LENGTH]
        while ticket < earlier_parts + num_parts:
            while atomic_load(done_counter) < earlier_parts:
                pause()
            current = call
            while current < next_call:
                call_worker(current, ticket - earlier_parts, scratch)
                current += 8 * as_i64(current)[LENGTH]
            atomic_increment(done_counter)
            ticket = atomic_increment(taken_counter)
        call = next_call
        earlier_parts += num_parts


@numba.njit(parallel=True, nogil=True)
def run_on_threads(start: int, end: int, num_threads: int, memory: int, scratch_bytes: int) -> None:
    """Run a program. `memory` holds the two counters, and then `scratch_bytes` for each thread."""
    as_i64(memory)[0] = 0
    as_i64(memory + DONE_OFFSET)[0] = 0
    if num_threads == 1:
        run_parts(start, end, memory, memory + COUNTER_BYTES)
    else:
        for thread in numba.prange(num_threads):
            run_parts(start, end, memory, memory + COUNTER_BYTES + scratch_bytes * np.int64(thread))


enable_caching_in(run_on_threads, cache_folder())


# Threads


class Recording(Protocol):
    """What a launch needs of the `Tape` that is recording it."""

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor: ...

    def add(self, calls: array, arguments: Sequence["Argument"], scratch_floats: int) -> None: ...


class Pool:
    """Numba's threads. They take one caller at a time, and do not exist in a forked child."""

    lock = threading.Lock()
    is_usable = True


class Caller(threading.local):
    """The state of each Python thread that launches kernels."""

    num_threads = 0  # This is what Numba was last told.
    tape: Recording | None = None
    # Scratch memory is kept between launches, because fresh pages would cost a page fault each.
    thread_scratch = torch.empty(0, device="cpu")
    shared_scratch = torch.empty(0, device="cpu")


caller = Caller()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(Pool, "is_usable", False))


def start_pool() -> None:
    """Start Numba's threads, and leave torch's number of threads as it is."""
    num_threads = torch.get_num_threads()
    numba.get_num_threads()
    if torch.get_num_threads() != num_threads:  # The two share OpenMP, whose setting Numba overwrites as it starts.
        torch.set_num_threads(num_threads)


def thread_count() -> int:
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS) if Pool.is_usable else 1


def parts_for(num_values: int, per_thread: int = 1) -> int:
    """Choose the number of parts for an op that costs about as much as a simple pass over `num_values` values."""
    if num_values < 2 * MIN_PART_VALUES:
        return 1
    return min(num_values // MIN_PART_VALUES, per_thread * thread_count())


# Memory


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Allocate a kernel's output. While a tape is recording, the memory is the tape's."""
    if caller.tape is not None:
        return caller.tape.allocate(shape, dtype)
    num_bytes = math.prod(shape) * dtype.itemsize
    if num_bytes < MIN_LARGE_PAGE_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    storage = torch.from_numpy(aligned_bytes(num_bytes)).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage).resize_(shape)


def aligned_bytes(size: int) -> np.ndarray:
    """Allocate bytes that start at a cache line."""
    memory = np.empty(size + CACHE_LINE, dtype=np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE :][:size]


def kept_scratch(name: str, num_floats: int) -> Tensor:
    """Return the caller's scratch memory of this name, grown to `num_floats`. The next launch overwrites it."""
    memory = getattr(caller, name)
    if memory.numel() < num_floats:
        memory = empty((num_floats,), torch.float32)
        if memory.nbytes <= MAX_KEPT_SCRATCH_BYTES and caller.tape is None:
            setattr(caller, name, memory)
    return memory


def shared_scratch(num_floats: int) -> Tensor:
    """Return scratch memory that all the parts and stages of one launch share."""
    if caller.tape is None:
        return kept_scratch("shared_scratch", num_floats)
    return empty((num_floats,), torch.float32)


# Checks. A worker sees only addresses, and makes none of its own.


def expect_shape(tensor: Tensor, *shape: int) -> None:
    if tensor.shape != shape:
        raise ValueError(f"Expected a tensor of the shape {list(shape)}, and got {list(tensor.shape)}")


def checked_indices(tensor: Tensor, limit: int) -> Tensor:
    """Return indices as contiguous int64, or raise if any lies outside `range(limit)`."""
    tensor = tensor.long().contiguous()
    if tensor.numel() and tensor.numpy().view("uint64").max() >= limit:  # A negative index is huge when unsigned.
        raise IndexError(f"Indices from {int(tensor.min())} to {int(tensor.max())} do not all lie below {limit}")
    return tensor


# Launching


def run(start: int, end: int, in_parallel: bool, scratch_floats: int) -> None:
    """Run the program between two addresses, with `scratch_floats` for each thread."""
    num_threads = thread_count() if in_parallel else 1
    scratch_floats = (scratch_floats + 31) & -16  # With a spare cache line, no two threads share one.
    memory = kept_scratch("thread_scratch", COUNTER_BYTES // 4 + num_threads * scratch_floats)
    if num_threads == 1:
        run_on_threads(start, end, 1, memory.data_ptr(), 4 * scratch_floats)
        return
    if caller.num_threads != num_threads:
        numba.set_num_threads(num_threads)
        caller.num_threads = num_threads
    with Pool.lock:
        run_on_threads(start, end, num_threads, memory.data_ptr(), 4 * scratch_floats)


class Extent(NamedTuple):
    """An argument that stands for the length of a tensor's second dimension, or for the stride of its first.

    These change as a cache grows, so a tape reads them again at each replay.
    """

    tensor: Tensor
    is_stride: bool = False

    def value(self) -> int:
        return self.tensor.stride(0) if self.is_stride else self.tensor.shape[1]


Argument = Tensor | array | Extent | int | float | None


def encode_argument(argument: Argument) -> int:
    """Return the integer that a worker gets for an argument.

    A tensor or an array becomes its address, with `BF16_FLAG` for bf16. None becomes 0, and a float becomes its bits.
    """
    if isinstance(argument, Tensor):
        return argument.data_ptr() + (BF16_FLAG if argument.dtype is torch.bfloat16 else 0)
    if argument is None:
        return 0
    if isinstance(argument, int):
        return int(argument)
    if isinstance(argument, array):
        return argument.buffer_info()[0]
    if isinstance(argument, Extent):
        return argument.value()
    return struct.unpack("i", struct.pack("f", argument))[0]


class Worker:
    """Decorates a worker, so that calling it launches all its parts. It is compiled on first use, and kept on disk."""

    def __init__(self, function: Callable[..., None]) -> None:
        assert function.__code__.co_argcount <= 3 + MAX_ARGUMENTS
        self.function = function

    def __call__(self, num_parts: int | Sequence[int], scratch_floats: int, *arguments: Argument) -> None:
        """Run `function(part, num_parts, scratch, *arguments)` for every part, with `scratch_floats` at `scratch`.

        With a sequence for `num_parts`, the worker runs in that many stages, each after the whole of the one before.
        It then takes the stage's index as its last argument.
        """
        stage_parts = (num_parts,) if isinstance(num_parts, int) else num_parts
        length = ARGUMENTS + len(arguments) + 1
        call = [address_of(self.function), stage_parts[0], length]
        call += [argument if type(argument) is int else encode_argument(argument) for argument in arguments]
        program = array("q", [*call, 0]) * len(stage_parts)
        for stage in range(1, len(stage_parts)):
            record = stage * length
            program[record + NUM_PARTS] = stage_parts[stage]
            program[record + length - 1] = stage
        if caller.tape is not None:
            caller.tape.add(program, arguments, scratch_floats)
        start, num_fields = program.buffer_info()
        run(start, start + 8 * num_fields, max(stage_parts) > 1, scratch_floats)
