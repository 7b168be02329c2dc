"""The hashes that a download from the Hub leaves on the disk, and comparing files with them."""

import hashlib
import threading
from collections.abc import Mapping
from multiprocessing.pool import ThreadPool
from pathlib import Path

from tqdm import tqdm

from ..files.hub_cache import HASH, find_blob, link_chain

GIT_HASH_LENGTH = 40
LOCAL_DIR_RECORDS = Path(".cache", "huggingface", "download")
PIECE_BYTES = 1 << 22
PARALLEL_FILES = 4  # One core hashes more slowly than a fast disk reads.


def blob_hash(path: Path) -> str | None:
    blob = find_blob(path)
    return None if blob is None else blob.name


def recorded_hash(path: Path) -> str | None:
    """Return the hash that `hf download --local-dir` recorded for a file, or for one that it links to.

    The Hub's library has a reader for these records, but it writes to the folder, and ignores the record of a file
    that has changed since.
    """
    for step in link_chain(path):
        record = step.parent / LOCAL_DIR_RECORDS / f"{step.name}.metadata"
        if record.is_file():
            lines = record.read_text(errors="replace").split()  # They are the commit, the hash and the time.
            if len(lines) > 1 and HASH.fullmatch(lines[1]):
                return lines[1]
    return None


def find_mismatches(hashes: Mapping[Path, str]) -> list[Path]:
    """Read these files, with a progress bar, and return those that do not have their hash."""
    total_bytes = sum(path.stat().st_size for path in hashes)
    bar_lock = threading.Lock()

    def has_its_hash(path: Path) -> bool:
        expected = hashes[path]
        is_git_hash = len(expected) == GIT_HASH_LENGTH
        digest = hashlib.sha1(b"blob %d\0" % path.stat().st_size) if is_git_hash else hashlib.sha256()
        with path.open("rb") as file:
            for piece in iter(lambda: file.read(PIECE_BYTES), b""):
                digest.update(piece)
                with bar_lock:
                    bar.update(len(piece))
        return digest.hexdigest() == expected

    # Unlike an executor, this pool does not make Ctrl-C wait for the files that have been begun.
    with (
        tqdm(desc="Verifying", total=total_bytes, unit="B", unit_scale=True) as bar,
        ThreadPool(PARALLEL_FILES) as pool,
    ):
        matches = pool.map(has_its_hash, hashes, chunksize=1)
    return [path for path, is_match in zip(hashes, matches, strict=True) if not is_match]
