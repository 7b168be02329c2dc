"""Stopping a writer at each of its file operations, and looking at its folder as a reader would."""

import contextlib
import errno
import functools
import hashlib
import io
import itertools
import os
import shutil
from pathlib import Path

import pytest

OPERATIONS = [(io, "open")] + [
    (os, name) for name in ("open", "mkdir", "rmdir", "link", "symlink", "unlink", "replace", "rename", "fsync")
]


@contextlib.contextmanager
def before_each_operation(callback):
    """Calls back with the operation's name. What the callback itself does is not watched."""
    is_in_callback = False

    def watched(name, operation, *args, **kwargs):
        nonlocal is_in_callback
        if not is_in_callback:
            is_in_callback = True
            try:
                callback(name)
            finally:
                is_in_callback = False
        if name == "fsync":  # It takes most of the time, and changes nothing that a test could see.
            return None
        return operation(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        for module, name in OPERATIONS:
            patch.setattr(module, name, functools.partial(watched, name, getattr(module, name)))
        yield


def fails_at(number, error, write):
    """Raises `error` in place of one of the writer's operations. Returns False if it has too few."""
    counter = itertools.count()

    def fail(_):
        if next(counter) == number:
            raise error

    with before_each_operation(fail), contextlib.suppress(type(error)):
        write()
    return next(counter) > number


def refuse_links(monkeypatch):
    """As FAT does."""

    def refuse(*_, **__):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(os, "symlink", refuse)


def view(folder):
    """The digest of each file that a reader finds. Hidden folders and links to nothing are not among them."""
    found = {}
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        for name in names:
            path = f"{parent}/{name}"
            if not name.startswith(".") and os.path.isfile(path):
                stat = os.stat(path)
                found[path.removeprefix(f"{folder}/")] = digest(path, stat.st_ino, stat.st_ctime_ns, stat.st_size)
    return found


@functools.lru_cache(maxsize=1000)
def digest(path, *version):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def layout(folder):
    """Every entry, hidden or not, with where it points if it is a link."""
    return {
        path.relative_to(folder).as_posix(): os.readlink(path) if path.is_symlink() else None
        for path in folder.rglob("*")
    }


def copy_as_killed(folder, copy):
    """A copy holds what a kill at this moment would leave, and nobody holds its locks."""
    return Path(shutil.copytree(folder, copy, symlinks=True))


def views_during(folder, write, copies=None):
    """The different things that readers see while a writer works, in order, which are also what a kill can leave.

    `copies` is a list that gets the folder as a kill would leave it just before and just after the commit with links.
    """
    views = [view(folder)]
    is_linked = False
    previous_operation = None

    def look(operation):
        nonlocal is_linked, previous_operation
        # Looking is slow. What these operations change, a later look finds.
        current = views[-1] if previous_operation in ("open", "mkdir", "fsync") and operation else view(folder)
        previous_operation = operation
        has_changed = current != views[-1]
        if has_changed:
            views.append(current)
        # The first flush after any link has been made comes when all have been, and the commit follows it.
        has_links = operation == "fsync" and any(".kimi-k3" in str(link) for link in top_links(folder))
        if copies is not None and (has_changed or (has_links and not is_linked)):
            is_linked = True
            copies.append(copy_as_killed(folder, folder.with_name(f"killed-{len(copies)}")))

    with before_each_operation(look):
        write()
    look(None)
    return views


def top_links(folder):
    return [path.readlink() for path in folder.iterdir() if path.is_symlink()]
