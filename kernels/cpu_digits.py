"""A few tokens times four-bit weights, in byte multiplications, which need no decoding to floats.

Each eight adjacent activations share a power of two, and become integers of 22 bits and a sign, as three bytes. That
moves none by more than 2^-21 of the largest of its eight, which is of the order of rounding their float32 sum, and
bf16 values within 2^13 of that largest not at all. The integer sums are exact.

A step of activations is eight registers: each digit for the low and the high nibbles, the offset, and the powers.
"""

import functools

from . import cpu_formats as formats
from . import cpu_vectors as vectors

LANES, WIDTH, FLOATS, WORDS, BYTES = vectors.LANES, vectors.WIDTH, vectors.FLOATS, vectors.WORDS, vectors.BYTES
Code = vectors.Code
Value = vectors.Value
every = vectors.every
PLACES = (1, 128, -32768)  # what each digit is worth, which must fit 16 bits
OFFSET, POWERS = 6 * WIDTH, 7 * WIDTH


def nibbles_of(form: formats.Format) -> formats.Nibbles | None:
    return form.nibbles if vectors.X86 and not form.paired else None


def split(code: Code, nibbles: formats.Nibbles, columns: list[Value]) -> list[Value]:
    """A step's eight registers, from its activations in the order `BY_LANE`."""
    builder = code.builder

    def words(value: int) -> Value:
        return every(WORDS, value)

    def larger(first: Value, second: Value) -> Value:
        return code.call(f"llvm.smax.v{LANES}i32", WORDS, first, second)

    largest = functools.reduce(larger, (builder.and_(builder.bitcast(x, WORDS), words(2**31 - 1)) for x in columns))
    # The margin keeps the top digit within a byte.
    exponent = larger(builder.lshr(builder.add(largest, words(1 << 17)), words(23)), words(23))
    factor = builder.bitcast(builder.shl(builder.sub(words(127 + 148), exponent), words(23)), FLOATS)
    power = builder.bitcast(builder.shl(builder.sub(exponent, words(21)), words(23)), FLOATS)
    finite = builder.icmp_signed("<", largest, words(0x7F800000))
    power = builder.select(finite, builder.fmul(power, every(FLOATS, nibbles.unit)), every(FLOATS, float("nan")))
    planes, total = [words(0)] * 6, words(0)
    for column, x in enumerate(columns):
        rounded = code.call(f"llvm.rint.v{LANES}f32", FLOATS, builder.fmul(x, factor))
        whole = builder.fptosi(builder.select(finite, rounded, FLOATS(None)), WORDS)
        upper, total = builder.ashr(whole, words(7)), builder.add(total, whole)
        top = builder.neg(builder.ashr(builder.add(upper, words(128)), words(8)))
        for place, digit in enumerate((builder.and_(whole, words(127)), upper, top)):
            byte = builder.shl(builder.and_(digit, words(255)), words(8 * (column // 2)))
            planes[2 * place + column % 2] = builder.or_(planes[2 * place + column % 2], byte)
    return [*planes, builder.mul(total, words(-nibbles.zero)), power]


def product(code: Code, weights: list[Value], x: Value) -> Value:
    """Each lane's sum over a step, before the weights' scale."""
    builder, whole = code.builder, code.load(WORDS, x, OFFSET)
    for place, worth in enumerate(PLACES):
        low, high = (code.byte_products(weights[i], code.load(BYTES, x, WIDTH * (2 * place + i))) for i in (0, 1))
        whole = builder.add(whole, code.pair_sums(builder.add(low, high), worth))
    return builder.fmul(builder.sitofp(whole, FLOATS), code.load(FLOATS, x, POWERS))
