"""`kimi-k3 prepare`: copying a checkpoint, a shard at a time, with most of its projections rounded to int8 or int4.

A run can be interrupted at any point and resumed. Each file gets its name only once it is whole, and config.json
comes last, so that an unfinished folder does not load.
"""

import argparse
import json
import shutil
from collections.abc import Mapping, Sequence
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
from ..offload.budget import format_bytes
from ..publisher import check_destination
from ..weights.headers import read_headers
from .container import PreparedShard, choose_formats
from .download import Download
from .settings import copy_config, copy_tokenizer_and_settings
from .source import check_small_files, empty_model, find_checkpoint, find_shards, output_folder

JOB_FILE = "prepared.json"  # It records the options and the source, so that a second run resumes only the same job.
SMALL_FILES_BYTES = 100_000_000  # This is room for the index, the vocabulary and the code.

Shards = Mapping[Path, PreparedShard]  # The keys are the paths of the source's shards.


def prepare(args: argparse.Namespace) -> None:
    """Write the shards that OUT still lacks. If it is finished, only its code is written again."""
    source = find_checkpoint(args.source, args.revision)
    out = output_folder(args.out, source)
    check_small_files(source)
    download = find_shards(args.source, source)
    bits = {"bits": args.bits, "mla_bits": args.mla_bits, "head_bits": args.head_bits}
    job = describe_job(bits, download)
    recover(out)
    check_resumable(out, bits, download)
    check_destination(out)
    model = empty_model(source)
    with download.with_stand_ins() as folder:
        shards = plan_shards(model, download.shards, folder, bits)
    source_size = sum(map(download.size_of, download.shards))

    pending = {path: shard for path, shard in shards.items() if not shard.is_written_at(out / path.name)}
    if (out / "config.json").exists():
        if pending:
            damaged = out / min(pending).name
            raise FileExistsError(f"{damaged} is missing or changed. To write it again, delete config.json")
        update_code(out)
        print(f"{out} is prepared already. Brought its code up to date")
        return

    needed = download.only(pending)
    needed.check_free_space({out: total_size(pending) + SMALL_FILES_BYTES})
    needed.fetch()
    # Another job may have claimed the folder in the meantime.
    with staged(out, check=lambda: check_resumable(out, bits, download)) as scratch:
        (scratch / JOB_FILE).write_text(json.dumps(job, indent=2) + "\n")
    write_small_files(source, out, shards)
    write_pending_shards(out, pending, total_size(shards))
    with staged(out) as scratch:
        copy_config(source, scratch, model.config.model_type)

    print(f"Prepared {out}: {format_bytes(total_size(shards))}, from {format_bytes(source_size)}")


def describe_job(bits: Mapping[str, int], download: Download) -> dict[str, object]:
    """Return what the job's file holds: the options, what tells each of the source's shards, and any commit."""
    shards = {path.name: shard_versions(path, download)[0] for path in download.shards}
    if download.snapshot is None:
        return {**bits, "source": shards}
    return {**bits, "source": shards, "commit": download.snapshot.commit}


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


def check_resumable(out: Path, bits: Mapping[str, int], download: Download) -> None:
    """Raise unless the folder is new, is empty, or was begun by the same job."""
    if (out / JOB_FILE).is_file():
        check_same_job(out, bits, download)
    elif not is_vacant(out):
        raise FileExistsError(f"{out} exists, and is neither empty nor begun by prepare")


def check_same_job(out: Path, bits: Mapping[str, int], download: Download) -> None:
    earlier_job = read_settings(out / JOB_FILE)
    for key, value in bits.items():
        earlier_value = earlier_job.get(key)
        if earlier_value != value:
            option = "--" + key.replace("_", "-")
            raise FileExistsError(f"{out} was begun with {option} {earlier_value}. Give that option, or a new folder")

    earlier_shards = earlier_job.get("source")
    if isinstance(earlier_shards, dict) and len(earlier_shards) == len(download.shards):
        is_unchanged = (earlier_shards.get(path.name) in shard_versions(path, download) for path in download.shards)
        if all(is_unchanged):
            return
    if "commit" in earlier_job:
        raise FileExistsError(
            f"{out} was begun from other shards. Give their Hub id with --revision {earlier_job['commit']}, "
            "or a new folder"
        )
    raise FileExistsError(f"{out} was begun from shards of other sizes or times. Name those, or a new folder")


def plan_shards(model: PreTrainedModel, paths: Sequence[Path], folder: Path, bits: Mapping[str, int]) -> Shards:
    """Check the source's headers against its config, and lay out what each of its shards becomes.

    The headers are read from the files of the same names in `folder`, which may be stand-ins.
    """
    header_paths = {path: str(folder / path.name) for path in paths}
    stored = read_headers(header_paths.values())
    for name in stored:
        if name.endswith(".qs"):
            raise ValueError(f"The source is prepared already, as {name} shows. Prepare from the float checkpoint")
    match_tensors(model, stored, torch.float32)  # This also shows in the model which projections are MXFP4 already.
    formats = choose_formats(model, bits)

    stored_by_path: dict[str, StoredTensors] = {header_path: {} for header_path in header_paths.values()}
    for name, entry in stored.items():
        stored_by_path[entry.path][name] = entry
    return {path: PreparedShard(stored_by_path[header_paths[path]], formats) for path in paths}


def total_size(shards: Shards) -> int:
    return sum(shard.file_size for shard in shards.values())


def write_small_files(source: Path, out: Path, shards: Shards) -> None:
    """Write the code, the tokenizer, the settings and the index, but not config.json."""
    weight_map = {name: path.name for path, shard in shards.items() for name in shard.offsets}
    data_size = sum(shard.data_size for shard in shards.values())
    with staged_with_code(out) as scratch:
        copy_tokenizer_and_settings(source, scratch, copy_vocabulary=shutil.copyfile)
        write_index(scratch / SAFE_WEIGHTS_INDEX_NAME, weight_map, data_size)


def write_pending_shards(out: Path, pending: Shards, total_bytes: int) -> None:
    """Write these shards, with a progress bar over the `total_bytes` of all shards, those of earlier runs included."""
    written_bytes = total_bytes - total_size(pending)
    with tqdm(desc="Preparing", total=total_bytes, initial=written_bytes, unit="B", unit_scale=True, delay=1) as bar:
        for path, shard in pending.items():
            with staged(out) as scratch:
                shard.write(path, scratch / path.name, on_progress=bar.update)
