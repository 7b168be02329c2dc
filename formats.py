"""MXFP4: sixteen four-bit codes, and one power of two for each 32 columns."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

BLOCK = 32
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
CODES = torch.tensor([*MAGNITUDES, *(-value for value in MAGNITUDES)], dtype=torch.float32, device="cpu")
SCALES = torch.tensor([*(2.0 ** (byte - 127) for byte in range(255)), torch.nan], dtype=torch.float32, device="cpu")
# The two values of each byte, the low nibble first.
PAIRS = torch.stack([CODES.repeat(16), CODES.repeat_interleave(16)], dim=1)

MXFP4_DESCRIPTION = {
    "quant_method": "compressed-tensors",
    "format": "mxfp4-pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {
        "group_0": {
            "targets": [r"re:.*\.experts\.\d+\.w[123]$"],
            "weights": {
                "type": "float",
                "num_bits": 4,
                "strategy": "group",
                "group_size": BLOCK,
                "symmetric": True,
                "scale_dtype": "torch.uint8",
            },
        }
    },
}


def packed_shapes(rows: int, columns: int) -> dict[str, tuple[int, int]]:
    """The tensors that hold a matrix, by the ends of their names."""
    if columns % BLOCK:
        raise ValueError(f"MXFP4 needs a multiple of {BLOCK} columns, and a {rows} x {columns} matrix has not")
    return {"weight_packed": (rows, columns // 2), "weight_scale": (rows, columns // BLOCK)}


class PackedMatrix(NamedTuple):
    weight_packed: Tensor
    weight_scale: Tensor

    @classmethod
    def quantize(cls, weight: Tensor) -> "PackedMatrix":
        rows, groups = packed_shapes(*weight.shape)["weight_scale"]
        if not weight.isfinite().all():
            raise ValueError("A matrix that holds NaN or infinity cannot be packed as MXFP4")
        blocks = weight.detach().to("cpu", torch.float32).view(rows, groups, BLOCK)
        largest = blocks.abs().amax(-1)
        half_mantissa, exponent = torch.frexp(largest)
        scale = (exponent + (half_mantissa >= 0.875) + 124).masked_fill(largest == 0, 0).clamp(0, 254)
        magnitude = blocks.abs() / SCALES[scale].unsqueeze(-1)
        midpoints = (CODES[:7] + CODES[1:8]) / 2
        below, above = (torch.bucketize(magnitude, midpoints, right=right) for right in (False, True))
        codes = (torch.where(below % 2 == 0, below, above) + 8 * blocks.signbit()).view(rows, -1)
        return cls((codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8), scale.to(torch.uint8))

    def decode(self, device: torch.device | str = "cpu") -> Tensor:
        """The exact values, in float32."""
        packed, scale = self.weight_packed.to(device), self.weight_scale.to(device)
        pairs = PAIRS.to(device).view(torch.int64).flatten().index_select(0, packed.flatten().int())
        blocks = pairs.view(torch.float32).view(*scale.shape, BLOCK)
        return blocks.mul_(SCALES.to(device)[scale.int()].unsqueeze(-1)).flatten(1)


class MatrixBank:
    """Packed matrices of one shape that lie anywhere in a few byte buffers, with no object for each.

    `places[matrix, part]` is a buffer's index and an offset in it, for the codes and then the scales.
    """

    def __init__(self, shape: tuple[int, int], buffers: Sequence[Tensor], places: np.ndarray) -> None:
        self.shape, self.buffers, self.places = shape, buffers, places

    @classmethod
    def of(cls, matrices: Sequence[PackedMatrix]) -> "MatrixBank":
        rows, groups = matrices[0].weight_scale.shape
        buffers = [part.contiguous().view(-1) for matrix in matrices for part in matrix]
        places = np.zeros((len(matrices), 2, 2), dtype=np.int64)
        places[..., 0] = np.arange(len(buffers)).reshape(-1, 2)
        return cls((rows, groups * BLOCK), buffers, places)

    @property
    def nbytes(self) -> int:
        return len(self) * sum(rows * width for rows, width in packed_shapes(*self.shape).values())

    def addresses(self, ids: Sequence[int]) -> np.ndarray:
        """Of these matrices' codes and scales, for now: torch moves a buffer that is shared with another process."""
        places = self.places.take(ids, axis=0)
        return np.array([buffer.data_ptr() for buffer in self.buffers]).take(places[..., 0]) + places[..., 1]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> PackedMatrix:
        parts = zip(self.places[index].tolist(), packed_shapes(*self.shape).values(), strict=True)
        return PackedMatrix(
            *(self.buffers[buffer][at : at + rows * width].view(rows, width) for (buffer, at), (rows, width) in parts)
        )

    def __deepcopy__(self, memo: dict[int, object]) -> "MatrixBank":
        return self  # nothing writes to a bank, and a copy would pull mapped files into memory
