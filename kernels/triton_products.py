"""The ops that multiply by packed weights, straight from their bytes. Their kernels are in `triton_tiles.py`.

Every op is one product with a `Stack` of matrices, in which each row of the output may name its own matrix. A dense
layer is a stack of one, a layer's experts are a stack, and so are the heads of MLA's `kv_b_proj`. Nothing here reads a
value back from the GPU, so a step never waits for it.
"""

import zlib
from types import NotImplementedType
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .triton_formats import FLOAT, FORMAT_IDS, MXFP4, NUM_PLANES
from .triton_launch import IS_INTERPRETED, check_tensor, launch, triton
from .triton_tiles import product_kernel, transposed_product_kernel

FEW_TOKENS = 16  # The tokens of the smallest tile, which is the one for decoding.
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


class Tiling(NamedTuple):
    """The block sizes and compiler options of one launch. The fields are named as the launch's keywords."""

    BLOCK_TOKENS: int
    BLOCK_ROWS: int
    BLOCK_COLUMNS: int
    num_warps: int
    num_stages: int


# Dividing the work


def has_large_shared_memory(device: torch.device) -> bool:
    """Tell whether a GPU has room for three stages of the large tiles. Some have only 99 KB of shared memory."""
    if device.type != "cuda":
        return False
    major, _ = torch.cuda.get_device_capability(device)
    return major in (9, 10)


def choose_tiling(
    x: Tensor, format_id: int, tokens_per_matrix: float, has_starts: bool, is_fused: bool, is_transposed: bool
) -> Tiling:
    """Choose a tiling whose compiled code spills no registers on sm_90, and loads each block ahead of its use."""
    has_few_tokens = tokens_per_matrix <= FEW_TOKENS and not has_starts
    # The interpreter keeps the tilings of bf16 for float32, in which they can be checked exactly.
    if x.dtype == torch.float32 and not IS_INTERPRETED:
        block_tokens = FEW_TOKENS if has_few_tokens else 32
        block_rows = 16 if is_transposed else 32
        return Tiling(block_tokens, block_rows, BLOCK_COLUMNS=64, num_warps=4, num_stages=2)
    if has_few_tokens:
        block_columns = 128 if is_transposed or format_id == FLOAT.value else 256
        return Tiling(FEW_TOKENS, BLOCK_ROWS=64, BLOCK_COLUMNS=block_columns, num_warps=4, num_stages=3)

    num_stages = 3 if has_large_shared_memory(x.device) else 2
    if is_transposed:
        return Tiling(BLOCK_TOKENS=128, BLOCK_ROWS=64, BLOCK_COLUMNS=128, num_warps=8, num_stages=num_stages)
    block_tokens = 64 if is_fused or tokens_per_matrix < 128 else 128
    return Tiling(block_tokens, BLOCK_ROWS=128, BLOCK_COLUMNS=128, num_warps=8, num_stages=num_stages)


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
    width = count_columns(format_id, codes) if is_transposed else codes.shape[1]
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
) -> Tensor:
    """Do `multiply` for a two-dimensional `x`. The stacks come apart, because a custom op cannot take them whole."""
    out = empty_output(x, format_id, codes, matrix_ids, is_transposed, dtype)
    num_tokens = len(out)
    num_matrices, num_rows, row_stride = codes.shape
    num_columns = count_columns(format_id, codes)
    num_planes = NUM_PLANES[format_id]
    num_inputs = num_tokens if source_ids is None else len(x)
    check_tensor(x, (num_inputs, num_rows if is_transposed else num_columns), codes.device)
    is_fused = up_codes is not None
    if is_fused and not (same_layout(codes, up_codes) and same_layout(scales, up_scales)):
        raise ValueError("The matrices of a fused product must be laid out alike")

    # Finding the tiles' starts takes several launches. With few tokens, a tile at every token costs less.
    has_starts = matrix_ids is not None and num_tokens > min(MAX_TOKENS_WITHOUT_STARTS, FEW_TOKENS * num_matrices)
    tiling = choose_tiling(x, format_id, num_tokens / num_matrices, has_starts, is_fused, is_transposed)
    tile_starts = None
    if matrix_ids is None:
        num_tiles = triton.cdiv(num_tokens, tiling.BLOCK_TOKENS)
    elif has_starts:
        tile_starts = find_tile_starts(matrix_ids, num_matrices, tiling.BLOCK_TOKENS)
        num_tiles = len(tile_starts)
    else:
        num_tiles = num_tokens

    sizes = {
        "num_tokens": num_tokens,
        "codes_stride": codes.stride(0),
        "scales_stride": scales.stride(0),
        "NUM_ROWS": num_rows,
        "NUM_COLUMNS": num_columns,
        "ROW_STRIDE": row_stride,
        "FORMAT": format_id,
        "NUM_PLANES": num_planes,
        **tiling._asdict(),
    }
    if is_transposed:
        programs_per_tile = triton.cdiv(num_columns, tiling.BLOCK_COLUMNS * num_planes) * num_planes
        launch(
            transposed_product_kernel,
            (num_tiles * programs_per_tile,),
            x.contiguous(),
            out,
            codes,
            scales,
            as_indices(matrix_ids),
            tile_starts,
            **sizes,
        )
    else:
        programs_per_tile = triton.cdiv(num_rows, tiling.BLOCK_ROWS)
        x_by_plane = x.reshape(len(x), -1, num_planes).mT.contiguous()
        launch(
            product_kernel,
            (num_tiles * programs_per_tile,),
            x_by_plane,
            out,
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
        )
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
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Return `x @ matrix.T`, or `x @ matrix` if `is_transposed`, in `dtype` or else in that of `x`.

    With `matrix_ids`, the result is two-dimensional. Its row `i` comes from the matrix `matrix_ids[i]` and from row `i`
    of the flattened `x`, or row `source_ids[i]`. Equal matrix ids must be adjacent. With `up_stack`, the result is
    SiTU of the two stacks' products. A transposed product takes neither `source_ids` nor `up_stack`.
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
    )
    return out.view(*x.shape[:-1], -1) if matrix_ids is None else out


def matrix_as_stack(weight: PackedMatrix, num_matrices: int = 1, rows: slice = slice(None)) -> Stack:
    """Split a packed matrix's rows evenly among some matrices, and keep only `rows` of each."""
    format_id = FORMAT_IDS[weight.format.name]
    codes = weight.codes
    scales = weight.scales
    if codes.is_cpu:  # The interpreter reads mapped files, in which a tensor may not be aligned for 32-bit words.
        codes = codes.clone()
        scales = scales.clone()
    if format_id != MXFP4.value:
        scales = scales.view(torch.float32)
    codes = codes.view(torch.int32).unflatten(0, (num_matrices, -1))
    scales = scales.unflatten(0, (num_matrices, -1))
    return Stack(format_id, codes[:, rows], scales[:, rows])


def bank_as_stack(bank: StackedBank) -> Stack:
    return Stack(MXFP4.value, bank.codes.view(torch.int32), bank.scales)


# The ops


def linear(x: Tensor, weight: PackedMatrix) -> Tensor:
    return multiply(x, matrix_as_stack(weight))


def transposed_linear(grad: Tensor, weight: PackedMatrix) -> Tensor:
    return multiply(grad, matrix_as_stack(weight), is_transposed=True)


def float_linear(x: Tensor, weight: Tensor) -> Tensor | NotImplementedType:
    """Take a few bf16 tokens to float32. This spares the router a float32 copy of its matrix at every step."""
    if x.dtype != torch.bfloat16 or weight.dtype != torch.bfloat16 or x.numel() > FEW_TOKENS * x.shape[-1]:
        return NotImplemented
    values = weight.contiguous()[None]
    return multiply(x, Stack(FLOAT.value, codes=values, scales=values), dtype=torch.float32)  # No scale is read.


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


def multiply_by_head(x: Tensor, weight: PackedMatrix, rows: slice, is_transposed: bool) -> Tensor:
    """Multiply each head of `x [batch, tokens, heads, dim]` by some of that head's rows, as if it were an expert."""
    batch_size, num_tokens, num_heads, _ = x.shape
    head_ids = torch.arange(num_heads * batch_size * num_tokens, device=x.device) // (batch_size * num_tokens)
    stack = matrix_as_stack(weight, num_heads, rows)
    out = multiply(x.movedim(2, 0), stack, matrix_ids=head_ids, is_transposed=is_transposed)
    return out.view(num_heads, batch_size, num_tokens, -1).movedim(0, 2)


def absorb_query(query: Tensor, weight: PackedMatrix, nope_dim: int) -> Tensor:
    key_rows = slice(nope_dim)
    absorbed = multiply_by_head(query[..., :nope_dim], weight, key_rows, is_transposed=True)
    return torch.cat([absorbed, query[..., nope_dim:]], dim=-1)


def expand_values(mixed: Tensor, weight: PackedMatrix, nope_dim: int) -> Tensor:
    value_rows = slice(nope_dim, None)
    return multiply_by_head(mixed, weight, value_rows, is_transposed=False)
