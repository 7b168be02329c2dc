"""The packed weight formats, and `PackedMatrix`, which holds a matrix in any of them.

A packed matrix `[rows, columns]` is two tensors: a *code* for each weight, and a *scale* for each group of columns.
A weight is its code's value times its scale. Four-bit codes lie two to a byte, with the even column in the low nibble.

| Format   | A code's value             | Scales                             | Found in              |
|----------|----------------------------|------------------------------------|-----------------------|
| MXFP4    | A four-bit float (E2M1)    | A power of two for each 32 columns | Released checkpoints  |
| int8     | The signed byte            | A float32 for each row             | Prepared containers   |
| int4-g64 | The nibble minus 8         | A float32 for each 64 columns      | Prepared containers   |

docs/architecture.md lists the steps for adding a format.

Packed routed experts are always MXFP4, which banks.py and the slots in offload/ rely on.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

SLAB_VALUES = 1 << 22  # A large matrix is decoded or encoded in slabs of rows that hold about this many values.

Shape = tuple[int, ...]
TensorSpecs = dict[str, tuple[torch.dtype, Shape]]  # The dtype and the shape of some tensors, by name.


class Format(NamedTuple):
    """How one format stores a matrix. Each instance is listed in `FORMATS`."""

    name: str
    suffixes: tuple[str, str]  # In a checkpoint, the names of the codes and of the scales end with these.
    scale_dtype: torch.dtype  # A uint8 scale is an exponent, as in MXFP4. A float32 one is the factor itself.
    group_size: int  # This many columns share a scale. With 0, a whole row does.
    nibble_values: Tensor | None  # These are the values of the 16 four-bit codes. With None, codes are signed bytes.
    # It maps float32 weights `[rows, groups, group_size]` to codes of the same shape, and scales `[rows, groups]`.
    encode: Callable[[Tensor], tuple[Tensor, Tensor]]

    @property
    def codes_per_byte(self) -> int:
        return 1 if self.nibble_values is None else 2

    def fits(self, columns: int) -> bool:
        """Tell whether a row of this length is a whole number of groups."""
        return not self.group_size or columns % self.group_size == 0

    def check_fits(self, rows: int, columns: int) -> None:
        if not self.fits(columns):
            raise ValueError(
                f"{self.name} needs a multiple of {self.group_size} columns, and a {rows} x {columns} matrix has not"
            )

    def stored_shapes(self, rows: int, columns: int) -> tuple[Shape, Shape]:
        """Return the shapes of a matrix's codes and of its scales, as a checkpoint has them."""
        self.check_fits(rows, columns)
        codes_shape = (rows, columns // self.codes_per_byte)
        scales_shape = (rows, columns // self.group_size) if self.group_size else (rows,)
        return codes_shape, scales_shape

    def tensor_specs(self, rows: int, columns: int) -> TensorSpecs:
        """Describe a matrix's codes and then its scales, under the suffixes of their names."""
        codes_suffix, scales_suffix = self.suffixes
        codes_shape, scales_shape = self.stored_shapes(rows, columns)
        return {codes_suffix: (torch.uint8, codes_shape), scales_suffix: (self.scale_dtype, scales_shape)}

    def __reduce__(self) -> tuple[Callable[[str], "Format"], tuple[str]]:
        return format_named, (self.name,)  # A copy or a pickle gives the same object back.


# MXFP4

MXFP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # A code's three low bits choose one of these.
MXFP4_SIGN_BIT = 8
MXFP4_VALUES = torch.tensor(
    [*MXFP4_MAGNITUDES, *(-magnitude for magnitude in MXFP4_MAGNITUDES)], dtype=torch.float32, device="cpu"
)
EXPONENT_BIAS = 127
MAX_SCALE_BYTE = 254  # The byte 255 stands for NaN.
MXFP4_SCALES = torch.tensor(
    [*(2.0 ** (byte - EXPONENT_BIAS) for byte in range(MAX_SCALE_BYTE + 1)), torch.nan],
    dtype=torch.float32,
    device="cpu",
)


def encode_mxfp4(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Round as compressed-tensors does. The scale brings a group's largest magnitude into `[3.5, 7)`."""
    largest = groups.abs().amax(-1)
    mantissa, exponent = torch.frexp(largest)
    # The mantissa lies in [1/2, 1), so a scale of 2^(exponent - 3) gives [4, 8). From 7 upwards, it is doubled.
    scale_exponent = torch.where(mantissa >= 7 / 8, exponent - 2, exponent - 3)
    scale_bytes = (scale_exponent + EXPONENT_BIAS).masked_fill(largest == 0, 0).clamp(0, MAX_SCALE_BYTE)

    magnitudes = groups.abs() / MXFP4_SCALES[scale_bytes].unsqueeze(-1)
    levels = MXFP4_VALUES[:MXFP4_SIGN_BIT]
    midpoints = (levels[:-1] + levels[1:]) / 2
    # These differ only for a magnitude that lies on a midpoint, which then takes the even code.
    ties_down = torch.bucketize(magnitudes, midpoints, right=False)
    ties_up = torch.bucketize(magnitudes, midpoints, right=True)
    codes = torch.where(ties_down % 2 == 0, ties_down, ties_up)
    return torch.where(groups.signbit(), codes + MXFP4_SIGN_BIT, codes), scale_bytes


MXFP4 = Format(
    name="MXFP4",
    suffixes=("weight_packed", "weight_scale"),
    scale_dtype=torch.uint8,
    group_size=32,
    nibble_values=MXFP4_VALUES,
    encode=encode_mxfp4,
)

# This is the `quantization_config` that a model with MXFP4 weights is saved with, unless it came with its own.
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
                "group_size": MXFP4.group_size,
                "symmetric": True,
                "scale_dtype": "torch.uint8",
            },
        }
    },
}


# int8 and int4-g64

PREPARED_SUFFIXES = ("weight", "weight.qs")
MIN_INTEGER_SCALE = 1e-20  # A group of zeros would otherwise be divided by zero.


def encode_integers(groups: Tensor, max_value: int, zero_point: int) -> tuple[Tensor, Tensor]:
    """Scale each group's largest magnitude to `max_value`, round half to even, and add `zero_point`."""
    scales = (groups.abs().amax(-1, keepdim=True) / max_value).clamp(min=MIN_INTEGER_SCALE)
    codes = (groups / scales).round_().to(torch.int8).add_(zero_point)
    return codes.view(torch.uint8), scales.squeeze(-1)


INT8 = Format(
    name="int8",
    suffixes=PREPARED_SUFFIXES,
    scale_dtype=torch.float32,
    group_size=0,
    nibble_values=None,
    encode=functools.partial(encode_integers, max_value=127, zero_point=0),
)

INT4 = Format(
    name="int4-g64",
    suffixes=PREPARED_SUFFIXES,
    scale_dtype=torch.float32,
    group_size=64,
    nibble_values=torch.arange(-8, 8, dtype=torch.float32, device="cpu"),
    encode=functools.partial(encode_integers, max_value=7, zero_point=8),
)

FORMATS = {format.name: format for format in (MXFP4, INT8, INT4)}


def format_named(name: str) -> Format:
    return FORMATS[name]


# A matrix in any format


class PackedMatrix(NamedTuple):
    """A matrix in a packed format, which nothing writes to.

    Both tensors are contiguous uint8 `[rows, bytes]`, so that float32 scales may lie at any offset of a mapped file.
    """

    format: Format
    codes: Tensor
    scales: Tensor

    @classmethod
    def quantize(cls, weight: Tensor, format: Format = MXFP4) -> "PackedMatrix":
        """Round a float matrix `[rows, columns]` to a format. The result is on the CPU."""
        rows, columns = weight.shape
        format.check_fits(rows, columns)
        weight = weight.detach().to("cpu", torch.float32)
        if not weight.isfinite().all():
            raise ValueError(f"A matrix that holds NaN or infinity cannot be packed as {format.name}")

        groups = weight.unflatten(1, (-1, format.group_size or columns))
        codes, scales = format.encode(groups)
        codes = codes.to(torch.uint8).flatten(1)
        if format.codes_per_byte == 2:
            codes = codes[:, ::2] + 16 * codes[:, 1::2]
        return cls(format, codes.contiguous(), as_bytes(scales.to(format.scale_dtype)))

    @property
    def shape(self) -> tuple[int, int]:
        """The `[rows, columns]` of the decoded matrix."""
        rows, row_bytes = self.codes.shape
        return rows, row_bytes * self.format.codes_per_byte

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def to(self, device: torch.device) -> "PackedMatrix":
        return PackedMatrix(self.format, self.codes.to(device), self.scales.to(device))

    def addresses(self) -> tuple[int, int]:
        """Return the addresses of the codes and of the scales, for a CPU kernel."""
        return cpu_address(self.codes), cpu_address(self.scales)

    def stored(self) -> dict[str, Tensor]:
        """Return the codes and then the scales as a checkpoint has them, under the suffixes of their names."""
        codes_suffix, scales_suffix = self.format.suffixes
        return {codes_suffix: self.codes, scales_suffix: self.typed_scales()}

    def typed_scales(self) -> Tensor:
        """Return the scales in their own dtype. Float32 ones are copied, since torch needs them aligned."""
        _, scales_shape = self.format.stored_shapes(*self.shape)
        if self.format.scale_dtype == torch.uint8:
            return self.scales
        return self.scales.clone().view(self.format.scale_dtype).view(scales_shape)

    def slabs(self) -> Iterator["PackedMatrix"]:
        """Cut the matrix into slabs of rows, each small enough to decode at once."""
        _, columns = self.shape
        slab_rows = max(1, SLAB_VALUES // columns)
        for codes, scales in zip(self.codes.split(slab_rows), self.scales.split(slab_rows), strict=True):
            yield PackedMatrix(self.format, codes, scales)

    def decode(self, device: torch.device | str = "cpu") -> Tensor:
        """Return the weights as float32 `[rows, columns]`."""
        codes = self.codes.to(device)
        if self.format.nibble_values is None:
            values = codes.view(torch.int8).float()
        else:
            values = decode_nibbles(codes, self.format.nibble_values)

        scales = self.typed_scales().to(device)
        if scales.dtype == torch.uint8:
            scales = MXFP4_SCALES.to(device)[scales.int()]
        groups = values.view(scales.numel(), -1)
        return groups.mul_(scales.view(-1, 1)).view(self.shape)

    def __deepcopy__(self, memo: dict[int, object]) -> "PackedMatrix":
        return self  # Nothing writes to it, and a copy would pull mapped files into memory.


def decode_nibbles(codes: Tensor, nibble_values: Tensor) -> Tensor:
    """Return the float32 values of bytes that hold two codes each, as one flat tensor."""
    low_values = nibble_values.repeat(16)
    high_values = nibble_values.repeat_interleave(16)
    pairs = torch.stack([low_values, high_values], dim=1).to(codes.device)
    # With each byte's two floats taken as one int64, a single look-up decodes both.
    table = pairs.view(torch.int64).flatten()
    return table.index_select(0, codes.flatten().int()).view(torch.float32)


def as_bytes(tensor: Tensor) -> Tensor:
    """Return a tensor `[rows, ...]` as contiguous uint8 `[rows, bytes]`."""
    return tensor.reshape(len(tensor), -1).contiguous().view(torch.uint8)


def cpu_address(tensor: Tensor) -> int:
    """Return the address of weights for a CPU kernel, which must never be given one on another device."""
    if not tensor.is_cpu:
        raise ValueError(f"The input is on the CPU, and the weights are on {tensor.device}")
    return tensor.data_ptr()
