"""Failing disks, Ctrl-C, threads and forks: the next call is right, and nothing is left behind."""

import errno
import gc
import itertools
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import experts_on_disk, load, logits, min_budget, open_files, random_ids

from kimi_k3.offload import direct_reads
from kimi_k3.offload import disk_slots as slots
from kimi_k3.weights.shards import OpenShard

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc, signals and fork")
SHARD, IDS = "model-00004-of-000011.safetensors", random_ids(1, 10)


def reader_threads():
    """A thread's last steps come just after it is waited for."""
    for _ in range(200):
        if not (frames := [x for x in sys._current_frames().values() if x.f_code.co_filename == direct_reads.__file__]):
            break
        time.sleep(0.005)
    return frames


@pytest.fixture(scope="module")
def want(checkpoint):
    return logits(load(checkpoint()), IDS)


@pytest.fixture(params=["one slot", "experts", "everything"])
def streamed(request, copied):
    if request.param == "one slot":
        return load(copied, max_memory={"cpu": min_budget(copied)})
    return load(copied, device_map="disk" if request.param == "everything" else experts_on_disk(*range(1, 9)))


@pytest.mark.parametrize("failing", [0, 7, 40])
@pytest.mark.parametrize("fault", ["error", "end of file"])
@pytest.mark.mostly_slow
def test_a_failed_read_names_the_file(streamed, copied, want, monkeypatch, failing, fault):
    calls, preadv = itertools.count(), os.preadv

    def read(handle, buffers, start):
        if next(calls) != failing:
            return preadv(handle, buffers, start)
        buffers[0][:] = b"\x55" * len(buffers[0])
        if fault == "error":
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return 0

    monkeypatch.setattr(os, "preadv", read)
    with pytest.raises(OSError, match=f"{copied}/model-"):
        logits(streamed, IDS)
    assert not reader_threads() and torch.equal(logits(streamed, IDS), want)


def test_partial_reads_and_file_systems_without_direct_reads(copied, want, monkeypatch):
    import fcntl

    preadv = os.preadv

    def read(handle, buffers, start):
        if fcntl.fcntl(handle, fcntl.F_GETFL) & os.O_DIRECT:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return preadv(handle, [memoryview(buffers[0])[:5000]], start)

    monkeypatch.setattr(os, "preadv", read)
    found = logits(load(copied, device_map="disk"), IDS)
    assert torch.equal(found, want) and not open_files(copied)


@pytest.mark.slow
def test_ctrl_c_at_any_moment(streamed, want):
    def interrupt(*_):
        raise KeyboardInterrupt

    logits(streamed, IDS)
    start, moments, stopped = time.perf_counter(), random.Random(0), 0
    logits(streamed, random_ids(1, 10, seed=1))
    duration, previous = time.perf_counter() - start, signal.signal(signal.SIGALRM, interrupt)
    try:
        for seed in range(20):
            try:
                signal.setitimer(signal.ITIMER_REAL, moments.uniform(0.05, 0.9) * duration)
                logits(streamed, random_ids(1, 10, seed=seed + 2))
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                stopped += 1
            assert torch.equal(logits(streamed, IDS), want) and not reader_threads()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert stopped


@pytest.mark.parametrize("how", ["close", "drop"])
def test_every_handle_goes_with_the_model(copied, how):
    model = load(copied, device_map="disk")
    model(IDS, labels=IDS).loss.backward()
    assert open_files(copied) and not reader_threads()
    gc.disable()
    try:
        model = model.close() or model if how == "close" else None
        assert not open_files(copied)
    finally:
        gc.enable()


def test_callers_on_several_threads(streamed, checkpoint):
    batches, resident = [random_ids(1, 4, seed=seed) for seed in range(6)], load(checkpoint())
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda ids: logits(streamed, ids), batches))
    assert all(torch.equal(x, logits(resident, ids)) for x, ids in zip(found, batches, strict=True))


def test_a_forked_child_has_its_own_cache(streamed, want):
    logits(streamed, IDS)
    if not (child := os.fork()):
        try:
            torch.set_num_threads(1)
            right = torch.allclose(logits(streamed, IDS), want, atol=1e-4)
            logits(streamed, random_ids(1, 2, seed=5))
            os._exit(0 if right else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0 and torch.equal(logits(streamed, IDS), want)


def test_a_slow_drive_does_not_hold_up_another(copied):
    slow, fast = (direct_reads.ShardFile(OpenShard(str(path))) for path in sorted(copied.glob("model-*"))[:2])
    release, reader = threading.Event(), direct_reads.Reader()
    slow.drive, slow.read_some = -1, lambda target, _: release.wait(30) and len(target)
    blocks = [[slots.Extent(shard, 0, 8)] for shard in [slow] * 2 * direct_reads.READS_PER_DRIVE + [fast]]
    with reader.read_scope():
        started = slots.ReadAhead(slots.SlotRing(reader, len(blocks), 8192), map(slots.Block, blocks)).started
        started[-1].wait()
        assert not started[0].is_ready()
        release.set()
    assert bytes(started[-1].part(0)) == (copied / fast.path).read_bytes()[:8]
