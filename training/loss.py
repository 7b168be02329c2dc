"""The loss of a long sequence, computed a few positions at a time. The logits of 4,096 tokens would take 2.7 GB."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..internals import peft
from ..internals.torch import make_wrapper_subclass, subclasses_ignored, tree_map_only

LOGITS_AT_A_TIME = 1 << 25
IGNORE_INDEX = -100  # transformers leaves the positions with this label out of the loss.

# FSDP and DDP use these on every output of a model, and none of them needs the values.
METADATA_ATTRIBUTES = frozenset(
    {"shape", "dtype", "device", "ndim", "size", "dim", "numel", "is_floating_point"}
    | {"requires_grad", "grad_fn", "register_hook", "_backward_hooks"}
)


def should_chunk_loss(hidden_states: Tensor, head: nn.Module, vocab_size: int) -> bool:
    """Tell whether the logits are too many to hold, and the head may be called in chunks and again later."""
    if hasattr(head, "unshard"):
        return False  # FSDP gathers this head by itself, so every rank must call it equally often.
    if peft.is_adapter_wrapper(head) and (peft.are_adapters_disabled(head) or not torch.is_grad_enabled()):
        return False  # Another adapter may be active by the time that the lazy logits are used.
    num_positions = hidden_states.shape[:-1].numel()
    return num_positions * vocab_size > LOGITS_AT_A_TIME


def chunked_loss(
    hidden_states: Tensor,
    labels: Tensor,
    head: nn.Module,
    loss_function: Callable[..., Tensor],
    vocab_size: int,
    max_positions: int | None = None,
    **kwargs: Any,
) -> Tensor:
    """Return the loss of `hidden_states [batch, tokens, hidden]` for `labels [batch, tokens]`.

    `loss_function` is transformers' own, and `kwargs` are its options. Positions without a label never reach the head.
    Each chunk's logits are dropped, and computed again in the backward pass. A budget may set `max_positions`.
    """
    ignore_index = kwargs.get("ignore_index", IGNORE_INDEX)
    targets = kwargs.pop("shift_labels", None)
    if targets is None:
        targets = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    positions_shape = hidden_states.shape[:-1]
    if targets.numel() != positions_shape.numel():
        raise ValueError(f"labels have the shape {list(targets.shape)}, and the logits {list(positions_shape)}")

    targets = targets.to(hidden_states.device).flatten()
    labelled_positions = (targets != ignore_index).nonzero().flatten()
    if kwargs.get("num_items_in_batch") is None:
        # Each chunk is then divided by the count of all the labels, so the chunks add up to the mean.
        kwargs["num_items_in_batch"] = len(labelled_positions)

    def loss_of_chunk(hidden_chunk: Tensor, target_chunk: Tensor) -> Tensor:
        return loss_function(head(hidden_chunk), None, vocab_size, shift_labels=target_chunk, **kwargs)

    chunk_size = max_positions or max(1, LOGITS_AT_A_TIME // vocab_size)
    hidden_chunks = hidden_states.flatten(0, -2)[labelled_positions].split(chunk_size)
    target_chunks = targets[labelled_positions].split(chunk_size)
    # A list of small tensors would lie between the freed logits in the heap, which then could not be used again.
    losses = hidden_states.new_empty(len(hidden_chunks), dtype=torch.float32)
    for index, (hidden_chunk, target_chunk) in enumerate(zip(hidden_chunks, target_chunks, strict=True)):
        losses[index] = checkpoint(loss_of_chunk, hidden_chunk, target_chunk, use_reentrant=False)
    return losses.sum()


def lazy_logits(hidden_states: Tensor, head: nn.Module, vocab_size: int, device: torch.device) -> Tensor:
    """Return float32 logits `[batch, tokens, vocab_size]` on a device. They are computed only if they are used."""
    # The head then runs in the modes of this call, and not in those of whatever uses the logits.
    device_type = hidden_states.device.type
    autocast = torch.autocast(
        device_type,
        dtype=torch.get_autocast_dtype(device_type),
        enabled=torch.is_autocast_enabled(device_type),
        cache_enabled=False,  # A cached weight would hide a change, and one that the probe cached has no gradient.
    )
    is_grad_enabled = torch.is_grad_enabled()

    # A copy of the head would cost as much as the logits. So a later change to it can only be noticed, not undone.
    probe = torch.randn(1, hidden_states.shape[-1], generator=torch.Generator().manual_seed(0), device="cpu")
    probe = probe.to(hidden_states)
    first_response = probe_head(head, probe, autocast)
    first_types = [type(weight) for weight in head.parameters()]

    def has_head_changed() -> bool:
        if [type(weight) for weight in head.parameters()] != first_types:
            return True  # FSDP shards the head again in the backward pass.
        return not torch.allclose(probe_head(head, probe, autocast), first_response, rtol=0, atol=0, equal_nan=True)

    def apply_head(inputs: Tensor) -> Tensor:
        if has_head_changed():
            raise RuntimeError(
                "The logits of a long input with labels are computed when they are first used, and the output head "
                "has changed since this call. Use them, or keep logits.detach(), before the backward pass"
            )
        with autocast, torch.set_grad_enabled(is_grad_enabled):
            return head(inputs).to(device, torch.float32)

    logits = DeferredHead.apply(hidden_states, apply_head, vocab_size, device)
    logits.compute = functools.cache(functools.partial(apply_head, hidden_states))
    return logits


@torch.no_grad()
def probe_head(head: nn.Module, probe: Tensor, autocast: torch.autocast) -> Tensor:
    """Return the head's output for one random vector, which shows a change to any of its weights, however made."""
    training_modules = [module for module in head.modules() if module.training]
    head.eval()  # This turns off an adapter's dropout.
    try:
        with autocast:
            return head(probe)
    finally:
        for module in training_modules:
            module.training = True


class LazyLogits(Tensor):
    """A tensor without memory. Any torch function that needs its values gets the result of `compute` in its place."""

    compute: Callable[[], Tensor]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if attribute_name(func) not in METADATA_ATTRIBUTES:
            args, kwargs = tree_map_only(cls, lambda logits: logits.compute(), (args, kwargs))
        with subclasses_ignored():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: object, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return cls.__torch_function__(func, types, args, kwargs)


def attribute_name(func: Callable[..., Any]) -> str | None:
    """Name what `__torch_function__` was called for. Reading a property arrives as its descriptor's `__get__`."""
    if func.__name__ == "__get__":
        descriptor = func.__self__  # type: ignore[attr-defined]
        return getattr(descriptor, "__name__", None)
    return func.__name__


class DeferredHead(torch.autograd.Function):
    """Makes `LazyLogits`, and ties them to the hidden states in autograd's graph.

    Most users of the logits get the computed tensor, which has a graph of its own. But a custom `Function` takes the
    lazy tensor itself as its input, and its gradient comes back through here.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden_states: Tensor, apply_head: Callable[[Tensor], Tensor], vocab_size: int, device: torch.device
    ) -> Tensor:
        ctx.hidden_states = hidden_states.detach()
        ctx.apply_head = apply_head
        shape = (*hidden_states.shape[:-1], vocab_size)
        return make_wrapper_subclass(LazyLogits, shape, dtype=torch.float32, device=device)

    @staticmethod
    def backward(ctx: Any, grad_logits: Tensor) -> tuple[Tensor | None, ...]:
        hidden_states = ctx.hidden_states.detach().requires_grad_()
        ctx.apply_head(hidden_states).backward(grad_logits)  # This also gives the head's weights their gradients.
        return hidden_states.grad, None, None, None
