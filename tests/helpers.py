import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

import kimi_k3

DATA = Path(__file__).parent / "data"
ROOT = Path(__file__).resolve().parents[1]
TINY_PRESETS = ["tiny", "tiny-float", "tiny-packed", "tiny-linear"]
# These changes make `tiny` a short K3.1, in which even a brief prompt has more tokens than are picked.
INDEXER = {"num_hidden_layers": 5, "index_topk": 6, "index_num_heads": 16, "index_head_dim": 24}


def kernels_by_name(table):
    """The kernels in a back end's table, as attributes with their ops' names."""
    return SimpleNamespace(**{op.__name__: kernel.forward for op, kernel in table.items()})


def load(folder, dtype=torch.float32, **options):
    whole = "text_config" in json.loads((folder / "config.json").read_text())
    kind = kimi_k3.KimiK3ForConditionalGeneration if whole else kimi_k3.KimiK3ForCausalLM
    return kind.from_pretrained(folder, dtype=dtype, **options)


def min_budget(folder, **options):
    """As the refusal of one byte gives it."""
    with pytest.raises(ValueError, match="at least") as refusal:
        load(folder, max_memory={"cpu": 1}, **options)
    return int(re.search(r"at least ([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))


def experts_on_disk(*layers):
    return {"": "cpu"} | {f"language_model.model.layers.{index}.block_sparse_moe.experts": "disk" for index in layers}


def open_files(folder):
    """Handles and mappings, on Linux."""
    handles = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    return [line for line in handles + Path("/proc/self/maps").read_text().splitlines() if str(folder) in line]


def python(*arguments, timeout=400):
    """Its standard output. Nothing is fetched, and remote code is copied to a folder of its own."""
    with tempfile.TemporaryDirectory() as home:
        settings = os.environ | {"HF_HOME": home, "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-8000:]
    return done.stdout


def torchrun(*arguments):
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    return python("-m", "torch.distributed.run", "--nproc-per-node=2", *meeting, *arguments)


def error(actual, expected):
    assert actual.shape == expected.shape
    actual, expected = actual.cpu(), expected.cpu()
    return ((actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30)).item()


def assert_equal(actual, expected, tolerance=1e-4):
    assert error(actual, expected) < tolerance


def random_ids(*shape, seed=0):
    """Ordinary tokens of the tiny presets, below their control ids."""
    return torch.randint(128, shape, generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def logits(model, ids, **options):
    return model(ids, **options).logits


def warm_cache(model, ids, **options):
    cache = kimi_k3.KimiK3Cache(model.config)
    logits(model, ids, past_key_values=cache, **options)
    return cache


def greedy(model, ids, tokens=8, **options):
    options.setdefault("attention_mask", torch.ones_like(ids))
    return model.generate(ids, max_new_tokens=tokens, eos_token_id=None, **{"do_sample": False} | options)


def gradients(model, loss):
    names, weights = zip(*((name, x) for name, x in model.named_parameters() if x.requires_grad), strict=True)
    found = torch.autograd.grad(loss, weights, allow_unused=True, materialize_grads=True)
    return dict(zip(names, found, strict=True))


def assert_same_gradients(actual, expected):
    assert actual.keys() == expected.keys()
    assert {name: e for name in expected if not (e := error(actual[name], expected[name])) < 1e-3} == {}


def stored(folder):
    return {name: x for path in folder.glob("*.safetensors") for name, x in load_file(path).items()}


def digests(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def edit_tensors(folder, near, changes):
    """Rewrite the shard that holds the tensor `near`. A value of None deletes a tensor. Returns the shard's name."""
    shard = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][near]
    tensors = {name: x.clone() for name, x in load_file(folder / shard).items()} | changes
    (folder / shard).unlink()
    save_file({name: x for name, x in tensors.items() if x is not None}, folder / shard)
    return shard


def write_shifted(folder, source, tensors, shift):
    """One shard in reverse order, whose data starts `shift` bytes past a multiple of 8, with the source's config."""
    header, data = {}, b""
    for name, x in sorted(tensors.items(), reverse=True):
        raw = x.flatten().view(torch.uint8).numpy().tobytes()
        kind = {torch.uint8: "U8", torch.float32: "F32", torch.bfloat16: "BF16"}[x.dtype]
        header[name] = {"dtype": kind, "shape": x.shape, "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8 + shift)
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    (folder / "config.json").write_bytes((source / "config.json").read_bytes())


def edit_config(folder, top=None, **text_keys):
    config = json.loads((folder / "config.json").read_text()) | (top or {})
    config["text_config"] |= text_keys
    (folder / "config.json").write_text(json.dumps(config))
