"""Making the checkpoints that the benchmarks run, and checking that a model's output is right before it is timed."""

import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import llama_cpp
import torch
from torch import Tensor
from transformers import PreTrainedModel
from workload import random_ids

from kimi_k3.cli.main import BITS_OPTIONS
from kimi_k3.cli.main import main as run_cli
from kimi_k3.demo import MODEL

GENERATOR_SCRIPT = Path(__file__).resolve().parents[1] / "tests" / "make_checkpoint.py"
# For each format of our trunk, this gives the format that llama.cpp is run with.
LLAMA_CPP_TRUNKS = {"bf16": "bf16", "f32": "f32", "int8": "q8_0", "int4": "q4_0"}
DEMO_TEXT_TOKENS = 2304  # The demo model's vocabulary has this many ordinary tokens, and then the control tokens.
DEMO_VOCAB_SIZE = 2560
MAX_RELATIVE_ERROR = 0.5  # Unrelated hidden states would give 1.4.


def make_checkpoint(folder: Path, preset: str, changes: Sequence[str] = ()) -> Path:
    """Generate a checkpoint with random weights, unless the folder has one. Each change is `KEY=JSON`."""
    if not (folder / "model.safetensors.index.json").exists():
        options = ["--set", *changes] if changes else []
        subprocess.run([sys.executable, str(GENERATOR_SCRIPT), preset, str(folder), *options], check=True)
    return folder


def make_checkpoint_and_gguf(
    scratch: Path, preset: str, changes: Sequence[str] = (), trunk: str = "bf16"
) -> tuple[Path, Path]:
    """Return our checkpoint's folder and llama.cpp's file of the same model, and make whichever is missing."""
    name = "-".join([preset, *changes])
    folder = make_checkpoint(scratch / name, preset, changes)
    gguf = scratch / f"{name}-{trunk}.gguf"
    llama_cpp.build()
    if not gguf.exists():
        llama_cpp.convert(folder, gguf, LLAMA_CPP_TRUNKS[trunk])
    return with_trunk(folder, trunk), gguf


def with_trunk(folder: Path, trunk: str) -> Path:
    """Return the checkpoint with this trunk. An int8 or int4 one is prepared beside it, unless that has been done."""
    if not trunk.startswith("int"):
        return folder

    prepared = folder.with_name(f"{folder.name}-{trunk}")
    bits = trunk.removeprefix("int")
    exit_status = run_cli(["prepare", str(folder), str(prepared), *(f"{option}={bits}" for option in BITS_OPTIONS)])
    if exit_status:
        sys.exit(exit_status)
    return prepared


def copy_demo_tokenizer(folder: Path) -> None:
    """Give a generated checkpoint a tokenizer, so that it can take text."""
    for name in "tiktoken.model", "tokenizer_config.json":
        shutil.copy(MODEL / name, folder)


def shard_paths(folder: Path) -> list[Path]:
    return list(folder.glob("*.safetensors"))


def median_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Compare two tensors row by row, as `[batch, tokens, hidden]` token by token, and return the median."""
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()


def require_agreement(what: str, actual: Tensor, expected: Tensor) -> None:
    """Print how far a result is from the torch back end's, and exit if it is wrong."""
    error = median_relative_error(actual.float().cpu(), expected.float().cpu())
    print(f"Median error of {what}, against the torch back end: {error:.3f}", flush=True)
    if not error < MAX_RELATIVE_ERROR:  # This form also catches NaN.
        sys.exit("The output is wrong, so it is not timed")


@torch.no_grad()
def check_output(model: PreTrainedModel, folder: Path) -> None:
    """Exit unless the model agrees with the plain torch back end.

    In bf16, rounding can change a token's choice of experts, and such differences grow from layer to layer. So this
    compares medians, after only four layers.
    """
    input_ids = random_ids(model, 1, 12, seed=0)
    reference = type(model).from_pretrained(folder, backend="torch", dtype=model.dtype)
    expected = reference.base_model(input_ids, output_hidden_states=True).hidden_states[4]
    # One kernel multiplies a few tokens, and another multiplies many. These two lengths use both.
    for num_tokens in 3, 12:
        actual = model.base_model(input_ids[:, :num_tokens], output_hidden_states=True).hidden_states[4]
        require_agreement(f"{num_tokens} tokens after four layers", actual, expected[:, :num_tokens])
