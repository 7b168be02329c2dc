"""Without a GPU, the tests in tests/gpu run on simulated ones. Those take over a process, so they get their own.

conftest.py starts these runs first, in this order, each on the next free worker.
"""

import json
import re
from collections import Counter

import pytest
import torch
from gpu_helpers import needs_simulation, needs_two_gpus
from helpers import ROOT, assert_equal, load, python, torchrun
from torch.nn.utils import parameters_to_vector

from kimi_k3 import TikTokenTokenizer, read_chats
from kimi_k3.cli.main import main
from kimi_k3.demo import MODEL

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")]

TESTS = ROOT / "tests" / "gpu"
REAL_KERNEL_TESTS = TESTS / "test_gpu_real_kernels.py"
RUN_EXAMPLE = f"""
import os, runpy, sys
sys.path.insert(0, {str(ROOT / "examples")!r})
model = runpy.run_module("parallel")["model"]
assert (str(model.device), model.backend) == ("cuda:" + os.environ["LOCAL_RANK"], "triton")
"""
TIMEOUT_SECONDS = 1500  # A run takes a few minutes. This only ends one that hangs, however slow the machine is.


def run_simulated(options, arguments):
    """Return pytest's output. It also succeeds if it skips everything, so the outcomes are counted."""
    pytest_command = "-m", "pytest", "-n0", "-m", "slow or not slow", "--color=no", *arguments
    output = python(ROOT / "tests" / "simulated_cuda.py", *options, *pytest_command, timeout=TIMEOUT_SECONDS)
    outcomes = Counter({word: int(count) for count, word in re.findall(r"(\d+) (\w+)", output.splitlines()[-1])})
    assert outcomes["passed"] > 4 * outcomes["skipped"], output
    assert needs_simulation.kwargs["reason"] not in output
    return output


@pytest.mark.parametrize("share", ["1/2", "2/2"])
def test_on_two_simulated_gpus(share):
    output = run_simulated(["--gpus", 2], [TESTS, f"--ignore={REAL_KERNEL_TESTS}", f"--share={share}"])
    assert needs_two_gpus.kwargs["reason"] not in output


def test_on_the_real_kernels():
    run_simulated(["--real-kernels"], [REAL_KERNEL_TESTS])


def test_the_parallel_example_takes_the_step_that_one_cpu_takes(tmp_path):
    """It runs FSDP2 and expert parallelism on two ranks, which have a chat each."""
    assert main(["attach", "demo", str(tmp_path / "my-k3")]) == 0
    chats = [
        [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": x}] for x in ("Woof", "Not today, no")
    ]
    rows = [{"messages": messages, "chat_template_kwargs": {"thinking": False}} for messages in chats]
    (tmp_path / "chats.json").write_text(json.dumps(rows))
    (tmp_path / "rank.py").write_text(RUN_EXAMPLE)
    paths = [tmp_path / name for name in ("rank.py", "my-k3", "chats.json", "out")]
    torchrun(ROOT / "tests" / "simulated_cuda.py", "--gpus", 2, *paths, "--rate", 0.01)

    before, expected, trained = load(MODEL), load(MODEL).train(), load(tmp_path / "out")
    for chat in read_chats(tmp_path / "chats.json", TikTokenTokenizer.from_pretrained(MODEL)):
        (expected(**{key: torch.tensor([ids]) for key, ids in chat.items()}).loss / len(chats)).backward()
    torch.optim.AdamW(expected.parameters(), lr=0.01).step()
    start, wanted, found = (parameters_to_vector(x.parameters()) for x in (before, expected, trained))
    assert_equal(found - start, wanted - start, 1e-2)
