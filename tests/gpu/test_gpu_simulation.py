"""The simulation itself: a planted fault of each kind fails, and the same program without it passes."""

import gc

import pytest
import torch
from gpu_helpers import GPU, needs_simulation, needs_two_gpus
from simulation.allocator import MIB, allocators
from simulation.state import SimulatedError, counting

pytestmark = [pytest.mark.gpu, needs_simulation]


def captured(work, pool=None):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        graph.capture_begin(pool)
        try:
            result = work()
        finally:
            graph.capture_end()
    return graph, result


@pytest.fixture
def limit(monkeypatch):
    """Leaves the first GPU so many MiB."""

    def leave(mib):
        gc.collect()
        torch.cuda.empty_cache()
        monkeypatch.setattr(allocators[GPU], "capacity", torch.cuda.memory_reserved() + mib * MIB)

    return leave


def allocate(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device=GPU)


@needs_two_gpus
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_devices_cannot_be_mixed(mode):
    with mode():
        x = torch.ones(3, device=GPU)
        for other in torch.ones(3), torch.ones(3, device=1):
            for mix in torch.add, torch.matmul, lambda a, b: torch.cat([a, b]), lambda a, b: b[a.long()]:
                with pytest.raises(SimulatedError, match="same device"):
                    mix(x, other)
        assert (x + torch.tensor(1))[torch.arange(2)].device == GPU
        with pytest.raises(TypeError, match="numpy"):
            x.numpy()


@needs_two_gpus
def test_gradients_follow_a_move_back():
    x = torch.ones(3, device=GPU, requires_grad=True)
    x.to(1)[1:].square().cpu().sum().backward()
    assert x.grad.device == GPU and x.grad.tolist() == [0, 2, 2]


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: bool(x.any()),
        lambda x: x.unique(),
        lambda x: torch.tensor([1], device=x.device),
    ],
)
def test_a_wait_is_counted_and_cannot_be_captured(wait):
    x = torch.ones(3, device=GPU)
    with counting() as counts:
        wait(x)
    assert counts.waits.total() == 1
    with pytest.raises(SimulatedError, match="capture"):
        captured(lambda: wait(x))


def test_launches_and_bytes_are_counted():
    with counting() as counts:
        x = torch.ones(5).pin_memory().to(GPU, non_blocking=True)
        (x.view(1, 5) + 1).exp()
    assert counts.launches == {"add": 1, "exp": 1} and counts.bytes_copied == {"cpu>cuda:0": 20} and not counts.waits


def test_a_graph_runs_only_when_replayed_and_holds_addresses_and_numbers():
    x, step = torch.zeros(2, device=GPU), [1]
    graph, doubled = captured(lambda: x.add_(step[0]) * 2)
    assert x.tolist() == [0, 0] and doubled.isnan().all()
    step[0] = 5
    graph.replay()
    graph.replay()
    assert doubled.tolist() == [4, 4]
    x = None
    with pytest.raises(SimulatedError, match="freed"):
        graph.replay()


def test_graphs_that_share_a_pool_overwrite_each_others_results():
    x = torch.ones(2, device=GPU)
    stream, pool, graphs, results = torch.cuda.Stream(), torch.cuda.graph_pool_handle(), [], []
    for work in lambda: (x + 1) * 2, lambda: x * 3:
        with torch.cuda.stream(stream):
            graphs.append(torch.cuda.CUDAGraph())
            graphs[-1].capture_begin(pool)
            results.append(work())
            graphs[-1].capture_end()
    graphs[1].replay()
    assert results[1].tolist() == [3, 3]
    graphs[0].replay()
    assert results[0].tolist() == [4, 4] and results[1].isnan().all()


@pytest.mark.parametrize("missing", [None, "before the copy", "after the copy", "before the host writes"])
def test_a_missing_wait_is_an_error(missing):
    def upload():
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        pinned, slots = torch.ones(4).pin_memory(), torch.zeros(2, 4, device=GPU)
        if missing != "before the copy":
            side.wait_stream(main)
        with torch.cuda.stream(side):
            slots[0].copy_(pinned, non_blocking=True)
        slots[1].sum()
        if missing != "after the copy":
            main.wait_stream(side)
        total = slots[0].sum()
        if missing != "before the host writes":
            side.record_event().synchronize()
        pinned.zero_()
        return total.item()

    if missing is None:
        assert upload() == 4
    else:
        with pytest.raises(SimulatedError, match="wait is missing"):
            upload()
    torch.cuda.synchronize()


@pytest.mark.parametrize("is_recorded", [True, False])
def test_memory_is_not_reused_under_another_stream(is_recorded):
    own, other = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(own):
        x = torch.ones(4, device=GPU)
        other.wait_stream(own)
        with torch.cuda.stream(other):
            x.sum()
        if is_recorded:
            x.record_stream(other)
        del x
        if is_recorded:
            assert torch.ones(4, device=GPU).sum() == 4
        else:
            with pytest.raises(SimulatedError, match="wait is missing"):
                torch.ones(4, device=GPU)


def test_memory_runs_out_and_fragments(limit):
    limit(100)
    with pytest.raises(torch.OutOfMemoryError):
        allocate(102)
    allocate(90)
    part = allocate(30)  # It is cut from the segment that has just become free, and so keeps that from going back.
    with pytest.raises(torch.OutOfMemoryError, match="reserved but unused"):
        allocate(64)
    del part
    assert len(allocate(100)) == 100 * MIB


def test_a_capture_cannot_take_back_cached_memory_and_keeps_its_own(limit):
    limit(100)
    allocate(90)
    with pytest.raises(torch.OutOfMemoryError):
        captured(lambda: len(allocate(50)))
    torch.cuda.empty_cache()
    graph, _ = captured(lambda: len(allocate(50)))
    with pytest.raises(torch.OutOfMemoryError):
        allocate(60)
    del graph
    assert len(allocate(60)) == 60 * MIB
