import json
import os
import shutil
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from helpers import ROOT, load, stored, write_shifted
from huggingface_hub import constants
from make_checkpoint import PRESETS, REFERENCE_SETTING, reference_folder, write_checkpoint
from transformers import dynamic_module_utils
from xdist.scheduler import LoadFileScheduling

from kimi_k3.demo import MODEL

# The processes that tests start import this checkout too.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "tests" / "checkout"), os.getenv("PYTHONPATH")]))
# Processes with a Hub cache of their own still share the compiled kernels.
os.environ.setdefault("HF_ASSETS_CACHE", constants.HF_ASSETS_CACHE)
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL's trainers would report each start.
constants.HF_HUB_DISABLE_TELEMETRY = True
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # threads that spin for a core would make every worker several times slower
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)

MAX_GPU_WORKERS = 16
GPU_BYTES_PER_WORKER = 2 << 30  # Each has a CUDA context of its own.
SIMULATED_RUNS = "test_gpu_simulated.py"


def pytest_addoption(parser):
    parser.addoption("--share", metavar="I/N", help="run every Nth test, from the Ith on, as in 1/2 and 2/2")


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    """On a GPU, most of the time goes into compiling kernels, so `-m gpu` spreads single tests over many workers."""
    if config.option.markexpr == "gpu" and torch.cuda.is_available():
        given = {str(argument).partition("=")[0] for argument in config.invocation_params.args}
        if "--maxprocesses" not in given:
            num_fitting = torch.cuda.get_device_properties(0).total_memory // GPU_BYTES_PER_WORKER
            config.option.maxprocesses = max(1, min(MAX_GPU_WORKERS, num_fitting))
        if "--dist" not in given:
            config.option.dist = "worksteal"
    return (yield)


class SimulatedRunsFirst(LoadFileScheduling):
    """Hands out the long runs on simulated GPUs first, and one by one. xdist would give them to one worker, last."""

    def _split_scope(self, nodeid):
        return nodeid if SIMULATED_RUNS in nodeid else super()._split_scope(nodeid)

    def _assign_work_unit(self, node):
        run = next((scope for scope in self.workqueue if SIMULATED_RUNS in scope), None)
        if run is not None:
            self.workqueue.move_to_end(run, last=False)
        super()._assign_work_unit(node)


def pytest_xdist_make_scheduler(config, log):
    return SimulatedRunsFirst(config, log) if config.option.dist == "loadfile" else None


def pytest_ignore_collect(collection_path, config):
    """So that `-m gpu` needs none of the libraries that the other tests import."""
    if collection_path == ROOT / "tests" / "gpu" and not torch.cuda.is_available():
        return True  # test_gpu_simulated.py runs these in a process of their own.
    is_other = collection_path.name.startswith("test_") and not collection_path.name.startswith(
        ("test_gpu", "test_triton")
    )
    return (config.option.markexpr == "gpu" and is_other) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """The quick tier keeps the first and the last case of a `mostly_slow` test."""
    cases = defaultdict(list)
    for item in items:
        if item.get_closest_marker("mostly_slow"):
            cases[item.path, item.originalname].append(item)
    for same_test in cases.values():
        for item in same_test[1:-1]:
            item.add_marker(pytest.mark.slow)
    if config.option.share:
        first, step = map(int, config.option.share.split("/"))
        items[:] = items[first - 1 :: step]


@pytest.fixture(scope="session", autouse=True)
def remote_code_folder(tmp_path_factory):
    """Where transformers copies remote code. Python finds only one such folder in a process, so all tests share it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path_factory.mktemp("modules")))
        yield


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def reference():
    """The folder of Moonshot's public data files, which this repository does not hold."""
    folder = reference_folder()
    if not folder.is_dir():
        pytest.skip(f"the released data files are not in {folder}: set {REFERENCE_SETTING} (see docs/development.md)")
    return folder


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Returns a function that gives the folder of a preset, with changes. Tests must not write to it."""
    folders = {}

    def make(preset="tiny", **changes):
        key = repr((preset, sorted(changes.items())))
        if key not in folders:
            folders[key] = tmp_path_factory.mktemp(preset)
            write_checkpoint(folders[key], PRESETS[preset] | changes)
        return folders[key]

    return make


def with_processor(source, folder):
    """A copy of a checkpoint with the demo model's tokenizer, and settings for small images."""
    shutil.copytree(source, folder)
    for name in "tiktoken.model", "tokenizer_config.json":
        shutil.copy(MODEL / name, folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"media_proc_cfg": {"in_patch_limit": 12}}))
    return folder


@pytest.fixture(scope="session")
def sighted(checkpoint, tmp_path_factory):
    """`tiny` with a tokenizer and image settings."""
    return with_processor(checkpoint(vocab_size=2560), tmp_path_factory.mktemp("sighted") / "sighted")


@pytest.fixture(scope="session")
def sighted_k31(checkpoint, tmp_path_factory):
    """A K3.1 like `sighted`, in bf16 with packed experts as the release is. Tests must not write to it."""
    source = checkpoint(vocab_size=2560, num_hidden_layers=5, index_topk=8, index_num_heads=16, index_head_dim=64)
    return with_processor(source, tmp_path_factory.mktemp("sighted") / "sighted-k31")


@pytest.fixture(scope="session")
def prepared(checkpoint, tmp_path_factory):
    """`tiny` with int4 and int8 matrices, all of them at odd offsets. Tests must not write to it."""
    from kimi_k3.cli.main import main

    aligned, folder = tmp_path_factory.mktemp("aligned"), tmp_path_factory.mktemp("prepared")
    assert main(["prepare", str(checkpoint()), str(aligned), "--bits", "4"]) == 0
    write_shifted(folder, aligned, stored(aligned), 1)
    return folder


@pytest.fixture
def copied(checkpoint, tmp_path):
    """A copy of `tiny` that a test may damage."""
    return Path(shutil.copytree(checkpoint(), tmp_path / "copied"))


@pytest.fixture(scope="session", params=["torch", "cpu"])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def model(checkpoint, backend):
    """`tiny` in float32. Tests must leave it as it is."""
    return load(checkpoint(), backend=backend)
