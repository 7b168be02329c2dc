"""The one object that knows how a model is run: its budgets, its devices and its recorded steps."""

import bisect
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..cache.static_step import StaticStep
from ..internals.torch import is_being_traced
from ..network.experts import PackedExperts
from ..network.kda import KimiDeltaAttention
from ..network.mla import LatentAttention
from ..network.sequences import PassContext
from ..offload.budget import ActivationMemory, PassSize
from ..offload.gpu_memory import GpuMemory
from ..offload.host_memory import HostMemory
from ..ops.dispatch import Ops
from .replay import Replayer

Output = TypeVar("Output")
ATTENTION_CLASSES = (KimiDeltaAttention, LatentAttention)

SINGLE_TOKEN = PassSize(rows=1, tokens=1, num_cached=0)


class Runtime:
    """What a `KimiK3Model` needs beside its mathematics. It is `model.base_model.runtime`.

    Methods take the model as an argument. A reference to it here would make a cycle, and then dropping a model would
    not free its memory at once.
    """

    def __init__(self) -> None:
        self.host_memory = HostMemory()
        self.gpu_memory = GpuMemory()
        self.replayer = Replayer()
        self.spans_devices = False  # The layers are on several devices, so each pass hands its tensors on.
        self.is_closed = False
        # It is called before each layer that runs in Python, with the layer's index and the pass's number of tokens.
        # Unlike a hook, it changes nothing about how a call is cut, fused or replayed.
        self.on_layer: Callable[[int, int, PassContext], None] | None = None

    # Changes to the model

    def set_devices(self, devices: Mapping[str, torch.device], gpu_limits: Mapping[int, int]) -> None:
        """Note where loading has put the model's parts, and what `max_memory` allows on each GPU."""
        self.host_memory.finish_loading()
        self.gpu_memory = GpuMemory(gpu_limits)
        self.spans_devices = len(set(devices.values())) > 1

    def invalidate(self) -> None:
        """Drop all that depends on where the weights are, after a move, a cast or a change of format."""
        self.invalidate_steps()
        self.gpu_memory.invalidate()

    def follow_config(self, model: PreTrainedModel) -> None:
        """Drop or redo all that depends on which layers the model has."""
        self.invalidate()
        if self.host_memory.activations is not None:
            self.host_memory.activations = ActivationMemory(model.config, model.dtype.itemsize)

    def invalidate_steps(self) -> None:
        """Drop the recorded steps now. Their guards would notice a change, but until then they keep old weights."""
        self.replayer.invalidate()

    def close(self) -> None:
        self.invalidate()
        self.host_memory = HostMemory()
        self.is_closed = True

    def check_open(self) -> None:
        if self.is_closed:
            raise ValueError("This model is closed. Load it again with from_pretrained")

    def check_weights(self) -> None:
        """Raise unless the weights can still be read. Each call starts with this, so it also updates the budget."""
        self.check_open()
        self.host_memory.check_files()
        self.host_memory.update_budget()

    # Budgets

    @property
    def reads_from_disk(self) -> bool:
        return self.host_memory.reader is not None

    def open_gpu_memory(self, model: PreTrainedModel) -> GpuMemory:
        """Return the budget of the GPUs, for the layers as they lie now."""
        memory = self.gpu_memory
        if not memory.is_open:
            memory.layer_devices = {layer.device.type for layer in model.layers}
            memory.open(packed_experts_by_gpu(model), model.config, model.dtype, Ops(cpu=model.ops.cpu))
        return memory

    def reserve(self, model: PreTrainedModel, size: PassSize) -> None:
        """Make the caches of experts, on the host and on each GPU, leave room for a pass."""
        if torch.compiler.is_compiling():
            self.host_memory.reserve(size)
            return
        is_all_on_gpus = self.open_gpu_memory(model).layer_devices == {"cuda"}
        self.host_memory.reserve(SINGLE_TOKEN if is_all_on_gpus else size)
        if self.gpu_memory.pools:
            if torch.is_grad_enabled():
                self.gpu_memory.optimizer_bytes = optimizer_bytes(model)
            self.gpu_memory.reserve(size, self.invalidate_steps)

    def reserve_for_images(self, weight_bytes: int, activation_bytes: int) -> None:
        """Count the vision tower's weights from now on, and leave room for one call to it."""
        self.host_memory.vision_bytes = weight_bytes
        self.host_memory.reserve_bytes(activation_bytes)

    def fits(self, lengths: Sequence[int]) -> bool:
        """Tell whether caches of these lengths fit the budgets together."""
        return self.fits_on_host(lengths) and self.gpu_memory.fits(lengths)

    def fits_on_host(self, lengths: Sequence[int]) -> bool:
        """Do `fits` for the host alone, which has nothing to hold if the GPUs' budgets cover every layer."""
        is_left_to_gpus = self.gpu_memory.layer_devices == {"cuda"} and bool(self.gpu_memory.pools)
        return is_left_to_gpus or self.host_memory.fits(lengths)

    def longest_context(self, model: PreTrainedModel) -> int:
        """Return the most tokens of a single sequence that the budgets hold, up to the model's own limit."""
        self.open_gpu_memory(model)
        lengths = range(1, model.config.max_position_embeddings + 1)
        return bisect.bisect_left(lengths, True, key=lambda length: not self.fits([length]))

    def require_prompt(self, model: PreTrainedModel, rows: int, tokens: int, num_cached: int) -> None:
        """Raise if the host cannot hold a prompt that goes through a cache in chunks."""
        attentions = [layer.self_attn for layer in model.layers if isinstance(layer.self_attn, LatentAttention)]
        expands_context = not all(attention.can_expand_in_blocks() for attention in attentions)
        self.host_memory.require_prompt(rows, tokens, num_cached, expands_context)

    def copies_experts(self, model: PreTrainedModel) -> bool:
        """Tell whether even the smallest pass may have to copy experts to a GPU."""
        return self.open_gpu_memory(model).copies_experts(SINGLE_TOKEN)

    def chunk_size(
        self, model: PreTrainedModel, rows: int, tokens: int, context: int, other_lengths: Sequence[int] = ()
    ) -> int:
        """Return how many of each row's `tokens` should go through the layers together, with `context` in all.

        `other_lengths` are those of other caches that take memory meanwhile.
        """
        gpu_memory = self.open_gpu_memory(model)
        size = tokens
        if gpu_memory.layer_devices != {"cuda"}:
            size = self.host_memory.chunk_size(rows, tokens, context)
        if "cuda" in gpu_memory.layer_devices:
            size = min(size, gpu_memory.max_chunk_size(PassSize(rows, tokens, context - tokens, other_lengths)))
        return size

    # Passes

    def run_layers(self, model: PreTrainedModel, hidden_states: Tensor, context: PassContext) -> Tensor:
        """Return `model.run_layers(hidden_states, context)`, from a recorded step where that is possible."""
        step = open_static_step(model, context)
        if step is not None:
            output = self.replayer.run(model, hidden_states, PassContext(context.sequences, context.cache, step))
            step.finish()
            return output
        if self.spans_devices or self.host_memory.streams_layers:  # A tape can neither move tensors nor read them.
            return model.run_layers(hidden_states, context)
        return self.replayer.run(model, hidden_states, context)


def open_static_step(model: PreTrainedModel, context: PassContext) -> StaticStep | None:
    """Make the caches ready for a static step in the layers that can take one. torch.compile makes its own kernels."""
    if context.cache is None or not context.sequences.is_static or is_being_traced():
        return None
    devices = {
        layer.layer_idx: layer.device
        for layer in model.layers
        if layer.device.type == "cuda" and type(layer.self_attn) in ATTENTION_CLASSES and layer.self_attn.can_step()
    }
    return StaticStep(context.cache, devices, context.sequences.key_mask) if devices else None


def in_one_read_scope(forward: Callable[..., Output]) -> Callable[..., Output]:
    """Let reads from the disk run ahead between the modules of a pass. Passes on other threads wait for it."""

    @functools.wraps(forward)
    def run(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Output:
        reader = model.base_model.runtime.host_memory.reader
        if reader is None:
            return forward(model, *args, **kwargs)
        with reader.read_scope():
            return forward(model, *args, **kwargs)

    return run


def packed_experts_by_gpu(model: PreTrainedModel) -> dict[torch.device, list[PackedExperts]]:
    """Find the packed experts of the layers that run on a GPU now."""
    found: dict[torch.device, list[PackedExperts]] = {}
    for layer in model.layers:
        if layer.device.type == "cuda":
            for module in layer.modules():
                if isinstance(module, PackedExperts) and module.banks:
                    found.setdefault(layer.device, []).append(module)
    return found


def optimizer_bytes(model: PreTrainedModel) -> int:
    """Estimate the gradients and an optimizer's two moments. The embeddings count twice, once for the head."""
    if not model.training:
        return 0
    weights = *model.parameters(), *model.embed_tokens.parameters()
    return 3 * sum(weight.nbytes for weight in weights if weight.requires_grad)
