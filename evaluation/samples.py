"""Reading a file of plain text or of chats as *samples*, each of which a model sees by itself."""

from os import PathLike
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from ..chat.settings_files import read_text
from ..training.chat_data import read_chats

Sample = dict[str, list[int]]  # It has `input_ids` and `labels`, as `read_chats` gives them.

CHAT_SUFFIXES = (".json", ".jsonl", ".ndjson")


def holds_chats(path: str | PathLike[str]) -> bool:
    return Path(path).suffix.lower() in CHAT_SUFFIXES


def read_samples(path: str | PathLike[str], tokenizer: PreTrainedTokenizerBase, context: int = 2048) -> list[Sample]:
    """Return `input_ids` and `labels` for each piece of up to `context` tokens of a file.

    A file named `.json`, `.jsonl` or `.ndjson` holds chats, as `read_chats` takes them, and only the assistant's turns
    get labels. Any other is plain text in UTF-8, in which the names of control tokens are only text.
    """
    if context < 2:
        raise ValueError(f"context is {context}, and must be at least 2 tokens")
    path = Path(path).expanduser()
    documents = read_chats(path, tokenizer) if holds_chats(path) else [read_plain_text(path, tokenizer)]
    return [
        {key: values[start : start + context] for key, values in document.items()}
        for document in documents
        for start in range(0, len(document["input_ids"]), context)
    ]


def read_plain_text(path: Path, tokenizer: PreTrainedTokenizerBase) -> Sample:
    text = read_text(path)
    if "\0" in text:
        raise ValueError(f"{path} holds zero bytes, as UTF-16 and binary files do. Save it as text in UTF-8")
    if not text.strip():
        raise ValueError(f"{path} holds no text")
    token_ids = tokenizer.encode(text, allow_special_tokens=False)
    return {"input_ids": token_ids, "labels": token_ids}
