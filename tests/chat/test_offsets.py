"""Offsets, words and the backend, against tiktoken's ids and against transformers' own fast tokenizer."""

import copy
import itertools
import pickle
import random

import pytest
import torch
from transformers import BatchEncoding, PreTrainedTokenizerFast

from kimi_k3 import TikTokenTokenizer
from kimi_k3.demo import MODEL

PIECES = [
    *[
        "the",
        " tide",
        "Turns",
        "I'LL",
        "don't",
        "1234567",
        "...",
        "=====",
        "aaaaaaa",
        "response",
        "_",
        "\x00",
        "\ufffd",
    ],
    *[" ", "     ", "\n", "\r\n", "\t", "\xa0", "\u2028", "\u3000", "\x85", "\x1c"],
    *["潮汐", "𠀀", "々", "かな", "한글", "é", "e\u0301", "ǅ", "ſ", "Привет", "مد", "น้ำ", "٣", "🌊", "👩‍👩‍👧"],
    *["<|open|>", "<|sep|>", "[EOS]", "<|end_of_msg|>", "<|open", "|>", "[eos]"],
]
WORDS = [["High", "tide", "at", "潮汐🌊"], ["No", "", "[EOS]"]]
TEXTS = ["When is high tide in 青岛?", "Now", ""]
PAIRS = ["It turns at six, and again at night.", "Yes 🌊", "Never"]


def odd_texts(count):
    generator = random.Random(0)
    return ["".join(generator.choices(PIECES, k=generator.randrange(14))) for _ in range(count)]


@pytest.fixture(scope="module")
def demo():
    return TikTokenTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module", params=["demo", pytest.param("released", marks=pytest.mark.slow)])
def tokenizer(request, demo):
    return demo if request.param == "demo" else TikTokenTokenizer.from_pretrained(request.getfixturevalue("reference"))


@pytest.fixture(scope="module")
def standard(demo):
    return PreTrainedTokenizerFast(tokenizer_object=demo.backend_tokenizer, pad_token=demo.pad_token)


def expected_offsets(tokenizer, text, ids):
    """From the character that holds a token's first byte to the one that holds its last."""
    owners = [index for index, character in enumerate(text) for _ in character.encode()]
    borders = itertools.accumulate((len(tokenizer.token_bytes(token_id)) for token_id in ids), initial=0)
    return [(owners[start], owners[stop - 1] + 1) for start, stop in itertools.pairwise(borders)]


def test_the_backend_agrees_on_odd_text(tokenizer):
    backend = tokenizer.backend_tokenizer
    assert backend.get_vocab() == tokenizer.get_vocab()
    for text in odd_texts(300):
        ours = tokenizer(text)
        theirs = backend.encode(text)
        assert theirs.ids == ours.input_ids == ours[0].ids, text
        assert (theirs.offsets, theirs.word_ids, theirs.tokens) == (ours[0].offsets, ours.word_ids(), ours.tokens())
        assert backend.decode(theirs.ids, skip_special_tokens=False) == text


@pytest.mark.parametrize("options", [{}, {"split_special_tokens": True}])
def test_offsets_are_where_the_bytes_came_from(tokenizer, options):
    for text in odd_texts(100):
        result = tokenizer(text, return_offsets_mapping=True, **options)
        assert result.input_ids == tokenizer.encode(text, **options)
        assert result.offset_mapping == expected_offsets(tokenizer, text, result.input_ids)
        assert not options or max(result.input_ids, default=0) < tokenizer.bos_token_id


@pytest.mark.slow
@pytest.mark.parametrize(
    ("piece", "count"), [(" ", 25_010), ("ab潮", 8_400), (" and the" * 40 + " 🌊", 1_250)], ids=["blank", "run", "long"]
)
def test_offsets_follow_tiktokens_cuts_in_long_text(tokenizer, piece, count):
    text = "x" + piece * count + "[EOS]"
    result = tokenizer(text, return_offsets_mapping=True)
    assert result.input_ids == tokenizer.encode(text)
    assert result.offset_mapping == expected_offsets(tokenizer, text, result.input_ids)


def test_offsets_count_surrogates_as_python_does(demo):
    text = "a\ud800 \ud83c\udf0a the"
    result = demo(text, return_offsets_mapping=True)
    assert result.input_ids == demo.encode(text)
    assert text[slice(*result.offset_mapping[-1])] == " the"


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        ([TEXTS[0]], {}),
        ([TEXTS[0]], {"padding": "max_length", "max_length": 30, "return_tensors": "np"}),
        ([TEXTS], {"padding": True, "padding_side": "left", "pad_to_multiple_of": 8}),
        ([TEXTS], {"truncation": True, "max_length": 4, "padding": True, "return_special_tokens_mask": True}),
        ([TEXTS, PAIRS], {"truncation": True, "max_length": 9, "return_token_type_ids": True}),
        ([list(zip(TEXTS, PAIRS, strict=True))], {"padding": True}),
        ([WORDS[0]], {"is_split_into_words": True}),
        ([WORDS], {"is_split_into_words": True, "truncation": True, "max_length": 6, "padding": True}),
        ([PAIRS[0]], {"truncation": True, "max_length": 5, "stride": 2, "return_overflowing_tokens": True}),
        (
            [["Who", "When"], PAIRS[:2]],
            {"truncation": "only_second", "max_length": 8, "padding": "max_length", "return_overflowing_tokens": True},
        ),
    ],
)
@pytest.mark.parametrize("has_offsets", [False, True])
def test_a_call_gives_what_a_fast_tokenizer_does(demo, standard, inputs, options, has_offsets):
    def described(result):
        columns = {name: rows if isinstance(rows, list) else rows.tolist() for name, rows in result.items()}
        return columns, [(row.ids, row.offsets, row.word_ids, row.sequence_ids) for row in result.encodings]

    ours, theirs = (each(*inputs, return_offsets_mapping=has_offsets, **options) for each in (demo, standard))
    assert described(ours) == described(theirs)
    assert ours.n_sequences == theirs.n_sequences


def test_truncation_on_the_left_keeps_the_last_words():
    tokenizer = TikTokenTokenizer.from_pretrained(MODEL, truncation_side="left")
    result = tokenizer("a b c d", truncation=True, max_length=2)
    assert (tokenizer.decode(result.input_ids), result.word_ids()) == (" c d", [2, 3])


def test_bad_requests_are_named(demo):
    with pytest.raises(ValueError, match="offsets need a text"):
        demo([[1, 2, 3]], return_offsets_mapping=True)
    with pytest.raises(ValueError, match="stride=4 must be less"):
        demo(PAIRS[0], truncation=True, max_length=4, stride=4, return_overflowing_tokens=True)


def test_the_backend_follows_new_tokens_and_results_do_not(demo):
    tokenizer = copy.deepcopy(demo)
    size = tokenizer.backend_tokenizer.get_vocab_size()
    earlier = tokenizer("a<mine>")
    tokenizer.add_tokens(["<mine>"])
    assert tokenizer.backend_tokenizer.encode("a<mine>").ids == tokenizer.encode("a<mine>") == [ord("a"), size]
    assert earlier[0].ids == earlier.input_ids == demo.encode("a<mine>")


def test_pickles_hold_no_more_than_they_need():
    tokenizer = TikTokenTokenizer.from_pretrained(MODEL)
    before = pickle.dumps(tokenizer)
    assert tokenizer.backend_tokenizer.encode("a").ids == [ord("a")]
    assert pickle.dumps(tokenizer) == before
    result = tokenizer("a b")
    assert pickle.loads(pickle.dumps(result)).encodings is None
    assert copy.deepcopy(result).word_ids() == result.word_ids() == [0, 1]
    stored = pickle.dumps(result)
    assert b"kimi" not in stored and pickle.loads(stored).word_ids() == [0, 1]


def test_a_saved_result_loads_safely(demo, tmp_path):
    torch.save(demo(PAIRS[0], return_tensors="pt"), tmp_path / "inputs.pt")
    with torch.serialization.safe_globals([BatchEncoding]):
        assert torch.load(tmp_path / "inputs.pt").input_ids.tolist() == [demo.encode(PAIRS[0])]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("strategy", ["longest_first", "only_first", "only_second"])
def test_truncated_pairs_have_the_same_ids_everywhere(demo, monkeypatch, side, strategy):
    monkeypatch.setattr(demo, "truncation_side", side)
    for first, second, limit in itertools.product(["a b", "a b c d e"], ["f g", "f g h i", "", None], range(1, 8)):
        options = {"truncation": strategy, "max_length": limit, "return_token_type_ids": True}
        result = demo(first, second, **options)
        with_offsets = demo(first, second, return_offsets_mapping=True, **options)
        assert result.input_ids == result[0].ids == with_offsets.input_ids
        assert result.token_type_ids == with_offsets.token_type_ids


@pytest.mark.parametrize(("limit", "stride"), [(8, 3), (5, 0)])
def test_a_stride_must_fit_beside_the_other_text(demo, limit, stride):
    options = {"truncation": "only_second", "max_length": limit, "stride": stride, "return_overflowing_tokens": True}
    with pytest.raises(ValueError, match=f"less than the {stride} tokens"):
        demo("a b c d e", PAIRS[0], **options)


def test_the_backend_splits_special_tokens_if_the_tokenizer_does():
    tokenizer = TikTokenTokenizer.from_pretrained(MODEL, split_special_tokens=True)
    assert tokenizer.backend_tokenizer.encode("[EOS]").ids == tokenizer.encode("[EOS]") != [tokenizer.eos_token_id]
