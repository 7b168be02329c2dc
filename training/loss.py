"""The loss of a long sequence, a few positions at a time: the logits of 4,096 tokens would take 2.7 GB."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

LOGITS_AT_A_TIME = 1 << 25


def should_chunk_loss(hidden: Tensor, head: nn.Module, vocab_size: int) -> bool:
    if hasattr(head, "unshard"):  # FSDP gathers it by itself, so every rank must call it equally often
        return False
    if hasattr(head, "disable_adapters") and (head.disable_adapters or not torch.is_grad_enabled()):
        return False  # another adapter may be active by the time that the logits are used
    return hidden.shape[:-1].numel() * vocab_size > LOGITS_AT_A_TIME


def chunked_loss(
    hidden: Tensor,
    labels: Tensor,
    head: nn.Module,
    loss_function: Callable[..., Tensor],
    vocab_size: int,
    **options: Any,
) -> Tensor:
    """`options` are those of transformers' `loss_function`. Positions without a label never reach the head."""
    ignored = options.get("ignore_index", -100)
    if (targets := options.get("shift_labels")) is None:
        targets = F.pad(labels[..., 1:], (0, 1), value=ignored)
    if targets.numel() != hidden.shape[:-1].numel():
        raise ValueError(f"labels have the shape {list(targets.shape)}, and the logits {list(hidden.shape[:-1])}")
    targets = targets.to(hidden.device).flatten()
    counted, size = (targets != ignored).nonzero().flatten(), max(1, LOGITS_AT_A_TIME // vocab_size)
    if options.get("num_items_in_batch") is None:
        options["num_items_in_batch"] = len(counted)

    def of_chunk(rows: Tensor, wanted: Tensor) -> Tensor:
        return loss_function(head(rows), None, vocab_size, **options | {"shift_labels": wanted})

    chunks = zip(hidden.flatten(0, -2)[counted].split(size), targets[counted].split(size), strict=True)
    return torch.stack([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks]).sum()


def lazy_logits(hidden: Tensor, head: nn.Module, vocab_size: int) -> Tensor:
    """The logits beside a chunked loss. They are computed, as float32, only if something uses them."""
    kind, has_gradients = hidden.device.type, torch.is_grad_enabled()
    autocast = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))

    def apply_head(rows: Tensor) -> Tensor:
        with autocast, torch.set_grad_enabled(has_gradients):
            return head(rows).float()

    logits = _Edge.apply(hidden, apply_head, vocab_size)
    logits.compute = functools.cache(functools.partial(apply_head, hidden))
    return logits


class _Edge(torch.autograd.Function):
    """Carries the gradient of what takes lazy logits without calling torch on them first: a custom `Function`."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, apply_head: Callable[[Tensor], Tensor], vocab_size: int) -> Tensor:
        ctx.rows, ctx.apply_head = hidden.detach(), apply_head
        shape = (*hidden.shape[:-1], vocab_size)
        return Tensor._make_wrapper_subclass(LazyLogits, shape, dtype=torch.float32, device=hidden.device)  # type: ignore[arg-type]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ctx.apply_head(rows := ctx.rows.detach().requires_grad_()).backward(grad)
        return rows.grad, None, None


class LazyLogits(Tensor):
    compute: Callable[[], Tensor]
    # FSDP and DDP look at every output.
    UNCOMPUTED = ("shape", "dtype", "device", "ndim", "size", "dim", "numel", "is_floating_point")
    UNCOMPUTED += ("requires_grad", "grad_fn", "register_hook", "_backward_hooks")  # type: ignore[assignment]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", None)
        if name not in cls.UNCOMPUTED:
            args, kwargs = tree_map_only(cls, lambda logits: logits.compute(), (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls.__torch_function__(func, types, args, kwargs)
