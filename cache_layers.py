"""What a sequence leaves behind in one layer: KDA's fixed-size state, or MLA's latents."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, LinearAttentionLayer

from .ops import Ops

LEAST_GROWTH, JOURNAL_GROWTH = 256, 8  # tokens
WHOLE = slice(None)


class KDAState(NamedTuple):
    """The convolutions' last inputs `[batch, taps - 1, channels]` and `[batch, heads, key, value]`, in float32."""

    q_history: Tensor
    k_history: Tensor
    v_history: Tensor
    recurrent: Tensor

    def map(self, change: Callable[[Tensor], Tensor]) -> "KDAState":
        return KDAState(*map(change, self))


def is_frozen(tensor: Tensor) -> bool:
    return not torch.compiler.is_compiling() and tensor.is_inference() and not torch.is_inference_mode_enabled()


def with_room(buffer: Tensor, used: int, needed: int, growth: int) -> Tensor:
    """`buffer [..., tokens, channels]`, or a longer one that starts with the same `used` tokens."""
    if needed <= buffer.shape[-2] and not is_frozen(buffer):
        return buffer
    grown = buffer.new_empty(*buffer.shape[:-2], needed + max(growth, needed // 4), buffer.shape[-1])
    grown[..., :used, :] = buffer[..., :used, :]
    return grown


class Journal:
    """What takes tokens back out of a KDA state: the state before them, and their inputs, which are far smaller.

    A token's row holds the inputs of the three convolutions, and then the recurrence's k, v, decay and beta.
    """

    def __init__(self) -> None:
        self.before: KDAState | None = None
        self.rows: Tensor | None = None
        self.length = 0

    def make_room(self, state: KDAState, tokens: int) -> Tensor:
        batch, heads, dim, _ = state.recurrent.shape
        if self.before is None:
            self.before = state.map(lambda x: x.detach().clone())
        if self.rows is None:
            self.rows = state.recurrent.new_empty(batch, 0, heads * (6 * dim + 1))
        self.rows = with_room(self.rows, self.length, self.length + tokens, JOURNAL_GROWTH)
        return self.rows[:, : self.length + tokens]

    @torch.no_grad()
    def state_after(self, tokens: int, ops: Ops) -> KDAState:
        """This uses up the state from before."""
        assert self.before is not None and self.rows is not None
        before = self.before.map(Tensor.clone) if is_frozen(self.before.recurrent) else self.before
        if not tokens:
            return before
        _, heads, dim, _ = before.recurrent.shape
        *parts, beta = self.rows[:, :tokens].split([heads * dim] * 6 + [heads], dim=-1)
        histories = (torch.cat(pair, dim=1)[:, tokens:].clone() for pair in zip(before[:3], parts, strict=False))
        k, v, decay = (part.unflatten(-1, (heads, dim)) for part in parts[3:])
        q_history, k_history, v_history = histories
        return KDAState(q_history, k_history, v_history, ops.delta_rule(k, k, v, decay, beta, before.recurrent)[1])


class SharedOperations:
    """What the cache and the replay ask of both kinds of layer."""

    is_changing = False  # from before a kernel writes to a state until its tokens are counted
    length: int

    def tensors(self) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> None:
        raise NotImplementedError

    def pieces(self, tokens: int) -> list[tuple[Any, slice]]:
        """The spans of a pass's tokens that are taken one after another, each with the layer that remembers it."""
        return [(self, WHOLE)]

    def fixed_shape(self, tensor: Tensor) -> tuple[int, ...]:
        return tensor.shape

    def layout(self) -> tuple[object, ...]:
        """All that a kernel's launch depends on, but for addresses and lengths."""
        return tuple(
            (self.fixed_shape(x), x.dtype, x.is_cpu, x.is_contiguous(), x.requires_grad) for x in self.tensors()
        )

    def get_seq_length(self) -> int:
        return self.length


class KDALayer(SharedOperations, LinearAttentionLayer):
    """A step without gradients may write into `state`."""

    is_compileable = False

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self.state: KDAState | None = None
        self.journal: Journal | None = None
        self.marked: dict[int, KDAState | None] = {}  # the states after so many tokens, once they are passed
        self.length, self.is_changing = 0, False

    def pieces(self, tokens: int) -> list[tuple[Any, slice]]:
        if not self.marked:
            return [(self, WHOLE)]
        cuts = sorted(mark - self.length for mark in self.marked if self.length < mark < self.length + tokens)
        return [(self, slice(*span)) for span in itertools.pairwise([0, *cuts, tokens])] if cuts else [(self, WHOLE)]

    def make_room(self, tokens: int) -> Sequence[Tensor]:
        """The state's tensors, and then the journal's rows if there is one."""
        assert self.state is not None
        if is_frozen(self.state.recurrent):
            self.state = self.state.map(Tensor.clone)
        return self.state if self.journal is None else (*self.state, self.journal.make_room(self.state, tokens))

    def advance(self, tokens: int) -> None:
        self.length += tokens
        if self.journal is not None:
            self.journal.length += tokens
        if self.marked and self.marked.get(self.length, True) is None and self.state is not None:
            self.marked[self.length] = self.state.map(on_host)
        self.is_changing &= not tokens

    def take_back(self, tokens: int, ops: Ops) -> None:
        """They must be in the journal, which then starts again."""
        if self.journal is not None:
            if tokens:
                self.is_changing = True
                self.state, self.length = (
                    self.journal.state_after(self.journal.length - tokens, ops),
                    self.length - tokens,
                )
                self.marked = {mark: state if mark <= self.length else None for mark, state in self.marked.items()}
            self.journal.before, self.journal.length, self.is_changing = None, 0, False

    def tensors(self) -> tuple[Tensor, ...]:
        return self.state or ()

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> None:
        self.state, self.journal, self.marked = self.state and self.state.map(change), self.journal and Journal(), {}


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
        self.length, self.is_initialized, self.is_changing = 0, False, False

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

    def put(self, parts: Sequence[Tensor], position: Tensor) -> Tensor:
        """`append` for a static step. Returns the whole buffer."""
        self.make_room(1)
        assert self.buffer is not None
        latents = self.buffer[:, 0].index_copy_(1, position, torch.cat(list(parts), dim=-1).to(self.buffer.dtype))
        self.advance(1)
        return latents

    def make_room(self, tokens: int) -> Sequence[Tensor]:
        """The latents `[batch, tokens, channels]`, with this many more positions that are not written yet."""
        assert self.buffer is not None
        self.buffer = with_room(self.buffer, self.length, self.length + tokens, self.least_growth)
        return [self.buffer[:, 0, : self.length + tokens]]

    def advance(self, tokens: int) -> None:
        assert self.buffer is not None
        self.keys = self.values = self.buffer[:, :, : self.length + tokens]
        self.length, self.is_initialized = self.length + tokens, True
        self.is_changing = False

    def take_back(self, tokens: int, ops: Ops) -> None:
        if tokens:
            self.advance(-tokens)

    def fixed_shape(self, tensor: Tensor) -> tuple[int, ...]:
        return tensor.shape[::3]

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        latents = self.append([key_states[:, 0]], Ops()).unsqueeze(1)
        return latents, latents

    def tensors(self) -> tuple[Tensor, ...]:
        return () if self.buffer is None else (self.buffer,)

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> None:
        if self.buffer is not None:
            self.buffer = change(self.buffer)
            self.advance(0)


class LayerGroup:
    """The same layer of several caches, whose tokens lie one after another in a single row."""

    def __init__(self, layers: Sequence[Any], counts: Sequence[int]) -> None:
        self.layers, self.counts = layers, counts

    def pieces(self, tokens: int) -> list[tuple[Any, slice]]:
        starts = itertools.accumulate(self.counts, initial=0)
        return [
            (layer, slice(start + (span.start or 0), start + (span.stop or count)))
            for layer, count, start in zip(self.layers, self.counts, starts, strict=False)
            for _, span in layer.pieces(count)
        ]


def on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
