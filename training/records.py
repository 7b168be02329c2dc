"""Reading the JSON records of a training file, each with the line on which it starts."""

import json
import re
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

# If several files were concatenated, each may have left its byte order mark between two records.
BLANKS = re.compile("[ \t\n\ufeff]*")


def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, where `json` itself would keep only the last value of a repeated key."""
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members and members[key] != value:
            raise ValueError(f"the key {key!r} comes twice, with different values")
        members[key] = value
    return members


DECODER = json.JSONDecoder(object_pairs_hook=without_duplicates)


def parse_field(text: str, description: str) -> Any:
    """Return the value of a field that holds JSON in a string."""
    try:
        return DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{description} is not JSON: {error}") from None


class RecordReader:
    """Iterates over a file of JSON values, taking an array for its elements. `line` is where the latest one starts.

    Whatever is wrong with the file is a ValueError, and `line` then says where.
    """

    def __init__(self, path: str | PathLike[str]) -> None:
        # Bytes that are not UTF-8 are let through as surrogates, so that the error can name their line.
        self.text = Path(path).read_text(encoding="utf-8", errors="surrogateescape")
        self.position = 0
        self.line = 1
        self.counted_position = 0  # `line` counts the line breaks before this.

    def __iter__(self) -> Iterator[object]:
        try:
            self.text.encode()
        except UnicodeEncodeError as error:
            self.position = error.start
            self.update_line()
            raise ValueError("this is not UTF-8. Save the file as UTF-8") from None
        while self.peek():
            if self.skip("["):
                yield from self.read_elements()
            else:
                yield self.read_value()

    def read_elements(self) -> Iterator[object]:
        while not self.skip("]"):
            yield self.read_value()
            if not self.skip(",") and self.peek() != "]":
                self.update_line()
                raise ValueError("not JSON. The array needs a ',' or its closing ']' here")

    def read_value(self) -> object:
        self.peek()
        self.update_line()
        try:
            value, self.position = DECODER.raw_decode(self.text, self.position)
        except json.JSONDecodeError as error:
            raise ValueError(f"not JSON. {error.msg} (line {error.lineno}, column {error.colno})") from None
        return value

    def peek(self) -> str:
        """Move past any blanks, and return the next character, or "" at the end."""
        blanks = BLANKS.match(self.text, self.position)
        assert blanks is not None
        self.position = blanks.end()
        return self.text[self.position : self.position + 1]

    def skip(self, character: str) -> bool:
        """Move past this character if it comes next, and tell whether it did."""
        if self.peek() != character:
            return False
        self.position += 1
        return True

    def update_line(self) -> None:
        self.line += self.text.count("\n", self.counted_position, self.position)
        self.counted_position = self.position
