"""Leftovers are swept when their writer is provably gone, and only then."""

import os
import subprocess
import warnings

import pytest

from ckptfast.errors import CheckpointWarning
from ckptfast.storage import locate, temporaries
from ckptfast.storage.host import Mount, find_mount, this_process
from ckptfast.storage.posix import Descriptor
from tests.support.storage import kill, paused_process, put, script

WRITE = "writer = locate(sys.argv[1]).create(); writer.write(b'unfinished')"
# As a DataLoader worker does, it keeps the engine's duplicate and outlives its parent.
FORK = """
duplicate = os.dup(writer.fd)
started, start = os.pipe()
if os.fork() == 0:
    os.write(start, b".")
    sys.stdin.read()
    os._exit(0)
os.read(started, 1)
"""
OTHER_HOST = {"boot": "0" * 12}
OTHER_CONTAINER = {"namespace": "0" * 8}
LOCAL, NFS, NFS_NOLOCK = Mount(True, True), Mount(False, True), Mount(False, False)


def leftover(folder, reach, **changes):
    owner = this_process()._replace(**changes)
    path = folder / f".x.00000000-{owner}-{reach}00000000.ckptfast-tmp"
    path.touch()
    os.utime(path, (0, 0))
    return path


def test_a_live_writer_is_warned_about_and_a_killed_one_is_swept(tmp_path):
    with paused_process(WRITE, tmp_path / "x") as process:
        with pytest.warns(CheckpointWarning, match="group="):
            put(locate(tmp_path / "x"), b"new")
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            put(locate(tmp_path / "y"), b"new")
            with pytest.raises(CheckpointWarning):
                locate(tmp_path / "x").create()
        assert len(os.listdir(tmp_path)) == 3
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # dead, but not yet reaped
        put(locate(tmp_path / "y"), b"new")
    assert sorted(os.listdir(tmp_path)) == ["x", "y"]


@pytest.mark.parametrize("seen_from", [{}, OTHER_CONTAINER])
def test_a_surviving_child_does_not_protect_its_dead_parents_file(tmp_path, seen_from):
    with paused_process(WRITE + FORK, tmp_path / "x") as process:
        (path,) = tmp_path.iterdir()
        if seen_from:
            path.rename(leftover(tmp_path, "g", **seen_from))
        locate(tmp_path).sweep()
        assert len(os.listdir(tmp_path)) == 1
        kill(process)
        locate(tmp_path).sweep()
        assert os.listdir(tmp_path) == []


def test_a_forked_child_leaves_its_parents_file_alone(tmp_path):
    code = """
        if os.fork() == 0:
            writer.abort()
            locate(sys.argv[1]).parent.sweep()
            sys.exit()
        assert os.wait()[1] == 0
        writer.commit()
    """.replace("\n        ", "\n")
    subprocess.run([*script(WRITE + code), tmp_path / "x"], check=True, timeout=60)
    assert (tmp_path / "x").read_bytes() == b"unfinished"


def test_a_file_that_could_not_be_deleted_is_swept_by_its_own_process(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", lambda _: os.close(-1))
        locate(tmp_path / "x").create().abort()
    assert len(os.listdir(tmp_path)) == 1
    put(locate(tmp_path / "x"), b"new")
    assert os.listdir(tmp_path) == ["x"]


def test_writers_in_one_process_leave_each_other_alone(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        first = locate(tmp_path / "x").create()
        put(locate(tmp_path / "x"), b"second")
    first.write(b"first")
    first.commit()
    assert (tmp_path / "x").read_bytes() == b"first"


@pytest.mark.parametrize(
    ("writer", "reach", "locked", "mount", "swept"),
    [
        pytest.param({"started": 1}, "n", False, NFS_NOLOCK, True, id="pid reused"),
        pytest.param(OTHER_CONTAINER, "h", False, NFS_NOLOCK, True, id="container, lock free"),
        pytest.param(OTHER_CONTAINER, "g", True, LOCAL, False, id="container, lock held"),
        pytest.param(OTHER_CONTAINER, "n", False, LOCAL, False, id="container, no lock"),
        pytest.param(OTHER_HOST, "g", False, LOCAL, True, id="before a reboot"),
        pytest.param(OTHER_HOST, "g", False, NFS, True, id="host, lock free"),
        pytest.param(OTHER_HOST, "g", True, NFS, False, id="host, lock held"),
        pytest.param(OTHER_HOST, "h", False, NFS, False, id="host, its locks are private"),
        pytest.param(OTHER_HOST, "g", False, NFS_NOLOCK, False, id="host, ours are private"),
    ],
)
def test_only_proof_of_death_allows_a_sweep(tmp_path, writer, reach, locked, mount, swept):
    path = leftover(tmp_path, reach, **writer)
    holder = Descriptor(str(path), os.O_RDWR)
    assert not locked or holder.lock()
    temporaries.sweep(str(tmp_path), mount)
    holder.close()
    assert os.listdir(tmp_path) == ([] if swept else [path.name])


def test_an_interrupted_sweep_is_finished_and_other_files_are_kept(tmp_path):
    path = leftover(tmp_path, "n", **OTHER_HOST)
    path.rename(path.with_suffix(".ckptfast-del"))
    (tmp_path / ".notes.ckptfast-tmp").touch()
    locate(tmp_path).sweep()
    assert os.listdir(tmp_path) == [".notes.ckptfast-tmp"]


def test_a_crowded_folder_is_not_listed_on_every_save(tmp_path, monkeypatch):
    for number in range(300):
        (tmp_path / str(number)).touch()
    listings, listdir = [], os.listdir
    monkeypatch.setattr(temporaries, "_LISTING_SHARE", 1e-9)
    monkeypatch.setattr(os, "listdir", lambda path: (listings.append(path), listdir(path))[1])
    for _ in range(5):
        locate(tmp_path / "x").create().abort()
    assert listings == [str(tmp_path)]


@pytest.mark.parametrize(
    ("folder", "mount"),
    [
        ("/home", LOCAL),
        ("/mnt/a b/run", NFS),
        ("/mnt/a bc", LOCAL),
        ("/mnt/a b/old", NFS_NOLOCK),
        ("/bucket", Mount()),
    ],
)
def test_mounts_are_judged_by_type_and_options(folder, mount):
    table = (
        "1 0 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"
        "2 1 0:40 / /mnt/a\\040b rw - nfs4 host:/a rw,local_lock=none\n"
        "3 2 0:41 / /mnt/a\\040b/old rw - nfs host:/b rw,nolock,local_lock=all\n"
        "4 1 0:42 / /bucket rw - fuse.gcsfuse bucket rw\n"
    )
    assert find_mount(table, folder) == mount
