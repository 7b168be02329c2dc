"""Running workers on torch's number of threads.

A worker is a C function `(part, parts, room, *arguments)` of integers, where `room` is scratch memory of its thread.
A program is a list of calls to workers. Threads take its parts in order, and each part waits for all earlier calls.
So one parallel loop serves every kernel, and finishes however many of its threads really run.
"""

import math
import os
import struct
import threading
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import cpu_compile as compiling
from . import cpu_runtime as runtime
from . import cpu_vectors as vectors

Code = vectors.Code
Value = vectors.Value
numba, integers, I64 = runtime.numba, runtime.integers, vectors.I64

FUNCTION, PARTS, LENGTH, ARGUMENTS = range(4)  # the words of a call
MOST_ARGUMENTS = 24
COUNTERS = 256  # bytes for the numbers of parts taken and done, in cache lines of their own
SMALL_JOB = 1 << 14  # values for which another thread costs as much as it saves
LARGEST_KEPT_SCRATCH = 128 << 20
LARGE_PAGES_FROM = 4 << 20  # bytes for which numpy, unlike torch, asks for large pages, and so saves most faults


@runtime.primitive(runtime.INT)
def count_one(code: Code, counter: Value) -> Value:
    return code.builder.atomic_rmw("add", code.builder.inttoptr(counter, I64.as_pointer()), I64(1), "acq_rel")


@runtime.primitive(runtime.INT)
def peek(code: Code, counter: Value) -> Value:
    return code.builder.load_atomic(code.builder.inttoptr(counter, I64.as_pointer()), "acquire", 8)


@runtime.primitive(runtime.VOID)
def pause(code: Code) -> None:
    if vectors.X86:
        code.call("llvm.x86.sse2.pause", vectors.ir.VoidType())


@runtime.primitive(runtime.VOID)
def call_worker(code: Code, call: Value, part: Value, room: Value) -> None:
    """A worker with fewer parameters ignores the rest, in every 64-bit calling convention."""
    builder, start = code.builder, code.pointer(call)
    last = builder.sub(code.load(I64, start, 8 * LENGTH), I64(1))
    places = (code.call("llvm.smin.i64", I64, I64(ARGUMENTS + index), last) for index in range(MOST_ARGUMENTS))
    values = [part, code.load(I64, start, 8 * PARTS), room, *(code.load(I64, code.at(start, at, 8)) for at in places)]
    kind = vectors.ir.FunctionType(vectors.ir.VoidType(), [I64] * len(values))
    builder.call(builder.inttoptr(code.load(I64, start, 8 * FUNCTION), kind.as_pointer()), values)


@runtime.helper
def serve(call: int, end: int, taken: int, room: int) -> None:
    done, earlier, ticket = taken + COUNTERS // 2, 0, count_one(taken)
    while call < end:
        parts, stop = integers(call)[PARTS], call + 8 * integers(call)[LENGTH]
        while parts == 1 and stop < end and integers(stop)[PARTS] == 1:  # small calls in a row stay on one core
            stop += 8 * integers(stop)[LENGTH]
        while ticket < earlier + parts:
            while peek(done) < earlier:
                pause()
            current = call
            while current < stop:
                call_worker(current, ticket - earlier, room)
                current += 8 * integers(current)[LENGTH]
            count_one(done)
            ticket = count_one(taken)
        call, earlier = stop, earlier + parts


def serve_on_threads(start: int, end: int, threads: int, memory: int, room: int) -> None:
    integers(memory)[0] = integers(memory + COUNTERS // 2)[0] = 0
    if threads == 1:
        serve(start, end, memory, memory + COUNTERS)
    else:
        for index in numba.prange(threads):
            serve(start, end, memory, memory + COUNTERS + room * np.int64(index))


serve_on_threads = numba.njit(parallel=True, nogil=True)(serve_on_threads)
compiling.enable_caching(serve_on_threads)


class Pool:
    """Numba's threads. They take one caller at a time, and do not exist in a forked child."""

    lock = threading.Lock()
    usable = True


class Caller(threading.local):
    threads = 0  # as last told to Numba
    tape: Any = None  # the one that is being recorded
    rooms = common = torch.empty(0, device="cpu")


caller = Caller()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(Pool, "usable", False))


def start_pool() -> None:
    threads = torch.get_num_threads()
    numba.get_num_threads()
    if torch.get_num_threads() != threads:  # the two share OpenMP, whose setting Numba overwrites as it starts
        torch.set_num_threads(threads)


def thread_count() -> int:
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS) if Pool.usable else 1


def parts_for(values: int, per_thread: int = 1) -> int:
    return 1 if values < 2 * SMALL_JOB else min(values // SMALL_JOB, per_thread * thread_count())


def scratch(purpose: str, count: int) -> Tensor:
    """Room for `count` floats until this thread's next call. Fresh pages would cost a fault each."""
    kept = getattr(caller, purpose)
    if kept.numel() < count:
        kept = empty((count,), torch.float32)
        if kept.nbytes <= LARGEST_KEPT_SCRATCH and caller.tape is None:
            setattr(caller, purpose, kept)
    return kept


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    if caller.tape is not None:
        return caller.tape.allocate(shape, dtype)
    if (size := math.prod(shape) * dtype.itemsize) < LARGE_PAGES_FROM:
        return torch.empty(shape, dtype=dtype, device="cpu")
    storage = torch.from_numpy(aligned_bytes(size)).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage).resize_(shape)


def aligned_bytes(size: int) -> np.ndarray:
    memory = np.empty(size + 64, dtype=np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size]


def common(count: int) -> Tensor:
    """Scratch floats that the stages of one worker share."""
    return scratch("common", count) if caller.tape is None else empty((count,), torch.float32)


def expect(tensor: Tensor, *shape: int) -> None:
    if tensor.shape != shape:
        raise ValueError(f"Expected a tensor of the shape {list(shape)}, and got {list(tensor.shape)}")


def indices(tensor: Tensor, limit: int) -> Tensor:
    """Kernels follow indices without a check of their own."""
    tensor = tensor.long().contiguous()
    if tensor.numel() and tensor.numpy().view("uint64").max() >= limit:
        raise IndexError(f"Indices from {int(tensor.min())} to {int(tensor.max())} do not all lie below {limit}")
    return tensor


def run(start: int, end: int, in_parallel: bool, room: int) -> None:
    """Run the program between two addresses, whose workers need `room` floats each."""
    threads, room = thread_count() if in_parallel else 1, (room + 31) & -16  # no two share a cache line
    memory = scratch("rooms", COUNTERS // 4 + threads * room)
    if threads == 1:
        return serve_on_threads(start, end, 1, memory.data_ptr(), 4 * room)
    if caller.threads != threads:
        numba.set_num_threads(threads)
        caller.threads = threads
    with Pool.lock:
        serve_on_threads(start, end, threads, memory.data_ptr(), 4 * room)


class Extent(NamedTuple):
    """A worker's argument: the length of a tensor's second dimension, or the stride of its first.

    A tape reads these again at each replay, as a cache grows.
    """

    tensor: Tensor
    is_stride: bool = False

    def value(self) -> int:
        return self.tensor.stride(0) if self.is_stride else self.tensor.shape[1]


def word(argument: Any) -> int:
    """An argument as a worker sees it. None is 0, a float is its bits, and a table is its address."""
    if isinstance(argument, Tensor):
        return argument.data_ptr() + (runtime.NARROW if argument.dtype is torch.bfloat16 else 0)
    if argument is None or isinstance(argument, int):
        return int(argument or 0)
    if isinstance(argument, array):
        return argument.buffer_info()[0]
    if isinstance(argument, Extent):
        return argument.value()
    return struct.unpack("i", struct.pack("f", argument))[0]


class Worker:
    """Decorates a worker. It is compiled on first use, and kept on disk."""

    def __init__(self, function: Callable[..., None]) -> None:
        assert function.__code__.co_argcount <= 3 + MOST_ARGUMENTS
        self.function = function

    def __call__(self, parts: int | Sequence[int], room: int, *arguments: Any) -> None:
        """With a number of parts for each of several stages, the worker takes the stage as its last argument."""
        stages = (parts,) if isinstance(parts, int) else parts
        call = [compiling.address_of(self.function), stages[0], ARGUMENTS + len(arguments) + 1]
        call += [argument if type(argument) is int else word(argument) for argument in arguments]
        program = array("q", [*call, 0]) * len(stages)
        for stage in range(1, len(stages)):
            start = stage * call[LENGTH]
            program[start + PARTS], program[start + call[LENGTH] - 1] = stages[stage], stage
        if caller.tape is not None:
            caller.tape.add(program, arguments, room)
        start, size = program.buffer_info()
        run(start, start + 8 * size, max(stages) > 1, room)
