"""`kimi-k3 inspect`: whether a checkpoint is whole, what it holds, and what this machine would do with it."""

import argparse
from pathlib import Path
from typing import Any

from ..checkpoint.matching import VISION_PREFIXES
from ..checkpoint.memory_report import table
from ..configuration_kimi_k3 import KDA, MLA
from ..offload.budget import format_bytes
from ..offload.free_memory import free_memory
from ..tokenization_kimi import VOCAB_FILE, TikTokenTokenizer
from .source import find, load_model, shard_files


def inspect(args: argparse.Namespace) -> None:
    folder = find(args.source)
    model = load_model(folder, dtype=args.dtype, max_memory=args.max_memory)
    tower = sum(weight.nbytes for name, weight in model.named_parameters() if name.startswith(VISION_PREFIXES))
    vision = f"{format_bytes(tower)}, read when an image needs it" if tower else "none"
    rows = {"Checkpoint": str(folder), **describe_files(folder, model), "Vision": vision, "Back end": model.backend}
    print(table(rows | {"Free memory": format_bytes(free_memory())} | model.memory_report().rows()))


def describe_files(folder: Path, model: Any) -> dict[str, str]:
    config = model.config.get_text_config()
    shards = shard_files(folder)
    vocabulary = f"none: there is no {VOCAB_FILE}"
    if (folder / VOCAB_FILE).exists():
        tokens = len(TikTokenTokenizer.from_pretrained(folder))
        if tokens > config.vocab_size:
            raise ValueError(f"{folder / VOCAB_FILE} gives {tokens:,} ids, and vocab_size is {config.vocab_size:,}")
        vocabulary = f"{tokens:,} tokens"
    experts = f", {config.num_experts_per_token} of {config.num_experts} experts a token" if config.num_experts else ""
    return {
        "Shards": f"{len(shards)}, {format_bytes(sum(path.stat().st_size for path in shards))}, whole and as the config says",
        "Model": f"{config.layer_types.count(KDA)} KDA and {config.layer_types.count(MLA)} MLA layers, "
        f"width {config.hidden_size:,}{experts}",
        "Tokenizer": vocabulary,
    }
