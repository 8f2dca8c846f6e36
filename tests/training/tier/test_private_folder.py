"""Only its owner can enter the local folder, wherever it lies."""

import errno
import os
import shutil
import stat

import pytest

from ckptfast import Checkpointer, StorageError
from tests.support import command
from tests.support.run_folders import hearing
from tests.support.storage_calls import intercepted
from tests.support.tiers import big, kill, steps_in, value_of

OTHER = 54321
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to another user")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def shm(tmp_path):
    (shared := tmp_path / "shm").mkdir()
    shared.chmod(0o1777)
    return shared


def test_a_new_folder_is_private_whatever_the_umask(run, shm):
    umask = os.umask(0)
    try:
        with Checkpointer(run, local=shm / "me" / "a") as ckpt:
            ckpt.save(1, big(1), blocking=True)
            assert (mode(shm / "me"), mode(shm / "me" / "a")) == (0o755, 0o700)
            shutil.rmtree(shm / "me")
            ckpt.save(2, big(2), blocking=True)
            assert mode(shm / "me" / "a") == 0o700
    finally:
        os.umask(umask)
    assert (mode(shm), mode(run)) == (0o1777, 0o777)


def test_an_open_folder_of_an_earlier_job_is_closed_and_resumed(local, shm):
    with Checkpointer(None, local=local) as ckpt:
        ckpt.save(1, big(1))
    local.chmod(0o755)
    (shm / "link").symlink_to(local)
    with Checkpointer(None, local=shm / "link") as ckpt:
        assert ckpt.resume(state := big(0)) == 1
    assert (value_of(state), mode(local)) == (1, 0o700)


def test_a_folder_that_all_users_share_keeps_its_mode(run, shm):
    with pytest.raises(ValueError, match="shared with other users"):
        Checkpointer(run, local=shm).save(1, big(1))
    assert (mode(shm), os.listdir(shm)) == (0o1777, [])


@as_root
@pytest.mark.parametrize("planted", ["folder", "link", "parent", "link as parent", "file inside"])
def test_what_another_user_has_planted_is_refused(run, shm, tmp_path, planted):
    (mine := tmp_path / "mine").mkdir(0o755)
    theirs = shm / "a"
    if "link" in planted:
        theirs.symlink_to(mine)
    else:
        theirs.mkdir()
    local = theirs / "b" if "parent" in planted else theirs
    if planted == "file inside":
        (theirs := theirs / "x").touch()
    os.lchown(theirs, OTHER, OTHER)
    before = {path: path.lstat().st_mode for path in (mine, *shm.rglob("*"))}
    with pytest.raises(ValueError, match=r"other user.* a new folder of your own"):
        Checkpointer(run, local=local).resume(big(0))
    assert {path: path.lstat().st_mode for path in (mine, *shm.rglob("*"))} == before
    assert os.listdir(mine) == []


@as_root
def test_a_parent_that_an_administrator_owns_is_fine_but_not_the_folder(run, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    os.chown(scratch, OTHER, OTHER)
    with pytest.raises(ValueError, match="belongs to another user"):
        Checkpointer(run, local=scratch).resume(big(0))
    with Checkpointer(run, local=scratch / "a") as ckpt:
        ckpt.save(1, big(1))
    assert steps_in(run) == [1]


@as_root
def test_a_folder_planted_during_the_job_gets_nothing(run, shm):
    with hearing() as said, Checkpointer(run, local=shm / "a") as ckpt:
        ckpt.save(1, big(1), blocking=True)
        shutil.rmtree(shm / "a")
        (shm / "a").mkdir()
        os.chown(shm / "a", OTHER, OTHER)
        ckpt.save(2, big(2), blocking=True)
    assert (steps_in(run), os.listdir(shm / "a")) == ([1, 2], [])
    assert "another user" in " ".join(said)


def test_other_users_can_still_list_the_run(run, local):
    ckpt = Checkpointer(run, local=local, durable_every=5)
    ckpt.save(1, big(1))
    ckpt.steps()
    kill(ckpt)
    assert len(command.run("ls", run, "--json").json["local"]["checkpoints"]) == 1

    def as_another_user(action, path):
        if path.startswith(f"{local}/") or (action, path) == ("children", str(local)):
            raise StorageError(errno.EACCES, "Permission denied")

    with intercepted(as_another_user):
        assert command.run("ls", run, "--json").json["local"] is None
