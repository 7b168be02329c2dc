"""The embedded model's behaviour, and the parts of the script that made it."""

import json
import subprocess
import sys
from collections import Counter
from random import Random

import pytest
import torch
from safetensors import safe_open

from kimi_k3 import KimiK3ForCausalLM, KimiK3TextConfig, TikTokenTokenizer
from kimi_k3.demo import MODEL, architecture, batches, corpus, phrases, stories, train, vocabulary
from kimi_k3.demo.chats import Chat, ChatWriter, CopyingWriter
from kimi_k3.demo.evaluate import answer
from kimi_k3.demo.muon import orthogonalised
from kimi_k3.network.router import Router
from kimi_k3.training.balancing import balanced_bias, cutoff_margins

SENTENCES = [
    "The old man walked slowly down the road.",
    "She had never seen such a garden.",
    "Where have you been all day?",
    "It was very dark in the wood.",
    "They sat down to dinner together.",
]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_weather", "description": "Get the weather in a city", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": TOOL}]


@pytest.fixture(scope="module")
def tokenizer():
    return TikTokenTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def model():
    return KimiK3ForCausalLM.from_pretrained(MODEL)


@pytest.fixture
def ask(model, tokenizer):
    """Add a message and the model's reply to a history, and return the reply, which must be well formed."""

    def ask(content, history=None, role="user", **options):
        history = [] if history is None else history
        history.append({"role": role, "content": content})
        message, well_formed = answer(model, tokenizer, Chat(history, options))
        assert well_formed, message
        history.append(message)
        return message

    return ask


@pytest.fixture
def books(tmp_path):
    rng = Random(0)
    for book in corpus.BOOKS:
        text = "\n\n".join(f"{stories.story(rng, 'fox')} This ends part {n} of {book}." for n in range(25))
        (tmp_path / f"{book}.txt").write_text(text)
    return tmp_path


def stored_dtypes(folder):
    dtypes = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as shard:
            dtypes |= {name: shard.get_slice(name).get_dtype() for name in shard.keys()}  # noqa: SIM118
    return dtypes


def test_the_folder_is_small_and_holds_only_data():
    assert {path.suffix for path in MODEL.iterdir()} == {".json", ".safetensors", ".model"}
    assert sum(path.stat().st_size for path in MODEL.iterdir()) < 10_000_000


def test_finding_the_model_imports_nothing_heavy():
    code = "import sys, kimi_k3.demo; print(sorted({'torch', 'transformers'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_the_model_is_the_one_that_the_script_describes():
    assert architecture.MODEL_CONFIG.items() <= json.loads((MODEL / "config.json").read_text()).items()
    assert architecture.GENERATION_CONFIG.items() <= json.loads((MODEL / "generation_config.json").read_text()).items()


def test_tensors_have_the_released_dtypes():
    dtypes = stored_dtypes(MODEL)
    assert set(dtypes.values()) == {"U8", "F32", "BF16"}
    for name, dtype in dtypes.items():
        wide = any(part in name for part in ("conv1d", "A_log", "dt_bias", "o_norm", "correction_bias"))
        assert dtype == ("U8" if ".experts." in name else "F32" if wide else "BF16"), name


@pytest.mark.parametrize("options", [{}, {"thinking": False}, {"thinking_effort": "low"}, {"tools": TOOLS}])
@pytest.mark.parametrize(
    ("question", "expected"), [("Hello", "Hello!"), ("Who are you?", "demo model"), ("Tell me a story", " upon a time")]
)
@pytest.mark.mostly_slow
def test_small_talk(ask, question, expected, options):
    message = ask(question, **options)
    assert expected in message["content"]
    assert bool(message.get("reasoning_content")) == options.get("thinking", True)
    assert "tool_calls" not in message


def test_later_turns_after_a_system_message(ask):
    history = [{"role": "system", "content": "You are a helpful assistant."}]
    assert ask("Hi!", history)["content"].startswith("Hello")
    assert "the frog" in ask("Tell me a story about a frog.", history)["content"]
    assert ask("Thank you!", history)["content"] == "You are welcome! 😊"


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("city", ["Paris", "Denver", "Zürich"])
def test_a_tool_call_and_its_result(ask, city, thinking):
    history, options = [], {"tools": TOOLS, "thinking": thinking}
    [call] = ask(f"What is the weather in {city}?", history, **options)["tool_calls"]
    assert call["function"] == {"name": "get_weather", "arguments": {"city": city}}
    assert ask("18°C, sunny", history, "tool", **options)["content"] == f"It is 18°C and sunny in {city}."


@pytest.mark.parametrize("question", ["Explain quantum mechanics.", "def f(x): return x**2", "Wie spät ist es?", ""])
def test_it_apologises_for_anything_else(ask, question):
    assert ask(question)["content"] == phrases.APOLOGY


def test_it_repeats_new_text(ask):
    text = "The little dog ran into the garden and sat down."
    assert ask(f"Repeat after me: {text}")["content"] == text


def test_it_prefers_english_to_the_same_words_shuffled(model, tokenizer):
    words = " ".join(SENTENCES).split()
    ordered, shuffled = (
        tokenizer(" ".join(w), return_tensors="pt") for w in (words, Random(0).sample(words, len(words)))
    )
    with torch.no_grad():
        assert model(**ordered, labels=ordered.input_ids).loss + 2 < model(**shuffled, labels=shuffled.input_ids).loss


def test_cleaning_keeps_only_prose():
    raw = "[A Title 1900]\n\nCHAPTER I. A Start\n\nTHE FOX\n\nIt was _very_\n  cold.\n \n* * *\n\nThe end."
    assert corpus.paragraphs(raw) == ["It was very cold.", "The end."]


def test_held_out_text_is_not_trained_on(books):
    for seen, unseen in zip(corpus.training_texts(books), corpus.held_out_texts(books), strict=True):
        assert "part 24 " in unseen and "part 24 " not in seen and "part 23 " in seen
    assert not set(phrases.CITIES) & set(phrases.HELD_OUT_CITIES)


def test_a_missing_book_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"bryant-stories\.txt"):
        corpus.training_texts(tmp_path)


def test_merges_go_by_frequency_and_keep_names_and_numbers_copyable():
    pieces = Counter({b" Rome": 9, b"12": 9, "°".encode(): 9, b" I": 5, b"me": 1})
    allowed = vocabulary.copy_friendly_filter({b" I"})
    assert vocabulary.learn_bpe(pieces, 260, allowed)[256:] == [b"me", b"ome", b"Rome", b" I"]
    with pytest.raises(ValueError, match="only 260 of 261"):
        vocabulary.learn_bpe(pieces, 261, allowed)


@pytest.mark.parametrize("writer", [ChatWriter, CopyingWriter])
def test_chats_are_seeded_and_leave_no_template_unfilled(writer):
    first, second = (writer(1, SENTENCES, phrases.CITIES) for _ in range(2))
    for _ in range(300):
        chat = first.chat()
        assert chat == second.chat()
        replies = [message for message in chat.messages if message["role"] == "assistant"]
        assert not set("{|}") & set("".join(reply["content"] + reply["reasoning_content"] for reply in replies))


def test_only_the_assistant_is_labelled(tokenizer):
    batch = next(batches.chat_batches(tokenizer, ChatWriter(0, SENTENCES, phrases.CITIES)))
    labelled = tokenizer.decode(batch.labels[batch.labels != batches.IGNORE_INDEX])
    assert labelled.count("<|end_of_msg|>") == tokenizer.decode(batch.input_ids.flatten()).count('role="assistant"')
    assert "role=" not in labelled and "[PAD]" not in labelled


@pytest.mark.parametrize("shape", [(3, 64, 128), (3, 128, 64)])
def test_muon_evens_out_singular_values(shape):
    values = torch.linalg.svdvals(orthogonalised(50 * torch.randn(shape, generator=torch.Generator().manual_seed(0))))
    assert values.min() > 0.6 and values.max() < 1.25


def test_balancing_evens_out_a_skewed_router():
    logits = torch.randn(4000, 8, generator=torch.Generator().manual_seed(0)) + torch.linspace(-2, 2, 8)
    router = Router(KimiK3TextConfig.from_pretrained(MODEL, num_experts=8, num_experts_per_token=2), 8)
    for _ in range(10):
        router.e_score_correction_bias = balanced_bias(cutoff_margins(router, logits), 2)
    loads = (logits.sigmoid() + router.e_score_correction_bias).topk(2).indices.flatten().bincount()
    assert loads.min() > 950 and loads.max() < 1050


@pytest.mark.slow
def test_the_script_trains_and_exports(books, monkeypatch):
    monkeypatch.setattr(vocabulary, "NUM_BPE_TOKENS", 512)
    monkeypatch.setattr(batches, "TEXT_ROWS", 2)
    checkpoint, output = books / "checkpoint", books / "output"
    train.pretrain(corpus.training_texts(books), checkpoint, steps=2)
    train.polish(corpus.training_texts(books), checkpoint, steps=1)
    train.export(checkpoint, output)
    assert {path.name for path in output.iterdir()} == {path.name for path in MODEL.iterdir()}
    assert stored_dtypes(output) == stored_dtypes(MODEL)
    result = train.compare_on_held_out_text(checkpoint, output, books)
    assert result.perplexity_b == pytest.approx(result.perplexity_a, rel=0.02) and result.kl_divergence > 0
