"""What compiled code stands on: primitives in LLVM, raw memory, and bf16 rounding."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from . import cpu_vectors as vectors

try:
    import numba
    from numba import types
    from numba.extending import intrinsic
except ImportError:  # see cpu_vectors.py
    raise

INT, VOID = types.int64, types.void
NARROW = 1 << 62  # added to the address of a bf16 tensor, for `read` and `write`
# Sums may be reordered and fused. NaN and infinity keep their meaning.
OPTIONS = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy", "_nrt": False}

helper = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)
# For series, whose terms must stay in their order. They are inlined so that the loops around them vectorise.
exact_helper = numba.njit(
    no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **OPTIONS | {"fastmath": {"contract"}}
)


def primitive(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(code, *values)` into a function that compiled code can call. Its parameters default to integers."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            value = emit(vectors.Code(builder), *values)
            return context.get_dummy_value() if value is None else value

        @functools.wraps(emit)  # Numba reads the parameters' names from the signature
        def typer(context: Any, *given: Any) -> Any:
            return result(*(parameters or [INT] * len(given))), generate

        return intrinsic(typer)

    return decorate


def pointer_to(kind: Any, element: Any) -> Any:
    def cast(code: vectors.Code, address: vectors.Value) -> vectors.Value:
        return code.builder.inttoptr(address, element.as_pointer())

    return primitive(types.CPointer(kind))(cast)


floats, halves = pointer_to(types.float32, vectors.F32), pointer_to(types.uint16, vectors.I16)
octets, integers = pointer_to(types.uint8, vectors.I8), pointer_to(types.int64, vectors.I64)
words = pointer_to(types.int32, vectors.I32)


@primitive(types.float32, types.int32)
def from_bits(code: vectors.Code, bits: vectors.Value) -> vectors.Value:
    return code.builder.bitcast(bits, vectors.F32)


@primitive(types.uint16, types.float32)
def to_bfloat16(code: vectors.Code, value: vectors.Value) -> vectors.Value:
    builder, word = code.builder, vectors.I32
    bits = builder.bitcast(value, word)
    to_even = builder.add(word(0x7FFF), builder.and_(builder.lshr(bits, word(16)), word(1)))
    rounded = builder.select(builder.fcmp_unordered("uno", value, value), word(0x7FC00000), builder.add(bits, to_even))
    return builder.trunc(builder.lshr(rounded, word(16)), vectors.I16)


@primitive(VOID)
def prefetch(code: vectors.Code, address: vectors.Value) -> None:
    code.prefetch(code.pointer(address))


@helper
def read(tensor: int, start: int, count: int, target: int) -> None:
    """Copy values of a bf16 or float32 tensor to floats."""
    out = floats(target)
    if tensor & NARROW:
        narrow = halves(tensor - NARROW + 2 * start)
        for i in range(count):
            out[i] = from_bits(np.int32(narrow[i]) << 16)
    else:
        wide = floats(tensor + 4 * start)
        for i in range(count):
            out[i] = wide[i]


@helper
def write(source: int, count: int, tensor: int, start: int) -> None:
    values = floats(source)
    if tensor & NARROW:
        narrow = halves(tensor - NARROW + 2 * start)
        for i in range(count):
            narrow[i] = to_bfloat16(values[i])
    else:
        wide = floats(tensor + 4 * start)
        for i in range(count):
            wide[i] = values[i]


@helper
def clear(address: int, count: int) -> None:
    values = floats(address)
    for i in range(count):
        values[i] = 0


@helper
def share(part: int, parts: int, count: int) -> range:
    return range(count * part // parts, count * (part + 1) // parts)


@numba.extending.register_jitable
def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple
