"""The Muon optimizer, in float32.

torch's own version orthogonalises in bfloat16, one matrix at a time, which is slow on most CPUs.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

MOMENTUM = 0.9
WEIGHT_DECAY = 0.05
NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)


def orthogonalised(matrices: Tensor) -> Tensor:
    """Push the singular values of each of `matrices [count, rows, columns]` towards 1, by Newton-Schulz steps."""
    _, rows, columns = matrices.shape
    if rows > columns:  # The transpose has the smaller Gram matrix.
        return orthogonalised(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    for _ in range(NEWTON_SCHULZ_STEPS):
        # A step computes `a·x + (b·gram + c·gram²) @ x`.
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a)
    return x


class Muon:
    """Updates each matrix by its orthogonalised Nesterov momentum. All matrices of one shape go as one stack."""

    def __init__(self, matrices: Iterable[nn.Parameter]) -> None:
        self.groups: defaultdict[torch.Size, list[nn.Parameter]] = defaultdict(list)
        for matrix in matrices:
            self.groups[matrix.shape].append(matrix)
        self.momenta = {shape: torch.zeros(len(group), *shape) for shape, group in self.groups.items()}

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        for shape, group in self.groups.items():
            # An expert that no token chose has no gradient.
            gradients = torch.stack([torch.zeros(shape) if matrix.grad is None else matrix.grad for matrix in group])
            momentum = self.momenta[shape]
            momentum.lerp_(gradients, 1 - MOMENTUM)
            nesterov_momentum = gradients.lerp_(momentum, MOMENTUM)
            updates = orthogonalised(nesterov_momentum)

            rows, columns = shape
            scale = max(1, rows / columns) ** 0.5
            for matrix, update in zip(group, updates, strict=True):
                matrix.mul_(1 - learning_rate * WEIGHT_DECAY)
                matrix.sub_(update, alpha=learning_rate * scale)
