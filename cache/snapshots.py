"""A frozen copy of a cache, and the values that stand in a cache's tokens where there is no token id."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .layers import KDAState

PADDING_ID = -1
UNKNOWN_ID = -2  # The position was fed as an embedding. Every lower value is a hash that stands for a row of an image.


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A cache at one moment. Its tensors lie on the host, and nothing writes to them.

    Attributes:
        tokens: The cache's tokens, `[rows, length]`.
        states: The state of each KDA layer, by the layer's index.
        latent_spans: Consecutive runs of the tokens, each with the latents `[rows, 1, tokens, channels]` of every MLA
            layer, by the layer's index. A later snapshot of the same sequence shares these and adds one of its own.
    """

    tokens: Tensor
    states: dict[int, KDAState]
    latent_spans: tuple[dict[int, Tensor], ...]

    @property
    def length(self) -> int:
        return self.tokens.shape[1]

    @property
    def mla_layer_indices(self) -> list[int]:
        return list(self.latent_spans[0])

    def latents(self, layer_idx: int) -> Tensor:
        """Return all of one MLA layer's latents, as a new tensor `[rows, 1, length, channels]`."""
        return torch.cat([span[layer_idx] for span in self.latent_spans], dim=2)


def has_images(tokens: Tensor) -> bool:
    return bool((tokens < UNKNOWN_ID).any())
