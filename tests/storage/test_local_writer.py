"""The commit of a local file, on mounts that work, fail, lack features or hang."""

import errno
import os
import signal
import stat
import subprocess
import threading
import time
from contextlib import contextmanager

import pytest

from ckptfast.errors import CommitUnknownError, StorageError
from ckptfast.storage import local_writer, locate, temporaries
from ckptfast.storage.host import Mount
from tests.support.storage import get, put, script


@pytest.fixture
def target(tmp_path):
    path = tmp_path / "x.ckpt"
    put(locate(path), b"old")
    return path


def is_folder(fd):
    return stat.S_ISDIR(os.fstat(fd).st_mode)


def is_data(fd):
    return stat.S_ISREG(os.fstat(fd).st_mode) and os.fstat(fd).st_size == len(b"new")


def fail(monkeypatch, name, code, when=lambda *_: True, *, but_do_it=False):
    """Make os.<name> fail on ckptfast's workers. Returns the list of calls that it failed."""
    real, calls = getattr(os, name), []

    def failing(*arguments):
        if threading.current_thread().name != "ckptfast-io" or not when(*arguments):
            return real(*arguments)
        calls.append(arguments)
        if but_do_it:
            real(*arguments)
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, name, failing)
    return calls


@contextmanager
def stuck(name, entered=lambda: None):
    """The first os.<name> on a worker blocks until the context ends, and then goes ahead."""
    real, release, workers = getattr(os, name), threading.Event(), []
    returned = threading.Event()

    def blocking(*arguments, **options):
        if workers or threading.current_thread().name != "ckptfast-io":
            return real(*arguments, **options)
        workers.append(threading.current_thread())
        entered()
        release.wait()
        try:
            return real(*arguments, **options)
        finally:
            returned.set()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, name, blocking)
        try:
            yield
        finally:
            release.set()
        assert returned.wait(30)


def descriptors_under(folder):
    links = []
    for fd in os.listdir("/proc/self/fd"):
        try:
            links.append(os.readlink(f"/proc/self/fd/{fd}"))
        except FileNotFoundError:
            continue
    return [link for link in links if link.startswith(str(folder))]


def assert_left_alone(path, content):
    """Once work that was given up on has ended, the folder holds just this, with nothing open."""
    expiry = time.monotonic() + 30
    while True:  # What was given up on may only now be making its file.
        found = descriptors_under(path.parent), os.listdir(path.parent)
        if found == ([], [path.name]) or time.monotonic() > expiry:
            break
        time.sleep(0.005)
    assert (*found, path.read_bytes()) == ([], [path.name], content)


def test_nothing_shows_until_commit(target):
    writer = locate(target).create()
    duplicate = os.dup(writer.fd)
    os.pwrite(duplicate, b"new", 0)
    assert os.pread(duplicate, 3, 0) == b"new"
    os.close(duplicate)
    assert target.read_bytes() == b"old"
    assert [name for name in os.listdir(target.parent) if name[0] != "."] == [target.name]
    writer.commit()
    writer.abort()
    assert_left_alone(target, b"new")


def test_abort_leaves_nothing(target):
    writer = locate(target).create()
    writer.write(b"new")
    writer.abort()
    writer.abort()
    with pytest.raises(StorageError, match="already ended"):
        writer.commit()
    assert_left_alone(target, b"old")


def test_data_then_name_then_every_new_folder_are_synced(target, monkeypatch):
    events, fsync, replace = [], os.fsync, os.replace

    def record(fd):
        events.append(os.readlink(f"/proc/self/fd/{fd}") if is_folder(fd) else "data")
        fsync(fd)

    monkeypatch.setattr(os, "fsync", record)
    monkeypatch.setattr(os, "replace", lambda *paths: (events.append("rename"), replace(*paths)))
    top = target.parent
    (top / "a").mkdir()  # by the caller, a moment ago
    put(locate(top / "a/b/x"), b"new")
    assert events == ["data", str(top), str(top / "a"), "rename", str(top / "a/b")]
    events.clear()
    put(locate(top / "a/b/x"), b"new")
    assert events == ["data", "rename", str(top / "a/b")]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EACCES])
@pytest.mark.parametrize("call", ["open", "write", "fsync", "close", "replace"])
def test_a_failure_before_the_rename_keeps_the_old_file(target, monkeypatch, call, code):
    when = is_data if call == "close" else lambda *_: True
    calls = fail(monkeypatch, call, code, when, but_do_it=call == "close")
    with pytest.raises(StorageError, match=str(target)) as caught:
        put(locate(target), b"new")
    assert caught.value.errno == code
    assert len(calls) == len(set(calls)) >= 1  # never retried
    assert_left_alone(target, b"old")


def test_a_failure_after_the_rename_is_an_unknown_commit(target, monkeypatch):
    fail(monkeypatch, "fsync", errno.EIO, is_folder)
    with pytest.raises(CommitUnknownError, match=str(target)):
        put(locate(target), b"new")
    assert_left_alone(target, b"new")


def test_a_rename_that_worked_but_reported_an_error_is_a_commit(target, monkeypatch):
    fail(monkeypatch, "replace", errno.ENOENT, but_do_it=True)
    put(locate(target), b"new")
    assert_left_alone(target, b"new")


def test_short_writes_lose_nothing(target, monkeypatch):
    write = os.write
    monkeypatch.setattr(os, "write", lambda fd, data: write(fd, data[:2]))
    put(locate(target), b"in five pieces")
    assert target.read_bytes() == b"in five pieces"


@pytest.mark.parametrize("lacking", ["fchmod", "fsync", "locks"])
def test_a_mount_that_lacks_a_feature_still_works(target, monkeypatch, lacking):
    if lacking == "locks":
        monkeypatch.setattr("fcntl.fcntl", lambda *_: os.close(-1))
    else:
        fail(monkeypatch, lacking, errno.ENOTSUP)
    put(locate(target), b"new")
    assert_left_alone(target, b"new")


def test_without_fsync_the_mount_is_flushed_before_the_rename(target, monkeypatch):
    def failing_flush(fd):
        assert os.fstat(fd).st_size == len(b"newer")
        raise OSError(errno.EIO, "the flush failed")

    fail(monkeypatch, "fsync", errno.EINVAL)
    monkeypatch.setattr(local_writer, "sync_file_system", failing_flush)
    with pytest.raises(StorageError, match="the flush failed"):
        put(locate(target), b"newer")
    assert_left_alone(target, b"old")


@pytest.mark.parametrize("lacking", ["rename", "rename over a file"])
def test_a_mount_that_cannot_commit_is_refused_before_writing(target, monkeypatch, lacking):
    monkeypatch.setattr(temporaries, "mount_of", lambda *_: Mount())
    monkeypatch.setattr(temporaries, "_replace_works", set())
    fail(
        monkeypatch, "rename", errno.ENOSYS, lambda _, to: lacking == "rename" or os.path.exists(to)
    )
    with pytest.raises(StorageError, match="cannot rename"):
        locate(target).create()
    assert_left_alone(target, b"old")


def test_a_new_file_follows_the_umask_and_an_old_one_keeps_its_mode(tmp_path):
    path, umask = tmp_path / "x", os.umask(0o027)
    try:
        put(locate(path), b"")
        assert stat.S_IMODE(path.stat().st_mode) == 0o640
        path.chmod(0o604)
        put(locate(path), b"")
        assert stat.S_IMODE(path.stat().st_mode) == 0o604
    finally:
        os.umask(umask)


@pytest.mark.parametrize("dangling", [False, True])
def test_a_link_is_followed_and_kept(tmp_path, dangling):
    real = tmp_path / "elsewhere" / "x"
    if not dangling:
        put(locate(real), b"old")
    (tmp_path / "link").symlink_to(real)
    put(locate(tmp_path / "link"), b"new")
    assert (tmp_path / "link").is_symlink()
    assert real.read_bytes() == b"new"


@pytest.mark.parametrize("name", ["x" * 255, "é" * 127, "a\nb", os.fsdecode(b"\xff")], ids=range(4))
def test_any_legal_name_works(tmp_path, name):
    put(locate(tmp_path / name), b"new")
    assert (os.listdir(tmp_path), get(locate(tmp_path / name))) == ([name], b"new")


@pytest.mark.parametrize(
    ("make", "below", "message"),
    [
        (os.mkdir, "", "is a folder"),
        (os.mkfifo, "", "device, pipe"),
        (lambda path: path.write_text(""), "x", "Part of the path is a file"),
        (lambda path: path.symlink_to(path), "", "symbolic links"),
    ],
)
def test_what_is_not_a_file_is_never_replaced(tmp_path, make, below, message):
    make(tmp_path / "thing")
    before = os.lstat(tmp_path / "thing")
    with pytest.raises(StorageError, match=message):
        locate(tmp_path / "thing" / below).create()
    assert (os.listdir(tmp_path), os.lstat(tmp_path / "thing")[:3]) == (["thing"], before[:3])


def test_a_large_replaced_file_is_let_go(target, monkeypatch):
    monkeypatch.setattr(local_writer, "_SLOW_TO_FREE", 1)
    put(locate(target), b"new")
    assert_left_alone(target, b"new")


@pytest.mark.parametrize("call", ["stat", "open", "write", "fsync"])
def test_a_stuck_call_times_out_and_never_commits_later(target, call):
    with stuck(call):
        with pytest.raises(StorageError, match="no progress") as caught:
            put(locate(target, timeout=0.2), b"abandoned")
        assert caught.value.errno == errno.ETIMEDOUT
        put(locate(target), b"later")
    assert_left_alone(target, b"later")


def test_a_stuck_rename_is_an_unknown_commit_that_later_saves_do_not_race(target):
    with stuck("replace"):
        with pytest.raises(CommitUnknownError, match="no progress"):
            put(locate(target, timeout=1), b"abandoned")
        with pytest.raises(StorageError, match="no progress"):
            put(locate(target, timeout=0.2), b"blocked")
    put(locate(target), b"later")
    assert_left_alone(target, b"later")


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_ctrl_c_interrupts_a_stuck_commit(target, call):
    def interrupt():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with stuck(call, interrupt), pytest.raises(KeyboardInterrupt):
            put(locate(target), b"abandoned")
    finally:
        signal.signal(signal.SIGINT, handler)
    assert_left_alone(target, b"old")


def test_saves_work_while_the_interpreter_exits_and_refuses_new_threads(tmp_path):
    code = """
        import atexit, threading

        def put(name):
            writer = locate(f"{sys.argv[1]}/{name}").create()
            writer.write(b"new")
            writer.commit()

        def refuse(thread):
            raise RuntimeError("can't create new thread at interpreter shutdown")

        atexit.register(put, "atexit")
        threading.Thread(target=lambda: (threading.main_thread().join(), put("thread"))).start()
        threading.Thread.start = refuse  # as Python 3.12 does
    """
    subprocess.run([*script(code), tmp_path], check=True, timeout=60)
    assert sorted(os.listdir(tmp_path)) == ["atexit", "thread"]


def test_many_saves_keep_no_descriptors_and_add_no_threads(target):
    threads = threading.active_count()
    for _ in range(100):
        put(locate(target), b"new")
    assert threading.active_count() <= threads + 1
    assert_left_alone(target, b"new")
