"""Functions for the kernels that work along rows. The C library's would keep their loops from vectorising."""

import numpy as np

from . import cpu_runtime as runtime

floats, helper, from_bits, f32 = runtime.floats, runtime.helper, runtime.from_bits, np.float32
ZERO, ONE, TWO, LOWEST = f32(0), f32(1), f32(2), f32(-np.inf)


@runtime.primitive(runtime.types.float32, runtime.types.float32)
def rint(code: runtime.vectors.Code, value: runtime.vectors.Value) -> runtime.vectors.Value:
    return code.call("llvm.rint.f32", value.type, value)


@runtime.exact_helper
def exp_parts(x: np.float32) -> tuple[np.float32, np.float32]:
    """`power` and `rest` with `exp(-|x|) = power * (1 + rest)`, down to the least normal float."""
    x = f32(-87) if abs(x) > f32(87) else -abs(x)
    n = rint((x if x == x else ZERO) * f32(1.442695041))
    r = x - n * f32(0.693359375) + n * f32(2.12194440e-4)  # ln 2 in two parts, the first exact in this product
    series = f32(1 / 24) + r * (f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040)))
    return from_bits((np.int32(n) + 127) << 23), r + r * r * (f32(1 / 2) + r * (f32(1 / 6) + r * series))


@runtime.exact_helper
def falling(x: np.float32) -> np.float32:
    """`exp(-|x|)`, and 0 where that is so small that products with it would be subnormal, and slow."""
    power, rest = exp_parts(x)
    return ZERO if abs(x) > f32(70) else power + power * rest


@runtime.exact_helper
def sigmoid(x: np.float32) -> np.float32:
    power, rest = exp_parts(x)
    small = power + power * rest
    return (ONE if x > ZERO else small) / (ONE + small)


@runtime.exact_helper
def tanh(x: np.float32) -> np.float32:
    power, rest = exp_parts(x + x)
    less_one = power * rest + (power - ONE)  # keeps its precision near 0
    return (less_one if x < ZERO else -less_one) / (TWO + less_one)


@runtime.exact_helper
def softplus(x: np.float32) -> np.float32:
    """From `log(1 + e) = 2 atanh(e / (2 + e))`, whose argument is at most a third."""
    small = falling(x)
    s = small / (TWO + small)
    t = s * s
    series = f32(1 / 7) + t * (f32(1 / 9) + t * (f32(1 / 11) + t * (f32(1 / 13) + t * f32(1 / 15))))
    return (x if x > ZERO else ZERO) + TWO * s * (ONE + t * (f32(1 / 3) + t * (f32(1 / 5) + t * series)))


@helper
def dot(first: int, second: int, count: int) -> np.float32:
    a, b, total = floats(first), floats(second), ZERO
    for i in range(count):
        total += a[i] * b[i]
    return total


@helper
def add_scaled(target: int, factor: np.float32, source: int, count: int) -> None:
    out, values = floats(target), floats(source)
    for i in range(count):
        out[i] += factor * values[i]


@helper
def add_products(target: int, first: int, second: int, count: int) -> None:
    out, a, b = floats(target), floats(first), floats(second)
    for i in range(count):
        out[i] += a[i] * b[i]


@runtime.exact_helper
def flushed(x: np.float32) -> np.float32:
    """A value that keeps decaying would become subnormal, and slow."""
    return ZERO if abs(x) < f32(1e-30) else x
