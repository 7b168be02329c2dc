"""`kimi-k3 prepare`: copying a checkpoint with most of its projections rounded to int8 or int4."""

import argparse

from ..offload.budget import format_bytes
from .container import choose_formats
from .copy_job import CopyJob, Shards, total_size
from .shard_copy import ShardCopy

JOB_FILE = "prepared.json"


def prepare(args: argparse.Namespace) -> None:
    """Write the shards that OUT still lacks. If it is finished, only its code is written again."""
    bits = {"bits": args.bits, "mla_bits": args.mla_bits, "head_bits": args.head_bits}
    job = CopyJob("prepare", JOB_FILE, args.source, args.revision, args.out)
    job.set_options(bits)
    shards = plan_shards(job, bits)
    if job.write(shards, "Preparing"):
        print(f"Prepared {job.out}: {format_bytes(total_size(shards))}, from {format_bytes(job.source_size)}")
    else:
        print(f"{job.out} is prepared already. Brought its code up to date")


def plan_shards(job: CopyJob, bits: dict[str, int]) -> Shards:
    """Lay out what each of the source's shards becomes."""
    model, stored_by_shard = job.read_source()
    for name in (name for stored in stored_by_shard.values() for name in stored):
        if name.endswith(".qs"):
            raise ValueError(f"The source is prepared already, as {name} shows. Prepare from the float checkpoint")
    formats = choose_formats(model, bits)
    return {path: ShardCopy(stored, formats) for path, stored in stored_by_shard.items()}
