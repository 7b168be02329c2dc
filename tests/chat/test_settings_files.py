"""A settings file that exists and cannot be read is an error that names it."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from helpers import load as load_model
from peft import LoraConfig
from small_hub import serving_hub

from kimi_k3 import KimiK3ForCausalLM, TikTokenTokenizer
from kimi_k3.cli.main import main
from kimi_k3.demo import MODEL

MODEL_FILES = ["config.json", "generation_config.json"]
TOKENIZER_FILES = [
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.json",
    "chat_template.jinja",
]
DAMAGES = {
    "syntax": lambda path: path.write_text('{"a": "{% if",}'),
    "empty": lambda path: path.write_text(""),
    "utf-16": lambda path: path.write_text("{}", encoding="utf-16"),
    "dangling link": lambda path: path.symlink_to("gone"),
    "folder": lambda path: path.mkdir(),
}


@pytest.fixture
def folder(sighted, tmp_path):
    return shutil.copytree(sighted, tmp_path / "source", copy_function=os.symlink)


def load(folder, name):
    return (KimiK3ForCausalLM if name in MODEL_FILES else TikTokenTokenizer).from_pretrained(folder)


def replace(path, text, **options):
    path.unlink(missing_ok=True)
    path.write_text(text, **options)


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", MODEL_FILES + TOKENIZER_FILES)
def test_our_classes_name_an_unreadable_file(folder, name, damage):
    (folder / name).unlink(missing_ok=True)
    DAMAGES[damage](folder / name)
    with pytest.raises((OSError, ValueError), match=f"source/{name}"):
        load(folder, name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.json", "[1]"),
        ("generation_config.json", "null"),
        ("generation_config.json", '{"do_sample": "false"}'),
        ("generation_config.json", '{"max_new_tokens": "many"}'),
        ("generation_config.json", "\ufeff{}"),
        ("tokenizer_config.json", "\ufeff{}"),
        ("tokenizer_config.json", '{"added_tokens_decoder": []}'),
        ("tokenizer_config.json", '{"chat_template": "{% if"}'),
        ("chat_template.json", "{}"),
    ],
)
def test_json_that_transformers_cannot_use_is_named(folder, name, text):
    replace(folder / name, text, encoding="utf-8")
    with pytest.raises((OSError, ValueError), match=f"source/{name}"):
        load(folder, name)


def test_an_adapters_base_has_its_settings_checked_and_kept(folder, tmp_path):
    model = load_model(folder, backend="torch")
    model.add_adapter(LoraConfig(target_modules=["o_proj"]))
    model.save_pretrained(tmp_path / "adapter")
    loaded = type(model).from_pretrained(tmp_path / "adapter", backend="torch")
    assert loaded.processor_settings == {"media_proc_cfg": {"in_patch_limit": 12}}
    replace(folder / "generation_config.json", '{"temperature": 0.6,}')
    with pytest.raises(ValueError, match=r"source/generation_config\.json"):
        type(model).from_pretrained(tmp_path / "adapter")


@pytest.mark.mostly_slow
@pytest.mark.parametrize("command", ["generate", "attach", "prepare"])
@pytest.mark.parametrize("name", ["generation_config.json", "tokenizer_config.json", "chat_template.jinja"])
def test_the_commands_name_a_dangling_link(folder, tmp_path, capsys, command, name):
    (folder / name).unlink(missing_ok=True)
    (folder / name).symlink_to("gone")
    arguments = ["Hi", "--model", folder] if command == "generate" else [folder, tmp_path / "out"]
    assert main([command, *map(str, arguments)]) == 1
    assert f"source/{name}" in capsys.readouterr().err
    assert not (tmp_path / "out" / "config.json").exists()


@pytest.mark.slow
def test_a_copy_of_files_saved_on_windows_loads_as_the_clean_ones(folder, tmp_path):
    replace(folder / "generation_config.json", '{\n"top_k": 3}', encoding="utf-8-sig", newline="\r\n")
    replace(folder / "tokenizer_config.json", '{\n"padding_side": "left"}', newline="\r\n")
    assert main(["prepare", str(folder), str(tmp_path / "out")]) == 0
    assert KimiK3ForCausalLM.from_pretrained(tmp_path / "out").generation_config.top_k == 3
    assert TikTokenTokenizer.from_pretrained(tmp_path / "out").padding_side == "left"


@pytest.mark.slow
def test_auto_classes_the_pipeline_and_hub_ids_name_an_unreadable_file(tmp_path):
    names = ["generation_config.json", "tokenizer_config.json"]
    assert main(["attach", str(MODEL), str(tmp_path / names[0])]) == 0
    shutil.copytree(tmp_path / names[0], tmp_path / names[1], symlinks=True)
    for name in names:
        replace(tmp_path / name / name, '{"temperature": 0.6,}')
    shutil.copytree(tmp_path / names[0], tmp_path / "link", symlinks=True)
    (tmp_path / "link" / "preprocessor_config.json").unlink()
    (tmp_path / "link" / "preprocessor_config.json").symlink_to("gone")
    (tmp_path / "hub").mkdir()
    for name in names:
        shutil.copy(tmp_path / name / name, tmp_path / "hub")
    script = """
import json
from transformers import AutoModelForCausalLM, AutoProcessor, AutoTokenizer, pipeline
from kimi_k3 import KimiK3ForCausalLM, TikTokenTokenizer

def complaint(load, *args, **kwargs):
    try:
        load(*args, **kwargs, trust_remote_code=True)
    except Exception as error:
        return str(error)

assert "link/preprocessor_config.json" in complaint(AutoProcessor.from_pretrained, "link")
print(json.dumps([
    [
        complaint(AutoModelForCausalLM.from_pretrained, "generation_config.json"),
        complaint(pipeline, "text-generation", "generation_config.json"),
        complaint(KimiK3ForCausalLM.from_pretrained, "me/k3"),
    ],
    [
        complaint(AutoTokenizer.from_pretrained, "tokenizer_config.json"),
        complaint(AutoProcessor.from_pretrained, "tokenizer_config.json"),
        complaint(pipeline, "text-generation", "tokenizer_config.json"),
        complaint(TikTokenTokenizer.from_pretrained, "me/k3"),
    ],
]))
"""
    with serving_hub(tmp_path / "hub") as endpoint:
        caches = {"HF_MODULES_CACHE": str(tmp_path / "modules"), "HF_HUB_CACHE": str(tmp_path / "cache")}
        environment = os.environ | caches | {"HF_ENDPOINT": endpoint, "HF_HUB_OFFLINE": "0"}
        result = subprocess.run(
            [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
    assert result.returncode == 0, result.stderr
    for name, complaints in zip(names, json.loads(result.stdout), strict=True):
        for complaint in complaints:
            assert f"/{name}" in complaint and "JSON object" in complaint
