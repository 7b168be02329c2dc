"""The parts of torch's Python interface that name a device, which its CPU build would refuse before any op ran."""

import functools

import torch
from torch.utils._device import _device_constructors

from .allocator import allocators
from .buffers import Buffer, TensorBase, buffer_of, gpu_of, has_storage, use_tensors
from .state import HOST, SimulatedError, caller, gpu, thread, thread_state
from .work import raw

Tensor = torch.Tensor
FACTORIES = "empty empty_strided zeros ones full arange linspace eye rand randn randint randperm"
LIKE_FACTORIES = "empty_like zeros_like ones_like full_like rand_like randn_like randint_like"
FACTORY_METHODS = "new_empty new_zeros new_ones new_full"


def device_of(tensor):
    device = None if thread.is_raw else gpu_of(tensor) or vars(tensor).get("simulated_device")
    return device or TensorBase.device.__get__(tensor)


def parse_device(device):
    if not isinstance(device, int) and torch.device(device).type != "cuda":
        return torch.device(device)
    if gpu(device) not in allocators:
        raise SimulatedError(f"There is no {gpu(device)}, at {caller()}")
    return gpu(device)


# Making and moving tensors


def simulated_factory(factory):
    @functools.wraps(factory)
    def make(*args, device=None, pin_memory=False, **kwargs):
        has_model = bool(args) and isinstance(args[0], Tensor) and factory.__name__ not in FACTORIES.split()
        if thread.is_raw or (has_model and (device is None or not has_storage(args[0])) and not pin_memory):
            return factory(*args, device=device, **kwargs)
        target = HOST if device is None else parse_device(device)
        with thread_state(target=target):
            tensor = factory(*args, device=HOST if target.type == "cuda" else device, **kwargs)
        if pin_memory:
            Buffer(tensor, HOST)
        return tensor

    return make


def simulated_conversion(convert):
    """Wrap a function that makes a tensor of given values, such as `torch.tensor`."""

    @functools.wraps(convert)
    def make(values, *args, device=None, pin_memory=False, **kwargs):
        if thread.is_raw or device is None:
            tensor = convert(values, *args, device=device, **kwargs)
        else:
            is_simulated = parse_device(device).type == "cuda"
            tensor = convert(values, *args, device=HOST if is_simulated else device, **kwargs).to(device)
        return tensor.pin_memory() if pin_memory else tensor

    return make


def make_wrapper_subclass(*args, **kwargs):
    """A wrapper has no storage to carry its device."""
    device = torch.device(kwargs.get("device") or HOST)
    if device.type != "cuda":
        return TensorBase._make_wrapper_subclass(*args, **kwargs)
    wrapper = TensorBase._make_wrapper_subclass(*args, **kwargs | {"device": HOST})
    wrapper.simulated_device = gpu(device)
    return wrapper


def new_tensor(tensor, values, dtype=None, device=None, **kwargs):
    return torch.tensor(values, dtype=dtype or tensor.dtype, device=device or tensor.device, **kwargs)


class Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, device, dtype, non_blocking, memory_format):
        ctx.source = tensor.device, tensor.dtype
        options = {"dtype": dtype, "pin_memory": non_blocking and device == HOST, "memory_format": memory_format}
        return torch.empty_like(tensor, device=device, **options).copy_(tensor, non_blocking)

    @staticmethod
    def backward(ctx, grad):
        return grad.to(*ctx.source), None, None, None, None


def to(tensor, *args, copy=False, **kwargs):
    if thread.is_raw:
        return TensorBase.to(tensor, *args, copy=copy, **kwargs)
    if args and isinstance(args[0], Tensor):
        args = args[0].device, args[0].dtype, *args[1:]
    device, dtype, non_blocking, memory_format = parse_to(*args, **kwargs)
    device = tensor.device if device is None else parse_device(device)
    options = {"dtype": dtype, "memory_format": memory_format or torch.preserve_format}
    if device == tensor.device or device.type == "meta" or "cuda" not in (device.type, tensor.device.type):
        return TensorBase.to(tensor, device=None if device == tensor.device else device, copy=copy, **options)
    if not has_storage(tensor):  # A wrapper, such as a weight on disk, gives its values first.
        tensor = tensor.clone()
    return Move.apply(tensor, device, dtype or tensor.dtype, non_blocking, options["memory_format"])


def parse_to(*args, original=torch._C._nn._parse_to, **kwargs):
    """torch cannot read a bare number as a device without an accelerator."""
    if args and type(args[0]) is int:
        args = gpu(args[0]), *args[1:]
    if type(kwargs.get("device")) is int:
        kwargs["device"] = gpu(kwargs["device"])
    return original(*args, **kwargs)


def pin_memory(tensor, device=None):
    return tensor if tensor.is_pinned() else torch.empty_like(tensor, device=HOST, pin_memory=True).copy_(tensor)


# Reading tensors


def tolist(tensor):
    if tensor.is_cuda:
        tensor = tensor.detach().cpu()
    elif not thread.is_raw:
        use_tensors(None, [tensor], [])
    with raw():
        return TensorBase.tolist(tensor)


def numpy(tensor, force=False):
    if tensor.is_cuda:
        if not force:
            raise TypeError(f"can't convert {tensor.device} device type tensor to numpy, at {caller()}")
        tensor = tensor.cpu()
    if not thread.is_raw:
        use_tensors(None, [], [tensor])  # The array may be written to.
    with raw():
        return TensorBase.numpy(tensor, force=force)


def data_ptr(tensor):
    if not thread.is_raw and tensor.is_pinned():  # A CPU kernel is about to read it.
        use_tensors(None, [tensor], [])
    return TensorBase.data_ptr(tensor)


def deep_copy(tensor, memo, original=Tensor.__deepcopy__):
    if gpu_of(tensor) is None:
        return original(tensor, memo)
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def slice_storage(storage, index, original=torch.UntypedStorage.__getitem__):
    part = original(storage, index)
    if isinstance(index, slice) and "simulated" in vars(storage):
        part.simulated = storage.simulated
    return part


def group_by_device_and_dtype(lists, with_indices=False):
    """Do what optimizers have torch's C++ code do."""
    groups = {}
    for index, first in enumerate(lists[0]):
        group, indices = groups.setdefault((first.device, first.dtype), ([[] for _ in lists], []))
        for own, tensors in zip(group, lists, strict=True):
            own.extend(tensors[index : index + 1])
        if with_indices:
            indices.append(index)
    return groups


def install():
    _device_constructors()  # `with torch.device(...)` must go on knowing the original functions.
    for name in *FACTORIES.split(), *LIKE_FACTORIES.split():
        setattr(torch, name, simulated_factory(getattr(torch, name)))
    for name in FACTORY_METHODS.split():
        setattr(Tensor, name, simulated_factory(getattr(TensorBase, name)))
    torch.tensor = simulated_conversion(torch.tensor)
    torch.as_tensor = simulated_conversion(torch.as_tensor)
    torch._C._group_tensors_by_device_and_dtype = group_by_device_and_dtype
    torch.UntypedStorage.__getitem__ = slice_storage

    Tensor.device = property(device_of)
    Tensor.is_cuda = property(lambda tensor: tensor.device.type == "cuda")
    Tensor.is_cpu = property(lambda tensor: tensor.device.type == "cpu")
    Tensor.get_device = lambda tensor: tensor.device.index if tensor.is_cuda else -1
    Tensor.to = to
    torch._C._nn._parse_to = parse_to
    Tensor.cpu = lambda tensor, **options: tensor.to(HOST, **options)
    Tensor.cuda = lambda tensor, device=None, **options: tensor.to(gpu(device), **options)
    Tensor.type_as = lambda tensor, other: tensor.to(other)
    Tensor._make_wrapper_subclass = staticmethod(make_wrapper_subclass)
    Tensor.new_tensor = new_tensor
    Tensor.pin_memory = pin_memory
    Tensor.is_pinned = lambda tensor, device=None: buffer_of(tensor) is not None and gpu_of(tensor) is None
    Tensor.record_stream = lambda tensor, stream: buffer_of(tensor).recorded_streams.add(stream)
    Tensor.tolist = tolist
    Tensor.numpy = numpy
    Tensor.data_ptr = data_ptr
    Tensor.__deepcopy__ = deep_copy
