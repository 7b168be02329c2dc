"""Decoding leaves the cache where it is, a prompt's memory is linear in its length, and a chunk's does not grow."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from helpers import INDEXER, assert_equal, greedy, load, logits, random_ids, warm_cache
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode

from kimi_k3 import KimiK3Cache
from kimi_k3.kernels import cpu_launch
from kimi_k3.network import key_blocks
from kimi_k3.ops import reference_mla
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


def with_long_context(model, length):
    cache = warm_cache(model, random_ids(1, 1))
    for layer in cache.mla_layers().values():
        layer.set_buffer(torch.randn(1, 1, length + 100, layer.buffer.shape[-1]), length)
    for layer in cache.kda_layers().values():
        layer.length = length
    return cache


@pytest.mark.parametrize("tokens", [100, 20], ids=["expanded", "absorbed"])
@pytest.mark.parametrize("changes", [{"num_hidden_layers": 5}, INDEXER], ids=["k3", "k31"])
@pytest.mark.mostly_slow
def test_a_chunk_takes_the_same_memory_after_any_context(checkpoint, backend, changes, tokens):
    model, sizes = load(checkpoint(**changes), backend=backend), []
    for length in 8192, 20000:
        chunk = partial(logits, model, random_ids(1, tokens), past_key_values=with_long_context(model, length))
        with ThreadPoolExecutor(1) as new_thread:
            sizes.append(new_thread.submit(largest_new_tensor, chunk).result())
    assert sizes[1] == sizes[0]


@pytest.mark.parametrize("adapter", [None, {}, {"use_dora": True}], ids=["plain", "lora", "dora"])
@pytest.mark.mostly_slow
def test_blocks_of_keys_equal_one_pass(checkpoint, backend, adapter, monkeypatch):
    model = load(checkpoint(num_hidden_layers=5), backend=backend)
    if adapter is not None:
        model = get_peft_model(model, LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False, **adapter))
    ids = random_ids(2, 260)
    mask = torch.arange(260) >= torch.tensor([[0], [130]])
    positions = torch.cat([torch.arange(200), torch.arange(60)])[None]
    padded, packed = logits(model, ids, attention_mask=mask), logits(model, ids, position_ids=positions)

    for module in key_blocks, reference_mla:
        monkeypatch.setattr(module, "KEY_BLOCK", 17)
    cache = KimiK3Cache(model.config)
    # The long chunks expand the latents, and the short ones absorb the projection if they can.
    for start, stop in (0, 90), (90, 160), (160, 163), (163, 164), (164, 260):
        found = logits(model, ids[:, start:stop], attention_mask=mask[:, :stop], past_key_values=cache)
        is_token = mask[:, start:stop]
        assert_equal(found[is_token], padded[:, start:stop][is_token])
    assert_equal(logits(model, ids, position_ids=positions, logits_to_keep=1), packed[:, -1:])
