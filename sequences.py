"""Which positions of a batch hold tokens, and where packed sequences start."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sequences:
    """Boolean `[batch, tokens]` marks. `real` is None without padding, and `starts` is None without packing.

    A row's first sequence has no start mark, since it goes on from whatever state the cache holds.
    """

    real: Tensor | None = None
    starts: Tensor | None = None

    @classmethod
    def read(
        cls, embeds: Tensor, seen: int, mask: Tensor | None, position_ids: Tensor | None, boundaries: Tensor | None
    ) -> "Sequences":
        """From the model's arguments. `seen` is the cache's length, and `boundaries` is `cu_seq_lens_q`."""
        batch, tokens, _ = embeds.shape
        real = None
        if mask is not None:
            if not isinstance(mask, Tensor) or mask.shape != (batch, seen + tokens):
                raise ValueError(
                    f"attention_mask must have the shape [{batch}, {seen + tokens}], for {seen} cached and {tokens} "
                    f"new tokens, not {list(getattr(mask, 'shape', ()))}. To pack sequences, restart position_ids at 0"
                )
            real = mask[:, seen:].to(embeds.device, torch.bool)
        starts = None
        if boundaries is not None:
            flat = torch.arange(batch * tokens, device=embeds.device)
            starts = torch.isin(flat, boundaries.to(flat)).view(batch, tokens)
        elif position_ids is not None and tokens > 1:
            starts = (position_ids.to(embeds.device) == 0).expand(batch, tokens)
        if starts is not None:
            present = torch.ones_like(starts) if real is None else real
            starts = starts & present & (present.cumsum(1) > 1)
        return cls(
            None if real is None or real.all() else real, starts if starts is not None and starts.any() else None
        )
