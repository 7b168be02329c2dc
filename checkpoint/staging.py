"""Replacing the files of a checkpoint's folder together with its code."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ..files.staging import staged
from ..publisher import ENTRY_POINTS, MODELING, auto_map, check_destination, is_as_published, needed_files, publish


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
    """Bring the folder's code up to date, with the entries of config.json that name its classes."""
    with staged_with_code(folder) as scratch:
        update_auto_map(folder / "config.json", scratch / "config.json")


def update_auto_map(original: Path, target: Path) -> None:
    """Write a config again if it does not name today's classes. An entry that names a file of the user's stays."""
    try:
        config = json.loads(original.read_bytes())
        old_map = dict(config["auto_map"])
    except (FileNotFoundError, KeyError, TypeError, ValueError):  # Loading reports a config like this.
        return
    our_files = tuple(name.removesuffix("py") for name in ENTRY_POINTS)
    users_entries = {key: value for key, value in old_map.items() if not str(value).startswith(our_files)}
    new_map = old_map | auto_map(is_whole="text_config" in config) | users_entries
    if new_map != old_map:
        target.write_text(json.dumps(config | {"auto_map": new_map}, indent=2) + "\n")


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
