"""Telling a user's code from that of the libraries which we know.

Those libraries keep their state in the modules, and treat each position of a batch alike. A user's hook, module or
patch may depend on anything at all, such as a variable that holds the strength of a steering vector.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable

from torch import nn

from .torch import is_hooked

# Our own package's name differs in each copy of the remote code.
OWN_PACKAGE = __name__.partition(".")[0]
KNOWN_PACKAGES = {OWN_PACKAGE, "torch", "transformers", "peft", "bitsandbytes", *sys.stdlib_module_names}


def is_known_code(code: Callable[..., object]) -> bool:
    """Tell whether a function or a callable object, and whatever it wraps, comes from a known library."""
    if isinstance(code, functools.partial):
        return is_known_code(code.func)
    if inspect.ismethod(code):
        return is_known_code(code.__func__)
    # A decorator copies the `__module__` of the function that it wraps, but cannot copy its globals.
    module_name = code.__globals__.get("__name__") if inspect.isfunction(code) else getattr(code, "__module__", None)
    if str(module_name).partition(".")[0] not in KNOWN_PACKAGES:
        return False
    wrapped = getattr(code, "__wrapped__", None)
    return wrapped is None or is_known_code(wrapped)


def methods_of(modules: Iterable[nn.Module]) -> list[Callable[..., object]]:
    """List the methods of these modules' classes, any of which may have been patched."""
    classes = dict.fromkeys(base for kind in dict.fromkeys(map(type, modules)) for base in inspect.getmro(kind))
    return [
        value
        for kind in classes
        if issubclass(kind, nn.Module)
        for value in vars(kind).values()
        if inspect.isfunction(value)
    ]


def runs_user_code(*roots: nn.Module) -> bool:
    """Tell whether calling these modules may run a hook, or any code that is not from a known library."""
    modules = [module for root in roots for module in root.modules()]
    return any(map(is_hooked, modules)) or not all(map(is_known_code, methods_of(modules)))
