"""Which positions of a batch hold tokens, and where packed sequences start."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sequences:
    """Boolean `[batch, tokens]` marks. `real` is None without padding, and `starts` is None without packing.

    A row's first sequence has no start mark, since it goes on from whatever state the cache holds.
    For attention, `real_keys` is `real` with the cached tokens before it, and `first_keys` each token's last start.
    A static step, whose shapes do not depend on the cache's length, has that length on the device as `position [1]`.
    """

    real: Tensor | None = None
    starts: Tensor | None = None
    real_keys: Tensor | None = None
    first_keys: Tensor | None = None
    position: Tensor | None = None

    def to(self, device: torch.device, is_card: bool) -> "Sequences":
        marks = (self.real, self.starts, self.real_keys, self.first_keys, self.position if is_card else None)
        return Sequences(*(None if x is None else x.to(device) for x in marks))

    @classmethod
    def static(cls, embeds: Tensor, seen: int, mask: Tensor | None) -> "Sequences":
        """For one token in each row. It reads no value, since that would wait for the device."""
        position = torch.full((1,), seen, device=embeds.device)
        if mask is None:
            return cls(position=position)
        check_mask(mask, embeds, seen)
        real_keys = mask.to(embeds.device, torch.bool)
        return cls(real_keys[:, -1:], None, real_keys, None, position)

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
            check_mask(mask, embeds, seen)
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


def check_mask(mask: object, embeds: Tensor, seen: int) -> None:
    batch, tokens, _ = embeds.shape
    if not isinstance(mask, Tensor) or mask.shape != (batch, seen + tokens):
        raise ValueError(
            f"attention_mask must have the shape [{batch}, {seen + tokens}], for {seen} cached and {tokens} "
            f"new tokens, not {list(getattr(mask, 'shape', ()))}. To pack sequences, restart position_ids at 0"
        )


def widened(real_keys: Tensor | None, capacity: int) -> Tensor | None:
    """For a static step, to the length of a buffer of latents."""
    return None if real_keys is None else torch.nn.functional.pad(real_keys, (0, capacity - real_keys.shape[1]))
