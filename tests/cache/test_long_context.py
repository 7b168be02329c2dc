"""Decoding leaves the cache where it is, and a prompt's memory is linear in its length."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from helpers import greedy, logits, random_ids
from torch.utils._python_dispatch import TorchDispatchMode

from kimi_k3 import KimiK3Cache
from kimi_k3.kernels import cpu_launch
from kimi_k3.ops.dispatch import choose_ops

ALIGNED_BYTES = cpu_launch.aligned_bytes


class LargestNewTensor(TorchDispatchMode):
    """Watches torch's allocations, and the large ones that the CPU kernels take from numpy."""

    nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not func.is_view and not func._schema.is_mutable:
            self.nbytes = max(self.nbytes, result.nbytes)
        return result

    def aligned_bytes(self, size):
        self.nbytes = max(self.nbytes, size)
        return ALIGNED_BYTES(size)


def largest_new_tensor(work):
    with pytest.MonkeyPatch.context() as patch, LargestNewTensor() as largest:
        patch.setattr(cpu_launch, "aligned_bytes", largest.aligned_bytes)
        work()
    return largest.nbytes


@pytest.mark.parametrize("rows", [16, 4096])
def test_the_watcher_sees_a_kernels_small_and_large_results(rows):
    x, ops = torch.ones(rows, 1024), choose_ops("cpu")
    assert largest_new_tensor(lambda: ops.add(x, x)) == x.nbytes


def test_generate_never_moves_the_latents(model):
    cache, places = KimiK3Cache(model.config), set()

    def note(_, scores):
        places.add(cache.layers[3].keys.data_ptr())
        return scores

    greedy(
        model, random_ids(1, 3), 300 if model.backend == "cpu" else 20, past_key_values=cache, logits_processor=[note]
    )
    assert len(places) == 1


def test_a_step_makes_no_copy_of_the_latents(model):
    cache = KimiK3Cache(model.config)
    logits(model, random_ids(1, 3000), past_key_values=cache, logits_to_keep=1)
    step = partial(logits, model, random_ids(1, 1), past_key_values=cache, output_hidden_states=True)
    assert 0 < largest_new_tensor(step) < cache.layers[3].keys.nbytes / 2


@pytest.mark.parametrize("padding", [0, 5])
@pytest.mark.mostly_slow
def test_no_tensor_grows_with_the_square_of_a_prompt(model, padding):
    sizes = []
    for tokens in 1100, 3300:
        mask = torch.arange(tokens)[None] >= padding
        prompt = partial(logits, model, random_ids(1, tokens), attention_mask=mask, logits_to_keep=1)
        with ThreadPoolExecutor(1) as new_thread:  # An old one has the kernels' scratch memory from earlier calls.
            sizes.append(new_thread.submit(largest_new_tensor, prompt).result())
    assert sizes[1] < 3.5 * sizes[0]
