"""Replacing the files of a checkpoint's folder: new ones are staged first, and unused code of ours is removed."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..publisher import MODELING, check_destination, is_as_published, needed_files, publish

SCRATCH_PREFIX = ".writing-"


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Give a scratch folder, whose files are renamed into `folder` once all are written.

    A rename leaves a mapped file's bytes alone, and replaces a link rather than what it points to. A failure
    before then changes nothing.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=folder) as scratch:
        yield Path(scratch)
        for path in sorted(path for path in Path(scratch).rglob("*") if not path.is_dir()):
            target = folder / path.relative_to(scratch)
            target.parent.mkdir(exist_ok=True)
            os.replace(path, target)


@contextlib.contextmanager
def staged_with_code(folder: Path) -> Iterator[Path]:
    """Stage files as `staged` does, and bring the folder's code up to date with them."""
    check_destination(folder)
    with staged(folder) as scratch:
        publish(scratch)
        yield scratch
    remove_unused_code(folder)


def update_code(folder: Path) -> None:
    """Bring the folder's code up to date, and change nothing else."""
    with staged_with_code(folder):
        pass


def remove_unused_code(folder: Path) -> None:
    """Delete the code files that we wrote here and no longer use. One that the user has edited stays."""
    in_use = needed_files(MODELING)
    for path in [*folder.glob("*.py"), *folder.glob("*/*.py")]:
        name = path.relative_to(folder).as_posix()
        # A linked folder belongs to another checkpoint.
        is_borrowed = path.parent != folder and path.parent.is_symlink()
        if name in in_use or is_borrowed or not path.is_file():
            continue
        contents = path.read_bytes()
        if is_as_published(name, contents):
            path.unlink()
            if not any(path.parent.iterdir()):
                path.parent.rmdir()
