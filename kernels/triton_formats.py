"""Decoding packed weights in registers, two at a time, with bit operations that build bf16 numbers.

A row of codes is read as 32-bit words. A word holds 2P columns, where P is 4 for the four-bit formats and 2 for int8.
Its columns `p` and `p + P` lie at the same place in its low and its high half, so one shift and one mask decode both.
Doing that to every word gives *plane* `p` of the matrix: the columns `p`, `p + P`, `p + 2P` and so on.

`weights/formats.py` defines the formats. An unpacked matrix takes the same path, as one plane with no scales.
"""

from .triton_launch import tl, triton
from .triton_math import ALWAYS_FLOAT32, as_operand

# The format ids. Kernels compare with these, and the host passes their `.value`.
FLOAT = tl.constexpr(0)
MXFP4 = tl.constexpr(1)
INT8 = tl.constexpr(2)
INT4 = tl.constexpr(3)

FORMAT_IDS = {"MXFP4": MXFP4.value, "int8": INT8.value, "int4-g64": INT4.value}
NUM_PLANES = {FLOAT.value: 1, MXFP4.value: 4, INT8.value: 2, INT4.value: 4}

SIGN_BITS = tl.constexpr(-0x7FFF8000)  # This is 0x80008000 as an int32: the sign bit of each half.
BOTH_128 = tl.constexpr(0x43004300)  # Each half is 128 in bf16, whose last bit is worth 1.


@triton.jit
def low_half_as_float(bits: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Read the low half of each int32 as a bf16. Return it in the dtype in which it is multiplied with `like`."""
    if ALWAYS_FLOAT32 or like.dtype == tl.float32:
        values = (bits << 16).to(tl.float32, bitcast=True)
    else:
        values = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    return values


@triton.jit
def halves_as_floats(bits: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Read both halves of int32 `[rows, words]` as bf16 numbers, which gives `[rows, words, 2]`."""
    return tl.join(low_half_as_float(bits, like), low_half_as_float(bits >> 16, like))


@triton.jit
def load_words(
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    rows: tl.tensor,
    first_word: int,
    like: tl.tensor,
    NUM_ROWS: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    FORMAT: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
) -> tl.tuple:
    """Load a block `[rows, BLOCK_WORDS]` of words, and the scale of each. Words outside the matrix decode to zeros.

    An unpacked matrix gives its values, two for each word. For it and for int8, the scales are only a placeholder.
    """
    long_rows = rows[:, None].to(tl.int64)
    if FORMAT == FLOAT:
        offsets = 2 * first_word + tl.arange(0, 2 * BLOCK_WORDS)
    else:
        offsets = first_word + tl.arange(0, BLOCK_WORDS)
    row_mask = (rows < NUM_ROWS)[:, None]
    word_ptrs = codes_ptr + long_rows * ROW_STRIDE + offsets
    words = tl.load(word_ptrs, mask=row_mask & (offsets < ROW_STRIDE), other=0)

    if FORMAT == MXFP4 or FORMAT == INT4:
        GROUP_WORDS: tl.constexpr = 4 if FORMAT == MXFP4 else 8  # 32 or 64 columns share a scale.
        BLOCK_GROUPS: tl.constexpr = BLOCK_WORDS // GROUP_WORDS
        ROW_GROUPS: tl.constexpr = ROW_STRIDE // GROUP_WORDS
        groups = first_word // GROUP_WORDS + tl.arange(0, BLOCK_GROUPS)
        scale_ptrs = scales_ptr + long_rows * ROW_GROUPS + groups
        scales = tl.load(scale_ptrs, mask=row_mask & (groups < ROW_GROUPS), other=0)
        if FORMAT == MXFP4:
            # The byte is a bf16's exponent field, so 255 is not finite. 0 means 2^-127, which is the subnormal 1 << 6.
            scales = low_half_as_float(tl.maximum(scales.to(tl.int32) << 7, 1 << 6), like)
        else:
            scales = as_operand(scales, like)
        scales = scales[:, :, None].broadcast_to(rows.shape[0], BLOCK_GROUPS, GROUP_WORDS)
        scales = scales.reshape(rows.shape[0], BLOCK_WORDS)
    else:
        scales = words
    return words, scales


@triton.jit
def decode_mxfp4(words: tl.tensor, scales: tl.tensor, plane: int, like: tl.tensor) -> tl.tensor:
    """Decode one plane as `[rows, words, 2]`. The values are exact in bf16."""
    # `tl.dot_scaled` is not used: for sm_90, Triton 3.6 compiles it to 8 instructions a weight, and this takes under 5.
    top_codes = words << (12 - 4 * plane)
    # A code is a sign, two exponent bits and a mantissa bit. With the last three at the foot of a bf16's exponent and
    # the head of its mantissa, that bf16 is the code's value divided by 2^126.
    pairs = halves_as_floats((top_codes & SIGN_BITS) | ((top_codes >> 6) & 0x01C001C0), like)
    return pairs * tl.full((1, 1, 1), 2.0**126, tl.float32).to(pairs.dtype) * scales[:, :, None]


@triton.jit
def decode_int4(words: tl.tensor, scales: tl.tensor, plane: int, like: tl.tensor) -> tl.tensor:
    """Decode one plane as `[rows, words, 2]`. A code stands for `code - 8`, which is `(128 + code) - 136`."""
    pairs = halves_as_floats(((words >> (4 * plane)) & 0x000F000F) | BOTH_128, like)
    return (pairs - tl.full((1, 1, 1), 136, tl.float32).to(pairs.dtype)) * scales[:, :, None]


@triton.jit
def decode_int8(words: tl.tensor, plane: int, like: tl.tensor) -> tl.tensor:
    """Decode one plane as `[rows, words, 2]`. The rows' scales are left to the caller, so this is exact in bf16."""
    low_codes = words >> (8 * plane)
    # Two's complement is (128 + the low seven bits) - 128, or - 256 if the sign bit is set. That bit falls on the last
    # bit of the exponent, and so turns 128 into 256.
    pairs = halves_as_floats((low_codes & 0x007F007F) | BOTH_128, like)
    return pairs - halves_as_floats((low_codes & 0x00800080) | BOTH_128, like)


@triton.jit
def decode(words: tl.tensor, scales: tl.tensor, plane: int, like: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Decode one plane `[rows, 2 * words]` of what `load_words` returned, for a product with `like`."""
    if FORMAT == FLOAT:
        values = words
    else:
        if FORMAT == MXFP4:
            pairs = decode_mxfp4(words, scales, plane, like)
        elif FORMAT == INT4:
            pairs = decode_int4(words, scales, plane, like)
        else:
            pairs = decode_int8(words, plane, like)
        values = pairs.reshape(words.shape[0], 2 * words.shape[1])
    return values
