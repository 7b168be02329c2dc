"""Write one of each thing that users can store, with its logits: `make_release_data.py ARCHIVE.tar.xz`.

Run it with a release's `kimi_k3` installed. test_released_files.py checks that the present code opens the archive.
"""

import contextlib
import os
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
from make_checkpoint import PRESETS, write_checkpoint
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

from kimi_k3 import KimiK3Cache, KimiK3ForConditionalGeneration
from kimi_k3.cli.main import main

ADAPTERS = {"all-linear": "all-linear", "expert-adapter": ["w1", "w2", "layer_w3"]}
CACHED_TOKENS = 9


def load(folder):
    return KimiK3ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32, backend="torch")


def write_cache(model, ids, path):
    cache = KimiK3Cache(model.config)
    model(ids[:, :CACHED_TOKENS], past_key_values=cache)
    cache.save(path, model)


@torch.no_grad()
def write_files():
    torch.manual_seed(0)
    ids = torch.randint(128, (1, 12))
    write_checkpoint(Path("source"), PRESETS["tiny"] | {"num_hidden_layers": 4, "num_experts": 6})
    assert main(["attach", "source", "attached"]) == main(["prepare", "source", "prepared", "--bits=4"]) == 0
    for link in [path for path in Path("attached").iterdir() if path.is_symlink()]:
        link.unlink()
        link.symlink_to(Path("..", "source", link.name))
    load("source").save_pretrained("saved")
    expected = {name: load(name)(ids).logits for name in ("attached", "prepared", "saved")}
    write_cache(load("attached"), ids, "cache.safetensors")

    for name, targets in ADAPTERS.items():
        settings = LoraConfig(r=2, target_modules=targets, init_lora_weights=False, lora_alpha=1)
        adapted = get_peft_model(load("attached"), settings)
        adapted.save_pretrained(name)
        Path(name, "README.md").unlink()
        expected[name] = adapted(ids).logits
        write_cache(adapted, ids, f"{name}/cache.safetensors")
    save_file(expected | {"input_ids": ids}, "expected.safetensors")


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    archive = os.path.abspath(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("source").mkdir()
        write_files()
        with tarfile.open(archive, "w:xz", preset=9) as file:
            for name in sorted(os.listdir()):
                file.add(name, filter=anonymous)
