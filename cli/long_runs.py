"""What `prune` and `compare` share: reading the user's file, and loading a model for large batches of it."""

import sys
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from ..chat.vocabulary import VOCAB_FILE
from ..evaluation.batches import count_tokens
from ..evaluation.samples import Sample, holds_chats, read_samples
from ..tokenization_kimi import TikTokenTokenizer
from .download import Download
from .source import load_model


def load_tokenizer(folder: Path) -> TikTokenTokenizer:
    if not (folder / VOCAB_FILE).exists():
        raise FileNotFoundError(f"{folder} has no tokenizer to read the text with: there is no {VOCAB_FILE}")
    return TikTokenTokenizer.from_pretrained(folder)


def read_and_describe(path: str, tokenizer: TikTokenTokenizer, context: int) -> list[Sample]:
    """Read a file, and say what it was taken for, since only its name decides that."""
    samples = read_samples(path, tokenizer, context)
    kind = "chats" if holds_chats(path) else "plain text"
    print(f"kimi-k3: read {count_tokens(samples):,} tokens of {kind} from {path}", file=sys.stderr)
    return samples


def load_for_batches(folder: Path, device: str, **options: Any) -> PreTrainedModel:
    """Load a model. On the CPU its weights stay on disk, since memory saves more reading if it holds a larger batch."""
    return load_model(folder, device_map={"": "disk"} if device == "cpu" else device, **options)


def try_loading(download: Download, **options: Any) -> None:
    """Raise now if loading would fail, which would otherwise show only after a download, or once OUT is claimed."""
    with download.with_stand_ins() as folder:
        load_for_batches(folder, **options).close()
    torch.cuda.empty_cache()  # The real model is to find the GPUs' memory free.
