"""What a fast tokenizer's result has besides ids: offsets, words, and the windows of a text that overflows.

transformers reads all of these from `Encoding` objects. Ours hold tiktoken's ids, and the tokenizers library only
truncates, joins and pads them.
"""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tokenizers import Encoding, Tokenizer, models, processors
from transformers import BatchEncoding, PreTrainedTokenizerBase

from ..internals.tokenizers import make_encoding
from .text_encoder import LocatedToken, TextEncoder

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
        self._truncate_ids = tokenizer.truncate_sequences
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

    @property
    def is_built(self) -> bool:
        return "_encodings" in vars(self)

    def attach_to(self, columns: BatchEncoding) -> BatchEncoding:
        """Return the same columns in a result that has `word_ids`, `char_to_token` and the like."""
        return _LazyBatch(columns.data, self, n_sequences=len(self._texts.rows[0]))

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
        joiner = Tokenizer(models.BPE())  # Joining needs no vocabulary.
        joiner.post_processor = processors.ByteLevel(trim_offsets=False)
        encodings = [joiner.post_process(*self._encode_row(row)) for row in self._texts.rows]  # type: ignore[arg-type]
        if self._is_padded:
            length = self._padded_length(encodings)
            for encoding in encodings:
                encoding.pad(length, direction=self._padding_side, **self._pad_token)
        return encodings

    def _encode_row(self, row: Sequence[Text]) -> list[Encoding]:
        """Return the truncated encoding of each of a row's texts."""
        texts = [self._locate(text) for text in row]
        has_windows = self._options.get("return_overflowing_tokens")
        stride = (self._options.get("stride") or 0) if has_windows else 0
        encodings = []
        for tokens, length in zip(texts, self._kept_lengths(texts), strict=True):
            if not has_windows or length == len(tokens):
                start = len(tokens) - length if self._truncation_side == "left" else 0
                encodings.append(_to_encoding(tokens[start : start + length]))
            elif 0 <= stride < length:
                encodings.append(_to_encoding(tokens))
                encodings[-1].truncate(length, stride, self._truncation_side)
            else:
                raise ValueError(
                    f"stride={stride} must be less than the {length} tokens that "
                    f"max_length={self._options['max_length']} leaves for the text that is cut into windows"
                )
        return encodings

    def _kept_lengths(self, rows: Sequence[Sequence[object]]) -> list[int]:
        """Ask the rule that truncates the call's ids. The tokenizers library has another one for pairs."""
        strategy = self._options["truncation_strategy"]
        max_length = self._options.get("max_length")
        lengths = [len(row) for row in rows]
        if strategy == "do_not_truncate" or not max_length:
            return lengths
        kept = self._truncate_ids(
            *([0] * length for length in lengths),
            num_tokens_to_remove=sum(lengths) - max_length,
            truncation_strategy=strategy,
        )
        return [len(ids or ()) for ids in kept[: len(rows)]]

    def _locate(self, text: Text) -> Sequence[LocatedToken]:
        return self._encoder.locate(text) if isinstance(text, str) else self._encoder.locate_words(text)

    def _padded_length(self, encodings: Sequence[Encoding]) -> int:
        is_fixed = self._options["padding_strategy"] == "max_length"
        length = self._options["max_length"] if is_fixed else max(map(len, encodings))
        multiple = self._options.get("pad_to_multiple_of") or 1
        return length + -length % multiple


class _LazyBatch(BatchEncoding):
    """A result that can be stored or copied without making its encodings."""

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """Pickle as transformers' own class, with the encodings only if they have been made."""
        if isinstance(self.encodings, LazyEncodings) and not self.encodings.is_built:
            return BatchEncoding, (self.data,)
        return BatchEncoding, (self.data, self.encodings)

    def __deepcopy__(self, memo: dict[int, object]) -> "_LazyBatch":
        return _LazyBatch(copy.deepcopy(self.data, memo), self.encodings, n_sequences=self.n_sequences)


def _to_encoding(tokens: Sequence[LocatedToken]) -> Encoding:
    return make_encoding(
        token_ids=[token.token_id for token in tokens],
        tokens=[token.spelling for token in tokens],
        offsets=[token.offsets for token in tokens],
        word_ids=[token.word_id for token in tokens],
    )
