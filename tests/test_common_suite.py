"""transformers' own tests for every model, `ModelTesterMixin`, which pip fetches for the installed version."""

import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest
import transformers
from helpers import ROOT, python
from huggingface_hub import cached_assets_path

SUITE_FILE = "test_modeling_common.py"
REFUSES_MISSING = "A missing tensor is an error, where the suite expects random weights and a notice."
BARE_FEATURES = "`get_image_features` returns one tensor, and the tower's own states are not outputs."
# These tests fail on purpose. docs/development.md has the same list.
DIFFERENCES = {
    "test_correct_missing_keys": f"{REFUSES_MISSING} A whole checkpoint's base model also keeps the head's tensor.",
    "test_model_weights_reload_no_missing_tied_weights": REFUSES_MISSING,
    "test_load_with_mismatched_shapes": "Only a classifier's head may change shape. The Auto classes also need trust.",
    "test_from_pretrained_no_checkpoint": "Weights are mapped from files, so `from_pretrained` takes no state dict.",
    "test_load_save_without_tied_weights": "Saving writes a shard for each layer, and never one model.safetensors.",
    "test_attention_outputs": "Only the MLA layers have attention weights.",
    "test_generation_tester_mixin_inheritance": "It asks for a mixin that the source distribution does not have.",
    "test_get_image_features_output": BARE_FEATURES,
    "test_get_image_features_hidden_states": BARE_FEATURES,
    "test_get_image_features_attentions": BARE_FEATURES,
    "test_multimodal_outputs_are_returned": BARE_FEATURES,
}


@pytest.fixture
def suite_file():
    path = cached_assets_path("kimi-k3", "transformers-tests", transformers.__version__) / SUITE_FILE
    if path.exists():
        return path
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        options = "--no-deps", "--no-binary=transformers", "--no-build-isolation", "--retries=1", "--dest", scratch
        command = [sys.executable, "-m", "pip", "download", *options, f"transformers=={transformers.__version__}"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            pytest.skip(f"pip could not fetch the source of transformers: {done.stderr.strip()[-300:]}")
        (archive_path,) = Path(scratch).glob("*.tar.gz")
        with tarfile.open(archive_path) as archive:
            member = archive.extractfile(f"{archive_path.name.removesuffix('.tar.gz')}/tests/{SUITE_FILE}")
            Path(scratch, SUITE_FILE).write_bytes(member.read())
        Path(scratch, SUITE_FILE).replace(path)
    return path


def difference_for(test):
    """A test is named like "whole.test_x_0", in which the number is that of a case."""
    name = test.partition(".")[2].rstrip("_0123456789")
    return name if name in DIFFERENCES else None


@pytest.mark.slow
def test_only_the_listed_differences_fail(suite_file):
    outcomes = json.loads(python(ROOT / "tests" / "common_suite.py", suite_file, timeout=900).splitlines()[-1])
    unexpected = [f"{test}\n{trace}" for test, trace in outcomes["failed"].items() if not difference_for(test)]
    assert not unexpected, "\n".join(unexpected)
    assert not {*map(difference_for, outcomes["passed"])} - {None, *map(difference_for, outcomes["failed"])}
    for kind in "text", "whole":
        assert {f"{kind}.test_save_load", f"{kind}.test_batching_equivalence"} <= set(outcomes["passed"])
    assert len(outcomes["passed"]) > 140


def test_the_docs_list_each_difference():
    page = (ROOT / "docs" / "development.md").read_text()
    assert [name for name in DIFFERENCES if f"`{name}`" not in page] == []
