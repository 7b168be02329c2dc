"""Which positions of a batch hold tokens, and where packed sequences start."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sequences:
    """Boolean `[batch, tokens]` marks. `real` is None without padding, and `starts` is None without packing.

    A row's first sequence has no start mark, since it goes on from whatever state the cache holds.
    For attention, `real_keys` is `real` with the cached tokens before it, and `first_keys` each token's last start.
    """

    real: Tensor | None = None
    starts: Tensor | None = None
    real_keys: Tensor | None = None
    first_keys: Tensor | None = None

    def within(self, span: slice) -> "Sequences":
        """For KDA, in a pass with a cache."""
        return self if self.real is None else Sequences(self.real[:, span])

    @classmethod
    def read(
        cls, embeds: Tensor, seen: int, mask: Tensor | None, position_ids: Tensor | None, boundaries: Tensor | None
    ) -> "Sequences":
        """From the model's arguments. `seen` is the cache's length, and `boundaries` is `cu_seq_lens_q`."""
        batch, tokens, _ = embeds.shape
        real = real_keys = first_keys = None
        if mask is not None:
            if not isinstance(mask, Tensor) or mask.shape != (batch, seen + tokens):
                raise ValueError(
                    f"attention_mask must have the shape [{batch}, {seen + tokens}], for {seen} cached and {tokens} "
                    f"new tokens, not {list(getattr(mask, 'shape', ()))}. To pack sequences, restart position_ids at 0"
                )
            if not mask.all():
                real_keys = mask.to(embeds.device, torch.bool).contiguous()
                real = None if real_keys[:, seen:].all() else real_keys[:, seen:]
        starts = None
        if boundaries is not None:
            flat = torch.arange(batch * tokens, device=embeds.device)
            starts = torch.isin(flat, boundaries.to(flat)).view(batch, tokens)
        elif position_ids is not None and tokens > 1:
            starts = (position_ids.to(embeds.device) == 0).expand(batch, tokens)
        if starts is not None:
            present = torch.ones_like(starts) if real is None else real
            starts = starts & present & (present.cumsum(1) > 1)
            if starts.any():
                first_keys = (starts * torch.arange(tokens, device=embeds.device)).cummax(1).values
        return cls(real, None if first_keys is None else starts, real_keys, first_keys)
