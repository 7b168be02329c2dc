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
"""

import functools
import importlib
from types import ModuleType

from transformers.utils import logging

logger = logging.get_logger("transformers.kimi_k3")

BACKENDS = ("auto", "torch", "cpu", "triton")


@functools.cache
def cpu_kernels() -> ModuleType:
    return importlib.import_module(".kernels.cpu_ops", __package__)


def choose_backend(name: str) -> str:
    """Resolve "auto", and raise if a named back end cannot run."""
    if name not in BACKENDS:
        raise ValueError(f"backend is {name!r}, and must be one of {BACKENDS}")
    if name == "triton":
        raise ValueError('backend="triton" cannot run: this version has no Triton kernels. On a GPU, use "torch"')
    if name == "torch":
        return name
    try:
        cpu_kernels().check()
    except Exception as error:  # whatever a missing or changed Numba raises
        reason = f"The CPU kernels, which need Numba, cannot run ({type(error).__name__}: {error})"
        if name == "cpu":
            raise RuntimeError(reason) from error
        logger.warning_once(f"{reason}. Using plain torch, which is much slower.")
        return "torch"
    return "cpu"
