"""What needs Triton's kernels themselves. On a simulated GPU they run under the interpreter, which is slow."""

import contextlib
import os

import pytest
import torch
from gpu_helpers import GPU, IS_SIMULATED, SMALL, SMALL_K31, on_gpu
from helpers import DATA, assert_equal, greedy, load, logits, random_ids, warm_cache
from make_checkpoint import PRESETS, write_checkpoint
from safetensors.torch import load_file

from kimi_k3 import KimiK3Cache
from kimi_k3.kernels import triton_scratch, triton_tuning
from kimi_k3.kernels.triton_tilings import candidates_for
from kimi_k3.ops import triton_backend

has_stand_ins = IS_SIMULATED and os.environ["TRITON_INTERPRET"] != "1"
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(has_stand_ins, reason="needs --real-kernels")]
SPARSE_OPS = {"layer_norm", "pick_keys", "attend_to_picks", "attend_to_picked_latents"}


@pytest.fixture(autouse=True)
def no_self_test(monkeypatch):
    """The interpreter would take a minute over it, and tests/kernels checks each kernel."""
    if IS_SIMULATED:
        monkeypatch.setattr(triton_backend, "find_fault", lambda *_: None)


@pytest.fixture(autouse=True)
def large_tiles(monkeypatch):
    """The interpreter's time goes with the number of programs, so it takes bf16's default tilings, and few splits."""
    if IS_SIMULATED:
        monkeypatch.setattr(triton_scratch, "FIRST_KEY_LIMIT", 64)
        monkeypatch.setattr(
            triton_tuning, "candidates_for", lambda x: candidates_for(x._replace(dtype=torch.bfloat16))[:1]
        )


def test_a_short_reply(small, on_cpu):
    model, ids = on_gpu(small), random_ids(1, 3)
    options = {"output_logits": True, "return_dict_in_generate": True}
    found, expected = greedy(model, ids.to(GPU), 4, **options), greedy(on_cpu, ids, 4, **options)
    assert_equal(torch.stack(found.logits), torch.stack(expected.logits))
    assert model.base_model.runtime.replayer.graphs.captures


@pytest.fixture
def only_attention(monkeypatch):
    """Saves the interpreter's time by leaving the other ops to their references. Returns the kernels that ran."""
    run, used = triton_backend.run_or_fall_back, set()

    def run_attention(kernel, op, *arguments):
        if op.__name__ not in SPARSE_OPS:
            return op(*arguments) if IS_SIMULATED else run(kernel, op, *arguments)
        used.add(op.__name__)
        return kernel(*arguments)

    monkeypatch.setattr(triton_backend, "run_or_fall_back", run_attention)
    return used


def test_tiny_k31_matches_llama_cpp(tmp_path, only_attention):
    """The interpreter gets only the start of the text, up to some tokens past the top-k."""
    write_checkpoint(tmp_path, PRESETS["tiny-k31"], seed=16)
    model, want, picks = on_gpu(tmp_path), load_file(DATA / "tiny-k31.safetensors"), {}
    length = 22 if IS_SIMULATED else 148
    prompt, *tokens = want["input_ids"][:, : length + 2].to(GPU).split([length, 1, 1], dim=1)
    cache = KimiK3Cache(model.config)
    with contextlib.ExitStack() as hooks:
        for name in (name for name in want if name.endswith(".selected")):
            indexer = model.base_model.layers[int(name.split(".")[1])].self_attn.indexer
            hooks.enter_context(indexer.register_forward_hook(lambda *call, name=name: picks.update({name: call[2]})))
        found = [logits(model, prompt, cache=cache)]
    assert len(picks) == 3 and all(own[0].tolist() == want[name][:length].tolist() for name, own in picks.items())
    found += [logits(model, token, cache=cache) for token in tokens]
    for ours, theirs in zip(found, want["logits"][:, : length + 2].split([length, 1, 1], dim=1), strict=True):
        assert_equal(ours, theirs)
    assert only_attention == SPARSE_OPS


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


@pytest.mark.parametrize(("changes", "length"), [(SMALL, 5), (SMALL_K31 | {"index_topk": 3}, 4)], ids=["k3", "k31"])
def test_a_resident_step_compiles_as_one_graph(checkpoint, changes, length, monkeypatch):
    torch.compiler.reset()
    folder = checkpoint(**changes)
    model, on_cpu, ids, graphs = on_gpu(folder), load(folder, backend="torch"), random_ids(1, length), []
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
