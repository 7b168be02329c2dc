"""Each Triton kernel against the reference."""

import os
import re
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, assert_equal, kernels_by_name
from safetensors.torch import load_file
from torch.utils._pytree import tree_leaves, tree_map_only

from kimi_k3.offload.gpu_slots import SlotLayout, Slots
from kimi_k3.ops import reference_kda
from kimi_k3.ops.triton_table import KERNELS
from kimi_k3.weights.banks import StackedBank
from kimi_k3.weights.formats import FORMATS, MXFP4, PackedMatrix

pytestmark = pytest.mark.gpu
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")  # The CPU means Triton's interpreter.
kernels = kernels_by_name(KERNELS)
REFERENCES = {op.__name__: op for op in KERNELS}
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
each_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    """Outputs start as NaN, so that a value that is not written shows."""
    torch.manual_seed(0)
    make = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *sizes, **options: spoiled(make(*sizes, **options)))


def spoiled(x):
    return x.fill_(torch.nan) if x.is_floating_point() else x


def on_device(arguments):
    return tree_map_only(torch.Tensor, lambda x: x.to(DEVICE, copy=True), arguments)


def check(op, *arguments):
    """The reference runs in float32 on the same values. The interpreter cuts bf16 results off, rather than rounding."""
    is_narrow = any(x.dtype == torch.bfloat16 for x in tree_leaves(arguments) if torch.is_tensor(x))
    found = getattr(kernels, op)(*on_device(arguments))
    wanted = REFERENCES[op](
        *tree_map_only(torch.Tensor, lambda x: x.float() if x.dtype == torch.bfloat16 else x, arguments)
    )
    for ours, theirs in zip(tree_leaves(found), tree_leaves(wanted), strict=True):
        assert_equal(ours, theirs, 6e-3 if is_narrow and ours.dtype == torch.bfloat16 else 1e-5)


def bank(experts, rows, columns):
    _, codes, scales = PackedMatrix.quantize(torch.randn(experts * rows, columns))
    return StackedBank(codes.unflatten(0, (experts, -1)), scales.unflatten(0, (experts, -1)))


@each_dtype
@each_format
@pytest.mark.parametrize(("tokens", "rows", "groups"), [(1, 1, 1), (5, 67, 9), (131, 33, 3)])
@pytest.mark.mostly_slow
def test_dense_products(dtype, format, tokens, rows, groups):
    weight = PackedMatrix.quantize(torch.randn(rows, columns := groups * (format.group_size or 36)), format)
    check("linear", torch.randn(1, tokens, columns).to(dtype), weight)
    check("transposed_linear", torch.randn(tokens, rows).to(dtype), weight)


def test_the_routers_product():
    check("float_linear", torch.randn(9, 301).bfloat16(), torch.randn(13, 301).bfloat16())


@each_dtype
@pytest.mark.parametrize(
    "counts", [[0, 1, 0, 0, 1], [15, 0, 3, 17, 1], [0, 130, 0, 1, 64], [129, 0, 0, 0, 512]], ids=str
)
@pytest.mark.mostly_slow
def test_grouped_products_with_empty_experts_in_any_slots(dtype, counts):
    ids = torch.randperm(5).repeat_interleave(torch.tensor(counts))
    gates, ups, x, sources = bank(5, 70, 96), bank(5, 70, 96), torch.randn(7, 96).to(dtype), torch.randint(7, ids.shape)
    check("grouped_linear", x[sources], gates, ids, None)
    check("grouped_activation", x, gates, ups, ids, sources, *((4.0, 25.0) if counts[0] else (None, None)))
    check("transposed_grouped_linear", torch.randn(len(ids), 70).to(dtype), gates, ids)


def test_a_slot_beyond_four_gigabytes():
    layout = SlotLayout({"w1": (16, 32)})
    layout.size = 1 << 30
    slots, small, x = Slots(layout, 6, DEVICE).banks["w1"], bank(1, 16, 32), torch.randn(2, 32)
    for target, source in zip(slots, small, strict=True):
        target[5] = source[0]
    found = kernels.grouped_linear(x.to(DEVICE), slots, torch.tensor([5, 5], device=DEVICE), None)
    assert_equal(found, REFERENCES["linear"](x, small.matrix(0)), 1e-5)


@each_dtype
@pytest.mark.slow
def test_real_rows_decode_exactly(reference, dtype):
    real = load_file(reference / "mxfp4_real_rows.safetensors")
    matrix = PackedMatrix(MXFP4, real["weight_packed"], real["weight_scale"]).to(DEVICE)
    wanted = real["expected"].to(DEVICE, dtype)
    columns = torch.arange(0, wanted.shape[1], 61)
    assert torch.equal(kernels.linear(torch.eye(wanted.shape[1])[columns].to(DEVICE, dtype), matrix), wanted.T[columns])
    assert torch.equal(kernels.transposed_linear(torch.eye(64).to(DEVICE, dtype), matrix), wanted)


def test_every_code_under_every_scale():
    scales, codes = torch.tensor([*range(253), 255], dtype=torch.uint8)[:, None], torch.arange(16, dtype=torch.uint8)
    matrix = PackedMatrix(MXFP4, (codes + 16 * codes.flip(0)).repeat(len(scales), 1), scales)
    found = kernels.linear(torch.eye(32, device=DEVICE), matrix.to(DEVICE)).T.cpu()
    assert torch.equal(found[:-1], matrix.decode()[:-1]) and not found[-1].isfinite().any()


@each_dtype
@each_format
@pytest.mark.mostly_slow
def test_folding_a_packed_projection(dtype, format):
    weight = PackedMatrix.quantize(torch.randn(3 * (24 + 19), 64), format)
    check("absorb_query", torch.randn(2, 3, 3, 24 + 5).to(dtype), weight, 24)
    check("expand_values", torch.randn(2, 3, 3, 64).to(dtype), weight, 24)


@each_dtype
@pytest.mark.parametrize("width", [1, 37, 1030])
def test_rows(dtype, width):
    a, b, c = (torch.randn(3, 2, 5, width) * torch.logspace(-3, 2, 5)[:, None]).to(dtype)
    check("rms_norm", a, torch.randn(width), 1e-5)
    check("rms_norm", a[:, 1:], 0.3, 1e-6)
    for candidates in [a], [a, b, c]:
        check("mix_residuals", candidates, torch.randn(width), torch.randn(1, width) / width**0.5, 1e-5)
    for limits in (4.0, 25.0), (1.0, None), (None, None):
        check("gated_activation", a, b, *limits)
        check("gated_activation", a[:, 0], b[:, 0], *limits)
    check("sigmoid_gate", a.float(), b)
    check(
        "add_choices", torch.randn(4, width), torch.randn(9, width).to(dtype), torch.rand(4, 3), torch.randperm(12)[:9]
    )


@each_dtype
@pytest.mark.parametrize(("dim", "taps", "bound"), [(128, 4, -5.0), (24, 3, None), (5, 2, -5.0)])
@pytest.mark.mostly_slow
def test_a_kda_step(dtype, dim, taps, bound):
    inputs = [*torch.randn(4, 3, 1, 3 * dim).to(dtype), torch.randn(3, 1, 3).to(dtype)]
    states = [[*torch.randn(3, rows, taps - 1, 3 * dim), torch.randn(rows, 3, dim, dim)] for rows in (2, 1)]
    weights = [*torch.randn(3, 3 * dim, 1, taps), 4 * torch.randn(3 * dim), torch.randn(3)]
    check("kda_step", inputs, states, weights, bound, 1e-6, None, None)
    arguments = inputs, states, weights, bound, 1e-6, torch.tensor([[0], [1], [1]]), None
    (output, *found), (wanted, *after) = kernels.kda_step(*on_device(arguments)), reference_kda.kda_step(*arguments)
    for ours, theirs in zip((output[1:], *found), (wanted[1:], *after), strict=True):
        assert_equal(ours, theirs, 1e-5)


@each_dtype
@pytest.mark.parametrize(("heads", "rank", "rest", "last"), [(3, 40, 8, 0), (17, 64, 0, 90), (2, 512, 64, 1100)])
@pytest.mark.mostly_slow
def test_attention_over_latents(dtype, heads, rank, rest, last):
    query, latent, shared_key = (
        torch.randn(2, 1, *shape).to(dtype) for shape in [(heads, rank + rest), [rank], [rest]]
    )
    cache, other = torch.randn(2, last + 1, rank + rest).to(dtype), torch.randn(1, 7, rank + rest).to(dtype)
    cache[:, last] = torch.nan
    key_mask = torch.arange(last + 1) >= torch.tensor([[3], [last + 5]])
    for caches, mask in ([cache], key_mask), ([other, cache[1:]], None):
        check("attend_to_latents", query, latent, shared_key, caches, mask, 0.1, None)


@pytest.mark.skipif(DEVICE.type == "cuda", reason="the other tests compile for the card")
@pytest.mark.parametrize("target", [80, 90, 100])
@pytest.mark.slow
def test_every_kernel_compiles_at_the_real_sizes(target):
    settings = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, ROOT / "tests" / "kernels" / "compile_triton.py", str(target)]
    done = subprocess.run(command, env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    rows = [line.split() for line in done.stdout.splitlines()]
    sources = "".join(path.read_text() for path in ROOT.glob("kernels/triton_*.py"))
    launched = set(re.findall(r"\blaunch(?:_by_rows)?\(\s*(\w+)", sources)) - {"kernel"}
    assert {row[0] for row in rows} == launched
    assert [row for row in rows if target == 90 and row[2] != "spilled=0"] == []
    assert [row for row in rows if target == 80 and int(row[3].removeprefix("shared=")) > 99 * 1024] == []
