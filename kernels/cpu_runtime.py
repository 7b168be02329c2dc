"""What all compiled code stands on: the decorators that compile it, raw memory, and conversion to and from bf16.

Compiled code knows no arrays, so each kernel is compiled once, whatever the dtypes and shapes. It gets addresses as
integers, and `as_f32(address)[i]` indexes them. Addresses count bytes, so `address + 4 * n` lies n floats further on.

A tensor that may be bf16 or float32 comes as its address plus `BF16_FLAG` if it is bf16. Kernels convert a piece of it
to float32 with `read_floats`, compute in their scratch memory, and convert back with `write_floats`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .cpu_vectors import F32, I8, I16, I32, I64, L2, Emitter, IRBuilder, Type, Value
from .numba_internals import WITHOUT_ALLOCATOR, BaseContext, void_result

# The `try` keeps transformers from demanding Numba, which is optional.
try:
    from numba import njit, types
    from numba.extending import intrinsic, register_jitable
except ImportError:
    raise

# A function that only compiled code can call, and whose body is emitted into its caller.
Primitive = Callable[..., Any]

INT = types.int64
FLOAT = types.float32
VOID = types.void
BF16_FLAG = 1 << 62

# Sums may be reordered and fused. NaN and infinity keep their meaning.
COMPILE_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy", **WITHOUT_ALLOCATOR}
HELPER_OPTIONS = COMPILE_OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}

# This decorates a function that only compiled code calls.
helper = njit(**HELPER_OPTIONS)
# This one is for series, whose terms must stay in their order. They are inlined so that loops around them vectorize.
ordered_helper = njit(forceinline=True, **HELPER_OPTIONS | {"fastmath": {"contract"}})
# This one is for a function that both Python and compiled code call.
jitable = register_jitable


def primitive(result_type: types.Type, *parameter_types: types.Type) -> Callable[[Callable[..., Any]], Primitive]:
    """Turn `function(emit, *values)`, which emits LLVM code, into a function of `values` for compiled code.

    Without `parameter_types`, all its parameters are 64-bit integers.
    """

    def decorate(function: Callable[..., Value | None]) -> Primitive:
        def generate(context: BaseContext, builder: IRBuilder, signature: object, values: Sequence[Value]) -> Value:
            result = function(Emitter(builder), *values)
            return void_result(context) if result is None else result

        @functools.wraps(function)  # Numba reads the parameters' names from the signature.
        def resolve_types(typing_context: object, *argument_types: types.Type) -> tuple[object, Callable[..., Value]]:
            parameters = parameter_types or [INT] * len(argument_types)
            return result_type(*parameters), generate

        return intrinsic(resolve_types)

    return decorate


def pointer_cast(numba_type: types.Type, llvm_type: Type) -> Primitive:
    """Make the primitive that turns an address into a pointer to this type."""

    @primitive(types.CPointer(numba_type))
    def cast(emit: Emitter, address: Value) -> Value:
        return emit.builder.inttoptr(address, llvm_type.as_pointer())

    return cast


as_f32 = pointer_cast(types.float32, F32)
as_i64 = pointer_cast(types.int64, I64)
as_i32 = pointer_cast(types.int32, I32)
as_u16 = pointer_cast(types.uint16, I16)
as_u8 = pointer_cast(types.uint8, I8)


@primitive(FLOAT, types.int32)
def float_from_bits(emit: Emitter, bits: Value) -> Value:
    """Read an integer's bits as a float32. This is also how a worker receives a float argument."""
    return emit.builder.bitcast(bits, F32)


@primitive(types.uint16, FLOAT)
def to_bfloat16(emit: Emitter, value: Value) -> Value:
    """Return the bits of the nearest bf16 value. Ties go to the even one, as in torch, and NaN stays NaN."""
    builder = emit.builder
    bits = builder.bitcast(value, I32)
    lowest_kept_bit = builder.and_(builder.lshr(bits, I32(16)), I32(1))
    rounding = builder.add(I32(0x7FFF), lowest_kept_bit)
    is_nan = builder.fcmp_unordered("uno", value, value)
    rounded = builder.select(is_nan, I32(0x7FC00000), builder.add(bits, rounding))
    return builder.trunc(builder.lshr(rounded, I32(16)), I16)


@primitive(VOID)
def prefetch(emit: Emitter, address: Value) -> None:
    emit.prefetch(emit.pointer(address))


@primitive(VOID)
def prefetch_to_l2(emit: Emitter, address: Value) -> None:
    emit.prefetch(emit.pointer(address), level=L2)


@helper
def read_floats(tensor: int, start: int, count: int, target: int) -> None:
    """Copy `count` values of a bf16 or float32 tensor, from the index `start` on, to the floats at `target`."""
    out = as_f32(target)
    if tensor & BF16_FLAG:
        bf16_values = as_u16(tensor - BF16_FLAG + 2 * start)
        for i in range(count):
            out[i] = float_from_bits(np.int32(bf16_values[i]) << 16)
    else:
        float_values = as_f32(tensor + 4 * start)
        for i in range(count):
            out[i] = float_values[i]


@helper
def write_floats(source: int, count: int, tensor: int, start: int) -> None:
    """Copy `count` floats from `source` into a bf16 or float32 tensor, from the index `start` on."""
    values = as_f32(source)
    if tensor & BF16_FLAG:
        bf16_values = as_u16(tensor - BF16_FLAG + 2 * start)
        for i in range(count):
            bf16_values[i] = to_bfloat16(values[i])
    else:
        float_values = as_f32(tensor + 4 * start)
        for i in range(count):
            float_values[i] = values[i]


@helper
def clear_floats(address: int, count: int) -> None:
    values = as_f32(address)
    for i in range(count):
        values[i] = 0


@helper
def part_range(part: int, num_parts: int, count: int) -> range:
    """Split `range(count)` evenly into `num_parts`, and return one of them."""
    return range(count * part // num_parts, count * (part + 1) // num_parts)


@jitable
def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple
