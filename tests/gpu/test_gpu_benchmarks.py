"""benchmarks/gpu.py on a tiny model, so that time on a real GPU is not spent on mending it."""

import contextlib
import importlib
import re
import runpy
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
from gpu_helpers import SMALL
from helpers import ROOT

pytestmark = pytest.mark.gpu
SCRIPT = ROOT / "benchmarks" / "gpu.py"


@pytest.fixture(scope="module")
def scratch(checkpoint, tmp_path_factory):
    """It already has the rehearsal's checkpoints, which the benchmark would start a process to make."""
    folder = tmp_path_factory.mktemp("scratch")
    name = "tiny-num_hidden_layers=4-vocab_size=2560"
    shutil.copytree(checkpoint(**SMALL, vocab_size=2560), folder / name)
    shutil.copytree(checkpoint(**SMALL, vocab_size=2560, index_topk=6), folder / f"{name}-index_topk=6")
    return folder


@pytest.fixture
def benchmark_main(monkeypatch, scratch):
    """Runs the script with these arguments."""
    # The folder goes last, since the tests have a `serving` too.
    monkeypatch.setattr(sys, "path", [*sys.path, str(SCRIPT.parent)])

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [SCRIPT.name, "--rehearse", "--work", str(scratch), *arguments])
        runpy.run_path(str(SCRIPT), run_name="__main__")

    return run


def serve_in_this_process(monkeypatch):
    for library in "openai", "fastapi", "uvicorn":
        pytest.importorskip(library)
    serving = importlib.import_module("serving")

    @contextlib.contextmanager
    def running_server(*options):
        with serving.running(*options, "--dtype", "auto") as client:
            yield SimpleNamespace(url=str(client.base_url))

    monkeypatch.setattr("gpu_server.running_server", running_server)


@pytest.mark.parametrize(
    ("part", "num_results"),
    [("experts", 2), ("int4", 2), ("context", 4), ("offload", 1), ("server", 2), ("lora", 1), ("threads", 2)],
)
def test_a_part_prints_its_results(benchmark_main, monkeypatch, capsys, part, num_results):
    """`int4` runs the code of `decode`, `prompt` and `int8` too."""
    if part == "server":
        serve_in_this_process(monkeypatch)
    elif part == "lora":
        pytest.importorskip("peft")
    elif part == "threads":  # More would spin for the cores of the other workers.
        monkeypatch.setattr("cpu_threads.THREAD_COUNTS", [1])
    benchmark_main("--in-process", part)
    assert len(re.findall(r"^- .*\d", capsys.readouterr().out, flags=re.MULTILINE)) == num_results


def test_a_wrong_output_is_not_timed(benchmark_main, monkeypatch, capsys):
    setup = importlib.import_module("gpu_setup").Setup
    load = setup.load

    def load_damaged(self, backend="triton"):
        model = load(self, backend)
        if backend == "triton":
            torch.nn.init.normal_(model.get_input_embeddings().weight)
        return model

    monkeypatch.setattr(setup, "load", load_damaged)
    with pytest.raises(SystemExit, match="wrong"):
        benchmark_main("--in-process", "prompt")
    assert "tokens/s" not in capsys.readouterr().out


def test_a_part_that_crashes_does_not_stop_the_next(benchmark_main, monkeypatch, capsys):
    stand_in = "import sys; sys.exit('experts' in sys.argv)"
    monkeypatch.setattr("machine.python_command", lambda: [sys.executable, "-c", stand_in])
    with pytest.raises(SystemExit, match=r"failed: experts$"):
        benchmark_main("experts", "lora")
    assert "lora finished" in capsys.readouterr().out
