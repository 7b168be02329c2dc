"""What users get: the remote code and the built package, in new environments outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from helpers import ROOT, greedy, load, python, random_ids
from small_hub import serving_hub

from kimi_k3.cli.main import main
from kimi_k3.demo import MODEL
from kimi_k3.publisher import ENTRY_POINTS, MODELING, needed_files

PRELUDE = """
import importlib.util, json, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline
assert importlib.util.find_spec("kimi_k3") is None

def tokens(source):
    model = AutoModelForCausalLM.from_pretrained(source, trust_remote_code=True, dtype=torch.float32)
    assert type(model).__module__.startswith("transformers_modules.")
    return model, generated(model)

def generated(model):
    ids = torch.tensor(json.loads(sys.argv[1]))
    output = model.generate(ids, max_new_tokens=8, eos_token_id=None, do_sample=False)
    return [model.backend, output.tolist()]

def reply(source):
    # It also gives the number of replayed steps, and the ops that ran on the reference.
    generator = pipeline("text-generation", model=source, trust_remote_code=True)
    model, replays, fallbacks = generator.model, [], set()
    Ops, choose = type(model.ops), type(model.ops).choose
    Tape = importlib.import_module("..kernels.cpu_tape", type(model).__module__).Tape
    replay = Tape.replay

    def watched_choose(ops, op, *operands):
        chosen = choose(ops, op, *operands)
        fallbacks.update([op.__name__] if chosen is op else [])
        return chosen

    Ops.choose, Tape.replay = watched_choose, lambda *arguments: (replays.append(1), replay(*arguments))
    chat = [{"role": "user", "content": "Who are you?"}]
    message = generator(chat, do_sample=False, max_new_tokens=80)[0]["generated_text"][-1]
    Ops.choose, Tape.replay = choose, replay
    return generator, [message, model.backend, len(replays), sorted(fallbacks)]
"""
IDS = random_ids(1, 12)


class Environment:
    """A new virtual environment that links to this one's packages, apart from ours and any that are left out."""

    def __init__(self, folder, without=()):
        self.folder, self.python = folder, folder / "env" / "bin" / "python"
        self.settings = {"HF_HOME": str(folder / "hf"), "HF_HUB_OFFLINE": "1", "PYTHONPATH": ""}
        venv.create(folder / "env", symlinks=True)
        self.packages = Path(sysconfig.get_path("purelib", vars={"base": folder / "env"}))
        for path in Path(sysconfig.get_path("purelib")).iterdir():
            if "kimi_k3" not in path.name and not path.name.startswith(("__pycache__", *without)):
                (self.packages / path.name).symlink_to(path)

    def run(self, *command):
        done = subprocess.run(command, cwd=self.folder, env=os.environ | self.settings, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    def script(self, code):
        """Runs `code`, which sets `result`. Returns that and the standard error."""
        done = self.run(self.python, "-c", f"{PRELUDE}\n{code}\nprint(json.dumps(result))", json.dumps(IDS.tolist()))
        return json.loads(done.stdout.splitlines()[-1]), done.stderr

    def put_in_hub_cache(self, folder, repo):
        home, commit = self.folder / "hf" / "hub" / f"models--{repo.replace('/', '--')}", "1" * 40
        for part in "blobs", "refs":
            (home / part).mkdir(parents=True)
        (home / "refs" / "main").write_text(commit)
        for number, path in enumerate(path for path in folder.rglob("*") if path.is_file()):
            link = home / "snapshots" / commit / path.relative_to(folder)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(os.path.relpath(shutil.copyfile(path, home / "blobs" / f"{number:040x}"), link.parent))


def attached(source, out):
    assert main(["attach", str(source), str(out)]) == 0
    return out


def code_files(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*.py")}


@pytest.mark.slow
def test_from_a_folder_a_hub_cache_and_after_saving(checkpoint, tmp_path):
    environment = Environment(tmp_path)
    environment.put_in_hub_cache(attached(checkpoint(), tmp_path / "whole"), "someone/k3-tiny")
    result, _ = environment.script("""
model, from_folder = tokens("whole")
from_hub_model, from_hub = tokens("someone/k3-tiny")
from_hub_model.save_pretrained("saved")
result = [from_folder, from_hub, tokens("saved")[1]]
""")
    assert result == [["cpu", greedy(load(checkpoint()), IDS).tolist()]] * 3


def test_the_pipeline_from_a_folder_a_hub_cache_and_after_saving(tmp_path):
    environment = Environment(tmp_path)
    environment.put_in_hub_cache(attached(MODEL, tmp_path / "toy"), "someone/k3-toy")
    (first, *others), messages = environment.script("""
generator, from_folder = reply("toy")
generator.save_pretrained("saved")
result = [from_folder, reply("someone/k3-toy")[1], reply("saved")[1]]
""")
    message, backend, replays, fallbacks = first
    assert message["reasoning_content"] and message["content"]
    assert backend == "cpu" and replays > 10 and fallbacks == []
    assert others == [first] * 2
    assert 1 <= messages.count("A new version of the following files") <= len(ENTRY_POINTS)
    assert code_files(tmp_path / "saved") == code_files(tmp_path / "toy") == set(needed_files(MODELING))


@pytest.mark.slow
def test_k31_loads_beside_k3_with_no_warning(sighted, sighted_k31, tmp_path):
    environment = Environment(tmp_path)
    attached(sighted, tmp_path / "k3")
    attached(sighted_k31, tmp_path / "k31")
    (types, outputs), messages = environment.script("""
from transformers import AutoProcessor
from trl.trainer.utils import create_model_from_path
model, from_folder = tokens("k31")
k3, from_k3 = tokens("k3")
model.save_pretrained("saved")
AutoProcessor.from_pretrained("k31", trust_remote_code=True).save_pretrained("saved")
assert AutoTokenizer.from_pretrained("saved", trust_remote_code=True).encode("Hi")
generator = pipeline("text-generation", model="saved", trust_remote_code=True, dtype=torch.float32)
trained = create_model_from_path("saved", trust_remote_code=True)
types = [x.config.model_type for x in (k3, model, generator.model, trained)]
result = [types, [from_k3, from_folder, generated(generator.model), generated(trained)]]
""")
    assert types == ["kimi_k3", *["kimi_k31"] * 3]
    assert outputs == [["cpu", greedy(load(folder), IDS).tolist()] for folder in (sighted, *[sighted_k31] * 3)]
    assert "kimi_k3" not in messages and "Warning" not in messages


@pytest.mark.slow
def test_the_first_download_warns_at_most_once_for_each_entry_point(tmp_path):
    environment = Environment(tmp_path)
    with serving_hub(attached(MODEL, tmp_path / "toy")) as endpoint:
        environment.settings |= {"HF_ENDPOINT": endpoint, "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
        (message, backend, replays, fallbacks), messages = environment.script('result = reply("someone/k3-toy")[1]')
    assert message["content"] and backend == "cpu" and replays > 10 and fallbacks == []
    assert 1 <= messages.count("A new version of the following files") <= len(ENTRY_POINTS)
    assert "- network/moe.py" in messages


@pytest.mark.slow
def test_an_adapter_is_saved_without_code_and_a_pickle_opens_in_a_new_process(checkpoint, tmp_path):
    environment = Environment(tmp_path)
    attached(checkpoint(), tmp_path / "whole")
    (first, adapted, reloaded), _ = environment.script("""
from peft import LoraConfig
model, first = tokens("whole")
torch.save(model, "model.pickle")
model.add_adapter(LoraConfig(init_lora_weights=False))
model.save_pretrained("adapter")
other, _ = tokens("whole")
other.load_adapter("adapter")
torch.set_grad_enabled(False)
result = [first, *(x(torch.tensor([[5, 6]])).logits.tolist() for x in (model, other))]
""")
    assert adapted == reloaded and code_files(tmp_path / "adapter") == set()
    result, _ = environment.script("""
from transformers.dynamic_module_utils import init_hf_modules
init_hf_modules()
result = generated(torch.load("model.pickle", weights_only=False))
""")
    assert result == first


@pytest.mark.slow
@pytest.mark.parametrize("numba", ["missing", "changed"])
def test_without_a_working_numba_there_is_one_warning_and_then_plain_torch(checkpoint, tmp_path, numba):
    environment, source = Environment(tmp_path, without=("numba", "llvmlite")), checkpoint("tiny-linear")
    if numba == "changed":
        (environment.packages / "llvmlite.py").write_text("raise TypeError('an argument has gone')")
    environment.put_in_hub_cache(attached(source, tmp_path / "text"), "someone/k3-text")
    result, messages = environment.script("""
result = [tokens("someone/k3-text")[1], tokens("someone/k3-text")[1]]
try:
    AutoModelForCausalLM.from_pretrained("text", trust_remote_code=True, backend="cpu")
except RuntimeError as error:
    result.append(str(error))
""")
    assert result[:2] == [["torch", greedy(load(source), IDS).tolist()]] * 2 and "Numba" in result[2]
    assert messages.count("Using plain torch") == 1


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_first_command_works_once_installed(tmp_path, origin):
    environment, offline = Environment(tmp_path), ["--no-deps", "--no-index", "--no-build-isolation", "--quiet"]
    project = tmp_path / "project"
    shutil.copytree(ROOT, project, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    if origin == "wheel":
        environment.run(sys.executable, "-m", "pip", "wheel", *offline, project)
        (package,) = tmp_path.glob("*.whl")
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for step in ["init"], ["add", "."], [*author, "commit", "--message", "Test"]:
            environment.run("git", "-C", project, *step)
        package = f"kimi-k3[serve] @ git+file://localhost{project}"
    environment.run(environment.python, "-m", "pip", "install", *offline, package)
    shutil.rmtree(project)
    command = environment.python.with_name("kimi-k3")
    assert len(environment.run(command, "generate", "Who are you?").stdout.split()) > 3
    environment.run(command, "attach", "demo", "toy")
    assert (tmp_path / "toy" / "kernels" / "cpu_matmul.py").exists()
    environment.run(environment.python, "-m", "pip", "uninstall", "--yes", "kimi-k3")
    assert not (environment.packages / "kimi_k3").exists()  # Anything left there would hide an editable install.


def test_the_tests_import_the_checkout_beside_a_folder_that_an_install_left(tmp_path):
    (tmp_path / "kimi_k3" / "kernels" / "__pycache__").mkdir(parents=True)
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import kimi_k3; print(kimi_k3.__file__)"
    assert python("-c", code).strip() == str(ROOT / "__init__.py")
