"""Looking at, reading, removing and locking local paths."""

import errno
import os
import threading

import pytest

from ckptfast.errors import CheckpointNotFoundError, CoordinationError, StorageError
from ckptfast.storage import locate, locks
from ckptfast.storage.base import ReplacedError
from ckptfast.storage.failures import guarded
from ckptfast.storage.host import Mount
from tests.support.storage import kill, paused_process, put


def test_files_and_folders_come_and_go(tmp_path):
    folder = locate(tmp_path / "run")
    file = folder / "x"
    assert (folder.kind(), folder.children()) == (None, [])
    put(file, b"")
    assert (folder.kind(), file.kind(), (file / "below").kind()) == ("folder", "file", None)
    assert (file.parent, file.name, file.children()) == (folder, "x", [])
    folder.remove()
    assert folder.children() == ["x"]
    for location in (file, file, folder):
        location.remove()
    assert os.listdir(tmp_path) == []


def test_removing_a_link_keeps_what_it_points_to(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    locate(tmp_path / "link").remove()
    assert os.listdir(tmp_path) == ["real"]


def test_a_reader_keeps_its_version_when_the_path_is_replaced(tmp_path):
    put(locate(tmp_path / "x"), b"old one")
    reader = locate(tmp_path / "x").open()
    put(locate(tmp_path / "x"), b"new")
    assert (reader.size, reader.read(4, 3), reader.read(0, 0)) == (7, b"one", b"")
    reader.close()
    reader.close()


def test_a_reader_notices_a_file_rewritten_in_place(tmp_path):
    (tmp_path / "x").write_bytes(bytes(1 << 17))  # Its ends are read when it is opened.
    reader = locate(tmp_path / "x").open()
    (tmp_path / "x").write_bytes(b"new")
    with pytest.raises(ReplacedError):
        reader.read(0, 1 << 14)
    reader.close()


def test_what_cannot_be_read_is_named(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(CheckpointNotFoundError, match="missing"):
        locate(tmp_path / "missing").open()
    with pytest.raises(StorageError, match="is a folder"):
        locate(tmp_path).open()
    with pytest.raises(StorageError, match="device or pipe"):
        locate(tmp_path / "pipe").open()


def test_a_stuck_read_times_out_and_lets_go_of_the_buffer(tmp_path, monkeypatch):
    (tmp_path / "x").write_bytes(bytes(1 << 17))
    reader, release = locate(tmp_path / "x", timeout=0.3).open(), threading.Event()
    monkeypatch.setattr(os, "pread", lambda *_: release.wait())
    buffer = bytearray(3)
    with pytest.raises(StorageError) as caught, memoryview(buffer) as view:
        reader.read_into(1 << 14, view)
    buffer.clear()  # raises if a view of it survives
    release.set()
    reader.close()
    assert caught.value.errno == errno.ETIMEDOUT


HOLD_AND_FORK = """
lock = locate(sys.argv[1]).lock()
lock.__enter__()
for leaves_at_once in (True, False):
    started, start = os.pipe()
    if os.fork() == 0:
        if leaves_at_once:
            lock.__exit__(None, None, None)
        os.write(start, b".")
        leaves_at_once or sys.stdin.read()
        os._exit(0)
    os.read(started, 1)
"""
NO_LOCKS = "import fcntl; fcntl.fcntl = lambda *_: os.close(-1)\n"


@pytest.mark.parametrize("kernel_locks", [True, False])
def test_a_lock_lasts_as_long_as_its_holder_whatever_its_children_do(
    tmp_path, monkeypatch, kernel_locks
):
    if not kernel_locks:
        monkeypatch.setattr("fcntl.fcntl", lambda *_: os.close(-1))
    lock = locate(tmp_path / "run" / ".lock")
    with paused_process(("" if kernel_locks else NO_LOCKS) + HOLD_AND_FORK, lock) as process:
        with pytest.raises(CoordinationError, match="still running"), lock.lock():
            pass
        kill(process)
        with lock.lock():
            pass
    assert lock.parent.children() == []


@pytest.mark.parametrize("mount", [Mount(True, True), Mount()])
def test_a_lock_excludes_its_own_process_and_survives_being_read(tmp_path, monkeypatch, mount):
    monkeypatch.setattr(locks, "mount_of", lambda *_: mount)
    lock = locate(tmp_path / ".lock")
    for _ in range(2):
        with lock.lock():
            (tmp_path / ".lock").read_bytes()
            assert len(os.listdir(tmp_path)) == (1 if mount.global_locks else 2)
            with pytest.raises(CoordinationError), lock.lock():
                pass


def test_a_trip_makes_its_calls_on_one_worker_and_reports_their_errors(tmp_path, monkeypatch):
    folder, threads, listdir = locate(tmp_path), set(), os.listdir
    monkeypatch.setattr(os, "listdir", lambda p: threads.add(threading.get_ident()) or listdir(p))
    worker, *_ = folder.in_one_trip(lambda: (threading.get_ident(), folder.children()))
    assert threads == {worker} != {threading.get_ident()}
    with pytest.raises(StorageError, match="it is a folder"):
        folder.in_one_trip(folder.open)


def test_a_stuck_call_ends_its_trip_and_what_it_opens_later_is_closed(tmp_path, monkeypatch):
    (tmp_path / "x").write_bytes(b"x")
    file, release, ended = locate(tmp_path / "x", timeout=0.05), *map(threading.Semaphore, (0, 0))
    descriptors, went_on = [], []
    monkeypatch.setattr(os, "pread", lambda fd, *_: descriptors.append(fd) or release.acquire())

    def read():
        try:
            went_on.append(file.open())
        finally:
            ended.release()

    with pytest.raises(StorageError, match=r"Cannot open .*x: the storage made no progress"):
        file.in_one_trip(read)
    release.release()
    assert ended.acquire(timeout=30)
    assert not went_on
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(descriptors[0])


def test_a_call_in_a_trip_keeps_its_timeout_after_one_that_it_makes_itself(tmp_path):
    folder, release = locate(tmp_path), threading.Event()

    def call():
        folder.children()
        release.wait(30)

    with pytest.raises(StorageError, match="Cannot read it: the storage made no progress"):
        folder.in_one_trip(lambda: guarded(call, "read", "it", 0.05))
    release.set()
