"""A cache at one moment."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .layers import KDAState

# In place of ids. The marks below these stand for the rows of images.
PADDING, UNKNOWN = -1, -2


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Its tensors lie on the host, and nothing writes to them. The dictionaries are by layer."""

    tokens: Tensor
    states: dict[int, KDAState]
    latents: tuple[dict[int, Tensor], ...]  # consecutive spans of the tokens, which later snapshots share

    @property
    def length(self) -> int:
        return self.tokens.shape[1]

    def joined(self, layer: int) -> Tensor:
        return torch.cat([span[layer] for span in self.latents], dim=2)
