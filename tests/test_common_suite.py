"""transformers' own tests for every model, `ModelTesterMixin`, which pip fetches for the installed version."""

import json
import re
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
NO_OUTPUT_OPTIONS = r"get_image_features\(\) got an unexpected keyword argument '(output_\w+|return_dict)'"
# These tests fail on purpose, each with an error that matches its pattern. docs/development.md has the same list.
DIFFERENCES = {
    # A missing tensor is an error, where the suite expects random weights and a notice.
    "test_model_weights_reload_no_missing_tied_weights": r"CheckpointError: The checkpoint lacks \S*embed_tokens",
    # Here, a whole checkpoint's base model also keeps the head's tensor.
    "test_correct_missing_keys": r"lacks \S*lm_head\.weight$|0 not greater than 0 : KimiK3MultimodalModel",
    # The Auto classes need trust.
    "test_load_with_mismatched_shapes": "ValueError: The repository .* contains custom code",
    # Weights are mapped from files, so `from_pretrained` takes no state dict.
    "test_from_pretrained_no_checkpoint": "ValueError: Kimi-K3 loads from safetensors files",
    # Saving writes a shard for each layer, and never one model.safetensors.
    "test_load_save_without_tied_weights": r"FileNotFoundError: .*/model\.safetensors",
    # Only the MLA layers have attention weights.
    "test_attention_outputs": r"len\(attentions\).*\nAssertionError: 1 != 2$",
    # It asks for a mixin that the source distribution does not have.
    "test_generation_tester_mixin_inheritance": "AssertionError: .*`GenerationTesterMixin`",
    # `get_image_features` returns one tensor, and the tower's own states are not outputs.
    "test_get_image_features_output": r"get_image_features\(\) missing 2 required positional arguments",
    "test_get_image_features_hidden_states": NO_OUTPUT_OPTIONS,
    "test_get_image_features_attentions": NO_OUTPUT_OPTIONS,
    "test_multimodal_outputs_are_returned": r'"image_outputs"\)\)\nAssertionError',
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


def is_expected(test, trace):
    name = difference_for(test)
    return name is not None and re.search(DIFFERENCES[name], trace) is not None


@pytest.mark.slow
def test_only_the_listed_differences_fail(suite_file):
    outcomes = json.loads(python(ROOT / "tests" / "common_suite.py", suite_file, timeout=900).splitlines()[-1])
    unexpected = [
        f"{test}\n{trace}"
        for test, traces in outcomes["failed"].items()
        for trace in traces
        if not is_expected(test, trace)
    ]
    assert not unexpected, "\n".join(unexpected)
    assert not {*map(difference_for, outcomes["passed"])} - {None, *map(difference_for, outcomes["failed"])}
    for kind in "text", "whole":
        assert {f"{kind}.test_save_load", f"{kind}.test_batching_equivalence"} <= set(outcomes["passed"])
    assert len(outcomes["passed"]) > 140


def test_the_docs_list_each_difference():
    page = (ROOT / "docs" / "development.md").read_text()
    assert [name for name in DIFFERENCES if f"`{name}`" not in page] == []
