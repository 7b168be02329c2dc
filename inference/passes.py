"""What is checked and settled before a forward pass begins. Here `model` is a `KimiK3Model`."""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from ..cache.model_cache import CacheGroup, KimiK3Cache, caches_in, check_cache
from ..internals.torch import is_hooked
from ..internals.transformers import attention_implementation
from ..network.sequences import PassContext, Sequences
from ..offload.budget import PassSize


def prepare_pass(
    model: PreTrainedModel,
    hidden_states: Tensor,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    cu_seq_lens: Tensor | None,
    cache: KimiK3Cache | CacheGroup | None,
    use_cache: bool,
    positions_needed: int,
) -> tuple[PassContext, PassSize]:
    """Check a pass's arguments, give it a cache if it should have one, and measure it."""
    if hidden_states.ndim != 3 or not hidden_states.numel():
        shape = list(hidden_states.shape[:-1])
        raise ValueError(f"The input must be a batch of one or more tokens, not of shape {shape}")
    batch, tokens, _ = hidden_states.shape

    caches = () if cache is None else caches_in(cache)
    for member in caches:
        adopt_cache(model, member, batch)
    lengths = [member.get_seq_length() for member in caches] or [0]
    if len(lengths) > 1:  # Under torch.compile a single length is a symbol, which cannot be sorted.
        lengths.sort(reverse=True)
    num_cached, *other_lengths = lengths
    # The package and the remote code each have a `CacheGroup`, so a group is recognised by its attribute.
    group_counts = getattr(cache, "counts", None)
    if group_counts is not None and (attention_mask is not None or (batch, tokens) != (1, sum(group_counts))):
        raise ValueError(f"This group of caches takes one row of {sum(group_counts)} tokens, and no mask")
    if attention_mask is None and caches and caches[0].is_padded:
        attention_mask = F.pad(caches[0].attention_mask, (0, tokens), value=1)

    is_decoding = tokens == len(caches) and lengths[-1] and not any(member.is_croppable for member in caches)
    if is_decoding and cu_seq_lens is None and has_static_steps(model, hidden_states):
        sequences = Sequences.for_static_step(hidden_states, num_cached, attention_mask)
    else:
        sequences = Sequences.from_arguments(hidden_states, num_cached, attention_mask, position_ids, cu_seq_lens)
    if sequences.token_mask is not None and caches and caches[0].is_croppable:
        raise ValueError("Padding cannot be rolled back. Feed it before recording, or call stop_recording()")

    is_recomputed = model.gradient_checkpointing and model.training and torch.is_grad_enabled()
    if sequences.starts is not None or is_recomputed:
        if cache is not None:
            raise ValueError("A cache cannot be used with packed sequences or with gradient checkpointing")
    elif cache is None and use_cache:
        cache = KimiK3Cache(model.config)

    size = PassSize(batch, tokens, num_cached, other_lengths, positions_needed or tokens, is_recomputed)
    return PassContext(sequences, cache), size


def adopt_cache(model: PreTrainedModel, cache: KimiK3Cache, batch: int) -> None:
    """Check that this model and batch can go on from a cache, and bring it to the model's devices."""
    check_cache(cache, model.config)
    if cache.rows not in (0, batch):
        raise ValueError(f"The cache holds {cache.rows} rows and the input {batch}. See its batch_repeat_interleave")
    cache.ops = model.ops
    if cache.needs_devices:
        cache.move_to([layer.device for layer in model.layers])


def has_static_steps(model: PreTrainedModel, hidden_states: Tensor) -> bool:
    """Tell whether decoding runs on the GPU kernels, which can leave the cache's length on the GPU."""
    if torch.is_grad_enabled() or not model.ops.has_triton_kernels_for(hidden_states):
        return False
    return attention_implementation(model.config) == "sdpa"


def is_last_layer_watched(model: PreTrainedModel) -> bool:
    """Tell whether some hook would see it if the last layer computed only the positions that get logits."""
    return is_hooked(model) or is_hooked(model.norm) or any(map(is_hooked, model.layers[-1].modules()))
