"""No kernel is used before it has matched its reference on the GPU."""

import sys

import pytest
import torch
from gpu_helpers import GPU

from kimi_k3.kernels import triton_kda, triton_products
from kimi_k3.kernels.triton_tilings import Problem, candidates_for, round_up_tokens
from kimi_k3.ops import reference_kda, triton_backend
from kimi_k3.ops.dispatch import Ops, choose_ops
from kimi_k3.ops.reference import linear, rms_norm
from kimi_k3.ops.triton_self_test import find_fault
from kimi_k3.ops.triton_table import KERNELS
from kimi_k3.weights.formats import INT8, MXFP4

pytestmark = pytest.mark.gpu


@pytest.fixture
def unchecked():
    triton_backend.load_kernels()
    find_fault.cache_clear()
    yield
    find_fault.cache_clear()
    triton_backend.FALLBACK_REASONS.clear()


def test_every_kernel_passes_in_each_of_its_dtypes(unchecked):
    for op, kernel in KERNELS.items():
        for dtype in () if kernel.library else kernel.dtypes:
            assert find_fault(op, kernel, GPU, dtype, INT8.name if kernel.packed_only else None) is None, op


@pytest.mark.parametrize(
    "change", [{"samples": lambda _: iter(())}, {"forward": lambda *_: NotImplemented}], ids=["none", "declined"]
)
def test_a_kernel_that_takes_no_sample_has_not_passed(unchecked, monkeypatch, change):
    monkeypatch.setitem(triton_backend.LOADED_KERNELS, rms_norm, KERNELS[rms_norm]._replace(**change))
    with pytest.raises(RuntimeError, match="took no sample"):
        choose_ops("triton").rms_norm(torch.randn(2, 8, device=GPU), 2.0, 0.1)


def test_a_fault_in_any_tiling_is_found(unchecked, monkeypatch):
    """The tilings are those of the released model's `kv_a_proj_with_mqa`, which may be split."""
    problems = [Problem(GPU, torch.bfloat16, 2, 576, 7168, round_up_tokens(n), *[False] * 5) for n in (1, 32, 4096)]
    choose, taken = triton_products.choose_tiling, []
    monkeypatch.setattr(triton_products, "choose_tiling", lambda *args: taken.append(choose(*args)) or taken[-1])
    for faulty in (tiling for problem in problems for tiling in candidates_for(problem)):

        def forward(*arguments, faulty=faulty):
            return KERNELS[linear].forward(*arguments) * (2 if taken[-1] == faulty else 1)

        fault = find_fault(linear, KERNELS[linear]._replace(forward=forward), GPU, torch.bfloat16, INT8.name)
        assert "relative error" in fault


def test_an_amd_gpu_gets_plain_torch(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(triton_backend.logger, "warning_once", (warnings := []).append)
    assert choose_ops("auto").backend_name(GPU) == "torch"
    assert "AMD" in warnings[0]
    with pytest.raises(ValueError, match="NVIDIA"):
        choose_ops("triton")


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
