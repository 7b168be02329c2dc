"""What every kernel stands on: raw memory, bf16 rounding, and running a worker on torch's number of threads.

A worker is a C function of integers (sizes and addresses), so one parallel loop is compiled and serves them all.
"""

import functools
import os
import struct
import threading
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from . import cpu_vectors as vectors

try:
    import numba
    from llvmlite import ir
    from numba import types
    from numba.extending import intrinsic
except ImportError:  # see cpu_vectors.py
    raise

SOURCE_DIGEST = zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("cpu_*.py")))))
MOST_ARGUMENTS = 12
SMALL_JOB = 1 << 15  # values below which waking other threads costs more than it saves
LARGEST_KEPT_SCRATCH = 64 << 20
# Sums may be reordered and fused. NaN and infinity keep their meaning.
OPTIONS = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy", "_nrt": False}

helper = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)
# For series, whose terms must stay in their order. They are inlined so that the loops around them vectorise.
exact_helper = numba.njit(
    no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **OPTIONS | {"fastmath": {"contract"}}
)


def primitive(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(code, *values)` into a function that compiled code can call."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            value = emit(vectors.Code(builder), *values)
            return context.get_dummy_value() if value is None else value

        @functools.wraps(emit)  # Numba reads the parameters' names from the signature
        def typer(context: Any, *given: Any) -> Any:
            return result(*parameters), generate

        return intrinsic(typer)

    return decorate


def pointer_to(kind: Any, element: Any) -> Any:
    def cast(code: vectors.Code, address: vectors.Value) -> vectors.Value:
        return code.builder.inttoptr(address, element.as_pointer())

    return primitive(types.CPointer(kind), types.int64)(cast)


floats, halves = pointer_to(types.float32, vectors.F32), pointer_to(types.uint16, ir.IntType(16))
octets, integers = pointer_to(types.uint8, vectors.I8), pointer_to(types.int64, vectors.I64)


@primitive(types.float32, types.int32)
def from_bits(code: vectors.Code, bits: vectors.Value) -> vectors.Value:
    return code.builder.bitcast(bits, vectors.F32)


@primitive(types.uint16, types.float32)
def to_bfloat16(code: vectors.Code, value: vectors.Value) -> vectors.Value:
    builder, word = code.builder, vectors.I32
    bits = builder.bitcast(value, word)
    to_even = builder.add(word(0x7FFF), builder.and_(builder.lshr(bits, word(16)), word(1)))
    rounded = builder.select(builder.fcmp_unordered("uno", value, value), word(0x7FC00000), builder.add(bits, to_even))
    return builder.trunc(builder.lshr(rounded, word(16)), ir.IntType(16))


@primitive(types.void, types.int64)
def prefetch(code: vectors.Code, address: vectors.Value) -> None:
    code.prefetch(code.pointer(address))


@primitive(types.int64, types.int64)
def take_ticket(code: vectors.Code, counter: vectors.Value) -> vectors.Value:
    pointer = code.builder.inttoptr(counter, vectors.I64.as_pointer())
    return code.builder.atomic_rmw("add", pointer, vectors.I64(1), "monotonic")


@helper
def read(tensor: int, size: int, start: int, count: int, target: int) -> None:
    """Copy values of `size` bytes each, bf16 or float32, to floats."""
    out = floats(target)
    if size == 2:
        narrow = halves(tensor + 2 * start)
        for i in range(count):
            out[i] = from_bits(np.int32(narrow[i]) << 16)
    else:
        wide = floats(tensor + 4 * start)
        for i in range(count):
            out[i] = wide[i]


@helper
def write(source: int, count: int, tensor: int, size: int, start: int) -> None:
    if size == 2:
        values, narrow = floats(source), halves(tensor + 2 * start)
        for i in range(count):
            narrow[i] = to_bfloat16(values[i])
    else:
        read(source, 4, 0, count, tensor + 4 * start)


@helper
def clear(address: int, count: int) -> None:
    values = floats(address)
    for i in range(count):
        values[i] = 0


def bits_of(value: float) -> int:
    """A float as a worker's argument, for `from_bits`."""
    return struct.unpack("i", struct.pack("f", value))[0]


@primitive(types.void, types.int64, types.int64, types.int64, types.UniTuple(types.int64, MOST_ARGUMENTS))
def call_worker(code: vectors.Code, function: Any, index: Any, workers: Any, arguments: Any) -> None:
    # A worker with fewer parameters ignores the rest, in every 64-bit calling convention.
    values = [index, workers, *(code.builder.extract_value(arguments, i) for i in range(MOST_ARGUMENTS))]
    kind = ir.FunctionType(ir.VoidType(), [vectors.I64] * len(values))
    code.builder.call(code.builder.inttoptr(function, kind.as_pointer()), values)


@numba.njit(parallel=True, nogil=True, cache=True)
def launch(function: int, workers: int, arguments: tuple[int, ...]) -> None:
    if workers == 1:
        call_worker(function, 0, 1, arguments)
    else:
        for index in numba.prange(workers):
            call_worker(function, index, workers, arguments)


class Pool:
    """Numba's threads. They take one caller at a time, and do not exist in a forked child."""

    lock = threading.Lock()
    usable = True
    local = threading.local()


def _after_fork() -> None:
    Pool.usable = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def start_pool() -> None:
    threads = torch.get_num_threads()
    numba.get_num_threads()
    if torch.get_num_threads() != threads:  # the two share OpenMP, whose setting Numba overwrites as it starts
        torch.set_num_threads(threads)


def workers_for(values: int) -> int:
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS) if values > SMALL_JOB and Pool.usable else 1


class Worker:
    """Decorates `function(index, workers, *integers)`. It is compiled on first use, and kept on disk."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        function.__qualname__ += f"_{SOURCE_DIGEST}"  # names the cache file, which Numba ties to one source file only
        self.filler = (0,) * (MOST_ARGUMENTS + 2 - function.__code__.co_argcount)

    @functools.cached_property
    def compiled(self) -> Any:
        signature = types.void(*[types.int64] * self.function.__code__.co_argcount)
        return numba.cfunc(signature, cache=True, **OPTIONS)(self.function)

    def __call__(self, workers: int, *arguments: int) -> None:
        if workers == 1:
            return launch(self.compiled.address, 1, arguments + self.filler)
        if getattr(Pool.local, "workers", None) != workers:
            numba.set_num_threads(workers)
            Pool.local.workers = workers
        with Pool.lock:
            launch(self.compiled.address, workers, arguments + self.filler)


def scratch(count: int) -> torch.Tensor:
    """Room for `count` floats until this thread's next call. Fresh pages would cost a fault each."""
    kept = getattr(Pool.local, "scratch", None)
    if kept is None or kept.numel() < count:
        kept = torch.empty(count, dtype=torch.float32, device="cpu")
        if kept.nbytes <= LARGEST_KEPT_SCRATCH:
            Pool.local.scratch = kept
    return kept
