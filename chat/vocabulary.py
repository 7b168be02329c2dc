"""The vocabulary: the file `tiktoken.model`, the control tokens that follow it, and the spelling of token strings.

Each line of the file holds a token's bytes in base64, a space, and its rank. The rank is both the token's id and its
priority in byte-pair encoding (BPE).
"""

import base64
from collections.abc import Mapping
from pathlib import Path

from transformers import AddedToken

from .chat_format import CLOSE, END_OF_MESSAGE, OPEN, SEP

VOCAB_FILE = "tiktoken.model"

NUM_CONTROL_TOKENS = 256
# The released names, by offset from the first control token. Names in tokenizer_config.json take precedence.
CONTROL_TOKEN_NAMES = {
    0: "[BOS]",
    1: "[EOS]",
    2: END_OF_MESSAGE,
    3: OPEN,
    4: CLOSE,
    5: SEP,
    6: "[start_header_id]",
    7: "[end_header_id]",
    18: "<|media_begin|>",
    19: "<|media_content|>",
    20: "<|media_end|>",
    21: "<|media_pad|>",
    9: "[EOT]",
    65: "<osagent_mode>",
    254: "[UNK]",
    255: "[PAD]",
}

# Token strings use GPT-2's alphabet: visible Latin-1 bytes stand for themselves, and the others for U+0100 onwards.
_INVISIBLE_BYTES = [byte for byte in range(256) if chr(byte) == " " or not chr(byte).isprintable()]
_LETTER_OF_BYTE = [chr(256 + _INVISIBLE_BYTES.index(byte) if byte in _INVISIBLE_BYTES else byte) for byte in range(256)]
_BYTE_OF_LETTER = {letter: byte for byte, letter in enumerate(_LETTER_OF_BYTE)}


def bytes_to_token_string(token: bytes) -> str:
    return token.decode("latin-1").translate(_LETTER_OF_BYTE)


def token_string_to_bytes(token: str) -> bytes:
    """Undo `bytes_to_token_string`. A character outside the alphabet is a KeyError."""
    return bytes(_BYTE_OF_LETTER[letter] for letter in token)


def read_ranks(path: Path) -> dict[bytes, int]:
    """Read and check a vocabulary file, and return each token's rank, in the order of the ranks.

    Every failure is a ValueError, because transformers replaces the message of an OSError. tiktoken's own reader is
    not used, because it caches files by their path.
    """
    try:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    except OSError as error:
        raise ValueError(f"cannot read the vocabulary {path}: {error.strerror}") from error

    ranks: dict[bytes, int] = {}
    for line_number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            encoded_token, rank = line.split()
            token = base64.b64decode(encoded_token, validate=True)
            is_valid = int(rank) == len(ranks) and token not in ranks
        except ValueError:
            is_valid = False
        if not is_valid:
            expected = f"a new token in base64 and the rank {len(ranks)}"
            raise ValueError(f"{path}, line {line_number}: expected {expected}, found {line[:60]!r}")
        ranks[token] = len(ranks)

    for byte in range(256):
        if bytes([byte]) not in ranks:
            raise ValueError(f"{path} ends after {len(ranks)} tokens, with none for the byte {byte:#04x}")
    return ranks


def write_ranks(path: Path, ranks: Mapping[bytes, int]) -> None:
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())
    path.write_bytes(b"".join(lines))


def build_control_tokens(declared: Mapping[int, AddedToken], num_ranks: int, path: Path) -> dict[int, AddedToken]:
    """Return all the control tokens by id, for the vocabulary at `path`, which has `num_ranks` tokens.

    A control token is the one that tokenizer_config.json has `declared` for its id. Failing that it has its released
    name, unless the config gave that name to another id, and failing that it is a reserved token.
    """
    control_ids = range(num_ranks, num_ranks + NUM_CONTROL_TOKENS)
    for token_id, token in declared.items():
        if token_id not in control_ids and token.content in CONTROL_TOKEN_NAMES.values():
            raise ValueError(
                f"{path} ends after {num_ranks} tokens, but tokenizer_config.json has {token.content} at id "
                f"{token_id}: the file is cut short, or belongs to another model"
            )

    declared_names = {token.content for token_id, token in declared.items() if token_id in control_ids}
    tokens = {}
    for offset, token_id in enumerate(control_ids):
        name = CONTROL_TOKEN_NAMES.get(offset)
        if token_id in declared:
            tokens[token_id] = declared[token_id]
        elif name is not None and name not in declared_names:
            # The chat format's markup is not "special" in the release. Decoding rewrites it, and does not just drop it.
            tokens[token_id] = AddedToken(name, normalized=False, special=name not in (OPEN, CLOSE, SEP))
        else:
            tokens[token_id] = AddedToken(f"<|reserved_token_{token_id}|>", normalized=False, special=False)
    return tokens
