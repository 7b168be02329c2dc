"""Controlling and measuring the machine's memory around a benchmark. Some of this works only on Linux."""

import mmap
import multiprocessing
import os
import re
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import psutil

T = TypeVar("T")

MIB = 1 << 20
GIB = 1 << 30


def warm_page_cache(paths: Iterable[Path]) -> None:
    """Read files into the page cache, which may have dropped them."""
    buffer = bytearray(16 * MIB)
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def drop_from_page_cache(paths: Iterable[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def occupy_memory(bytes_to_leave: float) -> list[mmap.mmap]:
    """Fill the memory until about this much is available. It stays full for as long as the caller keeps the result."""
    mappings: list[mmap.mmap] = []
    while True:
        excess = int(psutil.virtual_memory().available - bytes_to_leave)
        if excess <= 16 * MIB:
            return mappings
        mappings.append(mmap.mmap(-1, min(excess, GIB), flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE))


def process_memory(field: str) -> int:
    """Return a field of /proc/self/status in bytes, such as "VmHWM" for the peak resident memory."""
    status = Path("/proc/self/status").read_text()
    kibibytes = re.findall(rf"{field}:\s+(\d+)", status)[0]
    return 1024 * int(kibibytes)


def in_new_process(function: Callable[..., T], *args: Any) -> T:
    """Call a function in a fresh process, whose peak memory owes nothing to earlier runs."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def python_command() -> list[str]:
    """Return the words that stood before this script's name, so that another script can be run in the same way.

    They include any wrapper, such as a profiler or tests/simulated_cuda.py.
    """
    return [sys.executable, *sys.orig_argv[1 : -len(sys.argv)]]
