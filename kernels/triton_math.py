"""Arithmetic for the kernels: matrix products and activations, on blocks that are already in registers.

A product takes bf16 or float32 operands and sums in float32. The activations take and return float32.
"""

from .triton_launch import IS_INTERPRETED, tl, triton

# The interpreter's bf16 products are wrong, so under it every product takes float32 operands.
ALWAYS_FLOAT32 = tl.constexpr(IS_INTERPRETED)


@triton.jit
def as_operand(values: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Cast float32 values to the dtype in which they are multiplied with `like`."""
    return values if ALWAYS_FLOAT32 else values.to(like.dtype)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Return `total + a @ b`. Float32 operands keep their precision, where Triton would round them to TF32."""
    if ALWAYS_FLOAT32 or a.dtype == tl.float32:
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    else:
        total = tl.dot(a, b, total)
    return total


@triton.jit
def soft_cap(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """Return `LIMIT * tanh(x / LIMIT)`, or `x` if the limit is None."""
    if LIMIT is not None:
        y = x * (1 / LIMIT)
        # tanh(y) is 2 sigmoid(2y) - 1. Near zero that subtraction cancels, so the Taylor series takes over.
        series = y * (1 - y * y * (1 / 3 - y * y * (2 / 15)))
        x = LIMIT * tl.where(tl.abs(y) < 0.1, series, 2 * tl.sigmoid(2 * y) - 1)
    return x


@triton.jit
def situ(gate: tl.tensor, up: tl.tensor, GATE_LIMIT: tl.constexpr, UP_LIMIT: tl.constexpr) -> tl.tensor:
    """Return K3's activation, SiTU: `silu(gate) * up` with a soft cap on each of its linear factors."""
    return soft_cap(gate, GATE_LIMIT) * tl.sigmoid(gate) * soft_cap(up, UP_LIMIT)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """Return `log(1 + exp(x))`, in a form that cannot overflow: `max(x, 0) + log(1 + exp(-|x|))`."""
    y = tl.exp(-tl.abs(x))
    # Adding 1 would round a small y away, so there the logarithm is its Taylor series.
    return tl.maximum(x, 0) + tl.where(y < 0.01, y * (1 - y * (0.5 - y / 3)), tl.log(1 + y))
