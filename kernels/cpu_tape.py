"""Recording the kernels that a function launches, so that they can run again with no Python between them."""

import math
import weakref
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from . import cpu_launch as launch

SEGMENT = 128  # ops between two chances for Python to notice Ctrl-C


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class TorchWatcher(TorchDispatchMode):
    """Notes the torch ops that do more than make a view: a replay would leave them out."""

    def __init__(self, noted: list[str]) -> None:
        super().__init__()
        self.noted = noted

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        source = storage_of(args[0]) if args and isinstance(args[0], Tensor) else None
        results = result if isinstance(result, list | tuple) else [result]
        if func._schema.is_mutable or not all(isinstance(x, Tensor) and storage_of(x) == source for x in results):
            self.noted.append(str(func))
        return result


class Tape:
    """The kernels of one call `function(x)`, with the memory that they work in.

    They may read `constants`, which must stay where they are, and use `variables`, for which each replay gives others
    that differ at most in their address, the stride of their first dimension and the length of their second.
    `unsupported_ops` lists whatever else the call did or used. If there is any, the tape cannot be replayed.
    """

    def __init__(
        self, function: Callable[[Tensor], Tensor], x: Tensor, variables: Sequence[Tensor], constants: Iterable[Tensor]
    ) -> None:
        self.program, self.segments, self.ops, self.room = array("q"), [0], 0, 0
        self.unsupported_ops: list[str] = []
        self.held: list[Any] = []
        self.free: dict[int, list[np.ndarray]] = defaultdict(list)
        self.addresses: list[tuple[int, int, int]] = []  # a word of the program, its variable, and their difference
        self.extents: list[tuple[int, int, bool]] = []
        self.fixed = set(map(storage_of, constants))
        self.variables = {storage_of(tensor): (index, tensor.data_ptr()) for index, tensor in enumerate(variables)}
        self.input = self.allocate(x.shape, x.dtype).copy_(x)
        launch.caller.tape = self
        try:
            with TorchWatcher(self.unsupported_ops):
                self.output = function(self.input)
        finally:
            launch.caller.tape = None
        self.segments.append(len(self.program))
        self.patches = np.array(self.addresses, dtype=np.int64).reshape(-1, 3).T
        del self.fixed, self.variables, self.addresses

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Memory that is used again as soon as its tensor is dropped, and so stays small and in the caches."""
        count = math.prod(shape)
        free = self.free[size := max(1, count) * dtype.itemsize]
        if not free:
            free.append(launch.aligned_bytes(size))
            self.held.append(free[-1])
            self.fixed.add(free[-1].ctypes.data)
        loan = memoryview(memory := free.pop())  # type: ignore[arg-type]
        weakref.finalize(loan, free.append, memory)
        with torch.inference_mode(False):  # a replay writes to the input, in whichever mode it runs
            return torch.frombuffer(loan, dtype=dtype)[:count].view(shape)

    def add(self, calls: array, arguments: Sequence[Any], room: int) -> None:
        starts = range(len(self.program), len(self.program) + len(calls), calls[launch.LENGTH])
        for position, argument in enumerate(arguments, launch.ARGUMENTS):
            tensor = argument.tensor if isinstance(argument, launch.Extent) else argument
            if isinstance(tensor, array):
                self.held.append(tensor)
            elif isinstance(tensor, Tensor) and (storage := storage_of(tensor)) not in self.fixed:
                if storage not in self.variables:
                    self.unsupported_ops.append(f"a tensor of the shape {list(tensor.shape)}")
                    continue
                index, address = self.variables[storage]
                if tensor is argument:
                    self.addresses += [(start + position, index, calls[position] - address) for start in starts]
                else:
                    self.extents += [(start + position, index, argument.is_stride) for start in starts]
        self.program += calls
        self.ops, self.room = self.ops + 1, max(self.room, room)
        if self.ops % SEGMENT == 0:
            self.segments.append(len(self.program))

    def replay(self, x: Tensor, variables: Sequence[Tensor]) -> None:
        """Leaves the result in `output`."""
        assert not self.unsupported_ops
        self.input.copy_(x)
        places, indices, differences = self.patches
        addresses = np.array(list(map(Tensor.data_ptr, variables)), dtype=np.int64)
        np.frombuffer(self.program, dtype=np.int64)[places] = addresses[indices] + differences
        for place, index, is_stride in self.extents:
            self.program[place] = launch.Extent(variables[index], is_stride).value()
        start, _ = self.program.buffer_info()
        for begin, end in zip(self.segments, self.segments[1:], strict=False):
            launch.run(start + 8 * begin, start + 8 * end, True, self.room)
