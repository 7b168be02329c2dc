"""The kernels that multiply by packed matrices, one for each direction. `triton_products.py` launches them.

The weights are a stack `[matrices, NUM_ROWS, NUM_COLUMNS]` in any format of `triton_formats.py`. Inputs and outputs are
contiguous, with a row for each token. (Here "token" means any such row, and "row" is kept for the weights.) A *tile* is
up to `BLOCK_TOKENS` adjacent tokens that use the same matrix. Each program computes one block of one tile's output: it
walks along the inner dimension, decodes a block of weights in registers, and adds its product to a float32 sum.

The grid's axes are the blocks of all tiles, the heads, and the splits of the inner dimension.
"""

from .triton_formats import INT8, decode, load_words
from .triton_launch import tl, triton
from .triton_math import as_operand, dot, situ


@triton.jit
def find_tile(
    tile: int,
    matrix_ids_ptr: tl.tensor,
    tile_starts_ptr: tl.tensor,
    num_tokens: int,
    NUM_HEADS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> tuple:
    """Return a tile's tokens `[BLOCK_TOKENS]`, the mask of those that belong to it, its matrix, and whether it has any.

    The host does not know how many tokens each matrix has, so it launches as many tiles as there could be.
    """
    head = tl.program_id(1).to(tl.int64) if NUM_HEADS > 1 else 0
    end = num_tokens
    if matrix_ids_ptr is None:
        # Each head has one matrix, so the tiles are aligned blocks. A plain product has one head.
        start = tile * BLOCK_TOKENS
        matrix = head
        has_tokens = tile >= 0
    elif tile_starts_ptr is None:
        # A tile starts at every token, and is used only if that token begins an aligned block or a run of equal ids.
        start = tile
        end = tl.minimum(num_tokens, (tile // BLOCK_TOKENS + 1) * BLOCK_TOKENS)
        matrix = tl.load(matrix_ids_ptr + tile)
        previous_matrix = tl.load(matrix_ids_ptr + tile - 1, mask=tile % BLOCK_TOKENS > 0, other=-1)
        has_tokens = previous_matrix != matrix
    else:
        start = tl.load(tile_starts_ptr + tile).to(tl.int32)
        matrix_id_ptr = matrix_ids_ptr + start
        has_tokens = start < num_tokens
        matrix = tl.load(matrix_id_ptr, mask=has_tokens, other=0)

    tokens = start + tl.arange(0, BLOCK_TOKENS)
    token_mask = tokens < end
    if matrix_ids_ptr is not None:
        token_mask &= tl.load(matrix_ids_ptr + tokens, mask=token_mask, other=-1) == matrix
    # Inputs and outputs are `[num_tokens, NUM_HEADS, width]`.
    return tokens.to(tl.int64) * NUM_HEADS + head, token_mask, matrix, has_tokens


@triton.jit
def take_plane(x: tl.tensor, PLANE: tl.constexpr, NUM_PLANES: tl.constexpr) -> tl.tensor:
    """Return the columns of `x [tokens, columns]` that meet one plane of the weights, as `[columns, tokens]`."""
    if NUM_PLANES >= 2:
        even, odd = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
        x = odd if PLANE % 2 else even
    if NUM_PLANES == 4:
        even, odd = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
        x = odd if PLANE // 2 else even
    return tl.trans(x)


@triton.jit(do_not_specialize=["num_tokens"])
def product_kernel(
    x_ptr: tl.tensor,  # [inputs, NUM_COLUMNS], or with IS_BY_PLANE [inputs, NUM_PLANES, NUM_COLUMNS / NUM_PLANES]
    out_ptr: tl.tensor,  # [NUM_SPLITS, num_tokens, NUM_ROWS]
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    up_codes_ptr: tl.tensor,  # A second stack with the same layout, or None
    up_scales_ptr: tl.tensor,
    matrix_ids_ptr: tl.tensor,  # [num_tokens], or None for one matrix to a head
    source_ids_ptr: tl.tensor,  # [num_tokens], or None if each token reads the input of its own index
    tile_starts_ptr: tl.tensor,  # [tiles], or None
    num_tokens: int,
    codes_stride: tl.tensor,  # From one matrix to the next
    scales_stride: tl.tensor,
    NUM_HEADS: tl.constexpr,
    NUM_ROWS: tl.constexpr,
    NUM_COLUMNS: tl.constexpr,
    ROW_STRIDE: tl.constexpr,  # From one row of codes to the next
    FORMAT: tl.constexpr,
    NUM_PLANES: tl.constexpr,
    GATE_LIMIT: tl.constexpr,
    UP_LIMIT: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
    IS_BY_PLANE: tl.constexpr,
) -> None:
    """Compute `x @ weight.T`, or with a second stack `situ(x @ weight.T, x @ up.T)`, for a tile and a block of rows.

    The weights are the left operand of `dot`, because a few tokens suit the tensor cores' narrow side, the right.
    """
    PLANE_COLUMNS: tl.constexpr = NUM_COLUMNS // NUM_PLANES
    BLOCK_PLANE_COLUMNS: tl.constexpr = BLOCK_COLUMNS // NUM_PLANES
    BLOCK_WORDS: tl.constexpr = BLOCK_PLANE_COLUMNS // 2

    programs_per_tile = tl.cdiv(NUM_ROWS, BLOCK_ROWS)
    tile = tl.program_id(0) // programs_per_tile
    tokens, token_mask, matrix, has_tokens = find_tile(
        tile, matrix_ids_ptr, tile_starts_ptr, num_tokens, NUM_HEADS, BLOCK_TOKENS
    )
    if has_tokens:
        rows = tl.program_id(0) % programs_per_tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
        if source_ids_ptr is None:
            source_ids = tokens
        else:
            source_ids = tl.load(source_ids_ptr + tokens, mask=token_mask, other=0)
        codes_offset = matrix * codes_stride
        scales_offset = matrix * scales_stride
        like = tl.zeros((1,), x_ptr.dtype.element_ty)  # It only tells the decoder the inputs' dtype.
        total = tl.zeros((BLOCK_ROWS, BLOCK_TOKENS), tl.float32)
        up_total = tl.zeros((BLOCK_ROWS, BLOCK_TOKENS), tl.float32)

        split = tl.program_id(2) if NUM_SPLITS > 1 else 0
        for step in range(split, tl.cdiv(NUM_COLUMNS, BLOCK_COLUMNS), NUM_SPLITS):
            first_word = step * BLOCK_WORDS
            words, scales = load_words(
                codes_ptr + codes_offset,
                scales_ptr + scales_offset,
                rows,
                first_word,
                like,
                NUM_ROWS,
                ROW_STRIDE,
                FORMAT,
                BLOCK_WORDS,
            )
            if up_codes_ptr is not None:
                up_words, up_scales = load_words(
                    up_codes_ptr + codes_offset,
                    up_scales_ptr + scales_offset,
                    rows,
                    first_word,
                    like,
                    NUM_ROWS,
                    ROW_STRIDE,
                    FORMAT,
                    BLOCK_WORDS,
                )
            if not IS_BY_PLANE:
                columns = step * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
                x_ptrs = x_ptr + source_ids[:, None] * NUM_COLUMNS + columns
                all_planes = tl.load(x_ptrs, mask=token_mask[:, None] & (columns < NUM_COLUMNS), other=0)
            for plane in tl.static_range(NUM_PLANES):
                if IS_BY_PLANE:
                    plane_columns = step * BLOCK_PLANE_COLUMNS + tl.arange(0, BLOCK_PLANE_COLUMNS)[:, None]
                    x_ptrs = x_ptr + source_ids[None, :] * NUM_COLUMNS + plane * PLANE_COLUMNS + plane_columns
                    x = tl.load(x_ptrs, mask=token_mask[None, :] & (plane_columns < PLANE_COLUMNS), other=0)
                else:
                    x = take_plane(all_planes, plane, NUM_PLANES)
                total = dot(decode(words, scales, plane, like, FORMAT), x, total)
                if up_codes_ptr is not None:
                    up_total = dot(decode(up_words, up_scales, plane, like, FORMAT), x, up_total)

        if FORMAT == INT8:  # It has one scale for each row, which can be applied to the finished sum.
            total *= tl.load(scales_ptr + scales_offset + rows, mask=rows < NUM_ROWS, other=0)[:, None]
        if up_codes_ptr is not None:
            if FORMAT == INT8:
                up_total *= tl.load(up_scales_ptr + scales_offset + rows, mask=rows < NUM_ROWS, other=0)[:, None]
            total = situ(total, up_total, GATE_LIMIT, UP_LIMIT)
        out_ptrs = out_ptr + (split * num_tokens + tokens[None, :]) * NUM_ROWS + rows[:, None]
        tl.store(out_ptrs, total, mask=token_mask[None, :] & (rows < NUM_ROWS)[:, None])


@triton.jit(do_not_specialize=["num_values"])
def sum_splits_kernel(
    parts_ptr: tl.tensor,  # [NUM_SPLITS, num_values]
    out_ptr: tl.tensor,
    num_values: int,
    NUM_SPLITS: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
) -> None:
    """Add the parts of a split product. Atomic sums would spare this launch, but their order changes between runs."""
    offsets = tl.program_id(0) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES)
    mask = offsets < num_values
    parts = tl.load(parts_ptr + tl.arange(0, NUM_SPLITS)[:, None] * num_values + offsets, mask=mask[None, :], other=0)
    tl.store(out_ptr + offsets, tl.sum(parts, axis=0), mask=mask)


@triton.jit(do_not_specialize=["num_tokens"])
def transposed_product_kernel(
    grad_ptr: tl.tensor,  # [num_tokens, NUM_ROWS + NUM_COPIED]
    out_ptr: tl.tensor,  # [num_tokens, NUM_COLUMNS + NUM_COPIED]
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    matrix_ids_ptr: tl.tensor,
    tile_starts_ptr: tl.tensor,
    num_tokens: int,
    codes_stride: tl.tensor,
    scales_stride: tl.tensor,
    NUM_HEADS: tl.constexpr,
    NUM_ROWS: tl.constexpr,
    NUM_COLUMNS: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    FORMAT: tl.constexpr,
    NUM_PLANES: tl.constexpr,
    NUM_COPIED: tl.constexpr,  # So many last values of each input go to the output as they are.
    BLOCK_COPIED: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Compute `grad @ weight` for a tile and `BLOCK_COLUMNS` columns of one plane, much as `product_kernel` does."""
    BLOCK_WORDS: tl.constexpr = BLOCK_COLUMNS // 2
    INPUT_WIDTH: tl.constexpr = NUM_ROWS + NUM_COPIED
    OUTPUT_WIDTH: tl.constexpr = NUM_COLUMNS + NUM_COPIED

    programs_per_tile = tl.cdiv(NUM_COLUMNS, BLOCK_COLUMNS * NUM_PLANES) * NUM_PLANES
    tile = tl.program_id(0) // programs_per_tile
    tokens, token_mask, matrix, has_tokens = find_tile(
        tile, matrix_ids_ptr, tile_starts_ptr, num_tokens, NUM_HEADS, BLOCK_TOKENS
    )
    if has_tokens:
        first_word = tl.program_id(0) % programs_per_tile // NUM_PLANES * BLOCK_WORDS
        plane = tl.program_id(0) % NUM_PLANES
        codes_ptr += matrix * codes_stride
        scales_ptr += matrix * scales_stride
        total = tl.zeros((BLOCK_TOKENS, BLOCK_COLUMNS), tl.float32)
        like = tl.zeros((1,), grad_ptr.dtype.element_ty)  # It only tells the decoder the inputs' dtype.

        for first_row in range(0, NUM_ROWS, BLOCK_ROWS):
            rows = first_row + tl.arange(0, BLOCK_ROWS)
            grad_ptrs = grad_ptr + tokens[:, None] * INPUT_WIDTH + rows
            grad = tl.load(grad_ptrs, mask=token_mask[:, None] & (rows < NUM_ROWS), other=0)
            words, scales = load_words(
                codes_ptr, scales_ptr, rows, first_word, like, NUM_ROWS, ROW_STRIDE, FORMAT, BLOCK_WORDS
            )
            weight = decode(words, scales, plane, like, FORMAT)
            if FORMAT == INT8:  # The sum runs over the rows, so their scales cannot wait until it is finished.
                row_scales = tl.load(scales_ptr + rows, mask=rows < NUM_ROWS, other=0)
                weight = as_operand(weight * row_scales[:, None], like)
            total = dot(grad, weight, total)

        columns = (2 * first_word + tl.arange(0, BLOCK_COLUMNS)) * NUM_PLANES + plane
        out_ptrs = out_ptr + tokens[:, None] * OUTPUT_WIDTH + columns
        tl.store(out_ptrs, total, mask=token_mask[:, None] & (columns < NUM_COLUMNS))

        if NUM_COPIED > 0:
            copied = tl.arange(0, BLOCK_COPIED)
            num_copied = tl.where(tl.program_id(0) % programs_per_tile == 0, NUM_COPIED, 0)  # One program does it.
            copy_mask = token_mask[:, None] & (copied < num_copied)
            values = tl.load(grad_ptr + tokens[:, None] * INPUT_WIDTH + NUM_ROWS + copied, mask=copy_mask)
            tl.store(out_ptr + tokens[:, None] * OUTPUT_WIDTH + NUM_COLUMNS + copied, values, mask=copy_mask)
