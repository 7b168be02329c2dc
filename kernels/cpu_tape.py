"""Recording the kernels that a function launches, so that they can run again with no Python between them.

A tape joins the records of all the launches into one program, in the layout that `cpu_launch` describes. It owns the
memory of every tensor that they produce, so those addresses stay valid. It also notes which fields of the program
refer to tensors that differ between runs, and a replay patches these fields before it starts.
"""

import itertools
import math
import weakref
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..internals.torch import OpOverload, TorchDispatchMode, is_mutating
from . import cpu_launch
from .cpu_launch import ARGUMENTS, LENGTH, Argument, Extent, aligned_bytes, caller

SEGMENT_LAUNCHES = 128  # A replay returns to Python after this many, so that it can notice Ctrl-C.


def storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class TorchWatcher(TorchDispatchMode):
    """Notes the torch ops that do more than make a view, because a replay would leave them out."""

    def __init__(self, unsupported_ops: list[str]) -> None:
        super().__init__()
        self.unsupported_ops = unsupported_ops

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        source = storage_address(args[0]) if args and isinstance(args[0], Tensor) else None
        outputs = result if isinstance(result, list | tuple) else [result]
        if is_mutating(func) or not all(isinstance(x, Tensor) and storage_address(x) == source for x in outputs):
            self.unsupported_ops.append(str(func))
        return result


class AddressPatch(NamedTuple):
    """A field of the program that points into a variable."""

    field: int
    variable: int
    offset: int  # This is the field's value less the variable's address, so it includes the flag for bf16.


class ExtentPatch(NamedTuple):
    """A field of the program that holds an `Extent` of a variable."""

    field: int
    variable: int
    is_stride: bool


class Tape:
    """The kernels of one call `function(x)`, with the memory that they work in.

    They may read `constants`, which must stay where they are. They may also use `variables`, for which each replay
    gives other tensors that differ at most in their address, the stride of their first dimension and the length of
    their second. `unsupported_ops` lists whatever else the call did or used. If there is any, it cannot be replayed.
    """

    def __init__(
        self, function: Callable[[Tensor], Tensor], x: Tensor, variables: Sequence[Tensor], constants: Iterable[Tensor]
    ) -> None:
        self.program = array("q")
        self.segment_bounds = [0]
        self.num_launches = 0
        self.scratch_floats = 0
        self.unsupported_ops: list[str] = []
        self.kept_alive: list[np.ndarray | array] = []
        self.free_buffers: dict[int, list[np.ndarray]] = defaultdict(list)  # The key is their size in bytes.
        self.extent_patches: list[ExtentPatch] = []

        # These three are needed only while recording.
        self.address_patches: list[AddressPatch] = []
        self.fixed_storages = set(map(storage_address, constants))
        self.variable_storages = {
            storage_address(tensor): (index, tensor.data_ptr()) for index, tensor in enumerate(variables)
        }

        self.input = self.allocate(x.shape, x.dtype).copy_(x)
        caller.tape = self
        try:
            with TorchWatcher(self.unsupported_ops):
                self.output = function(self.input)
        finally:
            caller.tape = None
        self.segment_bounds.append(len(self.program))
        # With a row for each member of `AddressPatch`, a replay applies them all in one step.
        self.address_table = np.array(self.address_patches, dtype=np.int64).reshape(-1, len(AddressPatch._fields)).T
        del self.address_patches, self.fixed_storages, self.variable_storages

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Lend out a buffer until its tensor is dropped. Using it again keeps the tape small, and in the caches."""
        count = math.prod(shape)
        num_bytes = max(1, count) * dtype.itemsize
        free = self.free_buffers[num_bytes]
        if free:
            buffer = free.pop()
        else:
            buffer = aligned_bytes(num_bytes)
            self.kept_alive.append(buffer)
            self.fixed_storages.add(buffer.ctypes.data)
        loan = memoryview(buffer)  # type: ignore[arg-type]
        weakref.finalize(loan, free.append, buffer)
        with torch.inference_mode(False):  # A replay writes to the input, in whichever mode it runs.
            return torch.frombuffer(loan, dtype=dtype)[:count].view(shape)

    def add(self, calls: array, arguments: Sequence[Argument], scratch_floats: int) -> None:
        """Append one launch. `calls` has a record for each of its stages, and all have the same arguments."""
        records = range(len(self.program), len(self.program) + len(calls), calls[LENGTH])
        for position, argument in enumerate(arguments, ARGUMENTS):
            if isinstance(argument, array):
                self.kept_alive.append(argument)
                continue
            tensor = argument.tensor if isinstance(argument, Extent) else argument
            if not isinstance(tensor, Tensor):
                continue
            storage = storage_address(tensor)
            if storage in self.fixed_storages:
                continue
            if storage not in self.variable_storages:
                self.unsupported_ops.append(f"a tensor of the shape {list(tensor.shape)}")
                continue
            variable, address = self.variable_storages[storage]
            for record in records:
                if isinstance(argument, Extent):
                    self.extent_patches.append(ExtentPatch(record + position, variable, argument.is_stride))
                else:
                    self.address_patches.append(AddressPatch(record + position, variable, calls[position] - address))

        self.program += calls
        self.scratch_floats = max(self.scratch_floats, scratch_floats)
        self.num_launches += 1
        if self.num_launches % SEGMENT_LAUNCHES == 0:
            self.segment_bounds.append(len(self.program))

    def replay(self, x: Tensor, variables: Sequence[Tensor]) -> None:
        """Run the kernels again on a new input and new variables, and leave the result in `output`."""
        assert not self.unsupported_ops
        self.input.copy_(x)
        fields, variable_indices, offsets = self.address_table
        addresses = np.array(list(map(Tensor.data_ptr, variables)), dtype=np.int64)
        np.frombuffer(self.program, dtype=np.int64)[fields] = addresses[variable_indices] + offsets
        for field, variable, is_stride in self.extent_patches:
            self.program[field] = Extent(variables[variable], is_stride).value()
        start, _ = self.program.buffer_info()
        for begin, end in itertools.pairwise(self.segment_bounds):
            cpu_launch.run(start + 8 * begin, start + 8 * end, True, self.scratch_floats)
