"""What missing experts cost in copies and waits, and the threads that copy them."""

import errno
import itertools
import os
import shutil
import sys
import threading
import time

import pytest
import torch
from gpu_helpers import EXPERTS, GPU, ON_TWO_GPUS, SPEEDS, needs_simulation, needs_two_gpus, on_gpu, with_slots
from helpers import assert_equal, experts_on_disk, greedy, load, logits, open_files, random_ids, warm_cache
from simulation.state import counting

from kimi_k3.offload import direct_reads, gpu_memory, gpu_misses, gpu_uploads
from kimi_k3.offload.gpu_policy import ExpertTimings

pytestmark = pytest.mark.gpu
IDS = random_ids(1, 20)


@pytest.fixture(scope="module")
def one_layer(checkpoint):
    """The folder of a model that has experts in just its second layer."""
    return checkpoint(num_hidden_layers=2)


def uploads(counts):
    """Only experts are copied in the background."""
    return [entry for entry in counts.of("copy") if entry.thread != counts.thread]


def expert_bytes(model):
    return sum(bank.matrix(0).nbytes for bank in model.base_model.layers[1].block_sparse_moe.experts.banks.values())


def lane_threads():
    """A thread's last steps come just after it is waited for."""
    files = direct_reads.__file__, gpu_uploads.__file__
    for _ in range(200):
        frames = [frame for frame in sys._current_frames().values() if frame.f_code.co_filename in files]
        if not frames:
            break
        time.sleep(0.005)
    return frames


@needs_simulation
def test_a_prompt_that_fits_copies_each_expert_once(small, monkeypatch):
    monkeypatch.setattr(gpu_memory, "AMPLE_CHUNK_TOKENS", 8)
    model = on_gpu(small, device_map={"": GPU} | {EXPERTS.format(layer): "cpu" for layer in (1, 2, 3)})
    (pool,) = model.base_model.runtime.open_gpu_memory(model.base_model).pools
    pool.link.timings = SPEEDS["copy"]
    with counting() as counts:
        greedy(model, random_ids(1, 64).to(GPU), 1)
    assert 2 * 12 <= len(uploads(counts)) == pool.link.copied <= 3 * 12


def test_the_server_takes_whole_prompts_if_experts_are_missing(monkeypatch):
    serving = pytest.importorskip("serving")
    monkeypatch.setattr(gpu_memory.SlotPool, "holds_all", lambda *_: False)
    monkeypatch.setattr(gpu_memory, "AMPLE_CHUNK_TOKENS", 8)
    monkeypatch.setattr("kimi_k3.cli.serve.MIN_CHUNK_TOKENS", 8)
    with serving.running("--device", "cuda") as client:
        lengths = []
        client.engine.model.get_input_embeddings().register_forward_pre_hook(lambda _, x: lengths.append(x[0].shape[1]))
        reply = client.completions.create(model="kimi-k3", prompt="The old man " * 8, max_tokens=1)
    assert lengths == [reply.usage.prompt_tokens] and lengths[0] > 16


@needs_simulation
def test_a_lora_step_copies_each_matrix_once_in_each_direction(one_layer):
    peft = pytest.importorskip("peft")
    model = on_gpu(one_layer)
    with_slots(model, 0, SPEEDS["both"])
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "w1"]))
    ids = random_ids(1, 64).to(GPU)
    with counting() as counts:
        adapted(ids, labels=ids).loss.backward()
    assert sum(entry.nbytes for entry in uploads(counts)) == 2 * 12 * expert_bytes(model)


@needs_simulation
def test_a_decoding_layer_with_misses_waits_once(one_layer):
    model = on_gpu(one_layer)
    link = with_slots(model, 1, ExpertTimings(1, 1, 1)).link
    ids = IDS.to(GPU)
    cache = warm_cache(model, ids[:, :2])
    cache.reserve(8)
    steps = []
    for position in range(2, 8):
        if position == 7:  # A layer with a hook is not replayed.
            model.base_model.layers[1].register_forward_hook(lambda *_: None)
        link.needed = link.found = link.copied = 0
        with counting() as counts:
            logits(model, ids[:, position : position + 1], cache=cache)
        assert link.needed - link.found > link.copied == len(uploads(counts)) > 0
        steps.append(counts)
    *_, replayed, plain = steps
    assert replayed.of("graph") and not plain.of("graph")
    assert replayed.waits.total() == plain.waits.total() == 1


def test_the_link_and_the_cpu_work_at_once(one_layer, monkeypatch):
    model = on_gpu(one_layer)
    with_slots(model, 0, ExpertTimings(1, 1, 1))
    logits(model, IDS[:, :1].to(GPU))
    meeting = threading.Barrier(2, timeout=30)
    is_first = iter([True])
    send = gpu_uploads.Lane.send
    add_on_cpu = gpu_misses.SplitSum.add_on_cpu

    def send_in_company(*arguments):
        if next(is_first, False):
            meeting.wait()
        send(*arguments)

    def add_in_company(*arguments):
        meeting.wait()
        add_on_cpu(*arguments)

    monkeypatch.setattr(gpu_uploads.Lane, "send", send_in_company)
    monkeypatch.setattr(gpu_misses.SplitSum, "add_on_cpu", add_in_company)
    assert_equal(logits(model, IDS[:, :1].to(GPU)), logits(load(one_layer), IDS[:, :1]))
    assert next(is_first, None) is None


@needs_simulation
@needs_two_gpus
def test_a_prompt_uses_every_link_from_its_start(small, on_cpu):
    model = on_gpu(small, device_map=ON_TWO_GPUS)
    with_slots(model, 2, SPEEDS["copy"])
    ids = random_ids(1, 64)
    ends = []
    with counting() as counts:
        for layer in model.base_model.layers:
            layer.register_forward_hook(lambda *_: ends.append(len(uploads(counts))))
        assert_equal(logits(model, ids.to(GPU)), logits(on_cpu, ids))
    devices = [entry.device.index for entry in uploads(counts)]
    prefetched, *by_layer = [sorted(devices[start:end]) for start, end in itertools.pairwise([0, *ends])]
    assert prefetched == [0] * 2 + [1] * 4
    assert by_layer == [[0] * 5 + [1] * 5] * 3


@pytest.fixture
def from_disk(one_layer, tmp_path):
    """A model whose experts come from disk, by way of both the link and the CPU."""
    model = on_gpu(shutil.copytree(one_layer, tmp_path / "copy"), device_map=experts_on_disk(1) | {"": GPU})
    model.base_model.layers[1].block_sparse_moe.experts.stays_on_host = False
    with_slots(model, 2, ExpertTimings(1, 1, 0.01))
    logits(model, IDS[:, :1].to(GPU))
    return model


@pytest.mark.skipif(sys.platform != "linux", reason="uses /proc")
def test_a_failed_read_is_raised_and_the_next_call_is_right(one_layer, from_disk, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    from_disk.base_model.runtime.gpu_memory.pools[0].link.timings = SPEEDS["copy"]
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"Cannot read .*model-"):
        patch.setattr(os, "preadv", fail)
        logits(from_disk, IDS.to(GPU))
    assert not lane_threads()
    assert_equal(logits(from_disk, IDS.to(GPU)), logits(load(one_layer), IDS))


@pytest.mark.skipif(sys.platform != "linux", reason="uses /proc")
def test_closing_leaves_no_thread_and_no_open_file(from_disk, tmp_path):
    logits(from_disk, IDS.to(GPU))
    assert open_files(tmp_path) and not lane_threads()
    from_disk.close()
    assert not open_files(tmp_path)


def test_ctrl_c_while_experts_are_on_their_way(one_layer, from_disk):
    moe = from_disk.base_model.layers[1].block_sparse_moe
    states = torch.randn(1, 6, from_disk.config.get_text_config().hidden_size, generator=torch.manual_seed(0))
    lines = itertools.count()

    def run(stop):
        def trace(frame, event, _):
            if not os.path.basename(frame.f_code.co_filename).startswith("gpu_"):
                return None
            if event == "line" and next(lines) == stop:
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        try:
            moe(-states.to(GPU))
        finally:
            sys.settrace(None)

    with torch.no_grad():
        expected, _ = load(one_layer).base_model.layers[1].block_sparse_moe(states)
        run(None)
        num_interrupted = 0
        for stop in range(0, next(lines), 37):
            lines = itertools.count()
            try:
                run(stop)
            except KeyboardInterrupt:
                num_interrupted += 1
            assert_equal(moe(states.to(GPU))[0], expected)
            assert not lane_threads()
    assert num_interrupted > 5
