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

from ..checkpoint.matching import StoredTensors, match_tensors
from ..checkpoint.saving import write_index
from ..checkpoint.staging import SCRATCH_PREFIX, staged, staged_with_code, update_code
from ..offload.budget import format_bytes
from ..weights.headers import read_headers
from .container import PreparedShard, choose_formats
from .settings import copy_config, copy_tokenizer_and_settings
from .source import empty_model, find_checkpoint, output_folder, read_json, shard_paths

JOB_FILE = "prepared.json"  # It records the options and the source, so that a second run resumes only the same job.
SMALL_FILES_BYTES = 100_000_000  # This is room for the index, the vocabulary and the code.

Shards = Mapping[Path, PreparedShard]  # The keys are the paths of the source's shards.


def prepare(args: argparse.Namespace) -> None:
    """Write the shards that OUT still lacks. If it is finished, only its code is written again."""
    source = find_checkpoint(args.source)
    out = output_folder(args.out, source)
    paths = shard_paths(source)
    bits = {"bits": args.bits, "mla_bits": args.mla_bits, "head_bits": args.head_bits}
    job = describe_job(bits, paths)
    check_resumable(out, job)
    model = empty_model(source)
    shards = plan_shards(model, paths, bits)

    for scratch in out.glob(f"{SCRATCH_PREFIX}*"):  # A run that was killed leaves these behind.
        shutil.rmtree(scratch)
    pending = {path: shard for path, shard in shards.items() if not shard.is_written_at(out / path.name)}
    if (out / "config.json").exists():
        if pending:
            damaged = out / min(pending).name
            raise FileExistsError(f"{damaged} is missing or changed. To write it again, delete config.json")
        update_code(out)
        print(f"{out} is prepared already. Brought its code up to date")
        return

    check_free_space(out, total_size(pending) + SMALL_FILES_BYTES)
    with staged(out) as scratch:
        (scratch / JOB_FILE).write_text(json.dumps(job, indent=2) + "\n")
    write_small_files(source, out, shards)
    write_pending_shards(out, pending, total_size(shards))
    with staged(out) as scratch:
        copy_config(source, scratch, model.config.model_type)

    source_size = sum(path.stat().st_size for path in paths)
    print(f"Prepared {out}: {format_bytes(total_size(shards))}, from {format_bytes(source_size)}")


def describe_job(bits: Mapping[str, int], paths: Sequence[Path]) -> dict[str, object]:
    """Return what the job's file holds: the options, and the size and time of each of the source's shards."""
    stats = {path.name: path.stat() for path in paths}
    return {**bits, "source": {name: [stat.st_size, stat.st_mtime_ns] for name, stat in stats.items()}}


def check_resumable(out: Path, job: Mapping[str, object]) -> None:
    """Raise unless the folder is new, is empty, or was begun by the same job."""
    if (out / JOB_FILE).is_file():
        check_same_job(out, job)
    elif out.exists():
        is_empty = out.is_dir() and all(path.name.startswith(SCRATCH_PREFIX) for path in out.iterdir())
        if not is_empty:
            raise FileExistsError(f"{out} exists, and is neither empty nor begun by prepare")


def check_same_job(out: Path, job: Mapping[str, object]) -> None:
    earlier_job = read_json(out / JOB_FILE)
    for key, value in job.items():
        earlier_value = earlier_job.get(key)
        if earlier_value == value:
            continue
        if key == "source":
            raise FileExistsError(f"{out} was begun from shards of other sizes or times. Name those, or a new folder")
        option = "--" + key.replace("_", "-")
        raise FileExistsError(f"{out} was begun with {option} {earlier_value}. Give that option, or a new folder")


def plan_shards(model: PreTrainedModel, paths: Sequence[Path], bits: Mapping[str, int]) -> Shards:
    """Check the source's headers against its config, and lay out what each of its shards becomes."""
    stored = read_headers(str(path) for path in paths)
    for name in stored:
        if name.endswith(".qs"):
            raise ValueError(f"The source is prepared already, as {name} shows. Prepare from the float checkpoint")
    match_tensors(model, stored, torch.float32)  # This also shows in the model which projections are MXFP4 already.
    formats = choose_formats(model, bits)

    stored_by_path: dict[str, StoredTensors] = {str(path): {} for path in paths}
    for name, entry in stored.items():
        stored_by_path[entry.path][name] = entry
    return {path: PreparedShard(stored_by_path[str(path)], formats) for path in paths}


def total_size(shards: Shards) -> int:
    return sum(shard.file_size for shard in shards.values())


def check_free_space(out: Path, needed: int) -> None:
    nearest_existing = next(folder for folder in (out, *out.resolve().parents) if folder.exists())
    free = shutil.disk_usage(nearest_existing).free
    if free < needed:
        raise OSError(f"{out} needs {format_bytes(needed)} more, and its disk has {format_bytes(free)} free")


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
