"""The ops that multiply by packed weights, straight from their bytes. Their kernels are in `triton_tiles.py`.

Every op is one product with a `Stack` of matrices, in which each row of the output may name its own matrix. A dense
layer is a stack of one, a layer's experts are a stack, and so are the heads of MLA's `kv_b_proj`. Nothing here reads a
value back from the GPU, so once its products are tuned, a step never waits for it.
"""

import zlib
from types import NotImplementedType
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .triton_formats import FLOAT, FORMAT_IDS, MXFP4, NUM_PLANES
from .triton_launch import block_size, check_tensor, launch, triton
from .triton_tiles import product_kernel, sum_splits_kernel, transposed_product_kernel
from .triton_tilings import FEW_TOKENS, SOME_TOKENS, Problem, Tiling, round_up_tokens
from .triton_tuning import choose_tiling

SUM_BLOCK_VALUES = 128  # The values that one program of `sum_splits_kernel` takes.
MAX_TOKENS_WITHOUT_STARTS = 1024  # Up to here, a grouped product may launch a tile at every token.


class Format(Protocol):
    """What the kernels need of `weights.formats.Format`."""

    name: str


class PackedMatrix(Protocol):
    """What the kernels need of `weights.formats.PackedMatrix`. Both tensors are `[rows, bytes]`."""

    format: Format
    codes: Tensor
    scales: Tensor


class StackedBank(Protocol):
    """What the kernels need of `weights.banks.StackedBank`. Both tensors are MXFP4's `[matrices, rows, bytes]`."""

    codes: Tensor
    scales: Tensor


class Stack(NamedTuple):
    """Matrices of one format and shape. Each is contiguous, and there may be gaps between them."""

    format_id: int
    codes: Tensor  # `[matrices, rows, words]` in int32, or the values themselves if they are not packed.
    scales: Tensor  # `[matrices, rows, groups]` in the format's own dtype.


# Dividing the work


def find_tile_starts(matrix_ids: Tensor, num_matrices: int, block_tokens: int) -> Tensor:
    """Cut each run of equal ids into tiles, and return the first token of each tile.

    The result has room for as many tiles as there could be. Those that are not needed start at `len(matrix_ids)`.
    """
    tokens = torch.arange(len(matrix_ids), device=matrix_ids.device)
    continues_run = matrix_ids == matrix_ids.roll(1)
    run_starts = tokens.masked_fill(continues_run, 0).cummax(0).values
    starts_tile = (tokens - run_starts) % block_tokens == 0
    tiles_so_far = starts_tile.cumsum(0)
    max_tiles = len(matrix_ids) // block_tokens + num_matrices
    return torch.searchsorted(tiles_so_far, 1 + tokens[:max_tiles])


# Launching


def count_columns(format_id: int, codes: Tensor) -> int:
    """Return how many columns the matrices of a stack have."""
    if format_id == FLOAT.value:
        return codes.shape[-1]
    return codes.shape[-1] * 2 * NUM_PLANES[format_id]


def same_layout(a: Tensor, b: Tensor | None) -> bool:
    return b is not None and a.shape == b.shape and a.stride() == b.stride()


def as_indices(ids: Tensor | None) -> Tensor | None:
    """Return ids as the kernels read them. In int64, their products with a stride cannot overflow."""
    return None if ids is None else ids.long().contiguous()


def empty_output(
    x: Tensor,
    format_id: int,
    codes: Tensor,
    matrix_ids: Tensor | None,
    is_transposed: bool,
    dtype: torch.dtype,
    *_: object,
) -> Tensor:
    """Allocate the result of `launch_product`, whose first arguments these are."""
    num_tokens = x.shape[0] if matrix_ids is None else matrix_ids.shape[0]
    num_rows = codes.shape[1]
    width = count_columns(format_id, codes) + x.shape[1] - num_rows if is_transposed else num_rows
    return x.new_empty(num_tokens, width, dtype=dtype)


def launch_product(
    x: Tensor,
    format_id: int,
    codes: Tensor,
    matrix_ids: Tensor | None,
    is_transposed: bool,
    dtype: torch.dtype,
    scales: Tensor,
    up_codes: Tensor | None,
    up_scales: Tensor | None,
    source_ids: Tensor | None,
    gate_limit: float | None,
    up_limit: float | None,
    is_by_head: bool,
) -> Tensor:
    """Do `multiply` for a two-dimensional `x`. The stacks come apart, because a custom op cannot take them whole."""
    out = empty_output(x, format_id, codes, matrix_ids, is_transposed, dtype)
    num_matrices, num_rows, row_stride = codes.shape
    num_heads = num_matrices if is_by_head else 1
    num_tokens = len(out) // num_heads
    num_columns = count_columns(format_id, codes)
    num_planes = NUM_PLANES[format_id]
    num_inputs = num_tokens * num_heads if source_ids is None else len(x)
    num_copied = max(0, x.shape[1] - num_rows) if is_by_head and is_transposed else 0
    check_tensor(x, (num_inputs, num_rows + num_copied if is_transposed else num_columns), codes.device)
    is_fused = up_codes is not None
    if is_fused and not (same_layout(codes, up_codes) and same_layout(scales, up_scales)):
        raise ValueError("The matrices of a fused product must be laid out alike")

    # Finding the tiles' starts takes several launches. With few tokens, a tile at every token costs less.
    has_starts = matrix_ids is not None and num_tokens > min(MAX_TOKENS_WITHOUT_STARTS, FEW_TOKENS * num_matrices)
    sizes = {
        "num_tokens": num_tokens,
        "codes_stride": codes.stride(0),
        "scales_stride": scales.stride(0),
        "NUM_HEADS": num_heads,
        "NUM_ROWS": num_rows,
        "NUM_COLUMNS": num_columns,
        "ROW_STRIDE": row_stride,
        "FORMAT": format_id,
        "NUM_PLANES": num_planes,
    }

    def find_tiles(tiling: Tiling) -> tuple[int, Tensor | None]:
        """Return the number of tiles, and their starts if the kernel cannot tell them."""
        if matrix_ids is None:
            return triton.cdiv(num_tokens, tiling.BLOCK_TOKENS), None
        if not has_starts:
            return num_tokens, None
        tile_starts = find_tile_starts(matrix_ids, num_matrices, tiling.BLOCK_TOKENS)
        return len(tile_starts), tile_starts

    def run_transposed(tiling: Tiling) -> None:
        num_tiles, tile_starts = find_tiles(tiling)
        programs_per_tile = triton.cdiv(num_columns, tiling.BLOCK_COLUMNS * num_planes) * num_planes
        launch(
            transposed_product_kernel,
            (num_tiles * programs_per_tile, num_heads),
            x.contiguous(),
            out,
            codes,
            scales,
            as_indices(matrix_ids),
            tile_starts,
            NUM_COPIED=num_copied,
            BLOCK_COPIED=block_size(num_copied),
            BLOCK_TOKENS=tiling.BLOCK_TOKENS,
            BLOCK_ROWS=tiling.BLOCK_ROWS,
            BLOCK_COLUMNS=tiling.BLOCK_COLUMNS,
            num_warps=tiling.num_warps,
            num_stages=tiling.num_stages,
            **sizes,
        )

    def run_forward(tiling: Tiling) -> None:
        num_tiles, tile_starts = find_tiles(tiling)
        inputs = x.reshape(len(x), -1, num_planes).mT if tiling.IS_BY_PLANE else x
        is_split = tiling.NUM_SPLITS > 1
        parts = out.new_empty(tiling.NUM_SPLITS, *out.shape, dtype=torch.float32) if is_split else out
        launch(
            product_kernel,
            (num_tiles * triton.cdiv(num_rows, tiling.BLOCK_ROWS), num_heads, tiling.NUM_SPLITS),
            inputs.contiguous(),
            parts,
            codes,
            scales,
            up_codes,
            up_scales,
            as_indices(matrix_ids),
            as_indices(source_ids),
            tile_starts,
            GATE_LIMIT=gate_limit,
            UP_LIMIT=up_limit,
            **sizes,
            **tiling._asdict(),
        )
        if is_split:
            grid = (triton.cdiv(out.numel(), SUM_BLOCK_VALUES),)
            launch(sum_splits_kernel, grid, parts, out, out.numel(), tiling.NUM_SPLITS, SUM_BLOCK_VALUES)

    problem = Problem(
        x.device,
        x.dtype,
        format_id,
        num_rows,
        num_columns,
        round_up_tokens(num_tokens),
        is_grouped=matrix_ids is not None,
        has_starts=has_starts,
        is_by_head=is_by_head,
        is_fused=is_fused,
        is_transposed=is_transposed,
    )
    if is_transposed:
        run_transposed(choose_tiling(transposed_product_kernel, problem, run_transposed))
    else:
        run_forward(choose_tiling(product_kernel, problem, run_forward))
    return out


# torch.compile calls the product as a custom op. The package and each copy of the remote code register one of their
# own, so its namespace depends on the module's name.
product_op = torch.library.custom_op(
    f"kimi_k3_{zlib.crc32(__name__.encode())}::product", launch_product, mutates_args=()
)
product_op.register_fake(empty_output)


def multiply(
    x: Tensor,
    stack: Stack,
    *,
    matrix_ids: Tensor | None = None,
    source_ids: Tensor | None = None,
    up_stack: Stack | None = None,
    gate_limit: float | None = None,
    up_limit: float | None = None,
    is_transposed: bool = False,
    is_by_head: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Return `x @ matrix.T`, or `x @ matrix` if `is_transposed`, in `dtype` or else in that of `x`.

    With `matrix_ids`, the result is two-dimensional. Its row `i` comes from the matrix `matrix_ids[i]` and from row `i`
    of the flattened `x`, or row `source_ids[i]`. Equal matrix ids must be adjacent. With `up_stack`, the result is
    SiTU of the two stacks' products. A transposed product takes neither `source_ids` nor `up_stack`.

    With `is_by_head`, `x` is `[..., heads, width]` and each head has a matrix. If that product is transposed, any
    values of `x` beyond the matrix's rows are appended to the result.
    """
    product = product_op if torch.compiler.is_compiling() else launch_product
    out = product(
        x.reshape(-1, x.shape[-1]),
        stack.format_id,
        stack.codes,
        matrix_ids,
        is_transposed,
        dtype or x.dtype,
        stack.scales,
        None if up_stack is None else up_stack.codes,
        None if up_stack is None else up_stack.scales,
        source_ids,
        gate_limit,
        up_limit,
        is_by_head,
    )
    return out.view(*x.shape[:-1], -1) if matrix_ids is None else out


def matrix_as_stack(weight: Tensor | PackedMatrix, num_matrices: int = 1, rows: slice = slice(None)) -> Stack:
    """Split a matrix's rows evenly among some matrices, and keep only `rows` of each."""
    if isinstance(weight, Tensor):
        values = weight.contiguous().unflatten(0, (num_matrices, -1))[:, rows]
        return Stack(FLOAT.value, codes=values, scales=values)  # No scale is read.
    format_id = FORMAT_IDS[weight.format.name]
    scales = weight.scales
    if format_id != MXFP4.value:
        scales = scales.view(torch.float32)
    codes = weight.codes.view(torch.int32).unflatten(0, (num_matrices, -1))
    scales = scales.unflatten(0, (num_matrices, -1))
    return Stack(format_id, codes[:, rows], scales[:, rows])


def bank_as_stack(bank: StackedBank) -> Stack:
    return Stack(MXFP4.value, bank.codes.view(torch.int32), bank.scales)


def can_multiply(x: Tensor, weight: Tensor | PackedMatrix) -> bool:
    """Tell whether a matrix is packed, or else has the input's dtype."""
    return not isinstance(weight, Tensor) or weight.dtype == x.dtype


# The ops


def linear(x: Tensor, weight: PackedMatrix) -> Tensor:
    return multiply(x, matrix_as_stack(weight))


def transposed_linear(grad: Tensor, weight: PackedMatrix) -> Tensor:
    return multiply(grad, matrix_as_stack(weight), is_transposed=True)


def float_linear(x: Tensor, weight: Tensor) -> Tensor | NotImplementedType:
    """Take a few bf16 tokens to float32. This spares the router a float32 copy of its matrix at every step."""
    if not can_multiply(x, weight) or x.numel() > SOME_TOKENS * x.shape[-1]:
        return NotImplemented
    return multiply(x, matrix_as_stack(weight), dtype=torch.float32)


def gated_linear(
    x: Tensor, gate: Tensor | PackedMatrix, up: Tensor | PackedMatrix, gate_limit: float | None, up_limit: float | None
) -> Tensor | NotImplementedType:
    if not can_multiply(x, gate):
        return NotImplemented
    return multiply(x, matrix_as_stack(gate), up_stack=matrix_as_stack(up), gate_limit=gate_limit, up_limit=up_limit)


def grouped_linear(x: Tensor, bank: StackedBank, expert_ids: Tensor, token_ids: Tensor | None) -> Tensor:
    return multiply(x, bank_as_stack(bank), matrix_ids=expert_ids, source_ids=token_ids)


def grouped_activation(
    x: Tensor,
    gates: StackedBank,
    ups: StackedBank,
    expert_ids: Tensor,
    token_ids: Tensor,
    gate_limit: float | None,
    up_limit: float | None,
) -> Tensor:
    return multiply(
        x,
        bank_as_stack(gates),
        matrix_ids=expert_ids,
        source_ids=token_ids,
        up_stack=bank_as_stack(ups),
        gate_limit=gate_limit,
        up_limit=up_limit,
    )


def transposed_grouped_linear(grad: Tensor, bank: StackedBank, expert_ids: Tensor) -> Tensor:
    return multiply(grad, bank_as_stack(bank), matrix_ids=expert_ids, is_transposed=True)


def absorb_query(query: Tensor, weight: Tensor | PackedMatrix, nope_dim: int) -> Tensor | NotImplementedType:
    if not can_multiply(query, weight):
        return NotImplemented
    key_rows = matrix_as_stack(weight, query.shape[2], slice(nope_dim))
    return multiply(query, key_rows, is_transposed=True, is_by_head=True)


def expand_values(mixed: Tensor, weight: Tensor | PackedMatrix, nope_dim: int) -> Tensor | NotImplementedType:
    if not can_multiply(mixed, weight):
        return NotImplemented
    value_rows = matrix_as_stack(weight, mixed.shape[2], slice(nope_dim, None))
    return multiply(mixed, value_rows, is_by_head=True)
