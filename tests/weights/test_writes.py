"""A write to a state dict takes effect or raises. It never crashes, is never ignored, and never reaches a file."""

import copy
import random

import pytest
import torch
from helpers import assert_equal, digests, greedy, load, logits, random_ids

IDS = random_ids(2, 12)
WRITES = [
    lambda x: x.zero_(),
    lambda x: x.copy_(x.flip(0)),
    lambda x: x.data.__setitem__(slice(1, None), x[0].clone()),
    lambda x: setattr(x, "data", x.roll(1, 0)),
    lambda x: x.view(-1)[::2].zero_(),
    lambda x: torch.minimum(x, x.flip(0), out=x),
    lambda x: torch._foreach_zero_([x[:1], x[-1:]]),
    lambda x: copy.copy(x).zero_(),
    lambda x: x.unsafe_chunk(2)[0].zero_(),
]


def is_packed(name, state):
    return state[name].dtype == torch.uint8 or name.endswith(".qs")


@pytest.mark.parametrize("place", ["cpu", "disk"])
@pytest.mark.parametrize("preset", ["tiny", "tiny-packed", "prepared"])
@pytest.mark.mostly_slow
def test_writes_do_what_they_do_to_ordinary_tensors(checkpoint, prepared, preset, place):
    folder, choices = prepared if preset == "prepared" else checkpoint(preset), random.Random(0)
    model, before = load(folder, device_map=place), digests(folder)
    twin, unchanged = copy.deepcopy(model), logits(model, IDS)
    greedy(model, IDS, 4)  # The recorded steps must notice too.
    state, second_state = model.state_dict(), model.state_dict()
    plain = {name: x.clone() for name, x in state.items()}
    kinds = {}
    for name in state:
        if is_packed(name, state):
            kinds.setdefault((".experts." in name, name.rpartition(".")[2], state[name].ndim), []).append(name)
    for write in WRITES:
        for names in kinds.values():
            name = choices.choice(names)
            write(state[name])
            write(plain[name])
            assert torch.equal(state[name], plain[name]) and torch.equal(second_state[name], plain[name])

    expected = load(folder)
    expected.load_state_dict(plain)
    assert not torch.equal(logits(expected, IDS), unchanged)
    assert_equal(logits(model, IDS), logits(expected, IDS))
    assert torch.equal(greedy(model, IDS, 4), greedy(expected, IDS, 4))
    assert torch.equal(logits(twin, IDS), unchanged) and digests(folder) == before


def test_a_copy_of_the_model_does_not_see_later_writes(checkpoint):
    model, name = load(checkpoint()), "language_model.model.layers.1.block_sparse_moe.experts.0.w1.weight_packed"
    tensor = model.state_dict()[name].fill_(1)
    twin, snapshot = copy.deepcopy(model), copy.deepcopy(tensor)
    for value in range(2, 9):
        tensor.fill_(value)
    assert (twin.state_dict()[name] == 1).all() and (snapshot == 1).all() and (model.state_dict()[name] == 8).all()
    assert len(model.base_model.layers[1].block_sparse_moe.experts.banks["w1"].buffers) == 2


def test_copying_equal_values_leaves_everything_on_disk(prepared):
    model, other = load(prepared, device_map="disk"), load(prepared)
    before = model.memory_report(measure_disk=False)
    for target, source in zip(model.state_dict().values(), other.state_dict().values(), strict=True):
        target.copy_(source)
    model.load_state_dict(other.state_dict())
    assert model.memory_report(measure_disk=False) == before


def test_what_cannot_take_effect_says_what_to_do(prepared):
    model = load(prepared)
    state, before = model.state_dict(), logits(model, IDS)
    head, codes = model.get_output_embeddings(), next(x for name, x in state.items() if name.endswith("weight_packed"))
    refusals = {
        "is_floating_point": [lambda: codes.copy_(0.9 * codes + 0.1 * codes)],
        "read-only": [lambda: codes.numpy().fill(0), lambda: codes.untyped_storage().fill_(0)],
        "Clone the tensor": [codes.t_, lambda: torch.empty(0, dtype=torch.uint8).set_(codes)],
        "Clone the tensor first": [
            lambda: torch.from_dlpack(codes),
            lambda: codes.storage().fill_(0),
        ],
        "Cannot access data pointer": [
            lambda: torch.from_dlpack(torch.utils.dlpack.to_dlpack(codes)).zero_(),
            lambda: codes.apply_(lambda _: 0),
            lambda: setattr(other := torch.empty(0, dtype=torch.uint8), "data", codes) or other.zero_(),
        ],
        "float checkpoint": [
            lambda: head.weight.data.mul_(2),
            lambda: setattr(head, "weight", torch.nn.Parameter(torch.zeros(head.weight.shape))),
        ],
    }
    for words, writes in refusals.items():
        for write in writes:
            with pytest.raises((ValueError, RuntimeError), match=words):
                write()
    assert torch.equal(logits(model, IDS), before)


@pytest.mark.parametrize("how", ["close", "drop"])
def test_a_state_dict_outlives_its_model(prepared, how):
    model = load(prepared)
    state = model.state_dict()
    model = model.close() if how == "close" else None
    for name, expected in load(prepared).state_dict().items():
        assert torch.equal(state[name], expected)
        if is_packed(name, state):
            assert not state[name].zero_().any()
