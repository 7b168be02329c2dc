"""What needs Triton's kernels themselves. On a simulated GPU they run under the interpreter, which is slow."""

import contextlib
import os

import pytest
import torch
from gpu_helpers import GPU, IS_SIMULATED, on_gpu
from helpers import assert_equal, greedy, logits, random_ids, warm_cache

from kimi_k3.kernels import triton_tuning
from kimi_k3.kernels.triton_tilings import candidates_for
from kimi_k3.ops import triton_backend

has_stand_ins = IS_SIMULATED and os.environ["TRITON_INTERPRET"] != "1"
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(has_stand_ins, reason="needs --real-kernels")]


@pytest.fixture(autouse=True)
def no_self_test(monkeypatch):
    """The interpreter would take a minute over it, and tests/kernels checks each kernel."""
    if IS_SIMULATED:
        monkeypatch.setattr(triton_backend, "find_fault", lambda *_: None)


@pytest.fixture(autouse=True)
def large_tiles(monkeypatch):
    """The interpreter's time goes with the number of programs, so it takes the default tilings of bf16."""
    if IS_SIMULATED:
        monkeypatch.setattr(
            triton_tuning, "candidates_for", lambda x: candidates_for(x._replace(dtype=torch.bfloat16))[:1]
        )


def test_a_short_reply(small, on_cpu):
    model, ids = on_gpu(small), random_ids(1, 3)
    options = {"output_logits": True, "return_dict_in_generate": True}
    found, expected = greedy(model, ids.to(GPU), 4, **options), greedy(on_cpu, ids, 4, **options)
    assert_equal(torch.stack(found.logits), torch.stack(expected.logits))
    assert model.base_model.runtime.replayer.graphs.captures


@contextlib.contextmanager
def traceable(monkeypatch):
    """torch.compile cannot see a simulated device, so there the kernels take what it sees as CPU tensors."""
    if not IS_SIMULATED:
        yield
        return
    from simulation.work import raw

    with monkeypatch.context() as patch, raw():
        patch.setattr(triton_backend.TritonBackend, "accepts", lambda _, x: x.dtype == torch.float32)
        for name in "device", "is_cuda", "is_cpu", "to", "new_empty", "new_zeros", "new_full":
            patch.delattr(torch.Tensor, name)
        yield


def test_a_resident_step_compiles_as_one_graph(small, on_cpu, monkeypatch):
    model, ids, graphs = on_gpu(small), random_ids(1, 5), []
    cache, tokens = warm_cache(model, ids[:, :2].to(GPU)), ids[:, 2:].to(GPU).split(1, dim=1)
    logits(model, tokens[0], cache=cache)

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager" if IS_SIMULATED else "inductor")(graph, inputs)

    step = torch.compile(model, fullgraph=True, backend=backend)
    with traceable(monkeypatch):
        found = [logits(step, token, past_key_values=cache).tolist() for token in tokens[1:]]
    assert_equal(torch.tensor(found)[:, 0].transpose(0, 1), logits(on_cpu, ids)[:, 3:])
    assert len(graphs) <= 2 and ".product" in graphs[0]
