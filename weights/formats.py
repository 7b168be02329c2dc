"""The packed formats: MXFP4, and the int8 and int4-g64 of prepared containers. A low nibble is an even column."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
CODES = torch.tensor([*MAGNITUDES, *(-value for value in MAGNITUDES)], dtype=torch.float32, device="cpu")
SCALES = torch.tensor([*(2.0 ** (byte - 127) for byte in range(255)), torch.nan], dtype=torch.float32, device="cpu")
TensorSpecs = dict[str, tuple[torch.dtype, tuple[int, ...]]]  # the dtype and shape of tensors, by name
LEAST_SCALE = 1e-20
SLAB_VALUES = 1 << 22  # values that are decoded or encoded at a time


class Format(NamedTuple):
    """Four-bit codes stand for `values`, and eight-bit codes for themselves."""

    name: str
    suffixes: tuple[str, str]  # of the tensors of codes and of scales
    scale_dtype: torch.dtype
    group: int  # the columns that share a scale, or 0 for a whole row
    values: Tensor | None
    encode: Callable[[Tensor], tuple[Tensor, Tensor]]  # `[rows, groups, group]` to a code each, and scales

    def fits(self, columns: int) -> bool:
        return columns % (self.group or 1) == 0

    def tensors(self, rows: int, columns: int) -> TensorSpecs:
        """What holds a matrix, by the ends of the names."""
        if not self.fits(columns):
            raise ValueError(
                f"{self.name} needs a multiple of {self.group} columns, and a {rows} x {columns} matrix has not"
            )
        codes = (rows, columns if self.values is None else columns // 2)
        scales = (rows, columns // self.group) if self.group else (rows,)
        return {self.suffixes[0]: (torch.uint8, codes), self.suffixes[1]: (self.scale_dtype, scales)}

    def __reduce__(self) -> str:
        return self.name.split("-")[0].upper()  # copies and pickles stay the one object


def encode_mxfp4(blocks: Tensor) -> tuple[Tensor, Tensor]:
    largest = blocks.abs().amax(-1)
    half_mantissa, exponent = torch.frexp(largest)
    scale = (exponent + (half_mantissa >= 0.875) + 124).masked_fill(largest == 0, 0).clamp(0, 254)
    magnitude = blocks.abs() / SCALES[scale].unsqueeze(-1)
    midpoints = (CODES[:7] + CODES[1:8]) / 2
    below, above = (torch.bucketize(magnitude, midpoints, right=right) for right in (False, True))
    return torch.where(below % 2 == 0, below, above) + 8 * blocks.signbit(), scale


def encode_integers(blocks: Tensor, largest: int, zero: int) -> tuple[Tensor, Tensor]:
    scale = (blocks.abs().amax(-1, keepdim=True) / largest).clamp(min=LEAST_SCALE)
    return (blocks / scale).round_().to(torch.int8).add_(zero).view(torch.uint8), scale.squeeze(-1)


PREPARED = ("weight", "weight.qs")
INT4_VALUES = torch.arange(-8, 8, dtype=torch.float32, device="cpu")
MXFP4 = Format("MXFP4", ("weight_packed", "weight_scale"), torch.uint8, 32, CODES, encode_mxfp4)
INT8 = Format("int8", PREPARED, torch.float32, 0, None, lambda blocks: encode_integers(blocks, 127, 0))
INT4 = Format("int4-g64", PREPARED, torch.float32, 64, INT4_VALUES, lambda blocks: encode_integers(blocks, 7, 8))

FORMATS = {format.name: format for format in (MXFP4, INT8, INT4)}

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
                "group_size": MXFP4.group,
                "symmetric": True,
                "scale_dtype": "torch.uint8",
            },
        }
    },
}


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(len(tensor), -1).contiguous().view(torch.uint8)


def cpu_address(tensor: Tensor) -> int:
    if not tensor.is_cpu:
        raise ValueError(f"The input is on the CPU, and the weights are on {tensor.device}")
    return tensor.data_ptr()


class PackedMatrix(NamedTuple):
    """Both tensors are contiguous `[rows, bytes]`, so that float32 scales may lie at any offset of a file."""

    format: Format
    codes: Tensor
    scales: Tensor

    @classmethod
    def quantize(cls, weight: Tensor, format: Format = MXFP4) -> "PackedMatrix":
        format.tensors(*weight.shape)
        wide = weight.detach().to("cpu", torch.float32)
        if not wide.isfinite().all():
            raise ValueError(f"A matrix that holds NaN or infinity cannot be packed as {format.name}")
        codes, scales = format.encode(wide.unflatten(1, (-1, format.group or wide.shape[1])))
        codes = codes.to(torch.uint8).flatten(1)
        codes = codes if format.values is None else codes[:, ::2] + 16 * codes[:, 1::2]
        return cls(format, codes.contiguous(), as_bytes(scales.to(format.scale_dtype)))

    @property
    def shape(self) -> tuple[int, int]:
        rows, width = self.codes.shape
        return rows, width if self.format.values is None else 2 * width

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def to(self, device: torch.device) -> "PackedMatrix":
        return PackedMatrix(self.format, self.codes.to(device), self.scales.to(device))

    def addresses(self) -> tuple[int, int]:
        return cpu_address(self.codes), cpu_address(self.scales)

    def stored(self) -> dict[str, Tensor]:
        """The tensors as a checkpoint has them. Float32 scales are copied, since torch needs them aligned."""
        _, (dtype, shape) = self.format.tensors(*self.shape).values()
        scales = self.scales if dtype == torch.uint8 else self.scales.clone().view(dtype).view(shape)
        return dict(zip(self.format.suffixes, (self.codes, scales), strict=True))

    def slabs(self) -> Iterator["PackedMatrix"]:
        height = max(1, SLAB_VALUES // self.shape[1])
        for codes, scales in zip(self.codes.split(height), self.scales.split(height), strict=True):
            yield PackedMatrix(self.format, codes, scales)

    def decode(self, device: torch.device | str = "cpu") -> Tensor:
        """The values, in float32."""
        codes, scales = (tensor.to(device) for tensor in self.stored().values())
        if (table := self.format.values) is None:
            values = codes.view(torch.int8).float()
        else:
            pairs = torch.stack([table.repeat(16), table.repeat_interleave(16)], dim=1).to(device)
            values = pairs.view(torch.int64).flatten().index_select(0, codes.flatten().int()).view(torch.float32)
        scales = SCALES.to(device)[scales.int()] if scales.dtype == torch.uint8 else scales
        return values.view(scales.numel(), -1).mul_(scales.view(-1, 1)).view(self.shape)

    def __deepcopy__(self, memo: dict[int, object]) -> "PackedMatrix":
        return self  # nothing writes to it, and a copy would pull mapped files into memory
