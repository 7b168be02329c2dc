"""From the last hidden states to the logits and the loss, a few positions at a time if the budget asks for that.

Here `model` is a model with a head.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..checkpoint.memory_report import matrix_on_disk
from ..internals.torch import is_being_traced
from ..network.linear import Linear, PackedLinear
from ..offload.budget import FLOAT32_BYTES
from ..training.loss import LOGITS_AT_A_TIME, chunked_loss, lazy_logits, should_chunk_loss
from .chunks import can_cut

ADAPTER_COPIES = 3  # An adapter on the head makes about this many tensors of the logits' size beside the result.


def input_device(input_ids: Tensor | None, inputs_embeds: Tensor | None) -> torch.device:
    """Return where Trainer expects a call's results, though the head may be on the last of several devices."""
    ids_or_embeds = inputs_embeds if input_ids is None else input_ids
    assert ids_or_embeds is not None
    return ids_or_embeds.device


def count_logits_bytes(model: PreTrainedModel, ids_or_embeds: Tensor | None, logits_to_keep: int | Tensor) -> int:
    """Return the bytes that a call's logits will take, or 0 if the budget need not or cannot know."""
    if ids_or_embeds is None or ids_or_embeds.ndim < 2 or is_being_traced() or ids_or_embeds.shape[1] == 1:
        return 0
    activations = model.base_model.runtime.host_memory.activations
    if activations is None:
        return 0
    rows, tokens = ids_or_embeds.shape[:2]
    kept_positions = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
    num_kept = torch.empty(tokens, device=ids_or_embeds.device)[kept_positions].numel()
    return rows * num_kept * activations.per_logits


def compute_logits(model: PreTrainedModel, hidden_states: Tensor) -> Tensor:
    """Map `[batch, tokens, hidden]` to `[batch, tokens, vocab_size]`."""
    head = model.get_output_embeddings()
    chunk_size = positions_at_a_time(model, hidden_states, for_loss=False)
    if chunk_size is None:
        return head(hidden_states)

    positions = hidden_states.flatten(0, -2)
    logits = None
    for start in range(0, len(positions), chunk_size):
        part = head(positions[start : start + chunk_size])
        if logits is None:  # The first part tells the dtype, which autocast may have changed.
            logits = part.new_empty(len(positions), part.shape[-1])
        logits[start : start + chunk_size] = part
        del part  # The next one would otherwise need room beside it.
    assert logits is not None
    return logits.unflatten(0, hidden_states.shape[:-1])


def compute_loss(
    model: PreTrainedModel, hidden_states: Tensor, labels: Tensor, device: torch.device, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Return the loss and the logits on a device. `options` are those of transformers' loss function."""
    head = model.get_output_embeddings()
    vocab_size = model.config.get_text_config().vocab_size
    has_lazy_logits = should_chunk_loss(hidden_states, head, vocab_size)
    chunk_size = positions_at_a_time(model, hidden_states, for_loss=True)
    if chunk_size is None and not has_lazy_logits:
        logits = head(hidden_states)
        loss = model.loss_function(logits, labels, logits.shape[-1], **options)
        return loss.to(device), logits.to(device)

    loss = chunked_loss(hidden_states, labels, head, model.loss_function, vocab_size, chunk_size, **options).to(device)
    if has_lazy_logits:
        return loss, lazy_logits(hidden_states, head, vocab_size, device)
    return loss, compute_logits(model, hidden_states).to(device)


def positions_at_a_time(model: PreTrainedModel, hidden_states: Tensor, for_loss: bool) -> int | None:
    """Return the number of positions that the budget lets the head take at once, or None if it sets no limit."""
    if hidden_states.shape[-2] == 1 or not hidden_states.is_cpu or torch.is_grad_enabled() or is_being_traced():
        return None
    memory = model.base_model.runtime.host_memory
    if memory.activations is None:
        return None
    head = model.get_output_embeddings()
    vocab_size = model.config.get_text_config().vocab_size
    per_logits = memory.activations.per_logits
    num_positions = hidden_states.shape[:-1].numel()
    per_position = temporary_bytes(head, hidden_states.shape[-1], per_logits)
    if for_loss:  # The loss makes a float32 copy of the logits, and their log-softmax.
        per_position += per_logits + 2 * FLOAT32_BYTES * vocab_size
        if should_chunk_loss(hidden_states, head, vocab_size):
            num_positions = LOGITS_AT_A_TIME // vocab_size

    wanted = num_positions * per_position
    granted = memory.reserve_for_head(wanted, hidden_states.nbytes)
    if granted == wanted or not can_cut(model.base_model, head):
        return None
    return max(1, granted // (per_position + per_logits))


def temporary_bytes(head: nn.Module, hidden_size: int, per_logits: int) -> int:
    """Estimate what the head takes for one position, beside its logits."""
    input_copy = hidden_size * FLOAT32_BYTES
    if not isinstance(head, Linear | PackedLinear):
        return input_copy + ADAPTER_COPIES * per_logits
    matrix = matrix_on_disk(head)
    if matrix is None:
        return input_copy
    return input_copy + 2 * per_logits // len(matrix.blocks)  # The products of two slabs are alive at once.
