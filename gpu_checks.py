"""No Triton kernel is used on a device before it has matched the reference there on a small input."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .backends import logger, triton_kernels
from .formats import INT4, INT8, MXFP4, Format, PackedMatrix, StackedBank

FORMATS = {format.name: format for format in (MXFP4, INT8, INT4)}
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2}
LIBRARIES = {"rounded_delta_rule": "fla"}  # optional, so that their faults are never errors
# It has the module as `ops` once one is sound, since torch.compile cannot trace an import.
CHECKED = SimpleNamespace(has_faults=False)
ROW_COUNTS = (3, 70, 400)  # one for each tiling


class Samples:
    """Small arguments for each op, from a generator of their own. `format` is that of a packed weight."""

    def __init__(self, device: torch.device, dtype: torch.dtype, format: Format) -> None:
        self.device, self.dtype, self.format, self.generator = device, dtype, format, torch.Generator().manual_seed(0)

    def wide(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu").to(self.device)

    def values(self, *shape: int) -> Tensor:
        return self.wide(*shape).to(self.dtype)

    def matrix(self, rows: int = 80, columns: int = 320) -> PackedMatrix:
        return PackedMatrix.quantize(self.wide(rows, columns) / 8, self.format).to(self.device)

    def bank(self) -> StackedBank:
        _, codes, scales = self.matrix(3 * 80)
        return StackedBank(codes.unflatten(0, (3, -1)), scales.unflatten(0, (3, -1)))

    def choices(self, count: int) -> tuple[Tensor, Tensor]:
        """The ids leave out the middle expert."""
        places = torch.arange(count, device=self.device)
        return 2 * (places > count // 3), places * 7 % 5

    def of(self, op: str) -> Iterator[tuple[Any, ...]]:
        values, wide = self.values, self.wide
        for count in ROW_COUNTS:
            if op in ("linear", "transposed_linear", "float_linear"):
                weight = values(80, 320) if op == "float_linear" else self.matrix()
                yield values(count, 80 if op == "transposed_linear" else 320), weight
            elif op == "grouped_linear":
                yield values(5, 320), self.bank(), *self.choices(count)
            elif op == "grouped_activation":
                yield values(5, 320), self.bank(), self.bank(), *self.choices(count), 4.0, 25.0
            elif op == "transposed_grouped_linear":
                yield values(count, 80), self.bank(), self.choices(count)[0]
        if op in ("fold_query", "unfold_values"):
            yield values(2, 1, 3, 48 if op == "fold_query" else 128), self.matrix(3 * 64, 128), 32
        elif op == "rms_norm":
            yield values(3, 7168), values(7168), 1e-5
        elif op == "mix_residuals":
            yield [values(3, 7168) for _ in range(3)], values(7168), values(1, 7168) / 64, 1e-5
        elif op in ("gated_activation", "sigmoid_gate"):
            yield values(3, 400), values(3, 400), *(4.0, 25.0) * (op == "gated_activation")
        elif op == "add_choices":
            yield wide(3, 400), values(7, 400), wide(3, 4), torch.arange(7, device=self.device) * 5 % 12
        elif op == "kda_step":
            state = [*(wide(2, 3, 256) for _ in range(3)), wide(2, 2, 128, 128)]
            weights = [*(wide(256, 1, 4) for _ in range(3)), wide(256), wide(2)]
            yield [*(values(2, 1, 256) for _ in range(4)), values(2, 1, 2)], state, weights, -5.0, 1e-6, None
        elif op == "attend_to_latents":
            last = torch.full((1,), 70, device=self.device)
            yield values(2, 1, 20, 576), values(2, 80, 576), 512, wide(2, 80) > -1, last, 0.05
        elif op == "rounded_delta_rule":
            q, k, v, gate = wide(4, 1, 100, 2, 128)
            decay = (-5 * (gate - 3).sigmoid()).exp().index_fill(1, torch.full((1,), 70, device=self.device), 0)
            yield q / 128, k / k.norm(dim=-1, keepdim=True), v, decay, wide(1, 100, 2).sigmoid(), wide(1, 2, 128, 128)


def compare(kernel: Callable[..., Any], reference: Callable[..., Any], arguments: Any, tolerance: float) -> None:
    found, wanted = (op(*tree_map_only(Tensor, Tensor.clone, arguments)) for op in (kernel, reference))
    for ours, theirs in zip(*map(tree_leaves, (found, wanted)), strict=True) if found is not NotImplemented else ():
        error = (ours.double() - theirs.double()).norm() / theirs.double().norm()
        if ours.shape != theirs.shape or not error < tolerance:
            raise ArithmeticError(f"its relative error is {error:.2g}")


@functools.cache
def fault_of(reference: Callable[..., Any], device: torch.device, dtype: torch.dtype, format: str) -> str | None:
    op = reference.__name__
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            for arguments in Samples(device, dtype, FORMATS[format]).of(op):
                # On the CPU, where no setting of the user's rounds float32 products.
                compare(getattr(triton_kernels(), op), on_cpu(reference, device), arguments, TOLERANCES[dtype])
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # whatever a missing or changed Triton, or an older card, raises
        return f"{type(error).__name__}: {error}"
    return None


def on_cpu(op: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        return tree_map_only(Tensor, lambda x: x.to(device), op(*tree_map_only(Tensor, Tensor.cpu, arguments)))

    return run


@torch.compiler.assume_constant_result
def is_sound(
    reference: Callable[..., Any], device: torch.device, dtype: torch.dtype, format: str, is_strict: bool
) -> bool:
    library = LIBRARIES.get(op := reference.__name__)
    if library is not None and not is_installed(library):
        return False
    if (fault := fault_of(reference, device, dtype, format)) is None:
        CHECKED.ops = triton_kernels()
        return True
    reason = f"The Triton kernel {op} cannot be used on {device} in {dtype} ({fault})"
    if is_strict and library is None:
        raise RuntimeError(reason)
    CHECKED.has_faults |= library is None
    logger.warning_once(f"{reason}. Using plain torch for it.")
    return False


@functools.cache
def is_installed(library: str) -> bool:
    return importlib.util.find_spec(library) is not None
