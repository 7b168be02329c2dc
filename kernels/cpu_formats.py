"""How each weight format becomes registers.

A matrix is two row-major arrays: its codes, which for a float format are the values themselves, and its scales. A row
is decoded a step at a time. A step is STEP adjacent columns, which make eight registers of floats. A decoder gives
them in whatever order is cheapest, and the activations are put in that order once.

Where the CPU multiplies bf16 itself, each format but float32 also has a paired form for bf16 activations. A 32-bit
word then holds two values, so a step is four registers. float32 scales are then applied to the sums, so that the
products stay exact.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from .cpu_runtime import jitable
from .cpu_vectors import (
    F32_VECTOR,
    HAS_BF16_PAIRS,
    I8,
    I8_VECTOR,
    I16_VECTOR,
    I32_VECTOR,
    I64,
    LANES,
    REGISTER_BYTES,
    Emitter,
    Value,
    VectorType,
    constant,
    interleave_order,
)

STEP = 8 * LANES  # One register of four-bit codes holds this many columns.
BYTE_PER_LANE = VectorType(I8, LANES)

# An order lists the column of each value in a step's eight registers, one register after another.
NATURAL_ORDER = np.arange(STEP)
# Each two registers hold the even and the odd columns of one stretch.
EVEN_ODD_ORDER = NATURAL_ORDER.reshape(4, LANES, 2).transpose(0, 2, 1).flatten()
# Each lane holds eight adjacent columns, one in each register, as it does in a register of four-bit codes.
LANE_ORDER = NATURAL_ORDER.reshape(LANES, 8).T.flatten()
# The same, with the columns `i` and `i + 4` of a lane in adjacent registers, which are then packed into pairs.
PAIRED_LANE_ORDER = LANE_ORDER.reshape(2, 4, LANES).transpose(1, 0, 2).flatten()

INT4_GROUP_SIZE = 64
MXFP4_GROUP_SIZE = 32
MXFP4_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
MXFP4_VALUES = np.append(MXFP4_MAGNITUDES, -MXFP4_MAGNITUDES)
MXFP4_SCALES = np.append(2.0 ** np.arange(-127, 128), np.nan)


class Nibbles(NamedTuple):
    """What the products of few tokens need of a four-bit format, so that they can skip the decoding to floats.

    `to_bytes` turns each code into a small unsigned byte, and a weight is `(byte - zero_point) * unit * scale`.
    """

    values: np.ndarray  # These are the values of the 16 codes, before their scale.
    zero_point: int
    unit: float
    to_bytes: Callable[[Emitter, Value], list[Value]]  # It gives a register for the low nibbles and one for the high.
    lane_scales: Callable[[Emitter, Value], Value]  # It gives the scale of each lane's eight columns.


class Format(NamedTuple):
    """A weight format as the kernels see it.

    `decode(emit, codes, scales)` emits the eight registers of the step at those pointers. It applies MXFP4's scales,
    and leaves out those that are float32.
    """

    code_bits: int
    decode: Callable[[Emitter, Value, Value], list[Value]]
    order: np.ndarray
    scale_bytes: int = 0
    group_size: int = 0  # This many columns share a scale. 0 stands for a whole row.
    nibbles: Nibbles | None = None
    is_paired: bool = False

    @property
    def step_words(self) -> int:
        """The 32-bit words that a step of decoded weights, or of activations, takes."""
        return STEP // 2 if self.is_paired else STEP

    @property
    def step_code_bytes(self) -> int:
        return STEP * self.code_bits // 8

    @property
    def has_row_scale(self) -> bool:
        return self.scale_bytes > 0 and self.group_size == 0

    @property
    def has_float_group_scales(self) -> bool:
        return self.scale_bytes == 4 and self.group_size > 0

    def pack_if_paired(self, emit: Emitter, registers: list[Value]) -> list[Value]:
        """Turn a step's eight registers of floats into four of bf16 pairs, if this format is paired."""
        if not self.is_paired:
            return registers
        return [emit.pack_bf16(even, odd) for even, odd in zip(registers[::2], registers[1::2], strict=True)]

    def load_weights(self, emit: Emitter, codes: Value, scales: Value) -> list[Value]:
        """Return a step's weights. They lack a row's scale, and a paired format's also lack float32 group scales."""
        registers = self.decode(emit, codes, scales)
        if self.has_float_group_scales and not self.is_paired:
            scaled = []
            for index, register in enumerate(registers):
                group = LANES * index // self.group_size
                scaled.append(emit.builder.fmul(register, emit.broadcast(scales, 4 * group)))
            return scaled
        return self.pack_if_paired(emit, registers)

    def locate_step(self, emit: Emitter, codes: Value, scales: Value, step: Value) -> tuple[Value, Value]:
        """Return the pointers to a step's codes and scales, given those to its row's."""
        if self.group_size > STEP:
            group = emit.builder.udiv(step, I64(self.group_size // STEP))
            scales = emit.at(scales, group, self.scale_bytes)
        elif self.group_size:
            scales = emit.at(scales, step, STEP // self.group_size * self.scale_bytes)
        return emit.at(codes, step, self.step_code_bytes), scales


# Floats and int8


def decode_float32(emit: Emitter, codes: Value, scales: Value) -> list[Value]:
    return [emit.load(F32_VECTOR, codes, REGISTER_BYTES * index) for index in range(8)]


def decode_bfloat16(emit: Emitter, codes: Value, scales: Value) -> list[Value]:
    registers = []
    for index in range(4):
        registers += emit.unpack_bf16(emit.load(I32_VECTOR, codes, REGISTER_BYTES * index))
    return registers


def decode_int8(emit: Emitter, codes: Value, scales: Value) -> list[Value]:
    registers = []
    for index in range(8):
        integers = emit.builder.sext(emit.load(BYTE_PER_LANE, codes, LANES * index), I32_VECTOR)
        registers.append(emit.builder.sitofp(integers, F32_VECTOR))
    return registers


# Four-bit formats. A byte holds an even column in its low nibble, and the next column in its high one.


def load_nibbles(emit: Emitter, codes: Value) -> list[Value]:
    """Load a step's codes as two registers of bytes: the low nibbles, and the high ones."""
    packed = emit.load(I8_VECTOR, codes)
    low = emit.builder.and_(packed, constant(I8_VECTOR, 15))
    high = emit.builder.lshr(packed, constant(I8_VECTOR, 4))
    return [low, high]


def load_nibble_pairs(emit: Emitter, nibbles: Nibbles, codes: Value) -> list[Value]:
    """Load a step's weights, before their scales, as four registers of bf16 pairs in `PAIRED_LANE_ORDER`."""
    bf16_values = nibbles.values.astype("<f4").view("<i2")[1::2].tolist()
    table = I16_VECTOR(bf16_values * 2)  # The lookup reads five bits, and the fifth belongs to another code.
    registers = []
    for shift in 0, 4, 8, 12:
        indices = emit.builder.lshr(emit.load(I32_VECTOR, codes), constant(I32_VECTOR, shift))
        registers.append(emit.lookup_i16(table, indices))
    return registers


def decode_int4(emit: Emitter, codes: Value, scales: Value) -> list[Value]:
    builder = emit.builder
    unsigned = []
    for index in range(4):
        packed = builder.zext(emit.load(BYTE_PER_LANE, codes, LANES * index), I32_VECTOR)
        unsigned.append(builder.and_(packed, constant(I32_VECTOR, 15)))
        unsigned.append(builder.lshr(packed, constant(I32_VECTOR, 4)))
    return [builder.sitofp(builder.sub(register, constant(I32_VECTOR, 8)), F32_VECTOR) for register in unsigned]


def int4_lane_scales(emit: Emitter, scales: Value) -> Value:
    num_groups = max(1, STEP // INT4_GROUP_SIZE)
    return emit.concatenate([emit.broadcast(scales, 4 * group, LANES // num_groups) for group in range(num_groups)])


def lookup_by_mxfp4_scale(emit: Emitter, scales: Value, name: str, table: np.ndarray) -> list[Value]:
    """Let each MXFP4 group of a step pick a row of `table [256, ...]` by its scale's byte.

    A group's codes are 16 bytes of a register. The result has a register for each 16 bytes of a row, in which every
    group's pick lies level with its codes.
    """
    start = emit.constant_table(name, table.tobytes())
    entry_bytes = table.nbytes // 256
    rows = []
    for group in range(REGISTER_BYTES // 16):
        scale_byte = emit.builder.zext(emit.load(I8, scales, group), I64)
        rows.append(emit.at(start, scale_byte, entry_bytes))
    registers = []
    for offset in range(0, entry_bytes, 16):
        registers.append(emit.concatenate([emit.load(VectorType(I8, 16), row, offset) for row in rows]))
    return registers


def mxfp4_bf16_table() -> np.ndarray:
    """Return `[256, 2, 16]`: for each scale, the low and the high bytes of its 16 values in bf16, which is exact."""
    with np.errstate(over="ignore"):
        values = np.outer(MXFP4_SCALES, MXFP4_VALUES).astype("<f4")
    return values.view(np.uint8).reshape(256, 16, 4)[..., 2:].transpose(0, 2, 1)


def decode_mxfp4(emit: Emitter, codes: Value, scales: Value) -> list[Value]:
    """Look up the two bytes of each scaled weight as bf16, and zip them. This needs no multiplication."""
    low_table, high_table = lookup_by_mxfp4_scale(emit, scales, "mxfp4_values", mxfp4_bf16_table())
    registers = []
    for nibbles in load_nibbles(emit, codes):
        low_bytes = emit.lookup_bytes(low_table, nibbles)
        high_bytes = emit.lookup_bytes(high_table, nibbles)
        for half in 0, 1:
            registers += emit.unpack_bf16(emit.shuffle(low_bytes, high_bytes, interleave_order(half)))
    return registers


def mxfp4_order() -> np.ndarray:
    """Follow the columns through `decode_mxfp4`."""
    columns = []
    for nibble in 0, 1:
        for half in 0, 1:
            source_bytes = np.array(interleave_order(half)[::2])
            for parity in 0, 1:
                columns.append(2 * source_bytes[parity::2] + nibble)
    return np.concatenate(columns)


def mxfp4_bytes(emit: Emitter, codes: Value) -> list[Value]:
    """Map the values -6 to 6, which are multiples of a half, to the bytes 0 to 24."""
    table = I8_VECTOR([int(2 * value) + 12 for value in MXFP4_VALUES] * (REGISTER_BYTES // 16))
    return [emit.lookup_bytes(table, nibbles) for nibbles in load_nibbles(emit, codes)]


def mxfp4_lane_scales(emit: Emitter, scales: Value) -> Value:
    table = MXFP4_SCALES.astype("<f4").repeat(4)  # A group spans four lanes.
    (lane_scales,) = lookup_by_mxfp4_scale(emit, scales, "mxfp4_scales", table)
    return emit.builder.bitcast(lane_scales, F32_VECTOR)


# The table of formats

INT4_NIBBLES = Nibbles(np.arange(-8, 8), zero_point=8, unit=1, to_bytes=load_nibbles, lane_scales=int4_lane_scales)
MXFP4_NIBBLES = Nibbles(MXFP4_VALUES, zero_point=12, unit=0.5, to_bytes=mxfp4_bytes, lane_scales=mxfp4_lane_scales)

# The key is a float matrix's dtype, or the name of a packed matrix's format.
NAMED_FORMATS: dict[torch.dtype | str, Format] = {
    torch.float32: Format(32, decode_float32, NATURAL_ORDER),
    torch.bfloat16: Format(16, decode_bfloat16, EVEN_ODD_ORDER),
    "int8": Format(8, decode_int8, NATURAL_ORDER, scale_bytes=4),
    "int4-g64": Format(4, decode_int4, EVEN_ODD_ORDER, scale_bytes=4, group_size=INT4_GROUP_SIZE, nibbles=INT4_NIBBLES),
    "MXFP4": Format(4, decode_mxfp4, mxfp4_order(), scale_bytes=1, group_size=MXFP4_GROUP_SIZE, nibbles=MXFP4_NIBBLES),
}
# Compiled code knows a format by its `format_id`, which is its index in this list.
FORMATS = list(NAMED_FORMATS.values())
FORMAT_IDS = {name: format_id for format_id, name in enumerate(NAMED_FORMATS)}
# This maps each of those ids to the one to use with bf16 activations.
BF16_FORMAT_IDS = list(range(len(FORMATS)))
if HAS_BF16_PAIRS:  # Every format but the first, which is float32, gets a paired form.
    BF16_FORMAT_IDS[1:] = range(len(FORMATS), 2 * len(FORMATS) - 1)
    FORMATS += [fmt._replace(is_paired=True) for fmt in FORMATS[1:]]

# Compiled code reads a format's properties from these arrays, by its id.
STEP_WORDS = np.array([fmt.step_words for fmt in FORMATS], np.int64)
ORDERS = np.array([fmt.order for fmt in FORMATS], np.int64)
CODE_BITS = np.array([fmt.code_bits for fmt in FORMATS], np.int64)
SCALE_BYTES = np.array([fmt.scale_bytes for fmt in FORMATS], np.int64)
GROUP_SIZES = np.array([fmt.group_size for fmt in FORMATS], np.int64)


@jitable
def row_bytes(format_id: int, columns: int) -> tuple[int, int]:
    """Return the bytes that the codes of so many columns take, and the bytes of their scales."""
    group_size = GROUP_SIZES[format_id]
    code_bytes = columns * CODE_BITS[format_id] // 8
    scale_bytes = SCALE_BYTES[format_id] * (columns // group_size if group_size else 1)
    return code_bytes, scale_bytes


def switch_on_format(
    emit: Emitter, format_id: Value, variant: Value, variants: range, emit_case: Callable[[Format, int], None]
) -> None:
    """Emit `emit_case(fmt, variant)` for every format and variant, and jump to the right one at run time."""
    cases = {}
    for case_id, fmt in enumerate(FORMATS):
        for case_variant in variants:
            cases[case_id * variants.stop + case_variant] = functools.partial(emit_case, fmt, case_variant)
    selector = emit.builder.add(emit.builder.mul(format_id, I64(variants.stop)), variant)
    emit.switch(selector, cases)
