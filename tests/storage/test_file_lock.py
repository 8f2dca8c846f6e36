"""A lock is confirmed before each change, and belongs to a process rather than to a user."""

import errno
import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from ckptfast.errors import CoordinationError
from ckptfast.storage import locks
from ckptfast.storage.host import Mount
from ckptfast.storage.local import LocalLocation

NFS = Mount(global_locks=True)


def at(path):
    return LocalLocation(str(path), 30)


@pytest.fixture(params=[Mount(True, True), NFS, Mount()], ids=["local", "nfs", "lease"])
def any_mount(request, monkeypatch):
    monkeypatch.setattr(locks, "mount_of", lambda *_: request.param)


@pytest.mark.usefixtures("any_mount")
def test_a_folder_that_was_moved_away_is_not_made_again(tmp_path):
    run = at(tmp_path / "run")
    with (run / ".lock").lock():
        (run / "a").publish(b"a")
        os.rename(tmp_path / "run", tmp_path / "old")
        with pytest.raises(CoordinationError, match="lost the lock"):
            (run / "b").publish(b"b")
        with pytest.raises(CoordinationError), (run / "step" / ".lock").lock():
            pass
        at(tmp_path / "run-2").publish(b"not under the lock")
    assert sorted(os.listdir(tmp_path)) == ["old", "run-2"]
    with (run / ".lock").lock():
        (run / "b").publish(b"b")


@pytest.mark.usefixtures("any_mount")
def test_nothing_is_committed_or_deleted_once_the_lock_file_is_removed(tmp_path):
    run = at(tmp_path)
    (run / "a").publish(b"old")
    with (run / ".lock").lock():
        writer = (run / "a").create()
        writer.write(b"new")
        for path in tmp_path.glob(".lock*"):
            path.unlink()
        for change in writer.commit, (run / "a").remove, run.sweep:
            with pytest.raises(CoordinationError):
                change()
    assert os.listdir(tmp_path) == ["a"]
    assert (tmp_path / "a").read_bytes() == b"old"


def answer_flushes_with(monkeypatch, code):
    """As NFSv4 does: a write lands in the cache, and its flush meets the server's answer."""

    def flush(fd):
        assert os.fstat(fd).st_size, "with nothing written, nothing reaches the server"
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fdatasync", flush)


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE])
def test_a_lock_that_the_server_dropped_is_noticed(tmp_path, monkeypatch, code):
    monkeypatch.setattr(locks, "mount_of", lambda *_: NFS)
    with at(tmp_path / ".lock").lock():
        at(tmp_path / "a").publish(b"a")
        answer_flushes_with(monkeypatch, code)
        with pytest.raises(CoordinationError):
            at(tmp_path / "a").remove()
    assert sorted(os.listdir(tmp_path)) == [".lock", "a"]  # the file may be a successor's now


def test_a_full_server_does_not_stop_deletions(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "mount_of", lambda *_: NFS)
    with at(tmp_path / ".lock").lock():
        at(tmp_path / "a").publish(b"a")
        answer_flushes_with(monkeypatch, errno.ENOSPC)
        at(tmp_path / "a").remove()
    assert os.listdir(tmp_path) == []


def in_child(call):
    """Whether ``call`` got the lock, in a process that then ends as if killed."""
    if not (pid := os.fork()):
        status = 2
        try:
            kept = call()  # noqa: F841
            status = 0
        except CoordinationError:
            status = 1
        finally:
            os._exit(status)
    return {0: True, 1: False}[os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])]


@pytest.fixture(params=[0o777, 0o1777], ids=["open", "sticky"])
def common_folder(request):
    if os.getuid():
        pytest.skip("only root can become another user")
    folder = Path(tempfile.mkdtemp())
    folder.chmod(request.param)
    yield folder
    shutil.rmtree(folder)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.usefixtures("any_mount")
def test_another_users_lock_blocks_only_while_it_is_held(common_folder):
    lock = at(common_folder / ".lock")

    def killed_while_saving():
        os.umask(0o077)
        stack = ExitStack()
        stack.enter_context(lock.lock())
        return stack, at(common_folder / "a").create()

    def save_as_nobody():
        os.setuid(65534)
        with lock.lock():
            lock.parent.sweep()
            at(common_folder / "a").publish(b"a")
            with pytest.raises(CoordinationError), lock.lock():
                pass
            locks.confirm(str(lock))

    with lock.lock():
        assert not in_child(save_as_nobody)
    assert in_child(killed_while_saving)
    assert in_child(save_as_nobody)
    assert (common_folder / "a").read_bytes() == b"a"
