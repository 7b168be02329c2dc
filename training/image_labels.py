"""Keeping an image's placeholders out of the loss. They stand for its features, and the model never writes them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .loss import IGNORE_INDEX


def without_placeholders(labels: Tensor, placeholder_id: int) -> Tensor:
    return labels.masked_fill(labels == placeholder_id, IGNORE_INDEX)


def refuse_counted_placeholders(arguments: Mapping[str, Any], placeholder_id: int) -> None:
    """Raise if a call's placeholders have labels, and its caller has counted those for the mean.

    Trainer counts the labels of several batches and ranks, and TRL also computes the loss itself. Masking the labels
    now would leave the loss divided by too large a number.
    """
    is_counted = arguments.get("num_items_in_batch") is not None or arguments.get("fused_lm_head")
    if not is_counted or arguments.get("pixel_values") is None:
        return
    labels = arguments.get("shift_labels")
    if labels is None:
        labels = arguments.get("labels")
    if labels is not None and (labels == placeholder_id).any():
        raise ValueError(
            f"The labels hold image placeholders (id {placeholder_id}), which must carry no loss. With TRL, use "
            f"assistant_only_loss=True, or prompts and completions. In a collator, set their labels to {IGNORE_INDEX}"
        )
