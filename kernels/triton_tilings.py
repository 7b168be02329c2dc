"""The tilings that a product may have. `triton_tuning.py` finds the fastest of them.

None spills registers on sm_90 at the real model's sizes, and each fits the shared memory of the GPUs that are offered
it. tests/kernels/compile_triton.py checks both.
"""

from typing import NamedTuple

import torch

from .triton_formats import FLOAT

FEW_TOKENS = 16  # The tokens of the smallest tile, which is the one for decoding.
SOME_TOKENS = 64  # The tokens of the tile for decoding a large batch.
MAX_SPLIT_ROWS = 1024  # A matrix with more rows keeps enough multiprocessors busy without a split.
NUM_SPLITS = 8
LARGE_SHARED_MEMORY = 200 << 10  # This holds three stages of the large tiles. Some GPUs have only 99 KB.


class Tiling(NamedTuple):
    """The block sizes and compiler options of one launch. The fields are named as the launch's keywords."""

    BLOCK_TOKENS: int
    BLOCK_ROWS: int
    BLOCK_COLUMNS: int
    num_warps: int
    num_stages: int
    NUM_SPLITS: int = 1  # So many programs share each sum (split-K), and a second launch adds their parts.
    IS_BY_PLANE: bool = False  # A first launch sorts the input's columns by plane, so the kernel need not.


class Problem(NamedTuple):
    """All that the choice of a tiling depends on."""

    device: torch.device
    dtype: torch.dtype
    format_id: int
    num_rows: int
    num_columns: int
    max_tokens: int  # This is `round_up_tokens` of the number of tokens.
    is_grouped: bool  # Each token names its matrix.
    has_starts: bool  # The matrices of a grouped product have many tokens each.
    is_by_head: bool
    is_fused: bool
    is_transposed: bool


def round_up_tokens(num_tokens: int) -> int:
    """Put a number of tokens in one of four classes, so that few calls have to be tuned."""
    return next((limit for limit in (FEW_TOKENS, SOME_TOKENS, 1024) if num_tokens <= limit), 1 << 31)


def has_large_shared_memory(device: torch.device) -> bool:
    properties = torch.cuda.get_device_properties(device)
    return properties.shared_memory_per_block_optin >= LARGE_SHARED_MEMORY  # type: ignore[attr-defined]


def candidates_for(problem: Problem) -> list[Tiling]:
    """List the tilings that are worth timing. The first is the default."""
    if problem.is_grouped:
        has_small_tiles = not problem.has_starts
    else:
        has_small_tiles = problem.max_tokens == FEW_TOKENS or problem.is_by_head or problem.format_id == FLOAT.value
    if problem.dtype == torch.float32:  # It is for checking results, and does not use the tensor cores.
        block_tokens = FEW_TOKENS if has_small_tiles else 32
        block_rows = 16 if problem.is_transposed or has_small_tiles else 32
        return [Tiling(block_tokens, block_rows, 64, num_warps=4, num_stages=2, IS_BY_PLANE=not has_small_tiles)]
    return small_tilings(problem) if has_small_tiles else large_tilings(problem)


def small_tilings(problem: Problem) -> list[Tiling]:
    """With few tokens, the aim is to have every multiprocessor read weights."""
    block_columns = 128 if problem.is_transposed or problem.format_id == FLOAT.value else 256
    default = Tiling(FEW_TOKENS, BLOCK_ROWS=64, BLOCK_COLUMNS=block_columns, num_warps=4, num_stages=3)
    if problem.is_transposed or problem.is_by_head:
        return [default]
    tilings = [default, default._replace(BLOCK_ROWS=32)]
    is_wide = problem.num_rows <= MAX_SPLIT_ROWS and problem.num_columns >= NUM_SPLITS * block_columns
    if is_wide and not problem.is_grouped and not problem.is_fused:
        tilings.append(default._replace(NUM_SPLITS=NUM_SPLITS))
    return tilings


def large_tilings(problem: Problem) -> list[Tiling]:
    """With many tokens, the aim is to use each decoded weight for as many of them as there are."""
    num_stages = 3 if has_large_shared_memory(problem.device) else 2
    if problem.is_transposed:
        default = Tiling(BLOCK_TOKENS=128, BLOCK_ROWS=64, BLOCK_COLUMNS=128, num_warps=8, num_stages=num_stages)
        return [default, default._replace(BLOCK_TOKENS=64)]
    if problem.max_tokens == SOME_TOKENS and not problem.is_grouped:
        return [Tiling(SOME_TOKENS, BLOCK_ROWS=64, BLOCK_COLUMNS=128, num_warps=4, num_stages=num_stages)]
    default = Tiling(64, BLOCK_ROWS=128, BLOCK_COLUMNS=128, num_warps=8, num_stages=num_stages, IS_BY_PLANE=True)
    if problem.is_fused:  # It keeps two sums, so it has no registers for more tokens.
        return [default]
    return [default, default._replace(BLOCK_TOKENS=128)]
