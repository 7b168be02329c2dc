"""Fast tokenizers' private interfaces. tests/internals/test_tokenizers_internals.py pins what is assumed of each."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from tokenizers import Encoding, Tokenizer
from transformers import PreTrainedTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast


def make_encoding(
    token_ids: Sequence[int], tokens: Sequence[str], offsets: Sequence[tuple[int, int]], word_ids: Sequence[int]
) -> Encoding:
    """Return the `Encoding` of one text that another library has tokenized. Only unpickling can fill one in."""
    zeros = [0] * len(token_ids)
    state = {
        "ids": token_ids,
        "tokens": tokens,
        "offsets": offsets,
        "words": word_ids,
        "type_ids": zeros,
        "special_tokens_mask": zeros,
        "attention_mask": [1] * len(token_ids),
        "overflowing": [],
        "sequence_ranges": {},
    }
    encoding = Encoding()
    encoding.__setstate__(json.dumps(state).encode())
    return encoding


class _FastType(PreTrainedTokenizerFast):
    """The type of fast tokenizers, without their ways of loading and saving, which would need the Rust tokenizer."""

    __init__ = PreTrainedTokenizerBase.__init__
    convert_to_native_format = vars(PreTrainedTokenizerBase)["convert_to_native_format"]
    save_pretrained = PreTrainedTokenizerBase.save_pretrained

    # These hide properties that would read or change the Rust tokenizer.
    _added_tokens_decoder: Any = None
    _added_tokens_encoder: Any = None
    add_bos_token = False
    add_eos_token = False

    def _save_pretrained(self, save_directory: str, file_names: tuple[str, ...], **kwargs: Any) -> tuple[str, ...]:
        """Put the added tokens back into the config. transformers leaves a fast tokenizer's to its tokenizer.json."""
        config_path = Path(file_names[0])
        config = json.loads(config_path.read_text(encoding="utf-8"))
        tokens = self.added_tokens_decoder
        config["added_tokens_decoder"] = {token_id: token.__getstate__() for token_id, token in tokens.items()}
        config_path.write_text(
            json.dumps(config, indent=2, sort_keys=True, ensure_ascii=False) + "\n", encoding="utf-8"
        )
        return PreTrainedTokenizerBase._save_pretrained(self, save_directory, file_names, **kwargs)


class TokenizerWithBackend(PreTrainedTokenizer, _FastType):
    """A Python tokenizer that is also a fast one, since llguidance and others ask for that with `isinstance`.

    The Python class comes first, and does all the work. A subclass gives a `backend_tokenizer` for others to read.
    """

    def __init__(self, **kwargs: Any) -> None:
        self._added_tokens_decoder = {}
        super().__init__(**kwargs)

    @property
    def is_fast(self) -> bool:
        return True

    @property
    def _tokenizer(self) -> Tokenizer:
        return self.backend_tokenizer

    def train_new_from_iterator(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("this tokenizer cannot be trained. Train a copy of its backend_tokenizer instead")
