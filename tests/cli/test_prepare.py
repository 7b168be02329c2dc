"""`kimi-k3 prepare`, and loading what it or another writer of the container wrote."""

import gc
import json
import mmap
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from helpers import (
    TINY_PRESETS,
    assert_equal,
    assert_same_gradients,
    digests,
    edit_tensors,
    gradients,
    greedy,
    load,
    logits,
    random_ids,
    stored,
    write_shifted,
)
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

from kimi_k3.cli import shard_copy
from kimi_k3.cli.main import main
from kimi_k3.demo import MODEL
from kimi_k3.weights import mappings
from kimi_k3.weights.headers import read_headers

Q_PROJ = "language_model.model.layers.1.self_attn.q_proj.weight"
ALL_FOUR = ("--bits", "4", "--mla-bits", "4", "--head-bits", "4")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/maps")


def prepare(source, out, *options):
    return main(["prepare", str(source), str(out), *options])


@pytest.fixture(scope="module")
def mixed(checkpoint, tmp_path_factory):
    """`tiny` with both forms. Tests must not write to it."""
    out = tmp_path_factory.mktemp("mixed")
    assert prepare(checkpoint(), out, "--bits", "4") == 0
    return out


def bits_of(name, tensors, bits, mla_bits, head_bits):
    """The container's table of settings, read from the names alone."""
    if name.endswith("lm_head.weight"):
        return head_bits
    if ".self_attn." in name and f"{name.rsplit('.', 2)[0]}.kv_b_proj.weight" in tensors:
        return re.search(r"\.(q_a|q_b|kv_a|kv_b|g|o)_proj(_with_mqa)?\.weight$", name) and mla_bits
    trunk = r"(self_attn\.[qkvgo]|routed_expert_(down|up)|(shared_experts|mlp)\.(gate|up|down))_proj\.weight$"
    return re.search(trunk, name) and bits


def by_the_specification(tensors, *settings):
    """In numpy, with no code of the product: the container's tensors, and the float ones that they stand for."""
    written, decoded = dict(tensors), dict(tensors)
    for name, tensor in tensors.items():
        if bits := bits_of(name, tensors, *settings):
            weight, narrow = tensor.float().numpy(), bits == 4 and tensor.shape[1] % 64 == 0
            groups = weight.reshape(len(weight), -1, 64 if narrow else weight.shape[1])
            scales = np.maximum(abs(groups).max(-1, keepdims=True) / np.float32(7 if narrow else 127), 1e-20)
            whole = np.rint(groups / scales)
            codes = whole.reshape(weight.shape).astype(np.int8)
            codes = (codes + 8).view(np.uint8) if narrow else codes.view(np.uint8)
            written[name] = torch.from_numpy(codes[:, ::2] | codes[:, 1::2] << 4 if narrow else codes)
            written[f"{name}.qs"] = torch.from_numpy(scales[..., 0] if narrow else scales.flatten())
            decoded[name] = torch.from_numpy((whole * scales).reshape(weight.shape))
    return written, decoded


def as_checkpoint(tensors, source, folder):
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    shutil.copy(source / "config.json", folder)
    return folder


@pytest.mark.parametrize(
    ("preset", "settings"),
    [*zip(TINY_PRESETS, [(8, 8, 8), (4, 8, 4), (8, 4, 8), (4, 8, 8)], strict=True), ("tiny", (4, 4, 4))],
)
@pytest.mark.mostly_slow
def test_the_bytes_and_the_answers_are_those_of_the_specification(checkpoint, tmp_path, monkeypatch, preset, settings):
    monkeypatch.setattr(shard_copy, "SLAB_VALUES", 1000)
    monkeypatch.setattr(shard_copy, "COPY_BYTES", 1001)
    source, out = checkpoint(preset), tmp_path / "out"
    before, options = digests(source), map("{}={}".format, ALL_FOUR[::2], settings)
    assert prepare(source, out, *options) == 0 and digests(source) == before
    (written, decoded), found = by_the_specification(stored(source), *settings), stored(out)
    assert found.keys() == written.keys() and any(name.endswith(".qs") for name in found)
    for name, want in written.items():
        assert found[name].dtype == want.dtype and torch.equal(found[name], want), name
    floats, ids = load(as_checkpoint(decoded, source, tmp_path / "floats"), backend="torch"), random_ids(2, 20)
    for backend in "cpu", "torch":
        model = load(out, backend=backend)
        assert_equal(logits(model, ids), logits(floats, ids))
        assert torch.equal(greedy(model, ids), greedy(floats, ids))


def test_tensors_are_aligned_and_experts_in_numeric_order(mixed):
    entries = read_headers(map(str, mixed.glob("*.safetensors")))
    assert all(entry.start % 64 == 0 for entry in entries.values() if (entry.end - entry.start) % 64 == 0)
    starts = [
        entries[f"language_model.model.layers.1.block_sparse_moe.experts.{i}.w1.weight_packed"] for i in range(12)
    ]
    assert starts == sorted(starts, key=lambda entry: entry.start)


@pytest.mark.parametrize("shift", [0, 1, 2, 3])
@pytest.mark.mostly_slow
def test_another_writers_container_mapped_at_any_offset_equals_a_copy(checkpoint, tmp_path, shift):
    written, _ = by_the_specification(stored(checkpoint()), 4, 8, 8)
    text_only = {name: x for name, x in written.items() if name.startswith("language_model.")}
    write_shifted(tmp_path, checkpoint(), text_only, shift)
    mapped, copy = load(tmp_path, "auto"), load(tmp_path, "auto")
    copy.load_state_dict({name: torch.zeros_like(x) for name, x in text_only.items()})
    copy.load_state_dict(text_only)
    matrices = [model.get_submodule(Q_PROJ.removesuffix(".weight")).matrix for model in (mapped, copy)]
    assert [matrix.scales.data_ptr() % 2 for matrix in matrices] == [shift % 2, 0]
    for ids in random_ids(1, 1), random_ids(1, 5), random_ids(2, 40):
        assert torch.equal(logits(mapped, ids), logits(copy, ids))
    assert torch.equal(greedy(mapped, ids), greedy(copy, ids))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({f"{Q_PROJ}.qs": torch.ones(64, 2).bfloat16()}, f"{Q_PROJ}.qs in .* is BF16, not F32"),
        ({f"{Q_PROJ}.qs": torch.ones(64, 4)}, rf"{Q_PROJ}.qs in .* has the shape \[64, 4\]"),
        ({f"{Q_PROJ}.qs": torch.ones(128)}, rf"{Q_PROJ}.qs in .* has the shape \[128\]"),
        ({f"{Q_PROJ}.qs": torch.ones(64)}, rf"{Q_PROJ} in .* has the shape \[64, 64\]"),
        ({f"{Q_PROJ}.qs": None}, f"there is no {Q_PROJ}.qs"),
    ],
)
def test_bad_scales_are_named(mixed, tmp_path, changes, words):
    edit_tensors(folder := shutil.copytree(mixed, tmp_path / "bad"), Q_PROJ, changes)
    with pytest.raises(ValueError, match=words):
        load(folder)


def test_a_failed_mapping_names_a_tensor(mixed, monkeypatch):
    def refuse(*_, **__):
        raise OSError(12, "Cannot allocate memory")

    monkeypatch.setattr(mmap, "mmap", refuse)
    with pytest.raises(OSError, match=r"Cannot map language_model\.\S+ in \S+safetensors"):
        load(mixed, "auto")


def held_of(folder):
    """The access of each mapping of the folder's files, and the open ones."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    files = [file.path for file in psutil.Process().open_files() if file.path.startswith(str(folder))]
    return {line.split()[1] for line in lines if str(folder) in line}, files


@on_linux
@pytest.mark.parametrize("how", ["close", "drop"])
def test_mappings_and_handles_are_released_at_once(mixed, tmp_path, monkeypatch, how):
    monkeypatch.setattr(mappings, "MIN_PRIVATE_MAP_BYTES", 1000)
    folder = shutil.copytree(mixed, tmp_path / "own")
    gc.disable()
    try:
        model = load(folder, "auto")
        greedy(model, random_ids(1, 3))
        assert held_of(folder)[0] == {"r--s", "rw-p"}
        if how == "close":
            model.close()
            with pytest.raises(ValueError, match="closed"):
                logits(model, random_ids(1, 3))
        else:
            del model
        assert held_of(folder) == (set(), [])
    finally:
        gc.enable()


def test_saving_keeps_the_container(mixed, tmp_path):
    load(mixed, "auto").save_pretrained(tmp_path)
    saved, want = stored(tmp_path), stored(mixed)
    assert saved.keys() == want.keys() and all(torch.equal(saved[name], want[name]) for name in want)


def test_lora_gets_the_float_models_gradients(checkpoint, mixed, tmp_path):
    floats = as_checkpoint(by_the_specification(stored(checkpoint()), 4, 8, 8)[1], checkpoint(), tmp_path / "floats")
    found, ids = [], random_ids(2, 12)
    for folder in mixed, floats:
        model = load(folder)
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(target_modules=["q_proj", "kv_b_proj"], init_lora_weights=False))
        found.append(gradients(model, model(ids, labels=ids).loss))
    assert_same_gradients(*found)


def test_training_a_rounded_head_is_refused(mixed):
    with pytest.raises(ValueError, match=r"lm_head.* int8 and cannot be trained"):
        get_peft_model(load(mixed), LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])).train()


KILLED_IN_THE_THIRD_SHARD = """
import os, signal, sys
from kimi_k3.cli import main, shard_copy
convert = shard_copy.ShardCopy.convert
def until_killed(self, reader, name):
    if "layers.2.self_attn.q_proj" in name:
        os.kill(os.getpid(), signal.SIGKILL)
    return convert(self, reader, name)
shard_copy.ShardCopy.convert = until_killed
main.main()
"""


@pytest.mark.slow
def test_a_killed_run_leaves_whole_shards_and_resumes(checkpoint, mixed, tmp_path, capsys):
    command = [sys.executable, "-c", KILLED_IN_THE_THIRD_SHARD, "prepare", checkpoint(), tmp_path, "--bits", "4"]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    first, second = sorted(tmp_path.glob("*.safetensors"))
    assert all(path.read_bytes() == (mixed / path.name).read_bytes() for path in (first, second))
    assert not (tmp_path / "config.json").exists()
    assert prepare(checkpoint(), tmp_path) == 1 and "--bits 4" in capsys.readouterr().err
    written = first.stat().st_mtime_ns
    os.truncate(second, 5000)
    assert prepare(checkpoint(), tmp_path, "--bits", "4") == 0
    assert digests(tmp_path) == digests(mixed) and first.stat().st_mtime_ns == written
    assert not list(tmp_path.glob(".*"))


def test_a_finished_folder_only_gets_new_code(tmp_path, capsys):
    assert prepare("demo", tmp_path, *ALL_FOUR) == 0
    assert not any(path.is_symlink() for path in tmp_path.iterdir())
    (tmp_path / "generation_config.json").write_text(json.dumps({"top_k": 3}))
    before = digests(tmp_path)
    (tmp_path / "pretrained.py").write_text("")
    assert prepare(MODEL, tmp_path, *ALL_FOUR) == 0 and digests(tmp_path) == before
    assert main(["inspect", str(tmp_path)]) == 0 and "of int4-g64" in capsys.readouterr().out
    assert main(["generate", "Who are you?", "--model", str(tmp_path), "--temperature", "0"]) == 0
    assert "Kimi" in capsys.readouterr().out
    (shard := max(tmp_path.glob("*.safetensors"))).unlink()
    assert prepare(MODEL, tmp_path, *ALL_FOUR) == 1 and shard.name in capsys.readouterr().err


def test_what_cannot_be_prepared_gives_one_line_and_changes_nothing(copied, mixed, tmp_path, capsys, monkeypatch):
    def complaint(source, out):
        before = digests(tmp_path)
        assert prepare(source, out) == 1 and digests(tmp_path) == before
        (line,) = capsys.readouterr().err.splitlines()
        return line

    assert "outside" in complaint(copied, copied / "inside")
    assert "neither empty" in complaint(copied, tmp_path)
    assert "prepared already" in complaint(mixed, tmp_path / "out")
    with monkeypatch.context() as patch:
        usage = shutil.disk_usage(tmp_path)._replace(free=50_000_000)
        patch.setattr(shutil, "disk_usage", lambda _: usage)
        assert "50.0MB free" in complaint(copied, tmp_path / "out")
    edit_tensors(copied, Q_PROJ, {Q_PROJ: torch.full((64, 128), torch.inf)})
    assert prepare(copied, tmp_path / "begun") == 1 and Q_PROJ in capsys.readouterr().err
    edit_tensors(copied, Q_PROJ, {Q_PROJ: None})
    assert "other sizes or times" in complaint(copied, tmp_path / "begun")
    assert f"lacks {Q_PROJ}" in complaint(copied, tmp_path / "out")
