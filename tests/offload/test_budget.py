"""Plans as plain arithmetic, the container's limit, and the cache's policy."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kimi_k3.offload import free_memory
from kimi_k3.offload.budget import MovableWeights, WeightKind, min_budget, plan_memory
from kimi_k3.offload.disk_policy import LayerQuotas

PLACES = st.sampled_from([None, None, None, "cpu", "disk"])


@st.composite
def models(draw, places):
    sizes = draw(st.lists(st.integers(1, 3000), min_size=1, max_size=10))
    parts = [
        MovableWeights(f"matrix {i}", WeightKind.TRUNK, size, min(size, 100) + 5, draw(places))
        for i, size in enumerate(sizes)
    ]
    count, size = draw(st.integers(1, 50)), draw(st.integers(1, 200))
    parts += [
        MovableWeights(f"layer {i}", WeightKind.EXPERTS, count * size, size + 5, draw(places), count) for i in range(3)
    ]
    return [*parts, MovableWeights("embeddings", WeightKind.EMBEDDINGS, draw(st.integers(1, 3000)), 0, draw(places))]


def kept_bytes(plan, parts):
    slabs = sum(plan.kept_slabs.get(part.name, 0) * part.slot_size for part in parts)
    return slabs + sum(part.nbytes for part in parts if part not in plan.on_disk)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(models(PLACES), st.integers(0, 30000), st.sampled_from([0, 500]))
def test_a_plan_adds_up_and_follows_the_map(parts, extra, work_room):
    budget = min_budget(parts, 77) + extra
    plan = plan_memory(parts, 77, budget, work_room)
    buffers = sum(count * size for count, size in plan.rings.values())
    assert plan.spare_bytes >= 0 and 77 + kept_bytes(plan, parts) + buffers + plan.spare_bytes == budget
    assert all((part in plan.on_disk) == (part.place == "disk") for part in parts if part.place)
    assert all(part.slot_size <= plan.rings[part.kind][1] for part in plan.on_disk if part.slot_size)
    assert not any(plan.kept_slabs.get(part.name) for part in parts if part.place)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(models(st.none()), st.integers(0, 30000), st.integers(1, 3000))
def test_the_trunk_comes_first_and_more_memory_keeps_more(parts, extra, more):
    budget, trunk = min_budget(parts, 0, 4) + extra, [part for part in parts if part.kind == WeightKind.TRUNK]
    smaller, larger = plan_memory(parts, 0, budget), plan_memory(parts, 0, budget + more)
    assert kept_bytes(larger, trunk) >= kept_bytes(smaller, trunk)
    assert set(larger.on_disk) & set(trunk) <= set(smaller.on_disk)
    assert smaller.spare_bytes < 105 or not set(trunk) & set(smaller.on_disk)
    assert bool(smaller.on_disk) == (sum(part.nbytes for part in parts) > budget)


@pytest.mark.parametrize(
    ("membership", "mount", "files", "room"),
    [
        ("0::/", "/ {} rw - cgroup2 cgroup2 rw", {"": ("900", "max")}, 700),
        ("0::/a/b", "/ {} rw shared:9 - cgroup2 none rw", {"a": ("max", "500"), "a/b": ("800", "max")}, 300),
        ("0::/a", "/ {} rw - cgroup2 cgroup2 rw", {"a": ("100", "max")}, 0),
        ("4:memory:/docker/x\n0::/", "/docker/x {} rw - cgroup cgroup rw,memory", {"": ("600",)}, 400),
        ("4:cpu,memory:/a", "/ {} rw - cgroup cgroup rw,cpu,memory", {"": ("900",), "a": ("9" * 18,)}, 700),
    ],
)
def test_the_containers_limit(tmp_path, monkeypatch, membership, mount, files, room):
    """Each group uses 300 bytes, of which 100 are page cache."""
    monkeypatch.setattr(free_memory, "PROCESS", tmp_path)
    (tmp_path / "cgroup").write_text(membership + "\n")
    (tmp_path / "mountinfo").write_text(f"1 0 8:1 / / rw - ext4 sda rw\n2 1 0:5 {mount.format(tmp_path / 'groups')}\n")
    for name, limits in files.items():
        (folder := tmp_path / "groups" / name).mkdir(parents=True, exist_ok=True)
        if len(limits) == 2:
            contents = {
                "max": limits[0],
                "high": limits[1],
                "current": "300",
                "stat": "active_file 40\ninactive_file 60",
            }
        else:
            stat = "active_file 1\ntotal_active_file 40\ntotal_inactive_file 60"
            contents = {"limit_in_bytes": limits[0], "usage_in_bytes": "300", "stat": stat}
        for key, text in contents.items():
            (folder / f"memory.{key}").write_text(text + "\n")
    assert free_memory.free_memory() == room


def published_routing(tokens, layers, seed=0):
    """Each token takes 16 of 896 experts from places in its layer's LRU order, to give the published hit rates."""
    chance, orders = random.Random(seed), [list(range(896)) for _ in range(layers)]
    bands, shares = [(0, 16), (16, 48), (48, 97), (97, 200), (200, 896)], [0.33, 0.21, 0.11, 0.12, 0.23]
    for _ in range(tokens):
        for order in orders:
            drawn = chance.choices(bands, shares, k=16)
            places = [place for band in bands for place in chance.sample(range(*band), drawn.count(band))]
            chosen = [order.pop(place) for place in sorted(places, reverse=True)]
            order[:0] = chance.sample(chosen, 16)
        yield [order[:16] for order in orders]


def lru_hits(routing, slots):
    """A per-layer LRU that looks up all of a token's experts before it drops any."""
    orders, hits = [[] for _ in routing[0]], 0
    for token in routing:
        for order, chosen in zip(orders, token, strict=True):
            hits += len(set(order) & set(chosen))
            order[:] = list(dict.fromkeys(chosen[::-1] + order))[: slots // len(orders)]
    return hits / (len(routing) * len(orders) * 16)


def our_hits(routing, slots):
    shares, hits = LayerQuotas(len(routing[0]), slots, object), 0
    for token in routing:
        for layer, chosen in enumerate(token):
            hits += len(shares.kept[layer].keys() & chosen)
            shares.visit(layer, chosen)
    assert len({id(home) for kept in shares.kept for home in kept.values()}) == sum(map(len, shares.kept)) <= slots
    return hits / (len(routing) * len(shares.kept) * 16)


SLOTS = [1, 50, 92, 368, 736, 1400, 1472, 2000, 48 * 92, 97 * 92, 200 * 92]


@pytest.mark.slow
def test_the_policy_on_the_published_overlap():
    routing = list(published_routing(120, 92))
    for slots, published in (48, 0.54), (97, 0.65), (200, 0.77):
        assert lru_hits(routing, 92 * slots) == pytest.approx(published, abs=0.05)  # it starts empty
    for slots in SLOTS:
        # Below 16 a layer, both keep some of the last token's experts, which this routing treats alike.
        noise = 0.002 if 92 <= slots < 1472 else 0
        assert our_hits(routing, slots) >= lru_hits(routing, slots) - noise, slots


@pytest.mark.parametrize("slots", SLOTS)
def test_the_policy_on_a_real_trace(reference, slots):
    routing = json.loads((reference / "routing_12_tokens.json").read_text())["ids"]
    assert our_hits(routing, slots) >= lru_hits(routing, slots)


def test_a_prompt_leaves_its_last_tokens_experts_and_shrinking_drops_the_oldest():
    shares = LayerQuotas(1, 3, object)
    assert list(shares.visit(0, [9, 4, 7, 1, 2])) == [7, 4, 9]
    assert list(shares.visit(0, [1, 2, 3, 7])) == [7, 2, 1]
    shares.resize(1)
    assert list(shares.kept[0]) == [1]
