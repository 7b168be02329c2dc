"""The choice of kernels, and the only door to `kernels/`.

transformers copies the remote files that it finds in import lines, and cannot follow a real import into a folder.
These lines are for it:

from .kernels/cpu_attention import *
from .kernels/cpu_blocks import *
from .kernels/cpu_compile import *
from .kernels/cpu_digits import *
from .kernels/cpu_formats import *
from .kernels/cpu_kda import *
from .kernels/cpu_kda_backward import *
from .kernels/cpu_latents import *
from .kernels/cpu_launch import *
from .kernels/cpu_math import *
from .kernels/cpu_matmul import *
from .kernels/cpu_ops import *
from .kernels/cpu_routing import *
from .kernels/cpu_rows import *
from .kernels/cpu_rows_backward import *
from .kernels/cpu_runtime import *
from .kernels/cpu_softmax import *
from .kernels/cpu_tape import *
from .kernels/cpu_tiles import *
from .kernels/cpu_transposed import *
from .kernels/cpu_vectors import *
from .kernels/triton_attention import *
from .kernels/triton_formats import *
from .kernels/triton_kda import *
from .kernels/triton_launch import *
from .kernels/triton_ops import *
from .kernels/triton_products import *
from .kernels/triton_rows import *
from .kernels/triton_tiles import *
"""

import functools
import importlib
from types import ModuleType

import torch
from transformers.utils import logging

logger = logging.get_logger("transformers.kimi_k3")

BACKENDS = ("auto", "torch", "cpu", "triton")


@functools.cache
def cpu_kernels() -> ModuleType:
    return importlib.import_module(".kernels.cpu_ops", __package__)


@functools.cache
def triton_kernels() -> ModuleType:
    return importlib.import_module(".kernels.triton_ops", __package__)


def choose_backend(name: str) -> tuple[str, str]:
    """The back end for tensors on the CPU, and that for those on a GPU. Raises if a named one cannot run.

    Triton is imported at its first use for "auto", and "interpreter" is Triton's own on CPU tensors.
    """
    if name not in BACKENDS:
        raise ValueError(f"backend is {name!r}, and must be one of {BACKENDS}")
    if name == "torch":
        return name, name
    on_gpu = {"auto": "auto", "cpu": "torch"}.get(name) or choose_triton()
    try:
        cpu_kernels().check()
    except Exception as error:  # whatever a missing or changed Numba raises
        reason = f"The CPU kernels, which need Numba, cannot run ({type(error).__name__}: {error})"
        if name == "cpu":
            raise RuntimeError(reason) from error
        logger.warning_once(f"{reason}. Using plain torch on the CPU, which is much slower.")
        return "torch", on_gpu
    return "cpu", on_gpu


def choose_triton() -> str:
    try:
        if triton_kernels().IS_INTERPRETED:
            return "interpreter"
    except ImportError as error:
        raise ValueError(f'backend="triton" cannot run: {error}') from error
    if not torch.cuda.is_available() or torch.version.hip or torch.cuda.get_device_capability() < (8, 0):
        raise ValueError('backend="triton" cannot run: it needs an NVIDIA GPU of sm_80 or later')
    return "triton"
