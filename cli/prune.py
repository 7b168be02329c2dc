"""`kimi-k3 prune`: scoring a checkpoint's experts on some text, and copying it with only the best of each layer."""

import argparse
import contextlib
import hashlib
import json
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch

from ..chat.settings_files import read_settings
from ..checkpoint.matching import StoredTensors
from ..evaluation.expert_choice import KeptExperts, checked_choice, choose_experts, expert_counts, pruned_settings
from ..evaluation.expert_scores import ExpertScores, hash_samples, score_experts
from ..evaluation.samples import Sample
from ..offload.budget import format_bytes
from .copy_job import CopyJob, Shards, describe_source, is_same_source, total_size
from .long_runs import load_for_batches, load_tokenizer, read_and_describe, try_loading
from .shard_copy import ShardCopy
from .source import check_device

JOB_FILE = "pruned.json"
PROGRESS_FILE = "calibration_progress.json"
SCORES_FILE = "expert_scores.json"
KEPT_FILE = "kept_experts.json"

# This finds a router's tensors and the routed experts', under any class's prefix.
MOE_TENSOR = re.compile(r"(?:^|\.)layers\.(?P<layer>\d+)\.block_sparse_moe\.(?:gate|experts\.(?P<expert>\d+))\.")


def prune(args: argparse.Namespace) -> None:
    """Do whatever is left of the calibration and of the copy. If OUT is finished, only its code is written again."""
    job = CopyJob("prune", JOB_FILE, args.source, args.revision, args.out)
    # Equal scores show at once whether so many experts can be kept, and what room they will take.
    counts = expert_counts(job.config.get_text_config())
    first_experts = choose_experts(
        {index: torch.zeros(count) for index, count in counts.items()}, args.keep, job.config
    )

    if args.scores is not None:
        scores_path = Path(args.scores).expanduser()
        scores = read_earlier_scores(scores_path, job, args.keep)
        job.set_options({"keep": args.keep}, {"scores": hashlib.sha256(scores_path.read_bytes()).hexdigest()})
    else:
        tokenizer = load_tokenizer(job.source)
        samples = [sample for path in args.calibration for sample in read_and_describe(path, tokenizer, args.context)]
        options = {"keep": args.keep, "context": args.context, "dtype": args.dtype}
        job.set_options(options, {"calibration": hash_samples(samples)})
        if not (job.out / SCORES_FILE).exists():
            calibrate(job, samples, first_experts, args)
        (job.out / PROGRESS_FILE).unlink(missing_ok=True)
        scores = ExpertScores.load(job.out / SCORES_FILE)

    kept = choose_experts(scores, args.keep, job.config)
    warn_of_idle_experts(scores)
    shards = plan_shards(job, kept)
    if write_shards(job, shards, kept):
        print(f"Pruned {job.out}: {format_bytes(total_size(shards))}, from {format_bytes(job.source_size)}")
    else:
        print(f"{job.out} is pruned already. Brought its code up to date")


def write_pruned(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    kept: Mapping[int, Iterable[int]],
    revision: str | None = None,
) -> None:
    """Copy a checkpoint with only these experts, in ascending order. After an interruption, the same call resumes.

    Args:
        source: A folder, a Hub id or "demo".
        out: A new folder, or one that the same call began.
        kept: The ids of the experts to keep, for each MoE layer by its index. Their numbers may differ.
    """
    job = CopyJob("prune", JOB_FILE, os.fspath(source), revision, os.fspath(out))
    choice = checked_choice(kept, job.config.get_text_config())
    job.set_options({}, {"experts": hash_choice(choice)})
    write_shards(job, plan_shards(job, choice), choice)


def calibrate(job: CopyJob, samples: Sequence[Sample], first_experts: KeptExperts, args: argparse.Namespace) -> None:
    """Write the scores into OUT. That may take hours, so all that could fail later is checked first."""
    if (job.out / "config.json").exists():
        raise FileExistsError(f"{job.out} is pruned already, and its {SCORES_FILE} is missing")
    check_device(args.device)
    output_bytes = total_size(plan_shards(job, first_experts))
    options = {"device": args.device, "dtype": args.dtype, "max_memory": args.max_memory}
    try_loading(job.download, **options)
    job.begin(job.download, output_bytes)
    with contextlib.closing(load_for_batches(job.source, **options)) as model:
        scores = score_experts(model, samples, job.out / PROGRESS_FILE, args.batch_tokens)
    scores.save(job.out / SCORES_FILE, **describe_source(job.download))


def read_earlier_scores(path: Path, job: CopyJob, num_kept: int) -> ExpertScores:
    """Read scores, and raise if they name another source. Those of the same shape would prune the wrong experts."""
    scores = ExpertScores.load(path)
    choose_experts(scores, num_kept, job.config)  # Other shapes have the clearer error.
    notes = read_settings(path)
    if "source" in notes and not is_same_source(notes, job.download):
        raise ValueError(
            f'{path} was made from shards of other sizes or times. To use it all the same, remove its key "source"'
        )
    return scores


def warn_of_idle_experts(scores: ExpertScores) -> None:
    counts = torch.cat(list(scores.counts.values()))
    num_idle = int((counts == 0).sum())
    if num_idle:
        print(
            f"kimi-k3: no token chose {num_idle:,} of the {len(counts):,} experts, so those are the first to go",
            file=sys.stderr,
        )


def hash_choice(kept: KeptExperts) -> str:
    return hashlib.sha256(json.dumps(kept).encode()).hexdigest()


def plan_shards(job: CopyJob, kept: KeptExperts) -> Shards:
    """Lay out what each of the source's shards becomes. One that holds only dropped experts is left out."""
    _, stored_by_shard = job.read_source()
    new_ids = {layer_idx: {old: new for new, old in enumerate(old_ids)} for layer_idx, old_ids in kept.items()}
    # Other experts would give the same names and shapes, so a resumed run could not tell their shards from these.
    metadata = {"kept_experts": hash_choice(kept)}
    shards = {path: prune_shard(stored, new_ids, metadata) for path, stored in stored_by_shard.items()}
    return {path: shard for path, shard in shards.items() if shard.sources}


def prune_shard(
    stored: StoredTensors, new_ids: Mapping[int, Mapping[int, int]], metadata: Mapping[str, str]
) -> ShardCopy:
    """Renumber the kept experts, and cut each router to their rows. `new_ids` maps each layer's old ids, in order."""
    sources = {}
    kept_rows = {}
    for name, entry in stored.items():
        match = MOE_TENSOR.search(name)
        if match is None:
            sources[name] = entry
        elif match["expert"] is None:
            sources[name] = entry
            kept_rows[name] = list(new_ids[int(match["layer"])])
        else:
            new_id = new_ids[int(match["layer"])].get(int(match["expert"]))
            if new_id is not None:
                start, end = match.span("expert")
                sources[f"{name[:start]}{new_id}{name[end:]}"] = entry
    return ShardCopy(sources, kept_rows=kept_rows, metadata=metadata)


def write_shards(job: CopyJob, shards: Shards, kept: KeptExperts) -> bool:
    settings = pruned_settings(kept, job.config.get_text_config().num_hidden_layers)
    return job.write(shards, "Writing", settings, notes={KEPT_FILE: kept})
