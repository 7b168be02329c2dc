"""Decoding packed weights two at a time, in the halves of a 32-bit word.

A word holds P pairs: pair `p` is its columns `p` and `p + P`. A matrix's plane `p` is pair `p` of each word.
"""

from . import triton_launch as launch

triton, tl = launch.triton, launch.tl
FLOAT, MXFP4, INT8, INT4 = (tl.constexpr(kind) for kind in range(4))
PLANES = {FLOAT.value: 1, MXFP4.value: 4, INT8.value: 2, INT4.value: 4}


@triton.jit
def as_float(bits: tl.tensor, like: tl.tensor) -> tl.tensor:
    """The bf16 in the low half of each int32, in the dtype that is multiplied with `like`."""
    if launch.WIDENS or like.dtype == tl.float32:
        values = (bits << 16).to(tl.float32, bitcast=True)
    else:
        values = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    return values


@triton.jit
def halves(words: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.join(as_float(words, like), as_float(words >> 16, like))


@triton.jit
def load_words(
    codes: tl.tensor, scales: tl.tensor, rows: tl.tensor, first: int, like: tl.tensor, HEIGHT: tl.constexpr,
    PITCH: tl.constexpr, KIND: tl.constexpr, WORDS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`[rows, WORDS]` from word `first` on, and the scale of each. Those outside the matrix decode to zeros."""
    lines, words = rows[:, None].to(tl.int64), first + tl.arange(0, WORDS)
    if KIND == FLOAT:
        words = 2 * first + tl.arange(0, 2 * WORDS)
    is_inside = (rows < HEIGHT)[:, None]
    packed = tl.load(codes + lines * PITCH + words, is_inside & (words < PITCH), 0)
    factors = packed
    if KIND == MXFP4 or KIND == INT4:
        SHARING: tl.constexpr = 4 if KIND == MXFP4 else 8
        groups = first // SHARING + tl.arange(0, WORDS // SHARING)
        own = tl.load(scales + lines * (PITCH // SHARING) + groups, is_inside & (groups < PITCH // SHARING), 0)
        if KIND == MXFP4:
            own = as_float(tl.maximum(own.to(tl.int32) << 7, 1 << 6), like)  # 0 is 2^-127, and 255 is not finite
        else:
            own = launch.narrowed(own, like)
        factors = own[:, :, None].broadcast_to(rows.shape[0], WORDS // SHARING, SHARING).reshape(rows.shape[0], WORDS)
    return packed, factors


@triton.jit
def decode(words: tl.tensor, factors: tl.tensor, plane: int, like: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """One plane of what `load_words` gave. int8 lacks its rows' scales, and so is exact in bf16, as MXFP4 is."""
    if KIND == FLOAT:
        values = words
    else:
        if KIND == MXFP4:  # a code's bits, at the foot of a bf16's exponent, are its value over 2^126
            top = words << (12 - 4 * plane)
            pairs = halves((top & -0x7FFF8000) | ((top >> 6) & 0x01C001C0), like)
            pairs = pairs * tl.full((1, 1, 1), 2.0**126, tl.float32).to(pairs.dtype) * factors[:, :, None]
        elif KIND == INT4:  # 0x4300 is 128, whose last bit is worth 1
            pairs = halves(((words >> (4 * plane)) & 0x000F000F) | 0x43004300, like)
            pairs = (pairs - tl.full((1, 1, 1), 136, tl.float32).to(pairs.dtype)) * factors[:, :, None]
        else:  # the sign bit makes the second term 256
            low = words >> (8 * plane)
            pairs = halves((low & 0x007F007F) | 0x43004300, like) - halves((low & 0x00800080) | 0x43004300, like)
        values = pairs.reshape(words.shape[0], 2 * words.shape[1])
    return values
