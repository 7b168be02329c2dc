"""Splitting the arguments of a tool call into the key, type and text that the prompt shows for each.

Arguments that come as a JSON string keep their source text, such as `1e2` or `[1,2]`, and their duplicate keys.
`json.loads` would lose both, so the object's top level is parsed here.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

# A JSON value's first character gives its type. Every other character starts a number.
_TYPE_BY_FIRST_CHARACTER = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}
# Integers stay text, because Python refuses to convert very long ones.
_DECODER = json.JSONDecoder(strict=False, parse_int=str)
_PUNCTUATION = re.compile(r"[ \t\r\n]*([{}:,])[ \t\r\n]*")


class Argument(NamedTuple):
    """One argument of a call. `text` is a string's own characters, or the JSON of a value of any other type."""

    key: str
    json_type: str
    text: str


def arguments_from_dict(arguments: Mapping[str, Any]) -> list[Argument]:
    return [_argument(key, json.dumps(value, ensure_ascii=False)) for key, value in arguments.items()]


def arguments_from_json(text: str) -> list[Argument] | None:
    """Return the members of the JSON object that the text starts with, or None if it starts with no valid object."""
    try:
        return list(_read_object(text))
    except (ValueError, RecursionError):
        return None


def _argument(key: str, value_json: str) -> Argument:
    json_type = _TYPE_BY_FIRST_CHARACTER.get(value_json[0], "number")
    text = _DECODER.decode(value_json) if json_type == "string" else value_json
    return Argument(key, json_type, text)


def _read_object(text: str) -> Iterator[Argument]:
    """Yield each member of a JSON object, and ignore what follows its closing brace. Bad syntax is a ValueError."""
    punctuation, position = _read_punctuation(text, 0, allowed="{")
    if text.startswith("}", position):
        return
    while punctuation != "}":
        if not text.startswith('"', position):
            raise ValueError("expected a key")
        key, key_end = _DECODER.raw_decode(text, position)
        _, value_start = _read_punctuation(text, key_end, allowed=":")
        _, value_end = _DECODER.raw_decode(text, value_start)
        yield _argument(key, text[value_start:value_end])
        punctuation, position = _read_punctuation(text, value_end, allowed=",}")


def _read_punctuation(text: str, position: int, allowed: str) -> tuple[str, int]:
    """Read one of the allowed characters with the whitespace around it, and return it and the next position."""
    match = _PUNCTUATION.match(text, position)
    if match is None or match[1] not in allowed:
        raise ValueError(f"expected one of {allowed}")
    return match[1], match.end()
