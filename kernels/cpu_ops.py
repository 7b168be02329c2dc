"""The CPU back end: the reference's ops, with its signatures, on float32 and bf16 tensors that need no gradients.

Kernels see only addresses, so every shape is checked here, and every tensor is held until its kernel returns.
"""

import functools
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import cpu_formats as formats
from . import cpu_matmul as matmul
from . import cpu_rows as rows
from . import cpu_runtime as runtime

KINDS = {torch.float32: formats.FLOAT32, torch.bfloat16: formats.BFLOAT16}
# With AMX, torch's own bf16 product of many rows is several times the speed of any loop on vector registers.
HAS_AMX = "amx-bf16" in runtime.vectors.FEATURES
AMX_ROWS = 32
FEW_HEAD_ROWS = 8


@functools.cache
def check() -> None:
    """Compile the product and try it, so that a Numba that cannot run it is found at load time."""
    runtime.start_pool()
    weight = torch.arange(15, dtype=torch.float32, device="cpu").view(3, 5)
    if not torch.equal(linear(weight, weight.bfloat16()), weight @ weight.T):
        raise RuntimeError("the matrix product gave a wrong result")


def expect(tensor: Tensor, *shape: int) -> None:
    if tensor.shape != shape:
        raise ValueError(f"Expected a tensor of the shape {list(shape)}, and got {list(tensor.shape)}")


def launch(worker: runtime.Worker, values: int, room: int, *arguments: int) -> None:
    """Run a worker that needs `room` floats of its own, on as many threads as `values` are worth."""
    workers, room = runtime.workers_for(values), room + 16  # no two workers share a cache line
    memory = runtime.scratch(workers * room)
    worker(workers, memory.data_ptr(), 4 * room, *arguments)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """The result has the dtype of `x`, which may differ from the weight's."""
    weight, count = weight.contiguous(), x.numel() // x.shape[-1]
    expect(weight, weight.shape[0], x.shape[-1])
    if HAS_AMX and count >= AMX_ROWS and x.dtype == weight.dtype == torch.bfloat16:
        return torch.nn.functional.linear(x, weight)
    return matmul.multiply(x, KINDS[weight.dtype], weight.shape[0], [(weight.data_ptr(), 0, count)])


def grouped_linear(x: Tensor, bank: Any, ids: Sequence[int], counts: Sequence[int]) -> Tensor:
    expect(x, x.shape[0], bank.shape[1])
    if not bank.buffers[0].is_cpu:
        raise ValueError(f"The input is on the CPU, and the packed weights are on {bank.buffers[0].device}")
    codes, scales = bank.addresses(ids).T.tolist()
    return matmul.multiply(x, formats.MXFP4, bank.shape[0], zip(codes, scales, counts, strict=True))


def head_linear(x: Tensor, weight: Tensor, transposed: bool) -> Tensor:
    weight = weight if weight[0].is_contiguous() else weight.contiguous()
    (heads, height, width), count, size = weight.shape, x.shape[1], weight.element_size()
    expect(x, heads, count, height if transposed else width)
    start, stride = weight.data_ptr(), weight.stride(0)
    if not transposed:
        groups = [(start + head * stride * size, 0, count) for head in range(heads)]
        return matmul.multiply(x, KINDS[weight.dtype], height, groups)
    wide = x.float().contiguous()
    if count > FEW_HEAD_ROWS:
        return (wide @ weight.float()).to(x.dtype)
    out = wide.new_empty(heads, count, width)
    tensors = (wide.data_ptr(), start, size, stride, out.data_ptr())
    launch(rows.transposed_heads, weight.numel(), width, *tensors, heads, count, height, width)
    return out.to(x.dtype)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x, weight, columns = x.contiguous(), weight.contiguous(), x.shape[-1]
    expect(weight, columns)
    out = torch.empty_like(x)
    tensors = (x.data_ptr(), x.element_size(), weight.data_ptr(), weight.element_size(), out.data_ptr())
    launch(rows.rms_norm, x.numel(), 2 * columns, *tensors, x.numel() // columns, columns, runtime.bits_of(eps))
    return out


def gated_activation(gate: Tensor, up: Tensor, gate_limit: float | None, up_limit: float | None) -> Tensor:
    gate, up = gate.contiguous(), up.to(gate.dtype).contiguous()
    expect(up, *gate.shape)
    out, limits = torch.empty_like(gate), (runtime.bits_of(gate_limit or 0), runtime.bits_of(up_limit or 0))
    tensors = (gate.data_ptr(), up.data_ptr(), gate.element_size(), out.data_ptr())
    launch(rows.gated_activation, 4 * gate.numel(), 2 * rows.SPAN, *tensors, gate.numel(), *limits)
    return out


def mix_residuals(candidates: Sequence[Tensor], norm_weight: Tensor, query: Tensor, eps: float) -> Tensor:
    dtype, shape = candidates[-1].dtype, candidates[-1].shape
    candidates, probe = [x.to(dtype).contiguous() for x in candidates], norm_weight.float() * query
    for candidate in candidates:
        expect(candidate, *shape)
    expect(probe, columns := shape[-1])
    out, table = torch.empty_like(candidates[-1]), array("q", [x.data_ptr() for x in candidates])
    tensors = (*table.buffer_info(), out.element_size(), probe.data_ptr(), out.data_ptr())
    sizes = (out.numel() // columns, columns, runtime.bits_of(eps))
    launch(rows.mix_residuals, out.numel() * len(table), 2 * columns, *tensors, *sizes)
    return out


def short_conv(
    x: Tensor, weight: Tensor, history: Tensor, real: Tensor | None, starts: Tensor | None
) -> tuple[Tensor, Tensor]:
    (batch, tokens, channels), taps = x.shape, weight.shape[-1]
    expect(weight, channels, 1, taps)
    expect(history, batch, taps - 1, channels)
    x, weight = x.contiguous(), weight.float().contiguous()
    history = history.float().clone(memory_format=torch.contiguous_format)
    marks = None
    if real is not None or starts is not None:
        marks = torch.ones(batch, tokens, dtype=torch.uint8, device="cpu")
        marks *= True if real is None else real
        marks += 0 if starts is None else 2 * starts.byte()
    out = torch.empty_like(x, dtype=torch.float32)
    tensors = (x.data_ptr(), x.element_size(), weight.data_ptr(), 0 if marks is None else marks.data_ptr())
    results = (history.data_ptr(), out.data_ptr())
    launch(rows.short_conv, taps * x.numel(), 2 * taps * rows.SPAN, *tensors, *results, batch, tokens, channels, taps)
    return out, history


def delta_rule(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    batch, tokens, heads, dim = q.shape
    for tensor in k, v, decay:
        expect(tensor, *q.shape)
    expect(beta, batch, tokens, heads)
    expect(state, batch, heads, dim, dim)
    *inputs, state = (x.float().contiguous() for x in (q, k, v, decay, beta, state))
    out, after, table = torch.empty_like(inputs[0]), torch.empty_like(state), array("q", [x.data_ptr() for x in inputs])
    tensors = (table.buffer_info()[0], state.data_ptr(), after.data_ptr(), out.data_ptr())
    launch(rows.delta_rule, q.numel() * dim, dim, *tensors, batch, tokens, heads, dim)
    return out, after
