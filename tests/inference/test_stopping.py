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


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", ["demo", "tiny"])
def test_the_control_tokens_outlast_new_tokens_and_another_padding(name, sighted, tmp_path):
    model, eos = load(MODEL if name == "demo" else sighted, backend="torch"), TOKENIZER.eos_token_id
    assert "first_control_token_id" not in model.config.to_json_string() + model.config.to_json_string(use_diff=False)
    model.resize_token_embeddings(2568, mean_resizing=False)
    model.config.pad_token_id = eos
    model.config.save_pretrained(tmp_path)
    output = model.generate(**PROMPT, max_new_tokens=3, prefix_allowed_tokens_fn=lambda *_: [eos])
    assert output[0, PROMPT.input_ids.shape[1] :].tolist() == [eos]
    for config in model.config, type(model.config).from_pretrained(tmp_path):
        assert config.get_text_config().control_token_id("[EOS]") == eos
        assert config.image_token_id == TOKENIZER.convert_tokens_to_ids("<|media_pad|>")
