"""`kimi-k3 inspect --verify`, on each kind of folder that the Hub's library can leave."""

import os
from pathlib import Path

import pytest
from helpers import digests
from huggingface_hub import snapshot_download

from kimi_k3.demo import MODEL

REPO = "me/k3"
SHARD = "model-00003-of-000005.safetensors"


def zero_4_kb(path):
    """Damage a shard's weights in place, and leave its size and its time as they were."""
    stat = path.stat()
    with path.open("r+b") as file:
        file.seek(-5000, os.SEEK_END)
        file.write(bytes(4096))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def in_cache():
    return Path(snapshot_download(REPO))


def in_local_dir():
    return Path(snapshot_download(REPO, local_dir="local"))


def in_shared_store():
    """With Xet, each large blob is a link to a file that is named by another kind of hash."""
    folder = in_cache()
    for path in folder.glob("*.safetensors"):
        blob = path.resolve()
        shared = folder.parents[2] / "blobs" / "00" / blob.name[::-1]
        shared.parent.mkdir(parents=True, exist_ok=True)
        blob.rename(shared)
        blob.symlink_to(os.path.relpath(shared, blob.parent))
    return folder


def in_cache_without_links():
    folder = in_cache()
    for path in list(folder.iterdir()):
        path.resolve().replace(path)
    return folder


@pytest.mark.parametrize(
    ("download", "named_by"),
    [
        (in_cache, "id"),
        (in_cache, "path"),
        (in_cache_without_links, "id"),
        (in_shared_store, "attached"),
        (in_local_dir, "attached"),
        (in_local_dir, "path"),
    ],
)
@pytest.mark.mostly_slow
def test_changed_weights_are_found(run, hub, download, named_by):
    hub.commit(MODEL)
    folder = download()
    source = {"id": REPO, "path": folder, "attached": "attached"}[named_by]
    if named_by == "attached":
        assert run("attach", folder, source)[0] == 0
    code, out, err = run("inspect", source, "--verify")
    assert code == 0 and "5 of 5 shards" in out and "Verifying" in err
    # An attached folder's settings are its own.
    assert ("No known hash   config.json, generation_config.json," in out) == (named_by == "attached")

    zero_4_kb(folder / SHARD)
    before = digests(folder)
    code, out, err = run("inspect", source, "--verify")
    assert code == 1 and "4 of 5 shards" in out and f"Different       {SHARD}\n" in out and SHARD in err
    assert "discards any changes of your own" in err
    assert digests(folder) == before


@pytest.mark.slow
def test_a_small_file_is_compared_by_its_git_hash(run, hub):
    hub.commit(MODEL)
    folder = in_local_dir()
    assert "5 of 5 shards and 5 other files match" in run("inspect", folder, "--verify")[1]
    (folder / "generation_config.json").write_text("{}")
    (folder / ".cache/huggingface/download" / f"{SHARD}.metadata").write_bytes(b"\xff")
    code, out, _ = run("inspect", folder, "--verify")
    assert code == 1 and "Different       generation_config.json\n" in out and f"No known hash   {SHARD}\n" in out


def test_nothing_is_claimed_of_contents_that_were_not_compared(run, hub):
    out = run("inspect", "demo")[1]
    assert "whole" not in out and "Contents        not checked" in out
    code, out, _ = run("inspect", "demo", "--verify")
    assert code == 1 and "0 of 5 shards and 0 other" in out and "No known hash   all 5 shards, config.json" in out

    hub.commit(MODEL)
    code, out, _ = run("inspect", REPO, "--verify")
    assert code == 1 and "0 of 5 shards and 5 other" in out and "Not downloaded  all 5 shards\n" in out
    assert hub.shards_with_weights_sent() == set()
