"""The chunked form and the kernel against the float64 recurrence, where other ports have gone wrong."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_equal

from kimi_k3.ops.dispatch import choose_ops
from kimi_k3.ops.reference_kda import chunked_delta_rule, recurrent_delta_rule


def inputs(case, tokens, dim=24):
    torch.manual_seed(tokens)
    q, k, v = torch.randn(3, 2, tokens, 3, dim)
    log_decay, beta = -5 * torch.rand_like(q) ** 4, torch.rand(2, tokens, 3)
    if case == "fastest decay":
        log_decay.fill_(-5)
    elif case == "unbounded decay":
        log_decay *= 100
    elif case == "alike keys":
        k, beta, log_decay = k[:, :1] + 0.01 * k, 1 - 0.01 * beta, 1e-4 * log_decay
    return F.normalize(q, dim=-1), F.normalize(k, dim=-1), v, log_decay, beta, torch.randn(2, 3, dim, dim)


def run(form, given, dtype):
    q, k, v, log_decay, beta, state = leaves = [x.to(dtype).requires_grad_() for x in given]
    output, state = form(q, k, v, log_decay.exp(), beta, state)
    return output, state, *torch.autograd.grad(output.sin().sum() + state.cos().sum(), leaves)


@pytest.mark.parametrize("tokens", [1, 31, 33, 128])
@pytest.mark.parametrize("case", ["mixed", "fastest decay", "unbounded decay", "alike keys"])
def test_output_state_and_every_gradient(case, tokens):
    q, k, v, log_decay, beta, state = given = inputs(case, tokens)
    exact = run(recurrent_delta_rule, given, torch.float64)
    with torch.no_grad():
        by_kernel = choose_ops("cpu").delta_rule(q, k, v, log_decay.exp(), beta, state.clone())
    for actual, expected in zip(by_kernel, exact, strict=False):
        assert_equal(actual, expected)
    for actual, expected in zip(run(chunked_delta_rule, given, torch.float32), exact, strict=True):
        assert_equal(actual, expected)
