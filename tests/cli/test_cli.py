import json
import os
import shutil
import subprocess
import sys

import pytest
from helpers import digests, edit_config

from kimi_k3 import KimiK3ForCausalLM, TikTokenTokenizer
from kimi_k3.demo import MODEL

GREEDY = ["--temperature", "0"]


def replies(*questions, opening=(), **options):
    """What the library itself answers, each turn from a cold start."""
    model, tokenizer = KimiK3ForCausalLM.from_pretrained(MODEL), TikTokenTokenizer.from_pretrained(MODEL)
    messages = list(opening)
    for question in questions:
        messages.append({"role": "user", "content": question})
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", **options)
        prompt, output = ids["input_ids"][0], model.generate(**ids, do_sample=False, max_new_tokens=200)[0]
        messages.append(tokenizer.parse_response(output[len(prompt) :], prefix=prompt))
    return [message for message in messages if message["role"] == "assistant"]


def test_generate_prints_the_answer_and_keeps_reasoning_apart(run):
    (want,) = replies("Who are you?")
    code, out, err = run("generate", "Who are you?", *GREEDY)
    assert (code, out) == (0, want["content"] + "\n") and want["reasoning_content"] in err
    assert run("generate", "-", *GREEDY, stdin=b"\xef\xbb\xbfWho are you?")[1] == out


def test_generate_options_reach_the_prompt(run):
    (want,) = replies("Hello", opening=[{"role": "system", "content": "Be brief."}], thinking=False)
    assert run("generate", "Hello", "--system", "Be brief.", "--no-thinking", *GREEDY)[1] == want["content"] + "\n"


def test_raw_text_is_continued_and_a_seed_repeats_it(run):
    def sample(seed):
        return run("generate", "--raw", "The old man", "--max-new-tokens", 12, "--temperature", 1, "--seed", seed)

    assert sample(1)[1] == sample(1)[1] != sample(2)[1]
    assert "limit of 12 new tokens" in sample(1)[2]


def test_chat_with_its_kept_cache_equals_cold_turns(run):
    want = replies("Hello", "Who are you?", "Thanks!")
    code, out, _ = run("chat", *GREEDY, stdin=b"Hello\n\nWho are you?\nThanks!\n")
    assert (code, out) == (0, "".join(reply["content"] + "\n" for reply in want))


@pytest.mark.slow
def test_a_reader_that_leaves_early_causes_no_traceback():
    command = [sys.executable, "-c", "import sys, kimi_k3.cli.main as cli; sys.exit(cli.main())", "generate", "Hello"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert b"Error" not in process.stderr.read() and process.wait() == 141


def test_attach_links_the_data_and_leaves_the_source_alone(run, tmp_path):
    source, out = shutil.copytree(MODEL, tmp_path / "source"), tmp_path / "deep" / "out"
    (source / "modeling_kimi_k3.py").write_text("raise SystemExit('the released code must not run')")
    before = digests(source)
    assert run("attach", source, out)[0] == 0
    links = {path.name for path in out.iterdir() if path.is_symlink()}
    assert links == {"tiktoken.model", *(path.name for path in source.glob("model*safetensors*"))}
    (out / "generation_config.json").write_text('{"top_k": 3}')
    code = (out / "pretrained.py").read_text()
    (out / "pretrained.py").write_text("")
    assert run("attach", source, out)[0] == 0
    assert (out / "pretrained.py").read_text() == code and (
        out / "generation_config.json"
    ).read_text() == '{"top_k": 3}'
    TikTokenTokenizer.from_pretrained(out).save_pretrained(out)
    assert digests(source) == before


def test_attach_keeps_a_released_config(run, checkpoint, tmp_path):
    assert "no tokenizer" in run("attach", checkpoint(), tmp_path)[1]
    old, new = (json.loads((folder / "config.json").read_text()) for folder in (checkpoint(), tmp_path))
    old_map, new_map = old.pop("auto_map"), new.pop("auto_map")
    assert old == new and {name for name in old_map if old_map[name] != new_map[name]} == {"AutoModel"}


def test_attach_refuses_to_write_over_anything(run, copied, tmp_path):
    other = shutil.copytree(copied, tmp_path / "other")
    (tmp_path / "link").symlink_to(copied)
    before = digests(tmp_path)
    for out in copied, copied / "inside", tmp_path / "link", other, other / "config.json", tmp_path:
        assert run("attach", copied, out)[0] == 1
    assert digests(tmp_path) == before


def test_inspect(run, checkpoint):
    code, out, _ = run("inspect", checkpoint())
    assert code == 0 and "6 KDA and 3 MLA layers" in out and "940kB of MXFP4" in out and "3 of 12 experts" in out
    assert "of floats" in run("inspect", checkpoint("tiny-linear"))[1]
    out = run("inspect", checkpoint(), "--max-memory", "1MB")[1]
    assert "940kB of MXFP4, on disk" in out and "tokens a second" in out
    code, _, err = run("inspect", checkpoint(), "--max-memory", "1KB")
    assert code == 1 and "at least" in err and err.count("\n") == 1


def test_a_budget_gives_the_same_reply_and_a_hit_rate(run):
    command = "generate", "Who are you?", "--temperature", "0", "--max-new-tokens", "12", "--no-thinking"
    _, out, err = run(*command, "--max-memory", "4MB", "--report")
    assert out == run(*command)[1] and "Hit rate" in err


@pytest.mark.parametrize("command", ["inspect", "attach"])
def test_a_damaged_checkpoint_gives_one_line(run, copied, tmp_path, command):
    def complaint():
        code, out, err = run(command, copied, *[tmp_path / "out"] * (command == "attach"))
        assert (code, out, err.count("\n")) == (1, "", 1) and not (tmp_path / "out").exists()
        return err

    shard = copied / "model-00003-of-000011.safetensors"
    os.truncate(shard, shard.stat().st_size - 1)
    assert shard.name in complaint()
    (copied / "model.safetensors.index.json").write_text("{")
    assert "model.safetensors.index.json" in complaint()
    edit_config(copied, num_nextn_predict_layers=1)
    assert "num_nextn_predict_layers" in complaint()
    (copied / "config.json").write_text("[1]")
    assert "config.json" in complaint()


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        ([], "command"),
        (["generate", ""], "empty"),
        (["generate", "Hi", "--model", "./nowhere"], "nowhere"),
        (["generate", "Hi", "--max-new-tokens", "0"], "--max-new-tokens"),
        (["generate", "Hi", "--temperature", "nan"], "--temperature"),
        (["generate", "Hi", "--effort", "medium"], "--effort"),
        (["generate", "Hi", "--raw", "--system", "x"], "--system"),
    ],
)
def test_a_mistake_gives_one_line(run, arguments, word):
    code, out, err = run(*arguments)
    assert code and not out and err.count("\n") == 1 and word in err


def test_the_cpu_back_end_without_numba_is_one_line(run, monkeypatch):
    def import_kernels():
        raise ModuleNotFoundError("No module named 'numba'")

    monkeypatch.setattr("kimi_k3.ops.dispatch.cpu_kernels", import_kernels)
    code, _, err = run("generate", "Hi", "--backend", "cpu")
    assert code == 1 and err.count("\n") == 1 and "need Numba" in err
