"""The shards that a model uses, and noticing when one of them has been written to."""

import os
import weakref


def truncation_error(path: str, end: int) -> OSError:
    return OSError(f"{path} has been cut short since it was loaded: it ends before byte {end:,}. Load the model again")


class OpenShard:
    """A shard as it was when loading began. It stays that file, even if another takes its name."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        weakref.finalize(self, os.close, self.descriptor)
        self.status = os.fstat(self.descriptor)

    @property
    def stamp(self) -> str:
        """A text that no other file of this machine has, and that this one does not have again after any change."""
        status = self.status
        return (
            f"{os.path.realpath(self.path)} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        )

    def check(self) -> None:
        """Raise if the file has been written to. Touching a mapping past its file's end would end the process."""
        status = os.fstat(self.descriptor)
        if status.st_size < self.status.st_size:
            raise truncation_error(self.path, self.status.st_size)
        # `st_ctime` would not do, since it also changes when the file is renamed, linked or replaced.
        if status.st_size != self.status.st_size or status.st_mtime_ns != self.status.st_mtime_ns:
            raise OSError(f"{self.path} has changed since it was loaded. Load the model again")

    def check_name(self) -> None:
        """Raise unless the path still leads to this file, so that what was read through the path belongs to it."""
        if not os.path.samestat(os.stat(self.path), self.status):
            raise OSError(f"{self.path} was replaced while it was being loaded. Load the model again")
