"""Endless, seeded streams of training batches."""

from collections.abc import Iterator
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..tokenization_kimi import TikTokenTokenizer
from . import corpus, stories
from .chats import ChatWriter

IGNORED = -100
TEXT_ROWS, TEXT_LENGTH = 5, 256
CHAT_TOKENS = 1500
LONGEST_CHAT = 1000
STORY_SHARE = 0.04


class Batch(NamedTuple):
    input_ids: Tensor
    labels: Tensor


def text_batches(tokenizer: TikTokenTokenizer, texts: list[str], seed: int, drills: int = 0) -> Iterator[Batch]:
    """Windows of the books. Each of the first `drills` batches gives one row to a copying drill."""
    rng = Random(seed)
    books = [tokenizer.encode(text) for text in texts]
    weights = [len(ids) * readings for ids, readings in zip(books, corpus.BOOKS.values(), strict=True)]

    def row() -> list[int]:
        if rng.random() < STORY_SHARE:
            told = (stories.story(rng, rng.choice(stories.ANIMALS)) for _ in range(5))
            return tokenizer.encode("\n\n".join(told))[:TEXT_LENGTH]
        [ids] = rng.choices(books, weights)
        start = rng.randrange(len(ids) - TEXT_LENGTH)
        return ids[start : start + TEXT_LENGTH]

    for _ in range(drills):
        ids = torch.tensor([drill(rng, books), *(row() for _ in range(TEXT_ROWS - 1))])
        yield Batch(ids, ids)
    while True:
        ids = torch.tensor([row() for _ in range(TEXT_ROWS)])
        yield Batch(ids, ids)


def drill(rng: Random, books: list[list[int]]) -> list[int]:
    """Runs of unrelated tokens, each of which comes back. Early on, they teach attention to copy."""
    ids: list[int] = []
    while len(ids) < TEXT_LENGTH:
        runs = [rng.choices(rng.choice(books), k=rng.randint(4, 14)) for _ in range(3)]
        ids += [token for run in runs + rng.choices(runs, k=6) for token in run]
    return ids[:TEXT_LENGTH]


def encoded_chat(tokenizer: TikTokenTokenizer, writer: ChatWriter) -> Batch:
    """One chat, labelled only where the assistant writes."""
    chat = writer.chat()
    encoding = tokenizer.apply_chat_template(chat.messages, return_assistant_tokens_mask=True, **chat.options)
    ids, written = (torch.tensor(encoding[key][:LONGEST_CHAT]) for key in ("input_ids", "assistant_masks"))
    return Batch(ids, ids.masked_fill(written == 0, IGNORED))


def chat_batches(tokenizer: TikTokenTokenizer, writer: ChatWriter) -> Iterator[Batch]:
    """Chats of like length share a batch. The little padding is on the right, where a causal model needs no mask."""
    while True:
        groups: list[list[Batch]] = [[]]
        for chat in sorted((encoded_chat(tokenizer, writer) for _ in range(200)), key=lambda chat: len(chat.labels)):
            if (len(groups[-1]) + 1) * len(chat.labels) > CHAT_TOKENS:
                groups.append([])
            groups[-1].append(chat)
        writer.rng.shuffle(groups)
        for group in groups:
            ids = pad_sequence([chat.input_ids for chat in group], True, tokenizer.pad_token_id)
            yield Batch(ids, pad_sequence([chat.labels for chat in group], True, IGNORED))
