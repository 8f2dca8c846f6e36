"""``resume(step=n)`` and the next call of ``save`` abandon the later steps, for every reader."""

import random
import shutil
from contextlib import closing

import pytest

import ckptfast
from ckptfast import Checkpointer
from ckptfast.runs.catalog import Catalog
from ckptfast.runs.listing import read_run
from ckptfast.runs.retention import Retention
from ckptfast.storage import locate
from ckptfast.tools import upkeep
from tests.support.run_folders import hearing, picture, write_run
from tests.support.threaded_ranks import ThreadedCheckpointer
from tests.support.training import cut_off, damage_tensor, failing_commits, marked, path_of

pytestmark = pytest.mark.filterwarnings("ignore:Rolled .* back")


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "run", [5, 10, 20, 30], metric="loss")  # The best is 20.


def roll_back(run, step, saves=(), ranks=1, **options):
    with closing(ThreadedCheckpointer(run, ranks, every_steps=1000, **options)) as ckpt:
        assert ckpt.resume(marked(0), step=step) == step
        assert not ckpt.save(step + 1, marked(0))
        for each in saves:
            ckpt.save(each, marked(each), metrics={"loss": 99}, force=True)


def latest_and_best(run, **options):
    ckpt = Checkpointer(run, metric="loss", **options)
    found = [ckpt.resume(marked(0), step) for step in (None, "best")]
    assert [ckptfast.inspect(run, step=step, **options).step for step in (None, "best")] == found
    return found


@pytest.mark.parametrize("ranks", [1, 2])
def test_it_holds_before_any_commit_and_in_a_copy_of_the_run(run, tmp_path, ranks):
    roll_back(run, 10, ranks=ranks, keep_last=1)
    copy = shutil.copytree(run, tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    assert latest_and_best(run) == latest_and_best(copy) == [10, 10]
    assert ckptfast.load(run, step=30)["x"][0] == 30
    assert Checkpointer(run).steps() == [5, 10, 20, 30]


def test_resume_alone_changes_nothing_and_another_resume_takes_it_back(run):
    before = picture(run)
    with Checkpointer(run, keep_last=1, every_steps=1000) as ckpt:
        ckpt.resume(marked(0), step=10)
        assert picture(run) == before
        ckpt.save(ckpt.resume(marked(0)) + 1, marked(0))
    roll_back(run, 30)
    assert picture(run) == before


def test_rolling_forward_brings_back_what_led_there(run):
    roll_back(run, 10, saves=[15])
    roll_back(run, 5)
    assert latest_and_best(run) == [5, 5]
    roll_back(run, 30)
    assert latest_and_best(run) == [30, 20]
    roll_back(run, 15)
    assert latest_and_best(run) == [15, 10]


def test_rolling_to_and_fro_gives_each_branch_only_its_own_steps(tmp_path):
    run, draw = tmp_path, random.Random(1)
    lines = {0: {0}}  # By step, those that led to it.
    write_run(run, [0])
    for _ in range(40):
        step = draw.choice(list(lines))
        saves = [n for n in sorted(draw.sample(range(step + 1, step + 99), 2)) if n not in lines]
        roll_back(run, step, saves := saves[: draw.randrange(3)])
        for new in saves:
            lines[new], step = lines[step] | {new}, new
        assert {entry.step for entry in read_run(locate(run)).current} == lines[step]


def test_an_abandoned_step_is_pruned_once_it_is_reached_whatever_its_merit(run):
    options = {"keep_best": 1, "keep_every": 20, "metric": "loss"}
    roll_back(run, 10, saves=[19], **options)
    assert Checkpointer(run).steps() == [10, 20, 30, 19]
    write_run(run, [22, 23], **options)
    assert Checkpointer(run).steps() == [30, 22, 23]


def test_a_step_that_is_saved_again_is_no_longer_abandoned(run):
    roll_back(run, 10, saves=[20, 30])
    assert latest_and_best(run) == [30, 10]
    assert not read_run(locate(run)).abandoned.rows


def test_steps_that_cannot_be_read_or_have_no_sequence_are_abandoned_too(run, tmp_path):
    away = path_of(run, 30).rename(tmp_path / "away")
    cut_off(shutil.copy(away, path_of(run, 30)))
    ckptfast.save(marked(40), path_of(run, 40))
    roll_back(run, 10)
    assert latest_and_best(run) == [10, 10]
    away.replace(path_of(run, 30))
    path_of(run, 20).rename(path_of(run, 25))
    assert latest_and_best(run) == [10, 10]


def test_it_never_falls_back_to_an_abandoned_step(run):
    roll_back(run, 5)
    path_of(run, 5).unlink()
    for read in lambda: Checkpointer(run).resume(marked(0)), lambda: ckptfast.load(run):
        with pytest.raises(ckptfast.CheckpointNotFoundError, match=r"abandoned all .* 10, 20, 30"):
            read()


def test_a_record_that_could_not_be_written_is_raised_and_tried_again(run):
    with Checkpointer(run, every_steps=1000) as ckpt:
        ckpt.resume(marked(0), step=10)
        with failing_commits(), pytest.raises(ckptfast.StorageError):
            ckpt.save(11, marked(0))
        ckpt.save(11, marked(0))
    assert latest_and_best(run) == [10, 10]


@pytest.mark.parametrize("harm", [lambda text: text[:20], lambda text: text.replace("[30", "[31")])
def test_a_damaged_record_does_not_undo_the_rollback_in_silence(run, harm):
    roll_back(run, 10)
    (record := run / "rollback.json").write_text(harm(record.read_text()))
    with pytest.raises(ckptfast.CorruptCheckpointError, match=r"rollback\.json is damaged"):
        Checkpointer(run).resume(marked(0))


def test_pruning_without_a_commit_spares_the_target_and_what_is_ahead(run):
    roll_back(run, 10)
    before = picture(run)
    with closing(Catalog(locate(run), Retention(keep_last=1))) as catalog:
        assert [entry.step for entry in catalog.surplus_in(catalog.read())] == [5]
        assert picture(run) == before
        catalog.lock()
        assert catalog.prune() == [5]
    assert upkeep.prune(locate(run), [20], Retention(), dry_run=False).deleted == [20]
    with pytest.raises(ckptfast.StorageError, match="only one from which"):
        upkeep.prune(locate(run), [10], Retention(), dry_run=False)
    assert Checkpointer(run).steps() == [10, 30]


def test_pruning_without_a_commit_does_not_count_a_step_that_a_resume_found_damaged(run):
    damage_tensor(path_of(run, 30))
    with Checkpointer(run, keep_last=1) as ckpt, hearing():
        assert ckpt.resume(marked(0)) == 20
        ckpt._durable.lock()
        assert ckpt._durable.prune() == [5, 10]  # As after a failed copy from a local tier.
