"""Several models in one process: their budgets do not overlap, and each can work."""

import copy
import gc
import importlib.util
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import load, logits, random_ids
from hypothesis import given, settings
from hypothesis import strategies as st

from kimi_k3.checkpoint import loading
from kimi_k3.offload import claims

IDS = random_ids(1, 30)


class Machine:
    """Its free memory falls by what the caches of experts take, and not by what is mapped, as a real one's does."""

    def __init__(self, size):
        self.size = size

    def free_memory(self):
        users = [claim.live_user() for claim in claims.LEDGER.claims.values()]
        return self.size - sum(user.cached_bytes for user in users if user is not None)

    @property
    def usable(self):
        return self.size * claims.USABLE_SHARE


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint(num_hidden_layers=3, num_experts=48)


@pytest.fixture(scope="module")
def other_folder(folder, tmp_path_factory):
    return shutil.copytree(folder, tmp_path_factory.mktemp("other") / "model")


@pytest.fixture(scope="module")
def sizes(folder):
    return load(folder, "auto").memory_report(False)


@pytest.fixture
def machine(monkeypatch, sizes):
    """It has room for one trunk and most of the experts."""
    machine = Machine(sizes.trunk.total + sizes.experts.total)
    monkeypatch.setattr(claims.LEDGER, "claims", weakref.WeakKeyDictionary())
    monkeypatch.setattr(claims, "free_memory", machine.free_memory)
    yield machine
    claims.LEDGER.invalidate()


def report(model):
    return model.memory_report(False)


def cached_bytes(model):
    return model.base_model.runtime.host_memory.cached_bytes


@pytest.mark.parametrize("how", ["close", "drop"])
def test_two_models_of_the_same_files_share_their_trunk_and_split_the_rest(folder, sizes, machine, how):
    first = load(folder, "auto")
    wanted = logits(first, IDS)
    alone, taken = report(first), cached_bytes(first)
    second = load(folder, "auto")
    assert cached_bytes(first) < 0.6 * taken  # It gave way without being called.
    assert torch.equal(logits(second, IDS), wanted) and torch.equal(logits(first, IDS), wanted)
    reports = report(first), report(second)
    assert reports[0].cache_slots == reports[1].cache_slots > alone.cache_slots // 3
    assert not reports[1].trunk.on_disk
    assert sum(each.budget for each in reports) - sizes.trunk.total == pytest.approx(machine.usable, abs=1000)

    first = first.close() or first if how == "close" else None
    logits(second, IDS)
    assert report(second).cache_slots == alone.cache_slots


def test_loads_on_two_threads_do_not_overlap(folder, other_folder, sizes, machine, monkeypatch):
    machine.size += sizes.trunk.total
    # transformers' own loading changes global settings, so only the planning runs on two threads.
    arguments = []
    plan = loading.plan_host_memory
    with monkeypatch.context() as patch:
        patch.setattr(loading, "plan_host_memory", lambda *args: arguments.append(copy.deepcopy(args)) or plan(*args))
        for each in folder, other_folder:
            load(each, "auto")
    both_begin = threading.Barrier(2)

    def plan_together(args):
        both_begin.wait()
        return plan(*args)[0]

    with ThreadPoolExecutor(2) as pool:
        plans = list(pool.map(plan_together, arguments))
    assert sum(each.budget for each in plans) == pytest.approx(machine.usable, abs=2)


def test_a_small_model_leaves_the_memory_to_one_that_can_use_it(checkpoint, folder, machine):
    machine.size += 400_000
    small = load(checkpoint(num_hidden_layers=1), "auto")
    for claim in claims.LEDGER.claims.values():
        claim.wanted_spare = 1000  # A toy's room for a prompt would be more than this whole machine.
    large = load(folder, "auto")
    assert small.base_model.runtime.host_memory.plan.spare_bytes == 1000
    assert not report(large).trunk.on_disk and report(large).cache_slots
    assert report(small).budget + report(large).budget == pytest.approx(machine.usable, abs=2)


def test_a_second_model_runs_even_if_the_first_ones_trunk_fills_the_memory(folder, other_folder, sizes, machine):
    machine.size = sizes.trunk.total
    first, second = load(folder, "auto"), load(other_folder, "auto")
    assert report(first).trunk.on_disk < report(second).trunk.on_disk
    assert torch.equal(logits(first, IDS), logits(second, IDS))


def test_a_model_that_was_crowded_out_takes_the_memory_later(folder, other_folder, sizes, machine):
    machine.size = sizes.trunk.total * 5 // 4
    model = load(folder, "auto")
    wanted = logits(model, IDS)
    successor = load(other_folder, "auto")
    assert report(successor).trunk.on_disk > sizes.trunk.total // 2
    del model
    machine.size *= 4  # A tiny matrix's slot is mostly padding.
    reads = []
    for _ in range(2):
        assert torch.equal(logits(successor, IDS), wanted)
        reads.append(report(successor).bytes_read)
    assert not report(successor).trunk.on_disk and reads[1] - reads[0] <= IDS.numel() * 8192  # Those are embeddings.

    machine.size = sizes.trunk.total * 5 // 4
    third = load(folder, "auto")
    assert report(successor).trunk.on_disk > sizes.trunk.total // 2
    assert report(successor).budget + report(third).budget == pytest.approx(machine.usable, abs=1000)
    assert torch.equal(logits(successor, IDS), wanted)


def test_limits_that_fit_together_are_given_in_full(folder, other_folder, machine):
    limits = [int(machine.usable * share) for share in (0.6, 0.39)]
    models = [load(each, "auto", max_memory={"cpu": x}) for each, x in zip((folder, other_folder), limits, strict=True)]
    assert [report(model).budget for model in models] == limits


def test_a_dropped_cycle_and_a_failed_load_hold_no_claim(folder, other_folder, machine, monkeypatch):
    gc.disable()
    try:
        model = load(folder, "auto")
        alone = report(model)
        vars(model)["cycle"] = model
        del model
        with monkeypatch.context() as patch, pytest.raises(TypeError) as failure:
            patch.setattr(loading, "open_floats", None)
            load(folder, "auto")
        assert report(load(other_folder, "auto")) == alone and failure.tb
    finally:
        gc.enable()


def test_a_copy_shares_the_claim_and_the_cache_makes_room_for_it(folder, machine):
    model = load(folder, "auto")
    logits(model, IDS)
    before = report(model)
    twin = copy.deepcopy(model)
    assert not cached_bytes(model)
    machine.size -= 200_000
    model.close()
    logits(twin, IDS)
    assert report(twin).budget == pytest.approx(before.budget - 200_000 * claims.USABLE_SHARE, abs=1000)
    assert 0 < report(twin).cache_slots < before.cache_slots


def test_another_copy_of_the_code_finds_the_same_ledger():
    spec = importlib.util.spec_from_file_location("kimi_k3.offload.other_claims", claims.__file__)
    other = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(other)
    assert other.Ledger is not claims.Ledger and other.LEDGER is claims.LEDGER


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 200)), min_size=1, max_size=5), st.integers(0, 500))
def test_topping_up_is_fair_and_loses_nothing(pairs, extra):
    shares, targets = zip(*pairs, strict=True)
    found = claims.top_up(shares, targets, sum(shares) + extra)
    assert sum(found) == min(sum(shares) + extra, sum(map(max, pairs)))
    gains = [new - old for new, old in zip(found, shares, strict=True)]
    for gain, new, pair in zip(gains, found, pairs, strict=True):
        assert gain >= 0 and (new == max(pair) or (new < max(pair) and gain >= max(gains) - 1))
