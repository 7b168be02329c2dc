"""What is settled before a pass begins."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache

from .cache import KimiK3Cache, check_cache, members
from .sequences import Sequences


@dataclass(frozen=True)
class Step:
    """What the layers of one forward pass share."""

    sequences: Sequences
    cache: Any  # a KimiK3Cache, a CacheGroup or None


def plan_step(
    model: Any,
    embeds: Tensor,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    boundaries: Tensor | None,
    cache: Any,
    use_cache: bool | None,
    kept: int,
) -> Step:
    """Check the arguments of a `KimiK3Model`'s pass, and make room for it. `kept` positions get logits, or all."""
    if embeds.ndim != 3 or not embeds.numel():
        raise ValueError(f"The input must be a batch of one or more tokens, not of shape {list(embeds.shape[:-1])}")
    (batch, tokens, _), caches = embeds.shape, () if cache is None else members(cache)
    for own in caches:
        take_over(model, own, batch)
    lengths = [own.get_seq_length() for own in caches] or [0]
    seen, *others = sorted(lengths, reverse=True) if len(lengths) > 1 else lengths  # a symbol cannot be sorted
    if hasattr(cache, "counts") and (attention_mask is not None or (batch, tokens) != (1, sum(cache.counts))):
        raise ValueError(f"This group of caches takes one row of {sum(cache.counts)} tokens, and no mask")
    if attention_mask is None and caches and caches[0].is_padded:
        attention_mask = nn.functional.pad(caches[0].attention_mask, (0, tokens), value=1)
    is_step = tokens == 1 and seen and isinstance(cache, Cache) and not cache.is_croppable and boundaries is None
    if (
        is_step
        and model.ops.has_triton_for(embeds)
        and model.config._attn_implementation == "sdpa"
        and not torch.is_grad_enabled()
    ):
        sequences = Sequences.static(embeds, seen, attention_mask)
    else:
        sequences = Sequences.read(embeds, seen, attention_mask, position_ids, boundaries)
    recomputes = model.gradient_checkpointing and model.training and torch.is_grad_enabled()
    if sequences.starts is not None or recomputes:
        if cache is not None:
            raise ValueError("A cache cannot be used with packed sequences or with gradient checkpointing")
    elif cache is None and (model.config.use_cache and not model.training if use_cache is None else use_cache):
        cache = KimiK3Cache(model.config)
    if sequences.real is not None and caches and caches[0].is_croppable:
        raise ValueError("Padding cannot be rolled back. Feed it before recording, or call stop_recording()")
    model.placement.make_room(batch, tokens, seen, kept or tokens, recomputes, others)
    if not torch.compiler.is_compiling():
        model.cards.make_room(model, batch, tokens, [seen, *others], kept or tokens, recomputes)
    return Step(sequences, cache)


def take_over(model: Any, cache: Any, batch: int) -> None:
    """Check that this model and batch can go on from a cache."""
    check_cache(cache, model.config)
    if cache.rows not in (0, batch):
        raise ValueError(f"The cache holds {cache.rows} rows and the input {batch}. See its batch_repeat_interleave")
    cache.ops = model.ops
    if cache.needs_devices:
        cache.move_to([layer.device for layer in model.layers])
