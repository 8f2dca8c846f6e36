"""What people and kills leave under the name of a step, and what each reader makes of it."""

import errno
import shutil
import warnings
from contextlib import closing

import pytest
import torch.distributed.checkpoint as dcp

import ckptfast
from ckptfast import Checkpointer
from ckptfast.format.names import ROOT_NAME, intent_name
from ckptfast.storage.local import LocalLocation
from tests.support import command
from tests.support.run_folders import erase, hearing, moments, paint, picture, write_run
from tests.support.threaded_ranks import ThreadedCheckpointer
from tests.support.training import marked, path_of


def dangling_link(place):
    place.symlink_to(place.parent / "unmounted" / place.name)


def dcp_folder(place):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(marked(0), checkpoint_id=place, no_dist=True)


def copy_without(place, pattern):
    step = int(place.stem.removeprefix("step-"))
    source = path_of(write_run(place.parent.with_name(f"other-{step}"), [step], ranks=2), step)
    shutil.copytree(source, place, ignore=shutil.ignore_patterns(pattern))


def copy_without_root(place):
    copy_without(place, ROOT_NAME)


def copy_without_a_shard(place):
    copy_without(place, "*1.shard")


def empty_folder(place):
    place.mkdir()


FLAWS = {
    dangling_link: "unreadable",
    dcp_folder: "stranger",
    copy_without_root: "damaged",
    copy_without_a_shard: "damaged",
    empty_folder: "damaged",
}


@pytest.fixture
def run(tmp_path):
    (tmp_path / "run").mkdir()
    return tmp_path / "run"


def states(run, code):
    rows = command.run("ls", "--json", run, code=code).json["checkpoints"]
    return {row["step"]: row["state"] for row in rows}


def failing_verify(run):
    rows = command.run("verify", "--json", run, code=1).json["checkpoints"]
    return [row["path"] for row in rows if not row["ok"]]


@pytest.mark.parametrize("plant", FLAWS)
def test_a_run_whose_only_step_is_not_whole_never_starts_afresh(run, plant):
    plant(place := path_of(run, 7))
    before = picture(place)
    with pytest.raises(ckptfast.CheckpointError, match=place.name):
        Checkpointer(run).resume(marked(0))
    assert states(run, code=1) == {7: FLAWS[plant]}
    assert failing_verify(run) == [str(place)]

    with hearing():
        if FLAWS[plant] == "damaged":
            write_run(run, [8, 9], keep_last=1)
        else:
            with pytest.raises(ckptfast.CheckpointError, match=place.name):
                write_run(run, [8, 9], keep_last=1)
    assert picture(place) == before


@pytest.mark.parametrize("plant", FLAWS)
def test_an_old_step_that_is_not_whole_is_reported_kept_and_passed_over(run, plant):
    plant(place := path_of(run, 7))
    before = picture(place)
    aside = place.rename(run.with_name("aside"))
    write_run(run, [8, 9])
    aside.rename(place)
    with Checkpointer(run, keep_last=1) as ckpt:
        with pytest.warns(ckptfast.CheckpointWarning, match="passing over the .* step 7"):
            assert ckpt.resume(marked(0)) == 9
        ckpt.save(10, marked(10))
    assert picture(place) == before
    assert states(run, code=1) == {7: FLAWS[plant], 10: "whole"}
    assert failing_verify(run) == [str(place)]


@pytest.mark.parametrize("plant", [dangling_link, dcp_folder, copy_without_root])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_save_does_not_replace_what_is_not_ours(run, plant, ranks):
    with closing(ThreadedCheckpointer(run, ranks)) as ckpt:
        ckpt.save(6, marked(6), blocking=True)
        plant(place := path_of(run, 7))
        before = picture(place)
        with pytest.raises(ckptfast.StorageError, match="Cannot save step 7, which would replace"):
            ckpt.save(7, marked(7), blocking=True)
        ckpt.save(8, marked(8), blocking=True)
    assert picture(place) == before


@pytest.mark.parametrize("code", [errno.EACCES, errno.ENOMEDIUM])
def test_a_step_that_cannot_be_read_stops_a_run_only_if_it_is_the_latest(run, monkeypatch, code):
    write_run(run, [1, 2, 3])
    opening, closed = LocalLocation.open, {str(path_of(run, 1))}

    def refusing(location):
        if str(location) in closed:
            raise ckptfast.StorageError(code, f"Cannot read {location}.")
        return opening(location)

    monkeypatch.setattr(LocalLocation, "open", refusing)
    with Checkpointer(run, keep_last=1) as ckpt:
        assert ckpt.resume(marked(0), step=2) == 2
        with pytest.warns(ckptfast.CheckpointWarning, match="the unreadable step 1"):
            assert ckpt.resume(marked(0)) == 3
        ckpt.save(4, marked(4))
    assert states(run, code=1) == {1: "unreadable", 4: "whole"}

    closed = {str(path_of(run, 4))}
    with pytest.raises(ckptfast.StorageError) as raised:
        Checkpointer(run).resume(marked(0))
    assert raised.value.errno == code


@pytest.mark.parametrize("over_a_link", [False, True])
def test_a_kill_at_any_moment_of_a_collective_save_leaves_what_the_next_writer_clears(
    run, tmp_path, over_a_link
):
    write_run(run, [1], ranks=2)
    other = write_run(tmp_path / "other", [2], ranks=2)
    if over_a_link:
        path_of(run, 2).symlink_to(path_of(other, 2))
    outside = picture(other)
    with hearing(), moments(run) as seen:
        write_run(run, [2], ranks=2, resumes=True, keep_last=1)
    assert len(seen) > 20

    resumed = []
    for moment in seen:
        paint(run, moment)
        with hearing() as said, Checkpointer(run, keep_last=1) as ckpt:
            resumed.append(ckpt.resume(state := marked(0)))
            assert state["x"][0] == resumed[-1]
            ckpt.save(3, marked(3), blocking=True)
        assert not [text for text in said if "more than one line" not in text]
        assert list(run.iterdir()) == [path_of(run, 3)]
    assert resumed == sorted(resumed)
    assert set(resumed) == ({2} if over_a_link else {1, 2})
    assert picture(other) == outside


def test_a_killed_writers_intent_file_does_not_condemn_a_copy_that_is_made_later(run):
    with moments(run) as seen:
        write_run(run, [7], ranks=2)
    paint(run, next(moment for moment in seen if intent_name(7) in moment))
    copy_without_root(place := path_of(run, 7))
    before = picture(place)
    with pytest.raises(ckptfast.CorruptCheckpointError, match=r"has no root\.ckpt"):
        Checkpointer(run).resume(marked(0))
    write_run(run, [8], keep_last=1)
    assert picture(place) == before


def test_a_collective_save_that_the_first_release_left_unfinished_is_swept(run):
    """It marked a folder with only its lock and a nonce, both inside."""
    write_run(run, [1], ranks=2)
    with moments(run) as seen:
        write_run(run, [2], ranks=2)
    root = f"{path_of(run, 2).name}/{ROOT_NAME}"
    claimed = [m for m in seen if root not in m and any("/.save-lock" in name for name in m)]
    for moment in claimed[0], claimed[-1]:
        paint(run, moment)
        erase(run / intent_name(2))
        assert command.run("ls", "--json", run).json["unfinished"] == [2]
        with hearing() as said, Checkpointer(run) as ckpt:
            assert ckpt.resume(marked(0)) == 1
            ckpt.save(3, marked(3))
        assert not said
        assert sorted(run.iterdir()) == [path_of(run, 1), path_of(run, 3)]


@pytest.mark.parametrize("call", ["resume", "save", "steps"])
def test_one_collective_checkpoint_is_refused_as_a_run_by_naming_its_run(run, call):
    inside = path_of(write_run(run, [5], ranks=2), 5)
    before = picture(run)
    arguments = {"resume": [marked(0)], "save": [6, marked(6)], "steps": []}[call]
    with pytest.raises(ckptfast.UnsupportedFormatError, match=f"folder of a run, here {run}\\."):
        getattr(Checkpointer(inside), call)(*arguments)
    assert picture(run) == before


def test_what_lacks_a_shard_is_not_the_latest_but_can_still_be_inspected(run):
    write_run(run, [1, 2], ranks=2)
    next(path_of(run, 2).glob("*1.shard")).unlink()
    with pytest.warns(ckptfast.CheckpointWarning, match="Leaving out the damaged step 2"):
        assert Checkpointer(run).latest == str(path_of(run, 1))
    assert ckptfast.inspect(run).step == 2
