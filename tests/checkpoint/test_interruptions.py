"""The real writers, watched at every file operation. tests/files/test_staging.py makes each operation fail."""

import itertools
import json
import multiprocessing
import os
import shutil
import signal
from types import SimpleNamespace

import pytest
import torch
from helpers import load, logits, random_ids, stored
from huggingface_hub import HfApi, ModelCard
from interruptions import before_each_operation, copy_as_killed, layout, top_links, view, views_during
from peft import LoraConfig
from safetensors.torch import save_file

from kimi_k3 import KimiK3Processor, KimiK3TextConfig, TikTokenTokenizer, publisher
from kimi_k3.checkpoint.staging import update_code
from kimi_k3.cli.main import main
from kimi_k3.demo import MODEL
from kimi_k3.files.staging import recover

IDS = random_ids(1, 5)


def load_plainly(folder):
    return load(folder, backend="torch")


def age_code(folder):
    """Makes the code that of an earlier version, in which two files differed and there was one more."""
    update_code(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(publisher, "source_text", lambda _: "OLD = True\n")
        patch.setattr(publisher, "needed_files", lambda _: ["pretrained.py", "network/kda.py", "old/unused.py"])
        publisher.publish(folder)


def watch(folder, write):
    """Checks that readers see one change, and returns what a kill would leave just before it and just after it."""
    copies = []
    assert len(views_during(folder, write, copies)) == 2
    assert not list(folder.glob(".*"))
    assert len(copies) == 2 and all(top_links(copy) for copy in copies)
    return copies


@pytest.mark.parametrize("old_layout", ["shards", pytest.param("one file", marks=pytest.mark.slow)])
def test_a_save_over_another_model_loads_as_one_or_the_other_at_every_point(checkpoint, copied, old_layout):
    if old_layout == "one file":  # transformers prefers this file to an index.
        tensors = stored(checkpoint())
        for path in copied.glob("model*"):
            path.unlink()
        save_file(tensors, copied / "model.safetensors")
    age_code(copied)
    (copied / "generation_config.json").unlink(missing_ok=True)
    models = [load_plainly(copied), load_plainly(checkpoint())]
    models[1].config.get_text_config().rms_norm_eps *= 1 + 1e-12  # This marks the config.
    models[1].generation_config.max_new_tokens = 7
    for weight in models[1].parameters():
        weight.data *= 1.1

    copies = watch(copied, lambda: models[1].save_pretrained(copied))
    for copy, model in zip(copies, models, strict=True):
        loaded = load_plainly(copy)
        assert torch.equal(logits(loaded, IDS), logits(model, IDS))
        assert loaded.config.get_text_config().rms_norm_eps == model.config.get_text_config().rms_norm_eps
        assert loaded.generation_config.max_new_tokens == model.generation_config.max_new_tokens
        recover(copy)  # Clearing up must not disturb a model that was loaded through the links.
        assert torch.equal(logits(loaded, IDS), logits(model, IDS))
    assert layout(copies[1]) == layout(copied)


@pytest.mark.slow
def test_a_save_that_is_killed_among_its_last_renames_loads_and_is_cleared_up(copied, tmp_path):
    model = load_plainly(copied)
    for weight in model.parameters():
        weight.data *= 1.1
    model.save_pretrained(tmp_path / "whole")
    first_shard = min(copied.glob("*.safetensors"))
    old_inode = first_shard.stat().st_ino

    def kill(_):
        if not first_shard.is_symlink() and first_shard.stat().st_ino != old_inode:
            os.kill(os.getpid(), signal.SIGKILL)

    def save():
        torch.set_num_threads(1)  # The parent's threads are not here.
        with before_each_operation(kill):
            model.save_pretrained(copied)

    writer = multiprocessing.get_context("fork").Process(target=save, daemon=True)
    writer.start()
    writer.join(120)
    assert writer.exitcode == -signal.SIGKILL and max(copied.glob("*.safetensors")).is_symlink()
    assert torch.equal(logits(load_plainly(copied), IDS), logits(model, IDS))

    assert main(["attach", str(copied), str(tmp_path / "attached")]) == 0
    model.save_pretrained(copied)
    assert layout(copied) == layout(tmp_path / "whole")
    assert torch.equal(logits(load_plainly(tmp_path / "attached"), IDS), logits(model, IDS))


@pytest.mark.slow
@pytest.mark.parametrize("command", ["attach", "prepare"])
def test_an_update_of_the_code_is_one_step_and_can_be_repeated_after_a_kill(tmp_path, command):
    out = tmp_path / "out"
    arguments = [command, "demo"]
    assert main([*arguments, str(out)]) == 0
    fresh = view(out), layout(out)
    age_code(out)
    before, _ = watch(out, lambda: main([*arguments, str(out)]))
    assert main([*arguments, str(before)]) == 0
    assert (view(before), layout(before)) == (view(out), layout(out)) == fresh


@pytest.mark.slow
def test_a_first_attach_loads_only_when_whole_and_can_be_repeated_after_a_kill(tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    renames = itertools.count()
    copies = []
    seen = set()

    def kill(operation):
        if (out / "config.json").exists():
            seen.add(frozenset(view(out)))
        if operation == "replace" and next(renames) == 20:
            copies.append(copy_as_killed(out, tmp_path / "moving"))
        if not copies and list(out.glob(".*/new/config.json")):
            copies.append(copy_as_killed(out, tmp_path / "writing"))

    with before_each_operation(kill):
        assert main(["attach", "demo", str(out)]) == 0
    assert seen == {frozenset(view(out))} and len(copies) == 2
    for copy in copies:
        assert main(["attach", "demo", str(copy)]) == 0
        assert (view(copy), layout(copy)) == (view(out), layout(out))


@pytest.mark.slow
def test_an_adapters_config_and_weights_change_together(checkpoint, tmp_path):
    folder = tmp_path / "adapter"
    models = [load_plainly(checkpoint()) for _ in range(2)]
    for model, alpha in zip(models, (4, 16), strict=True):
        model.add_adapter(LoraConfig(target_modules=["o_proj"], lora_alpha=alpha, init_lora_weights=False))
    models[0].save_pretrained(folder)
    copies = watch(folder, lambda: models[1].save_pretrained(folder))
    for copy, model in zip(copies, models, strict=True):
        loaded = load_plainly(checkpoint())
        loaded.load_adapter(str(copy))
        assert torch.equal(logits(loaded, IDS), logits(model, IDS))


def test_a_processors_files_change_together_and_absent_ones_are_no_broken_links(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    for name in "config.json", "tiktoken.model", "tokenizer_config.json":
        shutil.copy(MODEL / name, folder)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    processor = KimiK3Processor.from_pretrained(MODEL, in_patch_limit=12)
    processor.tokenizer.add_tokens(["tidewater"])
    paths = []
    copies = watch(folder, lambda: paths.extend(processor.save_pretrained(folder)))
    assert str(folder / "tiktoken.model") in paths and not (folder / "chat_template.jinja").exists()

    for copy, is_new in zip(copies, (False, True), strict=True):
        loaded = KimiK3Processor.from_pretrained(copy)
        assert ("tidewater" in loaded.tokenizer.get_added_vocab()) == is_new
        assert (loaded.image_processor.in_patch_limit == 12) == is_new
        assert (loaded.tokenizer.chat_template == processor.tokenizer.chat_template) == is_new


@pytest.mark.slow
def test_an_auto_class_tells_an_unfinished_saves_link_from_a_broken_one(tmp_path):
    folder = tmp_path / "model"
    assert main(["attach", "demo", str(folder)]) == 0
    (folder / "preprocessor_config.json").unlink()
    before, _ = watch(folder, lambda: KimiK3Processor.from_pretrained(MODEL).save_pretrained(folder))
    assert (before / "preprocessor_config.json").is_symlink()
    config = KimiK3TextConfig.from_pretrained(before, _from_auto=True)
    assert config.model_type == json.loads((folder / "config.json").read_text())["model_type"]

    (scratch,) = (path for path in before.glob(".*") if path.is_dir())
    shutil.rmtree(scratch)
    with pytest.raises(RuntimeError, match="Cannot read"):
        KimiK3TextConfig.from_pretrained(before, _from_auto=True)


@pytest.mark.parametrize("kind", [TikTokenTokenizer, KimiK3Processor])
def test_a_refused_save_keeps_the_folders_links(tmp_path, kind):
    for name in "tiktoken.model", "tokenizer_config.json":
        (tmp_path / name).symlink_to(MODEL / name)
    (tmp_path / "publisher.py").write_text("mine")
    before = layout(tmp_path)
    with pytest.raises(FileExistsError, match=r"publisher\.py"):
        kind.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert layout(tmp_path) == before


@pytest.fixture
def uploads(monkeypatch):
    """The files that each repository would get, with nothing sent."""
    sent = {}

    def create_commit(_, repo_id, operations, **options):
        sent[repo_id] = {operation.path_in_repo for operation in operations}

    monkeypatch.setattr(HfApi, "create_repo", lambda _, repo_id, **options: SimpleNamespace(repo_id=repo_id))
    monkeypatch.setattr(HfApi, "create_commit", create_commit)
    monkeypatch.setattr(ModelCard, "load", lambda *_, **__: ModelCard("---\nlibrary_name: transformers\n---\n"))
    return sent


@pytest.mark.slow
def test_uploads_hold_the_saved_files_and_no_scratch(checkpoint, tmp_path, uploads):
    model = load_plainly(checkpoint())
    model.save_pretrained(tmp_path / "model")
    model.push_to_hub("model")
    assert uploads["model"] == {*view(tmp_path / "model"), "README.md"}

    tokenizer = TikTokenTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained(tmp_path / "tokenizer", push_to_hub=True)
    assert uploads["tokenizer"] == set(view(tmp_path / "tokenizer"))
    tokenizer.save_pretrained(tmp_path / "model", push_to_hub=True, repo_id="beside")
    assert uploads["beside"] == {"tiktoken.model", "tokenizer_config.json"}

    model.add_adapter(LoraConfig(target_modules=["o_proj"]))
    model.save_pretrained(tmp_path / "adapter", push_to_hub=True)
    assert uploads["adapter"] == {*view(tmp_path / "adapter"), "README.md"}
