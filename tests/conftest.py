import os
import shutil
from pathlib import Path

import pytest
from helpers import load
from huggingface_hub import constants
from make_checkpoint import PRESETS, write_checkpoint

REFERENCE = Path(__file__).resolve().parents[2] / "shared" / "reference"
# Processes with a Hub cache of their own still share the compiled kernels.
os.environ.setdefault("HF_ASSETS_CACHE", constants.HF_ASSETS_CACHE)


@pytest.fixture(scope="session")
def reference():
    """The folder of Moonshot's public data files, which this repository does not hold."""
    if not REFERENCE.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the released data files are not in {REFERENCE}")
    return REFERENCE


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
