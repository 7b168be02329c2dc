"""The one import of Triton, and what the host needs to launch a kernel.

In every kernel file, a function named `*_kernel` runs on the GPU as a grid of programs, and the op that launches it has
the name and the signature of its reference in `ops/`. An op returns NotImplemented for a call that its kernel cannot
take. Upper-case parameters are known when compiling, and a `BLOCK_*` is a power of two that a mask cuts to size.
"""

from typing import Any

import torch
from torch import Tensor

try:  # transformers requires every package that remote code imports outside a `try`.
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError(f"Triton is not installed: {error}") from error

__all__ = ["IS_INTERPRETED", "block_size", "check_tensor", "launch", "tl", "triton"]

IS_INTERPRETED = bool(triton.knobs.runtime.interpret)
MIN_BLOCK_SIZE = 16  # `tl.dot` takes no shorter inner dimension.


def launch(kernel: triton.JITFunction, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
    """Run a kernel on the device of its first argument. Triton by itself would use the current device."""
    tensor = args[0]
    with torch.cuda.device(tensor.device if tensor.is_cuda else -1):
        kernel[grid](*args, enable_fp_fusion=True, **kwargs)


def block_size(size: int) -> int:
    """Return the size of the smallest block that holds so many values."""
    return max(MIN_BLOCK_SIZE, triton.next_power_of_2(size))


def check_tensor(tensor: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    """Raise unless a tensor has this shape and device. A kernel sees only addresses, so it cannot check them."""
    if tensor.shape != shape or tensor.device != device:
        raise ValueError(f"Expected the shape {list(shape)} on {device}, not {list(tensor.shape)} on {tensor.device}")
