"""What the layers of one forward pass share: which positions hold tokens, where sequences start, and the cache."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..cache.model_cache import CacheGroup, KimiK3Cache
from ..cache.static_step import StaticStep


@dataclass(frozen=True)
class Sequences:
    """How sequences lie in a batch. A field is None where it would say nothing, as `token_mask` without padding.

    Attributes:
        token_mask: `[batch, tokens]`, false at padding.
        starts: `[batch, tokens]`, true where a packed sequence starts. A row's first sequence is not flagged,
            since it goes on from whatever state the cache holds.
        key_mask: `[batch, cached + tokens]`, which is `token_mask` with the cached tokens before it.
        first_keys: `[batch, tokens]`, the position at which each token's packed sequence starts.
        is_static: Each sequence has one new token, on a GPU, and nothing in the pass may wait for a mask's values.
    """

    token_mask: Tensor | None = None
    starts: Tensor | None = None
    key_mask: Tensor | None = None
    first_keys: Tensor | None = None
    is_static: bool = False

    @classmethod
    def from_arguments(
        cls,
        hidden_states: Tensor,
        num_cached: int,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        cu_seq_lens: Tensor | None,
    ) -> "Sequences":
        """Read the model's arguments. Packed sequences are given by `cu_seq_lens`, or else by `position_ids`."""
        token_mask = None
        key_mask = None
        if attention_mask is not None:
            check_mask(attention_mask, hidden_states, num_cached)
            if not attention_mask.all():
                key_mask = attention_mask.to(hidden_states.device, torch.bool).contiguous()
                if not key_mask[:, num_cached:].all():
                    token_mask = key_mask[:, num_cached:]

        starts = find_starts(hidden_states, token_mask, position_ids, cu_seq_lens)
        if starts is None:
            return cls(token_mask=token_mask, key_mask=key_mask)
        positions = torch.arange(starts.shape[1], device=starts.device)
        return cls(token_mask, starts, key_mask, first_keys=(starts * positions).cummax(1).values)

    @classmethod
    def for_static_step(cls, hidden_states: Tensor, num_cached: int, attention_mask: Tensor | None) -> "Sequences":
        """Describe one token for each sequence. This reads no tensor's value, since that would wait for the GPU."""
        if attention_mask is None:
            return cls(is_static=True)
        check_mask(attention_mask, hidden_states, num_cached)
        key_mask = attention_mask.to(hidden_states.device, torch.bool)
        return cls(token_mask=key_mask[:, -1:], key_mask=key_mask, is_static=True)

    def to(self, device: torch.device) -> "Sequences":
        """Move to a layer's device. On the CPU, a static step becomes an ordinary one."""
        tensors = self.token_mask, self.starts, self.key_mask, self.first_keys
        token_mask, starts, key_mask, first_keys = (None if tensor is None else tensor.to(device) for tensor in tensors)
        return Sequences(token_mask, starts, key_mask, first_keys, self.is_static and device.type == "cuda")

    def last_first_keys(self, num_queries: int) -> Tensor | None:
        """Return `first_keys` for the pass's last tokens."""
        return None if self.first_keys is None else self.first_keys[:, -num_queries:]

    def within(self, span: slice) -> "Sequences":
        """Keep what KDA needs for some of the tokens of a pass with a cache, which is never packed."""
        return self if self.token_mask is None else Sequences(token_mask=self.token_mask[:, span])

    def part(self, rows: slice, span: slice, keys: slice) -> "Sequences":
        """Describe a pass over some of the rows and tokens, which sees only `keys` of the positions in `key_mask`.

        `span` must hold whole packed sequences, or lie within the one that `keys` starts with.
        """
        token_mask = None if self.token_mask is None else self.token_mask[rows, span].contiguous()
        key_mask = None if self.key_mask is None else self.key_mask[rows, keys].contiguous()
        if self.starts is None or self.first_keys is None or not self.starts[rows, span][:, 1:].any():
            return Sequences(token_mask=token_mask, key_mask=key_mask)
        starts = self.starts[rows, span].clone()
        starts[:, 0] = False
        return Sequences(token_mask, starts, key_mask, first_keys=self.first_keys[rows, span] - keys.start)


@dataclass(frozen=True)
class PassContext:
    """The argument that every decoder layer of a pass gets."""

    sequences: Sequences
    cache: KimiK3Cache | CacheGroup | None
    step: StaticStep | None = None  # The runtime sets this for a static step, and runs that with its `as_group`.
    # A layer calls this with its attention weights and its routing, as keywords, if the caller wants any of them.
    report: Callable[..., None] | None = None

    def to(self, device: torch.device) -> "PassContext":
        """Move to a layer's device. The cache's layers are each on their own device already."""
        return PassContext(self.sequences.to(device), self.cache, report=self.report)


def find_starts(
    hidden_states: Tensor, token_mask: Tensor | None, position_ids: Tensor | None, cu_seq_lens: Tensor | None
) -> Tensor | None:
    """Return `Sequences.starts`, or None if no row holds more than one sequence."""
    batch, tokens, _ = hidden_states.shape
    if cu_seq_lens is not None:
        flat_positions = torch.arange(batch * tokens, device=hidden_states.device)
        starts = torch.isin(flat_positions, cu_seq_lens.to(flat_positions)).view(batch, tokens)
    elif position_ids is not None and tokens > 1:
        starts = (position_ids.to(hidden_states.device) == 0).expand(batch, tokens)
    else:
        return None
    is_token = torch.ones_like(starts) if token_mask is None else token_mask
    starts = starts & is_token & (is_token.cumsum(1) > 1)
    return starts if starts.any() else None


def check_mask(attention_mask: object, hidden_states: Tensor, num_cached: int) -> None:
    batch, tokens, _ = hidden_states.shape
    if not isinstance(attention_mask, Tensor) or attention_mask.shape != (batch, num_cached + tokens):
        found = list(getattr(attention_mask, "shape", ()))
        raise ValueError(
            f"attention_mask must have the shape [{batch}, {num_cached + tokens}], for {num_cached} cached and "
            f"{tokens} new tokens, not {found}. To pack sequences, restart position_ids at 0"
        )
