"""Products straight from packed bytes. Nothing here reads a value back, so a step never waits for the device."""

import zlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import triton_formats as formats
from . import triton_launch as launch
from . import triton_tiles as tiles

triton, expect = launch.triton, launch.expect
KINDS = {"MXFP4": formats.MXFP4.value, "int8": formats.INT8.value, "int4-g64": formats.INT4.value}
FEW_TOKENS, MOST_UNLISTED = 16, 1024


class Stack(NamedTuple):
    """Matrices of one kind as `[matrices, rows, ...]`, with gaps only between them. Codes are 32-bit words."""

    kind: int
    codes: Tensor
    scales: Tensor


class Tiling(NamedTuple):
    TOKENS: int
    ROWS: int
    COLUMNS: int
    num_warps: int
    num_stages: int


def has_large_memory(device: torch.device) -> bool:
    """Some cards have only 99 KB of shared memory."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10)


def tiling(x: Tensor, kind: int, tokens_each: float, is_listed: bool, is_fused: bool, is_transposed: bool) -> Tiling:
    """Chosen by the compiled code: these spill no registers on sm_90, and load ahead of their use."""
    is_few = tokens_each <= FEW_TOKENS and not is_listed
    if x.dtype == torch.float32 and not launch.IS_INTERPRETED:  # there, float32 checks the usual tilings exactly
        return Tiling(FEW_TOKENS if is_few else 32, 16 if is_transposed else 32, 64, 4, 2)
    if is_few:
        return Tiling(FEW_TOKENS, 64, 128 if is_transposed or kind == formats.FLOAT.value else 256, 4, 3)
    stages = 3 if has_large_memory(x.device) else 2
    if is_transposed:
        return Tiling(128, 64, 128, 8, stages)
    return Tiling(64 if is_fused or tokens_each < 128 else 128, 128, 128, 8, stages)


def tile_starts(ids: Tensor, matrices: int, size: int) -> Tensor:
    """The first row of each tile of a run of ids, and then `len(ids)` up to as many as there could be."""
    places = torch.arange(len(ids), device=ids.device)
    run_starts = places.masked_fill(ids == ids.roll(1), 0).cummax(0).values
    numbers = ((places - run_starts) % size == 0).cumsum(0)
    return torch.searchsorted(numbers, 1 + places[: len(ids) // size + matrices])


def launch_product(
    x: Tensor,
    kind: int,
    parts: list[Tensor],
    ids: Tensor | None,
    sources: Tensor | None,
    gate_limit: float | None,
    up_limit: float | None,
    is_transposed: bool,
    dtype: torch.dtype,
) -> Tensor:
    """`parts` are a stack's codes and scales. With those of a second one, the result is SiTU of both products."""
    (matrices, height, _), width, (codes, scales, *up) = parts[0].shape, width_of(kind, parts[0]), parts
    out = result_of(x, kind, parts, ids, sources, gate_limit, up_limit, is_transposed, dtype)
    expect(x, codes, len(x) if sources is not None else len(out), height if is_transposed else width)
    if up and [(part.shape, part.stride()) for part in up] != [(part.shape, part.stride()) for part in parts[:2]]:
        raise ValueError("The matrices of a fused product must be laid out alike")
    count, starts = len(out), None
    is_listed = ids is not None and (count > MOST_UNLISTED or count > FEW_TOKENS * matrices)
    sizes = tiling(x, kind, count / matrices, is_listed, bool(up), is_transposed)
    if ids is not None and is_listed:
        starts = tile_starts(ids, matrices, sizes.TOKENS)
    down = triton.cdiv(count, sizes.TOKENS) if ids is None else count if starts is None else len(starts)
    ids, sources = (None if index is None else index.long().contiguous() for index in (ids, sources))
    planes = formats.PLANES[kind]
    shape = count, codes.stride(0), scales.stride(0), height, width, codes.shape[2], kind, planes
    if is_transposed:
        grid = (down * triton.cdiv(width, sizes.COLUMNS * planes) * planes,)
        launch.run(
            tiles.transposed_product, grid, x.contiguous(), out, codes, scales, ids, starts, *shape, **sizes._asdict()
        )
    else:
        grid, x = (down * triton.cdiv(height, sizes.ROWS),), x.reshape(len(x), -1, planes).mT
        inputs = codes, scales, *(up or (None, None)), ids, sources, starts
        launch.run(tiles.product, grid, x.contiguous(), out, *inputs, *shape, gate_limit, up_limit, **sizes._asdict())
    return out


def width_of(kind: int, codes: Tensor) -> int:
    return codes.shape[2] * (1 if kind == formats.FLOAT.value else 2 * formats.PLANES[kind])


def result_of(x: Tensor, kind: int, parts: list[Tensor], ids: Tensor | None, *options: Any) -> Tensor:
    *_, is_transposed, dtype = options
    columns = width_of(kind, parts[0]) if is_transposed else parts[0].shape[1]
    return x.new_empty((x if ids is None else ids).shape[0], columns, dtype=dtype)


# For torch.compile. The package and each copy of the remote code register one of their own.
traced_product = torch.library.custom_op(
    f"kimi_k3_{zlib.crc32(__name__.encode())}::product", launch_product, mutates_args=()
)
traced_product.register_fake(result_of)


def multiply(
    x: Tensor,
    *stacks: Stack,
    ids: Tensor | None = None,
    sources: Tensor | None = None,
    limits: tuple[float | None, float | None] = (None, None),
    is_transposed: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    parts = [part for stack in stacks for part in stack[1:]]
    call = traced_product if torch.compiler.is_compiling() else launch_product
    out = call(
        x.reshape(-1, x.shape[-1]), stacks[0].kind, parts, ids, sources, *limits, is_transposed, dtype or x.dtype
    )
    return out if ids is not None else out.view(*x.shape[:-1], -1)


def stack_of(weight: Any, matrices: int = 1, rows: slice = slice(None)) -> Stack:
    """A `PackedMatrix`, as so many matrices of which only some rows count."""
    kind = KINDS[weight.format.name]
    # The interpreter reads mapped files, in which they may lie at any offset.
    codes, scales = (part.clone() if part.is_cpu else part for part in (weight.codes, weight.scales))
    parts = codes.view(torch.int32), scales if kind == formats.MXFP4.value else scales.view(torch.float32)
    return Stack(kind, *(part.unflatten(0, (matrices, -1))[:, rows] for part in parts))


def stack_in(bank: Any) -> Stack:
    return Stack(formats.MXFP4.value, bank.codes.view(torch.int32), bank.scales)


def linear(x: Tensor, weight: Any) -> Tensor:
    return multiply(x, stack_of(weight))


def transposed_linear(grad: Tensor, weight: Any) -> Tensor:
    return multiply(grad, stack_of(weight), is_transposed=True)


def float_linear(x: Tensor, weight: Tensor) -> Any:
    """It spares the router a float32 copy of its matrix at every step."""
    if not x.dtype == weight.dtype == torch.bfloat16 or x.numel() > FEW_TOKENS * x.shape[-1]:
        return NotImplemented
    whole = weight.contiguous()[None]
    return multiply(x, Stack(formats.FLOAT.value, whole, whole), dtype=torch.float32)


def grouped_linear(x: Tensor, bank: Any, ids: Tensor, sources: Tensor | None) -> Tensor:
    return multiply(x, stack_in(bank), ids=ids, sources=sources)


def grouped_activation(x: Tensor, gates: Any, ups: Any, ids: Tensor, sources: Tensor, *limits: Any) -> Tensor:
    return multiply(x, stack_in(gates), stack_in(ups), ids=ids, sources=sources, limits=limits)


def transposed_grouped_linear(grad: Tensor, bank: Any, ids: Tensor) -> Tensor:
    return multiply(grad, stack_in(bank), ids=ids, is_transposed=True)


def by_head(x: Tensor, weight: Any, rows: slice, is_transposed: bool) -> Tensor:
    """Each head of `x [B, T, H, K]` through its own rows of a packed matrix, as if the heads were experts."""
    batch, tokens, heads, _ = x.shape
    ids = torch.arange(heads * batch * tokens, device=x.device) // (batch * tokens)
    out = multiply(x.movedim(2, 0), stack_of(weight, heads, rows), ids=ids, is_transposed=is_transposed)
    return out.view(heads, batch, tokens, -1).movedim(0, 2)


def absorb_query(query: Tensor, weight: Any, own: int) -> Tensor:
    return torch.cat([by_head(query[..., :own], weight, slice(own), True), query[..., own:]], dim=-1)


def expand_values(mixed: Tensor, weight: Any, own: int) -> Tensor:
    return by_head(mixed, weight, slice(own, None), False)
