"""`kimi-k3 inspect`: whether a checkpoint is whole, what it holds, and what this machine would do with it."""

import argparse
from collections import Counter
from pathlib import Path
from typing import Any

import psutil
from tqdm import tqdm

from ..configuration_kimi_k3 import KDA, MLA
from ..expert_store import PackedExperts
from ..layers import PackedLinear, matrix_of
from ..moe import LatentMoE
from ..tokenization_kimi import VOCAB_FILE, TikTokenTokenizer
from .source import find, load_model, shard_files


def size(count: float) -> str:
    return tqdm.format_sizeof(count, "B")


def inspect(args: argparse.Namespace) -> None:
    folder = find(args.source)
    model = load_model(folder)
    rows = {"Checkpoint": str(folder), **describe_files(folder, model), **describe_weights(model)}
    for label, text in rows.items():
        print(f"{label:<16}{text}")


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
        "Shards": f"{len(shards)}, {size(sum(path.stat().st_size for path in shards))}, whole and as the config says",
        "Model": f"{config.layer_types.count(KDA)} KDA and {config.layer_types.count(MLA)} MLA layers, "
        f"width {config.hidden_size:,}{experts}",
        "Tokenizer": vocabulary,
    }


def describe_weights(model: Any) -> dict[str, str]:
    config = model.config.get_text_config()
    stores = [module.experts for module in model.modules() if isinstance(module, LatentMoE)]
    packed = sum(bank.nbytes for store in stores if isinstance(store, PackedExperts) for bank in store.banks.values())
    floats = sum(weight.nbytes for store in stores for weight in store.parameters())
    unpacked = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) - floats
    forms = Counter({str(model.dtype).removeprefix("torch."): unpacked})
    for linear in (module for module in model.modules() if isinstance(module, PackedLinear)):
        forms[linear.format.name] += matrix_of(linear).nbytes
    trunk = forms.total()
    unread = 0 if model.all_tied_weights_keys else model.get_input_embeddings().weight.nbytes
    per_token = trunk - unread + (packed + floats) * config.num_experts_per_token / (config.num_experts or 1)
    free = psutil.virtual_memory().available
    if trunk + packed + floats <= free:
        verdict = "everything stays in memory once it has been read"
    elif per_token <= free:
        verdict = "experts are read from the disk again as they drop out of memory"
    else:
        verdict = "less than one token needs, so each token is read from the disk"
    return {
        "Trunk": "".join(f"{size(count)} of {form}, " for form, count in forms.most_common())
        + "mapped from the shards",
        "Experts": f"{size(packed)} of MXFP4, mapped read-only" if packed else f"{size(floats)} of floats",
        "Vision": f"{size(sum(tensor.nbytes for tensor in model.carried_tensors.values()))}, kept and not run",
        "Read per token": size(per_token),
        "Free memory": f"{size(free)}: {verdict}",
        "Back end": model.backend,
    }
