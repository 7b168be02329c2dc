"""Reading shards on threads, past the page cache."""

import _thread
import contextlib
import copy
import functools
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from queue import SimpleQueue

from ..weights.mappings import Mappings, cut_short

ALIGNMENT = 4096  # of a direct read's offset, length and address
READS_PER_DRIVE = 4


def open_uncached(path: str) -> int:
    if hasattr(os, "O_DIRECT"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as undo:  # some file systems refuse only the reads
            undo.callback(os.close, handle := os.open(path, os.O_RDONLY | os.O_DIRECT))
            os.preadv(handle, [mmap.mmap(-1, ALIGNMENT)], 0)
            undo.pop_all()
            return handle
    handle = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    if sys.platform == "darwin":
        import fcntl

        fcntl.fcntl(handle, fcntl.F_NOCACHE, 1)
    return handle


class ShardFile:
    """An open file. It stays the one that was loaded, even if another takes its name."""

    def __init__(self, path: str, mappings: Mappings) -> None:
        self.path, self.mappings, self.handle, self.lock = path, mappings, open_uncached(path), threading.Lock()
        weakref.finalize(self, os.close, self.handle)
        self.drive = os.fstat(self.handle).st_dev

    def read_some(self, target: memoryview, start: int) -> int:
        if sys.platform == "win32":
            with self.lock, open(self.handle, "rb", buffering=0, closefd=False) as file:
                file.seek(start)
                return file.readinto(target)
        return os.preadv(self.handle, [target], start)

    def read(self, target: memoryview, start: int, needed: int) -> None:
        """The file may end after the first `needed` bytes of the target."""
        done = 0
        while done < needed:
            try:
                count = self.read_some(target[done:], start + done)
            except OSError as error:
                raise OSError(error.errno, f"Cannot read {self.path}: {error.strerror}") from error
            if not count:
                raise cut_short(self.path, start + needed)
            done += count


class Read:
    """Not a `Future`: Ctrl-C can leave the locks of `concurrent.futures` held, and then its threads never end."""

    def __init__(self, work: Callable[[], None], queue: "DriveQueue") -> None:
        self.work: Callable[[], None] | None = work
        self.queue, self.is_done, self.has_succeeded, self.ended = queue, False, False, threading.Lock()
        self.error: Exception | None = None
        self.ended.acquire()

    def run(self) -> None:
        try:
            if (work := self.work) is not None and not self.queue.is_stopped:
                work()
                self.has_succeeded = True
        except Exception as error:
            self.error = error.with_traceback(None)
        self.work, self.is_done = None, True
        self.ended.release()

    def is_lost(self) -> bool:
        return (self.is_done or self.queue.is_stopped) and not self.has_succeeded

    def wait(self) -> None:
        if not self.is_done:
            self.ended.acquire()
        if not self.has_succeeded:
            raise copy.copy(self.error) or OSError("A read was abandoned")  # its traceback must not keep us alive


class DriveQueue:
    def __init__(self) -> None:
        self.reads: SimpleQueue[Read | None] = SimpleQueue()
        self.threads: list[_thread.LockType] = []  # each is held until its thread ends
        self.is_stopped = False

    def serve(self, running: _thread.LockType) -> None:
        while (read := self.reads.get()) is not None:
            read.run()
        self.reads.put(None)
        running.release()

    def submit(self, work: Callable[[], None]) -> Read:
        if len(self.threads) < READS_PER_DRIVE:
            (running := threading.Lock()).acquire()
            _thread.start_new_thread(self.serve, (running,))  # Ctrl-C can strand a `Thread` while it starts
            self.threads.append(running)
        self.reads.put(read := Read(work, self))
        return read

    def stop(self) -> None:
        self.is_stopped = True
        self.reads.put(None)
        for running in self.threads:
            with running:
                pass


class Reader:
    """Has a queue for each drive. Callers take turns, and no thread outlives a turn."""

    def __init__(self) -> None:
        self.lock, self.bytes_read = threading.RLock(), 0
        self.owner: int | None = None
        self.queues: dict[int, DriveQueue] = {}

    @contextlib.contextmanager
    def read_scope(self) -> Iterator[bool]:
        """Gives whether it lies inside another turn, so that reads may go on after it."""
        if self.owner == threading.get_ident():
            yield True
            return
        with self.lock:
            try:
                self.stop()  # whatever a second Ctrl-C left
                self.owner = threading.get_ident()
                yield False
            finally:
                self.owner = None
                self.stop()

    def stop(self) -> None:
        for queue in self.queues.values():
            queue.stop()
        self.queues = {}

    def submit(self, shard: ShardFile, target: memoryview, start: int, needed: int) -> Read:
        assert self.owner == threading.get_ident()
        if shard.drive not in self.queues:
            self.queues[shard.drive] = DriveQueue()
        self.bytes_read += len(target)
        return self.queues[shard.drive].submit(functools.partial(shard.read, target, start, needed))
