"""Compiling workers, and keeping their machine code on disk under a hash of the source that it came from.

Numba's own cache is tied to a file's path, and transformers copies remote code for each folder and revision, so every
copy would compile again. Here all copies of one source share a folder, which holds a gzipped file for each worker:
a line with the name of its symbol, and then an object file.
"""

import contextlib
import functools
import gzip
import hashlib
import uuid
import zlib
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import constants

from .cpu_runtime import COMPILE_OPTIONS, INT, VOID
from .cpu_vectors import TARGET
from .numba_internals import CFunc, linking, object_file_of

# The `try` keeps transformers from demanding Numba, which is optional.
try:
    import llvmlite.binding as llvm
    import numba
except ImportError:
    raise


def source_digest(folder: Path) -> str:
    """Hash what the machine code depends on: the CPU kernels in a folder, the compiler, and the CPU.

    A published copy adds a space to each relative import, and comments at the end. Both are left out of the hash, so
    that such a copy agrees with its source.
    """
    lines = []
    for path in sorted(folder.glob("*.py")):
        if not path.name.startswith("triton_"):
            lines += path.read_bytes().splitlines()
    source = b"\n".join(line.replace(b". ", b".") for line in lines if line and not line.startswith(b"#"))
    compiler = (numba.__version__, int(numba.config.OPT), llvm.llvm_version_info, TARGET)
    return hashlib.sha256(source + repr(compiler).encode()).hexdigest()[:20]


DIGEST = source_digest(Path(__file__).parent)
engines: list[llvm.ExecutionEngine] = []  # They own the memory that the loaded code runs in.


def cache_folder() -> Path:
    """Return where the machine code of this source is kept. Nothing is ever written beside the source."""
    return Path(constants.HF_ASSETS_CACHE, "kimi-k3", DIGEST)


def compile_worker(function: Callable[..., None]) -> CFunc:
    """Compile a worker as a C function whose parameters are all 64-bit integers."""
    signature = VOID(*[INT] * function.__code__.co_argcount)
    return numba.cfunc(signature, **COMPILE_OPTIONS)(function)


def machine_code(function: Callable[..., None]) -> bytes:
    """Return a worker's symbol and object file, from disk if they are there, and otherwise from the compiler."""
    module_name = function.__module__.rpartition(".")[2]
    path = cache_folder() / f"{module_name}.{function.__name__}.gz"
    with contextlib.suppress(OSError, EOFError, zlib.error):  # gzip's checksum finds a damaged file.
        code = gzip.decompress(path.read_bytes())
        if code:
            return code

    compiled = compile_worker(function)
    code = f"{compiled.native_name}\n".encode() + object_file_of(compiled)
    with contextlib.suppress(OSError):  # With a read-only home, each process compiles.
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.with_name(uuid.uuid4().hex)
        temporary.write_bytes(gzip.compress(code))
        temporary.replace(path)
    return code


@functools.cache
def address_of(function: Callable[..., None]) -> int:
    """Load a worker's machine code into this process, and return the address of its entry point."""
    symbol, _, object_file = machine_code(function).partition(b"\n")
    with linking():
        # Each worker has an engine of its own, since another version's symbols may have the same names.
        machine = llvm.Target.from_triple(TARGET.triple).create_target_machine(jit=True)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        engines.append(engine)
        engine.add_object_file(llvm.ObjectFileRef.from_data(object_file))
        engine.finalize_object()
        address = engine.get_function_address(symbol.decode())
    assert address
    return address
