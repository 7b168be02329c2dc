"""A few tokens times four-bit weights, in byte multiplications, which need no decoding to floats.

Each eight adjacent activations share a power of two, and become integers of 22 bits and a sign. That moves none by
more than 2^-21 of the largest of its eight, which is of the order of rounding their float32 sum. It does not move bf16
values within 2^13 of that largest at all. Each integer is split into three digits of a byte, and their sums are exact.

A step of activations is eight registers, in which each lane stands for eight adjacent columns:

    0, 1    the lowest digits of the lane's four even columns, and of its four odd ones
    2, 3    the middle digits, likewise
    4, 5    the top digits, likewise
    6       the term that cancels the weights' zero point
    7       the float that scales the integer sum back
"""

from .cpu_formats import Format, Nibbles
from .cpu_vectors import (
    F32_VECTOR,
    HAS_X86_INTRINSICS,
    I8_VECTOR,
    I32_VECTOR,
    LANES,
    REGISTER_BYTES,
    ZEROS,
    Emitter,
    Value,
    constant,
)

# These are what the digits are worth. The top digit is negated, since -32768 fits 16 bits and 32768 does not.
DIGIT_VALUES = (1, 128, -32768)
CORRECTION_OFFSET = 6 * REGISTER_BYTES
SCALE_OFFSET = 7 * REGISTER_BYTES

MANTISSA_BITS = 23
EXPONENT_BIAS = 127
INFINITY_BITS = 0x7F800000
LEADING_BIT = 21  # This is the bit of its integer at which the largest of eight activations starts.


def uses_digits(fmt: Format) -> bool:
    """Tell whether the products of few tokens with this format are done in digits."""
    return fmt.nibbles is not None and HAS_X86_INTRINSICS and not fmt.is_paired


def i32s(value: int) -> Value:
    return constant(I32_VECTOR, value)


def maximum(emit: Emitter, first: Value, second: Value) -> Value:
    return emit.call(f"llvm.smax.v{LANES}i32", I32_VECTOR, first, second)


def power_of_two(emit: Emitter, biased_exponent: Value) -> Value:
    return emit.builder.bitcast(emit.builder.shl(biased_exponent, i32s(MANTISSA_BITS)), F32_VECTOR)


def split_into_digits(emit: Emitter, nibbles: Nibbles, columns: list[Value]) -> list[Value]:
    """Return a step's eight registers as laid out above, from its activations in `LANE_ORDER`."""
    builder = emit.builder

    # Without their signs, floats compare as their bits do, and NaN is larger than any number.
    largest = None
    for x in columns:
        magnitude = builder.and_(builder.bitcast(x, I32_VECTOR), i32s(2**31 - 1))
        largest = magnitude if largest is None else maximum(emit, largest, magnitude)

    # The margin keeps the top digit within a byte, and the lower bound keeps both scales normal floats.
    exponent = builder.lshr(builder.add(largest, i32s(1 << 17)), i32s(MANTISSA_BITS))
    exponent = maximum(emit, exponent, i32s(LEADING_BIT + 2))
    to_integer = power_of_two(emit, builder.sub(i32s(2 * EXPONENT_BIAS + LEADING_BIT), exponent))
    to_float = power_of_two(emit, builder.sub(exponent, i32s(LEADING_BIT)))
    is_finite = builder.icmp_signed("<", largest, i32s(INFINITY_BITS))
    scale = builder.fmul(to_float, constant(F32_VECTOR, nibbles.unit))
    scale = builder.select(is_finite, scale, constant(F32_VECTOR, float("nan")))

    digit_registers = [i32s(0)] * 6
    integer_sum = i32s(0)
    for column, x in enumerate(columns):
        rounded = emit.call(f"llvm.rint.v{LANES}f32", F32_VECTOR, builder.fmul(x, to_integer))
        integer = builder.fptosi(builder.select(is_finite, rounded, ZEROS), I32_VECTOR)
        # Only the low byte of `middle` is stored. It is read as signed, so `top` rounds to the nearest.
        middle = builder.ashr(integer, i32s(7))
        integer_sum = builder.add(integer_sum, integer)
        top = builder.neg(builder.ashr(builder.add(middle, i32s(128)), i32s(8)))
        lowest = builder.and_(integer, i32s(127))
        for place, digit in enumerate((lowest, middle, top)):
            byte = builder.shl(builder.and_(digit, i32s(255)), i32s(8 * (column // 2)))
            index = 2 * place + column % 2
            digit_registers[index] = builder.or_(digit_registers[index], byte)

    correction = builder.mul(integer_sum, i32s(-nibbles.zero_point))
    return [*digit_registers, correction, scale]


def digit_product(emit: Emitter, weights: list[Value], x: Value) -> Value:
    """Return each lane's sum over a step, before the weights' scale.

    `weights` is the result of `Nibbles.to_bytes`, and `x` points to the step's registers from `split_into_digits`.
    """
    builder = emit.builder
    even_weights, odd_weights = weights
    total = emit.load(I32_VECTOR, x, CORRECTION_OFFSET)
    for place, digit_value in enumerate(DIGIT_VALUES):
        even = emit.byte_products(even_weights, emit.load(I8_VECTOR, x, REGISTER_BYTES * 2 * place))
        odd = emit.byte_products(odd_weights, emit.load(I8_VECTOR, x, REGISTER_BYTES * (2 * place + 1)))
        total = builder.add(total, emit.pair_sums(builder.add(even, odd), digit_value))
    return builder.fmul(builder.sitofp(total, F32_VECTOR), emit.load(F32_VECTOR, x, SCALE_OFFSET))
