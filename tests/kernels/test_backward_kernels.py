"""Each op's gradients on the CPU back end against those of the reference in float64."""

import random

import pytest
import torch
from helpers import assert_equal
from test_cpu_kernels import DTYPES, FORMS, assert_rounded, kernels, poisoned_memory, random_matrix, vectors  # noqa: F401

from kimi_k3.ops import reference_kda as kda
from kimi_k3.ops.dispatch import choose_ops
from kimi_k3.weights.banks import MatrixBank
from kimi_k3.weights.formats import INT4, INT8, MXFP4

pytestmark = pytest.mark.usefixtures("two_threads")


def slopes(op, *arguments):
    """Of a random weighting of the outputs, to each float argument."""
    inputs = [x.clone().requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x for x in arguments]
    outputs, generator = op(*inputs), torch.Generator().manual_seed(1)
    outputs = outputs if isinstance(outputs, tuple) else [outputs]
    total = sum((x * torch.randn(x.shape, generator=generator).bfloat16()).sum() for x in outputs)
    return torch.autograd.grad(total, [x for x in inputs if getattr(x, "requires_grad", False)], materialize_grads=True)


def assert_same_slopes(name, *arguments, reference=None):
    wide = [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in arguments]
    wanted = slopes(reference or getattr(choose_ops("torch"), name), *wide)
    for found, want in zip(slopes(getattr(choose_ops("cpu"), name), *arguments), wanted, strict=True):
        assert_equal(found, want, 2**-8 if found.dtype == torch.bfloat16 else 1e-5)


@FORMS
@pytest.mark.parametrize("tokens", [1, 12, 13, 530])
def test_transposed_linear(tokens, form):
    sizes = random.Random(tokens)
    for rows, columns in [(1, 1), (512, 256), *((sizes.randint(1, 1200), sizes.randint(1, 700)) for _ in range(2))]:
        weight, values = random_matrix(form, rows, columns)
        for dtype in DTYPES:
            grad = torch.randn(tokens, rows).to(dtype)
            found, want = kernels.transposed_linear(grad, weight), (grad.double() @ values.double()).float()
            if vectors.HAS_BF16_PAIRS and dtype == torch.bfloat16 and form in (INT8, INT4):  # weights are rounded too
                assert_equal(found, want, 2**-7)
            else:
                assert_rounded(found, want, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_transposed_grouped_linear(dtype):
    matrices, values = zip(*(random_matrix(MXFP4, 70, 288) for _ in range(5)), strict=True)
    ids = torch.tensor([0, 2, 3, 4]).repeat_interleave(torch.tensor([1, 600, 13, 2]))
    grad = torch.randn(len(ids), 70).to(dtype)
    want = torch.einsum("to,toi->ti", grad.double(), torch.stack(values).double()[ids]).float()
    assert_rounded(kernels.transposed_grouped_linear(grad, MatrixBank.of(matrices), ids), want, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 5), (3, 40, 130)])
def test_rows(shape, dtype):
    x, gate = (3 * torch.randn(shape).to(dtype) for _ in range(2))
    assert_same_slopes("rms_norm", x, torch.randn(shape[-1]).to(dtype), 1e-5)
    assert_same_slopes("rms_norm", x, 0.3, 1e-5)
    assert_same_slopes("sigmoid_gate", x.float(), gate)
    for limits in (None, None), (4.0, 25.0), (1.0, None):
        assert_same_slopes("gated_activation", gate, x, *limits)


@pytest.mark.parametrize("dtype", DTYPES)
def test_add_choices(dtype):
    arguments = torch.randn(9, 50), torch.randn(20, 50).to(dtype), torch.rand(9, 3), torch.randperm(27)[:20]
    assert_same_slopes(
        "add_choices", *arguments, reference=lambda total, *rest: choose_ops("torch").add_choices(total + 0, *rest)
    )


@pytest.mark.parametrize("seed", range(16))
def test_short_conv(seed):
    torch.manual_seed(seed)
    draw = random.Random(seed).choice
    batch, tokens, channels, taps = draw([1, 3]), draw([1, 2, 3, 30]), draw([7, 200]), draw([2, 4])
    real = torch.rand(batch, tokens) < 0.7 if seed % 2 else None
    starts = (torch.rand(batch, tokens) < 0.3) & (True if real is None else real) if seed % 4 > 1 else None

    def on_real_tokens(ops):
        def op(*arguments):
            output, history = ops.short_conv(*arguments, real, starts)
            return output if real is None else output * real.unsqueeze(-1), history

        return op

    inputs = (
        torch.randn(batch, tokens, channels),
        torch.randn(channels, 1, taps),
        torch.randn(batch, taps - 1, channels),
    )
    for found, want in zip(*(slopes(on_real_tokens(choose_ops(x)), *inputs) for x in ("cpu", "torch")), strict=True):
        assert_equal(found, want, 1e-5)


@pytest.mark.parametrize("tokens", [1, 2, 3, 16, 17, 128])
@pytest.mark.parametrize("case", ["random", "fast decay", "alike keys", "packed"])
@pytest.mark.mostly_slow
def test_delta_rule(tokens, case):
    shape = 2, tokens, 3, 20
    q, v, k = torch.randn(shape), torch.randn(shape), torch.randn(shape)
    decay, beta = torch.rand(shape), torch.rand(shape[:-1])
    if case == "fast decay":
        decay = torch.full(shape, -5.0).exp()
    elif case == "alike keys":
        k, decay, beta = k[:, :1] + 0.01 * k, 1 - 0.001 * decay, 1 - 0.01 * beta
    elif case == "packed":
        decay[:, ::5] = 0
    k, state = torch.nn.functional.normalize(k, dim=-1), torch.randn(2, 3, 20, 20)
    assert_same_slopes("delta_rule", q, k, v, decay, beta, state, reference=kda.recurrent_delta_rule)
