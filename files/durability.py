"""Flushing files and folders to the disk, so that a power cut cannot reorder the steps of a replacement."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path


def sync_file(path: Path) -> None:
    with path.open("rb+" if os.name == "nt" else "rb") as file:  # Windows flushes only what is open for writing.
        os.fsync(file.fileno())


def sync_files(root: Path, names: Sequence[str]) -> None:
    """Flush these files, and the entries that lead to them."""
    for name in names:
        if not (root / name).is_symlink():
            sync_file(root / name)
    sync_folders(root, names)


def sync_folders(root: Path, names: Iterable[str] = ()) -> None:
    """Flush the entries of a folder, and of its sub-folders on the way to these files."""
    subfolders = {parent for name in names for parent in Path(name).parents}
    for subfolder in sorted(subfolders | {Path()}, reverse=True):
        with contextlib.suppress(OSError):  # Windows and some network file systems cannot flush a folder.
            descriptor = os.open(root / subfolder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
