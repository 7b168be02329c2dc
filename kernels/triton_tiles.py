"""The products' kernels: one skeleton for each direction, with the decoding of a tile as their parameter."""

from . import triton_formats as formats
from . import triton_launch as launch
from . import triton_rows as by_row

triton, tl = launch.triton, launch.tl


@triton.jit
def find_tile(tile: int, ids: tl.tensor, starts: tl.tensor, count: int, TOKENS: tl.constexpr) -> tuple:
    """A tile's rows, which of them it owns, its matrix, and whether it has any.

    Without `starts`, each row has a tile, which works only if the row begins a run of ids or an aligned block.
    """
    first, end, matrix, is_used = tile * TOKENS, count, 0, tile >= 0
    if ids is not None:
        if starts is None:
            first, end = tile, tl.minimum(count, (tile // TOKENS + 1) * TOKENS)
            matrix = tl.load(ids + tile)
            is_used = tl.load(ids + tile - 1, tile % TOKENS > 0, -1) != matrix
        else:
            first = tl.load(starts + tile).to(tl.int32)
            matrix, is_used = tl.load(ids + first, first < count, 0), first < count
    tokens = first + tl.arange(0, TOKENS)
    is_own = tokens < end
    if ids is not None:
        is_own &= tl.load(ids + tokens, is_own, -1) == matrix
    return tokens.to(tl.int64), is_own, matrix, is_used


@triton.jit(do_not_specialize=["count"])
def product(
    x: tl.tensor, out: tl.tensor, codes: tl.tensor, scales: tl.tensor, up_codes: tl.tensor, up_scales: tl.tensor,
    ids: tl.tensor, sources: tl.tensor, starts: tl.tensor, count: int, code_stride: tl.tensor, scale_stride: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, PITCH: tl.constexpr, KIND: tl.constexpr, PLANES: tl.constexpr,
    GATE_LIMIT: tl.constexpr, UP_LIMIT: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """`x` is in the order of the planes. The weights are the left operand, since a few tokens suit the narrow side."""
    SPAN: tl.constexpr = COLUMNS // PLANES
    across = tl.cdiv(HEIGHT, ROWS)
    tokens, is_own, matrix, is_used = find_tile(tl.program_id(0) // across, ids, starts, count, TOKENS)
    if is_used:
        rows, lines = tl.program_id(0) % across * ROWS + tl.arange(0, ROWS), tokens
        if sources is not None:
            lines = tl.load(sources + tokens, is_own, 0)
        at_codes, at_scales, like = matrix * code_stride, matrix * scale_stride, tl.zeros((1,), x.dtype.element_ty)
        total, up = tl.zeros((ROWS, TOKENS), tl.float32), tl.zeros((ROWS, TOKENS), tl.float32)
        for step in range(tl.cdiv(WIDTH, COLUMNS)):
            first, columns = step * (SPAN // 2), step * SPAN + tl.arange(0, SPAN)[:, None]
            words, factors = formats.load_words(
                codes + at_codes, scales + at_scales, rows, first, like, HEIGHT, PITCH, KIND, SPAN // 2
            )
            if up_codes is not None:
                up_words, up_factors = formats.load_words(
                    up_codes + at_codes, up_scales + at_scales, rows, first, like, HEIGHT, PITCH, KIND, SPAN // 2
                )
            for plane in tl.static_range(PLANES):
                places = x + lines[None, :] * WIDTH + plane * (WIDTH // PLANES) + columns
                inputs = tl.load(places, is_own[None, :] & (columns < WIDTH // PLANES), 0)
                total = launch.dot(formats.decode(words, factors, plane, like, KIND), inputs, total)
                if up_codes is not None:
                    up = launch.dot(formats.decode(up_words, up_factors, plane, like, KIND), inputs, up)
        if KIND == formats.INT8:
            total *= tl.load(scales + at_scales + rows, rows < HEIGHT, 0)[:, None]
        if up_codes is not None:
            total = by_row.situ(total, up, GATE_LIMIT, UP_LIMIT)
        tl.store(out + tokens[None, :] * HEIGHT + rows[:, None], total, is_own[None, :] & (rows < HEIGHT)[:, None])


@triton.jit(do_not_specialize=["count"])
def transposed_product(
    grad: tl.tensor, out: tl.tensor, codes: tl.tensor, scales: tl.tensor, ids: tl.tensor, starts: tl.tensor, count: int,
    code_stride: tl.tensor, scale_stride: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, PITCH: tl.constexpr,
    KIND: tl.constexpr, PLANES: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes some columns of one plane."""
    across = tl.cdiv(WIDTH, COLUMNS * PLANES) * PLANES
    tokens, is_own, matrix, is_used = find_tile(tl.program_id(0) // across, ids, starts, count, TOKENS)
    if is_used:
        first, plane = tl.program_id(0) % across // PLANES * (COLUMNS // 2), tl.program_id(0) % PLANES
        codes, scales = codes + matrix * code_stride, scales + matrix * scale_stride
        total, like = tl.zeros((TOKENS, COLUMNS), tl.float32), tl.zeros((1,), grad.dtype.element_ty)
        for top in range(0, HEIGHT, ROWS):
            rows = top + tl.arange(0, ROWS)
            slopes = tl.load(grad + tokens[:, None] * HEIGHT + rows, is_own[:, None] & (rows < HEIGHT), 0)
            words, factors = formats.load_words(codes, scales, rows, first, like, HEIGHT, PITCH, KIND, COLUMNS // 2)
            values = formats.decode(words, factors, plane, like, KIND)
            if KIND == formats.INT8:
                values = launch.narrowed(values * tl.load(scales + rows, rows < HEIGHT, 0)[:, None], like)
            total = launch.dot(slopes, values, total)
        columns = (2 * first + tl.arange(0, COLUMNS)) * PLANES + plane
        tl.store(out + tokens[:, None] * WIDTH + columns, total, is_own[:, None] & (columns < WIDTH))
