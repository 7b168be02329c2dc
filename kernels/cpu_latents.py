"""What decoding over MLA's latents needs: adding to the cache, and absorbing `kv_b_proj` into queries and outputs.

That projection's weight is `[heads, nope_dim + value_dim, rank]`: each head has its rows for keys, and then its rows
for values. Both ops read their rows where they lie, in any format. The values' rows are an ordinary product with a
matrix for each head. The keys' rows are used transposed, so they are decoded one by one and added up.
"""

from array import array
from collections.abc import Sequence

from torch import Tensor

from .cpu_blocks import decode_steps, pad_rows, padding_floats, select_rows
from .cpu_formats import ORDERS, STEP, row_bytes
from .cpu_launch import Extent, Worker, empty, expect_shape, parts_for
from .cpu_math import add_scaled
from .cpu_matmul import multiply
from .cpu_matrices import CODES, SCALES, Matrices, Weight, contiguous_weight, describe_weight
from .cpu_rows import as_rows
from .cpu_runtime import as_f32, as_i64, clear_floats, part_range, read_floats, round_up, write_floats

ABSORBED_TOKENS = 8  # This many share one reading of a head's weights.


def write_last(target: Tensor, parts: Sequence[Tensor]) -> None:
    """Put parts `[batch, tokens, ...]` side by side in the last positions of `target [batch, length, width]`."""
    batch, length, width = target.shape
    tokens = parts[0].shape[1]
    if tokens > length or sum(x.shape[-1] for x in parts) != width or not target[:1].is_contiguous():
        raise ValueError(f"{[list(x.shape) for x in parts]} do not fit the end of {list(target.shape)}")
    left = 0
    for x in parts:
        columns = x.shape[-1]
        expect_shape(x, batch, tokens, columns)
        if columns:
            source = as_rows(x)
            destination = (target, Extent(target, is_stride=True), Extent(target), width, left)
            write_last_worker(1, columns, source, source.stride(0), *destination, batch, tokens, columns)
        left += columns


def join_tokens(parts: Sequence[Tensor]) -> Tensor:
    batch, _, *token_shape = parts[0].shape
    out = empty((batch, sum(x.shape[1] for x in parts), *token_shape), parts[0].dtype)
    end = 0
    for x in parts:
        end += x.shape[1]
        write_last(out.flatten(2)[:, :end], [x.flatten(2)])
    return out


@Worker
def write_last_worker(
    part: int,
    num_parts: int,
    scratch: int,
    source: int,
    source_stride: int,
    target: int,
    batch_stride: int,
    length: int,
    width: int,
    left: int,
    batch: int,
    tokens: int,
    columns: int,
) -> None:
    for row in range(batch * tokens):
        read_floats(source, row * source_stride, columns, scratch)
        sequence_start = row // tokens * batch_stride
        position = length - tokens + row % tokens
        write_floats(scratch, columns, target, sequence_start + position * width + left)


def rows_per_head(matrix: Matrices, heads: int, nope_dim: int) -> int:
    head_rows, remainder = divmod(matrix.rows, heads)
    if remainder or not 0 <= nope_dim < head_rows:
        raise ValueError(f"{matrix.rows} rows are not {heads} heads of more than {nope_dim}")
    return head_rows


def expand_values(mixed: Tensor, weight: Weight, nope_dim: int) -> Tensor:
    """Map each head's mixed latents `[batch, tokens, heads, rank]` to `[batch, tokens, heads, value_dim]`."""
    weight = contiguous_weight(weight)
    matrix = describe_weight(weight)
    head_rows = rows_per_head(matrix, mixed.shape[2], nope_dim)
    codes, scales = matrix.addresses
    code_pitch, scale_pitch = map(int, row_bytes(matrix.format_id, matrix.columns))
    first_rows = range(nope_dim, matrix.rows, head_rows)
    table = [address for row in first_rows for address in (codes + row * code_pitch, scales + row * scale_pitch)]
    value_matrices = Matrices(matrix.format_id, head_rows - nope_dim, matrix.columns, array("q", table))
    return multiply(mixed, value_matrices, mixed.shape[:-1], mixed.dtype)


def absorb_query(query: Tensor, weight: Weight, nope_dim: int) -> Tensor:
    """Replace the first `nope_dim` channels of `query [batch, tokens, heads, query_dim]` with `rank` for latents."""
    weight = contiguous_weight(weight)
    matrix = describe_weight(weight)
    batch, tokens, heads, query_dim = query.shape
    head_rows = rows_per_head(matrix, heads, nope_dim)
    rank = matrix.columns
    expect_shape(query[..., :nope_dim], batch, tokens, heads, nope_dim)
    out = empty((batch, tokens, heads, rank + query_dim - nope_dim), query.dtype)

    num_parts = min(heads, parts_for(batch * tokens * heads * nope_dim * rank // 2))
    scratch_floats = (ABSORBED_TOKENS + 1) * (round_up(rank, STEP) + query_dim) + padding_floats(nope_dim, rank)
    sizes = (head_rows, rank, batch * tokens, heads, query_dim, nope_dim)
    absorb_query_worker(num_parts, scratch_floats, query.contiguous(), out, matrix.addresses, matrix.format_id, *sizes)
    return out


@Worker
def absorb_query_worker(
    part: int,
    num_parts: int,
    scratch: int,
    query: int,
    out: int,
    addresses: int,
    format_id: int,
    head_rows: int,
    rank: int,
    tokens: int,
    heads: int,
    query_dim: int,
    nope_dim: int,
) -> None:
    """Each output is a sum of the weight's rows, which stays in the format's order of columns until the end.

    `scratch` holds a buffer for one row, then the sums and the queries of ABSORBED_TOKENS tokens, and then any padding.
    """
    padded_rank = round_up(rank, STEP)
    matrix = as_i64(addresses)
    order = ORDERS[format_id]
    buffer = scratch
    sums = scratch + 4 * (padded_rank + query_dim)
    queries = sums + 4 * ABSORBED_TOKENS * padded_rank
    for head in part_range(part, num_parts, heads):
        key_rows = select_rows(format_id, matrix[CODES], matrix[SCALES], rank, head * head_rows, nope_dim)
        if rank % STEP:
            key_rows = pad_rows(key_rows, rank, 0, queries + 4 * ABSORBED_TOKENS * query_dim)
        for first_token in range(0, tokens, ABSORBED_TOKENS):
            count = min(ABSORBED_TOKENS, tokens - first_token)
            clear_floats(sums, count * padded_rank)
            for token in range(count):
                query_start = ((first_token + token) * heads + head) * query_dim
                read_floats(query, query_start, query_dim, queries + 4 * token * query_dim)

            for row in range(nope_dim):
                decode_steps(key_rows, row, 0, key_rows.steps, buffer)
                for token in range(count):
                    token_sums = sums + 4 * token * padded_rank
                    add_scaled(token_sums, as_f32(queries)[token * query_dim + row], buffer, padded_rank)

            for token in range(count):
                for i in range(padded_rank):
                    as_f32(buffer)[i - i % STEP + order[i % STEP]] = as_f32(sums)[token * padded_rank + i]
                # The query's other channels pass through unchanged.
                read_floats(queries, token * query_dim + nope_dim, query_dim - nope_dim, buffer + 4 * rank)
                out_dim = rank + query_dim - nope_dim
                write_floats(buffer, out_dim, out, ((first_token + token) * heads + head) * out_dim)
