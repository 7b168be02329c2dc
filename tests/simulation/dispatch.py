"""The rules for each of torch's ops: which devices it may mix, whether it waits, and what it reads and writes."""

import functools
import math
import mmap

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .buffers import ANYWHERE, Buffer, buffer_of, gpu_of, has_storage, set_tag, tag_of, use_tensors
from .distributed import check_on_host
from .state import HOST, SimulatedError, caller, count, thread, thread_state
from .streams import current_stream
from .work import queue, tensors_in

aten = torch.ops.aten
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
FAKE = torch._C._TorchDispatchModeKey.FAKE
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_, aten._unsafe_index}
ALLOCATING = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
OTHER_VIEWS = {"_unsafe_view", "_wrap_tensor_autograd", "wait_tensor"}  # The last two pass on a collective's result.
HUGE_BYTES = 1 << 30
MAP_NORESERVE = 0x4000  # This is Linux's number, which Python names only from 3.13.
# Their result, or its shape, is a value on the GPU that the host must know.
WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Op:
    """What the simulation needs to know of one of torch's ops."""

    def __init__(self, func):
        self.func = func
        self.name = func.overloadpacket.__name__
        self.is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), COMPOSITE)
        self.is_view = func.is_view or torch.Tag.inplace_view in func.tags or self.name in OTHER_VIEWS
        self.waits = bool(WAITING_TAGS.intersection(func.tags))
        parameters = func._schema.arguments
        self.written = [(index, x.name) for index, x in enumerate(parameters) if x.is_write]
        if func.namespace == "c10d" and self.name.endswith("_"):
            self.written = [(0, parameters[0].name)]

    def compute(self, args, kwargs):
        result = self.func(*args, **kwargs)
        if self.func.namespace == "c10d":  # The collectives run on gloo, which would work on behind our back.
            handle = result[-1] if isinstance(result, tuple) else result
            torch.distributed.Work.unbox(handle).wait()
        return result

    def uses(self, args, kwargs):
        written = [args[index] if index < len(args) else kwargs.get(name) for index, name in self.written]
        return tensors_in((args, kwargs)), tensors_in(written)


op_of = functools.cache(Op)


class SimulatedOps(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if thread.is_raw or not isinstance(func, torch._ops.OpOverload) or func.namespace == "prim":
            return func(*args, **kwargs)
        if torch._C._get_dispatch_mode(FAKE) is not None:  # DTensor is working out shapes, on no device at all.
            return func(*args, **kwargs)
        tensors = tensors_in((args, kwargs))
        if types and not all(map(has_storage, tensors)):
            return NotImplemented  # A subclass takes the op apart, and its parts come back here.
        op = op_of(func)
        devices = {gpu_of(tensor) for tensor in tensors} - {None}
        is_on_gpu = bool(devices) or thread.target not in (None, HOST)
        if op.is_composite and is_on_gpu:  # Under inference_mode, such ops arrive whole.
            with self:
                return func._op_dk(COMPOSITE, *args, **kwargs)
        with thread_state(is_raw=True):
            if op.is_view or kwargs.get("device") == torch.device("meta"):
                return func(*args, **kwargs)
            if thread.target is not None:
                return make(op, thread.target, args, kwargs)
            if not devices:
                return run_on_host(op, tensors, args, kwargs)
            if func is aten.copy_.default:
                return copy(op, *args, **kwargs)
            return run_on_gpu(op, common_device(op, devices, tensors, args), args, kwargs)


def make(op, device, args, kwargs):
    """Run a factory function, which takes no more than the shape from any tensor that it is given."""
    return op.func(*args, **kwargs) if device == HOST else run_on_gpu(op, device, args, kwargs)


def run_on_host(op, tensors, args, kwargs):
    check_on_host(op)
    tags = {tag_of(tensor) for tensor in tensors}
    if tags - {None, ANYWHERE}:
        use_tensors(None, *op.uses(args, kwargs))
    result = op.func(*args, **kwargs)
    if tags <= {ANYWHERE}:
        for tensor in filter(has_storage, tensors_in(result)):
            set_tag(tensor, ANYWHERE)
    return result


def run_on_gpu(op, device, args, kwargs):
    if op.func.overloadpacket in ALLOCATING:
        result = allocate(op, args, kwargs)
        Buffer(result, device)
        return result
    if must_wait(op, args, kwargs):
        current_stream(device).synchronize(op.name)
    if op.func is not aten._local_scalar_dense.default:
        count("launch", op.name, device)
    return queue(device, op.compute, op.uses, (args, kwargs))


def allocate(op, args, kwargs):
    """Make an empty tensor. A huge one takes the host's memory only where it is touched, so it may exceed that."""
    if op.func is aten.empty.memory_format:
        dtype = kwargs.get("dtype") or torch.get_default_dtype()
        nbytes = math.prod(args[0]) * dtype.itemsize
        if nbytes >= HUGE_BYTES:
            pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
            return torch.frombuffer(pages, dtype=dtype).view(args[0])
    return op.func(*args, **kwargs)


def must_wait(op, args, kwargs):
    if op.func.overloadpacket in INDEXING:  # A mask has to be counted, and indices on the host have to be copied.
        return any(index.dtype == torch.bool or gpu_of(index) is None for index in tensors_in(args[1]))
    return op.waits and kwargs.get("output_size") is None


def common_device(op, devices, tensors, args):
    """Return the one GPU of an op's tensors. Only single numbers and indices may be on the host."""
    device = next(iter(devices))
    indices = tensors_in(args[1]) if op.func.overloadpacket in INDEXING else []
    for tensor in tensors:
        if tag_of(tensor) is ANYWHERE:
            Buffer(tensor, device)
        if gpu_of(tensor) is None and tensor.ndim and not any(tensor is index for index in indices):
            devices.add(HOST)
    if len(devices) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise SimulatedError(f"Expected all tensors of {op.name} on the same device, but found {names}, at {caller()}")
    return device


def copy(op, target, source, non_blocking=False):
    for tensor, other in (target, source), (source, target):
        if tag_of(tensor) is ANYWHERE:
            Buffer(tensor, gpu_of(other))
    target_device = gpu_of(target) or HOST
    source_device = gpu_of(source) or HOST
    if target_device == source_device:
        return run_on_gpu(op, target_device, (target, source), {})

    device = target_device if source_device == HOST else source_device
    stream = current_stream(device)
    is_between_gpus = HOST not in (target_device, source_device)
    if is_between_gpus:  # torch makes the two current streams wait for each other around the copy.
        stream.wait_stream(current_stream(target_device))
    count("copy", f"{source_device}>{target_device}", device, target.nbytes)
    is_pageable = buffer_of(target) is None or buffer_of(source) is None
    will_wait = not is_between_gpus and (is_pageable or not non_blocking)
    if will_wait and thread.capture is not None:
        stream.synchronize("a copy")
    queue(device, op.compute, op.uses, ((target, source), {}))
    if is_between_gpus:
        current_stream(target_device).wait_stream(stream)
    elif will_wait:
        stream.synchronize("a copy")
    return target
