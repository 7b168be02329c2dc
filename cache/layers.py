"""What a sequence leaves behind in one layer: KDA's state of a fixed size, or MLA's latents for each token."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, LinearAttentionLayer

from ..ops.dispatch import Ops

MIN_GROWTH = 256  # A buffer of latents grows by at least this many tokens.
JOURNAL_GROWTH = 8

LayerT = TypeVar("LayerT", bound="LayerCache")
TensorChange = Callable[[Tensor], Tensor]


class KDAState(NamedTuple):
    """One layer's state, in float32.

    The histories `[batch, kernel_size - 1, channels]` are the last inputs of the three convolutions, and `recurrent`
    is `[batch, heads, key, value]`.
    """

    q_history: Tensor
    k_history: Tensor
    v_history: Tensor
    recurrent: Tensor

    def map(self, change: TensorChange) -> "KDAState":
        return KDAState(*map(change, self))


class Segment(NamedTuple, Generic[LayerT]):
    """Consecutive tokens of a pass that go through one cache's layer together."""

    layer_cache: LayerT
    span: slice


class Journal:
    """What takes tokens back out of a KDA state: the state before them, and their inputs, which are far smaller.

    A token's row holds the inputs of the three convolutions, and then the recurrence's k, v, decay and beta.
    """

    def __init__(self) -> None:
        self.initial_state: KDAState | None = None
        self.rows: Tensor | None = None
        self.length = 0

    def make_room(self, state: KDAState, tokens: int) -> Tensor:
        """Return the rows `[batch, length + tokens, columns]`, whose last `tokens` are for the caller to write."""
        batch, heads, head_dim, _ = state.recurrent.shape
        if self.initial_state is None:
            self.initial_state = state.map(lambda part: part.detach().clone())
        if self.rows is None:
            self.rows = state.recurrent.new_empty(batch, 0, heads * (6 * head_dim + 1))
        self.rows = with_room(self.rows, self.length, self.length + tokens, JOURNAL_GROWTH)
        return self.rows[:, : self.length + tokens]

    @torch.no_grad()
    def state_after(self, tokens: int, ops: Ops) -> KDAState:
        """Run the first `tokens` rows again. This uses up the initial state."""
        assert self.initial_state is not None and self.rows is not None
        initial = writable_state(self.initial_state)
        if not tokens:
            return initial
        _, heads, head_dim, _ = initial.recurrent.shape
        columns = self.rows[:, :tokens].split([heads * head_dim] * 6 + [heads], dim=-1)
        q_input, k_input, v_input, k, v, decay, beta = columns

        def shifted(history: Tensor, inputs: Tensor) -> Tensor:
            return torch.cat([history, inputs], dim=1)[:, tokens:].clone()

        k, v, decay = (column.unflatten(-1, (heads, head_dim)) for column in (k, v, decay))
        _, recurrent = ops.delta_rule(k, k, v, decay, beta, initial.recurrent)  # The state does not depend on q.
        return KDAState(
            shifted(initial.q_history, q_input),
            shifted(initial.k_history, k_input),
            shifted(initial.v_history, v_input),
            recurrent,
        )

    def clear(self) -> None:
        self.initial_state = None
        self.length = 0


class LayerCache:
    """What the model's cache and the recorded steps ask of both kinds of layer."""

    length: int
    is_changing = False  # This is true from before a kernel writes to a state until its tokens are counted.

    def tensors(self) -> tuple[Tensor, ...]:
        """Return all that the layer stores, with the batch first."""
        raise NotImplementedError

    def map_tensors(self, change: TensorChange) -> None:
        """Replace each stored tensor, to choose rows or to move to a device."""
        raise NotImplementedError

    def make_room(self, tokens: int) -> Sequence[Tensor]:
        """Return the tensors that a pass of this many tokens reads and writes."""
        raise NotImplementedError

    def advance(self, tokens: int) -> None:
        """Count tokens that a pass has written."""
        raise NotImplementedError

    def take_back(self, tokens: int, ops: Ops) -> None:
        """Undo the last tokens."""
        raise NotImplementedError

    def segments(self, tokens: int) -> list[Segment[Self]]:
        """Split a pass's tokens into the parts that are taken one after another."""
        return [Segment(self, slice(0, tokens))]

    def fixed_shape(self, tensor: Tensor) -> tuple[int, ...]:
        """Return the dimensions of a stored tensor that do not grow with the sequence, with the batch first."""
        return tensor.shape

    def layout(self) -> tuple[object, ...]:
        """Return all that a kernel's launch depends on, but for addresses and lengths."""
        return tuple(
            (self.fixed_shape(x), x.dtype, x.is_cpu, x.is_contiguous(), x.requires_grad) for x in self.tensors()
        )

    def get_seq_length(self) -> int:
        return self.length


class KDALayer(LayerCache, LinearAttentionLayer):
    """A KDA layer's state. A pass without gradients may write into it."""

    is_compileable = False

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self.state: KDAState | None = None
        self.journal: Journal | None = None
        # For each length that the user has marked, this has a copy of the state there, once it has been passed.
        self.marked_states: dict[int, KDAState | None] = {}
        self.length = 0
        self.is_changing = False

    def segments(self, tokens: int) -> list[Segment[Self]]:
        """Stop at each marked length, so that the state there can be copied."""
        if not self.marked_states:
            return [Segment(self, slice(0, tokens))]
        cuts = sorted(mark - self.length for mark in self.marked_states if 0 < mark - self.length < tokens)
        return [Segment(self, slice(start, end)) for start, end in itertools.pairwise([0, *cuts, tokens])]

    def begin_update(self, tokens: int) -> tuple[KDAState, Tensor | None]:
        """Return the state to go on from, and the journal's rows if the tokens may have to be taken back."""
        assert self.state is not None
        self.state = writable_state(self.state)
        journal_rows = None if self.journal is None else self.journal.make_room(self.state, tokens)
        self.is_changing = True
        return self.state, journal_rows

    def finish_update(self, state: KDAState, tokens: int) -> None:
        # Autograd may have saved these tensors, and a later step's kernels would write over them.
        self.state = state.map(Tensor.clone) if torch.is_grad_enabled() else state
        self.advance(tokens)

    def make_room(self, tokens: int) -> Sequence[Tensor]:
        assert self.state is not None
        self.state = writable_state(self.state)
        if self.journal is None:
            return self.state
        return *self.state, self.journal.make_room(self.state, tokens)

    def advance(self, tokens: int) -> None:
        self.length += tokens
        if self.journal is not None:
            self.journal.length += tokens
        if self.marked_states:
            self.copy_if_marked()
        self.is_changing = False

    def copy_if_marked(self) -> None:
        """Keep a copy of the state, if the present length is marked and has none yet."""
        if self.state is not None and self.length in self.marked_states and self.marked_states[self.length] is None:
            self.marked_states[self.length] = self.state.map(copy_to_host)

    def take_back(self, tokens: int, ops: Ops) -> None:
        """The tokens must be in the journal, which then starts again."""
        if self.journal is None:
            return
        if tokens:
            self.is_changing = True
            self.state = self.journal.state_after(self.journal.length - tokens, ops)
            self.length -= tokens
            self.marked_states = {
                mark: state if mark <= self.length else None for mark, state in self.marked_states.items()
            }
        self.journal.clear()
        self.is_changing = False

    def tensors(self) -> tuple[Tensor, ...]:
        return self.state or ()

    def map_tensors(self, change: TensorChange) -> None:
        if self.state is not None:
            self.state = self.state.map(change)
        if self.journal is not None:
            self.journal = Journal()
        self.marked_states = {}


class LatentLayer(LayerCache, DynamicLayer):
    """An MLA layer's latents `[batch, 1, tokens, channels]`, in a buffer that grows in steps.

    They serve as keys and as values, so `keys` and `values` are the same view of the filled part. In K3.1, the last
    channels are the indexer's key.
    """

    supports_early_init = False
    min_growth = MIN_GROWTH

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self.buffer: Tensor | None = None
        self.keys: Tensor | None = None
        self.values: Tensor | None = None
        self.length = 0
        self.is_initialized = False
        self.is_changing = False

    def append(self, parts: Sequence[Tensor], ops: Ops) -> Tensor:
        """Add tokens whose latents are these `[batch, tokens, ...]` side by side. Return the latents of all tokens."""
        batch, tokens, _ = parts[0].shape
        if self.buffer is None:
            self.buffer = parts[0].new_empty(batch, 1, 0, sum(part.shape[-1] for part in parts))
        if torch.is_grad_enabled():  # Autograd may have saved the old buffer.
            latents = torch.cat([self.buffer[:, 0, : self.length], torch.cat(list(parts), dim=-1)], dim=1)
            self.buffer = latents.unsqueeze(1)
        else:
            (latents,) = self.make_room(tokens)
            ops.write_last(latents, parts)
        self.advance(tokens)
        return latents

    def make_room(self, tokens: int) -> Sequence[Tensor]:
        """Return the latents `[batch, length + tokens, channels]`, whose last `tokens` are not written yet."""
        assert self.buffer is not None
        self.buffer = with_room(self.buffer, self.length, self.length + tokens, self.min_growth)
        return [self.buffer[:, 0, : self.length + tokens]]

    def advance(self, tokens: int) -> None:
        assert self.buffer is not None
        self.set_buffer(self.buffer, self.length + tokens)

    def set_buffer(self, buffer: Tensor, length: int) -> None:
        """Take a buffer whose first `length` tokens are filled."""
        self.buffer = buffer
        self.keys = self.values = buffer[:, :, :length]
        self.length = length
        self.is_initialized = True
        self.is_changing = False

    def take_back(self, tokens: int, ops: Ops) -> None:
        if tokens:
            self.advance(-tokens)

    def fixed_shape(self, tensor: Tensor) -> tuple[int, ...]:
        batch, _, _, channels = tensor.shape
        return batch, channels

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Do `append` with the signature that transformers' caches have."""
        latents = self.append([key_states[:, 0]], Ops()).unsqueeze(1)
        return latents, latents

    def tensors(self) -> tuple[Tensor, ...]:
        return () if self.buffer is None else (self.buffer,)

    def map_tensors(self, change: TensorChange) -> None:
        if self.buffer is not None:
            self.set_buffer(change(self.buffer), self.length)


class LayerGroup(Generic[LayerT]):
    """The same layer of several caches, whose new tokens, `counts` of each, lie one after another in a single row."""

    def __init__(self, layers: Sequence[LayerT], counts: Sequence[int]) -> None:
        self.layers = layers
        self.counts = counts

    def segments(self, tokens: int) -> list[Segment[LayerT]]:
        segments = []
        offset = 0
        for layer, count in zip(self.layers, self.counts, strict=True):
            for _, span in layer.segments(count):
                segments.append(Segment(layer, slice(offset + span.start, offset + span.stop)))
            offset += count
        return segments


def is_read_only(tensor: Tensor) -> bool:
    """Tell whether torch forbids writes, as it does to an inference tensor outside of inference mode."""
    return not torch.compiler.is_compiling() and tensor.is_inference() and not torch.is_inference_mode_enabled()


def writable_state(state: KDAState) -> KDAState:
    return state.map(Tensor.clone) if is_read_only(state.recurrent) else state


def with_room(buffer: Tensor, used: int, needed: int, growth: int) -> Tensor:
    """Return `buffer [..., tokens, channels]` if it has room, or a longer one with the same first `used` tokens."""
    if needed <= buffer.shape[-2] and not is_read_only(buffer):
        return buffer
    grown = buffer.new_empty(*buffer.shape[:-2], needed + max(growth, needed // 4), buffer.shape[-1])
    grown[..., :used, :] = buffer[..., :used, :]
    return grown


def copy_to_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
