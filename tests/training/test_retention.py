import errno
import functools
import math
import os
import shutil
from contextlib import closing
from unittest import mock

import pytest
import torch

import ckptfast
from ckptfast import Checkpointer, CheckpointWarning
from tests.support.counting import lines_run
from tests.support.storage_calls import intercepted
from tests.support.threaded_ranks import ThreadedCheckpointer
from tests.support.training import failing_commits, marked, path_of, paused_commits

pytestmark = pytest.mark.filterwarnings("error::ckptfast.CheckpointWarning")


def run(folder, steps, losses=None, **options):
    with Checkpointer(folder, **options) as ckpt:
        for index, step in enumerate(steps):
            ckpt.save(step, marked(step), metrics=losses and {"loss": losses[index]})
    return ckpt


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [0, 1, 2, 3, 4, 5, 6, 7]),
        ({"keep_last": 2}, [6, 7]),
        ({"keep_every": 3}, [0, 3, 6, 7]),
        ({"keep_best": 2}, [1, 4, 7]),
        ({"keep_best": 1, "mode": "max"}, [2, 7]),
        ({"keep_last": 2, "keep_best": 1, "keep_every": 5}, [0, 4, 5, 6, 7]),
        ({"keep_best": 1, "keep_every": 4}, [0, 4, 7]),
    ],
)
@pytest.mark.parametrize("restart", [False, True])
def test_keeps_what_any_rule_asks_for_and_the_newest(tmp_path, options, kept, restart):
    losses = [5, 2, 9, 4, 1, 6, 7, 8]
    for part in [slice(0, 5), slice(5, 8)] if restart else [slice(8)]:
        ckpt = run(tmp_path, range(8)[part], losses[part], metric="loss", **options)
    assert ckpt.steps() == kept
    assert sorted(tmp_path.iterdir()) == [path_of(tmp_path, step) for step in kept]


def test_order_comes_from_commits_and_not_from_mtimes(tmp_path):
    run(tmp_path, [8, 9, 10])
    for file in tmp_path.iterdir():
        os.utime(file, (1e9, 1e9))
    os.utime(path_of(tmp_path, 8), (3e9, 3e9))
    assert run(tmp_path, [11], keep_last=2).steps() == [10, 11]


@pytest.mark.parametrize(("mode", "best"), [("min", 1), ("max", 2)])
def test_a_nan_metric_ranks_last(tmp_path, mode, best):
    ckpt = run(
        tmp_path, range(4), [math.nan, 1, 2, math.nan], keep_best=1, metric="loss", mode=mode
    )
    assert ckpt.steps() == [best, 3]
    assert ckpt.best == str(path_of(tmp_path, best))


def test_a_checkpoint_without_the_metric_is_never_best_and_the_earlier_wins_a_tie(tmp_path):
    assert run(tmp_path, [0], metric="loss").best is None
    assert run(tmp_path, [1, 2, 3, 4], [None, 3, 3, None], keep_best=1, metric="loss").steps() == [
        2,
        4,
    ]


def test_a_misspelt_metric_warns_once(tmp_path):
    with pytest.warns(CheckpointWarning, match=r"\['loss'\] but not 'val_loss'") as caught:
        run(tmp_path, range(3), [1, 2, 3], keep_best=1, metric="val_loss")
    assert len(caught) == 1


def test_nothing_is_deleted_until_its_replacement_is_committed(tmp_path):
    with Checkpointer(tmp_path, keep_last=1) as ckpt:
        ckpt.save(0, marked(0), blocking=True)
        with paused_commits() as reached:
            ckpt.save(1, marked(1))
            reached.wait()
            assert Checkpointer(tmp_path).steps() == [0]
        assert ckpt.steps() == [1]


@pytest.mark.parametrize("blocking", [False, True])
def test_the_only_checkpoint_survives_a_failed_save(tmp_path, blocking):
    with Checkpointer(tmp_path, keep_last=1) as ckpt:
        ckpt.save(0, marked(0), blocking=True)
        with failing_commits(), pytest.raises(ckptfast.StorageError) as caught:
            _ = ckpt.save(1, marked(1), blocking=blocking), ckpt.wait()
        assert caught.value.errno == errno.ENOSPC
        assert ckpt.steps() == [0]
        assert ckptfast.verify(ckpt.latest).ok
        ckpt.save(2, marked(2))
        assert ckpt.steps() == [2]


def test_nan_weights_are_flagged_and_the_last_finite_checkpoint_is_kept(tmp_path):
    model = torch.nn.Linear(2, 2)
    with Checkpointer(tmp_path, keep_last=1) as ckpt:
        ckpt.save(0, {"model": model})
        ckpt.save(1, {"model": model})
        model.weight.data[0, 0] = math.nan
        with pytest.warns(CheckpointWarning, match="step-00000002.ckpt holds NaN") as caught:
            _ = [ckpt.save(step, {"model": model}) for step in (2, 3, 4)], ckpt.wait()
        assert len(caught) == 1
    assert ckpt.steps() == [1, 4]
    assert ckptfast.inspect(ckpt.latest).finite is False

    with Checkpointer(tmp_path, keep_last=1) as ckpt:
        with pytest.warns(CheckpointWarning, match=r"resume\(state, step=1\)"):
            assert ckpt.resume({"model": model}) == 4
        with pytest.warns(CheckpointWarning, match="holds NaN"):
            ckpt.save(5, {"model": model}, blocking=True)
        assert ckpt.steps() == [1, 5]


def test_a_repeated_step_replaces_the_checkpoint_and_its_metric(tmp_path):
    with Checkpointer(tmp_path, keep_last=2, metric="loss") as ckpt:
        ckpt.save(0, marked(0), metrics={"loss": 2})
        ckpt.save(1, marked(1), metrics={"loss": 1})
        ckpt.save(1, marked(9), metrics={"loss": 3})
    assert ckpt.steps() == [0, 1]
    assert ckpt.best == str(path_of(tmp_path, 0))
    assert ckptfast.load(ckpt.latest)["x"][0] == 9


def test_a_rollback_keeps_the_abandoned_steps_without_counting_them(tmp_path):
    run(tmp_path, [10, 20, 30, 40])
    state = marked(0)
    with Checkpointer(tmp_path, keep_last=2) as ckpt:
        assert ckpt.resume(state, step=20) == 20
        with pytest.warns(CheckpointWarning, match="back to step 20, which abandons steps 30, 40"):
            ckpt.save(21, marked(21))
        assert ckpt.steps() == [20, 30, 40, 21]
        ckpt.save(22, marked(22))
        assert ckpt.steps() == [30, 40, 21, 22]
        assert ckpt.latest == str(path_of(tmp_path, 22))

    with Checkpointer(tmp_path, keep_last=2) as ckpt:
        assert ckpt.resume(state) == 22
        ckpt.save(35, marked(35))
        assert ckpt.steps() == [40, 22, 35]


def test_a_rollback_within_one_checkpointer_warns_once(tmp_path):
    with Checkpointer(tmp_path, keep_last=3) as ckpt:
        for step in 10, 20, 30:
            ckpt.save(step, marked(step))
        ckpt.resume(marked(0), step=10)
        with pytest.warns(CheckpointWarning, match="abandons steps 20, 30"):
            ckpt.save(11, marked(11))
        for step in 12, 20:
            ckpt.save(step, marked(step))
        assert ckpt.steps() == [30, 11, 12, 20]


def test_replacing_an_abandoned_step_is_announced(tmp_path):
    run(tmp_path, [1, 2])
    with Checkpointer(tmp_path) as ckpt:
        ckpt.resume(marked(0), step=1)
        with pytest.warns(CheckpointWarning, match="abandons step 2"):
            ckpt.save(2, marked(7))


def test_a_job_that_has_not_resumed_cannot_save_over_the_run(tmp_path):
    run(tmp_path, [100, 200])
    with Checkpointer(tmp_path, keep_last=1) as ckpt:
        for step in 0, 1, 200:
            with pytest.raises(ckptfast.StateMismatchError, match=r"Call resume\(\) first"):
                ckpt.save(step, marked(step))
        assert ckpt.steps() == [100, 200]
        ckpt.save(201, marked(201))
    assert ckpt.steps() == [201]


def test_nothing_is_pruned_until_some_step_has_the_metric(tmp_path):
    assert run(tmp_path, [1, 2, 3], keep_best=1, metric="loss").steps() == [1, 2, 3]
    assert run(tmp_path, [4], [0.5], keep_best=1, metric="loss").steps() == [4]


def test_an_abandoned_best_does_not_displace_the_best_of_the_new_history(tmp_path):
    run(tmp_path, [10], [0.1])
    with Checkpointer(tmp_path, keep_best=1, metric="loss") as ckpt:
        ckpt.resume(marked(0))
        with pytest.warns(CheckpointWarning):
            ckpt.save(1, marked(1), metrics={"loss": 0.5})
        for step in 2, 10:
            ckpt.save(step, marked(step), metrics={"loss": 0.9})
    assert ckpt.best == str(path_of(tmp_path, 1))


def test_other_files_are_left_alone(tmp_path):
    ckptfast.save(marked(1), path_of(tmp_path, 1))
    (tmp_path / "notes.txt").write_text("mine")
    run(tmp_path, [2])
    shutil.copy(path_of(tmp_path, 2), tmp_path / "favourite.ckpt")
    assert run(tmp_path, [3, 4], keep_last=1).steps() == [1, 4]
    assert {"notes.txt", "favourite.ckpt"} < set(os.listdir(tmp_path))


def test_a_failed_deletion_warns_and_is_tried_again(tmp_path):
    with Checkpointer(tmp_path, keep_last=1) as ckpt:
        ckpt.save(0, marked(0), blocking=True)
        with mock.patch("os.unlink", side_effect=OSError(errno.EIO, "Input/output error")):
            ckpt.save(1, marked(1))
            with pytest.warns(CheckpointWarning, match="Could not delete .*step-00000000"):
                assert ckpt.wait().path == str(path_of(tmp_path, 1))
        assert ckpt.steps() == [0, 1]
        ckpt.save(2, marked(2))
        assert ckpt.steps() == [2]


@pytest.mark.parametrize("options", [{}, {"keep_every": 2, "keep_last": 2}])
def test_a_save_looks_at_no_more_checkpoints_as_the_run_grows(tmp_path, options):
    calls, costs = [], []
    with (
        Checkpointer(tmp_path, **options) as ckpt,
        intercepted(lambda action, path: calls.append((action, path))),
    ):
        for step in range(40):
            calls.clear()
            lines = lines_run(functools.partial(ckpt.save, step, marked(step), blocking=True))
            assert step == 0 or ("children", str(tmp_path)) not in calls
            costs.append((len(calls), lines))
        assert len(ckpt.steps()) > 20
    early_calls, early_lines = zip(*costs[4:8], strict=True)
    late_calls, late_lines = zip(*costs[-4:], strict=True)
    assert late_calls == early_calls
    assert min(late_lines) < min(early_lines) + 30  # Less than a line for each new checkpoint.


@pytest.mark.parametrize("restart_at", range(0, 9, 2))
def test_keep_every_keeps_the_first_save_at_or_past_each_multiple(tmp_path, restart_at):
    steps, losses = [30, 90, 120, 150, 180, 330, 400, 410, 420], [5, 5, 5, 1, 5, 5, 5, 5, 5]
    for part in slice(restart_at), slice(restart_at, None):
        ckpt = run(tmp_path, steps[part], losses[part], keep_every=100, keep_best=1, metric="loss")
    assert ckpt.steps() == [120, 150, 330, 400, 420]


@pytest.mark.parametrize("has_tier", [False, True])
def test_keep_if_exempts_steps_from_pruning(tmp_path, has_tier):
    tier = {"local": tmp_path / "local", "durable_every": 100} if has_tier else {}
    for steps in range(1, 9), range(9, 14):
        with Checkpointer(tmp_path / "run", keep_last=1, keep_if=lambda n: n % 3 == 0, **tier) as c:
            c.resume(marked(0))
            for step in steps:
                c.save(step, marked(step))
    assert c.steps() == [3, 6, 9, 12, 13]
    with pytest.raises(TypeError, match="keep_if must be a function"):
        Checkpointer(tmp_path / "run", keep_if=[3])


def test_a_partial_milestone_is_joined_by_the_first_complete_save(tmp_path):
    with Checkpointer(tmp_path, keep_every=10) as ckpt:
        for step in range(10, 15):
            ckpt.save(step, marked(step), select="x" if step < 12 else None)
    assert ckpt.steps() == [10, 12, 14]


@pytest.mark.parametrize(
    "metric",
    [
        "loss",
        "val_loss",
        "Loss/train",
        "evalWER",
        "val-ppl",
        "top1_error_rate",
        "RMSE",
        "test_loss/dataloader_idx_0",
        "top_1/loss",
    ],
)
def test_a_name_that_says_that_lower_is_better_needs_no_mode(tmp_path, metric):
    with Checkpointer(tmp_path, keep_best=1, metric=metric) as ckpt:
        for step, value in enumerate([2, 1, 3, 4]):
            ckpt.save(step, marked(step), metrics={metric: value})
    assert ckpt.steps() == [1, 3]


@pytest.mark.parametrize(
    "metric",
    [
        "accuracy",
        "neg_loss",
        "error_free_rate",
        "loss_scale",
        "-loss",
        "1-wer",
        "power",
        "gloss",
        "1/loss",
        "profit_loss",
        "acc_at_min_loss",
    ],
)
def test_any_other_name_needs_a_mode_to_tell_the_best(tmp_path, metric):
    with pytest.raises(ValueError, match='add mode="max"'):
        Checkpointer(tmp_path, keep_best=1, metric=metric)
    with Checkpointer(tmp_path, metric=metric) as ckpt:
        ckpt.save(1, marked(1), metrics={metric: 1})
    for ask in lambda: ckpt.best, lambda: ckpt.resume(marked(0), step="best"):
        with pytest.raises(ValueError, match='add mode="max"'):
            ask()
    with pytest.raises(ckptfast.CheckpointNotFoundError):
        ckptfast.load(tmp_path, step="best")


def test_each_metric_comes_from_the_lowest_rank_that_gives_it(tmp_path):
    with closing(ThreadedCheckpointer(tmp_path, 3, keep_best=1, metric="loss")) as ranks:
        for step, loss in enumerate([3, 1, 2, 4]):
            given = dict(
                zip(ranks.ranks, [{"lr": 7}, {"loss": loss}, {"loss": -loss}], strict=True)
            )
            ranks.on_all(
                lambda c, s=step, m=given: c.save(s, marked(s), metrics=m[c], blocking=True)
            )
    assert ranks.first.steps() == [1, 3]
    assert ckptfast.inspect(tmp_path, step="best").metrics == {"lr": 7, "loss": 1}
