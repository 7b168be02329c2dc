"""Reading a file of chats for training. Whatever it holds is either honoured, or refused with its line."""

import itertools
import json
from collections.abc import Collection, Sequence
from os import PathLike

from transformers import PreTrainedTokenizerBase

from .chat_forms import Chat, read_chat
from .fields import Fields
from .loss import IGNORE_INDEX
from .records import RecordReader

EncodedChat = dict[str, list[int]]  # It has `input_ids` and `labels`.


def read_chats(
    path: str | PathLike[str],
    tokenizer: PreTrainedTokenizerBase,
    max_length: int | None = None,
    *,
    ignore_keys: Collection[str] = (),
    think_tags: bool = True,
) -> list[EncodedChat]:
    """Return `input_ids` and `labels` for each record of a JSONL file or a JSON array.

    A record holds `messages`, or has the form of ShareGPT, of Alpaca, or of a prompt and its completion. Only the
    assistant's turns get labels. A bad record is a ValueError that gives the line on which it starts.

    Args:
        max_length: A chat with more tokens is an error.
        ignore_keys: These keys of records and messages are left out, whatever they hold.
        think_tags: Whether a `<think>` element at the start of a reply is its reasoning, or else only text.
    """
    ignore_keys = {ignore_keys} if isinstance(ignore_keys, str) else set(ignore_keys)
    reader = RecordReader(path)
    chats = []
    try:
        for record in reader:
            chat = read_chat(Fields(record, "a record", ignore_keys), think_tags)
            chats.append(encode_chat(chat, tokenizer, max_length))
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{path}, line {reader.line}: {error}") from None
    if not chats:
        raise ValueError(f"{path} holds no chats")
    return chats


def encode_chat(chat: Chat, tokenizer: PreTrainedTokenizerBase, max_length: int | None) -> EncodedChat:
    messages = [{key: value for key, value in turn.message.items() if value not in (None, [])} for turn in chat.turns]
    check_characters([messages, chat.options])
    encoding = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True, **chat.options)
    input_ids = encoding["input_ids"]
    if max_length is not None and len(input_ids) > max_length:
        raise ValueError(f"the chat has {len(input_ids):,} tokens, and the limit is {max_length:,}")

    are_trained = [turn.is_trained for turn in chat.turns if turn.message["role"] == "assistant"]
    spans = find_spans(encoding["assistant_masks"])
    if len(spans) != len(are_trained):
        raise ValueError(f"the chat has {len(are_trained)} assistant turns, but the tokenizer marks {len(spans)}")
    labels = [IGNORE_INDEX] * len(input_ids)
    for span in itertools.compress(spans, are_trained):
        labels[span] = input_ids[span]
    return {"input_ids": input_ids, "labels": labels}


def check_characters(value: object) -> None:
    """Refuse half of a character, as in an emoji's escapes that were cut apart. The tokenizer would replace it."""
    text = json.dumps(value, ensure_ascii=False)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{text[error.start]!a} is only half of a character") from None


def find_spans(mask: Sequence[int]) -> list[slice]:
    """Return the runs of ones in a mask. Each turn is one, since the tokens that open a turn are not the model's."""
    borders = [position for position, (left, right) in enumerate(itertools.pairwise([0, *mask, 0])) if left != right]
    return [slice(start, stop) for start, stop in zip(borders[::2], borders[1::2], strict=True)]
