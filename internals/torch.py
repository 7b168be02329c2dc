"""torch's private interfaces. tests/internals/test_torch_internals.py pins what is assumed of each."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map_only, tree_unflatten

__all__ = [
    "OpOverload",
    "TorchDispatchMode",
    "TreeSpec",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
]

# A tensor subclass with this as its `__torch_function__` sees each op only in `__torch_dispatch__`.
DISABLED_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
TO_COPY: OpOverload = torch.ops.aten._to_copy.default
# Every module has these attributes, whatever its class.
MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
# The wrapper for activation checkpointing, which FSDP users apply, holds its module under this name.
CHECKPOINT_WRAPPED_CHILD = "_checkpoint_wrapped_module"


# The state of the calling thread


def is_being_traced() -> bool:
    """Tell whether torch.compile, torch.jit or a torch.func transform is following the ops of this call."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()


def is_any_autocast_enabled() -> bool:
    """Ask about all devices at once, which is cheaper than the public question about one."""
    return torch._C._is_any_autocast_enabled()


def is_in_backward_pass() -> bool:
    """Tell whether autograd is running, as it is while gradient checkpointing repeats a forward pass."""
    return torch._C._current_graph_task_id() != -1


# Modules


def has_global_hooks() -> bool:
    """Tell whether a hook is registered for all modules."""
    return bool(nn.modules.module._has_any_global_hook())


def is_hooked(module: nn.Module) -> bool:
    """Tell whether a call runs torch's hooks, the module's own or global ones, or a `forward` set by accelerate."""
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    return "forward" in vars(module) or has_global_hooks()


def forward_pre_hooks(module: nn.Module) -> Mapping[int, Callable[..., Any]]:
    """Return the module's live table of the hooks that run before `forward`."""
    return module._forward_pre_hooks


def forward_hooks(module: nn.Module) -> Mapping[int, Callable[..., Any]]:
    """Return the module's live table of the hooks that run after `forward`."""
    return module._forward_hooks


def own_modules(module: nn.Module) -> dict[str, nn.Module | None]:
    """Return the live table of a module's children. Reading it is much faster than `getattr` on the module."""
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """Return the live table of the parameters that a module holds itself."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the live table of the buffers that a module holds itself."""
    return module._buffers


def move_unsaved_buffers(module: nn.Module, device: torch.device) -> None:
    """Move the module's own buffers that are in no state dict, and that loading therefore leaves behind."""
    for name in module._non_persistent_buffers_set:
        buffer = module._buffers[name]
        if buffer is not None:
            module._buffers[name] = buffer.to(device)


# Tensors and their subclasses


def make_wrapper_subclass(cls: type[Tensor], shape: Sequence[int], **layout: Any) -> Any:
    """Make an instance of a tensor subclass that has a shape, a dtype and a device, but no memory."""
    return Tensor._make_wrapper_subclass(cls, shape, **layout)  # type: ignore[arg-type]


def refuse_raw_writes(wrapper: Tensor) -> None:
    """Make torch's C++ code raise where it would write through a wrapper's null address, as `apply_` does."""
    torch._C._set_throw_on_mutable_data_ptr(wrapper)


@contextlib.contextmanager
def subclasses_ignored() -> Iterator[None]:
    """Run torch's functions without calling the `__torch_function__` of their arguments again."""
    with torch._C.DisableTorchFunctionSubclass():
        yield


# The ops that `__torch_dispatch__` receives


def is_composite(op: OpOverload) -> bool:
    """Tell whether an op is defined by other ops, into which `op.decompose` splits it."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


def is_mutating(op: OpOverload) -> bool:
    """Tell whether an op writes to any of its arguments."""
    return op._schema.is_mutable


def written_arguments(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Pick out the arguments of one call that the op writes to."""
    # The schemas of torch.distributed's ops do not say what they write to, but their names do, as in "broadcast_".
    if op.namespace == "c10d" and op._schema.name.endswith("_"):
        return [args[0]]
    parameters = op._schema.arguments
    given = {parameter.name: value for parameter, value in zip(parameters, args, strict=False)} | dict(kwargs)
    return [given.get(parameter.name) for parameter in parameters if parameter.is_write]


# The backward pass


def call_after_backward(callback: Callable[[], None]) -> None:
    """From a hook in a backward pass, have a function called once that pass has stored all its gradients."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
