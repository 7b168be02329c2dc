"""Each CPU kernel against the reference on its own inputs, with fresh memory full of NaN."""

import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import assert_equal, kernels_by_name

from kimi_k3 import publisher
from kimi_k3.cache.checksums import KEYS
from kimi_k3.kernels import cpu_compile, cpu_launch, cpu_matmul, cpu_routing
from kimi_k3.kernels import cpu_vectors as vectors
from kimi_k3.kernels.cpu_matrices import describe_weight
from kimi_k3.ops import reference
from kimi_k3.ops import reference_kda as kda
from kimi_k3.ops import reference_mla as mla
from kimi_k3.ops.cpu_backend import cpu_kernels
from kimi_k3.weights.banks import FloatBank, MatrixBank
from kimi_k3.weights.formats import FORMATS, MXFP4, PackedMatrix

pytestmark = pytest.mark.usefixtures("two_threads")
kernels = kernels_by_name(cpu_kernels())
DTYPES = [torch.float32, torch.bfloat16]
FORMS = pytest.mark.parametrize("form", [*DTYPES, *FORMATS.values()], ids=["f32", "bf16", *FORMATS])


@pytest.fixture(autouse=True)
def poisoned_memory():
    torch.manual_seed(0)
    for name in "thread_scratch", "shared_scratch":
        cpu_launch.kept_scratch(name, 1).fill_(torch.nan)
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def assert_rounded(actual, exact, dtype):
    """Equal to the float32 result but for the order of its sums and one rounding to `dtype`."""
    assert actual.dtype == dtype
    rounding = 2**-8 if dtype == torch.bfloat16 else 0
    torch.testing.assert_close(actual.float(), exact, rtol=rounding, atol=3e-6 * exact.abs().max().item())


def random_matrix(form, rows, columns):
    """With the columns rounded up to whole groups, and its values in float32."""
    if form in DTYPES:
        weight = torch.randn(rows, columns).to(form)
        return weight, weight.float()
    (_, codes), (_, scales) = form.tensor_specs(rows, columns + -columns % (form.group_size or 1)).values()
    scales = torch.randint(118, 124, scales).byte() if form is MXFP4 else torch.rand(scales)
    matrix = PackedMatrix(form, torch.randint(256, codes).byte(), scales.view(rows, -1).view(torch.uint8))
    return matrix, matrix.decode()


@FORMS
@pytest.mark.parametrize("tokens", [1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 41, 515, 530])
def test_linear(tokens, form):
    sizes = random.Random(tokens)
    for rows, columns in [(1, 1), (96, 256), *((sizes.randint(1, 300), sizes.randint(1, 1200)) for _ in range(2))]:
        weight, values = random_matrix(form, rows, columns)
        for dtype in DTYPES:
            x = torch.randn(tokens, values.shape[1]).to(dtype)
            assert_rounded(kernels.linear(x, weight), (x.double() @ values.double().T).float(), dtype)


@FORMS
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, 4, 20])
def test_linear_is_as_exact_as_a_float32_sum_on_outliers(tokens, dtype, form):
    weight, values = random_matrix(form, 50, 1024)
    x = (torch.randn(tokens, 1024) * 10 ** torch.empty(tokens, 1024).uniform_(-6, 3)).to(dtype)
    sums = cpu_matmul.multiply(x, describe_weight(weight), [tokens], torch.float32)
    errors = (sums - x.double() @ values.double().T).abs() / (x.float().abs() @ values.abs().T)
    assert errors.max().item() < 2 * 2**-21  # what cpu_digits allows itself, and as much again for the sum


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seed", range(6))
def test_grouped_linear(seed, dtype):
    sizes = random.Random(seed)
    form, shape = (MXFP4, MXFP4, dtype)[seed % 3], (sizes.randint(1, 250), 32 * sizes.randint(1, 40))
    matrices, values = zip(*(random_matrix(form, *shape) for _ in range(9)), strict=True)
    counts = torch.tensor([1, *sizes.choices([0, 1, 2, 3, 5, 7, 18, 70, 520], k=6)])
    ids = torch.tensor(sizes.sample(range(9), 7)).repeat_interleave(counts)
    x, sources = torch.randn(len(ids), shape[1]).to(dtype), torch.randint(len(ids), ids.shape) if seed % 2 else None
    bank = MatrixBank.of(matrices) if form is MXFP4 else FloatBank(matrices)
    exact = reference.grouped_linear(x.float(), FloatBank(values), ids, sources)
    assert_rounded(kernels.grouped_linear(x, bank, ids, sources), exact, dtype)


def test_views_and_empty_inputs():
    x, weight = torch.randn(70, 3, 2).permute(2, 1, 0), torch.randn(140, 9)[::2].T
    assert_rounded(kernels.linear(x, weight), x @ weight.T, torch.float32)
    assert kernels.linear(x[:0], weight).shape == (0, 3, 9)


@pytest.mark.parametrize("tokens", [2, 20])
def test_nan_stays_in_its_row_and_column(tokens):
    x, weight = torch.randn(tokens, 70).bfloat16(), torch.randn(10, 70).bfloat16()
    x[1, 0] = weight[4, 0] = torch.nan
    assert torch.equal(kernels.linear(x, weight).isnan(), (x.float() @ weight.float().T).isnan())


@FORMS
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [2, 20])
def test_linear_does_not_hide_nan_or_infinity(tokens, dtype, form):
    for value in torch.nan, torch.inf:
        x = torch.randn(tokens, 128).to(dtype)
        x[1, 77] = value
        finite = kernels.linear(x, random_matrix(form, 10, 128)[0]).isfinite()
        assert not finite[1].any() and finite.sum() == 10 * (tokens - 1)


def test_shapes_and_indices_that_do_not_fit_are_refused():
    bank, zeros = MatrixBank.of([random_matrix(MXFP4, 4, 32)[0]]), torch.zeros(2).long()
    with pytest.raises(ValueError, match="shape"):
        kernels.linear(torch.ones(2, 5), torch.ones(3, 6))
    with pytest.raises(ValueError, match="shape"):
        kernels.grouped_linear(torch.ones(3, 32), bank, zeros, None)
    for ids, sources in (zeros + 1, None), (zeros - 1, None), (zeros, zeros + 2):
        with pytest.raises(IndexError):
            kernels.grouped_linear(torch.ones(2, 32), bank, ids, sources)


@FORMS
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, 5, 11])
def test_folding_through_the_latents(tokens, dtype, form):
    weight, values = random_matrix(form, 5 * (33 + 21), 170)
    query, mixed = (torch.randn(2, tokens, 5, width).to(dtype) for width in (40, values.shape[1]))
    assert_rounded(kernels.absorb_query(query, weight, 33), mla.absorb_query(query.float(), values, 33), dtype)
    assert_rounded(kernels.expand_values(mixed, weight, 33), mla.expand_values(mixed.float(), values, 33), dtype)


@pytest.mark.parametrize("seed", range(16))
def test_attention(seed):
    sizes = random.Random(seed)
    dtype, batch, heads = DTYPES[seed % 2], sizes.randint(1, 3), sizes.choice([1, 5, 100])
    tokens, dim = sizes.choice([1, 1, 3, 70]), sizes.choice([7, 48, 260])
    keys, over_latents = tokens + sizes.choice([0, 1, 50, 700]), seed % 4 < 2
    query, key = torch.randn(batch, tokens, heads, dim), torch.randn(batch, keys + 9, 1 if over_latents else heads, dim)
    query, key = query.to(dtype), key.to(dtype)[:, :keys]
    value = dim - 2 if over_latents else torch.randn(batch, keys, heads, 19).to(dtype)
    real = torch.rand(batch, keys) > 0.3 if seed % 3 == 1 else None
    first = (torch.rand(batch, tokens) * torch.arange(keys - tokens, keys)).long() if seed % 5 > 2 else None
    wide = query.float(), key.float(), value if over_latents else value.float()
    exact = mla.attention(*wide, real, first, dim**-0.5)
    assert_rounded(kernels.attention(query, key, value, real, first, dim**-0.5), exact, dtype)


@pytest.mark.parametrize("groups", [(1, 1), (7, 3)])
@pytest.mark.parametrize("softmax", [False, True])
@pytest.mark.parametrize("tokens", [1, 300])
def test_routing(tokens, softmax, groups):
    logits, bias = torch.randn(tokens, 77), torch.randn(77) / 50
    rule = reference.RoutingRule(5, *groups, softmax, not softmax, 2.5)
    routes = [module.route(logits, bias, rule) for module in (kernels, reference)]
    assert_rounded(*(torch.zeros(tokens, 77).scatter(1, chosen, weights) for weights, chosen in routes), torch.float32)
    weights, chosen = routes[0]
    choices = kernels.sort_choices(chosen, 77)
    assert all(map(torch.equal, choices, reference.sort_choices(chosen, 77)))
    outputs, total = torch.randn(5 * tokens, 130).bfloat16(), torch.randn(tokens, 130)
    exact = reference.add_choices(total.clone(), outputs, weights, choices[1])
    assert_rounded(kernels.add_choices(total, outputs, weights, choices[1]), exact, torch.float32)


def test_routing_nan_still_names_different_experts():
    rule = reference.RoutingRule(4, 1, 1, False, True, 1.0)
    weights, chosen = kernels.route(torch.full((1, 9), torch.nan), torch.zeros(9), rule)
    assert weights.isnan().all() and len(set(chosen[0].tolist()) & set(range(9))) == 4


@pytest.mark.parametrize("bound", [-5.0, None])
def test_delta_gates(bound):
    inputs = 5 * torch.randn(2, 50, 3 * 37), 5 * torch.randn(2, 50, 3).bfloat16(), torch.randn(3 * 37), torch.randn(3)
    marks = torch.rand(2, 50) > 0.2, torch.rand(2, 50) > 0.8
    for actual, exact in zip(*(x.delta_gates(*inputs, bound, *marks) for x in (kernels, kda)), strict=True):
        torch.testing.assert_close(actual, exact, rtol=3e-5, atol=1e-30)


@pytest.mark.parametrize(("tokens", "dim"), [(1, 128), (1, 70), (9, 128), (9, 5)])
def test_delta_rule(tokens, dim):
    q, k, v = torch.nn.functional.normalize(torch.randn(3, 2, tokens, 3, dim), dim=-1)
    inputs = q, k, v, torch.rand_like(q), torch.rand(2, tokens, 3), torch.randn(2, 3, dim, dim)
    for exact, actual in zip(kda.recurrent_delta_rule(*inputs), kernels.delta_rule(*inputs), strict=True):
        assert_rounded(actual, exact, torch.float32)


@pytest.mark.parametrize("dtype", DTYPES)
def test_elementwise_ops(dtype):
    a, b = torch.randn(7, 5003).to(dtype), 10 * torch.randn(7, 5003).to(dtype)
    assert torch.equal(kernels.add(a, b), a + b) and torch.equal(kernels.float_zeros(a), torch.zeros(a.shape))
    assert torch.equal(kernels.cast(a, torch.bfloat16), a.bfloat16())
    assert_rounded(kernels.sigmoid_gate(a, b), reference.sigmoid_gate(a.float(), b.float()), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1), (2, 3, 77), (90, 1031)])
def test_norm_and_residual_mixing(shape, dtype):
    candidates = [(scale * torch.randn(shape)).to(dtype) for scale in (1, 300, 0.01)]
    wide = [x.float() for x in candidates]
    weight = torch.randn(shape[-1]).to(dtype)
    query = torch.randn(1, shape[-1]) / 20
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
    (exact, exact_history), (output, history) = kda.short_conv(*arguments), kernels.short_conv(*arguments)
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


def test_machine_code_is_kept_and_a_damaged_or_unwritable_cache_does_no_harm(tmp_path, monkeypatch):
    worker, compilations = cpu_routing.sort_choices_worker.function, []
    compiled = cpu_compile.compile_worker(worker)
    monkeypatch.setattr(cpu_compile, "compile_worker", lambda _: compilations.append(1) or compiled)
    monkeypatch.setattr(cpu_compile.constants, "HF_ASSETS_CACHE", str(tmp_path))
    code = cpu_compile.machine_code(worker)
    assert cpu_compile.machine_code(worker) == code and len(compilations) == 1
    (path,) = tmp_path.rglob("*.gz")
    whole = path.read_bytes()
    for damaged in b"", whole[:-9], whole[:200] + bytes(50) + whole[250:]:
        path.write_bytes(damaged)
        assert cpu_compile.machine_code(worker) == code
    monkeypatch.setattr(cpu_compile.constants, "HF_ASSETS_CACHE", str(path))
    assert cpu_compile.machine_code(worker) == code and len(compilations) == 5


def test_the_digest_covers_every_cpu_file_and_is_the_same_for_a_published_copy(tmp_path):
    publisher.publish(tmp_path)
    published = tmp_path / "kernels"
    assert cpu_compile.source_digest(published) == cpu_compile.DIGEST
    for source in Path(cpu_compile.__file__).parent.glob("*.py"):
        path = published / source.name
        text = path.read_bytes()
        path.write_bytes(text + b"CHANGED = True\n")
        is_covered = cpu_compile.source_digest(published) != cpu_compile.DIGEST
        assert is_covered != source.name.startswith("triton_"), source.name
        path.write_bytes(text)


def run_for_target(name, features, script, cache, *arguments):
    target = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "HF_ASSETS_CACHE": str(cache)}
    source = f"import sys, pytest, kimi_k3.kernels.cpu_vectors as v\n{script}"
    subprocess.run([sys.executable, "-c", source, *arguments], env=os.environ | target, check=True)


BACKWARD_TESTS = __file__.replace("test_cpu_kernels", "test_backward_kernels") + "::test_transposed_linear"
# The tests of the kernels that are written in vector primitives. The others are plain loops.
VECTOR_TESTS = [
    "-q",
    "-n0",
    "-p",
    "no:cacheprovider",
    __file__,
    BACKWARD_TESTS,
    __file__.replace("test_cpu_kernels", "test_long_context_kernels"),
    "-k",
    "linear or attention or delta_rule or folding or picks_are_exact",
]
needs_avx2 = pytest.mark.skipif("avx2" not in vectors.FEATURES, reason="needs AVX2")
IN_HALVES = """
def x86(code, operation, result, *operands):
    size, half = operands[0].type.count // 2, v.VectorType(result.element, result.count // 2)
    parts = [[code.shuffle(x, x, range(start, start + size)) for x in operands] for start in (0, size)]
    return code.concatenate([code.call(f"llvm.x86.{v.AVX2_INTRINSICS[operation]}", half, *part) for part in parts])
v.Emitter.x86 = x86
"""


@pytest.mark.slow
def test_four_lanes_and_no_x86_intrinsic_as_on_arm(tmp_path):
    run_for_target("generic", "", "assert v.LANES == 4; sys.exit(pytest.main())", tmp_path, *VECTOR_TESTS)


@needs_avx2
@pytest.mark.slow
def test_the_other_x86_width(tmp_path):
    """Without AVX-512, its 16-lane code runs with each register split in two: the last feature undoes the first."""
    if vectors.LANES == 16:
        features, script = "+avx2,+fma", "assert v.LANES == 8"
    else:
        features, script = "+avx512bw,+avx2,+fma,-avx512f", f"{IN_HALVES}assert v.LANES == 16"
    run_for_target("haswell", features, f"{script}; sys.exit(pytest.main())", tmp_path, *VECTOR_TESTS)


@needs_avx2
@pytest.mark.skipif(vectors.HAS_BF16_PAIRS, reason="the other tests run this code")
@pytest.mark.slow
def test_the_products_compile_for_avx512_with_bf16(tmp_path):
    script = """
import re
from kimi_k3.cache.checksums import KEYS
from kimi_k3.kernels import cpu_compile, cpu_matmul
compiled = cpu_compile.compile_worker(cpu_matmul.product_worker.function)
assert re.search(r"vdpbf16ps.*zmm", compiled._library.get_asm_str())
"""
    run_for_target("cooperlake", "+avx512f,+avx512bw,+avx512vl,+avx512dq,+avx512bf16", script, tmp_path)


@pytest.mark.parametrize(("num_blocks", "offset"), [(1, 0), (7, 1), (4099, 3)])
def test_block_checksums(num_blocks, offset):
    blocks = torch.randint(256, (num_blocks * 4096 + offset,), dtype=torch.uint8)[offset:].view(-1, 4096)
    assert torch.equal(kernels.block_checksums(blocks, KEYS), reference.block_checksums(blocks, KEYS))
