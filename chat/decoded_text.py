"""Decoded text that remembers its token ids, for when encoding it again would give other ones."""

from itertools import accumulate
from typing import SupportsIndex


class TextWithIds(str):
    """Decoded text that has lost its markup or only spells a control token, so that only its ids parse correctly.

    Pipelines decode a reply, and cut the prompt off its front, before they call `parse_response`. So the ids survive
    `text[start:]`, if the cut falls between two tokens. Every other operation gives a plain string.
    """

    token_ids: list[int]
    token_lengths: list[int]  # These count the bytes that each token adds to the text.

    @classmethod
    def create(cls, text: str, token_ids: list[int], token_lengths: list[int]) -> "TextWithIds":
        """Attach the ids to a text."""
        result = cls(text)
        result.token_ids = token_ids
        result.token_lengths = token_lengths
        return result

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        """Pickle as a plain string, so that stored replies open without this code."""
        return str, (str(self),)

    def __deepcopy__(self, memo: dict[int, object]) -> "TextWithIds":
        return self

    def __getitem__(self, key: SupportsIndex | slice) -> str:
        text = super().__getitem__(key)
        is_suffix = isinstance(key, slice) and key.stop is None and key.step is None
        if not is_suffix:
            return text
        removed_bytes = len(self.encode()) - len(text.encode())
        token_starts = [0, *accumulate(self.token_lengths)]
        if removed_bytes not in token_starts:
            return text
        first_kept = token_starts.index(removed_bytes)
        return self.create(text, self.token_ids[first_kept:], self.token_lengths[first_kept:])
