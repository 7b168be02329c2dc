"""Turning one text into tiktoken's ids, and finding where in the text each of them came from."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import tiktoken

from .splitting import split_long_text, word_splitter
from .vocabulary import bytes_to_token_string

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # In UTF-8, every other byte starts a character.
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")
_SURROGATE = re.compile("[\ud800-\udfff]")


class LocatedToken(NamedTuple):
    """A token with its place in a text. Tokens that share a character's bytes each cover the whole character."""

    token_id: int
    spelling: str
    offsets: tuple[int, int]
    word_id: int  # A word is an added token, or one match of the split pattern.

    def overlaps(self, spans: Iterable[tuple[int, int]]) -> bool:
        start, end = self.offsets
        return any(left < end and start < right for left, right in spans)


@dataclass(frozen=True)
class TextEncoder:
    """Encodes texts with one choice of added tokens.

    Attributes:
        model: The BPE of the ordinary tokens.
        added_ids: The id of every added token, by its spelling.
        added_pattern: Finds the added tokens that become their ids. It is None if all stay text.
    """

    model: tiktoken.Encoding
    added_ids: Mapping[str, int]
    added_pattern: re.Pattern[str] | None

    def encode(self, text: str) -> list[int]:
        token_ids: list[int] = []
        for part, is_added in self._split(text):
            if is_added:
                token_ids.append(self.added_ids[part])
            else:
                token_ids += self.model.encode_ordinary(part)
        return token_ids

    def locate(self, text: str) -> list[LocatedToken]:
        """Return the tokens that `encode` gives, each with its place."""
        tokens: list[LocatedToken] = []
        start = 0
        for part, is_added in self._split(text):
            word_id = tokens[-1].word_id + 1 if tokens else 0
            if is_added:
                tokens.append(LocatedToken(self.added_ids[part], part, (start, start + len(part)), word_id))
            else:
                tokens += self._locate_ordinary(part, start, word_id)
            start += len(part)
        return tokens

    def locate_words(self, words: Sequence[str]) -> list[LocatedToken]:
        """Locate the tokens of a text that the caller has split. Their offsets count from the start of their word."""
        return [token._replace(word_id=word_id) for word_id, word in enumerate(words) for token in self.locate(word)]

    def _split(self, text: str) -> Iterator[tuple[str, bool]]:
        """Yield the parts that are encoded alone, and whether each is an added token."""
        for piece in split_long_text(text):
            parts = [piece] if self.added_pattern is None else self.added_pattern.split(piece)
            for position, part in enumerate(parts):
                yield part, position % 2 == 1  # `split` puts the pattern's matches at the odd positions.

    def _locate_ordinary(self, part: str, part_start: int, first_word_id: int) -> Iterator[LocatedToken]:
        # tiktoken reads a pair of surrogates as one character of four bytes, and a lone one as U+FFFD. This text has
        # as many characters as the caller's, and as many bytes as tiktoken's.
        measured = _SURROGATE.sub("\ufffd", _SURROGATE_PAIR.sub("¤¤", part))
        measured_bytes = measured.encode()
        word_starts = [start for _, (start, _) in word_splitter().pre_tokenize_str(measured)]

        num_bytes = 0
        end = 0
        for token_id in self.model.encode_ordinary(part):
            token = self.model.decode_single_token_bytes(token_id)
            covered = measured_bytes[num_bytes : num_bytes + len(token)]
            num_bytes += len(token)
            start = end - 1 if covered[0] in _CONTINUATION_BYTES else end
            end += len(covered.translate(None, delete=_CONTINUATION_BYTES))
            word_id = first_word_id + bisect_right(word_starts, start) - 1
            yield LocatedToken(token_id, bytes_to_token_string(token), (part_start + start, part_start + end), word_id)
