"""Following a file's links into the Hub's cache, which tells the repository and the commit that it came from."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

# The Hub gives the SHA-256 of a large file's contents, and for a small file the SHA-1 that Git names it by.
HASH = re.compile(r"[0-9a-f]{64}|[0-9a-f]{40}")
MODEL_FOLDER_PREFIX = "models--"


class HubCommit(NamedTuple):
    repo_id: str
    revision: str


def link_chain(path: Path) -> Iterator[Path]:
    """Yield a path, and then what each link on the way to its file points at."""
    seen = set()
    path = path.parent.resolve() / path.name
    while path not in seen:
        yield path
        seen.add(path)
        if path.is_symlink():
            target = path.parent / path.readlink()
            path = target.parent.resolve() / target.name


def find_blob(path: Path) -> Path | None:
    """Return the file in a repository's part of the Hub's cache that a path leads to, if there is one.

    That file may itself be a link, into a store that all repositories share. The names there look like SHA-256 but
    are Xet's hashes, so `Path.resolve` would go too far.
    """
    for step in link_chain(path):
        is_in_blobs = step.parent.name == "blobs" and step.parent.parent.name.startswith(MODEL_FOLDER_PREFIX)
        if is_in_blobs and HASH.fullmatch(step.name):
            return step
    return None


def find_commit(paths: Sequence[Path]) -> HubCommit | None:
    """Return a commit that has all the files that these paths lead to. Of several, it is the one fetched first."""
    blobs = {path.name: find_blob(path) for path in paths}
    first_blob = blobs[paths[0].name]
    if first_blob is None:
        return None
    repository = first_blob.parents[1]
    for snapshot in sorted(repository.glob("snapshots/*"), key=lambda folder: folder.lstat().st_mtime):
        if all(blob is not None and find_blob(snapshot / name) == blob for name, blob in blobs.items()):
            repo_id = repository.name.removeprefix(MODEL_FOLDER_PREFIX).replace("--", "/")
            return HubCommit(repo_id, snapshot.name)
    return None
