"""Without a GPU, the tests in tests/gpu run on simulated ones. Those take over a process, so they get their own."""

import pytest
import torch
from helpers import ROOT, python

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")]


@pytest.mark.parametrize(
    ("options", "tests"), [(["--gpus", 2], ""), (["--real-kernels"], "test_gpu_real_kernels.py")], ids=["all", "real"]
)
def test_on_simulated_gpus(options, tests):
    output = python(
        ROOT / "tests" / "simulated_cuda.py", *options, "-m", "pytest", "-n0", ROOT / "tests" / "gpu" / tests
    )
    assert " passed" in output.splitlines()[-1]
