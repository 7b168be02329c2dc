"""Scalar functions and short loops for the kernels that work along rows.

A call to the C library's `exp` would keep a loop from vectorizing, so these are polynomials that are inlined. Every
constant is a float32, since a Python float would widen the arithmetic to float64. Vectors are addresses of floats.
"""

import numpy as np
from numpy import float32 as f32

from .cpu_runtime import FLOAT, as_f32, float_from_bits, helper, ordered_helper, primitive
from .cpu_vectors import Emitter, Value

ZERO = f32(0)
ONE = f32(1)
TWO = f32(2)
NEGATIVE_INFINITY = f32(-np.inf)

LOG2_E = f32(1.442695041)
# ln 2 is the first of these less the second. The first has so few bits that its product with an exponent is exact.
LN2_HIGH = f32(0.693359375)
LN2_EXCESS = f32(2.12194440e-4)


@primitive(FLOAT, FLOAT)
def round_to_integer(emit: Emitter, value: Value) -> Value:
    return emit.call("llvm.rint.f32", value.type, value)


@ordered_helper
def exp_factors(x: f32) -> tuple[f32, f32]:
    """Return a power of two and `rest`, with `exp(-|x|) = power * (1 + rest)`, down to the least normal float."""
    x = f32(-87) if abs(x) > f32(87) else -abs(x)
    # NaN has no integer. It reaches the result through `r`.
    exponent = round_to_integer((x if x == x else ZERO) * LOG2_E)
    r = x - exponent * LN2_HIGH + exponent * LN2_EXCESS
    high_terms = f32(1 / 24) + r * (f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040)))
    power = float_from_bits((np.int32(exponent) + 127) << 23)
    rest = r + r * r * (f32(1 / 2) + r * (f32(1 / 6) + r * high_terms))
    return power, rest


@ordered_helper
def exp_neg_abs(x: f32) -> f32:
    """Return `exp(-|x|)`, or 0 where that is so small that products with it would be subnormal, and slow."""
    power, rest = exp_factors(x)
    return ZERO if abs(x) > f32(70) else power + power * rest


@ordered_helper
def sigmoid(x: f32) -> f32:
    power, rest = exp_factors(x)
    exponential = power + power * rest
    return (ONE if x > ZERO else exponential) / (ONE + exponential)


@ordered_helper
def tanh(x: f32) -> f32:
    power, rest = exp_factors(x + x)
    expm1 = power * rest + (power - ONE)  # In this order it keeps its precision near 0.
    return (expm1 if x < ZERO else -expm1) / (TWO + expm1)


@ordered_helper
def softplus(x: f32) -> f32:
    """Use `log(1 + e) = 2 atanh(s)` with `s = e / (2 + e)`. The series converges fast, as `s` is at most a third."""
    exponential = exp_neg_abs(x)
    s = exponential / (TWO + exponential)
    s2 = s * s
    high_terms = f32(1 / 7) + s2 * (f32(1 / 9) + s2 * (f32(1 / 11) + s2 * (f32(1 / 13) + s2 * f32(1 / 15))))
    return (x if x > ZERO else ZERO) + TWO * s * (ONE + s2 * (f32(1 / 3) + s2 * (f32(1 / 5) + s2 * high_terms)))


@ordered_helper
def flush_to_zero(x: f32) -> f32:
    """Drop a tiny value. One that keeps decaying would become subnormal, and slow."""
    return ZERO if abs(x) < f32(1e-30) else x


@helper
def dot(first: int, second: int, count: int) -> f32:
    a = as_f32(first)
    b = as_f32(second)
    total = ZERO
    for i in range(count):
        total += a[i] * b[i]
    return total


@helper
def add_scaled(target: int, factor: f32, source: int, count: int) -> None:
    """Do `target += factor * source`."""
    out = as_f32(target)
    values = as_f32(source)
    for i in range(count):
        out[i] += factor * values[i]


@helper
def add_products(target: int, first: int, second: int, count: int) -> None:
    """Do `target += first * second`, element by element."""
    out = as_f32(target)
    a = as_f32(first)
    b = as_f32(second)
    for i in range(count):
        out[i] += a[i] * b[i]
