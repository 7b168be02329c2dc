"""Muon in float32. torch's own orthogonalises in bfloat16, one matrix at a time, which is slow on most CPUs."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

MOMENTUM = 0.9
WEIGHT_DECAY = 0.05


def orthogonalised(matrices: Tensor) -> Tensor:
    """Push the singular values of each matrix in a stack towards 1, by five Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon:
    """Updates all the matrices of one shape as one stack."""

    def __init__(self, matrices: Iterable[nn.Parameter]) -> None:
        self.groups: defaultdict[torch.Size, list[nn.Parameter]] = defaultdict(list)
        for matrix in matrices:
            self.groups[matrix.shape].append(matrix)
        self.averages = {shape: torch.zeros(len(group), *shape) for shape, group in self.groups.items()}

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for shape, group in self.groups.items():
            # An expert that no token chose has no gradient.
            gradients = torch.stack([torch.zeros(shape) if matrix.grad is None else matrix.grad for matrix in group])
            average = self.averages[shape].lerp_(gradients, 1 - MOMENTUM)
            updates = orthogonalised(gradients.lerp_(average, MOMENTUM))
            scale = max(1, shape[0] / shape[1]) ** 0.5
            for matrix, update in zip(group, updates, strict=True):
                matrix.mul_(1 - rate * WEIGHT_DECAY).sub_(update, alpha=rate * scale)
