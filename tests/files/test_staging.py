"""Staged writing, on a few small files, so that every operation can be made to fail."""

import errno
import itertools
import multiprocessing
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from interruptions import before_each_operation, copy_as_killed, fails_at, layout, refuse_links, view, views_during

from kimi_k3.files import staging
from kimi_k3.files.staging import is_vacant, recover, staged, staged_file

NEW_FILES = {
    "config.json": "new config",
    "shard": "new shard",
    "borrowed": "own",
    "added/code": "added",
    "same": "same",
}
OBSOLETE = ["gone/code", "shard"]
ERRORS = [KeyboardInterrupt(), OSError(errno.EIO, "Input/output error")]


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def save(folder, files=NEW_FILES):
    with staged(folder, lambda: OBSOLETE) as scratch:
        write_files(scratch, files)


def links(entries):
    return {name: link for name, link in entries.items() if link and not name.startswith(".")}


def state(folder):
    return view(folder), layout(folder)


@pytest.fixture(autouse=True)
def short_timeout(monkeypatch):
    monkeypatch.setattr(staging, "COMMIT_TIMEOUT_SECONDS", 20)


@pytest.fixture
def old(tmp_path):
    """A folder with a file that changes, goes, stays or is the user's, and a relative link as in the Hub's cache."""
    files = {"config.json": "old config", "shard": "old shard", "gone/code": "gone", "same": "same", "notes": "mine"}
    write_files(tmp_path / "old", files)
    (tmp_path / "blob").write_text("another checkpoint's")
    (tmp_path / "old" / "borrowed").symlink_to("../blob")
    return tmp_path / "old"


@pytest.fixture
def new(old, tmp_path):
    write_files(tmp_path / "new", NEW_FILES | {"notes": "mine"})
    return tmp_path / "new"


def test_readers_see_the_old_files_and_then_the_new_ones(old, new, tmp_path):
    before = view(old)
    assert views_during(old, lambda: save(old)) == [before, view(new)]
    assert state(old) == state(new)
    assert (tmp_path / "blob").read_text() == "another checkpoint's"


@pytest.mark.parametrize("has_links", [True, False])
def test_after_a_kill_at_any_operation_the_next_writer_finishes_or_undoes(old, new, tmp_path, monkeypatch, has_links):
    if not has_links:
        (old / "borrowed").unlink()
        refuse_links(monkeypatch)
    states = [state(old), state(new)]
    outcomes = []

    def kill(operation):
        if operation in ("open", "fsync"):  # Nothing is different after these.
            return
        copy = copy_as_killed(old, tmp_path / "killed")
        seen = view(copy)
        recover(copy)
        outcomes.append(states.index(state(copy)))
        if has_links or "config.json" in seen:
            assert seen == view(copy)
        else:
            assert any(seen.items() <= files.items() for files, _ in states)
        shutil.rmtree(copy)

    with before_each_operation(kill):
        save(old)
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}


@pytest.mark.parametrize("error", ERRORS, ids=["Ctrl-C", "disk error"])
@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.mostly_slow
def test_a_failure_at_any_operation_is_finished_or_undone_at_once(old, new, tmp_path, monkeypatch, has_links, error):
    if not has_links:
        (old / "borrowed").unlink()
        refuse_links(monkeypatch)
    states = [state(old), state(new)]
    outcomes = set()
    for number in itertools.count():
        folder = copy_as_killed(old, tmp_path / str(number))
        if not fails_at(number, error, lambda: save(folder)):  # noqa: B023
            break
        outcome = [files for files, _ in states].index(view(folder))
        outcomes.add(outcome)
        assert links(layout(folder)) == links(states[outcome][1])
        recover(folder)
        assert view(folder) == states[outcome][0] and not list(folder.glob(".*"))
    assert outcomes == {0, 1}


def test_a_disk_that_fails_for_good_leaves_the_scratch_that_the_links_need(old, new, tmp_path):
    views = [view(old), view(new)]
    for first_failure in range(2, 12):
        folder = copy_as_killed(old, tmp_path / str(first_failure))
        counter = itertools.count()

        def fail(operation):
            if operation == "replace" and next(counter) >= first_failure:  # noqa: B023
                raise OSError(errno.EIO, "Input/output error")

        with before_each_operation(fail), pytest.raises(OSError, match="Input/output"):
            save(folder)
        assert view(folder) in views
        save(folder)
        assert state(folder) == state(new)


def test_a_killed_first_write_leaves_the_folder_vacant_or_whole(tmp_path):
    folder = tmp_path / "out"
    folder.mkdir()
    outcomes = set()

    def kill(operation):
        if operation in ("open", "fsync"):
            return
        copy = copy_as_killed(folder, tmp_path / "killed")
        assert not (copy / "config.json").exists() or view(copy).keys() == NEW_FILES.keys()
        recover(copy)
        outcomes.add(is_vacant(copy))
        assert is_vacant(copy) or view(copy).keys() == NEW_FILES.keys()
        shutil.rmtree(copy)

    with before_each_operation(kill):
        save(folder)
    assert outcomes == {True, False}


def test_each_step_is_on_the_disk_before_the_next_depends_on_it(old, monkeypatch):
    unsynced = set()
    fsync = os.fsync
    replace = os.replace
    checks = []

    def noting_fsync(descriptor):
        unsynced.discard(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    def noting_replace(source, target):
        is_commit = target.name == "current" and (old / "shard").is_symlink()
        is_first_after_commit = len(checks) == 1
        if is_commit or is_first_after_commit:
            checks.append(set(unsynced))
        replace(source, target)
        unsynced.add(target.parent.stat().st_ino)

    monkeypatch.setattr(os, "fsync", noting_fsync)
    monkeypatch.setattr(os, "replace", noting_replace)
    with staged(old) as scratch:
        write_files(scratch, {"shard": "new", "added/code": "new"})
        unsynced.update(path.stat().st_ino for path in [scratch, *scratch.rglob("*")])
    assert checks == [set(), set()] and not unsynced


def test_a_folder_in_the_way_is_refused_and_kept(old):
    write_files(old, {"added/code/mine": "mine"})
    before = state(old)
    with pytest.raises(IsADirectoryError, match="added/code"):
        save(old)
    assert state(old) == before


def test_nothing_is_written_through_a_linked_folder(old, new):
    (old / "added").symlink_to(new / "added")
    (new / "added" / "code").write_text("another checkpoint's")
    states = [state(old), state(new)]
    with pytest.raises(FileExistsError, match="added is a file or a link"):
        save(old)
    assert [state(old), state(new)] == states


# Other writers


@pytest.fixture(params=[None, errno.ENOSYS, errno.ENOLCK], ids=["flock", "no flock", "no lock server"])
def locks(request, monkeypatch):
    def refuse(*_):
        raise OSError(request.param, os.strerror(request.param))

    if request.param:
        monkeypatch.setattr("fcntl.flock", refuse)


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_live_writers_keep_their_scratch_and_never_mix(old, locks):
    all_are_writing = threading.Barrier(3, timeout=60)

    def write(name):
        with staged(old, lambda: [path.name for path in old.glob("shard*")]) as scratch:
            write_files(scratch, {"config.json": name, f"shard-{name}": name})
            all_are_writing.wait()

    with staged_file(old / "cache") as path, ThreadPoolExecutor(3) as pool:
        path.write_text("cache")
        list(pool.map(write, "abc"))
    (shard,) = old.glob("shard*")
    assert shard.read_text() == (old / "config.json").read_text()
    assert (old / "cache").read_text() == "cache" and not list(old.glob(".*"))


def test_the_check_sees_a_writer_that_came_between(tmp_path):
    def check():
        if not is_vacant(tmp_path):
            raise FileExistsError("taken")

    with pytest.raises(FileExistsError, match="taken"), staged(tmp_path, check=check) as scratch:
        write_files(scratch, {"config.json": "late", "late": "late"})
        save(tmp_path, {"config.json": "early"})
    assert layout(tmp_path) == {"config.json": None} and (tmp_path / "config.json").read_text() == "early"


def test_a_lock_that_is_never_released_is_named(old, monkeypatch):
    monkeypatch.setattr(staging, "COMMIT_TIMEOUT_SECONDS", 0)
    with staging.folder_locked(old), pytest.raises(TimeoutError, match=r"\.kimi-k3-commit\.lock"):
        save(old)


def test_a_killed_writer_is_dead_even_if_its_forked_child_lives(old):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def write():
        with staged(old) as scratch, staged_file(old / "cache") as path:
            write_files(scratch, NEW_FILES)
            path.write_text("cache")
            if os.fork() == 0:  # As a data loader's worker does.
                sender.send(os.getpid())
            time.sleep(60)
            os._exit(0)

    before = state(old)
    writer = context.Process(target=write)
    writer.start()
    assert receiver.poll(60)
    child = receiver.recv()
    try:
        recover(old)
        assert len([path for path in old.glob(".*") if path.is_dir()]) == 2
        writer.kill()
        writer.join()
        recover(old)
        assert state(old) == before
    finally:
        writer.kill()
        os.kill(child, signal.SIGKILL)


def test_what_the_first_release_left_behind_goes_and_the_users_hidden_files_stay(tmp_path):
    write_files(tmp_path, {".writing-k2_x9abc/model.safetensors": "dead"})
    assert is_vacant(tmp_path)
    write_files(tmp_path, {".writing-notes/draft": "mine"})
    assert not is_vacant(tmp_path)
    save(tmp_path)
    assert [path.name for path in tmp_path.glob(".*")] == [".writing-notes"]


# Single files


def save_file(path, text):
    with staged_file(path) as scratch_path:
        scratch_path.write_text(text)


@pytest.mark.parametrize("error", ERRORS, ids=["Ctrl-C", "disk error"])
def test_a_single_file_is_old_or_new_after_a_failure_at_any_operation(tmp_path, error):
    path = tmp_path / "cache"
    outcomes = set()
    for number in itertools.count():
        save_file(path, "old")
        assert layout(tmp_path) == {"cache": None}
        if not fails_at(number, error, lambda: save_file(path, "new")):
            break
        outcomes.add(path.read_text())
    assert outcomes == {"old", "new"}


def test_a_single_files_writer_clears_up_after_its_kind_and_leaves_a_checkpoints_links_whole(old, new, tmp_path):
    def kill(operation):
        if operation == "replace" and (old / "shard").is_symlink() and not (tmp_path / "killed").exists():
            copy_as_killed(old, tmp_path / "killed")

    before = view(old)
    with staged_file(old / "cache") as path:
        path.write_text("cache")
        with before_each_operation(kill):
            save(old)
    save_file(tmp_path / "killed" / "notes", "mine")
    assert view(tmp_path / "killed") == before
    assert not list(tmp_path.glob("killed/.kimi-k3-file-*"))


def test_a_single_file_needs_its_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing is not a folder"):
        save_file(tmp_path / "missing" / "cache", "new")
