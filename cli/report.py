"""`kimi-k3 inspect`: checking a checkpoint, and showing what it holds and where its weights would go."""

import argparse
import shutil
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from ..chat.vocabulary import VOCAB_FILE
from ..checkpoint.matching import VISION_PREFIXES, list_names
from ..checkpoint.memory_report import format_table
from ..configuration_kimi_k3 import KDA, MLA, KimiK3TextConfig
from ..evaluation.expert_choice import expert_counts
from ..offload.budget import format_bytes
from ..offload.free_memory import free_memory
from ..tokenization_kimi import TikTokenTokenizer
from .download import Download
from .hashes import find_mismatches, recorded_hash
from .hub import SMALL_FILES
from .source import check_small_files, find_checkpoint, find_shards, load_model


def inspect(args: argparse.Namespace) -> None:
    """Load the checkpoint, which checks every shard's header against the config, and print a table about it.

    No weights are fetched. Shards that the Hub's cache lacks are loaded as stand-ins.
    """
    folder = find_checkpoint(args.source, args.revision)
    check_small_files(folder)
    download = find_shards(args.source, folder)
    with download.with_stand_ins() as loadable:
        model = load_model(loadable, dtype=args.dtype, max_memory=args.max_memory)
        config = model.config.get_text_config()
        rows = {
            **describe_files(download),
            "Model": describe_architecture(config),
            "Tokenizer": describe_tokenizer(loadable, config.vocab_size),
            "Vision": describe_vision(model),
            "Back end": model.backend,
            "Free memory": format_bytes(free_memory()),
            # Reading a stand-in's zeros would say nothing about the disk.
            **model.memory_report(measure_disk=not download.missing).rows(),
        }
    print(format_table(rows), flush=True)
    if args.verify:
        verify(download)
    else:
        print(format_table({"Contents": "not checked. --verify compares them with the Hub's hashes"}))


def describe_files(download: Download) -> dict[str, str]:
    rows = {"Checkpoint": str(download.folder)}
    if download.snapshot is not None:
        rows["Commit"] = download.snapshot.commit
    num_bytes = sum(map(download.size_of, download.shards))
    rows["Shards"] = f"{len(download.shards)}, {format_bytes(num_bytes)}, with headers and sizes that fit the config"
    if download.missing:
        missing_bytes = sum(map(download.size_of, download.missing))
        free = shutil.disk_usage(download.folder).free
        rows["To download"] = (
            f"{len(download.missing)} of them, {format_bytes(missing_bytes)}, to a disk with {format_bytes(free)} free"
        )
    return rows


def verify(download: Download) -> None:
    """Compare the shards and the small files with their hashes, print what was found, and raise if any differs.

    It also raises if no shard could be compared, so that a script does not take that for a success.
    """
    small_files = sorted(path for pattern in SMALL_FILES for path in download.folder.glob(pattern))
    paths = [path for path in (*download.shards, *small_files) if path.is_file()]
    hashes = {}
    for path in paths:
        known_hash = download.hash_of(path) or recorded_hash(path)
        if known_hash is not None:
            hashes[path] = known_hash
    mismatches = find_mismatches(hashes) if hashes else []

    matches = hashes.keys() - mismatches
    num_shards = len(matches & set(download.shards))
    rows = {
        "Contents": f"{num_shards} of {len(download.shards)} shards and {len(matches) - num_shards} other files "
        "match the Hub's hashes"
    }
    groups = {
        "Not downloaded": list(download.missing),
        "No known hash": [path for path in paths if path not in hashes],
        "Different": mismatches,
    }
    rows |= {label: name_files(group, download.shards) for label, group in groups.items() if group}
    print(format_table(rows))
    if mismatches:
        names = list_names(path.name for path in mismatches)
        raise ValueError(
            f"The contents of {names} differ from the Hub's. `hf download --force-download` restores them, "
            "but discards any changes of your own, such as a model that you saved there"
        )
    if num_shards == 0:
        raise ValueError("No shard was verified, because none is both downloaded and has a known hash")


def name_files(paths: Sequence[Path], shards: Sequence[Path]) -> str:
    """Name each of these files, but all the shards together if none of them is left out."""
    if len(shards) > 1 and set(shards) <= set(paths):
        return ", ".join([f"all {len(shards)} shards", *(path.name for path in paths if path not in shards)])
    return ", ".join(path.name for path in paths)


def describe_architecture(config: KimiK3TextConfig) -> str:
    num_kda_layers = config.layer_types.count(KDA)
    num_mla_layers = config.layer_types.count(MLA)
    text = f"{num_kda_layers} KDA and {num_mla_layers} MLA layers, width {config.hidden_size:,}"
    counts = set(expert_counts(config).values())
    if len(counts) == 1:
        text += f", {config.num_experts_per_token} of {max(counts)} experts a token"
    elif counts:
        text += f", {config.num_experts_per_token} experts a token, of {min(counts)} to {max(counts)} in a layer"
    if config.dsa_config is not None:
        text += f", an indexer that picks {config.dsa_config['index_topk']:,} tokens"
    return text


def describe_tokenizer(folder: Path, vocab_size: int) -> str:
    """Give the tokenizer's size, or raise if it has ids that the model has no embeddings for."""
    path = folder / VOCAB_FILE
    if not path.exists():
        return f"none: there is no {VOCAB_FILE}"
    num_tokens = len(TikTokenTokenizer.from_pretrained(folder))
    if num_tokens > vocab_size:
        raise ValueError(f"{path} gives {num_tokens:,} ids, and vocab_size is {vocab_size:,}")
    return f"{num_tokens:,} tokens"


def describe_vision(model: nn.Module) -> str:
    num_bytes = sum(weight.nbytes for name, weight in model.named_parameters() if name.startswith(VISION_PREFIXES))
    return f"{format_bytes(num_bytes)}, read when an image needs it" if num_bytes else "none"
