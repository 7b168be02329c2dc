"""`kimi-k3 prune` and `kimi-k3 compare`."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from helpers import assert_equal, digests, greedy, load, logits, random_ids, stored
from safetensors.torch import save_file

from kimi_k3 import TikTokenTokenizer, choose_experts, compare_models, read_samples, score_experts, write_pruned
from kimi_k3.cli.main import main
from kimi_k3.cli.shard_copy import ShardCopy
from kimi_k3.demo import MODEL
from kimi_k3.evaluation.batches import Batch

TEXT = (
    "Once upon a time, an old man walked to the garden. He had never seen such a fox, and he sat down to dinner. " * 2
)
SHORT_ROWS = ("--context", 16, "--batch-tokens", 16)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(TEXT)
    return path


@pytest.fixture(scope="module")
def pruned_demo(text, tmp_path_factory):
    """Tests must not write to it."""
    out = tmp_path_factory.mktemp("pruned")
    assert main(list(map(str, ["prune", "demo", out, "--keep", 8, "--calibration", text, *SHORT_ROWS]))) == 0
    return out


def kept_in(folder):
    return {int(index): ids for index, ids in json.loads((folder / "kept_experts.json").read_text()).items()}


def assert_is_pruned(source, out):
    """The tensors are the source's own, and the model is the whole one with the other experts ruled out."""
    kept, expected = kept_in(out), {}
    for name, tensor in stored(source).items():
        parts = name.split(".")
        if "block_sparse_moe.gate." in name:
            tensor = tensor[kept[int(parts[parts.index("layers") + 1])]]
        elif "experts" in parts:
            own, place = kept[int(parts[parts.index("layers") + 1])], parts.index("experts") + 1
            if int(parts[place]) not in own:
                continue
            parts[place] = str(own.index(int(parts[place])))
        expected[".".join(parts)] = tensor
    found = stored(out)
    assert found.keys() == expected.keys()
    assert all(found[name].dtype == x.dtype and torch.equal(found[name], x) for name, x in expected.items())

    whole, pruned, ids = load(source), load(out), random_ids(2, 20)
    before = logits(whole, ids)
    for index, own in kept.items():
        bias = whole.get_decoder().layers[index].block_sparse_moe.gate.e_score_correction_bias
        bias[[expert for expert in range(len(bias)) if expert not in own]] = -torch.inf
    assert_equal(logits(pruned, ids), logits(whole, ids), 1e-5)
    assert not torch.allclose(logits(pruned, ids), before, atol=1e-2)
    assert torch.equal(greedy(pruned, ids), greedy(whole, ids))


def test_the_demo_keeps_its_best_experts(pruned_demo, text):
    assert_is_pruned(MODEL, pruned_demo)
    model = load(MODEL, "auto")
    scores = score_experts(model, read_samples(text, TikTokenTokenizer.from_pretrained(MODEL), 16), batch_tokens=16)
    assert kept_in(pruned_demo) == choose_experts(scores, 8, model.config)
    config = json.loads((pruned_demo / "config.json").read_text())
    assert config["num_experts"] == 8 and "n_routed_experts_per_layer" not in config


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sighted", "sighted_k31", "prepared", "uneven", "grouped floats", "one file"])
def test_each_layout(kind, request, run, checkpoint, text, tmp_path):
    small = {"vocab_size": 2560, "num_hidden_layers": 3}
    source = tmp_path / "source"
    if kind.startswith("sighted"):
        source = request.getfixturevalue(kind)
    elif kind == "prepared":
        assert run("prepare", checkpoint(**small), source, "--bits", 4)[0] == 0
    elif kind == "uneven":
        shutil.copytree(checkpoint(**small, n_routed_experts_per_layer=[0, 4, 12]), source)
    else:
        shutil.copytree(checkpoint("tiny-packed" if kind == "one file" else "tiny-linear", **small), source)
    if not kind.startswith("sighted"):
        for name in "tiktoken.model", "tokenizer_config.json":
            shutil.copy(MODEL / name, source)
    before = digests(source)
    assert run("prune", source, tmp_path / "out", "--keep", 6, "--calibration", text)[0] == 0
    assert digests(source) == before
    assert_is_pruned(source, tmp_path / "out")
    assert {len(own) for own in kept_in(tmp_path / "out").values()} == ({4, 6} if kind == "uneven" else {6})


@pytest.mark.slow
def test_python_prunes_unevenly_and_leaves_out_empty_shards(checkpoint, tmp_path):
    original, source = checkpoint("tiny-linear", num_hidden_layers=3), tmp_path / "source"
    source.mkdir()
    shutil.copy(original / "config.json", source)
    tensors = stored(original)
    weight_map = {name: f"{'b' if '.experts.1.' in name else 'a'}.safetensors" for name in tensors}
    for shard in set(weight_map.values()):
        save_file({name: x for name, x in tensors.items() if weight_map[name] == shard}, source / shard)
    (source / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))

    kept = {1: [11, 0, 3, 4, 6, 9], 2: torch.tensor([0, 2, 3, 5, 6, 7, 8, 9, 10])}
    for changes, words in (
        ({1: [0, 1, 2, 4, 8, 9]}, "as many experts of each group"),
        ({1: [0, 0, 4, 5, 8, 9]}, "distinct"),
        ({1: [-1, 0, 4, 5, 8, 9]}, "from 0 to 11"),
        ({0: [1]}, r"layers \[1, 2\]"),
    ):
        with pytest.raises(ValueError, match=words):
            write_pruned(source, tmp_path / "out", kept | changes)
    write_pruned(source, tmp_path / "out", kept)
    assert_is_pruned(source, tmp_path / "out")
    assert not (tmp_path / "out" / "b.safetensors").exists()
    with pytest.raises(FileExistsError, match="same experts"):
        write_pruned(source, tmp_path / "out", kept | {1: [11, 0, 2, 4, 6, 9]})


def interrupt_third_call(monkeypatch, kind, name):
    method, calls = getattr(kind, name), []

    def interrupted(*arguments, **options):
        calls.append(method(*arguments, **options))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return calls[-1]

    monkeypatch.setattr(kind, name, interrupted)
    return calls


@pytest.mark.slow
def test_an_interrupted_run_resumes_to_the_same_bytes(run, pruned_demo, text, tmp_path, monkeypatch):
    out, other = tmp_path / "out", tmp_path / "other.txt"
    other.write_text(TEXT.replace("fox", "hen"))
    command = "prune", "demo", out, "--keep", 8, "--context", 16, "--calibration", text
    num_batches = len(read_samples(text, TikTokenTokenizer.from_pretrained(MODEL), 16))
    batches, shards = (
        interrupt_third_call(monkeypatch, Batch, "run"),
        interrupt_third_call(monkeypatch, ShardCopy, "write"),
    )
    assert run(*command, "--batch-tokens", 16)[0] == 130 and not list(out.glob("*.safetensors"))

    before = digests(out)
    for arguments, words in (
        ([*command, "--keep", 9], "--keep 8"),
        ([*command, "--context", 17], "--context 16"),
        ([*command, "--dtype", "float32"], "--dtype auto"),
        ([*command[:-1], other], "same calibration"),
        ([*command[:-2], "--scores", pruned_demo / "expert_scores.json"], "same scores"),
        (["prune", shutil.copytree(MODEL, tmp_path / "new", copy_function=shutil.copy), *command[2:]], "other sizes"),
    ):
        code, _, err = run(*arguments)
        assert code == 1 and words in err and digests(out) == before

    assert run(*command)[0] == 130 and len(list(out.glob("*.safetensors"))) == 2 and not (out / "config.json").exists()
    assert run(*command)[0] == 0 and digests(out) == digests(pruned_demo)
    assert (len(batches), len(shards)) == (num_batches + 1, 5 + 1)  # Only the interrupted work was done again.
    assert "pruned already" in run(*command)[1] and digests(out) == digests(pruned_demo)


@pytest.mark.slow
def test_saved_scores_serve_another_size(run, pruned_demo, tmp_path):
    scores = "--scores", pruned_demo / "expert_scores.json"
    assert run("prune", "demo", tmp_path / "out", "--keep", 4, *scores)[0] == 0
    assert all(len(own) == 4 and {*own} < {*kept_in(pruned_demo)[i]} for i, own in kept_in(tmp_path / "out").items())
    assert "other numbers of experts" in run("prune", pruned_demo, tmp_path / "again", "--keep", 4, *scores)[2]
    load(MODEL).save_pretrained(tmp_path / "other")
    assert "made from shards of other" in run("prune", tmp_path / "other", tmp_path / "again", "--keep", 4, *scores)[2]


@pytest.mark.slow
def test_what_cannot_be_pruned_is_refused_before_anything_is_written(run, checkpoint, text, tmp_path):
    (tmp_path / "bad.jsonl").write_text('{"prompt": "a", "completion": "b"}\n{"prompt"\n')
    for source, options, words in (
        ("demo", ["--keep", 2], "each token uses 3"),
        ("demo", ["--keep", 16], "prune nothing"),
        ("demo", ["--max-memory", "1KB"], "needs at least"),
        ("demo", ["--calibration", tmp_path / "none.txt"], "none.txt"),
        ("demo", ["--calibration", tmp_path / "bad.jsonl"], "bad.jsonl, line 2"),
        (checkpoint(), [], "no tokenizer"),
    ):
        code, _, err = run("prune", source, tmp_path / "out", "--keep", 8, "--calibration", text, *options)
        assert code == 1 and words in err.splitlines()[-1] and not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_hub_id_is_checked_before_it_is_fetched(run, hub, pruned_demo, text):
    hub.commit(MODEL)
    command = "prune", "me/k3", "out", "--keep", 8, "--calibration", text, *SHORT_ROWS
    assert run(*command, "--max-memory", "1KB")[0] == 1 and not hub.shards_with_weights_sent()
    assert run("compare", "me/k3", pruned_demo, text, "--max-memory", "1KB")[0] == 1
    assert not hub.shards_with_weights_sent()
    naming_the_source = dict.fromkeys([Path("pruned.json"), Path("expert_scores.json")])
    assert run(*command)[0] == 0
    assert digests(Path("out")) | naming_the_source == digests(pruned_demo) | naming_the_source


@pytest.mark.slow
def test_compare_prints_the_figures_and_refuses_another_tokenizer(run, pruned_demo, text, tmp_path):
    code, out, _ = run("compare", "demo", pruned_demo, text, "--dtype", "float32", "--max-memory", "8MB")
    samples = read_samples(text, TikTokenTokenizer.from_pretrained(MODEL))
    *figures, agreement = compare_models(load(MODEL), load(pruned_demo), samples)
    assert code == 0
    assert list(map(float, re.findall(r"\d[\d.]*", out))) == pytest.approx([*figures, 100 * agreement], rel=2e-3)
    assert "half of --max-memory" in run("compare", "demo", "demo", text, "--max-memory", "1KB")[2]

    other = shutil.copytree(MODEL, tmp_path / "other")
    *lines, first, second = (other / "tiktoken.model").read_text().splitlines()
    (a, rank_a), (b, rank_b) = first.split(), second.split()
    (other / "tiktoken.model").write_text("\n".join([*lines, f"{b} {rank_a}", f"{a} {rank_b}"]))
    code, _, err = run("compare", "demo", other, text)
    assert code == 1 and f"different tokenizers, which first disagree at the id {rank_a}" in err
