"""Endless, seeded streams of training batches, from the books and from generated chats."""

import itertools
from collections.abc import Iterator
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..tokenization_kimi import TikTokenTokenizer
from ..training.loss import IGNORE_INDEX
from . import corpus, stories
from .chats import ChatWriter

TEXT_ROWS = 5
TEXT_LENGTH = 256
STORY_SHARE = 0.04  # This share of the text rows holds generated stories, in place of a window of a book.
STORIES_PER_ROW = 5  # This many are always enough to fill a row.

MAX_CHAT_LENGTH = 1000
MAX_CHAT_BATCH_TOKENS = 1500  # Padding counts too.
CHATS_SORTED_TOGETHER = 200


class Batch(NamedTuple):
    """Token ids and their labels, both `[rows, tokens]`. The model shifts the labels itself."""

    input_ids: Tensor
    labels: Tensor


class EncodedChat(NamedTuple):
    """One chat's token ids and labels, both `[tokens]`."""

    input_ids: Tensor
    labels: Tensor


def text_batches(tokenizer: TikTokenTokenizer, texts: list[str], seed: int, drill_steps: int = 0) -> Iterator[Batch]:
    """Yield batches of plain text. In each of the first `drill_steps`, one row is a copying drill."""
    rng = Random(seed)
    books = [tokenizer.encode(text) for text in texts]
    book_weights = [len(book) * readings for book, readings in zip(books, corpus.BOOKS.values(), strict=True)]

    def text_row() -> list[int]:
        if rng.random() < STORY_SHARE:
            story_texts = [stories.story(rng, rng.choice(stories.ANIMALS)) for _ in range(STORIES_PER_ROW)]
            return tokenizer.encode("\n\n".join(story_texts))[:TEXT_LENGTH]
        [book] = rng.choices(books, book_weights)
        start = rng.randrange(len(book) - TEXT_LENGTH)
        return book[start : start + TEXT_LENGTH]

    for step in itertools.count():
        rows = [copying_drill(rng, books)] if step < drill_steps else []
        while len(rows) < TEXT_ROWS:
            rows.append(text_row())
        input_ids = torch.tensor(rows)
        yield Batch(input_ids, labels=input_ids)


def copying_drill(rng: Random, books: list[list[int]]) -> list[int]:
    """Return a row of runs of unrelated tokens that come back. Early in training, this teaches attention to copy."""
    token_ids: list[int] = []
    while len(token_ids) < TEXT_LENGTH:
        runs = [rng.choices(rng.choice(books), k=rng.randint(4, 14)) for _ in range(3)]
        repeats = rng.choices(runs, k=6)
        for run in runs + repeats:
            token_ids += run
    return token_ids[:TEXT_LENGTH]


def chat_batches(tokenizer: TikTokenTokenizer, writer: ChatWriter) -> Iterator[Batch]:
    """Yield batches of chats. The little padding is on the right, where a causal model needs no mask."""
    while True:
        chats = [draw_encoded_chat(tokenizer, writer) for _ in range(CHATS_SORTED_TOGETHER)]
        groups = group_by_length(chats)
        writer.rng.shuffle(groups)
        for group in groups:
            id_rows = [chat.input_ids for chat in group]
            label_rows = [chat.labels for chat in group]
            yield Batch(
                input_ids=pad_sequence(id_rows, batch_first=True, padding_value=tokenizer.pad_token_id),
                labels=pad_sequence(label_rows, batch_first=True, padding_value=IGNORE_INDEX),
            )


def draw_encoded_chat(tokenizer: TikTokenTokenizer, writer: ChatWriter) -> EncodedChat:
    """Encode the writer's next chat, with labels only where the assistant writes."""
    chat = writer.chat()
    encoding = tokenizer.apply_chat_template(chat.messages, return_assistant_tokens_mask=True, **chat.options)
    input_ids = torch.tensor(encoding["input_ids"][:MAX_CHAT_LENGTH])
    assistant_mask = torch.tensor(encoding["assistant_masks"][:MAX_CHAT_LENGTH])
    return EncodedChat(input_ids, labels=input_ids.masked_fill(assistant_mask == 0, IGNORE_INDEX))


def group_by_length(chats: list[EncodedChat]) -> list[list[EncodedChat]]:
    """Put chats of similar length together, in groups that each fit a batch once they are padded."""
    groups: list[list[EncodedChat]] = [[]]
    for chat in sorted(chats, key=lambda chat: len(chat.input_ids)):
        padded_tokens = (len(groups[-1]) + 1) * len(chat.input_ids)
        if padded_tokens > MAX_CHAT_BATCH_TOKENS:
            groups.append([])
        groups[-1].append(chat)
    return groups
