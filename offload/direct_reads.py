"""Reading shards on threads, past the page cache.

Ctrl-C may interrupt the calling thread at any line, and the next call must still be right. So the order of statements
matters here, and the threads are built from bare locks: an interrupt can strand a `threading.Thread` while it starts,
and can leave the locks of `concurrent.futures` held, after which its threads never end.
"""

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

from ..weights.shards import OpenShard, truncation_error

try:
    import fcntl
except ImportError:  # Windows lacks it, and only macOS needs it.
    fcntl = None  # type: ignore[assignment]

ALIGNMENT = 4096  # A direct read's offset, length and address must be multiples of this.
READS_PER_DRIVE = 4  # Each drive has up to this many threads, and so this many reads under way.


def open_uncached(path: str) -> int:
    """Open a file so that reads bypass the page cache, or in the ordinary way where the system cannot do that."""
    if hasattr(os, "O_DIRECT"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
            on_failure.callback(os.close, descriptor)
            # Some file systems accept the flag and refuse only the reads, so try one.
            os.preadv(descriptor, [mmap.mmap(-1, ALIGNMENT)], 0)
            on_failure.pop_all()
            return descriptor
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    if sys.platform == "darwin":
        fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
    return descriptor


class ShardFile:
    """A shard that is opened a second time, for direct reads."""

    def __init__(self, watched: OpenShard) -> None:
        self.watched = watched
        self.path = watched.path
        self.descriptor = open_uncached(watched.path)
        self.seek_lock = threading.Lock()
        weakref.finalize(self, os.close, self.descriptor)
        self.drive = os.fstat(self.descriptor).st_dev

    def read(self, target: memoryview, start: int, min_bytes: int) -> None:
        """Fill `target` from the offset `start`. Its length is aligned, so the file may end after `min_bytes` of it."""
        filled = 0
        while filled < min_bytes:
            try:
                count = self.read_some(target[filled:], start + filled)
            except OSError as error:
                raise OSError(error.errno, f"Cannot read {self.path}: {error.strerror}") from error
            if not count:
                raise truncation_error(self.path, start + min_bytes)
            filled += count

    def read_some(self, target: memoryview, start: int) -> int:
        """Read once, and return the number of bytes that came."""
        if sys.platform == "win32":  # It has no `preadv`, so the threads share the file's position.
            with self.seek_lock, open(self.descriptor, "rb", buffering=0, closefd=False) as file:
                file.seek(start)
                return file.readinto(target)
        return os.preadv(self.descriptor, [target], start)


class Read:
    """One read that has been queued. It is like a `Future`, but safe from Ctrl-C."""

    def __init__(self, task: Callable[[], None], queue: "DriveQueue") -> None:
        self.task: Callable[[], None] | None = task
        self.queue = queue
        self.is_done = False
        self.has_succeeded = False
        self.error: Exception | None = None
        self.pending = threading.Lock()  # It is held until the read is done.
        self.pending.acquire()

    def run(self) -> None:
        """Do the read on one of the queue's threads, unless it was cancelled or the queue has stopped."""
        try:
            task = self.task  # Another thread may cancel it at any moment.
            if task is not None and not self.queue.is_stopped:
                task()
                self.has_succeeded = True
        except Exception as error:
            self.error = copy.copy(error)  # The tracebacks of it and of its cause would keep the shard open.
        self.task = None
        self.is_done = True
        self.pending.release()

    def cancel(self) -> None:
        """Skip the read if it has not begun. One that has goes on writing to its target."""
        self.task = None

    def has_failed(self) -> bool:
        """Tell whether the bytes cannot be counted on, because of an error or because the read was abandoned."""
        return (self.is_done or self.queue.is_stopped) and not self.has_succeeded

    def wait(self) -> None:
        """Return once the bytes are there, or raise."""
        if not self.is_done:
            self.pending.acquire()
        if not self.has_succeeded:
            # The traceback refers to this object, so on the stored error it would make a cycle that keeps files open.
            raise copy.copy(self.error) or OSError("A read was abandoned")


class DriveQueue:
    """The reads from one drive, and the threads that do them in order."""

    def __init__(self) -> None:
        self.reads: SimpleQueue[Read | None] = SimpleQueue()  # None tells the threads to end.
        self.thread_locks: list[_thread.LockType] = []  # Each is held until its thread ends.
        self.is_stopped = False

    def submit(self, task: Callable[[], None]) -> Read:
        if len(self.thread_locks) < READS_PER_DRIVE:
            thread_lock = threading.Lock()
            thread_lock.acquire()
            _thread.start_new_thread(self.serve, (thread_lock,))
            # It is listed last, so that `stop` never waits for a thread that did not start.
            self.thread_locks.append(thread_lock)
        read = Read(task, self)
        self.reads.put(read)
        return read

    def serve(self, thread_lock: _thread.LockType) -> None:
        while True:
            read = self.reads.get()
            if read is None:
                break
            read.run()
        self.reads.put(None)  # The next thread must see it too.
        thread_lock.release()

    def stop(self) -> None:
        """Abandon the reads that have not begun, and wait for the threads to end. It can be called again."""
        self.is_stopped = True
        self.reads.put(None)
        for thread_lock in self.thread_locks:
            with thread_lock:
                pass


class Reader:
    """Reads shards, with a queue for each drive so that a slow one does not hold up another.

    All reads happen inside a `read_scope`. One caller at a time has a scope, and no thread outlives it.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.bytes_read = 0
        self.scope_thread: int | None = None  # This is the id of the thread that has the scope.
        self.queues: dict[int, DriveQueue] = {}

    @contextlib.contextmanager
    def read_scope(self) -> Iterator[bool]:
        """Allow reads. The value tells whether this scope lies inside another, so that reads may go on after it."""
        if self.scope_thread == threading.get_ident():
            yield True
            return
        with self.lock:
            try:
                self.stop()  # A second Ctrl-C may have interrupted the last scope's own `stop`.
                self.scope_thread = threading.get_ident()
                yield False
            finally:
                self.scope_thread = None
                self.stop()

    def submit(self, shard: ShardFile, target: memoryview, start: int, min_bytes: int) -> Read:
        """Queue a call of `shard.read`."""
        assert self.scope_thread == threading.get_ident()
        if shard.drive not in self.queues:
            self.queues[shard.drive] = DriveQueue()
        self.bytes_read += len(target)
        return self.queues[shard.drive].submit(functools.partial(shard.read, target, start, min_bytes))

    def stop(self) -> None:
        for queue in self.queues.values():
            queue.stop()
        self.queues = {}
