"""Compile each Triton kernel for a GPU that is not there, as the real model calls it: `compile_triton.py 90 int8`.

The arguments are the architecture and the trunk's formats. Prints the registers, spilled bytes and shared memory of
every tiling. Without a format, it builds only the default tilings. Float32, which only checks use, is built for sm_90
alone.
"""

import functools
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from kimi_k3.kernels import triton_launch, triton_tuning
from kimi_k3.kernels.triton_tilings import candidates_for
from kimi_k3.kernels.triton_tuning import with_each_tiling
from kimi_k3.offload.gpu_slots import SlotLayout
from kimi_k3.ops.reference import RoutingRule
from kimi_k3.ops.triton_table import KERNELS
from kimi_k3.weights.formats import FORMATS, PackedMatrix


def each_tiling(forward):
    return lambda *arguments: with_each_tiling(lambda: forward(*arguments))


kernels = SimpleNamespace(**{op.__name__: each_tiling(kernel.forward) for op, kernel in KERNELS.items()})
HIDDEN, LATENT, WIDTH, HEADS, DIM = 7168, 3584, 3072, 96, 128


def compile_only(kernel, grid, *arguments, **options):
    compiled = kernel.warmup(*arguments, grid=grid, enable_fp_fusion=True, **options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack, local = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK", "LOCAL"))
    print(
        kernel.__name__,
        f"{registers=}",
        f"spilled={stack + local}",
        f"shared={compiled.metadata.shared}",
        arguments[0].dtype,
        *(value for name, value in options.items() if name.startswith(("BLOCK_", "FORMAT", "num_w", "num_s"))),
    )


def packed(format, rows, columns):
    specs = format.tensor_specs(rows, columns).values()
    return PackedMatrix(
        format, *(torch.empty(shape, dtype=dtype).view(rows, -1).view(torch.uint8) for dtype, shape in specs)
    )


def call_products(dtype, formats):
    def values(*shape):
        return torch.empty(shape, dtype=dtype)

    layout = SlotLayout({"w1": (WIDTH, LATENT), "w2": (LATENT, WIDTH), "w3": (WIDTH, LATENT)})
    w1, w2, w3 = layout.banks(torch.empty(896, layout.size, dtype=torch.uint8)).values()
    for tokens in (1, 4096) if dtype == torch.bfloat16 else (1,):
        ids = torch.empty(16 * tokens, dtype=torch.long)
        kernels.grouped_activation(values(tokens, LATENT), w1, w3, ids, ids, 4.0, 25.0)
        kernels.grouped_linear(values(16 * tokens, WIDTH), w2, ids, None)
        kernels.transposed_grouped_linear(values(16 * tokens, WIDTH), w1, ids)
    for format in formats:
        for tokens in 1, 32, 4096:
            kernels.linear(values(tokens, HIDDEN), packed(format, 576, HIDDEN))
        kernels.transposed_linear(values(4096, HEADS * DIM), packed(format, HEADS * DIM, HIDDEN))
    if dtype == torch.bfloat16:
        for matrix in values, *(functools.partial(packed, format) for format in formats):
            kernels.gated_linear(values(1, HIDDEN), matrix(2 * WIDTH, HIDDEN), matrix(2 * WIDTH, HIDDEN), 4.0, 25.0)
            kernels.absorb_query(values(1, 1, HEADS, 192), matrix(HEADS * 256, 512), DIM)
            kernels.expand_values(values(1, 1, HEADS, 512), matrix(HEADS * 256, 512), DIM)
        kernels.float_linear(values(1, HIDDEN), values(896, HIDDEN))


def call_rows():
    def values(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    kernels.rms_norm(values(1, HIDDEN), values(HIDDEN), 1e-5)
    kernels.rms_norm(torch.empty(1, HEADS, DIM), 1.0, 1e-5)
    kernels.layer_norm(values(1, DIM), values(DIM), values(DIM), 1e-5)
    row = values(1, HIDDEN)
    kernels.read_residuals([row] * 9, row, row[0], row, 1e-5, row[0], 1e-5)
    kernels.gated_activation(values(1, WIDTH), values(1, WIDTH), 4.0, 25.0)
    kernels.sigmoid_gate(torch.empty(1, HEADS * DIM), values(1, HEADS * DIM))
    kernels.route(torch.empty(1, 896), torch.empty(896), RoutingRule(16, 1, 1, False, True, 1.0))
    kernels.sort_choices(torch.arange(16)[None], 896)
    kernels.sum_choices(values(1, LATENT), values(16, LATENT), torch.empty(1, 16), torch.arange(16))
    kernels.add_choices(torch.empty(4096, LATENT), values(16, LATENT), torch.empty(4096, 16), torch.arange(16))


def call_attention(dtype):
    def values(*shape):
        return torch.empty(shape, dtype=dtype)

    state = [torch.empty(1, 3, HEADS * DIM)] * 3 + [torch.empty(1, HEADS, DIM, DIM)]
    weights = [torch.empty(HEADS * DIM, 1, 4)] * 3 + [torch.empty(HEADS * DIM), torch.empty(HEADS)]
    for token_mask in None, torch.empty(1, 1, dtype=torch.long):
        inputs = [values(1, 1, HEADS * DIM)] * 4 + [values(1, 1, HEADS)]
        kernels.kda_step(inputs, [state], weights, -5.0, 1e-6, token_mask, None)
    new_token = values(1, 1, HEADS, 576), values(1, 1, 512), values(1, 1, 64)
    kernels.attend_to_latents(*new_token, [values(1, 4096, 576)], None, 0.1, None)


def call_long_context(dtype):
    def values(*shape):
        return torch.empty(shape, dtype=dtype)

    cache = values(1, 4096, 704)
    latents, index_keys = cache.split([576, DIM], dim=-1)
    queries = values(1, 1, HEADS, 576), values(1, 1, 32, DIM), values(1, 1, 32)
    new_parts = [values(1, 1, 512), values(1, 1, 64), values(1, 1, DIM)]
    kernels.attend_to_picked_latents(*queries, new_parts, [cache], None, 2048, 0.1, 1 << 20, None)
    picks = kernels.pick_keys(values(1, 512, 32, DIM), values(1, 512, 32), index_keys, None, None, 2048)[0]
    kernels.attend_to_picks(values(1, 512, HEADS, 576), latents, picks, 512, 0.1)
    kernels.attention(values(1, 150, HEADS, 576), values(1, 4096, 1, 576), 512, None, None, 0.1)
    own_key, value = values(1, 1024, HEADS, 2 * DIM).split(DIM, dim=-1)
    block = values(1, 512, HEADS, 192), own_key, values(1, 1024, 576)[..., 512:], value
    running = torch.empty(1, 512, HEADS, DIM), torch.empty(1, 512, HEADS)
    for key_mask in None, torch.empty(1, 1024, dtype=torch.bool):
        kernels.attend_to_block(*block, *running, key_mask, None, 512, 0.1)


def default_and_most_split(problem):
    candidates = candidates_for(problem)
    return list(dict.fromkeys([candidates[0], max(candidates, key=lambda tiling: tiling.NUM_SPLITS)]))


if __name__ == "__main__":
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    driver = {"get_current_target": lambda: target, "get_current_device": lambda: 0, "get_current_stream": lambda _: 0}
    triton.runtime.driver.set_active(SimpleNamespace(**driver))
    launch = triton_launch.launch
    for name, module in sys.modules.items():
        if name.startswith("kimi_k3.kernels.triton_") and getattr(module, "launch", None) is launch:
            module.launch = compile_only
    # The code for sm_80 also runs on GPUs with only 99 KB of shared memory.
    properties = SimpleNamespace(shared_memory_per_block_optin=(227 if target.arch >= 90 else 99) << 10)
    torch.cuda.get_device_properties = lambda _: properties
    if not sys.argv[2:]:
        triton_tuning.candidates_for = default_and_most_split
    with torch.device("meta"):
        call_products(torch.bfloat16, [FORMATS[name] for name in sys.argv[2:]])
        call_rows()
        call_attention(torch.bfloat16)
        call_long_context(torch.bfloat16)
        if target.arch == 90:
            call_products(torch.float32, [])
            call_attention(torch.float32)
            call_long_context(torch.float32)
