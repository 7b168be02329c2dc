"""How each weight format becomes registers of floats, one step of a row at a time.

A decoder gives a step's columns in whatever order is cheapest. Activations are put in that order once.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from . import cpu_vectors as vectors

LANES, WIDTH = vectors.LANES, vectors.WIDTH
STEP = 8 * LANES  # the columns that one register of four-bit codes holds
FLOAT32, BFLOAT16, MXFP4 = range(3)


class Format(NamedTuple):
    code_bits: int
    columns_per_scale: int  # 0 without scales
    decode: Callable[[vectors.Code, vectors.Value, vectors.Value], list[vectors.Value]]
    order: np.ndarray  # the column of each decoded value

    @property
    def code_bytes(self) -> int:
        return STEP * self.code_bits // 8

    @property
    def scale_bytes(self) -> int:
        return self.columns_per_scale and STEP // self.columns_per_scale


def decode_float32(code: vectors.Code, codes: vectors.Value, scales: vectors.Value) -> list[vectors.Value]:
    return [code.load(vectors.FLOATS, codes, WIDTH * register) for register in range(8)]


def decode_bfloat16(code: vectors.Code, codes: vectors.Value, scales: vectors.Value) -> list[vectors.Value]:
    return [half for register in range(4) for half in code.widen(code.load(vectors.WORDS, codes, WIDTH * register))]


def mxfp4_tables() -> bytes:
    """For each scale, the 16 scaled codes as bf16, which holds them exactly: the low bytes, then the high ones."""
    magnitudes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    scales = np.append(2.0 ** np.arange(-127, 128), np.nan)
    with np.errstate(over="ignore"):
        values = np.outer(scales, [*magnitudes, *-magnitudes]).astype("<f4")
    return values.view(np.uint8).reshape(256, 16, 4)[..., 2:].transpose(0, 2, 1).tobytes()


def decode_mxfp4(code: vectors.Code, codes: vectors.Value, scales: vectors.Value) -> list[vectors.Value]:
    """Sixteen bytes are one block, and a byte shuffle looks up in sixteen bytes: each block gets its scale's table."""
    builder, tables = code.builder, code.table("mxfp4_tables", mxfp4_tables())
    block_scales = [builder.zext(code.load(vectors.I8, scales, block), vectors.I64) for block in range(WIDTH // 16)]
    sixteen = type(vectors.BYTES)(vectors.I8, 16)
    low, high = (
        code.join([code.load(sixteen, code.at(tables, scale, 32), offset) for scale in block_scales])
        for offset in (0, 16)
    )
    packed, values = code.load(vectors.BYTES, codes), []
    for nibbles in builder.and_(packed, vectors.BYTES([15] * WIDTH)), builder.lshr(packed, vectors.BYTES([4] * WIDTH)):
        low_bytes, high_bytes = code.lookup(low, nibbles), code.lookup(high, nibbles)
        for half in 0, 1:
            values += code.widen(code.shuffle(low_bytes, high_bytes, vectors.interleaving(half)))
    return values


def mxfp4_order() -> np.ndarray:
    zipped_bytes = [np.array(vectors.interleaving(half)[::2]) for half in (0, 1)]
    return np.concatenate(
        [2 * byte[parity::2] + nibble for nibble in (0, 1) for byte in zipped_bytes for parity in (0, 1)]
    )


FORMATS = {
    FLOAT32: Format(32, 0, decode_float32, np.arange(STEP)),
    BFLOAT16: Format(16, 0, decode_bfloat16, np.arange(STEP).reshape(4, LANES, 2).transpose(0, 2, 1).flatten()),
    MXFP4: Format(4, 32, decode_mxfp4, mxfp4_order()),
}
# The same as arrays, which compiled code can index.
ORDERS = np.stack([form.order for form in FORMATS.values()]).astype(np.int64)
CODE_BYTES = np.array([form.code_bytes for form in FORMATS.values()], dtype=np.int64)
SCALE_BYTES = np.array([form.scale_bytes for form in FORMATS.values()], dtype=np.int64)
