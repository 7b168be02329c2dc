"""Replacing several files of a folder in one step.

A rename changes only one name at a time. So the names are first made to depend on one link, in a scratch folder:

1. `new/` holds the new files, and `old/` gets hard links to the old ones. The link `current` points to `old`.
2. Each name that is to come, change or go becomes a link to `current/NAME`. Readers still see the old files, since a
   link to nothing counts as no file.
3. `current` is pointed to `new`. This rename is the commit.
4. Each link is replaced by the file that it leads to, or is deleted if it leads to none.

Step 4 changes nothing that a reader sees, before the commit or after it. So it also cleans up after an interruption.

A file system without links cannot do that. There all the old files move to `aside/`, the file `committed` is made,
and only then do the new files move in. In between, the folder lacks files, but it never has some of each kind.
Files that replace nothing move in like that too, since there is no old state to keep readable.
"""

import contextlib
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from .durability import sync_files, sync_folders

# Nothing loads without one of these. They leave first and arrive last, so that no optional file is missed in silence.
REQUIRED_FILES = ("tiktoken.model", "adapter_config.json", "config.json")
SMALL_FILE_BYTES = 1_000_000


class Replacement:
    """The state of one replacement, all of which lies in its scratch folder, so that any process can finish it.

    Names are paths from the folder that holds the scratch folder. The caller must hold that folder's lock.
    """

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.folder = scratch.parent
        self.new = scratch / "new"
        self.old = scratch / "old"
        self.current = scratch / "current"
        self.aside = scratch / "aside"
        self.committed = scratch / "committed"

    def commit(self, obsolete: Iterable[str]) -> None:
        """Make the folder show the new files, and none of the obsolete ones. `finish` must follow, even on an error."""
        staged_names = list_files(self.new)
        removed_names = {name for name in obsolete if os.path.lexists(self.folder / name)} - set(staged_names)
        for name in staged_names:
            if self.is_unchanged(name):
                (self.new / name).unlink()
        new_names = list_files(self.new)
        names = sorted({*new_names, *removed_names})
        for name in names:
            self.check_replaceable(name)
        sync_files(self.new, new_names)

        has_old_files = any(os.path.lexists(self.folder / name) for name in names)
        if len(new_names) <= 1 and not removed_names:  # One rename is a single step already.
            self.move_in(self.new, new_names)
        elif has_old_files and self.prepare_links(names):
            self.commit_with_links(names)
        else:
            self.commit_with_moves(names)

    def finish(self) -> None:
        """Complete the replacement if it was committed, or else undo it. Then delete the scratch folder."""
        self.resolve_links()
        self.complete_moves()
        shutil.rmtree(self.scratch, ignore_errors=True)  # What cannot go now is left to the next writer.

    def is_unchanged(self, name: str) -> bool:
        """Tell whether a small file is in place already, as most of the code is when a folder is saved again."""
        new = self.new / name
        old = self.folder / name
        if name in REQUIRED_FILES or new.is_symlink() or old.is_symlink() or not old.is_file():
            return False
        return new.stat().st_size == old.stat().st_size <= SMALL_FILE_BYTES and new.read_bytes() == old.read_bytes()

    def check_replaceable(self, name: str) -> None:
        target = self.folder / name
        if target.is_dir() and not target.is_symlink():
            raise IsADirectoryError(f"Nothing was saved, because {target} is a folder, and a file needs that name")
        subfolder = target.parent
        if subfolder != self.folder and (subfolder.is_symlink() or subfolder.is_file()):
            raise FileExistsError(f"Nothing was saved, because {subfolder} is a file or a link, and must be a folder")

    # With links

    def prepare_links(self, names: Sequence[str]) -> bool:
        """Fill `old/` and point `current` to it. Return False if the file system does not allow that."""
        try:
            self.old.mkdir()
            self.place_link(self.current, self.new)
            self.place_link(self.current, self.old)  # This shows that the commit's rename over a link will work.
            for name in names:
                self.keep_old_file(name)
        except OSError:
            return False
        sync_folders(self.old, names)
        sync_folders(self.scratch)
        sync_folders(self.folder)
        return True

    def keep_old_file(self, name: str) -> None:
        original = self.folder / name
        kept = self.old / name
        kept.parent.mkdir(parents=True, exist_ok=True)
        if original.is_symlink():
            kept.symlink_to(link_text_at(kept, original))
        elif original.exists():
            os.link(original, kept)

    def commit_with_links(self, names: Sequence[str]) -> None:
        for name in names:
            target = self.folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            self.place_link(target, self.current / name)
        sync_folders(self.folder, names)
        self.place_link(self.current, self.new)

    def resolve_links(self) -> None:
        """Replace each of our links by what it leads to."""
        if not self.current.is_symlink():
            return
        sync_folders(self.scratch)
        names = sorted({*list_files(self.old), *list_files(self.new)})
        for name in names:
            target = self.folder / name
            source = self.current / name
            if not self.is_our_link(name):
                continue
            if source.is_symlink():
                self.replace_with_link(target, link_text_at(target, source))
            elif source.exists():
                os.replace(source, target)
            else:
                target.unlink()
        self.settle_folders(names)

    def is_our_link(self, name: str) -> bool:
        path = self.folder / name
        return path.is_symlink() and os.readlink(path) == os.path.relpath(self.current / name, path.parent)

    def place_link(self, path: Path, destination: Path) -> None:
        """Make a relative link, which still works if the whole folder is moved or copied."""
        self.replace_with_link(path, os.path.relpath(destination, path.parent))

    def replace_with_link(self, path: Path, link_text: str) -> None:
        link = self.scratch / "link"
        link.unlink(missing_ok=True)
        link.symlink_to(link_text, target_is_directory=path == self.current)
        os.replace(link, path)

    # Without links

    def commit_with_moves(self, names: Sequence[str]) -> None:
        self.aside.mkdir()
        for name in reversed(in_order_of_arrival(names)):
            if os.path.lexists(self.folder / name):
                (self.aside / name).parent.mkdir(parents=True, exist_ok=True)
                os.replace(self.folder / name, self.aside / name)
        sync_folders(self.aside, names)
        sync_folders(self.folder, names)
        self.committed.touch()

    def complete_moves(self) -> None:
        """Move the new files in if they were committed, and otherwise move the old ones back."""
        if not self.aside.is_dir():
            return
        sync_folders(self.scratch)
        source = self.new if self.committed.exists() else self.aside
        # If a name is taken, someone has put a file there since the interruption, and that one stays.
        self.move_in(source, [name for name in list_files(source) if not os.path.lexists(self.folder / name)])
        self.settle_folders(list_files(self.aside))
        shutil.rmtree(self.aside)  # If `committed` went first, the next writer would bring the old files back.
        sync_folders(self.scratch)

    def move_in(self, source: Path, names: Sequence[str]) -> None:
        for name in in_order_of_arrival(names):
            target = self.folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            os.replace(source / name, target)
        sync_folders(self.folder, names)

    def settle_folders(self, names: Sequence[str]) -> None:
        """Remove the sub-folders that the loss of these files has left empty, and flush the others."""
        for subfolder in {Path(name).parent for name in names} - {Path()}:
            with contextlib.suppress(OSError):
                (self.folder / subfolder).rmdir()
        sync_folders(self.folder, names)


def list_files(folder: Path) -> list[str]:
    """List the files and links under a folder, as paths from it."""
    paths = [path for path in folder.rglob("*") if path.is_symlink() or path.is_file()]
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def in_order_of_arrival(names: Sequence[str]) -> list[str]:
    optional = [name for name in names if name not in REQUIRED_FILES]
    return optional + [name for name in REQUIRED_FILES if name in names]


def link_text_at(path: Path, link: Path) -> str:
    """Return what a link at `path` must hold to point where `link` does. The Hub's cache has relative links."""
    text = os.readlink(link)
    if os.path.isabs(text):
        return text
    return os.path.relpath(link.parent.resolve() / text, path.parent.resolve())
