"""What internals/tokenizers.py assumes of transformers' fast tokenizers and of the tokenizers library."""

import json

import pytest
from transformers import PreTrainedTokenizerFast

from kimi_k3 import TikTokenTokenizer
from kimi_k3.demo import MODEL
from kimi_k3.internals.tokenizers import make_encoding


def test_an_encoding_can_be_filled_in():
    encoding = make_encoding([7, 8], ["a", "bc"], [(0, 1), (1, 3)], [0, 1])
    assert (encoding.ids, encoding.tokens, encoding.offsets) == ([7, 8], ["a", "bc"], [(0, 1), (1, 3)])
    assert (encoding.word_ids, encoding.attention_mask, encoding.char_to_token(2)) == ([0, 1], [1, 1], 1)


def test_the_fast_class_neither_loads_nor_saves(tmp_path):
    tokenizer = TikTokenTokenizer.from_pretrained(MODEL, add_bos_token=True)
    tokenizer.add_eos_token = True
    tokenizer.add_tokens(["<mine>"])
    ids = tokenizer(["a<mine>"], return_offsets_mapping=True).input_ids
    assert tokenizer.decode(ids) == ["a<mine>"]
    tokenizer.save_pretrained(tmp_path)
    assert isinstance(tokenizer, PreTrainedTokenizerFast) and tokenizer._backend is None

    saved = json.loads((tmp_path / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    assert {token["content"]: int(token_id) for token_id, token in saved.items()} == tokenizer.get_added_vocab()
    assert not (tmp_path / "tokenizer.json").exists()
    assert tokenizer._tokenizer is tokenizer.backend_tokenizer
    with pytest.raises(NotImplementedError, match="cannot be trained"):
        tokenizer.train_new_from_iterator(["a"], 300)
