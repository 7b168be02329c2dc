"""How each weight format becomes registers, one step of a row at a time.

A decoder gives a step's columns in whatever order is cheapest. Activations are put in that order once.
Where the CPU multiplies bf16 itself, each format but float32 has a paired form for bf16 activations: a lane then holds
two values, and float32 scales are applied to sums, so that the products stay exact.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from . import cpu_vectors as vectors

LANES, WIDTH, FLOATS, WORDS, BYTES = vectors.LANES, vectors.WIDTH, vectors.FLOATS, vectors.WORDS, vectors.BYTES
Code = vectors.Code
Value = vectors.Value
every = vectors.every
STEP = 8 * LANES  # the columns that one register of four-bit codes holds
BY_LANE = np.arange(STEP).reshape(LANES, 8).T.flatten()  # each lane of the eight registers holds adjacent columns
EVEN_THEN_ODD = np.arange(STEP).reshape(4, LANES, 2).transpose(0, 2, 1).flatten()
INT4_GROUP = 64
MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
MXFP4_CODES, MXFP4_SCALES = np.append(MAGNITUDES, -MAGNITUDES), np.append(2.0 ** np.arange(-127, 128), np.nan)


class Nibbles(NamedTuple):
    """A four-bit format as small unsigned bytes: a weight is `(byte - zero) * unit * its lane's scale`."""

    values: np.ndarray  # of the 16 codes
    zero: int
    unit: float
    to_bytes: Callable[[Code, Value], list[Value]]
    lane_scales: Callable[[Code, Value], Value]


class Format(NamedTuple):
    code_bits: int
    decode: Callable[[Code, Value, Value], list[Value]]
    order: np.ndarray  # the column of each decoded value
    scale_size: int = 0  # in bytes
    group: int = 0  # the columns that share a scale, or 0 for a whole row
    nibbles: Nibbles | None = None
    paired: bool = False

    @property
    def words(self) -> int:
        """That a step takes in registers."""
        return STEP // 2 if self.paired else STEP

    @property
    def code_bytes(self) -> int:
        return STEP * self.code_bits // 8

    @property
    def has_row_scale(self) -> bool:
        return bool(self.scale_size) and not self.group

    @property
    def has_group_scales(self) -> bool:
        """In float32. `decode` leaves those out, as it does a row's scale."""
        return self.scale_size == 4 and bool(self.group)

    def in_lanes(self, code: Code, registers: list[Value]) -> list[Value]:
        return list(map(code.narrow, registers[::2], registers[1::2])) if self.paired else registers

    def weights(self, code: Code, codes: Value, scales: Value) -> list[Value]:
        """A step's registers, but for a row's scale, and for a group's if they are paired."""
        registers = self.decode(code, codes, scales)
        if self.has_group_scales and not self.paired:
            factors = (code.splat(scales, 4 * (LANES * index // self.group)) for index in range(8))
            return list(map(code.builder.fmul, registers, factors))
        return self.in_lanes(code, registers)

    def step_at(self, code: Code, codes: Value, scales: Value, step: Value) -> tuple[Value, Value]:
        """Where a step's codes and scales lie, given where its row's do."""
        if self.group > STEP:
            scales = code.at(scales, code.builder.udiv(step, vectors.I64(self.group // STEP)), self.scale_size)
        elif self.group:
            scales = code.at(scales, step, STEP // self.group * self.scale_size)
        return code.at(codes, step, self.code_bytes), scales


def decode_float32(code: Code, codes: Value, scales: Value) -> list[Value]:
    return [code.load(FLOATS, codes, WIDTH * register) for register in range(8)]


def decode_bfloat16(code: Code, codes: Value, scales: Value) -> list[Value]:
    return [half for register in range(4) for half in code.widen(code.load(WORDS, codes, WIDTH * register))]


def decode_int8(code: Code, codes: Value, scales: Value) -> list[Value]:
    parts = (code.load(vectors.Vector(vectors.I8, LANES), codes, LANES * register) for register in range(8))
    return [code.builder.sitofp(code.builder.sext(part, WORDS), FLOATS) for part in parts]


def low_and_high_nibbles(code: Code, codes: Value) -> list[Value]:
    packed = code.load(BYTES, codes)
    return [code.builder.and_(packed, every(BYTES, 15)), code.builder.lshr(packed, every(BYTES, 4))]


def int4_scales(code: Code, scales: Value) -> Value:
    return code.join([code.splat(scales, 4 * group, min(LANES, 8)) for group in range(max(1, STEP // INT4_GROUP))])


def decode_int4(code: Code, codes: Value, scales: Value) -> list[Value]:
    builder, values = code.builder, []
    for part in range(4):
        words = builder.zext(code.load(vectors.Vector(vectors.I8, LANES), codes, LANES * part), WORDS)
        values += [builder.and_(words, every(WORDS, 15)), builder.lshr(words, every(WORDS, 4))]
    return [builder.sitofp(builder.sub(value, every(WORDS, 8)), FLOATS) for value in values]


def by_block_scale(code: Code, scales: Value, name: str, table: np.ndarray) -> list[Value]:
    """Sixteen bytes are one MXFP4 block. Each 16 bytes of a `[256, ...]` table, picked by each block's scale."""
    start, size = code.table(name, table.tobytes()), table.nbytes // 256
    picks = (code.builder.zext(code.load(vectors.I8, scales, block), vectors.I64) for block in range(WIDTH // 16))
    entries, sixteen = [code.at(start, pick, size) for pick in picks], vectors.Vector(vectors.I8, 16)
    return [code.join([code.load(sixteen, entry, offset) for entry in entries]) for offset in range(0, size, 16)]


def mxfp4_tables() -> np.ndarray:
    """For each scale, the 16 scaled codes as bf16, which holds them exactly: the low bytes, then the high ones."""
    with np.errstate(over="ignore"):
        values = np.outer(MXFP4_SCALES, MXFP4_CODES).astype("<f4")
    return values.view(np.uint8).reshape(256, 16, 4)[..., 2:].transpose(0, 2, 1)


def decode_mxfp4(code: Code, codes: Value, scales: Value) -> list[Value]:
    (low, high), values = by_block_scale(code, scales, "mxfp4_values", mxfp4_tables()), []
    for nibbles in low_and_high_nibbles(code, codes):
        low_bytes, high_bytes = code.lookup(low, nibbles), code.lookup(high, nibbles)
        for half in 0, 1:
            values += code.widen(code.shuffle(low_bytes, high_bytes, vectors.interleaving(half)))
    return values


def mxfp4_order() -> np.ndarray:
    zipped_bytes = [np.array(vectors.interleaving(half)[::2]) for half in (0, 1)]
    return np.concatenate(
        [2 * byte[parity::2] + nibble for nibble in (0, 1) for byte in zipped_bytes for parity in (0, 1)]
    )


def mxfp4_bytes(code: Code, codes: Value) -> list[Value]:
    table = BYTES([int(2 * value) + 12 for value in MXFP4_CODES] * (WIDTH // 16))
    return [code.lookup(table, nibbles) for nibbles in low_and_high_nibbles(code, codes)]


def mxfp4_scales(code: Code, scales: Value) -> Value:
    (four_each,) = by_block_scale(code, scales, "mxfp4_scales", MXFP4_SCALES.astype("<f4").repeat(4))
    return code.builder.bitcast(four_each, FLOATS)


def nibble_pairs(code: Code, nibbles: Nibbles, codes: Value) -> list[Value]:
    """A step's codes as bf16, in the order `NIBBLE_PAIRS`."""
    table = vectors.HALVES(nibbles.values.astype("<f4").view("<i2")[1::2].tolist() * 2)
    shifted = (code.builder.lshr(code.load(WORDS, codes), every(WORDS, bits)) for bits in (0, 4, 8, 12))
    return [code.lookup_halves(table, indices) for indices in shifted]


NIBBLE_PAIRS = BY_LANE.reshape(2, 4, LANES).transpose(1, 0, 2).flatten()
INT4_NIBBLES = Nibbles(np.arange(-8, 8), 8, 1, low_and_high_nibbles, int4_scales)
MXFP4_NIBBLES = Nibbles(MXFP4_CODES, 12, 0.5, mxfp4_bytes, mxfp4_scales)

# By the dtype or the packed format's name. Compiled code knows a format by its `kind`, which is its place here.
NAMED: dict[Any, Format] = {
    torch.float32: Format(32, decode_float32, np.arange(STEP)),
    torch.bfloat16: Format(16, decode_bfloat16, EVEN_THEN_ODD),
    "int8": Format(8, decode_int8, np.arange(STEP), 4),
    "int4-g64": Format(4, decode_int4, EVEN_THEN_ODD, 4, INT4_GROUP, INT4_NIBBLES),
    "MXFP4": Format(4, decode_mxfp4, mxfp4_order(), 1, 32, MXFP4_NIBBLES),
}
FORMATS, KINDS = list(NAMED.values()), {name: kind for kind, name in enumerate(NAMED)}
PAIRED_KINDS = list(range(len(FORMATS)))  # the kind that takes bf16 activations
if vectors.HAS_PAIRS:
    PAIRED_KINDS[1:] = range(len(FORMATS), 2 * len(FORMATS) - 1)
    FORMATS += [form._replace(paired=True) for form in FORMATS[1:]]
STEP_WORDS = np.array([form.words for form in FORMATS], np.int64)
ORDERS = np.stack([form.order for form in FORMATS]).astype(np.int64)
CODE_BITS, SCALE_SIZES, GROUPS = np.array([(f.code_bits, f.scale_size, f.group) for f in FORMATS], np.int64).T.copy()
