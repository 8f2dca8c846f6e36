"""A run goes on rightly after people link, copy, rename and move what is in it."""

import math
import shutil
import time
from contextlib import closing

import pytest

import ckptfast
from ckptfast import Checkpointer, CheckpointWarning
from tests.support import command
from tests.support.run_folders import erase, hearing, paint, picture, write_run
from tests.support.threaded_ranks import ThreadedCheckpointer
from tests.support.training import damage_tensor, failing_commits, marked, path_of

either_kind = pytest.mark.parametrize("ranks", [1, 2])


@pytest.fixture
def run(tmp_path):
    (tmp_path / "run").mkdir()
    return tmp_path / "run"


def steps_in(run):
    return [int(path.stem.removeprefix("step-")) for path in sorted(run.glob("step-*"))]


def resumed(run, **options):
    step = Checkpointer(run).resume(state := marked(-1), **options)
    assert state["x"][0] == step
    return step


@either_kind
def test_pruning_removes_only_the_link_to_another_runs_step(run, tmp_path, ranks):
    before = picture(other := write_run(tmp_path / "other", [10], ranks))
    path_of(run, 10).symlink_to(path_of(other, 10))
    assert resumed(run) == 10
    write_run(run, [11, 12], ranks, keep_last=2)
    assert steps_in(run) == [11, 12]
    assert picture(other) == before


@either_kind
@pytest.mark.parametrize("their_ranks", [1, 2])
def test_a_rollback_replaces_only_the_link(run, tmp_path, ranks, their_ranks):
    before = picture(other := write_run(tmp_path / "other", [10, 20], their_ranks))
    for step in 10, 20:
        path_of(run, step).symlink_to(path_of(other, step))
    with closing(ThreadedCheckpointer(run, ranks)) as ckpt:
        assert ckpt.resume(marked(0), step=10) == 10
        with pytest.warns(CheckpointWarning, match="abandons step 20"):
            ckpt.save(20, marked(-20), blocking=True)
    assert picture(other) == before
    assert steps_in(run) == [10, 20]
    assert ckptfast.load(run)["x"][0] == -20


def test_a_linked_step_outlives_a_failed_save_over_it(run, tmp_path):
    path_of(run, 10).symlink_to(path_of(write_run(tmp_path / "other", [10]), 10))
    with Checkpointer(run) as ckpt:
        ckpt.resume(marked(0))
        with failing_commits(), pytest.raises(ckptfast.StorageError):
            ckpt.save(10, marked(-10), blocking=True)
    assert resumed(run) == 10


def test_a_link_to_the_best_does_not_take_its_place(run):
    write_run(run, [20, 21])
    path_of(run, 0).symlink_to(path_of(run, 20))
    write_run(run, [22], keep_best=1, metric="loss")
    assert steps_in(run) == [0, 20, 22]


def test_later_steps_that_are_copied_in_win_with_a_warning_that_names_both(run, tmp_path):
    write_run(run, range(0, 100, 10), keep_last=2)
    shutil.copytree(write_run(tmp_path / "scratch", [100, 110, 120]), run, dirs_exist_ok=True)
    with pytest.warns(CheckpointWarning, match="Step 120 is taken for the latest.* not step 90"):
        assert resumed(run) == 120
    write_run(run, [130], keep_last=2)
    assert steps_in(run) == [120, 130]
    with hearing() as said:
        assert resumed(run) == 130
    assert not said


def test_steps_that_come_back_after_a_rollback_do_not_win_in_silence(run, tmp_path):
    write_run(run, [10, 20, 30])
    away = path_of(run, 30).rename(tmp_path / "away")
    shutil.move(path_of(run, 20), tmp_path)
    write_run(run, [15])
    away.rename(path_of(run, 30))
    with pytest.warns(CheckpointWarning, match="Step 30 is taken for the latest.* not step 15"):
        resumed(run)


@pytest.mark.parametrize("name", [5, 50])
def test_a_renamed_step_resumes_as_what_it_is_and_is_never_pruned(run, name):
    path_of(write_run(run, [20]), 20).rename(path_of(run, name))
    with pytest.warns(CheckpointWarning, match=f"named as step {name}, but was saved at step 20"):
        assert resumed(run) == 20
    write_run(run, [60, 70], keep_last=1)
    assert steps_in(run) == [name, 70]


@either_kind
def test_a_step_number_never_gives_the_state_of_another_step(run, ranks):
    path_of(write_run(run, [10, 20], ranks), 10).rename(path_of(run, 30))
    for read in (
        lambda step: resumed(run, step=step),
        lambda step: ckptfast.inspect(run, step=step).step,
    ):
        with pytest.raises(ckptfast.CheckpointNotFoundError, match="Ask for step 10"):
            read(30)
        with pytest.warns(CheckpointWarning, match="named as step 30"):
            assert read(10) == 10
    before = picture(run)
    with hearing(), pytest.raises(ckptfast.StorageError, match="Give it its name back"):
        write_run(run, [30], ranks, resumes=True)
    assert picture(run) == before


@pytest.mark.parametrize("theirs", [[500], [470, 480, 490, 500]])
@pytest.mark.parametrize("chosen", [30, 500])
def test_the_user_chooses_between_the_run_and_an_older_higher_step(run, tmp_path, theirs, chosen):
    other = write_run(tmp_path / "other", theirs)
    shutil.copy(path_of(other, 500), write_run(run, [10, 20, 30]))
    for read in resumed, ckptfast.load, lambda run: Checkpointer(run).latest:
        with pytest.raises(ckptfast.StateMismatchError, match="may be the latest"):
            read(run)
    with hearing(), Checkpointer(run) as ckpt:
        ckpt.save(ckpt.resume(marked(0), step=chosen) + 1, marked(chosen + 1))
    assert resumed(run) == chosen + 1


@pytest.mark.parametrize("chosen", [30, 500])
def test_a_rollback_settles_a_doubtful_order(run, tmp_path, chosen):
    other = write_run(tmp_path / "other", [470, 480, 490, 500])
    shutil.copy(path_of(other, 500), write_run(run, [10, 20, 30]))
    command.run("rollback", run, "--step", chosen)
    assert resumed(run) == chosen


@pytest.mark.parametrize("steps", [[30, 40], [15, 16]])
def test_a_run_moves_between_clusters_whose_clocks_are_behind(run, tmp_path, monkeypatch, steps):
    write_run(run, [10, 20], metric="loss")
    there, onward, clock = tmp_path / "there", tmp_path / "onward", time.time
    for hours, (old, new), step in zip([1, 2], [(run, there), (there, run)], steps, strict=True):
        monkeypatch.setattr(time, "time", lambda hours=hours: clock() - 3600 * hours)
        with hearing():
            write_run(old.rename(new), [step], resumes=True, metric="loss", keep_every=5)
    with hearing() as said:
        assert resumed(run.rename(onward)) == steps[-1]
    assert not said
    assert ckptfast.inspect(onward, step="best").step == 20


def test_a_moved_run_that_goes_on_below_its_highest_step_is_not_in_doubt(run, tmp_path):
    damage_tensor(path_of(write_run(run, [10, 20]), 20))
    with hearing():
        write_run(moved := run.rename(tmp_path / "moved"), [15], resumes=True)
    assert resumed(moved) == 15


@either_kind
def test_the_last_finite_checkpoint_that_is_left_stays(run, tmp_path, ranks):
    with hearing(), closing(ThreadedCheckpointer(run, ranks, keep_last=2)) as ckpt:
        for step in 1, 2:
            ckpt.save(step, marked(step), blocking=True)
        shutil.move(path_of(run, 2), tmp_path)
        for step in 3, 4, 5:
            ckpt.save(step, marked(math.nan), blocking=True)
    assert steps_in(run) == [1, 4, 5]


@either_kind
def test_the_best_that_is_left_stays(run, tmp_path, ranks):
    with closing(ThreadedCheckpointer(run, ranks, keep_best=1, metric="loss")) as ckpt:
        for step, loss in (1, 1), (2, 2), (3, 3), (4, 4):
            ckpt.save(step, marked(step), metrics={"loss": loss}, blocking=True)
            if step == 2:
                shutil.move(path_of(run, 1), tmp_path)
    assert steps_in(run) == [2, 4]


def test_nothing_is_pruned_for_a_checkpoint_that_on_commit_has_moved_away(run, tmp_path):
    write_run(run, [1])
    write_run(run, [2, 3], keep_last=1, on_commit=lambda result: shutil.move(result.path, tmp_path))
    assert resumed(run) == 1


def test_a_writer_whose_folder_is_moved_locks_the_path_again(run, tmp_path):
    with Checkpointer(run, keep_last=1) as ckpt:
        ckpt.save(1, marked(1), blocking=True)
        run.rename(tmp_path / "old")
        with pytest.warns(CheckpointWarning, match="Took the lock .* again"):
            ckpt.save(2, marked(2), blocking=True)
        with pytest.raises(ckptfast.CoordinationError, match="Another Checkpointer"):
            write_run(run, [3])
    assert (steps_in(tmp_path / "old"), steps_in(run)) == ([1], [2])


@pytest.mark.parametrize("copied_back", [False, True])
def test_it_stops_for_good_if_another_has_saved_there_meanwhile(run, tmp_path, copied_back):
    """The other job saves into a copy of the run, or begins anew and reaches the same step."""
    ours = picture(write_run(run, [1]))
    if not copied_back:
        erase(run)
    before = picture(write_run(run, [2 if copied_back else 1]))
    paint(run, ours)
    with Checkpointer(run, keep_last=2) as ckpt:
        ckpt.save(3, marked(3), blocking=True)
        run.rename(tmp_path / "old")
        paint(run, before)
        for step in 4, 5:
            with pytest.raises(ckptfast.CoordinationError, match="another has saved there"):
                ckpt.save(step, marked(step), blocking=True)
    assert picture(run) == before


@pytest.mark.parametrize("inside", ["", "runs/a"])
def test_a_fresh_start_behind_a_link_that_leads_nowhere_is_refused(tmp_path, inside):
    (link := tmp_path / "scratch").symlink_to(tmp_path / "unmounted")
    with pytest.raises(
        ckptfast.CheckpointNotFoundError, match="scratch is a symbolic link to something"
    ):
        Checkpointer(link / inside).resume(marked(0))


@pytest.mark.parametrize("name", ["step-5.ckpt", "step-00000005.ckpt.bak"])
def test_a_fresh_start_beside_a_misnamed_step_is_refused(run, name):
    path_of(write_run(run, [5]), 5).rename(run / name)
    with pytest.raises(ckptfast.CheckpointNotFoundError, match=f"it holds '{name}'"):
        Checkpointer(run).resume(marked(0))


@pytest.mark.parametrize("file", ["step-500/.metadata", "step_5/__0_0.distcp", "step-5/root.ckpt"])
def test_a_fresh_start_beside_another_tools_steps_is_refused(run, file):
    (run / file).parent.mkdir()
    (run / file).touch()
    with pytest.raises(ckptfast.CheckpointNotFoundError, match="no Checkpointer saved"):
        Checkpointer(run).resume(marked(0))


def test_a_fresh_start_above_a_run_is_refused(run):
    write_run(run / "copy", [5])
    with pytest.raises(ckptfast.CheckpointNotFoundError, match="copy holds steps"):
        Checkpointer(run).resume(marked(0))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("inside", ["", "runs/a"])
def test_a_new_run_behind_a_link_or_beside_logs_starts_in_silence(run, tmp_path, inside):
    (run / "logs").mkdir()
    (run / "step-1.png").touch()
    (run / "step-2" / "samples").mkdir(parents=True)
    (link := tmp_path / "scratch").symlink_to(run)
    assert Checkpointer(link / inside).resume(marked(0)) is None


def test_a_lone_process_repeats_a_step_that_ranks_saved(run):
    write_run(run, [10], 2)
    with Checkpointer(run) as ckpt:
        ckpt.save(ckpt.resume(marked(0)), marked(-10))
    assert ckptfast.load(run)["x"][0] == -10


def test_ranks_are_refused_the_step_of_a_lone_process_with_a_remedy(run, tmp_path):
    write_run(run, [10], 1)
    with closing(ThreadedCheckpointer(run, 2)) as ckpt:
        assert ckpt.resume(marked(0)) == 10
        with pytest.raises(ckptfast.StorageError, match="Move that file out of the run"):
            ckpt.save(10, marked(-10), blocking=True)
        assert resumed(run) == 10
        path_of(run, 10).rename(tmp_path / "old.ckpt")
        ckpt.save(10, marked(-10), blocking=True)
    assert ckptfast.load(run)["x"][0] == -10


def test_a_save_without_a_metric_does_not_make_the_run_forget_its_ranking(run):
    with Checkpointer(run, metric="score", mode="max") as ckpt:
        for step, score in (1, 0.1), (2, 0.9), (3, 0.5):
            ckpt.save(step, marked(step), metrics={"score": score})
    write_run(run, [4])
    assert ckptfast.inspect(run, step="best").step == 2


def test_a_higher_and_newer_step_from_a_twin_at_the_same_path_needs_a_choice(run, tmp_path):
    backup = shutil.copytree(write_run(run, [10]), tmp_path / "backup")
    first = write_run(run, [20, 30], resumes=True).rename(tmp_path / "first")
    write_run(backup.rename(run), [100], resumes=True)
    shutil.copytree(first, run, dirs_exist_ok=True)
    with pytest.raises(ckptfast.StateMismatchError, match="step 30 or step 100"):
        resumed(run)
    with hearing(), Checkpointer(run) as ckpt:
        ckpt.save(ckpt.resume(marked(0), step=100) + 1, marked(101))
    assert resumed(run) == 101


@pytest.mark.parametrize("start", [None, 10])
def test_a_clock_that_is_behind_does_not_stop_a_run(run, monkeypatch, start):
    write_run(run, [10, 20])
    monkeypatch.setattr(time, "time", lambda clock=time.time: clock() - 3600)
    with hearing(), Checkpointer(run) as ckpt:
        ckpt.save(step := ckpt.resume(marked(0), step=start) + 1, marked(step))
    with hearing():
        assert resumed(run) == step
