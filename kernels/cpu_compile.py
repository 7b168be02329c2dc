"""Compiling workers, and keeping their machine code by the source that it came from.

Numba's own cache is tied to a file's path, and transformers copies remote code for each folder and revision.
"""

import contextlib
import functools
import gzip
import hashlib
import tempfile
import uuid
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from . import cpu_runtime as runtime
from . import cpu_vectors as vectors

try:
    import llvmlite.binding as llvm
except ImportError:  # see cpu_vectors.py
    raise


def source_of_kernels() -> bytes:
    """Read all the CPU kernels, without the spaces and comments that a published copy adds, so that all agree."""
    paths = sorted(path for path in Path(__file__).parent.glob("*.py") if not path.name.startswith("triton_"))
    lines = (line for path in paths for line in path.read_bytes().splitlines())
    return b"\n".join(line.replace(b". ", b".") for line in lines if line and not line.startswith(b"#"))


TOOLS = (
    runtime.numba.__version__,
    int(runtime.numba.config.OPT),
    llvm.llvm_version_info,
    vectors.CONTEXT.codegen().magic_tuple(),
)
DIGEST = hashlib.sha256(source_of_kernels() + repr(TOOLS).encode()).hexdigest()[:20]
engines: list[Any] = []  # they own the memory that the code runs in


def cache_folder() -> Path:
    """Return where the machine code of this source is kept. Nothing is ever written beside the source."""
    return Path(constants.HF_ASSETS_CACHE, "kimi-k3", DIGEST)


def enable_caching(dispatcher: Any) -> None:
    """Turn on Numba's own cache for a function, in our folder.

    Numba would write into the installed package, by default or if that folder is read-only. pip leaves such files
    behind, and their folder then hides a later editable install.
    """
    with contextlib.suppress(OSError, RuntimeError):  # With a read-only home, each process compiles.
        folder = cache_folder()
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        users_setting = runtime.numba.config.CACHE_DIR
        runtime.numba.config.CACHE_DIR = str(folder)
        try:
            dispatcher.enable_caching()
        finally:
            runtime.numba.config.CACHE_DIR = users_setting


def compiled(function: Callable[..., None]) -> Any:
    signature = runtime.VOID(*[runtime.INT] * function.__code__.co_argcount)
    return runtime.numba.cfunc(signature, **runtime.OPTIONS)(function)


def machine_code(function: Callable[..., None]) -> bytes:
    """A line with the symbol's name, and then an object file."""
    module = function.__module__.rpartition(".")[2]
    path = cache_folder() / f"{module}.{function.__name__}.gz"
    with contextlib.suppress(OSError, EOFError, zlib.error):  # gzip's checksum finds a damaged file
        if code := gzip.decompress(path.read_bytes()):
            return code
    worker = compiled(function)
    _, _, (object_file, _) = worker._library.serialize_using_object_code()
    code = f"{worker.native_name}\n".encode() + object_file
    with contextlib.suppress(OSError):  # with a read-only home, each process compiles
        path.parent.mkdir(parents=True, exist_ok=True)
        (partial := path.with_name(uuid.uuid4().hex)).write_bytes(gzip.compress(code))
        partial.replace(path)
    return code


@functools.cache
def address_of(function: Callable[..., None]) -> int:
    """Each worker has an engine of its own, since another version's symbols may have the same names."""
    name, _, object_file = machine_code(function).partition(b"\n")
    with runtime.numba.core.compiler_lock.global_compiler_lock:
        vectors.CONTEXT.refresh()  # declares the symbols of Numba's runtime
        machine = llvm.Target.from_triple(vectors.TRIPLE).create_target_machine(jit=True)
        engines.append(engine := llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine))
        engine.add_object_file(llvm.ObjectFileRef.from_data(object_file))
        engine.finalize_object()
        address = engine.get_function_address(name.decode())
    assert address
    return address
