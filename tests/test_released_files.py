"""What version 0.1.0 wrote opens with the same logits. make_release_data.py made the archive."""

import json
import os
import tarfile

import pytest
from helpers import DATA, assert_equal, digests, load, logits, python
from make_release_data import ADAPTERS, CACHED_TOKENS
from peft import PeftModel
from safetensors.torch import load_file

from kimi_k3 import KimiK3Cache, KimiK3Processor
from kimi_k3.cli.main import main
from kimi_k3.demo import MODEL
from kimi_k3.publisher import MODELING, auto_map, needed_files


@pytest.fixture
def released(tmp_path):
    with tarfile.open(DATA / "release-0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    # `prepare` knows its source by the shards' exact times, which an archive does not keep.
    for name, (_, time) in json.loads((tmp_path / "prepared" / "prepared.json").read_text())["source"].items():
        os.utime(tmp_path / "source" / name, ns=(time, time))
    return tmp_path


def assert_logits(model, released, name, cache_file=None):
    expected = load_file(released / "expected.safetensors")
    start = 0 if cache_file is None else CACHED_TOKENS
    cache = None if cache_file is None else KimiK3Cache.load(cache_file, model)
    found = logits(model, expected["input_ids"][:, start:], past_key_values=cache)
    assert_equal(found, expected[name][:, start:], 1e-5)


@pytest.mark.parametrize("name", ["attached", "prepared", "saved"])
def test_checkpoints(released, backend, name):
    assert_logits(load(released / name, backend=backend), released, name)


def test_a_cache_file(released, backend):
    assert_logits(load(released / "attached", backend=backend), released, "attached", released / "cache.safetensors")


@pytest.mark.parametrize("name", ADAPTERS)
@pytest.mark.mostly_slow
def test_adapters_and_the_cache_files_made_with_them(released, backend, name):
    model = PeftModel.from_pretrained(load(released / "attached", backend=backend), released / name)
    assert_logits(model, released, name)
    assert_logits(model, released, name, released / name / "cache.safetensors")


@pytest.mark.parametrize("name", ["attached", "prepared", "saved"])
def test_an_update_removes_our_old_code_and_nothing_else(released, name):
    folder = released / name
    (folder / "train.py").write_text("print('a script of my own')")
    (folder / "kernels" / "my_matmul.py").write_bytes((folder / "kernels" / "cpu_ops.py").read_bytes())
    (folder / "moe.py").write_text((folder / "moe.py").read_text() + "# An edit of my own.\n")
    before, config = digests(folder), json.loads((folder / "config.json").read_text())

    if name == "attached":
        assert main(["attach", str(released / "source"), str(folder)]) == 0
    elif name == "prepared":
        assert main(["prepare", str(released / "source"), str(folder), "--bits=4"]) == 0
    else:
        load(folder).save_pretrained(folder)

    after = digests(folder)
    code = {path.as_posix() for path in after if path.suffix == ".py"}
    assert code == {*needed_files(MODELING), "train.py", "kernels/my_matmul.py", "moe.py"}
    data = [path for path in before if path.suffix != ".py"]
    assert set(data) <= after.keys()
    if name != "saved":
        assert {path.name for path in data if after[path] != before[path]} == {"config.json"}
        updated = config | {"auto_map": auto_map(is_whole="text_config" in config)}
        assert json.loads((folder / "config.json").read_text()) == updated
    assert_logits(load(folder), released, name)


@pytest.mark.slow
def test_a_folders_own_code_still_runs_after_a_processor_is_saved_into_it(released):
    KimiK3Processor.from_pretrained(MODEL).save_pretrained(released / "saved")
    code = f"""
import transformers
for kind in transformers.AutoModelForCausalLM, transformers.AutoProcessor:
    options = {{"backend": "torch"}} if kind is transformers.AutoModelForCausalLM else {{}}
    print(type(kind.from_pretrained({str(released / "saved")!r}, trust_remote_code=True, **options)).__name__)
"""
    assert python("-c", code).split() == ["KimiK3ForConditionalGeneration", "KimiK3Processor"]
