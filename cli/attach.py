"""`kimi-k3 attach`: our code beside links to a checkpoint's data."""

import argparse
import json
import shutil
from collections.abc import Callable
from pathlib import Path

from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from ..checkpoint.saving import weight_files
from ..checkpoint.staging import staged_with_code
from ..remote_code import PROCESSOR_FILE, TOKENIZER_MAP, auto_map, write_processor
from ..tokenization_kimi import VOCAB_FILE, TikTokenTokenizer
from .source import find, load_model, output_folder, read_json, shard_files

# Copied and not linked, because users edit them.
SETTINGS = ("generation_config.json", "added_tokens.json", "special_tokens_map.json")


def attach(args: argparse.Namespace) -> None:
    """On a folder that is attached to SOURCE already, only the code is written again."""
    source = find(args.source)
    out = output_folder(args.out, source)
    is_new = not out.exists() or (out.is_dir() and not any(out.iterdir()))
    if not is_new and not (out.is_dir() and is_attached(source, out)):
        raise FileExistsError(f"{out} exists, and is neither empty nor attached to {source}")
    model_type = load_model(source, backend="torch", device_map="cpu").config.model_type
    with staged_with_code(out) as scratch:
        if is_new:
            for path in *shard_files(source), *source.glob(SAFE_WEIGHTS_INDEX_NAME):
                link(path, scratch / path.name)
            copy_tokenizer_and_settings(source, scratch, link)
            copy_config(source, scratch, model_type)
    remark = "" if (out / VOCAB_FILE).exists() else f", with no tokenizer: {source} has no {VOCAB_FILE}"
    print(f"Attached {out}{remark}" if is_new else f"Brought the code in {out} up to date")


def link(original: Path, path: Path) -> None:
    path.symlink_to(original.resolve())


def is_attached(source: Path, out: Path) -> bool:
    links = [out / name for name in weight_files(out)]
    return bool(links) and all(link.is_symlink() and link.resolve() == (source / link.name).resolve() for link in links)


def copy_tokenizer_and_settings(source: Path, out: Path, place_vocabulary: Callable[[Path, Path], object]) -> None:
    for name in SETTINGS:
        if (source / name).exists():
            shutil.copyfile(source / name, out / name)
    if (source / VOCAB_FILE).exists():
        place_vocabulary(source / VOCAB_FILE, out / VOCAB_FILE)
        name = TikTokenTokenizer.__name__
        copy_json(source, out, "tokenizer_config.json", tokenizer_class=name, auto_map=TOKENIZER_MAP)
        write_processor(out, read_json(source / PROCESSOR_FILE) if (source / PROCESSOR_FILE).exists() else {})


def copy_config(source: Path, out: Path, model_type: str) -> None:
    copy_json(source, out, "config.json", model_type=model_type, auto_map=auto_map(model_type))


def copy_json(source: Path, target: Path, name: str, **changes: object) -> None:
    keys = read_json(source / name) if (source / name).exists() else {}
    (target / name).write_text(json.dumps(keys | changes, indent=2) + "\n")
