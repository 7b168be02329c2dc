"""Reading a JSONL file of chats for training."""

import json
from os import PathLike
from typing import Any

from transformers import PreTrainedTokenizerBase

from .loss import IGNORE_INDEX

BYTE_ORDER_MARK = "\ufeff"

EncodedChat = dict[str, list[int]]  # It has `input_ids` and `labels`.


def read_chats(
    path: str | PathLike[str], tokenizer: PreTrainedTokenizerBase, max_length: int | None = None
) -> list[EncodedChat]:
    """Return `input_ids` and `labels` for each line `{"messages": [...]}`, with labels on the assistant's turns only.

    A line may also have `tools` and `chat_template_kwargs`. A bad line is a ValueError that gives its number.
    """
    chats = []
    # Bytes that are not UTF-8 are let through as surrogates, so that the error can name their line.
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(file, start=1):
            if not line.strip():
                continue
            try:
                chats.append(encode_chat(parse_line(line), tokenizer, max_length))
            except UnicodeError:
                raise ValueError(f"{path}, line {number}: this is not UTF-8. Save the file as UTF-8") from None
            except json.JSONDecodeError as error:
                raise ValueError(f"{path}, line {number}: not JSON. {error.msg} at column {error.pos + 1}") from None
            except (ValueError, TypeError) as error:
                raise ValueError(f"{path}, line {number}: {error}") from None
    if not chats:
        raise ValueError(f"{path} holds no chats")
    return chats


def parse_line(line: str) -> dict[str, Any]:
    """Return a line's JSON object, after checking that it has well-formed messages."""
    line.encode()  # This raises a UnicodeError for a surrogate.
    # If several files were concatenated, each may have left its byte order mark at the start of a line.
    record = json.loads(line.removeprefix(BYTE_ORDER_MARK))
    messages = record.get("messages") if isinstance(record, dict) else None
    if not isinstance(messages, list) or not messages or not all(isinstance(message, dict) for message in messages):
        raise ValueError('expected an object such as {"messages": [{"role": "user", "content": "..."}, ...]}')
    for number, message in enumerate(messages, start=1):
        if message.get("content") is None and "tool_calls" not in message and "tools" not in message:
            raise ValueError(f'message {number} has no "content"')
    return record


def encode_chat(record: dict[str, Any], tokenizer: PreTrainedTokenizerBase, max_length: int | None) -> EncodedChat:
    template_kwargs = record.get("chat_template_kwargs") or {}
    options = {"tools": record.get("tools"), **template_kwargs}
    encoding = tokenizer.apply_chat_template(record["messages"], return_assistant_tokens_mask=True, **options)
    input_ids = encoding["input_ids"]
    assistant_mask = encoding["assistant_masks"]
    if max_length is not None and len(input_ids) > max_length:
        raise ValueError(f"the chat has {len(input_ids):,} tokens, and the limit is {max_length:,}")
    if not any(assistant_mask):
        raise ValueError("the chat has no assistant turn to learn from")
    labels = [
        token_id if is_assistant else IGNORE_INDEX
        for token_id, is_assistant in zip(input_ids, assistant_mask, strict=True)
    ]
    return {"input_ids": input_ids, "labels": labels}
