"""Learn a small byte-level BPE vocabulary, and write it in the files of the released tokenizer."""

import base64
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from itertools import pairwise
from pathlib import Path

import regex

from ..chat.chat_format import CLOSE, OPEN, SEP
from ..tokenization_kimi import CONTROL_NAMES, SPLIT_PATTERN, TikTokenTokenizer
from .chats import ChatWriter

Pair = tuple[bytes, bytes]

RANKS = 2304
COMMON_WORD = 250  # occurrences
BYTES = [bytes([value]) for value in range(256)]
STRUCTURAL = (OPEN, CLOSE, SEP)
ROLES = {"bos_token": "[BOS]", "eos_token": "[EOS]", "unk_token": "[UNK]", "pad_token": "[PAD]"}


def count_pieces(texts: Iterable[str]) -> Counter[bytes]:
    """How often each piece of the split pattern occurs. Merges never cross a piece."""
    pattern = regex.compile(SPLIT_PATTERN, regex.V1)
    return Counter(piece.encode() for text in texts for piece in pattern.findall(text))


def copy_friendly(common: set[bytes]) -> Callable[[bytes], bool]:
    """Which tokens may exist, given the words that are common enough to keep their leading space.

    A tiny model copies well only if a name or a number has the same tokens wherever it stands. So digits stay
    single, and a space does not join a name. Other scripts stay bytes, which also exercises streamed decoding.
    """

    def allowed(token: bytes) -> bool:
        if token.startswith(b" ") and token[1:2].isupper():
            return token in common
        return token.isascii() and not token.isdigit()

    return allowed


def merged(parts: list[bytes], pair: Pair) -> list[bytes]:
    result: list[bytes] = []
    for part in parts:
        if result and (result[-1], part) == pair:
            result[-1] += part
        else:
            result.append(part)
    return result


def learn(pieces: Counter[bytes], size: int, allowed: Callable[[bytes], bool]) -> list[bytes]:
    """The tokens in order of rank: every byte, then the most frequent allowed pair, again and again."""
    parts = {piece: [BYTES[value] for value in piece] for piece in pieces}
    counts: Counter[Pair] = Counter()
    holders: defaultdict[Pair, set[bytes]] = defaultdict(set)

    def tally(piece: bytes, sign: int) -> None:
        for pair in pairwise(parts[piece]):
            if allowed(b"".join(pair)):
                counts[pair] += sign * pieces[piece]
                holders[pair].add(piece)

    for piece in pieces:
        tally(piece, 1)
    tokens = dict.fromkeys(BYTES)
    while len(tokens) < size:
        count, best = max(zip(counts.values(), counts, strict=True), default=(0, (b"", b"")))
        if not count:
            raise ValueError(f"the text gives only {len(tokens)} of {size} tokens")
        tokens[b"".join(best)] = None
        for piece in list(holders[best]):
            tally(piece, -1)
            parts[piece] = merged(parts[piece], best)
            tally(piece, 1)
    return list(tokens)


def write(folder: Path, tokens: list[bytes]) -> None:
    """Write tiktoken.model and tokenizer_config.json."""
    folder.mkdir(parents=True, exist_ok=True)
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    settings = ROLES | {
        "tokenizer_class": "TikTokenTokenizer",
        "clean_up_tokenization_spaces": False,
        "added_tokens_decoder": {
            len(tokens) + offset: {"content": name, "normalized": False, "special": name not in STRUCTURAL}
            for offset, name in sorted(CONTROL_NAMES.items())
        },
        "additional_special_tokens": [
            name for name in CONTROL_NAMES.values() if name not in (*STRUCTURAL, *ROLES.values())
        ],
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")


def build(folder: Path, texts: list[str], writer: ChatWriter) -> TikTokenTokenizer:
    """Learn from the books and from rendered chats, so that the format's fixed notes take few tokens."""
    write(folder, BYTES)  # enough to render a chat
    render = TikTokenTokenizer.from_pretrained(folder).apply_chat_template
    rendered = "".join(
        render(chat.messages, tokenize=False, **chat.options) for chat in (writer.chat() for _ in range(1500))
    )
    pieces = count_pieces([*texts, *regex.split(r"<\|\w+\|>", rendered)])
    common = {piece for piece, count in pieces.items() if count >= COMMON_WORD}
    write(folder, learn(pieces, RANKS, copy_friendly(common)))
    return TikTokenTokenizer.from_pretrained(folder)
