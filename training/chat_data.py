"""Reading a JSONL file of chats for training."""

import json
from os import PathLike
from typing import Any

IGNORED = -100


def read_chats(path: str | PathLike[str], tokenizer: Any, max_length: int | None = None) -> list[dict[str, list[int]]]:
    """`input_ids` and `labels` for each line `{"messages": [...]}`, with labels on the assistant's turns only.

    A line may also have `tools` and `chat_template_kwargs`. Any bad line is an error that gives its number.
    """
    rows = []
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            try:
                rows += [encode_line(line, tokenizer, max_length)] if line.strip() else []
            except UnicodeError:
                raise ValueError(f"{path}, line {number}: this is not UTF-8. Save the file as UTF-8") from None
            except json.JSONDecodeError as error:
                raise ValueError(f"{path}, line {number}: not JSON. {error.msg} at column {error.pos + 1}") from None
            except (ValueError, TypeError) as error:
                raise ValueError(f"{path}, line {number}: {error}") from None
    if not rows:
        raise ValueError(f"{path} holds no chats")
    return rows


def encode_line(line: str, tokenizer: Any, max_length: int | None) -> dict[str, list[int]]:
    record = json.loads(line.encode().decode().removeprefix("\ufeff"))  # files that were joined keep their marks
    messages = record.get("messages") if isinstance(record, dict) else None
    if not (isinstance(messages, list) and messages and all(isinstance(message, dict) for message in messages)):
        raise ValueError('expected an object such as {"messages": [{"role": "user", "content": "..."}, ...]}')
    for index, message in enumerate(messages, 1):
        if message.get("content") is None and not message.keys() & {"tool_calls", "tools"}:
            raise ValueError(f'message {index} has no "content"')
    options = {"tools": record.get("tools"), **(record.get("chat_template_kwargs") or {})}
    chat = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True, **options)
    ids, marks = chat["input_ids"], chat["assistant_masks"]
    if max_length is not None and len(ids) > max_length:
        raise ValueError(f"the chat has {len(ids):,} tokens, and the limit is {max_length:,}")
    if not any(marks):
        raise ValueError("the chat has no assistant turn to learn from")
    return {"input_ids": ids, "labels": [token if mark else IGNORED for token, mark in zip(ids, marks, strict=True)]}
