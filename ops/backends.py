"""What a back end is: a table of kernels, each of which stands in for one of the reference's ops."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers.utils import logging

logger = logging.get_logger("transformers.kimi_k3")

# An op is identified by its reference function. A kernel for it has the same signature.
Op = Callable[..., Any]

KERNEL_DTYPES = (torch.bfloat16, torch.float32)
# Kernels read raw memory, which a sharded or quantized tensor subclass does not have.
PLAIN_TENSORS = (Tensor, nn.Parameter)


class Backend(Protocol):
    """A table of kernels for one kind of device."""

    def kernel_for(self, op: Op, operands: Sequence[Any]) -> Op | None:
        """Return the kernel that takes this call, or None to leave it to the reference.

        `operands` are the call's tensors and weights. The first is a tensor that is not empty, and a packed weight
        is the last.
        """


def needs_gradients(*operands: object) -> bool:
    """Tell whether autograd would record an op on these operands."""
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in operands)


def refuse_capture(x: Tensor) -> None:
    """Raise inside a capture. An op that takes a cache's tensors by their own addresses would tie a graph to it."""
    if x.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("The GPU's kernels do not take this model's sizes of attention")
