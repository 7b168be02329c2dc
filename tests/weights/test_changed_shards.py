"""A shard that has been written to is an error at the next call. One that is renamed or replaced is not."""

import os
import shutil

import pytest
import torch
from helpers import greedy, load, logits, random_ids, warm_cache

from kimi_k3.checkpoint import loading
from kimi_k3.weights import mappings

IDS = random_ids(1, 10)


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(-4096, os.SEEK_END)
        file.write(bytes(4096))


@pytest.mark.parametrize(
    ("edit", "words"), [(overwrite, "has changed"), (lambda path: os.truncate(path, 5000), "has been cut short")]
)
@pytest.mark.parametrize("place", ["cpu", "disk"])
@pytest.mark.parametrize("preset", ["tiny", "tiny-float"])
@pytest.mark.mostly_slow
def test_an_edit_in_place_is_an_error(checkpoint, tmp_path, monkeypatch, preset, place, edit, words):
    monkeypatch.setattr(mappings, "MIN_PRIVATE_MAP_BYTES", 1000)
    folder = shutil.copytree(checkpoint(preset), tmp_path / "own")
    model, shard = load(folder, device_map=place), next(folder.glob("model-00002-*"))
    cache, store = warm_cache(model, IDS), model.prefix_store()
    edit(shard)
    calls = [
        lambda: logits(model, IDS),
        lambda: greedy(model, IDS, prefixes=store),
        lambda: cache.save(tmp_path / "cache", model),
        lambda: model.save_pretrained(tmp_path / "out"),
        model.merge_adapters,
        model.double,
    ]
    for call in calls:
        with pytest.raises(OSError, match=f"{shard} {words}.*Load the model again"):
            call()
    model.close()


def test_other_savers_do_not_read_a_shard_that_was_cut_short(copied, tmp_path):
    model = load(copied)
    os.truncate(copied / "model-00002-of-000011.safetensors", 5000)
    with pytest.raises(OSError, match="cut short"):
        torch.save(model.state_dict(), tmp_path / "file")


def test_a_shard_is_followed_under_other_names(copied, tmp_path):
    model, name = load(copied), "model-00002-of-000011.safetensors"
    before = logits(model, IDS)
    os.link(copied / name, tmp_path / "link")
    (copied / name).chmod(0o600)
    moved = copied.rename(tmp_path / "moved")
    (moved / name).unlink()
    (moved / name).write_bytes(b"another file")
    assert torch.equal(logits(model, IDS), before)
    overwrite(tmp_path / "link")
    with pytest.raises(OSError, match="has changed"):
        logits(model, IDS)


def test_a_shard_that_is_replaced_while_loading_is_an_error(copied, monkeypatch):
    read_headers, shard = loading.read_headers, copied / "model-00002-of-000011.safetensors"

    def read_and_replace(paths):
        entries = read_headers(paths)
        os.replace(shutil.copy(shard, copied / "new"), shard)
        return entries

    monkeypatch.setattr(loading, "read_headers", read_and_replace)
    with pytest.raises(OSError, match=f"{shard} was replaced"):
        load(copied)
