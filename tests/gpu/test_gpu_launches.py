"""What a decoding layer launches, and when products are tuned."""

import pytest
import torch
from gpu_helpers import GPU, needs_simulation, on_gpu
from helpers import assert_equal, logits, random_ids, warm_cache

from kimi_k3.kernels import triton_tuning
from kimi_k3.network.decoder_layer import KimiK3DecoderLayer
from kimi_k3.ops import reference
from kimi_k3.ops.dispatch import choose_ops
from kimi_k3.weights.formats import INT8, PackedMatrix

pytestmark = pytest.mark.gpu
MAX_LAUNCHES = 30
MAX_SPLIT_PRODUCTS = (
    2  # At the released sizes, the router and MLA's `kv_a_proj_with_mqa` may each take a second launch.
)
FUSED_MODULES = ["post_attention_layernorm", "routed_expert_norm", "shared_experts.up_proj", "shared_experts.act_fn"]


def counting():
    from simulation.state import counting

    return counting()


@needs_simulation
@pytest.mark.parametrize("is_prepared", [False, True], ids=["float", "prepared"])
def test_the_launches_of_a_resident_layer(small, request, monkeypatch, is_prepared):
    model = on_gpu(request.getfixturevalue("prepared") if is_prepared else small, torch.bfloat16)
    ids = random_ids(1, 2).to(GPU)
    caches = [warm_cache(model, ids) for _ in range(2)]
    logits(model, ids[:, :1], past_key_values=caches[0])  # This runs the self-tests and the tuning.
    forward = KimiK3DecoderLayer.forward
    by_layer = []

    def counted(layer, *args, **kwargs):  # A hook would turn the fast paths off.
        with counting() as counts:
            by_layer.append(counts)
            return forward(layer, *args, **kwargs)

    monkeypatch.setattr(KimiK3DecoderLayer, "forward", counted)
    logits(model, ids[:, :1], past_key_values=caches[1])
    for counts in by_layer[2:4]:  # These are a KDA and an MLA layer.
        assert 20 < counts.launches.total() <= MAX_LAUNCHES - MAX_SPLIT_PRODUCTS
        assert not counts.waits
        assert not counts.launches.keys() & {"clone", "copy_", "_to_copy"}


def test_hooks_see_the_modules_that_would_be_fused(small, on_cpu):
    model = on_gpu(small)
    ids = random_ids(1, 2)
    for suffix in FUSED_MODULES:
        module = next(module for name, module in model.named_modules() if name.endswith(suffix))
        calls = []
        with module.register_forward_hook(lambda *_, calls=calls: calls.append(None)):
            assert_equal(logits(model, ids.to(GPU)), logits(on_cpu, ids))
        assert len(calls) == 1


@pytest.fixture
def product(monkeypatch):
    """A checked product of so many tokens that may be split, and has not been tuned."""
    ops = choose_ops("triton")
    torch.manual_seed(0)
    weight = PackedMatrix.quantize(torch.randn(64, 4096), INT8).to(GPU)
    x = torch.randn(16, 4096).to(GPU, torch.bfloat16)
    assert_equal(ops.linear(x, weight), reference.linear(x, weight), 1e-2)
    monkeypatch.setattr(triton_tuning, "CHOSEN", {})
    return lambda num_tokens: ops.linear(x[:num_tokens], weight)


@needs_simulation
def test_a_class_of_token_counts_is_tuned_once(product):
    with counting() as counts:
        product(1)
    assert len(counts.of("benchmark")) == 3
    with counting() as counts:
        product(16)
    assert not counts.of("benchmark") and counts.launches == {"product_kernel": 1}


@needs_simulation
def test_the_fastest_tiling_is_taken(product, monkeypatch):
    def prefer_splits(call, quantiles):
        with counting() as counts:
            call()
        return [1 / (1 + counts.launches["sum_splits_kernel"])]

    monkeypatch.setattr("triton.runtime.autotuner.Autotuner.do_bench", staticmethod(prefer_splits))
    product(1)
    with counting() as counts:
        product(1)
    assert counts.launches == {"product_kernel": 1, "sum_splits_kernel": 1}


@needs_simulation
def test_tuning_without_memory_takes_the_default(product, monkeypatch):
    def run_out(call, quantiles):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("triton.runtime.autotuner.Autotuner.do_bench", staticmethod(run_out))
    product(1)
    (problem, tiling), *_ = triton_tuning.CHOSEN.items()
    assert tiling == triton_tuning.candidates_for(problem)[0]


def capture(call):
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            return graph, call()
        finally:
            graph.capture_end()


def test_a_first_use_inside_a_capture_is_tuned_later(product):
    graph, captured = capture(lambda: product(1))
    graph.replay()
    assert not triton_tuning.CHOSEN
    tuned = product(1)
    assert triton_tuning.CHOSEN and torch.equal(product(1), tuned)
    assert_equal(captured, tuned, 1e-2)


@needs_simulation
def test_the_simulation_refuses_tuning_inside_a_capture(product, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    with pytest.raises(RuntimeError, match="autotuner waits"):
        capture(lambda: product(1))
