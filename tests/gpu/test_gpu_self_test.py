"""No kernel is used before it has matched its reference on the GPU."""

import sys

import pytest
import torch
from gpu_helpers import GPU

from kimi_k3.kernels import triton_kda
from kimi_k3.ops import reference_kda, triton_backend
from kimi_k3.ops.dispatch import Ops, choose_ops
from kimi_k3.ops.reference import rms_norm
from kimi_k3.ops.triton_self_test import Samples, find_fault
from kimi_k3.ops.triton_table import KERNELS
from kimi_k3.weights.formats import MXFP4

pytestmark = pytest.mark.gpu


@pytest.fixture
def unchecked():
    triton_backend.load_kernels()
    find_fault.cache_clear()
    yield
    find_fault.cache_clear()
    triton_backend.FALLBACK_REASONS.clear()


def test_every_op_has_samples_to_be_checked_on():
    samples = Samples(GPU, torch.float32, MXFP4)
    assert all(list(kernel.samples(samples)) for kernel in KERNELS.values())


@pytest.mark.parametrize("fault", [lambda x, *_: x, lambda x, *_: x * torch.nan, lambda: None])
def test_a_wrong_kernel_raises_or_gives_way(unchecked, monkeypatch, fault):
    monkeypatch.setitem(triton_backend.LOADED_KERNELS, rms_norm, KERNELS[rms_norm]._replace(forward=fault))
    monkeypatch.setattr(triton_backend.logger, "warning_once", (warnings := []).append)
    x, state = torch.randn(2, 8, device=GPU), torch.get_rng_state()
    with pytest.raises(RuntimeError, match="rms_norm cannot be used"):
        choose_ops("triton").rms_norm(x, 2.0, 0.1)
    lenient = Ops(gpu=triton_backend.TritonBackend())
    assert torch.equal(lenient.rms_norm(x, 2.0, 0.1), rms_norm(x, 2.0, 0.1))
    assert "Using plain torch" in warnings[0] and torch.equal(torch.get_rng_state(), state)


def test_a_changed_library_gives_a_warning_and_the_built_in_path(unchecked, monkeypatch, tmp_path):
    (tmp_path / "fla" / "ops").mkdir(parents=True)
    (tmp_path / "fla" / "__init__.py").touch()
    (tmp_path / "fla" / "ops" / "kda.py").write_text("def chunk_kda(query): ...")
    op = reference_kda.rounded_delta_rule
    monkeypatch.setitem(triton_backend.LOADED_KERNELS, op, KERNELS[op]._replace(forward=triton_kda.rounded_delta_rule))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(triton_backend, "is_installed", triton_backend.is_installed.__wrapped__)
    monkeypatch.setattr(triton_backend.logger, "warning_once", (warnings := []).append)
    for name in "fla", "fla.ops", "fla.ops.kda":
        monkeypatch.setitem(sys.modules, name, None)  # so that the real one, or none, comes back afterwards
        del sys.modules[name]
    assert not triton_backend.passes_self_test(reference_kda.rounded_delta_rule, GPU, torch.bfloat16, MXFP4.name, True)
    assert "unexpected keyword" in warnings[0]
