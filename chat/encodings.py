"""What a fast tokenizer's result has besides ids: offsets, words, and the windows of a text that overflows.

transformers reads all of these from `Encoding` objects. Ours hold tiktoken's ids, and the tokenizers library only
truncates, joins and pads them.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tokenizers import Encoding, Tokenizer, models, processors
from transformers import BatchEncoding, PreTrainedTokenizerBase

from ..internals.tokenizers import make_encoding
from .text_encoder import TextEncoder

Text = str | tuple[str, ...]  # This is a whole text, or its words.

# These are the optional columns of a result, each with the attribute of `Encoding` that holds it.
_COLUMNS = {
    "return_token_type_ids": ("token_type_ids", "type_ids"),
    "return_attention_mask": ("attention_mask", "attention_mask"),
    "return_special_tokens_mask": ("special_tokens_mask", "special_tokens_mask"),
    "return_offsets_mapping": ("offset_mapping", "offsets"),
}


class TextRows(NamedTuple):
    """The input of a call, as rows of one text or of a pair."""

    rows: list[list[Text]]
    is_batched: bool


def read_text_rows(text: Any, text_pair: Any, is_split_into_words: bool) -> TextRows | None:
    """Return the texts that a tokenizer was called on, or None if it got anything else, such as ids."""

    def is_text(value: object) -> bool:
        if is_split_into_words and isinstance(value, list | tuple):
            return all(isinstance(word, str) for word in value)
        return isinstance(value, str)

    is_batched = not is_text(text)
    if not is_batched:
        rows = [[text] if text_pair is None else [text, text_pair]]
    elif not isinstance(text, list | tuple):
        return None
    elif text_pair is None:
        rows = [[row] if is_text(row) else row for row in text]
    elif isinstance(text_pair, list | tuple) and len(text_pair) == len(text):
        rows = [list(pair) for pair in zip(text, text_pair, strict=True)]
    else:
        return None

    if not rows or not all(
        isinstance(row, list | tuple) and len(row) in (1, 2) and all(map(is_text, row)) for row in rows
    ):
        return None
    # Lists of words are copied, since the caller may change them before the encodings are needed.
    copies = [[value if isinstance(value, str) else tuple(value) for value in row] for row in rows]
    return TextRows(copies, is_batched)


class LazyEncodings(Sequence[Encoding]):
    """The encodings of one call. Most callers want only ids, so these are not made until one is asked for.

    Args:
        texts: What the tokenizer was called on.
        encoder: Gives the call's ids.
        tokenizer: Has the settings for padding and truncation.
        options: The call's keywords, as `_encode_plus` gets them.
    """

    def __init__(
        self, texts: TextRows, encoder: TextEncoder, tokenizer: PreTrainedTokenizerBase, options: Mapping[str, Any]
    ) -> None:
        self._texts = texts
        self._encoder = encoder
        self._options = dict(options)
        self._input_names = tokenizer.model_input_names
        self._truncation_side = tokenizer.truncation_side
        self._padding_side = options.get("padding_side") or tokenizer.padding_side
        self._is_padded = options["padding_strategy"] != "do_not_pad"
        if self._is_padded:
            self._pad_token = {"pad_token": tokenizer.pad_token, "pad_id": tokenizer.pad_token_id}

    def __len__(self) -> int:
        return len(self._texts.rows)

    def __getitem__(self, index: Any) -> Any:
        return self._encodings[index]

    def __reduce__(self) -> tuple[type, tuple[list[Encoding]]]:
        """Pickle as a plain list, so that a result does not take the vocabulary along."""
        return list, (self._encodings,)

    def attach_to(self, columns: BatchEncoding) -> BatchEncoding:
        """Return the same columns in a result that has `word_ids`, `char_to_token` and the like."""
        return BatchEncoding(columns.data, self, n_sequences=len(self._texts.rows[0]))

    def to_batch(self) -> BatchEncoding:
        """Return the call's whole result. With `return_overflowing_tokens`, each window of a text is a row."""
        has_windows = self._options.get("return_overflowing_tokens")
        windows = []
        row_of_window = []
        for row, encoding in enumerate(self._encodings):
            own_windows = [encoding, *encoding.overflowing] if has_windows else [encoding]
            windows += own_windows
            row_of_window += [row] * len(own_windows)

        columns: dict[str, Any] = {"input_ids": [window.ids for window in windows]}
        for keyword, (name, attribute) in _COLUMNS.items():
            is_wanted = self._options.get(keyword)
            if is_wanted or (is_wanted is None and name in self._input_names):
                columns[name] = [getattr(window, attribute) for window in windows]
        if self._options.get("return_length"):
            columns["length"] = [len(window) for window in windows]

        tensor_type = self._options.get("return_tensors")
        if has_windows:
            columns["overflow_to_sample_mapping"] = row_of_window
        elif not self._texts.is_batched and tensor_type is None:
            columns = {name: rows[0] for name, rows in columns.items()}
        return BatchEncoding(columns, windows, tensor_type=tensor_type)

    @functools.cached_property
    def _encodings(self) -> list[Encoding]:
        joiner = Tokenizer(models.BPE())  # Truncating and joining need no vocabulary.
        joiner.post_processor = processors.ByteLevel(trim_offsets=False)
        strategy = self._options["truncation_strategy"]
        if strategy != "do_not_truncate":
            joiner.enable_truncation(
                self._options["max_length"],
                stride=self._check_stride(),
                strategy=strategy.value,
                direction=self._truncation_side,
            )
        encodings = []
        for row in self._texts.rows:
            pair = self._encode(row[1]) if len(row) == 2 else None
            encodings.append(joiner.post_process(self._encode(row[0]), pair))
        if self._is_padded:
            length = self._padded_length(encodings)
            for encoding in encodings:
                encoding.pad(length, direction=self._padding_side, **self._pad_token)
        return encodings

    def _check_stride(self) -> int:
        stride = self._options.get("stride") or 0
        if stride and stride >= self._options["max_length"]:
            raise ValueError(f"stride={stride} must be less than max_length={self._options['max_length']}")
        return stride

    def _encode(self, text: Text) -> Encoding:
        tokens = self._encoder.locate(text) if isinstance(text, str) else self._encoder.locate_words(text)
        return make_encoding(
            token_ids=[token.token_id for token in tokens],
            tokens=[token.spelling for token in tokens],
            offsets=[token.offsets for token in tokens],
            word_ids=[token.word_id for token in tokens],
        )

    def _padded_length(self, encodings: Sequence[Encoding]) -> int:
        is_fixed = self._options["padding_strategy"] == "max_length"
        length = self._options["max_length"] if is_fixed else max(map(len, encodings))
        multiple = self._options.get("pad_to_multiple_of") or 1
        return length + -length % multiple
