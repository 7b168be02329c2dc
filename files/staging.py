"""Writing files in a hidden scratch folder, putting them in place once they are whole, and clearing up after others.

A writer holds the lock of its own scratch folder while it writes, which shows that it is alive. It holds the lock of
the whole folder only to clear up and to commit. So writers work side by side, and a rank that waits for the others in
the middle of a save blocks none of them.
"""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from .durability import sync_file, sync_files, sync_folders
from .locks import locked
from .replacement import SMALL_FILE_BYTES, Replacement, list_files

# Each scratch folder has one of these prefixes, and its lock has the same name with a suffix.
FOLDER_SCRATCH = ".kimi-k3-saving-"
FILE_SCRATCH = ".kimi-k3-file-"
FOLDER_LOCK = ".kimi-k3-commit"
UNLOCKED_SCRATCH = re.compile(r"\.writing-[a-z0-9_]{8}")  # Version 0.1.0 left these behind, and took no locks.
COMMIT_TIMEOUT_SECONDS = 600  # A commit is quick, but deleting a terabyte of old shards may not be.


@contextlib.contextmanager
def staged(
    folder: Path,
    obsolete: Callable[[], Iterable[str]] = tuple,
    check: Callable[[], object] = tuple,
) -> Iterator[Path]:
    """Give an empty folder to write in. If the block succeeds, its files replace those of `folder` in one step.

    `obsolete` names the files that go in the same step, unless they are written anew. `check` may raise to refuse the
    folder. It is called before the block and again before the commit, in case another writer has come between.

    An old file's bytes are left alone, so its mappings keep working. A link is replaced, and not what it points to.
    """
    folder.mkdir(parents=True, exist_ok=True)
    replacement = Replacement(new_scratch(folder, FOLDER_SCRATCH))
    with contextlib.ExitStack() as writing:
        with folder_locked(folder):
            check()
        writing.enter_context(locked(replacement.scratch))
        unused = writing.enter_context(contextlib.ExitStack())
        unused.callback(shutil.rmtree, replacement.scratch, ignore_errors=True)
        replacement.new.mkdir(parents=True)
        yield replacement.new
        sync_large_files(replacement.new)

        with folder_locked(folder):
            check()
            obsolete_names = list(obsolete())
            try:
                # From here on, the scratch folder may hold the only copy of a file, so only `finish` may delete it.
                # If that fails too, the next writer must find it unlocked.
                unused.pop_all()
                writing.close()
                replacement.commit(obsolete_names)
                replacement.finish()
            except BaseException:
                replacement.finish()
                raise


@contextlib.contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Give a path to write one file at. If the block succeeds, that file replaces `path`.

    This takes no lock on the folder, which may be one that many users share.
    """
    folder = path.parent
    if not folder.is_dir():
        raise FileNotFoundError(f"Cannot write {path}, because {folder} is not a folder")
    remove_dead_file_scratch(folder)
    scratch = new_scratch(folder, FILE_SCRATCH)
    with locked(scratch):
        try:
            scratch.mkdir()
            yield scratch / path.name
            sync_file(scratch / path.name)
            os.replace(scratch / path.name, path)
            sync_folders(folder)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def recover(folder: Path) -> None:
    """Finish or undo what dead writers began in a folder. `staged` does so too, so this is for looking at it first."""
    if folder.is_dir() and any(is_scratch(path.name) for path in folder.iterdir()):
        with folder_locked(folder):
            pass


def is_vacant(folder: Path) -> bool:
    """Tell whether a folder is missing, or holds nothing but scratch. Call `recover` first."""
    if not folder.exists():
        return True
    return folder.is_dir() and all(is_scratch(path.name) for path in folder.iterdir())


def is_present(path: Path) -> bool:
    """Tell whether a reader must take a file into account, as it must a broken link, so that it reports it.

    The exception is the link by which an unfinished replacement stands for a file that is yet to come, or has gone.
    """
    if path.exists() or not path.is_symlink():
        return path.exists()
    scratch, _, _ = os.readlink(path).partition(f"{os.sep}current{os.sep}")
    return not (FOLDER_SCRATCH in scratch and (path.parent / scratch).is_dir())


def lasting_path(path: Path) -> Path:
    """Resolve a file's links, but not into a scratch folder, from which the next writer will move it."""
    resolved = path.resolve()
    if any(is_scratch(part) for part in resolved.parts):
        return path.parent.resolve() / path.name
    return resolved


def is_scratch(name: str) -> bool:
    return name.startswith((FOLDER_SCRATCH, FILE_SCRATCH, FOLDER_LOCK)) or bool(UNLOCKED_SCRATCH.fullmatch(name))


def new_scratch(folder: Path, prefix: str) -> Path:
    return folder / f"{prefix}{uuid.uuid4().hex}"


def sync_large_files(folder: Path) -> None:
    """Do the slow part of the commit's flushing beforehand, while other writers need not wait for it."""
    sync_files(folder, [name for name in list_files(folder) if (folder / name).lstat().st_size > SMALL_FILE_BYTES])


@contextlib.contextmanager
def folder_locked(folder: Path) -> Iterator[None]:
    """Keep other writers from committing to a folder, and begin by clearing up after the dead ones."""
    with locked(folder / FOLDER_LOCK, COMMIT_TIMEOUT_SECONDS):
        for scratch in find_scratch(folder, FOLDER_SCRATCH):
            with contextlib.ExitStack() as stack:
                if claim(scratch, stack):
                    Replacement(scratch).finish()
        remove_dead_file_scratch(folder)
        for path in folder.iterdir():
            if UNLOCKED_SCRATCH.fullmatch(path.name):
                shutil.rmtree(path, ignore_errors=True)
        yield


def remove_dead_file_scratch(folder: Path) -> None:
    for scratch in find_scratch(folder, FILE_SCRATCH):
        with contextlib.ExitStack() as stack:
            if claim(scratch, stack):
                shutil.rmtree(scratch, ignore_errors=True)


def find_scratch(folder: Path, prefix: str) -> set[Path]:
    """Return the paths of a folder's scratch folders, including those of which only the lock is left."""
    return {path.with_suffix("") for path in folder.glob(f"{prefix}*")}


def claim(scratch: Path, stack: contextlib.ExitStack) -> bool:
    """Hold a scratch folder's lock until the stack closes. Return False if its writer is alive, or is another user."""
    try:
        stack.enter_context(locked(scratch))
    except (TimeoutError, PermissionError):
        return False
    return True
