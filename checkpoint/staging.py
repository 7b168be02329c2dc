"""Replacing the files of a checkpoint's folder together with its code."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ..files.staging import staged
from ..publisher import MODELING, check_destination, is_as_published, needed_files, publish


@contextlib.contextmanager
def staged_with_code(
    folder: Path,
    obsolete: Callable[[], Iterable[str]] = tuple,
    check: Callable[[], object] = tuple,
) -> Iterator[Path]:
    """Stage files as `staged` does, and bring the folder's code up to date in the same step."""

    def obsolete_with_code() -> list[str]:
        return [*obsolete(), *unused_code(folder)]

    def check_with_code() -> None:
        check()
        check_destination(folder)

    with staged(folder, obsolete_with_code, check_with_code) as scratch:
        publish(scratch)
        yield scratch


def update_code(folder: Path) -> None:
    """Bring the folder's code up to date, and change nothing else."""
    with staged_with_code(folder):
        pass


def unused_code(folder: Path) -> Iterator[str]:
    """Name the code files that we wrote here and no longer use. One that the user has edited is not among them."""
    in_use = needed_files(MODELING)
    for path in [*folder.glob("*.py"), *folder.glob("*/*.py")]:
        name = path.relative_to(folder).as_posix()
        # A linked folder belongs to another checkpoint.
        is_borrowed = path.parent != folder and path.parent.is_symlink()
        if name in in_use or is_borrowed or not path.is_file():
            continue
        if is_as_published(name, path.read_bytes()):
            yield name
