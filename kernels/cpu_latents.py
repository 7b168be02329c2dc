"""What decoding over MLA's latents needs: adding to the cache, and folding `kv_b_proj` into queries and outputs."""

from array import array
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from . import cpu_blocks as blocks
from . import cpu_formats as formats
from . import cpu_launch as launch
from . import cpu_math as math
from . import cpu_matmul as matmul
from . import cpu_rows as rows
from . import cpu_runtime as runtime

floats, round_up, STEP, Extent = runtime.floats, runtime.round_up, formats.STEP, launch.Extent
FOLDED_ROWS = 8  # that share one reading of a head's weights


def write_last(target: Tensor, parts: Sequence[Tensor]) -> None:
    (batch, length, width), tokens, left = target.shape, parts[0].shape[1], 0
    if tokens > length or sum(x.shape[-1] for x in parts) != width or not target[:1].is_contiguous():
        raise ValueError(f"{[list(x.shape) for x in parts]} do not fit the end of {list(target.shape)}")
    for x in parts:
        launch.expect(x, batch, tokens, columns := x.shape[-1])
        if columns:
            source, place = rows.as_rows(x), (target, Extent(target, is_stride=True), Extent(target), width, left)
            copy_rows(1, columns, source, source.stride(0), *place, batch, tokens, columns)
        left += columns


def join_tokens(parts: Sequence[Tensor]) -> Tensor:
    (batch, _, *rest), end = parts[0].shape, 0
    out = launch.empty((batch, sum(part.shape[1] for part in parts), *rest), parts[0].dtype)
    for part in parts:
        write_last(out.flatten(2)[:, : (end := end + part.shape[1])], [part.flatten(2)])
    return out


@launch.Worker
def copy_rows(
    part: int, parts: int, line: int, source: int, pitch: int, target: int, stride: int, length: int, width: int,
    left: int, batch: int, tokens: int, columns: int,
) -> None:  # fmt: skip
    for row in range(batch * tokens):
        runtime.read(source, row * pitch, columns, line)
        runtime.write(line, columns, target, row // tokens * stride + (length - tokens + row % tokens) * width + left)


def head_height(matrices: matmul.Matrices, heads: int, own: int) -> int:
    height, rest = divmod(matrices.rows, heads)
    if rest or not 0 <= own < height:
        raise ValueError(f"{matrices.rows} rows are not {heads} heads of more than {own}")
    return height


def expand_values(mixed: Tensor, weight: Any, own: int) -> Tensor:
    whole, heads = matmul.describe(weight := matmul.dense(weight)), mixed.shape[2]
    height, pitches = head_height(whole, heads, own), blocks.pitches(whole.kind, whole.columns)
    starts = list(zip(whole.addresses, map(int, pitches), strict=True))
    addresses = array("q", [start + row * pitch for row in range(own, whole.rows, height) for start, pitch in starts])
    return matmul.multiply(mixed, whole._replace(rows=height - own, addresses=addresses), mixed.shape[:-1], mixed.dtype)


def absorb_query(query: Tensor, weight: Any, own: int) -> Tensor:
    whole, (batch, tokens, heads, dim) = matmul.describe(weight := matmul.dense(weight)), query.shape
    height, rank = head_height(whole, heads, own), whole.columns
    launch.expect(query[..., :own], batch, tokens, heads, own)
    out = launch.empty((batch, tokens, heads, rank + dim - own), query.dtype)
    room = (FOLDED_ROWS + 1) * (round_up(rank, STEP) + dim) + blocks.padding_room(own, rank)
    parts = min(heads, launch.parts_for(batch * tokens * heads * own * rank // 2))
    fold(
        parts, room, query.contiguous(), out, whole.addresses, whole.kind, height, rank, batch * tokens, heads, dim, own
    )
    return out


@launch.Worker
def fold(
    part: int, parts: int, line: int, query: int, out: int, addresses: int, kind: int, height: int, rank: int,
    tokens: int, heads: int, dim: int, own: int,
) -> None:  # fmt: skip
    """A sum of the weight's rows, which stays in the format's order until the end."""
    padded, matrix, order = round_up(rank, STEP), runtime.integers(addresses), formats.ORDERS[kind]
    sums = line + 4 * (padded + dim)
    queries = sums + 4 * FOLDED_ROWS * padded
    for head in runtime.share(part, parts, heads):
        weights = blocks.rows_of(kind, matrix[0], matrix[1], rank, head * height, own)
        if rank % STEP:
            weights = blocks.filled_up(weights, rank, 0, queries + 4 * FOLDED_ROWS * dim)
        for first in range(0, tokens, FOLDED_ROWS):
            count = min(FOLDED_ROWS, tokens - first)
            runtime.clear(sums, count * padded)
            for token in range(count):
                runtime.read(query, ((first + token) * heads + head) * dim, dim, queries + 4 * token * dim)
            for row in range(own):
                blocks.decode(weights, row, 0, weights.steps, line)
                for token in range(count):
                    math.add_scaled(sums + 4 * token * padded, floats(queries)[token * dim + row], line, padded)
            for token in range(count):
                for i in range(padded):
                    floats(line)[i - i % STEP + order[i % STEP]] = floats(sums)[token * padded + i]
                runtime.read(queries, token * dim + own, dim - own, line + 4 * rank)
                runtime.write(line, rank + dim - own, out, ((first + token) * heads + head) * (rank + dim - own))
