"""Triton on a simulated GPU.

The interpreter takes seconds for each token. So by default an op's own Python code runs, with its checks, allocations
and launches, but the launches do nothing, and the op's reference then writes the results.
"""

import functools
import importlib.abc
import importlib.machinery
import sys

import torch

from .addresses import BY_ADDRESS, with_results_by_address
from .buffers import gpu_of
from .state import SimulatedError, caller, count, gpu, thread
from .work import map_leaves, queue, raw, tensors_in

TABLE_MODULE = ".ops.triton_table"


def check_launch(kernel, args, kwargs):
    """Count a launch, whose tensors must all be on the current GPU. Return that GPU."""
    devices = {str(gpu_of(tensor) or "cpu") for tensor in tensors_in((args, kwargs)) if tensor.numel()}
    if devices != {str(gpu())}:
        raise SimulatedError(f"{kernel.__name__} runs on {gpu()} with tensors on {sorted(devices)}, at {caller()}")
    count("launch", kernel.__name__, gpu())
    return gpu()


def skip_launch(kernel, *args, grid, warmup, **kwargs):
    if not warmup:
        check_launch(kernel, args, kwargs)


def interpreted_launch(run):
    def launch(kernel, *args, **kwargs):
        if thread.is_raw:  # It is inside a custom op, which is the piece of work.
            return run(kernel, *args, **kwargs)

        def compute(args, kwargs):
            run(kernel, *args, **kwargs)

        def uses(args, kwargs):
            # Nothing tells which tensors a kernel writes to, so a capture must be able to undo them all.
            return [], tensors_in((args, kwargs)) if thread.capture else []

        device = check_launch(kernel, args, kwargs)
        with raw():
            queue(device, compute, uses, (args, kwargs))

    return launch


def with_results_of(reference, forward):
    """Return an op that runs `forward`, whose launches do nothing, and then fills its outputs from the reference."""

    def compute(arguments, outputs):
        for output, values in zip(outputs, tensors_in(reference(*arguments)), strict=True):
            output.copy_(values)

    def uses(arguments, outputs):
        """Of a bank, only the matrices that the ids name are read."""
        ids = next((x for x in arguments if torch.is_tensor(x) and not x.is_floating_point()), None)
        read = []
        for argument in arguments:
            if type(argument).__name__ == "StackedBank":
                read += [part[index] for index in ids.unique().tolist() for part in argument]
            else:
                read += tensors_in(argument)
        return read, outputs

    @functools.wraps(forward)
    def run(*arguments):
        result = forward(*arguments)
        if result is not NotImplemented:
            outputs = tensors_in(result)
            with raw(), torch.no_grad(), torch.autocast("cpu", enabled=False):
                queue(
                    gpu_of(outputs[0]),
                    compute,
                    uses,
                    (map_leaves(torch.Tensor.detach, torch.Tensor, arguments), outputs),
                )
        return result

    return run


class TableFinder(importlib.abc.MetaPathFinder):
    """Changes the table of kernels as it is imported, in the package and in each copy of the remote code."""

    def find_spec(self, name, path, target=None):
        if not name.endswith(TABLE_MODULE):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_change(module):
            execute(module)
            for op, kernel in module.KERNELS.items():
                # Another library's kernels are its own affair.
                forward = op if kernel.library else with_results_of(op, kernel.forward)
                if op.__name__ in BY_ADDRESS:
                    forward = with_results_by_address(op, kernel.forward, forward)
                module.KERNELS[op] = kernel._replace(forward=forward)

        spec.loader.exec_module = execute_and_change
        return spec


def benchmark(call, quantiles):
    """Stand in for the autotuner's timer. All candidates are equally fast here, so the first is chosen."""
    if thread.capture is not None:
        raise SimulatedError(f"The autotuner waits for the GPU inside a capture, at {caller()}")
    count("benchmark", "autotuner", gpu())
    call()
    return [1.0] * len(quantiles)


def install(real_kernels):
    from triton.runtime import autotuner, interpreter, jit

    autotuner.Autotuner.do_bench = staticmethod(benchmark)
    # Made-up timings must not reach the disk.
    autotuner.Autotuner.check_disk_cache = lambda tuner, key, configs, run_benchmarks: run_benchmarks()
    if real_kernels:
        interpreter.InterpretedFunction.run = interpreted_launch(interpreter.InterpretedFunction.run)
    else:
        jit.JITFunction.run = skip_launch
        sys.meta_path.insert(0, TableFinder())
