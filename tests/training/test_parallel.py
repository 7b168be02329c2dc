"""FSDP2, tensor and expert parallelism, on two gloo processes."""

import os

import pytest
from helpers import ROOT, torchrun

from kimi_k3.cli.main import main


@pytest.mark.parametrize(("modes", "count"), [("combined", 3), ("others", 8)])
@pytest.mark.slow
def test_each_mode_gives_one_processs_logits_gradients_and_checkpoint(checkpoint, tmp_path, monkeypatch, modes, count):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)  # The ranks import `helpers`.
    packed, prepared = checkpoint(num_hidden_layers=5), tmp_path / "prepared"
    assert main(["prepare", str(packed), str(prepared)]) == 0
    k31 = checkpoint(num_hidden_layers=4, index_topk=4, index_num_heads=16, index_head_dim=24)
    script = ROOT / "tests" / "training" / "parallel_ranks.py"
    output = torchrun(script, modes, packed, checkpoint("tiny-float"), prepared, k31, tmp_path)
    assert output.count("passed") == count
