"""What a sequence leaves behind: KDA's fixed-size state, and MLA's latents."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, LinearAttentionLayer

from .configuration_kimi_k3 import KDA, KimiK3TextConfig
from .ops import Ops

LEAST_GROWTH, LONGEST_RESERVE = 256, 4096  # tokens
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
    is_changing = False  # from before a kernel writes to a state until its tokens are counted

    def tensors(self) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def fixed_shape(self, tensor: Tensor) -> tuple[int, ...]:
        return tensor.shape

    def layout(self) -> tuple[object, ...]:
        """All that a kernel's launch depends on, but for addresses and lengths."""
        return tuple(
            (self.fixed_shape(x), x.dtype, x.is_cpu, x.is_contiguous(), x.requires_grad) for x in self.tensors()
        )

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
    """A step without gradients may write into `state`."""

    is_compileable = False

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self.state: KDAState | None = None
        self.length, self.holds_beams, self.is_changing = 0, False, False

    def make_room(self, tokens: int) -> Sequence[Tensor]:
        if self.state and not torch.is_inference_mode_enabled() and self.state.recurrent.is_inference():
            self.map_tensors(Tensor.clone)
        return self.tensors()

    def advance(self, tokens: int) -> None:
        self.length += tokens
        self.is_changing = False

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
    least_growth = LEAST_GROWTH

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self.buffer: Tensor | None = None
        self.keys: Tensor | None = None
        self.values: Tensor | None = None
        self.length, self.holds_beams, self.is_initialized, self.is_changing = 0, False, False, False

    def append(self, parts: Sequence[Tensor], ops: Ops) -> Tensor:
        """Add tokens whose latents are these `[batch, tokens, ...]` side by side. Returns those of all tokens."""
        batch, tokens, _ = parts[0].shape
        if self.buffer is None:
            self.buffer = parts[0].new_empty(batch, 1, 0, sum(part.shape[-1] for part in parts))
        if torch.is_grad_enabled():  # autograd may hold the old buffer
            latents = torch.cat([self.buffer[:, 0, : self.length], torch.cat(list(parts), dim=-1)], dim=1)
            self.buffer = latents.unsqueeze(1)
        else:
            (latents,) = self.make_room(tokens)
            ops.write_last(latents, parts)
        self.advance(tokens)
        return latents

    def make_room(self, tokens: int) -> Sequence[Tensor]:
        """The latents `[batch, tokens, channels]`, with this many more positions that are not written yet."""
        assert self.buffer is not None
        old, end = self.buffer, self.length + tokens
        if end > old.shape[2] or (old.is_inference() and not torch.is_inference_mode_enabled()):
            grown = old.new_empty(len(old), 1, end + max(self.least_growth, end // 4), old.shape[3])
            grown[:, :, : self.length] = old[:, :, : self.length]
            self.buffer = grown
        return [self.buffer[:, 0, :end]]

    def advance(self, tokens: int) -> None:
        assert self.buffer is not None
        self.keys = self.values = self.buffer[:, :, : self.length + tokens]
        self.length, self.is_initialized = self.length + tokens, True
        self.is_changing = False

    def fixed_shape(self, tensor: Tensor) -> tuple[int, ...]:
        return tensor.shape[::3]

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        latents = self.append([key_states[:, 0]], Ops()).unsqueeze(1)
        return latents, latents

    def get_seq_length(self) -> int:
        return self.length

    def tensors(self) -> tuple[Tensor, ...]:
        return () if self.buffer is None else (self.buffer,)

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> None:
        if self.buffer is not None:
            self.buffer = change(self.buffer)
            self.advance(0)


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


def reserve(cache: Cache, tokens: int) -> None:
    """Let the latents' next growth leave room for a reply of this length, so that decoding does not move them."""
    for layer in cache.layers:
        if isinstance(layer, LatentLayer):
            layer.least_growth = max(LEAST_GROWTH, min(tokens, LONGEST_RESERVE))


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
    if len(set(lengths)) > 1 or any(layer.is_changing for layer in cache.layers):
        raise ValueError("This cache is half updated, by a call that was interrupted. Start again from an empty one")


def cached_length(cache: Cache, config: KimiK3TextConfig, batch: int) -> int:
    """The number of tokens in a cache, after checking that this model and batch can go on from it."""
    check_cache(cache, config)
    if (rows := cached_rows(cache)) not in (0, batch):
        raise ValueError(f"The cache holds {rows} rows and the input {batch}. See its batch_repeat_interleave")
    return cache.layers[0].length
