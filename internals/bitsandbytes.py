"""What we change in bitsandbytes' layers."""

from typing import Any


def avoid_failing_cpu_kernel(module: Any) -> None:
    """Keep a four-bit layer off bitsandbytes' AVX-512 kernel, which fails unless its rows are a multiple of 32."""
    if getattr(module, "support_avx512bf16_for_cpu", False) and module.out_features % 32:
        module.support_avx512bf16_for_cpu = False
