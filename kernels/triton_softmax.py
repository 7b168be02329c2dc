"""Attention's running softmax, which takes one block of keys after another, and the merging of separate runs.

Its state for each row of queries is the highest score so far, the sum of the weights `exp(score - max_score)`, and the
`total` of the values times those weights. A finished run is its output and `log(sum(exp(scores)))`.
"""

from torch import Tensor

from .triton_launch import block_size, launch, tl, triton
from .triton_math import as_operand, dot

# A running softmax starts from this maximum. It is finite, because the difference of two infinities is NaN.
MIN_SCORE = tl.constexpr(-3e38)
HIDDEN_SCORE = tl.constexpr(float("-inf"))
MAX_SPLITS = 32


@triton.jit
def add_keys(
    total: tl.tensor, weight_sum: tl.tensor, max_score: tl.tensor, scores: tl.tensor, values: tl.tensor
) -> tuple:
    """Return the state after `scores [rows, keys]`, in which a key that is not seen has `HIDDEN_SCORE`."""
    new_max = tl.maximum(max_score, tl.max(scores, axis=1))
    rescale = tl.exp(max_score - new_max)
    weights = tl.exp(scores - new_max[:, None])
    total = dot(as_operand(weights, values), values, total * rescale[:, None])
    return total, weight_sum * rescale + tl.sum(weights, axis=1), new_max


@triton.jit
def finish_softmax(total: tl.tensor, weight_sum: tl.tensor, max_score: tl.tensor) -> tuple:
    """Return the output and the log of the sum. A row that saw no key gives zeros, which get no weight in a merge."""
    weight_sum = tl.maximum(weight_sum, 1e-30)
    return total / weight_sum[:, None], max_score + tl.log(weight_sum)


def merge_splits(out: Tensor, split_outputs: Tensor, log_sums: Tensor) -> None:
    """Fill `out [..., width]` from runs over parts of the keys, `[..., splits, width]` and `[..., splits]`."""
    num_splits, width = split_outputs.shape[-2:]
    launch(
        merge_splits_kernel,
        (out.numel() // width,),
        out,
        split_outputs,
        log_sums,
        num_splits,
        WIDTH=width,
        BLOCK_SPLITS=MAX_SPLITS,
        BLOCK_WIDTH=block_size(width),
        num_warps=8,
    )


@triton.jit(do_not_specialize=["num_splits"])
def merge_splits_kernel(
    out_ptr: tl.tensor,
    split_outputs_ptr: tl.tensor,
    log_sums_ptr: tl.tensor,
    num_splits: int,
    WIDTH: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """Average one row's outputs, each by its share of the whole softmax."""
    row = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, BLOCK_WIDTH)
    splits = tl.arange(0, BLOCK_SPLITS)
    log_sums = tl.load(log_sums_ptr + row * num_splits + splits, mask=splits < num_splits, other=MIN_SCORE)
    weights = tl.exp(log_sums - tl.max(log_sums))
    output_ptrs = split_outputs_ptr + (row * num_splits + splits[:, None]) * WIDTH + dims
    outputs = tl.load(output_ptrs, mask=(splits < num_splits)[:, None] & (dims < WIDTH), other=0)
    total = tl.sum(outputs * weights[:, None], axis=0)
    tl.store(out_ptr + row * WIDTH + dims, total / tl.sum(weights), mask=dims < WIDTH)
