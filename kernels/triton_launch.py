"""Importing Triton, and the one way in which kernels are launched."""

from typing import Any

import torch
from torch import Tensor

try:
    import triton
    import triton.language as tl
except ImportError as error:  # transformers requires every import of remote code that is not in a `try`
    raise ImportError(f"Triton is not installed: {error}") from error

IS_INTERPRETED = bool(triton.knobs.runtime.interpret)
# The interpreter's bf16 products are wrong, so there they take float32 operands.
WIDENS = tl.constexpr(IS_INTERPRETED)


def run(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Triton launches on the current device, wherever the tensors are."""
    with torch.cuda.device(arguments[0].device if arguments[0].is_cuda else -1):
        kernel[grid](*arguments, enable_fp_fusion=True, **options)


def block_for(size: int) -> int:
    return max(16, triton.next_power_of_2(size))


def expect(tensor: Tensor, like: Tensor, *shape: int) -> None:
    """Kernels see only addresses."""
    if tensor.shape != shape or tensor.device != like.device:
        raise ValueError(
            f"Expected the shape {list(shape)} on {like.device}, not {list(tensor.shape)} on {tensor.device}"
        )


@triton.jit
def narrowed(values: tl.tensor, like: tl.tensor) -> tl.tensor:
    return values if WIDENS else values.to(like.dtype)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if WIDENS or a.dtype == tl.float32:
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    else:
        total = tl.dot(a, b, total)
    return total
