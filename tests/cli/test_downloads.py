"""The command on a Hub id: what it checks before it fetches a shard, and what it then fetches."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from helpers import digests, edit_config, edit_tensors, stored
from huggingface_hub import constants
from safetensors.torch import save_file
from sample_pictures import noise

from kimi_k3 import KimiK3ForCausalLM
from kimi_k3.cli import copy_job, prepare, shard_copy
from kimi_k3.cli.serve import STOP_SIGNALS
from kimi_k3.demo import MODEL

REPO = "me/k3"
Q_PROJ = "language_model.model.layers.1.self_attn.q_proj.weight"
INDEX = "model.safetensors.index.json"
GENERATE = ["generate", "Who are you?", "--temperature", "0", "--max-new-tokens", "8", "--no-thinking"]
COMMANDS = {
    "attach": ["attach", REPO, "out"],
    "prepare": ["prepare", REPO, "out"],
    "inspect": ["inspect", REPO],
    "chat": ["chat", "--model", REPO],
    "generate": [*GENERATE, "--model", REPO],
    "serve": ["serve", "--port", "0", "--model", REPO],
}


@pytest.fixture
def source(sighted, tmp_path):
    """A copy of the released layout with a tokenizer, which a test may change before it commits it."""
    return Path(shutil.copytree(sighted, tmp_path / "source"))


@pytest.fixture(autouse=True)
def own_signal_handlers():
    """`serve` installs handlers that the other tests must not inherit."""
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


def shards_of(folder):
    return sorted(folder.glob("*.safetensors"))


def table(out):
    return {line[:16].strip(): line[16:] for line in out.splitlines()}


def refusal(run, hub, *arguments):
    """Gives the error of a command that must fail without fetching any weights."""
    hub.log.clear()
    code, out, err = run(*arguments)
    assert (code, out, hub.shards_with_weights_sent()) == (1, "", set())
    return err.splitlines()[-1]


def leave_free(monkeypatch, num_bytes):
    usage = shutil.disk_usage(".")._replace(free=num_bytes)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)


def change_weights(folder):
    return edit_tensors(folder, Q_PROJ, {Q_PROJ: stored(folder)[Q_PROJ] * 2})


@pytest.mark.slow
def test_a_released_k31_works_by_its_hub_id(run, hub, sighted_k31):
    hub.commit(sighted_k31)
    assert "an indexer that picks 8 tokens" in table(run(*COMMANDS["inspect"])[1])["Model"]
    code, reply, _ = run(*COMMANDS["generate"])
    assert code == 0 and run(*COMMANDS["attach"])[0] == 0
    assert run(*GENERATE, "--model", "out")[:2] == (0, reply)
    assert KimiK3ForCausalLM.from_pretrained(REPO).model.layers[3].self_attn.indexer.index_topk == 8


# Refusals

FAULTS = {
    "num_nextn_predict_layers": lambda folder: edit_config(folder, num_nextn_predict_layers=1),
    "generation_config.json": lambda folder: (folder / "generation_config.json").write_text('{"top_k": 3,}'),
    "temperature": lambda folder: (folder / "generation_config.json").write_text('{"temperature": "0.6"}'),
    "in_patch_limit": lambda folder: (folder / "preprocessor_config.json").write_text('{"in_patch_limit": -3}'),
    "tiktoken.model": lambda folder: (folder / "tiktoken.model").write_text("not a vocabulary"),
    INDEX: lambda folder: (folder / INDEX).write_text("{"),
    "which is missing there": lambda folder: shards_of(folder)[3].unlink(),
    "is not a safetensors file": lambda folder: shards_of(folder)[3].write_text("version https://git-lfs"),
    f"{REPO}/model-00004-of-000011.safetensors is cut short": lambda folder: os.truncate(
        shards_of(folder)[3], shards_of(folder)[3].stat().st_size - 1
    ),
    f"lacks {Q_PROJ}": lambda folder: edit_tensors(folder, Q_PROJ, {Q_PROJ: None}),
    "has the shape [3, 3]": lambda folder: edit_tensors(folder, Q_PROJ, {Q_PROJ: torch.ones(3, 3)}),
}


@pytest.mark.parametrize("words", FAULTS)
@pytest.mark.mostly_slow
def test_a_faulty_checkpoint_is_refused_before_any_weights_are_fetched(run, hub, source, words):
    FAULTS[words](source)
    hub.commit(source)
    # The commands share their checks, so the last fault, which is found latest, is enough to try them all.
    for name in ("attach", "prepare", "inspect", "generate") if words == list(FAULTS)[-1] else ("attach",):
        assert words in refusal(run, hub, *COMMANDS[name]), name
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--max-memory", "plenty"], "plenty"),
        (["--max-memory", "1KB"], "at least"),
        (["--device", "gpu"], "gpu"),
        (["--device", "cuda:99"], "cuda:99"),
        (["--prefix-memory", "lots"], "lots"),
    ],
)
@pytest.mark.mostly_slow
def test_a_bad_option_is_refused_before_any_weights_are_fetched(run, hub, options, words):
    hub.commit(MODEL)
    assert words in refusal(run, hub, *COMMANDS["chat"], *options)


def test_a_missing_image_is_refused_before_the_hub_is_asked(run, hub):
    assert "nowhere.png" in refusal(run, hub, *COMMANDS["generate"], "--image", "nowhere.png")
    assert hub.log == []


@pytest.mark.slow
def test_what_only_a_loaded_model_refuses_is_refused_before_any_weights_are_fetched(run, hub, tmp_path):
    source = shutil.copytree(MODEL, tmp_path / "source")
    hub.commit(source)
    noise(30, 30).save("photo.png")
    assert "vision" in refusal(run, hub, *COMMANDS["generate"], "--image", "photo.png")
    (source / "generation_config.json").write_text('{"num_beams": 4}')
    hub.commit(source)
    assert "num_beams" in refusal(run, hub, *COMMANDS["generate"])


def test_the_context_is_checked_before_any_weights_are_fetched(run, hub, source):
    edit_config(source, max_position_embeddings=5)
    hub.commit(source, "short")
    for command in COMMANDS["generate"], COMMANDS["chat"], [*COMMANDS["serve"], "--max-context", "6"]:
        assert "context is 5" in refusal(run, hub, *command, "--revision", "short")


@pytest.mark.slow
def test_chat_templates_are_fetched(run, hub, tmp_path):
    source = shutil.copytree(MODEL, tmp_path / "source")
    (source / "additional_chat_templates").mkdir()
    names = "chat_template.jinja", "additional_chat_templates/short.jinja"
    for name in names:
        (source / name).write_text("{{ messages[0].content }}")
    hub.commit(source)
    cached = Path(table(run("inspect", REPO)[1])["Checkpoint"])
    assert all((cached / name).read_text() == "{{ messages[0].content }}" for name in names)


@pytest.mark.parametrize("command", ["attach", "prepare"])
def test_a_bad_out_is_refused_before_any_weights_are_fetched(run, hub, command):
    hub.commit(MODEL)
    Path("full").mkdir()
    Path("full/notes.txt").write_text("mine")
    Path("broken").symlink_to("nowhere")
    for out, words in ("full", "neither empty"), ("full/notes.txt/out", "in the way"), ("broken", "in the way"):
        assert words in refusal(run, hub, command, REPO, out)


def test_the_library_refuses_a_config_before_it_fetches_a_shard(hub, source):
    edit_config(source, num_nextn_predict_layers=1)
    hub.commit(source)
    with pytest.raises(ValueError, match="num_nextn_predict_layers"):
        KimiK3ForCausalLM.from_pretrained(REPO)
    assert hub.shards_with_weights_sent() == set()


# Room on the disk


@pytest.mark.slow
def test_the_download_must_fit_less_what_is_cached(run, hub, source, monkeypatch):
    hub.commit(source)
    leave_free(monkeypatch, sum(path.stat().st_size for path in shards_of(source)) - 1)
    for name in "attach", "generate":
        assert "HF_HUB_CACHE" in refusal(run, hub, *COMMANDS[name])
    leave_free(monkeypatch, sum(path.stat().st_size for path in shards_of(source)))
    assert run(*COMMANDS["chat"])[0] == 0

    first = hub.branches["main"]
    changed = change_weights(source)
    hub.commit(source)
    leave_free(monkeypatch, (source / changed).stat().st_size - 1)
    assert f"--revision {first}" in refusal(run, hub, *COMMANDS["chat"])
    leave_free(monkeypatch, (source / changed).stat().st_size)
    assert run(*COMMANDS["chat"])[0] == 0
    assert hub.shards_with_weights_sent() == {changed}


@pytest.mark.slow
def test_the_download_and_the_prepared_copy_share_a_disk_only_if_they_lie_on_one(run, hub, monkeypatch):
    hub.commit(MODEL)
    download_bytes = sum(path.stat().st_size for path in shards_of(MODEL))
    monkeypatch.setattr(copy_job, "SMALL_FILES_BYTES", 0)
    leave_free(monkeypatch, download_bytes)
    message = refusal(run, hub, *COMMANDS["prepare"])
    assert "blobs needs" in message and "out needs" in message and not Path("out").exists()

    def stat_with_another_disk(path, **options):
        result = os.stat(path, **options)
        return os.stat_result((*result[:2], -1, *result[3:])) if path.name == "other-disk" else result

    Path("other-disk").mkdir()
    monkeypatch.setattr(Path, "stat", stat_with_another_disk)
    assert run("prepare", REPO, "other-disk/out")[0] == 0


# What is fetched


@pytest.mark.parametrize(
    "options",
    [["--max-memory", "1500KB"], pytest.param(["--dtype", "float32", "--max-memory", "9MB"], marks=pytest.mark.slow)],
)
def test_inspect_fetches_no_weights_and_reports_as_for_a_folder(run, hub, source, options):
    commit = hub.commit(source)
    code, out, _ = run("inspect", REPO, *options)
    assert code == 0 and hub.shards_with_weights_sent() == set()
    assert not list(hub.cache.rglob("*.safetensors"))
    remote = table(out)
    local = table(run("inspect", source, *options)[1])
    assert remote["Commit"] == commit and remote["To download"].startswith("11 of them") and "Disk" not in remote
    for label in local.keys() - {"Checkpoint", "Free memory", "Disk"}:
        assert remote[label] == local[label]


@pytest.mark.slow
def test_headers_are_read_from_a_mirror_that_ignores_ranges(run, hub):
    hub.commit(MODEL)
    hub.honours_ranges = False
    assert table(run("inspect", REPO)[1])["Experts"] == table(run("inspect", "demo")[1])["Experts"]


def test_only_the_shards_that_load_are_fetched_and_then_the_hub_is_not_needed(run, hub, tmp_path, monkeypatch):
    source = shutil.copytree(MODEL, tmp_path / "source")
    (source / "draft").mkdir()
    for name in "adapter_model.safetensors", "draft/model.safetensors", "draft/config.json", "modeling_kimi_k3.py":
        shutil.copy(shards_of(MODEL)[0], source / name)
    hub.commit(source)
    want = run(*GENERATE)[:2]
    assert run(*COMMANDS["generate"])[:2] == want
    assert {request.name for request in hub.log} == {None, *(path.name for path in MODEL.iterdir())}

    hub.log.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert run(*COMMANDS["generate"])[:2] == want
    assert run("inspect", REPO, "--verify")[0] == 0
    shards_of(next(hub.cache.glob("*/snapshots/*")))[0].unlink()
    assert "lacks shards" in refusal(run, hub, *COMMANDS["generate"]) and hub.log == []


@pytest.mark.slow
def test_a_single_file_is_preferred_to_an_index_as_loading_prefers_it(run, hub, source):
    save_file(stored(source), source / "model.safetensors")
    hub.commit(source)
    assert run(*COMMANDS["chat"])[0] == 0
    assert hub.shards_with_weights_sent() == {"model.safetensors"}


@pytest.mark.slow
def test_attaching_again_fetches_what_the_cache_has_lost(run, hub):
    hub.commit(MODEL)
    assert run(*COMMANDS["attach"])[0] == 0
    before = digests(Path("out"))
    shutil.rmtree(hub.cache)
    assert run(*COMMANDS["attach"])[0] == 0 and digests(Path("out")) == before


@pytest.mark.slow
def test_prepare_resumes_from_a_lost_cache_and_fetches_only_what_it_still_needs(run, hub, source, monkeypatch):
    first = hub.commit(source)
    assert run("prepare", source, "want")[0] == 0
    write = shard_copy.ShardCopy.write

    def write_until_the_third(self, path, *arguments, **options):
        if path.name == shards_of(source)[2].name:
            raise KeyboardInterrupt
        write(self, path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(shard_copy.ShardCopy, "write", write_until_the_third)
        assert run(*COMMANDS["prepare"])[0] == 130
    shutil.rmtree(hub.cache)
    assert "--bits 8" in refusal(run, hub, *COMMANDS["prepare"], "--bits", "4")
    change_weights(source)
    hub.commit(source)
    assert f"--revision {first}" in refusal(run, hub, *COMMANDS["prepare"])

    assert run(*COMMANDS["prepare"], "--revision", first)[0] == 0
    assert hub.shards_with_weights_sent() == {path.name for path in shards_of(source)[2:]}
    job = {Path(prepare.JOB_FILE): None}
    assert digests(Path("out")) | job == digests(Path("want")) | job


@pytest.mark.slow
def test_a_job_that_knows_cached_shards_by_their_times_resumes_offline(run, hub, monkeypatch):
    """Version 0.1.0 recorded them so."""
    hub.commit(MODEL)
    assert run(*COMMANDS["chat"])[0] == 0
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    Path("out").mkdir()
    cached = shards_of(next(hub.cache.glob("*/snapshots/*")))
    times = {path.name: [path.stat().st_size, path.stat().st_mtime_ns] for path in cached}
    Path("out/prepared.json").write_text(json.dumps({"bits": 8, "mla_bits": 8, "head_bits": 8, "source": times}))
    assert run(*COMMANDS["prepare"])[0] == 0 and Path("out/config.json").exists()


# Revisions and names


@pytest.mark.slow
def test_a_revision_is_used_and_its_commit_stays_pinned_when_the_branch_moves(run, hub, source):
    pinned = hub.commit(source, "v1")
    want = digests(source)
    changed = Path(change_weights(source))
    newer = hub.commit(source)

    def move_the_branch(name):
        if name is not None:
            hub.branches["v1"] = newer

    hub.before_request = move_the_branch
    assert run(*COMMANDS["attach"], "--revision", "v1")[0] == 0
    assert digests(Path("out"))[changed] == want[changed]
    assert [request.revision for request in hub.log if request.revision != pinned] == ["v1"]
    assert table(run("inspect", REPO, "--revision", pinned)[1])["Commit"] == pinned
    assert "v2" in refusal(run, hub, "inspect", REPO, "--revision", "v2")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_folder_has_no_revisions(run, hub, command):
    for folder in MODEL, "demo":
        arguments = [folder if argument == REPO else argument for argument in COMMANDS[command]]
        assert "--revision is for a Hub id" in refusal(run, hub, *arguments, "--revision", "main")


def test_a_hub_id_stays_one_beside_a_folder_of_its_owners_name(run, hub):
    commit = hub.commit(MODEL)
    shutil.copytree(MODEL, "me/kimi-k3")
    assert table(run("inspect", REPO)[1])["Commit"] == commit
    hub.unknown.add("me/kimi-k4")
    message = refusal(run, hub, "inspect", "me/kimi-k4")
    assert "is not a folder" in message and "Did you mean the folder me/kimi-k3?" in message
    assert "Did you mean" in refusal(run, hub, "inspect", "./me/kimi-k4") and hub.log == []
    assert "Commit" not in table(run("inspect", "me/kimi-k3")[1]) and hub.log == []
