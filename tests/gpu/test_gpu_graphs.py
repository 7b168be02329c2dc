"""Decoding steps as CUDA graphs."""

import pytest
import torch
from gpu_helpers import GPU, on_gpu, with_slots
from helpers import greedy, logits, random_ids, warm_cache

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("slots", [12, 4])
@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"num_beams": 2}], ids=str)
def test_graphs_give_the_tokens_of_the_cpu(small, on_cpu, slots, options):
    model = on_gpu(small)
    ids = random_ids(2, 9)
    mask = (torch.arange(9) >= torch.tensor([[0], [4]])).long()
    with_slots(model, slots)
    for rows in 1, 2, 2:
        found = greedy(model, ids[:rows].to(GPU), 7, attention_mask=mask[:rows].to(GPU), **options)
        assert torch.equal(found.cpu(), greedy(on_cpu, ids[:rows], 7, attention_mask=mask[:rows], **options))
    graphs = model.base_model.runtime.replayer.graphs
    assert all(graphs.can_capture.values()) and ("num_beams" in options or graphs.captures)
    assert all(len(x.pieces) == (1 if slots == 12 else 7) for x in graphs.captures.values())


@pytest.mark.parametrize("is_padded", [False, True])
def test_a_resident_step_never_waits_for_the_gpu(small, is_padded):
    model, ids = on_gpu(small), random_ids(1, 8).to(GPU)
    mask = (torch.arange(8, device=GPU) >= 2)[None]

    def options(end):
        return {"attention_mask": mask[:, :end]} if is_padded else {}

    cache = warm_cache(model, ids[:, :3], **options(3))
    for end in range(4, 8):
        logits(model, ids[:, end - 1 : end], cache=cache, **options(end))
    torch.cuda.set_sync_debug_mode("error")
    try:
        logits(model, ids[:, 7:], cache=cache, **options(8))
    finally:
        torch.cuda.set_sync_debug_mode("default")
