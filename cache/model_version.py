"""Telling, within one process, whether a model would still compute what it did before.

A *version* is a list that describes all that a cache's contents depend on: the weights, every module's class and
attributes, the hooks, and the config. Code from outside the known libraries may depend on anything at all, such as the
strength of a steering hook. So a model that runs such code has no version.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..internals import peft
from ..internals.torch import (
    MODULE_ATTRIBUTES,
    forward_hooks,
    forward_pre_hooks,
    has_global_hooks,
    own_buffers,
    own_modules,
    own_parameters,
)
from ..internals.transformers import attention_implementation
from ..internals.user_code import is_known_code, methods_of
from ..offload.disk_tensor import DiskTensor
from ..weights.banks import MatrixBank
from ..weights.formats import PackedMatrix
from ..weights.virtual_tensor import in_memory
from .checksums import checksum_of

PLAIN_VALUES = (bool, int, float, str, torch.dtype, torch.device, type(None))

Version = list[object]


class UnknownState(Exception):
    """The model runs code, or holds a tensor, whose state cannot be read."""


class Identity:
    """Stands for an object that is never changed, only replaced. Unlike its `id`, no later object can match it."""

    def __init__(self, target: object) -> None:
        self.target = weakref.ref(target)

    def __eq__(self, other: object) -> bool:
        target = self.target()
        return isinstance(other, Identity) and target is not None and target is other.target()


def text_version(model: PreTrainedModel) -> Version | None:
    """Describe a model with a head, apart from that head and the vision tower. This reads the floats in memory."""
    base_model = model.base_model
    base_model.runtime.check_weights()
    describer = Describer(base_model)
    device_type = base_model.device.type
    autocast = torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type)
    try:
        # What runs before the layers can change their input. What runs after them cannot change the cache.
        entry = describer.describe([model.forward, forward_pre_hooks(model)])
        attention = describer.describe(ALL_ATTENTION_FUNCTIONS.get(attention_implementation(base_model.config)))
        return [autocast, entry, attention, describer.describe_modules([base_model])]
    except UnknownState:
        return None


def vision_version(model: PreTrainedModel) -> Version | None:
    """Describe the vision tower and its projector."""
    base_model = model.base_model
    try:
        return Describer(base_model).describe_modules(base_model.vision_modules.modules().values())
    except UnknownState:
        return None


class Describer:
    """Turns modules into values that can be compared. They keep no weights alive."""

    def __init__(self, base_model: PreTrainedModel) -> None:
        self.ops = base_model.ops

    def describe_modules(self, roots: Iterable[nn.Module]) -> Version:
        if has_global_hooks():
            raise UnknownState
        modules = [module for root in roots for module in root.modules()]
        return [*map(self.describe_code, methods_of(modules)), *map(self.describe_module, modules)]

    def describe_module(self, module: nn.Module) -> object:
        attributes = {name: value for name, value in vars(module).items() if name not in MODULE_ATTRIBUTES}
        tables = own_modules(module), own_parameters(module), own_buffers(module)
        # Naming the active adapter in `adapter_names` changes nothing, so its hook gives way to the applied adapters.
        pre_hooks = [hook for hook in forward_pre_hooks(module).values() if not peft.names_in_hook(hook)]
        parts = attributes, *tables, pre_hooks, list(forward_hooks(module).values()), peft.applied_adapters(module)
        return type(module), module.training, [self.describe(part) if part else None for part in parts]

    def describe(self, value: object) -> object:
        if isinstance(value, PLAIN_VALUES):
            return value
        if isinstance(value, Tensor):
            return self.describe_tensor(value)
        if isinstance(value, nn.Module | MatrixBank):
            return Identity(value)
        if isinstance(value, PackedMatrix):
            return Identity(value.codes), Identity(value.scales)
        if isinstance(value, PreTrainedConfig):
            return self.describe(vars(value))
        if isinstance(value, Mapping):
            return {key: self.describe(item) for key, item in value.items()}
        if isinstance(value, list | tuple | set):
            return [self.describe(item) for item in value]
        if callable(value):
            return self.describe_code(value)
        return None  # The rest, such as the runtime, only decides how the weights get to the kernels.

    def describe_tensor(self, tensor: Tensor) -> object:
        layout = tensor.dtype, tensor.shape
        if isinstance(tensor, DiskTensor) and tensor.matrix.materialized is None:
            return layout, tensor.stride(), tensor.storage_offset(), Identity(tensor.matrix)
        has_plain_bytes = tensor.layout == torch.strided and not tensor.is_meta
        if not has_plain_bytes or hasattr(tensor, "__tensor_flatten__"):  # A DTensor's values lie elsewhere.
            raise UnknownState
        # Fused optimizers, and writes through `data` or numpy, leave no trace but the values themselves.
        return layout, checksum_of(self.ops, in_memory(tensor).as_subclass(Tensor))

    def describe_code(self, code: Callable[..., object]) -> object:
        """Describe something that the model may call, or raise if it is not from a known library."""
        if not is_known_code(code):
            raise UnknownState
        if isinstance(code, functools.partial):
            return self.describe([code.func, code.args, code.keywords])
        return getattr(code, "__func__", code)  # Each reading of a method makes a new bound one.
