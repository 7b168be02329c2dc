"""Taking the fields out of a record's objects, and deciding whether those that nothing took may be left out.

Data sets are full of metadata, which must not make them unusable. But a key that we do not know may just as well hold
part of the chat, or say what to train on. So a key is left out only if its name or its value shows that it is harmless.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any

# A key whose last word is one of these describes the record, as "prompt_id" and "data_source" do.
METADATA_WORDS = frozenset(
    {"id", "ids", "idx", "index", "uid", "uuid", "hash", "signature", "source", "origin", "dataset", "subset", "split"}
    | {"category", "subcategory", "topic", "subject", "domain", "task", "type", "tag", "tags", "title", "name", "url"}
    | {"lang", "language", "license", "author", "model", "generator", "date", "time", "timestamp", "created", "version"}
    | {"difficulty", "quality", "score", "rating", "count", "length", "tokens", "meta", "metadata", "info", "comment"}
)
# A key with one of these words says what to train on.
CONTROL_WORDS = frozenset(
    {"weight", "loss", "mask", "masked", "train", "training", "trainable", "label", "kto", "rejected"}
)
# These only say where in a training set the record stands.
TRAINING_SET_KEYS = frozenset({"train_id", "training_id", "train_split", "training_split"})
# A key with one of these words takes something out of the training, unless it is false.
EXCLUSION_WORDS = frozenset({"ignore", "ignored", "skip", "skipped", "exclude", "excluded"})
# A key with one of these words brings something other than text, unless it counts such things and finds none.
MEDIA_WORDS = frozenset({"image", "img", "video", "audio"})
COUNT_WORDS = frozenset({"num", "n", "count", "has"})
# A key with one of these words holds part of a chat, even if that is only a number or a single word.
CONTENT_WORDS = frozenset(
    {"system", "instruction", "prompt", "question", "query", "input", "context", "document", "history", "message"}
    | {"conversation", "content", "value", "text", "answer", "response", "reply", "output", "completion", "solution"}
    | {"target", "chosen", "refusal", "reasoning", "thinking", "think", "thought", "cot", "rationale", "analysis"}
    | {"tool", "function", "call", "argument", "arg", "parameter", "observation", "result", "user", "assistant"}
)
KEY_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
IDENTIFIER = re.compile(r"[\w.:/@+-]{0,80}", re.ASCII)
MAX_LABEL_WORDS = 3
SENTENCE_ENDS = tuple(".?!:\u3002\uff1f\uff01\uff1a")  # The last four are their Chinese and Japanese forms.


class Fields:
    """A JSON object whose fields are taken out one by one. A null counts as no field, since exports fill gaps so."""

    def __init__(self, value: object, description: str, ignore_keys: Collection[str]) -> None:
        if not isinstance(value, dict):
            raise ValueError(f"{description} must be a JSON object, not {value!r:.60}")
        self.ignore_keys = ignore_keys
        self.remaining = {key: item for key, item in value.items() if item is not None and key not in ignore_keys}

    def __contains__(self, key: str) -> bool:
        return key in self.remaining

    def nested(self, value: object, description: str) -> "Fields":
        return Fields(value, description, self.ignore_keys)

    def take(self, *keys: str) -> Any:
        """Remove and return the field that has any of these names, or None. Two names must not disagree."""
        found = {key: self.remaining.pop(key) for key in keys if key in self.remaining}
        filled = [value for value in found.values() if not is_empty(value)] or list(found.values())
        if any(value != filled[0] for value in filled[1:]):
            raise ValueError(f"{' and '.join(map(repr, found))} mean the same, but have different values")
        return filled[0] if filled else None

    def take_text(self, *keys: str) -> str | None:
        value = self.take(*keys)
        if not isinstance(value, str | None):
            raise ValueError(f"{keys[0]!r} must be a string, not {value!r:.60}")
        return value

    def take_list(self, *keys: str) -> list[Any]:
        value = self.take(*keys)
        if is_empty(value):
            return []
        if not isinstance(value, list):
            raise ValueError(f"{keys[0]!r} must be a list, not {value!r:.60}")
        return value

    def check_rest(self, kept: object = None, prompt_keys: Collection[str] = ()) -> None:
        """Raise if a field that was not taken may matter. One that only repeats some text of `kept` does not.

        `prompt_keys` have the names of metadata, but are part of the prompt if they hold a sentence.
        """
        kept_texts = {leaf.strip() for leaf in leaves(kept) if isinstance(leaf, str)} if self.remaining else set()
        for key, value in self.remaining.items():
            is_prompt = key in prompt_keys and is_sentence(value) and value.strip() not in kept_texts
            if is_prompt or not is_harmless(key, value, kept_texts):
                raise ValueError(
                    f"the key {key!r} would be left out, and it may matter: {value!r:.60}. "
                    f"Move it into the chat, or name it in ignore_keys"
                )


def is_empty(value: object) -> bool:
    return value in (None, "", [], {})


def is_sentence(value: object) -> bool:
    """Tell running text from a label, such as "Stack Exchange"."""
    return isinstance(value, str) and (len(value.split()) > MAX_LABEL_WORDS or value.rstrip().endswith(SENTENCE_ENDS))


def leaves(value: object) -> Iterator[object]:
    """Yield the strings, numbers and booleans at any depth of a JSON value."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    elif not is_empty(value):
        yield value


def is_harmless(key: str, value: object, kept_texts: Collection[str]) -> bool:
    values = list(leaves(value))
    words = [word.lower() for word in KEY_WORD.findall(key)]
    singulars = {word.removesuffix("s") for word in words}.union(words)
    if not values or key in TRAINING_SET_KEYS:
        return True
    if singulars & CONTROL_WORDS:
        return False
    if singulars & EXCLUSION_WORDS:
        return not any(values)
    if singulars & MEDIA_WORDS:
        return bool(singulars & COUNT_WORDS) and not any(values)
    if words and words[-1] in METADATA_WORDS:
        return True
    if all(isinstance(item, str) and item.strip() in kept_texts for item in values):
        return True
    if singulars & CONTENT_WORDS:
        return all(isinstance(item, bool) for item in values)
    if isinstance(value, dict):
        return all(is_harmless(inner_key, item, kept_texts) for inner_key, item in value.items())
    return all(IDENTIFIER.fullmatch(item) for item in values if isinstance(item, str))
