"""Locks that end with their process, by which a writer tells a live writer from a dead one."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

LOCK_SUFFIX = ".lock"
SOFT_LOCK_SUFFIX = ".softlock"
LOCKS_UNSUPPORTED = (errno.ENOLCK, errno.EOPNOTSUPP)


@contextlib.contextmanager
def locked(path: Path, timeout: float = 0) -> Iterator[None]:
    """Hold the lock on a path, in a file beside it, or raise a TimeoutError after this many seconds."""
    try:
        lock = acquire(path, timeout)
    except Timeout as error:
        raise TimeoutError(f"Another writer holds {error.lock_file}. If none is running, delete that file") from None
    try:
        yield
    finally:
        # The file must not stay, since `push_to_hub` would upload it. It goes before the release, because after that
        # it may be another writer's. A soft lock deletes its own, and so does a lock on Windows, where this fails.
        try:
            with contextlib.suppress(OSError):
                path.with_suffix(LOCK_SUFFIX).unlink()
        finally:
            lock.release()


def acquire(path: Path, timeout: float) -> BaseFileLock:
    """Take the system's lock. Some network file systems have none, and there a file's existence is the lock."""
    lock: BaseFileLock = FileLock(path.with_suffix(LOCK_SUFFIX))
    try:
        lock.acquire(timeout)
    except (NotImplementedError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in LOCKS_UNSUPPORTED:
            raise
        lock = SoftFileLock(path.with_suffix(SOFT_LOCK_SUFFIX))
        lock.acquire(timeout)
    return lock
