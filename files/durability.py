"""Flushing files and folders to the disk, so that a power cut cannot reorder the steps of a replacement."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path


def sync_file(path: Path) -> None:
    with path.open("rb+" if os.name == "nt" else "rb") as file:  # Windows flushes only what is open for writing.
        os.fsync(file.fileno())


def sync_folders(root: Path, names: Iterable[str] = ()) -> None:
    """Flush the entries of a folder, and of its sub-folders on the way to these files."""
    folders = {root / parent for name in names for parent in Path(name).parents}
    for folder in sorted(folders | {root}, reverse=True):
        with contextlib.suppress(OSError):  # Windows and some network file systems cannot flush a folder.
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
