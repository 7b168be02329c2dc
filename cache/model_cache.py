"""The state between calls: a layer object for each layer, and the tokens that they have seen."""

import copy
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache

from ..configuration_kimi_k3 import KDA, KimiK3TextConfig
from ..ops.dispatch import Ops
from .cache_file import read_snapshot, write_snapshot
from .layers import MIN_GROWTH, Journal, KDALayer, KDAState, LatentLayer, LayerGroup, copy_to_host
from .snapshots import PADDING, UNKNOWN, Snapshot


class KimiK3Cache(Cache):
    """One `KDALayer` or `LatentLayer` for each layer of the model."""

    layers: list[Any]

    def __init__(self, config: Any) -> None:
        self.set_up(config.get_text_config().layer_types)

    def set_up(self, kinds: Sequence[str]) -> None:
        Cache.__init__(self, layers=[KDALayer() if kind == KDA else LatentLayer() for kind in kinds])
        self.kinds, self.ops = list(kinds), Ops()
        self.reset()

    def reset(self) -> None:
        super().reset()
        self.noted = torch.empty(0, 0, dtype=torch.long, device="cpu")
        self.is_padded = self.holds_beams = self.is_draft = False
        self.recorded_from: int | None = None  # the length that `crop` can go back to
        self.needs_devices = False  # a snapshot has left all its tensors on the host

    def kda_layers(self) -> dict[int, KDALayer]:
        return {index: self.layers[index] for index, kind in enumerate(self.kinds) if kind == KDA}

    def mla_layers(self) -> dict[int, LatentLayer]:
        return {index: self.layers[index] for index, kind in enumerate(self.kinds) if kind != KDA}

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.layers[layer_idx].length

    @property
    def rows(self) -> int:
        return len(self.layers[0].tensors()[0]) if self.get_seq_length() else 0

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for layer in self.layers for tensor in layer.tensors())

    @property
    def tokens(self) -> Tensor:
        """`[rows, length]`: ids, and below 0 the marks of `snapshots` for what has none."""
        if missing := self.get_seq_length() - self.noted.shape[1]:
            return F.pad(self.noted.reshape(self.rows, self.noted.shape[1]), (0, missing), value=UNKNOWN)
        return self.noted

    @property
    def attention_mask(self) -> Tensor:
        return (self.tokens != PADDING).long()

    def append_tokens(self, tokens: Tensor, real: Tensor | None) -> None:
        """Name the last tokens that the layers have seen."""
        if real is not None:
            tokens, self.is_padded = tokens.masked_fill(~real.to(tokens.device), PADDING), True
        earlier = self.get_seq_length() - tokens.shape[1]
        before = self.noted if self.noted.shape == (len(tokens), earlier) else self.tokens[:, :earlier]
        self.noted = torch.cat([before.to(tokens.device), tokens], dim=1)

    def check(self) -> None:
        if any(layer.is_changing or layer.length != self.layers[0].length for layer in self.layers):
            raise ValueError(
                "This cache is half updated, by a call that was interrupted. Start again from an empty one"
            )

    def reserve(self, tokens: int) -> None:
        """Let the latents' next growth leave room for a reply of this length, so that decoding does not move them."""
        for layer in self.mla_layers().values():
            layer.min_growth = max(MIN_GROWTH, tokens)

    # Rows

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> None:
        self.noted = change(self.tokens) if self.rows else self.noted
        for layer in self.layers:
            layer.map_tensors(change)
        self.restart_recording()

    def batch_select_indices(self, indices: Tensor | Sequence[int]) -> None:
        self.map_rows(lambda rows: rows[torch.as_tensor(indices, device=rows.device)])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.map_rows(lambda rows: rows.repeat_interleave(repeats, dim=0))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def select(self, rows: Tensor | Sequence[int]) -> "KimiK3Cache":
        """A new cache with copies of these rows."""
        self.check()
        twin = object.__new__(type(self))
        twin.__dict__ = vars(self) | {"layers": [copy.copy(layer) for layer in self.layers]}
        twin.batch_select_indices(rows)
        return twin

    def branch(self) -> "KimiK3Cache":
        """A copy. Either goes on without changing the other."""
        return self.select(range(self.rows))

    __copy__ = branch

    def join(self, *others: "KimiK3Cache") -> "KimiK3Cache":
        """A new cache with the rows of all these, padded on the left as its `attention_mask` shows."""
        caches = self, *others
        for cache in caches:
            cache.check()
            if not cache.rows or [x.layout()[0][0][1:] for x in cache.layers] != [
                x.layout()[0][0][1:] for x in self.layers
            ]:
                raise ValueError("Only caches that hold tokens, and come from the same model, can be joined")
        length, joined = max(cache.get_seq_length() for cache in caches), self.select([0])
        gaps = [length - cache.get_seq_length() for cache in caches]
        for index, layer in enumerate(joined.layers):
            parts, layer.length = [cache.layers[index] for cache in caches], length
            if self.kinds[index] == KDA:
                layer.state = KDAState(*map(torch.cat, zip(*(part.state for part in parts), strict=True)))
            else:
                layer.buffer = torch.cat([F.pad(x.keys, (0, 0, gap, 0)) for x, gap in zip(parts, gaps, strict=True)])
                layer.advance(0)
        tokens = [F.pad(cache.tokens.cpu(), (gap, 0), value=PADDING) for cache, gap in zip(caches, gaps, strict=True)]
        joined.noted, joined.is_padded = torch.cat(tokens), any(gaps) or any(cache.is_padded for cache in caches)
        joined.restart_recording()
        return joined

    # Snapshots

    def mark(self, lengths: Iterable[int]) -> None:
        """Keep KDA's state when it passes these lengths, in mid-pass too, for `snapshot`. Other marks are dropped."""
        lengths = list(lengths)
        for layer in self.kda_layers().values():
            layer.marked_states = {length: layer.marked_states.get(length) for length in lengths}
            layer.copy_if_marked()

    @property
    def marks(self) -> list[int]:
        return next((sorted(layer.marked_states) for layer in self.layers if hasattr(layer, "marked_states")), [])

    @property
    def awaits_marks(self) -> bool:
        return any(mark > self.get_seq_length() for mark in self.marks)

    def snapshot(self, length: int | None = None, earlier: Snapshot | None = None) -> Snapshot:
        """Of all tokens, or of a marked number. It shares the latents of `earlier`, a snapshot of its first tokens."""
        self.check()
        kda, now = self.kda_layers(), self.get_seq_length()
        length = now if length is None else length
        if not now:
            raise ValueError("This cache is empty")
        if length == now:
            states = {
                index: layer.marked_states.get(now) or layer.state.map(copy_to_host) for index, layer in kda.items()
            }
        elif 0 < length < now and all(layer.marked_states.get(length) for layer in kda.values()):
            states = {index: layer.marked_states[length] for index, layer in kda.items()}
        else:
            raise ValueError(f"This cache holds {now} tokens, and its state after {length} was not marked beforehand")
        start, shared = (0, ()) if earlier is None else (earlier.length, earlier.latents)
        own = {index: copy_to_host(x.keys[:, :, start:length]) for index, x in self.mla_layers().items()}
        return Snapshot(copy_to_host(self.tokens[:, :length]), states, (*shared, own))

    def restore(self, snapshot: Snapshot) -> None:
        """Go back, or forward, to a snapshot, which stays as it is."""
        if (snapshot.states.keys(), snapshot.latents[0].keys()) != (self.kda_layers().keys(), self.mla_layers().keys()):
            raise ValueError("This snapshot is of a model with other layers")
        self.reset()
        for index, layer in enumerate(self.layers):
            layer.length = snapshot.length
            if index in snapshot.states:
                layer.state = snapshot.states[index].map(Tensor.clone)
            else:
                layer.buffer = snapshot.joined(index)
                layer.advance(0)
        self.noted, self.is_padded, self.needs_devices = snapshot.tokens, bool((snapshot.tokens == PADDING).any()), True

    def move_to(self, devices: Sequence[torch.device]) -> None:
        marks, self.needs_devices = self.marks, False
        for layer, device in zip(self.layers, devices, strict=True):
            layer.map_tensors(lambda tensor, device=device: tensor.to(device))
        self.mark(marks)

    def save(self, path: str | os.PathLike[str], model: Any) -> None:
        """Write a safetensors file. `model` is the one that filled this cache, with the same adapters active."""
        write_snapshot(self.snapshot(), path, model)

    @classmethod
    def load(cls, path: str | os.PathLike[str], model: Any) -> "KimiK3Cache":
        """Raises ValueError for a damaged file, and for one from other weights, adapters or another dtype."""
        cache = cls(model.config)
        cache.restore(read_snapshot(path, model))
        return cache

    # Rolling back

    def activate_past_recording(self, **kwargs: Any) -> None:
        """From here on, note what `crop` needs: 20 MB a token for the full model, until the next `crop`."""
        self.recorded_from = self.get_seq_length()
        for layer in self.kda_layers().values():
            layer.journal = Journal()

    def restart_recording(self) -> None:
        if self.is_croppable:
            self.activate_past_recording()

    def stop_recording(self) -> None:
        self.recorded_from = None
        for layer in self.kda_layers().values():
            layer.journal = None

    @property
    def is_croppable(self) -> bool:
        return self.recorded_from is not None

    def crop(self, tokens_to_remove: int) -> None:
        """Take back `-tokens_to_remove` tokens, of those since recording began or since the last call."""
        self.check()
        count, length = -int(tokens_to_remove), self.get_seq_length()
        recorded = 0 if self.recorded_from is None else length - self.recorded_from
        if count > recorded and self.is_draft:  # `generate` then feeds a drafting model its whole prompt again
            return self.reset()
        if not 0 <= count <= recorded:
            raise ValueError(
                f"crop({-count}) cannot be done: it takes minus the number of tokens to remove, and KDA's state can be "
                f"rolled back only by the {recorded} that are recorded. Call activate_past_recording() before them"
            )
        self.noted = self.tokens[:, : length - count]
        for layer in self.layers:
            layer.take_back(count, self.ops)
        self.recorded_from = None if self.recorded_from is None else length - count


class CacheGroup:
    """Caches of one row each, which go through a pass together: its only row holds `counts` new tokens for each.

    So sequences of any lengths share each read of the weights, and nothing is padded or copied.
    """

    def __init__(self, caches: Sequence[KimiK3Cache], counts: Sequence[int]) -> None:
        if len(set(map(id, caches))) != len(counts) or min(counts) < 1:
            raise ValueError("A group needs distinct caches, and one or more tokens for each")
        if any(cache.rows > 1 or (cache.is_padded and PADDING in cache.tokens) for cache in caches):
            raise ValueError("The caches of a group must have one row each, with no padding")
        self.caches, self.counts = caches, counts
        self.layers = [LayerGroup(layers, counts) for layers in zip(*(x.layers for x in caches), strict=True)]

    def append_tokens(self, tokens: Tensor, real: Tensor | None) -> None:
        for cache, own in zip(self.caches, tokens.split(list(self.counts), dim=1), strict=True):
            cache.append_tokens(own, None)


def caches_in(cache: Any) -> Sequence[KimiK3Cache]:
    return getattr(cache, "caches", (cache,))


def check_cache(cache: Any, config: KimiK3TextConfig) -> None:
    """Raise unless this model can go on from the cache. The empty `DynamicCache` of a general script becomes ours."""
    if type(cache) is DynamicCache and not any(getattr(layer, "is_initialized", False) for layer in cache.layers):
        cache.__class__ = KimiK3Cache
        cache.set_up(config.layer_types)
    # The package and the remote code each have a class of that name.
    if getattr(cache, "kinds", None) != config.layer_types:
        raise ValueError(f"Kimi-K3 needs a KimiK3Cache made for its own config, not this {type(cache).__name__}")
    cache.check()
