"""The Triton back end: it decides whether a Triton kernel can take a call."""

import functools
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..internals.torch import is_being_traced
from ..weights.banks import StackedBank
from ..weights.formats import PackedMatrix
from .backends import KERNEL_DTYPES, PLAIN_TENSORS, Op, logger, needs_gradients
from .triton_self_test import TritonKernel, find_fault

# `load_kernels` fills this, because torch.compile can read a dictionary but cannot trace an import.
LOADED_KERNELS: dict[Op, TritonKernel] = {}
# Why some op has fallen back on the reference. The reference may wait for the GPU, which a CUDA graph must not.
FALLBACK_REASONS: set[str] = set()


@dataclass(frozen=True)
class TritonBackend:
    """The `Backend` for plain float32 and bf16 tensors on a GPU. Triton is imported at its first use there."""

    is_strict: bool = False  # A kernel that fails its self-test is an error, and not a warning.

    def accepts(self, x: Tensor) -> bool:
        """Tell whether a tensor's device and dtype are those of the kernels."""
        return x.is_cuda and x.dtype in KERNEL_DTYPES

    def kernel_for(self, op: Op, operands: Sequence[Any]) -> Op | None:
        x = operands[0]
        holds_ids = x.is_cuda and x.dtype == torch.int64
        if not (self.accepts(x) or holds_ids) or not load_kernels():
            return None
        kernel = LOADED_KERNELS.get(op)
        if kernel is None or not takes_call(kernel, operands):
            return None
        weight = operands[-1]
        format_name = weight.format.name if isinstance(weight, PackedMatrix) else None
        dtype = torch.bfloat16 if kernel.rounds_to_bfloat16 else x.dtype
        if not passes_self_test(op, x.device, dtype, format_name, self.is_strict):
            return None
        return functools.partial(run_or_fall_back, kernel.forward, op)


def takes_call(kernel: TritonKernel, operands: Sequence[Any]) -> bool:
    """Check the conditions in a kernel's row of the table."""
    if operands[0].dtype not in kernel.dtypes or (needs_gradients(*operands) and not kernel.trains):
        return False
    weight = operands[-1]
    if isinstance(weight, PackedMatrix | StackedBank):
        if weight.codes.shape[-1] % 4:  # The kernels read a row as 32-bit words.
            return False
    elif kernel.packed_only:  # Experts that are left to the CPU lie in another kind of bank.
        return False
    if torch.compiler.is_compiling():
        return kernel.compiles
    return not is_being_traced() and all(type(x) in PLAIN_TENSORS for x in operands if isinstance(x, Tensor))


def run_or_fall_back(kernel: Op, op: Op, *arguments: Any) -> Any:
    """Run a kernel, or the reference if the kernel declines the call."""
    result = kernel(*arguments)
    return op(*arguments) if result is NotImplemented else result


@torch.compiler.assume_constant_result
def load_kernels() -> bool:
    """Import the table of kernels, and tell whether that worked."""
    return import_table()


@functools.cache
def import_table() -> bool:
    try:
        from .triton_table import KERNELS
    except Exception as error:  # A missing or changed Triton may raise anything.
        fall_back(f"The Triton kernels cannot be used ({type(error).__name__}: {error})")
        return False
    LOADED_KERNELS.update(KERNELS)
    return True


@torch.compiler.assume_constant_result
def passes_self_test(
    op: Op, device: torch.device, dtype: torch.dtype, format_name: str | None, is_strict: bool
) -> bool:
    """Tell whether an op's kernel matches the reference on this device. If not, warn, or raise if `is_strict`."""
    kernel = LOADED_KERNELS[op]
    if kernel.library is not None and not is_installed(kernel.library):
        return False
    fault = find_fault(op, kernel, device, dtype, format_name)
    if fault is None:
        return True
    reason = f"The Triton kernel {op.__name__} cannot be used on {device} in {dtype} ({fault})"
    if kernel.library is not None:
        warn(reason)
    elif is_strict:
        raise RuntimeError(reason)
    else:
        fall_back(reason)
    return False


def fall_back(reason: str) -> None:
    FALLBACK_REASONS.add(reason)
    warn(reason)


def warn(reason: str) -> None:
    logger.warning_once(f"{reason}. Using plain torch instead.")


@functools.cache
def is_installed(library: str) -> bool:
    return importlib.util.find_spec(library) is not None


def optional_triton_backend() -> TritonBackend | None:
    """Return the back end for `backend="auto"`. torch calls AMD's GPUs "cuda" too, but no tiling is made for them."""
    if not torch.version.hip:
        return TritonBackend()
    if torch.cuda.is_available():
        warn("The Triton kernels are for NVIDIA's GPUs, and this one is AMD's")
    return None


def required_triton_backend() -> TritonBackend:
    """Return the back end for `backend="triton"`, or raise if it cannot run on this machine."""
    try:
        from .triton_table import KERNELS  # noqa: F401
    except ImportError as error:
        raise ValueError(f'backend="triton" cannot run: {error}') from error
    if not torch.cuda.is_available() or torch.version.hip or torch.cuda.get_device_capability() < (8, 0):
        raise ValueError('backend="triton" cannot run: it needs an NVIDIA GPU of sm_80 or later')
    return TritonBackend(is_strict=True)
