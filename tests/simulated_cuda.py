"""Run a Python script or module on simulated GPUs, as in `python tests/simulated_cuda.py --gpus 2 train.py`."""

import argparse
import contextlib
import importlib
import os
import runpy
import sys
from pathlib import Path

# The first notes torch's own functions as it is imported, and the second would load CUDA's libraries if it saw a GPU.
IMPORTED_FIRST = ("torch._dynamo", "bitsandbytes")


def install(num_gpus=1, memory_bytes=80 << 30, real_kernels=False):
    """Give this process simulated GPUs. Call it before importing Triton or any library that looks for a GPU."""
    os.environ["TRITON_INTERPRET"] = "1" if real_kernels else "0"
    for name in IMPORTED_FIRST:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    from simulation import cuda, distributed, tensors, triton_kernels

    triton_kernels.install(real_kernels)
    tensors.install()
    cuda.install(num_gpus, memory_bytes)
    if "LOCAL_RANK" in os.environ:
        distributed.install()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=1)
    parser.add_argument("--memory", type=float, default=80, help="of each GPU, in GiB")
    parser.add_argument("--real-kernels", action="store_true", help="run Triton's interpreter, and not the references")
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module")
    parser.add_argument("script", metavar="SCRIPT")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()

    install(args.gpus, int(args.memory * 2**30), args.real_kernels)
    sys.argv = [args.script, *args.arguments]
    if args.is_module:
        runpy.run_module(args.script, run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, str(Path(args.script).resolve().parent))
        runpy.run_path(args.script, run_name="__main__")


if __name__ == "__main__":
    main()
