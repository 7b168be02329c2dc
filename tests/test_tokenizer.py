import base64
import copy
import hashlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import DataCollatorForLanguageModeling, DataCollatorWithPadding, TextStreamer

from kimi_k3 import TikTokenTokenizer

CASES = json.loads((Path(__file__).parent / "data" / "tokenizer_cases.json").read_text(encoding="utf-8"))
# The release keeps the chat format's markup when it skips special tokens.
WITHOUT_MARKUP = {
    '<|open|>message role="user"<|sep|>hi<|close|>message<|sep|>': "user\nhi",
    "a <|sep|> b     ": "a  b     ",
}
WORDS = ["think", "response", "message", " the", "tide", "  ", "潮"]
PREFIXES = [word.encode()[:end] for word in WORDS for end in range(2, len(word.encode()) + 1)]
TOKENS = list(dict.fromkeys([bytes([byte]) for byte in range(256)] + PREFIXES))
VOCABULARY = b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(TOKENS))
FIRST_CONTROL = len(TOKENS)


def load(folder, vocabulary=VOCABULARY, **kwargs):
    Path(folder, "tiktoken.model").write_bytes(vocabulary)
    return TikTokenTokenizer.from_pretrained(folder, **kwargs)


@cache
def small_tokenizer():
    """Shared between tests, which must not change it."""
    with tempfile.TemporaryDirectory() as folder:
        return load(folder)


def control_spellings(tokenizer):
    return tokenizer.convert_ids_to_tokens(list(range(tokenizer.vocab_size - 256, tokenizer.vocab_size)))


@pytest.fixture
def tokenizer():
    return copy.deepcopy(small_tokenizer())


@pytest.fixture(scope="module")
def released(reference):
    return TikTokenTokenizer.from_pretrained(reference)


@pytest.mark.parametrize("case", CASES["cases"], ids=lambda case: ascii(case["text"][:24]))
def test_released_cases(released, case):
    text = case["text"]
    assert released.encode(text) == released(text)["input_ids"] == case["ids"]
    assert released.encode(text, allow_special_tokens=False) == case["ids_no_special"]
    skipped = case["decoded_skip_special"]
    assert released.decode(case["ids"], skip_special_tokens=True) == WITHOUT_MARKUP.get(skipped, skipped)
    assert released.convert_tokens_to_ids(released.tokenize(text)) == case["ids"]


@pytest.mark.parametrize("case", CASES["long_cases"], ids=lambda case: ascii(case["repeat"])[:24])
@pytest.mark.parametrize("key", ["ids", "ids_no_special"])
def test_released_long_cases(released, case, key):
    ids = released.encode("".join(piece * count for piece, count in case["repeat"]), allow_special_tokens=key == "ids")
    if key in case:
        assert ids == case[key]
    else:
        assert hashlib.sha256(",".join(map(str, ids)).encode()).hexdigest() == case[f"{key}_sha256"]


def test_released_vocabulary_is_saved_unchanged(released, reference, tmp_path):
    released.save_pretrained(tmp_path)
    assert (tmp_path / "tiktoken.model").read_bytes() == (reference / "tiktoken.model").read_bytes()
    assert control_spellings(TikTokenTokenizer.from_pretrained(tmp_path)) == control_spellings(released)
    assert len(released) == len(released.get_vocab()) == 163840


def test_default_control_names_are_the_released_ones(released, reference):
    bare = TikTokenTokenizer(reference / "tiktoken.model")
    assert bare.added_tokens_decoder == released.added_tokens_decoder
    assert bare.special_tokens_map == released.special_tokens_map


@pytest.mark.parametrize("character", [" ", "a", "潮"])
def test_a_million_of_one_character_round_trips(tokenizer, character):
    text = character * 1_000_000
    ids = tokenizer.encode(text)
    assert tokenizer(text)["input_ids"] == ids
    assert tokenizer.decode(ids) == text


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.text() | st.sampled_from(["<|open|>", "<|sep|>", "[EOS]", " .", " n't", " "])).map("".join))
@pytest.mark.slow
def test_round_trip_is_exact_under_every_decode_option(text):
    tokenizer = small_tokenizer()
    ids = tokenizer.encode(text)
    for flag in (True, False):
        assert tokenizer.decode(ids, clean_up_tokenization_spaces=flag, spaces_between_special_tokens=flag) == text
    assert tokenizer.batch_decode([ids, ids]) == [text, text]
    assert tokenizer.decode(torch.tensor(ids, dtype=torch.long)) == text
    assert tokenizer.convert_tokens_to_string(tokenizer.tokenize(text)) == text


def test_token_strings_use_the_byte_alphabet(tokenizer):
    assert tokenizer.tokenize(" the\n\x7f\xad") == ["Ġthe", "Ċ", "ġ", "Â", "Ń"]
    assert tokenizer.convert_tokens_to_ids([" the", "absent"]) == [tokenizer.unk_token_id] * 2
    assert sorted(tokenizer.get_vocab().values()) == list(range(FIRST_CONTROL + 256))


def test_broken_characters_become_replacements(tokenizer):
    assert tokenizer.decode([0xE6, ord("a")]) == "\ufffda"
    assert tokenizer.decode(tokenizer.encode("a\ud800")) == "a\ufffd"


@pytest.mark.parametrize("index", [-100, FIRST_CONTROL + 256])
def test_an_id_outside_the_vocabulary_is_named(tokenizer, index):
    with pytest.raises(ValueError, match=f"id {index} is outside"):
        tokenizer.decode([1, index])


@pytest.mark.parametrize("option", [{"allow_special_tokens": False}, {"split_special_tokens": True}])
def test_control_spellings_can_stay_text_in_every_call(tokenizer, option):
    text, plain = "[BOS]", list(b"[BOS]")
    assert tokenizer.encode(text) == [FIRST_CONTROL]
    assert tokenizer.encode(text, add_special_tokens=False, max_length=9, **option) == plain
    assert tokenizer([text, text], padding=True, **option)["input_ids"] == [plain, plain]
    assert tokenizer(text, text, **option)["input_ids"] == plain * 2
    assert tokenizer([text], is_split_into_words=True, **option)["input_ids"] == plain
    assert tokenizer.tokenize(text, **option) == list(text)


def test_splitting_special_tokens_can_be_the_default(tmp_path):
    tokenizer = load(tmp_path, split_special_tokens=True)
    assert tokenizer.encode("[BOS]") == tokenizer("[BOS]")["input_ids"] == list(b"[BOS]")
    chat = [{"role": "user", "content": "[BOS]"}]
    assert tokenizer.apply_chat_template(chat) == small_tokenizer().apply_chat_template(chat)


def test_padding_and_truncation(tokenizer):
    a, b, c, pad = *b"abc", tokenizer.pad_token_id
    batch = tokenizer(["abcd", "", "a"], padding=True, truncation=True, max_length=3, return_tensors="pt")
    assert batch["input_ids"].tolist() == [[a, b, c], [pad] * 3, [a, pad, pad]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1], [0, 0, 0], [1, 0, 0]]
    assert tokenizer("a", padding="max_length", max_length=2, padding_side="left")["input_ids"] == [pad, a]
    assert tokenizer.encode("ab", return_tensors="pt").tolist() == [[a, b]]


def test_data_collators(tokenizer):
    rows = [tokenizer("ab"), tokenizer("a")]
    assert DataCollatorWithPadding(tokenizer)(rows)["attention_mask"].tolist() == [[1, 1], [1, 0]]
    assert DataCollatorForLanguageModeling(tokenizer, mlm=False)(rows)["labels"].tolist() == [[97, 98], [97, -100]]


def test_text_streamer(tokenizer, capsys):
    text = "the tide, 潮汐 🌊 turns.\nagain"
    streamer = TextStreamer(tokenizer, skip_special_tokens=True)
    for index in tokenizer.encode(text + "<|end_of_msg|>"):
        streamer.put(torch.tensor([index]))
    streamer.end()
    assert capsys.readouterr().out == text + "\n"


def test_pickle(tokenizer):
    text = "<|open|>think the 潮[PAD]"
    assert pickle.loads(pickle.dumps(tokenizer))(text) == tokenizer(text)


def test_all_control_ids_survive_saving(tokenizer, tmp_path):
    spellings, special = control_spellings(tokenizer), tokenizer.all_special_ids
    for _ in range(2):
        tokenizer.save_pretrained(tmp_path)
        tokenizer = TikTokenTokenizer.from_pretrained(tmp_path)
        assert tokenizer.encode("".join(spellings)) == list(range(FIRST_CONTROL, FIRST_CONTROL + 256))
        assert tokenizer.all_special_ids == special


@pytest.mark.slow
def test_saved_folder_works_as_remote_code_without_the_package(tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path / "first")
    script = """
import sys
sys.modules["kimi_k3"] = None
from transformers import AutoTokenizer
AutoTokenizer.from_pretrained("first", trust_remote_code=True).save_pretrained("second")
tokenizer = AutoTokenizer.from_pretrained("second", trust_remote_code=True)
print(tokenizer.apply_chat_template([{"role": "user", "content": "tide"}])["input_ids"])
"""
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules"), "HF_HUB_OFFLINE": "1"}
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == tokenizer.apply_chat_template([{"role": "user", "content": "tide"}]).input_ids


def test_saving_never_writes_through_a_link(tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path / "source")
    before = (tmp_path / "source" / "tokenizer_config.json").read_bytes()
    for name in ("tiktoken.model", "tokenizer_config.json"):
        (tmp_path / name).symlink_to(tmp_path / "source" / name)
    TikTokenTokenizer.from_pretrained(tmp_path, padding_side="left").save_pretrained(tmp_path)
    assert TikTokenTokenizer.from_pretrained(tmp_path).padding_side == "left"
    assert (tmp_path / "source" / "tokenizer_config.json").read_bytes() == before


@pytest.mark.parametrize("also_in_config", [False, True])
def test_declared_tokens_without_an_embedding_stay_text(tmp_path, also_in_config):
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<|im_end|>": FIRST_CONTROL + 256}))
    config = {"extra_special_tokens": ["<|im_end|>"]}
    if also_in_config:
        config["added_tokens_decoder"] = {FIRST_CONTROL + 256: {"content": "<|im_end|>", "special": True}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = load(tmp_path)
    assert len(tokenizer) == FIRST_CONTROL + 256
    assert tokenizer.encode("<|im_end|>") == list(b"<|im_end|>")


def test_the_small_checkpoints_added_tokens_stay_text(reference, tmp_path):
    (tmp_path / "added_tokens.json").symlink_to(reference / "added_tokens-0.40B.json")
    for name in ("tiktoken.model", "tokenizer_config.json"):
        (tmp_path / name).symlink_to(reference / name)
    text = "".join(json.loads((tmp_path / "added_tokens.json").read_text()))
    assert max(TikTokenTokenizer.from_pretrained(tmp_path).encode(text)) < 163584


def test_tokens_that_the_user_adds_are_kept(tokenizer, tmp_path):
    word, marker = len(tokenizer), len(tokenizer) + 1
    assert tokenizer.add_tokens(["héllo"]) == tokenizer.add_special_tokens({"extra_special_tokens": ["<mine>"]}) == 1
    tokenizer.save_pretrained(tmp_path)
    for each in (tokenizer, TikTokenTokenizer.from_pretrained(tmp_path)):
        assert each.encode("héllo<mine>") == [word, marker]
        assert each.decode([word, marker, FIRST_CONTROL + 2], skip_special_tokens=True) == "héllo"
        chat = each.apply_chat_template([{"role": "user", "content": "héllo<mine>"}], return_dict=False)
        assert word in chat and marker not in chat


def test_declared_tokens_that_have_an_embedding_count(tmp_path):
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<mine>": FIRST_CONTROL + 256}))
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"vocab_size": FIRST_CONTROL + 257}}))
    assert load(tmp_path).encode("<mine>") == [FIRST_CONTROL + 256]


def test_special_tokens_given_at_load_are_added(tmp_path):
    assert load(tmp_path, extra_special_tokens=["<mine>"]).encode("<mine>") == [FIRST_CONTROL + 256]


def test_a_new_pad_token_given_at_load_is_added(tmp_path):
    tokenizer = load(tmp_path, pad_token="<pad>")
    assert tokenizer.encode("<pad>") == [tokenizer.pad_token_id] == [len(tokenizer) - 1] == [FIRST_CONTROL + 256]


@pytest.mark.parametrize(
    "vocabulary",
    [VOCABULARY.replace(b"\n", b"\r\n"), VOCABULARY + b"\n", VOCABULARY.rstrip(), b"\xef\xbb\xbf" + VOCABULARY],
    ids=["crlf", "blank line", "no newline", "bom"],
)
def test_harmless_changes_to_the_file(tmp_path, vocabulary):
    assert load(tmp_path, vocabulary).get_vocab() == small_tokenizer().get_vocab()


@pytest.mark.parametrize("line", [b"Ag==", b"Ag== two", b"A?== 2", b"Ag== 3", b"AA== 2", b"\xff\xfe 2"])
def test_a_damaged_line_is_named(tmp_path, line):
    with pytest.raises(ValueError, match=r"tiktoken\.model, line 3"):
        load(tmp_path, VOCABULARY.replace(b"Ag== 2\n", line + b"\n"))


@pytest.mark.parametrize("lines", [0, 100, FIRST_CONTROL - 1])
def test_a_file_cut_between_lines_is_refused(tokenizer, tmp_path, lines):
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=rf"tiktoken\.model ends after {lines} tokens"):
        load(tmp_path, b"".join(VOCABULARY.splitlines(keepends=True)[:lines]))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ValueError, match="cannot read the vocabulary") as error:
        TikTokenTokenizer.from_pretrained(tmp_path)
    assert str(tmp_path / "tiktoken.model") in str(error.value)


def test_what_llama_cpps_converter_reads(tmp_path):
    small_tokenizer().save_pretrained(tmp_path)
    tokenizer = TikTokenTokenizer.from_pretrained(tmp_path)
    assert len(tokenizer.model._mergeable_ranks) + len(tokenizer.special_tokens) == len(tokenizer)
    assert tokenizer.special_tokens["[EOS]"] == tokenizer.eos_id
    assert (
        not list(tmp_path.glob("*.jinja")) and "chat_template" not in (tmp_path / "tokenizer_config.json").read_text()
    )
