"""Writing a changed copy of a checkpoint, a shard at a time, as `prepare` and `prune` do.

A run can be interrupted at any point and resumed. Each file gets its name only once it is whole, and config.json
comes last, so that an unfinished folder does not load.
"""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

import torch
from tqdm import tqdm
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from ..chat.settings_files import read_settings
from ..checkpoint.matching import StoredTensors, match_tensors
from ..checkpoint.saving import write_index
from ..checkpoint.staging import staged_with_code, update_code
from ..files.staging import is_vacant, recover, staged
from ..publisher import check_destination
from ..weights.headers import read_headers
from .download import Download
from .settings import copy_config, copy_tokenizer_and_settings, write_json
from .shard_copy import ShardCopy
from .source import check_small_files, empty_model, find_checkpoint, find_shards, output_folder, read_config

SMALL_FILES_BYTES = 100_000_000  # This is room for the index, the vocabulary and the code.

Shards = Mapping[Path, ShardCopy]  # The keys are the paths of the source's shards.


class CopyJob:
    """One command's copy of a source. The job's file records the options and the source, so that only it resumes."""

    def __init__(self, command: str, job_file: str, source: str, revision: str | None, out: str) -> None:
        self.command = command
        self.source = find_checkpoint(source, revision)
        self.out = output_folder(out, self.source)
        self.job_path = self.out / job_file
        check_small_files(self.source)
        self.config = read_config(self.source)
        self.download = find_shards(source, self.source)
        self.options: Mapping[str, object] = {}
        self.hashes: Mapping[str, str | None] = {}
        self.record: dict[str, object] = {}

    def set_options(self, options: Mapping[str, object], hashes: Mapping[str, str | None] | None = None) -> None:
        """Say what decides the result, and raise unless OUT is new or was begun in the same way.

        `options` are the command's own. `hashes` stand for inputs that are too large to record.
        """
        self.options = options
        self.hashes = hashes or {}
        self.record = {**options, **self.hashes, **describe_source(self.download)}
        recover(self.out)
        self.check_resumable()
        check_destination(self.out)

    @property
    def source_size(self) -> int:
        return sum(map(self.download.size_of, self.download.shards))

    def check_resumable(self) -> None:
        """Raise unless the folder is new, is empty, or was begun by the same job."""
        out = self.out
        if not self.job_path.is_file():
            if not is_vacant(out):
                raise FileExistsError(f"{out} exists, and is neither empty nor begun by {self.command}")
            return
        earlier_job = read_settings(self.job_path)
        for key, value in self.options.items():
            if key in earlier_job and earlier_job[key] != value:
                option = f"--{key.replace('_', '-')} {earlier_job[key]}"
                raise FileExistsError(f"{out} was begun with {option}. Give that option, or a new folder")
        for key, value in {**self.hashes, **self.options}.items():
            if earlier_job.get(key) != value:
                raise FileExistsError(f"{out} was not begun with the same {key}. Repeat that run, or give a new folder")
        check_same_source(out, earlier_job, self.download)

    def read_source(self) -> tuple[PreTrainedModel, dict[Path, StoredTensors]]:
        """Check the source's headers against its config, without fetching a shard.

        Return a model without weights, which shows the projections that are packed, and each shard's tensors.
        """
        model = empty_model(self.source)
        with self.download.with_stand_ins() as folder:
            paths = {str(folder / path.name): path for path in self.download.shards}
            stored = read_headers(paths)
            match_tensors(model, stored, torch.float32)
        stored_by_shard: dict[Path, StoredTensors] = {path: {} for path in self.download.shards}
        for name, entry in stored.items():
            stored_by_shard[paths[entry.path]][name] = entry
        return model, stored_by_shard

    def begin(self, needed: Download, output_bytes: int) -> None:
        """Check that there is room for these shards of the source and for the output, fetch them, and claim OUT."""
        needed.check_free_space({self.out: output_bytes + SMALL_FILES_BYTES})
        needed.fetch()
        with staged(self.out, check=self.check_resumable) as scratch:  # Another job may have claimed it meanwhile.
            (scratch / self.job_path.name).write_text(json.dumps(self.record, indent=2) + "\n")

    def write(
        self,
        shards: Shards,
        title: str,
        text_settings: Mapping[str, object] | None = None,
        notes: Mapping[str, object] | None = None,
    ) -> bool:
        """Write whatever OUT still lacks. If it is finished, only write its code again, and return False.

        `text_settings` are changes to the text config, where None removes a key. `notes` are more JSON files, by name.
        """
        out = self.out
        pending = {path: shard for path, shard in shards.items() if not shard.is_written_at(out / path.name)}
        if (out / "config.json").exists():
            if pending:
                damaged = out / min(pending).name
                raise FileExistsError(f"{damaged} is missing or changed. To write it again, delete config.json")
            update_code(out)
            return False

        self.begin(self.download.only(pending), total_size(pending))
        write_small_files(self.source, out, shards)
        write_pending_shards(out, pending, total_size(shards), title)
        with staged(out) as scratch:
            for name, contents in (notes or {}).items():
                (scratch / name).write_text(json.dumps(contents) + "\n")
            copy_config(self.source, scratch, self.config.model_type)
            if text_settings:
                change_text_config(scratch / "config.json", text_settings)
        return True


def describe_source(download: Download) -> dict[str, object]:
    """Return what tells each of the source's shards, and any commit."""
    shards = {path.name: shard_versions(path, download)[0] for path in download.shards}
    if download.snapshot is None:
        return {"source": shards}
    return {"source": shards, "commit": download.snapshot.commit}


def shard_versions(path: Path, download: Download) -> list[list[int | str]]:
    """List the ways to tell that a shard is the same as before: by its size with its hash, or with its time.

    The hash comes first, since it is known before a shard is fetched, and stays if the shard is fetched again.
    """
    size = download.size_of(path)
    versions: list[list[int | str]] = []
    known_hash = download.hash_of(path)
    if known_hash is not None:
        versions.append([size, known_hash])
    if path.exists():
        versions.append([size, path.stat().st_mtime_ns])
    return versions


def is_same_source(description: Mapping[str, object], download: Download) -> bool:
    """Tell whether an earlier result of `describe_source` was of these shards."""
    earlier_shards = description.get("source")
    if not isinstance(earlier_shards, dict) or len(earlier_shards) != len(download.shards):
        return False
    return all(earlier_shards.get(path.name) in shard_versions(path, download) for path in download.shards)


def check_same_source(out: Path, earlier_job: Mapping[str, object], download: Download) -> None:
    if is_same_source(earlier_job, download):
        return
    if "commit" in earlier_job:
        raise FileExistsError(
            f"{out} was begun from other shards. Give their Hub id with --revision {earlier_job['commit']}, "
            "or a new folder"
        )
    raise FileExistsError(f"{out} was begun from shards of other sizes or times. Name those, or a new folder")


def total_size(shards: Shards) -> int:
    return sum(shard.file_size for shard in shards.values())


def write_small_files(source: Path, out: Path, shards: Shards) -> None:
    """Write the code, the tokenizer, the settings and the index, but not config.json."""
    weight_map = {name: path.name for path, shard in shards.items() for name in shard.offsets}
    data_size = sum(shard.data_size for shard in shards.values())
    with staged_with_code(out) as scratch:
        copy_tokenizer_and_settings(source, scratch, copy_vocabulary=shutil.copyfile)
        write_index(scratch / SAFE_WEIGHTS_INDEX_NAME, weight_map, data_size)


def write_pending_shards(out: Path, pending: Shards, total_bytes: int, title: str) -> None:
    """Write these shards, with a progress bar over the `total_bytes` of all shards, those of earlier runs included."""
    written_bytes = total_bytes - total_size(pending)
    with tqdm(desc=title, total=total_bytes, initial=written_bytes, unit="B", unit_scale=True, delay=1) as bar:
        for path, shard in pending.items():
            with staged(out) as scratch:
                shard.write(path, scratch / path.name, on_progress=bar.update)


def change_text_config(path: Path, changes: Mapping[str, object]) -> None:
    config = read_settings(path)
    text_config = config.get("text_config") or config
    for key, value in changes.items():
        if value is None:
            text_config.pop(key, None)
        else:
            text_config[key] = value
    write_json(path, config)
