"""Decoding leaves the cache where it is, and a prompt's memory is linear in its length."""

import pytest
import torch
from helpers import greedy, logits, random_ids
from torch.utils._python_dispatch import TorchDispatchMode

from kimi_k3 import KimiK3Cache


class LargestNewTensor(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not func.is_view and not func._schema.is_mutable:
            self.nbytes = max(self.nbytes, result.nbytes)
        return result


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
    with LargestNewTensor() as largest:
        logits(model, random_ids(1, 1), past_key_values=cache, output_hidden_states=True)
    assert 0 < largest.nbytes < cache.layers[3].keys.nbytes / 2


@pytest.mark.parametrize("padding", [0, 5])
def test_no_tensor_grows_with_the_square_of_a_prompt(model, padding):
    sizes = []
    for tokens in 1100, 3300:
        with LargestNewTensor() as largest:
            logits(model, random_ids(1, tokens), attention_mask=torch.arange(tokens)[None] >= padding, logits_to_keep=1)
        sizes.append(largest.nbytes)
    assert sizes[1] < 3.5 * sizes[0]
