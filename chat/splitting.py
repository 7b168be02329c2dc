"""How text is split before byte-pair encoding. No token reaches across a split, so all of this decides the ids."""

import functools
import re
from collections.abc import Iterable, Iterator

from tokenizers import Regex, pre_tokenizers

_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"  # A word takes along one space or punctuation mark before it.
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# Letters without a case, and combining marks, belong to both classes. Chinese characters belong to neither.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"

# tiktoken encodes each match of this pattern by itself. The syntax is that of its regex engine, not of Python's `re`.
SPLIT_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        rf"{_WORD_PREFIX}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        rf"{_WORD_PREFIX}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)

# A "run" is a stretch of only whitespace, or of no whitespace. tiktoken overflows its stack on long ones.
# These limits, in characters, are those of the released tokenizer.
_MAX_CHUNK_LENGTH = 400_000
_MAX_RUN_LENGTH = 25_000
_RUN = re.compile(r"\s+|\S+")
_LONG_RUN = re.compile(rf"(?<!\s)\s{{{_MAX_RUN_LENGTH + 1},}}|(?<!\S)\S{{{_MAX_RUN_LENGTH + 1},}}")


@functools.cache
def word_splitter() -> pre_tokenizers.Split:
    """Return a splitter that finds the matches of `SPLIT_PATTERN`, which tiktoken does not report."""
    return pre_tokenizers.Split(Regex(SPLIT_PATTERN), behavior="isolated")


def split_long_text(text: str) -> Iterator[str]:
    """Cut text into pieces that tiktoken can take: first into chunks of a fixed length, then inside each long run."""
    for chunk_start in range(0, len(text), _MAX_CHUNK_LENGTH):
        chunk = text[chunk_start : chunk_start + _MAX_CHUNK_LENGTH]
        piece_start = 0
        for run in _find_long_runs(chunk):
            for cut in range(run.start() + _MAX_RUN_LENGTH, run.end(), _MAX_RUN_LENGTH):
                yield chunk[piece_start:cut]
                piece_start = cut
        yield chunk[piece_start:]


def _find_long_runs(text: str) -> Iterable[re.Match[str]]:
    # A long run fills at least one block of half its length. Looking for that first spares ordinary text the scan.
    block_length = _MAX_RUN_LENGTH // 2
    for start in range(0, len(text) - block_length, block_length):
        if _RUN.fullmatch(text, start, start + block_length):
            return _LONG_RUN.finditer(text)
    return ()


def compile_token_pattern(spellings: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches any of these tokens, and the longest one where several start together.

    The pattern is one group, so its `split` gives text at the even positions and tokens at the odd ones.
    """
    longest_first = sorted(spellings, key=len, reverse=True)
    alternatives = "|".join(re.escape(spelling) for spelling in longest_first)
    return re.compile(f"({alternatives})")
