"""`kimi-k3 inspect`: whether a checkpoint is whole, what it holds, and where this machine would put its weights."""

import argparse
from pathlib import Path

from torch import nn

from ..chat.vocabulary import VOCAB_FILE
from ..checkpoint.matching import VISION_PREFIXES
from ..checkpoint.memory_report import format_table
from ..configuration_kimi_k3 import KDA, MLA, KimiK3TextConfig
from ..offload.budget import format_bytes
from ..offload.free_memory import free_memory
from ..tokenization_kimi import TikTokenTokenizer
from .source import find_checkpoint, load_model, shard_paths


def inspect(args: argparse.Namespace) -> None:
    """Load the checkpoint, which checks every shard's header against the config, and print a table about it."""
    folder = find_checkpoint(args.source)
    model = load_model(folder, dtype=args.dtype, max_memory=args.max_memory)
    config = model.config.get_text_config()
    rows = {
        "Checkpoint": str(folder),
        "Shards": describe_shards(folder),
        "Model": describe_architecture(config),
        "Tokenizer": describe_tokenizer(folder, config.vocab_size),
        "Vision": describe_vision(model),
        "Back end": model.backend,
        "Free memory": format_bytes(free_memory()),
        **model.memory_report().rows(),
    }
    print(format_table(rows))


def describe_shards(folder: Path) -> str:
    paths = shard_paths(folder)
    num_bytes = sum(path.stat().st_size for path in paths)
    return f"{len(paths)}, {format_bytes(num_bytes)}, whole and as the config says"


def describe_architecture(config: KimiK3TextConfig) -> str:
    num_kda_layers = config.layer_types.count(KDA)
    num_mla_layers = config.layer_types.count(MLA)
    text = f"{num_kda_layers} KDA and {num_mla_layers} MLA layers, width {config.hidden_size:,}"
    if config.num_experts:
        text += f", {config.num_experts_per_token} of {config.num_experts} experts a token"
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
