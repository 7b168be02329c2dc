"""`kimi-k3 attach`: making a remote-code checkpoint out of our code and links to another checkpoint's weights."""

import argparse
from pathlib import Path

from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from ..chat.vocabulary import VOCAB_FILE
from ..checkpoint.saving import weight_files
from ..checkpoint.staging import staged_with_code, update_code
from ..files.hub_cache import find_blob
from ..files.staging import is_vacant, lasting_path, recover
from ..publisher import check_destination
from .download import Download
from .settings import copy_config, copy_tokenizer_and_settings
from .source import check_small_files, find_checkpoint, find_shards, load_model, output_folder


def attach(args: argparse.Namespace) -> None:
    """Attach OUT to SOURCE. If it is attached already, only its code is written again."""
    source = find_checkpoint(args.source, args.revision)
    out = output_folder(args.out, source)
    check_small_files(source)
    download = find_shards(args.source, source)
    recover(out)
    is_new = is_vacant(out)
    if not is_new and not is_attached(out, download):
        raise FileExistsError(f"{out} exists, and is neither empty nor attached to {source}")
    check_destination(out)
    # Loading the model checks the whole source before anything is fetched or written.
    with download.with_stand_ins() as folder:
        model_type = load_model(folder, backend="torch", device_map="cpu").config.model_type
    download.fetch()

    if not is_new:
        update_code(out)
        print(f"Brought the code in {out} up to date")
        return

    with staged_with_code(out, check=lambda: check_still_vacant(out)) as scratch:
        for path in [*download.shards, *source.glob(SAFE_WEIGHTS_INDEX_NAME)]:
            link(path, scratch / path.name)
        copy_tokenizer_and_settings(source, scratch, copy_vocabulary=link)
        copy_config(source, scratch, model_type)
    if (out / VOCAB_FILE).exists():
        print(f"Attached {out}")
    else:
        print(f"Attached {out}, with no tokenizer: {source} has no {VOCAB_FILE}")


def link(original: Path, path: Path) -> None:
    """Link to a file. In the Hub's cache, the link goes to the name that tells `inspect --verify` the file's hash."""
    path.symlink_to(find_blob(original) or lasting_path(original))


def check_still_vacant(out: Path) -> None:
    if not is_vacant(out):
        raise FileExistsError(f"Something else has written into {out} since this command began")


def is_attached(out: Path, download: Download) -> bool:
    """Tell whether a folder has weight files, and each is a link to the source's file of the same name."""
    if not out.is_dir():
        return False
    paths = [out / name for name in weight_files(out)]
    if not paths:
        return False
    return all(path.is_symlink() and path.resolve() == download.location_of(path.name) for path in paths)
