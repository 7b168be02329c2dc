"""No op is left to the reference by accident."""

import inspect

import pytest
import torch
from helpers import TINY_PRESETS, greedy, load, random_ids

from kimi_k3.ops import dispatch, reference, reference_dsa, reference_kda, reference_mla
from kimi_k3.ops.cpu_backend import cpu_kernels
from kimi_k3.ops.dispatch import Ops

ONLY_FOR_GPUS = {
    "grouped_activation",
    "kda_step",
    "rounded_delta_rule",
    "attend_to_latents",
    "attend_to_picked_latents",
}


def test_every_op_has_a_cpu_kernel_with_the_signature_of_its_reference():
    source = inspect.getsource(dispatch)
    ops = [
        function
        for module in (reference, reference_dsa, reference_kda, reference_mla)
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if f"choose({module.__name__.rpartition('.')[2]}.{name}," in source
    ]
    assert {op.__name__ for op in ops if op not in cpu_kernels()} == ONLY_FOR_GPUS
    for op, kernel in cpu_kernels().items():
        assert op in ops
        inspect.signature(kernel.forward).bind(*inspect.signature(op).parameters)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("preset", [*TINY_PRESETS, "tiny-k31"])
@pytest.mark.mostly_slow
def test_generating_uses_kernels_alone_and_replays_its_steps(checkpoint, monkeypatch, preset, dtype):
    choose, on_kernel = Ops.choose, {}

    def watched(ops, op, *operands):
        chosen = choose(ops, op, *operands)
        on_kernel[op.__name__] = on_kernel.get(op.__name__, True) and chosen is not op
        return chosen

    monkeypatch.setattr(Ops, "choose", watched)
    model = load(checkpoint(preset), dtype)
    greedy(model, random_ids(2, 20))
    assert len(on_kernel) > 12 and [name for name, used in on_kernel.items() if not used] == []
    (tape,) = model.base_model.runtime.replayer.tapes.tapes.values()
    assert tape is not None
