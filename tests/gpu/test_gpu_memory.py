"""An H100's budget at the real model's sizes, with layers that have no weights and memory that is never touched."""

import gc

import pytest
import torch
from gpu_helpers import GPU, needs_simulation
from make_checkpoint import PRESETS, config_json

from kimi_k3 import KimiK3TextConfig
from kimi_k3.kernels.triton_indexer import pick_keys
from kimi_k3.network.experts import matrix_shapes
from kimi_k3.offload.budget import PassSize
from kimi_k3.offload.gpu_memory import PASSES_BEFORE_GROWING, GpuMemory

pytestmark = [pytest.mark.gpu, needs_simulation]
CONFIG = KimiK3TextConfig(**config_json(PRESETS["hollow"])["text_config"])


class HollowLayer:
    num_experts = CONFIG.num_experts
    shapes = matrix_shapes(CONFIG)
    stays_on_host = False
    on_gpu = None


def empty(num_bytes):
    return torch.empty(num_bytes, dtype=torch.uint8, device=GPU)


@pytest.fixture
def memory():
    """The budget beside a trunk of four bits."""
    gc.collect()
    torch.cuda.empty_cache()
    _trunk = empty(35 * 10**9)
    layers = [HollowLayer() for _ in range(92)]
    memory = GpuMemory()
    memory.open({GPU: layers}, CONFIG, torch.bfloat16, cpu_ops=None)
    with torch.no_grad():
        yield memory
    memory.invalidate()


def num_slots(memory):
    return sum(len(layer.on_gpu.slots) for layer in memory.pools[0].layers)


def test_what_the_slots_give_back_holds_a_long_context(memory):
    assert memory.fits([1_000_000]) and not memory.fits([1_000_000, 500_000])
    for context in range(40_000, 1_000_001, 40_000):
        size = PassSize(rows=1, tokens=4096, num_cached=context - 4096)
        memory.reserve(size, lambda: None)
        # The largest tensors, the MLA layers' latents, are gigabytes each.
        tensors = [empty(memory.bytes_for(size) // 8) for _ in range(8)]
        del tensors
    assert num_slots(memory) < 92


def test_the_slots_give_way_to_a_whole_prompt_and_soon_come_back(memory):
    step = PassSize(rows=1, tokens=1, num_cached=16_000)
    memory.reserve(step, lambda: None)
    before = num_slots(memory)
    assert memory.max_chunk_size(PassSize(1, 16_000, 0)) == 16_000
    assert 4096 < memory.max_chunk_size(PassSize(1, 100_000, 0)) < 100_000
    assert memory.max_chunk_size(PassSize(1, 16_000, 0, other_lengths=[100_000] * 8)) < 16_000

    memory.reserve(PassSize(1, 20_000, 0), lambda: None)
    assert num_slots(memory) < before / 2
    for _ in range(PASSES_BEFORE_GROWING):
        memory.reserve(step, lambda: None)
    assert num_slots(memory) > 0.9 * before


@pytest.mark.parametrize("holder", ["the user's tensors", "a view of the old slots"])
def test_the_slots_grow_only_into_what_is_free(memory, holder):
    memory.reserve(PassSize(1, 16_000, 0), lambda: None)
    _held = empty(16 * 10**9) if holder == "the user's tensors" else memory.pools[0].layers[0].on_gpu.slots.memory
    step = PassSize(rows=1, tokens=1, num_cached=16_000)
    for _ in range(PASSES_BEFORE_GROWING):
        memory.reserve(step, lambda: None)
    assert num_slots(memory) > 92 and len(empty(memory.bytes_for(step)))


def test_experts_that_all_fit_do_not_give_way_to_a_prompt(memory):
    del memory.pools[0].layers[2:]
    assert memory.max_chunk_size(PassSize(1, 16_000, 0)) == 4096


@pytest.mark.parametrize("preset", ["tiny-k31", "hollow-k31"])
@pytest.mark.parametrize("tokens", [1, 512])
def test_the_budget_leaves_room_for_the_indexers_scratch(preset, tokens):
    """The kernels' own code allocates it. They are not run, so the context can be long."""
    config, context = KimiK3TextConfig(**config_json(PRESETS[preset])["text_config"]), 1_000_000
    heads, dim, top_k = (config.dsa_config[f"index_{key}"] for key in ("num_heads", "head_dim", "topk"))
    memory = GpuMemory()
    memory.open({}, config, torch.bfloat16, cpu_ops=None)
    shapes = (1, tokens, heads, dim), (1, tokens, heads), (1, context, dim)
    inputs = [torch.empty(shape, dtype=torch.bfloat16, device=GPU) for shape in shapes]
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    pick_keys(*inputs, None, None, top_k)
    peak = torch.cuda.max_memory_allocated() - before
    allowed = memory.scratch_bytes(PassSize(1, tokens, context - tokens)) + tokens * memory.activations.per_token
    assert 4 * context <= peak <= allowed
