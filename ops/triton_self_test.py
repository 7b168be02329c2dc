"""No Triton kernel is used on a device before it has matched the reference there on small inputs."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..internals.torch import tree_leaves, tree_map_only
from ..weights.banks import StackedBank
from ..weights.formats import FORMATS, MXFP4, Format, PackedMatrix
from .backends import KERNEL_DTYPES, Op
from .reference import RoutingRule

Calls = Iterator[tuple[Any, ...]]  # The arguments of some calls to one op.

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.int64: 0.0}
ROW_COUNTS = (3, 40, 140)  # The products have other tilings for each of these.
SPLIT_COLUMNS = 2112  # A product must be about this wide to be split.
SITU_LIMITS = (4.0, 25.0)


class Samples:
    """Small arguments for each op, drawn from a generator of their own. Without a `format`, weights are floats."""

    def __init__(self, device: torch.device, dtype: torch.dtype, format: Format | None) -> None:
        self.device = device
        self.dtype = dtype
        self.format = format
        self.generator = torch.Generator().manual_seed(0)

    def float32(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu").to(self.device)

    def values(self, *shape: int) -> Tensor:
        return self.float32(*shape).to(self.dtype)

    def whole_numbers(self, *shape: int) -> Tensor:
        """Their products are exact in any order, so equal scores are equal on every device."""
        return self.values(*shape).round()

    def matrix(self, rows: int = 80, columns: int = 320) -> Tensor | PackedMatrix:
        if self.format is None:
            return self.values(rows, columns) / 8
        return self.packed(rows, columns, self.format)

    def packed(self, rows: int, columns: int, format: Format) -> PackedMatrix:
        return PackedMatrix.quantize(self.float32(rows, columns) / 8, format).to(self.device)

    def bank(self) -> StackedBank:
        stacked = self.packed(3 * 80, 320, MXFP4)
        return StackedBank(stacked.codes.unflatten(0, (3, -1)), stacked.scales.unflatten(0, (3, -1)))

    def expert_ids(self, count: int) -> Tensor:
        """Return sorted ids that leave out the middle one of three experts."""
        return torch.where(torch.arange(count, device=self.device) > count // 3, 2, 0)

    def token_ids(self, count: int) -> Tensor:
        return torch.arange(count, device=self.device) * 7 % 5

    def linear(self) -> Calls:
        for count in ROW_COUNTS:
            yield self.values(count, SPLIT_COLUMNS), self.matrix(80, SPLIT_COLUMNS)

    def transposed_linear(self) -> Calls:
        for count in ROW_COUNTS:
            yield self.values(count, 80), self.matrix()

    def float_linear(self) -> Calls:
        yield self.values(20, SPLIT_COLUMNS), self.values(80, SPLIT_COLUMNS)

    def gated_linear(self) -> Calls:
        yield self.values(3, 320), self.matrix(), self.matrix(), *SITU_LIMITS

    def grouped_linear(self) -> Calls:
        for count in ROW_COUNTS:
            yield self.values(5, 320), self.bank(), self.expert_ids(count), self.token_ids(count)

    def grouped_activation(self) -> Calls:
        for x, gates, expert_ids, token_ids in self.grouped_linear():
            yield x, gates, self.bank(), expert_ids, token_ids, *SITU_LIMITS

    def transposed_grouped_linear(self) -> Calls:
        for count in ROW_COUNTS:
            yield self.values(count, 80), self.bank(), self.expert_ids(count)

    def absorb_query(self) -> Calls:
        yield self.values(2, 1, 3, 48), self.matrix(3 * 64, 128), 32

    def expand_values(self) -> Calls:
        yield self.values(2, 1, 3, 128), self.matrix(3 * 64, 128), 32

    def rms_norm(self) -> Calls:
        yield self.values(3, 7168), self.values(7168), 1e-5

    def rms_norm_as(self) -> Calls:
        for arguments in self.rms_norm():
            yield *arguments, self.dtype

    def layer_norm(self) -> Calls:
        yield self.values(11, 128) + 1, self.values(128), self.values(128), 1e-5

    def read_residuals(self) -> Calls:
        for candidates, *scorer in self.mix_residuals():
            for update in None, self.values(3, 7168):
                yield candidates, update, *scorer, self.values(7168), 1e-6

    def mix_residuals(self) -> Calls:
        candidates = [self.values(3, 7168) for _ in range(3)]
        yield candidates, self.values(7168), self.values(1, 7168) / 64, 1e-5

    def gated_activation(self) -> Calls:
        yield self.values(3, 400), self.values(3, 400), *SITU_LIMITS

    def sigmoid_gate(self) -> Calls:
        yield self.values(3, 400), self.values(3, 400)

    def route(self) -> Calls:
        for use_softmax in False, True:
            rule = RoutingRule(16, 1, 1, use_softmax, renormalize=True, scale=2.0)
            yield self.values(3, 896), self.float32(896) / 64, rule

    def sort_choices(self) -> Calls:
        yield torch.arange(160, device=self.device).view(10, 16) * 7 % 23, 23

    def add_choices(self) -> Calls:
        order = torch.arange(7, device=self.device) * 5 % 12
        for num_tokens in 3, 300:  # A few tokens search the order, and many have it inverted.
            yield self.values(num_tokens, 40), self.values(7, 40), self.float32(num_tokens, 4), order

    def kda_step(self) -> Calls:
        inputs = [*(self.values(3, 1, 256) for _ in range(4)), self.values(3, 1, 2)]
        states = [[*(self.float32(rows, 3, 256) for _ in range(3)), self.float32(rows, 2, 128, 128)] for rows in (2, 1)]
        weights = [*(self.float32(256, 1, 4) for _ in range(3)), self.float32(256), self.float32(2)]
        yield inputs, states, weights, -5.0, 1e-6, None, None

    def attend_to_latents(self) -> Calls:
        new_tokens = self.values(2, 1, 20, 576), self.values(2, 1, 512), self.values(2, 1, 64)
        yield *new_tokens, [self.values(2, 80, 576)], self.float32(2, 80) > -1, 0.05, None
        yield *new_tokens, [self.values(1, 3, 576), self.values(1, 40, 576)], None, 0.05, None

    def attention(self) -> Calls:
        for num_tokens in 3, 70:  # Many queries have another tiling, and no splits.
            query = self.values(2, num_tokens, 40, 576)
            yield query, self.values(2, 150, 1, 576), 512, self.float32(2, 150) > -1, None, 0.05

    def attend_to_block(self) -> Calls:
        query = self.values(2, 140, 2, 192)
        block = self.values(2, 200, 2, 128), self.values(2, 200, 64), self.values(2, 200, 2, 128)
        running = self.float32(2, 140, 2, 128), self.float32(2, 140, 2)
        yield query, *block, *running, None, None, 100, 0.1
        yield query, *block, *running, self.float32(2, 200) > -1, None, -20, 0.1

    def pick_keys(self) -> Calls:
        for num_tokens, num_keys in (1, 9000), (50, 60):
            queries = self.whole_numbers(2, num_tokens, 32, 128), self.whole_numbers(2, num_tokens, 32)
            index_keys = self.whole_numbers(2, num_keys // 3, 128).repeat(1, 3, 1)  # Each score comes three times.
            yield *queries, index_keys, self.float32(2, num_keys) > -1, None, 40

    def attend_to_picks(self) -> Calls:
        for num_tokens in 3, 70:
            picks = torch.arange(100, device=self.device).repeat(2, num_tokens, 1) * 2
            picks[0, :, 30:] = -1
            yield self.values(2, num_tokens, 40, 576), self.values(2, 200, 704)[..., :576], picks, 512, 0.05

    def attend_to_picked_latents(self) -> Calls:
        queries = self.values(2, 1, 20, 576), self.whole_numbers(2, 1, 32, 128), self.whole_numbers(2, 1, 32)
        new_parts = [self.values(2, 1, 512), self.values(2, 1, 64), self.whole_numbers(2, 1, 128)]
        caches = [self.whole_numbers(1, 3, 704), self.whole_numbers(1, 300, 704)]
        yield *queries, new_parts, caches, None, 40, 0.05, 1 << 16, None

    def rounded_delta_rule(self) -> Calls:
        q, k, v, gate = self.float32(4, 1, 100, 2, 128)
        decay = (-5 * (gate - 3).sigmoid()).exp()
        decay[:, 70] = 0  # A packed sequence starts here.
        beta = self.float32(1, 100, 2).sigmoid()
        yield q / 128, k / k.norm(dim=-1, keepdim=True), v, decay, beta, self.float32(1, 2, 128, 128)


def in_order_of_ids(routed: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Sort the results of `route`, which come in no set order."""
    weights, chosen = routed
    chosen, order = chosen.sort()
    return weights.gather(-1, order), chosen


class TritonKernel(NamedTuple):
    """One row of the Triton back end's table. `forward` returns NotImplemented for a call that it declines."""

    forward: Op
    samples: Callable[[Samples], Calls]
    packed_only: bool = False  # It takes no float weights.
    compiles: bool = False  # torch.compile calls it. For the other ops, the compiler fuses the reference.
    trains: bool = False  # It has a backward pass of its own.
    rounds_to_bfloat16: bool = False  # It is only that accurate, although its operands are float32.
    library: str | None = None  # The optional package that it needs. A fault there is never an error.
    dtypes: tuple[torch.dtype, ...] = KERNEL_DTYPES  # Its first operand must have one of these.
    normalize: Callable[[Any], Any] = lambda result: result  # It makes equal the results that mean the same.


@functools.cache
def find_fault(
    op: Op, kernel: TritonKernel, device: torch.device, dtype: torch.dtype, format_name: str | None
) -> str | None:
    """Compare a kernel with its reference. Return what went wrong, or None if nothing did."""
    samples = Samples(device, dtype, None if format_name is None else FORMATS[format_name])
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            compared = [compare(op, kernel, arguments, TOLERANCES[dtype]) for arguments in kernel.samples(samples)]
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A changed Triton or an older GPU may raise anything.
        return f"{type(error).__name__}: {error}"
    return None if any(compared) else "it took no sample, so it has not been checked"


def compare(op: Op, kernel: TritonKernel, arguments: tuple[Any, ...], tolerance: float) -> bool:
    """Raise unless the results of every tiling agree with the reference. Tell whether the kernel took the call."""
    from ..kernels.triton_tuning import with_each_tiling  # This imports Triton.

    # Each run gets copies, since an op may write to its arguments.
    results = with_each_tiling(lambda: kernel.forward(*tree_map_only(Tensor, Tensor.clone, arguments)))
    if results[0] is NotImplemented:
        return False
    # The reference runs on the CPU, where no setting of the user's rounds float32 products.
    wanted = tree_leaves(kernel.normalize(op(*tree_map_only(Tensor, lambda x: x.to("cpu", copy=True), arguments))))
    for found in results:
        for ours, theirs in zip(tree_leaves(kernel.normalize(found)), wanted, strict=True):
            error = (ours.cpu().double() - theirs.double()).norm() / theirs.double().norm()
            allowed = tolerance if theirs.is_floating_point() else 0.0
            if ours.shape != theirs.shape or not error <= allowed:
                raise ArithmeticError(f"its relative error is {error:.2g}")
    return True
