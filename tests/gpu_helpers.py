"""What the tests in tests/gpu share. They run on a real GPU, or on simulated ones."""

import sys

import pytest
import torch
from helpers import load, logits, random_ids

from kimi_k3.offload.gpu_policy import ExpertTimings

GPU = torch.device("cuda:0")
IS_SIMULATED = "simulation.cuda" in sys.modules
SMALL = {"num_hidden_layers": 4}  # This has a dense layer, KDA and MLA.
SMALL_K31 = SMALL | {"index_topk": 6, "index_num_heads": 16, "index_head_dim": 24}
SPEEDS = {
    "cpu": ExpertTimings(1e9, 1, 1),
    "copy": ExpertTimings(0, 1, 1),
    "both": ExpertTimings(2.5, 1, 1),
    "measured": None,
}
EXPERTS = "language_model.model.layers.{}.block_sparse_moe.experts"
ON_TWO_GPUS = {
    "": 0,
    "language_model.model.layers.2": 1,
    "language_model.model.layers.3": 1,
    "language_model.model.output_attn_res_norm": 1,
    "language_model.model.output_attn_res_proj": 1,
    "language_model.model.norm": 1,
    "language_model.lm_head": 1,
}

needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
needs_simulation = pytest.mark.skipif(not IS_SIMULATED, reason="counts or checks what only the simulation sees")
each_place = pytest.mark.parametrize(
    "places", [pytest.param({"": 0}, id="one"), pytest.param(ON_TWO_GPUS, marks=needs_two_gpus, id="two")]
)


def on_gpu(folder, dtype=torch.float32, **options):
    return load(folder, dtype, **{"backend": "triton", "device_map": {"": GPU}} | options)


def recorder(model):
    return model.base_model.runtime.replayer.graphs


def with_slots(model, slots, speeds=None):
    """Give each layer so many slots from the next pass on. Returns the first GPU's pool."""
    logits(model, random_ids(1, 1).to(GPU))
    pools = model.base_model.runtime.gpu_memory.pools
    for pool in pools:
        pool.budget = pool.reserved + (slots * len(pool.layers) + 2 * pool.link.group_size) * pool.link.layout.size
        pool.reserved = None
        pool.link.timings = speeds
    return pools[0]
