"""Where `generate` stops, and what it refuses to batch."""

import pytest
import torch
from helpers import load

from kimi_k3 import TikTokenTokenizer
from kimi_k3.demo import MODEL

TOKENIZER = TikTokenTokenizer.from_pretrained(MODEL)
PROMPT = TOKENIZER(["The old man"], return_tensors="pt")


@pytest.fixture(scope="module", params=["demo", "tiny"])
def writer(request, sighted):
    return load(MODEL if request.param == "demo" else sighted)


def test_the_tokenizers_eos_ends_a_reply_unless_the_call_names_its_own(writer):
    eos, end = TOKENIZER.eos_token_id, writer.generation_config.eos_token_id

    def reply(**options):
        output = writer.generate(**PROMPT, max_new_tokens=3, prefix_allowed_tokens_fn=lambda *_: [eos], **options)
        return output[0, PROMPT.input_ids.shape[1] :].tolist()

    assert reply() == [eos] != [end]
    assert reply(eos_token_id=end) == reply(eos_token_id=None) == [eos] * 3
    assert writer.generation_config.eos_token_id == end


@pytest.mark.slow
def test_a_grammar_ends_the_reply(writer):
    import xgrammar

    info = xgrammar.TokenizerInfo.from_huggingface(TOKENIZER, vocab_size=writer.config.vocab_size)
    grammar = xgrammar.GrammarCompiler(info, max_threads=1).compile_regex("yes|no")
    with torch.compiler.set_stance("force_eager"):
        output = writer.generate(
            **PROMPT, max_new_tokens=9, logits_processor=[xgrammar.contrib.hf.LogitsProcessor(grammar)]
        )
    assert TOKENIZER.decode(output[0, PROMPT.input_ids.shape[1] :]) in ("yes[EOS]", "no[EOS]")


def test_continuous_batching_points_to_the_server(writer):
    with pytest.raises(NotImplementedError, match="kimi-k3 serve"):
        writer.generate_batch([[1, 2, 3]])
