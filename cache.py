"""What a sequence leaves behind: KDA's fixed-size state, and MLA's latents."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, LinearAttentionLayer

from .configuration_kimi_k3 import KDA, KimiK3TextConfig

LEAST_GROWTH = 256
NO_ROLLBACK = "KDA's state cannot be rolled back, so Kimi-K3 has no cropping, prompt lookup or assisted decoding"


class KDAState(NamedTuple):
    """The convolutions' last inputs `[batch, taps - 1, channels]` and `[batch, heads, key, value]`, in float32."""

    q_history: Tensor
    k_history: Tensor
    v_history: Tensor
    recurrent: Tensor


class SharedOperations:
    """What both kinds of layer share: batch operations, from one method that maps their tensors, and no cropping."""

    is_croppable = False

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> None:
        raise NotImplementedError

    def batch_select_indices(self, indices: Tensor) -> None:
        self.map_tensors(lambda rows: rows[torch.as_tensor(indices, device=rows.device)])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.map_tensors(lambda rows: rows.repeat_interleave(repeats, dim=0))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            raise ValueError(NO_ROLLBACK)


class KDALayer(SharedOperations, LinearAttentionLayer):
    """Each step replaces `state` and never writes into it, so a reference to an earlier one stays valid."""

    is_compileable = False

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self.state: KDAState | None = None
        self.length, self.holds_beams = 0, False

    def advance(self, state: KDAState, tokens: int) -> None:
        self.state, self.length = state, self.length + tokens

    def get_seq_length(self) -> int:
        return self.length

    def tensors(self) -> tuple[Tensor, ...]:
        return self.state or ()

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> None:
        if self.state is not None:
            self.state = KDAState(*map(change, self.state))

    def activate_past_recording(self, **kwargs: Any) -> None:
        raise ValueError(NO_ROLLBACK)


class LatentLayer(SharedOperations, DynamicLayer):
    """Latents `[batch, 1, tokens, channels]`, which serve as keys and as values, in a buffer that grows in steps."""

    supports_early_init = False

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self.buffer: Tensor | None = None
        self.keys: Tensor | None = None
        self.values: Tensor | None = None
        self.length, self.holds_beams, self.is_initialized = 0, False, False

    def append(self, latents: Tensor) -> Tensor:
        """Add the new tokens' latents, and return those of all tokens."""
        end = self.length + latents.shape[2]
        buffer = latents[:, :, :0] if self.buffer is None else self.buffer
        if torch.is_grad_enabled():  # autograd may hold the old buffer
            buffer = torch.cat([buffer[:, :, : self.length], latents], dim=2)
        else:
            locked = buffer.is_inference() and not torch.is_inference_mode_enabled()
            if end > buffer.shape[2] or locked:
                old, capacity = buffer, end + max(LEAST_GROWTH, end // 4)
                buffer = latents.new_empty(len(latents), 1, capacity, latents.shape[3])
                buffer[:, :, : self.length] = old[:, :, : self.length]
            buffer[:, :, self.length : end] = latents
        return self._hold(buffer, end)

    def _hold(self, buffer: Tensor, length: int) -> Tensor:
        latents = buffer[:, :, :length]
        self.buffer, self.length, self.is_initialized = buffer, length, True
        self.keys = self.values = latents
        return latents

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        latents = self.append(key_states)
        return latents, latents

    def get_seq_length(self) -> int:
        return self.length

    def tensors(self) -> tuple[Tensor, ...]:
        return () if self.buffer is None else (self.buffer,)

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> None:
        if self.buffer is not None:
            self._hold(change(self.buffer), self.length)


class KimiK3Cache(Cache):
    """One `KDALayer` or `LatentLayer` for each layer of the model."""

    def __init__(self, config: Any) -> None:
        kinds = config.get_text_config().layer_types
        super().__init__(layers=[KDALayer() if kind == KDA else LatentLayer() for kind in kinds])

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.layers[layer_idx].length

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for layer in self.layers for tensor in layer.tensors())


def adopt_cache(cache: Cache, config: KimiK3TextConfig) -> None:
    """Give K3's layers to the empty `DynamicCache` that general-purpose scripts pass."""
    if type(cache) is DynamicCache and not any(hasattr(layer, "length") for layer in cache.layers):
        filled = any(getattr(layer, "is_initialized", False) for layer in cache.layers)
        if not filled:
            cache.layers, cache.layer_class_to_replicate = KimiK3Cache(config).layers, None


def cached_rows(cache: Cache) -> int:
    return len(cache.layers[0].tensors()[0]) if cache.get_seq_length() else 0


def check_cache(cache: Cache, config: KimiK3TextConfig) -> None:
    """Raise unless this model can go on from the cache."""
    adopt_cache(cache, config)
    lengths = [getattr(layer, "length", None) for layer in getattr(cache, "layers", ())]
    if len(lengths) != config.num_hidden_layers or None in lengths:
        raise ValueError(f"Kimi-K3 needs a KimiK3Cache made for its own config, not this {type(cache).__name__}")
    if len(set(lengths)) > 1:
        raise ValueError("This cache is half updated, by a call that was interrupted. Start again from an empty one")


def cached_length(cache: Cache, config: KimiK3TextConfig, batch: int) -> int:
    """The number of tokens in a cache, after checking that this model and batch can go on from it."""
    check_cache(cache, config)
    if (rows := cached_rows(cache)) not in (0, batch):
        raise ValueError(f"The cache holds {rows} rows and the input {batch}. See its batch_repeat_interleave")
    return cache.layers[0].length
