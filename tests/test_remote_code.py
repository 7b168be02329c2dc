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
from helpers import ROOT, greedy, load, random_ids

from kimi_k3.cli.main import main
from kimi_k3.demo import MODEL

PRELUDE = """
import importlib.util, json, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline
assert importlib.util.find_spec("kimi_k3") is None

def tokens(source):
    model = AutoModelForCausalLM.from_pretrained(source, trust_remote_code=True, dtype=torch.float32)
    assert type(model).__module__.startswith("transformers_modules.")
    ids = torch.tensor(json.loads(sys.argv[1]))
    output = model.generate(ids, max_new_tokens=8, eos_token_id=None, do_sample=False)
    return model, [model.backend, output.tolist()]

def reply(source):
    generator = pipeline("text-generation", model=source, trust_remote_code=True)
    chat = [{"role": "user", "content": "Who are you?"}]
    return generator, generator(chat, do_sample=False, max_new_tokens=80)[0]["generated_text"][-1]
"""
IDS = random_ids(1, 12)


class Environment:
    """A new virtual environment that links to this one's packages, apart from ours and any that are left out."""

    def __init__(self, folder, without=()):
        self.folder, self.python = folder, folder / "env" / "bin" / "python"
        venv.create(folder / "env", symlinks=True)
        self.packages = Path(sysconfig.get_path("purelib", vars={"base": folder / "env"}))
        for path in Path(sysconfig.get_path("purelib")).iterdir():
            if "kimi_k3" not in path.name and not path.name.startswith(("__pycache__", *without)):
                (self.packages / path.name).symlink_to(path)

    def run(self, *command):
        settings = {"HF_HOME": str(self.folder / "hf"), "HF_HUB_OFFLINE": "1", "PYTHONPATH": ""}
        done = subprocess.run(command, cwd=self.folder, env=os.environ | settings, capture_output=True, text=True)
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
    (first, *others), _ = environment.script("""
generator, from_folder = reply("toy")
generator.save_pretrained("saved")
result = [from_folder, reply("someone/k3-toy")[1], reply("saved")[1]]
""")
    assert first["reasoning_content"] and first["content"] and others == [first] * 2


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
        package = f"git+{project.as_uri()}"
    environment.run(environment.python, "-m", "pip", "install", *offline, package)
    shutil.rmtree(project)
    command = environment.python.with_name("kimi-k3")
    assert len(environment.run(command, "generate", "Who are you?").stdout.split()) > 3
    environment.run(command, "attach", "demo", "toy")
    assert (tmp_path / "toy" / "kernels" / "cpu_matmul.py").exists()
