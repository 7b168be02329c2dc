"""The CPU back end: it decides whether a Numba kernel can take a call."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..internals.torch import is_being_traced
from .backends import KERNEL_DTYPES, PLAIN_TENSORS, Op, needs_gradients
from .gradients import CpuKernel, with_gradients


@functools.cache
def cpu_kernels() -> dict[Op, CpuKernel]:
    """Import and try the table of kernels. This raises if Numba is missing or cannot run them."""
    from .cpu_table import KERNELS, run_self_test

    run_self_test()
    return KERNELS


@dataclass(frozen=True)
class CpuBackend:
    """The `Backend` for plain float32 and bf16 tensors on the CPU."""

    def accepts(self, operands: Sequence[object], dtypes: Sequence[torch.dtype] = KERNEL_DTYPES) -> bool:
        """Tell whether kernels can read these. Operands that are no tensors, such as a packed matrix, always pass."""
        if is_being_traced():
            return False
        for x in operands:  # A generator would double the cost of this check, which every op makes.
            if isinstance(x, Tensor) and not (type(x) in PLAIN_TENSORS and x.is_cpu and x.dtype in dtypes):
                return False
        return True

    def kernel_for(self, op: Op, operands: Sequence[Any]) -> Op | None:
        if not operands[0].is_cpu or torch.compiler.is_compiling():  # torch.compile cannot trace the table's import.
            return None
        kernel = cpu_kernels().get(op)
        if kernel is None or not self.accepts(operands, kernel.dtypes):
            return None
        if not needs_gradients(*operands):
            return kernel.forward
        if kernel.trains:
            return functools.partial(with_gradients, op, kernel)
        return None
