"""`kimi-k3 prepare`: a copy of a checkpoint with an int8 or int4 trunk, written a shard at a time."""

import argparse
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from ..checkpoint.matching import match
from ..checkpoint.saving import write_index
from ..checkpoint.staging import SCRATCH_PREFIX, staged, staged_with_code, update_code
from ..offload.budget import format_bytes
from ..weights.headers import StoredTensor, read_headers
from .attach import copy_config, copy_tokenizer_and_settings
from .container import Shard, choose_formats
from .source import blank_model, find, output_folder, read_json, shard_files

RECEIPT = "prepared.json"  # the settings and the source, so that a second run goes on only with the same job
SPARE_BYTES = 100_000_000  # for the index, the vocabulary and the code


def prepare(args: argparse.Namespace) -> None:
    """config.json comes last, so that an unfinished folder does not load."""
    source = find(args.source)
    out, paths = output_folder(args.out, source), shard_files(source)
    settings = {"bits": args.bits, "mla_bits": args.mla_bits, "head_bits": args.head_bits}
    receipt = settings | {"source": {path.name: [path.stat().st_size, path.stat().st_mtime_ns] for path in paths}}
    check_resumable(out, receipt)
    model = blank_model(source)
    shards = plan(model, paths, settings)
    for leftover in out.glob(f"{SCRATCH_PREFIX}*"):  # of a run that was killed
        shutil.rmtree(leftover)
    pending = {path: shard for path, shard in shards.items() if not is_written(out / path.name, shard)}
    if (out / "config.json").exists() and pending:
        raise FileExistsError(f"{out / min(pending).name} is missing or changed. To write it again, delete config.json")
    if (out / "config.json").exists():
        update_code(out)
        return print(f"{out} is prepared already. Brought its code up to date")
    total, needed = (sum(shard.size for shard in group.values()) for group in (shards, pending))
    check_space(out, needed + SPARE_BYTES)
    with staged(out) as scratch:
        (scratch / RECEIPT).write_text(json.dumps(receipt, indent=2) + "\n")
    with staged_with_code(out) as scratch:
        copy_tokenizer_and_settings(source, scratch, shutil.copyfile)
        weight_map = {name: path.name for path, shard in shards.items() for name in shard.starts}
        write_index(scratch / SAFE_WEIGHTS_INDEX_NAME, weight_map, sum(shard.data_size for shard in shards.values()))
    with tqdm(desc="Preparing", total=total, initial=total - needed, unit="B", unit_scale=True, delay=1) as bar:
        for path, shard in pending.items():
            with staged(out) as scratch:
                shard.write(path, scratch / path.name, bar.update)
    with staged(out) as scratch:
        copy_config(source, scratch, model.config.model_type)
    print(f"Prepared {out}: {format_bytes(total)}, from {format_bytes(sum(path.stat().st_size for path in paths))}")


def plan(model: Any, paths: list[Path], settings: Mapping[str, int]) -> dict[Path, Shard]:
    entries = read_headers(map(str, paths))
    if marked := next((name for name in entries if name.endswith(".qs")), None):
        raise ValueError(f"The source is prepared already, as {marked} shows. Prepare from the float checkpoint")
    match(model, entries, torch.float32)
    by_shard: dict[str, dict[str, StoredTensor]] = {str(path): {} for path in paths}
    for name, entry in entries.items():
        by_shard[entry.path][name] = entry
    formats = choose_formats(model, settings)
    return {path: Shard(by_shard[str(path)], formats) for path in paths}


def check_resumable(out: Path, receipt: Mapping[str, object]) -> None:
    if (out / RECEIPT).is_file():
        earlier = read_json(out / RECEIPT)
        for key in (key for key in receipt if earlier.get(key) != receipt[key]):
            option = f"with --{key.replace('_', '-')} {earlier.get(key)}. Give that option"
            reason = "from shards of other sizes or times. Name those" if key == "source" else option
            raise FileExistsError(f"{out} was begun {reason}, or a new folder")
    elif out.exists() and not (out.is_dir() and all(path.name.startswith(SCRATCH_PREFIX) for path in out.iterdir())):
        raise FileExistsError(f"{out} exists, and is neither empty nor begun by prepare")


def is_written(path: Path, shard: Shard) -> bool:
    if not path.exists() or path.stat().st_size != shard.size:
        return False
    with path.open("rb") as file:
        return file.read(len(shard.header)) == shard.header


def check_space(out: Path, needed: int) -> None:
    free = shutil.disk_usage(next(folder for folder in (out, *out.resolve().parents) if folder.exists())).free
    if free < needed:
        raise OSError(f"{out} needs {format_bytes(needed)} more, and its disk has {format_bytes(free)} free")
