"""Compile each Triton kernel for a GPU that is not there, as the real model calls it: `compile_triton.py 90`.

Prints each one's registers, spilled bytes and shared memory. Float32, which only checks use, is built for sm_90 alone.
"""

import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from kimi_k3.kernels import triton_attention, triton_kda, triton_products, triton_rows
from kimi_k3.offload.gpu_slots import SlotLayout
from kimi_k3.ops.triton_table import KERNELS
from kimi_k3.weights.formats import FORMATS, INT4, INT8, PackedMatrix

kernels = SimpleNamespace(**{op.__name__: kernel.forward for op, kernel in KERNELS.items()})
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
        *(value for name, value in options.items() if name.startswith("BLOCK_") or name in ("num_warps", "num_stages")),
    )


def packed(format, rows, columns):
    specs = format.tensor_specs(rows, columns).values()
    return PackedMatrix(
        format, *(torch.empty(shape, dtype=dtype).view(rows, -1).view(torch.uint8) for dtype, shape in specs)
    )


def call_all(dtype):
    def values(*shape):
        return torch.empty(shape, dtype=dtype)

    layout = SlotLayout({"w1": (WIDTH, LATENT), "w2": (LATENT, WIDTH), "w3": (WIDTH, LATENT)})
    w1, w2, w3 = layout.banks(torch.empty(896, layout.size, dtype=torch.uint8)).values()
    for tokens in 1, 4096, 16384:
        ids = torch.empty(16 * tokens, dtype=torch.long)
        kernels.grouped_activation(values(tokens, LATENT), w1, w3, ids, ids, 4.0, 25.0)
        kernels.grouped_linear(values(16 * tokens, WIDTH), w2, ids, None)
        kernels.transposed_grouped_linear(values(16 * tokens, WIDTH), w1, ids)
    for format in FORMATS.values():
        for tokens in 1, 4096:
            kernels.linear(values(tokens, HIDDEN), packed(format, HEADS * DIM, HIDDEN))
        kernels.transposed_linear(values(4096, HEADS * DIM), packed(format, HEADS * DIM, HIDDEN))
    for format in INT8, INT4:
        kernels.absorb_query(values(1, 1, HEADS, 192), packed(format, HEADS * 256, 512), DIM)
        kernels.expand_values(values(1, 1, HEADS, 512), packed(format, HEADS * 256, 512), DIM)
    for tokens in 1, 4096:
        kernels.float_linear(values(tokens, HIDDEN), values(896, HIDDEN))
    kernels.rms_norm(values(1, HIDDEN), values(HIDDEN), 1e-5)
    kernels.rms_norm(torch.empty(1, HEADS, DIM), 1.0, 1e-5)
    kernels.mix_residuals([values(1, HIDDEN)] * 9, values(HIDDEN), values(1, HIDDEN), 1e-5)
    kernels.gated_activation(values(1, WIDTH), values(1, WIDTH), 4.0, 25.0)
    kernels.sigmoid_gate(torch.empty(1, HEADS * DIM), values(1, HEADS * DIM))
    kernels.add_choices(torch.empty(1, LATENT), values(16, LATENT), torch.empty(1, 16), torch.arange(16))
    state = [torch.empty(1, 3, HEADS * DIM)] * 3 + [torch.empty(1, HEADS, DIM, DIM)]
    weights = [torch.empty(HEADS * DIM, 1, 4)] * 3 + [torch.empty(HEADS * DIM), torch.empty(HEADS)]
    for token_mask in None, torch.empty(1, 1, dtype=torch.long):
        inputs = [values(1, 1, HEADS * DIM)] * 4 + [values(1, 1, HEADS)]
        kernels.kda_step(inputs, [state], weights, -5.0, 1e-6, token_mask, None)
    new_token = values(1, 1, HEADS, 576), values(1, 1, 512), values(1, 1, 64)
    kernels.attend_to_latents(*new_token, [values(1, 4096, 576)], None, 0.1, None)


if __name__ == "__main__":
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    driver = {"get_current_target": lambda: target, "get_current_device": lambda: 0, "get_current_stream": lambda _: 0}
    triton.runtime.driver.set_active(SimpleNamespace(**driver))
    for module in triton_attention, triton_kda, triton_products, triton_rows:
        module.launch = compile_only
    triton_products.has_large_shared_memory = lambda _: target.arch >= 90
    with torch.device("meta"):
        for dtype in [torch.bfloat16] + [torch.float32] * (target.arch == 90):
            call_all(dtype)
