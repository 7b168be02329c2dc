"""Learns a small byte-level BPE vocabulary, and writes it in the file formats of the released tokenizer.

A piece is a match of the tokenizer's split pattern, which is roughly a word. No token crosses the end of a piece.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from itertools import pairwise
from pathlib import Path

import regex

from ..chat.chat_format import CLOSE, OPEN, SEP
from ..chat.splitting import SPLIT_PATTERN
from ..chat.vocabulary import CONTROL_TOKEN_NAMES, VOCAB_FILE, write_ranks
from ..tokenization_kimi import TikTokenTokenizer
from .chats import ChatWriter

Pair = tuple[bytes, bytes]
TokenFilter = Callable[[bytes], bool]

NUM_BPE_TOKENS = 2304
NUM_SAMPLE_CHATS = 1500
MIN_COMMON_WORD_COUNT = 250
BYTE_TOKENS = [bytes([value]) for value in range(256)]
# These control tokens give a message its structure. They are not marked as special, so decoding never skips them.
STRUCTURE_TOKENS = (OPEN, CLOSE, SEP)
NAMED_SPECIAL_TOKENS = {"bos_token": "[BOS]", "eos_token": "[EOS]", "unk_token": "[UNK]", "pad_token": "[PAD]"}
CONTROL_TOKEN_PATTERN = r"<\|\w+\|>"


def count_pieces(texts: Iterable[str]) -> Counter[bytes]:
    pattern = regex.compile(SPLIT_PATTERN, regex.V1)
    return Counter(piece.encode() for text in texts for piece in pattern.findall(text))


def copy_friendly_filter(common_words: set[bytes]) -> TokenFilter:
    """Return the test of which tokens may exist.

    A tiny model copies well only if a name or a number has the same tokens wherever it stands. So digits stay single,
    and a space joins a capitalised word only if that is one of `common_words`. Other scripts than ASCII stay bytes,
    which also exercises streamed decoding.
    """

    def is_allowed(token: bytes) -> bool:
        if token.startswith(b" ") and token[1:2].isupper():
            return token in common_words
        return token.isascii() and not token.isdigit()

    return is_allowed


def merge_pair(tokens: list[bytes], pair: Pair) -> list[bytes]:
    """Return the tokens with each occurrence of the pair joined into one, from left to right."""
    merged: list[bytes] = []
    for token in tokens:
        if merged and (merged[-1], token) == pair:
            merged[-1] += token
        else:
            merged.append(token)
    return merged


def learn_bpe(piece_counts: Counter[bytes], vocab_size: int, is_allowed: TokenFilter) -> list[bytes]:
    """Return the tokens in order of rank: every byte, and then the most frequent allowed pair, again and again."""
    piece_tokens = {piece: [BYTE_TOKENS[value] for value in piece] for piece in piece_counts}
    pair_counts: Counter[Pair] = Counter()
    pieces_with_pair: defaultdict[Pair, set[bytes]] = defaultdict(set)

    def count_pairs(piece: bytes, sign: int) -> None:
        """Add a piece's pairs to the counts or, with a sign of -1, take them out."""
        for pair in pairwise(piece_tokens[piece]):
            if is_allowed(b"".join(pair)):
                pair_counts[pair] += sign * piece_counts[piece]
                pieces_with_pair[pair].add(piece)

    for piece in piece_counts:
        count_pairs(piece, sign=1)
    vocabulary = dict.fromkeys(BYTE_TOKENS)  # This is an ordered set, because two pairs may join into the same token.
    while len(vocabulary) < vocab_size:
        # Of equally frequent pairs, the one whose bytes sort last wins.
        best_count, best_pair = max(zip(pair_counts.values(), pair_counts, strict=True), default=(0, (b"", b"")))
        if not best_count:
            raise ValueError(f"the text gives only {len(vocabulary)} of {vocab_size} tokens")
        vocabulary[b"".join(best_pair)] = None
        for piece in list(pieces_with_pair[best_pair]):
            count_pairs(piece, sign=-1)
            piece_tokens[piece] = merge_pair(piece_tokens[piece], best_pair)
            count_pairs(piece, sign=1)
    return list(vocabulary)


def write_tokenizer(folder: Path, tokens: list[bytes]) -> None:
    """Write tiktoken.model, and tokenizer_config.json with the control tokens, whose ids follow those of `tokens`."""
    folder.mkdir(parents=True, exist_ok=True)
    write_ranks(folder / VOCAB_FILE, {token: rank for rank, token in enumerate(tokens)})

    control_tokens = {
        len(tokens) + offset: {"content": name, "normalized": False, "special": name not in STRUCTURE_TOKENS}
        for offset, name in sorted(CONTROL_TOKEN_NAMES.items())
    }
    not_additional = {*STRUCTURE_TOKENS, *NAMED_SPECIAL_TOKENS.values()}
    config = NAMED_SPECIAL_TOKENS | {
        "tokenizer_class": "TikTokenTokenizer",
        "clean_up_tokenization_spaces": False,
        "added_tokens_decoder": control_tokens,
        "additional_special_tokens": [name for name in CONTROL_TOKEN_NAMES.values() if name not in not_additional],
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")


def build_tokenizer(folder: Path, texts: list[str], writer: ChatWriter) -> TikTokenTokenizer:
    """Learn a tokenizer and write it to `folder`.

    It learns from rendered chats as well as from the books, so that the chat format's fixed texts take few tokens.
    """
    write_tokenizer(folder, BYTE_TOKENS)  # Bytes alone are enough to render a chat.
    byte_tokenizer = TikTokenTokenizer.from_pretrained(folder)
    chats = [writer.chat() for _ in range(NUM_SAMPLE_CHATS)]
    rendered = [byte_tokenizer.apply_chat_template(chat.messages, tokenize=False, **chat.options) for chat in chats]
    chat_texts = regex.split(CONTROL_TOKEN_PATTERN, "".join(rendered))

    piece_counts = count_pieces([*texts, *chat_texts])
    common_words = {piece for piece, count in piece_counts.items() if count >= MIN_COMMON_WORD_COUNT}
    tokens = learn_bpe(piece_counts, NUM_BPE_TOKENS, copy_friendly_filter(common_words))
    write_tokenizer(folder, tokens)
    return TikTokenTokenizer.from_pretrained(folder)
