"""What a recorded step assumes of the model, and noticing when that has changed."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ..internals.torch import (
    MODULE_ATTRIBUTES,
    forward_hooks,
    forward_pre_hooks,
    is_hooked,
    own_buffers,
    own_modules,
    own_parameters,
)
from ..network.linear import OpsModule
from ..weights.banks import MatrixBank
from ..weights.formats import PackedMatrix

# This is read from a class, because the package's name differs in each copy of the remote code.
NETWORK_PACKAGE = OpsModule.__module__.rpartition(".")[0]


def is_replayable(module: nn.Module) -> bool:
    """Tell whether launching a module's kernels again does all that calling it would."""
    kind = type(module)
    is_known = kind.__module__.startswith(f"{NETWORK_PACKAGE}.") or kind in (nn.ModuleList, nn.ModuleDict)
    return is_known and not is_hooked(module)


class Guards:
    """The attributes, hooks and weight addresses of some modules, as they were when this was made.

    There are thousands of modules and the check comes before every step, so it runs no Python loop over them.
    """

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self.roots = roots
        self.modules = [module for root in roots for module in root.modules()]
        self.classes = list({type(module) for module in self.modules})

        # Each watched value is a key in some dictionary, and each watched dictionary must keep its size.
        self.tables: list[dict[str, Any]] = []
        self.keys: list[str] = []
        self.sized: list[Any] = []
        for module in self.modules:
            attributes = vars(module)
            self.watch(attributes, list(attributes.keys() - MODULE_ATTRIBUTES))
            self.sized += [forward_hooks(module), forward_pre_hooks(module)]
            for table in own_modules(module), own_parameters(module), own_buffers(module), attributes.get("banks"):
                if table:
                    self.watch(table, list(table))
        self.values = list(map(dict.get, self.tables, self.keys))

        self.weights = [tensor for value in self.values for tensor in tensors_in(value)]
        # While their memory is kept alive, no other tensor can take one of these addresses.
        self.storages = [weight.untyped_storage() for weight in self.weights]
        self.expected = self.observe()

    def watch(self, table: dict[str, Any], keys: list[str]) -> None:
        self.tables += [table] * len(keys)
        self.keys += keys
        self.sized.append(table)

    def observe(self) -> tuple[list[Any], ...]:
        sizes = list(map(len, self.sized))
        addresses = list(map(Tensor.data_ptr, self.weights))
        types = list(map(type, self.modules))
        forwards = [kind.forward for kind in self.classes]
        return sizes, addresses, types, forwards

    def hold_for(self, roots: Sequence[nn.Module]) -> bool:
        """Tell whether these are the same modules, and nothing about them has changed."""
        has_same_values = all(map(operator.is_, map(dict.get, self.tables, self.keys), self.values))
        return roots == self.roots and has_same_values and self.observe() == self.expected


def tensors_in(value: object) -> Sequence[Tensor]:
    """Return the tensors whose memory a kernel may read through one attribute of a module."""
    if isinstance(value, PackedMatrix):
        return value.codes, value.scales
    if isinstance(value, MatrixBank):
        return value.buffers
    return [value] if isinstance(value, Tensor) else []
