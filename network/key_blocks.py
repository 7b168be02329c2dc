"""Attention over a long context, whose latents are expanded a block at a time, so that its memory does not grow."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.dispatch import Ops
from ..ops.reference_dsa import NO_PICK, picked_keys
from ..ops.reference_mla import KEY_BLOCK, RunningAttention, add_keys, join_keys, slabs_of
from .sequences import Sequences


class Expanded(NamedTuple):
    """Each head's own key and value, `[batch, keys, heads, ...]`, and the part of the keys that all heads share."""

    own_key: Tensor
    shared_key: Tensor
    value: Tensor

    def whole_key(self) -> Tensor:
        return join_keys(self.own_key, self.shared_key)


class KeyBlocks(NamedTuple):
    """One layer's attention in blocks, without gradients. `expand` takes some latents `[batch, keys, channels]`."""

    ops: Ops
    expand: Callable[[Tensor], Expanded]
    value_dim: int
    scale: float

    def attend(self, query: Tensor, latents: Tensor, sequences: Sequences) -> Tensor:
        """Attend from the last positions of `latents` to all the keys that they see."""
        num_queries = query.shape[1]
        num_keys = latents.shape[1]
        all_first_keys = sequences.last_first_keys(num_queries)
        running = RunningAttention.empty(query, self.value_dim)
        for keys in blocks_of(num_keys, num_queries):
            key_mask = None if sequences.key_mask is None else sequences.key_mask[:, keys]
            first_keys = None if all_first_keys is None else all_first_keys - keys.start
            first_query = num_keys - num_queries - keys.start
            # No name holds on to the block, so the next one can take its memory.
            self.ops.attend_to_block(
                query, *self.expand(latents[:, keys]), running, key_mask, first_keys, first_query, self.scale
            )
        return running.output.to(query.dtype)

    def attend_to_expanded_picks(self, query: Tensor, latents: Tensor, picks: Tensor) -> Tensor:
        """Attend to each query's picks. Only the latents that some query has picked are expanded."""
        positions = picks[picks != NO_PICK].unique()
        picks = torch.searchsorted(positions, picks).masked_fill(picks == NO_PICK, NO_PICK)
        running = RunningAttention.empty(query, self.value_dim)
        for keys in blocks_of(len(positions), query.shape[1]):
            expanded = self.expand(latents[:, positions[keys]])
            add_keys(running, query, expanded.whole_key(), expanded.value, picked_keys(picks, keys), self.scale)
        return running.output.to(query.dtype)


def blocks_of(num_keys: int, num_queries: int) -> list[slice]:
    """Each block reads the queries and their outputs again, so a long chunk takes blocks as long as itself."""
    return slabs_of(num_keys, max(KEY_BLOCK, num_queries))
