"""Numba's private interfaces. tests/kernels/test_numba_internals.py pins what is assumed of each.

This file lies with the kernels because it decides their machine code, so the hash of their source must cover it.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# The `try` keeps transformers from demanding Numba, which is optional. `choose_ops` reports its absence.
try:
    import numba
    from llvmlite import ir
    from numba.core import cgutils, registry
    from numba.core.base import BaseContext
    from numba.core.ccallback import CFunc
    from numba.core.compiler_lock import global_compiler_lock
    from numba.core.dispatcher import Dispatcher
except ImportError:
    raise

__all__ = ["BaseContext", "CFunc"]

# With this option of `njit` and `cfunc`, a function counts no references, and cannot allocate.
WITHOUT_ALLOCATOR = {"_nrt": False}


class Target(NamedTuple):
    """A CPU as LLVM describes it."""

    triple: str
    cpu_name: str
    features: str  # They are separated by commas, as in "+avx2,-avx512f".


def compile_target() -> Target:
    """Return the CPU that Numba compiles for, which `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` can override."""
    return Target(*registry.cpu_target.target_context.codegen().magic_tuple())


# Emitting code


def declare_function(module: ir.Module, signature: ir.FunctionType, name: str) -> ir.Function:
    """Return a module's declaration of a function, and add one if it has none."""
    return cgutils.get_or_insert_function(module, signature, name)


def add_constant_bytes(module: ir.Module, name: str, data: bytes) -> ir.GlobalVariable:
    """Add read-only data to a module, so that it becomes part of the object file."""
    return cgutils.global_constant(module, name, cgutils.make_bytearray(data))


def void_result(context: BaseContext) -> ir.Value:
    """Return what an intrinsic must hand to Numba if it has no result."""
    return context.get_dummy_value()


# Keeping and loading code


def object_file_of(function: CFunc) -> bytes:
    """Return the object file that holds a C function and all the compiled functions that it calls."""
    _, _, (object_file, _) = function._library.serialize_using_object_code()  # type: ignore[attr-defined]
    return object_file


@contextlib.contextmanager
def linking() -> Iterator[None]:
    """Take Numba's lock on LLVM, and declare the symbols of its runtime, which an object file may refer to."""
    with global_compiler_lock:
        registry.cpu_target.target_context.refresh()
        yield


def enable_caching_in(dispatcher: Dispatcher, folder: Path) -> None:
    """Turn on Numba's own cache for one function, in `folder`. If that cannot be written to, the cache stays off.

    Numba would write into the installed package, by default or if the given folder is read-only. pip leaves such files
    behind, and their folder then hides a later editable install.
    """
    with contextlib.suppress(OSError, RuntimeError):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        users_setting = numba.config.CACHE_DIR
        numba.config.CACHE_DIR = str(folder)
        try:
            dispatcher.enable_caching()
        finally:
            numba.config.CACHE_DIR = users_setting
