"""The command and the server sample alike: as the checkpoint states, or at temperature 1 with no cut."""

import json
import os
import shutil

import pytest
import torch
from helpers import edit_config
from serving import running
from transformers import GenerationConfig

from kimi_k3 import KimiK3ForCausalLM
from kimi_k3.cli.generation import Assistant
from kimi_k3.cli.main import build_parser, main
from kimi_k3.server.defaults import GenerationSettings
from kimi_k3.server.sampling import Sampler

RELEASED = {"max_length": 1048576, "eos_token_id": 2306}


@pytest.fixture
def stating(sighted, tmp_path):
    def make(stated):
        folder = shutil.copytree(sighted, tmp_path / "k3", copy_function=os.symlink)
        (folder / "generation_config.json").unlink(missing_ok=True)
        if stated is not None:
            (folder / "generation_config.json").write_text(json.dumps(stated))
        return folder

    return make


def settings_of(**stated):
    return GenerationSettings.from_checkpoint(GenerationConfig(**stated), [])


@pytest.mark.parametrize("options", [[], ["--temperature", "1"]])
def test_with_the_released_config_the_command_draws_from_the_whole_distribution(stating, capsys, options):
    arguments = ["generate", "Hi", "--model", str(stating(RELEASED)), "--max-new-tokens", "4", "--backend", "torch"]
    assistant = Assistant(build_parser().parse_args(arguments + options))
    assistant.load_model()
    torch.manual_seed(0)
    assistant.stream_reply(assistant.encode_text("Hi"), parser_prefix=[])
    torch.manual_seed(0)
    prompt = assistant.tokenizer.encode("Hi", return_tensors="pt")
    output = assistant.model.generate(prompt, do_sample=True, temperature=1.0, top_k=0, max_new_tokens=4)
    expected = assistant.tokenizer.parse_response(output[0, prompt.shape[1] :], prefix=[])["content"]
    assert capsys.readouterr().out == expected + "\n"


def test_old_defaults_in_config_json_are_not_the_checkpoints_choice(stating):
    folder = stating(None)
    text = (folder / "config.json").read_text()
    (folder / "config.json").unlink()
    (folder / "config.json").write_text(text)
    edit_config(folder, do_sample=False, top_k=50, max_length=20, num_beams=1, temperature=0.7)
    settings = GenerationSettings.from_checkpoint(KimiK3ForCausalLM.from_pretrained(folder).generation_config, [])
    assert settings == GenerationSettings(temperature=0.7, end_ids=settings.end_ids)


@pytest.mark.parametrize("stated", [None, {"_from_model_config": True, "do_sample": False}])
def test_a_choice_in_a_derived_generation_config_survives_saving(stating, tmp_path, stated):
    model = KimiK3ForCausalLM.from_pretrained(stating(stated), backend="torch")
    if stated is None:
        model.generation_config.do_sample = False
    model.save_pretrained(tmp_path / "saved")
    assert "_from_model_config" not in (tmp_path / "saved" / "generation_config.json").read_text()
    assert GenerationSettings.from_checkpoint(GenerationConfig.from_pretrained(tmp_path / "saved"), []).is_greedy


def test_a_greedy_checkpoint_samples_only_when_asked_to():
    greedy = settings_of(do_sample=False)
    assert greedy.with_choices(None, None).is_greedy and greedy.with_choices(0, 0.9).is_greedy
    assert not greedy.with_choices(None, 0.9).is_greedy and not settings_of().is_greedy


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "stated",
    [
        {},
        {"min_p": 0.3},
        {"typical_p": 0.5},
        {"do_sample": False, "no_repeat_ngram_size": 1},
        {"do_sample": True, "temperature": 2, "repetition_penalty": 3, "top_k": 7, "top_p": 0.9, "min_p": 0.5},
    ],
    ids=str,
)
def test_the_server_draws_from_the_distribution_that_generate_does(checkpoint, stated):
    logits = torch.tensor([3, 2.5, 2, 1.8, 1.5, 1, 0, -1])

    def fixed_logits(module, args, output):
        fixed = torch.full_like(output, -torch.inf)
        fixed[..., : len(logits)] = logits
        return fixed

    model = KimiK3ForCausalLM.from_pretrained(checkpoint(), dtype=torch.float32, backend="torch")
    model.lm_head.register_forward_hook(fixed_logits)
    settings = settings_of(eos_token_id=9, **stated)
    options = {"max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
    (scores,) = model.generate(torch.tensor([[0, 2]]), **options, **settings.generate_options()).scores
    shares = (scores[0, : len(logits)] * (1e6 if settings.is_greedy else 1)).softmax(0)

    sampler = Sampler(settings, seed=0)
    drawn = torch.tensor([sampler.sample(logits, [0, 2]).token_id for _ in range(1500)]).bincount(minlength=len(logits))
    assert (drawn / 1500).tolist() == pytest.approx(shares.tolist(), abs=0.04)
    assert not drawn[shares == 0].any()


@pytest.mark.slow
def test_both_honour_a_checkpoints_penalty_length_and_end_tokens(stating, capsys):
    folder = stating({"do_sample": False, "repetition_penalty": 1.5, "max_new_tokens": 5})
    chat = {"model": "kimi-k3", "messages": [{"role": "user", "content": "Hi"}], "reasoning_effort": "none"}
    command = ["generate", "Hi", "--no-thinking", "--model", str(folder), "--dtype", "float32", "--backend", "torch"]
    with running("--model", folder, "--backend", "torch") as client:
        reply = client.chat.completions.create(**chat)
    assert reply.usage.completion_tokens == 5
    assert main([*command, "--max-new-tokens", "5"]) == 0
    assert capsys.readouterr().out == reply.choices[0].message.content + "\n"

    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(2560))}))
    with running("--model", folder, "--backend", "torch") as client:
        (choice,) = client.chat.completions.create(**chat).choices
    assert (choice.finish_reason, choice.message.content) == ("stop", "")
    assert main(command) == 0
    assert capsys.readouterr().out == ""


def test_a_stated_max_length_counts_the_prompt():
    assert settings_of(max_length=30).default_reply_tokens(10, otherwise=100) == 20
    assert settings_of(max_length=30).default_reply_tokens(30, otherwise=100) == 100


def test_the_command_leaves_to_generate_what_only_the_server_lacks(stating, capsys):
    stated = {"do_sample": False, "min_new_tokens": 3, "eos_token_id": 97, "suppress_tokens": list(range(99, 2560))}
    stated |= {"bad_words_ids": [[token_id] for token_id in range(97)], "guidance_scale": 1.5, "max_length": 1}
    stated |= {"sequence_bias": [[[97], 100.0]]}
    assert main(["generate", "Hi there", "--raw", "--model", str(stating(stated)), "--backend", "torch"]) == 0
    assert capsys.readouterr().out == "bbb\n"


@pytest.mark.parametrize(
    "stated",
    [
        {"num_beams": 4},
        {"bad_words_ids": [[5]]},
        {"presence_penalty": 1.5},
        {"temperature": "0.6"},
        {"top_p": 90},
        {"top_k": 2.5},
        {"do_sample": "false"},
        {"eos_token_id": "[EOS]"},
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(stated):
    (name,) = stated
    with pytest.raises(ValueError, match=rf"generation_config\.json.* {name} "):
        settings_of(**stated)
