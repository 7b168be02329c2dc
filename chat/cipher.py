"""A copy of a chat that takes the same path through a template, but whose text can be no part of a control token."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from .messages import Message

_STRING_LITERAL = re.compile(r"""(["'])((?:\\.|(?!\1)[^\\])*)\1""", re.DOTALL)
_STRUCTURAL_KEYS = ("role", "content", "type", "text")
# A template may build a token from one of these, as in `<|im_{{ message.role }}|>`.
_STANDARD_VALUES = {"role": ("system", "developer", "user", "assistant", "tool"), "type": ("text", "image", "function")}
_PRIVATE_PLANE_START = 0xF0000
_PRIVATE_PLANE_SIZE = 0xFFFE


class ChatCipher:
    """Moves a chat's characters into a private plane of Unicode. Lengths, whitespace and equality are kept.

    So are the phrases that the template may look for, unless they hold a control token or are part of one.

    Args:
        code: The template's expressions and statements.
        names: The words in that code, which include the keys that it looks up.
        controls: The spellings of the control tokens.
    """

    def __init__(self, code: str, names: Collection[str], controls: Collection[str]) -> None:
        self._keys = {*names, *_STRUCTURAL_KEYS}
        self._literals = {
            literal.encode("ascii", "backslashreplace").decode("unicode-escape", "ignore")
            for _, literal in _STRING_LITERAL.findall(code)
        }
        spellings = [control.casefold() for control in controls]
        folded = {literal: literal.strip().casefold() for literal in self._literals}
        phrases = [
            literal
            for literal, text in folded.items()
            if not any(text in spelling or spelling in text for spelling in spellings)
        ]
        alternatives = [*map(re.escape, sorted(phrases, key=len, reverse=True)), r"\s+"]
        self._kept_pattern = re.compile(f"({'|'.join(alternatives)})", re.IGNORECASE)

    def apply(self, chat: Sequence[Message], options: Mapping[str, Any]) -> tuple[list[Message], dict[str, Any]]:
        """Return the messages and the template's variables in cipher."""
        ciphered_options = {
            name: value if name == "continue_final_message" or self._is_literal(value) else self._encipher(value)
            for name, value in options.items()
        }
        return self._encipher(chat), ciphered_options

    def _is_literal(self, value: object) -> bool:
        return isinstance(value, str) and value in self._literals

    def _encipher(self, value: Any, key: object = None) -> Any:
        if isinstance(value, Mapping):
            return {
                name if name in self._keys else self._encipher(name): self._encipher(item, name)
                for name, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self._encipher(item) for item in value]
        if not isinstance(value, str):
            return value
        if key in _STANDARD_VALUES and (value in _STANDARD_VALUES[str(key)] or self._is_literal(value)):
            return value
        table = {code: _PRIVATE_PLANE_START + code % _PRIVATE_PLANE_SIZE for code in map(ord, set(value))}
        parts = self._kept_pattern.split(value)
        parts[::2] = [part.translate(table) for part in parts[::2]]
        return "".join(parts)
