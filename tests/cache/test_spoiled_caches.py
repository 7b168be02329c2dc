"""After an error or Ctrl-C, a cache is as it was, or as the finished call would have left it, or is refused."""

import itertools
import sys

import pytest
import torch
from helpers import load, logits, random_ids, warm_cache

from kimi_k3.cache import layers, model_cache

IDS = random_ids(2, 8)
MASK = torch.arange(6) != torch.tensor([[4], [9]])
WATCHED_FILES = {layers.__file__, model_cache.__file__}
CHANGES = {
    "feed": lambda model, cache, _: logits(model, IDS[:, 4:6], attention_mask=MASK, cache=cache),
    "reorder": lambda _, cache, __: cache.reorder_cache(torch.tensor([1, 0])),
    "restore": lambda _, cache, snapshot: cache.restore(snapshot),
    "crop": lambda _, cache, __: cache.crop(-1),
    "reset": lambda _, cache, __: cache.reset(),
}


@pytest.fixture(scope="module")
def small(checkpoint):
    return load(checkpoint(num_hidden_layers=3))


def is_interrupted(call, moment):
    """Raise Ctrl-C before the line with this number, counting those that the cache's code runs."""
    lines = itertools.count()

    def trace(frame, event, _):
        if frame.f_code.co_filename not in WATCHED_FILES or frame.f_code.co_name == "__exit__":
            return None
        if event == "line" and next(lines) == moment:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


def contents(cache):
    tensors = [layer.keys for layer in cache.mla_layers().values() if layer.length]
    tensors += [tensor for layer in cache.kda_layers().values() if layer.length for tensor in layer.state]
    return cache.is_padded, cache.recording_start, cache.tokens.tolist(), [float(x.double().sum()) for x in tensors]


@pytest.mark.parametrize("name", CHANGES)
def test_ctrl_c_at_any_line(small, name):
    snapshot = warm_cache(small, IDS, attention_mask=(IDS > 20)).snapshot()
    start = warm_cache(small, IDS[:, :4])
    if name == "crop":
        start = warm_cache(small, IDS[:, :2])

    def prepared():
        cache = start.branch()
        if name == "crop":
            cache.activate_past_recording()
            logits(small, IDS[:, 2:4], cache=cache)
        return cache

    finished = prepared()
    CHANGES[name](small, finished, snapshot)
    allowed = [contents(prepared())]
    if name != "feed":  # These tokens would be fed again.
        allowed.append(contents(finished))
    if name == "restore":
        allowed.append(contents(type(start)(small.config)))

    num_refused = 0
    for moment in itertools.count(step=3 if name == "feed" else 1):
        cache = prepared()
        if not is_interrupted(lambda cache=cache: CHANGES[name](small, cache, snapshot), moment):
            break
        try:
            cache.check()
        except ValueError:
            num_refused += 1
        else:
            assert contents(cache) in allowed, moment
    assert num_refused


def test_an_error_after_the_layers_spoils_the_cache_and_one_before_them_does_not(small):
    cache = warm_cache(small, IDS[:, :4])
    snapshot = cache.snapshot()
    with pytest.raises(ValueError, match="attention_mask"):
        small(IDS[:, 4:], attention_mask=MASK, cache=cache)
    with pytest.raises(IndexError):
        cache.batch_select_indices([2])
    wanted = logits(small, IDS[:, 4:], cache=cache.branch())

    with pytest.raises(ValueError, match="batch_size"):
        small(IDS[:, 4:], labels=IDS, cache=cache)
    for use in lambda: small(IDS[:, 4:], cache=cache), cache.snapshot, cache.branch, lambda: cache.reorder_cache([0]):
        with pytest.raises(ValueError, match="half updated"):
            use()
    cache.restore(snapshot)
    assert torch.equal(logits(small, IDS[:, 4:], cache=cache), wanted)
