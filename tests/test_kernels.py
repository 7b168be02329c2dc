"""Each CPU kernel against the reference on its own inputs, with fresh memory full of NaN."""

import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import assert_equal

from kimi_k3 import ops_reference as reference
from kimi_k3.backends import cpu_kernels
from kimi_k3.formats import MatrixBank, PackedMatrix

kernels = cpu_kernels()
DTYPES = [torch.float32, torch.bfloat16]


@pytest.fixture(autouse=True)
def poisoned_memory():
    torch.manual_seed(0)
    kernels.runtime.scratch(1).fill_(torch.nan)
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def assert_rounded(actual, exact, dtype):
    """Equal to the float32 result but for the order of its sums and one rounding to `dtype`."""
    assert actual.dtype == dtype
    rounding = 2**-8 if dtype == torch.bfloat16 else 0
    torch.testing.assert_close(actual.float(), exact, rtol=rounding, atol=3e-6 * exact.abs().max().item())


def random_bank(count, rows, columns):
    codes = torch.randint(256, (count, rows, columns // 2), dtype=torch.uint8)
    scales = torch.randint(118, 124, (count, rows, columns // 32), dtype=torch.uint8)
    return MatrixBank.of([*map(PackedMatrix, codes, scales)])


@pytest.mark.parametrize("tokens", [1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 17, 41, 515, 530])
def test_linear(tokens):
    sizes = random.Random(tokens)
    for rows, columns in [(1, 1), (96, 256), *((sizes.randint(1, 300), sizes.randint(1, 1200)) for _ in range(4))]:
        x_type, weight_type = sizes.choice(DTYPES), sizes.choice(DTYPES)
        x, weight = torch.randn(tokens, columns).to(x_type), torch.randn(rows, columns).to(weight_type)
        assert_rounded(kernels.linear(x, weight), reference.linear(x.float(), weight.float()), x_type)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seed", range(6))
def test_grouped_linear(seed, dtype):
    sizes = random.Random(seed)
    bank = random_bank(9, sizes.randint(1, 250), 32 * sizes.randint(1, 40))
    ids, counts = sizes.sample(range(9), 7), [1, *sizes.choices([0, 1, 2, 3, 5, 7, 18, 70], k=6)]
    x = torch.randn(sum(counts), bank.shape[1]).to(dtype)
    exact = reference.grouped_linear(x.float(), bank, ids, counts)
    assert_rounded(kernels.grouped_linear(x, bank, ids, counts), exact, dtype)


def test_views_and_empty_inputs():
    x, weight = torch.randn(70, 3, 2).permute(2, 1, 0), torch.randn(140, 9)[::2].T
    assert_rounded(kernels.linear(x, weight), x @ weight.T, torch.float32)
    assert kernels.linear(x[:0], weight).shape == (0, 3, 9)


@pytest.mark.parametrize("tokens", [2, 20])
def test_nan_stays_in_its_row_and_column(tokens):
    x, weight = torch.randn(tokens, 70).bfloat16(), torch.randn(10, 70).bfloat16()
    x[1, 0] = weight[4, 0] = torch.nan
    assert torch.equal(kernels.linear(x, weight).isnan(), (x.float() @ weight.float().T).isnan())


def test_shapes_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="shape"):
        kernels.linear(torch.ones(2, 5), torch.ones(3, 6))
    with pytest.raises(ValueError, match="take 3 rows"):
        kernels.grouped_linear(torch.ones(2, 32), random_bank(1, 4, 32), [0], [3])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [1, 5, 20])
def test_head_linear(rows, transposed, dtype):
    weight = torch.randn(5, 50, 70).to(dtype)[:, 7:40]
    x = torch.randn(5, rows, 33 if transposed else 70).to(dtype)
    exact = reference.head_linear(x.float(), weight.float(), transposed)
    assert_rounded(kernels.head_linear(x, weight, transposed), exact, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1), (2, 3, 77), (90, 1031)])
def test_norm_and_residual_mixing(shape, dtype):
    candidates = [(scale * torch.randn(shape)).to(dtype) for scale in (1, 300, 0.01)]
    wide, weight, query = [x.float() for x in candidates], torch.randn(shape[-1]).to(dtype), torch.randn(shape[-1]) / 20
    assert_rounded(kernels.rms_norm(candidates[2], weight, 1e-5), reference.rms_norm(wide[2], weight, 1e-5), dtype)
    exact = reference.mix_residuals(wide, weight, query, 1e-5)
    assert_rounded(kernels.mix_residuals(candidates, weight, query, 1e-5), exact, dtype)


@pytest.mark.parametrize("limits", [(4.0, 25.0), (1.0, None), (None, None)])
def test_gated_activation_is_accurate_at_every_size(limits):
    gate, up = torch.randn(2, 30011) * 10 ** torch.empty(2, 30011).uniform_(-6, 3)
    gate[0] = up[1] = torch.nan
    exact = reference.gated_activation(gate, up, *limits)
    torch.testing.assert_close(
        kernels.gated_activation(gate, up, *limits), exact, rtol=2e-6, atol=1e-30, equal_nan=True
    )


@pytest.mark.parametrize("taps", [1, 2, 4])
@pytest.mark.parametrize("marks", ["none", "real", "starts", "both"])
@pytest.mark.parametrize(("tokens", "channels"), [(1, 5), (2, 1500), (40, 77)])
def test_short_conv(tokens, channels, marks, taps):
    x, weight = torch.randn(3, tokens, channels).bfloat16(), torch.randn(channels, 1, taps)
    real = torch.rand(3, tokens) > 0.3 if marks in ("real", "both") else None
    present = torch.ones(3, tokens).bool() if real is None else real
    starts = (torch.rand(3, tokens) > 0.8) & present if marks in ("starts", "both") else None
    arguments = (x, weight, torch.randn(3, taps - 1, channels), real, starts)
    (output, history), (exact, exact_history) = kernels.short_conv(*arguments), reference.short_conv(*arguments)
    assert_equal(output[present], exact[present], 1e-6)
    assert torch.equal(history, exact_history)


def test_any_number_of_threads_and_callers_gives_the_same_bits():
    x, weight, threads = torch.randn(40, 900), torch.randn(700, 900).bfloat16(), torch.get_num_threads()
    want = kernels.linear(x, weight)
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(result, want) for result in pool.map(lambda _: kernels.linear(x, weight), range(40)))
    torch.set_num_threads(1)
    try:
        assert torch.equal(kernels.linear(x, weight), want) and torch.get_num_threads() == 1
    finally:
        torch.set_num_threads(threads)


def test_a_forked_child_can_multiply():
    x, weight = torch.randn(4, 900), torch.randn(700, 900)
    want = kernels.linear(x, weight)

    def in_child(_):
        return kernels.linear(x, weight)

    loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=in_child, multiprocessing_context="fork")
    assert torch.equal(next(iter(loader)), want)


def run_for_target(name, features, script, cache, *arguments):
    target = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(cache)}
    source = f"import sys, pytest, kimi_k3.kernels.cpu_vectors as v\n{script}"
    subprocess.run([sys.executable, "-c", source, *arguments], env=os.environ | target, check=True)


PRODUCT_TESTS = ["-q", "-p", "no:cacheprovider", __file__, "-k", "test_linear or test_grouped_linear"]
needs_avx2 = pytest.mark.skipif("avx2" not in kernels.runtime.vectors.FEATURES, reason="needs AVX2")
SHUFFLE_IN_HALVES = """
def lookup(code, *operands):
    parts = [[code.shuffle(x, x, range(start, start + 32)) for x in operands] for start in (0, 32)]
    return code.join([code.call("llvm.x86.avx2.pshuf.b", part[0].type, *part) for part in parts])
v.Code.lookup = lookup
"""


def test_four_lanes_and_no_x86_intrinsic_as_on_arm(tmp_path):
    run_for_target("generic", "", "assert v.LANES == 4; sys.exit(pytest.main())", tmp_path, *PRODUCT_TESTS)


@needs_avx2
def test_the_other_x86_width(tmp_path):
    """Without AVX-512, its 16-lane code runs with each register split in two: the last feature undoes the first."""
    if kernels.runtime.vectors.LANES == 16:
        features, script = "+avx2,+fma", "assert v.LANES == 8"
    else:
        features, script = "+avx512bw,+avx2,+fma,-avx512f", f"{SHUFFLE_IN_HALVES}assert v.LANES == 16"
    run_for_target("haswell", features, f"{script}; sys.exit(pytest.main())", tmp_path, *PRODUCT_TESTS)


@needs_avx2
def test_the_products_compile_for_avx512(tmp_path):
    script = """
import re, kimi_k3.kernels.cpu_matmul as matmul
assert re.search(r"vpshufb.*zmm", matmul.run_tasks.compiled._library.get_asm_str())
"""
    run_for_target("skylake-avx512", "+avx512f,+avx512bw,+avx512vl,+avx512dq", script, tmp_path)
