"""The model's state between calls: an object for each layer, and the tokens that the layers have seen."""

import contextlib
import copy
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import Cache, DynamicCache

from ..configuration_kimi_k3 import KDA, KimiK3TextConfig
from ..offload.budget import cached_channels
from ..ops.dispatch import Ops
from .cache_file import read_snapshot, write_snapshot
from .layers import MIN_GROWTH, Journal, KDALayer, KDAState, LatentLayer, LayerGroup, TensorChange, copy_to_host
from .snapshots import PADDING_ID, UNKNOWN_ID, Snapshot


class KimiK3Cache(Cache):
    """One `KDALayer` or `LatentLayer` for each layer of the model. A row is one sequence of the batch.

    KDA's state sums up all the tokens so far, and cannot be cut back to fewer. So going back needs preparation: `mark`
    a length to take a `snapshot` of it later, or call `activate_past_recording` to `crop` later.
    """

    layers: list[Any]  # Each attention module knows which of the two classes its own index holds.
    is_spoiled = False  # An error or Ctrl-C has cut a change short.
    max_cache_len = -1  # It has no limit. PEFT's prefix tuning reads this before `check_cache` can refuse it.

    def __init__(self, config: PreTrainedConfig) -> None:
        self.initialize(config.get_text_config().layer_types)

    def initialize(self, layer_types: Sequence[str]) -> None:
        """Do the constructor's work, which `check_cache` also does to an empty `DynamicCache`."""
        Cache.__init__(self, layers=[KDALayer() if kind == KDA else LatentLayer() for kind in layer_types])
        self.layer_kinds = list(layer_types)
        self.ops = Ops()  # Each pass sets this to the model's own, for `crop` to compute with.
        self.reset()

    def reset(self) -> None:
        self.is_spoiled = True
        super().reset()
        # These lag behind the layers during a pass, and after one under torch.compile. `tokens` fills the gap.
        self.known_tokens = torch.empty(0, 0, dtype=torch.long, device="cpu")
        self.is_padded = False
        self.holds_beams = False  # The rows are the last beams of a search, and not the sequences that it returned.
        self.is_draft = False  # The cache belongs to the assistant model in assisted decoding.
        self.recording_start: int | None = None  # `crop` can go back as far as this length.
        self.needs_devices = False  # `restore` has left all the tensors on the host.
        self.is_spoiled = False

    def kda_layers(self) -> dict[int, KDALayer]:
        return {layer_idx: self.layers[layer_idx] for layer_idx, kind in enumerate(self.layer_kinds) if kind == KDA}

    def mla_layers(self) -> dict[int, LatentLayer]:
        return {layer_idx: self.layers[layer_idx] for layer_idx, kind in enumerate(self.layer_kinds) if kind != KDA}

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.layers[layer_idx].length

    @property
    def rows(self) -> int:
        """The batch size, or 0 while the cache is empty."""
        if not self.get_seq_length():
            return 0
        return len(self.layers[0].tensors()[0])

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for layer in self.layers for tensor in layer.tensors())

    @property
    def tokens(self) -> Tensor:
        """The token ids `[rows, length]`. A position without one has `PADDING_ID`, `UNKNOWN_ID` or an image's hash."""
        num_known = self.known_tokens.shape[1]
        num_unknown = self.get_seq_length() - num_known
        if not num_unknown:
            return self.known_tokens
        known_tokens = self.known_tokens.reshape(self.rows, num_known)  # At first it has no rows.
        return F.pad(known_tokens, (0, num_unknown), value=UNKNOWN_ID)

    @property
    def attention_mask(self) -> Tensor:
        """A mask `[rows, length]` that is 0 at padding and 1 elsewhere."""
        return (self.tokens != PADDING_ID).long()

    def append_tokens(self, tokens: Tensor, token_mask: Tensor | None) -> None:
        """Store the ids `[rows, tokens]` that the layers have just seen. `token_mask` is false at padding."""
        if token_mask is not None:
            tokens = tokens.masked_fill(~token_mask.to(tokens.device), PADDING_ID)
            self.is_padded = True
        rows, num_new = tokens.shape
        num_earlier = self.get_seq_length() - num_new
        earlier = self.known_tokens
        if earlier.shape != (rows, num_earlier):
            earlier = self.tokens[:, :num_earlier]
        self.known_tokens = torch.cat([earlier.to(tokens.device), tokens], dim=1)

    def check(self) -> None:
        """Raise if a call failed or was interrupted after it had changed the cache."""
        length = self.get_seq_length()
        for layer in self.layers:
            if self.is_spoiled or layer.is_changing or layer.length != length:
                raise ValueError(
                    "This cache is half updated, by a call that failed or was interrupted. "
                    "Reset it, restore a snapshot, or use a new one"
                )

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Have `check` refuse the cache from now on, unless the change gets to its end."""
        was_spoiled = self.is_spoiled
        self.is_spoiled = True
        yield
        self.is_spoiled = was_spoiled

    def reserve(self, num_tokens: int) -> None:
        """Let the latents' next growth leave room for a reply of this length, so that decoding does not move them."""
        for layer in self.mla_layers().values():
            layer.min_growth = max(MIN_GROWTH, num_tokens)

    # Choosing and joining rows

    def map_rows(self, change: TensorChange) -> None:
        """Apply a function of the batch dimension to every tensor. The marks are dropped."""
        self.check()
        tokens = change(self.tokens) if self.rows else self.known_tokens  # A bad index fails here, and spoils nothing.
        with self.changing():
            self.known_tokens = tokens
            for layer in self.layers:
                layer.map_tensors(change)
            self.restart_recording()

    def batch_select_indices(self, indices: Tensor | Sequence[int]) -> None:
        self.map_rows(lambda tensor: tensor[torch.as_tensor(indices, device=tensor.device)])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.map_rows(lambda tensor: tensor.repeat_interleave(repeats, dim=0))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def select(self, rows: Tensor | Sequence[int]) -> "KimiK3Cache":
        """Return a new cache with copies of these rows."""
        self.check()
        selected = object.__new__(type(self))  # `copy.copy` would come back here, through `__copy__`.
        selected.__dict__ = dict(vars(self))
        selected.layers = [copy.copy(layer) for layer in self.layers]
        selected.batch_select_indices(rows)  # Indexing copies the tensors.
        return selected

    def branch(self) -> "KimiK3Cache":
        """Return a copy. Either cache can go on without changing the other."""
        return self.select(range(self.rows))

    __copy__ = branch

    def join(self, *others: "KimiK3Cache") -> "KimiK3Cache":
        """Return a new cache with the rows of this one and the others, padded on the left to the same length."""
        caches = [self, *others]
        for cache in caches:
            cache.check()
            if not cache.rows or cache.row_shapes() != self.row_shapes():
                raise ValueError("Only caches that hold tokens, and come from the same model, can be joined")
        length = max(cache.get_seq_length() for cache in caches)
        # A restored cache lies on the host until its first pass, so the result goes where the others are.
        placed = next((cache for cache in caches if not cache.needs_devices), self)
        devices = [layer.tensors()[0].device for layer in placed.layers]

        joined = self.select([0])  # It has this cache's settings, and all its tensors are replaced below.
        joined.needs_devices = placed.needs_devices
        for layer_idx, kda_layer in joined.kda_layers().items():
            states = [[part.to(devices[layer_idx]) for part in cache.layers[layer_idx].state] for cache in caches]
            kda_layer.state = KDAState(*(torch.cat(tensors) for tensors in zip(*states, strict=True)))
            kda_layer.length = length
        for layer_idx, mla_layer in joined.mla_layers().items():
            latents = [cache.layers[layer_idx].keys.to(devices[layer_idx]) for cache in caches]
            padded_latents = [F.pad(own, (0, 0, length - own.shape[2], 0)) for own in latents]
            mla_layer.set_buffer(torch.cat(padded_latents), length)

        tokens = [cache.tokens.cpu() for cache in caches]
        joined.known_tokens = torch.cat([F.pad(own, (length - own.shape[1], 0), value=PADDING_ID) for own in tokens])
        joined.is_padded = any(cache.is_padded or cache.get_seq_length() < length for cache in caches)
        joined.restart_recording()
        return joined

    def row_shapes(self) -> list[tuple[int, ...]]:
        """Return, for each layer of a cache that is not empty, the dimensions that depend only on the model."""
        return [layer.fixed_shape(layer.tensors()[0])[1:] for layer in self.layers]

    # Snapshots and files

    def mark(self, lengths: Iterable[int]) -> None:
        """Have KDA's state copied when it reaches these lengths, even in the middle of a pass, for `snapshot`.

        These marks replace all earlier ones. A length that was marked before keeps its copy.
        """
        lengths = list(lengths)
        for layer in self.kda_layers().values():
            layer.marked_states = {length: layer.marked_states.get(length) for length in lengths}
            layer.copy_if_marked()

    @property
    def marks(self) -> list[int]:
        """The marked lengths, in rising order."""
        for layer in self.layers:
            if isinstance(layer, KDALayer):
                return sorted(layer.marked_states)  # Every KDA layer has the same ones.
        return []

    @property
    def awaits_marks(self) -> bool:
        """Whether some mark has not been reached yet."""
        marks = self.marks
        return bool(marks) and marks[-1] > self.get_seq_length()

    def snapshot(self, length: int | None = None, earlier: Snapshot | None = None) -> Snapshot:
        """Return a frozen copy of the whole cache, or of its first `length` tokens if that length was marked.

        `earlier` may be a snapshot of a prefix of those tokens. The new one then shares its latents.
        """
        self.check()
        if not self.get_seq_length():
            raise ValueError("This cache is empty")
        if length is None:
            length = self.get_seq_length()
        states = self.states_at(length)

        start = 0 if earlier is None else earlier.length
        shared_spans = () if earlier is None else earlier.latent_spans
        new_span = {
            layer_idx: copy_to_host(self.layers[layer_idx].keys[:, :, start:length]) for layer_idx in self.mla_layers()
        }
        return Snapshot(copy_to_host(self.tokens[:, :length]), states, (*shared_spans, new_span))

    def states_at(self, length: int) -> dict[int, KDAState]:
        """Return a copy on the host of each KDA layer's state, at the present length or at a marked one."""
        num_cached = self.get_seq_length()
        states = {}
        for layer_idx, layer in self.kda_layers().items():
            state = layer.marked_states.get(length)
            if state is None and length == num_cached and layer.state is not None:
                state = layer.state.map(copy_to_host)
            if state is not None:
                states[layer_idx] = state
        if not 0 < length <= num_cached or states.keys() != self.kda_layers().keys():
            raise ValueError(
                f"This cache holds {num_cached} tokens, and its state after {length} was not marked beforehand"
            )
        return states

    def restore(self, snapshot: Snapshot) -> None:
        """Go back, or forward, to a snapshot. The snapshot stays as it is, and can be restored again."""
        kda_layers = self.kda_layers()
        mla_layers = self.mla_layers()
        if snapshot.states.keys() != kda_layers.keys() or set(snapshot.mla_layer_indices) != mla_layers.keys():
            raise ValueError("This snapshot is of a model with other layers")

        self.reset()
        with self.changing():
            for layer_idx, kda_layer in kda_layers.items():
                kda_layer.state = snapshot.states[layer_idx].map(Tensor.clone)
                kda_layer.length = snapshot.length
            for layer_idx, mla_layer in mla_layers.items():
                mla_layer.set_buffer(snapshot.latents(layer_idx), snapshot.length)
            self.known_tokens = snapshot.tokens
            self.is_padded = PADDING_ID in snapshot.tokens
            self.needs_devices = True

    def move_to(self, devices: Sequence[torch.device]) -> None:
        """Move each layer's tensors to the device that is given for it."""
        marks = self.marks
        for layer, device in zip(self.layers, devices, strict=True):
            layer.map_tensors(lambda tensor, device=device: tensor.to(device))
        self.mark(marks)  # `map_tensors` has dropped them.
        self.needs_devices = False

    def save(self, path: str | os.PathLike[str], model: PreTrainedModel) -> None:
        """Write a safetensors file. `model` is the one that filled this cache, with the same adapters active."""
        write_snapshot(self.snapshot(), path, model)

    @classmethod
    def load(cls, path: str | os.PathLike[str], model: PreTrainedModel) -> "KimiK3Cache":
        """Read a saved cache. A damaged file, or one from other weights, adapters or another dtype, is a ValueError."""
        cache = cls(model.config)
        cache.restore(read_snapshot(path, model))
        return cache

    # Taking tokens back

    def activate_past_recording(self, **kwargs: Any) -> None:
        """From here on, record what `crop` needs. That is 20 MB a token for the full model, until the next `crop`."""
        with self.changing():
            self.recording_start = self.get_seq_length()
            for layer in self.kda_layers().values():
                layer.journal = Journal()

    def restart_recording(self) -> None:
        """If the cache is recording, start again from the present length, because its rows have changed."""
        if self.is_croppable:
            self.activate_past_recording()

    def stop_recording(self) -> None:
        self.recording_start = None
        for layer in self.kda_layers().values():
            layer.journal = None

    @property
    def is_croppable(self) -> bool:
        return self.recording_start is not None

    def crop(self, tokens_to_remove: int) -> None:
        """Take back the last `-tokens_to_remove` tokens. The argument is negative or zero, as transformers passes it.

        They must all have been fed since the recording began, and since the last call.
        """
        self.check()
        num_removed = -int(tokens_to_remove)
        length = self.get_seq_length()
        num_recorded = 0 if self.recording_start is None else length - self.recording_start
        if num_removed > num_recorded and self.is_draft:
            self.reset()  # `generate` then feeds the assistant its whole prompt again.
            return
        if not 0 <= num_removed <= num_recorded:
            raise ValueError(
                f"crop({-num_removed}) cannot be done: it takes minus the number of tokens to remove, and KDA's state "
                f"can be rolled back only by the {num_recorded} that are recorded. Call activate_past_recording() "
                "before them"
            )

        with self.changing():
            self.known_tokens = self.tokens[:, : length - num_removed]
            for layer in self.layers:
                layer.take_back(num_removed, self.ops)
            if self.is_croppable:
                self.recording_start = length - num_removed


class CacheGroup:
    """Caches of one row each that go through a pass together. The pass's only row has `counts` new tokens for each.

    In this way sequences of any lengths share each read of the weights, and nothing is padded or copied.
    """

    def __init__(self, caches: Sequence[KimiK3Cache], counts: Sequence[int]) -> None:
        num_distinct = len({id(cache) for cache in caches})
        if num_distinct != len(counts) or min(counts) < 1:
            raise ValueError("A group needs distinct caches, and one or more tokens for each")
        for cache in caches:
            # `is_padded` stays true when the padded rows are dropped, so the tokens have the last word.
            if cache.rows > 1 or (cache.is_padded and PADDING_ID in cache.tokens):
                raise ValueError("The caches of a group must have one row each, with no padding")
        self.caches = caches
        self.counts = counts
        layers_by_index = zip(*(cache.layers for cache in caches), strict=True)
        self.layers = [LayerGroup(layers, counts) for layers in layers_by_index]

    def append_tokens(self, tokens: Tensor, token_mask: Tensor | None) -> None:
        """Give each cache its own part of the ids `[1, tokens]`. A group has no padding, and so no mask."""
        for cache, own_tokens in zip(self.caches, tokens.split(list(self.counts), dim=1), strict=True):
            cache.append_tokens(own_tokens, None)


# The package and a checkpoint's remote code each have their own copy of these classes, and a model takes either. So the
# functions below recognise them by their attributes.


class CacheUpdate:
    """The part of a call in which a cache takes new tokens. If it raises once the cache has any, that is spoiled.

    The layers may all agree by then. But the caller has had no result, and would feed the same tokens a second time.
    """

    def __init__(self, cache: Cache | CacheGroup | None) -> None:
        self.caches = () if cache is None else caches_in(cache)
        self.lengths_before = self.lengths()

    def lengths(self) -> list[int]:
        """A cache of another class counts as empty, since the call will either refuse it or make it one of ours."""
        return [cache.get_seq_length() if hasattr(cache, "layer_kinds") else 0 for cache in self.caches]

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        if error_type is not None:
            for cache, before, after in zip(self.caches, self.lengths_before, self.lengths(), strict=True):
                if after != before:
                    cache.is_spoiled = True


def caches_in(cache: Cache | CacheGroup) -> Sequence[KimiK3Cache]:
    """Return the members of a group, or a single cache as the only member."""
    return getattr(cache, "caches", (cache,))  # type: ignore[arg-type]


def check_cache(cache: Cache, config: KimiK3TextConfig) -> None:
    """Raise unless a model with this config can go on from the cache.

    An empty `DynamicCache`, as a script for any model would pass, is turned into a `KimiK3Cache` in place.
    """
    if type(cache) is DynamicCache:
        is_empty = not any(getattr(layer, "is_initialized", False) for layer in cache.layers)
        if is_empty:
            cache.__class__ = KimiK3Cache
            cache.initialize(config.layer_types)
        else:
            raise ValueError(
                "This DynamicCache holds keys and values, from another model or from PEFT's prefix tuning, and "
                "Kimi-K3's layers keep neither. In place of prefix tuning, use prompt tuning, P-tuning or LoRA"
            )
    if getattr(cache, "layer_kinds", None) != config.layer_types:
        raise ValueError(f"Kimi-K3 needs a KimiK3Cache made for its own config, not this {type(cache).__name__}")
    cache.check()
    latents = next((layer.buffer for layer in cache.layers if getattr(layer, "buffer", None) is not None), None)
    if latents is not None and latents.shape[-1] != cached_channels(config):
        raise ValueError(
            f"This cache holds {latents.shape[-1]} channels for each token, and the model needs "
            f"{cached_channels(config)}. K3 and K3.1 cannot go on from each other's caches"
        )
